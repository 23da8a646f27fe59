"""Find the grouping factors of a NumPyro model, however it is written.

A site holds group effects if it is partially pooled, and each row depends on one of its levels.
That leaves out a fixed factor, which is not pooled, and hyperparameters and coefficients, all of
whose entries reach every row. Each row's level is read off bit by bit: moving the levels whose
number has a given bit changes just the rows that belong to them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bagjax.core.problem import Arrays
from bagjax.models.grouping import GroupingFactor, would_mislead
from bagjax.models.numpyro.binding import Evaluation
from bagjax.models.numpyro.probes import Probe
from bagjax.models.numpyro.weighted_model import WeightedModel
from bagjax.models.templates import Built

#: With more levels than this, a prior without hyperparameters may be a known population.
_MOST_FIXED_LEVELS, _MOST_COEFFICIENTS = 10, 50
#: The least fall in log density from 0 to 1 of a standard prior. That is a normal's with sd 1.5.
_LEAST_FALL = 0.2


class _Placed(NamedTuple):
    site: str
    axis: int
    of_row: np.ndarray
    entry: str | None  #: The data entry that holds its labels, if one does.


def find_factors(model: WeightedModel) -> list[GroupingFactor]:
    if isinstance(model.function, Built):
        return model.function.factors(model.traced)
    search = _Search(model, Probe(model, model.rows, model.point))
    waiting = [
        (name, axis)
        for name, site in model.sites.latent.items()
        for axis, length in enumerate(site.shape)
        if length > 1 and name not in model.row_latents and search.is_pooled(name, axis)
    ]
    # A school's effect may reach the rows only through the priors of its classes'.
    while found := {name for name, axis in waiting if search.place(name, axis)}:
        waiting = [(name, axis) for name, axis in waiting if name not in found]
    for name, axis in waiting:
        search.place_tied(name, axis)
    return list(search.factors())


def find_categories(model: WeightedModel, factors: list[GroupingFactor]) -> Arrays:
    """By name, each row's level of the fixed factors: labels, and covariates with two values."""
    if isinstance(model.function, Built):
        return model.function.categories
    sites, pooled = model.sites, {name for each in factors for name in each.sites}
    fixed = {e for k, v in sites.latent.items() if k not in pooled for e in v.indexed_by or ()}
    fixed -= {e for name in pooled for e in sites.latent[name].indexed_by or ()}
    # A group's covariates reach its rows through the labels.
    spread = {each.of_row.max() + 1: each.of_row for each in factors}
    spread[model.rows.count], found = np.arange(model.rows.count), {}
    for entry in sorted(frozenset().union(*sites.needs.values())):
        values = model.inputs.arrays[entry]
        for place, column in enumerate(values.reshape(len(values), -1).T):
            if len(column) in spread and (entry in fixed or len(np.unique(column)) == 2):
                name = entry if values.ndim == 1 else f"{entry}[:, {place}]"
                found[name] = column[spread[len(column)]]
    return found


