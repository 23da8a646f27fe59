"""The benchmark's models, written as a NumPyro user would write them, and their data."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

Problem = tuple[Callable[..., None], dict[str, Any]]


def read(name: str) -> pd.DataFrame:
    folder = os.environ.get("BAGJAX_DATA")
    if not folder:
        raise SystemExit("Set BAGJAX_DATA to the data folder; docs/benchmarks.md lists its files.")
    # guPrenat has a category called "None", which pandas would read as missing.
    return pd.read_csv(Path(folder) / "benchmark" / f"{name}.csv", keep_default_na=False)


def standardised(table: pd.DataFrame) -> np.ndarray:
    """An intercept column, then each column with mean 0 and sd 1."""
    values = table.to_numpy(float)
    return np.column_stack([np.ones(len(values)), (values - values.mean(0)) / values.std(0)])


def logistic(X: Any, y: Any) -> None:
    beta = numpyro.sample("beta", dist.Normal(0, 2.5).expand([X.shape[1]]).to_event(1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=X @ beta), obs=y)


def wells() -> Problem:
    t = read("wells")
    X = np.column_stack([np.ones(len(t)), t.dist / 100, t.arsenic, t.assoc, t.educ / 4])
    return logistic, {"X": X, "y": t.switched.to_numpy()}


def breast_cancer() -> Problem:
    t = read("breast_cancer")
    return logistic, {"X": standardised(t.iloc[:, :30]), "y": t.iloc[:, 30].to_numpy()}


def diamonds_model(X: Any, y: Any) -> None:
    b = numpyro.sample("b", dist.Normal(0, 1).expand([X.shape[1]]).to_event(1))
    intercept = numpyro.sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(intercept + X @ b, sigma), obs=y)


def diamonds() -> Problem:
    t = read("diamonds")
    X = t.drop(columns="y").to_numpy()
    return diamonds_model, {"X": X - X.mean(0), "y": t.y.to_numpy()}


def radon_model(county: Any, floor: Any, y: Any, counties: int) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    b = numpyro.sample("b", dist.Normal(0, 10))
    tau = numpyro.sample("tau", dist.HalfNormal(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    with numpyro.plate("counties", counties):
        z = numpyro.sample("z", dist.Normal(0, 1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(mu + tau * z[county] + b * floor, sigma), obs=y)


def radon() -> Problem:
    t = read("radon_mn")
    return radon_model, {
        "county": t.county_idx.to_numpy() - 1,
        "floor": t.floor_measure.to_numpy(float),
        "y": t.log_radon.to_numpy(),
        "counties": int(t.county_idx.max()),
    }


def prenatal_model(X: Any, mother: Any, place: Any, y: Any, mothers: int, places: int) -> None:
    beta = numpyro.sample("beta", dist.Normal(0, 5).expand([X.shape[1]]).to_event(1))
    sd_mother = numpyro.sample("sd_mother", dist.HalfNormal(5))
    sd_place = numpyro.sample("sd_place", dist.HalfNormal(5))
    with numpyro.plate("mothers", mothers):
        u = numpyro.sample("u", dist.Normal(0, 1))
    with numpyro.plate("places", places):
        v = numpyro.sample("v", dist.Normal(0, 1))
    logits = jnp.dot(X, beta) + sd_mother * u[mother] + sd_place * v[place]
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def guprenat() -> Problem:
    t = read("guPrenat")
    covariates = t.drop(columns=["kid", "mom", "cluster", "prenat"])
    return prenatal_model, {
        "X": standardised(pd.get_dummies(covariates, drop_first=True)),
        "mother": pd.factorize(t.mom)[0],
        "place": pd.factorize(t.cluster)[0],
        "y": (t.prenat == "Modern").to_numpy(int),
        "mothers": t.mom.nunique(),
        "places": t.cluster.nunique(),
    }


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "wells": wells,
    "breast_cancer": breast_cancer,
    "diamonds": diamonds,
    "radon": radon,
    "guprenat": guprenat,
}
