"""Time and peak memory of a logistic regression as N and B grow. `python -m benchmarks.scaling`."""

import resource
import subprocess
import sys
import time

import numpy as np

SIZES = ((10_000, 20), (100_000, 20), (100_000, 80), (100_000, 320), (1_000_000, 20))


def measure(num_rows: int, num_bootstraps: int) -> str:
    import bagjax
    from benchmarks.models import logistic

    rng = np.random.default_rng(0)
    X = rng.normal(size=(num_rows, 10))
    y = (rng.logistic(size=num_rows) < X @ np.linspace(-1, 1, 10)).astype(int)
    start = time.perf_counter()
    fit = bagjax.bag(logistic, {"X": X, "y": y}, num_bootstraps=num_bootstraps, progress=False)
    fit.summary()
    seconds = time.perf_counter() - start
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return f"| {num_rows:,} | {num_bootstraps} | {seconds:.1f} | {gigabytes:.2f} |"


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(measure(*map(int, sys.argv[1:])))
    else:
        print("| N | B | Seconds | Peak memory (GB) |\n| --- | --- | --- | --- |", flush=True)
        for size in SIZES:
            subprocess.run(
                [sys.executable, "-m", "benchmarks.scaling", *map(str, size)], check=True
            )
