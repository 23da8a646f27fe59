"""Hierarchical models resampled by group, against NumPyro. `python -m benchmarks.clusters`."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import bagjax
from benchmarks import accuracy, models
from benchmarks.peers import CORES, Effort, side_by_side

REPLICATES = 100


def schools_model(sigma: Any, y: Any) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", len(y)):
        numpyro.sample(
            "y", dist.Normal(mu + tau * numpyro.sample("z", dist.Normal()), sigma), obs=y
        )


def eight_schools() -> tuple[Any, dict[str, Any], Any]:
    table = models.read("eight_schools")
    return schools_model, {name: table[name].to_numpy(float) for name in table}, np.arange(8)


def radon() -> tuple[Any, dict[str, Any], Any]:
    model, data = models.radon()
    return model, data, data["county"]


PROBLEMS = {"eight_schools": eight_schools, "radon": radon}


def numpyro_loop(problem: str, effort: Effort, target_accept: float = 0.8) -> Callable[..., Any]:
    """Plain NumPyro on each relabelled data set: padded to one length, so compiled once."""
    model, data, labels = PROBLEMS[problem]()
    sizes = {k: v for k, v in data.items() if not np.ndim(v)}

    @jax.jit
    def fit(seed: int, arrays: dict[str, Any], real: Any) -> Any:
        def padded() -> None:
            with _Mask(real):
                model(**sizes, **arrays)

        kernel = NUTS(padded, dense_mass=effort.rich_metric, target_accept_prob=target_accept)
        mcmc = MCMC(kernel, num_warmup=effort.warmup, num_samples=effort.draws, progress_bar=False)
        mcmc.run(jax.random.key(seed))
        return mcmc.get_samples()

    def one(seed: int, counts: np.ndarray, length: int) -> Any:
        copies = [
            np.flatnonzero(labels == unit) for unit in np.repeat(np.arange(len(counts)), counts)
        ]
        rows = np.concatenate(copies)
        arrays = {k: np.resize(v[rows], length) for k, v in data.items() if k not in sizes}
        if "county" in arrays:
            arrays["county"] = np.resize(
                np.repeat(np.arange(len(copies)), list(map(len, copies))), length
            )
        with jax.enable_x64():
            return jax.device_get(fit(seed, arrays, np.arange(length) < len(rows)))

    def sampler(table: np.ndarray) -> dict[str, np.ndarray]:
        length = int((table @ np.bincount(labels)).max())
        fits = [one(0, table[0], length)]  # Alone, as it may compile.
        with ThreadPoolExecutor(CORES) as pool:
            fits += pool.map(lambda seed: one(seed, table[seed], length), range(1, len(table)))
        return {name: np.stack([each[name] for each in fits]) for name in fits[0]}

    return sampler


class _Mask(numpyro.primitives.Messenger):
    def __init__(self, real: Any) -> None:
        super().__init__()
        self.real = real

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["name"] == "y":
            msg["fn"] = msg["fn"].mask(self.real)


def _seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def compare(problem: str) -> str:
    model, data, labels = PROBLEMS[problem]()

    def ours(count: int) -> Any:
        return bagjax.bag(model, data, clusters=labels, num_bootstraps=count, progress=False)

    fit = ours(REPLICATES)
    slope = _seconds(lambda: ours(10 + REPLICATES)) - _seconds(lambda: ours(10))
    best = (np.inf, Effort(0, 0, False))
    for warmup in (50, 100, 200):
        draws = side_by_side(numpyro_loop(problem, Effort(warmup, 800, False))(fit.counts[:20]), 2)
        for length in range(100, 801, 20):
            if np.median(accuracy.smallest_ess(draws[:, :length])) >= accuracy.TARGET_ESS:
                effort = Effort(warmup, length, False)
                sampler = numpyro_loop(problem, effort)
                sampler(fit.counts[:20])
                best = min(best, (_seconds(lambda s=sampler: s(fit.counts[:20])) / 20, effort))
                break
    theirs, effort = best
    cells = [
        f"{1000 * slope / REPLICATES:.1f}",
        f"{1000 * theirs:.1f} ({effort.warmup} + {effort.draws})",
    ]
    return f"| {problem} | {' | '.join(cells)} | {theirs * REPLICATES / slope:.1f}x |"


if __name__ == "__main__":
    print("| Model | bagjax (ms) | NumPyro (ms) | Ratio |\n| --- | --- | --- | --- |")
    for name in PROBLEMS:
        print(compare(name), flush=True)
