"""Clusters, strata and blocks, and latents that belong to the units drawn."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from numpyro import deterministic, plate, sample

from tests.models import clusters
from tests.support import (
    assert_exact,
    assert_same_posteriors,
    assert_standard_normal,
    bag,
    flat,
    regression,
)

RNG = np.random.default_rng(0)
SIZES = RNG.integers(1, 9, 14)
GROUP = RNG.permutation(np.repeat(np.arange(14), SIZES))
FAMILY = pd.factorize(GROUP * 2 + RNG.integers(2, size=len(GROUP)))[0]
GROUP_OF_FAMILY = GROUP[np.unique(FAMILY, return_index=True)[1]]
X, U = RNG.normal(size=len(GROUP)), RNG.normal(size=14)
Y = 1 + X + 2 * RNG.normal(size=14)[GROUP] + RNG.normal(size=len(GROUP))


def line(x):
    beta = sample("beta", dist.Normal(0, 3).expand([2]))
    return beta[0] + beta[1] * x


def non_centred(group, x, y, groups):
    with plate("groups", groups):
        effect = deterministic("effect", 2 * sample("z", dist.Normal()))
    sample("y", dist.Normal(line(x) + effect[group]), obs=y)


def counts_its_groups(group, x, y):
    non_centred(group, x, y, len(np.unique(group)))


def built_in_and_from_one(group, x, y):
    effect = sample("z", dist.Normal(0, 2).expand([14]).to_event(1))
    sample("y", dist.Normal(line(x) + effect[group - 1]), obs=y)


def group_level_covariate(group, u, y):
    sample("y", dist.Normal(sample("z", dist.Normal(line(u), 2))[group]), obs=y)


def nested(group, family, x, y, groups, families):
    outer = sample("z", dist.Normal(0, 2).expand([groups]))
    inner = sample("v", dist.Normal().expand([families]))
    sample("y", dist.Normal(line(x) + outer[group] + inner[family]), obs=y)


def nested_and_centred(family, group_of_family, x, y, groups):
    outer = sample("z", dist.Normal(0, 2).expand([groups]))
    inner = sample("v", dist.Normal(outer[group_of_family]))
    sample("y", dist.Normal(line(x) + inner[family]), obs=y)


def centred_on_each_row(group, x, y, groups):
    outer = sample("z", dist.Normal(0, 2).expand([groups]))
    sample("y", dist.Normal(line(x) + sample("e", dist.Normal(outer[group]))), obs=y)


def also_for_each_row(group, x, y, groups):
    outer = sample("z", dist.Normal(0, 2).expand([groups]))
    sample(
        "y",
        dist.Normal(line(x) + outer[group] + sample("e", dist.Normal(jnp.zeros_like(x)))),
        obs=y,
    )


def exact(counts, x, covariance, unit=GROUP):
    """With the effects integrated out, each copy of a unit is one multivariate normal vector."""
    design = np.column_stack([np.ones(len(x)), x])
    means, variances = [], []
    for w in counts:
        weighted = design.T * w[unit] @ np.linalg.inv(covariance)
        posterior = np.linalg.inv(weighted @ design + np.eye(2) / 9)
        means.append(posterior @ weighted @ Y)
        variances.append(np.diag(posterior))
    return np.array(means), np.array(variances)


def assert_exact_effects(effects, beta, x, covariance):
    """Each row's sum of effects, at each draw of beta, is normal given the original data."""
    given = np.eye(len(Y)) - np.linalg.inv(covariance)
    residuals = Y - beta[..., :1] - beta[..., 1:] * x
    variances, axes = np.linalg.eigh(given)
    kept = variances > 1e-9
    assert_standard_normal((effects - residuals @ given) @ axes[:, kept] / variances[kept] ** 0.5)


EFFECTS = {
    non_centred: lambda d: d["effect"][..., GROUP],
    counts_its_groups: lambda d: d["effect"][..., GROUP],
    built_in_and_from_one: lambda d: d["z"][..., GROUP],
    group_level_covariate: lambda d: (d["z"] - d["beta"] @ [np.ones(14), U])[..., GROUP],
    nested: lambda d: d["z"][..., GROUP] + d["v"][..., FAMILY],
    nested_and_centred: lambda d: d["v"][..., FAMILY],
    centred_on_each_row: lambda d: d["e"],
    also_for_each_row: lambda d: d["z"][..., GROUP] + d["e"],
}
SHARED = 4.0 * (GROUP[:, None] == GROUP) + np.eye(len(Y))
BASE = {"group": GROUP, "x": X, "y": Y}


