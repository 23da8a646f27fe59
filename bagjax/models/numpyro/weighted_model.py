"""A bound model, with what `weighting` has found of how counts apply to it."""

import enum
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bagjax.core.problem import Arrays
from bagjax.models.numpyro.attribution import Share
from bagjax.models.numpyro.binding import BoundModel, take_rows
from bagjax.models.numpyro.inputs import Inputs
from bagjax.models.numpyro.pointwise.shared_states import OverStates
from bagjax.models.numpyro.rows import Choice, Rows
from bagjax.models.numpyro.sites import Axes


class Method(enum.Enum):
    GATHER = enum.auto()
    REPEAT = enum.auto()
    IN_PLACE = enum.auto()


@dataclass(frozen=True, eq=False)
class WeightedModel(BoundModel):
    inputs: Inputs
    choice: Choice
    rows: Rows
    unmasked: np.ndarray  #: For each row, whether it counts.
    point: Arrays  #: Unconstrained values at which the density is finite.
    axes: Axes  #: Data entries that hold rows.
    method: Method = Method.IN_PLACE
    sizes: tuple[str, ...] | None = None  #: Arguments that hold N; None if N cannot change.
    per_row: Axes = field(default_factory=dict)  #: Latent sites with an entry for each row.
    #: Latent sites with entries for some rows only, as imputed values are.
    on_some_rows: dict[str, Share] = field(default_factory=dict)
    #: Sites whose entries belong to a replicate's own rows, and so cannot be compared across them.
    unit_specific: frozenset[str] = frozenset()
    #: Whether a row's log-likelihood is free of the other rows' data, and whether the prior is too.
    likelihood_is_separable: bool = True
    prior_is_separable: bool = True

    @property
    def row_latents(self) -> frozenset[str]:
        """The latent sites whose entries belong to single rows."""
        return frozenset([*self.per_row, *self.on_some_rows])

    @property
    def is_separable(self) -> bool:
        return self.likelihood_is_separable and self.prior_is_separable

    def arguments_on(self, rows: np.ndarray) -> dict[str, Any]:
        """All the model's arguments, for these rows of the data."""
        data = take_rows(self.constant | self.traced, self.axes, rows)
        return data | dict.fromkeys(self.sizes or (), len(rows))

    @property
    def has_shared_states(self) -> bool:
        """If so it must be told its counts, and its rows' terms are not their log-likelihoods."""
        return isinstance(self.function, OverStates)

    @property
    def may_be_mixture(self) -> bool:
        """A likelihood that is written by hand, as a factor, may be one."""
        sites = [self.sites.observed[name] for name in self.rows.sites]
        return any(site.is_mixture or site.is_factor for site in sites)
