"""Tables of births, with the columns y, mother, community, x0, x1, ..., and part.

The part is "fitted", or for a held-out birth "known" or "new", as its community is.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from experiments import data
from experiments.study import generator


def births(name: str, settings: dict[str, Any]) -> pd.DataFrame:
    rng = generator(settings["seed"], name)
    if name == "guatemala":
        return _guatemala(rng, settings["held_out"])
    own = settings["simulated"]
    return _simulated(rng, own, own["correlation"] if name == "misspecified" else 0)


def covariates(table: pd.DataFrame) -> list[str]:
    return [name for name in table if name.startswith("x")]


def _simulated(rng: np.random.Generator, own: dict[str, Any], correlation: float) -> pd.DataFrame:
    """Each fitted mother has one more birth, and there are as many new communities like theirs."""
    communities, mothers = 2 * own["communities"], own["mothers"]
    effects = np.sqrt(correlation) * rng.normal(size=(communities, 1))
    effects = effects + np.sqrt(1 - correlation) * rng.normal(size=(communities, 1 + mothers))
    community, mother, birth = np.indices((communities, mothers, own["births"] + 1)).reshape(3, -1)
    X = rng.normal(size=(len(birth), len(own["slopes"])))
    logits = own["intercept"] + X @ own["slopes"] + own["sd_community"] * effects[community, 0]
    logits += own["sd_mother"] * effects[community, 1 + mother]
    new, last = community >= own["communities"], birth == own["births"]
    table = (
        pd.DataFrame(X)
        .add_prefix("x")
        .assign(
            y=(rng.random(len(X)) < special.expit(logits)).astype(int),
            mother=community * mothers + mother,
            community=community,
            part=np.where(new, "new", np.where(last, "known", "fitted")),
        )
    )
    return table[~new | last].reset_index(drop=True)


def _guatemala(rng: np.random.Generator, held_out: float) -> pd.DataFrame:
    raw = data.table("prenatal")
    X = pd.get_dummies(raw.drop(columns=["kid", "mom", "cluster", "prenat"]), drop_first=True)
    X = X.to_numpy(float)
    places = raw["cluster"].unique()
    new = raw["cluster"].isin(rng.choice(places, round(held_out * len(places)), replace=False))
    part = np.where(rng.random(len(raw)) < held_out, "known", "fitted")
    new |= ~raw["cluster"].isin(raw["cluster"][part == "fitted"])
    return (
        pd.DataFrame((X - X.mean(0)) / X.std(0))
        .add_prefix("x")
        .assign(
            y=(raw["prenat"] == "Modern").astype(int),
            mother=raw["mom"],
            community=raw["cluster"],
            part=np.where(new, "new", part),
        )
    )
