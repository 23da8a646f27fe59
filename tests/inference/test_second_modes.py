"""Replicates whose mass moves to another mode: a Cauchy location on two clumps, by quadrature."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import special, stats

from tests.support import average, bag

GRID = np.linspace(-8, 8, 3201)
NEAR, FAR = [(1.5, 34, 26), (2, 36, 24), (2, 20, 10)], [(3, 36, 24), (5, 30, 20)]


def cauchy(y):
    sample("y", dist.Cauchy(sample("mu", dist.Normal(0, 10)), 1), obs=y)


def normal(y):
    sample("y", dist.Normal(sample("mu", dist.Normal(0, 10)), 3), obs=y)


def clumps(gap, first, second):
    return np.random.default_rng(0).normal(np.repeat([-gap, gap], [first, second]), 0.3)


def log_masses(counts, y):
    prior = stats.norm.logpdf(GRID, 0, 10) + np.log(GRID[1] - GRID[0])
    return counts @ stats.cauchy.logpdf(y[:, None], GRID) + prior


def assert_modes_are_weighed(fit, y):
    exact = special.softmax(log_masses(fit.counts, y), axis=1)[:, GRID > 0].sum(1)
    errors = (fit.draws["mu"] > 0).mean(1) - exact
    assert (exact > 0.5).sum() > 5
    assert abs(errors.mean()) < 4 * errors.std() / np.sqrt(len(errors))
    assert np.abs(errors).max() < 0.7


@pytest.mark.parametrize("shape", NEAR + FAR)
def test_short_chains_follow_it(shape):
    fit = bag(cauchy, {"y": clumps(*shape)}, num_bootstraps=300)
    assert fit.schedule.jumps
    assert_modes_are_weighed(fit, clumps(*shape))


@pytest.mark.parametrize("shape", NEAR + FAR)
def test_long_chains_follow_it(shape):
    fit = bag(cauchy, {"y": clumps(*shape)}, num_bootstraps=300, target_ess=100)
    assert_modes_are_weighed(fit, clumps(*shape))


@pytest.mark.long
@pytest.mark.parametrize("shape", FAR)
def test_evidence_counts_both_modes(shape):
    y = clumps(*shape)
    found = average({"cauchy": cauchy, "normal": normal}, {"y": y}, num_bootstraps=300)
    logs = log_masses(found.counts, y)
    assert (logs.argmax(1) > len(GRID) / 2).sum() > 5
    errors = np.asarray(found.log_evidence)[:, 0] - special.logsumexp(logs, axis=1)
    # A mode with under 1% of the mass is left out.
    assert (np.abs(errors) < 0.02 + 5 * np.asarray(found.log_evidence_error)[:, 0]).all()


def test_init_says_which_mode_is_meant():
    fit = bag(cauchy, {"y": clumps(5, 30, 20)}, target_ess=100, init={"mu": -5.0})
    assert (fit.draws["mu"] < 0).all()
