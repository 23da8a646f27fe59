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
    frailty,
    hazards,
    line,
    masks_its_gaps,
    occupancy,
    plain,
    survival,
)
from tests.support import average, bag


def gaussian_process(x, y):
    kernel = jnp.exp(-((x - x[:, None]) ** 2) / sample("length", dist.LogNormal()))
    sample("y", dist.MultivariateNormal(0, kernel + jnp.eye(len(x))), obs=y)


def small_basis(x, y):
    basis = jnp.cos(x[:, None] * jnp.arange(4))
    sample("y", dist.Normal(basis @ sample("weights", dist.Normal().expand([4]))), obs=y)


def logged(x, time, total=True):
    sd = sample("sd", dist.HalfNormal())
    terms = -(((np.log(time) - line(x)) / sd) ** 2) / 2
    factor("y", terms.sum() - len(x) * jnp.log(sd) if total else terms - jnp.log(sd))


def counts_the_censored(x, time, died):
    rate = sample("rate", dist.Exponential())
    sample("deaths", dist.Exponential(rate), obs=time[died])
    factor("censored", -rate * time[~died].sum())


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


def switches(x, y, state=None):
    plain(x * (sample("state", dist.Bernoulli(0.5)) if state is None else state), y)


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
GROUPS = call(with_effects, GROUPED | {"groups": 7}, **BY_GROUP)
REMEDIES = {
    "use a basis": (call(gaussian_process, LINE), call(small_basis, LINE)),
    "leave out the sum": (
        call(logged, {"x": X, "time": TIME}),
        call(given(logged, total=False), {"x": X, "time": TIME}),
    ),
    "Write it with one": (call(counts_the_censored, SURVIVAL), call(survival, SURVIVAL)),
    "Number labels beforehand": (
        call(lambda x, y, group: with_effects(x, y, pd.factorize(group)[0]), GROUPED),
        GROUPS,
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
    "a model for each state": (
        call(switches, LINE),
        lambda **where: average({k: (switches, {"state": int(k)}) for k in "01"}, LINE, **where),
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
