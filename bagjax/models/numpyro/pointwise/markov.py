"""Discrete states in a `scan`, as in a hidden Markov model, summed out by the forward algorithm.

The model is run on each sequence of states that alternates between two. Together those runs hold
every step's log density given its state and the one before. That nothing depends on earlier states,
or on another series', is tested on random sequences.

Series that lie side by side each get one term, and are the rows. A lone series gets a term for each
time: the log density of its observation given the earlier ones.
"""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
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
#: Each shows a longer memory at a single step with a chance of a half or more.
_TEST_SEQUENCES = 30
_TEST_POINTS = 20


@dataclass(frozen=True, eq=False)
class _Filtered(Merged):
    """Step 0 is what comes before the `scan`."""

    states: Arrays  #: By site in the `scan`, its value in each joint state.
    starts: dict[str, str]  #: The sites before the `scan` that hold those sites' first values.
    observed: tuple[str, ...]
    unknown: frozenset[str]  #: The deterministic sites that are made from states.
    steps_per_row: int | None  #: None for a lone series.
    #: Whether all series can be run on one sequence, which spares each its lookups of parameters.
    is_narrow: bool
    lagged: frozenset[str] = frozenset()  #: The sites that depend on the state before.

    @property
    def names(self) -> tuple[str, ...]:
        return *self.states, *self.starts, *self.observed

    @property
    def count(self) -> int:
        return len(next(iter(self.states.values())))

    @property
    def terms_per_row(self) -> int:
        return self.count**2 * (self.steps_per_row or 1)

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
        if self.steps_per_row:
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
            sequence = jnp.where(is_odd, odd, even)
            sequence = sequence if self.is_narrow else jnp.broadcast_to(sequence, shape)
            found = self.run_in(data, trace, sequence)
            return {name: _steps(found[name], log_prob, shape) for name in self.names}

        constant = jax.vmap(alternating)(states, states)
        pairs = jax.vmap(jax.vmap(alternating, (None, 0)), (0, None))(states, states)
        return {
            name: jnp.where(is_odd, pairs[name], pairs[name].swapaxes(0, 1))
            if name in lagged
            else jnp.broadcast_to(constant[name], pairs[name].shape)
            for name in self.names
        }

    def run_in(self, data: dict, trace: dict, sequence: Any) -> dict[str, Site]:
        """In this sequence of joint states."""
        values = {name: jnp.asarray(each)[sequence[1:]] for name, each in self.states.items()}
        for start, name in self.starts.items():
            values[start] = jnp.asarray(self.states[name])[sequence[0]]

        def narrowed(step: Callable, start: Any, first: Any) -> Any:
            model = handlers.substitute(step, {name: values[name][0] for name in self.states})
            later = _next_carry(model, start, first)
            return jax.tree.map(lambda a, b: _cut(jnp.asarray(a), b.shape), start, later)

        model = edit_scan_start(self.inner, narrowed) if self.is_narrow else self.inner
        return run_apart(model, data, latent_values(trace) | values)

    def shape(self, trace: dict[str, Site]) -> tuple[int, ...]:
        """(step, *series)."""
        length, *series = jnp.shape(trace[next(iter(self.states))]["value"])
        return length + 1, *series

    def _counts(self, trace: dict[str, Site], names: Collection[str]) -> jax.Array:
        """Of these sites' entries that are not masked."""
        return reduce(jnp.add, (_steps(trace[k], _is_unmasked, self.shape(trace)) for k in names))


def filtered(model: BoundModel, _: Inputs, __: Choice) -> Callable | None:
    sites = model.sites
    discrete = {name: site for name, site in sites.latent.items() if site.is_discrete}
    if not (inside := [name for name, site in discrete.items() if site.is_in_control_flow]):
        return None
    support = supports(model, discrete)
    grids = np.meshgrid(*(support[name] for name in inside), indexing="ij")
    states = {name: grid.ravel() for name, grid in zip(inside, grids, strict=True)}
    before = [name for name in discrete if name not in inside]
    observed = [
        name
        for name, site in sites.observed.items()
        if site.is_in_control_flow or sites.parents[name] & discrete.keys()
    ]
    unknown = frozenset(name for name in sites.computed if sites.parents[name] & discrete.keys())
    length, *series = sites.reported[inside[0]]
    steps = length if math.prod(series) > 1 else None
    try:
        starts = dict(zip(before, inside, strict=False))
        if len(before) not in (0, len(inside)) or any(
            not np.array_equal(support[start], support[name]) for start, name in starts.items()
        ):
            raise ValueError(f"site {listing(before)} is not its first state")
        function = _Filtered(model.function, states, starts, tuple(observed), unknown, steps, False)
        if steps:
            with suppress(ValueError, TypeError, IndexError):  # The series may start apart.
                return _tested(replace(function, is_narrow=True), model)
        return _tested(function, model)
    except (ValueError, TypeError, IndexError) as error:
        raise Unsupported(
            f"Discrete site {listing(inside)} cannot be summed out ({error}). Each step may depend "
            "on its own series' states at that step and the one before. For a longer memory, or "
            "one that outlasts the scan, make what is remembered part of the state."
        ) from error


