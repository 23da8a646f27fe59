"""Models with gaps, discrete latents, subsets, sums and loops. Some have a twin, rewritten by hand
to give a term for each row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.nn import logsumexp
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan

from benchmarks.corpus.case import Case, table
from benchmarks.corpus.models import codes, columns

CASES: dict[str, Case] = {}


def case(data: Callable[[], dict], twin: Callable | None = None, **more: Any) -> Callable:
    def register(model: Callable) -> Callable:
        CASES[model.__name__] = Case(lambda: (model, data()), twin=twin, **more)
        return model

    return register


def line(x: Any, width: float) -> Any:
    return sample("a", dist.Normal(0, 10 * width)) + sample("b", dist.Normal(0, width)) * x


OZONE = columns("datasets/airquality", heat="Temp", sun="Solar.R", ozone="Ozone")


def ozone_by_hand(heat: Any, sun: Any, ozone: Any) -> None:
    noise = dist.Normal(line(heat, 20), sample("sigma", dist.HalfNormal(50)))
    factor("ozone", jnp.where(jnp.isnan(ozone), 0, noise.log_prob(jnp.nan_to_num(ozone))))


@case(OZONE, ozone_by_hand)
def masked_ozone(heat: Any, sun: Any, ozone: Any) -> None:
    noise = dist.Normal(line(heat, 20), sample("sigma", dist.HalfNormal(50)))
    with plate("days", len(heat)), handlers.mask(mask=~np.isnan(ozone)):
        sample("ozone", noise, obs=ozone)


@case(OZONE, ozone_by_hand)
def partly_observed_ozone(heat: Any, sun: Any, ozone: Any) -> None:
    noise = dist.Normal(line(heat, 20), sample("sigma", dist.HalfNormal(50)))
    with plate("days", len(heat)):
        sample("ozone", noise, obs=ozone, obs_mask=~jnp.isnan(ozone))


@case(OZONE)
def imputed_sunshine(heat: Any, sun: Any, ozone: Any) -> None:
    usual = dist.Normal(sample("mean", dist.Normal(200, 100)), sample("sd", dist.HalfNormal(100)))
    missing = np.nonzero(np.isnan(sun))[0]
    sun = (
        jnp.asarray(sun).at[missing].set(sample("guess", usual.expand([len(missing)]).mask(False)))
    )
    sample("sun", usual, obs=sun)
    sample("heat", dist.Normal(line(sun, 10), sample("sigma", dist.HalfNormal(20))), obs=heat)


def eruption_kinds() -> tuple[Any, ...]:
    means = sample("short", dist.Normal(55, 10)) + jnp.array([0, 1]) * sample(
        "gap", dist.HalfNormal(30)
    )
    return sample("shares", dist.Dirichlet(jnp.ones(2))), means, sample("sd", dist.HalfNormal(10))


def geyser_by_hand(waiting: Any) -> None:
    shares, means, sd = eruption_kinds()
    mixture = dist.MixtureSameFamily(dist.Categorical(shares), dist.Normal(means, sd))
    sample("waiting", mixture, obs=waiting)


@case(columns("datasets/faithful", waiting=lambda t: 1.0 * t["waiting"]), geyser_by_hand)
def assigned_geyser(waiting: Any) -> None:
    shares, means, sd = eruption_kinds()
    with plate("eruptions", len(waiting)):
        kind = sample("kind", dist.Categorical(shares), infer={"enumerate": "parallel"})
        sample("waiting", dist.Normal(means[kind], sd), obs=waiting)


def symptom_rates(count: int) -> tuple[Any, Any]:
    with plate("symptoms", count):
        low, rise = sample("low", dist.Normal(0, 2)), sample("rise", dist.HalfNormal(3))
    return sample("share", dist.Beta(2, 2)), jnp.stack([low, low + rise])


def classes_by_hand(answers: Any) -> None:
    share, logits = symptom_rates(answers.shape[1])
    terms = dist.Bernoulli(logits=logits).log_prob(answers[:, None]).sum(2)
    factor("answers", jax.nn.logsumexp(terms + jnp.log(jnp.stack([1 - share, share])), axis=1))


@case(
    columns("psych/bfi", answers=lambda t: (t.filter(regex="^N").dropna() > 3).astype(int)),
    classes_by_hand,
)
def latent_classes(answers: Any) -> None:
    share, logits = symptom_rates(answers.shape[1])
    with plate("people", len(answers), dim=-2):
        kind = sample("kind", dist.Bernoulli(share), infer={"enumerate": "parallel"})
        with plate("items", answers.shape[1], dim=-1):
            sample("answers", dist.Bernoulli(logits=jnp.where(kind, *logits[::-1])), obs=answers)


def lifetimes(scale: Any, time: Any, died: Any) -> None:
    shape = sample("shape", dist.LogNormal())
    sample("deaths", dist.Weibull(scale[died], shape), obs=time[died])
    factor("censored", -((time[~died] / scale[~died]) ** shape))


def myeloma_by_hand(age: Any, time: Any, died: Any) -> None:
    scale, shape = jnp.exp(line(age, 1)), sample("shape", dist.LogNormal())
    density = dist.Weibull(scale, shape).log_prob(time)
    factor("time", jnp.where(died, density, -((time / scale) ** shape)))


@case(
    columns(
        "survival/mgus2",
        age=lambda t: t["age"] / 10,
        time=lambda t: 1.0 * t["futime"],
        died=lambda t: t["death"] == 1,
    ),
    myeloma_by_hand,
)
def censored_subsets(age: Any, time: Any, died: Any) -> None:
    lifetimes(jnp.exp(line(age, 1)), time, died)


@case(
    columns(
        "survival/retinopathy",
        patient=codes("id"),
        laser="trt",
        time="futime",
        blind=lambda t: t["status"] == 1,
    )
)
def paired_frailty(patient: Any, laser: Any, time: Any, blind: Any) -> None:
    z = sample("z", dist.Normal().expand([len(np.unique(patient))]))
    lifetimes(jnp.exp(line(laser, 1) + sample("sd", dist.HalfNormal()) * z[patient]), time, blind)


WAGES = columns("AER/CPS1985", school="education", wage=lambda t: np.log(t["wage"]))


def wages_by_hand(school: Any, wage: Any) -> None:
    sample("wage", dist.Normal(line(school, 1), sample("sd", dist.HalfNormal())), obs=wage)


@case(WAGES, wages_by_hand)
def summed_wages(school: Any, wage: Any) -> None:
    residuals, sd = wage - line(school, 1), sample("sd", dist.HalfNormal())
    factor("wage", -jnp.sum(residuals**2) / sd**2 / 2 - len(wage) * jnp.log(sd))


@case(WAGES, wages_by_hand)
def wages_as_one_event(school: Any, wage: Any) -> None:
    noise = dist.Normal(line(school, 1), sample("sd", dist.HalfNormal()))
    sample("wage", noise.to_event(1), obs=wage)


@case(WAGES)
def observed_prior(school: Any, wage: Any) -> None:
    beta = sample("beta", dist.ImproperUniform(dist.constraints.real, (2,), ()))
    sample("prior", dist.Normal(0, 5), obs=beta)
    sample(
        "wage", dist.Normal(beta[0] + beta[1] * school, sample("sd", dist.HalfNormal())), obs=wage
    )


@case(columns("lme4/sleepstudy", subject=codes("Subject"), day="Days", reaction="Reaction"))
def counted_subjects(subject: Any, day: Any, reaction: Any) -> None:
    root = sample("sds", dist.HalfNormal(jnp.array([50.0, 10])))[:, None] * sample(
        "root", dist.LKJCholesky(2, 2.0)
    )
    with plate("subjects", len(np.unique(subject))):
        own = sample("own", dist.MultivariateNormal(jnp.zeros(2), scale_tril=root))[subject]
    mean = line(day, 50) + own[:, 0] + own[:, 1] * day
    sample("reaction", dist.Normal(mean, sample("sigma", dist.HalfNormal(50))), obs=reaction)


@case(
    columns(
        "datasets/ChickWeight", chick=codes("Chick"), age=lambda t: 1.0 * t["Time"], weight="weight"
    ),
    clusters="chick",
)
def standardised_chicks(age: Any, weight: Any) -> None:
    mean = line((age - age.mean()) / age.std(), 50)
    sample("weight", dist.Normal(mean, sample("sigma", dist.HalfNormal(50))), obs=weight)


@case(columns("HistData/Galton", parent="parent", child="child"))
def noisy_parents(parent: Any, child: Any) -> None:
    usual = dist.Normal(sample("mean", dist.Normal(68, 5)), sample("sd", dist.HalfNormal(5)))
    true = sample("true", usual.expand([len(parent)]))
    sample("parent", dist.Normal(true, 0.5), obs=parent)
    sample(
        "child", dist.Normal(line(true - 68, 10), sample("sigma", dist.HalfNormal(5))), obs=child
    )


@case(columns("datasets/cars", speed="speed", distance="dist"))
def looped_cars(speed: Any, distance: Any) -> None:
    mean, sigma = line(speed, 10), sample("sigma", dist.HalfNormal(50))
    for row in range(len(speed)):
        sample(f"distance_{row}", dist.Normal(mean[row], sigma), obs=distance[row])


def disasters() -> dict[str, Any]:
    years = table("boot/coal")["date"].to_numpy().astype(int)
    return {"count": np.bincount(years - 1851), "year": np.arange(1851, 1963)}


def two_rates() -> tuple[Any, Any]:
    return sample("early", dist.Exponential()), sample("late", dist.Exponential())


def coal_by_hand(count: Any, year: Any) -> None:
    rates = jnp.where(year < np.arange(1851, 1963)[:, None], *two_rates())
    factor("count", logsumexp(dist.Poisson(rates).log_prob(count).sum(1)))


@case(disasters, coal_by_hand, twin_bags=False)
def coal_change_point(count: Any, year: Any) -> None:
    change = sample("change", dist.DiscreteUniform(1851, 1962))
    sample("count", dist.Poisson(jnp.where(year < change, *two_rates())), obs=count)


def wheezing() -> dict[str, Any]:
    return {"wheeze": table("geepack/ohio").pivot(index="id", columns="age")["resp"].to_numpy()}


def two_conditions() -> tuple[Any, Any]:
    rarely, often = sample("rarely", dist.Beta(1, 20)), sample("often", dist.Beta(10, 5))
    return sample("moves", dist.Dirichlet(jnp.eye(2) * 8 + 2).to_event(1)), jnp.r_[rarely, often]


def wheeze_by_hand(wheeze: Any) -> None:
    (moves, chances), ill = two_conditions(), sample("ill", dist.Beta(2, 5))
    belief = jnp.r_[1 - ill, ill]
    for now in wheeze.T:
        belief = belief @ moves * jnp.where(now[:, None], chances, 1 - chances)
    factor("wheeze", jnp.log(belief.sum(1)))


@case(wheezing, wheeze_by_hand)
def hidden_wheeze(wheeze: Any) -> None:
    (moves, chances), children = two_conditions(), plate("children", len(wheeze))

    def year(state: Any, now: Any) -> tuple[Any, None]:
        with children:
            state = sample("state", dist.Categorical(moves[state]))
            sample("wheeze", dist.Bernoulli(chances[state]), obs=now)
        return state, None

    first = dist.Bernoulli(sample("ill", dist.Beta(2, 5)))
    with children:
        start = sample("start", first)
    scan(year, start, wheeze.T)


def remission_by_hand(time: Any, ended: Any) -> None:
    rate = sample("rate", dist.Exponential())
    factor("time", ended * jnp.log(rate) - rate * time)


@case(
    columns("MASS/gehan", time=lambda t: 1.0 * t["time"], ended=lambda t: t["cens"] == 1),
    remission_by_hand,
)
def totalled_remissions(time: Any, ended: Any) -> None:
    rate = sample("rate", dist.Exponential())
    factor("time", np.count_nonzero(ended) * jnp.log(rate) - rate * np.sum(time))


@case(
    lambda: {"length": 60} | columns("datasets/nhtemp", heat="value")(),
    block_length=5,
    forecast={"length": 80},
)
def forecast_warming(length: int, heat: Any = None) -> None:
    trend = line(jnp.arange(length) / 10, 10)
    sample("heat", dist.Normal(trend, sample("sigma", dist.HalfNormal(5))), obs=heat)


def hearts(body: Any, heart: Any) -> None:
    sample("heart", dist.Normal(line(body, 10), sample("sd", dist.HalfNormal(5))), obs=heart)


for form in ("tuple", "mcmc"):
    CASES[f"cats_as_{form}"] = Case(
        lambda: (hearts, columns("MASS/cats", body="Bwt", heart="Hwt")()), given_as=form
    )
