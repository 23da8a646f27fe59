"""The one case where the bagged posterior is known exactly, against what `bagjax.bag` finds.

The model says x ~ N(theta, 1). As the data's real spread grows, the standard posterior stays as it
is, and the bagged one widens with the sampling error of the mean.
"""

from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import bagjax

PRIOR_SD = 10.0


def location(x: Any) -> None:
    theta = numpyro.sample("theta", dist.Normal(0, PRIOR_SD))
    numpyro.sample("x", dist.Normal(theta, 1), obs=x)


def exact_bagged_sd(x: np.ndarray, size: int) -> float:
    within = 1 / (PRIOR_SD**-2 + size)
    return float(np.sqrt(within + (size * within) ** 2 * x.var() / size))


def study(num_bootstraps: int = 400) -> pd.DataFrame:
    noise = np.random.default_rng(0).normal(size=200)
    rows = []
    for spread in (0.5, 1, 2, 4):
        x = spread * noise
        fit = bagjax.bag(location, {"x": x}, num_bootstraps=num_bootstraps, progress=False)
        found = fit.compare().loc["theta", ["standard_sd", "sd", "mcse_sd"]]
        rows.append({"data_sd": spread, **found, "exact_sd": exact_bagged_sd(x, len(x))})
    return pd.DataFrame(rows)


if __name__ == "__main__":
    print(study().round(4).to_string(index=False))
