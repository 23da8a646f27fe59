"""One draw from each of many conditional posteriors, whose coordinates fall into nested cells.

Given a model's shared parameters, its groups' effects are independent between units, and within a
unit form a tree, such as classes in a school. Newton's method finds their mode, and the Hessian
there has a Cholesky factor U that is as sparse as the tree. In the coordinates

    ε = U (x - mode)

the density is a standard normal if the model is Gaussian, and a draw of ε is exact. Otherwise it is
drawn by a Metropolis-within-Gibbs chain (Tierney, 1994), which proposes a new ε for every cell of
one tier at once, and accepts each cell's on its own. So its acceptance rate does not fall with the
size of a unit. The shape of ε changes little with the shared parameters, so the chain starts at the
ε of a standard draw, and runs the longer the more it has to change. It finds only the modes that
those draws have.

It is NumPy on the host, as these few steps take less time than compiling them would. Every array's
last axis runs over the conditional posteriors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

#: Coordinates come in units of a marginal posterior sd. These are a step for differences of the
#: gradient, and the least curvature that is believed.
_NUDGE, _LEAST_CURVATURE = 1e-3, 0.04
_MOST_NEWTON_STEPS, _MOST_RETREATS, _MOST_SWEEPS = 30, 12, 100
#: In nats: how nearly a quadratic must predict a Newton step's gain, and the density of a draw.
_NEAR_MODE, _EXACT = 0.1, 1e-4
#: Sweeps for a density that is nearly normal, and more for each sd by which it is not.
_FEWEST_SWEEPS, _SWEEPS_FOR_AN_SD = 3, 10
#: The share of a cell's chains that may have stood still for the later half of the sweeps.
_MOST_STUCK = 0.15
#: Bounds on the examples of ε, which may come from a fit that failed.
_LEAST_SCALE, _FARTHEST = 0.3, 30
#: As so many chains, the weight of a standard normal in fitting a proposal.
_PRIOR_CHAINS = 10


class Tier(NamedTuple):
    """Cells that are independent given those of the later tiers, in which they lie."""

    #: (cell, place). Cells that have fewer than the most are filled up with -1.
    coordinates: np.ndarray
    of_term: np.ndarray  #: The cell whose coordinates each term of the potential depends on, or -1.
    parents: np.ndarray  #: Each cell's in the next tier. In the last, its own number.


class Potentials(NamedTuple):
    """Functions of positions shaped (coordinate, posterior)."""

    terms: Callable[[np.ndarray], np.ndarray]  #: They sum to minus the log density.
    terms_and_gradient: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class _Expansion(NamedTuple):
    """The potential to second order about a position: |U (x - position) - pulls|^2 / 2."""

    position: np.ndarray
    terms: np.ndarray
    factor: list[np.ndarray]  #: Each tier's rows of U: (cell, place, column, posterior).
    pulls: list[np.ndarray]


@dataclass(frozen=True, eq=False)
class Tree:
    tiers: Sequence[Tier]  #: The innermost first.
    dimension: int

    def draw(
        self,
        potentials: Potentials,
        count: int,
        rng: np.random.Generator,
        examples: Callable[[], list[np.ndarray]],
    ) -> tuple[np.ndarray, bool]:
        """Positions, and whether their chains have forgotten their starts.

        `examples` gives `noise_at` for many exact draws of like posteriors.
        """
        with np.errstate(all="ignore"):
            noise = [rng.standard_normal((*t.coordinates.shape, count)) for t in self.tiers]
            for each, tier in zip(noise, self.tiers, strict=True):
                each[tier.coordinates < 0] = 0
            origin = np.zeros((self.dimension, count))
            first = self._expand(potentials, origin, *potentials.terms_and_gradient(origin))
            position = self._solve(first.factor, [*map(np.add, first.pulls, noise)])
            rise = self._by_unit(potentials.terms_and_gradient(position)[0] - first.terms)
            misfit = rise + self._half_squares(first.pulls) - self._half_squares(noise)
            if (np.abs(misfit) < _EXACT * (self._unit_sizes + 1)).all():
                return position, True
            mode, factor = self._mode(potentials, first)

            known = examples()
            centres = [each.mean(2, keepdims=True) for each in known]
            scales = [each.std(2, keepdims=True).clip(_LEAST_SCALE) for each in known]
            chosen = rng.permutation(known[0].shape[2])[:count]
            noise = [
                (k[..., chosen] - c) / s for k, c, s in zip(known, centres, scales, strict=True)
            ]

            def position_at(noise: list[np.ndarray]) -> np.ndarray:
                parts = zip(centres, scales, noise, strict=True)
                return mode + self._solve(factor, [c + s * each for c, s, each in parts])

            settled = self._correct(lambda noise: potentials.terms(position_at(noise)), noise, rng)
            return position_at(noise), settled

    def noise_at(self, potentials: Potentials, position: np.ndarray) -> list[np.ndarray]:
        """The ε of some positions, for each tier."""
        with np.errstate(all="ignore"):
            origin = np.zeros_like(position)
            first = self._expand(potentials, origin, *potentials.terms_and_gradient(origin))
            mode, factor = self._mode(potentials, first)
            found, known = [], np.zeros((len(self.tiers[-1].parents), 0, position.shape[1]))
            for tier, rows in reversed(list(zip(self.tiers, factor, strict=True))):
                own = (position - mode)[tier.coordinates] * (tier.coordinates >= 0)[..., None]
                known = np.concatenate([own, known[tier.parents]], 1)
                upper = np.triu(np.ones(rows.shape[1:3]))
                found.append(np.einsum("pq,cpqd,cqd->cpd", upper, rows, known))
        return [np.nan_to_num(each).clip(-_FARTHEST, _FARTHEST) for each in found[::-1]]

    def are_independent(self, potentials: Potentials, count: int) -> bool:
        """Whether moving some cells leaves alone all the terms that are not said to be theirs."""
        rng, origin = np.random.default_rng(0), np.zeros((self.dimension, count))
        before = potentials.terms_and_gradient(origin)[0]
        for tier in self.tiers:
            moves = rng.random((len(tier.coordinates) + 1, count)) < 0.5
            moves[-1] = False
            after = potentials.terms_and_gradient(self._placed([tier], [0.1 * moves[:-1, None]]))[0]
            if not (np.isclose(before, after, 1e-9, 1e-11, True) | moves[tier.of_term]).all():
                return False
        return True

    def _mode(self, potentials: Potentials, at: _Expansion) -> tuple[np.ndarray, list[np.ndarray]]:
        """With U near there."""
        for _ in range(_MOST_NEWTON_STEPS):
            step, expected = self._solve(at.factor, at.pulls), self._half_squares(at.pulls)
            lengths = np.ones_like(expected)
            for _ in range(_MOST_RETREATS):
                moved = at.position + step * lengths[self._unit_of_coordinate]
                terms, gradient = potentials.terms_and_gradient(moved)
                gain = self._by_unit(at.terms - terms)
                if not (worse := ~(gain >= -_EXACT) & np.isfinite(expected)).any():
                    break
                lengths[worse] /= 3
            # At a kink no step gains what was expected, and none gains much.
            error = np.minimum(np.abs(gain - expected), gain / lengths**0.5)
            if not (error > _NEAR_MODE * self._unit_sizes**0.5).any():
                break
            at = self._expand(potentials, moved, terms, gradient)
        return moved, at.factor

    def _expand(
        self, potentials: Potentials, position: np.ndarray, terms: np.ndarray, gradient: np.ndarray
    ) -> _Expansion:
        """A cell's columns are its own places, then its ancestors', and then the gradient. It has
        one ancestor in each tier, so one place of all a tier's cells can be nudged at once."""

        def by_cell(values: np.ndarray, tier: Tier) -> np.ndarray:
            return values[tier.coordinates] * (tier.coordinates >= 0)[..., None]

        columns: list[list[np.ndarray]] = [[] for _ in self.tiers]
        for number, tier in enumerate(self.tiers):
            for place in tier.coordinates.T:
                nudged = position.copy()
                nudged[place[place >= 0]] += _NUDGE
                change = (potentials.terms_and_gradient(nudged)[1] - gradient) / _NUDGE
                for found, inner in zip(columns[: number + 1], self.tiers, strict=False):
                    found.append(by_cell(change, inner))
        rows, from_children = [], None
        for number, tier in enumerate(self.tiers):
            strip = np.stack([*columns[number], by_cell(gradient, tier)], 2)
            size = strip.shape[1]
            if from_children is not None:
                strip -= from_children[:, :size]
            rows.append(_cholesky_rows(strip))
            if number + 1 < len(self.tiers):
                rest = rows[-1][:, :, size:]
                complement = np.einsum("cpid,cpjd->cijd", rest[:, :, :-1], rest)
                if from_children is not None:
                    complement += from_children[:, size:, size:]
                from_children = _summed(self._into_parents[number], complement)
        factor, pulls = [each[:, :, :-1] for each in rows], [-each[:, :, -1] for each in rows]
        return _Expansion(position, terms, factor, pulls)

    def _solve(self, factor: list[np.ndarray], right: list[np.ndarray]) -> np.ndarray:
        """U^-1 times the tiers' vectors, as a position."""
        found, known = [], right[-1][:, :0]
        for tier, rows, own in reversed(list(zip(self.tiers, factor, right, strict=True))):
            known = np.concatenate([own, known[tier.parents]], 1)
            for place in reversed(range(own.shape[1])):
                for later in range(place + 1, known.shape[1]):
                    known[:, place] -= rows[:, place, later] * known[:, later]
                known[:, place] /= rows[:, place, place]
            found.append(known[:, : own.shape[1]])
        return self._placed(self.tiers, found[::-1])

    def _correct(
        self,
        terms_at: Callable[[list[np.ndarray]], np.ndarray],
        noise: list[np.ndarray],
        rng: np.random.Generator,
    ) -> bool:
        """Update the noise in place. The farther its chains have come from a standard normal,
        the longer they run, as a skewed density's far tail is the last part to fill."""
        terms = terms_at(noise)
        last_moves = [np.zeros_like(each[:, 0], int) for each in noise]
        for sweep in range(1, _MOST_SWEEPS + 1):
            for number, tier in enumerate(self.tiers):
                old = noise[number]
                new, log_ratio = _proposal(old, tier.coordinates >= 0, rng)
                proposed = terms_at([new if each is old else each for each in noise])
                sums = (_summed(self._into_cells[number], each) for each in (terms, proposed))
                before, after = (np.nan_to_num(each, nan=np.inf, posinf=np.inf) for each in sums)
                stay = rng.standard_exponential(before.shape) < after - before - log_ratio
                noise[number] = np.where(stay[:, None], old, new)
                terms = np.where(stay[tier.of_term], terms, proposed)
                last_moves[number][~stay] = sweep
            stuck = max((each <= sweep // 2).mean(1).max() for each in last_moves)
            needed = _FEWEST_SWEEPS + _SWEEPS_FOR_AN_SD * max(map(_departure, noise))
            if sweep >= round(needed) and stuck <= _MOST_STUCK:
                return True
        return False

    def _placed(self, tiers: Sequence[Tier], values: list[np.ndarray]) -> np.ndarray:
        position = np.zeros((self.dimension + 1, values[0].shape[-1]))
        for tier, each in zip(tiers, values, strict=True):
            position[tier.coordinates] = each
        return position[:-1]

    def _by_unit(self, terms: np.ndarray) -> np.ndarray:
        return _summed(self._into_cells[-1], terms)

    def _half_squares(self, vectors: list[np.ndarray]) -> np.ndarray:
        """Summed over each unit."""
        total = np.zeros(())
        for into_parents, each in zip(self._into_parents, vectors, strict=True):
            total = _summed(into_parents, total + np.square(each).sum(1) / 2)
        return total

    @cached_property
    def _into_cells(self) -> list[sparse.csr_array]:
        return [_adding(tier.of_term, len(tier.parents)) for tier in self.tiers]

    @cached_property
    def _into_parents(self) -> list[sparse.csr_array]:
        pairs = zip(self.tiers, [*self.tiers[1:], self.tiers[-1]], strict=True)
        return [_adding(tier.parents, len(outer.parents)) for tier, outer in pairs]

    @cached_property
    def _unit_of_coordinate(self) -> np.ndarray:
        found, units = [], self.tiers[-1].parents
        for tier in reversed(self.tiers):
            units = units[tier.parents]
            found.append(units[:, None, None])
        return self._placed(self.tiers, found[::-1])[:, 0].astype(int)

    @cached_property
    def _unit_sizes(self) -> np.ndarray:
        return np.bincount(self._unit_of_coordinate, minlength=len(self.tiers[-1].parents))[:, None]


def _cholesky_rows(strip: np.ndarray) -> np.ndarray:
    """In place. Where the density is not log-concave, any positive curvature will do."""
    size = strip.shape[1]
    for place in range(size):
        row = strip[:, place]
        pivot = abs(row[:, place])
        row[:, place] = pivot.clip(_LEAST_CURVATURE)
        row /= np.sqrt(row[:, place, None])
        outer = row[:, place + 1 : size, None] * row[:, None]
        strip[:, place + 1 :] -= outer
    return strip


def _departure(noise: np.ndarray) -> float:
    """Of any coordinate's chains from a mean of 0 or an sd of 1, beyond chance, and at most 3."""
    largest = max(np.abs(noise.mean(2)).max(), noise.std(2).max() - 1)
    chance = np.sqrt(2 * np.log(1 + noise[..., 0].size) / noise.shape[2])
    return float(np.clip(largest - 0.8 * chance, 0, 3))


def _proposal(
    old: np.ndarray, is_real: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A multivariate t for each cell, and the log of its density at `old` over that at the draw.

    It is fitted to the cell's other chains, whose posteriors have much the same shape in ε.
    """
    others, squares = old.shape[2] - 1 + _PRIOR_CHAINS, np.square(old)
    centre = (old.sum(2, keepdims=True) - old) / others
    scale = np.sqrt((squares.sum(2, keepdims=True) - squares + _PRIOR_CHAINS) / others - centre**2)
    freedom = 4 + 2 * old.shape[1]
    spread = np.sqrt(freedom / rng.chisquare(freedom, old[:, :1].shape))
    new = rng.standard_normal(old.shape) * spread * is_real[..., None]
    before, after = (freedom + np.square(each).sum(1) for each in ((old - centre) / scale, new))
    power = (freedom + is_real.sum(1, keepdims=True)) / 2
    return centre + scale * new, power * np.log(after / before)


def _adding(into: np.ndarray, count: int) -> sparse.csr_array:
    """The matrix that adds each row of an array into another's, but for those marked -1."""
    kept = np.flatnonzero(into >= 0)
    return sparse.csr_array((np.ones(len(kept)), (into[kept], kept)), (count, len(into)))


def _summed(adding: sparse.csr_array, values: np.ndarray) -> np.ndarray:
    return (adding @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])
