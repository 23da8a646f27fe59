"""Second `modes` of long chains. Each sends scouts, so that none depends on a trial."""

from dataclasses import dataclass, replace

import numpy as np

from bagjax.core.execute import pick, put
from bagjax.inference.coverage import is_rough
from bagjax.inference.descent import Descent
from bagjax.inference.modes import STAY, Visit, scouted
from bagjax.inference.nuts import sampling
from bagjax.inference.nuts.chains import Chains
from bagjax.inference.nuts.sampling import Sample

_DEPTH, _ACCEPT_RATE, _SETTLING = 6, 0.7, 8
#: Trees of longer steps are cut short, and such steps are refused on a slope.
_MOST_STEP = 0.7


def aim_jumps(
    chains: Chains,
    result: Sample,
    origin: np.ndarray,
    centre: np.ndarray,
    keys: np.ndarray,
    target_ess: int,
) -> np.ndarray:
    """Give a jump to the chains that have two modes, and return them. All began at `origin`."""
    state = pick(chains.state, chains.every_chain)
    copies = replace(chains, keys=keys, state=state, max_depth=_DEPTH, stage="scouting")
    scouts, faults = _Scouts(copies, chains.state.step), sampling.faults(result, target_ess)
    is_sound = ~(faults["divergences"] | faults["tree depth"])
    some = np.s_[:, np.arange(STAY) * result.draws.shape[1] // STAY]
    draws = result.draws[some]
    own = Visit(draws, result.potentials[some], np.zeros_like(draws), is_sound)
    # A chain that is slow may be crossing between modes, and then only a brief stay shows one.
    if len(slow := np.flatnonzero(is_sound & (faults["r_hat"] | faults["low ess"]))):
        put(own, slow, scouts.stay("own", slow, chains.state.position))
    found = scouted(scouts, own, state.mass_matrix, origin, centre)
    chains.state.gradients[:] = state.gradients
    which = np.flatnonzero(found.are_two)
    put((chains.state.position, chains.jump), which, pick(found[1:], which))
    return which


@dataclass(frozen=True)
class _Scouts:
    chains: Chains
    step: np.ndarray

    def travel(self, _: str, which: np.ndarray, places: np.ndarray, leg: int) -> np.ndarray:
        """NUTS only wanders in a heavy tail, so an optimiser goes first, if one is compiled."""
        chains = self.chains
        if leg or not chains.program.density.needs_descent:
            self._place(places)
            return chains.advance(which, _SETTLING, 1, _ACCEPT_RATE).draws[:, 0]
        # As in the warm-up, it stops short of the mode, which may lie far from the draws.
        stop = Descent(limit=40, gain=places.shape[1] / 4, patience=2)
        found, spent = chains.program.descend(
            chains.weights, places, chains.state.mass_matrix, stop, which
        )
        chains.state.gradients[which] += spent
        return found

    def stay(self, _: str, which: np.ndarray, places: np.ndarray) -> Visit:
        self._place(places)
        out = self.chains.advance(which, STAY, STAY, _ACCEPT_RATE, gradients=True)
        is_sound = ~is_rough(out.accept / STAY, out.divergences)
        return Visit(out.draws, out.potentials, out.gradients, is_sound)

    def _place(self, places: np.ndarray) -> None:
        self.chains.state.position[:] = places
        self.chains.state.step[:] = np.minimum(self.step, _MOST_STEP)
