"""Numbers, factors and labels from a file's columns. Rows are numbered as in a spreadsheet."""

import unicodedata
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from bagjax.checks import suggest
from bagjax.columns import is_factor
from bagjax.readers.layout import GROUPED

_TRUTH = {"true": "1", "false": "0"}


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    names: list[str]
    cells: pd.DataFrame  #: Columns by position, as numbers where that was plain.
    text: Callable[[int], pd.Series]  #: A column as it was written.
    points_may_group: bool = False
    decimal_marks: str = "."

    def has(self, name: str) -> bool:
        return bool(self._positions(name))

    def complete_in(self, names: Iterable[str]) -> "Table":
        """Without the rows that lack a value in any of these columns."""
        kept = self.cells.dropna(subset=[self._position(name) for name in names])
        if kept.empty:
            raise ValueError(f"Every row of {self.path} lacks some value. Leave out a column.")
        return replace(self, cells=kept)

    def numbers(self, names: str | list[str]) -> np.ndarray:
        """One column as a vector, or a list of them as a matrix. Whole numbers are integers."""
        if not isinstance(names, str):
            return np.column_stack([self.numbers(name) for name in names])
        cells = self._complete(names)
        plain = cells.dtype.kind in "biuf"
        values = (
            cells.to_numpy(float) if plain else self._parse(names, cells.astype(str).str.strip())
        )
        whole = (
            values[0].is_integer()
            and (values == np.floor(values)).all()
            and np.abs(values).max() < 2**31
        )
        return values.astype(int) if whole else values

    def labels(self, name: str) -> np.ndarray:
        """A column of group labels: numbers if all are, so that they sort as such, or else text."""
        cells = self.text(self._position(name)).loc[self.cells.index]
        self._refuse_missing(name, cells == "")
        codes, distinct = pd.factorize(cells)
        numbers = pd.to_numeric(pd.Series(distinct), errors="coerce")
        alike = numbers.notna().all() and numbers.is_unique
        return np.asarray(numbers if alike else distinct)[codes]

    def frame(self, names: Iterable[str], factors: Collection[str] = ()) -> pd.DataFrame:
        """Columns of words, and those named in `factors`, are categorical. The rest are numbers."""
        found = {}
        for name in names:
            cells = self._complete(name)
            if name in factors:
                found[name] = pd.Categorical(self.labels(name))
            elif is_factor(name, cells):
                typed = isinstance(cells.dtype, pd.CategoricalDtype)
                found[name] = pd.Categorical(cells) if typed else _factor(cells)
                self._refuse_doubtful_factor(name, found[name].categories)
            else:
                found[name] = self.numbers(name)
        return pd.DataFrame(found, self.cells.index.rename("file row"), copy=False)

    def _refuse_doubtful_factor(self, name: str, levels: pd.Index) -> None:
        folded = levels.astype(str).str.casefold()
        if folded.has_duplicates:
            alike = levels[folded == folded[folded.duplicated()][0]].tolist()
            cause = f"has both {alike[0]!r} and {alike[1]!r}. Spell them alike"
        elif len(levels) > max(len(self.cells) / 2, 20):
            cause = f"has {len(levels)} different texts, such as {levels[0]!r}. Give numbers"
        else:
            return
        raise ValueError(
            f"{self.path}: column {name!r} {cause}, or name it in 'factors' if each is a category."
        )

    def _complete(self, name: str) -> pd.Series:
        cells = self.cells[self._position(name)]
        self._refuse_missing(name, cells.isna())
        return cells

    def _refuse_missing(self, name: str, missing: pd.Series) -> None:
        if missing.any():
            raise ValueError(
                f"{self.path}, row {missing.idxmax()}: column {name!r} has a missing value, one of "
                f"{missing.sum()}. Fill them in, or set 'drop_missing: true' to drop such rows."
            )

    def _position(self, name: str) -> int:
        positions = self._positions(name)
        if not positions:
            raise ValueError(f"{self.path} has no column {name!r}. {suggest(name, self.names)}")
        if len(positions) > 1:
            raise ValueError(
                f"{self.path} has {len(positions)} columns called {name!r}. Rename one."
            )
        return positions[0]

    def _positions(self, name: str) -> list[int]:
        def folded(text: str) -> str:
            return " ".join(unicodedata.normalize("NFKC", text).casefold().split())

        exact = [i for i, each in enumerate(self.names) if each == name]
        return exact or [i for i, each in enumerate(self.names) if folded(each) == folded(name)]

    def _parse(self, name: str, cells: pd.Series) -> np.ndarray:
        text = cells.str.lower().replace(_TRUTH).str.replace("\N{MINUS SIGN}", "-")
        if self._decimal_mark(name, cells) == ",":
            text = text.str.replace(",", ".")
        if (bad := pd.to_numeric(text, errors="coerce").isna()).any():
            raise ValueError(
                f"{self.path}, row {bad.idxmax()}: column {name!r} holds {cells[bad.idxmax()]!r}, "
                "which is not a number. Give every row a plain number there. A formula takes a "
                "column of categories if it is named in 'factors'; a model file needs them coded "
                "0, 1, 2 and so on."
            )
        return text.to_numpy(object).astype(float)  # Exact, which to_numeric is not.

    def _decimal_mark(self, name: str, cells: pd.Series) -> str:
        marked = {mark: cells[cells.str.contains(mark, regex=False)] for mark in ".,"}
        mark = "," if len(marked[","]) else "."
        if not len(marked[mark]) or (mark == "." and not self.points_may_group):
            return "."
        if len(marked[","]) and len(marked["."]):
            odd = min(marked.values(), key=len)
        elif marked[mark].str.fullmatch(GROUPED).all() and mark not in self.decimal_marks:
            odd = marked[mark]
        else:
            return mark
        raise ValueError(
            f"{self.path}, row {odd.index[0]}: {odd.iloc[0]!r} in column {name!r} may have a "
            "decimal mark or a thousands separator. Save the file with commas between columns, "
            "decimal points, and no thousands separators."
        )


def _factor(cells: pd.Series) -> pd.Categorical:
    codes, distinct = pd.factorize(cells)
    merged, levels = pd.factorize(distinct.astype(str).str.strip(), sort=True)
    return pd.Categorical.from_codes(merged[codes], levels, validate=False)
