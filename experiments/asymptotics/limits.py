"""The limit laws of model probabilities, for two models and for three."""

from typing import Any

import numpy as np
import pandas as pd

from bagjax import theory
from experiments.study import Study, grid
from experiments.style import SHADES, STANDARD, legend, panels

RATIOS = (1, 0.5, 0.1, 0)
#: A model is strongly disfavoured below this probability.
LOW = 0.1
#: What is varied among three models, its range, and its value while the others vary.
VARIED = {
    "mean of model 3": (-3.0, 3.0, 0.0),
    "scale of model 3": (0.1, 3.0, 1.0),
    "correlation of models 1 and 2": (-0.4, 0.95, 0.5),
}


def run(study: Study) -> None:
    _two_models(study)
    points = study.settings["three_models"]["points"]
    tasks = [
        task
        for name, (low, high, _) in VARIED.items()
        for task in grid(varied=[name], value=np.linspace(low, high, points))
    ]
    table = study.table("limits-three", _three_models, tasks)
    figure, found = panels(1, 3, sharey=True)
    for panel, (name, part) in zip(found.flat, table.groupby("varied", sort=False), strict=True):
        _lines(panel, part, "value")
        panel.set_xlabel(name)
    found[0, 0].set_ylabel(f"chance that model 1 ends under {LOW}")
    figure.suptitle("Three models, as N grows")
    legend(figure, panel)
    study.figure("limits-three", figure)


def ratios_of(varied: str, value: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of the first model's log-likelihood ratios to the other two."""
    mean, scale, correlation = (value if k == varied else v[2] for k, v in VARIED.items())
    correlations = np.array([[1, correlation, 0.5], [correlation, 1, 0.5], [0.5, 0.5, 1]])
    against = np.array([[1, -1, 0], [1, 0, -1]])
    scaled = against * [1, 1, scale]
    return against @ [0, 0, mean], scaled @ correlations @ scaled.T


def _three_models(varied: str, value: float) -> list[dict[str, Any]]:
    effect, covariance = ratios_of(varied, value)
    bagged = {str(c): theory.bagged_cdf(LOW, effect, c, covariance) for c in RATIOS}
    chances = {"standard": 1 - theory.standard_chance(effect, covariance)} | bagged
    return [{"ratio": ratio, "chance": chance} for ratio, chance in chances.items()]


def _two_models(study: Study) -> None:
    values, effects = np.linspace(0.002, 0.998, 250), np.linspace(0, 3, 31)
    laws = [
        pd.DataFrame(task | {"value": values, "density": theory.bagged_density(values, **task)})
        for task in grid(effect=[0, 1, 2], ratio=RATIOS[:-1])
    ]
    laws = study.save("limits-two", pd.concat(laws))
    chances = {"standard": 1 - theory.standard_chance(effects)}
    chances |= {str(ratio): theory.bagged_cdf(LOW, effects, ratio) for ratio in RATIOS}
    wrong = pd.DataFrame(chances).assign(effect=effects).melt("effect", None, "ratio", "chance")
    study.save("limits-wrong", wrong)

    figure, found = panels(1, 4)
    for panel, (effect, table) in zip(found.flat, laws.groupby("effect"), strict=False):
        for colour, (_, law) in zip(SHADES, table.groupby("ratio", sort=False), strict=False):
            panel.plot(law["value"], law["density"], c=colour)
        chance = theory.standard_chance(effect)
        # Point masses are stems, in which the panel's height is a probability of 1.
        panel.vlines(
            [0, 1, 0.5], 0, [5 - 5 * chance, 5 * chance, 5], [STANDARD] * 2 + [SHADES[3]], lw=4
        )
        panel.set(ylim=(0, 5), title=f"δ = {effect}", xlabel="probability of model 1")
    found[0, 0].set_ylabel("density; stems are point masses")
    _lines(found[0, 3], wrong, "effect")
    found[0, 3].set(yscale="log", ylim=(1e-7, 1), xlabel="δ", title=f"Chance of under {LOW}")
    legend(figure, found[0, 3])
    study.figure("limits-two", figure)

    for claim, published, ratio in (
        ("c = 1", 5.2e-4, 1),
        ("c = 1/2", 6.9e-5, 0.5),
        ("c = 1, as the paper's text has it", 6.9e-5, 1),
    ):
        chance = theory.bagged_cdf(LOW, 2, ratio)
        study.near(
            f"Limit: P(bagged < 0.1) at δ = 2, {claim}", published, chance, 0, published / 50
        )


def _lines(panel: Any, table: pd.DataFrame, across: str) -> None:
    for colour, (ratio, part) in zip(
        (STANDARD, *SHADES), table.groupby("ratio", sort=False), strict=True
    ):
        label = ratio if ratio == "standard" else f"bagged, c = {ratio}"
        panel.plot(part[across], part["chance"], c=colour, label=label)
