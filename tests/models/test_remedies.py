"""Each refusal of a model, and then what its message says to do."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import factor, plate, sample
from numpyro.contrib.control_flow import scan

from bagjax.cli.session import NoWork
from tests.models.test_as_written import (
    DIED,
    GAPS_X,
    GAPS_Y,
    GROUP,
    GROUPED,
    LINE,
    SEEN,
    SURVIVAL,
    TIME,
    VISITS,
    N,
    X,
    Y,
    assigns_each_row,
    frailty,
    hazards,
    imputes_at_flags,
    line,
    masks_its_gaps,
    occupancy,
    plain,
    survival,
)
from tests.support import bag


def gaussian_process(x, y):
    kernel = jnp.exp(-((x - x[:, None]) ** 2) / sample("length", dist.LogNormal()))
    sample("y", dist.MultivariateNormal(0, kernel + jnp.eye(len(x))), obs=y)


def small_basis(x, y):
    basis = jnp.cos(x[:, None] * jnp.arange(4))
    sample("y", dist.Normal(basis @ sample("weights", dist.Normal().expand([4]))), obs=y)


def sums_with_a_mean(x, y, total=jnp.sum):
    factor("y", total(dist.Normal(line(x - x.mean())).log_prob(y)))


def totals_a_frailty(x, time, died, group):
    rate = jnp.exp(sample("z", dist.Normal().expand([7]))[group])
    sample("deaths", dist.Exponential(rate[died]), obs=time[died])
    factor("censored", -rate[~died] @ time[~died] + sample("b", dist.Normal()) * np.sum(x[~died]))


def state_for_each_group(x, y, group):
    with plate("groups", 7):
        state = sample("state", dist.Bernoulli(0.5))
    plain(x + state[group], y)


def in_two_parts(deaths, censored):
    rate = sample("rate", dist.Exponential())
    sample("deaths", dist.Exponential(rate), obs=deaths)
    factor("censored", -rate * censored)


def two_responses(y, v):
    mean = sample("mean", dist.Normal())
    sample("y", dist.Normal(mean), obs=y)
    sample("v", dist.Normal(mean), obs=v)


def in_nested_plates(y):
    mean = sample("mean", dist.Normal())
    with plate("people", len(y), dim=-2), plate("items", 2):
        sample("y", dist.Normal(mean), obs=y)


def many_indicators(X, y, prior):
    weights = sample("use", prior.expand([X.shape[1]]))
    plain(X @ (weights * sample("beta", dist.Normal().expand([X.shape[1]]))), y)


def bounded_by_a_state(x, y, is_scaled=False):
    bound = 1.0 + sample("state", dist.Bernoulli(0.5))
    slope = sample("slope", dist.Uniform(0, 1 if is_scaled else bound))
    plain(x * slope * (bound if is_scaled else 1), y)


def switches_and_counts(x, y, group, groups=None):
    with_effects(
        x * sample("state", dist.Bernoulli(0.5)), y, group, groups or len(np.unique(group))
    )


def remembers_two_steps(y):
    mean = sample("mean", dist.Normal())

    def step(carry, now):
        with plate("series", len(y)):
            state = sample("state", dist.Bernoulli(0.2 + 0.3 * sum(carry)))
            sample("y", dist.Normal(mean * state), obs=now)
        return (carry[1], state), None

    scan(step, (jnp.zeros(len(y), int),) * 2, y.T)


def remembers_in_its_state(y):
    mean, pairs = sample("mean", dist.Normal()), np.arange(4)
    ones = (0.2 + 0.3 * (pairs // 2 + pairs % 2))[:, None]
    moves = jnp.asarray((pairs[:, None] % 2 == pairs // 2) * np.where(pairs % 2, ones, 1 - ones))

    def step(pair, now):
        with plate("series", len(y)):
            pair = sample("pair", dist.Categorical(moves[pair]))
            sample("y", dist.Normal(mean * (pair % 2)), obs=now)
        return pair, None

    scan(step, 0, y.T)


def skips_a_visit(y, seen):
    mean = sample("mean", dist.Normal())

    def step(last, now):
        with plate("series", len(y)), numpyro.handlers.mask(mask=now[1]):
            state = sample("state", dist.Bernoulli(0.2 + 0.6 * last))
            sample("y", dist.Normal(mean * state), obs=now[0])
        return jnp.where(now[1], state, last), None

    scan(step, jnp.zeros(len(y), int), (y.T, seen.T))


def starts_in_a_class(y, classes):
    mean = sample("mean", dist.Normal())

    def step(last, now):
        with plate("series", len(y)):
            state = sample("state", dist.Bernoulli(0.2 + 0.3 * last))
            return state, sample("y", dist.Normal(mean * state), obs=now)

    with plate("series", len(y)):
        start = sample("start", dist.Categorical(jnp.ones(classes) / classes))
    scan(step, start, y.T)


def changes(year, y, last=None):
    plain(year < sample("change", dist.DiscreteUniform(0, last or len(y) - 1)), y)


def numbers_its_arms(x, y, arm, sort=False):
    arm, names = pd.factorize(arm, sort=sort)
    plain(x - np.asarray(x).mean() + sample("arms", dist.Normal().expand([len(names)]))[arm], y)


def sums_its_states(y):
    mean = sample("mean", dist.Normal())
    with plate("rows", len(y)):
        which = sample("which", dist.Bernoulli(0.5))
    sample("y", dist.Normal(mean * which.reshape(len(y))), obs=y)


def loops_over_states(y):
    level = sample("start", dist.Normal())
    for time in range(len(y)):
        level = sample(f"level_{time}", dist.Normal(level))
        sample(f"y_{time}", dist.Normal(level), obs=y[time])


def hides_its_rule(x, time, died=None):
    hazards(jnp.exp(line(x)), time, np.sin(9 * x * time) > 0 if died is None else died)


def interpolates(x, y):
    missing = np.isnan(x)
    guess = sample("guess", dist.Normal().expand([missing.sum()]))
    sample("y", dist.Normal(line(jnp.asarray(x).at[missing].set(guess)) + np.roll(y, 1)), obs=y)


def accumulates(x, y, sums=None):
    plain(jnp.flip(jnp.sort(x))[1] * x if sums is None else sums, y)


def latent_counts(y, prior):
    with plate("rows", len(y)):
        count = sample("count", prior)
        sample("y", dist.Normal(sample_mean(count)), obs=y)


def sample_mean(count):
    with numpyro.handlers.infer_config(config_fn=lambda _: {"block_plates": ["rows"]}):
        return count * sample("size", dist.Normal())


def subsamples(x, y, size=4):
    mean = line(x)
    with plate("rows", len(y), subsample_size=size) as rows:
        sample("y", dist.Normal(mean[rows]), obs=jnp.asarray(y)[rows])


def lags(y):
    sample("y", dist.Normal(line(y[:-1])), obs=y[1:])


def state_space(y):
    sample("y", dist.Normal(sample("level", dist.GaussianRandomWalk(1.0, len(y)))), obs=y)


def filtered(y):
    gain = sample("gain", dist.Uniform())

    def step(level, now):
        return level + gain * (sample("y", dist.Normal(level), obs=now) - level), None

    scan(step, 0.0, y)


def site_for_each_group(x, y, group):
    plain(x + jnp.stack([sample(f"z_{k}", dist.Normal()) for k in range(7)])[group], y)


def with_effects(x, y, group, groups=7, prior=None):
    plain(x + sample("z", prior or dist.Normal().expand([groups]))[group], y)


def random_walk(x, y, group):
    with_effects(x, y, group, prior=dist.GaussianRandomWalk(1.0, 7))


def through_a_matrix(x, y, Z):
    plain(x + Z @ sample("z", dist.Normal().expand([Z.shape[1]])), y)


def latents_in_a_fixed_plate(x, y, size=lambda y: N):
    with plate("rows", size(y)):
        z = sample("z", dist.Normal())
    plain(x + z, y)


def imputes_and_centres(x, y, centre=None):
    missing, centre = np.isnan(x), np.nanmean(x) if centre is None else centre
    with plate("gaps", missing.sum()):
        guess = sample("guess", dist.Normal())
    plain(jnp.asarray(x - centre).at[missing].set(guess), y)


def frailty_of_seven(x, time, died, group):
    hazards(jnp.exp(line(x) + sample("z", dist.Normal().expand([7]))[group]), time, died)


def with_param(y, scale=lambda: numpyro.param("scale", 1.0)):
    sample("y", dist.Normal(sample("mean", dist.Normal()), scale()), obs=y)


def call(model, data, **keywords):
    return lambda **where: bag(model, data, **keywords, **where)


def given(model, **fixed):
    return lambda **data: model(**data, **fixed)


BY_GROUP, ONE_GAP = {"clusters": GROUP}, {"x": np.where(np.arange(N) == 5, np.nan, X), "y": Y}
WIDE, PANEL = {"X": np.cos(np.outer(X, range(15))), "y": Y}, {"y": np.c_[X, Y, X * Y, -Y]}
LONG = dict(
    zip(["x", "time"], np.random.default_rng(0).random((2, 5001)) - [[0.5], [0]], strict=True)
)
GROUPS = call(with_effects, GROUPED | {"groups": 7}, **BY_GROUP)
REMEDIES = {
    "use a basis": (call(gaussian_process, LINE), call(small_basis, LINE)),
    "leave out the sum": (
        call(sums_with_a_mean, LINE),
        call(given(sums_with_a_mean, total=lambda terms: terms), LINE),
    ),
    "Write it with one": (
        call(totals_a_frailty, SURVIVAL | {"group": GROUP}),
        call(frailty, SURVIVAL | {"group": GROUP}),
    ),
    "a row for each group": (
        call(state_for_each_group, GROUPED),
        call(occupancy, {"x": X, "y": VISITS}),
    ),
    "pass it whole with a flag": (
        call(in_two_parts, {"deaths": TIME[DIED], "censored": TIME[~DIED]}),
        call(survival, SURVIVAL),
    ),
    "separate data sets. Name the sites": (
        call(two_responses, {"y": Y, "v": X}),
        call(two_responses, {"y": Y, "v": X}, sites=["y", "v"]),
    ),
    "name it with plate=": (
        call(in_nested_plates, {"y": np.c_[X, Y]}),
        call(in_nested_plates, {"y": np.c_[X, Y]}, plate="people"),
    ),
    "the same shape": (call(plain, {"x": X, "y": Y[:, None]}), call(plain, LINE)),
    "a horseshoe prior": (
        call(given(many_indicators, prior=dist.Bernoulli(0.5)), WIDE),
        call(given(many_indicators, prior=dist.HalfCauchy()), WIDE),
    ),
    "between fixed bounds": (
        call(bounded_by_a_state, LINE),
        call(given(bounded_by_a_state, is_scaled=True), LINE),
    ),
    "Count its groups": (
        call(switches_and_counts, GROUPED, **BY_GROUP),
        call(switches_and_counts, GROUPED | {"groups": 7}, **BY_GROUP),
    ),
    "part of the state": (call(remembers_two_steps, PANEL), call(remembers_in_its_state, PANEL)),
    "a step depends on other states": (
        call(skips_a_visit, PANEL | {"seen": np.arange(4 * N).reshape(N, 4) != 5}),
        call(skips_a_visit, PANEL | {"seen": np.arange(4 * N).reshape(N, 4) != 7}),
    ),
    "is not its first state": (
        call(given(starts_in_a_class, classes=3), PANEL),
        call(given(starts_in_a_class, classes=2), PANEL),
    ),
    "its bounds as constants": (
        call(changes, {"year": np.arange(N), "y": Y}, bootstrap_size="2N"),
        call(given(changes, last=N - 1), {"year": np.arange(N), "y": Y}, bootstrap_size="2N"),
    ),
    # A shuffle seldom puts the second case's rare arm first.
    "in sorted order": (
        call(numbers_its_arms, LINE | {"arm": np.resize(["b", "a"], N)}),
        call(given(numbers_its_arms, sort=True), LINE | {"arm": np.resize(["b", "a"], N)}),
    ),
    "sorted order": (
        call(numbers_its_arms, LINE | {"arm": np.array(["b"] * (N - 4) + ["a"] * 4)}),
        call(given(numbers_its_arms, sort=True), LINE | {"arm": np.resize(["b", "a", "b"], N)}),
    ),
    "must lie in its plate": (call(sums_its_states, {"y": Y}), call(assigns_each_row, {"y": Y})),
    "Integrate them out, and pass": (
        call(loops_over_states, {"y": Y}),
        call(filtered, {"y": Y}, block_length=3),
    ),
    "In a series, integrate them out": (
        call(interpolates, {"x": GAPS_X, "y": Y}),
        call(imputes_at_flags, {"x": GAPS_X, "y": Y}),
    ),
    "Pass the flags": (
        call(hides_its_rule, LONG),
        call(hides_its_rule, LONG | {"died": LONG["x"] > 0}),
    ),
    "Compute them before the model": (
        call(accumulates, LINE, **BY_GROUP),
        call(accumulates, LINE | {"sums": np.sort(X)[-2] * X}, **BY_GROUP),
    ),
    "a Categorical prior": (
        call(given(latent_counts, prior=dist.Poisson(2.0)), {"y": Y}),
        call(given(latent_counts, prior=dist.Categorical(np.full(8, 1 / 8))), {"y": Y}),
    ),
    "Remove subsample_size": (call(subsamples, LINE), call(given(subsamples, size=None), LINE)),
    "pass block_length=": (call(lags, {"y": Y}), call(lags, {"y": Y}, block_length=3)),
    "integrate the states out": (
        call(state_space, {"y": Y}),
        call(filtered, {"y": Y}, block_length=3),
    ),
    "Make them one site": (call(site_for_each_group, GROUPED, **BY_GROUP), GROUPS),
    "independent priors": (call(random_walk, GROUPED, **BY_GROUP), GROUPS),
    "integer labels from data": (
        call(through_a_matrix, LINE | {"Z": np.eye(7)[GROUP]}, **BY_GROUP),
        GROUPS,
    ),
    "Pass the number of levels": (
        call(with_effects, GROUPED, bootstrap_size="2N", **BY_GROUP),
        call(with_effects, GROUPED | {"groups": 7}, bootstrap_size="2N", **BY_GROUP),
    ),
    "count from 0": (call(with_effects, GROUPED | {"group": GROUP + 1}), GROUPS),
    "Take the plate's size from the data": (
        call(latents_in_a_fixed_plate, LINE, bootstrap_size="2N"),
        call(given(latents_in_a_fixed_plate, size=len), LINE, bootstrap_size="2N"),
    ),
    "Take its numbers of rows and groups from the data": (
        call(frailty_of_seven, SURVIVAL | {"group": GROUP}, **BY_GROUP),
        call(frailty, SURVIVAL | {"group": GROUP}, **BY_GROUP),
    ),
    "Compute those before the model": (
        call(imputes_and_centres, ONE_GAP),
        call(imputes_and_centres, ONE_GAP | {"centre": 0.1}),
    ),
    "make it a sample site": (
        call(with_param, {"y": Y}),
        call(given(with_param, scale=lambda: sample("scale", dist.HalfNormal())), {"y": Y}),
    ),
    "y has 5 missing .* row 0 .*Drop those rows": (
        call(plain, {"x": X, "y": GAPS_Y}),
        call(plain, {"x": X[SEEN], "y": Y[SEEN]}),
    ),
    "x has 1 missing .* row 5 .*takes for a number.*fill them in": (
        call(lambda x, y: plain(x > 0, y), ONE_GAP),
        call(lambda x, y: plain(x > 0, y), LINE),
    ),
    "x has 5 missing .*gradient NaN.*fill them in": (
        call(masks_its_gaps, {"x": GAPS_X, "y": GAPS_Y}),
        call(masks_its_gaps, {"x": X, "y": GAPS_Y}),
    ),
}


@pytest.mark.parametrize("remedy", REMEDIES)
def test_a_refusals_remedy_works(remedy):
    refused, mended = REMEDIES[remedy]
    with pytest.raises(ValueError, match=remedy):
        refused()
    NoWork.check(mended)
