"""Short chains, which share the standard fit's mass matrix and one schedule, and adapt nothing.

With B chains of n effective draws, a bagged mean has the error variance (between + within / n) / B,
so a chain need only settle and give a dozen or so. One is suspect, and is run again, if it is

    rough: it diverges or is often rejected, as when its posterior is far narrower, or it is frozen;
    far: its gradients show that it has not covered its posterior, by `coverage`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bagjax.core.execute import Chunk, across_cores, not_finite, put
from bagjax.core.problem import Fits
from bagjax.core.schemes import Counts
from bagjax.inference.coverage import is_far, is_rough
from bagjax.inference.density import Weights
from bagjax.inference.fitter import Fitter
from bagjax.inference.mass_matrix import MassMatrix, refit
from bagjax.inference.modes import STAY, Visit, scouted
from bagjax.inference.nuts.chains import State
from bagjax.inference.program import Program
from bagjax.inference.short.kernel import DRAWS, Schedule, Start, Walk
from bagjax.stats.pooled import OF_RESULT, slowness


@dataclass(frozen=True, eq=False, kw_only=True)
class ShortChains(Fitter[State]):
    schedule: Schedule
    centre: np.ndarray  #: The standard posterior's mean, in the global coordinates.
    #: For a second attempt: how many walks first refit each chain's own mass matrix.
    refits: int = 0
    only_scouts: bool = False  #: If so, its fits say only what scouts found.

    def mend(
        self, fits: Fits, counts: Counts, indices: Sequence[int], progress: str | None
    ) -> None:
        """Run the suspects again, with half the step and mass matrices of their own, for three
        times as long. Most need no more, and NUTS may not have been compiled for them."""
        warmup, iterations, step, steps, jumps = self.schedule
        longer = Schedule(warmup, 3 * iterations, step / 2, 2 * max(steps, 1), jumps)
        second = replace(self, purpose=f"{self.purpose} again", schedule=longer, refits=2)
        if len(places := np.flatnonzero(fits.failed)):
            again = second.run(counts, np.take(indices, places).tolist(), progress and "reruns")
            put_attempts(fits, places, again)

    def fit(self, chunk: Chunk) -> Fits:
        program, weights, state = self.load(chunk)
        count, plain = len(chunk.indices), self.schedule._replace(jumps=False)
        walker = _Walker(self, chunk, program, weights, state.mass_matrix, np.zeros(count, int))
        places = state.position
        for number in range(self.refits):
            out = walker.walk(str(number), plain._replace(iterations=plain.iterations // 3), places)
            slopes = walker.mass_matrix.unwhiten_gradient(out.gradients)
            walker.mass_matrix = refit(walker.mass_matrix, out.draws.astype(float), slopes)
            places = out.draws[:, -1]
        out = walker.walk(str(self.refits), plain, places)
        arguments = walker.mass_matrix, out.draws, out.gradients
        rough = is_rough(out.accept / plain.iterations, out.divergences)
        far = across_cores(is_far, *arguments, values=out.draws.size)
        if self.refits:  # Gradients mislead at a wall, and nothing pooled vouches for these chains.
            head = walker.mass_matrix.split(out.draws)[0]
            far |= ~(slowness(head.mT).max(1, initial=0) < OF_RESULT.slowness)
        positions, iterations = out.draws, plain.iterations
        if self.schedule.jumps or self.only_scouts:
            own = Visit(*out[:3], ~(rough | far))
            modes = scouted(walker, own, walker.mass_matrix, state.position, self.centre)
            if self.only_scouts:
                return Fits({"handicap": modes.handicap}, {}, {"gradients": walker.gradients})
            # Only one iteration in four tries to leave its mode.
            iterations = 4 * max(plain.iterations, 2 * DRAWS)
            longer = self.schedule._replace(iterations=iterations)
            positions = walker.walk("jumps", longer, modes.position, jump=modes.jump).draws
        draws = self.values(chunk, program, weights, positions)
        statistics = {
            "ess_bulk": np.full(count, np.nan),
            "r_hat": np.full(count, np.nan),
            "divergences": out.divergences.astype(int),
            "max_depth_hits": np.zeros(count, int),
            "accept_rate": out.accept.astype(float) / plain.iterations,
            "step_size": np.full(count, plain.step_size),
            "iterations": np.full(count, iterations),
            "gradients": walker.gradients,
            "attempts": np.ones(count, int),
        }
        return Fits(draws, {"rough": rough, "far": far | not_finite(draws, count)}, statistics)


@dataclass(eq=False)
class _Walker:
    """Runs one chunk's chains and their scouts, and counts their gradients."""

    chains: ShortChains
    chunk: Chunk
    program: Program
    weights: Weights
    mass_matrix: MassMatrix
    gradients: np.ndarray

    def travel(self, name: str, which: np.ndarray, places: np.ndarray, leg: int) -> np.ndarray:
        schedule = travelling(self.chains.schedule, leg)
        return self.walk(name, schedule, places, which).draws[:, 0]

    def stay(self, name: str, which: np.ndarray, places: np.ndarray) -> Visit:
        schedule = self.chains.schedule._replace(iterations=STAY, jumps=False)
        out = self.walk(name, schedule, places, which)
        return Visit(*out[:3], ~is_rough(out.accept / STAY, out.divergences))

    def walk(
        self,
        name: str,
        schedule: Schedule,
        places: np.ndarray,
        which: np.ndarray | None = None,
        jump: np.ndarray | None = None,
    ) -> Walk:
        self.chunk.proceed("sampling" if self.program.has_walked else "compiling")
        which = np.arange(len(places)) if which is None else which
        jump = np.zeros_like(places) if jump is None else jump
        keys = self.chains.keys(self.chunk, f"{self.chains.purpose}{name}")
        start = Start(keys, places, self.mass_matrix, jump)
        out = self.program.walk(self.weights, start, schedule, which)
        self.gradients[which] += out.evaluations.astype(np.int64)
        return out


def travelling(schedule: Schedule, leg: int) -> Schedule:
    """A scout's. On a slope, long steps are refused; and long trajectories carry it far."""
    step = min(schedule.step_size, 0.5)
    return Schedule(2 + 6 * leg, 1, step, max(schedule.num_steps, 2.5 / step))


def put_attempts(fits: Fits, places: np.ndarray, again: Fits) -> None:
    """In place of earlier attempts, whose costs they take on."""
    for name in ("gradients", "attempts"):
        again.statistics[name] += fits.statistics[name][places]
    put(fits, places, again)
