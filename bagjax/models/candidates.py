"""The models of an average: each bound to its share of the data, and checked against the rest."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from bagjax.common.checks import Unsupported, about, in_order, names_among, suggest
from bagjax.core.resampling import Resampling
from bagjax.models.numpyro.inputs import by_name, named_arguments, refuse_unless_data
from bagjax.models.plan import Plan
from bagjax.models.problem import Candidate, Init, ModelProblem, Structure
from bagjax.models.templates import Data, Model, Template

#: A model, and the data that it takes.
Bound = tuple[Model, Data]


def bind_models(models: object, data: Data, labels: Collection[str] = ()) -> dict[str, Bound]:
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
        model, shared = by_name(model, data)
        bound[name] = model, entries_for(model, shared) | dict(own)
    taken = {entry for _, entries in bound.values() for entry in entries}
    for entry in data.keys() - taken - set(labels) if isinstance(data, Mapping) else ():
        arguments = {each for model, _ in bound.values() for each in named_arguments(model) or ()}
        hint = suggest(str(entry), arguments)
        raise ValueError(f"No model takes the data entry {entry!r}. {hint}")
    return bound


def own_entries(models: object, name: str) -> tuple[str, ...]:
    """The data entries that were given to one model alone."""
    given = models[name] if isinstance(models, Mapping) else None
    return tuple(given[1]) if isinstance(given, tuple) else ()


def entries_for(model: Model, data: Data) -> dict[str, Any]:
    data = by_name(model, data)[1]
    refuse_unless_data(data)
    wanted = named_arguments(model)
    return {name: data[name] for name in data if wanted is None or name in wanted}


def candidates_of(
    bound: Mapping[str, Bound],
    data: Data,
    plan: Plan,
    resampling: Resampling,
    deterministic: Collection[str] | None,
) -> tuple[dict[str, Candidate], Resampling]:
    """The models, once they are known to be comparable; and the resampling with its labels."""
    structures = _structures(bound, plan)
    source_rows = next(iter(structures.values())).source_rows
    data = next(iter(bound.values()))[1] if isinstance(data, tuple) else data
    resampling = resampling.with_labels_from(data).on_rows(source_rows)
    if deterministic is not None:
        known = [k for each in structures.values() for k in (*each.latent, *each.deterministic)]
        deterministic = names_among("deterministic", deterministic, dict.fromkeys(known))

    def build(each: Resampling) -> dict[str, Candidate]:
        candidates = {}
        for name, structure in structures.items():
            with about(name):
                candidates[name] = structure.candidate(plan.options(each.units, deterministic))
        return candidates

    candidates, resampling = plan.with_unit(
        {name: each.without_impossible_rows()[0] for name, each in structures.items()},
        resampling,
        build,
        lambda built: {name: each.problem for name, each in built.items()},
    )
    _refuse_unless_comparable(candidates)
    _refuse_unless_possible(candidates)
    return candidates, resampling


def start_at(problems: Mapping[str, ModelProblem], init: Init | None, seed: int) -> None:
    """Of initial values by site, each model takes those of the sites that it has."""
    if isinstance(init, Mapping):
        latent = [site for each in problems.values() for site in each.facts.point]
        names_among("init", list(init), dict.fromkeys(latent))
    for name, problem in problems.items():
        own = init
        if isinstance(init, Mapping):
            own = {site: value for site, value in init.items() if site in problem.facts.point}
            own = own or None
        with about(name):
            problem.start_at(own, seed)


def _structures(bound: Mapping[str, Bound], plan: Plan) -> dict[str, Structure]:
    structures = {}
    for name, (model, data) in bound.items():
        with about(name):
            structures[name] = plan.structure(model, data)
    (first, count), *others = ((name, each.num_rows) for name, each in structures.items())
    for name, other in others:
        if other != count:
            raise Unsupported(
                f"Models {first!r} and {name!r} cannot be compared: they observe different rows "
                f"({count} and {other}). Give them the same."
            )
    return structures


def _refuse_unless_comparable(candidates: dict[str, Candidate]) -> None:
    # A model whose observations can all be seen is the one to hold the others to.
    first = min(candidates, key=lambda name: len(candidates[name].observations.unseen))
    for name, each in candidates.items():
        if reason := candidates[first].observations.difference_from(each.observations):
            raise Unsupported(f"Models {first!r} and {name!r} cannot be compared: {reason}")


def prior_probabilities(prior: object, names: list[str]) -> np.ndarray:
    given = np.ones(len(names)) if prior is None else prior
    prior = in_order("prior", given, names, "probability for model")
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
