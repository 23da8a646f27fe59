"""Counts simulated by NumPy on the host, from a distribution's parameters.

JAX draws them in loops that every value sits through for as long as the unluckiest, at about forty
times the cost.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bagjax.core.execute import pick
from bagjax.core.problem import Arrays
from bagjax.inference.density import DeviceArrays

#: NumPy refuses a rate whose count might not fit in 64 bits.
_MOST_RATE = 1e18
_PLAIN = {"rate", "concentration"}


def parameters(distribution: dist.Distribution, shape: tuple[int, ...]) -> DeviceArrays | None:
    """What `simulated` needs for values of this shape; None for a kind that it does not know."""
    found, own = {}, distribution
    while type(own) in (dist.ExpandedDistribution, dist.MaskedDistribution):
        own = own.base_dist
    # A subclass may have other parameters, but must not draw in another way.
    if (sample := type(own).sample) is dist.discrete.ZeroInflatedProbs.sample:
        inner = parameters(own.base_dist, shape)
        found = {} if inner is None or "gate" in inner else inner | {"gate": own.gate}
    elif sample is dist.HurdleProbs.sample:  # JAX's loop would never end for a rate near 0.
        inner = parameters(own.base_dist, shape) or {}
        found = inner | {"hurdle": own.gate} if "rate" in inner and inner.keys() <= _PLAIN else {}
    elif sample is dist.Poisson.sample:
        found = {"rate": own.rate}
    elif sample is dist.GammaPoisson.sample:
        found = {"rate": 1 / own.rate, "concentration": own.concentration}
    elif sample in (dist.BinomialProbs.sample, dist.BinomialLogits.sample):
        found = {"trials": own.total_count, "probability": own.probs}
    return {name: jnp.broadcast_to(each, shape) for name, each in found.items()} or None


def simulated(given: Arrays, rng: np.random.Generator) -> np.ndarray:
    """Whole numbers; or, if a parameter is NaN or negative somewhere, floats with NaN there."""
    valid = np.all([each >= 0 for each in given.values()], axis=0)
    if not (is_whole := valid.all()):
        given = {name: np.where(valid, each, 0) for name, each in given.items()}
    if "trials" in given:
        found = rng.binomial(given["trials"].astype(np.int64), given["probability"].clip(0, 1))
    elif "concentration" in given:
        rate = rng.standard_gamma(given["concentration"]) * given["rate"].clip(max=_MOST_RATE)
        found = rng.poisson(rate.clip(max=_MOST_RATE))
    else:
        found = rng.poisson(given["rate"].clip(max=_MOST_RATE))
    if "hurdle" in given:
        found[found == 0] = _above_zero(pick(given, found == 0), rng)
        found *= rng.random(found.shape) >= given["hurdle"]
    if "gate" in given:
        found *= rng.random(found.shape) >= given["gate"]
    return found if is_whole else np.where(valid, found, np.nan)


def _above_zero(given: Arrays, rng: np.random.Generator) -> np.ndarray:
    """A count is that of a Poisson process's events in a unit of time, with a gamma rate for a
    negative binomial. So draw the time of the first, given that there is one, and then the rest."""
    rate, shape = given["rate"].clip(1e-300, _MOST_RATE), given.get("concentration")
    uniform = rng.random(rate.shape)
    if shape is None:
        first = -np.log1p(uniform * np.expm1(-rate)) / rate
    else:
        some = -np.expm1(-shape * np.log1p(rate))
        first = np.expm1(-np.log1p(-uniform * some) / shape) / rate
        rate = rng.standard_gamma(shape + 1) * rate / (1 + rate * first)
    return 1 + rng.poisson((rate * (1 - first)).clip(0, _MOST_RATE))
