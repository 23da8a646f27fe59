"""A density's programs compiled for a fixed number of chains, with NumPy going in and out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bagjax._compat import runtime
from bagjax._compat.packing import Packed, packed, unpacked
from bagjax.core.execute import pick
from bagjax.core.problem import Arrays
from bagjax.inference.density import DeviceArrays, WeightedDensity, Weights
from bagjax.inference.descent import Descent, downhill
from bagjax.inference.mass_matrix import MassMatrix
from bagjax.inference.nuts import kernel
from bagjax.inference.nuts.kernel import Request, Segment
from bagjax.inference.short import kernel as short
from bagjax.inference.short.kernel import Schedule, Start, Walk

#: Points at which one call finds the potential or the sites' values, for each chain.
POINTS = 32
#: The most draws that one call returns. A GPU sends all the room for them back, filled or not.
SEGMENT, _VECTORISED_SEGMENT = 128, 32
#: For a gradient of under so many nominal microseconds, optimising a brief program does not pay.
_UNOPTIMISED = {"_advance": 15, "_walk": 11, "_values": 30, "_apply": 200}


@dataclass(frozen=True, eq=False)
class Program:
    density: WeightedDensity
    device: jax.Device
    precision: str
    max_tree_depth: int
    width: int  #: The chains that one call takes.
    #: Whether the chains run together under `vmap`. If not they take turns, and idle ones are free.
    vectorised: bool
    data: DeviceArrays
    #: Whether it will take so few gradients that the time to compile it matters more than theirs.
    is_brief: bool
    _called: set[str] = field(default_factory=set)

    @property
    def segment(self) -> int:
        return _VECTORISED_SEGMENT if self.vectorised else SEGMENT

    @property
    def has_sampled(self) -> bool:
        """If not, its next segment may first have to be compiled."""
        return "_advance" in self._called

    @property
    def has_walked(self) -> bool:
        return "_walk" in self._called

    def load(self, weights: Weights) -> Weights:
        """Put the chains' weights on the device, once for all their segments."""
        with runtime.precision(self.precision):
            return jax.device_put(self._padded(weights), self.device)

    def compilations(self, weights: Weights, names: tuple[str, ...]) -> dict[str, Callable]:
        """Calls in which no chain moves, which compile its programs, for the sites `names`."""
        loaded = self.load(jax.tree.map(lambda array: array[None], weights))
        blank = self._padded(kernel.blank_request(self.density.dimension, self.density.num_dense))
        none = np.arange(0)
        start = blank.position, blank.mass_matrix, self._stopping(Descent(0, 0.0, 1), none)
        size = self.density.dimension + self.density.num_integrated
        draws = np.zeros((self.width, POINTS, size), self.precision)
        begin, still = (
            Start(blank.key, blank.position, blank.mass_matrix, blank.position),
            Schedule(0, 1, 0.0, 0.0),
        )
        return {
            "sampler": partial(self._call, self._advance, (), None, loaded, blank),
            "short": partial(
                self._call, self._walk, (), None, loaded, *self._walking(begin, still, none)
            ),
            "descent": partial(self._call, self._apply, (downhill,), None, loaded, *start),
            "values": partial(self._call, self._values, (names,), None, loaded, draws),
        }

    def descend(
        self,
        loaded: Weights,
        positions: np.ndarray,
        mass_matrix: MassMatrix,
        stop: Descent,
        which: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The new positions of the chains numbered `which`, and the gradients that they spent."""
        arguments = positions, mass_matrix, self._stopping(stop, which)
        positions, _, spent = self.apply(downhill, loaded, *arguments, witness=which[0])
        return positions[which], spent[which].astype(np.int64)

    def advance(self, loaded: Weights, requests: Request, gradients: bool) -> Segment:
        def agrees(out: Segment) -> bool:
            chain = int(np.argmax(requests.iterations > 0))
            draw, potential = (np.asarray(each)[chain, 0] for each in (out.draws, out.potentials))
            return self._close(potential, self._reference(loaded, chain, draw)[0])

        count, keep, padded = len(requests.step), requests.keep.max(), self._padded(requests)
        padded.iterations[count:] = 0
        out = self._call(self._advance, (), agrees, loaded, padded)
        out = out._replace(gradients=out.gradients if gradients else None)
        on_host = jax.tree.map(np.asarray, out)
        return jax.tree.map(lambda a: a[:count, :keep] if a.ndim > 1 else a[:count], on_host)

    def walk(self, loaded: Weights, starts: Start, schedule: Schedule, which: np.ndarray) -> Walk:
        """A whole short chain from each of the starts numbered `which`."""

        def agrees(out: Walk) -> bool:
            draw, potential = (np.asarray(each)[which[0], 0] for each in out[:2])
            return self._close(potential, self._reference(loaded, which[0], draw)[0])

        out = self._call(self._walk, (), agrees, loaded, *self._walking(starts, schedule, which))
        return jax.tree.map(lambda array: np.asarray(array)[which], out)

    def values(self, loaded: Weights, draws: np.ndarray, names: tuple[str, ...]) -> Arrays:
        """The named sites at draws shaped (chain, draw, coordinate)."""
        count, total, _ = draws.shape
        if not names:
            return {}

        def agrees(out: Packed) -> bool:
            expected = self._reference(loaded, 0, block[0, 0])[1]
            pairs = zip(unpacked(jax.device_get(out)), names, strict=True)
            return all(self._close(each[0, 0], expected[name]) for each, name in pairs)

        parts = []
        for start in range(0, total, POINTS):
            block = draws[:, start : start + POINTS]
            if (length := block.shape[1]) < POINTS:  # It repeats a draw, to keep one shape.
                block = block.take(np.arange(POINTS), axis=1, mode="clip")
            out = self._call(self._values, (names,), agrees, loaded, self._padded(block))
            parts.append(pick(jax.device_get(out), np.s_[:count, :length]))
        found = jax.tree.map(lambda *each: np.concatenate(each, axis=1), *parts)
        return dict(zip(names, unpacked(found), strict=True))

    def potentials(self, loaded: Weights, which: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The potential at points shaped (chain, point, coordinate), for the chains `which`."""
        found = np.empty(points.shape[:2])
        busy = np.isin(np.arange(self.width), which)
        block = np.zeros((self.width, POINTS, points.shape[2]), self.precision)

        def agrees(out: jax.Array) -> bool:
            expected = self._reference(loaded, which[0], block[which[0], 0])[0]
            return self._close(np.asarray(out)[which[0], 0], expected)

        for start in range(0, points.shape[1], POINTS):
            count = min(POINTS, points.shape[1] - start)
            block[which, :count] = points[:, start : start + count]
            out = self._call(self._potentials, (), agrees, loaded, busy, block)
            found[:, start : start + count] = np.asarray(out)[which, :count]
        return found

    def apply(
        self, function: Callable[..., tuple], loaded: Weights, *arguments: object, witness: int = 0
    ) -> tuple:
        """`function(potential, *arguments)` in each chain.

        It must be a module's own function, whose results begin with a point and its potential.
        Those of the chain `witness` vouch for a reused program.
        """

        def agrees(out: tuple[jax.Array, ...]) -> bool:
            point, potential = (np.asarray(each)[witness] for each in out[:2])
            return self._close(potential, self._reference(loaded, witness, point)[0])

        out = self._call(self._apply, (function,), agrees, loaded, *self._padded(arguments))
        count = len(jax.tree.leaves(arguments)[0])
        return jax.tree.map(lambda array: np.asarray(array)[:count].astype(float), out)

    def _apply[Tree](
        self, function: Callable[..., Tree], data: DeviceArrays, *arguments: object
    ) -> Tree:
        def chain(weights: Weights, *rest: object) -> Tree:
            return function(self.density.potential(data, weights), *rest)

        return self._each_chain(chain, *arguments)

    def _potentials(self, data: DeviceArrays, *arguments: object) -> jax.Array:
        def chain(weights: Weights, busy: jax.Array, points: jax.Array) -> jax.Array:
            potential = self.density.potential(data, weights, fast=not self.vectorised)
            if self.vectorised:
                return lax.map(potential, points)
            return lax.cond(busy, partial(lax.map, potential), lambda _: points.sum(1), points)

        return self._each_chain(chain, *arguments)

    def _advance(self, data: DeviceArrays, weights: Weights, requests: Request) -> Segment:
        def chain(weights: Weights, request: Request) -> Segment:
            fast = self.density.potential(data, weights, fast=not self.vectorised)
            return kernel.advance(fast, self.max_tree_depth, self.segment, request)

        def unless_idle(weights: Weights, request: Request) -> Segment:
            idle = partial(kernel.idle, self.segment, request)
            return lax.cond(request.iterations > 0, partial(chain, weights, request), idle)

        return self._each_chain(chain if self.vectorised else unless_idle, weights, requests)

    def _walk(
        self, data: DeviceArrays, weights: Weights, starts: Start, busy: jax.Array, plan: Schedule
    ) -> Walk:
        def chain(weights: Weights, start: Start, busy: jax.Array) -> Walk:
            fast = self.density.potential(data, weights, fast=not self.vectorised)
            # An idle chain's loop ends before it begins.
            warmup: Any = jnp.where(busy, plan.warmup, -plan.iterations - 1)
            own = plan if self.vectorised else plan._replace(warmup=warmup)
            return short.walk(fast, start, own)

        return self._each_chain(chain, weights, starts, busy)

    def _values(
        self, names: tuple[str, ...], data: DeviceArrays, weights: Weights, draws: jax.Array
    ) -> Packed:
        def chain(weights: Weights, draws: jax.Array) -> Packed:
            constrain = self.density.constrain(data, weights, names)
            return jax.vmap(lambda draw: packed(constrain(draw)))(draws)

        return self._each_chain(chain, weights, draws)

    def _each_chain[Tree](self, function: Callable[..., Tree], *arguments: object) -> Tree:
        if self.vectorised:
            return jax.vmap(function)(*arguments)
        return lax.map(lambda each: function(*each), arguments)

    def _call[Tree](
        self,
        function: Callable[..., Tree],
        static: tuple,
        agrees: Callable[[Tree], bool] | None,
        *arguments: object,
    ) -> Tree:
        """`agrees` says whether a result is the model's, should the program be a reused one."""
        arguments, origin = (self.data, *arguments), self.density.origin._replace(agrees=agrees)
        is_small = self.density.microseconds < _UNOPTIMISED.get(function.__name__, 0)
        quick = is_small and self.is_brief
        form = self.width, self.vectorised, self.precision, self.max_tree_depth, quick
        key = function.__name__, static, self.density.key, form
        bound = partial(function, *static) if static else function
        with runtime.precision(self.precision):
            found = runtime.run(key, bound, self.device, arguments, origin, quick)
        self._called.add(function.__name__)
        return found

    def _walking(self, starts: Start, schedule: Schedule, which: np.ndarray) -> tuple:
        """The arguments for those chains to walk."""
        kinds = "int32", "int32", self.precision, self.precision, "bool"
        plan = Schedule._make(np.asarray(*each) for each in zip(schedule, kinds, strict=True))
        return self._padded(starts), np.isin(np.arange(self.width), which), plan

    def _stopping(self, stop: Descent, which: np.ndarray) -> Descent:
        """For the chains numbered `which`. The rest take no gradient at all."""
        limit = np.where(np.isin(np.arange(self.width), which), stop.limit, -1).astype(np.int32)
        gain = np.full(self.width, stop.gain, self.precision)
        return Descent(limit, gain, np.full_like(limit, stop.patience))

    def _reference(self, loaded: Weights, chain: int, point: np.ndarray) -> tuple[float, Arrays]:
        weights = jax.tree.map(lambda array: np.asarray(array)[chain], loaded)
        return self.density.reference(weights, point)

    def _close(self, found: np.ndarray, expected: np.ndarray | float) -> bool:
        tolerance = np.finfo(self.precision).eps ** 0.55
        return np.shape(found) == np.shape(expected) and np.allclose(
            found, expected, tolerance, tolerance, equal_nan=True
        )

    def _padded[Tree](self, tree: Tree) -> Tree:
        """Fill the width with copies of the last chain, and cast to the precision."""

        def pad(array: np.ndarray) -> np.ndarray:
            if len(array) < self.width:
                array = array.take(np.arange(self.width), axis=0, mode="clip")
            return array.astype(self.precision, copy=False) if array.dtype.kind == "f" else array

        return jax.tree.map(pad, tree)
