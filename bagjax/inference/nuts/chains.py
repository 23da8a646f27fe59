"""A batch of independent chains, advanced together. No chain's path depends on another's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bagjax.core.execute import pick
from bagjax.core.problem import Arrays
from bagjax.inference.density import Weights
from bagjax.inference.descent import Descent
from bagjax.inference.mass_matrix import MassMatrix
from bagjax.inference.nuts.kernel import Request, Segment
from bagjax.inference.program import Program
from bagjax.inference.settings import MAX_TREE_DEPTH


class State(NamedTuple):
    """Where chains are and how they are tuned, with a leading axis over chains."""

    position: np.ndarray
    mass_matrix: MassMatrix
    step: np.ndarray
    potential: np.ndarray
    iterations: np.ndarray
    gradients: np.ndarray

    @classmethod
    def untuned(cls, positions: np.ndarray, num_dense: int) -> "State":
        count, dimension = positions.shape
        return cls(
            positions,
            MassMatrix.identity(count, dimension, num_dense),
            np.full(count, 0.1),
            np.full(count, np.inf),
            np.zeros(count, np.int32),
            np.zeros(count, np.int64),
        )

    def to_arrays(self) -> Arrays:
        """Flat, as a checkpoint holds it."""
        own = self._asdict()
        return own.pop("mass_matrix")._asdict() | own

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "State":
        mass_matrix = MassMatrix(*(arrays[name] for name in MassMatrix._fields))
        return cls(arrays["position"], mass_matrix, *(arrays[name] for name in cls._fields[2:]))


@dataclass(eq=False)
class Chains:
    program: Program
    weights: Weights  #: On the device.
    keys: np.ndarray
    state: State
    truncates: bool
    #: Is told what the chains are about to do, and may stop them by raising.
    before_segment: Callable[[str], None]
    max_depth: int = MAX_TREE_DEPTH
    stage: str = "warm-up"
    jump: np.ndarray = field(init=False)  #: As in a `Request`.

    def __post_init__(self) -> None:
        self.jump = np.zeros_like(self.state.position)

    @property
    def every_chain(self) -> np.ndarray:
        return np.arange(len(self.keys))

    def descend(self, stop: Descent) -> None:
        """Carry every chain towards its mode, if its density may need that."""
        if self.program.density.needs_descent:
            state = self.state
            self.before_segment("optimising" if self.program.has_sampled else "compiling")
            state.position[:], spent = self.program.descend(
                self.weights, state.position, state.mass_matrix, stop, self.every_chain
            )
            state.gradients[:] += spent

    def advance(
        self,
        which: np.ndarray,
        iterations: np.ndarray | int,
        keep: np.ndarray | int | None = None,
        target_accept: float = 0.0,
        max_depth: int = MAX_TREE_DEPTH,
        gradients: bool = False,
    ) -> Segment[np.ndarray]:
        """Advance the chains numbered `which`, and return what they did."""
        doing = f"{self.stage}, iteration {self.state.iterations[which].min()}"
        self.before_segment(doing if self.program.has_sampled else "compiling")

        def each(value: ArrayLike, dtype: type = np.int32) -> np.ndarray:
            column: np.ndarray = np.zeros(len(self.keys), dtype)
            column[which] = value
            return column

        keep = iterations if keep is None else keep
        assert np.max(keep) <= self.program.segment
        request = Request(
            key=self.keys,
            elapsed=self.state.iterations,
            position=self.state.position,
            mass_matrix=self.state.mass_matrix,
            step=self.state.step,
            max_depth=each(min(max_depth, self.max_depth)),
            truncates=each(self.truncates, bool),
            target_accept=each(target_accept, float),
            iterations=each(iterations),
            keep=each(keep),
            jump=self.jump,
        )
        out = self.program.advance(self.weights, request, gradients)
        if len(which) < len(self.keys):
            out = pick(out, which)
        self.state.position[which] = out.draws[np.arange(len(which)), keep - 1]
        self.state.step[which] = out.step
        self.state.potential[which] = out.potentials[np.arange(len(which)), keep - 1]
        self.state.iterations[which] += iterations
        self.state.gradients[which] += out.evaluations.astype(np.int64)
        return out
