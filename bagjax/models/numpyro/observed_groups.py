"""Bagged effects for the groups, or rows, that were observed.

A replicate's own effects belong to its copies of the groups, and a third of the groups have none.
So for each bagged draw of the shared parameters, every group's effects are drawn given the data
that the group really has:

    p(θ, u) = p_bag(θ) prod_g p(u_g | θ, y_g).

The bag's doubt about θ passes to the effects, but a group's own rows are taken at their word.
"""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import Distribution, Independent, biject_to

from bagjax._compat import runtime
from bagjax.core import execute
from bagjax.core.execute import not_finite, pick
from bagjax.core.problem import Arrays, Fits
from bagjax.core.schemes import Scheme, Units, random_stream
from bagjax.inference.conditional import Potentials, Tree
from bagjax.inference.density import DeviceArrays
from bagjax.models.numpyro.density import fast_log_prob, unflatten
from bagjax.models.numpyro.effects import RandomEffects
from bagjax.models.numpyro.nesting import tree_of
from bagjax.models.numpyro.sites import layers
from bagjax.models.numpyro.weighted_model import WeightedModel
from bagjax.models.templates import Built, ExactEffects

#: Values for each call: the fewer suits the cache, but chains are judged best among many draws.
_VALUES_AT_ONCE, _MOST_VALUES, _FEWEST_DRAWS = 2**20, 2**23, 32
#: Batches of the standard posterior's draws that chains start from.
_EXAMPLES = 4
#: From so many, a formula's effects are kept in float32. They centre on 0, and so lose nothing.
_MANY_EFFECTS = 500


class Anchor(NamedTuple):
    """The effects' mean and sd in the standard posterior, unconstrained and flat."""

    centre: np.ndarray
    scale: np.ndarray


