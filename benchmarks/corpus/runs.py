"""One model of the corpus, fitted by NumPyro or by bagjax, and the two compared."""

import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.corpus import CORPUS
from benchmarks.corpus.case import Case

#: Sites with more entries than this are group effects, and are not compared.
_MOST_ENTRIES = 30
_LONG_CHAINS, _COLUMNS = 100, ["mean", "sd", "lower", "upper"]
Moments = dict[str, list[list[float]]]


def numpyro_fit(name: str, started: float) -> dict[str, Any]:
    """NumPyro's default fit in float64."""
    import jax

    from bagjax.stats.diagnostics import mixing

    with jax.enable_x64():
        mcmc = _default_fit(CORPUS[name])
        draws = {k: v for k, v in mcmc.get_samples(True).items() if v[0, 0].size <= _MOST_ENTRIES}
        draws, extra = jax.device_get((draws, mcmc.get_extra_fields()))
    seconds, flat = time.time() - started, np.concatenate([*map(_flat, draws.values())], -1)
    return {
        "seconds": seconds,
        "r_hat": float(mixing(flat[..., np.ptp(flat, axis=(0, 1)) > 0]).r_hat.max()),
        "divergences": int(extra["diverging"].sum()),
        "moments": moments(draws),
    }


def _default_fit(case: Case) -> Any:
    import jax
    from numpyro.infer import MCMC, NUTS

    from bagjax.models.numpyro.inputs import named_arguments

    model, data = case.load()
    if hasattr(model, "build"):
        model, data = model.build(data)
    model = case.twin or model
    data = {k: v for k, v in data.items() if k in (named_arguments(model) or data)}
    mcmc = MCMC(
        NUTS(model),
        num_warmup=1000,
        num_samples=1000,
        num_chains=4,
        chain_method="parallel",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), **data)
    return mcmc


def bagjax_fits(name: str, seeds: int, started: float) -> Iterator[dict[str, Any]]:
    """The default job; then with its comparison to long chains; and then to other seeds."""
    import jax

    import bagjax
    from benchmarks.accuracy import paired_z_scores

    warnings.simplefilter("ignore", bagjax.ConvergenceWarning)
    model, data = (case := CORPUS[name]).load()
    if case.given_as == "tuple":
        data = tuple(data.values())
    elif case.given_as == "mcmc":  # The user has that already, so its time does not count.
        before = time.time()
        jax.block_until_ready((model := _default_fit(case)).get_samples())
        data, started = None, started + time.time() - before
    bag = partial(bagjax.bag, model, data, **case.units, progress=False)
    fit = bag()
    fit.summary()
    if case.forecast:
        fit.predict(case.forecast).summary()
    found = {
        "seconds": time.time() - started,
        "standard_failed": bool(fit.standard.problems),
        "moments": moments(fit.standard.draws),
        "replicates": fit.num_bootstraps,
        "gradients": float(fit.diagnostics["gradients"].mean()),
        "failed_replicates": len(fit.failed),
        "unsettled": bool(fit.schedule and (fit.pooled_diagnostics["status"] != "ok").any()),
        "run_again": float((fit.diagnostics["attempts"] > 1).mean()) if fit.schedule else None,
    }
    yield found
    if not fit.schedule:
        return
    sites, count = fit.shared_sites, min(fit.num_bootstraps, _LONG_CHAINS)
    # The units' own effects are drawn afterwards, by the same method in both.
    with patch("bagjax.models.numpyro.problem.NumPyroProblem._effects", lambda *_: None):
        long = bag(num_bootstraps=count, target_ess=100)
        pair = [np.concatenate([_flat(f.draws[k][:count]) for k in sites], 2) for f in (fit, long)]
        varies = pair[1].std((0, 1)) > 1e-9
        found["long_z"] = paired_z_scores(*(each[..., varies] for each in pair)).ravel().tolist()
        yield found
        tables = [each.summary(sites) for each in (fit, *(bag(seed=s) for s in range(1, seeds)))]
    values, errors = (
        np.array([table[columns].to_numpy()[varies] for table in tables])
        for columns in (_COLUMNS, [f"mcse_{each}" for each in _COLUMNS])
    )
    if seeds > 1:
        ratios = values.var(0, ddof=1) / np.square(errors).mean(0)
        yield found | {"calibration": np.sqrt(ratios.mean(0)).tolist()}


def moments(draws: dict[str, np.ndarray]) -> Moments:
    """For each entry of the small sites: the mean and variance of its arcsinh, and their errors.

    That tames heavy tails, whose moments would have no reliable error.
    """
    from bagjax.stats.diagnostics import mixing

    found = {}
    for name, values in draws.items():
        if values[0, 0].size <= _MOST_ENTRIES:
            first = np.arcsinh(_flat(values))
            both = np.concatenate([first, (first - first.mean((0, 1))) ** 2], -1)
            errors = both.std((0, 1)) / np.sqrt(np.maximum(mixing(both).ess, 1))
            found[name] = [both.mean((0, 1)).tolist(), errors.tolist()]
    return found


def z_scores(one: Moments, other: Moments) -> np.ndarray:
    """Differences in Monte Carlo standard errors, for whatever varies in both."""
    sites = [name for name in one if name in other]  # A twin has no discrete site.
    (a, a_error), (b, b_error) = (np.hstack([each[k] for k in sites]) for each in (one, other))
    varies = (a_error > 1e-12) & (b_error > 1e-12)
    return (a - b)[varies] / np.hypot(a_error, b_error)[varies]


def _flat(values: np.ndarray) -> np.ndarray:
    return np.asarray(values, float).reshape(*values.shape[:2], -1)
