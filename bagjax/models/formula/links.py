"""The links of a probability. Each is given as the log odds, which keeps both tails accurate."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from scipy import special


class Link(NamedTuple):
    log_odds: Callable[[jax.Array], jax.Array]  #: From the linear predictor.
    predictor: Callable[[np.ndarray], np.ndarray]  #: From a probability.
    #: On the host: the probability and its slope, from the linear predictor.
    curve: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def _cloglog_odds(predictor: jax.Array) -> jax.Array:
    hazard = jnp.exp(jnp.clip(predictor, -30, 80))
    return jnp.where(predictor < -30, predictor, hazard + jnp.log(-jnp.expm1(-hazard)))


def _logit(eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    chance = special.expit(eta)
    return chance, chance * (1 - chance)


def _probit(eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    eta = eta.clip(-7, 7)
    return special.ndtr(eta), np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)


def _cloglog(eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    hazard = np.exp(eta.clip(-30, 3))
    return -np.expm1(-hazard), hazard * np.exp(-hazard)


LINKS = {
    "logit": Link(lambda eta: eta, special.logit, _logit),
    "probit": Link(lambda eta: log_ndtr(eta) - log_ndtr(-eta), special.ndtri, _probit),
    "cloglog": Link(_cloglog_odds, lambda chance: np.log(-np.log1p(-chance)), _cloglog),
}
