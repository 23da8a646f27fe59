"""Discrete latents, summed out within each unit, so that its count multiplies the sum.

As in NumPyro's parallel enumeration, each such site takes all its values at once, along an axis of
its own to the left of the plates. The terms are then reduced by plated variable elimination
(Obermeyer and others, 2019), but only down to the plates that all of a term's latents share.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from bagjax.common.checks import Unsupported, listing
from bagjax.models.numpyro.binding import BoundModel, mask_of
from bagjax.models.numpyro.inputs import Inputs
from bagjax.models.numpyro.pointwise.terms import Merged, Site, emit_terms, log_prob
from bagjax.models.numpyro.rows import Choice
from bagjax.models.numpyro.sites import layers, prior_of


class _Variable(NamedTuple):
    name: str
    axis: int  #: Negative, like the plates' `dim`.
    plates: frozenset[Any]


class _Term(NamedTuple):
    values: jax.Array
    variables: frozenset[_Variable]
    observed: tuple[str, ...] = ()
    unmasked: Any = False
    plates: frozenset[Any] = frozenset()


@dataclass(frozen=True, eq=False)
class SummedOut(Merged):
    depth: int  #: The most axes that a log-probability has in an ordinary run.
    #: The deterministic sites that are made from discrete latents, and so have no one value.
    unknown: frozenset[str]
    is_masked: bool

    def __call__(self, **data: Any) -> None:
        with _Enumerator(self.depth, self.unknown) as run:
            self.inner(**data)
        terms = run.terms
        for variable in sorted(run.variables, key=lambda each: (-len(each.plates), -each.axis)):
            own = [term for term in terms if variable in term.variables]
            terms = [term for term in terms if variable not in term.variables]
            terms.append(self._without(variable, own, run.masks.get(variable.name, True)))
        for values, _, observed, unmasked, plates in (term for term in terms if term.observed):
            shape = values.shape[min(plate.dim for plate in plates) :]
            mask = (
                jnp.broadcast_to(unmasked, values.shape).reshape(shape) if self.is_masked else None
            )
            emit_terms(observed, values.reshape(shape), mask, sorted(plates))

    def _without(self, variable: _Variable, terms: list[_Term], mask: Any) -> _Term:
        others = frozenset().union(*(term.variables for term in terms)) - {variable}
        if any(not each.plates <= variable.plates for each in others):
            raise ValueError("its plates cross another discrete site's")
        kept = {plate.dim for plate in variable.plates}
        inner = tuple(axis for axis in range(-self.depth, 0) if axis not in kept)
        joint = reduce(jnp.add, (term.values.sum(inner, keepdims=True) for term in terms))
        masks = (jnp.broadcast_to(term.unmasked, term.values.shape) for term in terms)
        unmasked = reduce(jnp.logical_or, (each.any(inner, keepdims=True) for each in masks))
        unmasked = unmasked.any(variable.axis, keepdims=True)
        # Where all its terms are masked, the sum would merely count its states.
        states = (
            0 if mask is True else jnp.where(mask | unmasked, 0, np.log(joint.shape[variable.axis]))
        )
        return _Term(
            jax.nn.logsumexp(joint, variable.axis, keepdims=True) - states,
            others,
            tuple(name for term in terms for name in term.observed),
            unmasked,
            variable.plates,
        )


@dataclass(eq=False)
class _Enumerator(Messenger):
    """Hides the sites whose terms vary with the discrete latents, and collects those terms."""

    depth: int
    unknown: frozenset[str]
    variables: list[_Variable] = field(default_factory=list)
    terms: list[_Term] = field(default_factory=list)
    masks: dict[str, jax.Array] = field(default_factory=dict)  #: Of the masked variables.
    #: By continuous latent, the prior that a stand-in has replaced.
    _priors: dict[str, dist.Distribution] = field(default_factory=dict)

    def __enter__(self) -> "_Enumerator":
        super().__enter__()
        return self

    def process_message(self, site: Site) -> None:
        if site["type"] == "deterministic" and site["name"] in self.unknown:
            site["stop"] = True
        if site["type"] != "sample":
            return
        prior = site["fn"]
        if site["is_observed"]:
            if max(len(prior.batch_shape), jnp.ndim(site["value"]) - prior.event_dim) > self.depth:
                self._add(log_prob(site), observed=(site["name"],), unmasked=mask_of(prior))
                site["stop"] = True
        elif prior.support.is_discrete:
            self._enumerate(site)
        elif len(prior.batch_shape) > self.depth:
            self._priors[site["name"]], site["fn"] = prior, _stand_in(site)

    def postprocess_message(self, site: Site) -> None:
        if site["type"] == "sample" and (prior := self._priors.get(site["name"])):
            values = log_prob(site | {"fn": prior}) - log_prob(site)
            self._add(values, observed=(prior_of(site["name"]),))

    def _enumerate(self, site: Site) -> None:
        states = site["fn"].enumerate_support(expand=False).reshape(-1)
        axis = -1 - self.depth - len(self.variables)
        self.variables.append(_Variable(site["name"], axis, frozenset(site["cond_indep_stack"])))
        site.update(value=states.reshape(-1, *[1] * (-1 - axis)), stop=True)
        if any(isinstance(layer, dist.MaskedDistribution) for layer in layers(site["fn"])):
            self.masks[site["name"]] = mask_of(site["fn"])
        self._add(log_prob(site), self.variables[-1])

    def _add(self, values: jax.Array, *own: _Variable, **more: Any) -> None:
        varying = (v for v in self.variables if values.ndim >= -v.axis and values.shape[v.axis] > 1)
        self.terms.append(_Term(values, frozenset([*varying, *own]), **more))


def summed_out(model: BoundModel, _: Inputs, __: Choice) -> Callable | None:
    sites = model.sites
    if not (discrete := {name for name, site in sites.latent.items() if site.is_discrete}):
        return None
    shapes = [*(sites.reported[name] for name in sites.latent), *map(sites.shape, sites.observed)]
    unknown = frozenset(name for name in sites.computed if sites.parents[name] & discrete)
    is_masked = any(site.is_masked for site in sites.observed.values())
    function = SummedOut(model.function, max(map(len, shapes)), unknown, is_masked)
    try:
        BoundModel.of(function, model.traced, model.constant)
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(
            f"Discrete site {listing(sorted(discrete))} cannot be enumerated ({error}). What "
            "depends on it must lie in its plate, and broadcast over its states. For a state that "
            "a group shares, give the data a row for each group, with an inner plate and a mask."
        ) from error
    return function


def _stand_in(site: Site) -> dist.Distribution:
    """A proper prior that is free of the discrete latents, which the unit's term then undoes."""
    prior, plates = site["fn"], site["cond_indep_stack"]
    batch = prior.batch_shape[len(prior.batch_shape) + min((p.dim for p in plates), default=0) :]
    transform = dist.biject_to(prior.support)
    free = transform.inverse_shape(batch + prior.event_shape)
    base = dist.Normal().expand(free).to_event(len(free) - len(batch))
    return dist.TransformedDistribution(base, transform)
