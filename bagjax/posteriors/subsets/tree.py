"""Every subset, by splitting on each term in turn: leave it out, or take a Schur complement.

The matrices shrink as the models double, so a model costs a dozen multiplications. The first terms
split the tree into blocks that fit in a core's cache. Only a block's sums leave it, so memory does
not grow with the number of models. The same code runs in NumPy where compiling would take longer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from bagjax import runtime
from bagjax.posteriors.subsets.found import Found, systematic
from bagjax.posteriors.subsets.gram import Partial, Problem
from bagjax.posteriors.subsets.priors import CoefficientPrior
from bagjax.posteriors.subsets.space import Space

#: The terms within a block, and the last of those, whose weights are found again to draw models.
_BLOCK_TERMS, _LEAF_TERMS = 13, 6
_MOST_WITHOUT_COMPILING = 15
_MOST_VALUES = 2**23


class Subsets(NamedTuple):
    """What the prior needs to know of subsets of some terms."""

    log_odds: Any
    size: Any
    has: Any  #: A bit for each term.
    needs: Any

    @classmethod
    def of(cls, space: Space, terms: range) -> "Subsets":
        """All of them, numbered so that the first term is the lowest bit."""
        found = cls(np.zeros(1), *np.zeros((3, 1), np.int32))
        for term in terms:
            needs = int(np.sum(1 << np.flatnonzero(space.requires[term])))
            including = found.joined(cls(float(space.log_odds[term]), 1, 1 << term, needs))
            found = cls(*map(np.concatenate, zip(found, including, strict=True)))
        return found

    def joined(self, other: "Subsets") -> "Subsets":
        sums = self.log_odds + other.log_odds, self.size + other.size
        return Subsets(*sums, self.has | other.has, self.needs | other.needs)

    def log_prior(self, by_size: Any) -> Any:
        xp = self.log_odds.__array_namespace__()
        return xp.where(self.needs & ~self.has, -np.inf, self.log_odds + by_size[self.size])


@dataclass(frozen=True, eq=False)
class Tree:
    space: Space
    prior: CoefficientPrior

    @staticmethod
    def work(space: Space) -> float:
        """Arithmetic for one replicate, in the units of `Listed.work`."""
        widths = np.array(space.widths, float)
        sides = np.cumsum(widths[::-1])[::-1] + 1
        values = 2.0 ** np.arange(len(widths)) * sides**2
        outer = max(len(widths) - _BLOCK_TERMS, 0)
        if len(widths) > 28 or values[: outer + 1].max(initial=0) > _MOST_VALUES:
            return np.inf
        return float(values @ widths + 10 * 2 ** len(widths))

    def capacity(self, device: Any) -> int:
        return 1 if self._compiles else max(2**16 >> max(self.space.num_terms, 11), 1)

    def explore(self, problem: Problem, places: np.ndarray, device: Any) -> Found:
        """`places` are the shares of each replicate's mass at which to draw models."""
        space, (first, leaves) = self.space, self._edges
        blocks = Subsets.of(space, range(first))
        early, late = (
            Subsets.of(space, range(*ends)) for ends in ((first, leaves), (leaves, space.num_terms))
        )
        cut = sum(space.widths[:first])
        roots = _branch(problem.root, space.widths[:first], problem.offsets[:cut], self.prior)
        inner = Problem(roots, problem.offsets[cut:], problem.constants)
        top, by_early, by_late, by_size = self._sums(inner, blocks, early, late, device)

        peak = top.max(0)
        weights = np.exp(top - peak)
        total = (weights * by_late.sum(-1)).sum(0)
        weights = (weights / total)[..., None]
        masses = np.moveaxis(weights * by_early, 0, 1)  # (replicate, block, early subset)
        parts = masses.sum(2), masses.sum(1), (weights * by_late).sum(0)
        inclusion = sum(
            (part[..., None] * self._bits(each.has)).sum(1)
            for part, each in zip(parts, (blocks, early, late), strict=True)
        )
        sizes = np.zeros((len(total), space.num_terms + 1))
        for size in range(first + 1):
            sizes[:, size : size + by_size.shape[-1]] += (weights * by_size)[
                blocks.size == size
            ].sum(0)

        cells, within = systematic(masses.reshape(len(total), -1), places)
        block, row = np.divmod(cells, len(early.size))
        stems = _pick(blocks, block).joined(_pick(early, row))
        leaf = self._draw_leaves(inner, block, stems, late, within)
        return Found(
            np.asarray(inclusion),
            sizes,
            self._bits(stems.has | late.has[leaf]),
            peak + np.log(total),
        )

    @property
    def _compiles(self) -> bool:
        return self.space.num_terms > _MOST_WITHOUT_COMPILING

    @property
    def _edges(self) -> tuple[int, int]:
        """The first term of a block, and of its leaves."""
        count = self.space.num_terms
        return (count - _BLOCK_TERMS) * self._compiles, max(count - _LEAF_TERMS, 0)

    def _bits(self, has: np.ndarray) -> np.ndarray:
        return (has[..., None] >> np.arange(self.space.num_terms)) & 1 > 0

    def _sums(
        self, inner: Problem, blocks: Subsets, early: Subsets, late: Subsets, device: Any
    ) -> Any:
        """The results of `_block`, with a leading axis over blocks."""
        static: Any = self.space.widths[self._edges[0] :], type(self.prior)
        shared: Any = inner.offsets, inner.constants, early, late, self.space.by_size
        if not self._compiles:
            block: Any = partial(_block, *(static + shared))
            return [each[None] for each in block((inner.root, blocks))]
        roots = Partial(*(np.moveaxis(each, -1, 0)[..., None] for each in inner.root))
        width = None if device.platform == "cpu" else min(len(blocks.size), 2048)

        def every_block(shared: Any, each: Any) -> Any:
            return lax.map(partial(_block, *static, *shared), each, batch_size=width)

        return runtime.call((_block, static), every_block, device, shared, (roots, blocks))

    def _draw_leaves(
        self, inner: Problem, block: np.ndarray, stems: Subsets, late: Subsets, within: np.ndarray
    ) -> np.ndarray:
        """For each drawn subset of the earlier terms, one of the last terms."""
        (first, leaves), widths = self._edges, self.space.widths
        lanes = np.arange(len(block))[:, None]
        state, offsets = Partial(*(each[..., lanes, block] for each in inner.root)), inner.offsets
        for term in range(first, leaves):
            options = (
                state.including(offsets[: widths[term]], self.prior),
                state.excluding(widths[term]),
            )
            state = Partial(*map(partial(np.where, stems.has >> term & 1), *options))
            offsets = offsets[widths[term] :]
        scores = _branch(state, widths[leaves:], offsets, self.prior).score(
            inner.constants, self.prior
        )
        prior = stems.joined(_pick(late, np.s_[:, None, None])).log_prior(self.space.by_size)
        scores = np.moveaxis(scores.reshape(len(block), -1, block.shape[1]), 1, 0) + prior
        ends = np.cumsum(np.exp(scores - scores.max(0)), axis=0)
        return (ends <= within * ends[-1]).sum(0)


