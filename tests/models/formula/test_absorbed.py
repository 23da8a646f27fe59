"""A factor of many levels gives the same model whether it is looked up or made into columns."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer.util import log_density

import bagjax
from bagjax.models.formula import absorbed
from bagjax.models.formula.coordinates import STANDARDISED
from tests.support import bag

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"g": RNG.choice(list("abcdefg"), 140), "h": RNG.choice(list("pq"), 140)})
TABLE["x"] = RNG.normal(2000, 3, 140) + (TABLE["g"] == "c")
TABLE["y"] = TABLE["x"] + 2 * (TABLE["g"] > "c") + RNG.normal(size=140)


@pytest.fixture
def absorbing(monkeypatch):
    return lambda: monkeypatch.setattr(absorbed, "_MOST_LEVELS_AS_COLUMNS", 5)


@pytest.mark.parametrize(
    "text",
    ["y ~ g", "y ~ x * h + g", "y ~ 0 + g + x", "y ~ x + C(g, Sum)", "y ~ relevel(g, 'd') * x"],
)
def test_the_same_coefficients_have_the_same_density(text, absorbing):
    def linear_map(model, arguments):
        """From the sampled coordinates to the coefficients."""

        def coefficients(theta):
            given = handlers.substitute(model, {STANDARDISED: theta, "sigma": 1.0})
            trace = handlers.trace(given).get_trace(**arguments)
            return np.array([trace[name]["value"] for name in model.coefficients])

        return np.column_stack([*map(coefficients, np.eye(len(arguments["centre"])))])

    columns = bagjax.formula(text).build(TABLE)
    absorbing()
    lookup = bagjax.formula(text).build(TABLE)
    assert lookup[0].absorbed
    assert lookup[0].shown == columns[0].shown
    with jax.enable_x64():
        theta = columns[1]["centre"] + RNG.normal(size=len(columns[1]["centre"]))
        other = np.linalg.solve(linear_map(*lookup), linear_map(*columns) @ theta)
        found = [
            float(log_density(model, (), arguments, {STANDARDISED: at, "sigma": 2.0})[0])
            for (model, arguments), at in ((columns, theta), (lookup, other))
        ]
    assert found[0] == pytest.approx(found[1], rel=1e-6)


@pytest.mark.long
def test_it_fits_and_predicts_as_columns_do(absorbing, tmp_path):
    formula = bagjax.formula("y ~ x + h + g", priors={"h": "Normal(1, 0.1)"})
    fits = [bag(formula, TABLE, num_bootstraps=60)]
    absorbing()
    fits.append(bagjax.load(bag(formula, TABLE, num_bootstraps=60).save(tmp_path), formula, TABLE))
    for first, second in zip(
        *((fit.summary(), fit.predict(TABLE[:9], "(mean)").summary()) for fit in fits), strict=True
    ):
        for name in ("mean", "sd"):
            error = np.hypot(first[f"mcse_{name}"], second[f"mcse_{name}"])
            assert (abs(first[name] - second[name]) < 4 * error).all()


def test_aliased_columns_and_priors_on_levels_keep_the_columns(absorbing):
    absorbing()
    table = TABLE.assign(z=TABLE["g"].map(ord))
    assert not bagjax.formula("y ~ z + g").build(table)[0].absorbed
    assert not bagjax.formula("y ~ g", priors={"g": "Normal(0, 1)"}).build(table)[0].absorbed
