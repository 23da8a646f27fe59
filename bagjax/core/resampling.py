"""The keywords that say what to resample, and the units and scheme that they come to."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bagjax.common.checks import one_of, whole_number
from bagjax.common.columns import as_factor
from bagjax.core.schemes import Bootstrap, GivenCounts, Pigeonhole, Scheme, Units, oversize

DEFAULT_NUM_BOOTSTRAPS, MOST_BOOTSTRAPS = 100, 1_000_000
#: M for anything that chooses among models. At M = N their probabilities do not settle as N grows.
SELECTION_SIZE = "N^0.95"
MAX_BOOTSTRAP_SIZE = 2**31 - 1
#: A list of more texts than this is taken for the rows' labels.
_MOST_NAMES = 4
_NUMBER = r"(\d+\.?\d*|\.\d+)"
_SIZE_RULE = re.compile(rf"(?:{_NUMBER}\*?)?N(?:(?:\^|\*\*){_NUMBER})?", re.IGNORECASE)
#: A label for each row or the name of a data entry; two of those; or False for single rows.
Clusters = ArrayLike | Sequence[ArrayLike] | Literal[False] | None


@dataclass(frozen=True, eq=False)
class Resampling:
    """The resampling keywords that every verb shares, checked as far as they can be without N."""

    num_bootstraps: int | None = None
    bootstrap_size: int | str | None = None
    counts: Any = None
    seed: int = 0
    clusters: Any = None
    strata: Any = None
    block_length: int | None = None
    default_size: str = "N"
    crossed: Any = None  #: The second factor of two-way clusters.
    by_rows: bool = False  #: Whether the user asked for rows, whatever the model.
    reason: str = ""  #: Why these units, if the user did not say.
    _schemes: dict[Units, Scheme] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        for name, value in _as_factors(self.clusters).items():
            object.__setattr__(self, name, value)
        for name in ("strata", "block_length") if self.crossed is not None else ():
            if getattr(self, name) is not None:
                raise ValueError(f"Two-way clusters cannot be combined with {name}. Leave one out.")
        whole_number("seed", self.seed, least=0)
        if self.num_bootstraps is not None:
            whole_number("num_bootstraps", self.num_bootstraps, least=1, most=MOST_BOOTSTRAPS)
        if self.block_length is not None:
            whole_number("block_length", self.block_length, least=1)
        if self.bootstrap_size is not None and not self.is_auto:
            _size_rule(self.bootstrap_size)
        if self.counts is None:
            return
        object.__setattr__(self, "counts", _checked_counts(self.counts))
        for name in ("bootstrap_size", "strata", "block_length"):
            if getattr(self, name) is not None:
                raise ValueError(f"counts already says what is drawn: leave {name} out.")
        if self.num_bootstraps not in (None, len(self.counts)):
            raise ValueError(
                f"counts has {len(self.counts)} rows but num_bootstraps is {self.num_bootstraps}: "
                "leave num_bootstraps out."
            )

    @property
    def is_auto(self) -> bool:
        """Whether the verb is to choose M, from a first run at M = N."""
        return isinstance(self.bootstrap_size, str) and self.bootstrap_size.lower() == "auto"

    @property
    def entries(self) -> list[str]:
        """The data entries that `clusters` and `strata` name."""
        return [name for name in self.labels.values() if isinstance(name, str)]

    @property
    def labels(self) -> dict[str, Any]:
        """By field, the labels or names that were given."""
        given = {name: getattr(self, name) for name in ("clusters", "crossed", "strata")}
        return {name: each for name, each in given.items() if each is not None}

    def with_labels_from(self, data: Mapping[str, Any] | pd.DataFrame) -> "Resampling":
        """Look up `clusters` and `strata` where they name entries of the data."""
        found: dict[str, Any] = {
            key: np.asarray(data[one_of(key.replace("crossed", "clusters"), name, map(str, data))])
            for key, name in self.labels.items()
            if isinstance(name, str)
        }
        return replace(self, **found) if found else self

    def on_rows(self, sources: np.ndarray | None) -> "Resampling":
        """With labels for rows that each come from one of the labelled ones."""
        if sources is None or not self.labels:
            return self
        labels: dict[str, Any] = {
            k: np.asarray(v).take(sources, mode="clip") for k, v in self.labels.items()
        }
        return replace(self, **labels)

    def identity(self) -> dict[str, object]:
        """All that each replicate's counts depend on."""
        labels = {k: pd.factorize(np.asarray(v), sort=True)[0] for k, v in self.labels.items()}
        drawn = self.counts, labels, self.block_length
        return {"seed": self.seed, "bootstrap_size": str(self.bootstrap_size), "resampling": drawn}

    def units(self, unmasked: np.ndarray) -> Units:
        """The units of a data set, given which of its rows count."""
        if self.crossed is not None:
            ways = (Resampling(clusters=np.asarray(k)) for k in (self.clusters, self.crossed))
            first, second = (each.units(unmasked) for each in ways)
            return _cells(first, second, unmasked)
        of_row, labels = Units.rows(unmasked).of_row, None
        if self.clusters is not None:
            codes, names = _codes("clusters", self.clusters, len(unmasked))
            present = np.bincount(codes[unmasked], minlength=len(names)) > 0
            of_row = np.where(present, np.cumsum(present) - 1, -1)[codes]
            labels = names[present].tolist()
        count, inside = int(of_row.max()) + 1, of_row >= 0
        if count < 2:
            raise ValueError("There is only one unit to resample. Give two or more clusters.")
        if self.strata is None:
            return Units(count, of_row, labels, reason=self.reason)
        codes, _ = _codes("strata", self.strata, len(unmasked))
        _, by_row = np.unique(codes[inside], return_inverse=True)
        strata = np.zeros(count, int)
        owners = of_row[inside]
        strata[owners] = by_row
        is_split = strata[owners] != by_row
        if len(split := owners[is_split]):
            raise ValueError(
                f"Cluster {(labels or [])[split[0]]!r} has rows in more than one stratum. Each "
                "cluster must lie in one; if strata reuse cluster labels, make the labels unique."
            )
        if np.bincount(strata).max() < 2:
            raise ValueError(
                "Every stratum has a single unit, so nothing would vary. Use wider strata."
            )
        return Units(count, of_row, labels, strata, reason=self.reason)

    def over(self, units: Units | int) -> Scheme:
        """The scheme for these units, or for so many rows. "auto" has the default size here."""
        if not isinstance(units, Units):
            units = self.units(np.ones(units, bool))
        if units not in self._schemes:  # A problem keeps what it has made for a scheme.
            self._schemes[units] = self._scheme(units)
        return self._schemes[units]

    def _scheme(self, units: Units) -> Scheme:
        seed = int(self.seed)
        if self.counts is not None:
            if self.counts.shape[1] != units.count:
                raise ValueError(
                    f"counts has {self.counts.shape[1]} columns but the data have {units.count} "
                    "units. Give a row for each replicate, and a column for each row or cluster."
                )
            size = int(self.counts.sum(1).max())
            return GivenCounts(units.count, len(self.counts), size, seed, self.counts)
        shortest = units.count if units.strata is None else np.bincount(units.strata).min()
        if self.block_length and self.block_length > max(shortest / 2, 1):
            raise ValueError(
                f"block_length={self.block_length} is over half of the {shortest} units that "
                "blocks are drawn from, so replicates would hardly vary. "
                f"Try {round(shortest ** (1 / 3))}."
            )
        rule = self.default_size if self.is_auto else self.bootstrap_size or self.default_size
        size = bootstrap_size(rule, units.count)
        if caution := oversize(size, units.count):
            warnings.warn(caution, stacklevel=1)
        number, block_length = self.num_bootstraps or DEFAULT_NUM_BOOTSTRAPS, self.block_length or 1
        if units.cells is not None:
            return Pigeonhole(units.count, int(number), size, seed, units.cells)
        return Bootstrap(units.count, int(number), size, seed, units.strata, int(block_length))


