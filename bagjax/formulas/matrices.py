"""The numbers that a formula makes of a table, on the fitted rows and on new ones."""

import contextlib
import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from formulae import design_matrices
from formulae.environment import Environment
from formulae.transforms import TRANSFORMS

from bagjax import columns
from bagjax.checks import suggest
from bagjax.formulas.parse import described, variables

INTERCEPT = "Intercept"
_FUNCTIONS = {
    name: getattr(np, name)
    for name in ("abs", "cos", "exp", "log", "log10", "log1p", "log2", "sin", "sqrt")
}
#: All that a formula can call, beside formulae's own. It cannot see its caller's variables.
_NAMES = Environment(
    [_FUNCTIONS | {"np": SimpleNamespace(**_FUNCTIONS), "factor": TRANSFORMS["C"]}]
)


@dataclass(frozen=True, eq=False)
class Matrix:
    """The right side of a formula, without group terms."""

    text: str
    terms: dict[str, list[str]]  #: Each term's columns.
    values: np.ndarray
    offset: np.ndarray | None
    _fitted: Any

    @classmethod
    def of(cls, text: str, table: pd.DataFrame) -> "Matrix":
        if not described(text).common_terms:
            return cls(text, {}, np.zeros((len(table), 0)), None, None)
        # A formula of no variables would be given no rows.
        frame = typed(table, variables(text)).assign(**{"(y)": 0})
        with _explained(text):
            fitted = design_matrices(f"`(y)` ~ {text}", frame, "pass", _NAMES).common
        terms = {k: list(v.labels) for k, v in fitted.terms.items() if v.kind != "offset"}
        return cls(text, terms, *_split(fitted, table), fitted)

    @property
    def labels(self) -> list[str]:
        return [label for each in self.terms.values() for label in each]

    def on(self, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray | None]:
        """The values and offset of new rows, with the fitted levels, centres and knots."""
        if self._fitted is None:
            return np.zeros((len(table), 0)), None
        frame = typed(table, variables(self.text), like=self._fitted.data)
        with _explained(self.text):
            found = self._fitted.evaluate_new_data(frame)
        return _split(found, table)


def evaluated(expression: str, table: pd.DataFrame) -> pd.Series:
    """One column, or a function of columns."""
    name = expression.strip("`")
    if name in table:
        return typed(table, [name])[name].set_axis(table.index)
    found = Matrix.of(f"0 + I({expression})", table)
    return pd.Series(found.values[:, 0], table.index)


def typed(table: pd.DataFrame, names: Collection[str], like: Any = None) -> pd.DataFrame:
    """Complete columns of numbers, and factors whose levels keep their order."""
    found = {}
    for name in names:
        column = column_of(table, name)
        factor = like is not None and isinstance(like[name].dtype, pd.CategoricalDtype)
        if factor or (like is None and columns.is_factor(name, column)):
            found[name] = pd.Categorical(column).remove_unused_categories().as_ordered()
        else:
            values = columns.numbers(f"Column {name!r}", column)
            found[name] = values.astype(int) if column.dtype.kind in "biu" else values
    return pd.DataFrame(found, pd.RangeIndex(len(table)))


def column_of(table: pd.DataFrame, name: str) -> pd.Series:
    if name not in table:
        raise ValueError(
            f"The formula uses {name!r}, but the table has no such column. "
            + suggest(name, map(str, table.columns))
        )
    columns.refuse_missing(f"Column {name!r}", table[name])
    return table[name]


def _split(matrix: Any, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray | None]:
    values, is_offset = np.asarray(matrix.design_matrix, float), []
    for name, term in matrix.terms.items():
        part = values[:, matrix.slices[name]]
        if (bad := ~np.isfinite(part).all(1)).any():
            raise ValueError(
                f"{name} is not finite in {columns.row(table, int(bad.argmax()))}. Look for the "
                "logarithm of zero or of a negative number."
            )
        is_offset += [term.kind == "offset"] * part.shape[1]
    offsets = np.array(is_offset)
    return values[:, ~offsets], values[:, offsets].sum(1) if offsets.any() else None


@contextlib.contextmanager
def _explained(text: str) -> Iterator[None]:
    try:
        # formulae prints its errors as well as raising them.
        with np.errstate(all="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    except Exception as error:
        cause = f"there is no function {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"The formula fails at {text!r}: {cause}") from error
