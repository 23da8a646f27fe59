"""The checks of one short chain."""

import numpy as np
import pytest

from bagjax.inference.coverage import is_far
from bagjax.inference.mass_matrix import MassMatrix


@pytest.mark.parametrize("wall", [1e200, np.inf, np.nan])
def test_a_chain_on_a_wall_is_far_and_leaves_the_others_alone(wall):
    draws = np.random.default_rng(0).normal(size=(3, 32, 2))
    gradients = draws.copy()
    gradients[1, 5, 0] = wall
    assert is_far(MassMatrix.identity(3, 2, 2), draws, gradients).tolist() == [False, True, False]
