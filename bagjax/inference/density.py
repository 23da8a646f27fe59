"""All that a sampler, Laplace's method or bridge sampling knows of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import NamedTuple, Self

import jax
import numpy as np

from bagjax._compat.runtime import Origin
from bagjax.core.problem import Arrays

#: Minus the log density of a position: a flat vector of unconstrained values.
Potential = Callable[[jax.Array], jax.Array]
DeviceArrays = dict[str, jax.Array]
#: One replicate's counts in the form that its density needs: arrays of fixed shapes, in a tuple.
type Weights = tuple


class Cost(NamedTuple):
    """What one chain's gradient touches, which decides where chains run and how many together."""

    rows: int
    pointwise: int  #: The size of the pointwise log-likelihood.
    row_values: int  #: The numbers in the data's rows.
    copies_rows: bool  #: Whether each chain has its own copy of those.


class WeightedDensity[W: Weights](ABC):
    """Counts become weights on the host. Weights and data then go to the device as arguments, so
    that one compiled program serves every replicate, and other data of the same shape."""

    @property
    @abstractmethod
    def dimension(self) -> int: ...

    @property
    @abstractmethod
    def num_dense(self) -> int:
        """The leading coordinates that need a dense mass matrix. The rest are random effects."""

    @property
    @abstractmethod
    def num_units(self) -> int: ...

    @property
    @abstractmethod
    def cost(self) -> Cost: ...

    @property
    @abstractmethod
    def origin(self) -> Origin:
        """Whose its compiled programs are, and whether they may be kept on disk."""

    @property
    @abstractmethod
    def key(self) -> Hashable:
        """Equal for two densities only if their compiled programs are interchangeable."""

    @abstractmethod
    def data(self, precision: str) -> Arrays:
        """What `potential` and `constrain` need on the device."""

    @abstractmethod
    def weights(self, counts: np.ndarray) -> W: ...

    @abstractmethod
    def starting_points(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Dispersed positions of finite density, shaped (count, coordinate)."""

    @abstractmethod
    def potential(self, data: DeviceArrays, weights: W, fast: bool = False) -> Potential:
        """If `fast`, it may branch at run time, which takes longer to compile and fails to pay
        under `vmap`."""

    @abstractmethod
    def constrain(
        self, data: DeviceArrays, weights: W, names: tuple[str, ...]
    ) -> Callable[[jax.Array], list[jax.Array]]:
        """From a position to those sites' values. They come without their names, which may be a
        user's labels, since programs are kept on disk."""

    @abstractmethod
    def reference(self, weights: W, position: np.ndarray) -> tuple[float, Arrays]:
        """The potential and the sites' values by another way, to check a reused program."""

    def near(self, weights: W, position: np.ndarray) -> np.ndarray:
        """Where to start, so as to be near a position in the model's own coordinates."""
        return position

    @property
    def microseconds(self) -> float:
        """A nominal time for a gradient on one core. Choices that rest on a measured time would
        differ from run to run."""
        cost = self.cost
        return 10 + (cost.row_values / 2 + 10 * cost.pointwise + 30 * self.dimension) / 1000

    @property
    def may_have_funnel(self) -> bool:
        """Whether it has centred effects, whose funnel a chain can miss with hardly a sign."""
        return False

    @property
    def needs_descent(self) -> bool:
        """Whether chains may start so far off that an optimiser is worth compiling."""
        return True

    @property
    def num_integrated(self) -> int:
        """Coordinates that are known to be independent standard normals, and so are not sampled.
        `constrain` takes them after the position."""
        return 0

    @property
    def vectorised(self) -> Self:
        """The form for many chains under `vmap`, where sharing rows makes a matrix product."""
        return self

    def origins(self, standard: Self, weights: W) -> np.ndarray | None:
        """Each coordinate's counterpart in the standard posterior, unless that is itself. It is -1
        for padding that is a standard normal."""
        return None
