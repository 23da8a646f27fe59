"""Models that are built from their table, as a formula's is."""

from collections.abc import Callable, Collection, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bagjax.core.problem import Arrays
from bagjax.models.grouping import GroupingFactor


class ExactEffects(NamedTuple):
    """Effects whose conditional posterior is known, as a function of standard normals."""

    statistics: tuple  #: What it needs to know of the data.
    #: From the model's arrays, the statistics, the other latent sites and the noise.
    from_noise: Callable[..., dict[str, Any]]


class Built:
    """A NumPyro model that knows how its arguments were made."""

    notes: tuple[str, ...]
    #: For each of the model's rows, the table's row that it came from; None if they are the same.
    source_rows: np.ndarray | None
    #: Where they are not the same, the arguments for the table's own rows.
    table_rows: Arrays | None
    categories: Arrays  #: By name, each row's level of the fixed factors, if it has groups.

    @property
    def shown(self) -> list[str]:
        """The sites that summaries list unasked."""
        raise NotImplementedError

    @property
    def class_labels(self) -> list[str] | None:
        """The user's own, for a response that numbers its classes from 0."""
        raise NotImplementedError

    @property
    def whole_table_entries(self) -> list[str]:
        """The arguments that belong to no row or group, even if they are as long by chance."""
        raise NotImplementedError

    @property
    def levels(self) -> dict[str, list[str]]:
        """For each site with an entry for each group, the groups' labels."""
        raise NotImplementedError

    def factors(self, arguments: Arrays) -> list[GroupingFactor]:
        raise NotImplementedError

    def encode(self, data: object, groups: str) -> Mapping[str, object]:
        """The arguments that a table of new rows stands for. `groups` is as for `predict`."""
        raise NotImplementedError

    def on_its_scales(self, point: Arrays, arguments: Arrays) -> Arrays:
        """An unconstrained point near 0, moved to the scale of the data to start a chain."""
        raise NotImplementedError

    def exact_effects(self, arrays: Arrays, constant: dict, sites: Set[str]) -> ExactEffects | None:
        """Of these sites given all others, where the model has those arguments."""
        raise NotImplementedError

    def parametrisations(self, densities: tuple, precision: str) -> list[tuple]:
        """Some of its densities in any coordinates that are better than its own, the best first."""
        raise NotImplementedError


class Template:
    def build(self, data: object) -> tuple[Callable[..., object], dict[str, Any]]:
        """A `Built` model, and its arguments."""
        raise NotImplementedError

    def as_saved(self, version: tuple[int, ...], sites: Collection[str]) -> "Template":
        """As that version of bagjax built it, for a saved result with these sites."""
        return self


#: A NumPyro model, a formula or a closed form; and its data.
Model = Callable[..., object] | Template
Data = Mapping[str, object] | pd.DataFrame


def as_frame(data: object) -> pd.DataFrame:
    if not isinstance(data, pd.DataFrame | Mapping):
        raise ValueError(
            "A formula needs a DataFrame, or a dictionary of columns; this is a "
            f"{type(data).__name__}."
        )
    return pd.DataFrame(data).rename(columns=str)
