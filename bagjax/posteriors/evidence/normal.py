"""A normal approximation to the posterior of each lane, whose evidence is known to be 1."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bagjax.posteriors.model.density import Selection
from bagjax.posteriors.nuts.metric import Metric
from bagjax.posteriors.nuts.program import POINTS, Program

_VALUES_AT_ONCE = 2**22


class Normal(NamedTuple):
    mean: np.ndarray  #: (lane, coordinate)
    metric: Metric  #: A root of the covariance.

    @classmethod
    def fitted(cls, metric: Metric, draws: np.ndarray, gradients: np.ndarray) -> "Normal":
        """The gradient's mean is known to be 0, so regressing on it sharpens the draws' mean."""
        centre = draws.mean(1, keepdims=True)
        z, gradients = metric.whiten(draws - centre), metric.whiten_gradient(gradients)
        with np.errstate(all="ignore"):
            shift = -(z * gradients).mean(1) / gradients.var(1) * gradients.mean(1)
        shift = np.nan_to_num(shift, posinf=0, neginf=0)
        return cls((centre + metric.colour(shift[:, None]))[:, 0], metric)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return self._at_whitened(self.metric.whiten(points - self.mean[:, None]))

    def draws(self, generators: Sequence[np.random.Generator], count: int) -> np.ndarray:
        return self.mean[:, None] + self.metric.colour(self._noise(generators, count))

    def log_ratios(
        self,
        program: Program,
        rows: Selection,
        lanes: np.ndarray,
        generators: Sequence[np.random.Generator],
        count: int,
    ) -> np.ndarray:
        """The log of the model's density over this one, at `count` new draws for each lane."""
        step = POINTS * max(_VALUES_AT_ONCE // (POINTS * max(self.mean.size, 1)), 1)
        parts = []
        for start in range(0, count, step):
            z = self._noise(generators, min(step, count - start))
            potentials = program.potentials(rows, lanes, self.mean[:, None] + self.metric.colour(z))
            # The sampler, too, takes an undefined density for zero.
            parts.append(
                np.where(np.isnan(potentials), -np.inf, -potentials) - self._at_whitened(z)
            )
        return np.concatenate(parts, axis=1)

    @property
    def log_peak(self) -> np.ndarray:
        """The log density at the mean."""
        volume = np.linalg.slogdet(self.metric.dense)[1] + np.log(self.metric.scale).sum(-1)
        return -volume - self.mean.shape[1] / 2 * np.log(2 * np.pi)

    def _at_whitened(self, z: np.ndarray) -> np.ndarray:
        return self.log_peak[:, None] - np.einsum("lnd,lnd->ln", z, z) / 2

    def _noise(self, generators: Sequence[np.random.Generator], count: int) -> np.ndarray:
        return np.stack([each.standard_normal((count, self.mean.shape[1])) for each in generators])
