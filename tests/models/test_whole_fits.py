"""Fits, evidences and predictions of the models in `test_as_written`, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS
from scipy import special, stats

import bagjax
from tests.models import test_as_written as written
from tests.support import (
    SAVED,
    assert_exact,
    assert_replicates_are_exact,
    assert_standard_normal,
    average,
    bag,
    exact_regression,
    flat,
    regression,
    regression_data,
)

RNG = np.random.default_rng(0)
X = RNG.normal(3, 2, 60)
Y = X + RNG.normal(size=60)
GROUP = np.repeat(np.arange(15), np.tile([1, 3, 8], 5))


def assert_normal_draws(draws, mean, sd):
    """Of each run, with the noise of the runs' means as the measure."""
    assert_replicates_are_exact((draws - mean) / sd)


def imputes(x, y, is_flat):
    mean, missing = sample("mean", dist.Normal(0, 5)), np.isnan(x)
    guess = sample("guess", dist.Normal(mean, 2).expand([missing.sum()]).mask(not is_flat))
    x = jnp.asarray(x).at[missing].set(guess)
    sample("x", dist.Normal(mean, 2).mask(~missing | is_flat), obs=x)
    sample("y", dist.Normal(x), obs=y)


@pytest.mark.long
@pytest.mark.parametrize(("gaps", "is_flat"), [(2, False), (20, True)])
def test_each_copy_of_a_row_has_its_own_imputed_value(gaps, is_flat):
    missing = np.arange(60) < gaps
    data = {"x": np.where(missing, np.nan, X), "y": Y, "is_flat": is_flat}
    fit = bag(imputes, data, num_bootstraps=150)
    weights, seen = np.where(missing, 1 / 5, 1 / 4), np.where(missing, Y, X)
    precision = (fit.counts @ weights + 1 / 25)[:, None]
    mean = fit.draws["mean"]
    assert_normal_draws(mean, (fit.counts @ (weights * seen))[:, None] / precision, precision**-0.5)
    expected = (mean[..., None] / 4 + Y[missing]) / 1.25
    assert_standard_normal((fit.draws["guess"] - expected) * 1.25**0.5, bias=0.01)
    assert "which is slower" in repr(fit)
    predicted = fit.predict({"x": np.array([1.0, 5])}, sites="y").draws["y"]
    assert_standard_normal(predicted - [1, 5])


@pytest.mark.long
@pytest.mark.parametrize("by", ["rows", "clusters", "counted groups", "counted groups, in NumPy"])
def test_predictions_use_the_statistics_of_each_replicate(by):
    def model(x, group, y=None):
        x = np.asarray(x) if "NumPy" in by else jnp.asarray(x)
        x = (x - x.mean()) / x.std()
        beta = sample("beta", dist.Normal(0, 10).expand([2]))
        mean = deterministic("mean", beta[0] + beta[1] * x)
        if "groups" in by:
            mean += sample("z", dist.Normal().expand([len(np.unique(group))]))[group]
        sample("y", dist.Normal(mean), obs=y)

    clusters = False if by == "rows" else GROUP
    fit = bag(model, {"x": X, "group": GROUP, "y": Y}, clusters=clusters, num_bootstraps=40)
    data_sets = [X.repeat(each if by == "rows" else each[GROUP]) for each in fit.counts]
    groups = "new" if "groups" in by else None
    for new in (np.array([7.0]), np.array([0.0, 1, 9])):
        rows = {"x": new, "group": np.arange(len(new))}
        for part, xs in ((fit, data_sets), (fit.standard, [X])):
            x = np.array([(new - each.mean()) / each.std() for each in xs])[:, None]
            beta = part.draws["beta"]
            found = part.predict(rows, sites="mean", groups=groups).draws["mean"]
            np.testing.assert_allclose(found, beta[..., :1] + beta[..., 1:] * x, atol=1e-9)
    if "groups" in by:
        drawn, sizes = fit.predict(sites=["y", "mean"]).draws, np.bincount(GROUP)
        expected = (Y - drawn["mean"]) @ np.eye(15)[GROUP] / (sizes + 1)
        assert_standard_normal((fit.draws["z"] - expected) * (sizes + 1) ** 0.5, bias=0.01)
        assert_standard_normal(drawn["y"] - drawn["mean"] - fit.draws["z"][..., GROUP])


