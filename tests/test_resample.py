import numpy as np
import pytest
from scipy import stats

from bagjax.resample import Resampling, bootstrap_size


@pytest.mark.parametrize(
    ("rule", "units", "size"),
    [
        (7, 100, 7),
        (np.int64(7), 100, 7),
        ("250", 100, 250),
        ("N", 100, 100),
        ("2N", 100, 200),
        ("2 * n", 100, 200),
        ("0.5N", 101, 50),
        ("0.29N", 100, 29),
        ("N^0.95", 1000, 707),
        ("N**0.75", 10000, 1000),
    ],
)
def test_bootstrap_size(rule, units, size):
    assert bootstrap_size(rule, units) == size


@pytest.mark.parametrize("rule", [0, -1, 0.5, True, "0", "", "half", "N^", "0.001N", "N^99", 2**40])
def test_bad_bootstrap_size(rule):
    with pytest.raises(ValueError, match="bootstrap_size"):
        bootstrap_size(rule, 100)


def test_counts_are_multinomial():
    table = Resampling(4000, 30, seed=5).over(12).table()
    assert (table.sum(1) == 30).all()
    assert stats.chisquare(table.sum(0)).pvalue > 1e-4
    expected = np.diff(stats.binom(30, 1 / 12).cdf([-1, 0, 1, 2, 3, 4, 30])) * 4000
    assert stats.chisquare(np.bincount(table[:, 0].clip(0, 5)), expected).pvalue > 1e-4


def test_a_replicate_depends_on_the_seed_and_its_index_alone():
    few, many, other = (Resampling(b, seed=s).over(50).table() for b, s in [(3, 1), (9, 1), (3, 2)])
    np.testing.assert_array_equal(few, many[:3])
    assert not {row.tobytes() for row in other} & {row.tobytes() for row in many}


@pytest.mark.parametrize("seed", range(8))
def test_few_replicates_exceed_the_usual_support(seed):
    rng = np.random.default_rng(seed)
    units = int(rng.integers(2, 500))
    resampler = Resampling(500, int(units * rng.uniform(0.5, 4)) + 1).over(units)
    distinct = np.count_nonzero(resampler.table(), axis=1)
    assert np.mean(distinct > resampler.usual_support()) < 0.02


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"counts": [1, 2, 3]}, "a row for each replicate"),
        ({"counts": [[1, 2]]}, "2 columns but the data have 3"),
        ({"counts": [[1, -1, 3]]}, r"counts\[0, 1\] is -1"),
        ({"counts": [[1, 0.5, 3]]}, "whole numbers"),
        ({"counts": [[1, np.nan, 3]]}, "whole numbers"),
        ({"counts": [[1, 1, 1], [0, 0, 0]]}, "Row 1 of counts is all zero"),
        ({"counts": [[1, 1, 1]], "num_bootstraps": 2}, "leave num_bootstraps out"),
        ({"counts": [[1, 1, 1]], "bootstrap_size": "2N"}, "leave bootstrap_size out"),
    ],
)
def test_bad_counts(keywords, message):
    with pytest.raises(ValueError, match=message):
        Resampling(**keywords).over(3)
