"""Short chains against closed forms, and with faults planted in them."""

import warnings
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import stats

import bagjax
from bagjax.inference.program import Program
from bagjax.inference.short import trial
from bagjax.inference.short.chains import ShortChains
from bagjax.inference.short.kernel import Schedule
from bagjax.results import growth
from tests.support import (
    SAVED,
    assert_replicates_are_exact,
    bag,
    exact_regression,
    flat,
    regression,
    regression_data,
)

DATA = regression_data()


def regression_scores(fit, X, y):
    """The coefficients' normal scores given the variance, and the variance's."""
    found = []
    for w, beta, variance in zip(fit.counts, fit.draws["beta"], fit.draws["variance"], strict=True):
        precision = X.T * w @ X + np.eye(X.shape[1])
        mean = np.linalg.solve(precision, X.T * w @ y)
        noise = stats.invgamma(2 + w.sum() / 2, scale=1 + (w @ y**2 - mean @ precision @ mean) / 2)
        z = (beta - mean) @ np.linalg.cholesky(precision) / np.sqrt(variance)[:, None]
        found.append(np.column_stack([z, stats.norm.ppf(noise.cdf(variance))]))
    return np.array(found)


@pytest.mark.parametrize("keywords", [{}, {"precision": "float32"}, {"vmap_width": 200}])
def test_conjugate_regression(keywords):
    fit = bag(regression, DATA, num_bootstraps=400, **keywords)
    assert fit.schedule
    assert fit.draws["beta"].shape == (400, 32, 3)
    assert fit.draws["beta"].dtype == keywords.get("precision", "float64")
    assert (fit.pooled_diagnostics["status"] == "ok").all()
    assert_replicates_are_exact(regression_scores(fit, **DATA))

    means, variances = exact_regression(**DATA, counts=fit.counts)
    found = fit.summary(["beta", "variance"], plain=True)
    error = np.sqrt(1 / (400 * 10))
    np.testing.assert_allclose(found["sd_within"], np.sqrt(variances.mean(0)), rtol=4 * error)
    np.testing.assert_allclose(found["sd_between"], means.std(0), rtol=4 * error)


def rates(y):
    rate = sample("rate", dist.Gamma(1, 0.01))
    sample("y", dist.Poisson(rate), obs=y)


@pytest.mark.parametrize(
    "y",
    [np.arange(30) % 7 == 0, np.round(np.exp(np.linspace(0, 11, 200)))],
    ids=["skewed", "hundreds of sds apart"],
)
def test_gamma_posteriors(y):
    fit = bag(rates, {"y": y.astype(int)}, num_bootstraps=600)
    assert fit.schedule
    exact = stats.gamma((1 + fit.counts @ y)[:, None], scale=1 / (0.01 + len(y)))
    assert_replicates_are_exact(stats.norm.ppf(exact.cdf(fit.draws["rate"])))


def known_noise(X, y):
    beta = sample("beta", dist.Normal(0, 100).expand([X.shape[1]]))
    sample("y", dist.Normal(X @ beta), obs=y)


@pytest.mark.parametrize(("rare", "levels"), [(0, 4), (3, 4), (0, 40)])
def test_replicates_that_lack_a_rare_level_are_run_again(rare, levels):
    level = np.append(rare, np.repeat(np.setdiff1d(np.arange(levels), rare), 20))
    X = np.column_stack([np.ones(len(level)), level[:, None] == np.arange(1, levels)])
    y = np.random.default_rng(0).normal(size=len(level))
    fit = bag(known_noise, {"X": X, "y": y}, num_bootstraps=300)

    lacks = fit.counts[:, 0] == 0
    assert fit.schedule
    assert (fit.diagnostics["attempts"][lacks] > 1).mean() > 0.97
    precisions = np.einsum("bn,ni,nj->bij", fit.counts, X, X) + np.eye(levels) / 100**2
    means = np.linalg.solve(precisions, ((fit.counts * y) @ X)[..., None]).mT
    z = (fit.draws["beta"] - means) @ np.linalg.cholesky(precisions)
    assert_replicates_are_exact(z[lacks])
    assert_replicates_are_exact(z[~lacks])


def test_a_level_behind_a_wall_is_sampled_to_its_prior():
    """Where a level's few rows all fail, its logit has the prior's tail on one side."""

    def model(x, y):
        base, effect = sample("base", dist.Normal(0, 0.01)), sample("effect", dist.Normal(0, 20))
        sample("y", dist.Bernoulli(logits=base + effect * x), obs=y)

    x, y = np.arange(80) < 8, np.append(np.arange(8) < 2, np.arange(72) % 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bagjax.ConvergenceWarning)
        fit = bag(model, {"x": 1.0 * x, "y": y}, num_bootstraps=300)
    grid = np.linspace(-120, 120, 24001)
    pointwise = y[x, None] * grid - np.logaddexp(0, grid)
    logs = fit.counts[:, x] @ pointwise - grid**2 / 800
    ends = np.exp(logs - logs.max(1, keepdims=True)).cumsum(1)
    shares = [np.interp(d, grid, e / e[-1]) for d, e in zip(fit.draws["effect"], ends, strict=True)]
    z, walled = stats.norm.ppf(shares), fit.counts[:, :2].sum(1) == 0
    assert_replicates_are_exact(z[walled])
    assert_replicates_are_exact(z)


