"""Enumeration of all subsets, by splitting on each term: leave it out, or take a Schur complement.

Models share the eliminations of their common first terms, as in the regression tree of Furnival and
Wilson (1974), but nothing is pruned. At depth d there are 2^d matrices of side p - d + 1, so all
2^p models cost about a dozen multiplications each. Time still doubles with each term; 28 is the
limit. The first terms split the tree into blocks that fit in a core's cache. Only a block's sums
leave it, so memory does not grow with the number of models.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from bagjax._compat import fastmath, runtime
from bagjax.core.execute import pick
from bagjax.selection.gram import Elimination, Schur
from bagjax.selection.priors import Array, CoefficientPrior, Constants, Scorer
from bagjax.selection.space import ModelPosterior, Space, systematic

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

    def log_prior(self, by_size: np.ndarray) -> np.ndarray:
        return np.where(self.needs & ~self.has, -np.inf, self.log_odds + by_size[self.size])


class _BlockSubsets(NamedTuple):
    """The subsets within any block, shaped (late subset, early subset)."""

    log_prior: Array  #: With a leading axis over the size of the block's own subset.
    has: Array
    needs: Array | None  #: None if no term requires another.
    late_sizes: Array  #: (size, late subset): 1 where the subset has that size.
    total_sizes: Array  #: The same from a late size and an early subset, to their joint size.

    @classmethod
    def of(cls, space: Space, early: Subsets, late: Subsets) -> "_BlockSubsets":
        both = early.joined(pick(late, np.s_[:, None]))
        most, most_late = int(both.size.max()), int(late.size.max())
        outside = np.arange(space.num_terms - most + 1)[:, None, None]
        totals = (np.arange(most_late + 1)[:, None] + early.size).ravel()
        return cls(
            both.log_odds + space.by_size[outside + both.size],
            both.has,
            both.needs if space.requires.any() else None,
            np.eye(most_late + 1)[:, late.size],
            np.eye(most + 1)[totals],
        )


@dataclass(frozen=True, eq=False)
class AllSubsets:
    space: Space
    prior: CoefficientPrior

    @staticmethod
    def work(space: Space) -> float:
        """Arithmetic for one replicate, in the units of `SmallSubsets.work`."""
        widths = np.array(space.widths, float)
        sides = np.cumsum(widths[::-1])[::-1] + 1
        values = 2.0 ** np.arange(len(widths)) * sides**2
        outer = max(len(widths) - _BLOCK_TERMS, 0)
        if len(widths) > 28 or values[: outer + 1].max(initial=0) > _MOST_VALUES:
            return np.inf
        return float(values @ widths + 10 * 2 ** len(widths))

    def capacity(self, device: jax.Device) -> int:
        return 1 if self._compiles else max(2**16 >> max(self.space.num_terms, 11), 1)

    def posterior(
        self, problem: Elimination, quantiles: np.ndarray, device: jax.Device
    ) -> ModelPosterior:
        """Models are drawn at these `quantiles` of each replicate's posterior."""
        space, first, (blocks, early, late) = self.space, self._edges[0], self._subsets
        cut = sum(space.widths[:first])
        roots = _branch(problem.root, space.widths[:first], problem.offsets[:cut], self.prior)
        inner = Elimination(roots, problem.offsets[cut:], problem.constants)
        top, by_early, by_late, by_size = self._sums(inner, blocks, device)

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
        by_size = weights * by_size
        for size in range(first + 1):
            sizes[:, size : size + by_size.shape[-1]] += by_size[blocks.size == size].sum(0)

        cells, within = systematic(masses.reshape(len(total), -1), quantiles)
        block, row = np.divmod(cells, len(early.size))
        prefixes = pick(blocks, block).joined(pick(early, row))
        leaf = self._draw_leaves(inner, block, prefixes, within)
        models = self._bits(prefixes.has | late.has[leaf])
        return ModelPosterior(
            np.asarray(inclusion), sizes, models, np.asarray(peak + np.log(total))
        )

    @property
    def _compiles(self) -> bool:
        return self.space.num_terms > _MOST_WITHOUT_COMPILING

    @property
    def _edges(self) -> tuple[int, int]:
        """The first term of a block, and of its leaves."""
        count = self.space.num_terms
        return (count - _BLOCK_TERMS) * self._compiles, max(count - _LEAF_TERMS, 0)

    @cached_property
    def _subsets(self) -> list[Subsets]:
        """Of the terms that make blocks, of the early terms within one, and of the late."""
        edges = 0, *self._edges, self.space.num_terms
        return [Subsets.of(self.space, range(*ends)) for ends in pairwise(edges)]

    @cached_property
    def _block_subsets(self) -> _BlockSubsets:
        return _BlockSubsets.of(self.space, *self._subsets[1:])

    def _bits(self, has: np.ndarray) -> np.ndarray:
        return (has[..., None] >> np.arange(self.space.num_terms)) & 1 > 0

    def _sums(self, inner: Elimination, blocks: Subsets, device: jax.Device) -> Sequence[Array]:
        """The results of `_block`, with a leading axis over blocks."""
        widths, prior = self.space.widths[self._edges[0] :], type(self.prior)
        shared = inner.offsets, inner.constants, self._block_subsets
        if not self._compiles:
            sums = _block(widths, prior, *shared, (inner.root, blocks))
            return [each[None] for each in sums]
        roots = Schur(*(np.moveaxis(each, -1, 0)[..., None] for each in inner.root))
        width = None if device.platform == "cpu" else min(len(blocks.size), 2048)

        def every_block(shared: tuple, each: tuple[Schur, Subsets]) -> tuple[Array, ...]:
            return lax.map(partial(_block, widths, prior, *shared), each, batch_size=width)

        return runtime.call((_block, widths, prior), every_block, device, shared, (roots, blocks))

    def _draw_leaves(
        self, inner: Elimination, block: np.ndarray, prefixes: Subsets, within: np.ndarray
    ) -> np.ndarray:
        """For each drawn subset of the earlier terms, one of the last terms."""
        (first, leaves), widths = self._edges, self.space.widths
        # Draws come in order, so repeats are neighbours, and each is worked out once.
        rows, place = np.arange(len(block))[:, None], np.zeros_like(block)
        place[:, 1:] = np.cumsum(np.diff(prefixes.has) != 0, axis=1)
        distinct = np.zeros((len(block), place.max() + 1), int)
        distinct[rows, place] = np.arange(block.shape[1])
        prefixes, block = pick(prefixes, (rows, distinct)), block[rows, distinct]

        state, offsets = Schur(*(each[..., rows, block] for each in inner.root)), inner.offsets
        for term, width in enumerate(widths[first:leaves], first):
            options = state.including(offsets[:width], self.prior), state.excluding(width)
            state = Schur(*map(partial(np.where, prefixes.has >> term & 1), *options))
            offsets = offsets[width:]
        state = _branch(state, widths[leaves:], offsets, self.prior)
        scores = state.score(inner.constants, self.prior).reshape(len(block), -1, block.shape[1])
        models = prefixes.joined(pick(self._subsets[2], np.s_[:, None, None]))
        scores = scores.swapaxes(0, 1) + models.log_prior(self.space.by_size)
        ends = np.cumsum(np.exp(scores - scores.max(0)), axis=0)[:, rows, place]
        return (ends <= within * ends[-1]).sum(0)


