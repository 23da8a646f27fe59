"""A faster Bernoulli-logit term, since logistic models spend most of their time in it.

It takes the slope from the exponential that the value needs anyway, and the logarithm from a
series, which XLA vectorises. The 2e-16 that this costs is lost in any sum of terms.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import BernoulliLogits


def log_prob(distribution: Any, value: Any) -> jax.Array:
    if type(distribution) is not BernoulliLogits:
        return distribution.log_prob(value)
    return _term(
        *jnp.broadcast_arrays(jnp.asarray(distribution.logits, float), jnp.asarray(value, float))
    )


@jax.custom_jvp
def _term(logits: jax.Array, outcome: jax.Array) -> jax.Array:
    surprise = outcome - (logits > 0)
    # An infinite logit that is right about the outcome gives 0, not NaN.
    return jnp.where(surprise == 0, 0, surprise * logits) - _log1p(jnp.exp(-jnp.abs(logits)))


@_term.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    logits, outcome = primals
    small = jnp.exp(-jnp.abs(logits))
    probability = jnp.where(logits > 0, 1, small) / (1 + small)
    return _term.fun(logits, outcome), (outcome - probability) * tangents[0]


def _log1p(small: jax.Array) -> jax.Array:
    """For values from 0 to 1: the series of 2 artanh((x - c) / (x + c)), with c the root of 2."""
    root = math.sqrt(2)
    ratio = (small + (1 - root)) / (small + (1 + root))
    square, total = ratio * ratio, jnp.full_like(ratio, 2 / 19)
    for power in range(17, 0, -2):
        total = total * square + 2 / power
    return math.log(root) + ratio * total