def _as_factors(clusters: Any) -> dict[str, Any]:
    """The fields that `clusters` stands for, unless it is one factor."""
    if isinstance(clusters, bool | np.bool_):
        if clusters:
            raise ValueError(
                "clusters=True does not say which. Give their labels, or leave it out."
            )
        return {"clusters": None, "by_rows": True}
    if isinstance(clusters, pd.DataFrame):
        clusters = [column for _, column in clusters.items()]
    if not (isinstance(clusters, list | tuple) and 0 < len(clusters) <= _MOST_NAMES):
        return {}
    names = {each for each in clusters if isinstance(each, str)}
    if len(names) + sum(np.ndim(each) > 0 for each in clusters) < len(clusters):
        return {}  # The labels of a very few rows.
    if len(clusters) > 2:
        raise ValueError(f"clusters takes one factor or two, not {len(clusters)}. Leave some out.")
    return dict(zip(("clusters", "crossed"), clusters, strict=False))


def _cells(first: Units, second: Units, unmasked: np.ndarray) -> Units:
    """The combinations of two kinds of cluster that hold rows."""
    both = first.of_row[unmasked].astype(np.int64) * second.count + second.of_row[unmasked]
    of_row = np.full(len(unmasked), -1)
    distinct, of_row[unmasked] = np.unique(both, return_inverse=True)
    if len(distinct) == max(first.count, second.count):
        raise ValueError(
            "Two-way clusters must cross, but each cluster of one factor lies within one of the "
            "other. Give clusters only the outer factor."
        )
    cells = np.array(np.divmod(distinct, second.count))
    names = [each.labels or [] for each in (first, second)]
    labels = [(names[0][i], names[1][j]) for i, j in cells.T.tolist()]
    return Units(len(distinct), of_row, labels, cells=cells)


