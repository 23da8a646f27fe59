"""The NumPyro model of a formula on one table.

The scales of its default priors come from the whole table, once, and are the same in every
bootstrap data set. `coordinates` says what those priors are on.
"""

import operator
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from bagjax.common import columns
from bagjax.core.problem import Arrays
from bagjax.models.formula.absorbed import Absorbed
from bagjax.models.formula.coordinates import STANDARDISED, WIDTH, Coordinates
from bagjax.models.formula.density import MixedModel, parametrisations
from bagjax.models.formula.design import INTERCEPT, Design
from bagjax.models.formula.evaluation import Evaluator, Learnt
from bagjax.models.formula.exact_effects import exact_effects
from bagjax.models.formula.families import Family
from bagjax.models.formula.groups import Grouping
from bagjax.models.formula.response import Response
from bagjax.models.formula.smooths import Smooth
from bagjax.models.formula.syntax import Node, spelling
from bagjax.models.formula.working import working_model
from bagjax.models.grouping import GroupingFactor
from bagjax.models.templates import Built, ExactEffects, as_frame

MEAN = "(mean)"


class Population(NamedTuple):
    coordinates: jax.Array  #: Of the coefficients.
    levels: jax.Array | None  #: For an absorbed factor, the predictor at each level's means.
    roots: list[jax.Array]  #: For each group term; times its transpose, the effects' covariance.
    parameters: dict[str, jax.Array]  #: The family's own.


