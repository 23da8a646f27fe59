"""The posteriors of bootstrap data sets from the standard fit alone, by expanding in the counts.

To first order, counts move a posterior by the sum of their units' slopes. To second order they
change its precision too, which matters where a few units hold much of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bagjax.posteriors.job import Job
from bagjax.posteriors.model.influence import Influence, affordable, standardised
from bagjax.resample import Resampler

#: The least share of its precision that a posterior is taken to keep.
_LEAST_PRECISION = 1e-3


@dataclass(frozen=True, eq=False)
class Moments:
    """Of quantities in each data set, shaped (data set, quantity), in standard posterior sds."""

    means: np.ndarray
    sds: np.ndarray
    linear_means: np.ndarray
    #: By quantity, over all possible counts: the linear means' mean and variance, and their sd.
    shift: np.ndarray
    variance: np.ndarray
    linear_sd: np.ndarray

    @classmethod
    def of(cls, influence: Influence, resampler: Resampler) -> "Moments":
        _, slopes, leverages, _ = influence
        if not np.isfinite(slopes + leverages).all():
            raise ValueError("The model has no finite density at its posterior mean. Bag it.")
        # Where leverage follows slope in most units, as for a scale, it only reflects the
        # coordinate that was used, and third derivatives would cancel it.
        offsets = leverages - leverages.mean(0)
        following = np.median(offsets / np.where(slopes == 0, np.inf, slopes), axis=0) * slopes
        follows = np.median(abs(offsets - following), axis=0) < np.median(abs(offsets), axis=0) / 2
        both = np.hstack([slopes, leverages - follows * following])
        pulls, changes = np.split(resampler.sums(both) - both.sum(0), 2, axis=1)
        # A data set of another size scales the precision that the data give, but not the prior's.
        usual = np.split((resampler.size / resampler.num_units - 1) * both.sum(0), 2)
        own, precision = (np.maximum(1 + each, _LEAST_PRECISION) for each in (changes, usual[1]))
        variance = resampler.spread(slopes)[1].diagonal() / precision**2
        linear = pulls / precision, usual[0] / precision, variance, precision**-0.5
        return cls(pulls / own, own**-0.5, *linear)

    @property
    def mean(self) -> np.ndarray:
        return self.shift + (self.means - self.linear_means).mean(0)

    def covariances(self, correlation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Within and between data sets. The linear means show the error of taking only some."""
        scale = np.sqrt(self.variance / self.linear_means.var(0).clip(1e-300))
        offsets, count = (self.means - self.means.mean(0)) * scale, len(self.means)
        return correlation * (self.sds.T @ self.sds) / count, offsets.T @ offsets / count

    @property
    def suspicion(self) -> np.ndarray:
        """For each data set, how far apart the first and second orders are."""
        return self.distances(self.linear_means, self.linear_sd, slice(None)).max(1)

    def distances(self, means: np.ndarray, sds: np.ndarray, which: Any) -> np.ndarray:
        """From some data sets' moments: squared, and as shares of the linear bagged variance."""
        squares = (means - self.means[which]) ** 2 + (sds - self.sds[which]) ** 2
        return squares / (self.variance + self.linear_sd**2)


@dataclass(frozen=True, eq=False)
class Expansion:
    """Of a model's log evidence (Spencer and Miller), in coordinates that whiten its posterior."""

    #: A row for each unit: its log likelihood, its share of the precision, and then its slopes.
    table: np.ndarray
    log_evidence: float

    @staticmethod
    def obstacle(job: Job) -> str | None:
        """Why this model's evidence cannot be expanded, if it cannot."""
        if job.own_latents:
            return "its units have effects of their own"
        if not affordable({"": job.dimension}, job.units.count):
            return "it has too many parameters"
        return None

    @classmethod
    def of(
        cls, job: Job, resampler: Resampler, draws: np.ndarray, log_evidence: float
    ) -> "Expansion":
        """`draws` are unconstrained, and shaped (draw, coordinate)."""
        whitened = np.linalg.svd(standardised(draws)[0], full_matrices=False).U
        found = job.influence(resampler, draws, whitened * np.sqrt(len(draws)))
        # The curvature corrects the draws' own estimate of the posterior's width. One share for all
        # directions is steadier than one for each, and alike in models that are alike.
        share = found.leverages.sum(1) / max(job.dimension, 1)
        slopes = found.slopes / np.sqrt(found.curvature)
        return cls(np.column_stack([found.terms, share, slopes]), log_evidence)


def log_evidences(
    expansions: Sequence[Expansion], resampler: Resampler
) -> tuple[np.ndarray, np.ndarray]:
    """To first and to second order in the counts, each shaped (replicate, model)."""
    tables = [each.table for each in expansions]
    together = np.hstack(tables)
    changes = resampler.sums(together) - together.sum(0)
    ends = np.cumsum([table.shape[1] for table in tables])[:-1]
    first, second = [], []
    for each, change in zip(expansions, np.split(changes, ends, axis=1), strict=True):
        # Their variance term is the start of this normal integral, which also holds far from M = N.
        precision = np.maximum(1 + change[:, 1:2], _LEAST_PRECISION)
        first.append(each.log_evidence + change[:, 0])
        second.append(first[-1] + (change[:, 2:] ** 2 / precision - np.log(precision)).sum(1) / 2)
    return np.column_stack(first), np.column_stack(second)
