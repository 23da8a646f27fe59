"""A tape gives what its function does, on other constants and beside padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bagjax._compat.tape import Tape
from bagjax.models.numpyro.recording import Padding

FUNCTIONS = {
    "a mean and an sd": lambda x: jnp.mean(x) / jnp.std(x, ddof=1),
    "extremes": lambda x: jnp.max(x) - jnp.min(x) + jnp.argmin(x) + jnp.all(jnp.asarray(x) < 9),
    "a quantile": lambda x: jnp.quantile(x, 0.3),
    "a product of matrices": lambda x: (jnp.c_[x, x**2].T @ jnp.c_[x, x**2]).sum(),
    "a scatter": lambda x: jnp.asarray(x).at[np.flatnonzero(x > 0)].add(1.0).sum(),
    "NumPy's statistic": lambda x: jax.nn.softplus(jnp.asarray(x) - np.median(x)).sum(),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_padding_changes_nothing(function):
    small, large = (np.random.default_rng(size).normal(size=size) for size in (9, 40))
    with jax.enable_x64():
        tapes = [Tape.of(lambda x=x: function(x)) for x in (small, large, np.tile(large, 2))]
        assert tapes[0].outline == tapes[1].outline
        padding = Padding.of(*tapes[1:])
        played = jax.jit(lambda given: padding.player(given)[tapes[1].outputs[0]])
        np.testing.assert_allclose(
            played(padding.arguments(tapes[0])), jax.jit(lambda: function(small))()
        )
    assert padding.arguments(tapes[2]) is None


def test_other_steps_have_another_outline():
    first, second = (Tape.of(lambda x, power=k: x**power, np.ones(3)) for k in (2, 3))
    assert first.outline != second.outline
