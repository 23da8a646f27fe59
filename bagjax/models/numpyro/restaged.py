"""Replicates for which the model's own code is run, on their physically resampled rows.

This is the slow path, for a model that needs copies of its units and also the data's values, or
statistics of data sets that differ in size. Each replicate costs a trace of the model, but nothing
is compiled for it: its `recording` is padded to fixed shapes, and played by one program.

A replicate may lack some kind of row altogether, such as a missing value or a rare level, and then
records other steps. It is run again with all the original rows after its own, which count as
padding. That would change a statistic, so a model with one is refused if it comes to this.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bagjax._compat import runtime
from bagjax.common.checks import Unsupported, listing
from bagjax.core.problem import Arrays
from bagjax.core.schemes import Scheme, Units
from bagjax.inference.density import Cost, DeviceArrays
from bagjax.models.numpyro import layout
from bagjax.models.numpyro.binding import BoundModel, Evaluation, close, take_rows
from bagjax.models.numpyro.density import NumPyroDensity, RowWeights
from bagjax.models.numpyro.effects import RandomEffects, entangled, own_latents
from bagjax.models.numpyro.lead import label_columns
from bagjax.models.numpyro.pointwise.subsets import OnAllRows
from bagjax.models.numpyro.recording import Padding, Recording, padding_of
from bagjax.models.numpyro.weighted_model import Method, WeightedModel

#: By latent site: an axis, and the entry along it that each of a replicate's entries copies.
_Sources = dict[str, tuple[int, np.ndarray]]


@dataclass(frozen=True, eq=False)
class _DataSets:
    """Makes the model's arguments for any counts."""

    model: WeightedModel
    units: Units
    effects: list[RandomEffects]
    #: For each effect, the arguments that hold its number of levels.
    level_sizes: list[tuple[str, ...]]

    def lay_out(self, counts: np.ndarray, order: layout.Order = layout.in_order) -> RowWeights:
        return layout.lay_out(self.units, self.effects, counts, order)

    def arguments(self, rows: RowWeights) -> dict[str, Any]:
        model = self.model
        data = model.arguments_on(rows.index)
        for effect, sizes, levels in zip(self.effects, self.level_sizes, rows.sources, strict=True):
            data = take_rows(data, layout.level_axes(model, effect), levels)
            data |= dict.fromkeys(sizes, len(levels))
        for name, labels in (rows.labels | rows.level_labels).items():
            data[name] = pd.Series(labels) if isinstance(data[name], pd.Series) else labels
        return data

    def sources(self, rows: RowWeights) -> _Sources:
        model = self.model
        found = {name: (axis, rows.index) for name, axis in model.per_row.items()}
        found |= {k: (v.axis, v.entries_of(rows.index)) for k, v in model.on_some_rows.items()}
        for effect, levels in zip(self.effects, rows.sources, strict=True):
            found |= {name: (axis, levels) for name, axis in effect.latents.items()}
        return found

    def record(self, rows: RowWeights) -> Recording | None:
        """None if the model fails on these rows, or does not give their units their latents."""
        function = self.model.function
        function = function.inner if isinstance(function, OnAllRows) else function
        try:
            with runtime.precision(), np.errstate(all="ignore"):
                found = Recording.of(function, {}, self.arguments(rows))
        except Exception:  # It may say so with any error.
            return None
        shapes = {name: found.tape.kinds[slot].shape for name, slot in found.latents.items()}
        needed = self.sources(rows).items()
        return found if all(shapes[k][axis] == len(v) for k, (axis, v) in needed) else None

    @cached_property
    def amounts(self) -> np.ndarray:
        """(kind, unit): how many each unit has of whatever an axis may have an entry for."""
        model, units = self.model, self.units
        shares = model.on_some_rows
        if isinstance(model.function, OnAllRows):
            shares = model.function.shares(model.constant)
        by_row = [np.ones(model.rows.count), *(each.amounts for each in shares.values())]
        by_row += [each.amounts == 0 for each in shares.values()]
        found = [np.bincount(units.of_row + 1, each, units.count + 1)[1:] for each in by_row]
        found += [each.levels_by_unit(units.count) for each in self.effects]
        return np.array(sorted((each for each in found if each.any()), key=np.count_nonzero), int)

    def largest(self, scheme: Scheme) -> np.ndarray:
        """Counts for a data set with as much of everything as any replicate."""
        counts = np.ones(self.units.count, int)
        for amounts in self.amounts:
            if (lacking := layout.capacity(scheme, amounts)[0] - amounts @ counts) > 0:
                more = np.resize(np.flatnonzero(amounts), lacking)
                more = more[: np.searchsorted(np.cumsum(amounts[more]), lacking) + 1]
                counts += np.bincount(more, minlength=len(counts))
        return counts


