"""What a standard and a bagged posterior can both do with their draws."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from bagjax.posteriors.job import Job
from bagjax.posteriors.model.predictive import transform
from bagjax.results import health, prediction
from bagjax.results.prediction import Prediction
from bagjax.results.tables import Draws, Names


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    draws: Draws  #: By site, shaped (replicate or chain, draw, ...).
    diagnostics: pd.DataFrame  #: A row for each replicate or chain.
    #: The model and its data. They are not saved, and come back only if `load` is given them.
    job: Job | None = field(default=None, kw_only=True)

    @property
    def problems(self) -> str | None:
        """An account of what failed its checks, with remedies; None if nothing did."""
        raise NotImplementedError

    def predict(
        self,
        data: Any,
        sites: Names = None,
        level: float = 0.9,
        num_draws: int | None = None,
        seed: int = 0,
    ) -> Prediction:
        """The posterior predictive distribution on new rows.

        Args:
            data: The new rows' entries, as for `bag`. The response and constants may be left out.
            sites: Observed or deterministic sites; by default the observed ones.
            level: The intervals' probability.
            num_draws: How many draws of each replicate or chain to use; by default all.
            seed: Fixes the simulated values.
        """
        health.announce(self.problems)
        job = self._job("predict")
        return prediction.predict(job, self.draws, self._table, data, sites, level, num_draws, seed)

    def log_predictive_density(self, data: Any, seed: int = 0) -> pd.Series:
        """The log density of each new row, response included, averaged over the posterior."""
        health.announce(self.problems)
        job = self._job("log_predictive_density")
        return prediction.log_predictive_density(job, self.draws, data, seed)

    def _table(self, draws: Draws, level: float) -> pd.DataFrame:
        raise NotImplementedError

    def _job(self, purpose: str) -> Job:
        if self.job is None:
            raise ValueError(
                f"{purpose} needs the model and its data, which a saved result does not hold. "
                "Open it with bagjax.load(path, model=model, data=data)."
            )
        return self.job

    def __getstate__(self) -> dict[str, Any]:
        # Compiled programs cannot be pickled, and results do get sent between processes.
        return vars(self) | {"job": None}


def derived(draws: Draws, functions: dict[str, Callable[[Draws], Any]]) -> Draws:
    """The draws, with a new site for each function of one draw."""
    found = dict(draws)
    shape = next(iter(draws.values())).shape[:2]
    for name, function in functions.items():
        if name in found:
            raise ValueError(f"There is already a site called {name!r}. Choose another name.")
        pooled = {k: v.reshape(-1, *v.shape[2:]) for k, v in found.items()}
        try:
            values = transform(function, pooled)
        except KeyError as error:
            raise ValueError(
                f"The function for {name!r} asks for {error}, but the sites are {list(found)}."
            ) from error
        if not np.isfinite(values).all():
            raise ValueError(
                f"The function for {name!r} is not finite at {np.sum(~np.isfinite(values))} draws. "
                "Look for a logarithm or root of a negative number."
            )
        found[name] = values.reshape(*shape, *values.shape[1:])
    return found
