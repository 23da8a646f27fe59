"""Bayesian inference that stays trustworthy when the model is wrong, by bagging the posterior."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bagjax import theory as theory
    from bagjax.api.average import average as average
    from bagjax.api.bag import bag as bag
    from bagjax.api.load import load as load
    from bagjax.api.overlap import overlap as overlap
    from bagjax.api.preview import preview as preview
    from bagjax.api.select import select as select
    from bagjax.api.trees import bag_trees as bag_trees
    from bagjax.common.checks import ConvergenceWarning as ConvergenceWarning
    from bagjax.core.checkpoint import CheckpointWarning as CheckpointWarning
    from bagjax.models.closed_form import closed_form as closed_form
    from bagjax.models.formula.formula import formula as formula
    from bagjax.phylo.results import BaggedTrees as BaggedTrees
    from bagjax.phylo.results import StandardTrees as StandardTrees
    from bagjax.results.averaged import BaggedAverage as BaggedAverage
    from bagjax.results.averaged import StandardAverage as StandardAverage
    from bagjax.results.bagged import BaggedFit as BaggedFit
    from bagjax.results.previews import Preview as Preview
    from bagjax.results.previews import WeightsPreview as WeightsPreview
    from bagjax.results.standard import StandardFit as StandardFit
    from bagjax.selection.bagged import BaggedSelection as BaggedSelection
    from bagjax.selection.priors import GPrior as GPrior
    from bagjax.selection.priors import HyperG as HyperG
    from bagjax.selection.priors import NormalInverseGamma as NormalInverseGamma
    from bagjax.selection.space import BetaBinomial as BetaBinomial
    from bagjax.selection.standard import StandardSelection as StandardSelection

__version__ = "0.7.0"

# Names are imported on first use, so that the command can answer --help without loading JAX.
_HOMES = {
    "BaggedAverage": "results.averaged",
    "BaggedFit": "results.bagged",
    "BaggedSelection": "selection.bagged",
    "BaggedTrees": "phylo.results",
    "BetaBinomial": "selection.space",
    "CheckpointWarning": "core.checkpoint",
    "ConvergenceWarning": "common.checks",
    "GPrior": "selection.priors",
    "HyperG": "selection.priors",
    "NormalInverseGamma": "selection.priors",
    "Preview": "results.previews",
    "StandardAverage": "results.averaged",
    "StandardFit": "results.standard",
    "StandardSelection": "selection.standard",
    "StandardTrees": "phylo.results",
    "WeightsPreview": "results.previews",
    "average": "api.average",
    "bag": "api.bag",
    "bag_trees": "api.trees",
    "closed_form": "models.closed_form",
    "formula": "models.formula.formula",
    "load": "api.load",
    "overlap": "api.overlap",
    "preview": "api.preview",
    "select": "api.select",
}
__all__ = [*_HOMES, "theory"]


def __getattr__(name: str) -> Any:
    if name == "theory":
        return import_module("bagjax.theory")
    if name not in _HOMES:
        raise AttributeError(f"module 'bagjax' has no attribute {name!r}")
    return getattr(import_module(f"bagjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
