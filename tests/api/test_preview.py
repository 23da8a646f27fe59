"""The preview against exact bagging, and its check."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import LocScaleReparam
from scipy import special

import bagjax
from bagjax.core.resampling import Resampling
from benchmarks import unseen
from tests.support import exact_regression, regression, regression_data, regression_evidence

DATA = regression_data(rows=400)
#: Four Monte Carlo errors of an sd from the standard fit's draws, on which a preview rests.
TOLERANCE = 4 / np.sqrt(2 * 1500)


@pytest.fixture(scope="module")
def mcmc():
    run = MCMC(NUTS(regression), num_warmup=300, num_samples=3000, progress_bar=False)
    run.run(jax.random.key(0), DATA["X"], y=DATA["y"])
    return run


@pytest.mark.parametrize(
    "keywords",
    [{}, {"bootstrap_size": "3N"}, {"block_length": 5}, {"clusters": np.arange(400) % 90}],
)
def test_it_matches_the_exact_bagged_posterior(mcmc, keywords):
    resampling = Resampling(3000, seed=1, **keywords)
    counts = resampling.over(400).table()[:, resampling.units(np.ones(400, bool)).of_row]
    means, variances = exact_regression(**DATA, counts=counts)
    sd = np.sqrt(variances.mean(0) + means.var(0))
    quick = bagjax.preview(mcmc, check=0, quantities=["beta", "variance"], **keywords)
    np.testing.assert_allclose(quick.summary()["sd"], sd, rtol=1.5 * TOLERANCE)
    assert (abs(quick.summary()["mean"] - means.mean(0)) < 2 * TOLERANCE * sd).all()
    np.testing.assert_allclose(np.diag(quick.covariance().total), quick.summary()["sd"] ** 2)
    assert quick.trusted is None
    assert "Approximate" in repr(quick)
    assert "not been checked" in repr(quick)


def test_a_regular_model_passes_its_check():
    quick = bagjax.preview(regression, DATA, progress=False)
    assert quick.trusted
    assert quick.mismatch().idxmax() in ("variance", "sigma", "beta[1]")
    assert quick.mismatch()["beta[1]"] > 0.3


def test_a_rare_level_fails_its_check():
    with pytest.warns(bagjax.ConvergenceWarning, match=r"not trust this preview of 'beta\[2\]'"):
        quick = bagjax.preview(*unseen.rare_level(200), progress=False)
    assert quick.trusted is False


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_event_fails_its_check(seed):
    def coin(y):
        numpyro.sample("y", dist.Bernoulli(logits=numpyro.sample("a", dist.Normal(0, 10))), obs=y)

    with pytest.warns(bagjax.ConvergenceWarning, match="not trust"):
        bagjax.preview(coin, {"y": np.arange(200) < 4}, seed=seed, progress=False)


def test_large_non_centred_clusters():
    def model(group, y, groups):
        z = numpyro.sample("z", dist.Normal().expand([groups]))
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 50)) + 2 * z[group]), obs=y
        )

    rng, group = np.random.default_rng(0), np.arange(800) % 40
    y = rng.normal(rng.normal(0, 2, 40)[group])
    data = {"group": group, "y": y, "groups": 40}
    row = bagjax.preview(model, data, clusters="group", check=0, progress=False).summary().iloc[0]
    assert row["sd_between"] == pytest.approx(
        y.reshape(20, 40).mean(0).std() / 40**0.5, 3 * TOLERANCE
    )


@pytest.mark.long
def test_an_mcmc_on_pandas_with_a_handler_and_a_constant():
    def model(x, y, shift=0.0):
        slope = numpyro.sample("slope", dist.Normal(shift, 5))
        numpyro.deterministic("one", jax.numpy.sin(slope) ** 2 + jax.numpy.cos(slope) ** 2)
        numpyro.sample("y", dist.Normal(slope * jax.numpy.asarray(x), 2), obs=y)

    kernel = NUTS(numpyro.handlers.reparam(model, {"slope": LocScaleReparam(0)}))
    run = MCMC(
        kernel,
        num_warmup=200,
        num_samples=500,
        num_chains=2,
        chain_method="vectorized",
        progress_bar=False,
    )
    run.run(jax.random.key(0), pd.Series(DATA["X"][:, 1]), DATA["y"])
    assert bagjax.preview(run, progress=False).trusted
    # A shared entry is no argument of a run that was made without it.
    found = bagjax.preview(
        {"ran": run, "far": model},
        {"x": DATA["X"][:, 1], "y": DATA["y"], "shift": 40.0},
        check=0,
        progress=False,
    )
    assert found.standard_weights["ran"] > 0.999


def test_a_units_own_effects_are_integrated_out():
    def schools(y):
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        with numpyro.plate("schools", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(mu))), obs=y)

    y, precision = np.random.default_rng(0).normal(0, 3, 40), 1 / 25 + 20
    table = bagjax.preview(schools, {"y": y}, check=0, progress=False).summary()
    assert table.index.tolist() == ["mu"]
    assert table["sd"].item() == pytest.approx(
        np.sqrt(precision + 10 * y.var()) / precision, 2 * TOLERANCE
    )


@pytest.mark.long
def test_model_weights(mcmc):
    other = DATA["X"] + np.random.default_rng(2).normal(size=(400, 1)) * [0, 0, 0.05]
    models = {"ran": mcmc, "to fit": (regression, {"X": other})}
    quick = bagjax.preview(models, {"y": DATA["y"]}, prior=[1, 2], progress=False)

    def exact(counts):
        logs = (regression_evidence(X, DATA["y"], counts) for X in (DATA["X"], other))
        return special.expit(np.subtract(*logs) - np.log(2))

    assert quick.standard_weights["ran"] == pytest.approx(exact(np.ones((1, 400)))[0], abs=0.02)
    errors = quick.replicate_weights["ran"] - exact(Resampling(1000, "N^0.95").over(400).table())
    assert quick.replicate_weights["ran"].std() > 0.15
    assert errors.abs().mean() < 0.05  # Half of what its own check allows.
    assert quick.trusted


def test_an_unsound_mcmc_is_not_trusted():
    run = MCMC(
        NUTS(regression, step_size=1e-4, adapt_step_size=False, max_tree_depth=1),
        num_warmup=0,
        num_samples=200,
        progress_bar=False,
    )
    with pytest.raises(ValueError, match="must have been run"):
        bagjax.preview(run)
    run.run(jax.random.key(0), **DATA)
    with pytest.warns(bagjax.ConvergenceWarning, match="low ess"):
        assert bagjax.preview(run, check=0).trusted is False


def test_what_cannot_be_previewed(mcmc):
    def centred(X, y):
        regression(X - X.mean(0), y)

    for arguments, keywords, message in [
        ((mcmc, DATA | {"y": -DATA["y"]}), {}, "run on another 'y'"),
        ((mcmc,), {"bootstrap_size": "auto"}, "cannot choose M"),
        ((mcmc,), {"quantities": "bta"}, "Did you mean 'beta'"),
        ((mcmc,), {"prior": [1]}, "prior for several"),
        ((centred, DATA), {}, "computes statistics"),
    ]:
        with pytest.raises(ValueError, match=message):
            bagjax.preview(*arguments, **keywords)
