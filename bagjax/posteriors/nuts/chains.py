"""A batch of independent chains, advanced together. No chain's path depends on another's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from bagjax.posteriors.model.density import Selection
from bagjax.posteriors.nuts.descent import STAY, Descent
from bagjax.posteriors.nuts.kernel import MAX_TREE_DEPTH, STRETCH, Request, Stretch
from bagjax.posteriors.nuts.metric import Metric
from bagjax.posteriors.nuts.program import Program


class State(NamedTuple):
    """Where chains are and how they are tuned, with a leading axis over chains."""

    position: np.ndarray
    metric: Metric
    step: np.ndarray
    potential: np.ndarray
    iterations: np.ndarray
    gradients: np.ndarray


def pick(tree: Any, which: Any) -> Any:
    return jax.tree.map(lambda array: array[which], tree)


def put(tree: Any, which: Any, values: Any) -> None:
    jax.tree.map(lambda array, new: array.__setitem__(which, new), tree, values)


def stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@dataclass(eq=False)
class Chains:
    program: Program
    rows: Selection  #: On the device.
    keys: np.ndarray
    state: State
    shortcuts: bool
    before_stretch: Callable[[], None]
    max_depth: int = MAX_TREE_DEPTH

    @property
    def everyone(self) -> np.ndarray:
        return np.arange(len(self.keys))

    def stretch(
        self,
        which: np.ndarray,
        iterations: Any,
        keep: Any = None,
        target_accept: float = 0.0,
        max_depth: int = MAX_TREE_DEPTH,
        descent: Descent = STAY,
        gradients: bool = False,
    ) -> Stretch:
        """Advance the chains numbered `which`, and return what they did."""
        self.before_stretch()

        def each(value: Any, dtype: Any = np.int32) -> np.ndarray:
            column = np.zeros(len(self.keys), dtype)
            column[which] = value
            return column

        keep = iterations if keep is None else keep
        assert np.max(keep) <= STRETCH
        request = Request(
            key=self.keys,
            elapsed=self.state.iterations,
            position=self.state.position,
            metric=self.state.metric,
            step=self.state.step,
            max_depth=each(min(max_depth, self.max_depth)),
            shortcuts=each(self.shortcuts, bool),
            target_accept=each(target_accept, float),
            descent=Descent(each(descent.limit), each(descent.gain, float), each(descent.patience)),
            iterations=each(iterations),
            keep=each(keep),
        )
        out = self.program.advance(self.rows, request, gradients)
        if len(which) < len(self.keys):
            out = pick(out, which)
        self.state.position[which] = out.draws[np.arange(len(which)), keep - 1]
        self.state.step[which] = out.step
        self.state.potential[which] = out.potentials[np.arange(len(which)), keep - 1]
        self.state.iterations[which] += iterations
        self.state.gradients[which] += out.evaluations.astype(np.int64)
        return out
