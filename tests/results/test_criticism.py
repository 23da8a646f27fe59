import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import deterministic, sample

import bagjax
from bagjax.results import label_switching
from experiments import coverage
from tests.support import bag, flat, read_regression, regression, regression_data

NOISE = np.random.default_rng(0).normal(size=100)


def location(x, prior_sd):
    sample("x", dist.Normal(sample("theta", dist.Normal(0, prior_sd))), obs=x)


def exact_variances(x, prior_sd, size):
    standard, within = 1 / (prior_sd**-2 + len(x)), 1 / (prior_sd**-2 + size)
    return standard, within + (size * within) ** 2 * x.var() / size


@pytest.mark.parametrize(("spread", "size"), [(1, 100), (3, 100), (3, 300), (0.7, 100)])
def test_the_index_matches_the_closed_form(spread, size):
    x = spread * NOISE
    criticism = bag(location, {"x": x, "prior_sd": 10.0}, bootstrap_size=size).criticism()
    standard, bagged = exact_variances(x, 10, size)
    assert (
        abs(criticism.overall - (1 - 200 * standard / (size * bagged))) < 4 * criticism.overall_mcse
    )
    assert ("is overconfident about 'theta'" in criticism.verdict) == (spread == 3)


def test_the_finite_sample_index_and_the_size_that_it_chooses():
    x, prior = 2 * NOISE, 0.3**2
    v, bagged = exact_variances(x, 0.3, 100)
    noise, spread = 100 * prior * v / (prior - v), 100 * (bagged - v) * prior**2 / (prior - v) ** 2
    half = 50 + 100 * noise / (2 * spread)
    best = half - noise / prior + np.sqrt(half**2 - 100 * noise / prior)

    data = {"x": x, "prior_sd": 0.3}
    found = bag(location, data).criticism(finite_sample=True)
    assert abs(found.overall - (200 / best - 1)) < 4 * found.overall_mcse
    auto = bag(location, data, bootstrap_size="auto", num_bootstraps=7)
    assert auto.bootstrap_size == int(200 / (1 + found.overall))
    assert auto.counts.sum(1).tolist() == [auto.bootstrap_size] * 7
    with pytest.raises(ValueError, match="bootstrap_size='N'"):
        auto.mismatch(finite_sample=True)


def test_with_a_flat_prior_the_two_indices_agree():
    def model(x):
        theta = sample("theta", dist.ImproperUniform(dist.constraints.real, (), ()))
        deterministic("constant", 1.0)
        sample("x", dist.Normal(theta), obs=x)

    fit = bag(model, {"x": 2 * NOISE})
    pd.testing.assert_series_equal(fit.mismatch(), fit.mismatch(finite_sample=True))
    assert fit.mismatch().index.equals(fit.summary().index)
    assert fit.criticism().overall == fit.mismatch()["theta"]


@pytest.mark.long
def test_a_right_model_seldom_alarms_and_the_errors_are_calibrated():
    data, rng, alarms = regression_data(), np.random.default_rng(1), 0
    for seed in range(20):
        y = data["X"] @ [1, 2, -1] + rng.normal(size=120)
        alarms += "is overconfident about" in repr(bag(regression, data | {"y": y}, seed=seed))
    assert alarms <= 2

    tables = [bag(regression, data, seed=seed).criticism().table for seed in range(20)]
    assert all(table.loc["beta[1]", "mismatch"] > 0 for table in tables)
    indices, errors = (np.array([t[column] for t in tables]) for column in ("mismatch", "mcse"))
    assert np.mean(indices.var(0, ddof=1) / np.mean(errors**2, 0)) ** 0.5 == pytest.approx(
        1, abs=0.35
    )


def test_the_plot_shows_each_index(regression_fit):
    criticism = regression_fit.criticism()
    panel = criticism.plot().axes[0]
    ordered = criticism.table["mismatch"].sort_values(ascending=False)
    assert [label.get_text() for label in panel.get_yticklabels()] == ordered.index.tolist()
    np.testing.assert_allclose(panel.containers[0].lines[0].get_xdata().astype(float), ordered)


