"""Variable selection among nearly collinear columns, when the model is right and when it is not."""

from typing import Any

import numpy as np
import pandas as pd

import bagjax
from experiments import designs
from experiments.study import Study, estimate, generator
from experiments.style import SHADES, STANDARD, panels

_DESIGN = ["columns", "causal", "max_size"]


def run(study: Study) -> None:
    own = study.settings
    table = study.table("inclusion", inclusion, tasks(own), own=own)
    for (columns, causal, most, truth), part in table.groupby([*_DESIGN, "truth"], sort=False):
        truths, name = (
            causal_variables(columns, causal),
            f"D = {columns}, k = {causal}, k* = {most}",
        )
        title = f"{name}, {truth} truth: inclusion probabilities in each data set"
        study.figure(f"D{columns}-max{most}-{truth}", _plot(part, truths, title))
        largest = part[part["rows"] == part["rows"].max()]
        by_size = {
            size: each.pivot(index="data_set", columns="variable", values="inclusion")
            for size, each in largest.groupby("size")
        }
        if truth == "linear":
            for size in ("standard", "N^0.95"):
                claim = f"{name}, linear, largest N, {size}: inclusion of the causal variables"
                study.bound(claim, ">", 0.5, *estimate(by_size[size][truths].mean(axis=1)))
        elif (columns, causal, most) == (10, 1, 2):
            _claims_of_the_cube(study, by_size)


def tasks(own: dict[str, Any]) -> list[dict[str, Any]]:
    """The largest first, so that no core is left waiting for one."""
    found = [
        design | {"rows": rows, "truth": truth}
        for design in own["designs"]
        for rows in design["rows"]
        for truth in own["truths"]
    ]
    return sorted(found, key=lambda task: -task["rows"])


def causal_variables(columns: int, causal: int) -> list[int]:
    """Counted from 1."""
    return [int(j * (columns + 0.5) / (causal + 1)) for j in range(1, causal + 1)]


def simulate(seed: int, columns: int, causal: int, rows: int, truth: str) -> tuple[Any, Any]:
    rng = generator(seed, columns, rows, truth)
    Z = designs.covariates(rng, rows, columns)
    beta = np.isin(np.arange(1, columns + 1), causal_variables(columns, causal))
    return Z, designs.response(rng, Z, beta, truth)


def inclusion(
    columns: int, causal: int, max_size: int, rows: int, truth: str, own: dict[str, Any]
) -> pd.DataFrame:
    found = []
    for number in range(own["data_sets"]):
        selection = bagjax.select(
            *simulate(own["seed"] + number, columns, causal, rows, truth),
            prior=bagjax.NormalInverseGamma(**own["prior"]),
            inclusion_prior=causal / columns,
            max_size=max_size,
            intercept=False,
            standardize=False,
            num_bootstraps=own["num_bootstraps"],
            bootstrap_size=own["sizes"][0],
            seed=own["seed"] + number,
            progress=False,
        )
        found.append(selection.compare_sizes(own["sizes"]).to_numpy().T)
    levels = range(own["data_sets"]), ["standard", *own["sizes"]], range(1, columns + 1)
    index = pd.MultiIndex.from_product(levels, names=["data_set", "size", "variable"])
    return pd.Series(np.ravel(found).round(6), index, name="inclusion").reset_index()


def _claims_of_the_cube(study: Study, by_size: dict[str, pd.DataFrame]) -> None:
    name, standard = "D = 10, k = 1, k* = 2, cubic, largest N", by_size["standard"]
    left, right = ((standard[pair] > 0.5).all(axis=1) for pair in ([2, 3], [7, 8]))
    claim = f"{name}, standard: share of data sets that pick"
    study.bound(f"{claim} {{2, 3}} or {{7, 8}}", ">", 0.5, *estimate(left | right))
    picks = int((left | right).sum())
    error = 0.5 / np.sqrt(max(picks, 1))
    study.near(f"{claim} {{2, 3}}, among those", 0.5, left.sum() / max(picks, 1), error)
    for size in ("N", "N^0.95"):
        least = [each[[2, 3, 7, 8]].min(axis=1) for each in (by_size[size], standard)]
        claim = f"{name}, M = {size}: least inclusion among 2, 3, 7 and 8, less the standard's"
        study.bound(claim, ">", 0, *estimate(least[0] - least[1]))
    for size in ("N^0.75", "N^0.55"):
        moved = by_size[size][[4, 5, 6]].sum(axis=1) - by_size[size][[2, 3, 7, 8]].sum(axis=1)
        claim = f"{name}, M = {size}: inclusion of 4, 5 and 6, less that of 2, 3, 7 and 8"
        study.bound(claim, ">", 0, *estimate(moved))


def _plot(table: pd.DataFrame, truths: list[int], title: str) -> Any:
    lengths, sizes = np.unique(table["rows"]), table["size"].unique()
    figure, found = panels(len(lengths), len(sizes), 1.35, sharex=True, sharey=True)
    jitter = np.random.default_rng(0)
    for (row, column), panel in np.ndenumerate(found):
        part = table[(table["rows"] == lengths[row]) & (table["size"] == sizes[column])]
        across = part["variable"] + jitter.uniform(-0.25, 0.25, len(part))
        colour = (STANDARD, *SHADES[:2])[min(column, 2)]
        panel.vlines(truths, 0, 1, "lightgrey", lw=5, zorder=0)
        panel.plot(across, part["inclusion"], ".", c=colour, ms=3, alpha=0.5)
        panel.set(xlabel="variable; causal in grey", ylabel=f"N = {lengths[row]:,}")
        panel.locator_params(axis="x", integer=True)
        panel.label_outer()
        if not row:
            panel.set_title(f"M = {sizes[column]}" if column else "standard")
    figure.suptitle(title)
    return figure
