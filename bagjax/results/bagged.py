"""The result of `bagjax.bag`."""

import os
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from bagjax import store
from bagjax.resample import Resampler
from bagjax.results import health, tables
from bagjax.results.standard import StandardFit
from bagjax.results.tables import Covariance, Draws, Names

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure

_ROWS_SHOWN = 12


@dataclass(frozen=True, eq=False, repr=False)
class BaggedFit:
    """The equal mixture of the posteriors of B bootstrap data sets."""

    KIND: ClassVar[str] = "bag"

    draws: Draws  #: By site, shaped (replicate, draw, ...).
    diagnostics: pd.DataFrame  #: A row for each replicate.
    standard: StandardFit
    resampler: Resampler
    weighted_sites: tuple[str, ...]
    notes: tuple[str, ...]  #: What was resampled and how, and what was left out.
    settings: dict[str, Any]  #: The sampler's keywords, and the versions that ran.

    @cached_property
    def counts(self) -> np.ndarray:
        """How often each unit was drawn, shaped (replicate, unit). Made on first use."""
        return self.resampler.table()

    @property
    def num_bootstraps(self) -> int:
        return self.resampler.num_bootstraps

    @property
    def bootstrap_size(self) -> int:
        return self.resampler.size

    @property
    def failed(self) -> np.ndarray:
        """The replicates that failed their checks even when rerun. They are still in the bag."""
        return health.failed(self.diagnostics)

    @property
    def problems(self) -> str | None:
        """An account of the failed replicates, with remedies; None if all passed."""
        return health.account(self.diagnostics, "bagged posterior")

    def summary(self, sites: Names = None, level: float = 0.9) -> pd.DataFrame:
        """A row for each quantity: its mean, sd, central interval, and their Monte Carlo errors."""
        health.announce(self.problems)
        return tables.summary(tables.chosen(self.draws, sites), level)

    def compare(self, sites: Names = None, level: float = 0.9) -> pd.DataFrame:
        """The summary, with the standard posterior's beside it in columns "standard_..."."""
        health.announce(self.standard.problems, self.problems)
        return self._compare(tables.chosen(self.draws, sites), level)

    def covariance(self, sites: Names = None) -> Covariance:
        """The bagged covariance, and its parts within and between replicates."""
        health.announce(self.problems)
        return tables.covariance(tables.chosen(self.draws, sites))

    def plot(self, sites: Names = None, level: float = 0.9) -> "Figure":
        """Standard against bagged densities and intervals, a panel for each quantity."""
        from bagjax.results.plots import densities

        health.announce(self.standard.problems, self.problems)
        draws = tables.chosen(self.draws, sites)
        return densities(draws, self.standard.draws, level, len(self.failed))

    def to_datatree(self) -> "xarray.DataTree":
        """The result as ArviZ takes it. Its posterior is the mixture, as one chain."""
        from bagjax.results.export import bagged_tree

        health.announce(self.problems)
        return bagged_tree(self.draws, self.standard.draws, self.diagnostics)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one file that `bagjax.load` opens. An old file is replaced only by a whole one."""
        content = {
            "draws": self.draws,
            "diagnostics": health.to_stored(self.diagnostics),
            "standard_draws": self.standard.draws,
            "standard_diagnostics": health.to_stored(self.standard.diagnostics),
            "resampler": asdict(self.resampler),
            "weighted_sites": self.weighted_sites,
            "notes": self.notes,
            "settings": self.settings,
        }
        return store.write(path, self.KIND, content)

    @classmethod
    def from_stored(cls, content: dict[str, Any]) -> "BaggedFit":
        chains = pd.DataFrame(content["standard_diagnostics"]).rename_axis("chain")
        return cls(
            content["draws"],
            pd.DataFrame(content["diagnostics"]).rename_axis("replicate"),
            StandardFit(content["standard_draws"], chains),
            Resampler(**content["resampler"]),
            tuple(content["weighted_sites"]),
            tuple(content["notes"]),
            content["settings"],
        )

    def __repr__(self) -> str:
        table = self._compare(tables.overview(self.draws, _ROWS_SHOWN), 0.9)
        table = table[["mean", "sd", "lower", "upper", "standard_sd"]].rename_axis(None)
        hidden = len(tables.labels(self.draws)) - len(table)
        lines = [
            f"Bagged posterior: {self.num_bootstraps} bootstrap data sets of size "
            f"{self.bootstrap_size}, with 90% intervals.",
            table.to_string(float_format="{:.4g}".format),
            f"... and {hidden} more in summary()." if hidden else None,
            *self.notes,
            self.standard.problems,
            self.problems or "Every replicate passed its checks.",
        ]
        return "\n".join(filter(None, lines))

    def _compare(self, draws: Draws, level: float) -> pd.DataFrame:
        standard = tables.chain_summary(tables.matching(self.standard.draws, draws), level)
        beside = standard[["mean", "sd", "lower", "upper"]].add_prefix("standard_")
        return tables.summary(draws, level).join(beside)
