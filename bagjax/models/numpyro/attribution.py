"""Which rows the entries of a site belong to, where the model has picked them out by their values.

The model is a black box, but it shows its sites' shapes. If row n gives a site a_n entries, then
with r_n further copies of each row the site grows by the sum of a_n r_n. A few runs with random r
test any number of guesses at a. Failing those, r_n = 1, 2, 4, ... reads a dozen rows in each run.

Entries are taken to lie in the order of their rows, which `weighting` then tests.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bagjax.common.checks import Unsupported
from bagjax.models.numpyro.binding import BoundModel
from bagjax.models.numpyro.sites import Axes, Shape, Sites

_TESTS, _ROWS_AT_ONCE, _MOST_ROWS_READ = 4, 13, 5000
_MOST_COLUMNS, _MOST_PAIRED = 50, 8


class Share(NamedTuple):
    """The rows' shares of a site."""

    axis: int
    amounts: np.ndarray  #: How many entries each row has.

    @property
    def rows(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(len(self.amounts)), self.amounts)

    def entries_of(self, rows: np.ndarray) -> np.ndarray:
        firsts, amounts = np.cumsum(self.amounts) - self.amounts, self.amounts[rows]
        within = np.arange(amounts.sum()) - np.repeat(np.cumsum(amounts) - amounts, amounts)
        return np.repeat(firsts[rows], amounts) + within


@dataclass(frozen=True, eq=False)
class Shares:
    sites: dict[str, Share]  #: Those that grow with the rows, latent or observed.
    sizes: tuple[str, ...]  #: The arguments that hold N.

    @classmethod
    def of(cls, model: BoundModel, axes: Axes) -> "Shares | None":
        """None unless the model runs on other numbers of rows, and its sites grow in proportion."""
        name, axis = next(iter(axes.items()))
        count = np.shape(model.constant[name])[axis]
        for sizes in model.size_arguments(count):
            try:
                doubled = _shapes(model.select(axes, np.tile(np.arange(count), 2), sizes).sites)
            except Exception:  # The model has N built in, and may say so with any error.
                continue
            shapes = _shapes(model.sites)
            if doubled.keys() == shapes.keys():
                return _Search(model, axes, sizes, count).shares(shapes, doubled)
        return None


@dataclass(frozen=True)
class _Search:
    model: BoundModel
    axes: Axes
    sizes: tuple[str, ...]
    count: int

    def shares(self, shapes: dict[str, Shape], doubled: dict[str, Shape]) -> Shares | None:
        growing = {}
        for name in (name for name in shapes if shapes[name] != doubled[name]):
            axes = np.flatnonzero(np.not_equal(shapes[name], doubled[name]))
            if len(axes) > 1 or doubled[name][axes[0]] != 2 * shapes[name][axes[0]]:
                return None
            growing[name] = int(axes[0])
        totals = np.array([shapes[name][axis] for name, axis in growing.items()])

        def growth(repeats: np.ndarray) -> np.ndarray:
            rows = np.arange(self.count).repeat(1 + repeats)
            found = _shapes(self.model.select(self.axes, rows, self.sizes).sites)
            return np.array([found[name][axis] for name, axis in growing.items()]) - totals

        tests = np.ones((1, self.count), int)
        if (totals != self.count).any():
            tests = np.vstack(
                [tests, np.random.default_rng(0).integers(4, size=(_TESTS, self.count))]
            )
        results = np.array([totals, *map(growth, tests[1:])]).T
        sites, read = {}, None
        for place, (name, axis) in enumerate(growing.items()):
            guesses = self._guesses(int(totals[place]))
            amounts = next((a for a in guesses if (tests @ a == results[place]).all()), None)
            if amounts is None and self.count <= _MOST_ROWS_READ:
                amounts = (read := self._read(growth) if read is None else read)[place]
            if amounts is None or (tests @ amounts != results[place]).any():
                raise Unsupported(
                    f"Site {name!r} has entries for some of the {self.count} rows, and bagjax "
                    "cannot tell which. Pass the flags that choose those rows as an entry of data."
                )
            sites[name] = Share(axis, amounts.astype(int))
        return Shares(sites, self.sizes)

    def _read(self, growth: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        parts = []
        for first in range(0, self.count, _ROWS_AT_ONCE):
            bits = np.arange(min(_ROWS_AT_ONCE, self.count - first))
            repeats = np.bincount(first + bits, 2**bits, self.count).astype(int)
            parts.append(growth(repeats)[:, None] >> bits & 1)
        return np.hstack(parts)

    def _guesses(self, total: int) -> Iterator[np.ndarray]:
        """All rows; the gaps of a table; a column's class or tail; or those of two columns."""
        yield np.ones(self.count, int)
        columns = []
        for name, axis in self.axes.items():
            table = np.moveaxis(np.asarray(self.model.constant[name]), axis, 0)
            table = table.reshape(self.count, -1)
            for flags in (pd.isna(table), table == 0, table == 1):
                yield from (flags.sum(1), (~flags).sum(1), flags.any(1), ~flags.any(1))
            columns += [pd.Series(each).infer_objects() for each in table.T[:_MOST_COLUMNS]]
        codes = [pd.factorize(each, use_na_sentinel=False)[0] for each in columns]
        numbers = [each.to_numpy(float) for each in columns if each.dtype.kind in "biuf"]
        few = [each for each in codes if each.max() < _MOST_COLUMNS][:_MOST_PAIRED]
        for each in [*codes, *(a * _MOST_COLUMNS + b for a, b in combinations(few, 2))]:
            sizes = np.bincount(each)
            yield from (each == k for k in np.flatnonzero(sizes == total)[:_MOST_COLUMNS])
            yield from (
                each != k for k in np.flatnonzero(sizes == self.count - total)[:_MOST_COLUMNS]
            )
        for each in [*numbers, *(a - b for a, b in combinations(numbers[:_MOST_PAIRED], 2))]:
            yield from (np.argsort(np.argsort(sign * each)) < total for sign in (1, -1))


def _shapes(sites: Sites) -> dict[str, Any]:
    return {
        name: site.shape for kind in (sites.latent, sites.observed) for name, site in kind.items()
    }
