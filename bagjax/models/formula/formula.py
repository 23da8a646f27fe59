"""`bagjax.formula`: a regression written as in R's lme4."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpyro.distributions as dist
import pandas as pd

from bagjax.common.calls import read_call
from bagjax.common.checks import listing, one_of
from bagjax.core.problem import Arrays
from bagjax.models.formula import bases
from bagjax.models.formula.absorbed import Absorbed
from bagjax.models.formula.coordinates import Coordinates
from bagjax.models.formula.design import INTERCEPT, Design
from bagjax.models.formula.evaluation import Evaluator, Learnt, refuse_unless_among
from bagjax.models.formula.families import PROBABILITIES, as_before_0_7, family_named
from bagjax.models.formula.functions import FITTED
from bagjax.models.formula.groups import Grouping
from bagjax.models.formula.model import FormulaModel
from bagjax.models.formula.response import Response
from bagjax.models.formula.smooths import Smooth, straight_part
from bagjax.models.formula.syntax import spelling
from bagjax.models.formula.terms import Specification
from bagjax.models.templates import Data, Template, as_frame

_MOST_TRIALS = 10_000_000
#: The distributions that a prior's text can name.
_PRIORS = (
    *("Beta", "Cauchy", "Exponential", "Gamma", "HalfCauchy", "HalfNormal", "InverseGamma"),
    *("Laplace", "Logistic", "LogNormal", "Normal", "StudentT", "TruncatedNormal", "Uniform"),
)


def formula(
    text: str,
    family: str = "gaussian",
    priors: Mapping[str, Any] | None = None,
    unit: str = "rows",
    link: str | None = None,
) -> "Formula":
    """A model for `bag` or `average`, whose data are then a table.

    Args:
        text: Such as "y ~ x + (1 | group)".
        family: "gaussian", "student-t", "gamma", "lognormal", "weibull", "beta", "bernoulli",
            "binomial", "cumulative", "categorical", "poisson" or "negative-binomial"; or one of
            the last two after "zero-inflated-" or "hurdle-".
        priors: By coefficient, term or parameter: a NumPyro distribution, or its text, such as
            "Normal(0, 1)". The rest get weakly informative priors that are scaled to the data.
        unit: For the binomial family, whether "rows" or single "trials" are resampled.
        link: For bernoulli, binomial and cumulative: "logit" (the default), "probit" or "cloglog".
    """
    Specification.of(text)
    family_named(family, link)
    if one_of("unit", unit, ["rows", "trials"]) == "trials" and family != "binomial":
        raise ValueError("Only the binomial family has trials to resample. Leave unit out.")
    if not isinstance(priors, Mapping | None):
        raise ValueError("priors must map names to distributions, such as {'x': 'Normal(0, 1)'}.")
    given = {name: _distribution(name, prior) for name, prior in (priors or {}).items()}
    return Formula(text, family, given, unit, link)


@dataclass(frozen=True, eq=False)
class Formula(Template):
    text: str
    family: str
    priors: dict[str, dist.Distribution]
    unit: str
    link: str | None = None
    #: The sites of a result that was saved before 0.4, if this is to be that result's model.
    saved_sites: Collection[str] | None = None
    absorbs: bool = True  #: Whether a factor of many levels may be `Absorbed`.
    is_before_0_7: bool = False

    def build(self, data: object) -> tuple[FormulaModel, dict[str, Any]]:
        """An ordinary NumPyro model, and the arguments to call it with."""
        specification, rows = on_table(self.text, data, self._learnt())
        if len(rows) < 3:
            raise ValueError(f"The table has {len(rows)} rows, and a regression needs three.")
        fixed = Design.of(specification.fixed, rows)
        fixed.refuse_if_over()
        model, design = self._model(specification, rows, fixed)
        by_row = model.by_row(rows, design)
        location, scale = model.response.location_and_scale(by_row, model.family.link)
        if self.saved_sites is not None and model.response.support in ("binary", "share"):
            location = -np.mean(by_row.get("offset", 0.0))
        if self.unit == "trials":
            sources, trials = _single_trials(by_row)
            model, by_row = replace(model, source_rows=sources, table_rows=by_row), trials
        arguments = by_row | model.for_whole_table(location, scale)
        return model, arguments | model.guesses(arguments)

    def as_saved(self, version: tuple[int, ...], sites: Collection[str]) -> "Formula":
        """Before 0.4, default priors were independent on standardised columns and centred logits
        at 0, `bs` and `scale` were formulae's, and labels were respaced. Before 0.6, every factor
        was made into columns, which gives the same prior in other coordinates."""
        old = replace(self, absorbs=version >= (0, 6), is_before_0_7=version < (0, 7))
        return replace(old, saved_sites=sites) if version < (0, 4) else old

    def _learnt(self) -> Learnt:
        names = () if self.saved_sites is None else ("bs", "scale")
        own = {name: bases.from_formulae(name) for name in names}
        return Learnt(FITTED | own | {"s": straight_part})

    def _model(
        self, specification: Specification, rows: Evaluator, fixed: Design
    ) -> tuple[FormulaModel, np.ndarray]:
        """With the matrix of its `columns`."""
        is_current, spelt = self.saved_sites is None, set(map(spelling, self.priors))
        response = Response.of(specification.response, self.family, rows)
        groupings = [Grouping.of(bar, rows, spelt, is_current) for bar in specification.bars]
        family = family_named(self.family, self.link)
        family = as_before_0_7(family) if self.is_before_0_7 else family
        smooths = list(Smooth.all_of(specification, rows))
        if family.support == "ordered" and (
            INTERCEPT in self.priors or INTERCEPT not in fixed.terms
        ):
            raise ValueError(
                "The cumulative family has thresholds in the intercept's place. Neither remove the "
                "intercept nor give it a prior."
            )
        if family.support == "classes" and specification.offsets:
            raise ValueError("The categorical family has no one predictor to offset. Leave it out.")
        positive = [*(f"sd({n})" for each in groupings for n in each.names), *family.parameters]
        positive += [each.sd for each in smooths]
        priors = _priors_by_site(self.priors, fixed.labels_by_term, positive)
        absorbed = Absorbed.of(fixed, rows, priors) if self.absorbs and not groupings else None
        columns = absorbed.rest if absorbed else fixed
        design = columns.matrix(rows)
        own = np.array([label in priors for label in columns.labels], bool)
        left = absorbed.by_row(rows, design)[1] if absorbed else design
        coordinates = (
            Coordinates.orthogonal(left, own, columns.precedence)
            if is_current
            else replace(Coordinates.standardised(design, own), missing=0.0)
        )
        coordinates = replace(coordinates, missing=0.0) if absorbed else coordinates
        aliased = [fixed.labels[column] for column in coordinates.aliased]
        link = f" and the {self.link} link" * bool(self.link)
        notes = [f"The model is {self.text}, with family {self.family}{link}.", response.note]
        notes += [*specification.notes, *self._notes(aliased, groupings)]
        model = FormulaModel(
            family,
            response,
            fixed,
            coordinates,
            specification.offsets,
            groupings,
            rows.learnt,
            priors,
            tuple(filter(None, notes)),
            categories=_categories(fixed, design) if groupings else {},
            saved_names={spelling(name): name for name in self.saved_sites or ()},
            absorbed=absorbed,
            smooths=smooths,
        )
        names = Counter([response.name, *fixed.labels, *model.parameters, *model.thresholds])
        for name in (name for name, count in names.items() if count > 1):
            raise ValueError(
                f"Two things in {self.text!r} are called {name!r}. Rename a column, or leave out "
                "a repeated effect."
            )
        return model, design

    def _notes(self, aliased: list[str], groupings: list[Grouping]) -> Iterator[str]:
        if aliased:
            yield f"Left out {listing(aliased)}, which the other columns determine, as R's lm does."
        for each in groupings:
            if not each.correlated and len(each.names) > len(each.effects.terms):
                yield (
                    f"The effects {listing(each.names)} are all independent, as in brms. lme4 "
                    "would let those of one term be correlated."
                )
        if self.family == "binomial":
            yield (
                "Whole rows were resampled, each with all its trials."
                if self.unit == "rows"
                else "Single trials were resampled, as rows of their own."
            )


def on_table(
    text: str, data: Data, learnt: Learnt | None = None
) -> tuple[Specification, Evaluator]:
    """A formula's terms, and the rows that it is to be fitted to."""
    table = as_frame(data)
    specification = Specification.of(text, list(table.columns))
    for name in specification.mentioned:  # Or a misspelt name after a minus would remove nothing.
        refuse_unless_among(name, table)
    return specification, Evaluator(table, learnt or Learnt(), are_fitted=True)