@pytest.mark.parametrize("fault", ["frozen", "crawling"])
def test_a_chain_that_does_not_move_is_replaced(fault, monkeypatch):
    walk = Program.walk

    def planted(program, loaded, starts, schedule, which):
        out = walk(program, loaded, starts, schedule, which)
        spoilt = (starts.key[which, 0] % 8 == 0)[:, None, None]
        share = 0 if fault == "frozen" else 0.02
        draws, gradients = (
            np.where(spoilt, a[:, :1] + share * (a - a[:, :1]), a)
            for a in (out.draws, out.gradients)
        )
        return out._replace(draws=draws, gradients=gradients)

    monkeypatch.setattr(Program, "walk", planted)
    fit = bag(regression, DATA, num_bootstraps=200)
    assert (fit.diagnostics["attempts"] > 1).sum() > 10
    assert (regression_scores(fit, **DATA).std(1) > 0.3).all()


@pytest.mark.parametrize("planted", [Schedule(0, 32, 0.35, 0), Schedule(12, 32, 0.1, 1)])
def test_a_trial_refuses_chains_that_are_too_short(planted, monkeypatch):
    monkeypatch.setattr(trial, "_tuned", lambda *_: planted)
    fit = bag(regression, DATA, num_bootstraps=200)
    assert fit.schedule != planted
    assert_replicates_are_exact(regression_scores(fit, **DATA))


def test_a_warm_up_that_is_too_short_is_reported_even_if_all_else_misses_it(monkeypatch):
    def unchecked(chains, chunk):
        fits = fit(chains, chunk)
        return fits._replace(faults={"rough": np.zeros(fits.size, bool)})

    def accepted(chains, counts, *_):
        short = replace(chains, schedule=Schedule(0, 32, 0.7, 0))
        return short.schedule, short.run(counts, range(trial.TRIAL), None)

    fit = ShortChains.fit
    monkeypatch.setattr(ShortChains, "fit", unchecked)
    monkeypatch.setattr(trial, "run_trial", accepted)
    y = np.random.default_rng(0).normal(0, 6, 100)
    with pytest.warns(bagjax.ConvergenceWarning, match="not settled in 'beta.*target_ess=100"):
        found = bag(known_noise, {"X": np.ones((100, 1)), "y": y}, num_bootstraps=200)
    assert "drift" in found.pooled_diagnostics["status"].item()
    assert found.pooled_diagnostics["spread_drift"].item() < 0


@pytest.mark.parametrize("keywords", [{"target_ess": 100}, {"num_draws": 50}, {"num_warmup": 100}])
def test_a_given_length_means_long_chains(keywords):
    fit = bag(regression, DATA, num_bootstraps=3, **keywords)
    assert fit.schedule is None
    assert (fit.diagnostics["ess_bulk"] > 20).all()


def heavy(y):
    sample("y", dist.Normal(sample("mean", dist.Normal(0, 100))), obs=jnp.log(y))


def test_replicates_are_added_until_the_error_is_small_and_it_is_honest(monkeypatch):
    """With no control variates, so that 100 are too few."""
    monkeypatch.setattr("bagjax.models.numpyro.influence.scores", lambda *_: None)
    y = np.random.default_rng(0).lognormal(0, 3, 50)
    fits = [bag(heavy, {"y": y}, seed=seed) for seed in range(8)]
    rows = [fit.summary().iloc[0] for fit in fits]
    assert all(700 < fit.num_bootstraps <= 1200 for fit in fits)
    assert all(row["mcse_mean"] <= 0.03 * row["sd"] for row in rows)
    z = [(row["mean"] - np.log(y).mean()) / row["mcse_mean"] for row in rows]
    assert stats.chi2(8).sf(np.square(z).sum()) > 1e-3

    fixed = bag(heavy, {"y": y}, num_bootstraps=fits[0].num_bootstraps)
    np.testing.assert_allclose(fixed.draws["mean"], fits[0].draws["mean"], 1e-6)
    assert "Monte Carlo" not in repr(fixed)
    assert bag(heavy, {"y": y}, max_bootstraps=50).num_bootstraps == 50
    monkeypatch.setattr(growth, "_SECONDS", 1e-3)
    costly = bag(heavy, {"y": y})
    assert costly.num_bootstraps == 100
    assert "Monte Carlo errors of the means are up to" in repr(costly)


def test_a_saved_result_goes_on_with_its_own_schedule():
    old = bagjax.load(SAVED / "v6-bag.bagjax", regression, DATA)
    fit = old.extend(200, progress=False)
    assert fit.schedule == old.schedule
    assert (fit.diagnostics["iterations"] >= old.schedule.iterations).all()
    np.testing.assert_array_equal(flat(fit.draws)[:5], flat(old.draws))
    assert_replicates_are_exact(regression_scores(fit, **DATA))
