"""Bayesian inference that stays trustworthy when the model is wrong, by bagging the posterior."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bagjax.checks import ConvergenceWarning as ConvergenceWarning
    from bagjax.results.averaged import BaggedAverage as BaggedAverage
    from bagjax.results.averaged import StandardAverage as StandardAverage
    from bagjax.results.bagged import BaggedFit as BaggedFit
    from bagjax.results.loading import load as load
    from bagjax.results.overlap import overlap as overlap
    from bagjax.results.standard import StandardFit as StandardFit
    from bagjax.verbs.average import average as average
    from bagjax.verbs.bag import bag as bag

__version__ = "0.1.0"

# Names are imported on first use, so that the command can answer --help without loading JAX.
_HOMES = {
    "BaggedAverage": "results.averaged",
    "BaggedFit": "results.bagged",
    "ConvergenceWarning": "checks",
    "StandardAverage": "results.averaged",
    "StandardFit": "results.standard",
    "average": "verbs.average",
    "bag": "verbs.bag",
    "load": "results.loading",
    "overlap": "results.overlap",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bagjax' has no attribute {name!r}")
    return getattr(import_module(f"bagjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
