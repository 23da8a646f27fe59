"""Models as their authors write them, against NumPyro's density on physically resampled rows.

Where NumPyro cannot run a model under NUTS by itself, a twin that is written out by hand stands in.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.nn import logsumexp
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import potential_energy

from bagjax.core.resampling import Resampling
from bagjax.inference.settings import Settings
from bagjax.models.numpyro.pointwise.shared_states import PICK
from bagjax.models.numpyro.restaged import Restaged
from bagjax.models.numpyro.rows import Choice
from bagjax.models.numpyro.structure import ModelStructure
from bagjax.models.problem import Options

N = 24
RNG = np.random.default_rng(0)
X, Y, W = RNG.normal(size=(3, N))
GROUP = RNG.permutation(np.repeat(np.arange(7), [1, 2, 2, 3, 4, 5, 7]))
SEEN, DIED, TIME = np.arange(N) % 5 > 0, RNG.random(N) < 0.6, np.exp(Y)
GAPS_X, GAPS_Y = (np.where(SEEN, each, np.nan) for each in (X, Y))
VISITS = RNG.integers(2, size=(N, 3)) * (X > -0.5)[:, None]
LINE, GROUPED = {"x": X, "y": Y}, {"x": X, "y": Y, "group": GROUP}
SURVIVAL = {"x": X, "time": TIME, "died": DIED}


class Case(NamedTuple):
    model: Callable
    data: dict
    twin: Callable
    is_slow: bool  #: Whether its code must be run for each replicate.
    units: np.ndarray  #: The rows that are resampled.
    clusters: str | None
    plate: str | None


CASES = {}


def case(data=LINE, twin=None, slow=False, units=True, clusters=None, plate=None):
    def register(model):
        facts = slow, np.broadcast_to(units, N), clusters, plate
        name = model.__name__ + " by clusters" * bool(clusters)
        CASES[name] = Case(model, data, twin or model, *facts)
        return model

    return register


def line(x):
    return sample("a", dist.Normal()) + sample("b", dist.Normal()) * x


def plain(x, y, **_):
    sample("y", dist.Normal(line(x)), obs=y)


# Missing values


@case({"x": X, "y": GAPS_Y}, units=SEEN)
def masks_its_gaps(x, y):
    mean = line(x)
    with plate("rows", len(y)), handlers.mask(mask=~jnp.isnan(y)):
        sample("y", dist.Normal(mean), obs=y)


@case({"x": X, "y": GAPS_Y}, units=SEEN)
def masks_with_numpy(x, y):
    sample("y", dist.Normal(line(x)).mask(~np.isnan(y)), obs=y)


@case({"x": GAPS_X, "y": Y}, units=SEEN)
def takes_complete_cases(x, y):
    keep = ~np.isnan(x)
    sample("y", dist.Normal(line(x[keep])), obs=y[keep])


@case({"x": X, "y": GAPS_Y}, plain, units=SEEN)
def observes_with_a_mask(x, y):
    mean = line(x)
    with plate("rows", len(y)):
        sample("y", dist.Normal(mean), obs=y, obs_mask=~jnp.isnan(y))


def with_a_copy_of_each_covariate(x, y):
    copy = sample("x_unobserved", dist.Normal(mean := sample("m", dist.Normal())).expand([len(x)]))
    sample("x", dist.Normal(mean).mask(~np.isnan(x)), obs=x)
    plain(jnp.where(np.isnan(x), copy, x), y)


@case({"x": GAPS_X, "y": Y}, with_a_copy_of_each_covariate)
def imputes_by_obs_mask(x, y):
    mean = sample("m", dist.Normal())
    with plate("rows", len(y)):
        x = sample("x", dist.Normal(mean), obs=x, obs_mask=~jnp.isnan(x))
    plain(x, y)


@case({"x": GAPS_X, "y": Y}, slow=True)
def imputes_at_flags(x, y):
    missing = np.isnan(x)
    guess = sample("guess", dist.Normal().expand([missing.sum()]))
    plain(jnp.asarray(x).at[missing].set(guess), y)


@case({"x": np.where(np.arange(N) == 7, np.nan, X), "y": GAPS_Y}, slow=True, units=SEEN)
def imputes_one_value_beside_a_mask(x, y):
    missing = np.isnan(x)
    guess = sample("guess", dist.Normal().expand([missing.sum()]))
    masks_with_numpy(jnp.asarray(x).at[missing].set(guess), y)


@case({"x": GAPS_X, "y": Y}, slow=True)
def imputes_as_numpyros_tutorial(x, y):
    missing, mean = np.nonzero(np.isnan(x))[0], sample("m", dist.Normal())
    guess = sample("guess", dist.Normal(mean).expand([len(missing)]).mask(False))
    x = sample("x", dist.Normal(mean), obs=jnp.asarray(x).at[missing].set(guess))
    plain(x, y)


@case(
    {"x": GAPS_X, "y": Y, "missing": np.flatnonzero(~SEEN), "count": int((~SEEN).sum())},
    lambda x, y, **_: imputes_at_flags(x, y),
    slow=True,
)
def is_given_the_gaps(x, y, missing, count):
    plain(jnp.asarray(x).at[missing].set(sample("guess", dist.Normal().expand([count]))), y)


# Discrete latents


def two_means():
    return sample("mu", dist.Normal(jnp.array([-1.0, 1]))), sample("p", dist.Beta(2, 2))


def mixture_by_hand(y, **_):
    mu, p = two_means()
    parts = dist.Normal(mu).log_prob(y[:, None]) + jnp.log(jnp.stack([1 - p, p]))
    factor("y", logsumexp(parts, axis=1))


@case({"y": Y}, mixture_by_hand)
def assigns_each_row(y):
    mu, p = two_means()
    with plate("rows", len(y)):
        which = sample("which", dist.Bernoulli(p), infer={"enumerate": "parallel"})
        sample("y", dist.Normal(deterministic("mean", mu[which])), obs=y)


@case({"y": Y}, mixture_by_hand)
def observes_outside_the_plate(y):
    mu, p = two_means()
    with plate("rows", len(y)):
        which = sample("which", dist.Bernoulli(p))
    sample("y", dist.Normal(mu[which]), obs=y)


def occupancy_by_hand(x, y):
    logit, p = line(x), sample("p", dist.Beta(2, 2))
    present = jax.nn.log_sigmoid(logit) + dist.Bernoulli(p).log_prob(y).sum(1)
    factor("y", jnp.logaddexp(present, jnp.where(y.any(1), -jnp.inf, jax.nn.log_sigmoid(-logit))))


@case({"x": X, "y": VISITS}, occupancy_by_hand)
def occupancy(x, y):
    logit, p = line(x[:, None]), sample("p", dist.Beta(2, 2))
    with plate("sites", len(y), dim=-2):
        present = sample("present", dist.Bernoulli(logits=logit))
        with plate("visits", y.shape[1], dim=-1):
            sample("y", dist.Bernoulli(present * p), obs=y)


def annotators(y):
    classes = int(np.max(y)) + 1
    with plate("annotators", y.shape[1]):
        knows = sample("knows", dist.Beta(2, 2))
        guesses = sample("guesses", dist.Dirichlet(jnp.ones(classes)))
    return classes, knows, guesses


def competence_by_hand(y):
    classes, knows, guesses = annotators(y)
    truths = jnp.arange(classes)[:, None, None]
    chances = knows * (y == truths) + (1 - knows) * guesses[np.arange(y.shape[1]), y]
    factor("y", logsumexp(jnp.log(chances).sum(2), axis=0) - np.log(classes))


@case({"y": VISITS}, competence_by_hand)
def competence(y):
    classes, knows, guesses = annotators(y)
    with plate("items", len(y), dim=-2):
        truth = sample("truth", dist.Categorical(logits=jnp.zeros(classes)))
        with plate("positions", y.shape[1]):
            is_sure = sample("is_sure", dist.Bernoulli(knows))
            chances = jnp.where(is_sure[..., None], jax.nn.one_hot(truth, classes), guesses)
            sample("y", dist.Categorical(chances), obs=y)


@case({"y": Y}, mixture_by_hand)
def adds_a_masked_prior_back(y):
    mu, p = two_means()
    with plate("rows", len(y)):
        which = sample("which", dist.Bernoulli(p).mask(False))
        factor("prior", dist.Bernoulli(p).log_prob(which))
        sample("y", dist.Normal(mu[which]), obs=y)


def latent_classes_by_hand(y):
    level = sample("level", dist.ImproperUniform(dist.constraints.real, (len(y),), ()))
    mixture_by_hand(level)
    sample("seen", dist.Normal(level), obs=y)


@case({"y": Y}, latent_classes_by_hand)
def mixes_its_random_effects(y):
    mu, p = two_means()
    with plate("rows", len(y)):
        level = sample("level", dist.Normal(mu[sample("which", dist.Bernoulli(p))]))
        sample("y", dist.Normal(level), obs=y)


def rates():
    return sample("early", dist.Exponential()), sample("late", dist.Exponential())


def change_point_by_hand(year, y, **_):
    early, late = rates()
    terms = dist.Normal(jnp.where(year < np.arange(N)[:, None], early, late)).log_prob(y)
    factor("y", logsumexp(terms.sum(1)) - np.log(N))


@case({"year": np.arange(N), "y": Y}, change_point_by_hand)
def has_a_change_point(year, y):
    early, late = rates()
    change = sample("change", dist.DiscreteUniform(0, N - 1))
    with plate("years", len(y)):
        sample(
            "y", dist.Normal(deterministic("mean", jnp.where(year < change, early, late))), obs=y
        )


@case({"year": np.arange(N), "y": Y}, change_point_by_hand)
def changes_at_a_row_number(y, **_):
    early, late = rates()
    change = sample("change", dist.Categorical(jnp.ones(len(y)) / len(y)))
    sample("y", dist.Normal(jnp.where(jnp.arange(len(y)) < change, early, late)), obs=y)


def two_changes_by_hand(year, y):
    early, late = rates()
    first, last = (each.reshape(-1, 1) for each in np.meshgrid(*[np.arange(N)] * 2))
    is_possible = (first >= year.min()) & (first < last) & (last <= year.max())
    terms = dist.Normal(jnp.where((first <= year) & (year < last), early, late)).log_prob(y)
    factor("y", logsumexp(terms.sum(1), where=is_possible[:, 0]) - 2 * np.log(np.ptp(year) + 1))


@case({"year": np.arange(N), "y": Y}, two_changes_by_hand)
def orders_two_changes_within_its_years(year, y):
    (early, late), years = rates(), dist.DiscreteUniform(year.min(), year.max())
    first, last = sample("first", years), sample("last", years)
    factor("order", jnp.where(first < last, 0, -jnp.inf))
    sample("y", dist.Normal(jnp.where((first <= year) & (year < last), early, late)), obs=y)


def slabs_by_hand(X, y, group, groups):
    z = sample("z", dist.Normal(0, sample("sd", dist.HalfNormal())).expand([groups]))
    beta = sample("beta", dist.ImproperUniform(dist.constraints.real, (3,), ()))
    flags = np.array(list(np.ndindex(2, 2, 2)))
    priors = dist.Bernoulli(0.3).log_prob(flags) + dist.Normal(0, 0.5 + flags).log_prob(beta)
    terms = dist.Normal((flags * beta) @ X.T + z[group]).log_prob(y)
    factor("y", logsumexp(priors.sum(1) + terms.sum(1)))


SLABS = {"X": np.c_[X, W, X * W], "y": Y, "group": GROUP, "groups": 7}


@case(SLABS, slabs_by_hand)
@case(SLABS, slabs_by_hand, clusters="group")
def has_spikes_and_slabs(X, y, group, groups):
    z = sample("z", dist.Normal(0, sample("sd", dist.HalfNormal())).expand([groups]))
    with plate("columns", 3):
        flags = sample("flags", dist.Bernoulli(0.3))
        beta = sample("beta", dist.Normal(0, 0.5 + flags))
    sample("y", dist.Normal(X @ (flags * beta) + z[group]), obs=y)


def switch_by_hand(x, y):
    centred = sample("b", dist.Normal()) * (x - x.mean())
    factor("y", logsumexp(dist.Normal(np.c_[[1, 0]] * centred).log_prob(y).sum(1)) - np.log(2))


@case(LINE, switch_by_hand)
def centres_in_one_state_only(x, y):
    is_off = sample("is_off", dist.Bernoulli(0.5))
    sample("y", dist.Normal((1 - is_off) * sample("b", dist.Normal()) * (x - x.mean())), obs=y)


def prior_from_the_data_by_hand(x, y):
    prior = dist.Bernoulli(logits=5 * y.mean()).log_prob(np.arange(2))
    factor("y", logsumexp(prior + dist.Normal(np.c_[[0, 1]] * line(x)).log_prob(y).sum(1)))


@case(LINE, prior_from_the_data_by_hand)
def takes_a_states_prior_from_the_data(x, y):
    sample("y", dist.Normal(sample("is_on", dist.Bernoulli(logits=5 * y.mean())) * line(x)), obs=y)


def chain():
    moves = sample("moves", dist.Dirichlet(jnp.ones((2, 2))).to_event(1))
    return moves, sample("mu", dist.Normal(jnp.array([-1.0, 1])).to_event(1))


def every_path(y, length=3, first=None):
    """Each series' density, summed over all its paths."""
    (moves, mu), paths = chain(), np.array(list(np.ndindex(2, 2, 2, 2)))
    start = np.log(first)[paths[:, 0]] if first else np.where(paths[:, 0], -np.inf, 0)
    prior = start + jnp.log(moves[paths[:, :-1], paths[:, 1:]]).sum(1)
    terms = dist.Normal(mu[paths[:, 1:]]).log_prob(y[:, None])
    is_seen = np.arange(3) < np.reshape(length, (-1, 1, 1))
    factor("y", logsumexp(prior + jnp.where(is_seen, terms, 0).sum(2), axis=1))


