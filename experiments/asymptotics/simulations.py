"""Model probabilities from `bagjax.average` at finite N, tested against their limit laws."""

from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import stats

import bagjax
from bagjax import theory
from experiments.asymptotics.limits import ratios_of
from experiments.study import Study, generator, grid, share_error
from experiments.style import BAGGED, STANDARD, legend, panels

#: How far apart the normal models' means are, in sds. The probabilities are then nearly 0 or 1.
_APART = 4
_THREE = {"mean of model 3": 1.0, "scale of model 3": 2.0, "correlation of models 1 and 2": 0.9}
_BINS = 8


def run(study: Study) -> None:
    settings, seed = study.settings, study.settings["seed"]
    own = settings["two_models"]
    tasks = grid(effect=own["effects"], size=own["sizes"])
    two = study.table("two-models", _two_models, tasks, seed=seed, own=own)
    figure, found = panels(len(own["effects"]), len(own["sizes"]), 2.2, sharex=True, sharey=True)
    for panel, ((effect, size), table) in zip(
        found.flat, two.groupby(["effect", "size"], sort=False), strict=True
    ):
        _compare(study, panel, f"δ = {effect}, M = {size}", table, effect, None)
    _finish(study, "two-models", figure)
    if len(small := two.query("effect == 0 and size == 'N^0.5'")):
        spread = small["bagged"].std()
        claim = "δ = 0, M = N^0.5: sd of the bagged probability, against a uniform's"
        study.bound(claim, "<", 12**-0.5, spread, spread / np.sqrt(2 * len(small)))

    tasks = [{"varied": name, "value": value} for name, value in _THREE.items()]
    three = study.table(
        "three-models", _three_models, tasks, seed=seed, own=settings["three_models"]
    )
    own = settings["regressions"]
    tasks = grid(data_set=range(own["data_sets"]))
    fitted = study.table("regressions", _regressions, tasks, seed=seed, own=own)
    figure, found = panels(2, 2, sharex=True, sharey=True)
    for panel, (name, value) in zip(found.flat, _THREE.items(), strict=False):
        table = three[three["varied"] == name]
        _compare(study, panel, f"Three models, {name} = {value:g}", table, *ratios_of(name, value))
    _compare(study, found[1, 1], "Two fitted regressions, δ = 0", fitted, 0, None)
    _finish(study, "three-models", figure)


def _two_models(effect: float, size: str, seed: int, own: dict[str, Any]) -> list[dict[str, Any]]:
    return _normal_means(np.array([effect]), np.eye(1), size, generator(seed, effect, size), own)


def _three_models(
    varied: str, value: float, seed: int, own: dict[str, Any]
) -> list[dict[str, Any]]:
    return _normal_means(*ratios_of(varied, value), "N", generator(seed, varied), own)


def _normal_means(
    effect: np.ndarray, covariance: np.ndarray, size: str, rng: Any, own: dict[str, Any]
) -> list[dict[str, Any]]:
    """Normal data, and normal models whose means are placed to give these log-likelihood ratios."""
    others = -_APART * np.linalg.cholesky(covariance)
    wanted = np.square(others).sum(1) / 2 - _APART * effect / np.sqrt(own["rows"])
    truth, rows = np.linalg.solve(others, wanted), []
    for _ in range(own["data_sets"]):
        x = truth + rng.normal(size=(own["rows"], len(truth)))
        models = {str(k): _normal(x, mean) for k, mean in enumerate([0 * truth, *others])}
        rows.append(_average(models, {"x": x}, rng, own, bootstrap_size=size))
    return rows


def _normal(x: np.ndarray, mean: np.ndarray) -> Any:
    terms = -np.square(x - mean).sum(1) / 2
    return bagjax.closed_form(log_evidence=lambda counts: counts @ terms, rows="x")


def _line(x: Any, y: Any) -> None:
    slope = numpyro.sample("slope", dist.Normal(0, 2))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    numpyro.sample("y", dist.Normal(slope * x, sigma), obs=y)


def _regressions(data_set: int, seed: int, own: dict[str, Any]) -> list[dict[str, Any]]:
    """The response depends on two covariates alike, and each model has one of them."""
    rng = generator(seed, "regressions", data_set)
    first, second, noise = rng.normal(size=(3, own["rows"]))
    models = {"first": (_line, {"x": first}), "second": (_line, {"x": second})}
    data = {"y": first + second + noise / 2}
    return [_average(models, data, rng, own, bootstrap_size="N", evidence="laplace")]


def _average(models: Any, data: Any, rng: Any, own: dict[str, Any], **keywords: Any) -> Any:
    count, seed = own["num_bootstraps"], int(rng.integers(2**31))
    found = bagjax.average(
        models, data, num_bootstraps=count, seed=seed, progress=False, **keywords
    )
    return {
        "ratio": found.bootstrap_size / own["rows"],
        "num_bootstraps": count,
        "standard": found.standard.weights.iloc[0],
        "bagged": found.weights.iloc[0],
    }


def _compare(
    study: Study, panel: Any, name: str, table: pd.DataFrame, effect: Any, covariance: Any
) -> None:
    ratio, count = table["ratio"].iloc[0], table["num_bootstraps"].iloc[0]
    limit = theory.bagged_sample(effect, ratio, covariance)
    chance = theory.standard_chance(effect, covariance)
    panel.plot([0, 0, 1, 1], [0, 1 - chance, 1 - chance, 1], "--", c="black", lw=1, label="limits")
    panel.ecdf(limit, ls="--", c="black", lw=1)
    for kind, colour in (("standard", STANDARD), ("bagged", BAGGED)):
        panel.ecdf(table[kind], c=colour, alpha=0.8, label=f"{kind}, simulated")

    # With B replicates the probability is the limit's, observed as a share of B votes.
    below = stats.binom.cdf(np.arange(count)[:, None], count, limit).mean(1)
    bins = max(min(_BINS, len(table) // 5), 2)
    votes = np.unique(np.searchsorted(below, np.arange(1, bins) / bins).clip(max=count - 1))
    observed = np.histogram(table["bagged"] * count, [-1, *votes + 0.5, count + 1])[0]
    p_value = stats.chisquare(observed, np.diff([0, *below[votes], 1]) * len(table)).pvalue
    panel.set_title(f"{name}  (p = {p_value:.2f})", fontsize=10)
    study.fits(f"{name}: bagged probabilities follow the limit", p_value)
    won, error = (table["standard"] > 0.5).mean(), share_error(chance, len(table))
    study.near(f"{name}: share won by model 1, standard", chance, won, error)


def _finish(study: Study, name: str, figure: Any) -> None:
    for panel in figure.axes:
        panel.set(xlabel="probability of model 1", ylabel="share at or below")
        panel.label_outer()
    legend(figure, figure.axes[0])
    study.figure(name, figure)
