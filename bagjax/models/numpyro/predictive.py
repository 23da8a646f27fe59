"""What a model says of new rows at each of many draws: values, densities and classes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bagjax.core.problem import Arrays
from bagjax.core.schemes import random_stream
from bagjax.inference.density import DeviceArrays
from bagjax.models.numpyro import counts
from bagjax.models.numpyro.binding import BoundModel, take_rows
from bagjax.models.numpyro.forward import OverDraws, forward_trace
from bagjax.models.numpyro.new_data import NewData
from bagjax.stats.reduce import log_sum

#: The name under which class probabilities come back.
PROBABILITY = "probability"
#: `forward_trace` at one draw.
_Run = Callable[..., dict[str, Any]]


class Block(NamedTuple):
    """For some rows, with a leading axis over draws."""

    values: dict[str, Any]  #: On the device, counts may still be their parameters.
    #: The density of what is known of each row, where that is evidence about the parameters.
    log_weights: Any


@dataclass(frozen=True, eq=False)
class Predictor:
    """A quantity to compute at each draw, for a block of rows at a time."""

    new: NewData
    names: tuple[str, ...]  #: The sites that it is made from.
    reports: tuple[str, ...]  #: The keys of a block's values.
    #: From the bound model, its arrays and a function that runs it at this draw, to a Block.
    at_draw: Callable[[BoundModel, DeviceArrays, _Run], Block]
    is_weighted: bool

    def can_split(self, length: int) -> bool:
        new, model = self.new, self.new.model
        if new.fitted_latents & model.row_latents:
            return False
        if not (new.binding.traced and model.sizes is not None and new.num_rows > length):
            return False
        part, whole = self._resized(length).sites, new.binding.sites
        # Only what has rows along its first axis can be put together again.
        return all(part.shape(n)[:1] == (length,) != whole.shape(n)[:1] for n in self.names)

    def blocks(self, draws: Arrays, numbers: np.ndarray, seed: int, length: int) -> Iterator[Block]:
        new, bound = self.new, self._resized(length)
        over_draws = self._over_draws(bound, seed)
        rng = np.random.Generator(random_stream(seed, "counts of rows", int(numbers[0])))

        def finished(block: Block) -> Block:
            left = {k: v for k, v in block.values.items() if isinstance(v, dict)}
            made = {name: counts.simulated(given, rng) for name, given in left.items()}
            return block._replace(values=block.values | made)

        if bound is new.binding:
            yield finished(over_draws.joined(draws, numbers, bound.traced, np.int32(0)))
            return
        for block, start in enumerate(range(0, new.num_rows, length)):
            rows = np.arange(start, start + length).clip(max=new.num_rows - 1)
            arrays = take_rows(new.binding.traced, new.model.axes, rows)
            found = over_draws.joined(draws, numbers, arrays, np.int32(block))
            yield finished(jax.tree.map(lambda a, kept=new.num_rows - start: a[:, :kept], found))

    def log_means(
        self, runs: Iterable[tuple[Arrays, np.ndarray]], seed: int
    ) -> Iterator[np.ndarray]:
        """For each run's draws and their numbers, the log of each row's mean weight."""
        bound = self.new.binding
        over_draws = self._over_draws(bound, seed)
        for draws, numbers in runs:
            batches = over_draws(draws, numbers, bound.traced, np.int32(0))
            total = reduce(np.logaddexp, (log_sum(batch.log_weights, 0) for batch in batches))
            yield total - np.log(len(numbers))

    def _over_draws(self, bound: BoundModel, seed: int) -> OverDraws:
        by_row = {*self.new.model.rows.sites, *self.new.model.per_row, *self.new.discrete}
        centred = self.new.centred

        def one(
            arrays: DeviceArrays, block: jax.Array, number: jax.Array, draw: DeviceArrays
        ) -> Block:
            run = partial(forward_trace, bound, values=draw, seed=seed, number=number)
            return self.at_draw(
                bound, arrays, partial(run, by_row=by_row, block=block, centred=centred)
            )

        return OverDraws(one, bound.sites.num_values())

    def _resized(self, length: int) -> BoundModel:
        bound, model = self.new.binding, self.new.model
        if length >= self.new.num_rows:
            return bound
        return bound.select(model.axes, np.arange(length), model.sizes or ())


def simulator(new: NewData, names: tuple[str, ...]) -> Predictor:
    """Draws of sites, weighted by the density of the row's other sites."""
    observed = new.binding.sites.observed
    evidence, hidden = new.evidence(names), new.hidden(names)
    redrawn = hidden if evidence else [name for name in names if name in observed]
    entries = {name: entry for name in hidden if (entry := observed[name].entry)}
    new.require(*(observed[name].reads - set(entries.values()) for name in evidence))
    new.require(*(new.binding.sites.needs[name] for name in redrawn))

    def at_draw(bound: BoundModel, arrays: DeviceArrays, run: _Run) -> Block:
        trace = run(arrays, redrawn=redrawn)
        values: dict[str, Any] = {name: jnp.asarray(trace[name]["value"]) for name in names}
        if new.lead.num_rows:
            values = {name: each[new.part(name)] for name, each in values.items()}
        if not evidence:
            # A lone site's values are needed by no other, and so can be left to the host.
            is_lone = len(names) == 1 and names[0] in redrawn and not new.lead.num_rows
            for name in names if is_lone else ():
                left = counts.parameters(trace[name]["fn"], jnp.shape(values[name]))
                values[name] = left or values[name]
            return Block(values, None)
        # The model may pass on its argument, and not the site's value, so it must run again.
        filled = arrays | {entry: trace[name]["value"] for name, entry in entries.items()}
        latent = {name: trace[name]["value"] for name in bound.sites.latent}
        again = _with_entries(run, filled, values=latent, redrawn=set(hidden) - entries.keys())
        return Block(values, _row_log_probs(new, again, evidence))

    return Predictor(new, names, names, at_draw, bool(evidence))


