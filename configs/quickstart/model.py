"""An ordinary NumPyro model. Its arguments are filled from the data's columns of the same name."""

from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def poisson_regression(risk: Any, visits: Any = None) -> None:
    intercept = numpyro.sample("intercept", dist.Normal(0, 5))
    slope = numpyro.sample("slope", dist.Normal(0, 5))
    with numpyro.plate("patients", len(risk)):
        numpyro.sample("visits", dist.Poisson(jnp.exp(intercept + slope * risk)), obs=visits)
