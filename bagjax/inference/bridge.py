"""Bridge sampling between each chain's draws and a normal g fitted to them.

With l = q / g the ratio of the unnormalised posterior to the normal, the optimal bridge (Meng and
Wong, 1996) takes the evidence to be the Z that solves

    mean over the normal's draws of  l / (s l + Z)  =  mean over the posterior's of  Z / (s l + Z),

where s is the posterior draws' effective number over the number of the normal's. The error of log Z
is from Frühwirth-Schnatter (2004). It grows as the two overlap less, and cannot show a mode that
the chain never visited.

The first half of a chain shapes the normal and the second is bridged to it: using the same draws
for both would bias the estimate. The sampler has already found the density and its gradient at
each draw, so the only new work is the density at the normal's draws.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit

from bagjax.core.execute import pick, put, stack
from bagjax.inference.mass_matrix import MassMatrix, refit
from bagjax.inference.modes import in_main_mode
from bagjax.inference.normal import Normal
from bagjax.inference.nuts import sampling
from bagjax.inference.nuts.chains import Chains
from bagjax.inference.nuts.sampling import Sample
from bagjax.inference.program import POINTS, Program
from bagjax.stats.diagnostics import mixing
from bagjax.stats.reduce import log_sum

#: In nats: the error that cheap draws from the normal aim for, and that which longer chains do.
_AIM, _ACCEPTABLE = 0.025, 0.1
#: The normal's draws in turn, as multiples of the posterior's. A nearly normal posterior, whose
#: estimate is good from very few, stops at the first.
_PROPOSALS = (0.25, 2, 8)
#: A chain that is short of an acceptable error runs again for these multiples of its length.
_RERUNS = (4, 16)
_MOST_BRIDGED = 500
_MOST_VALUES = 2**22  #: Of one chain's draws in a rerun.


class Estimate(NamedTuple):
    log: np.ndarray
    error: np.ndarray


def estimate(chains: Chains, sample: Sample, failed: np.ndarray) -> Estimate:
    """Each chain's log evidence. Chains that have `failed` their checks are not run longer."""
    generators = [np.random.default_rng(key) for key in chains.keys]
    log, error = _from_sample(chains, sample, chains.every_chain, generators)
    _, num_draws, dimension = sample.draws.shape
    for multiple in _RERUNS:
        budget = sampling.most_gradients(chains.program.max_tree_depth)
        affordable = ~failed & (chains.state.gradients < budget)
        which = np.flatnonzero(~(error <= _ACCEPTABLE) & affordable)
        if len(which):
            length = max(min(multiple * num_draws, _MOST_VALUES // dimension), num_draws)
            iterations = multiple * sample.iterations[which].astype(int)
            longer = sampling.begin(chains, which, length, iterations, gradients=True)
            log[which], error[which] = _from_sample(chains, longer, which, generators)
    return Estimate(log, error)


def of_draws(program: Program, draws: np.ndarray, generator: np.random.Generator) -> Estimate:
    """The standard log evidence and its error, from unconstrained draws made elsewhere."""
    ones, which, half = np.ones(program.density.num_units, np.int32), np.arange(1), len(draws) // 2
    weights = program.load(stack([program.density.weights(ones)]))
    covariance = np.atleast_2d(np.cov(draws[:half].T))
    root = np.linalg.cholesky(covariance + 1e-9 * np.diag(covariance.diagonal()))
    normal = stack([Normal(draws[:half].mean(0), MassMatrix(root))])
    later = draws[None, half :: max(half // _MOST_BRIDGED, 1)]
    at_posterior = -program.potentials(weights, which, later) - normal.log_density(later)
    at_normal = normal.log_ratios(program, weights, which, [generator], later.shape[1])
    return optimal_bridge(at_posterior, at_normal, _ess(at_posterior))


def _from_sample(
    chains: Chains, sample: Sample, which: np.ndarray, generators: list[np.random.Generator]
) -> Estimate:
    draws, potentials, gradients = (np.asarray(each)[which] for each in sample[:3])
    mass_matrix, half = pick(chains.state.mass_matrix, which), draws.shape[1] // 2
    # A normal across two modes would overlap neither. The other's draws still count, by its share.
    main = in_main_mode(mass_matrix.whiten(draws[:, :half]), chains.jump[which])[..., None]
    earlier, gradients = (np.take_along_axis(each, main, 1) for each in (draws, gradients))
    gradients = mass_matrix.unwhiten_gradient(gradients)
    normal = Normal.fitted(refit(mass_matrix, earlier, gradients), earlier, gradients)
    at_posterior = -potentials[:, half:] - normal.log_density(draws[:, half:])
    count, ess = at_posterior.shape[1], _ess(at_posterior)

    found = Estimate(np.empty(len(which)), np.full(len(which), np.inf))
    at_normal = np.empty((len(which), 0))
    for multiple in _PROPOSALS:
        some = np.flatnonzero(~(found.error <= _AIM))
        extra = POINTS * round(max(multiple * count / POINTS, 1)) - at_normal.shape[1]
        if not len(some) or extra <= 0:
            continue
        at_normal = np.pad(at_normal, ((0, 0), (0, extra)))
        at_normal[some, -extra:] = pick(normal, some).log_ratios(
            chains.program, chains.weights, which[some], [generators[i] for i in which[some]], extra
        )
        put(found, some, optimal_bridge(at_posterior[some], at_normal[some], ess[some]))
    return found


def _ess(values: np.ndarray) -> np.ndarray:
    return np.clip(mixing(values[:, None, :, None]).ess[:, 0], 1, values.shape[1])


def optimal_bridge(at_posterior: np.ndarray, at_normal: np.ndarray, ess: np.ndarray) -> Estimate:
    """From log l at each distribution's draws, shaped (chain, draw), and the posterior's ESS."""
    first, second = at_posterior.shape[1], at_normal.shape[1]
    share = np.log(ess / second)[:, None]
    log = np.median(at_posterior, axis=1)
    with np.errstate(all="ignore"):
        # Newton's method: the imbalance falls steadily with the estimate, at a slope of 1 to 2.
        for _ in range(8):
            sides = log[:, None] - at_posterior - share, at_normal + share - log[:, None]
            logs = [log_expit(side) for side in sides]
            totals = [log_sum(each, 1)[:, None] for each in logs]
            parts = [np.exp(each - total) for each, total in zip(logs, totals, strict=True)]
            imbalance = (totals[1] - totals[0] - share)[:, 0] + np.log(first / second)
            slope = sum((p * expit(-side)).sum(1) for p, side in zip(parts, sides, strict=True))
            log = log + np.nan_to_num(imbalance / np.maximum(slope, 0.5), posinf=0, neginf=0)
        variance = (first * parts[0]).var(1, ddof=1) / ess
        variance += (second * parts[1]).var(1, ddof=1) / second
        return Estimate(log, np.where(np.abs(imbalance) < 1e-4, np.sqrt(variance), np.inf))


def pooled(log: np.ndarray, error: np.ndarray, independent: bool = True) -> Estimate:
    """The standard fit's chains' estimates as one. Laplace's error is the same in every chain."""
    if len(log) == 1 or not np.isfinite(log).all():
        return Estimate(log.max(keepdims=True), error.max(keepdims=True))
    own = np.sqrt(np.mean(error**2)) / np.sqrt(len(log) if independent else 1)
    between = log.std(ddof=1) / len(log) ** 0.5
    return Estimate(log.mean(keepdims=True), np.array([max(own, between)]))
