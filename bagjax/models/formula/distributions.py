"""Distributions of a formula's response that NumPyro lacks, or has with less accurate tails."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.nn import log_sigmoid, log_softmax
from jax.scipy.special import gammaln, log_ndtr
from numpyro.distributions import constraints

from bagjax.models.formula.links import LINKS


class _Classes(dist.Distribution):
    """Over a few whole numbers, which need not count from 0."""

    pytree_aux_fields: tuple[str, ...] = ("classes",)
    classes: tuple[int, ...]

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(self.classes[0], self.classes[-1])

    @property
    def probabilities(self) -> jax.Array:
        """Of each class, along the last axis."""
        return jnp.exp(jax.vmap(self.log_prob, out_axes=-1)(jnp.array(self.classes)))

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        places = dist.Categorical(self.probabilities, validate_args=False).sample(key, sample_shape)
        return jnp.array(self.classes)[places]

    def log_prob(self, value: jax.Array) -> jax.Array:
        is_class = jnp.asarray(value)[..., None] == np.array(self.classes)
        return jnp.where(is_class.any(-1), self._of_class(is_class), -jnp.inf)

    def _of_class(self, is_class: jax.Array) -> jax.Array:
        raise NotImplementedError


class Multinomial(_Classes):
    """Each class but the first has a linear predictor: its log odds against that one."""

    pytree_data_fields = ("predictors",)

    def __init__(self, predictors: jax.Array, classes: tuple[int, ...]) -> None:
        self.predictors, self.classes = predictors, classes
        super().__init__(predictors.shape[:-1])

    def _of_class(self, is_class: jax.Array) -> jax.Array:
        logits = jnp.concatenate([jnp.zeros_like(self.predictors[..., :1]), self.predictors], -1)
        return jnp.where(is_class, log_softmax(logits), 0).sum(-1)


class Cumulative(_Classes):
    """The chance of at most class k is F(cut k - predictor), with F the inverse link."""

    pytree_data_fields = ("predictor", "cuts")
    pytree_aux_fields = ("link",)

    def __init__(
        self, predictor: jax.Array, cuts: jax.Array, classes: tuple[int, ...], link: str
    ) -> None:
        self.predictor, self.cuts, self.classes, self.link = predictor, cuts, classes, link
        super().__init__(predictor.shape)

    def _of_class(self, is_class: jax.Array) -> jax.Array:
        # In log odds a < b, the difference of two chances is expit(b) expit(-a) (1 - exp(a - b)).
        cuts = jnp.concatenate([self.cuts[:1] - 1, self.cuts, self.cuts[-1:] + 1])
        lower, upper = (
            LINKS[self.link].log_odds(jnp.where(is_class, each, 0).sum(-1) - self.predictor)
            for each in (cuts[:-1], cuts[1:])
        )
        is_first, is_last = is_class[..., 0], is_class[..., -1]
        gap = jnp.where(is_class[..., 1:-1].any(-1), lower - upper, -50)
        ends = jnp.where(is_last, 0, log_sigmoid(upper)) + jnp.where(
            is_first, 0, log_sigmoid(-lower)
        )
        return ends + jnp.log(-jnp.expm1(gap))


class NegativeBinomial(dist.NegativeBinomial2):
    """NumPyro's goes by a log beta function, whose gradient takes eight times as long."""

    def log_prob(self, value: jax.Array) -> jax.Array:
        shape, rate = self.concentration, self.rate
        ways = gammaln(value + shape) - gammaln(shape) - gammaln(value + 1.0)
        return ways - shape * jnp.log1p(1 / rate) - value * jnp.log1p(rate)


class Lifetime(dist.Distribution):
    """A time whose logarithm is location + scale x noise. Where there was no `event`, it is only
    known to exceed the value. Draws are never censored."""

    pytree_data_fields = ("location", "scale", "event")
    pytree_aux_fields = ("is_weibull",)
    support = constraints.positive

    def __init__(
        self, location: jax.Array, scale: jax.Array, event: jax.Array | int, is_weibull: bool
    ) -> None:
        self.location, self.scale, self.event, self.is_weibull = location, scale, event, is_weibull
        super().__init__(location.shape)

    @property
    def mean(self) -> jax.Array:
        excess = gammaln(1 + self.scale) if self.is_weibull else self.scale**2 / 2
        return jnp.exp(self.location + excess)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        shape = self.shape(sample_shape)
        noise = -jax.random.gumbel(key, shape) if self.is_weibull else jax.random.normal(key, shape)
        return jnp.exp(self.location + self.scale * noise)

    def log_prob(self, value: jax.Array) -> jax.Array:
        z = (jnp.log(value) - self.location) / self.scale
        jacobian = -jnp.log(value) - jnp.log(self.scale)
        if self.is_weibull:
            return jnp.where(self.event, z + jacobian, 0) - jnp.exp(z)
        density = jacobian - (z**2 + np.log(2 * np.pi)) / 2
        return (
            density if isinstance(self.event, int) else jnp.where(self.event, density, log_ndtr(-z))
        )

    def as_observed(self, value: jax.Array) -> jax.Array:
        """So that models with other censoring are not taken to observe the same."""
        return jnp.where(self.event, value, -value)
