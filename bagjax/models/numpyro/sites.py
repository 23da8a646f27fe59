"""What one abstract run of a model shows: its sites, their shapes, and what each depends on.

Nothing here compiles or computes.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import Distribution, MaskedDistribution, Unit, biject_to, constraints
from numpyro.infer.util import compute_log_probs
from numpyro.primitives import Messenger

from bagjax._compat.dataflow import Flow
from bagjax._compat.numpyro_internals import is_degree_of_centring, is_in_control_flow, own_mask
from bagjax._compat.tracing import is_traced
from bagjax.common.checks import Unsupported
from bagjax.core.problem import Arrays
from bagjax.inference.density import DeviceArrays

Shape = tuple[int, ...]
#: By name, the axis along which each array has its rows, or its levels.
Axes = dict[str, int]
_PRIOR_OF = "(prior of "
_LOCATION_SCALE = dist.Normal, dist.LogNormal, dist.StudentT, dist.Cauchy, dist.Laplace


@dataclass(frozen=True)
class Latent:
    shape: Shape  #: Of its unconstrained value.
    indexed_by: frozenset[str] | None = None  #: The data that pick out its entries, if any do.
    has_hyperparameters: bool = False  #: Latent sites that act on the rows only through priors.
    #: The smaller latent sites by which the model multiplies or divides something made from it.
    multipliers: frozenset[str] = frozenset()
    #: Whether its prior has a location and a scale, and the scale depends on other latent sites.
    is_centred: bool = False
    is_flat: bool = False  #: Whether its prior is improper.
    is_discrete: bool = False  #: If so, `pointwise` sums it out before anything samples.
    is_in_control_flow: bool = False
    plates: frozenset[str] = frozenset()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Observed:
    shape: Shape  #: Of its log-probability.
    value_shape: Shape  #: Of the observations, without event dimensions.
    plates: dict[str, int]  #: The axis of each plate that it lies in.
    is_factor: bool
    is_masked: bool
    is_mixture: bool
    is_multivariate: bool
    constant_value: Any  #: The observations, unless they are traced.
    is_discrete: bool
    classes: range | None  #: The values that it can take, if they are a known few.
    reads: frozenset[str] = frozenset()  #: The data entries that it depends on.
    observes: frozenset[str] = frozenset()  #: Those that its observations are made from.
    entry: str | None = None  #: The one that is its observations, unchanged.
    #: The latent sites that it observes, with no data, as a prior that is written with `obs=` does.
    restates: frozenset[str] = frozenset()
    #: The latent sites that its observations are made from, as imputed ones are.
    holds: frozenset[str] = frozenset()
    has_to_event: bool = False
    is_in_control_flow: bool = False


@dataclass(frozen=True)
class Sites:
    latent: dict[str, Latent]
    observed: dict[str, Observed]
    reported: dict[str, Shape]  #: Latent and deterministic sites, in the model's order.
    #: For each site, the data that it takes to draw or compute it, leaving aside its own `obs`.
    needs: dict[str, frozenset[str]]
    #: The data of the lookups that cannot be shown, without running them, to stay in range.
    doubtful_labels: frozenset[str]
    #: For each site, the nearest latent sites that its distribution or its value is made from.
    parents: dict[str, frozenset[str]]

    @property
    def computed(self) -> dict[str, Shape]:
        """The deterministic sites."""
        return {name: shape for name, shape in self.reported.items() if name not in self.latent}

    @property
    def dimension(self) -> int:
        return sum(site.size for site in self.latent.values())

    def shape(self, name: str) -> Shape:
        return self.observed[name].shape if name in self.observed else self.reported[name]

    def num_values(self, names: Iterable[str] | None = None) -> int:
        """The size of one run of the model, or of some of its sites."""
        chosen = [*self.observed, *self.reported] if names is None else names
        return sum(math.prod(self.shape(name)) for name in chosen)


class EditSamples(Messenger):
    """A handler that calls a function on the message of each sample site."""

    def __init__(self, model: Callable | None, edit: Callable[[dict[str, Any]], None]) -> None:
        super().__init__(model)
        self.edit = edit

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample":
            self.edit(msg)


def emit(
    name: str, prior: Distribution, value: Any, plates: Sequence[Any], scale: Any = None
) -> Any:
    """A sample site, as if within these plates and a `scale`. `value` is None for a latent one."""
    with EditSamples(None, lambda site: site.update(cond_indep_stack=list(plates), scale=scale)):
        return numpyro.sample(name, prior, obs=value)


def merged_name(names: Iterable[str]) -> str:
    """Of the factor that stands for these observed sites."""
    return " + ".join(names)


def parts_of(name: str) -> list[str]:
    return name.split(" + ")


def prior_of(name: str) -> str:
    """Of the factor that holds a latent site's prior, where the site itself cannot."""
    return f"{_PRIOR_OF}{name})"


def is_prior(name: str) -> bool:
    return name.startswith(_PRIOR_OF)