def features(x, other):
    """What `rescaled` makes of new values of x, in a data set with the other ones."""
    z = (np.log(x + 5) - np.log(other + 5).mean()) / np.log(other + 5).std(ddof=1)
    return np.stack([np.full_like(z, other.max()), z, z**2], -1)


@pytest.mark.parametrize("by", ["rows", pytest.param("clusters", marks=pytest.mark.long)])
def test_predictions_use_what_pandas_computed_in_each_replicate(by):
    def rescaled(x, y=None):
        z = np.log(x + 5).pipe(lambda logs: (logs - logs.mean()) / logs.std()).to_numpy()
        beta = sample("beta", dist.Normal(0, 10).expand([3]))
        mean = beta[0] * x.max() + jnp.c_[z, z**2] @ beta[1:]
        sample("y", dist.Normal(deterministic("mean", mean)), obs=y)

    clusters = False if by == "rows" else GROUP
    fit = bag(rescaled, {"x": pd.Series(X), "y": Y}, clusters=clusters, num_bootstraps=10)
    data_sets = [X.repeat(each if by == "rows" else each[GROUP]) for each in fit.counts]
    for new in (np.array([7.0]), np.array([0.0, 1, 30])):
        for part, xs in ((fit, data_sets), (fit.standard, [X])):
            expected = part.draws["beta"] @ np.array([features(new, each).T for each in xs])
            found = part.predict({"x": pd.Series(new)}, sites="mean").draws["mean"]
            np.testing.assert_allclose(found, expected, atol=1e-8)


@pytest.mark.long
def test_extremes_that_are_tied_or_whole_numbers_keep_their_fitted_values():
    def model(grade, year, y=None):
        grade, year = np.asarray(grade), np.asarray(year)
        a, b, c = sample("beta", dist.Normal().expand([3]))
        mean = a * grade / grade.max() + b * (grade - grade.min()) + c * (year - year.min())
        sample("y", dist.Normal(deterministic("mean", mean)), obs=y)

    years = 1990 + np.arange(60)
    fit = bag(model, (1.0 + np.arange(60) % 5, years, Y), num_bootstraps=6)
    firsts = np.array([years[each > 0].min() for each in fit.counts])[:, None, None]
    for grade in (np.array([2.0, 3]), np.array([0.0, 7])):
        a, b, c = np.split(fit.draws["beta"], 3, -1)
        year = np.array([1980, 2000])
        found = fit.predict((grade, year), sites="mean").draws["mean"]
        np.testing.assert_allclose(found, a * grade / 5 + b * (grade - 1) + c * (year - firsts))


@pytest.mark.long
def test_one_new_series_has_one_density():
    fit = bag(written.draws_its_first_state, written.SERIES, num_bootstraps=2).standard
    new = written.SERIES["y"][:3]
    found = fit.log_predictive_density({"y": new[:1]})
    np.testing.assert_allclose(found, fit.log_predictive_density({"y": new})[:1])


@pytest.mark.long
def test_ranks_are_not_predicted_from():
    fit = bag(lambda x, y: written.plain(stats.rankdata(x) / 60, y), (X, Y), num_bootstraps=2)
    with pytest.raises(ValueError, match=r"cannot hold fixed.*Compute them before the model"):
        fit.predict((np.array([1.0, 2]),))


