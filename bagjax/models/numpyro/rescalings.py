"""Like `statistics`, where NumPy or pandas computes them, out of JAX's sight.

All that a recording shows of them is its constants. Centring and scaling make a row's constants in
one data set an affine function of those in another, also where it is squared or multiplied
afterwards. So new rows are run after the fitted ones, which show the map back to the whole data,
and each replicate's rows show its own map from there. Every map is checked to be exact.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from bagjax._compat import runtime
from bagjax._compat.tape import Player, Tape
from bagjax.core.problem import Arrays
from bagjax.models.numpyro.lead import after_fitted
from bagjax.models.numpyro.recording import Padding, Recording
from bagjax.models.numpyro.weighted_model import WeightedModel

_MAP, _OTHERS = "(rescaling)", "(statistics)"
_MOST_COLUMNS = 100
#: The sites' unit: so small that the model's probes keep its constants valid.
_UNIT = 1e-3


class Unfixable(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "The model uses statistics of its data that bagjax cannot hold fixed, such as ranks "
            "or knots that NumPy or pandas computes. On new data it would predict wrongly. Compute "
            "them before the model, and fit it again."
        )


class _Constants(NamedTuple):
    """Their slots, by what they vary with."""

    rows: dict[int, int]  #: All that have rows, and the axis of those.
    rescaled: list[int]  #: Those of them in which a row's entries vary with the other rows.
    statistics: list[int]
    fixed: list[int]  #: The rest, but for those that vary with the number of rows alone.


@dataclass(frozen=True, eq=False)
class Rescalings:
    """Call it as the model. Its sites are a data set's distances from the whole data."""

    model: WeightedModel

    @property
    def names(self) -> list[str]:
        return [_MAP] * bool(self._slots.rescaled) + [_OTHERS] * bool(self._slots.statistics)

    def __call__(self, **data: Any) -> None:
        slots, count, own = self._slots, self.model.rows.count, self._record(data)
        joined = self._record(after_fitted(self.model, np.arange(count), data)).tape
        if own.outline != self._whole.outline:
            raise ValueError("The model takes other steps on so few rows. Give it more of them.")
        if joined.outline != self._whole.tape.outline:
            raise Unfixable
        whole = self._whole.tape.constants
        values: dict[int, Any] = own.tape.constants | {slot: whole[slot] for slot in slots.fixed}
        for slot, axis in slots.rows.items():
            values[slot] = np.delete(joined.constants[slot], np.s_[:count], axis)

        # New rows can move an extreme that is tied in the fitted ones, and so in every replicate.
        steady = sorted(slots.rows.keys() & slots.fixed)
        if moved := [k for k in steady if not self._is_same(joined, k, range(count), slots.rows)]:
            if not all(map(self._is_number, moved)):
                raise Unfixable
            self._fill(values, moved, self._new_columns(joined, moved))
        if slots.rescaled:
            new, centre = self._new_columns(joined, slots.rescaled), self._fitted.mean(0)
            scale = _unit(self._fitted.std(0))
            shift = _site(_MAP, (len(scale) + 1, len(scale))) * scale
            self._fill(values, slots.rescaled, new + _design((new - centre) / scale) @ shift)
        if slots.statistics:
            found = self._statistics(self._whole.tape)
            found = found + _unit(found) * _site(_OTHERS, found.shape)
            self._fill(values, slots.statistics, found[None])
        own.play(Player(own.tape, values))

    def sites(self, data_sets: Iterable[np.ndarray]) -> Arrays:
        """Their values along a first axis, for data sets with these counts of each row."""
        found: dict[str, list[np.ndarray]] = {name: [] for name in self.names}
        for counts in data_sets:
            recording = self._on(rows := np.arange(len(counts)).repeat(counts))
            self._check(recording, rows)
            tape = recording.tape
            if _MAP in found:
                centre, scale = self._fitted.mean(0), _unit(self._fitted.std(0))
                before, after = (
                    (k - centre) / scale
                    for k in (self._fitted, self._columns(tape, self._slots.rescaled))
                )
                found[_MAP].append(_shift(np.vstack([before[rows], before]), after))
            if _OTHERS in found:
                whole = self._statistics(self._whole.tape)
                found[_OTHERS].append((self._statistics(tape) - whole) / _unit(whole))
        return {name: np.array(values) / _UNIT for name, values in found.items()}

    @cached_property
    def _slots(self) -> _Constants:
        count, whole = self.model.rows.count, self._whole.tape
        doubled = self._on(np.tile(np.arange(count), 2)).tape
        if doubled.outline != whole.outline:
            raise Unfixable
        elastic = Padding.of(doubled, whole).elastic
        rows = {
            slot: int(np.argmax(elastic[whole.axes(slot)]))
            for slot in whole.constants
            if elastic[whole.axes(slot)].any()
        }
        # One half lacks an extreme, and the last set has all the levels if row 0 can be spared.
        rng, varying = np.random.default_rng(0), set[int]()
        halves = [np.resize(each, count) for each in np.array_split(rng.permutation(count), 2)]
        for taken in [*halves, np.maximum(np.arange(count), 1)]:
            if (other := self._on(taken).tape).outline == whole.outline:
                alike = whole.constants if (other.lengths == whole.lengths).all() else rows
                varying |= {slot for slot in alike if not self._is_same(other, slot, taken, rows)}
        numbers = sorted(filter(self._is_number, varying))
        rescaled = [slot for slot in numbers if slot in rows]
        sized = {
            k for k in whole.constants.keys() - rows if not self._is_same(doubled, k, None, {})
        }
        if sum(whole.constants[slot].size for slot in rescaled) > _MOST_COLUMNS * count:
            raise Unfixable
        fixed = whole.constants.keys() - numbers - (sized - varying)
        return _Constants(rows, rescaled, [k for k in numbers if k not in rows], sorted(fixed))

    @cached_property
    def _whole(self) -> Recording:
        return self._on(np.arange(self.model.rows.count))

    @cached_property
    def _fitted(self) -> np.ndarray:
        return self._columns(self._whole.tape, self._slots.rescaled)

    def _new_columns(self, joined: Tape, slots: list[int]) -> np.ndarray:
        """Those of the rows after the fitted ones, under the whole data's statistics."""
        columns, fitted = (self._columns(tape, slots) for tape in (joined, self._whole.tape))
        new = columns[len(fitted) :]
        return new + _design(new) @ _shift(columns, fitted)

    def _fill(self, values: dict[int, Any], slots: list[int], columns: Any) -> None:
        """The reverse of `_columns`."""
        ends = np.cumsum([values[slot].size // len(columns) for slot in slots])
        for slot, part in zip(slots, jnp.split(columns, ends[:-1], 1), strict=True):
            old, axis = values[slot], self._slots.rows.get(slot)
            new = (part if old.dtype.kind == "f" else jnp.round(part)).astype(old.dtype)
            if axis:
                new = jnp.moveaxis(new.reshape(np.moveaxis(old, axis, 0).shape), 0, axis)
            values[slot] = new.reshape(old.shape)

    def _check(self, recording: Recording, rows: np.ndarray) -> None:
        """That all else is as on the whole data. Rows that lack some groups renumber the rest."""
        slots, whole, tape = self._slots, self._whole, recording.tape
        if recording.outline != whole.outline:
            raise Unfixable
        lacks_groups = any(
            tape.kinds[k].shape != whole.tape.kinds[k].shape for k in whole.latents.values()
        )
        fixed = set(slots.fixed) - (self._labels if lacks_groups else set())
        if not all(self._is_same(tape, slot, rows, slots.rows) for slot in fixed):
            raise Unfixable

    def _is_same(self, tape: Tape, slot: int, rows: Any, axes: dict[int, int]) -> bool:
        expected, found = self._whole.tape.constants[slot], tape.constants[slot]
        if slot in axes:
            expected = expected.take(rows, axes[slot])
            found = found.take(range(len(rows)), axes[slot])
        return expected.shape == found.shape and np.allclose(expected, found, 1e-12, 0, True)

    def _is_number(self, slot: int) -> bool:
        return self._whole.tape.kinds[slot].dtype.kind in "fi" and slot not in self._labels

    @cached_property
    def _labels(self) -> set[int]:
        """The whole numbers that pick out entries, which no map should touch."""
        tape = self._whole.tape
        indices = {step.inputs[1] for step in tape.steps if step.name == "gather"}
        whole = (slot for slot in tape.constants if tape.kinds[slot].dtype.kind in "iu")
        return {slot for slot in whole if indices & tape.made_from([slot])}

    def _columns(self, tape: Tape, slots: list[int]) -> np.ndarray:
        parts = (np.moveaxis(tape.constants[slot], self._slots.rows[slot], 0) for slot in slots)
        return np.hstack([each.reshape(len(each), -1) for each in parts], dtype=float)

    def _statistics(self, tape: Tape) -> np.ndarray:
        return np.concatenate([tape.constants[slot].ravel() for slot in self._slots.statistics])

    def _on(self, rows: np.ndarray) -> Recording:
        return self._record(self.model.arguments_on(rows))

    def _record(self, data: dict[str, Any]) -> Recording:
        with runtime.precision(), np.errstate(all="ignore"):
            return Recording.of(self.model.function, {}, data)


def _shift(columns: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The affine map that moves the first rows of the columns to the targets, and that those rows
    settle for the later ones too. Each column's is made from itself alone, if it can be."""
    design, known = _design(columns), len(targets)
    if not (np.isfinite(columns).all() and np.isfinite(targets).all()):
        raise Unfixable
    found = np.zeros((design.shape[1], columns.shape[1]))
    for column, change in enumerate((targets - columns[:known]).T):
        for used in ([0, column + 1], list(range(len(found)))):
            part = design[:known, used]
            weights, _, rank, _ = np.linalg.lstsq(part, change, 1e-10)
            is_exact = (
                np.abs(part @ weights - change).max() <= 1e-9 * np.abs(targets[:, column]).max()
            )
            # Columns that are free to take any values would fit so few distinct rows anyhow.
            is_settled = rank == np.linalg.matrix_rank(design[:, used], rtol=1e-10)
            if is_exact and is_settled and (len(used) == 2 or len(np.unique(part, axis=0)) > rank):
                found[used, column] = weights
                break
        else:
            raise Unfixable
    return found


def _design(columns: np.ndarray) -> np.ndarray:
    return np.c_[np.ones(len(columns)), columns]


def _site(name: str, shape: tuple[int, ...]) -> Any:
    return _UNIT * numpyro.sample(name, dist.Normal().expand(shape).to_event())


def _unit(whole: np.ndarray) -> np.ndarray:
    return np.where(whole == 0, 1, np.abs(whole))
