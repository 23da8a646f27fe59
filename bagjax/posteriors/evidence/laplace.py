"""Laplace's approximation: a normal at each posterior's mode, with no sampler.

A model without parameters is its limiting case, and there it is exact.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bagjax import execute
from bagjax.execute import Chunk, Solutions
from bagjax.posteriors.evidence.normal import Normal
from bagjax.posteriors.model.binding import finite_points
from bagjax.posteriors.model.density import Density, Selection
from bagjax.posteriors.nuts.chains import pick, put, stack
from bagjax.posteriors.nuts.descent import Descent, descend
from bagjax.posteriors.nuts.metric import Metric
from bagjax.posteriors.nuts.placement import Programs
from bagjax.posteriors.nuts.program import POINTS, Program, not_finite
from bagjax.posteriors.nuts.sampling import default_draws
from bagjax.reduce import log_sum
from bagjax.resample import random_stream

MOST_DIMENSIONS = 1000
_ROUNDS, _STEPS = 12, 200
#: Nats that Newton's method would still gain, below which the mode counts as found.
_SHORTFALL = 1e-3
_CLOSE = 0.15


@dataclass(frozen=True, eq=False)
class LaplacePosterior:
    programs: Programs
    density: Density
    seed: int
    purpose: str
    num_draws: int
    reported: tuple[str, ...]
    start: Callable[[int, Selection], Normal]
    #: Draws that measure the distance to the true evidence: few, and more if that seems large.
    checks: tuple[int, ...]
    keep_state: bool = False
    lockstep: bool = False

    def run(
        self,
        counts: Callable[[int], np.ndarray],
        indices: Sequence[int],
        progress: str | None = None,
    ) -> Solutions:
        lockstep = self.programs.in_lockstep(self.density, len(indices))
        placed = replace(self, lockstep=lockstep)
        return execute.run(placed, counts, indices, progress, self.programs.devices(lockstep))

    def capacity(self, device: Any) -> int:
        return self._program(device).lanes

    def solve(self, chunk: Chunk) -> Solutions:
        program, count = self._program(chunk.device), len(chunk.indices)
        selections = [program.density.select(chunk.counts(index)) for index in chunk.indices]
        rows, lanes = program.load(stack(selections)), np.arange(count)
        normal = stack(list(map(self.start, chunk.indices, selections)))
        generators = [
            np.random.Generator(random_stream(self.seed, self.purpose, i)) for i in chunk.indices
        ]
        unfinished, gradients = np.zeros(count, bool), np.zeros(count, int)
        if self.density.dimension:
            potential, unfinished, gradients = _find_modes(program, rows, normal, chunk)
            log = -potential - normal.log_peak
            error = np.full(count, np.inf)
            for checks in self.checks:
                if len(which := np.flatnonzero(~(error < _CLOSE) & ~unfinished)):
                    streams = [generators[lane] for lane in which]
                    ratios = pick(normal, which).log_ratios(program, rows, which, streams, checks)
                    error[which] = _distance(log[which], ratios)
        else:
            log, error = (
                -program.potentials(rows, lanes, normal.mean[:, None])[:, 0],
                np.zeros(count),
            )
        unconstrained = normal.draws(generators, self.num_draws)
        draws = program.values(rows, unconstrained, self.reported)
        solved: Solutions = {
            "draws": draws,
            "faults": {"no mode": unfinished, "not finite": not_finite(draws, count)},
            "statistics": {"gradients": gradients},
            "evidence": {"log": log, "error": error},
        }
        return solved | (
            {"state": normal, "unconstrained": unconstrained} if self.keep_state else {}
        )

    def _program(self, device: Any) -> Program:
        # Gathered rows are safe from the undefined gradients of rows that were not drawn.
        return self.programs.get(self.density, device, self.lockstep, retry=True)


def replicates(
    programs: Programs,
    whole: Density,
    density: Density,
    standard: Solutions,
    reported: tuple[str, ...],
    seed: int,
) -> LaplacePosterior:
    """The weighted posterior whose searches begin at the standard fit's best mode."""
    best = np.argmax(np.nan_to_num(standard["evidence"]["log"], nan=-np.inf))
    mean, root = standard["mode"][best], standard["root"][best]

    def start(_: int, selection: Selection) -> Normal:
        origins = density.origins(whole, selection)
        if origins is None:
            return Normal(mean, Metric(root, np.ones(0), None))
        return _normal(mean[origins], np.linalg.norm(root, axis=1)[origins])

    draws = programs.settings.num_draws or _default_draws(programs, density)
    checks = POINTS, 8 * POINTS
    return LaplacePosterior(programs, density, seed, "replicate", draws, reported, start, checks)


