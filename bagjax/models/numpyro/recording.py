"""A model's run on one data set, recorded so that it can stand in for runs on others.

Whatever NumPy, pandas or Python made of the data is among the recording's constants. Runs on other
rows differ from it only in those, and in the lengths of some axes. So one compiled program can
play them all, given their constants, padded to the same shapes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers

from bagjax._compat import runtime
from bagjax._compat.tape import Player, Tape
from bagjax.core.problem import Arrays
from bagjax.models.numpyro.sites import emit, is_flat, layers

#: Among the arguments that play a recording: the lengths of its axes before they were padded.
_REAL = "(real lengths)"


class _Site(NamedTuple):
    name: str
    kind: str  #: "latent", "observed" or "deterministic".
    layers: tuple[type, ...]
    #: Of its distribution, scale and value; and of an array shaped as its log-probability.
    structure: Any
    places: range  #: Of their leaves, among the tape's outputs.
    plates: list[Any]


@dataclass(frozen=True, eq=False)
class Recording:
    tape: Tape
    sites: list[_Site]

    @classmethod
    def of(cls, function: Callable, arrays: Arrays, constant: dict[str, Any]) -> "Recording":
        """The `arrays` are the tape's inputs, in the order of their names."""
        sites: list[_Site] = []

        def placeholder(site: dict[str, Any]) -> jax.Array | None:
            if site["type"] != "sample" or site["is_observed"]:
                return None
            shape = site["fn"].shape(site["kwargs"].get("sample_shape") or ())
            return jax.lax.optimization_barrier(jnp.zeros(shape))

        def run(arrays: Arrays) -> list[object]:
            model = handlers.substitute(handlers.seed(function, 0), substitute_fn=placeholder)
            with handlers.block():
                trace = handlers.trace(model).get_trace(**constant, **arrays)
            outputs: list[object] = []
            for name, site in trace.items():
                if site["type"] not in ("sample", "deterministic"):
                    continue
                kind, prior, shape = "deterministic", site.get("fn"), ()
                if site["type"] == "sample":
                    kind = "observed" if site["is_observed"] else "latent"
                    whole = np.broadcast_shapes(prior.shape(), jnp.shape(site["value"]))
                    shape = whole[: len(whole) - prior.event_dim]
                    prior = prior.expand(shape) if kind == "latent" else prior
                parts = prior, site.get("scale"), site["value"], jnp.zeros(shape, bool)
                leaves, structure = jax.tree.flatten(parts)
                places = range(len(outputs), len(outputs) + len(leaves))
                kinds, plates = tuple(map(type, layers(prior))), site.get("cond_indep_stack", [])
                sites.append(_Site(name, kind, kinds, structure, places, plates))
                outputs += leaves
            return outputs

        with runtime.TRACING, numpyro.validation_enabled(False):
            return cls(Tape.of(run, arrays), sites)

    @cached_property
    def outline(self) -> list[object]:
        return [self.tape.outline, [site[:3] for site in self.sites]]

    @property
    def latents(self) -> dict[str, int]:
        """The slots of the latent sites' values."""
        return {s.name: self.tape.outputs[s.places[-2]] for s in self.sites if s.kind == "latent"}

    def slots_of(self, name: str) -> list[int]:
        """Those of a site's distribution, any scale, its value, and its log-probability's shape."""
        (places,) = (site.places for site in self.sites if site.name == name)
        return [self.tape.outputs[place] for place in places]

    def play(self, player: Player) -> None:
        """Be the model. Padding observes nothing, and its latents' priors integrate to 1."""
        for site in self.sites:
            slots = [self.tape.outputs[place] for place in site.places]
            unknown = slots[-2:] if site.kind == "latent" else slots[-1:]
            leaves = [player[slot] for slot in slots[: -len(unknown)]] + [None] * len(unknown)
            prior, scale, value, _ = site.structure.unflatten(leaves)
            if site.kind == "deterministic":
                numpyro.deterministic(site.name, value)
            elif site.kind == "observed":
                is_real = player.is_real(slots[-1])
                prior = prior if is_real is None else prior.mask(is_real)
                emit(site.name, prior, value, site.plates, scale)
            else:
                value = player.values[slots[-2]] = emit(site.name, prior, None, site.plates, scale)
                if is_flat(prior) and (is_real := player.is_real(slots[-2])) is not None:
                    numpyro.factor(padding_of(site.name), _padding_prior(prior, value, is_real))


@dataclass(frozen=True, eq=False)
class Padding:
    """Fits the tapes of one outline to the shapes of the largest."""

    largest: Tape
    elastic: np.ndarray  #: For each of its axes, whether the length can vary.

    @classmethod
    def of(cls, largest: Tape, other: Tape) -> "Padding":
        """`other` differs in every length that can vary."""
        return cls(largest, largest.lengths != other.lengths)

    def arguments(
        self, tape: Tape, arrays: Arrays | None = None, spare: np.ndarray | int = 0
    ) -> Arrays | None:
        """What `player` takes to play a tape on its inputs; None if it does not fit. So many
        `spare` entries at the ends of its elastic axes count as padding."""
        room = self.largest.lengths
        real = tape.lengths - self.elastic * spare
        if np.where(self.elastic, real > room, real != room).any():
            return None
        given = dict(zip(tape.inputs, jax.tree.leaves(arrays), strict=True)) | tape.constants
        found, scalars = {_REAL: real}, dict[str, list]()
        for slot, value in given.items():
            if value.ndim:
                found[str(slot)] = _padded(value, real[tape.axes(slot)], room[tape.axes(slot)])
            else:
                scalars.setdefault(value.dtype.kind, []).append(value)
        return found | {kind: np.array(values) for kind, values in scalars.items()}

    def player(self, arguments: Mapping[str, Any]) -> Player:
        tape, values, used = self.largest, {}, dict[str, int]()
        for slot in [*tape.inputs, *tape.constants]:
            kind = tape.kinds[slot]
            if kind.shape:
                value = arguments[str(slot)]
            else:
                used[kind.dtype.kind] = used.get(kind.dtype.kind, -1) + 1
                value = arguments[kind.dtype.kind][used[kind.dtype.kind]]
            values[slot] = jnp.asarray(value, kind.dtype)
        return Player(tape, values, self.elastic, arguments[_REAL])


def padding_of(site: str) -> str:
    """The factor that makes the padding of a site with a flat prior a standard normal."""
    return f"(padding of {site})"


def _padding_prior(prior: dist.Distribution, value: jax.Array, is_real: jax.Array) -> jax.Array:
    entries = next(each for each in layers(prior) if not isinstance(each, dist.Independent))
    transform = dist.biject_to(entries.support)
    free = transform.inv(value)
    terms = dist.Normal().log_prob(free) - transform.log_abs_det_jacobian(free, value)
    return jnp.where(is_real, 0, terms).sum()


def _padded(value: np.ndarray, real: np.ndarray, room: np.ndarray) -> np.ndarray:
    """With copies of the first entry, which is as valid as any, but for its NaNs."""
    for axis in np.flatnonzero((real != room) | (value.shape != room)).tolist():
        filler = value.take([0], axis)
        if value.dtype.kind == "f" and np.isnan(filler).any():
            filler = np.where(
                np.isnan(filler), np.nan_to_num(np.fmax.reduce(value, axis, keepdims=True)), filler
            )
        elif value.dtype.kind in "iu" and not real[axis]:  # A spare one may index past the end.
            filler = np.zeros_like(filler)
        parts = value.take(range(real[axis]), axis), filler.repeat(room[axis] - real[axis], axis)
        value = np.concatenate(parts, axis)
    return value