@dataclass(frozen=True, eq=False)
class FormulaModel(Built):
    """Call it with the arguments that `by_row` and `for_whole_table` give."""

    family: Family
    response: Response
    fixed: Design
    coordinates: Coordinates
    offsets: tuple[Node, ...]
    groupings: list[Grouping]
    learnt: Learnt
    priors: dict[str, dist.Distribution]  #: The user's own, by site.
    notes: tuple[str, ...] = ()
    source_rows: np.ndarray | None = None
    table_rows: Arrays | None = None
    categories: Arrays = field(default_factory=dict)
    #: By their spelling, the names that a saved result gave to sites.
    saved_names: Mapping[str, str] = field(default_factory=dict)
    #: If there is one, `coordinates` are those of the other terms.
    absorbed: Absorbed | None = None
    smooths: list[Smooth] = field(default_factory=list)  #: Their columns follow the others in X.
    #: For one linear predictor of a categorical response, its class.
    category: str | None = None

    def __call__(
        self, X: jax.Array, scale: jax.Array, y: jax.Array | None = None, **more: Any
    ) -> None:
        predictors = []
        for each in self._predictors:
            coordinates, levels, roots, parameters = each.population(more | {"scale": scale})
            predictor = X @ coordinates + more.get("offset", 0)
            if levels is not None:
                predictor += levels[more["level"]]
            for number, root in enumerate(roots):
                predictor += each._group_effects(number, root, more)
            predictors.append(predictor)
        given: dict[str, Any] = {name: more[name] for name in ("trials", "event") if name in more}
        if self.response.classes:
            given["classes"] = self.response.classes
        if self.family.support == "classes":
            predictor = jnp.stack(predictors, -1)
        distribution = self.family.distribution(predictor, **parameters, **given)
        numpyro.deterministic(MEAN, self.family.mean(predictor, distribution))
        with numpyro.plate("(rows)", len(X)):
            numpyro.sample(self._site(self.response.name), distribution, obs=y)

    def population(self, arguments: Mapping[str, Any]) -> Population:
        """Sample all but the groups' own effects, and report it on the user's own columns."""
        scale, defaults = arguments["scale"][0], self.family.parameters
        coordinates, levels, intercept = self._coefficients(scale, arguments)
        for number, each in enumerate(self.smooths):
            own = each.coefficients(self._sample, WIDTH * scale, arguments[f"guess{number}"])
            coordinates = jnp.concatenate([coordinates, own])
        roots = [self._root(number, scale, arguments) for number in range(len(self.groupings))]
        parameters = {name: self._sample(name, each(scale)) for name, each in defaults.items()}
        if self.thresholds and intercept is not None:
            parameters["cuts"] = self._cuts(intercept)
        return Population(coordinates, levels, roots, parameters)

    def effects_site(self, number: int) -> str:
        """The site of one group term's effects, which are non-centred."""
        return self._site(f"(z {self.groupings[number].label})")

    def on_its_scales(self, point: Arrays, arguments: Arrays) -> Arrays:
        if self.family.support == "classes" and self.category is None:
            return reduce(lambda at, one: one.on_its_scales(at, arguments), self._predictors, point)
        scale, shifts = arguments["scale"][0], {"sigma": 0.0}
        shifts |= {each.sd: 0.0 for each in self.smooths}
        for number, each in enumerate(self.groupings):
            spreads = arguments.get(f"spread{number}", np.ones(len(each.names)))
            shifts[f"(sd {each.label})"] = 0.0
            shifts |= {f"sd({n})": -np.log(s) for n, s in zip(each.names, spreads, strict=True)}
        default = {self._site(k): shift for k, shift in shifts.items() if k not in self.priors}
        moved = {k: v + np.log(scale / 2) + default[k] for k, v in point.items() if k in default}
        if (site := self._site(STANDARDISED)) in point:
            count = len(arguments["centre"])
            moved[site] = arguments["centre"] + scale * point[site] / count**0.5
        return point | moved

    def exact_effects(self, arrays: Arrays, constant: dict, sites: Set[str]) -> ExactEffects | None:
        mixed = MixedModel(self, arrays)
        return exact_effects(mixed, sites) if mixed.is_as_built(constant) else None

    def parametrisations(self, densities: tuple, precision: str) -> list[tuple]:
        return (
            parametrisations(self, densities, precision)
            if self.groupings and self.family.working
            else []
        )

    @property
    def columns(self) -> Design:
        """The fixed terms that become a matrix."""
        return self.absorbed.rest if self.absorbed else self.fixed

    @cached_property
    def coefficients(self) -> dict[str, int]:
        """Those that are not aliased, with their columns."""
        labels, aliased = self.fixed.labels, self.coordinates.aliased
        return {label: place for place, label in enumerate(labels) if place not in aliased}

    @property
    def parameters(self) -> list[str]:
        """Those beside the coefficients."""
        spreads = [[*(f"sd({n})" for n in g.names), *g.correlations] for g in self.groupings]
        spreads.append([each.sd for each in self.smooths])
        return [*(name for each in spreads for name in each), *self.family.parameters]

    @property
    def thresholds(self) -> list[str]:
        """Between an ordinal response's classes. They take the intercept's place."""
        labels = self.response.labels if self.family.support == "ordered" else []
        return [f"{lower}|{upper}" for lower, upper in pairwise(labels)]

    @property
    def shown(self) -> list[str]:
        coefficients = [k for k in self.coefficients if not (self.thresholds and k == INTERCEPT)]
        names = [*coefficients, *self.thresholds, *self.parameters]
        return [each._site(name) for each in self._predictors for name in names]

    @property
    def class_labels(self) -> list[str] | None:
        return (
            self.response.labels
            if self.response.classes and self.response.variable.is_factor
            else None
        )

    @property
    def whole_table_entries(self) -> list[str]:
        numbered = [f"{k}{n}" for k in ("spread", "transform") for n in range(len(self.groupings))]
        numbered += [f"guess{number}" for number in range(len(self.smooths))]
        return ["scale", "centre", "transform", "level_scales", "level_means", *numbered]

    @property
    def levels(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for each in self.groupings:
            labels = list(map(columns.label, each.group_labels))
            found |= {one._site(name): labels for one in self._predictors for name in each.names}
        return found

    def factors(self, arguments: Arrays) -> list[GroupingFactor]:
        found = []
        for number, each in enumerate(self.groupings):
            codes, size = arguments[f"group{number}"], len(each.groups) * len(each.names)
            labels = pd.Series(each.group_labels).to_numpy()
            sites = tuple(one.effects_site(number) for one in self._predictors)
            if codes.max() >= len(labels):  # The arguments have been altered since `build`.
                labels = np.arange(codes.max() + 1)
            found.append(
                GroupingFactor(
                    ":".join(each.factor), labels[codes], codes, sites, size * len(sites)
                )
            )
        return found

    def by_row(self, rows: Evaluator, design: np.ndarray, groups: str = "known") -> dict[str, Any]:
        """The arguments that have an entry for each row."""
        found: dict[str, Any] = {}
        if self.absorbed:
            found["level"], design = self.absorbed.by_row(rows, design)
        X = self.coordinates.of_rows(design)
        found["X"] = X if X.size else np.zeros((len(X), 1))
        if self.smooths:
            found["X"] = np.hstack([found["X"], *(each.matrix(rows) for each in self.smooths)])
        found |= self.response.on(rows)
        if self.offsets:
            found["offset"] = sum(map(rows.numbers, self.offsets))
        for number, each in enumerate(self.groupings):
            if groups == "none":
                codes, new, Z = np.zeros(len(X), int), 0, np.zeros((len(X), len(each.names)))
            elif groups == "new" and not set(each.factor) <= set(rows.table):
                codes, new, Z = len(each.groups) + np.arange(len(X)), len(X), each.matrix(rows)
            else:
                (codes, new), Z = each.codes(rows), each.matrix(rows)
            found |= {f"group{number}": codes} | ({f"new{number}": new} if new else {})
            found |= {} if each.is_intercept else {f"Z{number}": Z}
        return found

    def for_whole_table(self, location: float, scale: float) -> dict[str, Any]:
        """The other arguments, given where the linear predictor lies and its scale."""
        coordinates = self.coordinates
        # What the design cannot express of the location is left to the noise and the groups.
        scale = np.hypot(scale, location * np.sqrt(coordinates.missing))
        found: dict[str, Any] = {"scale": np.array([scale])}
        if len(coordinates.constant):
            found |= {"centre": location * coordinates.constant, "transform": coordinates.transform}
        if absorbed := self.absorbed:
            found["centre"] = location * np.append(coordinates.constant, 1 / absorbed.scales)
            found["level_scales"] = absorbed.scales
            if absorbed.means.size:
                found |= {"level_means": absorbed.means, "transform": coordinates.transform}
        for number, each in enumerate(self.groupings):
            found[f"levels{number}"] = len(each.groups)
            if each.coordinates:
                found[f"transform{number}"] = each.coordinates.transform
            elif not each.is_intercept:
                found[f"spread{number}"] = each.spreads
        return found

    def guesses(self, arguments: dict[str, Any]) -> Arrays:
        """For each smooth, from all the other arguments: its coefficients, roughly, and their
        precisions."""
        X, sizes = arguments["X"], [each.size for each in self.smooths]
        table = np.zeros((2, X.shape[1]))
        if sizes and self.family.working and not self.absorbed:
            mixed = MixedModel(self, arguments)
            start = X @ mixed.centre + arguments.get("offset", 0)
            found = working_model(self.family, arguments, mixed.terms, start, arguments["scale"][0])
            table = np.stack([found.coefficients, found.unit * found.weight @ X**2])
        parts = np.split(table[:, X.shape[1] - sum(sizes) :], np.cumsum(sizes, dtype=int), axis=1)
        return {f"guess{number}": parts[number] for number in range(len(sizes))}

    def encode(self, data: object, groups: str = "known") -> dict[str, Any]:
        rows = Evaluator(as_frame(data), self.learnt, are_fitted=False)
        design = self.columns.matrix(rows)
        if found := self.coordinates.undetermined(design):
            raise ValueError(
                f"Nothing can be predicted for {columns.row(rows.table, found[0])}: it needs the "
                f"coefficient of {self.fixed.labels[found[1]]!r}, which the fitted rows do not "
                "determine. Leave the row out, or give that coefficient a prior."
            )
        return self.by_row(rows, design, groups)

    @cached_property
    def _predictors(self) -> list["FormulaModel"]:
        if self.family.support != "classes":
            return [self]
        return [replace(self, category=label) for label in self.response.labels[1:]]

    def _site(self, name: str) -> str:
        if self.category is not None:
            return f"{self.category}: {name}"
        return self.saved_names.get(spelling(name), name) if self.saved_names else name

    def _sample(self, name: str, default: dist.Distribution | None = None) -> jax.Array:
        return numpyro.sample(self._site(name), self.priors.get(name) or default)

    def _report(self, name: str, value: jax.Array) -> None:
        numpyro.deterministic(self._site(name), value)

    def _coefficients(
        self, scale: jax.Array, more: Mapping[str, Any]
    ) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
        """The first two fields of a `Population`, and any intercept. The coefficients themselves
        become sites."""
        parts, levels, values = [], None, dict[str, jax.Array]()
        if "centre" in more:
            prior = dist.Normal(more["centre"], WIDTH * scale).to_event(1)
            parts.append(self._sample(STANDARDISED, prior))
        if self.absorbed:
            parts[0], levels = jnp.split(parts[0], [len(self.coordinates.constant)])
            levels *= more["level_scales"]
        parts += [self._sample(name)[None] for name in self.coefficients if name in self.priors]
        coordinates = jnp.concatenate(parts) if sum(map(len, parts)) else jnp.zeros(1)
        if "transform" in more:
            coefficients = more["transform"] @ coordinates
            values |= zip(self.columns.labels, jnp.unstack(coefficients), strict=True)
        if self.absorbed and levels is not None:
            found = self.absorbed.coefficients(levels, coefficients if values else levels, more)
            values |= zip(self.absorbed.labels, jnp.unstack(found), strict=True)
        for name in self.coefficients:
            if name not in self.priors:
                self._report(name, values[name])
        return coordinates, levels, values.get(INTERCEPT)

    def _cuts(self, intercept: jax.Array) -> jax.Array:
        """About their mean, which the intercept stands for until the thresholds are reported."""
        cuts = jnp.zeros(1)
        if count := len(self.thresholds) - 1:
            gaps = self._sample("(gaps)", dist.HalfNormal(WIDTH).expand([count]))
            cuts = jnp.append(cuts, jnp.cumsum(gaps))
        cuts -= cuts.mean()
        for name, cut in zip(self.thresholds, jnp.unstack(cuts - intercept), strict=True):
            self._report(name, cut)
        return cuts

    def _root(self, number: int, scale: jax.Array, more: Mapping[str, Any]) -> jax.Array:
        grouping, transform = self.groupings[number], more.get(f"transform{number}")
        names, spreads = grouping.names, more.get(f"spread{number}", [1])
        if transform is None:
            priors = [dist.HalfNormal(WIDTH * scale / spreads[i]) for i in range(len(names))]
            sds = jnp.stack([*map(self._sample, (f"sd({name})" for name in names), priors)])
        else:
            prior = dist.HalfNormal(WIDTH * scale).expand([len(names)])
            sds = self._sample(f"(sd {grouping.label})", prior)
        root = jnp.eye(len(names))
        if grouping.correlated:
            prior = dist.LKJCholesky(len(names), 2.0 if transform is None else 1.0)
            root = self._sample(f"(root {grouping.label})", prior)
        root = sds[:, None] * root
        own = root if transform is None else (transform[:, :, None] * root).sum(1)
        sds = jnp.linalg.norm(own, axis=1)
        for i, name in enumerate(names if transform is not None else ()):
            self._report(f"sd({name})", sds[i])
        for name, (i, j) in grouping.correlations.items():
            self._report(name, own[i] @ own[j] / (sds[i] * sds[j]))
        return root

    def _group_effects(self, number: int, root: jax.Array, more: Mapping[str, Any]) -> jax.Array:
        """Each row's sum of one term's effects."""
        grouping, keys = self.groupings[number], ("group", "levels", "new", "Z", "transform")
        group, levels, new, Z, transform = (more.get(f"{key}{number}") for key in keys)
        shape = [] if Z is None else [len(root)]
        z = numpyro.sample(self.effects_site(number), dist.Normal().expand([levels, *shape]))
        if new:  # Not among the fitted sites, and so drawn from its prior.
            fresh = self._sample(f"(new {grouping.label})", dist.Normal().expand([new, *shape]))
            z = jnp.concatenate([z, fresh])
        if Z is None:
            self._report(grouping.names[0], root[0, 0] * z)
            return root[0, 0] * z[group]
        # A product of matrices would keep the sampler from being compiled as one kernel.
        effects = reduce(operator.add, (z[:, [i]] * root[:, i] for i in range(len(root))))
        own = effects if transform is None else (effects[:, None] * transform).sum(2)
        for i, name in enumerate(grouping.names):
            self._report(name, own[:, i])
        return (effects[group] * Z).sum(1)
