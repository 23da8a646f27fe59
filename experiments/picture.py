"""The README's picture. `python -m experiments.picture docs/why.png`."""

import sys

import numpy as np
import pandas as pd

import bagjax
from experiments import coverage
from experiments.style import BAGGED, STANDARD, panels

DATA_SETS = 50

if __name__ == "__main__":
    rng, rows, truth = np.random.default_rng(0), [], coverage.TRUTH[1]
    for seed in range(DATA_SETS):
        x = rng.normal(size=coverage.ROWS)
        data = {"x": x, "y": coverage.heteroscedastic(rng, x)}
        rows.append(
            bagjax.bag(coverage.linear, data, seed=seed, progress=False).compare().loc["beta[1]"]
        )
    table = pd.DataFrame(rows).sort_values("mean")
    figure, found = panels(1, 2, 3, sharey=True)
    for panel, name, prefix, colour in zip(
        found.flat, ("Standard", "Bagged"), ("standard_", ""), (STANDARD, BAGGED), strict=True
    ):
        lower, upper = table[f"{prefix}lower"], table[f"{prefix}upper"]
        covers = (lower < truth) & (truth < upper)
        panel.vlines(
            range(DATA_SETS), lower, upper, np.where(covers, colour, "black").tolist(), lw=3
        )
        panel.axhline(truth, c="grey", lw=1)
        panel.set(title=f"{name}: {(~covers).sum()} of {DATA_SETS} miss the true slope", xticks=[])
        panel.set_xlabel("data sets, in order of their estimates")
    found[0, 0].set_ylabel("90% interval for the slope")
    figure.suptitle("A regression that wrongly takes the noise to be constant")
    figure.savefig(sys.argv[1], dpi=100)
