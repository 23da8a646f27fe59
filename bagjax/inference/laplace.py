"""Laplace's approximation: a normal at each posterior's mode, with no sampler.

With U the potential in d unconstrained coordinates, m its minimum and H its Hessian there,

    log evidence = -U(m) + (d / 2) log(2 pi) - (1 / 2) log det H.

In a regular model its error is of order 1 / N (Tierney and Kadane, 1986). It fails for a skewed or
multimodal posterior, and a funnel may have no mode. So the error that is reported is its distance
from an importance sample of the same normal. For a model without parameters it is exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bagjax.core.execute import Chunk, not_finite, pick, put
from bagjax.core.problem import Fits
from bagjax.core.schemes import Counts, as_given, random_stream
from bagjax.inference.density import Potential, WeightedDensity, Weights
from bagjax.inference.descent import Descent, descend
from bagjax.inference.fitter import Fitter, Task
from bagjax.inference.mass_matrix import MassMatrix
from bagjax.inference.normal import Normal
from bagjax.inference.program import POINTS, Program
from bagjax.stats.reduce import log_sum

MOST_DIMENSIONS = 1000
_ROUNDS, _STEPS = 12, 200
#: Nats that Newton's method would still gain, below which the mode counts as found.
_TOLERANCE = 1e-3
#: In nats: an error under this is not measured again with more draws.
_CLOSE = 0.15


@dataclass(frozen=True, eq=False, kw_only=True)
class Laplace(Fitter[Normal]):
    #: Draws that measure the distance to the true evidence: few, and more if that seems large.
    checks: tuple[int, ...]
    shares_rows: bool = False

    def fit(self, chunk: Chunk) -> Fits:
        (program, weights, normal), count = self.load(chunk), len(chunk.indices)
        streams = (random_stream(self.task.seed, self.purpose, i) for i in chunk.indices)
        generators = [np.random.Generator(stream) for stream in streams]
        unfinished, gradients = np.zeros(count, bool), np.zeros(count, int)
        if self.task.density.dimension:
            potential, unfinished, gradients = _find_modes(program, weights, normal, chunk)
            log = -potential - normal.log_peak
            error = np.full(count, np.inf)
            for checks in self.checks:
                if len(which := np.flatnonzero(~(error < _CLOSE) & ~unfinished)):
                    own = [generators[i] for i in which]
                    ratios = pick(normal, which).log_ratios(program, weights, which, own, checks)
                    error[which] = _distance(log[which], ratios)
        else:
            log = -program.potentials(weights, np.arange(count), normal.mean[:, None])[:, 0]
            error = np.zeros(count)
        unconstrained = normal.draws(generators, self.num_draws)
        draws = self.values(chunk, program, weights, unconstrained)
        faults = {"no mode": unfinished, "not finite": not_finite(draws, count)}
        start = {"mode": normal.mean, "root": normal.mass_matrix.dense, "draws": unconstrained}
        warm_start = start if self.purpose == "standard" else {}
        return Fits(draws, faults, {"gradients": gradients}, log, error, warm_start)


def fit_standard(task: Task, progress: str | None) -> Fits:
    """The standard posterior's mode, sought from as many starting points as there are chains."""
    settings, density, points = task.programs.settings, task.density, task.starting_points()
    fits = Laplace(
        task=task,
        purpose="standard",
        num_draws=max(settings.num_standard_draws, task.default_draws),
        start=lambda run, _: Normal(points[run], MassMatrix(np.eye(density.dimension))),
        checks=(8 * POINTS,),
    ).run(as_given(density.num_units), range(settings.num_chains), progress)
    modes, roots = fits.warm_start["mode"], fits.warm_start["root"]
    apart = MassMatrix(roots[0]).whiten(modes - modes[0])
    fits.faults["chains disagree"] = np.full(len(apart), not (np.abs(apart) < 1).all())
    return fits


def fit_replicates(
    task: Task,
    whole: WeightedDensity,
    standard: Fits,
    counts: Counts,
    indices: Sequence[int],
    progress: str | None,
) -> Fits:
    """Each search begins at the best mode of the `standard` fit of the density `whole`."""
    best = np.argmax(np.nan_to_num(np.asarray(standard.log_evidence), nan=-np.inf))
    mean, root = standard.warm_start["mode"][best], standard.warm_start["root"][best]

    def start(_: int, weights: Weights) -> Normal:
        origins = task.density.origins(whole, weights)
        if origins is None:
            return Normal(mean, MassMatrix(root))
        return Normal(mean[origins], MassMatrix(np.diag(np.linalg.norm(root, axis=1)[origins])))

    draws, checks = task.programs.settings.num_draws or task.default_draws, (POINTS, 8 * POINTS)
    fitter = Laplace(task=task, purpose="replicate", num_draws=draws, start=start, checks=checks)
    return fitter.run(counts, indices, progress)


def _find_modes(
    program: Program, weights: Weights, normal: Normal, chunk: Chunk
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Move each fit's normal to its mode. Returns the potentials, failures and gradients spent.

    Each round is whitened by the last one's curvature, which takes care of raw scales.
    """
    count, dimension = normal.mean.shape
    potential, gradients = np.full(count, np.nan), np.zeros(count, int)
    unfinished = np.ones(count, bool)
    for _ in range(_ROUNDS):
        chunk.stop_if_cancelled()
        limit = np.where(unfinished, _STEPS, 0).astype(np.int32)
        mode, value, gradient, hessian, spent = program.apply(_minimise, weights, normal, limit)
        which = np.flatnonzero(unfinished & np.isfinite(hessian).all((1, 2)))
        # On the host, since batched LAPACK calls can hang inside a compiled program.
        curvature, directions = np.linalg.eigh(hessian[which])
        inner = directions / np.sqrt(np.maximum(np.abs(curvature), 1e-12))[:, None]
        put([normal.mean, potential], which, [mode[which], value[which]])
        normal.mass_matrix.dense[which] = normal.mass_matrix.dense[which] @ inner
        gradients[unfinished] += spent[unfinished].astype(int) + dimension
        decrement = np.square(gradient[which, None] @ inner).sum((1, 2)) / 2
        rounding = 8 * np.finfo(program.precision).eps * np.abs(value[which])
        found = (decrement < _TOLERANCE + rounding) & (curvature[:, 0] > 1e-5 * curvature[:, -1])
        unfinished[which[found]] = False
        if not unfinished.any():
            break
    return potential, unfinished, gradients


def _minimise(potential: Potential, normal: Normal, limit: jax.Array) -> tuple[jax.Array, ...]:
    def position(z: jax.Array) -> jax.Array:
        return normal.mean + normal.mass_matrix.unwhiten(z[None])[0]

    def whitened(z: jax.Array) -> jax.Array:
        return potential(position(z))

    best, spent = descend(whitened, jnp.zeros_like(normal.mean), Descent(limit, 1e-4, 2))
    _, curvature_along = jax.linearize(jax.grad(whitened), best.z)
    hessian = lax.map(curvature_along, jnp.eye(len(best.z), dtype=best.z.dtype))
    return position(best.z), best.potential_energy, best.z_grad, hessian, spent


def _distance(log: np.ndarray, log_ratios: np.ndarray) -> np.ndarray:
    """How far an importance sample puts the true log evidence from `log`, with its own error."""
    count = log_ratios.shape[1]
    total = log_sum(log_ratios, 1)
    with np.errstate(all="ignore"):
        log_shares = log_ratios - total[:, None]
        variance = count * np.exp(log_shares).var(1, ddof=1)
        return np.sqrt((total - np.log(count) - log) ** 2 + variance)
