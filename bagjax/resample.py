"""Bootstrap data sets as count vectors, each a function of (seed, replicate index) alone."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from bagjax.checks import whole_number

DEFAULT_NUM_BOOTSTRAPS = 100
MAX_BOOTSTRAP_SIZE = 2**31 - 1
_DRAWS_AT_ONCE = 2**20
_NUMBER = r"(\d+\.?\d*|\.\d+)"
_SIZE_RULE = re.compile(rf"(?:{_NUMBER}\*?)?N(?:(?:\^|\*\*){_NUMBER})?", re.IGNORECASE)


def random_stream(seed: int, purpose: str, index: int) -> np.random.PCG64:
    """An independent stream for each purpose and index."""
    label = int.from_bytes(purpose.encode())
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(label, index)))


@dataclass(frozen=True, eq=False)
class Resampler:
    """The recipe for B count vectors. It holds no B x N table unless the user gave one."""

    num_units: int
    num_bootstraps: int
    size: int  #: M; the largest row sum of given counts.
    seed: int
    given: np.ndarray | None = None

    def counts(self, index: int) -> np.ndarray:
        """How often each unit appears in one replicate."""
        if self.given is not None:
            return self.given[index]
        return _multinomial(random_stream(self.seed, "counts", index), self.size, self.num_units)

    def table(self) -> np.ndarray:
        """Every replicate's counts, shaped (replicate, unit)."""
        rows = (self.counts(index) for index in range(self.num_bootstraps))
        return np.fromiter(rows, np.dtype((np.int32, (self.num_units,))), self.num_bootstraps)

    def sizes(self) -> set[int]:
        """The sizes that replicates have: several only if given counts differ in their sums."""
        return {self.size} if self.given is None else set(self.given.sum(1).tolist())

    def usual_support(self) -> int:
        """A number of distinct units that hardly any replicate exceeds."""
        if self.given is not None:
            return int(np.count_nonzero(self.given, axis=1).max())
        absent = math.exp(-self.size / self.num_units)
        variance = self.num_units * absent * (1 - absent * (1 + self.size / self.num_units))
        bound = self.num_units * (1 - absent) + 3 * math.sqrt(max(variance, 0)) + 1
        return min(math.ceil(bound), self.num_units, self.size)


def _multinomial(stream: np.random.PCG64, size: int, num_units: int) -> np.ndarray:
    # Saved results hold only the recipe. NumPy promises that raw bits never change between its
    # versions, and makes no such promise for Generator.integers. The modulo's bias is N / 2^64.
    counts = np.zeros(num_units, np.int32)
    for start in range(0, size, _DRAWS_AT_ONCE):
        draws = stream.random_raw(min(size - start, _DRAWS_AT_ONCE)) % np.uint64(num_units)
        counts += np.bincount(draws.view(np.int64), minlength=num_units)
    return counts


@dataclass(frozen=True, eq=False)
class Resampling:
    """The resampling keywords that every verb shares, checked as far as they can be without N."""

    num_bootstraps: int | None = None
    bootstrap_size: int | str | None = None
    counts: Any = None
    seed: int = 0

    def __post_init__(self) -> None:
        whole_number("seed", self.seed, least=0)
        if self.num_bootstraps is not None:
            whole_number("num_bootstraps", self.num_bootstraps, least=1)
        if self.bootstrap_size is not None:
            _size_rule(self.bootstrap_size)
        if self.counts is None:
            return
        object.__setattr__(self, "counts", _checked_counts(self.counts))
        if self.bootstrap_size is not None:
            raise ValueError("counts already fixes the bootstrap size: leave bootstrap_size out.")
        if self.num_bootstraps not in (None, len(self.counts)):
            raise ValueError(
                f"counts has {len(self.counts)} rows but num_bootstraps is {self.num_bootstraps}: "
                "leave num_bootstraps out."
            )

    def over(self, num_units: int, default_size: str = "N") -> Resampler:
        """The resampler for a data set of `num_units` units."""
        if self.counts is None:
            size = bootstrap_size(self.bootstrap_size or default_size, num_units)
            replicates = self.num_bootstraps or DEFAULT_NUM_BOOTSTRAPS
            return Resampler(num_units, int(replicates), size, int(self.seed))
        if self.counts.shape[1] != num_units:
            raise ValueError(
                f"counts has {self.counts.shape[1]} columns but the data have {num_units} units. "
                "Give a row for each replicate and a column for each unit."
            )
        size = int(self.counts.sum(1).max())
        return Resampler(num_units, len(self.counts), size, int(self.seed), self.counts)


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


def _size_rule(rule: Any) -> tuple[Fraction, float]:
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
            "'N', '2N' or '0.5N', or a power of at most 2 such as 'N^0.95'."
        )
    return Fraction(match[1] or 1), float(match[2] or 1)


def _checked_counts(counts: Any) -> np.ndarray:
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