@pytest.mark.parametrize("name", ["boston", "diabetes", "california"])
@pytest.mark.long
def test_published_mismatch_indices(name, data_folder):
    X, y = ((a - a.mean(0)) / a.std(0) for a in read_regression(data_folder, name))
    fit = bag(regression, {"X": X, "y": y}, num_bootstraps=200)
    table = fit.derive(log=lambda p: jnp.log(p["variance"])).criticism(["beta", "log"]).table

    reference = json.loads((data_folder / "reference" / "selection.json").read_text())
    expected = np.array(list(reference[name]["mismatch_full_model"].values()))
    # The reference has the error of 4000 replicates, and three decimals.
    assert (abs(table["mismatch"] - expected) < 4.5 * table["mcse"] * 1.03 + 0.0005).all()


def test_overlap():
    fits = [bag(location, {"x": 5 * NOISE + shift, "prior_sd": 10.0}) for shift in (0, 0.8, 4)]
    near, far = (bagjax.overlap(fits[0], other).loc["theta"] for other in fits[1:])
    assert (near["overlap"], near["standard_overlap"], far["overlap"]) == (True, False, False)
    assert near["lower_second"] == fits[1].summary().loc["theta", "lower"]


def test_label_switching():
    def mixture(y):
        parts = dist.Normal(sample("mu", dist.Normal(0, 5).expand([2])))
        sample("y", dist.MixtureSameFamily(dist.Categorical(np.array([0.5, 0.5])), parts), obs=y)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # Among twelve chains, both labellings are all but certain to turn up.
        fit = bag(mixture, {"y": NOISE + np.resize([-3, 3], 100)}, num_chains=12, num_bootstraps=24)
    assert any("label switching" in str(each.message) for each in caught)
    apart = {"first": fit.draws["mu"][..., 0], "second": fit.draws["mu"][..., 1]}
    assert "'first', 'second'" in label_switching.message(apart).replace(" and", ",")
    assert label_switching.message({"sorted": np.sort(fit.draws["mu"])}) is None

    rng = np.random.default_rng(0)
    alike = (
        rng.normal(size=(100, 1, 6)) + 0.1 * rng.normal(size=(100, 50, 6)) + [0, 0, 0, 1, 20, 20]
    )
    assert label_switching.message({"coefficients": alike}) is None


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU's sums are not ordered")
@pytest.mark.parametrize(
    "keywords", [{}, {"clusters": np.arange(120) ** 2 % 23}, {"block_length": 5}]
)
def test_adding_replicates_equals_asking_for_them_at_first(keywords, tmp_path):
    data = regression_data()
    whole, first = (bag(regression, data, num_bootstraps=b, **keywords) for b in (9, 4))
    loaded = bagjax.load(first.save(tmp_path / "fit"), regression, data)
    for grown in (
        first.extend(2, progress=False).extend(3, progress=False),
        loaded.extend(5, progress=False),
    ):
        np.testing.assert_array_equal(flat(grown.draws), flat(whole.draws))
        np.testing.assert_array_equal(grown.counts, whole.counts)
        pd.testing.assert_frame_equal(grown.diagnostics, whole.diagnostics)
    assert first.num_bootstraps == 4


def test_growing_to_a_monte_carlo_error():
    fit = bag(regression, regression_data(), num_bootstraps=5, target_mcse=0.05)
    summary = fit.summary()
    assert (summary["mcse_mean"] <= 0.05 * summary["sd"]).all()
    # A plain mean's error is sd_between over root B, and control variates need fewer than that.
    assert 20 <= fit.num_bootstraps < (summary["sd_between"] / summary["sd"] / 0.05).max() ** 2
    with pytest.warns(bagjax.ConvergenceWarning, match="Raise max_bootstraps"):
        capped = fit.extend(
            target_mcse=0.001, max_bootstraps=fit.num_bootstraps + 3, progress=False
        )
    assert capped.num_bootstraps == fit.num_bootstraps + 3


def test_data_changed_in_place_are_not_mixed_in():
    data = regression_data()
    fit = bag(regression, data, num_bootstraps=2)
    data["y"][0] += 1
    with pytest.raises(ValueError, match="not the ones"):
        fit.extend(2)


@pytest.mark.long
@pytest.mark.parametrize("name", coverage.SETTINGS)
def test_bagged_intervals_cover_where_standard_ones_do_not(name):
    table = coverage.study(name, data_sets=30, num_bootstraps=30)
    least = 0.9 - 3 * np.sqrt(0.9 * 0.1 / 30)
    assert (table["bagged"] >= least).all()
    assert table["standard"].min() < least
