"""The overlap bound in a regression with as many coefficients as rows."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

import bagjax
from bagjax import theory
from experiments import designs
from experiments.study import Study, generator, grid
from experiments.style import BAGGED, STANDARD, legend, panels

_DRAWS = 30


def run(study: Study) -> None:
    own = study.settings
    tasks = grid(truth=own["truths"], covariates=own["covariates"], rows=own["rows"][::-1])
    table = study.table("overlap", _overlaps, tasks, own=own)
    figure, found = panels(len(own["truths"]), len(own["covariates"]), sharex=True, sharey=True)
    for panel, ((truth, covariates), part) in zip(
        found.flat, table.groupby(["truth", "covariates"], sort=False), strict=True
    ):
        _plot(panel, part)
        panel.set_title(f"{truth} truth, {covariates} covariates")
        excess = part.assign(value=part["overlap"] - part["level"].map(theory.overlap_bound))
        cells = excess.groupby(["kind", "rows", "level"])["value"].agg(["mean", "sem"])
        for (kind, rows), levels in cells.groupby(["kind", "rows"]):
            if kind == "bagged" or truth == "cubic":
                claim = f"{truth}, {covariates}, N = {rows}, {kind}: least overlap less its bound"
                least = levels.loc[levels["mean"].idxmin()]
                study.bound(claim, ">=" if kind == "bagged" else "<", 0, *least)
    legend(figure, panel)
    study.figure("overlap", figure)


def posterior(
    counts: np.ndarray, rng: Any, size: int, y: Any, products: Any, lengths: Any, prior: Any
) -> dict[str, np.ndarray]:
    """Of the regression line at each test point on its own, worked out among the drawn rows.

    `products` are those of the rows with each other and then with the test points, and `lengths`
    those of the test points with themselves, all over the prior's precision.
    """
    drawn = np.flatnonzero(counts)
    own = products[drawn]
    root = linalg.cholesky(own[:, drawn] + np.diag(1 / counts[drawn]), True, check_finite=False)
    sides = np.column_stack([y[drawn], own[:, len(y) :]])
    solved = linalg.solve_triangular(root, sides, lower=True, check_finite=False)
    response, points = solved[:, 0], solved[:, 1:]
    rate = prior["b"] + response @ response / 2
    noise = rate / rng.gamma(prior["a"] + counts.sum() / 2, size=(size, 1))
    variances = noise * (lengths - np.square(points).sum(0))
    return {"line": response @ points + np.sqrt(variances) * rng.standard_normal(variances.shape)}


def arguments(Z: np.ndarray, y: np.ndarray, points: np.ndarray, prior: Any) -> dict[str, Any]:
    products, lengths = Z @ np.vstack([Z, points]).T, np.square(points).sum(1)
    scaled = {"products": products / prior["precision"], "lengths": lengths / prior["precision"]}
    return {"y": y, "prior": prior} | scaled


def _overlaps(truth: str, covariates: str, rows: int, own: dict[str, Any]) -> list[dict[str, Any]]:
    """For each pair of data sets, the share of test points at which their intervals meet."""
    rng, correlated = generator(own["seed"], truth, covariates, rows), covariates == "correlated"
    points = designs.covariates(rng, own["test_points"], rows, correlated)
    beta, levels = 4 / np.sqrt(np.arange(1, rows + 1)), np.array(own["levels"])

    def intervals() -> np.ndarray:
        """Shaped (standard or bagged, end, level, test point)."""
        Z = designs.covariates(rng, rows, rows, correlated)
        fit = bagjax.bag(
            bagjax.closed_form(posterior, rows="y"),
            arguments(Z, designs.response(rng, Z, beta, truth), points, own["prior"]),
            num_bootstraps=own["num_bootstraps"],
            num_draws=_DRAWS,
            seed=int(rng.integers(2**31)),
            progress=False,
        )
        ends = [0.5 - levels / 2, 0.5 + levels / 2]
        return np.array([np.quantile(f.draws["line"], ends, (0, 1)) for f in (fit.standard, fit)])

    found = []
    for pair in range(own["pairs"]):
        both = np.stack([intervals(), intervals()])
        met = (both[:, :, 0].max(0) <= both[:, :, 1].min(0)).mean(-1)
        found += [
            {"pair": pair, **task, "overlap": share}
            for task, share in zip(
                grid(kind=["standard", "bagged"], level=levels), met.flat, strict=True
            )
        ]
    return found


def _plot(panel: Any, table: pd.DataFrame) -> None:
    cells = table.groupby(["kind", "level", "rows"])["overlap"].agg(["mean", "sem"])
    for kind, colour in (("standard", STANDARD), ("bagged", BAGGED)):
        own = cells.loc[kind]
        label = f"{kind}, ± 2 errors"
        panel.errorbar(range(len(own)), own["mean"], 2 * own["sem"], fmt="o", c=colour, label=label)
    bounds = [theory.overlap_bound(level) for level, _ in own.index]
    panel.step(range(len(own)), bounds, where="mid", c="black", lw=1, label="bound")
    panel.set_xticks(range(len(own)), [f"{level:g}\n{rows}" for level, rows in own.index])
    panel.set(ylim=(0, 1.05), xlabel="level, and N", ylabel="chance that intervals meet")
    panel.label_outer()