@dataclass(frozen=True, eq=False)
class ObservedGroups:
    model: WeightedModel
    units: Units
    nested: list[RandomEffects]  #: Those whose levels each lie within one unit.
    reported: tuple[str, ...]  #: The sites to give.
    _programs: dict[tuple, Callable] = field(default_factory=dict)
    _compiling: threading.Lock = field(default_factory=threading.Lock)
    _known: dict[tuple, list[np.ndarray]] = field(default_factory=dict)
    _finding: threading.Lock = field(default_factory=threading.Lock)

    def fit(
        self,
        shared: Arrays,
        standard: Arrays,
        scheme: Scheme,
        indices: Sequence[int],
        progress: str | None,
    ) -> Fits | None:
        """The reported sites at some replicates' draws of the `shared` latents; or None, if the
        effects are not independent as their labels say.

        `standard` has that posterior's unconstrained draws, along its last axis.
        """
        flat = np.vstack([standard[k].reshape(-1, standard[k].shape[-1]) for k in self.shapes])
        centre, scale = np.median(flat, 1).astype(float), flat.std(1, float)
        anchor = Anchor(np.nan_to_num(centre), np.where(scale > 0, scale, 1))
        if not (self._exact or self._are_independent(pick(shared, 0), anchor)):
            return None

        size = _count(self._batches(pick(shared, 0))[0])

        def examples() -> list[np.ndarray]:
            with self._finding:  # They are the same for every batch of a fit's replicates.
                if (key := (size, anchor.centre.tobytes())) not in self._known:
                    self._known.clear()
                    self._known[key] = self._examples(standard, tuple(shared), anchor, size)
                return self._known[key]

        def fit(chunk: execute.Chunk) -> Fits:
            (place,) = chunk.indices
            rng = np.random.Generator(random_stream(scheme.seed, "effects", indices[place]))
            values, passed = self._draw(pick(shared, place), anchor, rng, examples)
            values = pick(values, np.newaxis)
            return Fits(values, {"effects": not_finite(values, 1) | (not passed)}, {})

        places, label = range(len(indices)), progress and "effects"
        return execute.run(fit, scheme.counts, places, label, devices=[runtime.host_cpu()])

    def _examples(
        self, standard: Arrays, shared: tuple[str, ...], anchor: Anchor, size: int
    ) -> list[np.ndarray]:
        """The noise of some of the standard posterior's own effects, in batches of this size."""
        total, found = next(iter(standard.values())).shape[-1], []
        for batch in np.linspace(0, total - 1, _EXAMPLES * size).astype(int).reshape(-1, size):
            points = [pick(standard, np.s_[..., draw]) for draw in batch]
            points = jax.tree.map(partial(np.asarray, dtype=float), points)
            values = [self.model.evaluate(point).values for point in points]
            given = {name: np.stack([each[name] for each in values], -1) for name in shared}
            flat = np.vstack([standard[k][..., batch].reshape(-1, size) for k in self.shapes])
            position = (flat - anchor.centre[:, None]) / anchor.scale[:, None]
            found.append(self._tree.noise_at(self._given(given, anchor)[0], position))
        return [np.concatenate(each, 2) for each in zip(*found, strict=True)]

    def _draw(
        self, shared: Arrays, anchor: Anchor, rng: np.random.Generator, examples: Callable
    ) -> tuple[Arrays, bool]:
        """The reported sites at one replicate's draws, and whether they passed their check."""
        by_chains = partial(self._draw_by_chains, examples)
        method = self._draw_exactly if self._exact else by_chains
        parts, passed = zip(*(method(b, anchor, rng) for b in self._batches(shared)), strict=True)
        first = next(iter(shared.values()))
        is_many = isinstance(self.model.function, Built) and len(anchor.centre) >= _MANY_EFFECTS
        kind = np.float32 if is_many else first.dtype
        sites = (np.concatenate(site, -1)[..., : len(first)] for site in zip(*parts, strict=True))
        draws = (np.moveaxis(each, -1, 0) for each in sites)
        narrow = (each.astype(kind) if each.dtype.kind == "f" else each for each in draws)
        return dict(zip(self.reported, narrow, strict=True)), all(passed)

    def _draw_by_chains(
        self, examples: Callable, shared: Arrays, anchor: Anchor, rng: np.random.Generator
    ) -> tuple[list[np.ndarray], bool]:
        potentials, values = self._given(shared, anchor)
        position, passed = self._tree.draw(potentials, _count(shared), rng, examples)
        return values(position), passed

    def _draw_exactly(
        self, shared: Arrays, anchor: Anchor, rng: np.random.Generator
    ) -> tuple[list[np.ndarray], bool]:
        noise = rng.standard_normal((len(anchor.centre), _count(shared)))
        return self._run(self._exact_values, self._on_device, shared, noise), True

    def _are_independent(self, shared: Arrays, anchor: Anchor) -> bool:
        batch = self._batches(shared)[0]
        return self._has_terms_by_level and self._tree.are_independent(
            self._given(batch, anchor)[0], _count(batch)
        )

    @cached_property
    def _exact(self) -> ExactEffects | None:
        model, sites = self.model, self.shapes.keys()
        if not isinstance(model.function, Built):
            return None
        return model.function.exact_effects(model.traced, model.constant, sites)

    @cached_property
    def _on_device(self) -> tuple:
        with runtime.precision():
            given = self.model.traced, self._exact and self._exact.statistics
            return jax.device_put(given, runtime.host_cpu())

    @cached_property
    def effects(self) -> list[RandomEffects]:
        """With the latents of single rows among them, the finest first."""
        rows = np.arange(self.model.rows.count)
        per_row = RandomEffects(rows, self.units.of_row, {}, self.model.per_row)
        found = [per_row] * bool(self.model.row_latents) + self.nested
        return [*sorted(found, key=lambda each: -each.num_levels), *self._on_some_rows]

    @cached_property
    def _on_some_rows(self) -> dict[RandomEffects, np.ndarray]:
        """Each with the row of each of its levels."""
        return {
            RandomEffects(
                np.zeros(0), self.units.of_row[share.rows], {}, {name: share.axis}
            ): share.rows
            for name, share in self.model.on_some_rows.items()
        }

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        latent = self.model.sites.latent
        return {name: latent[name].shape for each in self.effects for name in each.latents}

    def _batches(self, shared: Arrays) -> list[Arrays]:
        """Of one size, with the draws along their last axis."""
        count = len(next(iter(shared.values())))
        values = self.model.sites.num_values(self.reported if self._exact else None)
        most = max(_VALUES_AT_ONCE // values, min(_FEWEST_DRAWS, _MOST_VALUES // values), 1)
        size = math.ceil(count / math.ceil(count / most))
        latent = {k: v.astype(float) for k, v in shared.items()}
        batches = np.arange(math.ceil(count / size) * size).clip(max=count - 1).reshape(-1, size)
        return [{k: np.moveaxis(v[each], 0, -1) for k, v in latent.items()} for each in batches]

    def _given(self, shared: Arrays, anchor: Anchor) -> tuple[Potentials, Callable]:
        """As functions of the effects: the potentials, and the reported sites."""
        with runtime.precision():
            given = (self._on_device[0], anchor), shared
            fixed, shared = jax.device_put(given, runtime.host_cpu())
        last: list[Any] = [None, None]

        def everything(position: np.ndarray) -> tuple:
            if last[0] is not position:
                last[:] = position, self._run(self._everything, fixed, shared, position)
            return last[1]

        terms = partial(self._run, self._terms, fixed, shared)
        return Potentials(terms, lambda at: everything(at)[:2]), lambda at: everything(at)[2]

    def _run(self, function: Callable, fixed: tuple, shared: Arrays, position: np.ndarray) -> Any:
        """A function of one draw, at each of them."""
        arguments, key = (*fixed, shared, position), (function.__name__, position.shape)
        with runtime.precision():
            with self._compiling:
                if key not in self._programs:
                    mapped = jax.vmap(function, (None, None, -1, -1), -1)
                    self._programs[key] = runtime.compiled_by_content(mapped, *arguments)
            return jax.tree.map(np.asarray, self._programs[key](*arguments))

    def _exact_values(
        self, arrays: DeviceArrays, statistics: tuple, shared: DeviceArrays, noise: jax.Array
    ) -> list[jax.Array]:
        assert self._exact
        own = self._exact.from_noise(arrays, statistics, shared, unflatten(noise, self.shapes))
        run = handlers.substitute(handlers.seed(self.model.run, 0), shared | own)
        trace = handlers.trace(run).get_trace(arrays)
        return [jnp.asarray(trace[name]["value"]) for name in self.reported]

    def _terms(self, *arguments: Any) -> jax.Array:
        return self._terms_and_values(*arguments)[0]

    def _everything(self, *arguments: Any) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
        """In one program, as compiling another would cost more than it saves."""
        function = partial(self._terms_and_values, *arguments[:-1])
        terms, backward, values = jax.vjp(function, arguments[-1], has_aux=True)
        return terms, backward(jnp.ones_like(terms))[0], values

    def _terms_and_values(
        self, arrays: DeviceArrays, anchor: Anchor, shared: DeviceArrays, position: jax.Array
    ) -> tuple[jax.Array, list[jax.Array]]:
        """The terms are each row's, and then each level's of each effect."""
        model, point = self.model, unflatten(anchor.centre + anchor.scale * position, self.shapes)

        def value(site: dict[str, Any]) -> jax.Array | None:
            if site["type"] == "sample" and site["name"] in point:
                return biject_to(site["fn"].support)(point[site["name"]])
            return shared.get(site["name"]) if site["type"] == "sample" else None

        run = handlers.substitute(handlers.seed(model.run, 0), substitute_fn=value)
        trace = handlers.trace(run).get_trace(arrays)

        def log_prob(name: str, fn: Distribution | None = None) -> jax.Array:
            site = trace[name]
            found = fast_log_prob(fn or site["fn"], site["value"])
            return found if site["scale"] is None else site["scale"] * found

        def prior(name: str) -> jax.Array:
            site = trace[name]
            inner = next(each for each in layers(site["fn"]) if not isinstance(each, Independent))
            jacobian = biject_to(inner.support).log_abs_det_jacobian(point[name], site["value"])
            return log_prob(name, inner) + jacobian

        parts = [sum(_along(log_prob(k), axis) for k, axis in model.rows.sites.items())]
        for effect in self.effects:
            own = (_along(prior(k), axis) for k, axis in effect.latents.items())
            parts.append(sum(own, jnp.zeros(effect.num_levels)))
        return -jnp.concatenate(parts), [jnp.asarray(trace[k]["value"]) for k in self.reported]

    @property
    def _has_terms_by_level(self) -> bool:
        """Whether the effects act only on rows and each other, with a prior for each level."""
        model, own = self.model, self.shapes.keys()
        others = {*model.sites.latent, *model.sites.observed} - model.rows.sites.keys() - own
        entries = model.evaluate(model.point).entry_log_probs
        return not any(model.sites.parents[name] & own for name in others) and all(
            entries[name].shape[axis : axis + 1] == (effect.num_levels,)
            for effect in self.effects
            for name, axis in effect.latents.items()
        )

    @cached_property
    def _tree(self) -> Tree:
        return tree_of(self.effects, self.shapes, self.units, self._on_some_rows)


def _count(batch: Arrays) -> int:
    return int(next(iter(batch.values())).shape[-1])


def _along(values: jax.Array, axis: int) -> jax.Array:
    """Summed over all other axes."""
    return values.sum(tuple(other for other in range(values.ndim) if other != axis))
