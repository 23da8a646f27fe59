"""Find random effects that belong to single units, such as a county's when counties are drawn.

Two copies of such a unit must not share them: each copy is a new unit, with effects of its own.
"""

from dataclasses import dataclass, field

import numpy as np

from bagjax.checks import listing
from bagjax.posteriors.model.binding import Arrays, Terms
from bagjax.posteriors.model.sites import Unsupported
from bagjax.posteriors.model.weighting import Method, Weighting
from bagjax.resample import Units


@dataclass(frozen=True, eq=False)
class Family:
    """Effects that share one set of levels."""

    level_of_row: np.ndarray
    unit_of_level: np.ndarray  #: -1 for a level that no unit uses.
    labels: dict[str, int]  #: Data entries that hold each row's level, and the number of the first.
    latents: dict[str, int] = field(default_factory=dict)  #: And the axis of the levels in each.

    @property
    def num_levels(self) -> int:
        return len(self.unit_of_level)

    def levels_by_unit(self, num_units: int) -> np.ndarray:
        return np.bincount(self.unit_of_level[self.unit_of_level >= 0], minlength=num_units)


def find_families(weighting: Weighting, units: Units) -> list[Family]:
    families: list[Family] = []
    candidates = [
        (name, axis)
        for name, site in weighting.binding.sites.latent.items()
        for axis, length in enumerate(site.shape)
        if length >= max(units.count - 1, 2) and name not in weighting.per_row
    ]
    whole = weighting.binding.terms(weighting.point) if candidates else None
    for name, axis in candidates:
        assert whole is not None
        length = weighting.point[name].shape[axis]
        probes = np.unique(np.linspace(0, length - 1, 6).astype(int))
        reached = {int(k): _rows_reached(weighting, whole, name, axis, k) for k in probes}
        reached = {level: rows for level, rows in reached.items() if rows.any()}
        if not reached or any(len(np.unique(units.of_row[rows])) > 1 for rows in reached.values()):
            _refuse_if_entangled(weighting, units, name, axis)
            continue
        found = _family(weighting, units, name, length, reached)
        if found is None:
            continue
        for family in families:
            if family.num_levels == length and (family.level_of_row == found.level_of_row).all():
                family.labels.update(found.labels)
                family.latents[name] = axis
                break
        else:
            found.latents[name] = axis
            families.append(found)
    return families


def _refuse_if_entangled(weighting: Weighting, units: Units, name: str, axis: int) -> None:
    """Effects that are looked up by unit but move together, as when they must sum to zero."""
    site, inside = weighting.binding.sites.latent[name], units.of_row >= 0
    for entry in site.indexed_by or ():
        labels = weighting.binding.traced[entry]
        if labels.shape == inside.shape:
            levels = len(np.unique(labels[inside]))
            pairs = np.unique(np.stack([labels[inside], units.of_row[inside]]), axis=1).shape[1]
            others = weighting.binding.sites.latent.values()
            # Coefficients that feed the effects are looked up through them, and are no trouble.
            owned = any(
                entry in (o.indexed_by or ()) and levels in o.shape for o in others if o is not site
            )
            if pairs == levels and site.shape[axis] in (levels - 1, levels) and not owned:
                raise entangled([name])


def entangled(names: list[str]) -> Unsupported:
    return Unsupported(
        f"The effects in site {listing(names)} depend on each other, or on data that are not "
        "arguments of the model, so a copy of a cluster cannot be made a new cluster. Give them "
        "independent priors, and pass all their data in data."
    )


def _rows_reached(
    weighting: Weighting, whole: Terms, name: str, axis: int, level: int
) -> np.ndarray:
    """The rows whose terms change when one level of a latent site does."""
    moved: Arrays = {key: value.copy() for key, value in weighting.point.items()}
    np.moveaxis(moved[name], axis, 0)[level] += 0.25
    log_probs = weighting.binding.terms(moved).log_probs
    reached = np.zeros(weighting.rows.count, bool)
    for site, row_axis in weighting.rows.sites.items():
        changed = np.moveaxis(log_probs[site] != whole.log_probs[site], row_axis, 0)
        reached |= changed.reshape(len(reached), -1).any(axis=1)
    return reached


def _family(
    weighting: Weighting, units: Units, name: str, length: int, reached: dict[int, np.ndarray]
) -> Family | None:
    """The labels that pick out this site's levels; None if some level spans several units."""
    binding, inside = weighting.binding, units.of_row >= 0
    for entry in sorted(binding.sites.latent[name].indexed_by or ()):
        labels = binding.traced[entry]
        for first in (0, 1) if labels.shape == inside.shape else ():
            levels = labels.astype(int) - first
            if levels.min() < 0 or levels.max() >= length:
                continue
            if all((levels[rows] == level).all() for level, rows in reached.items()):
                unit_of_level = np.full(length, -1)
                unit_of_level[levels[inside]] = units.of_row[inside]
                if (unit_of_level[levels[inside]] != units.of_row[inside]).any():
                    return None
                return Family(levels, unit_of_level, {entry: first})
    fixed = weighting.method is Method.IN_PLACE
    raise Unsupported(
        f"Latent site {name!r} has an effect for each unit that is resampled, so each copy of a "
        f"unit needs its own, but bagjax cannot relabel them. Index it with integer labels from "
        f"data, as in {name}[group]"
        + (", and pass the number of groups as an argument too." if fixed else ".")
    )