def fit_standard(
    programs: Programs, density: Density, reported: tuple[str, ...], seed: int, progress: str | None
) -> Solutions:
    """The standard posterior's mode, sought from as many starting points as there are chains."""
    settings = programs.settings
    rng = np.random.Generator(random_stream(seed, "start", 0))
    points = finite_points(density.binding, rng, [1.0] * settings.num_chains)
    posterior = LaplacePosterior(
        programs,
        density,
        seed,
        "standard",
        max(settings.num_standard_draws, _default_draws(programs, density)),
        reported,
        start=lambda run, _: _normal(density.flatten(points[run]), np.ones(density.dimension)),
        checks=(8 * POINTS,),
        keep_state=True,
    )
    ones = np.ones(density.units.count, np.int32)
    solutions = posterior.run(lambda _: ones, range(settings.num_chains), progress)
    modes = solutions.pop("state")
    apart = pick(modes.metric, 0).whiten(modes.mean - modes.mean[0])
    solutions["faults"]["chains disagree"] = np.full(len(apart), not (np.abs(apart) < 1).all())
    return solutions | {"mode": modes.mean, "root": modes.metric.dense}


def _default_draws(programs: Programs, density: Density) -> int:
    return default_draws(max(density.dimension, 1), programs.settings.target_ess)


def _normal(mean: np.ndarray, scale: np.ndarray) -> Normal:
    return Normal(mean, Metric(np.diag(scale), np.ones(0), None))


def _find_modes(
    program: Program, rows: Selection, normal: Normal, chunk: Chunk
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Move each lane's normal to its mode. Returns the potentials, failures and gradients spent.

    Each round is whitened by the last one's curvature, which takes care of raw scales.
    """
    count, dimension = normal.mean.shape
    potential, gradients = np.full(count, np.nan), np.zeros(count, int)
    unfinished = np.ones(count, bool)
    for _ in range(_ROUNDS):
        chunk.stop_if_cancelled()
        limit = np.where(unfinished, _STEPS, 0).astype(np.int32)
        mode, value, gradient, hessian, spent = program.apply(_climb, rows, normal, limit)
        which = np.flatnonzero(unfinished & np.isfinite(hessian).all((1, 2)))
        # On the host, since batched LAPACK calls can hang inside a compiled program.
        curvature, directions = np.linalg.eigh(hessian[which])
        inner = directions / np.sqrt(np.maximum(np.abs(curvature), 1e-12))[:, None]
        put([normal.mean, potential], which, [mode[which], value[which]])
        normal.metric.dense[which] = normal.metric.dense[which] @ inner
        gradients[unfinished] += spent[unfinished].astype(int) + dimension
        shortfall = np.square(gradient[which, None] @ inner).sum((1, 2)) / 2
        rounding = 8 * np.finfo(program.precision).eps * np.abs(value[which])
        found = (shortfall < _SHORTFALL + rounding) & (curvature[:, 0] > 1e-5 * curvature[:, -1])
        unfinished[which[found]] = False
        if not unfinished.any():
            break
    return potential, unfinished, gradients


def _climb(potential: Callable[..., Any], normal: Normal, limit: jax.Array) -> tuple[Any, ...]:
    def position(z: jax.Array) -> jax.Array:
        return normal.mean + normal.metric.colour(z[None])[0]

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
        variance = (count * np.exp(log_ratios - total[:, None])).var(1, ddof=1) / count
        return np.sqrt((total - np.log(count) - log) ** 2 + variance)
