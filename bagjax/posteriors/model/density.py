"""A model's log density over one flat vector, under one replicate's counts."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer.util import potential_energy
from numpyro.primitives import Messenger

from bagjax.checks import listing
from bagjax.posteriors.model.binding import Arrays, Binding
from bagjax.posteriors.model.sites import Unsupported
from bagjax.posteriors.model.weighting import Method, Weighting

#: The most coordinates whose correlations a sampler should learn, and the size above which a site
#: that data index into is taken for a set of group effects.
_MOST_GLOBALS, _MOST_LEVELS = 256, 16


class Selection(NamedTuple):
    """One replicate's data: the rows to take, and the weight of each. None is all, and 1."""

    index: Any
    weight: Any


@dataclass(frozen=True, eq=False)
class Density:
    weighting: Weighting
    binding: Binding  #: The weighting's, or the same model on another number of rows.
    method: Method
    #: How many rows most replicates need, if gathering only those is worth a second branch.
    usual_rows: int | None = None

    @classmethod
    def pair(cls, weighting: Weighting, sizes: set[int], support: int) -> tuple["Density", ...]:
        """The densities of the standard posterior and of the replicates: one, where possible.

        Replicates have one of `sizes` rows, and seldom more than `support` distinct ones.
        """
        count = weighting.rows.count
        skips = weighting.method is Method.GATHER and support < 0.9 * count
        standard = cls(weighting, weighting.binding, weighting.method, support if skips else None)
        if weighting.method is not Method.REPEAT or sizes == {len(weighting.units)}:
            return standard, standard
        if len(sizes) > 1 or weighting.sizes is None:
            raise Unsupported(
                f"Site {listing(weighting.per_row or weighting.rows.sites)} needs the rows "
                "physically repeated, so every replicate must have the same size, and any size "
                "but N needs a model that takes its plate's size from the data, as in "
                "numpyro.plate('rows', len(y)). Change the model, or use bootstrap_size='N'."
            )
        rows = np.zeros(min(sizes) + count - len(weighting.units), int)
        resized = weighting.binding.select(weighting.axes, rows, weighting.sizes)
        return standard, replace(standard, binding=resized)

    def for_many_lanes(self) -> "Density":
        """Lanes that share all the rows multiply matrices; lanes with their own only stream them."""
        if self.method is not Method.GATHER:
            return self
        return replace(self, method=Method.IN_PLACE, usual_rows=None)

    @cached_property
    def fingerprint(self) -> Hashable:
        w = self.weighting
        rows = repr((w.rows, w.axes, w.sizes, self.shapes))
        return w.binding.fingerprint, rows, self.method, self.usual_rows

    @property
    def arrays(self) -> Arrays:
        """What `take` and `values` need on the device."""
        return self.weighting.binding.traced

    @cached_property
    def global_sites(self) -> list[str]:
        """The latent sites, smallest first, that are not effects of groups or rows."""
        names, total = [], 0
        latent = self.weighting.binding.sites.latent
        for name, site in sorted(latent.items(), key=lambda item: item[1].size):
            grouped = site.indexed_by is not None and site.size > _MOST_LEVELS
            if not (grouped or name in self.weighting.per_row or total + site.size > _MOST_GLOBALS):
                names.append(name)
                total += site.size
        return names

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The latent sites in the flat vector's order: global ones first."""
        latent = self.binding.sites.latent
        return {name: latent[name].shape for name in [*self.global_sites, *latent]}

    @property
    def dimension(self) -> int:
        return sum(site.size for site in self.binding.sites.latent.values())

    @property
    def num_globals(self) -> int:
        return sum(self.binding.sites.latent[name].size for name in self.global_sites)

    @property
    def row_values(self) -> int:
        return sum(self.arrays[name].size for name in self.weighting.axes if name in self.arrays)

    @property
    def num_terms(self) -> int:
        return sum(math.prod(site.shape) for site in self.binding.sites.observed.values())

    def flatten(self, point: Arrays) -> np.ndarray:
        return np.concatenate([np.ravel(point[name]) for name in self.shapes])

    def unflatten(self, position: Any) -> Arrays:
        point, start = {}, 0
        for name, shape in self.shapes.items():
            stop = start + self.binding.sites.latent[name].size
            point[name], start = position[start:stop].reshape(shape), stop
        return point

    def select(self, counts: np.ndarray) -> Selection:
        """On the host: the selection for counts over the units."""
        count, units = self.weighting.rows.count, self.weighting.units
        by_row = np.full(count, int(self.method is Method.REPEAT), np.int32)
        by_row[units] = counts
        if self.method is Method.REPEAT:
            return Selection(np.repeat(np.arange(count, dtype=np.int32), by_row), None)
        if self.method is Method.IN_PLACE:
            return Selection(None, by_row)
        drawn = np.flatnonzero(by_row)
        # The padding repeats a drawn row: one that was not drawn may have no density here.
        index, weight = np.full(count, drawn[0], np.int32), np.zeros(count, np.int32)
        index[: len(drawn)], weight[: len(drawn)] = drawn, by_row[drawn]
        return Selection(index, weight)

    def origins(self, standard: "Density", selection: Selection) -> np.ndarray:
        """For each coordinate of a replicate, its counterpart in the standard posterior."""
        numbered = standard.unflatten(np.arange(standard.dimension))
        for name, axis in self.weighting.per_row.items():
            numbered[name] = numbered[name].take(selection.index, axis)
        return self.flatten(numbered)

    def take(self, arrays: Arrays, index: Any) -> Arrays:
        if index is None:
            return arrays
        axes = self.weighting.axes
        return {
            name: jnp.take(array, index, axes[name], mode="clip") if name in axes else array
            for name, array in arrays.items()
        }

    def potential(self, arrays: Arrays, selection: Selection, rows: int | None = None) -> Any:
        """Minus the log density as a function of position, from the first `rows` selected rows."""
        index, weight = jax.tree.map(lambda a: a[:rows], selection)
        taken = self.take(arrays, index)
        constant = self.binding.constant
        if rows is not None:
            constant = constant | dict.fromkeys(self.weighting.sizes or (), rows)
        model = self.binding.model
        if weight is not None:
            model = _Weigh(model, self.weighting.rows.sites, weight.astype(float))

        def at(position: jax.Array) -> jax.Array:
            seeded = handlers.seed(model, 0)
            return potential_energy(seeded, (), constant | taken, self.unflatten(position))

        return at

    def values(self, arrays: Arrays, position: jax.Array, names: tuple[str, ...]) -> Arrays:
        """Latent and deterministic sites on their own scales."""
        model = self.binding.constrained(self.unflatten(position))
        trace = handlers.trace(model).get_trace(arrays)
        return {name: jnp.asarray(trace[name]["value"]) for name in names}


class _Weigh(Messenger):
    """Multiply the terms of chosen sites, and nothing else, by the weights of their rows."""

    def __init__(self, model: Any, axes: dict[str, int], weight: jax.Array) -> None:
        super().__init__(model)
        self.axes, self.weight = axes, weight

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] in self.axes:
            msg["fn"] = _Weighted(msg["fn"], msg["scale"], self.axes[msg["name"]], self.weight)
            msg["scale"] = None


@dataclass(frozen=True)
class _Weighted:
    base: Any
    scale: Any
    axis: int
    weight: jax.Array

    def shape(self) -> tuple[int, ...]:
        return tuple(self.base.shape())

    def log_prob(self, value: Any) -> jax.Array:
        terms = self.base.log_prob(value)
        terms = jnp.moveaxis(terms if self.scale is None else self.scale * terms, self.axis, -1)
        return jnp.where(self.weight > 0, terms, 0) * self.weight
