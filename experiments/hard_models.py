"""Three posteriors that trouble NUTS. Each must end right, or with an account of what failed.

The horseshoe reads the Communities and Crime data from the folder `BAGJAX_DATA`.
"""

import os
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import bagjax


def centred_schools(sigma: Any, y: Any) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", len(y)):
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau)), sigma), obs=y
        )


def funnel() -> tuple[Any, dict[str, Any]]:
    return centred_schools, {"sigma": np.full(8, 10.0), "y": np.linspace(-10, 15, 8)}


def logistic(x: Any, y: Any) -> None:
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]))
    numpyro.sample("y", dist.Bernoulli(logits=beta[0] + beta[1] * x), obs=y)


def separable() -> tuple[Any, dict[str, Any]]:
    x = np.random.default_rng(0).normal(size=40)
    return logistic, {"x": x, "y": (x > 0).astype(int)}


def sparse(X: Any, y: Any) -> None:
    tau = numpyro.sample("tau", dist.HalfCauchy(0.1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    with numpyro.plate("columns", X.shape[1]):
        scale = tau * numpyro.sample("local", dist.HalfCauchy(1))
        beta = numpyro.deterministic("beta", scale * numpyro.sample("z", dist.Normal()))
    numpyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def horseshoe() -> tuple[Any, dict[str, Any]]:
    path = Path(os.environ["BAGJAX_DATA"]) / "regression" / "CommViolPredUnnormalizedData.txt"
    table = pd.read_csv(path, na_values="?").dropna(subset=["ViolentCrimesPerPop"])
    X = table.iloc[:, 5:129].dropna(axis=1).to_numpy(float)
    y = table["ViolentCrimesPerPop"].to_numpy(float)
    return sparse, {"X": (X - X.mean(0)) / X.std(0), "y": (y - y.mean()) / y.std()}


PROBLEMS = {"funnel": funnel, "separable": separable, "horseshoe": horseshoe}

if __name__ == "__main__":
    warnings.simplefilter("ignore", bagjax.ConvergenceWarning)  # Printing a fit says the same.
    for name in sys.argv[1:] or PROBLEMS:
        start = time.perf_counter()
        fit = bagjax.bag(*PROBLEMS[name](), num_bootstraps=4 if name == "horseshoe" else 100)
        print(f"{name}: {time.perf_counter() - start:.0f} s\n{fit}\n")
