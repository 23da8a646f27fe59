"""Carry out a config: read its files, call its verb, and fill the output folder."""

import hashlib
from pathlib import Path
from typing import Any

import pandas as pd

from bagjax import store
from bagjax.config import AverageConfig, Sampled, as_yaml
from bagjax.posteriors.model.inputs import named_arguments
from bagjax.readers.functions import read_function
from bagjax.readers.tables import Table, read_table
from bagjax.verbs.average import average
from bagjax.verbs.bag import bag

_CONFIG_FILE = "config.yaml"
_OUTPUTS = (store.RESULT_FILE, "summary.csv", "diagnostics.csv", "posteriors.png", _CONFIG_FILE)


def run_task(config: Any, out: Path, overwrite: bool) -> Any:
    references = config.models if isinstance(config, AverageConfig) else {"": config.model}
    files = {name: each.rpartition(":") for name, each in references.items()}
    table = read_table(Path(config.data))
    models = {
        name: read_function(Path(file), function) for name, (file, _, function) in files.items()
    }
    groups = {"clusters": config.clusters, "strata": config.strata}
    keywords = config.keywords | {
        k: table.labels(name) for k, name in groups.items() if name is not None
    }
    sources = [
        ("data", config.data),
        *dict.fromkeys(("model", file) for file, _, _ in files.values()),
    ]
    record = as_yaml(config) + "".join(
        f"# SHA-256 of the {role}: {hashlib.sha256(Path(file).read_bytes()).hexdigest()}\n"
        for role, file in sources
    )
    data: dict[str, Any] = {}
    for model in models.values():
        data |= _model_data(config, model, table)
    _claim(out, record, overwrite)

    fit: Any
    if isinstance(config, AverageConfig):
        fit = average(models, data, **keywords)
    else:
        fit = bag(models[""], data, **keywords)
    # The result goes first: all else can be made again from it.
    fit.save(out)
    with store.replacing(out / _CONFIG_FILE) as draft:
        draft.write_bytes(record.encode())
    if isinstance(config, AverageConfig):
        summary, figure = fit.summary(config.level), fit.plot()
    else:
        indices = (
            fit.criticism().table[["mismatch", "mcse"]].rename(columns={"mcse": "mcse_mismatch"})
        )
        summary = fit.compare(level=config.level).join(indices)
        figure = fit.plot(level=config.level)
    _write_csv(summary.assign(failed_replicates=len(fit.failed)), out / "summary.csv")
    _write_csv(fit.diagnostics, out / "diagnostics.csv")
    with store.replacing(out / "posteriors.png") as draft:
        _save(figure, draft)
    return fit


def _model_data(config: Sampled, model: Any, table: Table) -> dict[str, Any]:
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


def _save(figure: Any, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure.savefig(path, dpi=130)
    plt.close(figure)
