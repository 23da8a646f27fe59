"""A faster Bernoulli-logit term, since logistic models spend most of their time in it.

It takes the slope from the exponential that the value needs anyway, and uses log, which XLA
vectorises, in place of log1p. The 1e-16 that this costs is lost in any sum of terms.
"""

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
    return jnp.where(surprise == 0, 0, surprise * logits) - jnp.log(1 + jnp.exp(-jnp.abs(logits)))


@_term.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    logits, outcome = primals
    small = jnp.exp(-jnp.abs(logits))
    probability = jnp.where(logits > 0, 1, small) / (1 + small)
    return _term.fun(logits, outcome), (outcome - probability) * tangents[0]
