"""A model bound to its data, so that it can be run on any selection of the rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import Distribution, Independent, MaskedDistribution, biject_to
from numpyro.infer.util import compute_log_probs

from bagjax._compat import runtime
from bagjax._compat.dataflow import CONSTANT, reads_past_an_end
from bagjax._compat.numpyro_internals import own_mask
from bagjax._compat.packing import packed, unpacked
from bagjax._compat.tracing import Traced
from bagjax.common.checks import Unsupported, listing
from bagjax.core.problem import Arrays
from bagjax.inference.density import DeviceArrays
from bagjax.models.numpyro.inputs import PANDAS, Inputs
from bagjax.models.numpyro.sites import Axes, Sites, find_sites, layers


class Evaluation(NamedTuple):
    """Everything that the model computes at one point, by site."""

    log_probs: Arrays
    values: Arrays  #: Of latent and deterministic sites.
    unmasked: Arrays  #: Of observed sites, shaped like their log-probabilities.
    entry_log_probs: Arrays  #: Of latent sites, before `to_event` sums them.
    log_jacobian: np.ndarray  #: Of the map from unconstrained values.


class _Compiled(NamedTuple):
    """`evaluate`'s program, which is also the reference that a sampler's is checked against."""

    program: Callable[[Arrays, Arrays], tuple]
    fingerprint: str
    is_opaque: bool
    holds_arrays: bool


@dataclass(frozen=True, eq=False)
class BoundModel:
    """The model's arguments, split into those that compiled code takes and those built into it."""

    function: Callable[..., object]
    traced: Arrays
    constant: dict[str, Any]
    sites: Sites
    _cache: list[_Compiled]  #: Empty until `compiled` is first read.

    @staticmethod
    def of(function: Callable, traced: Arrays, constant: dict[str, Any]) -> "BoundModel":
        with runtime.TRACING, runtime.precision():
            sites = find_sites(function, traced, constant)
        return BoundModel(function, traced, constant, sites, [])

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_cache": []}  # Compiled programs cannot be pickled.

    def run(self, arrays: DeviceArrays) -> None:
        self.function(**(self.constant | arrays))

    def select(self, axes: Axes, rows: np.ndarray, sizes: tuple[str, ...] = ()) -> "BoundModel":
        """The model on the data's physically selected rows. `sizes` are arguments that hold N."""
        constant = take_rows(self.constant, axes, rows) | dict.fromkeys(sizes, len(rows))
        return BoundModel.of(self.function, take_rows(self.traced, axes, rows), constant)

    def size_arguments(self, size: int, but: tuple[str, ...] = ()) -> list[tuple[str, ...]]:
        """The sets of integer arguments that may hold this size: none, each alone, and all."""
        names = tuple(
            name
            for name, value in self.constant.items()
            if getattr(value, "shape", ()) == () and name not in but
            if isinstance(value, int) or getattr(value, "dtype", np.dtype(float)).kind in "iu"
            if value == size
        )
        return list(dict.fromkeys([(), *((name,) for name in names), names]))

    def evaluate(self, point: Arrays, arrays: Arrays | None = None) -> Evaluation:
        """The model at unconstrained values, on its own arrays or others of their shape."""
        with runtime.precision():
            found = self.compiled.program(point, arrays or self.traced)
        return self._on_host(found)

    def in_float32(self, arrays: Arrays) -> Callable[[Arrays], Evaluation]:
        """`evaluate` as a float32 sampler computes it, on these arrays."""
        with runtime.precision("float32"):
            program = runtime.program_of(self._lowered(arrays), quick=True)

        def evaluate(point: Arrays) -> Evaluation:
            with runtime.precision("float32"):
                return self._on_host(program(point, arrays))

        return evaluate

    @property
    def compiled(self) -> _Compiled:
        # A list, so that the models which are made from this one share the program.
        if not self._cache:
            with runtime.precision():
                traced = self._lowered(self.traced)
                program = runtime.program_of(traced, quick=True)
            facts = traced.fingerprint, traced.is_opaque, traced.holds_arrays
            self._cache.append(_Compiled(program, *facts))
        return self._cache[0]

    def has_changed(self) -> bool:
        """Whether something that the model reads from outside its arguments is not as it was."""
        with runtime.precision():
            now = self._lowered(self.traced)
        return not now.is_opaque and now.fingerprint != self.compiled.fingerprint

    def has_finite_gradient(self, point: Arrays) -> bool:
        def total(point: DeviceArrays, arrays: DeviceArrays) -> jax.Array:
            return jnp.array(
                [each.sum() for each in self._evaluate(point, arrays)[0].values()]
            ).sum()

        with runtime.precision():
            program = runtime.compiled_by_content(jax.grad(total), point, self.traced, quick=True)
            return all(np.isfinite(each).all() for each in program(point, self.traced).values())

    def refuse_labels_out_of_range(self) -> None:
        """JAX gives a label past the end the last level's value, and no gradient; or else NaN."""
        if not self.sites.doubtful_labels:
            return
        point = next(random_points(self, np.random.default_rng(0), 0.3))

        def passes_an_end(point: DeviceArrays, arrays: DeviceArrays) -> jax.Array:
            return reads_past_an_end(lambda arrays: self._evaluate(point, arrays)[:2], arrays)

        with runtime.precision():
            program = runtime.compiled_by_content(passes_an_end, point, self.traced, quick=True)
            if not program(point, self.traced):
                return
        suspects = sorted(self.sites.doubtful_labels - {CONSTANT})
        raise ValueError(
            f"The model indexes an array past its end. Labels "
            f"{'in ' + listing(suspects) + ' ' if suspects else ''}must count from 0, up to one "
            "less than the number of groups."
        )

    def trace_at(self, point: DeviceArrays, arrays: DeviceArrays) -> dict[str, dict[str, Any]]:
        """NumPyro's trace, with the latent sites set from unconstrained values."""
        return handlers.trace(self._constrained(point)).get_trace(arrays)

    def _constrained(self, point: DeviceArrays) -> Callable:
        def value(site: dict[str, Any]) -> jax.Array | None:
            if site["type"] == "sample" and site["name"] in point:
                return biject_to(site["fn"].support)(point[site["name"]])
            return None

        return handlers.substitute(handlers.seed(self.run, 0), substitute_fn=value)

    def _lowered(self, arrays: Arrays) -> Traced:
        origin = {name: np.zeros(site.shape) for name, site in self.sites.latent.items()}
        return runtime.trace(self._evaluate, origin, arrays)

    def _on_host(self, found: tuple) -> Evaluation:
        log_probs, (names, values), *rest = jax.tree.map(np.asarray, found)
        by_site = dict(zip(sorted(names), unpacked(values), strict=True))
        return Evaluation(log_probs, by_site, *rest)

    def _evaluate(self, point: DeviceArrays, arrays: DeviceArrays) -> tuple:
        """The fields of an `Evaluation`, on the device."""
        log_probs, trace = compute_log_probs(self._constrained(point), (arrays,), {}, {}, False)
        values = {name: jnp.asarray(trace[name]["value"]) for name in self.sites.reported}
        unmasked = {
            name: jnp.broadcast_to(mask_of(trace[name]["fn"]), site.shape)
            for name, site in self.sites.observed.items()
        }
        entries, log_jacobian = {}, jnp.zeros(())
        for name in self.sites.latent:
            inner = next(d for d in layers(trace[name]["fn"]) if not isinstance(d, Independent))
            entries[name] = inner.log_prob(trace[name]["value"])
            transform = biject_to(trace[name]["fn"].support)
            log_jacobian += jnp.sum(transform.log_abs_det_jacobian(point[name], values[name]))
        # The names stay in the results' structure, which is part of the model's fingerprint.
        named = dict.fromkeys(values), packed([values[name] for name in sorted(values)])
        return log_probs, named, unmasked, entries, log_jacobian