SERIES = {"y": np.c_[X, Y, W]}


@case(SERIES | {"length": 1 + np.arange(N) % 3}, every_path)
def hides_a_markov_chain(y, length):
    moves, mu = chain()

    def step(carry, now):
        state, time = carry
        with plate("series", len(y), dim=-2), handlers.mask(mask=(time < length)[:, None]):
            state = sample("state", dist.Categorical(moves[state]), infer={"enumerate": "parallel"})
            with plate("channels", 1):
                sample("y", dist.Normal(mu[state]), obs=now[:, None])
        return (state, time + 1), None

    scan(step, (jnp.zeros((len(y), 1), jnp.int32), 0), y.T)


@case(SERIES, lambda y: every_path(y, first=[0.3, 0.7]))
def draws_its_first_state(y):
    moves, mu = chain()

    def step(state, _):
        with plate("series", len(y)):
            state = sample("state", dist.Categorical(moves[state]))
            sample("y", dist.Normal(deterministic("mean", mu[state])))
        return state, state

    with plate("series", len(y)):
        first = sample("first", dist.Bernoulli(0.7))
    with handlers.condition(data={"y": y.T}):
        scan(step, first, None, 3)


# Subsets


def hazards(rate, time, died):
    sample("deaths", dist.Exponential(rate[died]), obs=time[died])
    factor("censored", -rate[~died] * time[~died])


