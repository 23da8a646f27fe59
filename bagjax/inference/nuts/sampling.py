"""Draw until each chain has its effective sample size, and check the draws."""

import math
from typing import NamedTuple

import numpy as np

from bagjax.core.execute import across_cores
from bagjax.inference.nuts.chains import Chains
from bagjax.stats.diagnostics import mixing

#: A chain stops once it has run this many times the draws that it keeps.
_MOST_THINNING = 10
_MOST_R_HAT = 1.1


class Sample(NamedTuple):
    """Unconstrained draws and their statistics, with a leading axis over chains."""

    draws: np.ndarray
    potentials: np.ndarray
    gradients: np.ndarray | None  #: Whitened; or None if they are not wanted.
    iterations: np.ndarray
    accept: np.ndarray  #: Summed over iterations, like the two below.
    divergences: np.ndarray
    saturated: np.ndarray
    ess: np.ndarray  #: The smallest over coordinates.
    r_hat: np.ndarray  #: The largest.


def default_draws(dimension: int, target_ess: int) -> int:
    """Enough that independent draws would reach the target on every coordinate, with a margin.

    The smallest of many estimates of ESS lies far below their mean, so this grows with dimension.
    """
    log = math.log(dimension)
    return 10 * round(max(1.15 * target_ess + 25 * log + 4 * log**2, 1.6 * target_ess) / 10)


def most_gradients(max_tree_depth: int) -> int:
    """A chain that fails after so many is not rerun: that would take hours and seldom help."""
    return 250_000 << max(max_tree_depth - 10, 0)


def planned_iterations(ess: np.ndarray, iterations: np.ndarray, draws: int, target_ess: int) -> int:
    """How long to run chains that mix like these, so that most need no extension.

    An extension dilutes the excursion that prompted it, which narrows the tails a little.
    """
    needed = 1.4 * target_ess * np.median(iterations / np.maximum(ess, 1))
    return int(np.clip(needed, draws, _MOST_THINNING / 2 * draws))


def begin(
    chains: Chains, which: np.ndarray, num_draws: int, iterations: np.ndarray, gradients: bool
) -> Sample:
    """A new sample for all the chains, of which those numbered `which` are run and filled in."""
    chains.stage = "sampling"
    shape = (len(chains.keys), num_draws, chains.state.position.shape[1])
    extras = np.empty(shape[:2]), np.empty(shape) if gradients else None
    result = Sample(np.empty(shape), *extras, *np.zeros((6, shape[0])))
    _run(chains, result, which, iterations)
    return result


def unfinished(chains: Chains, result: Sample, target_ess: int, allowance: int) -> np.ndarray:
    """The chains that are short of the target, and that more iterations should help.

    A sound chain's halves can differ in spread by chance, though its bulk ESS is met.
    """
    thinning = result.iterations / result.draws.shape[1]
    stuck = (thinning >= 4) & (result.ess < target_ess / 20)
    too_costly = chains.state.gradients > 2 * most_gradients(chains.program.max_tree_depth)
    stopped = _diverges(result) | _saturates(result) | stuck | too_costly
    short = (result.ess < target_ess) | ((result.r_hat > _MOST_R_HAT) & (thinning < 2))
    return np.flatnonzero(short & (thinning < allowance * _MOST_THINNING) & ~stopped)


def extend(chains: Chains, result: Sample, which: np.ndarray, target_ess: int) -> None:
    """Run chains longer, by what their ESS suggests but at most as far again."""
    growth = np.clip(1.1 * target_ess / np.maximum(result.ess[which], 1) - 1, 0.25, 1)
    _run(chains, result, which, np.ceil(result.iterations[which] * growth).astype(int))


def faults(result: Sample, target_ess: int) -> dict[str, np.ndarray]:
    """Which chains fail each check.

    The limits are loose enough that a sound short chain passes thousands of times in a row.
    """
    return {
        "divergences": _diverges(result),
        "tree depth": _saturates(result),
        "r_hat": result.r_hat > _MOST_R_HAT,
        "low ess": result.ess < target_ess / 2,
    }


def diverges_too_often(divergences: np.ndarray, iterations: np.ndarray, kept: int) -> np.ndarray:
    # A stray divergence is harmless in a chain that mixes well. In one that mixes slowly, it is all
    # that shows of a funnel's neck, which the draws then miss.
    return divergences > np.where(iterations > 3 * kept, 0, 1 + 0.005 * kept)


def _diverges(result: Sample) -> np.ndarray:
    return diverges_too_often(result.divergences, result.iterations, result.draws.shape[1])


def _saturates(result: Sample) -> np.ndarray:
    return result.saturated > 0.1 * result.iterations


def _worst(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ess, r_hat = mixing(draws[:, None])
    return ess.min(-1), r_hat.max(-1)


def _run(chains: Chains, result: Sample, which: np.ndarray, iterations: np.ndarray) -> None:
    """Run more iterations, and give them their share of the kept draws, evenly thinned."""
    num_draws = result.draws.shape[1]
    shares = np.ceil(num_draws * iterations / (result.iterations[which] + iterations)).astype(int)
    records = ("draws", "potentials") + ("gradients",) * (result.gradients is not None)
    for chain, older in zip(which, num_draws - shares, strict=True):
        for record in (getattr(result, name) for name in records if older):
            record[chain, :older] = record[chain, np.arange(older) * num_draws // older]
    result.iterations[which] += iterations

    ran = which
    while len(which):
        keep = np.minimum(shares, chains.program.segment)
        now = iterations * keep // shares
        out = chains.advance(which, now, keep, gradients=result.gradients is not None)
        for name in records:
            record, new = getattr(result, name), getattr(out, name)
            for row, (chain, share, kept) in enumerate(zip(which, shares, keep, strict=True)):
                record[chain, num_draws - share :][:kept] = new[row, :kept]
        result.accept[which] += out.accept
        result.divergences[which] += out.divergences
        result.saturated[which] += out.saturated
        more = shares > keep
        which, iterations, shares = which[more], (iterations - now)[more], (shares - keep)[more]

    draws = result.draws if len(ran) == len(result.draws) else result.draws[ran]
    result.ess[ran], result.r_hat[ran] = across_cores(_worst, draws, values=draws.size)
