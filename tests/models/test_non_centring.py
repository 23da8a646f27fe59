"""Centred hierarchical models, which are sampled non-centred when they must be."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import special, stats

from bagjax.core.resampling import Resampling
from bagjax.inference.settings import Settings
from bagjax.models.numpyro.rows import Choice
from bagjax.models.numpyro.sites import find_sites
from bagjax.models.plan import Plan
from experiments import hard_models
from tests.support import assert_exact, bag


def exact_schools(y, sigma):
    """The means and variances of mu and log tau, by quadrature."""
    mu, log = (
        each.ravel() for each in np.meshgrid(np.arange(-25, 25, 0.2), np.arange(-12, 5, 0.1))
    )
    density = stats.norm.logpdf(y, mu[:, None], np.hypot(sigma, np.exp(log)[:, None])).sum(1)
    density += stats.norm.logpdf(mu, 0, 5) + stats.halfcauchy.logpdf(np.exp(log), scale=5) + log
    mass, values = special.softmax(density), np.column_stack([mu, log])
    return mass @ values, mass @ (values - mass @ values) ** 2


@pytest.mark.long
def test_a_centred_funnel_is_sampled_down_its_neck():
    model, data = hard_models.funnel()
    fit = bag(model, data, num_bootstraps=20)
    for draws, table in [(fit.draws, fit.counts), (fit.standard.draws, np.ones((4, 8), int))]:
        exact = [exact_schools(data["y"].repeat(counts), 10) for counts in table]
        found = np.stack([draws["mu"], np.log(draws["tau"])], -1)
        assert_exact(found, *map(np.array, zip(*exact, strict=True)))
    theta, mu, tau = (fit.standard.draws[name] for name in ("theta", "mu", "tau"))
    shrunk = mu + tau**2 / (tau**2 + 100) * (data["y"][-1] - mu)
    z = (theta[..., -1] - shrunk) * np.sqrt(1 / tau**2 + 1 / 100)
    assert z.std() == pytest.approx(1, abs=0.1), "the effects are in the user's own terms"


def every_kind(group, y):
    scale = numpyro.sample("scale", dist.HalfNormal(1).expand([2]))
    root = numpyro.sample("root", dist.LKJCholesky(2))
    fixed = numpyro.sample("fixed", dist.Normal(3, 2))
    walk = numpyro.sample("walk", dist.GaussianRandomWalk(scale[0], 3))
    with numpyro.plate("groups", 3):
        noise = numpyro.sample("noise", dist.LogNormal(fixed, scale[1]))
        heavy = numpyro.sample("heavy", dist.StudentT(4, walk, noise))
        pair = numpyro.sample("pair", dist.MultivariateNormal(0, scale_tril=scale[:, None] * root))
    numpyro.sample("y", dist.Normal((heavy + pair.sum(1))[group], noise[group]), obs=y)


def test_non_centred_sites_have_a_fixed_prior_and_the_right_jacobian():
    resampling = Resampling(5, None, None, 0, None, None, None)
    plan = Plan.of(Settings(), Choice(None, None, None), resampling)
    data = {"group": np.arange(12) % 3, "y": np.arange(12.0)}
    problem, resampling = plan.problem(every_kind, data, resampling)
    centred = {name for name, site in problem.model.sites.latent.items() if site.is_centred}
    assert centred == {"walk", "noise", "heavy", "pair"}
    density = problem.parametrisations(resampling.over(problem.units))[1][0]
    arguments = density.data("float64"), density.weights(np.zeros(12, int) + 1)
    position = np.random.default_rng(0).normal(size=density.dimension)

    @jax.jit
    def mapped(u):
        x, log_jacobian = density.to_base(*arguments, u)
        return x, log_jacobian, jax.jacfwd(lambda u: density.to_base(*arguments, u)[0])(u)

    with jax.enable_x64():
        x, log_jacobian, slopes = jax.device_get(mapped(jnp.asarray(position)))
    assert log_jacobian == pytest.approx(np.linalg.slogdet(slopes)[1])
    np.testing.assert_allclose(density.near(arguments[1], x), position)
    u, x = density.base.unflatten(position), density.base.unflatten(x)
    np.testing.assert_allclose(x["heavy"], x["walk"] + np.exp(x["noise"]) * u["heavy"])
    np.testing.assert_array_equal(x["fixed"], u["fixed"])


def test_a_site_inside_scan_is_left_as_it_is():
    def walk(period, y):
        scale = numpyro.sample("scale", dist.HalfNormal(1))
        step = lambda before, _: 2 * (numpyro.sample("x", dist.Normal(before, scale)),)  # noqa: E731
        numpyro.sample("y", dist.Normal(scan(step, 0.0, None, length=3)[1][period]), obs=y)

    sites = find_sites(walk, {"period": np.arange(12) % 3, "y": np.arange(12.0)}, {})
    assert not sites.latent["x"].is_centred