def family_of(name: str) -> str:
    """What the names have in common that a Python loop gives to its sites."""
    return re.sub(r"\d+(?=\D*$)", "*", name)


def families(names: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in names:
        if (family := family_of(name)) != name:
            found.setdefault(family, []).append(name)
    return found


def axes_of_length(length: int, shapes: Mapping[str, Shape], but: Collection[str] = ()) -> Axes:
    """The first axis of this length in each shape that has one."""
    return {k: each.index(length) for k, each in shapes.items() if length in each and k not in but}


def find_sites(function: Callable, arrays: Arrays, constant: dict[str, object]) -> Sites:
    """Trace the model, with `arrays` and `constant` as its keyword arguments."""
    latent: dict[str, Latent] = {}
    observed: dict[str, Observed] = {}
    reported: dict[str, Shape] = {}
    inputs: dict[str, list[int]] = {}  # Places among the outputs.
    results: dict[str, int] = {}
    observations: dict[str, int] = {}
    scales: dict[str, int] = {}
    masks: set[int] = set()
    unfitted: dict[str, list[int]] = {}  # `param` sites that no handler has given a value.

    def any_value(site: dict[str, Any]) -> object:
        if site["type"] == "param" and site["value"] is None:
            unfitted[site["name"]] = []
            return _followed(site["args"][0])
        if site["type"] != "sample" or site["is_observed"]:
            return None
        shape = site["fn"].shape(site["kwargs"].get("sample_shape") or ())
        # A scalar zero would be a literal in the jaxpr, whose uses could not be followed.
        if site["fn"].support.is_discrete:
            return jax.lax.optimization_barrier(jnp.zeros(shape, int))
        transform = biject_to(site["fn"].support)
        return transform(jax.lax.optimization_barrier(jnp.zeros(transform.inverse_shape(shape))))

    def record(arrays: DeviceArrays) -> list[object]:
        given, outputs = constant | arrays, []
        seeded = handlers.seed(lambda: function(**given), 0)
        model = handlers.substitute(seeded, substitute_fn=any_value)
        with handlers.block():  # A rewritten model may look at its sites while it runs.
            log_probs, trace = compute_log_probs(model, (), {}, {}, sum_log_prob=False)

        def output(value: object) -> int:
            outputs.append(value)
            return len(outputs) - 1

        for name, site in trace.items():
            _refuse_subsampling(site)
            if name in unfitted:
                unfitted[name] = list(map(output, jax.tree.leaves(site["value"])))
            if site["type"] == "sample":
                leaves = [k for k in jax.tree.leaves(site["fn"]) if isinstance(k, jax.Array)]
                inputs[name] = list(map(output, leaves))
                own = [
                    id(own_mask(k)) for k in layers(site["fn"]) if isinstance(k, MaskedDistribution)
                ]
                masks.update(n for n, k in zip(inputs[name], leaves, strict=True) if id(k) in own)
            if site["type"] == "sample" and site["is_observed"]:
                entry = next((k for k, v in given.items() if v is site["value"]), None)
                observed[name] = replace(_observed(site, jnp.shape(log_probs[name])), entry=entry)
                if is_traced(site["value"]):
                    observations[name] = output(site["value"])
                results[name] = output(log_probs[name])
            elif site["type"] == "sample":
                reported[name] = jnp.shape(site["value"])
                latent[name] = _latent(site)
                results[name] = output(site["value"])
                scale = None if is_in_control_flow(site) else location_scale(site["fn"])[1]
                if is_traced(scale):
                    scales[name] = output(scale)
            elif site["type"] == "deterministic" and not isinstance(site["value"], dict | tuple):
                reported[name] = jnp.shape(site["value"])
                inputs[name] = [output(jnp.asarray(site["value"]))]
        return outputs

    closed = jax.make_jaxpr(record)(arrays)
    values = {name: [results[name]] for name in latent} | unfitted
    own = [*(place for places in inputs.values() for place in places), *observations.values()]
    flow = Flow.of(closed, arrays, values, own)
    for name in sorted(unfitted.keys() & flow.sites(own)):
        if not is_degree_of_centring(name, latent):
            raise Unsupported(
                f"Site {name!r} is a numpyro.param, which NUTS leaves at its initial value. To "
                "infer it, make it a sample site with a prior. To hold it fixed, make it a plain "
                "constant, or give it a value with numpyro.handlers.substitute."
            )
    for name, site in observed.items():
        site = replace(site, observes=frozenset(filter(None, [site.entry])))
        if (place := observations.get(name)) is not None:
            holds, observes = flow.sites([place]), site.observes | flow.data([place])
            restates = holds if flow.is_free_of_arrays(place) else frozenset()
            site = replace(site, observes=observes, holds=holds, restates=restates)
        observed[name] = replace(site, reads=flow.data([results[name]]))
    in_likelihood = flow.sites(
        results[name]
        for name, site in observed.items()
        if not (site.restates or (is_prior(name) and not site.shape))
    )
    for name, each in latent.items():
        priors = [name, *(k for k, site in observed.items() if site.restates == {name})]
        hyperparameters = flow.sites(place for k in priors for place in inputs[k]) - in_likelihood
        partners = {a if b == name else b for a, b in flow.products if name in (a, b)}
        smaller = [other for other in partners & latent.keys() if latent[other].size < each.size]
        latent[name] = replace(
            each,
            indexed_by=flow.lookups.get(name),
            has_hyperparameters=bool(hyperparameters),
            multipliers=frozenset(smaller),
            is_centred=name in scales and bool(flow.sites([scales[name]])),
        )
    needs = {name: flow.data(places) for name, places in inputs.items()}
    for name, site in observed.items():  # A draw needs no mask that is made from its own gaps.
        needs[name] -= site.observes - flow.data(set(inputs[name]) - masks)
    parents = {name: flow.sites(places) for name, places in inputs.items()}
    parents |= {name: parents[name] | site.holds for name, site in observed.items()}
    return Sites(latent, observed, reported, needs, frozenset(flow.doubtful), parents)


def _followed(start: object) -> object:
    """A `param`'s initial value as variables of the jaxpr, so that its uses can be seen.

    NumPyro's random networks declare one and then put samples in its place, which is sound. They
    do so in place, so a value that is already traced must stay the same object.
    """
    if all(is_traced(leaf) for leaf in jax.tree.leaves(start)) or callable(start):
        return None
    return jax.tree.map(lambda leaf: jax.lax.optimization_barrier(jnp.asarray(leaf)), start)


def _observed(site: dict[str, Any], shape: Shape) -> Observed:
    distribution = site["fn"]
    value_shape = jnp.shape(site["value"])
    plates = {
        frame.name: len(shape) + frame.dim
        for frame in site["cond_indep_stack"]
        if frame.dim is not None and frame.size > 1 and -frame.dim <= len(shape)
    }
    batch = value_shape[: len(value_shape) - len(distribution.event_shape)]
    kinds = tuple(map(type, layers(distribution)))
    mixture = any("Mixture" in kind.__name__ for kind in kinds)
    constant = None if is_traced(site["value"]) else site["value"]
    support = distribution.support
    classes = range(2) if support is constraints.boolean else None
    bounds = [getattr(support, end, None) for end in ("lower_bound", "upper_bound")]
    if support.is_discrete and all(isinstance(bound, int) for bound in bounds):
        classes = range(int(bounds[0] or 0), int(bounds[1] or 0) + 1)
    facts = Unit in kinds, MaskedDistribution in kinds, mixture, bool(distribution.event_shape)
    found = Observed(shape, batch, plates, *facts, constant, bool(support.is_discrete), classes)
    return replace(
        found,
        has_to_event=isinstance(distribution, dist.Independent),
        is_in_control_flow=is_in_control_flow(site),
    )


def layers(distribution: Distribution) -> Iterator[Distribution]:
    """A distribution, and those that it expands, masks or transforms."""
    while distribution is not None:
        yield distribution
        distribution = getattr(distribution, "base_dist", None)


def is_flat(prior: Distribution) -> bool:
    return any(
        isinstance(layer, dist.ImproperUniform)
        or (isinstance(layer, MaskedDistribution) and own_mask(layer) is False)
        for layer in layers(prior)
    )


def location_scale(prior: Distribution) -> tuple[Any, Any, bool]:
    """Those of a prior's unconstrained value, and whether the scale is a Cholesky factor. It is
    None if there is none."""
    for layer in layers(prior):
        if isinstance(layer, dist.MultivariateNormal):
            return layer.loc, layer.scale_tril, True
        if isinstance(layer, dist.GaussianRandomWalk):
            return 0.0, jnp.expand_dims(layer.scale, -1), False
        if isinstance(layer, _LOCATION_SCALE):
            return layer.loc, layer.scale, False
        if not isinstance(layer, dist.Independent | dist.ExpandedDistribution):
            break
    return 0.0, None, False


def _latent(site: dict[str, Any]) -> Latent:
    prior, shape = site["fn"], jnp.shape(site["value"])
    if not prior.support.is_discrete:
        return Latent(biject_to(prior.support).inverse_shape(shape), is_flat=is_flat(prior))
    if not prior.has_enumerate_support:
        raise Unsupported(
            f"Site {site['name']!r} is discrete and not observed, and its states cannot be listed. "
            "If it is data, pass its values as obs=. If it is latent, give it a Categorical prior "
            "on a range of values."
        )
    plates = frozenset(frame.name for frame in site["cond_indep_stack"])
    return Latent(
        shape, is_discrete=True, is_in_control_flow=is_in_control_flow(site), plates=plates
    )


def _refuse_subsampling(site: dict[str, Any]) -> None:
    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise Unsupported(
            f"Plate {site['name']!r} has a subsample_size, but NUTS needs every row at every "
            "step. Remove subsample_size."
        )
