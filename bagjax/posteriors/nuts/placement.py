"""Where chains run: many in lockstep on an accelerator, or in turn on each of the host's cores.

A step of every lane takes a GPU a few hundred microseconds however few lanes there are, and a
core takes a few tens for a small model. So the standard fit's few chains, and the last replicates
to finish, go to the host whenever that is faster.
"""

import math
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bagjax import runtime
from bagjax.posteriors.model.density import Density
from bagjax.posteriors.model.weighting import Method
from bagjax.posteriors.nuts.kernel import STRETCH
from bagjax.posteriors.nuts.program import Program
from bagjax.posteriors.nuts.settings import Settings

_LOCKSTEP_MICROSECONDS = 300
#: Host memory for one chunk. On a CPU, several lanes to a call only spread Python's overhead.
_NARROW_BYTES, _WIDE_BYTES = 2**22, 2**34


@dataclass(eq=False)
class Programs:
    """The programs of one fit."""

    settings: Settings
    num_replicates: int
    _made: dict[Any, Program] = field(default_factory=dict)
    _lock: Any = field(default_factory=threading.Lock)

    def in_lockstep(self, density: Density, num_chains: int) -> bool:
        """Whether so many chains should run under `vmap`, on the devices."""
        if self.settings.vmap_width:
            return self.settings.vmap_width > 1 and num_chains > self.settings.num_chains
        if runtime.devices()[0].platform == "cpu":
            return False
        work = density.row_values / 2 + 10 * density.num_terms + 30 * density.dimension
        on_host = (10 + work / 1000) * math.ceil(num_chains / runtime.num_cores())
        return on_host > _LOCKSTEP_MICROSECONDS or runtime.host_cpu().platform != "cpu"

    def devices(self, lockstep: bool) -> list[Any]:
        found = runtime.devices()
        return found if lockstep or found[0].platform == "cpu" else [runtime.host_cpu()]

    def get(self, density: Density, device: Any, lockstep: bool, retry: bool = False) -> Program:
        # Among shared rows, one that was not drawn can still spoil the gradient, as 0 x NaN.
        shared = lockstep and not (retry and density.method is Method.GATHER)
        key = density, device, lockstep, shared
        with self._lock:
            if key not in self._made:
                form = density.for_many_lanes() if shared else density
                lanes = self._lanes(form, device, lockstep)
                precision = self.settings.precision
                self._made[key] = Program.on(form, device, precision, lanes, lockstep)
            return self._made[key]

    def compile(self, density: Density, num_chains: int, counts: np.ndarray) -> None:
        lockstep = self.in_lockstep(density, num_chains)
        program = self.get(density, self.devices(lockstep)[0], lockstep)
        program.compile(program.density.select(counts))

    @contextmanager
    def compiling_ahead(self, density: Density, counts: np.ndarray, shared: bool) -> Iterator[None]:
        """Compile the replicates' programs during the standard fit, unless that uses the same."""
        lockstep = self.in_lockstep(density, self.num_replicates)
        devices = self.devices(lockstep) if lockstep or not shared else []
        programs = [self.get(density, device, lockstep) for device in devices]
        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(p.compile, p.density.select(counts)) for p in programs]
            yield
            for job in jobs:
                job.result()

    def _lanes(self, density: Density, device: Any, lockstep: bool) -> int:
        buffers = 8 * (density.num_rows + 2 * STRETCH * density.dimension)
        if not lockstep:
            return int(np.clip(_NARROW_BYTES // buffers, 1, 16))
        gathered = 0 if density.method is Method.IN_PLACE else density.row_values
        working = 4 * buffers + 8 * (32 * density.num_terms + 2 * gathered)
        limit = (device.memory_stats() or {}).get("bytes_limit", _WIDE_BYTES // 4)
        share = math.ceil(
            max(self.num_replicates, self.settings.num_chains) / len(runtime.devices())
        )
        most = min(
            self.settings.vmap_width or share, limit // 2 // working, _WIDE_BYTES // (4 * buffers)
        )
        return math.ceil(share / math.ceil(share / max(most, 1)))
