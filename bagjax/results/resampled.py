"""What every bagged result can do: tell of its replicates, and be saved."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from bagjax import store
from bagjax.resample import Resampler
from bagjax.results import health

_ROWS_SHOWN = 15


class Resampled:
    KIND: ClassVar[str]

    resampler: Resampler
    diagnostics: pd.DataFrame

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
        """The replicates that failed their checks. They are still in the bag."""
        return health.failed(self.diagnostics)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one file that `bagjax.load` opens. An old file is replaced only by a whole one."""
        return store.write(path, self.KIND, self.to_stored())

    def to_stored(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def _one_size(self) -> bool:
        given = self.resampler.given
        return given is None or not np.ptp(given.sum(1))

    def _printed(self: Any, title: str, remark: str, table: str, trouble: str | None = None) -> str:
        """Every kind of result prints its table, a verdict, its notes and its failures."""
        size = f"{'' if self._one_size else 'up to '}{self.bootstrap_size}"
        troubles = [self.standard.problems, self.problems, trouble]
        lines = [
            f"{title}: {self.num_bootstraps} bootstrap data sets of size {size}{remark}",
            table,
            self.verdict,
            *self.notes,
            *(troubles if any(troubles) else ["Every replicate passed its checks."]),
        ]
        return "\n".join(filter(None, lines))


def shown(table: pd.DataFrame) -> str:
    """The rows of a table of probabilities that are largest in its first column."""
    best = table.sort_values(table.columns[0], ascending=False, kind="stable").head(_ROWS_SHOWN)
    text = best.rename_axis(None).to_string(float_format="{:.3f}".format)
    hidden = len(table) - len(best)
    return f"{text}\n... and {hidden} more in summary()." if hidden else text
