"""Replicates as physical copies of their units, for models that weights would get wrong.

Compiled code needs fixed shapes. Where replicates differ in size, rows of weight 0 and levels that
no row uses fill them up.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from bagjax.checks import listing
from bagjax.posteriors.model.binding import Arrays, Terms, close, take_rows
from bagjax.posteriors.model.density import Density, Selection, gather, padded, usual_rows
from bagjax.posteriors.model.effects import Family, entangled
from bagjax.posteriors.model.sites import Unsupported
from bagjax.posteriors.model.weighting import Method, Weighting
from bagjax.resample import Resampler, Units


@dataclass(frozen=True, eq=False)
class Levels:
    """A family of effects, as a replicate holds it."""

    family: Family
    capacity: int
    axes: dict[str, int]  #: Data entries with a value for each level.
    sizes: tuple[str, ...]  #: Arguments that hold the number of levels.


@dataclass(frozen=True, eq=False)
class Copies(Density):
    levels: list[Levels] = field(default_factory=list)
    ragged: bool = False  #: Whether replicates differ in their number of rows.

    @cached_property
    def fingerprint(self) -> Hashable:
        levels = [(list(each.family.labels), each.axes, each.sizes) for each in self.levels]
        return super().fingerprint, repr(levels), self.ragged

    def select(self, counts: np.ndarray) -> Selection:
        by_row = self.units.row_counts(counts, masked=1)
        index = np.repeat(np.arange(len(by_row)), by_row)
        copy = np.arange(len(index)) - np.repeat(np.cumsum(by_row) - by_row, by_row)
        labels, sources = {}, []
        for each in self.levels:
            by_level = np.append(counts, 0)[each.family.unit_of_level]
            firsts = np.cumsum(by_level) - by_level
            relabelled = (firsts[each.family.level_of_row[index]] + copy).clip(0, each.capacity - 1)
            for name, first in each.family.labels.items():
                labels[name] = padded(relabelled + first, self.num_rows)
            sources.append(padded(np.repeat(np.arange(len(by_level)), by_level), each.capacity))
        weight = padded(np.ones(len(index)), self.num_rows, 0) if self.ragged else None
        return Selection(padded(index, self.num_rows), weight, labels, sources)

    def origins(self, standard: Density, selection: Selection) -> np.ndarray | None:
        if not self.own_latents:
            return None
        numbered = standard.unflatten(np.arange(standard.dimension))
        return self.flatten(self.copy_latents(numbered, selection))

    def copy_latents(self, point: Arrays, selection: Selection) -> Arrays:
        point = take_rows(point, self.weighting.per_row, selection.index)
        for each, sources in zip(self.levels, selection.sources, strict=True):
            point = take_rows(point, each.family.latents, sources)
        return point

    def take(self, arrays: Arrays, selection: Selection) -> Arrays:
        return _take(self.weighting, self.levels, arrays, selection, gather)

    def arrays_for_values(self, arrays: Arrays, selection: Selection) -> Arrays:
        return self.take(arrays, selection)

    def terms(self, point: Arrays, selection: Selection) -> Terms:
        arrays = _take(self.weighting, self.levels, self.arrays, selection, take_rows)
        return self.binding.terms(self.copy_latents(point, selection), arrays)


def densities(
    weighting: Weighting, units: Units, families: list[Family], resampler: Resampler
) -> tuple[Density, Density]:
    """The densities of the standard posterior and of the replicates: one, where possible."""
    if weighting.method is not Method.REPEAT and not families:
        weighted = Density.weighted(weighting, units, resampler)
        return weighted, weighted

    own = frozenset(weighting.per_row).union(*(family.latents for family in families))
    masked = int((units.of_row < 0).sum())
    totals = resampler.totals(units.sizes) + masked
    capacity, ragged = _capacity(resampler, units.sizes, masked)
    if ragged and not (weighting.terms_stand_alone and weighting.prior_stands_alone):
        raise Unsupported(
            f"The model computes statistics of the rows of site {listing(weighting.rows.sites)}, "
            "such as a mean or their number, and these bootstrap data sets differ in size. "
            "Compute the statistics before the model, and pass them in data."
        )
    if weighting.sizes is None and (ragged or capacity != weighting.rows.count):
        raise Unsupported(
            f"Site {listing(sorted(own) or weighting.rows.sites)} needs the rows physically "
            "repeated, and these bootstrap data sets do not all have N rows. Take the plate's size "
            "from the data, as in numpyro.plate('rows', len(y))."
        )
    levels = [_levels(weighting, family, resampler) for family in families]
    binding = weighting.binding
    if capacity != weighting.rows.count:
        binding = binding.select(weighting.axes, np.zeros(capacity, int), weighting.sizes or ())
    for each in levels:
        binding = binding.select(each.axes, np.zeros(each.capacity, int), each.sizes)
    short = usual_rows(totals, capacity) if ragged and not weighting.per_row else None
    copies = Copies(
        weighting, units, binding, Method.REPEAT, short, own, weighting.moving, levels, ragged
    )
    if families:
        copies = replace(copies, moving=_check_relabelling(copies, resampler))
    if not families and binding is weighting.binding and not ragged:
        return copies, copies
    standard = Density(weighting, units, weighting.binding, Method.IN_PLACE, None, own)
    return standard, copies


def _capacity(resampler: Resampler, amounts: np.ndarray, extra: int = 0) -> tuple[int, bool]:
    """Room for any replicate's total of an amount for each unit, and whether that total varies."""
    totals = resampler.totals(amounts)
    if resampler.given is not None or (np.ptp(amounts) == 0):
        return int(totals.max()) + extra, bool(np.ptp(totals))
    # So much room that it hardly ever depends on B, which would change every replicate's draws.
    room = math.ceil(totals.max() + 3 * totals.std())
    actual = [resampler.counts(index) @ amounts for index in range(resampler.num_bootstraps)]
    return int(max(room, *actual)) + extra, bool(np.ptp([*totals, *actual]))