@case(SURVIVAL)
def survival(x, time, died):
    hazards(jnp.exp(line(x)), time, died)


@case(SURVIVAL)
def sums_its_censored_times(x, time, died):
    rate = jnp.exp(line(x))
    sample("deaths", dist.Exponential(rate[died]), obs=time[died])
    factor("censored", 1 - 0.5 * (rate[~died] * time[~died]).sum() - rate[~died] @ time[~died] / 2)


@case(SURVIVAL | {"died": np.arange(N) % 2 == 0})
def sums_two_equal_halves(x, time, died):
    eta = line(x)
    hazard = jnp.exp(eta) * time
    factor("total", (eta[died] - hazard[died]).sum() - hazard[~died].sum())


@case({"x": X, "time": TIME})
def sums_twice_over_logarithms(x, time):
    residuals = np.log(time) - line(x)
    factor("total", -jnp.sum(residuals**2) - jnp.abs(residuals).sum() / 2)


@case({"x": X, "time": TIME, "limit": np.exp(W)})
def censors_at_each_rows_limit(x, time, limit):
    hazards(jnp.exp(line(x)), np.minimum(time, limit), time < limit)


@case({"x": X, "time": TIME})
def has_a_rule_of_its_own(x, time):
    hazards(jnp.exp(line(x)), time, np.sin(9 * x * time) > 0)


