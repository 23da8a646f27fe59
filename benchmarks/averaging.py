"""The cost of model averaging on wells. `python -m benchmarks.averaging [--thirty]`."""

import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import multivariate_normal
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density

import bagjax
from benchmarks import models
from benchmarks.peers import CORES

REPLICATES, PEER_REPLICATES = 100, 12
#: The peer's cheapest run that reaches an ESS of 100 on wells, from efforts.json.
WARMUP, DRAWS = 100, 120


def candidates(count: int) -> tuple[dict[str, Any], np.ndarray]:
    """Five nested models, all of different shapes; or thirty subsets of the five columns."""
    X, y = models.wells()[1].values()
    subsets = [tuple(range(size)) for size in range(1, 6)]
    if count == 30:
        subsets = [s for size in range(1, 5) for s in itertools.combinations(range(5), size)]
    return {str(each): (models.logistic, {"X": X[:, each]}) for each in subsets}, y


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def ours(method: str, count: int) -> dict[str, float]:
    bound, y = candidates(count)

    def run(replicates: int) -> None:
        shared = {"num_bootstraps": replicates, "bootstrap_size": "N^0.95", "progress": False}
        if method == "bag":
            for model, data in bound.values():
                bagjax.bag(model, data | {"y": y}, **shared)
        else:
            bagjax.average(bound, {"y": y}, evidence=method, **shared).summary()

    cold = _seconds(run, REPLICATES)
    warm = min(_seconds(run, REPLICATES) for _ in range(2))
    longer = min(_seconds(run, 3 * REPLICATES) for _ in range(1 if count == 30 else 2))
    return {"cold": cold, "warm": warm, "further": (longer - warm) / (2 * REPLICATES)}


@jax.jit
def _fit_and_bridge(seed: int, X: jax.Array, y: jax.Array) -> jax.Array:
    """NumPyro's NUTS on the resampled rows, then Meng and Wong's iteration."""
    fitting, proposing = jax.random.split(jax.random.key(seed))
    kernel = NUTS(models.logistic, dense_mass=True)
    mcmc = MCMC(kernel, num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)
    mcmc.run(fitting, X, y)
    first, second = jnp.split(mcmc.get_samples()["beta"], 2)
    mean, covariance = first.mean(0), jnp.atleast_2d(jnp.cov(first.T))
    proposals = jax.random.multivariate_normal(proposing, mean, covariance, (len(second),))

    def ratio(beta: jax.Array) -> jax.Array:
        joint = log_density(models.logistic, (X, y), {}, {"beta": beta})[0]
        return joint - multivariate_normal.logpdf(beta, mean, covariance)

    posterior, normal = jax.vmap(ratio)(second), jax.vmap(ratio)(proposals)

    def step(_: int, log: jax.Array) -> jax.Array:
        return log + jnp.log(
            jax.nn.sigmoid(normal - log).sum() / jax.nn.sigmoid(log - posterior).sum()
        )

    return jax.lax.fori_loop(0, 30, step, jnp.median(posterior))


def peer() -> dict[str, float]:
    bound, y = candidates(5)
    fit = bagjax.average(bound, {"y": y}, num_bootstraps=PEER_REPLICATES, progress=False)

    def one(index: int) -> list[float]:
        rows = np.repeat(np.arange(len(y)), fit.counts[index])
        with jax.enable_x64():
            return [
                float(_fit_and_bridge(index, own["X"][rows], y[rows])) for _, own in bound.values()
            ]

    one(0)
    start = time.perf_counter()
    with ThreadPoolExecutor(CORES) as pool:
        found = np.array(list(pool.map(one, range(PEER_REPLICATES))))
    return {
        "further": (time.perf_counter() - start) / PEER_REPLICATES,
        "difference": float(np.sqrt(np.mean((found - fit.log_evidence.to_numpy()) ** 2))),
        "our error": float(fit.log_evidence_error.mean(axis=None)),
    }


def _in_new_process(call: str) -> dict[str, float]:
    code = f"import json, benchmarks.averaging as b; print(json.dumps(b.{call}))"
    return dict(json.loads(subprocess.check_output([sys.executable, "-c", code])))


if __name__ == "__main__":
    print("| Job | Cold (s) | Warm (s) | Further replicate (ms) |\n| --- | --- | --- | --- |")
    jobs = [("bag", 5), ("bridge", 5), ("laplace", 5)] + [("bridge", 30)] * ("--thirty" in sys.argv)
    for method, count in jobs:
        row = _in_new_process(f"ours({method!r}, {count})")
        cells = f"{row['cold']:.1f} | {row['warm']:.1f} | {1000 * row['further']:.1f}"
        print(f"| {method}, {count} models | {cells} |", flush=True)
    print("The peer:", _in_new_process("peer()"))
