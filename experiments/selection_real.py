"""Variable selection on real data: is the answer the same on each part of a data set?"""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

import bagjax
from experiments import data
from experiments.study import Study, generator, grid
from experiments.style import BAGGED, SHADES, STANDARD, legend, panels

#: The paper's number of replicates, and how closely its figures can be read.
_PUBLISHED_BOOTSTRAPS, _READING = 100, 0.01
_MOST_SHOWN = 20


def run(study: Study) -> None:
    own = study.settings
    whole = study.table("whole", _whole, grid(name=own["data"]), own=own)
    tasks = [t for k, v in own["data"].items() for t in grid(name=[k], repeat=range(v["repeats"]))]
    splits = study.table("splits", _splits, tasks[::-1], own=own)
    indices = study.table("mismatch", _mismatch, grid(name=own["data"]), own=own)
    apart = splits.groupby(["name", "size", "repeat"], sort=False).apply(_disagreement)
    apart = study.save("disagreement", apart.rename("disagreement").reset_index())

    for name, settings in own["data"].items():
        rows = [table[table["name"] == name] for table in (whole, splits, indices, apart)]
        study.figure(name, _plot(name, rows[0], rows[1].query("repeat == 0")))
        _claims(study, name, settings, rows[0], *rows[2:])
    study.figure("disagreement", _plot_disagreement(apart, ["standard", *own["sizes"]]))


def _select(name: str, own: dict[str, Any], rows: Any = slice(None), **keywords: Any) -> Any:
    table = data.table(name)
    table = ((table - table.mean()) / table.std(ddof=0)).iloc[rows]  # Once, for every split.
    usual = {
        "prior": bagjax.NormalInverseGamma(**own["prior"]),
        "inclusion_prior": own["expected_size"] / (table.shape[1] - 1),
        "max_size": own["data"][name].get("max_size"),
        "num_bootstraps": own["num_bootstraps"],
        "bootstrap_size": "N",
        "seed": own["seed"],
    }
    fixed = {"intercept": False, "standardize": False, "progress": False}
    return bagjax.select(table, table.columns[-1], **usual | keywords, **fixed)


def _by_size(selection: Any, own: dict[str, Any]) -> pd.DataFrame:
    table = selection.compare_sizes(own["sizes"]).reset_index()
    return table.melt("variable", var_name="size", value_name="inclusion")


def _whole(name: str, own: dict[str, Any]) -> pd.DataFrame:
    selection = _select(name, own)
    errors = selection.summary()["mcse"].rename("mcse_at_N")
    return _by_size(selection, own).join(errors, on="variable")


def _splits(name: str, repeat: int, own: dict[str, Any]) -> pd.DataFrame:
    rng = generator(own["seed"], name, repeat)
    parts = np.array_split(rng.permutation(len(data.table(name))), own["data"][name]["splits"])
    found = [_select(name, own, rows, seed=int(rng.integers(2**31))) for rows in parts]
    return pd.concat(_by_size(each, own).assign(split=n) for n, each in enumerate(found))


def _mismatch(name: str, own: dict[str, Any]) -> pd.DataFrame:
    """The full model's indices do not depend on which subsets are models, so these are few."""
    selection = _select(name, own, max_size=1, num_bootstraps=own["mismatch_bootstraps"])
    return selection.criticism().table.reset_index()


def _disagreement(splits: pd.DataFrame) -> float:
    """The expected number of variables on which two splits differ, if coupled to differ least."""
    table = splits.pivot(index="variable", columns="split", values="inclusion")
    return float(np.mean([(table[a] - table[b]).abs().sum() for a, b in combinations(table, 2)]))


def _claims(
    study: Study, name: str, settings: Any, whole: pd.DataFrame, indices: Any, apart: Any
) -> None:
    own = study.settings
    if "mismatch" in settings:
        worst = indices.loc[indices["mismatch"].idxmax()]
        error = worst["mcse"] * np.sqrt(1 + own["mismatch_bootstraps"] / _PUBLISHED_BOOTSTRAPS)
        overall = indices["mismatch"].max(skipna=False)
        study.near(f"{name}: mismatch index", settings["mismatch"], overall, error, _READING / 2)
    else:
        claim = f"{name}: mismatch indices that are not available"
        study.bound(claim, ">", 0, indices["mismatch"].isna().sum(), 0)
    whole = whole.set_index(["variable", "size"])
    for variable, (standard, bagged) in own["published"].get(name, {}).items():
        found, claim = whole.loc[variable], f"{name}: inclusion of {variable}"
        study.near(f"{claim}, standard", standard, found.loc["standard", "inclusion"], 0, _READING)
        ours, error = found.loc["N", ["inclusion", "mcse_at_N"]]
        error *= np.sqrt(1 + own["num_bootstraps"] / _PUBLISHED_BOOTSTRAPS)
        study.near(f"{claim}, M = N", bagged, ours, error, _READING)
    apart = apart.pivot(index="repeat", columns="size", values="disagreement")
    gain = apart["standard"] - apart["N^0.95"]
    claim = f"{name}: disagreement between splits, standard less M = N^0.95"
    study.bound(claim, ">", 0, gain.mean(), gain.sem())


def _plot(name: str, whole: pd.DataFrame, splits: pd.DataFrame) -> Any:
    largest = pd.concat([whole, splits]).astype({"variable": str}).groupby("variable", sort=False)
    largest = largest["inclusion"].max()
    shown = largest.index[largest.rank(method="first", ascending=False) <= _MOST_SHOWN]
    sizes = whole["size"].unique()
    figure, found = panels(1, len(sizes), 0.7 + 0.19 * len(shown), sharey=True, sharex=True)
    for panel, size in zip(found.flat, sizes, strict=True):
        colour = STANDARD if size == "standard" else BAGGED
        for table, style, label in (
            (splits, {"marker": "o", "c": colour, "alpha": 0.5}, "a split"),
            (whole, {"marker": "|", "c": "black", "ms": 12}, "the whole data"),
        ):
            rows = shown.get_indexer(table["variable"].astype(str))
            kept = (table["size"] == size).to_numpy() & (rows >= 0)
            panel.plot(table["inclusion"][kept], rows[kept], ls="", label=label, **style)
        panel.set_yticks(range(len(shown)), shown)
        title = size if size == "standard" else f"M = {size}"
        panel.set(title=title, xlabel="inclusion probability", ylim=(len(shown) - 0.5, -0.5))
        panel.grid(axis="y", alpha=0.3)
    figure.suptitle(name + f": the {len(shown)} likeliest columns" * (len(shown) < len(largest)))
    legend(figure, panel)
    return figure


def _plot_disagreement(apart: pd.DataFrame, sizes: list[str]) -> Any:
    figure, ((panel,),) = panels(1, 1)
    cells = apart.groupby(["size", "name"])["disagreement"].agg(["mean", "sem"])
    for place, (size, colour) in enumerate(zip(sizes, (STANDARD, *SHADES), strict=False)):
        own, label = cells.loc[size], size if size == "standard" else f"M = {size}"
        across = np.arange(len(own)) + 0.2 * (place - (len(sizes) - 1) / 2)
        panel.bar(across, own["mean"], 0.2, yerr=2 * own["sem"], color=colour, label=label)
    panel.set_xticks(range(len(own)), own.index)
    panel.set(ylabel="variables", title="Disagreement between two splits, ± 2 errors")
    legend(figure, panel)
    return figure