@pytest.mark.parametrize(
    ("model", "data", "size", "x", "covariance"),
    [
        (non_centred, BASE | {"groups": 14}, "N", X, SHARED),
        (non_centred, BASE | {"groups": 14}, "2N", X, SHARED),
        (counts_its_groups, BASE, "N", X, SHARED),
        (built_in_and_from_one, BASE | {"group": GROUP + 1}, "0.5N", X, SHARED),
        (group_level_covariate, {"group": GROUP, "u": U, "y": Y}, "2N", U[GROUP], SHARED),
        (
            nested,
            BASE | {"family": FAMILY, "groups": 14, "families": FAMILY.max() + 1},
            "N",
            X,
            SHARED + (FAMILY[:, None] == FAMILY),
        ),
        (
            nested_and_centred,
            BASE | {"family": FAMILY, "group_of_family": GROUP_OF_FAMILY, "groups": 14},
            "N",
            X,
            SHARED + (FAMILY[:, None] == FAMILY),
        ),
        (centred_on_each_row, BASE | {"groups": 14}, "N", X, SHARED + np.eye(len(Y))),
        (also_for_each_row, BASE | {"groups": 14}, "N", X, SHARED + np.eye(len(Y))),
    ],
)
def test_each_copy_of_a_cluster_is_a_new_cluster(model, data, size, x, covariance):
    fit = bag(model, data, clusters="group", bootstrap_size=size, num_bootstraps=40)

    assert fit.draws.keys() == fit.standard.draws.keys()
    assert fit.counts.shape == (40, 14)
    assert_exact(fit.draws["beta"], *exact(fit.counts, x, covariance))
    assert_exact(fit.standard.draws["beta"], *exact(np.ones((4, 14)), x, covariance))
    assert_exact_effects(EFFECTS[model](fit.draws), fit.draws["beta"], x, covariance)


@pytest.mark.parametrize("by_label", [False, True])
def test_each_copy_of_a_row_has_its_own_latent(by_label):
    def model(row, x, y, levels):
        z = sample("z", dist.Normal(0, 2).expand([levels if by_label else len(y)]))
        sample("y", dist.Normal(line(x) + (z[row] if by_label else z)), obs=y)

    row = np.random.default_rng(1).permutation(len(Y))
    data = {"row": row, "x": X, "y": Y, "levels": len(Y)}
    fit = bag(model, data, bootstrap_size="2N", num_bootstraps=30)
    assert_exact(fit.draws["beta"], *exact(fit.counts, X, 5 * np.eye(len(Y)), np.arange(len(Y))))
    own = fit.draws["z"][..., row] if by_label else fit.draws["z"]
    assert_exact_effects(own, fit.draws["beta"], X, 5 * np.eye(len(Y)))


def test_statistics_in_the_model_are_those_of_each_data_set():
    def model(x, y):
        sample("y", dist.Normal(line((x - x.mean()) / x.std())), obs=y)

    fit = bag(model, {"x": X, "y": Y}, num_bootstraps=60)
    precision = len(Y) + 1 / 9
    means = []
    for counts in fit.counts:
        x, y = np.repeat(X, counts), np.repeat(Y, counts)
        means.append([y.sum() / precision, (x - x.mean()) / x.std() @ y / precision])
    assert_exact(fit.draws["beta"], np.array(means), np.full((60, 2), 1 / precision))


def test_resampling_rows_conditions_on_the_groups():
    fit = bag(non_centred, BASE | {"groups": 14}, num_bootstraps=3, clusters=False)
    assert "conditions on the groups of 'group'" in repr(fit)
    assert fit.draws["z"].shape[2] == 14
    with pytest.raises(ValueError, match="label 14, for which site 'z' has no level"):
        fit.predict({"group": [0, 14], "x": [0.0, 0.0]})


def test_effects_that_span_clusters_stay_shared():
    fit = bag(non_centred, BASE | {"groups": 14}, clusters=np.arange(len(Y)) % 9, num_bootstraps=2)
    assert "z" in fit.draws


def random_walk(group, x, y):
    sample("y", dist.Normal(line(x) + sample("z", dist.GaussianRandomWalk(1.0, 14))[group]), obs=y)


def sums_to_zero(group, x, y):
    sample("y", dist.Normal(line(x) + sample("z", dist.ZeroSumNormal(1, (14,)))[group]), obs=y)


