"""One NUTS chain for each count vector: warmed up, sampled, checked, and rerun if it fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bagjax import execute
from bagjax.execute import Chunk, Solutions
from bagjax.posteriors.model.density import Density, Selection
from bagjax.posteriors.nuts import sampling
from bagjax.posteriors.nuts.chains import Chains, State, pick, put, stack
from bagjax.posteriors.nuts.kernel import MAX_TREE_DEPTH
from bagjax.posteriors.nuts.placement import Programs
from bagjax.posteriors.nuts.program import Program, not_finite
from bagjax.posteriors.nuts.sampling import MOST_GRADIENTS, Sample
from bagjax.posteriors.nuts.warmup import full_warmup
from bagjax.resample import random_stream

#: Acceptance rates for a chain's second and third attempts: each takes shorter steps.
_RETRIES = (0.9, 0.99)


@dataclass(frozen=True, eq=False)
class NutsPosterior:
    programs: Programs
    density: Density
    seed: int
    purpose: str  #: Keeps the standard chains' random numbers apart from the replicates'.
    num_draws: int
    reported: tuple[str, ...]
    start: Callable[[int, Selection], State]
    warm_up: Callable[[Chains], None]
    #: From the chains, their sample and which of them failed, to each one's log evidence.
    evidence: Callable[[Chains, Sample, np.ndarray], Solutions] | None = None
    iterations: int = 0  #: The fewest to sample for, if that is more than `num_draws`.
    lockstep_depth: int = MAX_TREE_DEPTH
    keep_state: bool = False
    attempt: int = 0
    lockstep: bool = False

    def run(
        self,
        counts: Callable[[int], np.ndarray],
        indices: Sequence[int],
        progress: str | None = None,
    ) -> Solutions:
        """Solve the chains numbered `indices`, wherever so many run fastest."""
        lockstep = self.programs.in_lockstep(self.density, len(indices))
        placed = replace(self, lockstep=lockstep)
        solved = execute.run(placed, counts, indices, progress, self.programs.devices(lockstep))
        affordable = solved["statistics"]["gradients"] < MOST_GRADIENTS
        failed = np.flatnonzero(np.any(list(solved["faults"].values()), axis=0) & affordable)
        if len(failed) and self.attempt < len(_RETRIES):
            retry = replace(self, attempt=self.attempt + 1)
            again = retry.run(counts, np.take(indices, failed).tolist(), progress and "reruns")
            again["statistics"]["gradients"] += solved["statistics"]["gradients"][failed]
            put(solved, failed, again)
        return solved

    def capacity(self, device: Any) -> int:
        return self._program(device).lanes

    def solve(self, chunk: Chunk) -> Solutions:
        chains = self._chains(chunk)
        if self.attempt:
            target_accept = max(self.programs.settings.target_accept, _RETRIES[self.attempt - 1])
            full_warmup(chains, target_accept, patience=self.attempt + 1)
        else:
            chains.max_depth = self.lockstep_depth if self.lockstep else MAX_TREE_DEPTH
            self.warm_up(chains)
        checked = sampling.draws_to_check(self.density.dimension, self.num_draws, self._target_ess)
        iterations = np.full(len(chains.keys), max(self.iterations, checked))
        wanted = self.evidence is not None
        result = sampling.begin(chains, chains.everyone, checked, iterations, wanted)
        chains.max_depth = MAX_TREE_DEPTH
        self._finish(chunk, chains, result)

        kept = result.draws
        if checked > self.num_draws:
            kept = kept[:, np.arange(self.num_draws) * checked // self.num_draws]
        draws = chains.program.values(chains.rows, kept, self.reported)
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
        solved = {"draws": draws, "faults": faults, "statistics": statistics}
        if self.evidence is not None:
            solved["evidence"] = self.evidence(
                chains, result, np.any(list(faults.values()), axis=0)
            )
        if self.keep_state:
            solved |= {"state": chains.state, "unconstrained": kept}
        return solved

    @property
    def _target_ess(self) -> int:
        return self.programs.settings.ess_for(self.num_draws)

    def _program(self, device: Any) -> Program:
        return self.programs.get(self.density, device, self.lockstep, retry=self.attempt > 0)

    def _chains(self, chunk: Chunk, state: State | None = None) -> Chains:
        program = self._program(chunk.device)
        selections = [program.density.select(chunk.counts(index)) for index in chunk.indices]
        streams = (
            random_stream(self.seed, f"{self.purpose}{self.attempt}", i) for i in chunk.indices
        )
        return Chains(
            program,
            program.load(stack(selections)),
            np.array([stream.random_raw(2) for stream in streams]).astype(np.uint32),
            state or stack(list(map(self.start, chunk.indices, selections))),
            shortcuts=self.attempt == 0,
            before_stretch=chunk.stop_if_cancelled,
        )

    def _finish(self, chunk: Chunk, chains: Chains, result: Sample) -> None:
        """Extend the chains that are short of their ESS. The last few leave the lockstep."""
        while len(which := sampling.unfinished(chains, result, self._target_ess)):
            if not self.lockstep or self.programs.in_lockstep(self.density, len(which)):
                sampling.extend(chains, result, which, self._target_ess)
                continue
            alone = replace(self, lockstep=False)
            solver = execute.Solver(
                alone.capacity, partial(alone._resume, chunk, chains.state, result)
            )
            done = execute.run(
                solver, chunk.counts, which.tolist(), None, self.programs.devices(False)
            )
            put([chains.state, result], which, [done["state"], done["result"]])

    def _resume(self, whole: Chunk, state: State, result: Sample, lanes: Chunk) -> Solutions:
        """Finish some lanes of another chunk."""
        which = np.asarray(lanes.indices)
        chunk = replace(whole, indices=np.take(whole.indices, which).tolist(), device=lanes.device)
        chains, part = self._chains(chunk, pick(state, which)), pick(result, which)
        self._finish(chunk, chains, part)
        return {"state": chains.state, "result": part}