def classifier(new: NewData, entry: str, classes: np.ndarray) -> Predictor:
    """Each class's probability given the rest of the row, weighted by the density of that rest."""
    sites = tuple(new.model.rows.sites)
    new.require(*(new.binding.sites.observed[name].reads - {entry} for name in sites))
    new.require(*(new.binding.sites.needs[name] for name in new.fresh))

    def at_draw(bound: BoundModel, arrays: DeviceArrays, run: _Run) -> Block:
        def joint(label: ArrayLike) -> jax.Array:
            labels = jnp.full(len((bound.constant | arrays)[entry]), label)
            return _row_log_probs(new, _with_entries(run, arrays | {entry: labels}), sites)

        log_joint = jax.vmap(joint, out_axes=1)(classes)
        total = jax.nn.logsumexp(log_joint, axis=1)
        return Block({PROBABILITY: jnp.nan_to_num(jnp.exp(log_joint - total[:, None]))}, total)

    return Predictor(new, sites, (PROBABILITY,), at_draw, True)


def density(new: NewData) -> Predictor:
    """The density of each whole row."""
    sites = tuple(new.model.rows.sites)
    if not new.binding.traced:
        new.require(new.absent)
    new.require(*(new.binding.sites.observed[name].reads for name in sites))
    new.require(*(new.binding.sites.needs[name] for name in new.fresh))

    def at_draw(bound: BoundModel, arrays: DeviceArrays, run: _Run) -> Block:
        return Block({}, _row_log_probs(new, run(arrays), sites))

    return Predictor(new, sites, (), at_draw, True)


def _row_log_probs(new: NewData, trace: dict[str, Any], sites: tuple[str, ...]) -> jax.Array:
    # A scale tempers the fit; it is no part of a new row's density.
    axes = new.model.rows.sites
    parts = (jnp.moveaxis(trace[n]["fn"].log_prob(trace[n]["value"]), axes[n], 0) for n in sites)
    return jnp.asarray(sum(part.reshape(len(part), -1).sum(1) for part in parts))[
        new.lead.num_rows :
    ]


def _with_entries(run: _Run, arrays: DeviceArrays, **keywords: object) -> dict[str, Any]:
    try:
        return run(arrays, **keywords)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            "The model needs the values of its response, as np.unique(y) does, so other values "
            "cannot be tried in its place. Pass such things as the number of classes in data."
        ) from error
