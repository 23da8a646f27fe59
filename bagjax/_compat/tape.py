"""A traced function as a flat list of steps, which can be played again on other constants.

It reads the names and parameters of JAX's primitives, and binds them. Neither is stable.
"""

import enum
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

#: Parameters that only repeat the shape of a step's result.
_SHAPES = {"shape", "new_sizes", "slice_sizes", "limit_indices"}
#: For the steps that mix the entries along an axis: the value that would make no difference.
_NEUTRAL = {
    **{"reduce_sum": 0, "reduce_or": 0, "reduce_prod": 1, "reduce_and": 1},
    **{"reduce_max": -np.inf, "argmax": -np.inf},
    **{"reduce_min": np.inf, "argmin": np.inf, "sort": np.inf},
}


class Step(NamedTuple):
    equation: JaxprEqn
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.equation.primitive.name


@dataclass(eq=False)
class Tape:
    """Each value has a numbered slot. Calls of `jit` are spelt out, and dead steps left out."""

    steps: list[Step] = field(default_factory=list)
    kinds: list[Any] = field(default_factory=list)  #: The shape and type of each slot.
    constants: dict[int, np.ndarray] = field(default_factory=dict)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, function: Callable[..., object], *arguments: object) -> "Tape":
        closed, tape = jax.make_jaxpr(function)(*arguments), cls()
        tape.inputs = [tape._new(var) for var in closed.jaxpr.invars]
        return tape.only(tape._spell_out(closed, tape.inputs))

    def only(self, outputs: Sequence[int]) -> "Tape":
        """With just the steps that these slots need, and the slots numbered anew."""
        needed, steps = set(outputs), list[Step]()
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
                steps.append(step)
        steps.reverse()
        used = (slot for step in steps for slot in step.inputs + step.outputs)
        order = dict.fromkeys([*self.inputs, *used, *outputs])
        new = {old: number for number, old in enumerate(order)}.__getitem__
        constants = {slot: self.constants[slot] for slot in order if slot in self.constants}
        return Tape(
            [Step(s.equation, (*map(new, s.inputs),), (*map(new, s.outputs),)) for s in steps],
            [self.kinds[slot] for slot in order],
            {new(k): np.asarray(v, self.kinds[k].dtype) for k, v in constants.items()},
            list(map(new, self.inputs)),
            list(map(new, outputs)),
        )

    @cached_property
    def outline(self) -> list[object]:
        """Equal for two tapes that differ only in their constants and the lengths of axes."""
        steps = [(each.name, *each[1:], _settings(each.equation.params)) for each in self.steps]
        return [steps, self.outputs, [(each.dtype, len(each.shape)) for each in self.kinds]]

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of every axis of every slot."""
        return np.array([length for each in self.kinds for length in each.shape], int)

    def axes(self, slot: int) -> slice:
        """Its place among the `lengths`."""
        return slice(self._firsts[slot], self._firsts[slot + 1])

    def made_from(self, slots: Iterable[int]) -> set[int]:
        found = set(slots)
        for step in self.steps:
            if not found.isdisjoint(step.inputs):
                found.update(step.outputs)
        return found

    @cached_property
    def _firsts(self) -> list[int]:
        return np.cumsum([0, *(len(each.shape) for each in self.kinds)]).tolist()

    def _new(self, var: Any) -> int:
        self.kinds.append(var.aval)
        return len(self.kinds) - 1

    def _spell_out(self, closed: Any, inputs: Iterable[int]) -> list[int]:
        slots = dict(zip(closed.jaxpr.invars, inputs, strict=True))
        constants = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))

        def slot(var: Any) -> int:
            # Each use of a constant has its own, since equal ones are shared only by chance.
            if isinstance(var, Literal) or var in constants:
                new = self._new(var)
                self.constants[new] = var.val if isinstance(var, Literal) else constants[var]
                return new
            return slots[var]

        for equation in closed.jaxpr.eqns:
            given = tuple(map(slot, equation.invars))
            if equation.primitive.name == "jit":
                made = self._spell_out(equation.params["jaxpr"], given)
            else:
                made = list(map(self._new, equation.outvars))
                self.steps.append(Step(equation, given, tuple(made)))
            slots.update(zip(equation.outvars, made, strict=True))
        return list(map(slot, closed.jaxpr.outvars))


class Player:
    """Runs a tape as far as it is asked to. A slot that has a value already keeps it.

    With `real` lengths for the tape's `elastic` axes, whatever lies beyond them is padding, which
    sums, extremes, products of matrices and scatters pass over.
    """

    def __init__(
        self,
        tape: Tape,
        values: dict[int, Any],
        elastic: np.ndarray | None = None,
        real: jax.Array | None = None,
    ) -> None:
        self.tape, self.values, self._real = tape, values, real
        self._elastic = np.zeros(len(tape.lengths), bool) if elastic is None else elastic
        self._steps = iter(tape.steps)

    def __getitem__(self, slot: int) -> Any:
        while slot not in self.values:
            if (step := next(self._steps)).outputs[0] not in self.values:
                primitive = step.equation.primitive
                params = primitive.get_bind_params(step.equation.params)
                made = primitive.bind(*self._operands(step), **params)
                self.values.update(
                    zip(step.outputs, made if primitive.multiple_results else [made], strict=True)
                )
        return self.values[slot]

    def is_real(self, slot: int, axes: Collection[int] | None = None) -> jax.Array | None:
        """Which of a slot's entries are not padding along these axes; None if none can be."""
        place, shape, found = self.tape.axes(slot), self.tape.kinds[slot].shape, None
        for axis in np.flatnonzero(self._elastic[place]).tolist():
            if self._real is not None and (axes is None or axis in axes):
                inside = lax.broadcasted_iota(int, shape, axis) < self._real[place.start + axis]
                found = inside if found is None else found & inside
        return found

    def _operands(self, step: Step) -> list[Any]:
        params, name = step.equation.params, step.name
        mixed: dict[int, tuple[Collection[int] | None, float]] = {}
        if name in _NEUTRAL:
            mixed = {
                0: (params["axes"] if "axes" in params else [params["dimension"]], _NEUTRAL[name])
            }
        elif name == "dot_general":
            mixed = {n: (axes, 0) for n, axes in enumerate(params["dimension_numbers"][0])}
        elif name.startswith("scatter"):  # An index past the end is dropped.
            mixed = {1: (None, 2**30)}
        operands = [self.values[slot] for slot in step.inputs]
        for place, (axes, neutral) in mixed.items():
            if (is_real := self.is_real(step.inputs[place], axes)) is not None:
                kind = operands[place].dtype
                if kind.kind != "f":
                    neutral = np.clip(neutral, -(2**30) * (kind.kind == "i"), 2**30)
                operands[place] = jnp.where(
                    is_real, operands[place], np.array(neutral).astype(kind)
                )
        return operands


def _settings(value: Any) -> object:
    """What can be compared of a step's parameters. The rest are functions and placements."""
    if isinstance(value, dict):
        return [_settings(each) for name, each in value.items() if name not in _SHAPES]
    if hasattr(value, "eqns"):
        literals = (v.val for step in value.eqns for v in step.invars if isinstance(v, Literal))
        numbers = [
            np.asarray(each).tobytes() for each in (*literals, *getattr(value, "consts", ()))
        ]
        return numbers, [(step.primitive.name, _settings(step.params)) for step in value.eqns]
    if isinstance(value, tuple | list):
        return list(map(_settings, value))
    return value if isinstance(value, int | float | str | np.dtype | enum.Enum) else None
