"""A model, or any function of its sites, run forwards at each of many draws."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro import handlers
from numpyro.distributions import Distribution, biject_to

from bagjax._compat import runtime
from bagjax.core.problem import Arrays
from bagjax.inference.density import DeviceArrays
from bagjax.models.numpyro.binding import BoundModel
from bagjax.models.numpyro.sites import EditSamples, location_scale
from bagjax.models.numpyro.weighted_model import WeightedModel

VALUES_AT_ONCE = 2**22
_PRIOR_DRAWS = 4000


def forward_trace(
    model: BoundModel,
    arrays: DeviceArrays,
    values: DeviceArrays,
    seed: int,
    number: jax.Array,
    redrawn: Collection[str] = (),
    by_row: Collection[str] = (),
    block: jax.Array | int = 0,
    centred: Collection[str] = (),
) -> dict[str, dict[str, Any]]:
    """Run the model at a draw. Latents not in `values`, and the `redrawn` sites, are simulated.

    So are any levels that a site has beyond those in `values`. Sites in `by_row` get other noise in
    each `block` of rows, and `centred` ones stand at the centre of their priors.
    """
    # JAX can draw from a Poisson with this generator alone.
    key = jax.random.fold_in(jax.random.key(seed % 2**63, impl="threefry2x32"), number)

    def fitted(site: dict[str, Any]) -> jax.Array | None:
        if site["type"] != "sample" or (name := site["name"]) not in model.sites.latent:
            return None
        shape = model.sites.reported[name]
        if name in centred:
            return jnp.broadcast_to(_centre(site["fn"]), shape)
        if name in values and math.prod(shape) > values[name].size:
            own = jax.random.fold_in(key, list(model.sites.latent).index(name) + 2**16)
            drawn = site["fn"].sample(own, site["kwargs"].get("sample_shape") or ())
            return lax.dynamic_update_slice(drawn, values[name], [0] * len(shape))
        if name in values:
            return (
                values[name].astype(int) if model.sites.latent[name].is_discrete else values[name]
            )
        is_flat = model.sites.latent[name].is_flat
        return jnp.full(site["fn"].shape(), jnp.nan) if is_flat else None

    def redraw(site: dict[str, Any]) -> None:
        # A value for each observation, even where they have one distribution.
        if site["name"] in redrawn:
            shape = model.sites.observed[site["name"]].shape
            site.update(fn=site["fn"].expand(shape), value=None, is_observed=False)
            site["kwargs"] = {"rng_key": None, "sample_shape": ()}

    def rekey(site: dict[str, Any]) -> None:
        # Blocks of rows share their groups' effects, but not their noise.
        if site["name"] in by_row and site["value"] is None:
            site["kwargs"]["rng_key"] = jax.random.fold_in(site["kwargs"]["rng_key"], block)

    unseeded = EditSamples(handlers.substitute(model.run, substitute_fn=fitted), redraw)
    return dict(handlers.trace(EditSamples(handlers.seed(unseeded, key), rekey)).get_trace(arrays))


def _centre(prior: Distribution) -> jax.Array:
    """Its location, so that an effect adds nothing on its own scale; or else its mean."""
    (location, scale, _), constrained = location_scale(prior), biject_to(prior.support)
    origin = jnp.zeros(constrained.inverse_shape(prior.shape()))
    if scale is not None:
        return constrained(origin + location)
    try:
        return jnp.where(jnp.isfinite(prior.mean), prior.mean, constrained(origin))
    except NotImplementedError:
        return constrained(origin)


class OverDraws:
    """`function(*shared, number, draw)` for each draw, compiled once and run in batches."""

    def __init__(self, function: Callable[..., Any], size: int) -> None:
        self.function, self.size = function, size
        self.program: Callable | None = None

    def __call__(self, draws: Arrays, numbers: np.ndarray, *shared: object) -> Iterator[Any]:
        """`numbers` has one for each draw, to make its random numbers its own."""
        count = len(numbers)
        batch = min(count, max(VALUES_AT_ONCE // max(self.size, 1), 1))
        for start in range(0, count, batch):
            which = np.arange(start, start + batch).clip(max=count - 1)
            values = {k: v[which].astype(_wide(v), copy=False) for k, v in draws.items()}
            arguments = (*shared, numbers[which], values)
            with runtime.precision():
                if self.program is None:
                    mapped = jax.vmap(self.function, (*[None] * len(shared), 0, 0))
                    self.program = runtime.compiled_by_content(mapped, *arguments)
                found = jax.device_get(self.program(*arguments))
            yield jax.tree.map(lambda a, kept=count - start: a[:kept], found)

    def joined(self, draws: Arrays, numbers: np.ndarray, *shared: object) -> Any:
        return jax.tree.map(lambda *parts: np.concatenate(parts), *self(draws, numbers, *shared))


def prior_variances(
    model: WeightedModel, names: tuple[str, ...], functions: Mapping[str, Callable]
) -> Arrays:
    """The prior variance of sites, and of functions of them; infinite where that is improper."""

    def one(arrays: DeviceArrays, number: jax.Array, _: DeviceArrays) -> DeviceArrays:
        trace = forward_trace(model, arrays, {}, 0, number)
        return {name: jnp.asarray(trace[name]["value"], float) for name in names}

    # A penalty is part of the prior but cannot be drawn from, so such a prior is taken as flat.
    known = model.sites.observed.keys() == model.rows.sites.keys()
    size = max(model.sites.num_values(names), model.sites.num_values() // 16)
    draws = OverDraws(one, size).joined({}, np.arange(_PRIOR_DRAWS), model.traced)
    with np.errstate(all="ignore"):
        for name, function in functions.items():
            draws[name] = transform(function, draws)
        return {
            name: np.nan_to_num(values.var(0) * (1 if known else np.nan), nan=np.inf, posinf=np.inf)
            for name, values in draws.items()
        }


def transform(function: Callable[[Arrays], Any], draws: Arrays) -> np.ndarray:
    """Apply a function of one draw to draws with one leading axis."""
    size = sum(values[0].size for values in draws.values())
    numbers = np.arange(len(next(iter(draws.values()))))
    over_draws = OverDraws(lambda _, values: jnp.asarray(function(values)), size)
    try:
        return over_draws.joined(draws, numbers)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        # It is plain NumPy or Python, which needs the numbers themselves.
        with runtime.precision():
            return np.array([function({k: v[i] for k, v in draws.items()}) for i in numbers])


def _wide(values: np.ndarray) -> np.dtype:
    return np.dtype(float) if values.dtype.kind == "f" else values.dtype
