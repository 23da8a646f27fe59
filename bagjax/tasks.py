"""Carry out a config: read its files, call its verb, and fill the output folder."""

import hashlib
from pathlib import Path
from typing import Any

import pandas as pd

from bagjax import store
from bagjax.config import BagConfig, as_yaml
from bagjax.posteriors.model.inputs import named_arguments
from bagjax.readers.functions import read_function
from bagjax.readers.tables import Table, read_table
from bagjax.results.bagged import BaggedFit
from bagjax.verbs.bag import bag

_CONFIG_FILE = "config.yaml"
_OUTPUTS = (store.RESULT_FILE, "summary.csv", "diagnostics.csv", "posteriors.png", _CONFIG_FILE)


def run_task(config: BagConfig, out: Path, overwrite: bool) -> BaggedFit:
    model_file, _, function = config.model.rpartition(":")
    model = read_function(Path(model_file), function)
    table = read_table(Path(config.data))
    data = _model_data(config, model, table)
    groups = {"clusters": config.clusters, "strata": config.strata}
    labels: dict[str, Any] = {
        keyword: table.labels(name) for keyword, name in groups.items() if name is not None
    }
    record = as_yaml(config) + "".join(
        f"# SHA-256 of the {role}: {hashlib.sha256(Path(file).read_bytes()).hexdigest()}\n"
        for role, file in (("data", config.data), ("model", model_file))
    )
    _claim(out, record, overwrite)

    fit = bag(model, data, **(config.keywords | labels))
    # The result goes first: all else can be made again from it.
    fit.save(out)
    with store.replacing(out / _CONFIG_FILE) as draft:
        draft.write_bytes(record.encode())
    indices = fit.criticism().table[["mismatch", "mcse"]].rename(columns={"mcse": "mcse_mismatch"})
    summary = (
        fit.compare(level=config.level).join(indices).assign(failed_replicates=len(fit.failed))
    )
    _write_csv(summary, out / "summary.csv")
    _write_csv(fit.diagnostics, out / "diagnostics.csv")
    with store.replacing(out / "posteriors.png") as draft:
        _plot(fit, config.level, draft)
    return fit


def _model_data(config: BagConfig, model: Any, table: Table) -> dict[str, Any]:
    """Each argument of the model: a constant, the columns given for it, or its namesake column."""
    wanted = named_arguments(model)
    sources: dict[str, Any] = {name: name for name in table.names} if wanted is None else {}
    for name, parameter in (wanted or {}).items():
        if parameter.default is parameter.empty or table.has(name):
            sources[name] = name
    sources = {k: v for k, v in (sources | config.columns).items() if k not in config.arguments}
    return {name: table.numbers(columns) for name, columns in sources.items()} | config.arguments


def _claim(out: Path, record: str, overwrite: bool) -> None:
    """Fail now, and not after the fit, if the folder cannot be written or holds other work."""
    present = [name for name in _OUTPUTS if (out / name).exists()]
    same = _CONFIG_FILE in present and (out / _CONFIG_FILE).read_bytes() == record.encode()
    if present and not (same or overwrite):
        raise FileExistsError(
            f"{out} already holds {', '.join(present)} from another config, model or data file. "
            "Choose another --out, or pass --overwrite to replace them."
        )
    out.mkdir(parents=True, exist_ok=True)
    with store.replacing(out / ".probe") as draft:
        draft.touch()
    (out / ".probe").unlink()


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    def as_text(label: Any) -> Any:
        # A spreadsheet would run a site's name as a formula if it began like one.
        return f"'{label}" if str(label).startswith(tuple("=+-@\t\r")) else label

    with store.replacing(path) as draft:
        table.rename(index=as_text).to_csv(draft)


def _plot(fit: BaggedFit, level: float, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure = fit.plot(level=level)
    figure.savefig(path, dpi=130)
    plt.close(figure)
