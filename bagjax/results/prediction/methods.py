"""Predictions on new data, from the draws of a standard or a bagged posterior."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bagjax.common.checks import listing, names_among, one_of, probability
from bagjax.models.numpyro import predictive, unmerged
from bagjax.models.numpyro.new_data import NewData
from bagjax.models.numpyro.predictive import Predictor
from bagjax.models.numpyro.problem import NumPyroProblem
from bagjax.models.templates import Built
from bagjax.results import health
from bagjax.results.prediction.ensemble import Ensemble, pick
from bagjax.results.prediction.values import Classification, Prediction
from bagjax.results.tables import Draws, Names


class Predicting:
    """Prediction, for a result that can say which models it mixes, and with what weights."""

    @property
    def problems(self) -> str | None:
        """A message about what failed its checks, with remedies; None if nothing did."""
        raise NotImplementedError

    def predict(
        self,
        data: Any = None,
        sites: Names = None,
        level: float = 0.9,
        num_draws: int | None = None,
        seed: int = 0,
        *,
        groups: str | None = None,
        parameters: str = "posterior",
    ) -> Prediction:
        """The predictive distribution on new rows, or on the fitted ones.

        Args:
            data: The new rows' entries. The response and constants may be left out. None for the
                fitted rows.
            sites: Observed or deterministic sites; by default the responses.
            level: The intervals' probability.
            num_draws: How many draws of each replicate or chain to use. By default all, up to
                64,000 in the whole bag.
            seed: Fixes the simulated values.
            groups: "known", as by default, gives a fitted group its own effects. "new" draws every
                group's from the population, and "none" sets them to zero and needs no labels.
            parameters: "prior" draws each model's parameters from its prior instead.
        """
        health.announce(self.problems)
        ensemble, new = self._on(data, "predict", num_draws, seed, groups, parameters)
        predictors = _alike([predictive.simulator(each, each.outputs(sites)) for each in new])
        names = predictors[0].names
        # Draws that a new row reweights are all needed, since few of them may count.
        if num_draws is None and not predictors[0].is_weighted:
            ensemble = ensemble.economical()

        def blocks() -> Iterator[tuple[int, Draws]]:
            start = 0
            for values in ensemble.simulated(predictors):
                yield start, dict(zip(names, values, strict=True))
                start += values[0].shape[2] if values[0].ndim > 2 else 0

        size = math.prod(ensemble.shape) * new[0].num_values(names)
        fresh = tuple(sorted(frozenset().union(*(each.fresh | each.added for each in new))))
        return Prediction(blocks, self._table, size, probability("level", level), fresh)

    def classify(
        self,
        data: Any = None,
        response: str | None = None,
        level: float = 0.9,
        num_draws: int | None = None,
        seed: int = 0,
        *,
        groups: str | None = None,
        parameters: str = "posterior",
    ) -> Classification:
        """The probability of each class for new rows, and the most probable class.

        `response` names the data entry that holds the class, where that is ambiguous. The other
        arguments are those of `predict`.
        """
        health.announce(self.problems)
        probability("level", level)
        ensemble, new = self._on(data, "classify", num_draws, seed, groups, parameters)
        entries, choices = zip(*(each.classes(response) for each in new), strict=True)
        classes = np.unique(np.concatenate(choices))
        predictors = [
            predictive.classifier(*pair, classes) for pair in zip(new, entries, strict=True)
        ]
        parts = []
        length = ensemble.block_length(predictors, len(classes))
        for (values,), weights in ensemble.weighted(predictors, length):
            drawn = pick(values, ensemble.resampled(weights), 0)
            table = self._table({predictive.PROBABILITY: drawn}, level)
            exact = np.einsum("rcn,rcnk->nk", weights, values) / len(weights)
            parts.append(table.assign(mean=exact.ravel()))
        whole, index = pd.concat(parts), _index(data, new[0].num_rows)
        built = new[0].model.inputs.original
        labels = (built.class_labels if isinstance(built, Built) else None) or classes
        return Classification(
            *(
                pd.DataFrame(whole[column].to_numpy().reshape(-1, len(classes)), index, labels)
                for column in ("mean", "mcse_mean", "lower", "upper")
            )
        )

    def log_predictive_density(
        self,
        data: Any,
        seed: int = 0,
        *,
        sites: Names = None,
        num_draws: int | None = None,
        groups: str | None = None,
        parameters: str = "posterior",
    ) -> pd.Series:
        """The log density of each new row, response included.

        With `sites`, it is the density of those observed sites given the row's others.
        """
        health.announce(self.problems)
        ensemble, new = self._on(
            data, "log_predictive_density", num_draws, seed, groups, parameters
        )
        given = []
        if sites is not None:
            wanted = (names_among("sites", sites, each.model.rows.sites) for each in new)
            given = _alike(list(map(predictive.simulator, new, wanted)))
        joint = [predictive.density(each) for each in new]
        values = ensemble.log_density(joint, [each for each in given if each.is_weighted])
        return pd.Series(values, _index(data, len(values)), name="log_predictive_density")

    def _on(
        self,
        data: Any,
        purpose: str,
        num_draws: int | None,
        seed: int,
        groups: str | None,
        parameters: str,
    ) -> tuple[Ensemble, list[NewData]]:
        problems, draws, log_weights = self._members(purpose)
        ensemble = Ensemble.of(draws, log_weights, num_draws, seed, parameters)
        if groups is not None and one_of("groups", groups, ["known", "new", "none"]) != "known":
            _refuse_without_effects(problems, groups)
        edit = unmerged.as_written if purpose == "predict" else unmerged.given_states
        problems = [each.with_model(edit) for each in problems]
        new = self._new_data(problems, data, groups)
        return ensemble.of_latents([each.fitted_latents for each in new]), new

    def _new_data(
        self, problems: list[NumPyroProblem], data: Any, groups: str | None
    ) -> list[NewData]:
        return [NewData.of(problem, data, groups) for problem in problems]

    def _members(self, purpose: str) -> tuple[list[NumPyroProblem], list[Draws], np.ndarray]:
        """The models, their draws, and their log weights shaped (replicate or chain, model)."""
        raise NotImplementedError

    def _table(self, draws: Draws, level: float) -> pd.DataFrame:
        raise NotImplementedError


def _refuse_without_effects(problems: list[NumPyroProblem], groups: str) -> None:
    """The user may take a site for group effects that bagjax takes for a fixed factor."""
    latents = (each.model.sites.latent.items() for each in problems)
    fixed = {name for each in latents for name, site in each if site.indexed_by is not None}
    if fixed and not any(each.group_effects | each.own_latents for each in problems):
        raise ValueError(
            f"groups={groups!r} needs group effects, and site {listing(sorted(fixed))} is not "
            "pooled over one set of groups. Fit with clusters= its labels, or leave groups out."
        )


def _alike(predictors: list[Predictor]) -> list[Predictor]:
    """Models may name a response differently, but must predict the same things."""

    def described(each: Predictor) -> list[tuple[int, ...]]:
        return [each.new.shape(name) for name in each.names]

    first = predictors[0]
    for number, other in enumerate(predictors):
        if sorted(other.names) == sorted(first.names):
            predictors[number] = other = replace(other, names=first.names, reports=first.names)
        renamed = other.names != first.names and len(first.names) > 1
        if (
            renamed
            or described(other) != described(first)
            or other.is_weighted != first.is_weighted
        ):
            raise ValueError(
                f"One model predicts site {listing(first.names)} and another "
                f"{listing(other.names)}, and those do not match. Give the models' observed sites "
                "the same names and shapes."
            )
    return predictors


def _index(data: Any, rows: int) -> pd.Index | None:
    return data.index if isinstance(data, pd.DataFrame) and len(data) == rows else None
