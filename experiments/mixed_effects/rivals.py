"""Weighted maximum likelihood for the nested logistic model, with its effects integrated out.

Parameters are the coefficients, then the mothers' sd and the communities'. The integral is
Laplace's. A community's Hessian is an arrow, so a Newton step costs one pass over the births.
Call all of this under `jax.enable_x64()`.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jax import lax
from jax.ops import segment_sum

from experiments.mixed_effects.births import covariates

_NODES = np.linspace(-5, 5, 101)
_MOST_STEPS, _TOLERANCE = 200, 1e-3


class Design(NamedTuple):
    X: Any
    mother: Any  #: Of each birth.
    community: Any  #: Of each mother.
    #: An entry for each community, which gives compiled code their number.
    communities: Any

    @classmethod
    def of(cls, table: pd.DataFrame) -> "Design":
        mother, community = (pd.factorize(table[name])[0] for name in ("mother", "community"))
        X = np.column_stack([np.ones(len(table)), table[covariates(table)]])
        first = np.unique(mother, return_index=True)[1]
        return cls(X, mother, community[first], np.unique(community))

    def twice(self) -> "Design":
        """With a copy of every community after the originals."""
        mothers, communities = len(self.community), len(self.communities)
        shifts = 0, mothers, communities, communities
        return Design(*(np.concatenate([a, a + n]) for a, n in zip(self, shifts, strict=True)))

    def logits(self, theta: Any, u: Any, v: Any) -> Any:
        """`u` and `v` are the mothers' and communities' effects, in units of their sds."""
        return self.X @ theta[:-2] + (theta[-2] * u + theta[-1] * v[self.community])[self.mother]


class _Curvature(NamedTuple):
    own: Any  #: Of each mother's effect.
    shared: Any  #: Between it and her community's.
    community: Any  #: With its mothers' effects integrated out.


def log_likelihoods(design: Design, y: Any, theta: Any, start: Any = None) -> Any:
    """Of each community. `start` holds effects near their modes."""
    # One more step from the modes gives them the right derivative with respect to the parameters.
    u, v = _newton(design, y, theta, *modes(design, y, lax.stop_gradient(theta), start))[0]
    logits, curvature = design.logits(theta, u, v), _newton(design, y, theta, u, v)[1]
    by_mother = segment_sum(y * logits - jax.nn.softplus(logits), design.mother, len(u))
    by_mother -= (u**2 + jnp.log(curvature.own)) / 2
    rest = (v**2 + jnp.log(curvature.community)) / 2
    return segment_sum(by_mother, design.community, len(v)) - rest


def modes(design: Design, y: Any, theta: Any, start: Any = None) -> tuple[Any, Any]:
    def step(state: Any) -> Any:
        (u, v), _, count = state
        du, dv = (
            new - old for new, old in zip(_newton(design, y, theta, u, v)[0], (u, v), strict=True)
        )
        change = jnp.abs(theta[-2] * du + theta[-1] * dv[design.community])
        # Far from its mode a logistic term is flat, and a whole step would overshoot.
        share = jnp.minimum(2 / jax.ops.segment_max(change, design.community, len(v)), 1)
        return (u + share[design.community] * du, v + share * dv), change.max(), count + 1

    start = start or (jnp.zeros(len(design.community)), jnp.zeros(len(design.communities)))
    return lax.while_loop(lambda s: (s[1] > 1e-4) & (s[2] < 100), step, (start, jnp.inf, 0))[0]


def estimate(design: Design, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The maximum-likelihood estimate, and a matrix that whitens the likelihood around it."""
    size, ones = design.X.shape[1] + 2, np.ones((1, len(design.communities)))
    start = np.append(np.zeros(size - 2), [1.0, 1.0])
    theta = maximise(design, y[None], ones, start, np.eye(size) / 10)[0]
    slope = jax.jit(jax.grad(lambda at: -log_likelihoods(design, y, at).sum()))
    hessian = (
        np.array([slope(theta + step) - slope(theta - step) for step in np.eye(size) / 100]) * 50
    )
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    return theta, vectors / np.sqrt(values.clip(1))


