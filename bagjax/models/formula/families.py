"""The distributions of a formula's response, each with its link and its default priors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bagjax.common.checks import one_of
from bagjax.core.problem import Arrays
from bagjax.models.formula import scores
from bagjax.models.formula.distributions import Cumulative, Lifetime, Multinomial, NegativeBinomial
from bagjax.models.formula.links import LINKS

#: The parameters that are probabilities. All others are just positive.
PROBABILITIES = ("zi", "hu")


@dataclass(frozen=True)
class Family:
    #: From the linear predictor, the family's own parameters, and any trials, events or classes.
    distribution: Callable[..., dist.Distribution]
    #: The expected response, from the linear predictor and that distribution.
    mean: Callable[[jax.Array, dist.Distribution], jax.Array]
    #: The default prior of each of its own parameters, given the response's scale.
    parameters: dict[str, Callable[[jax.Array], dist.Distribution]]
    #: What the response may be: "real", "positive", "time", "proportion", "count", "binary",
    #: "share" of some trials, "ordered" or "classes".
    support: str
    #: None where there is no one linear predictor.
    working: Callable[[Arrays, np.ndarray], scores.Scores] | None
    link: str
    is_gaussian: bool = False


def family_named(name: str, link: str | None = None) -> Family:
    usual = FAMILIES[one_of("family", name, FAMILIES)]
    if name in _with_link("logit"):
        return _with_link(one_of("link", link or "logit", LINKS))[name]
    if link not in (None, usual.link):
        raise ValueError(f"The {name} family has the {usual.link} link only. Leave link out.")
    return usual


def as_before_0_7(family: Family) -> Family:
    """NumPyro's negative binomial rounds otherwise, which a saved result's signature would show."""
    if family is not FAMILIES["negative-binomial"]:
        return family
    return replace(
        family, distribution=lambda eta, shape: dist.NegativeBinomial2(jnp.exp(eta), shape)
    )


def _logistic(predictor: jax.Array) -> jax.Array:
    return 1 / (1 + jnp.exp(-predictor))


def _with_link(name: str) -> dict[str, Family]:
    link = LINKS[name]

    def of_trials(distribution: Callable[..., dist.Distribution], support: str) -> Family:
        working = partial(scores.binomial, link)
        return Family(
            distribution, lambda eta, _: _logistic(link.log_odds(eta)), {}, support, working, name
        )

    return {
        "bernoulli": of_trials(lambda eta: dist.Bernoulli(logits=link.log_odds(eta)), "binary"),
        "binomial": of_trials(
            lambda eta, trials: dist.Binomial(trials, logits=link.log_odds(eta)), "share"
        ),
        "cumulative": Family(
            partial(Cumulative, link=name),
            _probabilities,
            {},
            "ordered",
            partial(scores.cumulative, link),
            name,
        ),
    }


def _predictor(eta: jax.Array, _: dist.Distribution) -> jax.Array:
    return jnp.asarray(eta)


def _exp(eta: jax.Array, _: dist.Distribution) -> jax.Array:
    return jnp.exp(eta)


def _own_mean(_: jax.Array, distribution: dist.Distribution) -> jax.Array:
    return jnp.asarray(distribution.mean)


def _probabilities(_: jax.Array, distribution: dist.Distribution) -> jax.Array:
    return jnp.asarray(distribution.probabilities)


def _with_zeros(
    distribution: Callable[..., dist.Distribution], gate: str, **more: Callable
) -> Family:
    parameters = {gate: lambda _: dist.Beta(1.0, 1.0)} | more
    return Family(distribution, _own_mean, parameters, "count", scores.beyond_zero, "log")


def _dispersion(_: jax.Array) -> dist.Distribution:
    return dist.LogNormal(1.0, 1.5)


def _precision(_: jax.Array) -> dist.Distribution:
    return dist.LogNormal(1.5, 2.0)


_SIGMA = {"sigma": lambda scale: dist.Exponential(1 / scale)}
FAMILIES = {
    "gaussian": Family(
        lambda eta, sigma: dist.Normal(eta, sigma),
        _predictor,
        _SIGMA,
        "real",
        scores.normal,
        "identity",
        True,
    ),
    "student-t": Family(
        lambda eta, sigma, nu: dist.StudentT(nu, eta, sigma),
        _predictor,
        _SIGMA | {"nu": lambda _: dist.Gamma(2.0, 0.1)},
        "real",
        scores.student,
        "identity",
    ),
    **_with_link("logit"),
    "categorical": Family(Multinomial, _probabilities, {}, "classes", None, "logit"),
    "poisson": Family(
        lambda eta: dist.Poisson(jnp.exp(eta)), _exp, {}, "count", scores.poisson, "log"
    ),
    "negative-binomial": Family(
        lambda eta, shape: NegativeBinomial(jnp.exp(eta), shape),
        _exp,
        {"shape": _dispersion},
        "count",
        scores.negative_binomial,
        "log",
    ),
    "zero-inflated-poisson": _with_zeros(
        lambda eta, zi: dist.ZeroInflatedPoisson(zi, jnp.exp(eta)), "zi"
    ),
    "zero-inflated-negative-binomial": _with_zeros(
        lambda eta, zi, shape: dist.ZeroInflatedDistribution(
            NegativeBinomial(jnp.exp(eta), shape), gate=zi
        ),
        "zi",
        shape=_dispersion,
    ),
    "hurdle-poisson": _with_zeros(lambda eta, hu: dist.HurdlePoisson(hu, jnp.exp(eta)), "hu"),
    "hurdle-negative-binomial": _with_zeros(
        lambda eta, hu, shape: dist.HurdleProbs(NegativeBinomial(jnp.exp(eta), shape), hu),
        "hu",
        shape=_dispersion,
    ),
    "gamma": Family(
        lambda eta, shape: dist.Gamma(shape, shape * jnp.exp(-eta)),
        _exp,
        {"shape": _precision},
        "positive",
        scores.gamma,
        "log",
    ),
    "lognormal": Family(
        lambda eta, sigma, event=1: Lifetime(eta, sigma, event, is_weibull=False),
        _own_mean,
        _SIGMA,
        "time",
        scores.lognormal,
        "log",
    ),
    "weibull": Family(
        lambda eta, shape, event=1: Lifetime(eta, 1 / shape, event, is_weibull=True),
        _own_mean,
        {"shape": lambda _: dist.LogNormal(0.5, 1.5)},
        "time",
        scores.weibull,
        "log",
    ),
    "beta": Family(
        lambda eta, phi: dist.Beta(phi * jax.nn.sigmoid(eta), phi * jax.nn.sigmoid(-eta)),
        _own_mean,
        {"phi": _precision},
        "proportion",
        scores.beta,
        "logit",
    ),
}
