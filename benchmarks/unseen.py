"""Models and data that nothing in bagjax was tuned to. Each takes its number of rows."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks.models import Problem


def weibull(X: Any, time: Any, seen: Any) -> None:
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([X.shape[1]]))
    shape = numpyro.sample("shape", dist.LogNormal(0, 1))
    log_scale = numpyro.deterministic("log_scale", X @ beta)
    log_hazard = shape * (jnp.log(time) - log_scale)
    numpyro.factor("time", seen * (jnp.log(shape / time) + log_hazard) - jnp.exp(log_hazard))


def survival(rows: int) -> Problem:
    """Log-normal times, of which about a third are censored."""
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(rows), rng.normal(size=(rows, 4))])
    time, end = rng.lognormal(X @ [0, 0.5, -0.3, 0, 0.2]), rng.exponential(3, rows)
    return weibull, {"X": X, "time": np.minimum(time, end), "seen": (time < end).astype(float)}


def proportional_odds(X: Any, y: Any = None) -> None:
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([X.shape[1]]))
    ordered = dist.transforms.OrderedTransform()
    cuts = numpyro.sample(
        "cuts", dist.TransformedDistribution(dist.Normal(0, 2).expand([4]), ordered)
    )
    numpyro.sample("y", dist.OrderedLogistic(X @ beta, cuts), obs=y)


def ordinal(rows: int) -> Problem:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 4))
    score = X @ [1, -0.5, 0, 0.3] + rng.normal(size=rows) * np.exp(X[:, 0] / 3)
    return proportional_odds, {"X": X, "y": np.digitize(score, [-1.5, -0.5, 0.5, 1.5])}


def perceptron(X: Any, y: Any = None) -> None:
    inner = numpyro.sample("inner", dist.Normal().expand([X.shape[1], 4]))
    bias = numpyro.sample("bias", dist.Normal().expand([4]))
    outer = numpyro.sample("outer", dist.Normal().expand([4]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    numpyro.sample("y", dist.Normal(jnp.tanh(X @ inner + bias) @ outer, sigma), obs=y)


def network(rows: int) -> Problem:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 2))
    return perceptron, {"X": X, "y": np.sin(X[:, 0]) + X[:, 1] ** 2 / 4 + rng.normal(size=rows) / 2}


def group_means(group: Any, groups: int, y: Any = None) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau, sigma = (numpyro.sample(name, dist.HalfNormal(2)) for name in ("tau", "sigma"))
    theta = numpyro.sample("theta", dist.Normal(mu, tau).expand([groups]))
    numpyro.sample("y", dist.Normal(theta[group], sigma), obs=y)


def wide(rows: int) -> Problem:
    """A parameter for every five rows."""
    rng, group = np.random.default_rng(0), np.arange(rows) // 5
    y = rng.normal(0, 2, rows // 5)[group] + rng.standard_t(5, rows)
    return group_means, {"group": group, "groups": rows // 5, "y": y}


def linear(X: Any, y: Any = None) -> None:
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([X.shape[1]]))
    numpyro.sample("y", dist.Normal(X @ beta, numpyro.sample("sigma", dist.HalfNormal(5))), obs=y)


def heteroscedastic(rows: int) -> Problem:
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(rows), rng.normal(size=(rows, 3))])
    return linear, {"X": X, "y": X @ [1, 2, -1, 0] + rng.normal(size=rows) * np.abs(X[:, 1])}


def rare_level(rows: int) -> Problem:
    """The last column is a dummy for two rows, which an eighth of the replicates lack."""
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(rows), rng.normal(size=rows), np.arange(rows) < 2])
    return linear, {"X": X, "y": X @ [1, 2, 1] + rng.normal(size=rows)}


def poisson(X: Any, y: Any = None) -> None:
    beta = numpyro.sample("beta", dist.Normal(0, 5).expand([X.shape[1]]))
    numpyro.sample("y", dist.Poisson(jnp.exp(X @ beta)), obs=y)


def overdispersed(rows: int) -> Problem:
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(rows), rng.normal(size=(rows, 2))])
    return poisson, {"X": X, "y": rng.poisson(np.exp(X @ [1, 0.5, -0.3]) * rng.gamma(2, 0.5, rows))}
