"""Bayesian inference that stays trustworthy when the model is wrong, by bagging the posterior."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bagjax.checks import ConvergenceWarning
    from bagjax.results.bagged import BaggedFit
    from bagjax.results.loading import load
    from bagjax.results.overlap import overlap
    from bagjax.results.standard import StandardFit
    from bagjax.verbs.bag import bag

__version__ = "0.1.0"
__all__ = ["BaggedFit", "ConvergenceWarning", "StandardFit", "bag", "load", "overlap"]

# Names are imported on first use, so that the command can answer --help without loading JAX.
_HOMES = {
    "BaggedFit": "results.bagged",
    "ConvergenceWarning": "checks",
    "StandardFit": "results.standard",
    "bag": "verbs.bag",
    "load": "results.loading",
    "overlap": "results.overlap",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bagjax' has no attribute {name!r}")
    return getattr(import_module(f"bagjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
