"""Control variates, as weights on the replicates.

A control is a number for each replicate whose expectation is known to be 0. The weights are those
nearest to equal, in entropy, under which the controls average 0. Means, spreads and quantiles then
all come from one mixture, and so agree with each other and keep to a parameter's support.
"""

from typing import NamedTuple

import numpy as np

#: Fewer replicates cannot show how good a control is.
FEWEST_REPLICATES = 20
_STEPS = 12


class Calibration(NamedTuple):
    """Each field has a leading axis over quantities."""

    weights: np.ndarray  #: (replicate,)
    #: (replicate, control): `basis @ basis.mT` takes values to what the controls explain of them.
    basis: np.ndarray

    @classmethod
    def equal(cls, quantities: int, replicates: int) -> "Calibration":
        shape = quantities, replicates
        return cls(np.full(shape, 1 / replicates), np.zeros((*shape, 0)))

    @classmethod
    def of(cls, controls: np.ndarray, values: np.ndarray) -> "Calibration":
        """`controls`, shaped (quantity, replicate, control), have true variances near 1.

        They are heeded as far as they explain `values`, so that poor ones do no harm.
        """
        count, size = controls.shape[1:]
        controls, values = (np.nan_to_num(a, posinf=0, neginf=0) for a in (controls, values))
        centred = controls - controls.mean(1, keepdims=True)
        root = np.linalg.cholesky(centred.mT @ centred / count + 1e-4 * np.eye(size))
        controls, centred = (each @ np.linalg.inv(root).mT for each in (controls, centred))
        offsets = values - values.mean(1, keepdims=True)
        explained = np.square(offsets[:, None] @ centred / count).sum((1, 2))
        explained = explained / np.maximum(offsets.var(1), 1e-300) - size / count
        ridge = 2 * size / count * (1 / explained.clip(1e-9, 1) - 1)[:, None, None]

        tilt = np.zeros((len(controls), size, 1))
        for _ in range(_STEPS):
            logs = controls @ tilt
            weights = np.exp(logs - logs.max(1, keepdims=True))
            weights /= weights.sum(1, keepdims=True)
            mean = controls.mT @ weights
            curvature = controls.mT @ (weights * controls) - mean @ mean.mT
            imbalance = mean + ridge * tilt
            if np.abs(imbalance).max(initial=0) < 1e-12:
                break
            tilt -= np.linalg.solve(curvature + (ridge + 1e-9) * np.eye(size), imbalance).clip(
                -1, 1
            )
        # Replicates that lack a rare event cannot be weighted to look as if they had it.
        sound = (np.abs(imbalance).max(1) < 1e-6) & (count * np.square(weights).sum(1) < 3)
        basis = sound[..., None] * centred / np.sqrt(count * (1 + ridge))
        return cls(np.where(sound, weights[..., 0], 1 / count), basis)

    @classmethod
    def of_linear(cls, linear: np.ndarray, values: np.ndarray) -> "Calibration":
        """From a control shaped (quantity, replicate), with variance 1 or else all 0."""
        square = (linear**2 - linear.any(1, keepdims=True)) / np.sqrt(2)
        return cls.of(np.stack([linear, square], axis=2), values)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Of values shaped (quantity, replicate). Centring first keeps a constant as it is."""
        centre = values.mean(1, keepdims=True)
        return centre[:, 0] + (self.weights * (values - centre)).sum(1)

    def explained(self, values: np.ndarray) -> np.ndarray:
        offsets = values - values.mean(1, keepdims=True)
        return (self.basis @ (self.basis.mT @ offsets[..., None]))[..., 0]

    def error(self, values: np.ndarray) -> np.ndarray:
        """Of `mean`, from the residual that each replicate has when it is left out."""
        count = values.shape[1]
        if count == 1:
            return np.full(len(values), np.nan)
        residuals = values - values.mean(1, keepdims=True) - self.explained(values)
        residuals /= (1 - 1 / count - np.square(self.basis).sum(2)).clip(0.1)
        return np.linalg.norm(self.weights * residuals, axis=1) * np.sqrt(1 - 1 / count)
