"""How a fit was made: enough to say so, and to carry on from it given its model and data."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from bagjax import runtime
from bagjax.posteriors.job import Job
from bagjax.posteriors.model.analysis import Survey
from bagjax.posteriors.model.rows import Choice
from bagjax.posteriors.nuts.settings import Settings
from bagjax.resample import Units


@dataclass(frozen=True, eq=False)
class Recipe:
    """Plain values only, which are saved as they are."""

    settings: dict[str, Any]
    versions: dict[str, str]
    choice: dict[str, Any]
    label_entries: list[str]  #: Data entries that `clusters` and `strata` named.
    ordered: bool
    kept: list[str]
    weighted_sites: list[str]
    group_effects: list[str]
    #: Whether the likelihood is a mixture, or is written by hand and so may be one.
    may_switch_labels: bool
    unit_of_row: np.ndarray | None  #: For clusters.
    unit_labels: list[Any] | None
    point: dict[str, np.ndarray]
    signature: np.ndarray | None  #: Of the model and data, at `point`.
    shown: list[str] | None = None  #: The sites that summaries list unasked; None for all.

    @classmethod
    def of(cls, job: Job, choice: Choice, label_entries: list[str], ordered: bool) -> "Recipe":
        labels = job.units.labels
        weighted = (job.weighting.binding.sites.observed[name] for name in job.weighting.rows.sites)
        return cls(
            asdict(job.settings),
            runtime.versions(),
            {
                k: v if v is None or isinstance(v, str) else list(v)
                for k, v in asdict(choice).items()
            },
            label_entries,
            ordered,
            list(job.kept),
            list(job.weighting.rows.sites),
            list(job.group_effects),
            any(site.is_mixture or site.is_factor for site in weighted),
            None if labels is None else job.units.of_row,
            labels
            and [each if isinstance(each, int | float | str) else str(each) for each in labels],
            job.weighting.point,
            job.signature(job.weighting.point),
            job.shown,
        )

    def survey(self, model: Callable[..., Any], data: Any) -> Survey:
        return Survey.of(model, data, Choice(**self.choice), self.label_entries)

    def job(self, survey: Survey) -> Job:
        def units(unmasked: np.ndarray) -> Units:
            if self.unit_of_row is None:
                return Units.rows(unmasked)
            if len(self.unit_of_row) != len(unmasked):
                raise _changed()
            return Units(len(self.unit_labels or ()), self.unit_of_row, self.unit_labels)

        job = Job.of(survey, units, self.ordered, tuple(self.kept), Settings(**self.settings))
        self.check(job)
        return job

    def check(self, job: Job) -> None:
        found, expected = job.signature(self.point), self.signature
        sites = job.weighting.binding.sites.reported
        if found is None or expected is None or found.shape != expected.shape:
            raise _changed()
        if not (np.allclose(found, expected, 1e-11, 1e-11) and sites.keys() >= set(self.kept)):
            raise _changed()


def _changed() -> ValueError:
    return ValueError(
        "The model or its data are not the ones that this result was fitted to. Give it those, "
        "with the rows in the same order; or fit again."
    )