def close(expected: np.ndarray, found: np.ndarray) -> bool:
    """Equal but for rounding, in float64."""
    return expected.shape == found.shape and np.allclose(expected, found, 1e-9, 1e-11, True)


def take_rows(data: dict[str, Any], axes: Axes, rows: np.ndarray) -> dict[str, Any]:
    def take(value: Any, axis: int) -> Any:
        if isinstance(value, PANDAS):
            return value.iloc[rows].reset_index(drop=True)
        return (np.asarray(value) if isinstance(value, list | tuple) else value).take(rows, axis)

    return {k: take(v, axes[k]) if k in axes else v for k, v in data.items()}


def bind(inputs: Inputs) -> list[BoundModel]:
    """The ways to call the model that work, fastest first.

    Arrays are traced if the model allows it. A model that needs their values, as
    `len(np.unique(group))` does, gets them as constants. With pandas data there may be a second
    way, on the objects as given, which says what the model means by them.
    """
    others = {name: value for name, value in inputs.given.items() if name not in inputs.arrays}
    errors: list[Exception] = []

    def attempt(traced: Arrays, constant: dict[str, Any]) -> list[BoundModel]:
        try:
            return [BoundModel.of(inputs.function, traced, constant)]
        except Unsupported:
            raise
        except Exception as error:
            errors.append(error)
            return []

    # Text with an entry for each row cannot be traced, so a model that reads it needs its values.
    texts = [k for k, shape in inputs.shapes.items() if k in others and shape[0] == inputs.longest]
    found = attempt(inputs.arrays, others)
    if found and texts:
        without = attempt(inputs.arrays, others | dict.fromkeys(texts))
        found *= bool(without) and without[0].sites.reported == found[0].sites.reported
    found = found or attempt({}, others | inputs.arrays)
    if not found or any(isinstance(value, PANDAS) for value in inputs.given.values()):
        found += attempt({}, inputs.given)
    if found:
        return found
    lengths = {shape[0] for shape in inputs.shapes.values()}
    remedy = "Every entry that holds rows needs the same length. " if len(lengths) > 1 else ""
    raise ValueError(
        f"The model fails on these data, whose shapes are: {inputs.describe() or 'none'}. {remedy}"
        f"Its error was {type(errors[1]).__name__}: {errors[1]}"
    ) from errors[1]


