"""A site for each row, made in a Python loop: "y_0", "y_1" and so on become one site, "y_*"."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from numpyro import handlers
from numpyro.primitives import CondIndepStackFrame

from bagjax._compat.numpyro_internals import promote_batch_shape
from bagjax.common.checks import Unsupported
from bagjax.models.numpyro.binding import BoundModel, mask_of
from bagjax.models.numpyro.inputs import Inputs
from bagjax.models.numpyro.pointwise.terms import (
    Site,
    emit_terms,
    latent_values,
    log_prob,
    run_apart,
)
from bagjax.models.numpyro.rows import Choice, candidates
from bagjax.models.numpyro.sites import emit, families, family_of


@dataclass(frozen=True, eq=False)
class _Stacked:
    inner: Callable[..., object]
    stacks: frozenset[str]  #: The names of the families, latent or not.

    def __call__(self, **data: Any) -> None:
        values: dict[str, Any] = {}

        def is_member(site: Site) -> bool:
            name = site.get("name", "")
            return site["type"] != "plate" and family_of(name) in self.stacks - {name}

        def value(site: Site) -> jax.Array | None:
            if not is_member(site) or site["type"] != "sample" or site["is_observed"]:
                return None
            if site["name"] not in values:  # A run that looks ahead shows all the family's priors.
                ahead = run_apart(self.inner, data, latent_values(trace) | values)
                members = families(ahead)[name := family_of(site["name"])]
                drawn = _emit_stack(name, [ahead[each] for each in members])
                values.update(zip(members, jnp.unstack(drawn), strict=True))
            return values[site["name"]]

        with handlers.block(hide_fn=is_member), handlers.trace() as trace:
            handlers.substitute(self.inner, substitute_fn=value)(**data)
        for name, members in families(trace).items():
            if name in self.stacks and members[0] not in values:
                _emit_stack(name, [trace[each] for each in members])


def stacked(model: BoundModel, inputs: Inputs, choice: Choice) -> Callable | None:
    sites, lengths = model.sites, {shape[0] for shape in inputs.shapes.values()}
    counts, stacks = set(), set()
    for name, members in families(candidates(sites.observed, choice)).items():
        first = sites.observed[members[0]]
        is_row = not first.shape or (len(members) in lengths and len(members) > max(first.shape))
        if is_row and len(members) > 2 and (first.reads or not model.traced) and not first.restates:
            counts.add(len(members))
            stacks.add(name)
    for name, members in families(sites.reported).items():
        if len(members) in counts:
            stacks.add(name)
            order = list(sites.reported)
            earlier = set(map(family_of, order[: order.index(members[0])]))
            parents = {family_of(k) for each in members for k in sites.parents[each]}
            if members[0] in sites.latent and parents - earlier:
                raise Unsupported(
                    f"The latent sites {name!r} tie the rows together, as a state-space model "
                    "does, so a row cannot be copied. Integrate them out, and pass block_length=."
                )
    return _Stacked(model.function, frozenset(stacks)) if stacks else None


def _emit_stack(name: str, members: list[Site]) -> Any:
    def stack(*leaves: jax.Array) -> jax.Array:
        return jnp.stack(jnp.broadcast_arrays(*leaves))

    first = members[0]
    if first["type"] == "deterministic":
        return numpyro.deterministic(name, stack(*(each["value"] for each in members)))
    parts = [(each["fn"], each["scale"]) for each in members]
    shape = jnp.shape(log_prob(first))
    plates = [CondIndepStackFrame("(loop)", -1 - len(shape), len(members))]
    is_alike = len(set(map(jax.tree.structure, parts))) == 1 and first["fn"].batch_shape == shape
    if is_alike or not first["is_observed"]:
        prior, scale = jax.tree.map(stack, *parts)
        scale = None if scale is None else scale.reshape(-1, *[1] * len(shape))
        value = stack(*(each["value"] for each in members)) if first["is_observed"] else None
        return emit(name, promote_batch_shape(prior), value, plates, scale)
    terms = jnp.stack([log_prob(each).sum() for each in members])
    unmasked = jnp.stack([mask_of(each["fn"]).any() for each in members])
    return emit_terms([name], terms, unmasked, [plates[0]._replace(dim=-1)])
