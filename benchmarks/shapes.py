"""What a further replicate costs, for each way to write a model. `python -m benchmarks.shapes`."""

import sys
import time
import warnings
from collections.abc import Callable
from functools import partial

import jax
from numpyro.infer import MCMC, NUTS

import bagjax
from bagjax._compat.runtime import num_cores
from benchmarks.corpus.as_written import CASES
from benchmarks.corpus.case import Case

_FIRST, _ADDED, _TURNS = 100, 200, 2
#: Warm-up and draws for NumPyro: about the fewest that give sound draws of any of these models.
_ITERATIONS = 100, 50


def milliseconds(job: Callable[[], object], count: float) -> float:
    """The best of a few turns, after one that compiles."""
    times = []
    for _ in range(1 + _TURNS):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return 1000 * min(times[1:]) / count


def of_bagjax(model: Callable, data: dict, case: Case) -> float:
    fit = bagjax.bag(model, data, **case.units, num_bootstraps=_FIRST, progress=False)
    return milliseconds(partial(fit.extend, _ADDED, progress=False), _ADDED)


def of_numpyro(model: Callable, data: dict) -> float:
    """On the whole data, compiled once, as if every core ran such a loop. A real loop would also
    compile again for each new shape."""

    @jax.jit
    def fit(seed: int) -> dict:
        warmup, draws = _ITERATIONS
        mcmc = MCMC(NUTS(model), num_warmup=warmup, num_samples=draws, progress_bar=False)
        mcmc.run(jax.random.key(seed), **data)
        return dict(mcmc.get_samples())

    with jax.enable_x64():
        return milliseconds(
            lambda: jax.device_get([fit(seed) for seed in range(3)]), 3 * num_cores()
        )


def main() -> None:
    warnings.simplefilter("ignore", bagjax.ConvergenceWarning)
    print("| Model | A replicate (ms) | Over its twin | Over NumPyro |\n| --- | --- | --- | --- |")
    for name in sys.argv[1:] or CASES:
        case = CASES[name]
        (model, data), clusters, twin = case.load(), case.clusters, case.twin
        ours = of_bagjax(model, data, case)
        over_twin = f"{ours / of_bagjax(twin, data, case):.2f}" if twin and case.twin_bags else ""
        theirs = of_numpyro(twin or model, {k: v for k, v in data.items() if k != clusters})
        print(f"| {name} | {ours:.1f} | {over_twin} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
