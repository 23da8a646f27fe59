"""A fitted model with some of the rewrites of `pointwise` undone, so that it can predict."""

from dataclasses import replace

from bagjax.models.numpyro.binding import BoundModel
from bagjax.models.numpyro.pointwise.shared_states import OverStates
from bagjax.models.numpyro.pointwise.terms import Merged
from bagjax.models.numpyro.rows import Rows
from bagjax.models.numpyro.sites import axes_of_length, parts_of
from bagjax.models.numpyro.weighted_model import WeightedModel


def as_written(model: WeightedModel) -> WeightedModel:
    """With any sites that were merged into factors as they were, so that they can be drawn."""
    function = model.function
    while isinstance(function, Merged):
        function = function.inner
    if function is model.function:
        return model
    bound = BoundModel.of(function, model.traced, model.constant)
    observed = bound.sites.observed
    names = [part for name in model.rows.sites for part in parts_of(name) if part in observed]
    axes = axes_of_length(model.rows.count, {name: observed[name].shape for name in names})
    return _replaced(model, bound, Rows(model.rows.count, dict.fromkeys(names, 0) | axes))


def given_states(model: WeightedModel) -> WeightedModel:
    """With any states that its rows share as latent sites, so that a draw can set them."""
    if not isinstance(function := model.function, OverStates):
        return model
    bound = BoundModel.of(function.conditional, model.traced, model.constant)
    return _replaced(model, bound, Rows(model.rows.count, function.rows))


def _replaced(model: WeightedModel, bound: BoundModel, rows: Rows) -> WeightedModel:
    inputs = replace(model.inputs, function=bound.function)
    return replace(model, **vars(bound), inputs=inputs, rows=rows)
