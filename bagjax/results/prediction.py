"""Predictions on new data, from the draws of a standard or a bagged posterior."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bagjax.checks import listing, names_among, probability
from bagjax.posteriors.job import Job
from bagjax.posteriors.model import predictive
from bagjax.posteriors.model.new_data import NewData
from bagjax.posteriors.model.predictive import Predictor
from bagjax.results import health, tables
from bagjax.results.ensemble import Ensemble, pick, refuse_if_too_many
from bagjax.results.tables import Draws, Names


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """One simulated value for each posterior draw. They are made when needed, in blocks of rows."""

    _blocks: Callable[[], Iterator[tuple[int, Draws]]]
    _summarise: Callable[[Draws, float], pd.DataFrame]
    _size: int
    level: float
    #: Latent sites that were drawn from their prior, as the new rows are taken for new units.
    drawn_afresh: tuple[str, ...]

    @cached_property
    def draws(self) -> Draws:
        """By site, shaped (replicate or chain, draw, row, ...)."""
        refuse_if_too_many(self._size)
        blocks = [block for _, block in self._blocks()]
        if len(blocks) == 1:
            return blocks[0]
        return {name: np.concatenate([b[name] for b in blocks], axis=2) for name in blocks[0]}

    def summary(self, level: float | None = None) -> pd.DataFrame:
        """A row for each predicted value: its mean, sd, interval and Monte Carlo errors."""
        return self._summary.copy() if level in (None, self.level) else self._table(level)

    @property
    def mean(self) -> pd.Series:
        return self._summary["mean"].copy()

    @property
    def interval(self) -> pd.DataFrame:
        return self._summary[["lower", "upper"]].copy()

    @cached_property
    def _summary(self) -> pd.DataFrame:
        return self._table(self.level)

    def _table(self, level: Any) -> pd.DataFrame:
        parts: dict[str, list[pd.DataFrame]] = {}
        for start, block in self._blocks():
            for name, values in block.items():
                table = self._summarise({name: values}, level)
                parts.setdefault(name, []).append(
                    table.set_axis(tables.labels({name: values}, start))
                )
        return pd.concat([table for site in parts.values() for table in site])

    def __repr__(self) -> str:
        table = self._summary[["mean", "sd", "lower", "upper"]]
        text = f"Predictions, with {self.level * 100:g}% intervals.\n{table!r}"
        if self.drawn_afresh:
            text += f"\nThese are new units: site {listing(self.drawn_afresh)} came from its prior."
        return text


@dataclass(frozen=True, eq=False, repr=False)
class Classification:
    """Class probabilities: tables with a row for each new row, and a column for each class."""

    probabilities: pd.DataFrame
    mcse: pd.DataFrame
    #: The central interval of each probability, over parameters and models.
    lower: pd.DataFrame
    upper: pd.DataFrame

    @property
    def classes(self) -> pd.Series:
        """The most probable class of each row, which is the best choice under 0-1 loss."""
        return self.probabilities.idxmax(axis=1).rename("class")

    def __repr__(self) -> str:
        table = self.probabilities.add_prefix("P(").add_suffix(")").assign(best=self.classes)
        return f"Class probabilities.\n{table!r}"


class Predicting:
    """Prediction, for a result that can say which models it mixes, and with what weights."""

    @property
    def problems(self) -> str | None:
        """An account of what failed its checks, with remedies; None if nothing did."""
        raise NotImplementedError

    def predict(
        self,
        data: Any,
        sites: Names = None,
        level: float = 0.9,
        num_draws: int | None = None,
        seed: int = 0,
        *,
        parameters: str = "posterior",
    ) -> Prediction:
        """The predictive distribution on new rows.

        Args:
            data: The new rows' entries. The response and constants may be left out.
            sites: Observed or deterministic sites; by default the responses.
            level: The intervals' probability.
            num_draws: How many draws of each replicate or chain to use; by default all.
            seed: Fixes the simulated values.
            parameters: "prior" draws each model's parameters from its prior instead.
        """
        health.announce(self.problems)
        ensemble, new = self._on(data, "predict", num_draws, seed, parameters)
        predictors = _alike([predictive.simulator(each, each.outputs(sites)) for each in new])
        names = predictors[0].names

        def blocks() -> Iterator[tuple[int, Draws]]:
            start = 0
            for values in ensemble.simulated(predictors):
                yield start, dict(zip(names, values, strict=True))
                start += values[0].shape[2] if values[0].ndim > 2 else 0

        size = math.prod(ensemble.shape) * new[0].binding.sites.num_values(names)
        fresh = tuple(sorted(frozenset().union(*(each.fresh for each in new))))
        return Prediction(blocks, self._table, size, probability("level", level), fresh)

    def classify(
        self,
        data: Any,
        response: str | None = None,
        level: float = 0.9,
        num_draws: int | None = None,
        seed: int = 0,
        *,
        parameters: str = "posterior",
    ) -> Classification:
        """The probability of each class for new rows, and the most probable class.

        `response` names the data entry that holds the class, where that is ambiguous. The other
        arguments are those of `predict`.
        """
        health.announce(self.problems)
        probability("level", level)
        ensemble, new = self._on(data, "classify", num_draws, seed, parameters)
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
        return Classification(
            *(
                pd.DataFrame(whole[column].to_numpy().reshape(-1, len(classes)), index, classes)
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
        parameters: str = "posterior",
    ) -> pd.Series:
        """The log density of each new row, response included.

        With `sites`, it is the density of those observed sites given the row's others.
        """
        health.announce(self.problems)
        ensemble, new = self._on(data, "log_predictive_density", num_draws, seed, parameters)
        given = []
        if sites is not None:
            wanted = (names_among("sites", sites, each.weighting.rows.sites) for each in new)
            given = _alike(list(map(predictive.simulator, new, wanted)))
        joint = [predictive.density(each) for each in new]
        values = ensemble.log_density(joint, [each for each in given if each.is_weighted])
        return pd.Series(values, _index(data, len(values)), name="log_predictive_density")

    def _on(
        self, data: Any, purpose: str, num_draws: int | None, seed: int, parameters: str
    ) -> tuple[Ensemble, list[NewData]]:
        jobs, draws, log_weights = self._members(purpose)
        ensemble = Ensemble.of(draws, log_weights, num_draws, seed, parameters).of_latents(jobs)
        return ensemble, self._new_data(jobs, data)

    def _new_data(self, jobs: list[Job], data: Any) -> list[NewData]:
        return [job.new_data(data) for job in jobs]

    def _members(self, purpose: str) -> tuple[list[Job], list[Draws], np.ndarray]:
        """The models, their draws, and their log weights shaped (replicate or chain, model)."""
        raise NotImplementedError

    def _table(self, draws: Draws, level: float) -> pd.DataFrame:
        raise NotImplementedError


def _alike(predictors: list[Predictor]) -> list[Predictor]:
    """Models may name a response differently, but must predict the same things."""

    def described(each: Predictor) -> list[tuple[int, ...]]:
        return [each.new.binding.sites.shape(name) for name in each.names]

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
