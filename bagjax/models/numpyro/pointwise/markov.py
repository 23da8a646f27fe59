"""Discrete states in a `scan`, as in a hidden Markov model, summed out by the forward algorithm.

The model is run on each sequence of states that alternates between two. Together those runs hold
every step's log density given its state and the one before. That nothing depends on earlier states,
or on another series', is tested on random sequences.

Series that lie side by side each get one term, and are the rows. A lone series gets a term for each
time: the log density of its observation given the earlier ones.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp
from numpyro import handlers

from bagjax._compat import runtime
from bagjax._compat.numpyro_internals import edit_scan_start, is_in_control_flow
from bagjax.common.checks import Unsupported, listing
from bagjax.core.problem import Arrays
from bagjax.inference.density import DeviceArrays
from bagjax.models.numpyro.binding import BoundModel, close, mask_of, random_points
from bagjax.models.numpyro.inputs import Inputs
from bagjax.models.numpyro.pointwise.terms import (
    Merged,
    Site,
    emit_terms,
    latent_values,
    log_prob,
    run_apart,
    run_hiding,
    supports,
)
from bagjax.models.numpyro.rows import Choice

#: Stands for a log density of minus infinity, whose sums would have no gradient.
_IMPOSSIBLE = -1e30


@dataclass(frozen=True, eq=False)
class _Filtered(Merged):
    """Step 0 is what comes before the `scan`."""

    states: Arrays  #: By site in the `scan`, its value in each joint state.
    starts: dict[str, str]  #: The sites before the `scan` that hold those sites' first values.
    observed: tuple[str, ...]
    unknown: frozenset[str]  #: The deterministic sites that are made from states.
    lagged: frozenset[str] = frozenset()  #: The sites that depend on the state before.

    @property
    def names(self) -> tuple[str, ...]:
        return *self.states, *self.starts, *self.observed

    @property
    def count(self) -> int:
        return len(next(iter(self.states.values())))

    def __call__(self, **data: Any) -> None:
        trace = self.run(data)
        table = reduce(jnp.add, self.tables(data, trace, self.lagged).values())
        seen = self._counts(trace, self.observed) > 0
        # A state that nothing speaks of would merely have its values counted.
        for name, values in self.states.items():
            own = [name, *(start for start, each in self.starts.items() if each == name)]
            is_idle = ~seen & (self._counts(trace, own) == 0)
            table -= is_idle * math.log(len(set(values)))

        def forward(before: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
            joint = logsumexp(before[:, None] + step, 0)
            return joint - (total := logsumexp(joint, 0)), total

        steps = jnp.moveaxis(jnp.maximum(table, _IMPOSSIBLE), 2, 0)
        start = jnp.full(steps.shape[2:], -math.log(self.count))
        terms = jax.lax.scan(forward, start, steps)[1]
        terms = jnp.where(terms < _IMPOSSIBLE / 2, -jnp.inf, terms)
        if terms[0].size > 1:
            plates = trace[next(iter(self.states))]["cond_indep_stack"]
            emit_terms(self.observed, terms.sum(0), seen.any(0), plates)
        elif all(is_in_control_flow(trace[name]) for name in self.observed):
            emit_terms(self.observed, terms.at[1].add(terms[0])[1:].ravel(), seen[1:].ravel())
        else:
            emit_terms(self.observed, terms.ravel(), seen.ravel())

    def run(self, data: dict[str, Any]) -> dict[str, Site]:
        """In any states, to draw the other latents and to show the shapes."""

        def first(site: Site) -> jax.Array | None:
            name: str = site["name"]
            values = self.states.get(self.starts.get(name, name))
            return None if values is None else jnp.full(site["fn"].shape(), values[0])

        model = handlers.substitute(self.inner, substitute_fn=first)
        return run_hiding(model, data, {*self.names, *self.unknown})

    def tables(self, data: dict, trace: dict, lagged: Collection[str]) -> dict[str, jax.Array]:
        """By site, its log density shaped (state before, state, step, *series)."""
        shape, states = self.shape(trace), jnp.arange(self.count)
        is_odd = (np.arange(shape[0]) % 2 == 1).reshape(-1, *[1] * len(shape[1:]))

        def alternating(even: jax.Array, odd: jax.Array) -> dict[str, jax.Array]:
            return self.at(data, trace, jnp.broadcast_to(jnp.where(is_odd, odd, even), shape))

        constant = jax.vmap(alternating)(states, states)
        pairs = jax.vmap(jax.vmap(alternating, (None, 0)), (0, None))(states, states)
        return {
            name: jnp.where(is_odd, pairs[name], pairs[name].swapaxes(0, 1))
            if name in lagged
            else jnp.broadcast_to(constant[name], pairs[name].shape)
            for name in self.names
        }

    def at(self, data: dict, trace: dict, sequence: Any) -> dict[str, jax.Array]:
        """By site, each step's log density in these joint states."""
        values = {name: jnp.asarray(each)[sequence[1:]] for name, each in self.states.items()}
        for start, name in self.starts.items():
            first = jnp.asarray(self.states[name])[sequence[0]]
            values[start] = first.reshape(jnp.shape(trace[start]["value"]))
        found = run_apart(self.inner, data, latent_values(trace) | values)
        return {name: self._steps(found, name, log_prob) for name in self.names}

    def shape(self, trace: dict[str, Site]) -> tuple[int, ...]:
        """(step, *series)."""
        length, *series = jnp.shape(trace[next(iter(self.states))]["value"])
        return length + 1, *series

    def _counts(self, trace: dict[str, Site], names: Collection[str]) -> jax.Array:
        """Of these sites' entries that are not masked."""
        return reduce(jnp.add, (self._steps(trace, name, _is_unmasked) for name in names))

    def _steps(self, trace: dict[str, Site], name: str, of: Callable) -> jax.Array:
        """Something of a site's entries, summed within each step of each series."""
        (count, *series), is_inside = self.shape(trace), is_in_control_flow(trace[name])
        values = of(trace[name]) if is_inside else of(trace[name])[None]
        aligned = [1] * values.ndim + series
        inner = tuple(axis for axis in range(1 - values.ndim, 0) if aligned[axis] == 1)
        sums = values.sum(inner).reshape(len(values), *series)
        return jnp.pad(sums, [(1, 0) if is_inside else (0, count - 1), *[(0, 0)] * len(series)])


