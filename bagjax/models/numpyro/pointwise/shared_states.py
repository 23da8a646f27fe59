"""Discrete latents that all the rows share, such as a change point.

With counts w, the likelihood is the sum over states s of p(s) exp(sum_n w_n t_n(s)), which is no
sum over rows. So this is the one kind of model that is told its counts, and then one factor holds
it all. Without them, each row's term is the log of its mean density over the states. The tests of
`weighting` then see an ordinary model, with every state in it.

The state itself is drawn from its conditional posterior, by inverting that at a spare latent.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import CondIndepStackFrame

from bagjax._compat import runtime
from bagjax._compat.tracing import is_traced
from bagjax.common.checks import Unsupported, listing
from bagjax.core.problem import Arrays
from bagjax.inference.density import DeviceArrays
from bagjax.models.numpyro.binding import BoundModel, finite_points, mask_of, random_points
from bagjax.models.numpyro.inputs import Inputs
from bagjax.models.numpyro.pointwise.terms import (
    Merged,
    Site,
    emit_terms,
    latent_values,
    log_prob,
    rewrite_in,
    run_apart,
    run_hiding,
    supports,
)
from bagjax.models.numpyro.rows import Choice, find_rows
from bagjax.models.numpyro.sites import Axes, prior_of

#: The keyword that gives the model each row's count, and the latent site that picks the state.
COUNTS, PICK = "(counts)", "(pick of a state)"
_STATE = "(state)"
_MOST_STATES, _MOST_TERMS = 2**14, 2**26


@dataclass(frozen=True, eq=False)
class _InOneState(Merged):
    """What the other rewrites work on. Its state is the usual one, unless it is given another."""

    states: Arrays  #: By site, its value in each joint state.
    dependents: frozenset[str]  #: The latent and deterministic sites that are made from those.
    usual: int = -1  #: The number of a state that is possible.

    def __call__(self, **data: Any) -> None:
        state = data.pop(_STATE, None) or {k: each[self.usual] for k, each in self.states.items()}
        values = {name: jnp.asarray(each) for name, each in state.items()}
        trace = run_hiding(handlers.substitute(self.inner, values), data, values)
        # A replicate's own bounds, such as its last year, may leave some states out.
        sites = (trace[name] for name in values)
        priors = (jnp.where(k["fn"].support(k["value"]), log_prob(k), -jnp.inf) for k in sites)
        numpyro.factor(self.prior, sum(each.sum() for each in priors))

    @property
    def prior(self) -> str:
        return prior_of(", ".join(self.states))


@dataclass(frozen=True, eq=False)
class OverStates(Merged):
    given: _InOneState
    rows: Axes
    computed: tuple[str, ...]  #: The deterministic sites that vary with the state.
    plate: str | None

    def __call__(self, **data: Any) -> None:
        counts, given, computed = data.pop(COUNTS, None), self.given, self.computed
        usual = run_hiding(self.inner, data, {*self.rows, given.prior, *computed})
        values = latent_values(usual)
        table, prior, rest = jax.vmap(lambda state: self.terms(data, values, state))(given.states)
        joint = prior + rest - rest[given.usual]  # Those sites have been seen in the usual state.

        if counts is None:
            terms = jax.nn.logsumexp(table, 0) - math.log(len(table))
            # A prior sums to 1 whatever data it reads. With uneven weights, the tests see those.
            uneven = np.random.default_rng(0).random(len(table))
            total = jax.nn.logsumexp(joint + uneven)
        else:
            terms = jnp.zeros(table.shape[1])
            joint += (jnp.where(counts > 0, table, 0) * counts).sum(1)
            total = jax.nn.logsumexp(joint)
        masks = [
            _by_row(jnp.broadcast_to(mask_of(usual[k]["fn"]), log_prob(usual[k]).shape), axis)
            for k, axis in self.rows.items()
        ]
        plates = [CondIndepStackFrame(self.plate, -1, len(terms))] if self.plate else []
        emit_terms(self.rows, terms, jnp.any(jnp.array(masks), 0), plates)
        numpyro.factor(given.prior, total)

        chances = jnp.cumsum(jax.nn.softmax(jax.lax.stop_gradient(joint)))
        quantile = jax.scipy.special.ndtr(numpyro.sample(PICK, dist.Normal()))
        number = jnp.sum(chances < quantile * chances[-1])
        state = {name: jnp.asarray(each)[number] for name, each in given.states.items()}
        drawn = run_apart(self.inner, data | {_STATE: state}, values) if computed else {}
        for name, value in (state | {k: drawn[k]["value"] for k in computed}).items():
            numpyro.deterministic(name, value)

    @property
    def terms_per_row(self) -> int:
        return len(next(iter(self.given.states.values())))

    def conditional(self, **data: Any) -> None:
        """The model, with the states as sites for a handler to set."""
        state = {
            name: numpyro.sample(name, dist.Bernoulli(0.5).expand(each.shape[1:]).mask(False))
            for name, each in self.given.states.items()
        }
        run_hiding(self.inner, data | {_STATE: state}, [self.given.prior])

    def terms(self, data: dict, values: dict, state: dict) -> tuple[jax.Array, ...]:
        """In one state: each row's log density, its own, and all else that may vary with it."""
        trace = run_apart(self.inner, data | {_STATE: state}, values)
        by_row = [_by_row(log_prob(trace[name]), axis) for name, axis in self.rows.items()]
        others = [
            site
            for name, site in trace.items()
            if site["type"] == "sample" and name not in {*self.rows, self.given.prior}
            if site["is_observed"] or name in self.given.dependents
        ]
        for site in others:
            _refuse_varying_support(site)
        rest = jnp.array([log_prob(site).sum() for site in others]).sum()
        return jnp.array(by_row).sum(0), log_prob(trace[self.given.prior]), rest

    def refuse_further_states(self, model: BoundModel) -> None:
        """For the model on another number of rows."""
        listed = self.given.states
        written = replace(model, function=self.given.inner, _cache=[])
        for name, values in supports(written, listed).items():
            if not np.isin(values, listed[name]).all():
                raise Unsupported(
                    f"Discrete site {name!r} has more states in bootstrap data sets of this size. "
                    "Give its bounds as constants, and not from the number of rows."
                )