@pytest.mark.long
def test_enumerated_evidence_and_prediction():
    def contaminated(y):
        mean = sample("mean", dist.Normal(0, 5))
        with plate("rows", len(y)):
            sample("y", dist.Normal(mean, 1 + 3 * sample("wild", dist.Bernoulli(0.2))), obs=y)

    def normal(y):
        sample("y", dist.Normal(sample("mean", dist.Normal(0, 5)), 2), obs=y)

    def density(y, mean):
        return 0.8 * stats.norm.pdf(y, mean) + 0.2 * stats.norm.pdf(y, mean, 4)

    found = average({"mixed": contaminated, "normal": normal}, (Y,), num_bootstraps=12)
    grid = np.linspace(-2, 8, 2001)
    logs = found.counts @ np.log(density(Y[:, None], grid)) + stats.norm.logpdf(grid, 0, 5)
    errors = np.asarray(found.log_evidence)[:, 0] - special.logsumexp(logs, 1) - np.log(0.005)
    assert (np.abs(errors) < 0.01 + 5 * np.asarray(found.log_evidence_error)[:, 0]).all()

    fit = found.members["mixed"].fit
    mean, drawn = fit.draws["mean"], fit.predict(sites=["wild", "y"]).draws
    assert abs(drawn["wild"].mean() - 0.2) < 4 * 0.4 / drawn["wild"].size ** 0.5
    assert_standard_normal((drawn["y"] - mean[..., None]) / (1 + 3 * drawn["wild"]))
    expected = np.log(density(np.array([0.0, 9]), mean[..., None]).mean((0, 1)))
    np.testing.assert_allclose(fit.log_predictive_density({"y": np.array([0.0, 9])}), expected)
    with pytest.raises(ValueError, match="only one of them observes"):
        average({"mixed": contaminated, "other": (normal, {"y": Y + 1})}, {"y": Y})


def change_point(year, y=None):
    means = sample("means", dist.Normal(0, 3).expand([2]))
    change = sample("change", dist.DiscreteUniform(0, 29))
    sample("y", dist.Normal(deterministic("mean", means[1 * (year >= change)])), obs=y)


STEP = {"year": np.arange(30), "y": (Y - X)[:30] + 1.5 * (np.arange(30) >= 12)}


def exact_change_point(counts):
    """Shaped (replicate, change): the log joint density; and, for each side, a mean and its sd."""
    is_late = STEP["year"] >= np.arange(30)[:, None]
    sides = counts[:, None, None] * np.stack([~is_late, is_late], 1)
    precision, total = sides.sum(-1) + 1 / 9, sides @ STEP["y"]
    logs = (total**2 / precision - np.log(9 * precision)).sum(-1) / 2 - np.log(30)
    return logs + counts @ stats.norm.logpdf(STEP["y"])[:, None], total / precision, precision**-0.5


def assert_exact_change_point(draws, counts):
    logs, mean, sd = exact_change_point(counts)
    change, runs = draws["change"].astype(int), np.arange(len(counts))[:, None]
    chances = special.softmax(logs, 1)
    below = (chances.cumsum(1) - chances)[runs, change]
    spread = below + chances[runs, change] * np.random.default_rng(0).random(change.shape)
    assert_replicates_are_exact(stats.norm.ppf(spread))
    assert_replicates_are_exact((draws["means"] - mean[runs, change]) / sd[runs, change])


@pytest.mark.long
def test_a_change_point_is_drawn_predicted_from_and_summed_in_the_evidence():
    def constant(y):
        sample("y", dist.Normal(sample("mean", dist.Normal(0, 3))), obs=y)

    found = average(
        {"step": change_point, "flat": constant}, STEP, bootstrap_size="N", num_bootstraps=40
    )
    exact = special.logsumexp(exact_change_point(found.counts)[0], 1)
    errors = np.asarray(found.log_evidence)[:, 0] - exact
    assert (np.abs(errors) < 0.01 + 5 * np.asarray(found.log_evidence_error)[:, 0]).all()

    fit = bag(change_point, STEP, num_bootstraps=100)
    assert list(fit.draws) == ["means", "change", "mean"]
    assert_exact_change_point(fit.draws, fit.counts)
    new = {"year": np.array([10, 14, 40])}
    is_late = new["year"] >= fit.draws["change"][..., None]
    mean = np.take_along_axis(fit.draws["means"], 1 * is_late, -1)
    np.testing.assert_allclose(fit.draws["mean"][..., [10, 14]], mean[..., :2])
    assert_standard_normal(fit.predict(new).draws["y"] - mean)
    expected = np.log(stats.norm.pdf(1, mean).mean((0, 1)))
    np.testing.assert_allclose(fit.log_predictive_density(new | {"y": np.ones(3)}), expected)


