"""How often 90% intervals cover the pseudo-true value, for two models with the wrong variance.

Both have the right mean, so the values that fit best are the ones that made the data.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import bagjax

TRUTH = np.array([1.0, 0.5])
ROWS = 300


def linear(x: Any, y: Any) -> None:
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10))
    numpyro.sample("y", dist.Normal(beta[0] + beta[1] * x, sigma), obs=y)


def poisson(x: Any, y: Any) -> None:
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]))
    numpyro.sample("y", dist.Poisson(jnp.exp(beta[0] + beta[1] * x)), obs=y)


def heteroscedastic(rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
    return TRUTH[0] + TRUTH[1] * x + (0.2 + x**2) * rng.normal(size=len(x))


def overdispersed(rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
    return rng.poisson(np.exp(TRUTH[0] + TRUTH[1] * x) * rng.exponential(size=len(x)))


SETTINGS = {"heteroscedastic": (linear, heteroscedastic), "overdispersed": (poisson, overdispersed)}


def study(
    name: str, data_sets: int = 200, num_bootstraps: int = 100, seed: int = 0
) -> pd.DataFrame:
    model, simulate = SETTINGS[name]
    rng, covered = np.random.default_rng(seed), []
    for number in range(data_sets):
        x = rng.normal(size=ROWS)
        data = {"x": x, "y": simulate(rng, x)}
        fit = bagjax.bag(
            model, data, num_bootstraps=num_bootstraps, seed=seed + number, progress=False
        )
        t = fit.compare("beta")
        covered.append(
            pd.DataFrame(
                {
                    "bagged": (t["lower"] < TRUTH) & (t["upper"] > TRUTH),
                    "standard": (t["standard_lower"] < TRUTH) & (t["standard_upper"] > TRUTH),
                }
            )
        )
    return pd.concat(covered).groupby("quantity").mean()


if __name__ == "__main__":
    print(pd.concat({name: study(name) for name in SETTINGS}).to_string())
