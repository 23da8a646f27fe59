"""What the rewrites share: taking sites out of a run, and putting terms in their place."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer import init_to_feasible

from bagjax._compat import runtime
from bagjax.core.problem import Arrays
from bagjax.inference.density import DeviceArrays
from bagjax.models.numpyro.binding import BoundModel
from bagjax.models.numpyro.sites import emit, merged_name

Site = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Merged:
    """A model whose observed sites have become factors, from which nothing can be drawn."""

    inner: Callable[..., object]

    def __call__(self, **data: Any) -> None:
        raise NotImplementedError


def rewrite_in[Kind](function: Callable[..., object], kind: type[Kind]) -> Kind | None:
    """The rewrite of this kind, among those that have merged a model's sites."""
    if isinstance(function, kind):
        return function
    return rewrite_in(function.inner, kind) if isinstance(function, Merged) else None


def supports(model: BoundModel, names: Collection[str]) -> Arrays:
    """The values that these discrete sites can take, on the whole data."""
    feasible = handlers.substitute(handlers.seed(model.run, 0), substitute_fn=init_to_feasible)

    def listed(arrays: DeviceArrays) -> DeviceArrays:
        trace = handlers.trace(feasible).get_trace(arrays)
        return {k: jnp.ravel(trace[k]["fn"].enumerate_support(expand=False)) for k in names}

    with runtime.precision():
        try:
            program = runtime.compiled_by_content(listed, model.traced, quick=True)
        except (NotImplementedError, jax.errors.JAXTypeError):  # Bounds that the data give.
            with runtime.TRACING:
                return dict(jax.device_get(listed(jax.device_put(model.traced))))
        return dict(jax.device_get(program(model.traced)))


def run_hiding(function: Callable, data: dict[str, Any], names: Collection[str]) -> dict[str, Site]:
    """Run a model, whose sites of these names no outer handler sees, and return its trace."""
    with handlers.block(hide_fn=lambda site: site["type"] != "plate" and site.get("name") in names):
        return dict(handlers.trace(function).get_trace(**data))


def run_apart(function: Callable, data: dict[str, Any], values: dict[str, Any]) -> dict[str, Site]:
    """Run a model at these values of its latents, out of sight of all outer handlers."""
    with handlers.block():
        model = handlers.substitute(handlers.seed(function, 0), values)
        return dict(handlers.trace(model).get_trace(**data))


def latent_values(trace: dict[str, Site]) -> dict[str, Any]:
    return {
        k: v["value"] for k, v in trace.items() if v["type"] == "sample" and not v["is_observed"]
    }


def log_prob(site: Site) -> jax.Array:
    found = site["fn"].log_prob(site["value"])
    return found if site["scale"] is None else site["scale"] * found


def emit_terms(
    names: Collection[str], terms: jax.Array, unmasked: Any = None, plates: Sequence[Any] = ()
) -> None:
    """A factor in place of these sites."""
    factor = dist.Unit(terms) if unmasked is None else dist.Unit(terms).mask(unmasked)
    emit(merged_name(names), factor, jnp.zeros((*terms.shape, 0)), plates)