@pytest.mark.long
def test_a_lone_markov_chain_is_resampled_in_blocks_of_its_filter():
    moves = np.array([[0.9, 0.1], [0.3, 0.7]])

    def model(y):
        gap = sample("gap", dist.Normal(0, 3))

        def step(state, now):
            state = sample("state", dist.Categorical(jnp.asarray(moves)[state]))
            return state, sample("y", dist.Normal(gap * state), obs=now)

        scan(step, 0, y)

    with pytest.raises(ValueError, match="pass block_length="):
        bag(model, {"y": STEP["y"]})
    fit = bag(model, {"y": STEP["y"]}, block_length=3, num_bootstraps=100)
    grid = np.linspace(-12, 12, 4801)
    belief, terms = np.tile([1.0, 0], (len(grid), 1)), []
    for now in STEP["y"]:
        joint = belief @ moves * stats.norm.pdf(now, np.outer(grid, [0, 1]))
        belief = joint / joint.sum(1, keepdims=True)
        terms.append(np.log(joint.sum(1)))
    chances = special.softmax(fit.counts @ terms + stats.norm.logpdf(grid, 0, 3), 1)
    below = chances.cumsum(1) - chances / 2
    quantiles = [
        np.interp(*each) for each in zip(fit.draws["gap"], [grid] * 100, below, strict=True)
    ]
    assert_replicates_are_exact(stats.norm.ppf(quantiles))
    drawn = fit.predict(sites="state").draws["state"][..., 0]
    assert abs(drawn.mean() - 0.1) < 4 * 0.3 / drawn.size**0.5


@pytest.mark.long
def test_a_total_that_numpy_sums_follows_each_replicate():
    time, died = np.exp(X / 4), Y > 2
    fit = bag(written.totals_the_censored_times, (time, died), block_length=2, num_bootstraps=100)
    shape, rate = 1 + fit.counts @ died, 1 + fit.counts @ time
    chances = stats.gamma.cdf(fit.draws["rate"], shape[:, None], scale=1 / rate[:, None])
    assert_replicates_are_exact(stats.norm.ppf(chances))


@pytest.mark.long
def test_subsets_are_resampled_together_and_score_new_rows():
    def model(time, died):
        rate = sample("rate", dist.Gamma(2, 1))
        written.hazards(jnp.full(len(time), rate), time, died)

    time, died = np.exp(X / 4), Y > 2
    fit = bag(model, (time, died), num_bootstraps=100)
    assert fit.weighted_sites == ("deaths", "censored")
    shape, rate = 2 + fit.counts @ died, 1 + fit.counts @ time
    chances = stats.gamma.cdf(fit.draws["rate"], shape[:, None], scale=1 / rate[:, None])
    assert_replicates_are_exact(stats.norm.ppf(chances))
    rates, new = fit.draws["rate"].reshape(-1, 1), (np.array([1.0, 2, 3]), np.array([1, 0, 1]) > 0)
    expected = np.log((rates ** new[1] * np.exp(-rates * new[0])).mean(0))
    np.testing.assert_allclose(fit.log_predictive_density(new), expected)
    assert fit.predict(new).draws["deaths"].shape[2] == 2