def only_some_groups(group, x, y):
    effect = sample("z", dist.Normal().expand([6]))[jnp.minimum(group, 5)]
    sample("y", dist.Normal(line(x) + jnp.where(group < 6, effect, 0)), obs=y)


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (random_walk, {}, "'z' depend on each other"),
        (sums_to_zero, {}, "'z' .*depend on each other"),
        (only_some_groups, {}, "'z' has entries that each belong to one resampled unit"),
        (built_in_and_from_one, {"bootstrap_size": "2N"}, "'z' has 14 levels built in"),
        (built_in_and_from_one, {"bootstrap_size": "auto"}, "'z' has 14 levels built in"),
    ],
)
def test_clusters_that_cannot_be_copied(model, keywords, message):
    data = BASE | {"group": GROUP + (model is built_in_and_from_one)}
    with pytest.raises(ValueError, match=message):
        bag(model, data, clusters="group", **keywords)


def test_spare_levels_do_not_enter_a_constraint():
    def model(family, x, y, families):
        effect = sample("v", dist.Normal().expand([families]))
        sample("zero", dist.Normal(effect.sum(), 0.01), obs=0.0)
        sample("y", dist.Normal(line(x) + effect[family]), obs=y)

    with pytest.raises(ValueError, match="'v' depend on each other"):
        bag(model, {"family": FAMILY, "x": X, "y": Y, "families": FAMILY.max() + 1}, clusters=GROUP)


def test_labels_that_count_from_one_by_mistake():
    with pytest.raises(ValueError, match="Labels in 'group' must count from 0"):
        bag(non_centred, BASE | {"group": GROUP + 1, "groups": 14})


@pytest.mark.long
@pytest.mark.usefixtures("data_folder")
@pytest.mark.parametrize("name", clusters.PROBLEMS)
def test_against_numpyro_on_relabelled_data(name):
    model, data, labels = clusters.PROBLEMS[name]()
    fit = bag(model, data, clusters=labels, num_bootstraps=6)
    expected = clusters.numpyro_loop(name, clusters.Effort(500, 3000, False), 0.95)(fit.counts)
    shared = sorted(fit.shared_sites)
    assert "z" not in shared
    assert_same_posteriors(flat(fit.draws, shared), flat(expected, shared))


def assert_spread(fit, errors):
    found = fit.summary("beta")["sd_between"].to_numpy()
    np.testing.assert_allclose(found, errors, rtol=4 / np.sqrt(2 * fit.num_bootstraps))


@pytest.mark.long
def test_a_panel_has_cluster_robust_errors():
    rng = np.random.default_rng(2)
    firm = np.repeat(np.arange(150), rng.integers(2, 15, 150))
    x, noise = rng.normal(size=(2, 150))[:, firm] + rng.normal(size=(2, len(firm)))
    data = {"X": sm.add_constant(x), "y": 1 + x + noise}
    fit = bag(regression, data | {"firm": firm.astype(str)}, clusters="firm", num_bootstraps=1000)

    ols = sm.OLS(data["y"], data["X"])
    robust = ols.fit(cov_type="cluster", cov_kwds={"groups": firm, "use_correction": False}).bse
    assert (robust > 1.5 * ols.fit().bse).all()
    assert_spread(fit, robust)


@pytest.mark.long
def test_a_series_has_newey_west_errors():
    x, noise = series = np.random.default_rng(3).normal(size=(2, 2000))
    for t in range(1, 2000):
        series[:, t] += 0.7 * series[:, t - 1]
    data = {"X": sm.add_constant(x), "y": 1 + x + noise}
    fit = bag(regression, data, block_length=25, num_bootstraps=1000)

    # Blocks of length L weight lags as Bartlett's kernel does with L - 1 of them.
    ols = sm.OLS(data["y"], data["X"])
    robust = ols.fit(cov_type="HAC", cov_kwds={"maxlags": 24}).bse
    assert (robust > 1.5 * ols.fit().bse).all()
    assert_spread(fit, robust)


def test_strata_take_their_differences_out_of_the_spread():
    stratum = np.arange(200) % 2
    y = 10.0 * stratum + np.random.default_rng(4).normal(size=200)
    fit = bag(regression, {"X": np.ones((200, 1)), "y": y}, strata=stratum, num_bootstraps=400)
    assert_spread(fit, [np.sqrt((y[::2].var() + y[1::2].var()) / 2 / 200)])
