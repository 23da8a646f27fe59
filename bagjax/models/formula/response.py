"""The left side of a formula: what is observed, out of how many trials, and whether censored."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bagjax.common import columns
from bagjax.common.checks import listing
from bagjax.models.formula.design import Variable
from bagjax.models.formula.evaluation import Evaluator
from bagjax.models.formula.families import FAMILIES
from bagjax.models.formula.functions import Factor, columns_in
from bagjax.models.formula.links import LINKS
from bagjax.models.formula.syntax import Node

_OUT_OF = ("p", "prop", "proportion")
_MOST_CLASSES = 100


@dataclass(frozen=True)
class Response:
    variable: Variable
    support: str
    #: For the binomial family, what adds up to the number of trials; none for a single trial.
    trials: tuple[Node, ...] = ()
    #: For a time that may be censored: its status, and the value of that for an event.
    status: tuple[Node, float] | None = None
    #: What the model's response takes, where it has classes: their own numbers, or else 0, 1, ...
    classes: tuple[int, ...] = ()

    @classmethod
    def of(cls, node: Node, family: str, rows: Evaluator) -> "Response":
        support, status = FAMILIES[family].support, None
        trials: tuple[Node, ...] = ()
        if node.is_call("cbind", *_OUT_OF):
            if support != "share" or len(node.parts) != 2:
                raise ValueError(
                    f"The {family} family cannot take the response {node.text!r}. Write "
                    "'p(successes, trials) ~ ...' with family binomial, and one column otherwise."
                )
            parts = _in_order(node, "trials" if node.value != "cbind" else None)
            node, trials = parts[0], parts[node.value != "cbind" :]
        elif node.is_call("Surv"):
            names = {part.value for part in node.parts if part.kind == "keyword"}
            if support != "time" or len(node.parts) != 2 or names - {"time", "event"}:
                raise ValueError(
                    f"The {family} family cannot take the response {node.text!r}. Times that are "
                    "censored on the right are 'Surv(time, event) ~ ...', with family weibull or "
                    "lognormal."
                )
            node, event = _in_order(node, "event")
            status = event, 2.0 if set(rows.numbers(event)) == {1, 2} else 1.0  # As in R.
        found = cls(variable := Variable.of(node, rows), support, trials, status)
        if support in ("ordered", "classes"):
            return replace(found, classes=found._classes(rows))
        if variable.is_factor and not variable.is_logical:
            levels = variable.levels or []
            if support not in ("binary", "share") or trials or len(levels) != 2:
                raise ValueError(
                    f"The response {node.text!r} holds the categories {listing(levels)}. Use "
                    "family categorical, or cumulative if they have an order, or bernoulli for "
                    "two. To set one against the rest, write y == 'level'."
                )
        return found

    @property
    def name(self) -> str:
        return self.variable.node.label

    @property
    def labels(self) -> list[str]:
        """Of its classes."""
        return list(map(columns.label, self.variable.levels or self.classes))

    @property
    def note(self) -> str | None:
        if self.status:
            return f"A time is censored unless {self.status[0].label} is {self.status[1]:g}."
        if self.classes and self.variable.is_factor:
            return f"The classes are {listing(self.labels)}, which predictions number from 0."
        if not self.variable.is_factor or self.variable.is_logical:
            return None
        failure, success = self.variable.levels or []
        return f"It gives the probability of {success!r}, not {failure!r}."

    def on(self, rows: Evaluator) -> dict[str, np.ndarray]:
        """The entries "y", "trials" and "event". New rows need not have the first."""
        found, node = {}, self.variable.node
        if self.support == "share":
            parts = [_counts(each.label, rows, rows.numbers(each), np.inf) for each in self.trials]
            found["trials"] = np.sum(parts, axis=0) if parts else np.ones(len(rows), int)
        needed = {*columns_in(node), *(columns_in(self.status[0]) if self.status else ())}
        is_given = rows.are_fitted or needed <= set(rows.table.columns)
        if self.status:
            found["event"] = _events(rows, *self.status) if is_given else np.ones(len(rows), bool)
        if not is_given:
            return found
        values = self.variable.codes(rows) if self.variable.is_factor else rows.numbers(node)
        if self.classes:
            _require(self.name, rows, values, np.isin(values, self.classes), "a fitted class")
            return found | {"y": values.astype(int)}
        if self.support == "proportion":
            _require(
                self.name, rows, values, (values > 0) & (values < 1), "more than 0 and less than 1"
            )
        elif self.support in ("positive", "time"):
            _require(self.name, rows, values, values > 0, "more than 0")
        if self.support not in ("binary", "share", "count"):
            return found | {"y": values.astype(float)}
        if self.support == "share" and not self.trials and not np.isin(values, [0, 1]).all():
            raise ValueError(
                f"{self.name!r} is not 0 or 1 in every row, so the binomial family needs its "
                "trials. Write 'p(successes, trials) ~ ...' or 'cbind(successes, failures) ~ ...'."
            )
        most = found.get("trials", 1 if self.support == "binary" else np.inf)
        return found | {"y": _counts(self.name, rows, values, most)}

    def location_and_scale(self, entries: dict[str, np.ndarray], link: str) -> tuple[float, float]:
        """Where the linear predictor lies, roughly, and the size of a large change in it."""
        y, offset = entries["y"], entries.get("offset", np.zeros(1))
        if self.support in ("real", "positive", "time", "proportion") and not np.ptp(y - offset):
            raise ValueError(f"The response {self.name!r} never varies. Check the column.")
        if self.support == "real":
            return (y - offset).mean(), (y - offset).std()
        if self.support in ("positive", "time"):
            rest = np.log(y) - offset
            return rest.mean() - np.log(np.mean(entries.get("event", 1))), max(rest.std(), 1.0)
        if self.classes:
            return -offset.mean(), 1.0
        failures = np.sum(entries.get("trials", 1) - y) + 0.5
        centre = np.log((y.sum() + 0.5) / (len(y) if self.support == "count" else failures))
        if link in ("probit", "cloglog"):
            centre = LINKS[link].predictor(1 / (1 + np.exp(-centre)))
        return centre - offset.mean(), 1.0

    def _classes(self, rows: Evaluator) -> tuple[int, ...]:
        values = rows.values(self.variable.node)
        if self.variable.is_factor:
            classes = np.arange(len(self.variable.levels or ()))
        else:
            numbers = rows.numbers(self.variable.node)
            _require(self.name, rows, numbers, numbers == np.floor(numbers), "a whole number")
            classes = np.unique(numbers).astype(int)
        if not 2 <= len(classes) <= _MOST_CLASSES:
            raise ValueError(
                f"The response {self.name!r} has {len(classes)} distinct values, and this family "
                f"takes 2 to {_MOST_CLASSES}. Check the column, or choose another family."
            )
        is_ordinal = self.support == "ordered" and len(classes) > 2
        if is_ordinal and isinstance(values, Factor) and not self._has_order(values, rows):
            raise ValueError(
                f"The classes of {self.name!r} have no order but the alphabet's: "
                f"{listing(self.labels)}. Write factor({self.name}, levels = c('lowest', ..., "
                "'highest')), or make the column an ordered Categorical."
            )
        return tuple(classes.tolist())

    def _has_order(self, values: Factor, rows: Evaluator) -> bool:
        is_named = values.order is not None and self.variable.node.kind == "call"
        if is_named or values.values.categories.dtype.kind in "iuf":
            return True
        kinds = [rows.column(name).dtype for name in columns_in(self.variable.node)]
        return all(
            isinstance(kind, pd.CategoricalDtype)
            and (kind.ordered or not kind.categories.is_monotonic_increasing)
            for kind in kinds
        )


def _in_order(call: Node, second: str | None) -> tuple[Node, ...]:
    """Its two arguments without their names, of which only that of the `second` is read."""
    swapped = call.parts[0].kind == "keyword" and call.parts[0].value == second
    parts = call.parts[::-1] if swapped else call.parts
    return tuple(part.parts[0] if part.kind == "keyword" else part for part in parts)


def _events(rows: Evaluator, status: Node, event: float) -> np.ndarray:
    values = rows.numbers(status)
    if (bad := ~np.isin(values, [event - 1, event])).any() or (
        rows.are_fitted and event not in values
    ):
        place = int(bad.argmax())
        raise ValueError(
            f"{status.label!r} is {values[place]:g} in {columns.row(rows.table, place)}. It must "
            "be 1 for an event and 0 if censored, or else 2 and 1, with at least one event. For "
            "other codes write a condition, as in Surv(time, status == 3)."
        )
    return values == event


def _counts(
    name: str, rows: Evaluator, numbers: np.ndarray, most: np.ndarray | float
) -> np.ndarray:
    good = (numbers == np.floor(numbers)) & (numbers >= 0) & (numbers <= most)
    bound = np.broadcast_to(most, len(numbers))[good.argmin()]
    _require(
        name,
        rows,
        numbers,
        good,
        f"a whole number from 0{f' to {bound}' if bound < np.inf else ''}",
    )
    return numbers.astype(int)


def _require(name: str, rows: Evaluator, numbers: np.ndarray, good: np.ndarray, what: str) -> None:
    if not good.all():
        place = int(good.argmin())
        raise ValueError(
            f"{name!r} is {numbers[place]:g} in {columns.row(rows.table, place)}, where this "
            f"family needs {what}. Correct it, or choose another family."
        )
