"""Find random effects that belong to single units, such as a county's when counties are drawn.

Two copies of such a unit must not share them: each copy is a new unit, with effects of its own.

The search is bagjax's own. The jaxpr shows which integer data index each latent site. Perturbing
one level of the site shows which rows it reaches. If those are the rows with that label, and each
label lies within one unit, the site is a random effect that `copies` can relabel. If a level
reaches several units, all copies share the site. Anything else is refused, such as effects that
enter through a design matrix. Of a long site, only some of the levels are perturbed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from bagjax.common.checks import Unsupported, listing
from bagjax.core.schemes import Units
from bagjax.models.numpyro.probes import Probe
from bagjax.models.numpyro.sites import families
from bagjax.models.numpyro.weighted_model import WeightedModel
from bagjax.models.templates import Built

_FEW_PROBES, _MANY_PROBES = 6, 64


class Lookup(NamedTuple):
    """A data entry whose labels pick out levels."""

    entry: str
    first: int  #: The first level's label: 0 or 1.
    #: None if it has a label for each row. Otherwise it has one for each level of this effect.
    parent: "RandomEffects | None"
    levels: np.ndarray  #: Its labels, counted from 0.

    @property
    def level_of_row(self) -> np.ndarray:
        return self.levels if self.parent is None else self.levels[self.parent.level_of_row]


@dataclass(frozen=True, eq=False)
class RandomEffects:
    """Latent sites that share one set of levels, each of which lies within one unit."""

    level_of_row: np.ndarray
    unit_of_level: np.ndarray  #: -1 for a level that no unit uses.
    lookups: dict[str, Lookup] = field(default_factory=dict)
    latents: dict[str, int] = field(default_factory=dict)  #: And the axis of the levels in each.

    @property
    def num_levels(self) -> int:
        return len(self.unit_of_level)

    def levels_by_unit(self, num_units: int) -> np.ndarray:
        return np.bincount(self.unit_of_level[self.unit_of_level >= 0], minlength=num_units)


def find_random_effects(model: WeightedModel, units: Units) -> list[RandomEffects]:
    """The random effects, each after the parents of its lookups."""
    search = _Search(model, units)
    latent = model.sites.latent
    waiting = [
        (name, axis)
        for name, site in latent.items()
        for axis, length in enumerate(site.shape)
        if length > 1 and name not in model.row_latents and not search.spans_units(name, axis)
    ]
    # A school's effect may be found only through its classes', so go on while anything is.
    while placed := {name for name, axis in waiting if search.place(name, axis)}:
        waiting = [(name, axis) for name, axis in waiting if name not in placed]
    for name, axis in waiting:
        search.refuse_if_local(name, axis)
    search.refuse_entangled()
    search.refuse_site_for_each_unit()
    return search.effects


def own_latents(model: WeightedModel, effects: list[RandomEffects]) -> frozenset[str]:
    """The latent sites that belong to single units."""
    return model.row_latents.union(*(effect.latents for effect in effects))


def entangled(names: list[str]) -> Unsupported:
    return Unsupported(
        f"The effects in site {listing(names)} depend on each other, as in a Gaussian process or a "
        "random walk, on statistics over groups, or on data that are not arguments of the model, "
        "so a copy of a cluster cannot be made a new cluster. Give them independent priors, and "
        "pass all that they need in data."
    )


class _Search:
    """Perturbs one level of a latent site at a time, and sees which rows that changes."""

    def __init__(self, model: WeightedModel, units: Units) -> None:
        self.model, self.units = model, units
        self.inside = units.of_row >= 0
        self.effects: list[RandomEffects] = []
        self.probe = Probe(model, model.rows, model.point)

    def spans_units(self, name: str, axis: int, levels: Iterable[int] | None = None) -> bool:
        probes = self._probes(name, axis, _FEW_PROBES) if levels is None else levels
        owners = (self.units.of_row[self._reached(name, axis, level)] for level in probes)
        return any(len(owner) and owner.min() != owner.max() for owner in owners)

    def place(self, name: str, axis: int) -> bool:
        """Assign the site to a random effect, if there are labels that say which."""
        length = self.model.point[name].shape[axis]
        reached = {k: self._reached(name, axis, k) for k in self._probes(name, axis, _FEW_PROBES)}
        acts_on_rows = any(rows.any() for rows in reached.values())
        for lookup in self._lookups(name, length):
            levels = lookup.level_of_row
            # A site that acts only on other effects is told from coefficients by its length.
            if not acts_on_rows and len(np.unique(levels)) < length / 2:
                continue
            if any((levels[rows] != level).any() for level, rows in reached.items()):
                continue
            unit_of_level = self._owners(levels, length)
            if not len(self._split_levels(levels, unit_of_level)):
                effect = self._effect_with(levels, unit_of_level)
                effect.latents[name], effect.lookups[lookup.entry] = axis, lookup
                # Where a model needs the labels' values, there is no telling which it reads.
                twins = () if self.model.traced else self._lookups(name, length)
                for twin in (t for t in twins if np.array_equal(t.levels, lookup.levels)):
                    effect.lookups.setdefault(twin.entry, twin)
                return True
        # A scale for each level is not looked up, but lines up with the effects that it scales.
        alike = [] if acts_on_rows else [e for e in self.effects if e.num_levels == length]
        for effect in alike[:1]:
            effect.latents[name] = axis
        return bool(alike)

    def refuse_if_local(self, name: str, axis: int) -> None:
        """A site that is in no random effect must have levels that units share."""
        length = self.model.point[name].shape[axis]
        probes = list(self._probes(name, axis, _MANY_PROBES))
        for lookup in self._lookups(name, length):
            levels = lookup.level_of_row
            probes[:0] = self._split_levels(levels, self._owners(levels, length))[:_FEW_PROBES]
        if self.spans_units(name, axis, probes):
            return
        if any(self._reached(name, axis, level).any() for level in probes):
            raise Unsupported(
                f"Latent site {name!r} has entries that each belong to one resampled unit, so "
                "each copy of a unit needs its own, but bagjax cannot relabel them. Give it an "
                "entry for every row, or for every group with integer labels from data, as in "
                f"{name}[group]."
            )

    def refuse_entangled(self) -> None:
        """Effects that are looked up by unit but move together, as when they must sum to zero."""
        placed = {name: axis for effect in self.effects for name, axis in effect.latents.items()}
        if linked := [k for k, axis in placed.items() if self.probe.prior_links_levels(k, axis)]:
            raise entangled(linked)
        used = {entry for effect in self.effects for entry in effect.lookups}
        for name in self.model.sites.latent.keys() - placed.keys() - self.model.row_latents:
            for length in self.model.sites.reported[name]:
                for lookup in self._lookups(name, length):
                    levels = lookup.level_of_row
                    nested = not len(self._split_levels(levels, self._owners(levels, length)))
                    # Coefficients that feed a random effect are looked up through it.
                    if nested and len(np.unique(levels)) == length and lookup.entry not in used:
                        raise entangled([name])

    def refuse_site_for_each_unit(self) -> None:
        model = self.model
        scalars = [name for name, site in model.sites.latent.items() if site.size == 1]
        for family, names in families(() if isinstance(model.function, Built) else scalars).items():
            moved = (model.evaluate(model.point | {k: model.point[k] + 0.25}) for k in names)
            owners = (self.units.of_row[self.probe.changed_rows(each)] for each in moved)
            if len(names) > 2 and all(len(set(each)) == 1 for each in owners):
                raise Unsupported(
                    f"The latent sites {family!r} each belong to one resampled unit, so each copy "
                    "of a unit needs its own. Make them one site with an entry for each group, and "
                    "pick from it with integer labels from data, as in effect[group]."
                )

    def _lookups(self, name: str, length: int) -> Iterator[Lookup]:
        model, entries = self.model, self.model.sites.latent[name].indexed_by
        if entries is not None and not model.traced:
            entries = frozenset(k for k, shape in model.inputs.shapes.items() if len(shape) == 1)
        for entry in sorted(entries or ()):
            labels = np.asarray(model.inputs.arrays.get(entry, model.inputs.given[entry]))
            alike = [e for e in self.effects if labels.shape == (e.num_levels,)]
            is_whole = labels.dtype.kind in "biuf" and (model.traced or (labels % 1 == 0).all())
            for parent in [None] if labels.shape == self.inside.shape else alike:
                for first in (0, 1) if is_whole else ():
                    if first <= labels.min() and labels.max() < length + first:
                        yield Lookup(entry, first, parent, labels.astype(int) - first)
                # It may number the labels itself: in their order, or as they appear.
                for sort in () if model.traced else (True, False):
                    levels, distinct = pd.factorize(labels, sort=sort)
                    if len(distinct) == length and levels.min() == 0:
                        yield Lookup(entry, 0, parent, levels)

    def _effect_with(self, levels: np.ndarray, unit_of_level: np.ndarray) -> RandomEffects:
        for effect in self.effects:
            if effect.num_levels == len(unit_of_level) and (effect.level_of_row == levels).all():
                return effect
        self.effects.append(RandomEffects(levels, unit_of_level))
        return self.effects[-1]

    def _owners(self, levels: np.ndarray, length: int) -> np.ndarray:
        unit_of_level = np.full(length, -1)
        unit_of_level[levels[self.inside]] = self.units.of_row[self.inside]
        return unit_of_level

    def _split_levels(self, levels: np.ndarray, unit_of_level: np.ndarray) -> np.ndarray:
        """The levels that the labels give to several units."""
        return np.unique(levels[self.inside & (unit_of_level[levels] != self.units.of_row)])

    def _probes(self, name: str, axis: int, most: int) -> list[int]:
        length = self.model.point[name].shape[axis]
        return list(np.unique(np.linspace(0, length - 1, most).astype(int)))

    def _reached(self, name: str, axis: int, level: int) -> np.ndarray:
        return self.probe.changed_rows(self.probe.moved(name, axis, level))
