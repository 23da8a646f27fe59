"""A model's log density over one flat vector, under one replicate's counts."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro import handlers
from numpyro.distributions import BernoulliLogits, Distribution
from numpyro.infer.util import potential_energy

from bagjax._compat.fastmath import log1p_below_one
from bagjax._compat.runtime import Origin
from bagjax.core.problem import Arrays
from bagjax.core.schemes import Scheme, Units
from bagjax.inference.density import Cost, DeviceArrays, Potential, WeightedDensity
from bagjax.models.numpyro.binding import BoundModel, Evaluation
from bagjax.models.numpyro.pointwise.shared_states import COUNTS
from bagjax.models.numpyro.sites import Axes, EditSamples
from bagjax.models.numpyro.starts import random_starts
from bagjax.models.numpyro.weighted_model import Method, WeightedModel
from bagjax.models.templates import Built

#: The most coordinates whose correlations a sampler should learn, and the size above which a site
#: that data index into is taken for a set of group effects.
_MOST_GLOBALS, _MOST_LEVELS = 256, 16


class RowWeights(NamedTuple):
    """One replicate's data, as arrays of fixed shapes: on the host, or traced."""

    index: Any  #: The rows to take; None for all.
    weight: Any  #: The weight of each; None for 1.
    labels: Any = None  #: By data entry: group labels that replace the rows' own.
    sources: Any = None  #: For each random effect: the level that each new level copies.
    level_labels: Any = None  #: Like `labels`, for entries that label another effect's levels.
    arrays: Any = None  #: All the model's arguments, where they are made on the host.


