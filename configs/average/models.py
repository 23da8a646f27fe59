"""Count regressions with more variance than a Poisson's. Every prior is proper, as it must be."""

from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def _mean(risk: Any) -> Any:
    intercept = numpyro.sample("intercept", dist.Normal(0, 5))
    return jnp.exp(intercept + numpyro.sample("slope", dist.Normal(0, 5)) * risk)


def geometric(risk: Any, visits: Any = None) -> None:
    numpyro.sample("visits", dist.Geometric(1 / (1 + _mean(risk))), obs=visits)


def negative_binomial(risk: Any, visits: Any = None) -> None:
    shape = numpyro.sample("shape", dist.LogNormal(0, 1))
    numpyro.sample("visits", dist.NegativeBinomial2(_mean(risk), shape), obs=visits)
