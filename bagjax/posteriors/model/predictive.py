"""A fitted model run forwards: on new data, or from its prior."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpyro import handlers
from numpyro.distributions import ImproperUniform, MaskedDistribution
from numpyro.primitives import Messenger

from bagjax import runtime
from bagjax.checks import listing, names_among
from bagjax.posteriors.model.binding import Arrays, Binding, bind, take_rows
from bagjax.posteriors.model.inputs import Inputs, flattened, named_arguments, read_inputs
from bagjax.posteriors.model.sites import layers
from bagjax.posteriors.model.weighting import Weighting

_VALUES_AT_ONCE, _MOST_VALUES = 2**22, 2**28
_PRIOR_DRAWS = 4000


@dataclass(frozen=True, eq=False)
class NewData:
    """A fitted model bound to new rows."""

    weighting: Weighting
    binding: Binding
    fresh: frozenset[str]  #: Latent sites that new units draw from their prior.
    absent: frozenset[str]  #: Data entries that were left out, and hold placeholders.

    @classmethod
    def of(
        cls, weighting: Weighting, fitted: Inputs, fresh: frozenset[str], data: Any
    ) -> "NewData":
        given, absent = _completed(weighting, fitted, data)
        inputs = read_inputs(weighting.binding.model, given)
        ways = bind(inputs)
        new = cls(weighting, ways[0 if weighting.binding.traced else -1], fresh, absent)
        new._refuse_other_shapes(inputs)
        new._refuse_new_levels(fitted, inputs)
        return new

    @property
    def num_rows(self) -> int:
        name, axis = next(iter(self.weighting.rows.sites.items()))
        return self.binding.sites.observed[name].shape[axis]

    def outputs(self, sites: Any) -> tuple[str, ...]:
        """The sites to predict: by default the observed ones."""
        known = self.binding.sites
        observed = [n for n in self.weighting.rows.sites if not known.observed[n].is_factor]
        others = [n for n in known.reported if n not in known.latent or n in self.fresh]
        # A response that is given may be what another is to be predicted from.
        wanted = [n for n in observed if self.absent & known.observed[n].reads] or observed
        names = tuple(wanted) if sites is None else names_among("sites", sites, observed + others)
        if not names:
            raise ValueError("A factor cannot be drawn from. Name deterministic sites with sites=.")
        self._require(*(known.needs[name] for name in (*names, *self.fresh)))
        return names

    def simulate(
        self, draws: Arrays, names: tuple[str, ...], seed: int
    ) -> Iterator[tuple[int, Arrays]]:
        """Blocks of rows, each with its first row's number and a prediction from every draw."""
        binding, axes, sizes = self.binding, self.weighting.axes, self.weighting.sizes
        count = len(next(iter(draws.values())))
        length = max(_VALUES_AT_ONCE // count, 64)
        splits = binding.traced and sizes is not None and self.num_rows > length
        if splits:
            binding = binding.select(axes, np.arange(length), sizes or ())
            # Only what has rows along its first axis can be put together again.
            splits = all(
                _shape(binding, n)[:1] == (length,) != _shape(self.binding, n)[:1] for n in names
            )
        if not splits:
            binding, length = self.binding, self.num_rows
            refuse_if_too_many(count * sum(int(np.prod(_shape(binding, name))) for name in names))
        observed = binding.sites.observed
        redrawn = {name: observed[name].shape for name in names if name in observed}
        by_row = {*self.weighting.rows.sites, *self.weighting.per_row}

        def one(arrays: Arrays, block: Any, number: Any, values: Arrays) -> Arrays:
            model = _Forward(binding.run, values, _key(seed, number), by_row, block, redrawn)
            trace = handlers.trace(model).get_trace(arrays)
            return {name: trace[name]["value"] for name in names}

        over_draws = _OverDraws(one, _size(binding))
        for block, start in enumerate(range(0, self.num_rows, length)):
            arrays = binding.traced
            if splits:
                rows = np.arange(start, start + length).clip(max=self.num_rows - 1)
                arrays = take_rows(self.binding.traced, axes, rows)
            found = _joined(over_draws(draws, arrays, np.int32(block)))
            yield (
                start,
                {k: v[:, : self.num_rows - start] if splits else v for k, v in found.items()},
            )

    def log_density(self, draws: Arrays, seed: int) -> np.ndarray:
        """For each row, the log of its density averaged over the draws."""
        observed, sites = self.binding.sites.observed, self.weighting.rows.sites
        self._require(self.absent if not self.binding.traced else frozenset())
        self._require(
            *(observed[n].reads for n in sites), *(self.binding.sites.needs[n] for n in self.fresh)
        )

        def one(arrays: Arrays, number: Any, values: Arrays) -> Any:
            model = _Forward(self.binding.run, values, _key(seed, number))
            trace = handlers.trace(model).get_trace(arrays)
            # A scale tempers the fit; it is no part of a new row's density.
            terms = (
                jnp.moveaxis(trace[n]["fn"].log_prob(trace[n]["value"]), a, 0)
                for n, a in sites.items()
            )
            return sum(term.reshape(self.num_rows, -1).sum(1) for term in terms)

        total, count = np.full(self.num_rows, -np.inf), 0
        for terms in _OverDraws(one, _size(self.binding))(draws, self.binding.traced):
            top = np.maximum(np.maximum(terms.max(0), total), -1e300)
            with np.errstate(divide="ignore"):
                total = top + np.log(np.exp(total - top) + np.exp(terms - top).sum(0))
            count += len(terms)
        return total - np.log(count)

    def _require(self, *needed: frozenset[str]) -> None:
        if missing := self.absent.intersection(frozenset().union(*needed)):
            raise ValueError(f"The new data lack {listing(sorted(missing))}. Add them.")

    def _refuse_other_shapes(self, new: Inputs) -> None:
        fitted, found = self.weighting.binding.sites, self.binding.sites
        for name, site in fitted.latent.items():
            # A model may count its groups, and find fewer among the new rows.
            if (
                name not in self.fresh
                and site.indexed_by is None
                and site.shape != found.latent[name].shape
            ):
                raise ValueError(
                    f"Site {name!r} has shape {fitted.reported[name]}, but the new data "
                    f"({new.describe()}) give it {found.reported[name]}. Give the same columns."
                )

    def _refuse_new_levels(self, fitted: Inputs, new: Inputs) -> None:
        """JAX would quietly give a label past the end the last level's effect."""
        for name, site in self.weighting.binding.sites.latent.items():
            if site.indexed_by is None:
                continue
            shape = self.binding.sites.latent[name].shape if name in self.fresh else site.shape
            whole = [
                k
                for k in self.weighting.axes
                if k in new.arrays and fitted.arrays[k].dtype.kind in "iu"
            ]
            # Without traced data, labels are known only by their range.
            guessed = [k for k in whole if fitted.arrays[k].max() + 1 in site.shape]
            for entry in (
                site.indexed_by & new.arrays.keys() if self.weighting.binding.traced else guessed
            ):
                old, labels = fitted.arrays[entry], new.arrays[entry]
                # The levels lie along the shortest axis that holds all the fitted labels.
                fits = [
                    (n + first, first, axis)
                    for first in (0, 1)
                    for axis, n in enumerate(site.shape)
                ]
                fits = [each for each in fits if each[0] > old.max() and each[1] <= old.min()]
                if not fits:
                    continue
                _, first, axis = min(fits)
                bad = (labels >= shape[axis] + first) | (labels < first)
                if bad.any() and entry not in self.absent:
                    raise ValueError(
                        f"{entry!r} holds the label {labels[bad][0]}, for which site {name!r} has "
                        "no level. To predict for new groups, fit with clusters= and pass their "
                        "number; or fit with spare levels that no row uses."
                    )


def refuse_if_too_many(values: int) -> None:
    if values > _MOST_VALUES:
        raise ValueError(
            f"These predictions would take {values * 8 / 1e9:.1f} GB at once. Predict fewer rows, "
            "or with num_draws= from fewer draws."
        )


def prior_variances(
    weighting: Weighting, names: tuple[str, ...], functions: dict[str, Any]
) -> Arrays:
    """The prior variance of sites, and of functions of them; infinite where that is improper."""

    def one(arrays: Arrays, number: Any, _: Arrays) -> Arrays:
        model = _Forward(weighting.binding.run, {}, _key(0, number))
        trace = handlers.trace(model).get_trace(arrays)
        return {name: jnp.asarray(trace[name]["value"], float) for name in names}

    # A penalty is part of the prior but cannot be drawn from, so such a prior is taken as flat.
    known = weighting.binding.sites.observed.keys() == weighting.rows.sites.keys()
    numbers = {"": np.zeros(_PRIOR_DRAWS)}
    size = sum(int(np.prod(weighting.binding.sites.reported[name])) for name in names)
    draws = _joined(
        _OverDraws(one, max(size, _size(weighting.binding) // 16))(
            numbers, weighting.binding.traced
        )
    )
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
    try:
        return _joined(_OverDraws(lambda _, values: jnp.asarray(function(values)), size)(draws))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        # It is plain NumPy or Python, which needs the numbers themselves.
        count = len(next(iter(draws.values())))
        with runtime.precision():
            return np.array([function({k: v[i] for k, v in draws.items()}) for i in range(count)])


class _Forward(Messenger):
    """Set the fitted sites, and give every other a key of its own."""

    def __init__(
        self,
        model: Any,
        values: Arrays,
        key: Any,
        by_row: Any = (),
        block: Any = 0,
        redrawn: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        keys = handlers.substitute(model, substitute_fn=self._value)
        super().__init__(handlers.seed(_Redraw(keys, redrawn or {}), key))
        self.values, self.by_row, self.block = values, by_row, block

    def _value(self, site: dict[str, Any]) -> Any:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        if site["name"] in self.values:
            return self.values[site["name"]]
        flat = any(
            isinstance(layer, ImproperUniform)
            or (isinstance(layer, MaskedDistribution) and layer._mask is False)
            for layer in layers(site["fn"])
        )
        return jnp.full(site["fn"].shape(), jnp.nan) if flat else None

    def process_message(self, msg: dict[str, Any]) -> None:
        # Blocks of rows share their groups' effects, but not their noise.
        if msg["type"] == "sample" and msg["name"] in self.by_row and msg["value"] is None:
            msg["kwargs"]["rng_key"] = jax.random.fold_in(msg["kwargs"]["rng_key"], self.block)


class _Redraw(Messenger):
    """Draw observed sites afresh, a value for each observation even where they are alike."""

    def __init__(self, model: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__(model)
        self.shapes = shapes

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] in self.shapes:
            msg.update(fn=msg["fn"].expand(self.shapes[msg["name"]]), value=None, is_observed=False)
            msg["kwargs"] = {"rng_key": None, "sample_shape": ()}


class _OverDraws:
    """`function(*shared, number, draw)` for each draw, compiled once and run in batches."""

    def __init__(self, function: Callable[..., Any], size: int) -> None:
        self.function, self.size = function, size
        self.program: Any = None

    def __call__(self, draws: Arrays, *shared: Any) -> Iterator[Any]:
        count = len(next(iter(draws.values())))
        batch = min(count, max(_VALUES_AT_ONCE // max(self.size, 1), 1))
        for start in range(0, count, batch):
            numbers = np.arange(start, start + batch)
            values = {k: v.take(numbers, 0, mode="clip").astype(_wide(v)) for k, v in draws.items()}
            with runtime.precision():
                if self.program is None:
                    mapped = jax.vmap(self.function, (*[None] * len(shared), 0, 0))
                    self.program = runtime.compiled_by_content(mapped, *shared, numbers, values)
                found = jax.device_get(self.program(*shared, numbers, values))
            yield jax.tree.map(lambda a, kept=count - start: a[:kept], found)


def _completed(
    weighting: Weighting, fitted: Inputs, data: Any
) -> tuple[dict[str, Any], frozenset[str]]:
    """New data, with the fit's constants, and placeholders for the rows' entries that it lacks."""
    if isinstance(data, pd.DataFrame):
        wanted = named_arguments(weighting.binding.model) or fitted.given
        data = {name: data[name] for name in data if name in wanted}
    if not isinstance(data, Mapping):
        raise ValueError("The new data must be a dictionary, such as {'X': X_new}, or a DataFrame.")
    data = {name: value for name, value in flattened(data).items() if value is not None}
    axes = weighting.axes or dict.fromkeys(fitted.shapes, 0)
    lengths = {np.shape(data[k])[a] for k, a in axes.items() if np.ndim(data.get(k)) > a}
    if len(lengths) != 1:
        raise ValueError(
            f"The new data need the same number of rows in each of {listing(axes)} that they hold, "
            f"and at least one of those; their lengths are {sorted(lengths)}."
        )
    count = lengths.pop()
    absent = frozenset(axes) - data.keys()
    if not weighting.binding.traced:
        # There is no telling what else this model reads, so only its response may be left out.
        seen = [site.constant_value for site in weighting.binding.sites.observed.values()]
        needed = [k for k in absent if not any(np.array_equal(fitted.given[k], v) for v in seen)]
        if needed:
            raise ValueError(f"The new data lack {listing(sorted(needed))}. Add them.")
    placeholders = take_rows(fitted.given, {k: axes[k] for k in absent}, np.zeros(count, int))
    sizes = dict.fromkeys(weighting.sizes or (), count)
    return placeholders | sizes | data, absent


def _joined(pieces: Iterator[Any]) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)


def _key(seed: int, number: Any) -> Any:
    return jax.random.fold_in(jax.random.key(seed % 2**63, impl="philox4x32"), number)


def _shape(binding: Binding, name: str) -> tuple[int, ...]:
    observed = binding.sites.observed
    return observed[name].shape if name in observed else binding.sites.reported[name]


def _size(binding: Binding) -> int:
    names = [*binding.sites.observed, *binding.sites.reported]
    return sum(int(np.prod(_shape(binding, name))) for name in names)


def _wide(values: np.ndarray) -> Any:
    return float if values.dtype.kind == "f" else values.dtype