@dataclass(frozen=True, eq=False)
class NumPyroDensity(WeightedDensity[RowWeights]):
    """Counts as weights. `copies.Copies` handles the models that need rows repeated."""

    model: WeightedModel
    units: Units
    resized: BoundModel  #: The model, or the same on data of a replicate's size.
    method: Method
    #: How many rows most replicates need, if taking only those is worth a second branch.
    usual_rows: int | None = None
    #: Latent sites of which each copy of a unit has its own entries.
    own_latents: frozenset[str] = frozenset()
    #: Sites that belong to a replicate's own units, and so cannot be compared across replicates.
    unit_specific: frozenset[str] = frozenset()
    #: Whether a unit's log-likelihood and effects are free of the other units' data.
    units_are_separable: bool = True

    @property
    def num_rows(self) -> int:
        return self.model.rows.count_in(self.resized.sites)

    @property
    def num_units(self) -> int:
        return self.units.count

    @property
    def cost(self) -> Cost:
        log_probs = self.resized.sites.num_values(self.resized.sites.observed)
        log_probs *= getattr(self.model.function, "terms_per_row", 1)
        values = sum(array.size for k, array in self.model.traced.items() if k in self.model.axes)
        return Cost(self.num_rows, log_probs, values, self.method is not Method.IN_PLACE)

    @property
    def may_have_funnel(self) -> bool:
        is_centred = any(site.is_centred for site in self.model.sites.latent.values())
        return is_centred and not isinstance(self.model.function, Built)

    @cached_property
    def vectorised(self) -> Self:
        if self.method is not Method.GATHER:
            return self
        return replace(self, method=Method.IN_PLACE, usual_rows=None)

    @property
    def origin(self) -> Origin:
        compiled = self.model.compiled
        # A formula's model takes all its data as arguments.
        holds_data = compiled.holds_arrays and not isinstance(self.model.function, Built)
        return Origin(self.model, is_private=holds_data or compiled.is_opaque)

    @cached_property
    def key(self) -> Hashable:
        model, name = self.model, type(self).__name__
        layout = model.rows, model.axes, model.sizes, self.shapes, self.num_dense, self.num_rows
        return model.compiled.fingerprint, name, repr(layout), self.method, self.usual_rows

    def data(self, precision: str) -> Arrays:
        return narrowed(self.model.traced) if precision == "float32" else self.model.traced

    def starting_points(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return np.stack([*map(self.flatten, random_starts(self.resized, rng, count))])

    @cached_property
    def global_sites(self) -> list[str]:
        """The latent sites, smallest first, that are not effects of groups or rows."""
        names, total = [], 0
        latent = self.model.sites.latent
        for name, site in sorted(latent.items(), key=lambda item: item[1].size):
            grouped = site.indexed_by is not None and site.size > _MOST_LEVELS
            if not (grouped or name in self.own_latents or total + site.size > _MOST_GLOBALS):
                names.append(name)
                total += site.size
        return names

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The latent sites in the flat vector's order: global ones first."""
        latent = self.resized.sites.latent
        return {name: latent[name].shape for name in [*self.global_sites, *latent]}

    @property
    def dimension(self) -> int:
        return self.resized.sites.dimension

    @property
    def num_dense(self) -> int:
        return sum(self.resized.sites.latent[name].size for name in self.global_sites)

    def flatten[Array: (np.ndarray, jax.Array)](self, point: Mapping[str, Array]) -> Array:
        parts: list = [point[name].ravel() for name in self.shapes] or [np.zeros(0)]
        return parts[0].__array_namespace__().concat(parts)

    def unflatten[Array: (np.ndarray, jax.Array)](self, position: Array) -> dict[str, Array]:
        return unflatten(position, self.shapes)

    def weights(self, counts: np.ndarray) -> RowWeights:
        by_row = self.units.row_counts(counts)
        if self.method is Method.IN_PLACE:
            return RowWeights(None, by_row)
        drawn = np.flatnonzero(by_row)
        return RowWeights(padded(drawn, self.num_rows), padded(by_row[drawn], self.num_rows, 0))

    def has_room_for(self, scheme: Scheme, indices: range) -> bool:
        """Whether these replicates fit its fixed shapes."""
        return True

    def take(self, arrays: DeviceArrays, weights: RowWeights) -> DeviceArrays:
        """The model's arrays in one replicate."""
        return gather(arrays, self.model.axes, weights.index)

    def potential(self, data: DeviceArrays, weights: RowWeights, fast: bool = False) -> Potential:
        whole = self._potential(data, weights, None)
        if not fast or self.usual_rows is None:
            return whole
        short = self._potential(data, weights, self.usual_rows)
        return _either(weights.weight[self.usual_rows] != 0, whole, short)

    def _potential(self, data: DeviceArrays, weights: RowWeights, rows: int | None) -> Potential:
        """Minus the log density as a function of position, from the first `rows` selected rows."""
        index, weight, labels = jax.tree.map(lambda a: a[:rows], weights[:3])
        taken = self.take(data, RowWeights(index, weight, labels, *weights[3:]))
        model, constant = self.resized.function, self.resized.constant | self._counts(weight)
        if rows is not None:
            constant = constant | dict.fromkeys(self.model.sizes or (), rows)
        if weight is not None:
            model = _weighted(model, self.model.rows.sites, weight.astype(float))

        def at(position: jax.Array) -> jax.Array:
            seeded = handlers.seed(model, 0)
            return potential_energy(seeded, (), constant | taken, self.unflatten(position))

        return at

    def reference(self, weights: RowWeights, position: np.ndarray) -> tuple[float, Arrays]:
        model, (arrays, by_row) = self.resized, self.on_host(weights)
        if self.model.has_shared_states:
            counts = np.ones(self.num_rows) if by_row is None else by_row.astype(float)
            model, arrays = self._with_counts, arrays | {COUNTS: counts}
        found = model.evaluate(self.unflatten(position.astype(float)), arrays)
        total = float(found.log_jacobian)
        for name, log_prob in found.log_probs.items():
            if name in self.model.rows.sites and by_row is not None:
                log_prob = np.moveaxis(log_prob, self.model.rows.sites[name], -1)
                log_prob = np.where(by_row > 0, log_prob, 0) * by_row
            total += log_prob.sum()
        return -total, found.values

    def on_host(self, weights: RowWeights) -> tuple[Arrays, np.ndarray | None]:
        """The model's arrays in one replicate, and the weight of each of their rows."""
        by_row = weights.weight
        if weights.index is not None:
            by_row = np.bincount(weights.index, by_row, self.num_rows)
        return self.resized.traced, by_row

    def evaluate(self, point: Arrays, weights: RowWeights) -> Evaluation:
        """The model in one replicate, unweighted."""
        return self.resized.evaluate(point, self.on_host(weights)[0])

    @cached_property
    def _with_counts(self) -> BoundModel:
        model = self.resized
        traced = model.traced | {COUNTS: np.ones(self.num_rows)}
        return BoundModel(model.function, traced, model.constant, model.sites, [])

    def _counts(self, weight: jax.Array | None) -> DeviceArrays:
        """The argument of a model that must be told its rows' weights."""
        if not self.model.has_shared_states:
            return {}
        return {COUNTS: jnp.asarray(1 if weight is None else weight, float)}

    def constrain(
        self, data: DeviceArrays, weights: RowWeights, names: tuple[str, ...]
    ) -> Callable[[jax.Array], list[jax.Array]]:
        # Unless rows are repeated, deterministic sites use the original ones in every replicate.
        taken = self.take(data, weights) if self.method is Method.REPEAT else data
        weight = weights.weight
        if self.method is Method.GATHER:
            weight = jnp.bincount(weights.index, weight, length=self.num_rows)
        taken = taken | self._counts(weight)

        def values(position: jax.Array) -> list[jax.Array]:
            trace = self.resized.trace_at(self.unflatten(position), taken)
            return [jnp.asarray(trace[name]["value"]) for name in names]

        return values


def unflatten[Array: (np.ndarray, jax.Array)](
    position: Array, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Array]:
    point, start = {}, 0
    for name, shape in shapes.items():
        stop = start + math.prod(shape)
        point[name], start = position[start:stop].reshape(shape + position.shape[1:]), stop
    return point


def usual_rows(needed: np.ndarray, capacity: int) -> int | None:
    """The length of a short branch that serves most replicates, if one would save much."""
    margins = needed.std() * np.array([0.5, 1, 2, 3])
    lengths = np.unique(np.ceil(needed.mean() + margins).astype(int))
    costs = [np.where(needed <= length, length, capacity).mean() for length in lengths]
    return int(lengths[np.argmin(costs)]) if min(costs) < 0.9 * capacity else None


def padded(values: np.ndarray, length: int, filler: int | None = None) -> np.ndarray:
    """By default the padding repeats a row that was drawn: another may have no density here."""
    out = np.full(length, values[0] if filler is None else filler, np.int32)
    out[: len(values)] = values
    return out


def gather(arrays: DeviceArrays, axes: Axes, index: jax.Array | None) -> DeviceArrays:
    if index is None:
        return arrays
    return {
        name: jnp.take(array, index, axes[name], mode="clip") if name in axes else array
        for name, array in arrays.items()
    }


def _either(first: jax.Array, one: Potential, other: Potential) -> Potential:
    """One of two potentials, chosen at run time, so that both share one compiled sampler.

    Differentiating through `cond` would store both branches' intermediates.
    """

    @jax.custom_jvp
    def potential(position: jax.Array) -> jax.Array:
        return lax.cond(first, one, other, position)

    @potential.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        branches = jax.value_and_grad(one), jax.value_and_grad(other)
        value, gradient = lax.cond(first, *branches, *primals)
        return value, jnp.dot(gradient, tangents[0])

    return potential


def _weighted(model: Callable, axes: Axes, weight: jax.Array) -> Callable:
    """The model with the log-probabilities of these sites, and no others, times their weights."""

    def weigh(site: dict[str, Any]) -> None:
        if site["name"] in axes:
            site["fn"] = _Weighted(site["fn"], site["scale"], axes[site["name"]], weight)
            site["scale"] = None

    return EditSamples(model, weigh)


@dataclass(frozen=True)
class _Weighted:
    base: Distribution
    scale: jax.Array | float | None
    axis: int
    weight: jax.Array

    def shape(self) -> tuple[int, ...]:
        return tuple(self.base.shape())

    def log_prob(self, value: jax.Array) -> jax.Array:
        found = fast_log_prob(self.base, value)
        found = jnp.moveaxis(found if self.scale is None else self.scale * found, self.axis, -1)
        return jnp.where(self.weight > 0, found, 0) * self.weight


def fast_log_prob(distribution: Distribution, value: jax.Array) -> jax.Array:
    if type(distribution) is not BernoulliLogits:
        return distribution.log_prob(value)
    pair = jnp.asarray(distribution.logits, float), jnp.asarray(value, float)
    return _bernoulli_logit(*jnp.broadcast_arrays(*pair))


def _logit_log_prob(logits: jax.Array, outcome: jax.Array) -> jax.Array:
    """A faster log-probability, since logistic models spend most of their time in it. Its logarithm
    is vectorised, and its derivative reuses the exponential that the value needs."""
    error = outcome - (logits > 0)
    # An infinite logit that is right about the outcome gives 0, not NaN.
    return jnp.where(error == 0, 0, error * logits) - log1p_below_one(jnp.exp(-jnp.abs(logits)))


_bernoulli_logit = jax.custom_jvp(_logit_log_prob)


@_bernoulli_logit.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    logits, outcome = primals
    small = jnp.exp(-jnp.abs(logits))
    probability = jnp.where(logits > 0, 1, small) / (1 + small)
    return _logit_log_prob(logits, outcome), (outcome - probability) * tangents[0]


def narrowed(arrays: Arrays) -> Arrays:
    """Whole numbers past 32 bits become floats, which round where integers would wrap."""
    limits = np.iinfo(np.int32)
    return {
        name: array.astype(np.float32)
        if array.dtype.kind in "iu" and not limits.min <= array.min() <= array.max() <= limits.max
        else array
        for name, array in arrays.items()
    }
