"""The NumPyro model of a formula on one table.

Default priors are put on standardised columns, so they do not depend on units. Their scales come
from the whole table, once, and are the same in every bootstrap data set.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from bagjax.formulas.families import Family, Response
from bagjax.formulas.matrices import INTERCEPT, Matrix, column_of
from bagjax.posteriors.model.templates import Built, as_frame

#: Default priors are this many of the response's scales wide, for each sd of a predictor.
_WIDTH = 2.5
MEAN = "(mean)"
_STANDARDISED = "(standardised)"


@dataclass(frozen=True, eq=False)
class Grouping:
    """Effects that vary over groups, as one term in brackets gives them."""

    factor: tuple[str, ...]
    levels: pd.MultiIndex
    effects: Matrix
    correlated: bool

    @classmethod
    def of(
        cls, factor: tuple[str, ...], effects: Matrix, correlated: bool, table: pd.DataFrame
    ) -> "Grouping":
        levels = _keys(factor, table).unique().sort_values()
        if len(levels) < 2 or not effects.labels:
            raise ValueError(f"The term for {':'.join(factor)!r} needs an effect, and two groups.")
        return cls(factor, levels, effects, correlated and len(effects.labels) > 1)

    @property
    def names(self) -> list[str]:
        """Of its effects, such as "1|school" and "age|school"."""
        return [f"{effect}|{':'.join(self.factor)}" for effect in self._effects]

    @property
    def correlations(self) -> dict[str, tuple[int, int]]:
        pairs = zip(*np.triu_indices(len(self.names) * self.correlated, 1), strict=True)
        return {f"cor({self._effects[i]},{self.names[j]})": (int(i), int(j)) for i, j in pairs}

    @property
    def is_intercept(self) -> bool:
        return self.effects.labels == [INTERCEPT]

    def codes(self, table: pd.DataFrame) -> tuple[np.ndarray, int]:
        """Each row's group, and the number of new ones, which are numbered after the known."""
        keys = _keys(self.factor, table)
        codes = self.levels.get_indexer(keys)
        if not (codes < 0).any():
            return codes, 0
        new, levels = keys[codes < 0].factorize()
        codes[codes < 0] = len(self.levels) + new
        return codes, len(levels)

    @property
    def _effects(self) -> list[str]:
        return ["1" if label == INTERCEPT else label for label in self.effects.labels]


