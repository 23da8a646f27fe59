"""Formula models against lme4 and statsmodels."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpyro.infer.util import log_density
from scipy import special, stats

import bagjax
from tests.support import average, bag


@pytest.mark.long
@pytest.mark.parametrize("shift", [0, 1998])
def test_a_correlated_random_slope_agrees_with_lme4_and_predicts_new_groups(
    shift, rscript, tmp_path
):
    """The column's mean is 2 or 2000. lme4 itself fails on the second, so its fit is shifted."""
    rng, group = np.random.default_rng(0), np.arange(600) // 10
    x, kind = rng.normal(2, 1, 600), rng.choice(["a", "b"], 600)
    effects = rng.multivariate_normal([0, 0], [[1, 0.3], [0.3, 0.36]], 60)[group]
    y = 3 + x + 0.5 * (kind == "b") + effects[:, 0] + effects[:, 1] * x + rng.normal(size=600)
    table = pd.DataFrame({"y": y, "x": x, "kind": kind, "g": [f"g{each}" for each in group]})
    table.to_csv(tmp_path / "d.csv")
    *theirs, spread, known = rscript(
        """
        options(digits = 15)
        m <- lme4::lmer(y ~ x + kind + (x | g), read.csv(commandArgs(TRUE)[1]))
        S <- diag(3); S[1, 2] <- -as.numeric(commandArgs(TRUE)[2])
        V <- S[1:2, 1:2] %*% lme4::VarCorr(m)$g %*% t(S[1:2, 1:2])
        cat(S %*% lme4::fixef(m), sqrt(diag(V)), cov2cor(V)[1, 2], sigma(m),
            sqrt(diag(S %*% as.matrix(vcov(m)) %*% t(S))),
            sqrt(c(1, 2) %*% lme4::VarCorr(m)$g %*% c(1, 2)),
            predict(m, data.frame(x = 2, kind = "a", g = "g7")))
        """,
        tmp_path / "d.csv",
        shift,
    )
    table["x"] += shift
    model = bagjax.formula("y ~ x + kind + (x | g)")
    fit = bag(model, table, num_bootstraps=2)
    ours = fit.standard.summary()
    assert list(ours.index) == [
        "Intercept",
        "x",
        "kind[b]",
        "sd(1|g)",
        "sd(x|g)",
        "cor(1,x|g)",
        "sigma",
    ]
    # A posterior mean and a restricted maximum likelihood differ by a fraction of a standard error.
    assert (abs(ours["mean"] - theirs[:7]) < 0.3 * ours["sd"] + 4 * ours["mcse_mean"]).all()
    assert (
        abs(ours["sd"][:3] - theirs[7:]) < 0.05 * ours["sd"][:3] + 4 * ours["mcse_sd"][:3]
    ).all()

    new = pd.DataFrame({"x": 2.0 + shift, "kind": "a", "g": ["g7", "new", "new", "other"]})
    loaded = bagjax.load(fit.save(tmp_path / "fit"), model, table)
    means = loaded.standard.predict(new, sites="(mean)").draws["(mean)"].reshape(-1, 4)
    assert abs(means[:, 0].mean() - known) < 0.2 * means[:, 0].std()
    np.testing.assert_array_equal(means[:, 1], means[:, 2])
    assert np.std(means[:, 1] - means[:, 3]) / 2**0.5 == pytest.approx(spread, rel=0.12)