@case({"table": pd.DataFrame({"x": X, "t": TIME, "status": np.where(DIED, "dead", "alive")})})
def splits_a_data_frame(table):
    rate, dead = jnp.exp(line(table.x.values)), (table.status == "dead").values
    sample("deaths", dist.Exponential(rate[dead]), obs=table[dead].t.values)
    factor("censored", -rate[~dead] * table[~dead].t.values)


@case({"y": np.where(RNG.random((N, 3)) < [0, 0.3, 0.5], np.nan, RNG.normal(size=(N, 3)))})
def takes_the_cells_of_a_table(y):
    mean, seen = sample("mean", dist.Normal().expand([3])), ~np.isnan(y)
    sample("y", dist.Normal(mean[np.nonzero(seen)[1]]), obs=y[seen])


@case(SURVIVAL | {"group": GROUP}, slow=True, clusters="group")
def frailty(x, time, died, group):
    z = sample("z", dist.Normal().expand([group.max() + 1]))
    hazards(jnp.exp(line(x) + sample("sd", dist.HalfNormal()) * z[group]), time, died)


# Totals


@case()
def adds_a_penalty_to_its_sum(x, y):
    residuals, sd = y - line(x), sample("sd", dist.HalfNormal())
    factor("total", -residuals @ residuals / sd**2 / 2 - len(y) * jnp.log(sd) - sd**3)


