"""Coin flips, and two models that are about equally wrong."""

from typing import Any

import numpy as np
from scipy import special, stats

import bagjax
from experiments.study import Study, generator, grid, share_error
from experiments.style import BAGGED, STANDARD, legend, panels

_SURE = 0.99


def run(study: Study) -> None:
    own, seed = study.settings["toy"], study.settings["seed"]
    paths = study.table("toy", _path, grid(path=range(own["paths"])), seed=seed, own=own)
    figure, found = panels(1, own["paths"], sharey=True)
    for panel, (number, table) in zip(found.flat, paths.groupby("path"), strict=True):
        panel.semilogx(table["rows"], table["standard"], c=STANDARD, label="standard")
        panel.semilogx(table["rows"], table["bagged"], c=BAGGED, label="bagged, M = N^0.95")
        panel.set(xlabel="flips so far", title=f"Sequence {number + 1}")
    found[0, 0].set_ylabel(f"probability that p = {own['models'][1]}")
    legend(figure, panel)
    study.figure("toy", figure)

    table = study.table("toy-repeats", _repeats, [{"rows": own["rows"]}], seed=seed, own=own)
    sure = ((table[["standard", "bagged"]] - 0.5).abs() > _SURE - 0.5).mean()
    heads, (low, high) = np.arange(own["rows"] + 1), own["models"]
    odds = heads * np.log(high / low) + heads[::-1] * np.log((1 - high) / (1 - low))
    chance = stats.binom.pmf(heads, own["rows"], own["truth"]) @ (abs(odds) > special.logit(_SURE))
    name, count = f"Toy, N = {own['rows']}: share of data sets", len(table)
    study.near(
        f"{name} over 0.99 sure, standard", chance, sure["standard"], share_error(chance, count)
    )
    study.bound(f"{name} over 0.99 sure, bagged", "<", 0.5, sure["bagged"], share_error(0.5, count))


def _path(path: int, seed: int, own: dict[str, Any]) -> list[dict[str, float]]:
    flips = generator(seed, "toy", path).random(own["most_rows"]) < own["truth"]
    lengths = np.unique(np.geomspace(10, len(flips), 60).astype(int))
    return [{"rows": n, **_probabilities(flips[:n], own["models"], seed)} for n in lengths]


def _repeats(rows: int, seed: int, own: dict[str, Any]) -> list[dict[str, float]]:
    flips = generator(seed, "toy repeats").random((own["data_sets"], rows)) < own["truth"]
    return [_probabilities(each, own["models"], seed + n) for n, each in enumerate(flips)]


def _probabilities(flips: np.ndarray, chances: list[float], seed: int) -> dict[str, float]:
    def model(chance: float) -> Any:
        terms = np.log(np.where(flips, chance, 1 - chance))
        return bagjax.closed_form(log_evidence=lambda counts: counts @ terms, rows="flips")

    models = {str(chance): model(chance) for chance in chances}
    found = bagjax.average(models, {"flips": flips}, seed=seed, progress=False)
    return {"standard": found.standard.weights.iloc[1], "bagged": found.weights.iloc[1]}
