"""How each unit pulls on the standard posterior: the infinitesimal jackknife.

Giving unit n a little more weight moves the mean of g by Cov(l, g), where l is its log likelihood.
That is the slope of l along Cov(parameters, g), which has far less Monte Carlo error. Differences
give it from the program that has already checked the model, so nothing more is compiled.
"""

from typing import NamedTuple

import numpy as np

from bagjax.posteriors.model.binding import Arrays
from bagjax.posteriors.model.density import Density
from bagjax.posteriors.model.effects import Family

_MOST_QUANTITIES, _MOST_VALUES = 256, 2**26
#: In posterior sds.
_STEP = 0.01
_MOST_RUNS, _LEAST_CURVATURE = 1000, 0.7


class Influence(NamedTuple):
    """With a leading axis over units. Quantities are in units of their posterior sds."""

    terms: np.ndarray  #: The log likelihood.
    slopes: np.ndarray  #: (unit, quantity)
    leverages: np.ndarray  #: Its share of each quantity's posterior precision.
    #: By quantity, with the prior's. It would be 1 for a normal posterior and endless draws.
    curvature: np.ndarray


def affordable(sizes: dict[str, int], num_units: int) -> list[str]:
    """The sites, smallest first, whose influences cost little beside a fit."""
    names = sorted(sizes, key=sizes.__getitem__)
    totals = np.cumsum([sizes[name] for name in names])
    fitting = names[: int(np.sum(totals <= min(_MOST_QUANTITIES, _MOST_VALUES // num_units)))]
    return [name for name in sizes if name in fitting]


def standardised(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Columns with mean 0 and sd 1, and their sds. A constant has 0 for all."""
    centred = values - values.mean(0, dtype=float)
    sd = centred.std(0)
    sd[
        ~(sd > max(1e-12, 4 * np.finfo(np.result_type(values, np.float32)).eps) * np.abs(values[0]))
    ] = 0
    return np.where(sd > 0, centred, 0) / np.where(sd > 0, sd, 1), sd


def influence(
    density: Density, families: list[Family], draws: np.ndarray, quantities: np.ndarray
) -> Influence:
    """From unconstrained draws, and standardised quantities at each; both (draw, column)."""
    centre = draws.mean(0, dtype=float)
    steps = _STEP * quantities.T @ (draws - centre) / len(draws)
    # A unit's likelihood has its own effects integrated out. By Fisher's identity its slope is that
    # of the joint density, averaged over draws. Moving the effects too only lessens the noise.
    count = np.clip(_MOST_RUNS // (2 * len(steps) + 1), 4, 64)
    points = (
        draws[:: max(len(draws) // count, 1)].astype(float) if density.own_latents else centre[None]
    )

    def at(position: np.ndarray) -> np.ndarray:
        return _by_unit(density, families, density.unflatten(position))

    terms, (up, down) = 0.0, np.zeros((2, len(steps), density.units.count + 1))
    with np.errstate(invalid="ignore"):
        for point in points:
            terms += at(point)
            for number, step in enumerate(steps):
                up[number] += at(point + step)
                down[number] += at(point - step)
        scale = len(points) * _STEP
        slopes, bends = (up - down).T / (2 * scale), (2 * terms - up - down).T / (scale * _STEP)
        curvature = bends.sum(0).clip(_LEAST_CURVATURE)
        return Influence(
            np.asarray(terms)[1:] / len(points), slopes[1:], bends[1:] / curvature, curvature
        )


def _by_unit(density: Density, families: list[Family], point: Arrays) -> np.ndarray:
    """The log density that belongs to no unit, and then each unit's."""
    weighting, units = density.weighting, density.units
    terms = weighting.binding.terms(point)
    parts = [(terms.log_probs[k], axis, units.of_row) for k, axis in weighting.rows.sites.items()]
    own = [(weighting.per_row, units.of_row), *((f.latents, f.unit_of_level) for f in families)]
    parts += [(terms.entries[k], axis, of) for sites, of in own for k, axis in sites.items()]
    total = np.zeros(units.count + 1)
    for values, axis, unit in parts:
        if values.shape[axis : axis + 1] == unit.shape:
            sums = np.moveaxis(values, axis, 0).reshape(len(unit), -1).sum(1)
            total += np.bincount(unit + 1, sums, len(total))
    total[0] = sum(each.sum() for each in terms.log_probs.values()) - total[1:].sum()
    return total