def _levels(weighting: Weighting, family: Family, resampler: Resampler) -> Levels:
    """Find how to give the model another number of levels."""
    binding, count = weighting.binding, family.num_levels
    needed = _capacity(resampler, family.levels_by_unit(resampler.num_units))[0]
    reads = frozenset().union(*binding.sites.needs.values())
    axes = {
        name: array.shape.index(count)
        for name, array in binding.traced.items()
        if count in array.shape and name not in weighting.axes and name in reads
    }
    integers = tuple(
        n for n in binding.integers_equal_to(count) if n not in (weighting.sizes or ())
    )
    for sizes in [(), *((name,) for name in integers), integers] if needed != count else []:
        try:
            latent = binding.select(axes, np.zeros(needed, int), sizes).sites.latent
        except Exception:  # The model has the number built in, and may say so with any error.
            continue
        if all(latent[name].shape[axis] == needed for name, axis in family.latents.items()):
            return Levels(family, needed, axes, sizes)
    if needed <= count:
        return Levels(family, count, axes, ())
    raise Unsupported(
        f"Latent site {listing(family.latents)} has {count} levels built in, but a bootstrap data "
        f"set may need {needed}. Pass the number of levels to the model as an integer in data."
    )


def _take(
    weighting: Weighting, levels: list[Levels], arrays: Arrays, selection: Selection, take: Any
) -> Arrays:
    taken = take(arrays, weighting.axes, selection.index)
    for each, sources in zip(levels, selection.sources, strict=True):
        taken = take(taken, each.axes, sources)
    return dict(taken | {k: v.astype(arrays[k].dtype) for k, v in selection.labels.items()})


def _check_relabelling(copies: Copies, resampler: Resampler) -> frozenset[str]:
    """Compare a relabelled replicate with the original; return the sites that move with units."""
    weighting, point = copies.weighting, copies.weighting.point
    selection = copies.select(resampler.counts(0))
    whole, part = weighting.binding.terms(point), copies.terms(point, selection)
    sound = not weighting.terms_stand_alone or all(
        close(whole.log_probs[name].take(selection.index, axis), part.log_probs[name])
        for name, axis in weighting.rows.sites.items()
    )

    # The order of the levels must mean nothing, as it would in a random walk or on a map.
    rng = np.random.default_rng(0)
    orders = [rng.permutation(each.capacity) for each in copies.levels]
    labels = {
        name: np.argsort(order)[selection.labels[name] - first] + first
        for each, order in zip(copies.levels, orders, strict=True)
        for name, first in each.family.labels.items()
    }
    sources = [each[order] for each, order in zip(selection.sources, orders, strict=True)]
    shuffled = copies.terms(point, selection._replace(labels=labels, sources=sources))
    sums = jax.tree.map(np.sum, [part.log_probs, shuffled.log_probs])
    if not (sound and all(close(sums[0][name], sums[1][name]) for name in sums[0])):
        raise entangled(sorted(copies.own_latents))
    changed = {name for name, value in whole.values.items() if not close(value, part.values[name])}
    return frozenset(changed | copies.own_latents | weighting.moving)
