"""Choose the short chains' schedule, by a trial on the first few replicates.

    1. The standard chains suggest a step size, a trajectory's length and a number of iterations.
    2. The step shrinks until a few replicates accept it. Scouts then look for second `modes`.
    3. The trial's replicates run. If many are rough, the step shrinks again. If together they are
       slow or drift, or a few sentinels that run four times as long are slow, all lengths grow.

If that does not soon end well, every replicate gets a long chain and its own warm-up. The trial is
the same for any B, so a replicate still depends only on the seed and its index.
"""

import math
from dataclasses import replace

import numpy as np
from scipy import special

from bagjax.core.execute import pick
from bagjax.core.problem import Fits
from bagjax.core.schemes import Counts
from bagjax.inference import modes
from bagjax.inference.nuts.chains import State
from bagjax.inference.nuts.kernel import SINGLE_STEP
from bagjax.inference.short.chains import ShortChains, travelling
from bagjax.inference.short.kernel import DRAWS, Schedule
from bagjax.stats import pooled
from bagjax.stats.diagnostics import mixing

#: Replicates in the trial, and the most that scouts look at.
TRIAL, SCOUTED = 32, 128
_TUNERS, _SENTINELS, _ROUNDS = 8, 4, 4
#: In autocorrelation times. The first leaves e^-6 of a chain's distance from its posterior.
_WARMUP, _SAMPLING, _LEAST_WARMUP = 3, 10, 12
#: A posterior that needs a longer autocorrelation time, or more steps, varies greatly in curvature.
#: Short chains would miss its narrow parts with no sign, where NUTS fails its checks.
_MOST_TIME, _MOST_STEPS = 15, 80
#: The shares of the trial that may be rough, and that may be suspect after a second attempt.
_MOST_ROUGH, _MOST_SUSPECT = 0.07, 0.3
#: In nominal microseconds, what a replicate costs beside its gradients.
_OVERHEAD = 4000
#: And what may be spent in looking for second modes.
_FOR_SCOUTS = 1_000_000


def is_worthwhile(standard: Fits) -> bool:
    """Not where the standard fit had much trouble, which its replicates are likely to share."""
    return not (standard.failed.any() or standard.statistics["attempts"].max() > 2)


def first_guess(standard: Fits, start: State) -> Schedule:
    """`start` has the mass matrix of one of the standard chains."""
    statistics, draws = standard.statistics, standard.warm_start["draws"]
    # The global coordinates come first, and are the slowest as a rule.
    some = np.s_[..., : start.mass_matrix.dense.shape[-1] + 16]
    time = statistics["iterations"].sum() / mixing(draws[some]).ess.min()
    warmup, iterations = max(_LEAST_WARMUP, _WARMUP * time), max(DRAWS, _SAMPLING * time)
    # A quarter turn of the widest direction gives a fresh draw of a normal. Where NUTS was slow,
    # the posterior is curved, and takes longer to cross.
    whitened = start.mass_matrix.whiten(np.concatenate(draws - draws.mean((0, 1))))[some]
    turn = np.pi / 2 * np.clip(whitened.std(0).max(), 1, 4) * np.clip(time / 1.5, 1, 4) ** 0.5
    step = min(float(np.median(statistics["step_size"])), np.pi / 2)
    steps = 0.0 if step >= SINGLE_STEP else float(turn / step)
    return Schedule(math.ceil(warmup), math.ceil(iterations), step, steps)