def _branch(state: Schur, widths: Sequence[int], offsets: Array, prior: Scorer) -> Schur:
    """Each model without and with each term. A later term is a higher bit of a model's number."""
    xp = state.cost.__array_namespace__()
    for width in widths:
        halves = zip(state.excluding(width), state.including(offsets[:width], prior), strict=True)
        state, offsets = Schur(*(xp.concat(pair, axis=-1) for pair in halves)), offsets[width:]
    return state


def _block(
    widths: tuple[int, ...],
    prior: Scorer,
    offsets: Array,
    constants: Constants,
    inside: _BlockSubsets,
    block: tuple[Schur, Subsets],
) -> tuple[Array, ...]:
    """The largest log weight; and the weights over it, summed by early and late subset and size."""
    root, prefix = block
    xp, (late, early) = root.cost.__array_namespace__(), inside.log_prior.shape[1:]
    scores = _branch(root, widths, offsets, prior).score(constants, prior)
    scores = scores.reshape(-1, late, early) + inside.log_prior[prefix.size] + prefix.log_odds
    if inside.needs is not None:
        lacking = (prefix.needs | inside.needs) & ~(prefix.has | inside.has)
        scores = xp.where(lacking, -np.inf, scores)
    # XLA vectorises these pairwise maxima and products, but not its own reductions.
    top = scores = fastmath.apart(scores, prefix.size)
    while top.shape[1] > 1:
        top = xp.maximum(*xp.split(top, 2, axis=1))
    top = top.max((1, 2)).clip(-1e300)
    weights = xp.exp(scores - top[:, None, None])
    by_late_size = inside.late_sizes @ weights
    sizes = by_late_size.reshape(len(top), 1, -1) @ inside.total_sizes
    return top, by_late_size.sum(1), weights @ np.ones(early), sizes[:, 0]
