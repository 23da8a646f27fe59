"""The standard fit and the replicates, as weighted posteriors for the executor."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from bagjax import runtime
from bagjax.execute import Chunk, Solutions
from bagjax.posteriors.model.density import Density, Selection
from bagjax.posteriors.model.weighting import Method
from bagjax.posteriors.nuts.chains import Chains, State, put
from bagjax.posteriors.nuts.kernel import STRETCH
from bagjax.posteriors.nuts.program import Program
from bagjax.posteriors.nuts.sampling import Sample, faults, sample
from bagjax.posteriors.nuts.settings import Settings
from bagjax.posteriors.nuts.warmup import full_warmup, short_warmup
from bagjax.resample import random_stream

#: Acceptance rates for a chain's second and third attempts: each takes shorter steps.
_RETRIES = (0.9, 0.99)
_CPU_CHUNK_BYTES, _WIDE_CHUNK_BYTES = 2**22, 2**33


@dataclass(eq=False)
class Programs:
    """The programs of one fit, one for each density and device."""

    settings: Settings
    num_chains: int  #: The most that will be asked for at once, over all devices.
    _made: dict[Any, Program] = field(default_factory=dict)
    _lock: Any = field(default_factory=threading.Lock)

    def get(self, density: Density, device: Any, retry: bool = False) -> Program:
        width = self.settings.vmap_width or (1 if device.platform == "cpu" else self.num_chains)
        # Among shared rows, one that was not drawn can still spoil the gradient, as 0 x NaN.
        shared = width > 1 and not (retry and density.method is Method.GATHER)
        with self._lock:
            if (density, device, shared) not in self._made:
                form = density.for_many_lanes() if shared else density
                lanes = self._lanes(form, device, width)
                self._made[density, device, shared] = Program.on(
                    form, device, self.settings.precision, lanes, min(width, lanes)
                )
            return self._made[density, device, shared]

    def _lanes(self, density: Density, device: Any, width: int) -> int:
        buffers = 8 * (density.weighting.rows.count + 2 * STRETCH * density.dimension)
        if width == 1:
            # Several lanes to a call only spread the cost of Python's part.
            return int(np.clip(_CPU_CHUNK_BYTES // buffers, 1, 16))
        limit = (device.memory_stats() or {}).get("bytes_limit", 2 * _WIDE_CHUNK_BYTES)
        on_device = limit // 2 // (4 * buffers + density.working_bytes)
        on_host = _WIDE_CHUNK_BYTES // (3 * buffers)
        share = math.ceil(self.num_chains / len(runtime.devices()))
        most = int(max(1, min(width, share, on_device, on_host)))
        return math.ceil(share / math.ceil(share / most))


@dataclass(frozen=True, eq=False)
class NutsPosterior:
    """One chain for each count vector."""

    programs: Programs
    density: Density
    seed: int
    purpose: str  #: Keeps the standard chains' random numbers apart from the replicates'.
    num_draws: int
    reported: tuple[str, ...]
    start: Callable[[int, Selection], State]
    warm_up: Callable[[Chains], None]
    keep_state: bool = False

    def capacity(self, device: Any) -> int:
        return self.programs.get(self.density, device).lanes

    def solve(self, chunk: Chunk) -> Solutions:
        solved = self._attempt(chunk, 0)
        for attempt in range(1, len(_RETRIES) + 1):
            failed = np.flatnonzero(np.any(list(solved["faults"].values()), axis=0))
            lanes = self.programs.get(self.density, chunk.device, retry=True).lanes
            for start in range(0, len(failed), lanes):
                which = failed[start : start + lanes]
                again = self._attempt(replace(chunk, indices=np.take(chunk.indices, which)), attempt)
                again["statistics"]["gradients"] += solved["statistics"]["gradients"][which]
                put(solved, which, again)
        return solved

    def _attempt(self, chunk: Chunk, attempt: int) -> Solutions:
        settings = self.programs.settings
        program = self.programs.get(self.density, chunk.device, retry=attempt > 0)
        selections = [program.density.select(chunk.counts(index)) for index in chunk.indices]
        streams = (random_stream(self.seed, f"{self.purpose}{attempt}", i) for i in chunk.indices)
        chains = Chains(
            program,
            program.load(_stack(selections)),
            np.array([stream.random_raw(2) for stream in streams]).astype(np.uint32),
            _stack(list(map(self.start, chunk.indices, selections))),
            shortcuts=attempt == 0,
            before_stretch=chunk.stop_if_cancelled,
        )
        del selections
        if attempt == 0:
            self.warm_up(chains)
        else:
            full_warmup(chains, max(settings.target_accept, _RETRIES[attempt - 1]), attempt + 1)
        target_ess = settings.ess_for(self.num_draws)
        result = sample(chains, self.num_draws, target_ess)
        draws = program.values(chains.rows, result.draws, self.reported)
        found = faults(result, target_ess)
        for values in draws.values():
            found["not finite"] |= ~np.isfinite(values).reshape(len(values), -1).all(axis=1)
        solved = {"draws": draws, "faults": found, "statistics": _statistics(chains, result, attempt)}
        if self.keep_state:
            solved |= {"state": chains.state, "unconstrained": result.draws}
        return solved


def _statistics(chains: Chains, result: Sample, attempt: int) -> dict[str, np.ndarray]:
    return {
        "ess_bulk": result.ess,
        "r_hat": result.r_hat,
        "divergences": result.divergences.astype(int),
        "max_depth_hits": result.saturated.astype(int),
        "accept_rate": result.accept / result.iterations,
        "step_size": chains.state.step,
        "iterations": result.iterations.astype(int),
        "gradients": chains.evaluations,
        "attempts": np.full(len(chains.keys), attempt + 1),
    }


def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