def has_prior_for(model: FormulaModel, name: str) -> bool:
    known = [*model.fixed.terms, *model.fixed.labels, *model.parameters]
    return spelling(name) in map(spelling, known)


def _categories(fixed: Design, design: np.ndarray) -> Arrays:
    """For each term that has a coefficient for all of its values but one, which each row has."""
    found, place = {}, {label: number for number, label in enumerate(fixed.labels)}
    for term, labels in fixed.labels_by_term.items():
        own = design[:, [place[label] for label in labels]]
        codes, distinct = pd.factorize((own * np.cos(np.arange(len(labels)))).sum(1))
        if 1 < len(distinct) <= len(labels) + 1:
            found[term] = codes
    return found


def _priors_by_site(
    given: dict[str, dist.Distribution], terms: dict[str, list[str]], positive: list[str]
) -> dict[str, dist.Distribution]:
    """A prior for a term is one for each of its columns that has none of its own."""
    sites = [*(label for labels in terms.values() for label in labels), *positive]
    known, named = list(dict.fromkeys([*terms, *sites])), {}
    for name, prior in given.items():
        alike = [each for each in known if spelling(each) == spelling(str(name))]
        named[one_of("A name in priors", alike[0] if len(alike) == 1 else name, known)] = prior
    for name in (name for name in positive if name in named and named[name].support(-1e-9)):
        raise ValueError(f"The prior for {name!r} must be on positive values, as HalfNormal is.")
    for name in (
        k for k in PROBABILITIES if k in positive and k in named and named[k].support(1.001)
    ):
        raise ValueError(f"The prior for {name!r} must be on values from 0 to 1, as Beta is.")
    return {label: prior for name, prior in named.items() for label in terms.get(name, ())} | named


def _single_trials(by_row: Arrays) -> tuple[np.ndarray, Arrays]:
    """The row that each trial comes from, and the entries with a row for each trial."""
    trials = by_row["trials"]
    if trials.sum() > _MOST_TRIALS:
        raise ValueError(f"There are over {_MOST_TRIALS:,} trials. Use unit='rows'.")
    rows = np.repeat(np.arange(len(trials)), trials)
    number = np.arange(len(rows)) - (np.cumsum(trials) - trials)[rows]
    found = {name: values[rows] for name, values in by_row.items()}
    return rows, found | {"y": (number < found["y"]).astype(int), "trials": np.ones(len(rows), int)}


def _distribution(name: str, prior: str | dist.Distribution) -> dist.Distribution:
    if isinstance(prior, str):
        prior = read_call(f"The prior for {name!r}", prior, {k: getattr(dist, k) for k in _PRIORS})
    if not isinstance(prior, dist.Distribution) or prior.shape() or prior.support.is_discrete:
        raise ValueError(
            f"The prior for {name!r} must be a NumPyro distribution of one real number, such as "
            f"Normal(0, 1) or HalfNormal(2), not {prior!r}."
        )
    return prior
