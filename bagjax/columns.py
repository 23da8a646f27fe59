"""Columns of a user's table: numbers or a factor, and complete."""

import numpy as np
import pandas as pd

#: Numbers, also as a spreadsheet dresses them, with a currency, a percent sign or grouped digits.
_NUMBER_LIKE = r"[$€£¥]?\s?[-+\N{MINUS SIGN}]?[.,]?\d[\d.,\s]*([eE][-+]?\d+)?\s?[%€]?|true|false"


def is_factor(name: str, column: pd.Series) -> bool:
    """Text that is mostly numbers is numbers with a stray word, which must not pass unnoticed."""
    if column.dtype.kind in "mMc":
        raise ValueError(f"Column {name!r} has type {column.dtype}. Convert it to real numbers.")
    if isinstance(column.dtype, pd.CategoricalDtype) or column.dtype.kind in "biuf":
        return isinstance(column.dtype, pd.CategoricalDtype)
    distinct = pd.Series(
        column[:: max(len(column) // 20_000, 1)].dropna().unique(), dtype=object
    ).astype(str)
    return bool(distinct.str.strip().str.lower().str.fullmatch(_NUMBER_LIKE).mean() < 0.5)


def numbers(what: str, column: pd.Series) -> np.ndarray:
    refuse_missing(what, column)
    values = pd.to_numeric(column, errors="coerce").to_numpy(float)
    if not np.isfinite(values).all():
        place = int(np.argmin(np.isfinite(values)))
        raise ValueError(
            f"{what} holds {column.iloc[place : place + 1].tolist()[0]!r} in {row(column, place)}. "
            "Give a finite number, or make the column categorical."
        )
    return values


def refuse_missing(what: str, column: pd.Series) -> None:
    if (missing := column.isna().to_numpy()).any():
        raise ValueError(
            f"{what} has {missing.sum()} missing value(s), first in "
            f"{row(column, int(missing.argmax()))}. Drop those rows, or fill them in."
        )


def row(table: pd.Series | pd.DataFrame, place: int) -> str:
    """A row, as its user would look for it."""
    label = table.index[place]
    if table.index.name == "file row":
        return f"row {label}"
    return f"row {place} (counting from 0)" + ("" if label == place else f", labelled {label}")
