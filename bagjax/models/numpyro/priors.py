"""Whether a model's evidence means anything: its prior must integrate to 1, and its modes be found.

NumPyro's own distributions are trusted. Flat, masked and scaled priors are refused, and so are
penalties. A custom scalar density, or one whose support was narrowed, is integrated by the
trapezoid rule at one value of the other parameters. A custom multivariate one is only noted.

A mixture of K exchangeable components has K! equal modes. A chain stays in one, so bridge sampling
would find 1 / K! of the evidence. Such a model is refused if swapping two components leaves its
prior and likelihood unchanged. These checks are bagjax's own, and can miss other symmetries.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations, islice

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import Distribution, biject_to, constraints

from bagjax._compat import runtime
from bagjax.common.checks import Unsupported, listing
from bagjax.core.problem import Arrays
from bagjax.inference.density import DeviceArrays
from bagjax.models.numpyro.binding import close
from bagjax.models.numpyro.sites import is_prior, layers
from bagjax.models.numpyro.weighted_model import WeightedModel
from bagjax.models.templates import Built

_WHY = "The evidence would then be off by an unknown factor."
#: Offsets from a density's peak, from 1e-8 to 1e9, each 1% farther than the last.
_OFFSETS = 1e-6 * np.sinh(np.linspace(-35, 35, 7001))
_MOST_COMPONENTS, _MOST_SWAPS, _MOST_INTEGRALS = 50, 1000, 2000


def check_prior(model: WeightedModel, prior_sites: Sequence[str] | None) -> list[str]:
    """Refuse a prior that is improper or unnormalised. Returns the sites that were not checked."""
    for name, site in model.sites.observed.items():
        named = name == prior_sites or name in (prior_sites or ())
        held = name not in model.rows.sites and (site.is_factor or named or not site.observes)
        is_penalty = site.is_factor and model.traced and not site.reads
        if (held or is_penalty) and not is_prior(name):
            raise Unsupported(
                f"Site {name!r} is a penalty or a soft constraint, which leaves the prior "
                f"unnormalised. {_WHY} Build it into the distribution of a latent site."
            )
    unchecked: list[str] = []

    def measure(point: DeviceArrays, arrays: DeviceArrays) -> dict[tuple[str, str], ArrayLike]:
        trace = model.trace_at(point, arrays)
        found: dict[tuple[str, str], ArrayLike] = {}
        for name, site in () if isinstance(model.function, Built) else model.sites.observed.items():
            distribution = trace[name]["fn"]
            if not all(map(_is_numpyros, layers(distribution))):
                plain = not (site.is_discrete or site.is_multivariate or site.is_masked)
                if plain and np.prod(site.shape) <= _MOST_INTEGRALS:
                    found["mass", name] = _mass(distribution)
                else:
                    unchecked.append(name)
        for name in model.sites.latent:
            distribution, scale = trace[name]["fn"], trace[name]["scale"]
            _refuse_flat(name, distribution)
            if scale is not None:
                found["scale", name] = jnp.asarray(scale, float)
            while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
                distribution = distribution.base_dist
            doubtful = [d for d in layers(distribution) if not _is_numpyros(d) or _is_narrowed(d)]
            if doubtful and not (distribution.event_shape or distribution.support.event_dim):
                found["mass", name] = _mass(distribution)
            elif any(map(_is_narrowed, doubtful)):
                found["mass", name] = jnp.nan
            elif any(not _is_numpyros(layer) for layer in doubtful):
                unchecked.append(name)
        return found

    arguments, found = (model.point, model.traced), {}
    with runtime.TRACING, runtime.precision():
        if jax.eval_shape(measure, *arguments):  # Most models leave nothing to compute.
            program = runtime.compiled_by_content(measure, *arguments, quick=True)
            found = jax.device_get(program(*arguments))
    for (kind, name), value in found.items():
        if kind == "scale" and (value != 1).any():
            raise Unsupported(
                f"Latent site {name!r} is scaled, which leaves its prior unnormalised. {_WHY} "
                "Apply handlers.scale to observed sites only."
            )
        if kind == "mass" and not (np.abs(value - 1) < 0.02).all():
            raise Unsupported(
                f"The density of site {name!r} does not integrate to 1. {_WHY} Use "
                "a normalised distribution, such as a truncated or folded one."
            )
    return list(dict.fromkeys(unchecked))


def refuse_interchangeable_components(model: WeightedModel) -> None:
    if not model.may_be_mixture:
        return
    sites = model.sites
    values = {k: v for k, v in model.evaluate(model.point).values.items() if k in sites.latent}

    def log_probs(values: DeviceArrays, arrays: DeviceArrays) -> DeviceArrays:
        at_values = handlers.substitute(handlers.seed(model.run, 0), values)
        trace = handlers.trace(at_values).get_trace(arrays)
        return {
            name: jnp.sum(trace[name]["fn"].log_prob(trace[name]["value"]))
            for name in [*sites.latent, *sites.observed]
        }

    def density(values: Arrays) -> np.ndarray:
        """The log prior and the log likelihood."""
        with runtime.precision():
            found = jax.device_get(program(values, model.traced))
        return np.array([sum(found[k] for k in part) for part in (sites.latent, sites.observed)])

    with runtime.precision():
        program = runtime.compiled_by_content(log_probs, values, model.traced, quick=True)
    before = density(values)
    pairs = [
        (a, b)
        for a, b in islice(combinations(values, 2), _MOST_SWAPS)
        if values[a].shape == values[b].shape
        and close(before[0], density(values | {a: values[b], b: values[a]})[0])
    ]
    # Two components' weights are often written as w and 1 - w.
    shares = [{}, *({k: 1 - v} for k, v in values.items() if not v.shape and 0 < v < 1)]
    for swap in islice(_swaps(values, pairs), _MOST_SWAPS):
        if any(close(before, density(values | swap | share)) for share in shares):
            raise Unsupported(
                f"The components in site {listing(swap)} can swap places. A chain keeps "
                "to one order, and would find only that order's share of the evidence. Give "
                "them a prior that orders them, such as one on the first and on positive gaps."
            )


def _swaps(values: Arrays, pairs: list[tuple[str, str]]) -> Iterator[Arrays]:
    """Ways that two components might change places: as entries of sites, as sites, or both."""
    entries: list[Arrays] = [{}]
    for length in {n for each in values.values() for n in each.shape if 1 < n <= _MOST_COMPONENTS}:
        order = np.r_[1, 0, 2:length]
        holders = {name: each for name, each in values.items() if length in each.shape}
        entries.append({k: v.take(order, v.shape.index(length)) for k, v in holders.items()})
    for count in range(min(len(pairs), 4) + 1):
        for chosen in combinations(pairs, count):
            moved = {new: values[old] for pair in chosen for new, old in (pair, pair[::-1])}
            if len(moved) == 2 * count:
                yield from filter(None, (each | moved for each in entries))


def _refuse_flat(name: str, distribution: Distribution) -> None:
    for layer in layers(distribution):
        if isinstance(layer, dist.ImproperUniform | dist.MaskedDistribution):
            cause = "ImproperUniform" if isinstance(layer, dist.ImproperUniform) else "a mask"
            raise Unsupported(
                f"The prior of site {name!r} is improper: it is made flat by {cause}. {_WHY} Give "
                "it a proper prior, no wider than you believe, since the evidence depends on it."
            )


def _is_numpyros(layer: Distribution) -> bool:
    return type(layer).__module__.startswith("numpyro.")


def _is_narrowed(layer: Distribution) -> bool:
    """Whether part of a distribution's support was taken away, with nothing to make up for it."""
    own = getattr(type(layer), "support", None)
    fixed = isinstance(own, constraints.Constraint) and not constraints.is_dependent(own)
    return fixed and vars(layer).get("support", own) is not own


def _mass(distribution: Distribution) -> jax.Array:
    """The integral of each of a batch of scalar densities, on a grid that closes in on its peak."""
    transform = biject_to(distribution.support)
    offsets = _OFFSETS.reshape(-1, *[1] * len(distribution.batch_shape))
    peak = jnp.zeros(distribution.batch_shape)
    for _ in range(3):
        grid = peak + offsets
        value = transform(grid)
        logs = distribution.log_prob(value) + transform.log_abs_det_jacobian(grid, value)
        logs = jnp.where(jnp.isfinite(logs), logs, -jnp.inf)
        peak = jnp.take_along_axis(grid, logs.argmax(0, keepdims=True), 0)[0]
    return jnp.trapezoid(jnp.exp(logs), grid, axis=0)