@case(GROUPED | {"groups": 7}, clusters="group")
def sums_over_groups(x, y, group, groups):
    z = sample("z", dist.Normal().expand([groups]))
    factor("total", dist.Laplace(line(x) + z[group]).log_prob(y).sum())


@case({"x": X, "time": TIME}, slow=True)
def counts_its_rows_beside_a_sum(x, time):
    sd = sample("sd", dist.HalfNormal())
    factor("y", -jnp.sum(((np.log(time) - line(x)) / sd) ** 2) / 2 - len(x) * jnp.log(sd))


@case({"time": TIME, "died": DIED}, slow=True)
def totals_the_censored_times(time, died):
    rate = sample("rate", dist.Exponential())
    sample("deaths", dist.Exponential(rate), obs=time[died])
    factor("censored", -rate * time[~died].sum())


@case({"died": 1 * DIED})
def counts_its_successes(died):
    sample("deaths", dist.Binomial(len(died), sample("p", dist.Beta(2, 2))), obs=died.sum())


@case()
def has_a_diagonal_covariance(x, y):
    sample("y", dist.MultivariateNormal(line(x), jnp.eye(len(y))), obs=y)


# The data's values


@case(GROUPED, slow=True, clusters="group")
def correlates_counted_groups(x, y, group):
    z = sample("z", dist.Normal().expand([len(np.unique(group)), 2]).to_event(1))
    effects = (z @ sample("root", dist.LKJCholesky(2)).T)[group]
    sample("y", dist.Normal(line(x) + effects[:, 0] + effects[:, 1] * x), obs=y)


@case(GROUPED | {"group": np.array(list("abcdefg"))[GROUP]}, slow=True, clusters="group")
def numbers_its_groups(x, y, group):
    names, group = np.unique(group, return_inverse=True)
    plain(x + sample("z", dist.Normal().expand([len(names)]))[group], y)


@case(GROUPED, slow=True, clusters="group")
def numbers_its_groups_as_they_appear(x, y, group):
    group, names = pd.factorize(group)
    plain(x + sample("z", dist.Normal().expand([len(names)]))[group], y)


@case(GROUPED, slow=True, clusters="group")
def also_centres(x, y, group):
    numbers_its_groups_as_they_appear(x - np.mean(x), y, group)


@case(GROUPED | {"kind": 1 * (np.arange(N) == 3) + (np.arange(N) > 2)}, slow=True, clusters="group")
def counts_a_rare_kind(x, y, group, kind):
    z = sample("z", dist.Normal().expand([len(np.unique(group))]))
    plain(x + z[group] + sample("shift", dist.Normal().expand([3]))[kind], y)


@case(GROUPED, slow=True, clusters="group")
def standardises(x, y, **_):
    plain((x - jnp.mean(x)) / jnp.std(x), y)


@case(GROUPED, slow=True, clusters="group")
def takes_a_median_and_a_range(x, y, **_):
    plain((x - jnp.median(x)) / (jnp.max(x) - jnp.min(x)), y)


@case({"x": TIME, "y": Y}, slow=True)
def centres_a_logarithm(x, y):
    plain(np.log(x) - np.log(x).mean(), y)


@case({"x": np.arange(N) + 1990, "y": Y}, slow=True)
def counts_from_the_first_year(x, y):
    plain((x - np.asarray(x).min()) / 10, y)


@case(slow=True)
def scales_its_prior_by_a_range(x, y):
    sample("y", dist.Normal(sample("b", dist.Normal(0, 1 / np.ptp(np.asarray(x)))) * x), obs=y)


# Other ways to write it


@case(LINE | {"scales": np.array([1.0, 2])})
def observes_its_prior(x, y, scales):
    beta = sample("beta", dist.ImproperUniform(dist.constraints.real, (2,), ()))
    sample("prior", dist.Laplace(0, scales), obs=beta)
    sample("y", dist.Normal(beta[0] + beta[1] * x), obs=y)