def maximise(design: Design, ys: Any, weights: Any, centre: Any, root: Any) -> np.ndarray:
    """For each response and each weighting of the communities, by L-BFGS from near `centre`."""
    # The likelihood is even in each sd, so an sd of 0 would have no gradient to leave by.
    centre = np.append(centre[:-2], np.maximum(centre[-2:], 0.3))
    found, gradients = jax.device_get(_maximise(design, ys, weights, centre, root))
    if (stuck := ~(gradients < 100 * _TOLERANCE)).any():
        raise ValueError(f"{stuck.sum()} of {len(stuck)} likelihoods were not maximised.")
    return np.concatenate([found[:, :-2], np.abs(found[:, -2:])], axis=1)


@jax.jit
def _maximise(design: Design, ys: Any, weights: Any, centre: Any, root: Any) -> Any:
    optimiser = optax.lbfgs()

    def one(y: Any, weight: Any) -> Any:
        start = modes(design, y, centre)

        def loss(z: Any) -> Any:
            return -weight @ log_likelihoods(design, y, centre + root @ z, start)

        def step(carry: Any) -> Any:
            z, state, _, count = carry
            value, slope = optax.value_and_grad_from_state(loss)(z, state=state)
            change, state = optimiser.update(
                slope, state, z, value=value, grad=slope, value_fn=loss
            )
            return z + change, state, jnp.linalg.norm(slope), count + 1

        z = jnp.zeros(len(centre))
        z, _, slope, _ = lax.while_loop(
            lambda carry: (carry[2] > _TOLERANCE) & (carry[3] < _MOST_STEPS),
            step,
            (z, optimiser.init(z), jnp.inf, 0),
        )
        return centre + root @ z, slope

    # A GPU takes all at once. On a CPU, lanes would only wait for each other.
    width = None if jax.default_backend() == "cpu" else len(weights)
    return lax.map(lambda each: one(*each), (ys, weights), batch_size=width)


def chances(thetas: Any, fitted: pd.DataFrame, new: pd.DataFrame, use_effects: bool) -> np.ndarray:
    """The probability that each new birth has y = 1, averaged over the estimates.

    With `use_effects`, known mothers and communities have the normal posterior of their effects.
    """
    places = [
        pd.Index(fitted[name].unique()).get_indexer(new[name])
        if use_effects
        else np.full(len(new), -1)
        for name in ("mother", "community")
    ]
    given = Design.of(fitted), fitted["y"].to_numpy(), Design.of(new).X, *places
    return np.mean([_chances(*given, theta) for theta in thetas], axis=0)


@jax.jit
def _chances(design: Design, y: Any, X: Any, mother: Any, community: Any, theta: Any) -> Any:
    def at(values: Any, place: Any, unknown: float) -> Any:
        return jnp.where(place < 0, unknown, values[place])

    u, v = modes(design, y, theta)
    curvature, (sd_u, sd_v) = _newton(design, y, theta, u, v)[1], theta[-2:]
    own, shared = at(curvature.own, mother, 1), at(curvature.shared, mother, 0)
    mean = X @ theta[:-2] + sd_u * at(u, mother, 0) + sd_v * at(v, community, 0)
    variance = sd_u**2 / own + (sd_v - sd_u * shared / own) ** 2 / at(
        curvature.community, community, 1
    )
    logits = mean[:, None] + jnp.sqrt(variance)[:, None] * _NODES
    return jax.nn.sigmoid(logits) @ jax.nn.softmax(-(_NODES**2) / 2)


def _newton(design: Design, y: Any, theta: Any, u: Any, v: Any) -> tuple[Any, _Curvature]:
    (sd_u, sd_v), p = theta[-2:], jax.nn.sigmoid(design.logits(theta, u, v))
    residual, weight = (segment_sum(each, design.mother, len(u)) for each in (y - p, p * (1 - p)))
    by_community = partial(segment_sum, segment_ids=design.community, num_segments=len(v))
    own, shared, slope = 1 + sd_u**2 * weight, sd_u * sd_v * weight, sd_u * residual - u
    community = 1 + by_community(sd_v**2 * weight / own)
    dv = (by_community(sd_v * residual - shared * slope / own) - v) / community
    du = (slope - shared * dv[design.community]) / own
    return (u + du, v + dv), _Curvature(own, shared, community)