RNG = np.random.default_rng(1)
TABLE = pd.DataFrame({"dose x": RNG.normal(50, 10, 80), "n": RNG.integers(1, 30, 80)})
TABLE["k"] = RNG.binomial(TABLE["n"], special.expit((TABLE["dose x"] - 50) / 20))
TABLE["word"] = np.where(TABLE["k"] > 6, "yes", "no")
TABLE["site"] = np.arange(80) % 4
FAMILIES = {
    "gaussian": ("k", {"sigma": 2.0}, lambda eta, t: stats.norm.logpdf(t.k, eta, 2)),
    "student-t": ("k", {"sigma": 2.0, "nu": 3.0}, lambda eta, t: stats.t.logpdf(t.k, 3, eta, 2)),
    "bernoulli": ("word", {}, lambda eta, t: stats.bernoulli.logpmf(t.k > 6, special.expit(eta))),
    "binomial": (
        "cbind(k, n - k)",
        {},
        lambda eta, t: stats.binom.logpmf(t.k, t.n, special.expit(eta)),
    ),
    "poisson": ("k", {}, lambda eta, t: stats.poisson.logpmf(t.k, np.exp(eta))),
    "negative-binomial": (
        "k",
        {"shape": 3.0},
        lambda eta, t: stats.nbinom.logpmf(t.k, 3, 3 / (3 + np.exp(eta))),
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_an_ordinary_model_with_scipys_density(family):
    response, parameters, expected = FAMILIES[family]
    priors = {"Intercept": "Normal(0, 5)", "dose x": "StudentT(3, 0, 1)"}
    model, data = bagjax.formula(f"{response} ~ `dose x` + offset(log(n))", family, priors).build(
        TABLE
    )
    with jax.enable_x64():
        values = jax.tree.map(np.float64, {"Intercept": -1.0, "dose x": 0.01} | parameters)
        site = list(
            jax.jit(
                lambda v: {
                    k: s["fn"].log_prob(s["value"])
                    for k, s in log_density(model, (), data, v)[1].items()
                    if s.get("is_observed")
                }
            )(values).values()
        )
        np.testing.assert_allclose(
            site[0], expected(-1 + 0.01 * TABLE["dose x"] + np.log(TABLE["n"]), TABLE), rtol=1e-5
        )


def test_binomial_rows_and_trials_share_a_standard_posterior():
    exact = sm.GLM(
        np.c_[TABLE.k, TABLE.n - TABLE.k], sm.add_constant(TABLE["dose x"]), sm.families.Binomial()
    ).fit()
    for unit, units in (("rows", 80), ("trials", TABLE["n"].sum())):
        model = bagjax.formula("p(k, n) ~ `dose x`", "binomial", unit=unit)
        fit = average({"m": model}, TABLE, evidence="laplace", num_bootstraps=3, strata="site")
        assert fit.counts.shape == (3, units)
        assert f"{unit} were resampled" in repr(fit)
        ours = fit.standard.parameters()
        assert (
            abs(ours["mean"] - exact.params.to_numpy()) < 0.02 * ours["sd"] + 4 * ours["mcse_mean"]
        ).all()
        assert (abs(ours["sd"] - exact.bse.to_numpy()) < 4 * ours["mcse_sd"]).all()
    predicted = fit.standard.predict({"dose x": [50.0], "n": [1000]}).mean.iloc[0]
    assert predicted == pytest.approx(1000 * exact.predict([1, 50])[0], abs=3)


@pytest.mark.long
def test_default_priors_do_not_depend_on_units():
    models = {"null": bagjax.formula("k ~ 1"), "dose": bagjax.formula("k ~ `dose x`")}
    tables = TABLE, TABLE.assign(k=1e3 * TABLE["k"] + 9, **{"dose x": TABLE["dose x"] / 1e4 - 7})
    one, other = (average(models, each, evidence="laplace", num_bootstraps=5) for each in tables)
    np.testing.assert_allclose(one.replicate_weights, other.replicate_weights, atol=2e-3)
    assert len(one.predict({"dose x": [1.0, 2]}).mean) == 2


@pytest.mark.long
def test_nested_groups_in_the_guatemalan_data_are_resampled_by_community(data_folder):
    """On 15 communities, to keep it short."""
    table = pd.read_csv(data_folder / "benchmark" / "guPrenat.csv", keep_default_na=False)
    table = table[table["cluster"].isin(table["cluster"].unique()[:15])]
    model = bagjax.formula(
        "prenat ~ toilet + (1 | cluster/mom)", "bernoulli", {"sd(1|cluster:mom)": "HalfNormal(1)"}
    )
    fit = bag(model, table, clusters="cluster", num_bootstraps=2, target_accept=0.9)
    assert list(fit.summary().index) == [
        "Intercept",
        "toilet[None]",
        "sd(1|cluster)",
        "sd(1|cluster:mom)",
    ]
    assert "(z 1|cluster:mom)" in fit.standard.draws.keys() & fit.draws.keys()
    assert "probability of 'Traditional'" in repr(fit)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["k = n"], "has the form"),
        (["k ~ dose x"], "backticks"),
        (["k ~ m"], "no such column"),
        (["k ~ open(n)"], "no function 'open'"),
        (["k ~ log(k - 3)"], "not finite in row"),
        (["k ~ n", "poison"], "Did you mean 'poisson'"),
        (["`dose x` ~ n", "poisson"], "row 0.*whole number"),
        (["p(n, k) ~ 1", "binomial"], "whole number from 0 to"),
        (["k ~ n", "binomial"], "successes, trials"),
        (["word ~ n"], "Use family categorical"),
        (["k ~ n", "gaussian", {"m": "Normal(0, 1)"}], "name in priors"),
        (["k ~ n", "gaussian", {"sigma": "Normal(0, 1)"}], "positive values"),
        (["k ~ n", "gaussian", {"n": "Normal(0, exit())"}], "a name and numbers"),
    ],
)
def test_bad_formulas(arguments, message):
    with pytest.raises(ValueError, match=message):
        bag(bagjax.formula(*arguments), TABLE)
