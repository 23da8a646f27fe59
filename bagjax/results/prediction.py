"""Predictions on new data, from the draws of a standard or a bagged posterior."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bagjax.checks import listing, probability, whole_number
from bagjax.posteriors.job import Job
from bagjax.posteriors.model.predictive import refuse_if_too_many
from bagjax.results import tables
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


def predict(
    job: Job,
    draws: Draws,
    summarise: Callable[[Draws, float], pd.DataFrame],
    data: Any,
    sites: Names,
    level: float,
    num_draws: int | None,
    seed: int,
) -> Prediction:
    new = job.new_data(data)
    names = new.outputs(sites)
    seed = whole_number("seed", seed, least=0)
    shape, pooled = _pooled(job, draws, num_draws)

    def blocks() -> Iterator[tuple[int, Draws]]:
        for start, block in new.simulate(pooled, names, seed):
            yield (
                start,
                {name: block[name].reshape(*shape, *block[name].shape[1:]) for name in names},
            )

    size = shape[0] * shape[1] * new.num_rows * len(names)
    return Prediction(
        blocks, summarise, size, probability("level", level), tuple(sorted(new.fresh))
    )


def log_predictive_density(job: Job, draws: Draws, data: Any, seed: int) -> pd.Series:
    seed = whole_number("seed", seed, least=0)
    values = job.new_data(data).log_density(_pooled(job, draws, None)[1], seed)
    index = data.index if isinstance(data, pd.DataFrame) and len(data) == len(values) else None
    return pd.Series(values, index, name="log_predictive_density")


def _pooled(job: Job, draws: Draws, num_draws: int | None) -> tuple[tuple[int, int], Draws]:
    """The fitted latent sites along one axis, and the two axes that it stands for."""
    runs, length = next(iter(draws.values())).shape[:2]
    kept = length if num_draws is None else min(whole_number("num_draws", num_draws, 1), length)
    which = np.arange(kept) * length // kept
    fitted = job.weighting.binding.sites.latent.keys() - job.own_latents
    pooled = {
        k: v[:, which].reshape(runs * kept, *v.shape[2:]) for k, v in draws.items() if k in fitted
    }
    return (runs, kept), pooled