@dataclass(frozen=True, eq=False, kw_only=True)
class Restaged(NumPyroDensity):
    data_sets: _DataSets
    largest: np.ndarray  #: The counts that its shapes are those of.
    template: Recording
    padding: Padding

    @property
    def num_rows(self) -> int:
        return int(self.units.row_counts(self.largest, masked=1).sum())

    @property
    def cost(self) -> Cost:
        return super().cost._replace(row_values=sum(v.size for v in self.resized.traced.values()))

    @cached_property
    def key(self) -> Hashable:
        return super().key, self.resized.compiled.fingerprint

    def data(self, precision: str) -> Arrays:
        if precision != "float64":
            raise ValueError(
                "This model's code is run for each replicate, in float64. Leave precision out."
            )
        return {}

    def weights(self, counts: np.ndarray) -> RowWeights:
        rows = self.data_sets.lay_out(counts)
        arrays = self._arguments(rows)
        if arrays is None and self.units_are_separable and self.model.is_separable:
            arrays = self._arguments(
                self.data_sets.lay_out(counts + 1, layout.last_copies_last), self._spare
            )
        if arrays is None:
            raise Unsupported(
                "The model takes other steps on some bootstrap data sets than on the whole data, "
                "as when they lack a rare level or any missing value, and it also computes "
                "statistics of their rows. Compute those before the model, and pass them in data."
            )
        sources = {
            name: np.pad(found, (0, self.shapes[name][axis] - len(found)), constant_values=-1)
            for name, (axis, found) in self.data_sets.sources(rows).items()
        }
        return RowWeights(None, None, sources=sources, arrays=arrays)

    def has_room_for(self, scheme: Scheme, indices: range) -> bool:
        amounts = self.data_sets.amounts
        return all((amounts @ (self.largest - scheme.counts(i)) >= 0).all() for i in indices)

    def origins(self, standard: NumPyroDensity, weights: RowWeights) -> np.ndarray | None:
        numbered = standard.unflatten(np.arange(standard.dimension))
        for name, (axis, _) in self._whole_sources.items():
            sources = weights.sources[name]
            numbered[name] = numbered[name].take(sources, axis)
            if self.model.sites.latent[name].is_flat:
                np.moveaxis(numbered[name], axis, 0)[sources < 0] = -1
        return self.flatten(numbered)

    def take(self, arrays: DeviceArrays, weights: RowWeights) -> DeviceArrays:
        return dict(weights.arrays)

    def on_host(self, weights: RowWeights) -> tuple[Arrays, np.ndarray | None]:
        return weights.arrays, None

    def _arguments(self, rows: RowWeights, spare: np.ndarray | int = 0) -> Arrays | None:
        found = self.data_sets.record(rows)
        if found is None or found.outline != self.template.outline:
            return None
        return self.padding.arguments(found.tape, spare=spare)

    @cached_property
    def _whole(self) -> RowWeights:
        return self.data_sets.lay_out(np.ones(self.num_units, int))

    @cached_property
    def _whole_sources(self) -> _Sources:
        return self.data_sets.sources(self._whole)

    @cached_property
    def _spare(self) -> np.ndarray:
        """The lengths that the original rows add to a recording."""
        twice = self.data_sets.lay_out(self.largest + 1)
        found = self.data_sets.record(twice)
        assert found
        return found.tape.lengths - self.template.tape.lengths


def restaged(
    model: WeightedModel, units: Units, effects: list[RandomEffects], scheme: Scheme
) -> Restaged:
    if model.has_shared_states:
        raise Unsupported(
            "The model has a discrete site that all rows share, and its code must be run on each "
            "bootstrap data set, which cannot be done together. Count its groups and compute its "
            "statistics before the model, and pass them in data."
        )
    own = own_latents(model, effects)
    counted = [model.size_arguments(e.num_levels, model.sizes or ())[-1] for e in effects]
    for level_sizes in (counted, [each[:0] for each in counted]):
        data_sets = _DataSets(model, units, effects, level_sizes)
        largest = data_sets.largest(scheme)
        template, other = (data_sets.record(data_sets.lay_out(k * largest)) for k in (1, 2))
        if template and other and template.outline == other.outline:
            break
    else:
        raise Unsupported(
            f"Site {listing(sorted(own) or model.rows.sites)} needs the rows physically repeated, "
            "but the model does not run alike on other rows. Take its numbers of rows and groups "
            "from the data, and pass each array of labels as an entry of its own."
        )
    padding = Padding.of(template.tape, other.tape)
    arguments = padding.arguments(template.tape) or {}
    resized = BoundModel.of(_player(template, padding), arguments, {})
    parts: dict[str, Any] = {"largest": largest, "template": template, "padding": padding}
    density = Restaged(
        model, units, resized, Method.REPEAT, None, own, data_sets=data_sets, **parts
    )
    density = _checked(density, scheme)
    totals = [data_sets.amounts @ scheme.counts(i) for i in range(scheme.num_bootstraps)]
    for index in np.unique(np.argmin(totals, axis=0)).tolist():  # Any refusal comes before the fit.
        density.weights(scheme.counts(index))
    return density