def in_one_state(model: BoundModel, inputs: Inputs, _: Choice) -> Callable | None:
    sites = model.sites
    plates = {plate for site in sites.observed.values() for plate in site.plates}
    names = [
        name
        for name, site in sites.latent.items()
        if site.is_discrete and not (site.is_in_control_flow or plates & site.plates)
        if not (site.plates and inputs.longest in site.shape)
    ]
    if not names:
        return None
    support = supports(model, names)
    entries = [support[name] for name in names for _ in range(sites.latent[name].size)]
    count, rows = math.prod(map(len, entries)), sites.num_values(sites.observed)
    if any(sites.latent[name].indexed_by for name in names):
        raise _of_each_group(names)
    if count > _MOST_STATES or count * rows > _MOST_TERMS:
        raise Unsupported(
            f"Discrete site {listing(names)} is shared by all the rows, and has too many joint "
            f"states to sum over: the limits are {_MOST_STATES:,}, and {_MOST_TERMS:,} with the "
            "rows multiplied in. If each row has its own, put it in the rows' plate. In place of "
            "an indicator for each coefficient, use bagjax.select or a horseshoe prior."
        )
    columns = (each.ravel() for each in np.meshgrid(*entries, indexing="ij"))
    states = {
        name: np.stack([next(columns) for _ in range(site.size)], 1).reshape(-1, *site.shape)
        for name, site in ((name, sites.latent[name]) for name in names)
    }
    dependents = frozenset(name for name in sites.reported if sites.parents[name] & states.keys())
    function = _InOneState(model.function, states, dependents)
    return replace(function, usual=_last_possible(function, model))


def _last_possible(function: _InOneState, model: BoundModel) -> int:
    def totals(point: DeviceArrays, arrays: DeviceArrays) -> jax.Array:
        values = latent_values(model.trace_at(point, arrays))

        def total(state: dict) -> jax.Array:
            trace = run_apart(function, model.constant | arrays | {_STATE: state}, values)
            sites = (site for site in trace.values() if site["type"] == "sample")
            return jnp.array([log_prob(site).sum() for site in sites]).sum()

        return jax.vmap(total)(function.states)

    point = next(random_points(model, np.random.default_rng(0), 0.3))
    point = {k: v for k, v in point.items() if not model.sites.latent[k].is_discrete}
    with runtime.precision():
        program = runtime.compiled_by_content(totals, point, model.traced, quick=True)
        return -1 - int(np.argmax(np.isfinite(program(point, model.traced))[::-1]))


def over_states(model: BoundModel, _: Inputs, choice: Choice) -> Callable | None:
    if not (given := rewrite_in(model.function, _InOneState)):
        return None
    rows = find_rows(model.sites, choice).sites
    computed = tuple(name for name in model.sites.computed if name in given.dependents)
    function = OverStates(model.function, given, rows, computed, choice.plate)
    _refuse_states_of_groups(function, model)
    return function


def _refuse_states_of_groups(function: OverStates, model: BoundModel) -> None:
    """Entries that divide the rows among them, however they are looked up, are group effects."""
    states = function.given.states
    entries = np.hstack([each.reshape(len(each), -1) for each in states.values()]).T
    if len(entries) < 3:
        return

    def table(point: DeviceArrays, arrays: DeviceArrays) -> jax.Array:
        values, data = latent_values(model.trace_at(point, arrays)), model.constant | arrays
        return jax.vmap(lambda state: function.terms(data, values, state)[0])(states)

    arguments = finite_points(model, np.random.default_rng(0), [0.3])[0], model.traced
    with runtime.precision():
        found = np.asarray(runtime.compiled_by_content(table, *arguments, quick=True)(*arguments))
    found = found.reshape(*(len(set(each)) for each in entries), -1)
    axes = tuple(range(len(entries)))
    reached = np.array([~np.isclose(found, found.take([0], k)).all(axes) for k in axes])
    if (reached & (reached.sum(0) == 1)).any(1).sum() > 2 and reached.sum(0).max() == 1:
        raise _of_each_group(list(states))


def _of_each_group(names: list[str]) -> Unsupported:
    return Unsupported(
        f"Discrete site {listing(names)} has a state for each group of rows, outside their plate, "
        "which NumPyro cannot enumerate either. Give the data a row for each group, with an inner "
        "plate and a mask."
    )


def _refuse_varying_support(site: Site) -> None:
    if not site["is_observed"] and any(map(is_traced, jax.tree.leaves(site["fn"].support))):
        raise Unsupported(
            f"The bounds of site {site['name']!r} may vary with a discrete site. Draw it between "
            "fixed bounds, and then shift and scale it."
        )


def _by_row(values: jax.Array, axis: int) -> jax.Array:
    return values.sum(tuple(other for other in range(values.ndim) if other != axis))
