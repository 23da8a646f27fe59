"""Ways to write a model: each gives the density of the resampled data, or is refused."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import potential_energy

from bagjax.core.resampling import Resampling
from bagjax.inference.settings import Settings
from bagjax.models.numpyro.rows import Choice
from bagjax.models.numpyro.structure import ModelStructure
from bagjax.models.numpyro.weighted_model import Method
from bagjax.models.problem import Options
from tests.support import assert_exact, assert_standard_normal, bag

N = 12
RNG = np.random.default_rng(0)
X, Y, Y2 = RNG.normal(size=(3, N))
TABLE, SQUARE = RNG.normal(size=(N, 3)), RNG.normal(size=(N, N))
GROUP, MASK = np.arange(N) % 3, np.arange(N) % 4 > 0


class Case(NamedTuple):
    model: Callable
    data: dict
    outcome: Method | str  #: The method, or what the refusal says.
    keywords: dict
    rows: list[str] | None  #: The entries that hold rows, if not all arrays do.


CASES = {}


def case(outcome, data=None, rows=None, **keywords):
    def register(model):
        name = "-".join([model.__name__, *keywords])
        CASES[name] = Case(
            model, {"x": X, "y": Y} if data is None else data, outcome, keywords, rows
        )
        return model

    return register


def line(x):
    return sample("a", dist.Normal()) + sample("b", dist.Normal()) * x


@case(Method.GATHER)
def no_plate(x, y):
    sample("y", dist.Normal(line(x), sample("s", dist.HalfNormal())), obs=y)


@case(Method.GATHER, {"x": X, "y": Y, "n": N})
def size_as_argument(x, y, n):
    mean = line(x)
    with plate("rows", n):
        sample("y", dist.Normal(deterministic("mean", mean)), obs=y)


@case(Method.IN_PLACE)
def size_built_in(x, y):
    mean = line(x)
    with plate("rows", N):
        sample("y", dist.Normal(mean), obs=y)


@case(Method.GATHER, {"x": X[:, None], "y": Y[:, None]})
def columns(x, y):
    sample("y", dist.Normal(line(x)), obs=y)


@case(Method.GATHER, {"x": SQUARE, "y": Y, "centre": Y2}, rows=["x", "y"])
def as_many_coefficients_as_rows(x, y, centre):
    sample("y", dist.Normal(x @ sample("beta", dist.Normal(centre))), obs=y)


@case(Method.IN_PLACE, {"group": GROUP, "y": Y})
def counts_its_groups(group, y):
    effect = sample("effect", dist.Normal().expand([len(np.unique(group))]))
    sample("y", dist.Normal(effect[group]), obs=y)


@case(Method.IN_PLACE, {"table": pd.DataFrame({"x": X, "y": Y})})
def takes_a_data_frame(table):
    sample("y", dist.Normal(line(table["x"].values)), obs=table["y"].values)


@case(Method.REPEAT)
def centres(x, y):
    sample("y", dist.Normal(line((x - x.mean()) / x.std())), obs=y)


@case(Method.REPEAT)
def scales_by_the_largest(x, y):
    sample("y", dist.Normal(line(x / jnp.abs(x).max())), obs=y)


@case(Method.REPEAT)
def prior_from_the_data(x, y):
    sample("y", dist.Normal(sample("a", dist.Normal(y.mean(), 2 * y.std())) + x), obs=y)


@case(Method.REPEAT)
def prior_from_the_size(x, y):
    sample("y", dist.Normal(sample("b", dist.Normal(0, len(y) ** -0.5)) * x), obs=y)


@case(Method.GATHER, {"x": X, "y": Y, "w": np.abs(Y2)})
def own_scale(x, y, w):
    mean = line(x)
    with handlers.scale(scale=w):
        sample("y", dist.Normal(mean), obs=y)


@case(Method.GATHER, {"x": X, "y": Y, "seen": MASK})
def own_mask(x, y, seen):
    mean = line(x)
    with plate("rows", len(y)), handlers.mask(mask=seen):
        sample("y", dist.Normal(mean), obs=y)


@case(Method.GATHER, {"x": X * np.geomspace(0.01, 900, N), "y": (Y > 0).astype(int)})
def logistic(x, y):
    sample("y", dist.Bernoulli(logits=line(x)), obs=y)


@case(Method.GATHER)
def factor_for_each_row(x, y):
    factor("loss", -jnp.abs(y - line(x)))


@case(Method.GATHER)
def penalties(x, y):
    beta = sample("beta", dist.Normal().expand([2]))
    factor("lasso", -jnp.abs(beta))
    sample("sum_to_zero", dist.Normal(beta.sum(), 0.1), obs=0.0)
    sample("y", dist.Normal(beta[0] + beta[1] * x), obs=y)


@case(Method.GATHER, {"x": X, "y": Y, "v": Y2})
def two_responses(x, y, v):
    mean = line(x)
    sample("y", dist.Normal(mean), obs=y)
    sample("v", dist.Laplace(mean), obs=v)


@case(Method.GATHER, {"y": TABLE})
def vector_valued(y):
    sample("y", dist.Normal(sample("mu", dist.Normal().expand([3]))), obs=y)


@case(Method.GATHER)
def dependent_support(x, y):
    top = sample("top", dist.Exponential())
    sample("y", dist.Normal(sample("b", dist.Uniform(0, top)) * x), obs=y)


@case(Method.GATHER, {"y": Y})
def mixture(y):
    share = sample("share", dist.Dirichlet(np.ones(2)))
    parts = dist.Normal(sample("mu", dist.Normal().expand([2])))
    sample("y", dist.MixtureSameFamily(dist.Categorical(share), parts), obs=y)


@case(Method.REPEAT)
def latent_in_the_plate(x, y):
    mean = line(x)
    with plate("rows", len(y)):
        sample("y", dist.Normal(sample("z", dist.Normal(mean, 2))), obs=y)


@case(Method.REPEAT)
def latent_outside_the_plate(x, y):
    mean = line(x) + sample("z", dist.Normal().expand([N]).to_event(1))
    with plate("rows", N):
        sample("y", dist.Normal(mean), obs=y)


@case(Method.GATHER)
def scans_independent_rows(x, y):
    b = sample("b", dist.Normal())
    scan(lambda _, row: (None, sample("y", dist.Normal(b * row[0]), obs=row[1])), None, (x, y))


@case(Method.GATHER, {"y": TABLE}, plate="people")
@case("plate=", {"y": TABLE})
def nested_plates(y):
    mu = sample("mu", dist.Normal())
    with plate("people", len(y), dim=-2), plate("items", 3, dim=-1):
        sample("y", dist.Normal(mu), obs=y)


@case(Method.GATHER, {"y": Y, "v": Y2}, sites=["y", "v"])
@case(Method.GATHER, {"y": Y, "v": Y2}, rows=["y"], prior_sites="v")
@case("'y' and 'v' .* separate data sets", {"y": Y, "v": Y2})
def equal_lengths(y, v):
    mu = sample("mu", dist.Normal())
    sample("y", dist.Normal(mu), obs=y)
    sample("v", dist.Normal(mu), obs=v)


@case(Method.GATHER, {"y": Y, "v": Y2[:5]}, rows=["y"], sites="y")
@case("'y' has 12, 'v' has 5", {"y": Y, "v": Y2[:5]})
def two_data_sets(y, v):
    equal_lengths(y, v)


@case(Method.GATHER)
def to_event_over_rows(x, y):
    sample("y", dist.Normal(line(x)).to_event(1), obs=y)


@case(Method.GATHER)
def summed_factor(x, y):
    factor("loss", -jnp.sum((y - line(x)) ** 2))


@case(Method.GATHER)
def summed_factor_beside_rows(x, y):
    mean = line(x)
    sample("y", dist.Normal(mean), obs=y)
    factor("extra", -jnp.sum(mean**2))


@case("'y' gives one log-probability")
def gaussian_process(x, y):
    kernel = jnp.exp(-((x - x[:, None]) ** 2) / sample("length", dist.LogNormal()))
    sample("y", dist.MultivariateNormal(0, kernel + jnp.eye(len(x))), obs=y)


@case(r"'y' broadcasts to a table of shape \(12, 12\)")
def column_against_vector(x, y):
    sample("y", dist.Normal(line(x)), obs=y[:, None])


@case("'rows' has a subsample_size")
def subsamples(x, y):
    a = sample("a", dist.Normal())
    with plate("rows", len(y), subsample_size=4) as rows:
        sample("y", dist.Normal(a), obs=y[rows])


@case("site 'y' cannot be matched.*block_length", {"y": Y})
def lags_itself(y):
    sample("y", dist.Normal(line(y[:-1])), obs=y[1:])


@case("site 'y' cannot be matched.*block_length", {"y": Y})
def scans_a_recursion(y):
    b = sample("b", dist.Normal())
    scan(lambda last, now: (sample("y", dist.Normal(b * last), obs=now), None), 0.0, y)


@case("'level' has an entry for each", {"y": Y})
def state_space(y):
    sample("y", dist.Normal(sample("level", dist.GaussianRandomWalk(1.0, len(y)))), obs=y)


@case("'z' has an entry for each", {})
def hidden_data_with_latents():
    sample("y", dist.Normal(line(X) + sample("z", dist.Normal().expand([N]))), obs=Y)


@case("'z' has entries that each belong.*integer labels", {"Z": np.eye(N), "y": Y})
def latents_through_a_design_matrix(Z, y):
    sample("y", dist.Normal(line(0) + Z @ sample("z", dist.Normal().expand([N]))), obs=y)


@case("'guess' has entries that each belong to one")
def imputes_a_covariate(x, y):
    filled = jnp.asarray(x).at[np.array([2, 7])].set(sample("guess", dist.Normal().expand([2])))
    sample("y", dist.Normal(line(filled)), obs=y)


@case(Method.REPEAT)
def scales_with_numpy(x, y):
    sample("y", dist.Normal(line(x / np.abs(x).max())), obs=y)


@case("site 'y' cannot be matched", {"d": {"y": Y}})
def lags_inside_a_dictionary(d):
    lags_itself(d["y"])


@case(Method.REPEAT, {"x": X, "y": Y, "v": Y2}, rows=["x", "y"], sites="y")
def centres_beside_other_data(x, y, v):
    sample("y", dist.Normal(line(x - x.mean())), obs=y)
    sample("v", dist.Normal(sample("mu", dist.Normal()) * jnp.arange(N)), obs=v)


@case("no observed site", {"x": X})
def forgets_the_response(x, y=None):
    sample("y", dist.Normal(line(x)), obs=y)


def densities(model, data, size="N", block_length=None, **keywords):
    resampling = Resampling(3, size)
    options = Options(resampling.units, Settings(), block_length is not None, ())
    problem = ModelStructure(model, data, Choice(**keywords)).problem(options)
    scheme = resampling.over(problem.units)
    return problem.densities(scheme)[1], scheme


def value_and_gradient(potential, position):
    return np.append(*jax.jit(jax.value_and_grad(potential))(position))


@pytest.mark.parametrize("name", [k for k, c in CASES.items() if isinstance(c.outcome, Method)])
def test_weighted_density_is_that_of_the_resampled_data(name):
    model, data, method, keywords, rows = CASES[name]
    built_in = name in ("size_built_in", "latent_outside_the_plate")
    density, scheme = densities(model, data, "N" if built_in else "2N", **keywords)
    assert density.method is method

    counts = scheme.counts(0)
    drawn = np.repeat(np.flatnonzero(data.get("seen", np.ones(N))), counts)
    resampled = {
        key: value.take(drawn, axis=0) if key in (rows or data) and np.ndim(value) else value
        for key, value in data.items()
    } | ({"n": len(drawn)} if "n" in data else {})
    position = np.random.default_rng(1).normal(size=density.dimension)
    with jax.enable_x64():
        expected = value_and_gradient(
            lambda x: potential_energy(model, (), resampled, density.unflatten(x)), position
        )
        forms = [(density, None), (density.vectorised, None)]
        if method is Method.GATHER:
            forms.append((density, min(np.count_nonzero(counts) + 1, N)))
        for form, length in forms:
            arrays, selection = jax.device_put((form.data("float64"), form.weights(counts)))
            found = value_and_gradient(form._potential(arrays, selection, length), position)
            np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", [k for k, c in CASES.items() if isinstance(c.outcome, str)])
def test_refusals_name_the_site(name):
    model, data, message, keywords, _ = CASES[name]
    with pytest.raises(ValueError, match=message):
        bag(model, data, **keywords)


@pytest.mark.parametrize("data", [{}, {"y": Y}])
def test_data_outside_the_arguments_stay_with_their_rows(data):
    def model(y=Y):
        sample("y", dist.Normal(line(X)), obs=y)

    density, scheme = densities(model, data)
    counts, (a, b) = scheme.counts(0), (0.3, -0.8)
    with jax.enable_x64():
        potential = density.potential(density.data("float64"), density.weights(counts))
        found = potential(jnp.array([a, b])) - potential(jnp.zeros(2))
    expected = (counts @ ((Y - a - b * X) ** 2 - Y**2) + a**2 + b**2) / 2
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("model", [lags_itself, scans_a_recursion])
def test_a_series_is_weighted_in_place(model):
    density, scheme = densities(model, {"y": Y}, block_length=3)
    counts = scheme.counts(0)
    now, last = (Y[1:], Y[:-1]) if model is lags_itself else (Y, np.r_[0, Y[:-1]])
    with jax.enable_x64():
        potential = density.potential(density.data("float64"), density.weights(counts))
        zero = jnp.zeros(density.dimension)
        found = potential(zero.at[-1].set(0.7)) - potential(zero)
    np.testing.assert_allclose(found, (counts @ ((now - 0.7 * last) ** 2 - now**2) + 0.49) / 2)


def test_pandas_statistics_keep_their_meaning():
    """`X.std()` is by column for a DataFrame, and one number for an array."""

    def model(X, y):
        beta = numpyro.sample("beta", dist.Normal().expand([3]))
        sample("y", dist.Normal(jnp.asarray(X / X.std()) @ beta), obs=y)

    fit = bag(model, {"X": pd.DataFrame(TABLE), "y": Y}, num_bootstraps=12, target_ess=100)
    means, variances = [], []
    for counts in fit.counts:
        X, y = TABLE.repeat(counts, 0), Y.repeat(counts)
        X = X / X.std(0, ddof=1)
        covariance = np.linalg.inv(X.T @ X + np.eye(3))
        means.append(covariance @ X.T @ y)
        variances.append(covariance.diagonal())
    assert_exact(fit.draws["beta"], np.array(means), np.array(variances))
    sds = np.array([TABLE.repeat(counts, 0).std(0, ddof=1) for counts in fit.counts])
    expected = (fit.draws["beta"] / sds[:, None]) @ (10 * TABLE[:2].T)
    assert_standard_normal(fit.predict({"X": pd.DataFrame(10 * TABLE[:2])}).draws["y"] - expected)


def test_a_fixed_plate_cannot_take_another_bootstrap_size():
    with pytest.raises(ValueError, match=r"'z'.*plate's size from the data"):
        bag(latent_outside_the_plate, {"x": X, "y": Y}, bootstrap_size="2N")