def _pick(subsets: Subsets, which: Any) -> Subsets:
    return Subsets(*(each[which] for each in subsets))


def _branch(state: Partial, widths: Sequence[int], offsets: Any, prior: Any) -> Partial:
    """Each model without and with each term. A later term is a higher bit of a model's number."""
    xp = state.cost.__array_namespace__()
    for width in widths:
        halves = zip(state.excluding(width), state.including(offsets[:width], prior), strict=True)
        state, offsets = Partial(*(xp.concat(pair, axis=-1) for pair in halves)), offsets[width:]
    return state


def _block(
    widths: tuple[int, ...],
    prior: Any,
    offsets: Any,
    constants: Any,
    early: Subsets,
    late: Subsets,
    by_size: Any,
    block: tuple[Partial, Subsets],
) -> tuple[Any, ...]:
    """The largest log weight; and the weights over it, summed by early and late subset and size."""
    root, stem = block
    xp = root.cost.__array_namespace__()
    scores = _branch(root, widths, offsets, prior).score(constants, prior)
    scores = scores.reshape(-1, len(late.size), len(early.size))
    scores = scores + stem.joined(early).joined(_pick(late, np.s_[:, None])).log_prior(by_size)
    top = scores.max((1, 2)).clip(-1e300)
    weights = xp.exp(scores - top[:, None, None])

    def one_hot(sizes: Any, count: int) -> Any:
        return (sizes[..., None] == np.arange(count)).astype(float)

    late_sizes = len(late.size).bit_length()
    by_late_size = one_hot(late.size, late_sizes).T @ weights
    totals = one_hot(np.arange(late_sizes)[:, None] + early.size, len(widths) + 1)
    sizes = (by_late_size[..., None] * totals).sum((1, 2))
    return top, by_late_size.sum(1), weights.sum(2), sizes
