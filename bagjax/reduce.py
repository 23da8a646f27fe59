"""Compiled reductions over replicates: the equal mixture of B posteriors, and its errors.

Replicates are independent given the data, so every Monte Carlo error is their spread over root B.
That takes in the error of each replicate's own draws too.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bagjax import runtime

_VALUES_AT_ONCE = 2**20


class Marginals(NamedTuple):
    """Each field has an entry for each quantity; quantiles have a row of them."""

    mean: Any
    within: Any  #: The mean of the replicates' variances.
    between: Any  #: The variance of the replicates' means.
    mean_error: Any
    sd_error: Any
    quantiles: Any
    quantile_errors: Any


class ModelWeights(NamedTuple):
    log_by_replicate: Any  #: (replicate, model)
    log_mean: Any
    error: Any  #: Of the mean weight, from the spread between replicates.


def model_weights(log_evidence: np.ndarray, log_prior: np.ndarray) -> ModelWeights:
    """Normalise within each replicate, prior included, and then average the probabilities."""
    return ModelWeights(*_run(_model_weights, log_evidence, log_prior))


def log_sum(values: np.ndarray, axis: int) -> np.ndarray:
    """On the host, and several times faster than SciPy's on small arrays."""
    top = np.maximum(values.max(axis, keepdims=True).astype(float), -1e300)
    with np.errstate(divide="ignore"):
        return top.squeeze(axis) + np.log(np.exp(values - top).sum(axis))


def marginals(sites: Sequence[np.ndarray], probabilities: Sequence[float]) -> Marginals:
    """Reduce arrays of draws shaped (replicate, draw, ...), a block of quantities at a time."""
    columns = [site.reshape(*site.shape[:2], -1) for site in sites]
    places = [(site, j) for site in columns for j in range(site.shape[2])]
    replicates, draws = columns[0].shape[:2]
    width = min(len(places), max(1, _VALUES_AT_ONCE // (replicates * draws)))

    def reduce_block(start: int) -> Marginals:
        block = np.zeros((width, replicates, draws))
        _fill(block, places[start : start + width])
        # XLA sorts many times slower than NumPy on a CPU.
        ordered = np.sort(block.reshape(width, -1))
        return Marginals(*_run(_marginals, block, ordered, np.asarray(probabilities, float)))

    with ThreadPoolExecutor(runtime.num_cores()) as pool:
        pieces = list(pool.map(reduce_block, range(0, len(places), width)))
    return Marginals(*(np.concatenate(part)[: len(places)] for part in zip(*pieces, strict=True)))


def covariances(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The covariance within and between replicates of draws shaped (replicate, draw, quantity)."""
    return _run(_covariances, draws.astype(float, copy=False))


def _marginals(draws: jax.Array, ordered: jax.Array, probabilities: jax.Array) -> Marginals:
    replicates = draws.shape[1]

    def error(by_replicate: jax.Array) -> jax.Array:
        return by_replicate.std(-1, ddof=1) / np.sqrt(replicates)

    def quantile(at: jax.Array) -> jax.Array:
        place = jnp.clip(at, 0, 1) * (ordered.shape[1] - 1)
        below, above = (
            jnp.take_along_axis(ordered, edge(place).astype(int), 1, mode="clip")
            for edge in (jnp.floor, jnp.ceil)
        )
        return below + (place % 1) * (above - below)

    means = draws.mean(-1)
    variances = jnp.square(draws - means[..., None]).mean(-1)
    offsets = jnp.square(means - means.mean(-1, keepdims=True))
    within, between = variances.mean(-1), offsets.mean(-1)
    sd = jnp.sqrt(within + between)
    wanted = jnp.broadcast_to(probabilities, (len(draws), len(probabilities)))
    quantiles = quantile(wanted)
    # A quantile is as uncertain as the share of the mixture that lies below it.
    doubt = error((draws[:, None] <= quantiles[..., None, None]).mean(-1, dtype=draws.dtype))
    return Marginals(
        means.mean(-1),
        within,
        between,
        error(means),
        error(variances + offsets) / jnp.where(sd > 0, 2 * sd, 1),
        jnp.where(jnp.isnan(ordered[:, -1:]), jnp.nan, quantiles),
        (quantile(wanted + doubt) - quantile(wanted - doubt)) / 2,
    )


def _model_weights(log_evidence: jax.Array, log_prior: jax.Array) -> ModelWeights:
    # Centring first keeps the prior from being rounded away beside a huge evidence.
    centred = log_evidence - log_evidence.max(1, keepdims=True)
    log_weights = jax.nn.log_softmax(centred + log_prior)
    replicates = len(log_weights)
    log_mean = jax.nn.logsumexp(log_weights, axis=0) - np.log(replicates)
    return ModelWeights(
        log_weights, log_mean, jnp.exp(log_weights).std(0, ddof=1) / replicates**0.5
    )


def _covariances(draws: jax.Array) -> tuple[jax.Array, jax.Array]:
    means = draws.mean(1)
    inside = (draws - means[:, None]).reshape(-1, draws.shape[2])
    across = means - means.mean(0)
    return inside.T @ inside / len(inside), across.T @ across / len(across)


def _fill(block: np.ndarray, places: list[tuple[np.ndarray, int]]) -> None:
    """Copy quantities into the block, each site's run of them in one strided pass."""
    row = 0
    while row < len(places):
        site, first = places[row]
        count = min(site.shape[2] - first, len(places) - row)
        block[row : row + count] = site[..., first : first + count].transpose(2, 0, 1)
        row += count


def _run(function: Callable[..., Any], *arguments: np.ndarray) -> Any:
    # The draws are on the host, and one pass over them costs less than sending them to a GPU.
    return runtime.call(function, function, runtime.host_cpu(), *arguments)
