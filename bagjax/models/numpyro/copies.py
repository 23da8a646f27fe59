"""Replicates as physical copies of their units, for models that weights would get wrong.

A unit with a latent z of its own, drawn w times, contributes (integral of p(y | z) p(z) dz)^w.
Weights would put the power inside the integral. So its rows are repeated, and each copy is given
new levels of its random effects, as in a cluster bootstrap.

Compiled code needs fixed shapes, so replicates are padded with rows of weight 0 and with levels
that no row uses, whose priors integrate to 1. That fails if the levels depend on each other, as in
a random walk or a sum to zero. `_checked` refuses such a model.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bagjax.common.checks import Unsupported, listing
from bagjax.core.problem import Arrays
from bagjax.core.schemes import Scheme, Units
from bagjax.inference.density import DeviceArrays
from bagjax.models.numpyro import layout
from bagjax.models.numpyro.binding import BoundModel, close, take_rows
from bagjax.models.numpyro.density import NumPyroDensity, RowWeights, gather, usual_rows
from bagjax.models.numpyro.effects import RandomEffects, entangled, own_latents
from bagjax.models.numpyro.pointwise.shared_states import OverStates
from bagjax.models.numpyro.restaged import restaged
from bagjax.models.numpyro.sites import Axes
from bagjax.models.numpyro.weighted_model import Method, WeightedModel

_MOST_ROWS = 10_000_000


@dataclass(frozen=True, eq=False)
class Levels:
    """A random effect, as a replicate holds it."""

    effect: RandomEffects
    capacity: int
    axes: Axes  #: Data entries with a value for each level.
    sizes: tuple[str, ...]  #: Arguments that hold the number of levels.


@dataclass(frozen=True, eq=False)
class Copies(NumPyroDensity):
    levels: list[Levels] = field(default_factory=list)
    ragged: bool = False  #: Whether replicates differ in their number of rows.

    @cached_property
    def key(self) -> Hashable:
        levels = [(list(each.effect.lookups), each.axes, each.sizes) for each in self.levels]
        return super().key, repr(levels), self.ragged

    def weights(self, counts: np.ndarray, order: layout.Order = layout.in_order) -> RowWeights:
        effects, room = [each.effect for each in self.levels], [e.capacity for e in self.levels]
        found = layout.lay_out(self.units, effects, counts, order, [self.num_rows, *room])
        return found if self.ragged else found._replace(weight=None)

    def has_room_for(self, scheme: Scheme, indices: range) -> bool:
        by_level = (each.effect.levels_by_unit(self.num_units) for each in self.levels)
        amounts = np.stack([self.units.sizes, *by_level])
        rows = self.num_rows - (self.units.of_row < 0).sum()
        room = np.array([rows, *(each.capacity for each in self.levels)])
        needs = (amounts @ scheme.counts(index) for index in indices)
        return all((each <= room).all() and (self.ragged or each[0] == rows) for each in needs)

    def origins(self, standard: NumPyroDensity, weights: RowWeights) -> np.ndarray | None:
        if not self.own_latents:
            return None
        numbered = standard.unflatten(np.arange(standard.dimension))
        return self.flatten(self.copy_latents(numbered, weights))

    def copy_latents(self, point: Arrays, weights: RowWeights) -> Arrays:
        point = take_rows(point, self.model.per_row, weights.index)
        for each, sources in zip(self.levels, weights.sources, strict=True):
            point = take_rows(point, each.effect.latents, sources)
        return point

    def take(self, arrays: DeviceArrays, weights: RowWeights) -> DeviceArrays:
        return self._relabelled(arrays, weights, gather)

    def on_host(self, weights: RowWeights) -> tuple[Arrays, np.ndarray | None]:
        return self._relabelled(self.model.traced, weights, take_rows), weights.weight

    def _relabelled(self, arrays: dict, weights: RowWeights, take: Callable[..., dict]) -> dict:
        """A replicate's arrays, by the host's way to `take` rows or by the device's."""
        taken = take(arrays, self.model.axes, weights.index)
        for each, sources in zip(self.levels, weights.sources, strict=True):
            taken = take(taken, each.axes, sources)
        labels = weights.labels | weights.level_labels
        return taken | {name: new.astype(arrays[name].dtype) for name, new in labels.items()}


