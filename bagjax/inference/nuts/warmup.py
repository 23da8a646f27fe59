"""Warm-up: from a random start, or briefly from the standard posterior's tuning.

As in Stan, the mass matrix is refitted after each of several growing windows, and the step size is
tuned throughout and alone at the end. All but the last schedule are bagjax's own, and are short
because gradients give a mass matrix from few draws. In iterations, for a small model:

    fast                     L-BFGS; windows of 8 to 100 until two are steady; 20, 40, 80; tune 30
    short, nearly normal     L-BFGS; a window of 20; tune 10
    short                    tune 15; a window of 40; tune 15
    short, with small steps  tune 15; windows of 20, 40, 80; tune 15
    Stan's                   tune 75; windows of 25, 50, 100, 200, 500; tune 50

Gradients mislead far out on a steep slope, where they shrink the mass matrix until the chain
crawls. Stan's schedule uses the draws alone, and is what the others fall back on.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from bagjax.core.execute import across_cores, pick, put
from bagjax.inference.descent import Descent
from bagjax.inference.mass_matrix import refit, refit_to_draws
from bagjax.inference.nuts.chains import Chains
from bagjax.inference.nuts.kernel import SINGLE_STEP
from bagjax.inference.settings import MAX_TREE_DEPTH

#: A whitened posterior that needs shorter steps than this varies greatly in curvature.
SMALL_STEP = 0.25
STAN_WARMUP = 1000
#: For a nearly normal posterior only. Any other's mode may lie far from its draws.
RECENTRE = Descent(limit=30, gain=0.5, patience=1)
#: Window lengths while a chain looks for its posterior. It stops as soon as it has found it.
_INITIAL_WINDOWS = (8, 8, 8, 10, 10, 12, 12, 15, 15, 20, 20, 25, 30, 40, 50, 60, 80, 100)


def fast_warmup(chains: Chains, target_accept: float, patience: int = 1) -> None:
    """Find each chain's posterior and learn its shape. `patience` multiplies the final windows."""
    state, which = chains.state, chains.every_chain
    dimension = state.position.shape[1]
    # The optimiser covers the long way to a posterior on a raw scale. It stops while still gaining
    # a nat for each coordinate, since a funnel or a mixture may have no mode to stop at.
    if patience == 1:
        chains.descend(Descent(limit=300, gain=dimension, patience=5))
    initial = _Windows(chains, target_accept, memory=0.5)
    num_steady = np.zeros(len(which), int)
    for number, iterations in enumerate(_INITIAL_WINDOWS):
        potential, mass_matrix = state.potential[which], state.mass_matrix.dense[which]
        initial.run(which, iterations, max_depth=6 + number // 4)
        ratios = np.linalg.svdvals(np.linalg.solve(mass_matrix, state.mass_matrix.dense[which]))
        change = np.exp(np.abs(np.log(ratios)).max(-1, initial=0))
        # In the posterior, the potential only wanders, by about the root of the dimension.
        drift = np.abs(state.potential[which] - potential)
        steady = (drift > 0) & (drift < 2 * np.sqrt(dimension) + 2) & (change < 2.5)
        num_steady[which] = np.where(steady, num_steady[which] + 1, 0)
        # A step tuned to a very different mass matrix says nothing about the new one.
        least = np.where(change > 4, 0.25, 0)
        state.step[which] = state.step[which].clip(least)
        which = which[num_steady[which] < 2]
        if not len(which):
            break

    final = _Windows(chains, target_accept, memory=0.8)
    for number, iterations in enumerate((20, 40, 80)):
        length = patience * max(iterations, state.mass_matrix.dense.shape[-1])
        final.run(chains.every_chain, length, may_ignore_gradients=number > 0)
    _tune_step(chains, 30, target_accept)


def stan_warmup(chains: Chains, target_accept: float, iterations: int) -> None:
    """Stan's and NumPyro's windows, with their shares of a warm-up too short for the usual ones."""
    first, last = min(75, 15 * iterations // 100), min(50, iterations // 10)
    _tune_step(chains, first, target_accept)
    length, left = 25, iterations - first - last
    while left:
        length = length if 3 * length <= left else left
        windows = _Windows(chains, target_accept, memory=0)
        draws = windows.sample(chains.every_chain, length)[0]
        refitted = refit_to_draws(chains.state.mass_matrix, draws, weight_of_old=1)
        put(chains.state.mass_matrix, slice(None), refitted)
        length, left = 2 * length, left - length
    _tune_step(chains, last, target_accept)


def short_warmup(chains: Chains, target_accept: float, standard_step: float) -> None:
    """Adjust the standard posterior's tuning to each replicate, as far as its shape demands."""
    windows = _Windows(chains, target_accept, memory=1)
    size = chains.state.mass_matrix.dense.shape[-1]
    if standard_step >= SINGLE_STEP:
        chains.descend(RECENTRE)
        windows.run(chains.every_chain, max(20, 2 * size))
        _tune_step(chains, 10, target_accept)
        return
    _tune_step(chains, 15, target_accept)
    for iterations in (40,) if standard_step >= SMALL_STEP else (20, 40, 80):
        windows.run(chains.every_chain, max(iterations, size), may_ignore_gradients=True)
    _tune_step(chains, 15, target_accept)


def chosen_warmup(usual: Callable[..., None], num_warmup: int | None) -> Callable[..., None]:
    """The usual schedule, unless the user gave a length. Either still takes `target_accept`."""
    return partial(stan_warmup, iterations=num_warmup) if num_warmup else usual


def vectorised_depth(standard_step: float) -> int:
    """A depth that suits most replicates. Under `vmap` every chain waits for the deepest tree."""
    if standard_step >= SINGLE_STEP:
        return 1
    half_turn = np.log2(np.pi / max(standard_step, 1e-6) + 1)
    return min(int(np.ceil(half_turn)) + (standard_step < SMALL_STEP), MAX_TREE_DEPTH)


def _tune_step(chains: Chains, iterations: int, target_accept: float) -> None:
    chains.advance(chains.every_chain, iterations, 1, target_accept)


class _Windows:
    """Each window refits the mass matrix to the latest share `memory` of all draws so far."""

    def __init__(self, chains: Chains, target_accept: float, memory: float) -> None:
        self.chains, self.target_accept, self.memory = chains, target_accept, memory
        #: Draws and gradients, shaped (2, chain, draw, coordinate).
        self.history = np.empty((2, len(chains.keys), 0, chains.state.position.shape[1]))
        self.total = 0

    def run(
        self,
        which: np.ndarray,
        iterations: int,
        max_depth: int = MAX_TREE_DEPTH,
        may_ignore_gradients: bool = False,
    ) -> None:
        state = self.chains.state
        draws, gradients = self.sample(which, iterations, max_depth)
        ignores = may_ignore_gradients & (state.step[which] < SMALL_STEP)
        for some, function, history in (
            (which[ignores], refit_to_draws, [draws]),
            (which[~ignores], refit, [draws, gradients]),
        ):
            if len(some):
                arguments = pick([state.mass_matrix, *history], some)
                refitted = across_cores(function, *arguments, values=len(some) * draws[0].size)
                put(state.mass_matrix, some, refitted)

    def sample(
        self, which: np.ndarray, iterations: int, max_depth: int = MAX_TREE_DEPTH
    ) -> np.ndarray:
        """Run the chains, and return the history."""
        self.total += iterations
        old = self.history
        remembered = np.clip(int(self.total * self.memory) - iterations, 0, old.shape[2])
        self.history = np.empty((*old.shape[:2], remembered + iterations, old.shape[3]))
        self.history[:, :, :remembered] = old[:, :, old.shape[2] - remembered :]
        draws, gradients = self.history

        mass_matrix = pick(self.chains.state.mass_matrix, which)
        segment = self.chains.program.segment
        for start in range(remembered, remembered + iterations, segment):
            length = min(segment, remembered + iterations - start)
            out = self.chains.advance(
                which, length, length, self.target_accept, max_depth, gradients=True
            )
            draws[which, start : start + length] = out.draws
            gradients[which, start : start + length] = mass_matrix.unwhiten_gradient(out.gradients)
        return self.history
