"""Replicates: each starts from what the standard fit learnt, and is run again if it fails.

1. A short chain, if a trial has found a schedule for them.
2. A longer one, with shorter steps and a mass matrix of its own.
3. A long chain of NUTS, with a brief warm-up of its own.
4. Long chains with full warm-ups and ever shorter steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from bagjax.core.execute import pick, put
from bagjax.core.problem import Fits
from bagjax.core.schemes import Counts
from bagjax.inference.density import WeightedDensity, Weights
from bagjax.inference.fitter import Task
from bagjax.inference.mass_matrix import MassMatrix, refit_to_draws
from bagjax.inference.nuts.chains import State
from bagjax.inference.nuts.sampler import (
    FAULTS,
    LAST_RESORT,
    RETRIES,
    EvidenceEstimator,
    Sampler,
    rerun,
)
from bagjax.inference.nuts.sampling import planned_iterations
from bagjax.inference.nuts.standard import best_and_trapped
from bagjax.inference.nuts.warmup import (
    SMALL_STEP,
    chosen_warmup,
    fast_warmup,
    short_warmup,
    vectorised_depth,
)
from bagjax.inference.short import trial
from bagjax.inference.short.chains import ShortChains, put_attempts
from bagjax.inference.short.kernel import DRAWS, Schedule


@dataclass(frozen=True, eq=False)
class Replicates:
    """Each chain begins at a draw of the `standard` fit of the density `whole`, with its tuning."""

    task: Task
    whole: WeightedDensity
    standard: Fits
    counts: Counts
    evidence: EvidenceEstimator | None
    #: The task's density in other coordinates, for replicates caught in a funnel.
    non_centred: WeightedDensity | None
    seeks_modes: bool = True  #: Whether scouts look for second modes.

    def trial(
        self, wanted: range, scouted: int, progress: str | None
    ) -> tuple[Schedule, Fits] | None:
        """A schedule for short chains, with some first replicates; None if chains must be long."""
        if not trial.is_worthwhile(self.standard):
            return None
        tuning = pick(_states(self.standard, self.whole)[0], 0)
        chains = self._short(trial.first_guess(self.standard, tuning))
        target = max(self.task.programs.settings.target_accept, _least_accept_rate(self.standard))
        scouted *= self.seeks_modes
        if not (found := trial.run_trial(chains, self.counts, target, scouted, progress)):
            return None
        schedule, fits = found
        return schedule, self._mended(pick(fits, np.array(wanted)), wanted, progress)

    def fit(self, schedule: Schedule | None, indices: Sequence[int], progress: str | None) -> Fits:
        if schedule is None:
            return self._long(indices, progress)
        chains = self._short(schedule)
        fits = chains.run(self.counts, indices, progress)
        chains.mend(fits, self.counts, indices, progress)
        return self._mended(fits, indices, progress)

    def _short(self, schedule: Schedule) -> ShortChains:
        return ShortChains(
            task=self.task,
            purpose="short",
            num_draws=DRAWS,
            start=self._sampler.start,
            schedule=schedule,
            centre=self._centre,
        )

    def _mended(self, short: Fits, indices: Sequence[int], progress: str | None) -> Fits:
        """With long chains, thinned to as many draws, in place of those that are still suspect."""
        fits = short._replace(faults={name: np.zeros(short.size, bool) for name in FAULTS})
        if len(places := np.flatnonzero(short.failed)):
            long = self._long(np.take(indices, places).tolist(), progress and "long chains")
            kept, total = (next(iter(each.values.values())).shape[1] for each in (short, long))
            thinned = pick(long.values, np.s_[:, np.arange(kept) * total // kept])
            put_attempts(fits, places, long._replace(values=thinned))
        return fits

    def _long(self, indices: Sequence[int], progress: str | None) -> Fits:
        sampler, task = self._sampler, self.task
        retries = [
            sampler.retry(attempt)
            for attempt, accept_rate in RETRIES.items()
            if accept_rate >= _least_accept_rate(self.standard)
            if attempt != LAST_RESORT or not self.standard.failed.any()
        ]
        if other := self.non_centred:

            def start(index: int, weights: Weights) -> State:
                position = sampler.start(index, task.density.weights(self.counts(index))).position
                return pick(State.untuned(other.near(weights, position)[None], other.num_dense), 0)

            other_task = task._replace(density=other)
            retries.insert(0, replace(retries[0], task=other_task, purpose="other", start=start))
        fits = sampler.run(self.counts, indices, progress)
        for retry in retries:
            rerun(fits, fits.failed, retry, self.counts, indices, progress)
        return fits

    @cached_property
    def _sampler(self) -> Sampler:
        first = _first_attempt(self.task, self.whole, self.standard, self.evidence)
        return replace(first, centre=self._centre if self.seeks_modes else None)

    @cached_property
    def _centre(self) -> np.ndarray:
        return self.standard.warm_start["draws"][..., : self.whole.num_dense].mean((0, 1))


def _least_accept_rate(standard: Fits) -> float:
    """Where the standard fit needed shorter steps, taking them at once costs less than reruns."""
    divergences, attempts = standard.statistics["divergences"], standard.statistics["attempts"]
    if np.median(attempts) > 2 and not standard.failed.any():
        return RETRIES[2]
    return RETRIES[1] if divergences.any() or attempts.max() > 1 else 0


def _states(standard: Fits, whole: WeightedDensity) -> tuple[State, np.ndarray, float]:
    """The standard chains' tuning, which of them to start from, and their step; 0 if untuned."""
    draws, usable = standard.warm_start["draws"], np.flatnonzero(~standard.failed)
    states = pick(State.from_arrays(standard.warm_start), np.arange(len(draws)))
    states.iterations[:] = states.gradients[:] = 0
    if not len(usable):  # A failed chain's draws may be near the posterior, but not its tuning.
        usable = np.flatnonzero(~best_and_trapped(standard)[1])
        return State.untuned(states.position, whole.num_dense), usable, 0.0
    step = float(np.median(states.step[usable]))
    if step < SMALL_STEP:
        pooled = draws[usable].reshape(1, -1, draws.shape[-1])
        better = refit_to_draws(pick(states.mass_matrix, usable[:1]), pooled)
        put(states.mass_matrix, slice(None), better)
    return states, usable, step


