"""The distributions of a formula's response, each with its link and its default priors."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd

from bagjax import columns
from bagjax.checks import listing
from bagjax.formulas.matrices import evaluated
from bagjax.formulas.parse import split, variables


@dataclass(frozen=True)
class Family:
    #: From the linear predictor, the family's own parameters and any trials.
    distribution: Callable[..., Any]
    mean: Callable[[Any], Any]  #: The inverse link.
    #: The default prior of each of its own parameters, given the response's scale.
    parameters: dict[str, Callable[[Any], Any]]
    support: str


def _logistic(predictor: Any) -> Any:
    return 1 / (1 + jnp.exp(-predictor))


_SIGMA = {"sigma": lambda scale: dist.Exponential(1 / scale)}
FAMILIES = {
    "gaussian": Family(lambda eta, sigma: dist.Normal(eta, sigma), jnp.asarray, _SIGMA, "real"),
    "student-t": Family(
        lambda eta, sigma, nu: dist.StudentT(nu, eta, sigma),
        jnp.asarray,
        _SIGMA | {"nu": lambda _: dist.Gamma(2.0, 0.1)},
        "real",
    ),
    "bernoulli": Family(lambda eta: dist.Bernoulli(logits=eta), _logistic, {}, "binary"),
    "binomial": Family(
        lambda eta, trials: dist.Binomial(trials, logits=eta), _logistic, {}, "share"
    ),
    "poisson": Family(lambda eta: dist.Poisson(jnp.exp(eta)), jnp.exp, {}, "count"),
    "negative-binomial": Family(
        lambda eta, shape: dist.NegativeBinomial2(jnp.exp(eta), shape),
        jnp.exp,
        {"shape": lambda _: dist.LogNormal(1.0, 1.5)},
        "count",
    ),
}


@dataclass(frozen=True)
class Response:
    expression: str
    trials: str | None
    support: str
    levels: tuple[Any, ...] | None  #: Of a response in words: failure, then success.

    @classmethod
    def of(cls, text: str, family: str, table: pd.DataFrame) -> "Response":
        support = FAMILIES[family].support
        call = re.fullmatch(r"(p|prop|proportion|cbind)\((.*)\)", text)
        parts = split(call[2], ",") if call else [text]
        if len(parts) != 1 + (support == "share"):
            raise ValueError(
                f"The {family} family cannot take the response {text!r}. Write "
                "'p(successes, trials) ~ ...' with family binomial, and one column with any other."
            )
        if call and call[1] == "cbind":
            parts[1] = f"({parts[0]}) + ({parts[1]})"
        values, levels = evaluated(parts[0], table), None
        if isinstance(values.dtype, pd.CategoricalDtype):
            levels = tuple(values.cat.categories)
            if support != "binary" or len(levels) != 2:
                raise ValueError(
                    f"The response {text!r} holds the categories {listing(levels)}. Only family "
                    "bernoulli takes words, and only two of them."
                )
        return cls(parts[0], parts[1] if call else None, support, levels)

    @property
    def name(self) -> str:
        return self.expression.replace("`", "")

    def on(self, table: pd.DataFrame, optional: bool = False) -> dict[str, np.ndarray]:
        """The entries "y" and "trials". An `optional` response may be absent."""
        found = {}
        if self.trials is not None:
            found["trials"] = _counts(self.trials, evaluated(self.trials, table), np.inf)
        if optional and not variables(self.expression) <= set(table.columns):
            return found
        values = evaluated(self.expression, table)
        if self.levels is not None:
            codes = pd.Index(self.levels).get_indexer(values.to_numpy())
            values = pd.Series(codes, table.index)
        if self.support == "real":
            return found | {"y": values.to_numpy(float)}
        most = found.get("trials", 1 if self.support == "binary" else np.inf)
        return found | {"y": _counts(self.name, values, most)}

    def location_and_scale(self, entries: dict[str, np.ndarray]) -> np.ndarray:
        """Where the linear predictor lies, roughly, and the size of a large change in it."""
        y, offset = entries["y"], entries.get("offset", np.zeros(1))
        if self.support == "real":
            if not np.ptp(y - offset):
                raise ValueError(f"The response {self.name!r} never varies. Check the column.")
            return np.array([np.mean(y - offset), np.std(y - offset)])
        centre = np.log((y.sum() + 0.5) / len(y)) if self.support == "count" else 0
        return np.array([centre - offset.mean(), 1.0])


def _counts(name: str, values: pd.Series, most: Any) -> np.ndarray:
    numbers = columns.numbers(f"Column {name!r}", values)
    if (bad := (numbers != np.floor(numbers)) | (numbers < 0) | (numbers > most)).any():
        place = int(bad.argmax())
        bound = np.broadcast_to(most, len(numbers))[place]
        raise ValueError(
            f"{name!r} is {numbers[place]:g} in {columns.row(values, place)}, where this family "
            f"needs a whole number from 0{f' to {bound}' if bound < np.inf else ''}. Correct it, "
            "or choose another family."
        )
    return numbers.astype(int)
