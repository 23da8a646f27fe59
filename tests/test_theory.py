"""The limit laws against published figures, and against simulations of what they are limits of."""

import numpy as np
import pytest
from scipy import integrate, stats

from bagjax import theory

COVARIANCE = np.array([[1.0, 0.5], [0.5, 2.0]])


def test_published_figures():
    assert theory.bagged_cdf(0.1, 2) == pytest.approx(5.2e-4, abs=5e-6)
    assert theory.bagged_cdf(0.1, 2, ratio=0.5) == pytest.approx(6.9e-5, abs=5e-7)
    values = np.linspace(0, 1, 11)
    np.testing.assert_allclose(theory.bagged_cdf(values, 0), values)
    np.testing.assert_array_equal(theory.bagged_cdf(values, 3, ratio=0), values >= 0.5)
    assert theory.standard_chance(0) == 0.5


@pytest.mark.parametrize(("effect", "ratio"), [(0, 0.3), (1, 1), (-0.5, 2)])
def test_the_density_sample_and_distribution_agree(effect, ratio):
    mass = np.diff(theory.bagged_cdf([0.2, 0.7], effect, ratio))[0]
    assert integrate.quad(theory.bagged_density, 0.2, 0.7, (effect, ratio))[0] == pytest.approx(
        mass
    )
    sample = theory.bagged_sample(effect, ratio)
    assert np.mean((sample > 0.2) & (sample <= 0.7)) == pytest.approx(mass, abs=0.003)


def test_three_models_against_counting_who_wins():
    rng, effect = np.random.default_rng(0), np.array([0.3, -0.4])
    ratios = rng.multivariate_normal(effect, COVARIANCE, 1500)
    chance = theory.standard_chance(effect, COVARIANCE)
    assert stats.binomtest(int((ratios > 0).all(1).sum()), 1500, chance).pvalue > 1e-4
    noise = rng.multivariate_normal([0, 0], COVARIANCE, 4000)
    bagged = [(0.5 * each + 0.5**0.5 * noise > 0).all(1).mean() for each in ratios]
    assert stats.ks_2samp(bagged, theory.bagged_sample(effect, 0.5, COVARIANCE)).pvalue > 1e-4


def test_covariance_and_overlap():
    np.testing.assert_allclose(
        theory.bagged_covariance(COVARIANCE, COVARIANCE, 2), np.linalg.inv(COVARIANCE)
    )
    scores, direction = np.diag([9.0, 1]), np.array([1.0, -1])
    pairs = np.random.default_rng(0).multivariate_normal([0, 0], scores, (2, 20000))
    gaps = np.abs(np.subtract(*pairs) @ np.linalg.inv(COVARIANCE) @ direction)
    for ratio, claimed in (
        (None, np.linalg.inv(COVARIANCE)),
        (2, theory.bagged_covariance(COVARIANCE, scores, 2)),
    ):
        met = int(np.sum(gaps < 2 * stats.norm.ppf(0.9) * np.sqrt(direction @ claimed @ direction)))
        chance = theory.overlap_chance(COVARIANCE, scores, 0.8, ratio, direction)
        assert stats.binomtest(met, 20000, chance).pvalue > 1e-4
        assert (chance > theory.overlap_bound(0.8)) == (ratio == 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.bagged_cdf(0.1, 0, -1), "ratio must be"),
        (lambda: theory.bagged_density(0.1, 0, 0), "ratio must be"),
        (lambda: theory.bagged_sample([0, 1, 2], 1, COVARIANCE), "every model but the first"),
        (lambda: theory.bagged_covariance([[1, 2], [2, 1]], np.eye(2)), "positive definite"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
