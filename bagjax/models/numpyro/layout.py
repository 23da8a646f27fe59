"""Where a replicate's physical copies of its units go: their rows, and their groups' new levels."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from bagjax.core.schemes import Scheme, Units
from bagjax.models.numpyro.density import RowWeights, padded
from bagjax.models.numpyro.effects import RandomEffects
from bagjax.models.numpyro.sites import Axes, axes_of_length
from bagjax.models.numpyro.weighted_model import WeightedModel
from bagjax.models.templates import Built

#: An order for some slots, given which of them hold the last copy of a unit or a level.
Order = Callable[[np.ndarray], np.ndarray]


def in_order(is_last: np.ndarray) -> np.ndarray:
    return np.arange(len(is_last))


def last_copies_last(is_last: np.ndarray) -> np.ndarray:
    return np.argsort(is_last, kind="stable")


def shuffled(is_last: np.ndarray) -> np.ndarray:
    """It should change nothing."""
    return np.random.default_rng(len(is_last)).permutation(len(is_last))


def lay_out(
    units: Units,
    effects: Sequence[RandomEffects],
    counts: np.ndarray,
    order: Order = in_order,
    capacities: Sequence[int] | None = None,
) -> RowWeights:
    """`capacities` are for the rows and each effect's levels. Padding has the weight 0."""
    by_level = {each: np.pad(counts, (0, 1))[each.unit_of_level] for each in effects}
    wanted = [units.row_counts(counts, masked=1), *by_level.values()]
    room = capacities or [int(each.sum()) for each in wanted]
    rows = _copies(wanted[0], room[0], order, is_unit=units.of_row >= 0)
    levels = [_copies(*pair, order) for pair in zip(wanted[1:], room[1:], strict=True)]
    copies = dict(zip(effects, levels, strict=True))
    labels: dict[str, np.ndarray] = {}
    level_labels: dict[str, np.ndarray] = {}
    for effect, (_, _, _, place) in copies.items():
        firsts = np.cumsum(by_level[effect]) - by_level[effect]
        for entry, lookup in effect.lookups.items():
            source, copy, _, _ = rows if lookup.parent is None else copies[lookup.parent]
            # Only a masked row can point past the end, and it does not count.
            new = place.take(firsts[lookup.levels[source]] + copy, mode="clip") + lookup.first
            (labels if lookup.parent is None else level_labels)[entry] = new.astype(np.int32)
    return RowWeights(rows[0], rows[2], labels, [each[0] for each in levels], level_labels)


def beginning_with(rows: RowWeights, row: int) -> RowWeights:
    """The same replicate, with the copies of this row first."""
    order = np.argsort(rows.index != row, kind="stable")
    labels = {entry: each[order] for entry, each in rows.labels.items()}
    return rows._replace(index=rows.index[order], weight=rows.weight[order], labels=labels)


def as_they_appear(rows: RowWeights, effects: Sequence[RandomEffects]) -> RowWeights:
    """The same replicate, with its levels in the order of their first rows, as a model may number
    them. Nested levels stay as they are."""
    labels, sources = dict(rows.labels), list(rows.sources)
    for place, effect in enumerate(() if rows.level_labels else effects):
        for entry, lookup in effect.lookups.items():
            levels, order = pd.factorize(rows.labels[entry] - lookup.first)
            if len(order) == len(sources[place]):
                labels[entry], sources[place] = levels + lookup.first, rows.sources[place][order]
    return rows._replace(labels=labels, sources=sources)


def capacity(scheme: Scheme, amounts: np.ndarray, extra: int = 0) -> tuple[int, bool]:
    """Room for any replicate's total of an amount for each unit, and whether that total varies."""
    totals = scheme.totals(amounts)
    if not scheme.is_random or (np.ptp(amounts) == 0 and scheme.has_fixed_total):
        return int(totals.max()) + extra, bool(np.ptp(totals))
    # So much room that it hardly ever depends on B, which would change every replicate's draws.
    room = math.ceil(totals.max() + 3 * totals.std())
    actual = [scheme.counts(index) @ amounts for index in range(scheme.num_bootstraps)]
    return int(max(room, *actual)) + extra, bool(np.ptp([*totals, *actual]))


def level_axes(model: WeightedModel, effect: RandomEffects) -> Axes:
    """The data entries with a value for each level."""
    reads = frozenset().union(*model.sites.needs.values())
    if isinstance(model.function, Built):
        reads -= set(model.function.whole_table_entries)
    shapes = {k: v for k, v in model.inputs.shapes.items() if k in reads or not model.traced}
    return axes_of_length(effect.num_levels, shapes, model.axes)


def _copies(
    counts: np.ndarray, room: int, order: Order, is_unit: np.ndarray | bool = True
) -> tuple[np.ndarray, ...]:
    """For each slot: what it copies, which copy it is, and whether it is real and not padding.

    The last array gives the slot of each copy, in the order of what they copy.
    """
    source = np.repeat(np.arange(len(counts)), counts)
    copy = np.arange(len(source)) - np.repeat(np.cumsum(counts) - counts, counts)
    slots = order(padded(copy == np.where(is_unit, counts - 1, -1)[source], room, 0))
    columns = padded(source, room), padded(copy, room), padded(copy >= 0, room, 0)
    return *(column[slots] for column in columns), np.argsort(slots)
