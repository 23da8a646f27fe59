"""A fitted model bound to new rows, and the checks that those fit it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from bagjax.common.checks import listing, names_among, one_of
from bagjax.core.execute import pick
from bagjax.inference.density import DeviceArrays
from bagjax.models.numpyro.binding import BoundModel, bind, close, take_rows
from bagjax.models.numpyro.forward import OverDraws, forward_trace
from bagjax.models.numpyro.inputs import (
    Inputs,
    by_name,
    flattened,
    named_arguments,
    read_inputs,
    refuse_gaps,
)
from bagjax.models.numpyro.lead import Lead, refuse_renumbering, with_lead
from bagjax.models.numpyro.problem import NumPyroProblem
from bagjax.models.numpyro.recursions import running_free
from bagjax.models.numpyro.rescalings import Unfixable
from bagjax.models.numpyro.sites import Shape
from bagjax.models.numpyro.weighted_model import WeightedModel
from bagjax.models.templates import Built

_MOST_CLASSES = 200


@dataclass(frozen=True, eq=False)
class NewData:
    model: WeightedModel  #: On the fitted rows.
    binding: BoundModel  #: On the new ones.
    fresh: frozenset[str]  #: Latent sites that new units draw from their prior.
    centred: frozenset[str]  #: Effects that are set to zero.
    discrete: frozenset[str]  #: Sites that the fit has no draws of. They come from their priors.
    absent: frozenset[str]  #: Data entries that were left out, and hold placeholders.
    lead: Lead  #: Any fitted rows that `binding` has before the new ones.

    @classmethod
    def of(
        cls, problem: NumPyroProblem, data: object, groups: str | None, rows: int | None = None
    ) -> "NewData":
        """`data` and `groups` are as for `predict`."""
        model, fitted = problem.model, problem.model.inputs
        if not problem.likelihood_is_separable:
            raise Unfixable
        effects, none = problem.group_effects | problem.own_latents, frozenset[str]()
        function = model.function
        if data is None:
            given, absent = dict(problem.fitted), none
        else:
            if isinstance(fitted.original, Built):
                data = fitted.original.encode(data, groups or "known")
            given, absent = _completed(model, fitted, by_name(fitted.original, data)[1], rows)
            for name in given.keys() - fitted.gaps.keys():
                refuse_gaps(name, given[name])
            function, absent = running_free(model, absent)
        inputs, lead = read_inputs(function, given), Lead()
        fresh, centred = (effects if groups == each else none for each in ("new", "none"))
        is_known = not (fresh or centred)
        if model.row_latents and is_known and not _are_fitted(problem, inputs, absent, groups):
            fresh = model.row_latents
        if data is not None and model.row_latents <= fresh | centred:
            given, lead = with_lead(model, given)
            inputs = read_inputs(function, given)
        binding = bind(inputs)[0 if model.traced else -1]
        absent -= _needless_labels(model, centred, absent)
        discrete = frozenset(k for k, site in model.sites.latent.items() if site.is_discrete)
        new = cls(model, binding, fresh, centred, discrete.difference(problem.kept), absent, lead)
        for name in new.added & new.fitted_latents if lead.num_rows else ():
            refuse_renumbering(model, given, name, name in effects)
        new._refuse_flat_imputations()
        new._refuse_other_shapes(inputs, problem.own_latents)
        if not isinstance(fitted.original, Built):  # Such a model makes room for new groups.
            new._refuse_new_levels(fitted, inputs, effects)
        return new

    @property
    def fitted_latents(self) -> frozenset[str]:
        """The sites whose values come from the posterior."""
        return frozenset(self.model.sites.latent) - self.fresh - self.centred - self.discrete

    @property
    def added(self) -> frozenset[str]:
        """The sites that hold effects of groups that were not fitted."""
        before = self.model.sites.latent
        return frozenset(
            name
            for name, site in self.binding.sites.latent.items()
            if name not in self.centred and (name not in before or site.size > before[name].size)
        )

    @property
    def num_rows(self) -> int:
        return self.model.rows.count_in(self.binding.sites) - self.lead.num_rows

    def part(self, name: str) -> tuple[slice, ...]:
        """The entries of a site that are the new rows'."""
        given = self.binding.constant
        total = max(
            (np.shape(given[k])[a] for k, a in self.model.axes.items() if k in given), default=0
        )
        return self.lead.part(name, self.binding.sites.shape(name), total)

    def shape(self, name: str) -> Shape:
        return np.shape(np.broadcast_to(0, self.binding.sites.shape(name))[self.part(name)])

    def num_values(self, names: Sequence[str]) -> int:
        return sum(math.prod(self.shape(name)) for name in names)

    def outputs(self, sites: Sequence[str] | None) -> tuple[str, ...]:
        """The sites to predict: by default the responses that were left out, or else all."""
        known = self.binding.sites
        observed = [n for n in self.model.rows.sites if not known.observed[n].is_factor]
        others = [n for n in known.reported if n not in self.fitted_latents - self.added]
        wanted = self.hidden(()) or observed
        names = tuple(wanted) if sites is None else names_among("sites", sites, observed + others)
        if not names:
            raise ValueError("A factor cannot be drawn from. Name deterministic sites with sites=.")
        for name in self.hidden(()):
            site = known.observed[name]
            given = site.observes & self.model.axes.keys() - self.absent
            if site.is_multivariate and given:
                raise ValueError(
                    f"Site {name!r} observes {listing(sorted(given))} together with what is to be "
                    "predicted, and cannot be split. Write it as two sites: one for what is given, "
                    "and one for the rest given that."
                )
        self.require(*(known.needs[name] for name in (*names, *self.fresh)))
        return names

    def hidden(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """The row sites whose values count as unknown: left out, or among those to predict."""
        observed = self.binding.sites.observed
        return tuple(
            name
            for name in self.model.rows.sites
            if name in names or self.absent & observed[name].observes
        )

    def evidence(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """The row sites that are given while others are unknown, as x is in a model of x and y."""
        observed, hidden = self.binding.sites.observed, self.hidden(names)
        unknown = self.absent.union(*(observed[name].observes for name in hidden))
        lengths = {observed[k].shape[axis:][:1] for k, axis in self.model.rows.sites.items()}
        are_subsets = (
            len(lengths) > 1 or self.model.rows.count_in(self.model.sites) != self.model.rows.count
        )
        return tuple(
            name
            for name in (self.model.rows.sites if hidden and not are_subsets else ())
            if name not in hidden
            and not (observed[name].is_factor and observed[name].reads & unknown)
        )

    def classes(self, response: str | None) -> tuple[str, np.ndarray]:
        """The data entry that holds the class, and the values that it can take."""
        rows = [self.binding.sites.observed[name] for name in self.model.rows.sites]
        if response is None:
            discrete = {e for site in rows if site.is_discrete for e in site.observes}
            if any(site.is_factor for site in rows):
                discrete |= self.absent
            options = sorted(discrete & self.absent or discrete)
            if len(options) != 1:
                raise ValueError(
                    "classify needs one discrete response, and the model has "
                    f"{listing(options) or 'none'}. Name the data entry that holds the classes "
                    "with response=, or use predict."
                )
            response = options[0]
        vectors = [name for name, array in self.model.inputs.arrays.items() if array.ndim == 1]
        seen = np.unique(self.model.inputs.arrays[one_of("response", response, vectors)])
        for site in rows:
            unbounded = site.classes is None and not site.is_factor and site.entry == response
            if unbounded or len(seen) > _MOST_CLASSES:
                raise ValueError(
                    f"{response!r} does not take one of a few classes, as the response of a "
                    "Bernoulli, categorical or ordinal model does. Use predict."
                )
            if site.entry == response and site.classes is not None:
                seen = np.union1d(seen, np.array(site.classes).astype(seen.dtype))
        return response, seen

    def row_axis(self, name: str) -> int | None:
        """The axis along which a site has its rows, if it has any."""
        rows, shape = self.model.rows, self.model.sites.shape(name)
        return rows.sites.get(name, shape.index(rows.count) if rows.count in shape else None)

    def require(self, *needed: frozenset[str]) -> None:
        if missing := self.absent.intersection(frozenset().union(*needed)):
            raise ValueError(f"The new data lack {listing(sorted(missing))}. Add them.")

    def _refuse_flat_imputations(self) -> None:
        for name in self.fresh & self.model.on_some_rows.keys():
            before = self.lead.sites.latent[name].size if self.lead.sites else 0
            if (site := self.binding.sites.latent[name]).is_flat and site.size > before:
                raise ValueError(
                    f"Site {name!r} has a flat prior, so what the new rows lack cannot be drawn "
                    "from it. Fill those values in, or give the site a proper prior."
                )

    def _refuse_other_shapes(self, new: Inputs, own: frozenset[str]) -> None:
        fitted, found = self.model.sites, self.binding.sites
        for name, site in fitted.latent.items():
            # A model may count its groups, and find fewer among the new rows.
            may_differ = name not in self.fitted_latents or site.indexed_by is not None
            if name in own & self.fitted_latents and found.latent[name].size < site.size:
                raise ValueError(
                    f"Site {name!r} has shape {fitted.reported[name]}, but the new data give it "
                    f"{found.reported[name]}. For the fitted groups, leave their number and "
                    "covariates as they were. For new ones, pass groups='new'."
                )
            may_differ |= name in own
            if not may_differ and site.shape != found.latent[name].shape:
                raise ValueError(
                    f"Site {name!r} has shape {fitted.reported[name]}, but the new data "
                    f"({new.describe()}) give it {found.reported[name]}. Give the same columns."
                )

    def _refuse_new_levels(self, fitted: Inputs, new: Inputs, effects: frozenset[str]) -> None:
        """JAX would quietly give a label past the end the last level's effect."""
        shared = [k for k in self.model.axes if k in new.arrays and k in fitted.arrays]
        whole = [k for k in shared if fitted.arrays[k].dtype.kind in "iu"]
        for name, site in self.model.sites.latent.items():
            if site.indexed_by is None:
                continue
            found = self.binding.sites.latent[name]
            grows = name in effects and found.size > site.size
            shape = found.shape if grows or name not in self.fitted_latents else site.shape
            # Without traced data, labels are known only by their range.
            guessed = [k for k in whole if fitted.arrays[k].max() + 1 in site.shape]
            for entry in site.indexed_by & new.arrays.keys() if self.model.traced else guessed:
                old, labels = fitted.arrays[entry], new.arrays[entry]
                # The levels lie along the shortest axis that holds all the fitted labels.
                ends = [(n + i, i, axis) for i in (0, 1) for axis, n in enumerate(site.shape)]
                fits = [each for each in ends if each[0] > old.max() and each[1] <= old.min()]
                if not fits:
                    continue
                _, first, axis = min(fits)
                bad = (labels >= shape[axis] + first) | (labels < first)
                if bad.any() and entry not in self.absent:
                    raise ValueError(
                        f"{entry!r} holds the label {labels[bad][0]}, for which site {name!r} has "
                        "no level. Number new groups after the fitted ones, or from 0 with "
                        "groups='new' or 'none', and pass the number of all groups in the data."
                    )


def _are_fitted(
    problem: NumPyroProblem, new: Inputs, absent: frozenset[str], groups: str | None
) -> bool:
    """Whether rows that have latents of their own, and no labels, are the ones that were fitted."""
    model = problem.model
    if any(new.shapes[k] != model.inputs.shapes[k] for k in model.axes):
        return False
    given = model.axes.keys() - absent
    if all(_are_equal(new.given[k], problem.fitted[k]) for k in given):
        return True
    if not model.per_row:
        return False
    if groups is None and not problem.group_effects:
        raise ValueError(
            f"Site {listing(model.per_row)} has an entry for each of the {model.rows.count} fitted "
            "rows, and there are as many new ones. Pass groups='known' if they are the same units "
            "in the same order, or groups='new' if they are not."
        )
    return not problem.group_effects


def _are_equal(one: Any, other: Any) -> bool:
    one, other = np.asarray(one), np.asarray(other)
    return np.array_equal(one, other, equal_nan=one.dtype.kind == other.dtype.kind == "f")


def _needless_labels(
    model: WeightedModel, centred: frozenset[str], absent: frozenset[str]
) -> frozenset[str]:
    """The absent labels that make no difference to any row once these effects are zero. Those that
    also pick out a group's covariates do."""
    labels = absent & {e for name in centred for e in model.sites.latent[name].indexed_by or ()}
    if not labels:
        return labels

    def log_probs(arrays: DeviceArrays, number: jax.Array, values: DeviceArrays) -> jax.Array:
        trace = forward_trace(model, arrays, values, 0, number, centred=centred)
        sites = (trace[name] for name in model.rows.sites)
        return jnp.concatenate([each["fn"].log_prob(each["value"]).ravel() for each in sites])

    values = model.evaluate(model.point).values
    at = partial(OverDraws(log_probs, 1).joined, pick(values, np.newaxis), np.arange(1))
    whole, first = at(model.traced), np.zeros(model.rows.count, int)
    alike = {k: take_rows(model.traced, {k: model.axes[k]}, first) for k in labels}
    return frozenset(k for k, arrays in alike.items() if close(whole, at(arrays)))


def _completed(
    model: WeightedModel, fitted: Inputs, data: object, rows: int | None
) -> tuple[dict[str, Any], frozenset[str]]:
    """New data, with the fit's constants, and placeholders for the rows' entries that it lacks."""
    if isinstance(data, pd.DataFrame):
        wanted = named_arguments(model.function) or fitted.given
        data = {name: data[name] for name in data if name in wanted}
    if not isinstance(data, Mapping):
        raise ValueError("The new data must be a dictionary, such as {'X': X_new}, or a DataFrame.")
    data = {name: value for name, value in flattened(data).items() if value is not None}
    axes = model.axes or dict.fromkeys(fitted.shapes, 0)
    lengths = {np.shape(data[k])[a] for k, a in axes.items() if k in data and np.ndim(data[k]) > a}
    lengths |= set() if rows is None else {rows}
    numbers = {k: v for k, v in data.items() if isinstance(v, int | np.integer)}
    if numbers and not lengths:  # A forecast: of another length, or on from the fitted rows.
        lengths = {
            int(v) for k, v in numbers.items() if k in model.size_arguments(model.rows.count)[-1]
        }
        if not lengths:
            return fitted.given | data, frozenset()
    if len(lengths) != 1:
        raise ValueError(
            f"The new data need the same number of rows in each of {listing(axes)} that they hold, "
            f"and at least one of those; their lengths are {sorted(lengths)}."
        )
    count = lengths.pop()
    absent = frozenset(axes) - data.keys()
    if not model.traced:
        # There is no telling what else this model reads, so only its response may be left out.
        seen = [site.constant_value for site in model.sites.observed.values()]
        needed = [k for k in absent if not any(_are_equal(fitted.given[k], v) for v in seen)]
        if needed:
            raise ValueError(f"The new data lack {listing(sorted(needed))}. Add them.")
    gaps = [v.reshape(len(v), -1).any(1) for k, v in fitted.gaps.items() if axes.get(k) == 0]
    complete = np.full(count, np.argmin(np.any(gaps, axis=0)))
    placeholders = take_rows(fitted.given, {k: axes[k] for k in absent}, complete)
    sizes = dict.fromkeys(model.sizes or (), count)
    return placeholders | sizes | data, absent