@pytest.mark.long
def test_a_finished_mcmc_is_the_standard_fit(tmp_path):
    data = regression_data()
    mcmc = MCMC(NUTS(regression), num_warmup=300, num_samples=600, progress_bar=False)
    mcmc.run(jax.random.key(0), data["X"], y=data["y"])
    fit = bag(
        mcmc, {"pair": np.arange(120) // 2}, clusters="pair", num_bootstraps=40, target_ess=100
    )
    np.testing.assert_array_equal(fit.standard.draws["beta"][0], mcmc.get_samples()["beta"])
    exact = exact_regression(**data, counts=fit.counts.repeat(2, axis=1))
    assert_exact(flat(fit.draws, ["beta", "variance"]), *exact)
    assert fit.verdict
    loaded = bagjax.load(fit.save(tmp_path / "fit"), regression, (data["X"], data["y"]))
    assert loaded.problem.starts_are_draws
    assert loaded.extend(2, progress=False).standard.summary().equals(fit.standard.summary())


def test_a_result_of_format_7_opens():
    data = regression_data()
    fit = bagjax.load(SAVED / "v7-mcmc.bagjax", regression, data)
    assert fit.problem.starts_are_draws
    assert_exact(
        flat(fit.draws, ["beta", "variance"]), *exact_regression(**data, counts=fit.counts)
    )


def test_a_model_that_takes_only_positions():
    fit = bag(lambda *given: written.plain(*given), (X, Y), num_bootstraps=2)
    draws = fit.standard.draws
    found = fit.standard.predict((np.array([4.0]),)).draws["y"]
    assert_standard_normal(found - (draws["a"] + 4 * draws["b"])[..., None])
    with pytest.raises(ValueError, match=r"model\(\*data\), which fails"):
        bag(regression, (X, Y, Y))


def test_a_trend_is_forecast_by_its_length():
    def model(length, y=None):
        sample("y", dist.Normal(written.line(jnp.arange(length) / 60)), obs=y)

    fit = bag(model, {"length": 60, "y": Y}, block_length=4, num_bootstraps=10)
    a, b = (fit.draws[name][..., None] for name in "ab")
    assert_standard_normal(fit.predict({"length": 70}).draws["y"] - a - b * np.arange(70) / 60)


@pytest.mark.long
def test_a_recursion_is_forecast_from_its_own_draws():
    def model(length, y=None, future=0):
        slope = sample("slope", dist.Uniform(-1, 1))

        def step(last, _):
            return (sample("y", dist.Normal(slope * last)),) * 2

        with handlers.condition(data={"y": y}):
            series = scan(step, 0.0, None, length + future)[1]
        if future:
            deterministic("forecast", series[length:])

    fit = bag(model, {"length": 60, "y": Y}, block_length=4, num_bootstraps=10)
    slope = fit.draws["slope"][..., None]
    series = fit.predict({"length": 8}).draws["y"]
    assert_standard_normal(series[..., 1:] - slope * series[..., :-1])
    series = fit.predict({"future": 5}, sites="forecast").draws["forecast"]
    before = np.concatenate([np.full_like(slope, Y[-1]), series[..., :-1]], 2)
    assert_standard_normal(series - slope * before)


def test_gaps_in_the_response_are_predicted():
    y = np.where(np.arange(60) % 7 == 0, np.nan, Y)
    fit = bag(written.masks_its_gaps, {"x": X, "y": y}, num_bootstraps=10)
    a, b = (fit.draws[name][..., None] for name in "ab")
    assert_standard_normal(fit.predict().draws["y"] - a - b * X)
    assert_standard_normal(fit.predict({"x": X[:3]}).draws["y"] - a - b * X[:3])
    with pytest.raises(ValueError, match="x has 1 missing"):
        fit.predict({"x": np.array([1, np.nan])})


def test_new_rows_keep_the_fitted_numbers_of_their_labels():
    def model(kind, group, y=None):
        kinds, kind = np.unique(kind, return_inverse=True)
        mean = sample("a", dist.Normal(0, 10).expand([len(kinds)]))[kind]
        sd = sample("sd", dist.HalfNormal())
        with plate("groups", len(np.unique(group))):
            z = deterministic("effect", sd * sample("z", dist.Normal()))
        sample("y", dist.Normal(deterministic("mean", mean + z[group])), obs=y)

    data = {"kind": np.resize(["b", "c", "a"], 60), "group": GROUP, "y": Y}
    fit = bag(model, data, clusters=False, num_bootstraps=2, target_ess=100).standard
    new = {"kind": np.array(["c", "c"]), "group": np.array([7, 14])}
    expected = fit.draws["a"][..., 2:] + fit.draws["effect"][..., [7, 14]]
    np.testing.assert_allclose(fit.predict(new, sites="mean").draws["mean"], expected)
    assert_standard_normal(fit.predict(new).draws["y"] - expected)
    found = fit.log_predictive_density(new | {"y": np.array([1.0, 2])})
    np.testing.assert_allclose(found, np.log(stats.norm.pdf([1, 2], expected).mean((0, 1))))
    assert len(fit.predict(new | {"group": np.array([0, 15])}).mean) == 2
    with pytest.raises(ValueError, match="label bb, for which site 'a' has no level"):
        fit.predict(new | {"kind": np.array(["c", "bb"])})