@dataclass(frozen=True, eq=False)
class Regression(Built):
    """Call it with the entries that `entries` gives."""

    family: Family
    response: Response
    fixed: Matrix
    groupings: list[Grouping]
    priors: dict[str, Any]  #: The user's own, by site.
    notes: tuple[str, ...] = ()
    source_rows: np.ndarray | None = None

    def __call__(self, X: Any, columns: Any, scales: Any, y: Any = None, **more: Any) -> None:
        centre, scale = scales
        predictor = X @ self._coefficients(columns, centre, scale) + more.get("offset", 0)
        for number, grouping in enumerate(self.groupings):
            own: Any = {
                key: more.get(f"{key}{number}") for key in ("group", "levels", "new", "Z", "spread")
            }
            predictor += self._group_effects(grouping, scale, **own)
        parameters = {
            name: numpyro.sample(name, self.priors.get(name) or default(scale))
            for name, default in self.family.parameters.items()
        }
        if "trials" in more:
            parameters["trials"] = more["trials"]
        numpyro.deterministic(MEAN, self.family.mean(predictor))
        with numpyro.plate("(rows)", len(X)):
            numpyro.sample(
                self.response.name, self.family.distribution(predictor, **parameters), obs=y
            )

    @property
    def shown(self) -> list[str]:
        spreads = [
            [*(f"sd({n})" for n in each.names), *each.correlations] for each in self.groupings
        ]
        return [
            *self.fixed.labels,
            *(name for each in spreads for name in each),
            *self.family.parameters,
        ]

    def entries(self, table: pd.DataFrame) -> dict[str, Any]:
        """The model's arguments on the fitted table."""
        found = self._rows(table, fitted=True)
        found |= {
            "columns": self._centres_and_spreads,
            "scales": self.response.location_and_scale(found),
        }
        for number, grouping in enumerate(self.groupings):
            found[f"levels{number}"] = len(grouping.levels)
            if not grouping.is_intercept:
                found[f"spread{number}"] = _spreads(grouping.effects.values)
        return found

    def encode(self, data: Any) -> dict[str, Any]:
        return self._rows(as_frame(data), fitted=False)

    def _rows(self, table: pd.DataFrame, fitted: bool) -> dict[str, Any]:
        values, offset = (self.fixed.values, self.fixed.offset) if fitted else self.fixed.on(table)
        centres, spreads = self._centres_and_spreads
        X = ((values - centres) / spreads)[:, self._order]
        found: dict[str, Any] = {"X": X if X.size else np.zeros((len(X), 1))}
        found |= self.response.on(table, optional=not fitted) | (
            {} if offset is None else {"offset": offset}
        )
        for number, each in enumerate(self.groupings):
            found[f"group{number}"], new = each.codes(table)
            found |= {f"new{number}": new} if new else {}
            if not each.is_intercept:
                found[f"Z{number}"] = each.effects.values if fitted else each.effects.on(table)[0]
        return found

    @property
    def _order(self) -> np.ndarray:
        """The columns with default priors come first."""
        return np.argsort([label in self.priors for label in self.fixed.labels], kind="stable")

    @property
    def _centres_and_spreads(self) -> np.ndarray:
        labels, values = self.fixed.labels, self.fixed.values
        # A user's prior on the intercept is about the intercept itself, so nothing is centred.
        centred = (
            np.not_equal(labels, INTERCEPT) & (INTERCEPT in set(labels) - self.priors.keys())
            if labels
            else 0
        )
        return (
            np.stack([values.mean(0) * centred, _spreads(values)])
            if labels
            else np.array([[0.0], [1]])
        )

    def _coefficients(self, columns: Any, centre: Any, scale: Any) -> Any:
        """Those of the standardised columns. Those of the original ones become sites."""
        (centres, spreads), order = columns, self._order
        labels = [self.fixed.labels[place] for place in order]
        if not labels:
            return jnp.zeros(1)
        usual = [label for label in labels if label not in self.priors]
        parts = []
        if usual:
            prior = dist.Normal(centre * np.equal(usual, INTERCEPT), _WIDTH * scale)
            parts.append(numpyro.sample(_STANDARDISED, prior.to_event(1)))
        for label, place in list(zip(labels, order, strict=True))[len(usual) :]:
            parts.append(numpyro.sample(label, self.priors[label])[None] * spreads[place])
        standardised = jnp.concatenate(parts)
        original = [standardised[i] / spreads[place] for i, place in enumerate(order)]
        shift = sum(value * centres[place] for value, place in zip(original, order, strict=True))
        for label, value in zip(usual, original, strict=False):
            numpyro.deterministic(label, value - shift if label == INTERCEPT else value)
        return standardised

    def _group_effects(
        self, grouping: Grouping, scale: Any, group: Any, levels: int, new: Any, Z: Any, spread: Any
    ) -> Any:
        names, term = grouping.names, "+".join(grouping.names)
        sds = [
            numpyro.sample(
                f"sd({name})",
                self.priors.get(f"sd({name})")
                or dist.HalfNormal(_WIDTH * scale / (1 if Z is None else spread[i])),
            )
            for i, name in enumerate(names)
        ]
        shape = [] if Z is None else [len(names)]
        z = numpyro.sample(f"(z {term})", dist.Normal().expand([levels, *shape]))
        if new:  # Not among the fitted sites, and so drawn from its prior.
            z = jnp.concatenate(
                [z, numpyro.sample(f"(new {term})", dist.Normal().expand([new, *shape]))]
            )
        if Z is None:
            numpyro.deterministic(names[0], sds[0] * z)
            return sds[0] * z[group]
        root = jnp.eye(len(names))
        if grouping.correlated:
            root = numpyro.sample(f"(root {term})", dist.LKJCholesky(len(names), 2.0))
        for name, (i, j) in grouping.correlations.items():
            numpyro.deterministic(name, root[i] @ root[j])
        effects = sum(z[:, [i]] * (root[:, i] * jnp.stack(sds)) for i in range(len(names)))
        for i, name in enumerate(names):
            numpyro.deterministic(name, effects[:, i])  # type: ignore[index]
        return (effects[group] * Z).sum(1)  # type: ignore[index]


def _keys(factor: tuple[str, ...], table: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([np.asarray(column_of(table, name)) for name in factor])


def _spreads(values: np.ndarray) -> np.ndarray:
    return np.where(np.ptp(values, axis=0) > 0, values.std(0), 1.0)