def _first_attempt(
    task: Task, whole: WeightedDensity, standard: Fits, evidence: EvidenceEstimator | None
) -> Sampler:
    settings, density, draws = task.programs.settings, task.density, standard.warm_start["draws"]
    states, usable, step = _states(standard, whole)
    by_chain = [pick(states, chain) for chain in usable.tolist()]

    def start(index: int, weights: Weights) -> State:
        turn, chain = divmod(index, len(usable))
        state = by_chain[chain]
        # A large odd stride takes draws that are far apart in the chain.
        position = draws[usable[chain], turn * 101 % draws.shape[1]]
        origins = density.origins(whole, weights)
        if origins is None:
            return state._replace(position=position)
        local = (origins[density.num_dense :] - density.num_dense).clip(0)
        is_copy = origins[density.num_dense :] >= 0
        identity = MassMatrix.identity(1, density.dimension, density.num_dense)
        coupling = None if identity.coupling is None else identity.coupling[0]
        if coupling is not None and state.mass_matrix.coupling is not None:
            coupling = state.mass_matrix.coupling[local] * is_copy[:, None]
        scale = np.where(is_copy, state.mass_matrix.scale[local], 1)
        mass_matrix = MassMatrix(state.mass_matrix.dense, scale, coupling)
        return state._replace(position=position[origins] * (origins >= 0), mass_matrix=mass_matrix)

    num_draws = settings.num_draws or task.default_draws
    statistics = standard.statistics
    ess, iterations = statistics["ess_bulk"][usable], statistics["iterations"][usable]
    target_accept = max(settings.target_accept, _least_accept_rate(standard))
    usual = partial(short_warmup, standard_step=step) if step else fast_warmup
    warm_up = chosen_warmup(usual, settings.num_warmup)
    return Sampler(
        task=task,
        purpose="replicate",
        num_draws=num_draws,
        iterations=planned_iterations(ess, iterations, num_draws, settings.ess_for(num_draws)),
        start=start,
        warm_up=partial(warm_up, target_accept=target_accept),
        vectorised_depth=vectorised_depth(step),
        evidence=evidence,
    )
