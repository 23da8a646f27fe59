"""What every study shares: its settings, tables that are kept so that it resumes, and claims."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from tqdm.auto import tqdm

CONFIGS = Path(__file__).parent.parent / "configs" / "studies"
#: A claim holds if it is within so many Monte Carlo standard errors of what was measured.
ERRORS = 3
#: And a goodness-of-fit test if its p-value is over the level that matches.
LEVEL = 0.003
Task = dict[str, Any]


def read_settings(path: Path, quick: bool) -> dict[str, Any]:
    """The file's settings. With `quick`, those under that key replace their namesakes."""

    def merged(usual: Any, own: Any) -> Any:
        if not (isinstance(usual, dict) and isinstance(own, dict)):
            return own
        return usual | {key: merged(usual.get(key), value) for key, value in own.items()}

    settings = yaml.safe_load(path.read_bytes())
    small = settings.pop("quick", {})
    return dict(merged(settings, small if quick else {}))


def grid(**values: Iterable[Any]) -> list[Task]:
    return [dict(zip(values, each, strict=True)) for each in product(*values.values())]


def generator(seed: int, *labels: Any) -> np.random.Generator:
    """Random numbers that depend on the seed and on what they are for, and on nothing else."""
    return np.random.default_rng([seed, *repr(labels).encode()])


def estimate(values: pd.Series) -> tuple[float, float]:
    """A mean, and its standard error."""
    return values.mean(), values.astype(float).sem()


def share_error(share: float, count: int) -> float:
    return float(np.sqrt(share * (1 - share) / count))


@dataclass(eq=False)
class Study:
    settings: dict[str, Any]
    out: Path
    claims: list[dict[str, Any]] = field(default_factory=list)
    _pool: ProcessPoolExecutor | None = None

    @classmethod
    @contextmanager
    def opened(cls, settings: dict[str, Any], out: Path) -> Iterator["Study"]:
        record = out / "settings.yaml"
        if record.exists() and yaml.safe_load(record.read_bytes()) != settings:
            raise ValueError(f"{out} holds a study with other settings. Choose another --out.")
        if not record.exists() and any(out.glob("[!.]*")):
            raise ValueError(f"{out} holds files that no study wrote. Choose another --out.")
        (out / "work").mkdir(parents=True, exist_ok=True)
        _write(record, yaml.safe_dump(settings, sort_keys=False))
        study = cls(settings, out)
        try:
            yield study
        finally:
            if study._pool:
                study._pool.shutdown(cancel_futures=True)
        study.save("claims", pd.DataFrame(study.claims))

    def table(
        self,
        name: str,
        function: Callable[..., Any],
        tasks: Sequence[Task],
        apart: bool = True,
        **shared: Any,
    ) -> pd.DataFrame:
        """The rows of `function(**task, **shared)` for each task, after columns for the task.

        Tasks that an earlier run finished are not done again. Small fits spend much of their time
        in Python, so unless `apart` is false they run in a process for each core.
        """
        paths = [self.out / "work" / f"{name}-{number}.csv" for number in range(len(tasks))]
        waiting = [
            (function, task, shared, path)
            for task, path in zip(tasks, paths, strict=True)
            if not path.exists()
        ]
        finished: Any = (_do(*each) for each in waiting)
        if apart and waiting:
            futures = [self._workers().submit(_do, *each) for each in waiting]
            finished = (each.result() for each in as_completed(futures))
        list(tqdm(finished, name, len(waiting), unit="task", disable=not waiting))
        return self.save(name, pd.concat(map(pd.read_csv, paths), ignore_index=True))

    def save(self, name: str, table: pd.DataFrame) -> pd.DataFrame:
        _write(self.out / f"{name}.csv", table.to_csv(index=False))
        return table

    def figure(self, name: str, figure: Any) -> None:
        import matplotlib.pyplot as plt

        figure.savefig(self.out / f"{name}.png", dpi=100)
        plt.close(figure)

    def near(
        self, claim: str, published: float, measured: float, error: float, slack: float = 0.0
    ) -> None:
        """`slack` allows for the rounding of a published figure."""
        tolerance = ERRORS * error + slack
        holds = abs(measured - published) <= tolerance
        self._add(claim, f"{published:.3g}", measured, tolerance, holds)

    def bound(
        self, claim: str, relation: str, published: float, measured: float, error: float
    ) -> None:
        """A strict relation must be clear of the tolerance; the others may use it up."""
        margin = (measured - published) * (1 if relation.startswith(">") else -1)
        tolerance = ERRORS * error
        holds = margin >= -tolerance if relation.endswith("=") else margin > tolerance
        self._add(claim, f"{relation} {published:.3g}", measured, tolerance, holds)

    def fits(self, claim: str, p_value: float) -> None:
        self._add(f"{claim} (p-value)", "fits", p_value, LEVEL, p_value > LEVEL)

    def _add(self, claim: str, published: str, measured: float, limit: float, holds: Any) -> None:
        numbers = {"measured": float(f"{measured:.3g}"), "tolerance": float(f"{limit:.2g}")}
        self.claims.append({"claim": claim, "published": published, **numbers, "holds": holds})

    def _workers(self) -> ProcessPoolExecutor:
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            known = hasattr(os, "sched_getaffinity")
            cores = os.sched_getaffinity(0) if known else range(os.cpu_count() or 1)
            free = context.SimpleQueue()
            for core in cores:
                free.put(core)
            self._pool = ProcessPoolExecutor(len(cores), context, _keep_to_one_core, (free,))
        return self._pool


def _keep_to_one_core(free: Any) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # Each would otherwise claim most of a GPU's memory.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {free.get()})


def _do(function: Callable[..., Any], task: Task, shared: Task, path: Path) -> None:
    rows = pd.DataFrame(function(**task, **shared))
    _write(path, rows.assign(**task)[[*task, *rows]].to_csv(index=False))


def _write(path: Path, text: str) -> None:
    """Whole or not at all, so that a run can be killed at any moment."""
    draft = path.with_name(f".{path.name}")
    draft.write_bytes(text.encode())
    draft.replace(path)