def filtered(model: BoundModel, _: Inputs, __: Choice) -> Callable | None:
    sites = model.sites
    discrete = {name: site for name, site in sites.latent.items() if site.is_discrete}
    if not (inside := [name for name, site in discrete.items() if site.is_in_control_flow]):
        return None
    support = supports(model, inside)
    grids = np.meshgrid(*support.values(), indexing="ij")
    states = {name: grid.ravel() for name, grid in zip(support, grids, strict=True)}
    before = [name for name in discrete if name not in inside]
    observed = [
        name
        for name, site in sites.observed.items()
        if site.is_in_control_flow or sites.parents[name] & discrete.keys()
    ]
    unknown = frozenset(name for name in sites.computed if sites.parents[name] & discrete.keys())
    try:
        starts = dict(zip(before, inside, strict=True)) if before else {}
        function = _Filtered(model.function, states, starts, tuple(observed), unknown)
        return _tested(function, BoundModel.of(function, model.traced, model.constant), model)
    except (ValueError, TypeError, IndexError) as error:
        raise Unsupported(
            f"Discrete site {listing(inside)} cannot be summed out ({error}). Each step may depend "
            "on its own series' states at that step and the one before. For a longer memory, or "
            "one that outlasts the scan, make what is remembered part of the state."
        ) from error


def _tested(function: _Filtered, bound: BoundModel, given: BoundModel) -> _Filtered:
    """With the sites that look back, if nothing looks farther."""
    rng = np.random.default_rng(0)
    name = next(iter(function.states))
    length, *series = given.sites.reported[name]
    sequence = rng.integers(function.count, size=(length + 1, *series))
    pick = np.roll(sequence, 1, 0), sequence, *np.indices(sequence.shape)

    def compared(point: DeviceArrays, arrays: DeviceArrays) -> tuple:
        data, values = given.constant | arrays, latent_values(bound.trace_at(point, arrays))
        trace = run_apart(function.inner, data, values)
        both = function.tables(data, trace, ()), function.tables(data, trace, function.names)
        # What is left outside the sum must be the same in any states, or in the last.
        chosen = {k: jnp.asarray(each)[sequence[1:]] for k, each in function.states.items()}
        last = {k: jnp.full(sequence[1:].shape, each[-1]) for k, each in function.states.items()}
        runs = [
            run_apart(function.inner, data, values | each)
            for each in (chosen, last, {k: 0 * v + function.states[k][0] for k, v in last.items()})
        ]
        outside = [*bound.sites.latent, *given.sites.observed.keys() - function.observed]
        rest = [[log_prob(run[k]).sum() for k in outside] for run in runs]
        picked = jax.tree.map(lambda table: table[pick], both)
        return function.at(data, trace, sequence), *picked, jnp.array(rest)

    arguments = next(random_points(bound, rng, 1.0)), given.traced
    with runtime.precision():
        program = runtime.compiled_by_content(compared, *arguments, quick=True)
        exact, constant, pairs, rest = jax.device_get(program(*arguments))
    if not all(close(exact[name], pairs[name]) for name in exact):
        raise ValueError("a step depends on other states")
    if not all(close(rest[0], each) for each in rest):
        raise ValueError("a site outside the scan, or a continuous latent, depends on it")
    lagged = {name for name in exact if not close(exact[name], constant[name])}
    return replace(function, lagged=frozenset({*lagged, *function.states}))


def with_fitting_carries(function: Callable) -> Callable:
    """For a `scan` whose start has another shape or type than its later carries. NumPyro allows
    that where it enumerates, and a start in 32 bits meets it in 64."""

    def fitted(step: Callable, start: Any, first: Any) -> Any:
        with handlers.block():
            later = jax.eval_shape(lambda: handlers.seed(step, 0)(start, first)[0])
        return jax.tree.map(lambda a, b: jnp.broadcast_to(a, b.shape).astype(b.dtype), start, later)

    return edit_scan_start(function, fitted)


def _is_unmasked(site: Site) -> jax.Array:
    return jnp.broadcast_to(mask_of(site["fn"]), jnp.shape(log_prob(site)))
