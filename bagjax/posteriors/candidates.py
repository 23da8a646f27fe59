"""The models of an average: each bound to its share of the data, and checked against the rest."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bagjax.checks import in_order, listing, names_among, suggest
from bagjax.posteriors.closed_form import ClosedSurvey
from bagjax.posteriors.evidence.laplace import MOST_DIMENSIONS
from bagjax.posteriors.model.analysis import Survey
from bagjax.posteriors.model.inputs import named_arguments
from bagjax.posteriors.model.observations import Observations, without_impossible_rows
from bagjax.posteriors.model.priors import check_prior, refuse_interchangeable_components
from bagjax.posteriors.model.sites import Unsupported
from bagjax.posteriors.model.templates import Template
from bagjax.posteriors.plan import AnyJob, AnySurvey, Plan
from bagjax.resample import Resampling

#: A model, and the data that it takes.
Bound = tuple[Any, Any]


@dataclass(frozen=True, eq=False)
class Candidate:
    job: AnyJob
    observations: Observations
    impossible: np.ndarray  #: For each row, whether it has zero density whatever the parameters.
    notes: list[str]

    @classmethod
    def of(cls, survey: AnySurvey, job_for: Callable[[AnySurvey], Any]) -> "Candidate":
        if isinstance(survey, ClosedSurvey):
            unseen = Observations(rows := np.ones(survey.num_rows, bool), [], ["log_evidence"])
            note = "A closed form's evidence is taken to be that of all models' observations."
            return cls(job_for(survey), unseen, ~rows, [note])
        mended, impossible = without_impossible_rows(survey)
        job = job_for(mended)
        if not job.samples and job.dimension > MOST_DIMENSIONS:
            raise Unsupported(
                f"It has {job.dimension} parameters, and evidence='laplace' takes at most "
                f"{MOST_DIMENSIONS}. Use evidence='bridge'."
            )
        unchecked = check_prior(job.weighting, survey.choice.prior_sites)
        refuse_interchangeable_components(job.weighting)
        binding = job.weighting.binding if mended is survey else survey.bindings[0]
        observations = Observations.of(job.weighting, binding)
        notes = []
        if unchecked:
            notes.append(f"The density of site {listing(unchecked)} is taken to be normalised.")
        if job.dimension and any(
            s.is_mixture for s in job.weighting.binding.sites.observed.values()
        ):
            notes.append("If its mixture's components can swap places, its evidence is too low.")
        if observations.unseen:
            notes.append(
                f"Factor {listing(observations.unseen)} is taken to be a normalised density of "
                "the same observations as the other models'."
            )
        if impossible.any():
            notes.append(
                f"Row {listing(np.flatnonzero(impossible).tolist())} has zero density, so the "
                "model has weight 0 wherever such a row is drawn."
            )
        return cls(job, observations, impossible, notes)

    def allows(self, counts: np.ndarray) -> bool:
        """Whether a data set with these counts over units has any density."""
        return not self.job.units.row_counts(counts)[self.impossible].any()


def bind_models(models: Any, data: Any, labels: Collection[str] = ()) -> dict[str, Bound]:
    """Each model by name, with the entries of `data` that it takes, and any of its own."""
    if isinstance(models, list | tuple):
        named = {getattr(each, "__name__", None): each for each in models}
        models = named if len(named) == len(models) else None
    if not (isinstance(models, Mapping) and models and all(isinstance(k, str) for k in models)):
        raise ValueError(
            "models must be a dictionary of NumPyro models by name, such as "
            "{'linear': linear, 'quadratic': quadratic}."
        )
    bound = {}
    for name, given in models.items():
        model, own = given if isinstance(given, tuple) and len(given) == 2 else (given, {})
        if not ((callable(model) or isinstance(model, Template)) and isinstance(own, Mapping)):
            raise ValueError(
                f"Model {name!r} must be a NumPyro model function, or a pair of one and a "
                f"dictionary of its own data; it is a {type(given).__name__}."
            )
        bound[name] = model, dict(entries_for(model, data)) | dict(own)
    taken = {entry for _, entries in bound.values() for entry in entries}
    for entry in data.keys() - taken - set(labels) if isinstance(data, Mapping) else ():
        arguments = {each for model, _ in bound.values() for each in named_arguments(model) or ()}
        raise ValueError(
            f"No model takes the data entry {entry!r}. {suggest(str(entry), arguments)}"
        )
    return bound


def own_entries(models: Any, name: str) -> list[str]:
    """The data entries that were given to one model alone."""
    given = models[name] if isinstance(models, Mapping) else None
    return list(given[1]) if isinstance(given, tuple) else []


def entries_for(model: Any, data: Any) -> Mapping[str, Any]:
    if not isinstance(data, Mapping | pd.DataFrame):
        raise ValueError(
            "data must be a dictionary of the models' arguments, such as {'X': X, 'y': y}, or a "
            f"DataFrame with a column for each; it is a {type(data).__name__}."
        )
    wanted = named_arguments(model)
    return {name: data[name] for name in data if wanted is None or name in wanted}


def candidates_of(
    bound: dict[str, Bound], data: Any, plan: Plan, resampling: Resampling, deterministic: Any
) -> tuple[dict[str, Candidate], Resampling]:
    """The models, once they are known to be comparable; and the resampling with its labels."""
    surveys = _surveys(bound, plan)
    resampling = resampling.with_labels_from(data).on_rows(next(iter(surveys.values())).source_rows)
    if deterministic is not None:
        sampled = (each for each in surveys.values() if isinstance(each, Survey))
        known = {name: None for each in sampled for name in each.sites.reported}
        deterministic = names_among("deterministic", deterministic, known)
    job_for = partial(plan.job, units_for=resampling.units, among=deterministic)
    candidates = {}
    for name, survey in surveys.items():
        with about(name):
            candidates[name] = Candidate.of(survey, job_for)
    _refuse_unless_comparable(candidates)
    _refuse_unless_possible(candidates)
    return candidates, resampling


def _surveys(bound: dict[str, Bound], plan: Plan) -> dict[str, AnySurvey]:
    surveys = {}
    for name, (model, data) in bound.items():
        with about(name):
            surveys[name] = plan.survey(model, data)
    first, *others = surveys
    for name in others:
        if surveys[name].num_rows != surveys[first].num_rows:
            raise Unsupported(
                f"Models {first!r} and {name!r} cannot be compared: they observe different rows "
                f"({surveys[first].num_rows} and {surveys[name].num_rows}). Give them the same."
            )
    return surveys


def _refuse_unless_comparable(candidates: dict[str, Candidate]) -> None:
    # A model whose observations can all be seen is the one to hold the others to.
    first = min(candidates, key=lambda name: len(candidates[name].observations.unseen))
    for name, each in candidates.items():
        if reason := candidates[first].observations.difference_from(each.observations):
            raise Unsupported(f"Models {first!r} and {name!r} cannot be compared: {reason}")


def prior_probabilities(prior: Any, names: list[str]) -> np.ndarray:
    if prior is None:
        prior = np.ones(len(names))
    prior = in_order("prior", prior, names, "probability for model")
    values = np.asarray(prior)
    numbers = values.shape == (len(names),) and values.dtype.kind in "iuf"
    if not (numbers and np.isfinite(values).all() and (values > 0).all()):
        raise ValueError(
            f"prior must hold a positive number for each of the {len(names)} models, not "
            f"{prior!r}. Leave out a model that is to have none."
        )
    return values / values.sum()


def _refuse_unless_possible(candidates: dict[str, Candidate]) -> None:
    if all(each.impossible.any() for each in candidates.values()):
        rows = {name: int(np.argmax(each.impossible)) for name, each in candidates.items()}
        raise ValueError(
            "Every model gives some row zero density: "
            + ", ".join(f"{name!r} row {row}" for name, row in rows.items())
            + ". Correct those rows, or add a model whose support holds them."
        )


@contextmanager
def about(name: str) -> Iterator[None]:
    """Say which model a refusal concerns."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Model {name!r}: {error}") from error
