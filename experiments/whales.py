"""Bagged phylogenies of whales: do models, and halves of the alignment, agree on the tree?"""

import warnings
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

import bagjax
from experiments import data
from experiments.study import Study
from experiments.style import BAGGED, STANDARD, legend, panels

#: The width of a normal's 80% interval, in standard errors.
_WIDTH = 2.563


def run(study: Study) -> None:
    settings = study.settings
    wanted = {*settings["models"], *settings["parts"]}
    pairs = {
        pair: published
        for pair, published in settings["published"].items()
        if set(pair.replace(",", "").split()) <= wanted
    }
    names = {name for pair in pairs for name in pair.split(", ")}
    names = sorted(names, key=lambda name: (settings["models"].index(name.split()[0]), name))

    @cache
    def fit(name: str, size: str) -> Any:
        return _fit(study, name, size)

    with warnings.catch_warnings():
        # Runs that fall short of their target are counted in convergence.csv.
        warnings.simplefilter("ignore", bagjax.ConvergenceWarning)
        runs = [(name, size) for name in names for size in ("standard", *settings["sizes"])]
        runs = pd.concat([_runs(name, size, fit(name, size)) for name, size in runs])
        rows = [
            _overlap(pair, size, figure, [fit(name, size) for name in pair.split(", ")])
            for pair, published in pairs.items()
            for size, figure in zip(["standard", *settings["sizes"]], published, strict=True)
        ]
        study.figure("consensus", fit(names[0], settings["sizes"][-1]).plot())
    overlaps = study.save("overlaps", pd.DataFrame(rows))
    study.save("convergence", runs)
    study.figure("overlaps", _plot(overlaps))
    if len(sampled := runs[runs["engine"] == "mrbayes"]):
        study.figure("convergence", _plot_convergence(sampled))
    _claim(study, overlaps)


def _fit(study: Study, name: str, size: str) -> Any:
    settings, (model, part) = study.settings, name.split()
    half = "" if part == "all" else f"-split-{part[1]}-of-2"
    path = data.path(f"whales/whale14s{'AA' if model == 'mtmam' else 'Nuc'}{half}.nex")
    keywords = {key: settings[key] for key in ("num_bootstraps", "max_generations")}
    keywords["bootstrap_size"] = size
    if model == "mixed":
        keywords |= settings["mrbayes"]
        longest = keywords.pop("standard_generations")
        if size == "standard":
            # It is run apart, for longer. The one replicate that comes with it is made tiny.
            keywords = {"num_bootstraps": 1, "bootstrap_size": 30, "max_generations": longest}
    elif size == "standard":
        keywords["bootstrap_size"] = settings["sizes"][0]
    folder = study.out / "work" / f"{model}-{part}-{keywords['bootstrap_size']}".replace("^", "")
    print(f"{name}, {size}", flush=True)
    result = bagjax.bag_trees(
        path,
        model,
        codon_positions=model != "mtmam",
        seed=settings["seed"],
        checkpoint=folder,
        **keywords,
    )
    return result.standard if size == "standard" else result


def _runs(name: str, size: str, result: Any) -> pd.DataFrame:
    return result.diagnostics.reset_index(names="run").assign(fit=name, size=size)


def _overlap(pair: str, size: str, published: Any, results: list[Any]) -> dict[str, Any]:
    # The paper resamples each fit's replicates on their own, which lowers its intervals.
    found = 100 * bagjax.overlap(*results, paired=False)
    ours = found.reindex(["overlap", "lower", "upper"]).fillna(found["overlap"])
    lower, upper = np.broadcast_to(published, 2)
    return {"pair": pair, "size": size, **ours, "published_lower": lower, "published_upper": upper}


def _claim(study: Study, overlaps: pd.DataFrame) -> None:
    for row in overlaps.itertuples():
        widths = row.upper - row.lower, row.published_upper - row.published_lower
        standard = row.size == "standard"
        share = row.published_lower / 100
        usual = study.settings["standard_error"] * max(2 * np.sqrt(share * (1 - share)), 0.25)
        study.near(
            f"{row.pair}: {'standard' if standard else f'M = {row.size}'}",
            (row.published_lower + row.published_upper) / 2,
            (row.lower + row.upper) / 2,
            usual if standard else np.hypot(*widths) / _WIDTH,
        )


def _plot(overlaps: pd.DataFrame) -> Any:
    sizes = overlaps.groupby("size", sort=False)
    figure, found = panels(1, len(sizes), 1.2 + 0.27 * overlaps["pair"].nunique(), sharey=True)
    for panel, (size, table) in zip(found.flat, sizes, strict=True):
        rows = np.arange(len(table))
        for prefix, shift, colour, label in (
            ("published_", -0.17, "grey", "published"),
            ("", 0.17, STANDARD if size == "standard" else BAGGED, "bagjax"),
        ):
            lower, upper = table[f"{prefix}lower"], table[f"{prefix}upper"]
            middle, reach = (lower + upper) / 2, (upper - lower) / 2
            panel.errorbar(middle, rows + shift, xerr=reach, fmt="o", ms=4, c=colour, label=label)
        panel.set_yticks(rows, table["pair"])
        title = "Standard" if size == "standard" else f"Bagged, M = {size}: 80% intervals"
        panel.set(xlim=(-3, 103), ylim=(len(rows) - 0.5, -0.5), title=title)
        panel.set_xlabel("overlap of the 99% regions (%)")
        panel.grid(axis="y", alpha=0.3)
    legend(figure, panel)
    return figure


def _plot_convergence(sampled: pd.DataFrame) -> Any:
    figure, ((panel,),) = panels(1, 1, 0.9 + 0.5 * len(sampled.groupby(["fit", "size"])))
    labels, jitter = [], np.random.default_rng(0)
    for row, ((name, size), table) in enumerate(sampled.groupby(["fit", "size"], sort=False)):
        heights = row + jitter.uniform(-0.25, 0.25, len(table))
        panel.plot(table["mcse"], heights, ".", c=STANDARD if size == "standard" else BAGGED)
        labels.append(f"{name}, {size}\nup to {table['generations'].max():,} generations")
    panel.set_yticks(range(len(labels)), labels)
    panel.set(xlim=0, xlabel="largest Monte Carlo error of a clade's probability")
    panel.set_title("Each posterior that MrBayes sampled, from its two runs")
    return figure
