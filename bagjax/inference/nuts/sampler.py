"""One NUTS chain for each count vector in a chunk: warmed up, sampled and checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bagjax.core import execute
from bagjax.core.execute import Chunk, not_finite, pick, put
from bagjax.core.problem import Fits
from bagjax.core.schemes import Counts
from bagjax.inference.fitter import Fitter
from bagjax.inference.nuts import sampling
from bagjax.inference.nuts.chains import Chains, State
from bagjax.inference.nuts.sampling import Sample
from bagjax.inference.nuts.scouts import aim_jumps
from bagjax.inference.nuts.warmup import chosen_warmup, fast_warmup
from bagjax.inference.settings import MAX_TREE_DEPTH

#: Acceptance rates for a chain's further attempts: each takes shorter steps. The last may run
#: longer and cost more, and so is only for models that show promise.
RETRIES = {1: 0.9, 2: 0.99, 3: 0.998}
LAST_RESORT = 3
#: The checks of a long chain.
FAULTS = ("divergences", "tree depth", "r_hat", "low ess", "not finite")
#: From the chains, their sample and which of them failed, to each log evidence and its error.
EvidenceEstimator = Callable[[Chains, Sample, np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Sampler(Fitter[State]):
    warm_up: Callable[[Chains], None]
    evidence: EvidenceEstimator | None
    iterations: int = 0  #: The fewest to sample for, if that is more than `num_draws`.
    vectorised_depth: int = MAX_TREE_DEPTH
    keeps_state: bool = False
    attempt: int = 0
    #: The standard mean of the global coordinates, if scouts are to look for second modes.
    centre: np.ndarray | None = None

    def fit(self, chunk: Chunk) -> Fits:
        chains = self._chains(chunk)
        if self.vectorised and not self.attempt:
            chains.max_depth = self.vectorised_depth
        origin = chains.state.position.copy()
        self.warm_up(chains)
        checked, dimension = self.num_draws, self.task.density.dimension
        if dimension > 30:  # From few draws, the worst of so many would fail its checks by chance.
            checked = max(checked, sampling.default_draws(dimension, self._target_ess))
        iterations = np.full(len(chains.keys), max(self.iterations, checked))
        wanted = self.evidence is not None
        result = sampling.begin(chains, chains.every_chain, checked, iterations, wanted)
        chains.max_depth = MAX_TREE_DEPTH
        self._finish(chunk, chains, result)
        if self.centre is not None and len(self.centre):
            keys = self.keys(chunk, f"{self.purpose}{self.attempt} scouts")
            which = aim_jumps(chains, result, origin, self.centre, keys, self._target_ess)
            if len(which):  # They draw again, for twice as long: half of the jumps go astray.
                iterations = 2 * np.minimum(result.iterations[which], 2 * checked).astype(int)
                again = sampling.begin(chains, which, checked, iterations, wanted)
                put(result, which, pick(again, which))
                self._finish(chunk, chains, result)

        kept = result.draws
        if checked > self.num_draws:
            kept = kept[:, np.arange(self.num_draws) * checked // self.num_draws]
        draws = self.values(chunk, chains.program, chains.weights, kept)
        faults = sampling.faults(result, self._target_ess)
        faults["not finite"] = not_finite(draws, len(chains.keys))
        statistics = {
            "ess_bulk": result.ess,
            "r_hat": result.r_hat,
            "divergences": result.divergences.astype(int),
            "max_depth_hits": result.saturated.astype(int),
            "accept_rate": result.accept / result.iterations,
            "step_size": chains.state.step,
            "iterations": result.iterations.astype(int),
            "gradients": chains.state.gradients,
            "attempts": np.full(len(chains.keys), self.attempt + 1),
        }
        fits = Fits(draws, faults, statistics)
        if self.evidence is not None:
            log, error = self.evidence(chains, result, fits.failed)
            fits = fits._replace(log_evidence=log, log_evidence_error=error)
        if self.keeps_state:
            fits = fits._replace(warm_start=chains.state.to_arrays() | {"draws": kept})
        return fits

    def retry(self, attempt: int) -> "Sampler":
        """The same with shorter steps, plain NUTS trees, and a full warm-up of its own."""
        settings = self.task.programs.settings
        accept = max(settings.target_accept, RETRIES[attempt])
        usual = partial(fast_warmup, patience=attempt + 1)
        warm_up = partial(chosen_warmup(usual, settings.num_warmup), target_accept=accept)
        return replace(self, attempt=attempt, warm_up=warm_up, shares_rows=False)

    @property
    def allowance(self) -> int:
        """A multiple of the usual limits on a chain's length and gradients."""
        return 3 if self.attempt == LAST_RESORT else 1

    @property
    def _target_ess(self) -> int:
        return self.task.programs.settings.ess_for(self.num_draws)

    def _chains(self, chunk: Chunk) -> Chains:
        program, weights, state = self.load(chunk)
        keys, truncates = self.keys(chunk, f"{self.purpose}{self.attempt}"), self.attempt == 0
        return Chains(program, weights, keys, state, truncates, chunk.proceed)

    def _finish(self, chunk: Chunk, chains: Chains, result: Sample) -> None:
        """Extend the chains that are short of their ESS. The last few run unvectorised."""
        while len(which := sampling.unfinished(chains, result, self._target_ess, self.allowance)):
            if not self.vectorised or self.task.programs.vectorises(self.task.density, len(which)):
                sampling.extend(chains, result, which, self._target_ess)
                continue
            alone = replace(self, vectorised=False)
            resume = partial(alone._resume, chunk, chains, result)
            cores = self.task.programs.devices(False)
            done = execute.run(resume, chunk.counts, which.tolist(), None, alone.capacity, cores)
            put((chains.state, result), which, done)

    def _resume(
        self, whole: Chunk, others: Chains, result: Sample, some: Chunk
    ) -> tuple[State, Sample]:
        """Finish some chains of another chunk."""
        which = np.asarray(some.indices)
        chunk = replace(whole, indices=np.take(whole.indices, which).tolist(), device=some.device)
        chains = replace(self._chains(chunk), state=pick(others.state, which))
        chains.jump, part = others.jump[which], pick(result, which)
        self._finish(chunk, chains, part)
        return chains.state, part


def rerun(
    fits: Fits,
    which: np.ndarray,
    sampler: Sampler,
    counts: Counts,
    indices: Sequence[int],
    progress: str | None,
) -> None:
    """Replace the fits that `which` marks, but for those that have spent their gradients."""
    spent = fits.statistics["gradients"]
    budget = sampling.most_gradients(sampler.task.programs.settings.max_tree_depth)
    places = np.flatnonzero(which & (spent < sampler.allowance * budget))
    if len(places):
        again = sampler.run(counts, np.take(indices, places).tolist(), progress and "reruns")
        again.statistics["gradients"] += spent[places]
        again.statistics["attempts"][:] = fits.statistics["attempts"][places] + 1
        # Shorter steps can turn divergences into mere slowness, whose remedy would miss the cause.
        again.faults["divergences"] |= again.failed & fits.faults["divergences"][places]
        put(fits, places, again)
