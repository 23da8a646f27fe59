"""Columns of numbers from a CSV file, as people and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
import pandas as pd

from bagjax.checks import suggest

_SEPARATORS = ("\t", ";", "|", ",")
_LINES_INSPECTED = 200
_TRUTH = {"true": "1", "false": "0"}
#: 1,234 and 1.234 are each one number in some countries and another in the rest.
_GROUPED = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    separator: str
    names: list[str]
    cells: pd.DataFrame  #: Text, with columns by position and rows by line number.

    def has(self, name: str) -> bool:
        return bool(self._positions(name))

    def numbers(self, names: str | list[str]) -> np.ndarray:
        """One column as a vector, or a list of them as a matrix."""
        if not isinstance(names, str):
            return np.column_stack([self.numbers(name) for name in names])
        return self._parse(names, self._column(names))

    def labels(self, name: str) -> np.ndarray:
        """A column of group labels: numbers if all are, so that they sort as such, or else text."""
        cells = self._column(name)
        if (cells == "").any():
            line = cells.index[cells == ""][0]
            raise ValueError(
                f"{self.path}, line {line}: column {name!r} is empty. Label every row."
            )
        numbers = pd.to_numeric(cells, errors="coerce")
        alike = numbers.notna().all() and numbers.nunique() == cells.nunique()
        return np.asarray(numbers if alike else cells)

    def _column(self, name: str) -> pd.Series:
        positions = self._positions(name)
        if not positions:
            raise ValueError(
                f"{self.path} has no column {name!r}. {suggest(name, self.names)} The config's "
                "'columns' maps the model's arguments to columns, and 'arguments' to constants."
            )
        if len(positions) > 1:
            raise ValueError(
                f"{self.path} has {len(positions)} columns called {name!r}. Rename one."
            )
        return self.cells[positions[0]]

    def _positions(self, name: str) -> list[int]:
        exact = [i for i, each in enumerate(self.names) if each == name]
        return exact or [
            i for i, each in enumerate(self.names) if each.casefold() == name.casefold()
        ]

    def _parse(self, name: str, cells: pd.Series) -> np.ndarray:
        text = cells.str.lower().replace(_TRUTH).str.replace("\N{MINUS SIGN}", "-")
        if self._decimal_mark(name, cells) == ",":
            text = text.str.replace(",", ".")
        values = pd.to_numeric(text, errors="coerce")
        if values.isna().any():
            line = values.index[values.isna()][0]
            found = f"holds {cells[line]!r}, which is not a number" if cells[line] else "is empty"
            raise ValueError(
                f"{self.path}, line {line}: column {name!r} {found}. Give every row a plain "
                "number there, with categories coded 0, 1, 2 and so on; or delete the row."
            )
        # pandas' quick parser can be off in the last digit.
        exact = text.to_numpy(object).astype(float)
        whole = (exact == np.floor(exact)).all() and np.abs(exact).max() < 2**31
        return exact.astype(int) if whole else exact

    def _decimal_mark(self, name: str, cells: pd.Series) -> str:
        marked = {mark: cells[cells.str.contains(mark, regex=False)] for mark in ".,"}
        mark = "," if len(marked[","]) else "."
        if not len(marked[mark]) or (mark == "." and self.separator != ";"):
            return "."
        if len(marked[","]) and len(marked["."]):
            odd = min(marked.values(), key=len)
        elif marked[mark].str.fullmatch(_GROUPED).all() and not self._surely_decimal(mark):
            odd = marked[mark]
        else:
            return mark
        raise ValueError(
            f"{self.path}, line {odd.index[0]}: {odd.iloc[0]!r} in column {name!r} may have a "
            "decimal mark or a thousands separator. Save the file with commas between columns, "
            "decimal points, and no thousands separators."
        )

    def _surely_decimal(self, mark: str) -> bool:
        """Whether some cell of the file uses the mark in a way that cannot group thousands."""
        cells = pd.Series(self.cells.head(_LINES_INSPECTED).to_numpy().ravel())
        decimal = cells.str.fullmatch(rf"[+-]?\d*{re.escape(mark)}\d+([eE][+-]?\d+)?")
        return bool((decimal & ~cells.str.fullmatch(_GROUPED)).any())


def read_table(path: Path) -> Table:
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no data file at {path}. Paths in a config are relative to its own folder."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    try:
        separator = _separator(text)
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        stripped = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        rows = {line: row for line, row in stripped if any(row)}
    except csv.Error as error:
        raise ValueError(f"{path} is not a CSV file ({error}). Save it as 'CSV UTF-8'.") from None

    header = _header_line(rows)
    body = {line: row for line, row in rows.items() if header is not None and line > header}
    if header is None or not body:
        raise ValueError(f"{path} needs a row of column names, and rows of data beneath it.")
    names = rows[header]
    for line, row in body.items():
        if any(row[len(names) :]):
            raise ValueError(
                f"{path}, line {line} has {len(row)} values but the header on line {header} has "
                f"{len(names)}. Look for a stray {separator!r}, or a missing column name."
            )
    cells = pd.DataFrame(list(body.values()), list(body)).reindex(columns=range(len(names)))
    return Table(path, separator, names, cells.fillna("").astype(str))


def _separator(text: str) -> str:
    """The one that splits the most lines alike. Commas come last, as they may be decimal marks."""

    def agreeing_lines(separator: str) -> int:
        rows = list(
            islice(csv.reader(io.StringIO(text[: 2**20]), delimiter=separator), _LINES_INSPECTED)
        )
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(widths.values(), default=0)

    best = max(_SEPARATORS, key=agreeing_lines)
    lines = [line for line in text[: 2**20].splitlines()[:_LINES_INSPECTED] if line.strip()]
    return best if agreeing_lines(best) > len(lines) / 2 else ","


def _header_line(rows: dict[int, list[str]]) -> int | None:
    """The first line that is about as wide as the data. Any before it are titles."""
    first = list(islice(rows.items(), _LINES_INSPECTED))
    filled = {line: sum(map(bool, row)) for line, row in first}
    usual = Counter(filled.values()).most_common(1)[0][0] if first else 0
    wide = [(line, row) for line, row in first if filled[line] > usual / 2]
    if usual > 1:
        return wide[0][0]
    # With one column a title is as wide as the header, which is then the last line of words.
    words = [line for line, row in takewhile(lambda item: not _is_number(item[1]), wide)]
    return words[-1] if words else None


def _is_number(row: list[str]) -> bool:
    cell = "".join(row).lower()
    return cell in _TRUTH or bool(re.fullmatch(r"[+-]?[\d.,]+(e[+-]?\d+)?|na|nan", cell))