@dataclass(frozen=True, eq=False)
class _Search:
    model: WeightedModel
    probe: Probe
    placed: list[_Placed] = field(default_factory=list)

    def is_pooled(self, name: str, axis: int) -> bool:
        site = self.model.sites.latent[name]
        if site.has_hyperparameters or (site.multipliers and site.is_centred):
            return True
        # Without a scale it may be a fixed factor, and is taken for one unless rows would mislead.
        length = site.shape[axis]
        is_many = length > _MOST_FIXED_LEVELS and would_mislead(length, self.model.rows.count)
        is_many &= site.indexed_by is not None
        if not (site.multipliers or is_many):
            return False
        fall = self._fall_of_prior(name)
        if fall > 0 and self._has_scale(name):
            return fall > _LEAST_FALL or self._has_intercept(name)
        # As with abilities in a Rasch model, or a Gaussian process whose kernel is known.
        deviates = is_many and fall > _LEAST_FALL and self._has_intercept(name)
        return deviates or (is_many and self.probe.prior_links_levels(name, axis))

    def place(self, name: str, axis: int) -> bool:
        if any(each.site == name for each in self.placed):
            return False
        levels = np.arange(self.model.point[name].shape[axis])
        of_row, reached = np.zeros((2, self.model.rows.count), int)
        for bit in range(int(levels[-1]).bit_length()):
            has = (levels >> bit) % 2 == 1
            ones, zeros = (self._reached(self.probe.moved(name, axis, k)) for k in (has, ~has))
            if (ones & zeros).any():
                return False
            of_row, reached = of_row + (ones << bit), reached | ones | zeros
        if not reached.any():
            return False
        # A row with 0 for its covariate feels no slope, and only its label can place it.
        seen = reached > 0
        for entry, labels in self._labels(len(levels)):
            if (labels[seen] == of_row[seen]).all():
                self.placed.append(_Placed(name, axis, labels, entry))
                return True
        if is_whole := bool(seen[self.model.unmasked].all()):
            self.placed.append(_Placed(name, axis, of_row, None))
        return is_whole

    def place_tied(self, name: str, axis: int) -> None:
        """Effects that are mixed before they are looked up, as in `(L @ z)[group]` or by a sum to
        zero. Those that a row has several of, as the teams of a match, divide no rows."""
        sites = self.model.sites
        entries, length = sites.latent[name].indexed_by, sites.reported[name][axis]
        found = [
            _Placed(name, axis, labels, entry)
            for entry, labels in self._labels(length)
            if entries is not None and entry in (entries or {entry})
            if len(np.unique(labels)) > length / 2
        ]
        if len(found) == 1 and len(np.unique(found[0].of_row)) == length:
            self.placed.append(found[0])

    def factors(self) -> Iterator[GroupingFactor]:
        model = self.model
        for site, _, of_row, entry in self.placed:
            labels = of_row if entry is None else model.inputs.arrays[entry]
            masked, size = np.where(model.unmasked, of_row, -1), model.sites.latent[site].size
            yield GroupingFactor(entry or site, labels, masked, (site,), size)

    def _fall_of_prior(self, name: str) -> float:
        """In an entry's log density from 0 to 1; or 0, if that is not symmetric about 0."""
        point = self.model.point
        low, middle, high = (
            self.model.evaluate(point | {name: np.full_like(point[name], value)}).log_probs[name]
            for value in (-1, 0, 1)
        )
        return float((middle - high).sum() / point[name].size * np.allclose(low, high))

    def _has_scale(self, name: str) -> bool:
        """Whether one of its multipliers does nothing once all that it multiplies is zero. A
        dispersion, as in `Gamma(k, k / mean)`, still does."""
        latent, point = self.model.sites.latent, self.model.point
        for scale in sorted(latent[name].multipliers):
            zero = point | {k: 0 * point[k] for k in latent if scale in latent[k].multipliers}
            probe = Probe(self.model, self.model.rows, zero)
            if not probe.changed_rows(
                self.model.evaluate(zero | {scale: zero[scale] + 0.25})
            ).any():
                return True
        return False

    def _has_intercept(self, name: str) -> bool:
        """Whether other sites can undo a shift of all its entries, which are then offsets."""
        probe, rows = self.probe, self.model.rows.sites

        def slopes(site: str, step: np.ndarray) -> np.ndarray:
            point = probe.point | {site: probe.point[site] + 1e-6 * step}
            after, before = self.model.evaluate(point).log_probs, probe.whole.log_probs
            return np.concatenate([(after[k] - before[k]).ravel() for k in rows])

        own, others = slopes(name, np.ones(())), []
        for site, value in probe.point.items():
            few = value.size <= _MOST_COEFFICIENTS
            steps = np.eye(value.size).reshape(-1, *value.shape) if few else np.ones(1)
            others += [slopes(site, step) for step in steps if site != name]
        columns = np.reshape(others, (-1, len(own))).T
        rest = own - columns @ np.linalg.lstsq(columns, own)[0]
        return bool(np.linalg.norm(rest) < 1e-3 * np.linalg.norm(own))

    def _reached(self, found: Evaluation) -> np.ndarray:
        """The rows that have changed, or whose groups' priors have."""
        rows = self.probe.changed_rows(found)
        for site, axis, of_row, _ in self.placed:
            rows |= self.probe.changed_levels(found, site, axis)[of_row]
        return rows & self.model.unmasked

    def _labels(self, length: int) -> Iterator[tuple[str, np.ndarray]]:
        """The data entries that could label so many levels, counted from 0 or from 1."""
        for entry, labels in self.model.inputs.arrays.items():
            if labels.shape == (self.model.rows.count,) and (labels % 1 == 0).all():
                for first in (0, 1):
                    if first <= labels.min() and labels.max() < length + first:
                        yield entry, labels.astype(int) - first
