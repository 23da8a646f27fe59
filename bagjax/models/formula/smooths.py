"""Penalised smooths, `s(x)`: mgcv's thin plate regression spline (Wood, 2003), as a mixed model.

The straight line is an ordinary term. The rest is k - 2 columns, whose coefficients are independent
normals with one unknown sd, which stands for the smoothing parameter. The columns are orthogonal to
the line and to each other, and scaled so that the sd is the curve's about its line.

The coefficients are not effects of groups: every bootstrap data set shares them, and the basis.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bagjax.common.checks import whole_number
from bagjax.models.formula.bases import Basis
from bagjax.models.formula.evaluation import Evaluator, explained
from bagjax.models.formula.syntax import Node
from bagjax.models.formula.terms import Specification

_USUAL_SIZE, _MOST_KNOTS = 10, 200


def straight_part(x: np.ndarray, *, k: float = _USUAL_SIZE, bs: str = "tp") -> Basis:
    """What `s` is among a formula's functions."""
    if bs != "tp":
        raise ValueError("the one basis is bs='tp'. For effects by group, write (1 | g).")
    return lambda x: x


@dataclass(frozen=True, eq=False)
class Smooth:
    node: Node
    basis: Basis
    size: int  #: The number of its columns.

    @classmethod
    def all_of(cls, specification: Specification, rows: Evaluator) -> Iterator["Smooth"]:
        alone = [term[0] for term in specification.fixed.terms if len(term) == 1]
        crossed = [node for term in specification.fixed.terms if len(term) > 1 for node in term]
        others = [*crossed, *(each for bar in specification.bars for each in bar.effects.variables)]
        others += [specification.response, *specification.offsets]
        others += [part for node in alone for part in node.parts]
        for node in (each for other in others for each in other.walk() if each.is_call("s")):
            raise ValueError(
                f"The smooth {node.label} must be a term of its own, added with a plus. For a "
                "curve that differs between groups, cross a fixed basis, as in g * ns(x, 4)."
            )
        for node in (each for each in alone if each.is_call("s")):
            x = rows.numbers(node)
            given = [
                part.parts[0].value
                for part in node.parts
                if part.kind == "keyword" and part.value == "k"
            ]
            with explained(node):
                yield cls(node, *_thin_plate(x, *given))

    @property
    def sd(self) -> str:
        return f"sd({self.node.label})"

    def matrix(self, rows: Evaluator) -> np.ndarray:
        return self.basis(rows.numbers(self.node))

    def coefficients(
        self, sample: Callable[..., jax.Array], width: jax.Array, guess: jax.Array
    ) -> jax.Array:
        """`guess` has a rough estimate of each, and its precision. They are sampled as standardised
        by those, which removes their funnel with the sd and leaves their prior as it is."""
        sd = sample(self.sd, dist.FoldedDistribution(dist.StudentT(3.0, 0.0, width)))
        estimate, precision = guess
        ratio = jnp.sqrt(1 + precision * sd**2)
        shift = precision * estimate * sd / ratio
        return sd / ratio * (shift + sample(f"(z {self.node.label})", dist.Normal(-shift, ratio)))


def _thin_plate(x: np.ndarray, *given: object) -> tuple[Basis, int]:
    from scipy.interpolate import CubicSpline

    centre, spread, knots = x.mean(), x.std(), np.unique(x)
    if len(knots) < 3:
        raise ValueError("a curve needs three distinct values. Use the column as it is.")
    if len(knots) > _MOST_KNOTS:
        knots = np.quantile(knots, np.linspace(0, 1, _MOST_KNOTS))
    size = min(_USUAL_SIZE, len(knots))
    for k in given:
        whole = int(k) if isinstance(k, float) and k.is_integer() else k
        size = whole_number("k", whole, 3, min(len(knots), _MOST_KNOTS // 2))
    knots = (knots - centre) / spread
    kernel = np.abs(knots[:, None] - knots) ** 3
    values, vectors = np.linalg.eigh(kernel)
    vectors = vectors[:, np.argsort(-np.abs(values))[:size]]
    free = vectors @ np.linalg.qr(vectors.T @ np.vander(knots, 2), mode="complete").Q[:, 2:]
    penalties, axes = np.linalg.eigh(free.T @ kernel @ free)
    if not penalties[0] > 1e-14 * penalties[-1]:
        raise ValueError("its values are too bunched for so many columns. Lower k, or take a log.")
    spline = CubicSpline(knots, kernel @ free @ axes / np.sqrt(penalties), bc_type="natural")

    def columns(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The curves, which go on straight beyond the knots; and the line."""
        inside = (x := (x - centre) / spread).clip(*knots[[0, -1]])
        return spline(inside) + (x - inside)[:, None] * spline(inside, 1), np.vander(x, 2)

    curves, line = columns(x)
    trend = line.T @ curves / len(x)
    _, lengths, rotation = np.linalg.svd(np.linalg.qr(curves - line @ trend, mode="r"))
    # Signs are fixed, so that another machine's library gives the same columns.
    rotation = rotation.T * np.sign(
        (spline(knots[-1]) - np.append(knots[-1], 1) @ trend) @ rotation.T
    )
    rotation *= np.sqrt(len(x)) / np.linalg.norm(lengths)

    def basis(x: np.ndarray) -> np.ndarray:
        curves, line = columns(x)
        return (curves - line @ trend) @ rotation

    return basis, size - 2
