"""The statistics that a model computes of its rows, such as a mean, made into latent sites.

On new rows the model would compute other ones, and predict wrongly. With each draw carrying those
of the data set that it was fitted to, the rows no longer depend on each other, and all that holds
for an ordinary model holds again.

In a recording of the model, a statistic is a value that comes from the rows and from no latent
site, and whose shape does not change with their number.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from bagjax._compat import runtime
from bagjax._compat.tape import Player, Tape
from bagjax.core.problem import Arrays
from bagjax.models.numpyro.binding import bind, close
from bagjax.models.numpyro.pointwise.terms import Merged
from bagjax.models.numpyro.recording import Padding, Recording
from bagjax.models.numpyro.rescalings import Rescalings
from bagjax.models.numpyro.weighted_model import WeightedModel
from bagjax.models.numpyro.weighting import find_weighting

#: A site's unit, as a share of the statistic: so small that the model's probes keep it valid.
_UNIT = 1e-3


@dataclass(frozen=True, eq=False)
class Statistics:
    """Call it as the model. Each of its sites is a statistic's distance from the whole data's."""

    model: WeightedModel
    traced: tuple[str, ...]  #: The entries that they can be seen to come from.
    slots: tuple[int, ...] = ()

    @classmethod
    def of(cls, model: WeightedModel) -> "Statistics":
        floats = (name for name, each in model.inputs.arrays.items() if each.dtype.kind == "f")
        found = cls(model, tuple(model.traced or floats))
        found = replace(found, slots=found._frontier())
        found._of_whole  # noqa: B018 - It cannot be computed within a trace.
        return found

    @property
    def names(self) -> list[str]:
        return [f"(statistic {number})" for number in range(len(self.slots))]

    def __call__(self, **data: Any) -> None:
        recording, arrays = self._record(data)
        tape = recording.tape
        if tape.outline != self._doubled.outline:
            raise ValueError("The model takes other steps on so few rows. Give it more of them.")
        values = tape.constants | dict(zip(tape.inputs, jax.tree.leaves(arrays), strict=True))
        for name, slot, whole in zip(self.names, self.slots, self._of_whole, strict=True):
            distance = numpyro.sample(name, dist.Normal().expand(whole.shape).to_event())
            value, kind = whole + _unit(whole) * distance, tape.kinds[slot].dtype
            values[slot] = (value if kind.kind == "f" else jnp.round(value)).astype(kind)
        recording.play(Player(tape, values))

    def sites(self, data_sets: Iterable[np.ndarray]) -> Arrays:
        """Their values along a first axis, for data sets with these counts of each row."""
        found = zip(*self._computed(list(data_sets)), strict=True)
        return {
            name: (np.array(values) - whole) / _unit(whole)
            for name, values, whole in zip(self.names, found, self._of_whole, strict=True)
        }

    @cached_property
    def _of_whole(self) -> list[np.ndarray]:
        return self._computed([np.ones(self.model.rows.count, int)])[0]

    @cached_property
    def _doubled(self) -> Tape:
        return self._tape(2 * self.model.rows.count)

    def _computed(self, data_sets: list[np.ndarray]) -> list[list[np.ndarray]]:
        """By one program, on padded rows. A mean's divisor is among each size's constants."""
        model, sizes = self.model, [int(counts.sum()) for counts in data_sets]
        room = model.rows.count * max(2, -(-max(sizes) // model.rows.count))
        tapes = {n: self._tape(n).only(self.slots) for n in {room, model.rows.count, *sizes}}
        padding, program, found = Padding.of(tapes[room], tapes[model.rows.count]), None, []

        def statistics(arguments: Arrays) -> list[jax.Array]:
            return list(map(padding.player(arguments).__getitem__, tapes[room].outputs))

        for counts, size in zip(data_sets, sizes, strict=True):
            data = self.model.arguments_on(np.arange(len(counts)).repeat(counts))
            arguments = padding.arguments(
                tapes[size], {k: np.asarray(data[k]) for k in self.traced}
            )
            with runtime.precision():
                program = program or runtime.compiled_by_content(statistics, arguments, quick=True)
                found.append([np.asarray(each, float) for each in program(arguments)])
        return found

    def _frontier(self) -> tuple[int, ...]:
        """The statistics that go into anything but other statistics."""
        recording = self._record(self.model.arguments_on(np.arange(self.model.rows.count)))[0]
        tape = recording.tape
        elastic = Padding.of(self._doubled, tape).elastic
        on_rows = {slot for slot in range(len(tape.kinds)) if elastic[tape.axes(slot)].any()}
        found = tape.made_from(on_rows.intersection(tape.inputs)) - on_rows
        found -= tape.made_from(recording.latents.values())
        mixed = (step for step in tape.steps if not found.issuperset(step.outputs))
        return tuple(
            sorted(found.intersection([*tape.outputs, *(k for s in mixed for k in s.inputs)]))
        )

    def _tape(self, size: int) -> Tape:
        return self._record(
            self.model.arguments_on(np.resize(np.arange(self.model.rows.count), size))
        )[0].tape

    def _record(self, data: dict[str, Any]) -> tuple[Recording, dict[str, Any]]:
        arrays = {k: data[k] for k in self.traced}
        arrays = {k: v if isinstance(v, jax.Array) else np.asarray(v) for k, v in arrays.items()}
        with runtime.precision():
            rest = {name: value for name, value in data.items() if name not in arrays}
            return Recording.of(self.model.function, arrays, rest), arrays


def frozen(model: WeightedModel) -> tuple[Statistics | Rescalings, WeightedModel] | None:
    """Its statistics, and the model that has them as sites; None if that cannot be made."""
    makers: list[Callable] = [Statistics.of] if model.traced else [Statistics.of, Rescalings]
    for make in () if isinstance(model.function, Merged) else makers:
        try:
            inputs = replace(model.inputs, function=(found := make(model)))
            other = find_weighting(inputs, bind(inputs), model.choice, ordered=True)
        except Exception:  # NumPy needs the values, and may say so with any error.
            continue
        at_whole = {name: np.zeros(other.sites.latent[name].shape) for name in found.names}
        before, after = model.evaluate(model.point), other.evaluate(model.point | at_whole)
        is_same = all(close(each, after.log_probs[k]) for k, each in before.log_probs.items())
        # A statistic of each group would be another group's in a replicate.
        is_shared = all(other.sites.latent[name].indexed_by is None for name in found.names)
        if is_same and is_shared and other.likelihood_is_separable:
            return found, other
    return None


def _unit(whole: np.ndarray) -> np.ndarray:
    return _UNIT * np.where(whole == 0, 1, np.abs(whole))
