"""What selections and trees share: a posterior made of runs, each a replicate or a chain."""

from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from bagjax.execute import Solutions
from bagjax.results import health


class Runs:
    _RUN: ClassVar[str]
    _FAULT: ClassVar[str]  #: The status of a run that did not converge.

    solved: Solutions

    @cached_property
    def diagnostics(self) -> pd.DataFrame:
        """A row for each run: its status, and its largest Monte Carlo error if it was sampled."""
        statistics = dict(self.solved["statistics"])
        status = np.where(statistics.pop("converged"), health.OK, self._FAULT).tolist()
        return pd.DataFrame({"status": status} | self._details | statistics).rename_axis(self._RUN)

    @property
    def problems(self) -> str | None:
        """An account of the runs that did not converge, with remedies; None if all did."""
        if self.solved["statistics"]["converged"].all():
            return None
        whole = "bagged posterior" if self._RUN == "replicate" else "standard posterior"
        return health.account(self.diagnostics, whole)

    @property
    def _details(self) -> dict[str, Any]:
        """More columns for the diagnostics."""
        return {}

    def _error(self, variance: np.ndarray) -> np.ndarray:
        """Of a mean over runs, from their variance. A lone standard run is exact."""
        runs = len(self.solved["statistics"]["converged"])
        if runs == 1:
            return np.full(len(variance), np.nan if self._RUN == "replicate" else 0.0)
        return np.sqrt(variance.clip(0) / (runs - 1))