@case(GROUPED | {"groups": 7}, clusters="group")
def observes_its_groups_prior(x, y, group, groups):
    z = sample("z", dist.ImproperUniform(dist.constraints.real, (groups,), ()))
    sample("prior", dist.Normal(0, sample("sd", dist.HalfNormal())), obs=z)
    plain(x + z[group], y)


@case()
def measures_with_error(x, y):
    true = sample("true", dist.Normal().expand([len(x)]))
    sample("x", dist.Normal(true, 0.5), obs=x)
    plain(true, y)


@case()
def loops_over_rows(x, y):
    mean = line(x)
    for i in range(len(y)):
        sample(f"y_{i}", dist.Normal(mean[i]), obs=y[i])


@case({"x": X, "y": GAPS_Y}, units=SEEN)
def loops_past_its_gaps(x, y):
    mean = line(x)
    for i in np.flatnonzero(~np.isnan(y)):
        sample(f"y_{i}", dist.Normal(mean[i]), obs=y[i])


def latents_in_a_plate(x, y):
    sample("y", dist.Normal(sample("z_*", dist.Normal(line(x), 2))), obs=y)


@case(LINE, latents_in_a_plate)
def loops_over_latents(x, y):
    mean = line(x)
    for i in range(len(y)):
        sample(f"y_{i}", dist.Normal(sample(f"z_{i}", dist.Normal(mean[i], 2))), obs=y[i])


def resampled(data, units, clusters, counts):
    by_row = counts[GROUP] if clusters else np.bincount(np.flatnonzero(units), counts, N)
    rows = np.repeat(np.arange(N), by_row.astype(int))
    found = {
        name: value.take(rows, axis=0) if np.shape(value)[:1] == (N,) else value
        for name, value in data.items()
    }
    if clusters:
        copy = pd.Series(rows).groupby(rows).cumcount().to_numpy()
        found["group"] = np.unique(GROUP[rows] * N + copy, return_inverse=True)[1]
    return found


@pytest.mark.parametrize("name", CASES)
def test_a_replicate_is_the_model_on_resampled_rows(name):
    model, data, twin, is_slow, units, clusters, plate = CASES[name]
    resampling = Resampling(40, clusters=clusters and GROUP)
    options = Options(resampling.units, Settings(), False, ())
    problem = ModelStructure(model, data, Choice(plate)).problem(options)
    scheme = resampling.over(problem.units)
    density = problem.densities(scheme)[1]
    assert isinstance(density, Restaged) == is_slow

    # The most unusual replicates: with the fewest gaps, and without the rarest level.
    table = np.array([scheme.counts(index) for index in range(40)])
    rare = (
        np.bincount(GROUP, np.arange(N) == 3)
        if clusters
        else (np.arange(N) == 7)[units] | ~SEEN[units]
    )
    for counts in table[[0, np.argmin(table @ rare)]]:
        physical = resampled(data, units, clusters, counts)
        rng = np.random.default_rng(1)
        with jax.enable_x64():
            arguments = jax.device_put((density.data("float64"), density.weights(counts)))
            found = jax.jit(lambda at, given=arguments: density.potential(*given)(at))
            shapes = latent_shapes(twin, physical)
            assert shapes.keys() == density.shapes.keys() - {PICK}
            expected = jax.jit(lambda at, data=physical: potential_energy(twin, (), data, at))
            gaps = []
            for _ in range(3):
                point = {k: rng.normal(size=shape) for k, shape in shapes.items()}
                padded = {
                    k: np.pad(v, [(0, n) for n in np.subtract(density.shapes[k], v.shape)] or 0)
                    for k, v in point.items()
                }
                position = density.flatten(padded | {PICK: np.zeros(())})
                gaps.append(float(found(position) - expected(point)))
        # All that may differ is a standard normal's constant for each coordinate of padding.
        spare = density.dimension - sum(each.size for each in point.values())
        np.testing.assert_allclose(gaps, spare * np.log(2 * np.pi) / 2, atol=1e-8)


def latent_shapes(model, data):
    def zeros(site):
        if site["type"] == "sample" and not site["is_observed"]:
            transform = dist.biject_to(site["fn"].support)
            shapes[site["name"]] = transform.inverse_shape(site["fn"].shape())
            return transform(jnp.zeros(shapes[site["name"]]))
        return None

    shapes = {}
    jax.eval_shape(lambda: handlers.substitute(model, substitute_fn=zeros)(**data))
    return shapes
