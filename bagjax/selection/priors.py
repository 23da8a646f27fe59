"""Priors on a regression's coefficients, and the evidence of a subset of its columns under each.

For k columns X, n degrees of freedom, and precision l, the log evidence is, up to a constant,

    NormalInverseGamma:  -log|I + X'X / l| / 2 - (a + n/2) log(2b + y'y - y'X (X'X + l I)^-1 X'y),
    GPrior:              -k log(1 + g) / 2 - n log(1 + g (1 - R^2)) / 2,

and `HyperG` integrates the second over g (Zellner, 1986; Liang et al., 2008). Each depends on two
numbers that Gaussian elimination on the Gram matrix gives. The `cost`, a log determinant or a rank,
is a sum over the pivots. The `residual` is what is then left of the response's diagonal entry. A
g-prior is undefined for dependent columns, which resampling often makes, so k is the rank.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from bagjax._compat import fastmath
from bagjax.common.checks import positive
from bagjax.stats.reduce import log_sum

#: The same code runs in NumPy, and compiled where there is enough work to repay that.
Array = np.ndarray | jax.Array
#: Under a g-prior, a column adds nothing if the others leave less than this share of it.
DEPENDENT = 1e-9
#: Rounding hides any residual below this share of the response's sum of squares.
_LEAST_RESIDUAL = 1e-11
_KNOTS = 256


class Constants(NamedTuple):
    """What a prior needs of each replicate, beside its matrix."""

    power: Array  #: (replicate, 1): the shape of the noise variance's posterior.
    extra: Any  #: g, or a hyper-g prior's spline.
    rank: Any = None  #: (replicate, 1): that of all the columns together.


@dataclass(frozen=True)
class NormalInverseGamma:
    """Coefficients are Normal(0, variance / precision), and the variance InverseGamma(a, b)."""

    a: float = 2.0
    b: float = 1.0
    precision: float = 1.0

    #: The largest pivot that counts as zero.
    NEGLIGIBLE: ClassVar[float] = 0.0

    def __post_init__(self) -> None:
        for name in ("a", "b", "precision"):
            positive(name, getattr(self, name))

    def constants(self, size: np.ndarray, freedom: np.ndarray, most_columns: int) -> Constants:
        return Constants(self.a + freedom[:, None] / 2, None)

    @staticmethod
    def cost(pivot: Array, offset: Array) -> Array:
        return fastmath.log(pivot) + offset

    @staticmethod
    def score(cost: Array, residual: Array, constants: Constants) -> Array:
        return -cost / 2 - constants.power * fastmath.log(residual.clip(1e-300))

    def shrinkage(self, *_: object) -> float:
        return 1.0


@dataclass(frozen=True)
class GPrior:
    """Zellner's: coefficients are Normal(0, g variance (X'X)^-1). g defaults to the row count."""

    g: float | None = None

    NEGLIGIBLE: ClassVar[float] = DEPENDENT

    def __post_init__(self) -> None:
        if self.g is not None:
            positive("g", self.g)

    def constants(self, size: np.ndarray, freedom: np.ndarray, most_columns: int) -> Constants:
        g = np.broadcast_to(self.g or size, size.shape).astype(float)
        return Constants(freedom[:, None] / 2, g[:, None])

    @staticmethod
    def cost(pivot: Array, offset: Array) -> Array:
        """The cost is the rank."""
        return (pivot > DEPENDENT) * offset

    @staticmethod
    def score(cost: Array, residual: Array, constants: Constants) -> Array:
        power, g, rank = constants
        cost = cost.clip(None, rank)
        return -cost * (fastmath.log(1 + g) / 2) - power * fastmath.log(1 + g * residual.clip(0))

    def shrinkage(self, size: float, *_: object) -> float:
        return (self.g or size) / (1 + (self.g or size))


@dataclass(frozen=True)
class HyperG:
    """A g-prior whose g has a density proportional to (1 + g)^(-a/2), after Liang et al. (2008)."""

    a: float = 3.0

    NEGLIGIBLE: ClassVar[float] = DEPENDENT

    def __post_init__(self) -> None:
        if not positive("a", self.a) > 2:
            raise ValueError(f"HyperG needs a > 2 to be proper, such as 3, not {self.a!r}.")

    def constants(self, size: np.ndarray, freedom: np.ndarray, most_columns: int) -> Constants:
        tables = [_spline(self.a, float(each), most_columns) for each in freedom]
        return Constants(freedom[:, None] / 2, np.stack(tables))

    cost = staticmethod(GPrior.cost)

    @staticmethod
    def score(cost: Array, residual: Array, constants: Constants) -> Array:
        """The integral over g is smooth in a function of the residual, and is interpolated."""
        power, table, rank = constants
        cost = cost.clip(None, rank)
        xp = residual.__array_namespace__()
        gain = -fastmath.log(residual.clip(_LEAST_RESIDUAL, 1))
        place = fastmath.log(1 + (power + 1) * gain) * ((_KNOTS - 1) / _last_knot(power))
        knot = xp.floor(place).clip(0, _KNOTS - 2)
        replicate = np.arange(len(table))[:, None]
        cubic = table[replicate, cost.astype(int).clip(0, table.shape[1] - 1), knot.astype(int)]
        at = place - knot
        rest = ((cubic[..., 0] * at + cubic[..., 1]) * at + cubic[..., 2]) * at + cubic[..., 3]
        return power * gain + rest

    def shrinkage(
        self, size: float, freedom: float, rank: np.ndarray, residual: np.ndarray, u: np.ndarray
    ) -> np.ndarray:
        """For each model, the quantile `u` of g / (1 + g)."""
        grid, logs = _over_g(self.a, freedom, rank, residual.clip(_LEAST_RESIDUAL, 1))
        log_shares = logs - log_sum(logs, 1)[:, None]
        shares = np.exp(log_shares)
        ends = np.cumsum(shares, axis=1)
        cell, models = (ends < u[:, None]).sum(1).clip(max=len(grid) - 1), np.arange(len(u))
        beyond = (ends[models, cell] - u) / shares[models, cell].clip(1e-300)
        return 1 / (1 + np.exp(-grid[cell] - (0.5 - beyond.clip(0, 1)) * (grid[1] - grid[0])))


CoefficientPrior = NormalInverseGamma | GPrior | HyperG
#: `cost` and `score` are static, so compiled code takes the class and serves any hyperparameters.
Scorer = CoefficientPrior | type[CoefficientPrior]


def _last_knot(power: Array | float) -> Array:
    return fastmath.log(1 - (power + 1) * np.log(_LEAST_RESIDUAL))


def _over_g(
    a: float, freedom: float, rank: ArrayLike, residual: np.ndarray
) -> tuple[np.ndarray, ...]:
    """A grid of log g, and the log of each cell's share of each model's Bayes factor."""
    step = min(0.3, 1 / np.sqrt(np.asarray(rank).max() + a))
    grid = np.arange(-25, 90, step)
    g = np.exp(grid)
    prior = grid + np.log(step * (a - 2) / 2) + (freedom - np.c_[rank] - a) / 2 * np.log1p(g)
    return grid, prior - freedom / 2 * np.log1p(g * residual[:, None])


@lru_cache(maxsize=16)
def _spline(a: float, freedom: float, most_columns: int) -> np.ndarray:
    """Cubic pieces, shaped (rank, knot, 4), of the log Bayes factor less its leading term."""
    from scipy.interpolate import CubicSpline

    power = freedom / 2
    gain = np.expm1(np.linspace(0, _last_knot(power), _KNOTS)) / (power + 1)
    ranks = range(int(min(most_columns, freedom)) + 1)
    found = np.stack([log_sum(_over_g(a, freedom, [k], np.exp(-gain))[1], 1) for k in ranks])
    found[0] = 0
    pieces = CubicSpline(np.arange(_KNOTS), found - power * gain, axis=1).c.T
    return np.pad(pieces, ((0, most_columns + 1 - len(pieces)), (0, 0), (0, 0)), mode="edge")
