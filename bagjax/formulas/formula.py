"""`bagjax.formula`: a regression written as in R's lme4."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpyro.distributions as dist
import pandas as pd

from bagjax.checks import one_of
from bagjax.formulas.families import FAMILIES, Response
from bagjax.formulas.matrices import INTERCEPT, Matrix, evaluated, typed
from bagjax.formulas.model import Grouping, Regression
from bagjax.formulas.parse import Parsed, described
from bagjax.posteriors.model.templates import Template, as_frame
from bagjax.readers.calls import read_call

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
) -> "Formula":
    """A model for `bag` or `average`, whose data are then a table.

    Args:
        text: Such as "y ~ x + (1 | group)".
        family: "gaussian", "student-t", "bernoulli", "binomial", "poisson" or "negative-binomial".
        priors: By coefficient, term or parameter: a NumPyro distribution, or its text, such as
            "Normal(0, 1)". The rest get weakly informative priors that are scaled to the data.
        unit: For the binomial family, whether "rows" or single "trials" are resampled.
    """
    Parsed.of(text)
    one_of("family", family, FAMILIES)
    if one_of("unit", unit, ["rows", "trials"]) == "trials" and family != "binomial":
        raise ValueError("Only the binomial family has trials to resample. Leave unit out.")
    if not isinstance(priors, Mapping | None):
        raise ValueError("priors must map names to distributions, such as {'x': 'Normal(0, 1)'}.")
    return Formula(text, family, {k: _distribution(k, v) for k, v in (priors or {}).items()}, unit)


@dataclass(frozen=True, eq=False)
class Formula(Template):
    text: str
    family: str
    priors: dict[str, Any]
    unit: str

    def build(self, data: Any) -> tuple[Regression, dict[str, Any]]:
        """An ordinary NumPyro model, and the arguments to call it with."""
        model = self.on(table := as_frame(data))
        for name in self.priors:
            one_of("A name in priors", name, prior_names(model))
        positive = [n for n in model.shown if n not in model.fixed.labels and n in self.priors]
        for name in (n for n in positive if self.priors[n].support(-1e-9)):
            raise ValueError(
                f"The prior for {name!r} must be on positive values, as HalfNormal is."
            )
        entries = model.entries(table)
        if self.unit == "rows":
            return model, entries
        trials = entries["trials"]
        if trials.sum() > _MOST_TRIALS:
            raise ValueError(f"There are over {_MOST_TRIALS:,} trials. Use unit='rows'.")
        rows = np.repeat(np.arange(len(trials)), trials)
        number = np.arange(len(rows)) - (np.cumsum(trials) - trials)[rows]
        entries |= {name: entries[name][rows] for name in model.encode(table)}
        entries |= {"y": (number < entries["y"]).astype(int), "trials": np.ones(len(rows), int)}
        return replace(model, source_rows=rows), entries

    def on(self, table: pd.DataFrame) -> Regression:
        parsed = Parsed.of(self.text, list(table.columns))
        if len(table) < 3:
            raise ValueError(f"The table has {len(table)} rows, and a regression needs three.")
        response, fixed = (
            Response.of(parsed.response, self.family, table),
            Matrix.of(parsed.fixed, table),
        )
        groupings = [
            Grouping.of(bar.factor, Matrix.of(bar.effects, table), bar.correlated, table)
            for bar in parsed.bars
        ]
        # A prior for a term is one for each of its columns.
        by_term = {
            c: prior for name, prior in self.priors.items() for c in fixed.terms.get(name, ())
        }
        notes = [f"The model is {self.text}, with family {self.family}."]
        if response.levels:
            notes.append(
                f"It gives the probability of {response.levels[1]!r}, not {response.levels[0]!r}."
            )
        if self.family == "binomial":
            notes.append(
                "Whole rows were resampled, each with all its trials."
                if self.unit == "rows"
                else "Single trials were resampled, as rows of their own."
            )
        model = Regression(
            FAMILIES[self.family], response, fixed, groupings, by_term | self.priors, tuple(notes)
        )
        names = [response.name, *model.shown]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"Two things in {self.text!r} are called {twice[0]!r}. Rename one.")
        return model


def prior_names(model: Regression) -> list[str]:
    return [name for name in [*model.fixed.terms, *model.shown] if not name.startswith("cor(")]


def selection_arguments(text: str, table: pd.DataFrame) -> dict[str, Any]:
    """The arguments of `bagjax.select` that a formula stands for."""
    parsed = Parsed.of(text, list(table.columns))
    terms = {term.name: term for term in described(parsed.fixed).common_terms}
    if parsed.bars or any(name.startswith("offset(") for name in terms):
        raise ValueError(
            "Selection takes no group terms or offsets. Leave them out of the formula."
        )
    intercept = terms.pop(INTERCEPT, None) is not None
    X: dict[str, Any] = {}
    groups, interactions = {}, []
    for name, term in terms.items():
        if len(term.components) > 1:
            interactions.append([part.name for part in term.components])
        elif name in table:
            X[name] = typed(table, [name])[name].array
        else:
            quoted = name
            for variable in sorted(
                (v for v in term.var_names if v and not v.isidentifier()), key=len, reverse=True
            ):
                quoted = quoted.replace(variable, f"`{variable}`")
            matrix = Matrix.of(quoted, table)
            X |= dict(zip(matrix.labels[1:], matrix.values.T[1:], strict=True))
            groups[name] = matrix.labels[1:]
    found = {
        "X": pd.DataFrame(X, table.index),
        "y": evaluated(parsed.response, table),
        "groups": groups,
    }
    return found | {"interactions": interactions} | ({} if intercept else {"intercept": False})


def _distribution(name: str, prior: Any) -> Any:
    if isinstance(prior, str):
        prior = read_call(f"The prior for {name!r}", prior, {k: getattr(dist, k) for k in _PRIORS})
    if not isinstance(prior, dist.Distribution) or prior.shape() or prior.support.is_discrete:
        raise ValueError(
            f"The prior for {name!r} must be a NumPyro distribution of one real number, such as "
            f"Normal(0, 1) or HalfNormal(2), not {prior!r}."
        )
    return prior
