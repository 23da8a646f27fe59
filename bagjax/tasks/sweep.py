"""A grid of runs, each in a folder of its own, and one tidy table of them all."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from bagjax import store
from bagjax.checkpoint import digest, locked
from bagjax.config import Experiment, as_entries
from bagjax.reports import files
from bagjax.tasks.folder import run_in

_RECORD = "sweep.yaml"


def run_sweep(
    experiment: Experiment, out: Path, overwrite: bool, executor: Any, say: Callable[[str], None]
) -> pd.DataFrame:
    """A row for each run, with its status. One that is refused does not stop the others."""
    # A run's folder is named by its values, so that a sweep can grow without disturbing it.
    runs = {f"runs/{digest(point)[:10]}": (point, config) for point, config in experiment.runs}
    with locked(out):
        foreign = (out / "summary.csv").exists() and not (out / _RECORD).exists()
        if (out / store.RESULT_FILE).exists() or (foreign and not overwrite):
            raise FileExistsError(f"{out} holds other work. Choose another --out for the sweep.")
        record = {folder: as_entries(config) for folder, (_, config) in runs.items()}
        files.write_text(out / _RECORD, yaml.safe_dump(record, sort_keys=False, allow_unicode=True))
        index, summaries = [], []
        for number, (folder, (point, config)) in enumerate(runs.items(), 1):
            cells = {
                k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in point.items()
            }
            say(f"[{number}/{len(runs)}] " + ", ".join(f"{k} = {v}" for k, v in cells.items()))
            try:
                view = run_in(out / folder, config, overwrite, executor)
            except (ValueError, FileExistsError) as error:
                say(f"Error: {error}")
                index.append(cells | {"folder": folder, "status": "error", "verdict": str(error)})
                continue
            status = "failed checks" if view.problems else "ok"
            index.append(cells | {"folder": folder, "status": status, "verdict": view.verdict})
            rows = view.summary.reset_index()
            own = {
                (f"sweep_{k}" if k in rows else k): v
                for k, v in (cells | {"folder": folder}).items()
            }
            summaries.append(pd.concat([pd.DataFrame([own] * len(rows)), rows], axis=1))
        table = pd.DataFrame(index)
        if summaries:
            files.write_csv(pd.concat(summaries), out / "summary.csv", index=False)
        files.write_text(out / "report.html", files.page("sweep.html", runs=table))
    return table
