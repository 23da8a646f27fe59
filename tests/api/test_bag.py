"""What holds for every fit: reproducibility, one compilation, checks, reruns and devices."""

import os
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import bagjax
from bagjax.inference.nuts.sampling import most_gradients
from tests.support import ROOT, assert_exact, bag, flat, regression, regression_data

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU's sums are not ordered")


@on_cpu
def test_a_replicate_depends_on_the_seed_and_its_index_alone(regression_fit):
    fewer = bag(regression, regression_data(), num_bootstraps=7)
    np.testing.assert_array_equal(flat(fewer.draws), flat(regression_fit.draws)[:7])
    other = bag(regression, regression_data(), num_bootstraps=7, seed=1)
    assert not np.isin(flat(other.draws), flat(fewer.draws)).any()


@pytest.mark.parametrize("convert", [pd.Series, list, lambda y: jnp.asarray(y)])
def test_kinds_of_data(convert):
    data = {key: value.astype(np.float32) for key, value in regression_data().items()}
    expected = bag(regression, data, num_bootstraps=2)
    found = bag(
        regression, {"X": pd.DataFrame(data["X"]), "y": convert(data["y"])}, num_bootstraps=2
    )
    np.testing.assert_array_equal(flat(found.draws), flat(expected.draws))


@on_cpu
def test_the_sampler_compiles_once_and_never_for_new_data(compilations):
    bag(regression, regression_data(rows=77), num_bootstraps=5)
    assert compilations.count("jit__advance") == 1
    assert compilations.count("jit__walk") == 1
    assert len(compilations) <= 5, "an operation ran eagerly"
    compilations.clear()
    bag(regression, regression_data(seed=1, rows=77), num_bootstraps=9, seed=3)
    assert compilations == []


def test_a_changed_global_is_noticed():
    prior = {"mean": 0.0}

    def model(y):
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("mu", dist.Normal(prior["mean"], 0.1))), obs=y
        )

    for prior["mean"] in (0.0, 50.0):
        found = bag(model, {"y": np.zeros(100)}, num_bootstraps=8).summary().loc["mu"]
        assert found["mean"] == pytest.approx(prior["mean"] / 2, abs=4 * 200**-0.5 / 800**0.5)


def test_no_global_setting_changes():
    before = dict(jax.config.values)
    fit = bag(regression, regression_data(), num_bootstraps=2)
    fit.summary()
    assert dict(jax.config.values) == before
    assert jnp.ones(1).dtype == jnp.float32
    assert "counts" not in vars(fit)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.r_[np.ones(119), np.nan]}, "y has 1 missing .* row 119"),
        ({"y": pd.Series([1.0, None] * 60, dtype="Float64")}, "y has 60 missing"),
        ({"y": np.ma.masked_equal(np.arange(120.0), 3)}, "y has 1 missing"),
        ({"y": np.ones(0)}, "y is empty"),
        ({"y": np.ones(119)}, r"X \(120, 3\), y \(119,\).*same length"),
        ({"z": 1}, "unexpected keyword argument 'z'"),
        ({"num_bootstraps": 0}, "num_bootstraps must be"),
        ({"num_bootstraps": 2.5}, "num_bootstraps must be"),
        ({"bootstrap_size": "half"}, "bootstrap_size='half'"),
        ({"bootstrap_size": "0.001N"}, "bootstrap_size='0.001N' gives"),
        ({"counts": np.ones((2, 7))}, "7 columns but the data have 120"),
        ({"seed": -1}, "seed must be"),
        ({"precision": "float16"}, "precision cannot be"),
        ({"target_accept": 1}, "target_accept must lie"),
        ({"num_draws": 3}, "num_draws must be"),
        ({"sites": "Y"}, "sites cannot be 'Y'"),
        ({"plate": "row"}, "Did you mean 'rows'"),
        ({"deterministic": "sgima"}, "Did you mean 'sigma'"),
    ],
)
def test_bad_input_is_refused_before_anything_compiles(change, message, compilations):
    def model(X, y):  # A new program, which no other test has compiled.
        numpyro.sample("new", dist.Normal(time.time()))
        regression(X, y)

    data = regression_data() | {k: v for k, v in change.items() if k in "yz"}
    with pytest.raises(ValueError, match=message):
        bag(model, data, **{k: v for k, v in change.items() if k not in "yz"})
    # Whether the model handles a NaN shows only when it is run.
    assert compilations in ([], ["jit_on_leaves"] * ("missing" in message))


def test_an_impossible_observation_is_named():
    def coin(y):
        p = numpyro.sample("p", dist.Beta(1, 1))
        numpyro.sample("y", dist.Bernoulli(p, validate_args=True), obs=y)

    with pytest.raises(ValueError, match=r"'y' has zero or undefined density at index \[2\]"):
        bag(coin, {"y": np.array([0, 1, 2, 1])})


