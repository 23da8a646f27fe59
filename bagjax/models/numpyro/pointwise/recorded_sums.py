"""Summed factors in a model that needs its data's values, and so cannot run on one traced row.

The model is recorded, and the factor's last steps are read backwards, through signs, additions and
scalar multiples, to its sums. What each of them adds up becomes a factor of its own.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import CondIndepStackFrame

from bagjax._compat import runtime
from bagjax._compat.tape import Player, Step
from bagjax.models.numpyro.attribution import Shares
from bagjax.models.numpyro.binding import BoundModel, take_rows
from bagjax.models.numpyro.inputs import Inputs
from bagjax.models.numpyro.pointwise.terms import Merged, emit_terms
from bagjax.models.numpyro.recording import Recording
from bagjax.models.numpyro.rows import Choice, candidates
from bagjax.models.numpyro.sites import axes_of_length, is_prior


@dataclass(frozen=True, eq=False)
class _Unsummed(Merged):
    names: list[str]

    def __call__(self, **data: Any) -> None:
        recording = Recording.of(self.inner, {}, data)
        player = Player(recording.tape, dict(recording.tape.constants))
        others = [site for site in recording.sites if site.name not in self.names]
        replace(recording, sites=others).play(player)
        sums = _Sums(player, {step.outputs[0]: step for step in recording.tape.steps})
        for name in self.names:
            total, *rest = recording.slots_of(name)
            scale = player[rest[0]] if len(rest) > 2 else 1
            for number, terms in enumerate(sums.parts(total)):
                # One plate says that the parts of a factor are on the same rows.
                plates = [CondIndepStackFrame(name, -terms.ndim, n) for n in terms.shape[:1]]
                label = f"{name} ({number + 1})" if number else name
                emit_terms([label], scale * terms, plates=plates)


@dataclass(frozen=True)
class _Sums:
    player: Player
    makers: dict[int, Step]

    def parts(self, slot: int) -> Iterator[jax.Array]:
        """Arrays whose entries add up to this scalar."""
        step, value = self.makers.get(slot), self.player.__getitem__
        if step is None or not self._has_sum(slot):
            yield jnp.asarray(value(slot))
        elif step.name == "reduce_sum":
            yield value(step.inputs[0])
        elif step.name == "dot_general":
            yield value(step.inputs[0]) * value(step.inputs[1])
        elif step.name in ("mul", "div"):
            summed, other = step.inputs if self._has_sum(step.inputs[0]) else step.inputs[::-1]
            times = value(other) if step.name == "mul" else 1 / value(other)
            yield from (times * each for each in self.parts(summed))
        else:
            signs = {"neg": [-1], "sub": [1, -1]}.get(step.name, [1, 1])
            for sign, each in zip(signs, step.inputs, strict=False):
                yield from (sign * part for part in self.parts(each))

    def _has_sum(self, slot: int) -> bool:
        if (step := self.makers.get(slot)) is None or self.player.tape.kinds[slot].shape:
            return False
        if step.name in ("reduce_sum", "dot_general"):
            return self.player.tape.kinds[step.inputs[0]].dtype.kind == "f"
        if step.name in ("mul", "div"):  # A product of two sums is no sum.
            first, second = map(self._has_sum, step.inputs)
            return first != second and (first or step.name == "mul")
        is_linear = step.name in ("add", "sub", "neg", "convert_element_type", "copy")
        return is_linear and any(map(self._has_sum, step.inputs))


def unsummed(model: BoundModel, inputs: Inputs, choice: Choice) -> Callable | None:
    """None also if something of the rows is left in a total, which `rows` then refuses."""
    sites = candidates(model.sites.observed, choice)
    lone = [k for k, site in sites.items() if site.is_factor and not (site.shape or site.is_masked)]
    lone = [name for name in lone if not is_prior(name)]
    if model.traced or not (names := vary_with_rows(model, inputs, lone)):
        return None
    function = _Unsummed(model.function, names)
    split = BoundModel.of(function, {}, model.constant)
    new = split.sites.observed.keys() - (model.sites.observed.keys() - names)
    grows = Shares.of(split, axes_of_length(inputs.longest, inputs.shapes))
    return (
        function if grows and not vary_with_rows(split, inputs, new - grows.sites.keys()) else None
    )


def vary_with_rows(model: BoundModel, inputs: Inputs, names: Collection[str]) -> list[str]:
    """Those of these sites that are not the same when the data hold each row twice."""
    count, axes = inputs.longest, axes_of_length(inputs.longest, inputs.shapes)
    if not (names and axes and (shares := Shares.of(model, axes))):
        return []
    doubled = take_rows(model.constant, axes, np.tile(np.arange(count), 2))
    with runtime.precision():
        data_sets = model.constant, doubled | dict.fromkeys(shares.sizes, 2 * count)
        both = [Recording.of(model.function, {}, data) for data in data_sets]

    def varies(name: str) -> bool:
        one, other = (each.tape.only(each.slots_of(name)) for each in both)
        if one.outline != other.outline or (one.lengths != other.lengths).any():
            return True
        pairs = zip(one.constants.values(), other.constants.values(), strict=True)
        return not all(np.allclose(*pair, 1e-9, 0, equal_nan=True) for pair in pairs)

    return list(filter(varies, names))