def _tested(function: _Filtered, given: BoundModel) -> _Filtered:
    """With the sites that look back, if nothing looks farther."""
    bound, rng = BoundModel.of(function, given.traced, given.constant), np.random.default_rng(0)
    name = next(iter(function.states))
    length, *series = given.sites.reported[name]
    sequences = rng.integers(function.count, size=(_TEST_SEQUENCES, length + 1, *series))
    outside = [*bound.sites.latent, *given.sites.observed.keys() - function.observed]

    def compared(point: DeviceArrays, arrays: DeviceArrays) -> tuple:
        data, values = given.constant | arrays, latent_values(bound.trace_at(point, arrays))
        trace = run_apart(function.inner, data, values)
        both = [function.tables(data, trace, lagged) for lagged in ((), function.names)]

        def agreement(sequence: jax.Array) -> tuple:
            found = replace(function, is_narrow=False).run_in(data, trace, sequence)
            pick = jnp.roll(sequence, 1, 0), sequence, *np.indices(sequence.shape)
            exact = {k: _steps(found[k], log_prob, sequence.shape) for k in function.names}
            agree = [
                {k: jnp.allclose(v, each[k][pick], 1e-9, 1e-11, True) for k, v in exact.items()}
                for each in both
            ]
            rest = jnp.array([log_prob(found[name]).sum() for name in outside])
            return *agree, rest, jnp.isnan(jnp.array(list(exact.values()))).any()

        return jax.lax.map(agreement, sequences)

    points = list(islice(random_points(bound, rng, 1.0), _TEST_POINTS))
    with runtime.precision():
        program = runtime.compiled_by_content(compared, points[0], given.traced, quick=True)
        for point in points:  # NaNs would agree whatever they depended on.
            constant, pairs, rest, has_nan = jax.device_get(program(point, given.traced))
            if not has_nan.any():
                break
    if not all(each.all() for each in pairs.values()):
        raise ValueError("a step depends on other states")
    if not all(close(rest[0], each) for each in rest):
        raise ValueError("a site outside the scan, or a continuous latent, depends on it")
    lagged = {name for name, each in constant.items() if not each.all()}
    return replace(function, lagged=frozenset({*lagged, *function.states}))


def with_fitting_carries(function: Callable) -> Callable:
    """For a `scan` whose start has another shape or type than its later carries. NumPyro allows
    that where it enumerates, and a start in 32 bits meets it in 64."""

    def fitted(step: Callable, start: Any, first: Any) -> Any:
        later = _next_carry(step, start, first)
        return jax.tree.map(lambda a, b: jnp.broadcast_to(a, b.shape).astype(b.dtype), start, later)

    return edit_scan_start(function, fitted)


def _steps(site: Site, of: Callable, shape: tuple[int, ...]) -> jax.Array:
    """Something of a site's entries, summed within each step of each series."""
    (count, *series), is_inside = shape, is_in_control_flow(site)
    values = of(site) if is_inside else of(site)[None]
    aligned = [1] * values.ndim + series
    inner = tuple(axis for axis in range(1 - values.ndim, 0) if aligned[axis] == 1)
    sums = values.sum(inner).reshape(len(values), *series)
    return jnp.pad(sums, [(1, 0) if is_inside else (0, count - 1), *[(0, 0)] * len(series)])


def _next_carry(step: Callable, carry: Any, given: Any) -> Any:
    """Its shapes and types."""
    with handlers.block():
        return jax.eval_shape(lambda: handlers.seed(step, 0)(carry, given)[0])


def _cut(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(array[tuple(map(slice, shape[len(shape) - array.ndim :]))], shape)


def _is_unmasked(site: Site) -> jax.Array:
    return jnp.broadcast_to(mask_of(site["fn"]), jnp.shape(log_prob(site)))
