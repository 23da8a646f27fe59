"""Distant rearrangements that are worth a fit, by Fitch's parsimony.

Good trees often lie on islands that no chain of good interchanges joins, since moving a subtree
across several branches loses support on the way. Parsimony scores every such move for about the
price of one likelihood.
"""

import heapq
from collections.abc import Iterator
from functools import cache, reduce
from operator import and_, or_

import numpy as np

from bagjax.posteriors.trees import topology
from bagjax.posteriors.trees.topology import Topology

#: For each state, an integer with a bit for each site at which it is possible.
States = list[int]
#: The splits that a move takes away and adds, in pairs, each as one of its sides.
Swaps = tuple[tuple[int, int], ...]


class Parsimony:
    def __init__(self, patterns: np.ndarray, weights: np.ndarray, num_states: int) -> None:
        bits = 1 << np.arange(num_states)
        # A site tells trees apart only if two states each occur twice.
        telling = ((patterns[..., None] == bits).sum(0) > 1).sum(1) > 1
        sites = patterns[:, telling].repeat(weights[telling].astype(int), axis=1)
        self.num_sites = sites.shape[1]
        self.tips = [
            [int.from_bytes(np.packbits(row & bit > 0).tobytes()) for bit in bits] for row in sites
        ]
        self.all_sites = reduce(or_, self.tips[0])

    def regrafts(self, tree: Topology, most: int) -> list[tuple[int, Topology]]:
        """The best trees that move one subtree past two or more branches, and their extra steps."""
        everyone, nodes = 2 ** len(self.tips) - 1, topology.nodes(tree)
        parts = {}  # The two halves of each side of each branch.
        for clade, pair in zip(
            nodes[len(self.tips) - 1 :], topology.children(tree).tolist(), strict=True
        ):
            first, second = parts[clade] = nodes[pair[0]], nodes[pair[1]]
            parts[everyone ^ first] = second, everyone ^ clade
            parts[everyone ^ second] = first, everyone ^ clade

        @cache
        def states(side: int) -> States:
            if side not in parts:
                return self.tips[side.bit_length() - 1]
            return self._joined(*map(states, parts[side]))

        def cost(moved: int, behind: States, ahead: int) -> int:
            fitting = map(and_, self._joined(behind, states(ahead)), states(moved))
            return -reduce(or_, fitting).bit_count()

        def walk(
            moved: int, behind: States, ahead: int, swaps: Swaps
        ) -> Iterator[tuple[int, Swaps]]:
            for onward, aside in (parts[ahead], parts[ahead][::-1]) if ahead in parts else ():
                passed, more = (
                    self._joined(behind, states(aside)),
                    (*swaps, (ahead, onward | moved)),
                )
                if swaps:
                    yield cost(moved, passed, onward), more
                yield from walk(moved, passed, onward, more)

        def moves() -> Iterator[tuple[int, Swaps]]:
            for rest, (one, other) in parts.items():
                now = cost(everyone ^ rest, states(one), other)
                for behind, ahead in ((one, other), (other, one)):
                    for steps, swaps in walk(everyone ^ rest, states(behind), ahead, ()):
                        yield steps - now, swaps

        def after(swaps: Swaps) -> Topology:
            gone, new = (
                {everyone ^ side if side & 1 else side for side in each}
                for each in zip(*swaps, strict=True)
            )
            return tree - gone | new

        return [(steps, after(swaps)) for steps, swaps in heapq.nsmallest(most, moves())]

    def _joined(self, one: States, other: States) -> States:
        shared = list(map(and_, one, other))
        neither = self.all_sites ^ reduce(or_, shared)
        return [both | (a | b) & neither for both, a, b in zip(shared, one, other, strict=True)]