def densities(
    model: WeightedModel, units: Units, effects: list[RandomEffects], scheme: Scheme
) -> tuple[NumPyroDensity, NumPyroDensity]:
    """The densities of the standard posterior and of the replicates: one, where possible."""
    if model.method is not Method.REPEAT and not effects:
        usual = None
        if model.method is Method.GATHER:
            usual = usual_rows(scheme.totals(units.sizes, repeats=False), model.rows.count)
        weighted = NumPyroDensity(model, units, model, model.method, usual)
        return weighted, weighted

    own = own_latents(model, effects)
    if (rows := scheme.size * units.sizes.mean()) > max(_MOST_ROWS, 10 * len(units.of_row)):
        raise ValueError(
            f"This model needs its rows physically repeated, and bootstrap_size={scheme.size} "
            f"makes {rows:.3g} of them. The limit is {_MOST_ROWS:,}, or 10 N. Choose a smaller one."
        )
    masked = int((units.of_row < 0).sum())
    totals = scheme.totals(units.sizes) + masked
    capacity, ragged = layout.capacity(scheme, units.sizes, masked)
    if model.sizes is None and (ragged or capacity != model.rows.count):
        raise Unsupported(
            f"Site {listing(sorted(own) or model.rows.sites)} needs the rows physically "
            "repeated, and these bootstrap data sets do not all have N rows. Take the plate's size "
            "from the data, as in numpyro.plate('rows', len(y))."
        )
    standard = NumPyroDensity(model, units, model, Method.IN_PLACE, None, own)
    if not model.traced or (ragged and not model.is_separable):
        return standard, restaged(model, units, effects, scheme)
    levels = [_levels(model, effect, scheme) for effect in effects]
    resized: BoundModel = model
    if capacity != model.rows.count:
        resized = model.select(model.axes, np.zeros(capacity, int), model.sizes or ())
    for each in levels:
        resized = resized.select(each.axes, np.zeros(each.capacity, int), each.sizes)
    if isinstance(model.function, OverStates) and resized is not model:
        model.function.refuse_further_states(resized)
    short = usual_rows(totals, capacity) if ragged and not model.per_row else None
    apart = model.unit_specific
    copies = Copies(model, units, resized, Method.REPEAT, short, own, apart, True, levels, ragged)
    if effects:
        copies = _checked(copies, scheme)
    if not effects and resized is model and not ragged:
        return copies, copies
    return standard, copies


def _levels(model: WeightedModel, effect: RandomEffects, scheme: Scheme) -> Levels:
    """Find how to give the model another number of levels."""
    count, axes = effect.num_levels, layout.level_axes(model, effect)
    needed = layout.capacity(scheme, effect.levels_by_unit(scheme.num_units))[0]
    for sizes in model.size_arguments(count, but=model.sizes or ()) if needed != count else []:
        try:
            latent = model.select(axes, np.zeros(needed, int), sizes).sites.latent
        except Exception:  # The model has the number built in, and may say so with any error.
            continue
        if all(latent[name].shape[axis] == needed for name, axis in effect.latents.items()):
            return Levels(effect, needed, axes, sizes)
    if needed <= count:
        return Levels(effect, count, axes, ())
    raise Unsupported(
        f"Latent site {listing(effect.latents)} has {count} levels built in, but a bootstrap data "
        f"set may need {needed}. Pass the number of levels to the model as an integer in data."
    )


def _checked(copies: Copies, scheme: Scheme) -> Copies:
    """Compare a relabelled replicate with a shuffled one, and with the original data."""
    model, point = copies.model, copies.model.point
    trials = map(scheme.counts, range(min(scheme.num_bootstraps, 5)))
    counts = max(trials, key=np.count_nonzero)
    weights = copies.weights(counts)
    both = weights, copies.weights(counts, layout.shuffled)
    part, shuffled = (copies.evaluate(copies.copy_latents(point, each), each) for each in both)
    whole = model.evaluate(point)
    # The order of the levels must mean nothing, as it would in a random walk or on a map.
    sound = all(close(v.sum(), shuffled.log_probs[k].sum()) for k, v in part.log_probs.items())

    expected = take_rows(whole.log_probs, model.rows.sites, weights.index) | whole.entry_log_probs
    found = part.log_probs | part.entry_log_probs
    for name, site in model.sites.observed.items():  # A prior that is written with `obs=`.
        for latent in site.restates if name not in model.rows.sites else ():
            if expected[name].shape == expected[latent].shape:
                expected[latent] = expected[latent] + expected.pop(name)
                found[latent] = found[latent] + found[name]
                break
    try:
        alone = all(close(v, found[k]) for k, v in copies.copy_latents(expected, weights).items())
    except (IndexError, ValueError):  # A prior that has no log-probability for each level.
        alone = False
    # Spare levels must not enter a mean or a constraint over groups.
    spare = any(
        layout.capacity(scheme, each.effect.levels_by_unit(scheme.num_units))
        != (each.capacity, False)
        for each in copies.levels
    )
    if not sound or (spare and not alone):
        raise entangled(sorted(copies.own_latents))
    unit_specific = {
        name
        for name, value in part.values.items()
        if not close(value, shuffled.values[name])
        or value.shape != whole.values[name].shape
        or (spare and not close(value, whole.values[name]))
    }
    unit_specific |= copies.unit_specific | copies.own_latents
    return replace(copies, unit_specific=frozenset(unit_specific), units_are_separable=alone)