def _codes(keyword: str, labels: ArrayLike, num_rows: int) -> tuple[np.ndarray, pd.Index]:
    if np.shape(labels) != (num_rows,):
        raise ValueError(
            f"{keyword} has shape {np.shape(labels)}, but there are {num_rows} rows to resample. "
            "Give one label for each, or the name of the data entry that holds them."
        )
    factor = as_factor(pd.Series(np.asarray(labels), name=keyword))
    codes, names = factor.codes.astype(int), factor.categories
    if (codes < 0).any():
        raise ValueError(f"{keyword} has no label for row {np.argmin(codes)}. Label every row.")
    return codes, names


def bootstrap_size(rule: int | str, num_units: int) -> int:
    """M for a rule such as 500, "N", "0.5N" or "N^0.95", rounded down."""
    factor, power = _size_rule(rule)
    # The nudge keeps exact powers, such as 10000^0.75, from rounding down to one less.
    exact = factor * (num_units ** int(power) if power.is_integer() else num_units**power + 1e-9)
    if not 1 <= exact <= MAX_BOOTSTRAP_SIZE:
        raise ValueError(
            f"bootstrap_size={rule!r} gives {float(exact):.4g} for {num_units} units. "
            f"Choose a size between 1 and {MAX_BOOTSTRAP_SIZE:,}."
        )
    return math.floor(exact)


def _size_rule(rule: object) -> tuple[Fraction, float]:
    """The factor and the power of N that a rule stands for."""
    if not isinstance(rule, str):
        return Fraction(whole_number("bootstrap_size", rule, least=1)), 0.0
    text = rule.replace(" ", "")
    if text.isdecimal():
        return Fraction(text), 0.0
    match = _SIZE_RULE.fullmatch(text)
    if not match or float(match[2] or 1) > 2:
        raise ValueError(
            f"bootstrap_size={rule!r} is not understood. Give an integer, a multiple of N such as "
            "'N', '2N' or '0.5N', a power of at most 2 such as 'N^0.95', or 'auto'."
        )
    return Fraction(match[1] or 1), float(match[2] or 1)


def _checked_counts(counts: ArrayLike) -> np.ndarray:
    table = np.asarray(counts)
    if table.ndim != 2 or table.size == 0 or table.dtype.kind not in "biuf":
        raise ValueError(
            "counts must be a table of numbers with a row for each replicate and a column for "
            f"each unit; it has shape {table.shape} and type {table.dtype}."
        )
    bad = ~((table >= 0) & (table <= MAX_BOOTSTRAP_SIZE) & (table == np.floor(table)))
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise ValueError(
            f"counts[{row}, {column}] is {table[row, column]}. "
            "Counts must be whole numbers, zero or more."
        )
    empty = np.flatnonzero(~table.any(axis=1))
    if len(empty):
        raise ValueError(f"Row {empty[0]} of counts is all zero. Give each replicate some data.")
    return table.astype(np.int32)
