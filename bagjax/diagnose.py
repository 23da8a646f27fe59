"""Effective sample size and split R-hat, for many runs and quantities at once.

The definitions are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021). This is NumPy
because both rest on sorting, which XLA does many times slower on a CPU.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft, special


class Mixing(NamedTuple):
    ess: np.ndarray
    r_hat: np.ndarray


def mixing(draws: np.ndarray) -> Mixing:
    """Bulk ESS and rank-normalised split R-hat of draws shaped (..., chain, draw, quantity).

    Both come back shaped (..., quantity). A quantity that never moves, or is not finite, gets
    ESS 0 and an infinite R-hat.
    """
    half = draws.shape[-2] // 2
    series = np.moveaxis(draws, -1, -3)
    series = np.concatenate([series[..., :half], series[..., -half:]], axis=-2)
    pooled = np.ascontiguousarray(series).reshape(*series.shape[:-2], -1)
    scores = _normal_scores(pooled).reshape(series.shape)

    means = scores.mean(-1, keepdims=True)
    size = fft.next_fast_len(2 * half, real=True)
    spectrum = fft.rfft(scores - means, size)
    power = (spectrum.real**2 + spectrum.imag**2).mean(-2)
    autocovariance = fft.irfft(power, size)[..., :half] / half
    within = autocovariance[..., :1] * half / (half - 1)
    total = autocovariance[..., :1] + means.var(-2, ddof=1)

    with np.errstate(divide="ignore", invalid="ignore"):
        autocorrelation = 1 - (within - autocovariance) / total
        r_hat = np.sqrt(total / within)[..., 0]
    autocorrelation[..., 0] = 1
    count = pooled.shape[-1]
    ess = count / np.maximum(_correlation_time(autocorrelation), 1 / np.log10(count))
    usable = np.isfinite(pooled).all(-1) & (within[..., 0] > 1e-12)
    return Mixing(np.where(usable, ess, 0.0), np.where(usable, r_hat, np.inf))


def _normal_scores(values: np.ndarray) -> np.ndarray:
    """Replace each value by the normal quantile of its rank along the last axis."""
    count = values.shape[-1]
    order = np.argsort(values, axis=-1).reshape(-1, count)
    order += np.arange(0, values.size, count)[:, None]
    ordered = values.ravel()[order]
    # A rejected proposal repeats a draw, and repeats must share their average rank.
    position = np.arange(count, dtype=np.int32)
    rises = np.ones((len(order), count + 1), bool)
    np.not_equal(ordered[:, 1:], ordered[:, :-1], out=rises[:, 1:-1])
    first = np.maximum.accumulate(position * rises[:, :-1], axis=-1)
    from_top = np.maximum.accumulate(position * rises[:, :0:-1], axis=-1)[:, ::-1]
    half_ranks = np.arange(2 * count - 1) / 2 + 1
    table = special.ndtri((half_ranks - 3 / 8) / (count + 1 / 4))
    scores = np.empty(values.size)
    scores[order] = table[first + (count - 1 - from_top)]
    return scores.reshape(values.shape)


def _correlation_time(autocorrelation: np.ndarray) -> np.ndarray:
    """Geyer's initial monotone sequence estimate, along the last axis."""
    num_pairs = max((autocorrelation.shape[-1] - 1) // 2, 1)
    even = autocorrelation[..., 0 : 2 * num_pairs : 2]
    pairs = even + autocorrelation[..., 1 : 2 * num_pairs : 2]
    pairs[..., -1] = 0
    monotone = np.minimum.accumulate(np.maximum(pairs, 0), axis=-1)
    # Keeping the next even lag steadies the estimate for antithetic chains.
    stop = np.argmin(monotone > 0, axis=-1)[..., None]
    tail = np.maximum(np.take_along_axis(even, stop, -1)[..., 0], 0)
    return 2 * monotone.sum(-1) - 1 + tail