def _player(template: Recording, padding: Padding) -> Callable[..., None]:
    return lambda **arguments: template.play(padding.player(arguments))


def _rows_of_other_levels(
    model: WeightedModel, effects: list[RandomEffects]
) -> Iterator[tuple[str, int]]:
    """For each column that may be a fixed factor's labels: a row whose level is not the first."""
    lengths = {n for site in model.sites.latent.values() for n in site.shape or (1,)}
    own = {entry for effect in effects for entry in effect.lookups}
    for (entry, _), column in label_columns(model, model.inputs.given).items():
        levels = pd.factorize(column)[0]
        if entry not in own and levels.max() > 0 and lengths & {levels.max(), levels.max() + 1}:
            yield entry, int(np.argmax(levels > 0))


def _checked(density: Restaged, scheme: Scheme) -> Restaged:
    """Compare a replicate with a shuffled one, and with the original data; and those with their
    padded recording."""
    model, data_sets = density.model, density.data_sets
    whole, counts = model.evaluate(model.point), 1 + scheme.counts(0)

    def copied(arrays: Arrays, sources: _Sources) -> Arrays:
        return arrays | {k: arrays[k].take(found, axis) for k, (axis, found) in sources.items()}

    def exactly(rows: RowWeights) -> Evaluation:
        bound = BoundModel.of(model.function, {}, data_sets.arguments(rows))
        return bound.evaluate(copied(model.point, data_sets.sources(rows)))

    def has_same_priors(found: Evaluation, sources: _Sources) -> bool:
        try:
            expected = copied(whole.entry_log_probs, sources)
        except (IndexError, ValueError):  # A prior that has no log-probability for each entry.
            return False
        given = found.entry_log_probs
        return all(close(v, given[k][tuple(map(slice, v.shape))]) for k, v in expected.items())

    rows = data_sets.lay_out(counts)
    shuffled = layout.as_they_appear(data_sets.lay_out(counts, layout.shuffled), data_sets.effects)
    part, other = exactly(rows), exactly(shuffled)
    for entry, row in _rows_of_other_levels(model, data_sets.effects):
        moved = exactly(layout.as_they_appear(layout.beginning_with(rows, row), data_sets.effects))
        if not all(close(v.sum(), moved.log_probs[k].sum()) for k, v in part.log_probs.items()):
            raise Unsupported(
                f"The model numbers the labels in {entry!r} as they appear, so its coefficients "
                "would swap places between bootstrap data sets. Number them in sorted order, as "
                "pd.factorize does with sort=True."
            )
    expected = take_rows(whole.log_probs, model.rows.sites, rows.index)
    alone = all(close(expected[name], part.log_probs[name]) for name in model.rows.sites)
    alone &= has_same_priors(part, data_sets.sources(rows))
    density = replace(density, units_are_separable=alone)

    weights, sources = density.weights(np.ones_like(counts)), density._whole_sources
    point = copied(model.point, {k: (axis, weights.sources[k]) for k, (axis, _) in sources.items()})
    padded = density.evaluate(point, weights)
    observed = density.resized.sites.observed.keys() - map(padding_of, sources)
    totals = [
        sum(found.log_probs[name].sum() for name in names)
        for found, names in ((whole, model.sites.observed), (padded, observed))
    ]
    is_unordered = all(close(v.sum(), other.log_probs[k].sum()) for k, v in part.log_probs.items())
    if not (is_unordered and close(*map(np.asarray, totals)) and has_same_priors(padded, sources)):
        if density.own_latents:
            raise entangled(sorted(density.own_latents))
        raise Unsupported(
            f"The model's statistics of the rows of site {listing(model.rows.sites)} cannot be "
            "computed on bootstrap data sets that differ in size. Compute them before the model, "
            "and pass them in data."
        )
    unit_specific = {
        name
        for name, value in part.values.items()
        if not (close(value, other.values[name]) and close(padded.values[name], whole.values[name]))
        or value.shape != whole.values[name].shape
    }
    return replace(density, unit_specific=frozenset(unit_specific) | density.own_latents)