def test_a_level_absent_from_a_replicate_has_its_prior():
    def means(level, y):
        mu = numpyro.sample("mu", dist.Normal(0, 100).expand([3]))
        numpyro.sample("y", dist.Normal(mu[level], 0.1), obs=y)

    level = np.r_[np.arange(59) % 2, 2]
    y = np.random.default_rng(0).normal(level, 0.1)
    fit = bag(means, {"level": level, "y": y}, num_bootstraps=60)

    assert (fit.counts[:, -1] == 0).any()
    member = np.eye(3)[level]
    variances = 1 / (1e-4 + 100 * fit.counts @ member)
    assert_exact(fit.draws["mu"], variances * 100 * (fit.counts * y @ member), variances)


def test_few_draws_of_many_parameters_do_not_fail_by_chance():
    def model(y):
        numpyro.sample("spare", dist.Normal().expand([500]))
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)

    fit = bag(model, {"y": np.arange(9.0)}, num_bootstraps=6, num_draws=40, num_chains=2)
    assert fit.draws["spare"].shape == (6, 40, 500)
    assert (fit.diagnostics["attempts"] == 1).all()


def funnel(y):
    """Its effects' prior is not one that bagjax can non-centre."""
    scale = numpyro.sample("scale", dist.LogNormal(0, 5))
    effects = numpyro.sample("effects", dist.SoftLaplace(0, scale).expand([4]))
    numpyro.sample("y", dist.Normal(effects.sum(), 10), obs=y)


@pytest.mark.long
def test_failed_replicates_are_rerun_kept_and_announced(tmp_path):
    with pytest.warns(bagjax.ConvergenceWarning) as caught:
        fit = bag(funnel, {"y": np.arange(-5.0, 6)}, num_bootstraps=6, num_chains=2)
    assert len(fit.failed)
    assert len(fit.draws["scale"]) == 6
    failed = fit.diagnostics.iloc[fit.failed]
    assert ((failed["attempts"] >= 3) | (failed["gradients"] >= most_gradients(10))).all()
    for text in (str(caught[-1].message), repr(fit)):
        assert f"{len(fit.failed)} of 6 replicates failed" in text
    assert "funnel" in repr(fit)
    assert "flat prior" not in repr(fit)
    with pytest.warns(bagjax.ConvergenceWarning, match="replicates failed"):
        bagjax.load(fit.save(tmp_path / "fit")).summary()


def test_a_deterministic_site_that_is_not_finite_fails_its_replicate():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.deterministic("log_mu", jnp.log(mu))
        numpyro.sample("y", dist.Normal(mu), obs=y)

    with pytest.warns(bagjax.ConvergenceWarning, match="not finite"):
        fit = bag(model, {"y": np.repeat([5.0, -5], 10)}, counts=np.eye(2).repeat(10, axis=1))
    assert fit.diagnostics["status"].tolist() == ["ok", "not finite"]


def test_large_deterministic_sites_over_rows_are_kept_only_on_request():
    def model(x, y):
        mean = numpyro.deterministic("mean", numpyro.sample("b", dist.Normal()) * x)
        numpyro.sample("y", dist.Normal(mean), obs=y)

    data = {"x": np.linspace(0, 1, 1500), "y": np.ones(1500)}
    assert "keep it with deterministic=" in repr(bag(model, data, num_bootstraps=2))
    draws = bag(model, data, num_bootstraps=2, deterministic="mean").draws
    np.testing.assert_allclose(draws["mean"], draws["b"][..., None] * data["x"])


def test_the_progress_bar(capsys):
    bagjax.bag(regression, regression_data(rows=83), num_bootstraps=41)
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("standard", "compiling", "4/4", "trial", "9/9"))
    bagjax.bag(regression, regression_data(), num_bootstraps=9, progress=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.long
def test_vectorised_chains_on_several_devices():
    """The path of a machine with several GPUs. The number of devices is fixed as JAX starts."""
    environment = os.environ | {
        "XLA_FLAGS": "--xla_force_host_platform_device_count=3",
        "JAX_PLATFORMS": "cpu",
    }
    root = ROOT
    subprocess.run(
        [sys.executable, "-m", "tests.several_devices"], env=environment, cwd=root, check=True
    )


def _with_library_calls(y):
    """A factorisation and a sort, which cannot be compiled into one kernel."""
    root = numpyro.sample("root", dist.Normal().expand([2, 2]))
    shift = jnp.sort(root.ravel())[0] + jnp.linalg.slogdet(jnp.eye(2) + root @ root.T)[1]
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()) + 1e-9 * shift), obs=y)


def test_a_model_that_calls_libraries_is_sampled_too():
    data = regression_data()
    fit = bag(_with_library_calls, {"y": data["y"]}, num_bootstraps=20)
    precision = 1.0 + fit.counts.sum(1, keepdims=True)
    assert_exact(
        fit.draws["mu"][..., None], fit.counts @ data["y"][:, None] / precision, 1 / precision
    )