def run_trial(
    chains: ShortChains, counts: Counts, target_accept: float, scouted: int, progress: str | None
) -> tuple[Schedule, Fits] | None:
    """The schedule that passed, and the trial's replicates under it. Up to so many replicates
    may be `scouted`."""
    if chains.schedule.warmup > _WARMUP * _MOST_TIME or chains.schedule.num_steps > _MOST_STEPS:
        return None
    schedule = _tuned(chains, counts, target_accept, progress and "tuning")
    if _any_have_two_modes(replace(chains, schedule=schedule), counts, scouted, progress):
        schedule = schedule._replace(jumps=True)
    for _ in range(_ROUNDS):
        if schedule.num_steps > _MOST_STEPS:
            break
        chains = replace(chains, schedule=schedule)
        fits = chains.run(counts, range(TRIAL), progress)
        if fits.faults["rough"].mean() > _MOST_ROUGH:
            schedule = _with_step(schedule, 0.6)
            continue
        sentinels = np.flatnonzero(~fits.failed)[:_SENTINELS].tolist()
        chains.mend(fits, counts, range(TRIAL), progress)
        if fits.failed.mean() > _MOST_SUSPECT:
            return None
        if _have_settled(fits) and _mix_at_length(chains, counts, sentinels, progress):
            return schedule, fits
        warmup, iterations, step, steps, jumps = schedule
        schedule = Schedule(2 * warmup, 2 * iterations, step, 1.5 * steps, jumps)
    return None


def _tuned(chains: ShortChains, counts: Counts, target: float, progress: str | None) -> Schedule:
    schedule = chains.schedule
    for _ in range(_ROUNDS):
        brief = replace(
            chains, purpose="tuning", schedule=schedule._replace(warmup=8, iterations=16)
        )
        rates = brief.run(counts, range(_TUNERS), progress).statistics["accept_rate"]
        rate = float(np.quantile(rates, 0.25))
        if rate > target - (1 - target) / 2:
            break
        # The rate is 2 Phi(-s / 2) for errors in energy of sd s, which grows as the step squared.
        ratio = special.ndtri(target / 2) / special.ndtri(max(rate, 0.01) / 2)
        schedule = _with_step(schedule, max(math.sqrt(ratio), 0.4))
    # Iterations that cost less than the rest of a replicate's work are worth having.
    free = _OVERHEAD / (max(schedule.num_steps, 1) * chains.task.density.microseconds)
    return schedule._replace(iterations=max(schedule.iterations, int(min(free, 2 * DRAWS))))


def _any_have_two_modes(
    chains: ShortChains, counts: Counts, most: int, progress: str | None
) -> bool:
    """Among as many replicates as cost little. The gap between two modes grows as N, and counts
    move it by only the root of N, so it is small data sets whose modes change places."""
    brief = chains.schedule._replace(iterations=DRAWS)
    gradients = (brief.warmup + DRAWS) * max(brief.num_steps, 1)
    leg = travelling(brief, 1)  # About what a scout takes to come back.
    gradients += len(modes.DISTANCES) * leg.warmup * leg.num_steps
    each = gradients * chains.task.density.microseconds + _OVERHEAD
    count = min(int(_FOR_SCOUTS / each), most)
    if not (count and len(chains.centre)):
        return False
    scouts = replace(chains, purpose="scout", schedule=brief, only_scouts=True)
    found = scouts.run(counts, range(count), progress and "scouts")
    return modes.may_change_places(found.values["handicap"])


def _with_step(schedule: Schedule, factor: float) -> Schedule:
    """With shorter steps along the same trajectories."""
    step, steps = factor * schedule.step_size, max(schedule.num_steps, 1) / factor
    return schedule._replace(step_size=step, num_steps=steps)


def _have_settled(fits: Fits) -> bool:
    draws = pooled.some_columns([*pick(fits.values, ~fits.failed).values()])
    faults = pooled.Pooled.of(draws).faults(len(draws), pooled.OF_TRIAL)
    return not any(each.any() for each in faults.values())


def _mix_at_length(
    chains: ShortChains, counts: Counts, indices: list[int], progress: str | None
) -> bool:
    """A chain can look settled while it has yet to cross a posterior that has a second scale."""
    if len(indices) < 2:  # Then the chains have had second attempts, which are as long.
        return True
    longer = chains.schedule._replace(iterations=4 * chains.schedule.iterations)
    sentinels = replace(chains, purpose="sentinel", schedule=longer)
    fits = sentinels.run(counts, indices, progress and "sentinels")
    found = pooled.Pooled.of(pooled.some_columns([*fits.values.values()]))
    return bool(found.slowness.max() <= pooled.OF_TRIAL.slowness)