def random_points(model: BoundModel, rng: np.random.Generator, radius: float) -> Iterator[Arrays]:
    """Unconstrained points to try, the first few within the radius."""
    for attempt in range(400):
        # Later attempts look both nearer and farther, for supports that depend on parameters.
        width = radius if attempt < 5 else math.exp(rng.uniform(-5, 3.5))
        far = attempt >= 100  # For a bound on a raw scale, one site at a time matters.
        yield {
            name: rng.uniform(-1, 1, site.shape) * math.exp(rng.uniform(-4, 16))
            if far
            else rng.uniform(-width, width, site.shape)
            for name, site in model.sites.latent.items()
        }


def finite_points(model: BoundModel, rng: np.random.Generator, radii: list[float]) -> list[Arrays]:
    """Random unconstrained points with a finite density, one of about each radius."""
    points = []
    for radius in radii:
        for point in random_points(model, rng, radius):
            log_probs = model.evaluate(point).log_probs
            if all(np.isfinite(value).all() for value in log_probs.values()):
                points.append(point)
                break
        else:
            if points:
                points.append(points[-1])
                continue
            zero = {name: np.zeros_like(value) for name, value in point.items()}
            raise _no_finite_point(model.evaluate(zero).log_probs, log_probs)
    return points


def _no_finite_point(*attempts: Arrays) -> ValueError:
    name, bad = next(
        (name, ~np.isfinite(value))
        for log_probs in attempts
        for name, value in log_probs.items()
        if not np.isfinite(value).all()
    )
    where = f" at index {np.argwhere(bad)[0].tolist()}" if bad.ndim else ""
    return ValueError(
        f"Site {name!r} has zero or undefined density{where}, and no parameter values were found "
        "that give the model a finite one. Check that the data are finite and within the "
        "distribution's support, and that its parameters are valid."
    )


def mask_of(distribution: Distribution) -> jax.Array:
    mask = jnp.asarray(True)
    for layer in layers(distribution):
        if isinstance(layer, MaskedDistribution):
            inner = jnp.broadcast_to(own_mask(layer), layer.batch_shape)
            events = len(layer.event_shape) - len(distribution.event_shape)
            mask &= inner.any(tuple(range(events, 0)))
    return mask
