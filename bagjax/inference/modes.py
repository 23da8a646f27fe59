"""A replicate's second mode, which its counts can raise above the one that its chain starts in.

No check of one chain can see that, so scouts look. They start far out along the line that the
counts have pulled the chain on, and at the standard draw, in case it has left that mode. Nearly all
are soon back, and stop. One that settles elsewhere, at a density that matters, gives a displacement
J between the modes. The chain then runs again, and between its moves proposes to jump by J or -J.
That proposal is symmetric, so Metropolis's rule weighs the two modes rightly, across any barrier.

The method is bagjax's own. It finds one other mode at most, and none off the scouts' line.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from bagjax.core.execute import pick, put
from bagjax.inference.coverage import is_far
from bagjax.inference.mass_matrix import MassMatrix

#: How far out scouts start, in standard sds. A distant mode pulls too weakly to show its side.
DISTANCES = (8, 25, 80, -25, -80)
#: The legs of a scout's journey, after each of which it may be back; and its draws on arrival.
_LEGS, STAY = 2, 32
#: A mode with a mean potential so much higher holds under 1% of the mass, if it is as wide.
_NEGLIGIBLE = 5.0
#: Chains whose means differ by this much of the sum of their sds are in different modes.
_APART = 1.5


class Visit(NamedTuple):
    """Draws of some chains, from wherever they have settled."""

    draws: np.ndarray
    potentials: np.ndarray
    gradients: np.ndarray  #: Whitened. Only a scout's are read.
    is_sound: np.ndarray


class Scouts(Protocol):
    """A sampler's way to move the chains `which`, from their rows of `places`. A `name` is given
    once, and is the same whichever other chains there are."""

    def travel(self, name: str, which: np.ndarray, places: np.ndarray, leg: int) -> np.ndarray:
        """Where they are after a leg downhill, by moves that suit a posterior's far tails."""

    def stay(self, name: str, which: np.ndarray, places: np.ndarray) -> Visit:
        """`STAY` draws."""


class Modes(NamedTuple):
    #: How much higher the other mode's mean potential is. Infinite if there is none.
    handicap: np.ndarray
    position: np.ndarray  #: In the denser of the two.
    jump: np.ndarray  #: Whitened.

    @property
    def are_two(self) -> np.ndarray:
        return self.handicap < _NEGLIGIBLE


def may_change_places(handicaps: np.ndarray) -> bool:
    """Whether a second mode matters in these replicates, or would in one like them of hundreds."""
    if len(found := handicaps[np.isfinite(handicaps)]) < 4:
        return bool((found < _NEGLIGIBLE).any())
    lower, middle, upper = np.quantile(found, [0.16, 0.5, 0.84])
    return bool(min(found.min(), middle - 1.5 * (upper - lower)) < _NEGLIGIBLE)


@np.errstate(all="ignore")
def scouted(
    scouts: Scouts, own: Visit, mass_matrix: MassMatrix, origin: np.ndarray, centre: np.ndarray
) -> Modes:
    """Of chains that began at `origin` and made the draws `own`. `centre` is the standard mean of
    the global coordinates.

    Only sound chains are judged, as a flat direction would look like many modes.
    """
    size, last = len(centre), own.draws[:, -1]
    # From quartiles, which describe one mode even if the chain has strayed into the other.
    lower, mean, upper = np.quantile(own.draws, [0.25, 0.5, 0.75], axis=1)
    sd, here = (upper - lower) / 1.35, own.potentials.mean(1)
    pull = np.zeros_like(own.draws[:, :1])
    pull[..., :size] = (mean[:, None, :size] - centre) @ np.linalg.inv(mass_matrix.dense).mT
    way = mass_matrix.unwhiten(pull / np.linalg.norm(pull, axis=2, keepdims=True))[:, 0]
    starts = [origin, *(last + each * way for each in DISTANCES)]

    # A chain that crosses often by itself is apart from no scout. Any displacement is valid.
    order = np.argsort(mass_matrix.whiten(own.draws) @ pull.mT, axis=1)
    tail = order.shape[1] // 16
    low, high = np.take_along_axis(own.draws, order[:, [tail, -tail - 1]], 1).swapaxes(0, 1)
    found = Modes(np.full(len(mean), np.inf), last.copy(), high - low)

    for which, visit in _arrivals(scouts, starts, own.is_sound, mean[:, :size], sd[:, :size]):
        gap, handicap = visit.draws.mean(1) - mean[which], visit.potentials.mean(1) - here[which]
        apart = np.abs(gap) > _APART * (sd[which] + visit.draws.std(1))
        better = visit.is_sound & apart[:, :size].any(1) & (handicap < found.handicap[which])
        if better.any():
            better &= ~is_far(pick(mass_matrix, which), visit.draws, visit.gradients)
        # The noise in thousands of effects' means would have every jump refused.
        gap[:, size:] *= apart[:, size:]
        denser = np.where(handicap[:, None] < 0, visit.draws[:, -1], last[which])
        put(found, which[better], pick(Modes(handicap, denser, gap), better))
    return found._replace(jump=mass_matrix.whiten(found.jump[:, None])[:, 0])


def _arrivals(
    scouts: Scouts, starts: list[np.ndarray], sent: np.ndarray, mean: np.ndarray, sd: np.ndarray
) -> Iterator[tuple[np.ndarray, Visit]]:
    """From each start, the scouts that are not back near their chain's mean, and their draws."""

    def still_away(which: np.ndarray) -> np.ndarray:
        near = np.abs(places[:, : mean.shape[1]] - mean) < 2 * _APART * sd
        return which[~near[which].all(1)]

    for number, start in enumerate(starts):
        places = start.copy()
        which = still_away(np.flatnonzero(sent))
        for leg in range(_LEGS):
            if len(which):
                places[which] = scouts.travel(f"scout {number} {leg}", which, places, leg)
                which = still_away(which)
        if len(which):
            yield which, scouts.stay(f"scout {number}", which, places)


def in_main_mode(whitened: np.ndarray, jump: np.ndarray) -> np.ndarray:
    """For each chain, the numbers of its draws in the mode that has most, repeated to as many as
    it has in all. Without a jump they are simply all."""
    along = (whitened @ jump[..., None])[..., 0]
    middle = np.quantile(along, 0.5, axis=1, keepdims=True, method="lower")
    inside = ~(np.abs(along - middle) > np.square(jump).sum(1, keepdims=True) / 2)
    return np.stack([np.resize(np.flatnonzero(each), len(each)) for each in inside])
