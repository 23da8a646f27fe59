"""`bagjax.preview`: what bagging would give, approximately, from the standard fit alone."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from numpyro.infer import MCMC

from bagjax.common.checks import about, listing, names_among, whole_number
from bagjax.core.driver import Driver
from bagjax.core.problem import Fits
from bagjax.core.resampling import SELECTION_SIZE, Clusters, Resampling
from bagjax.core.schemes import Scheme
from bagjax.inference import bridge
from bagjax.inference.settings import Settings
from bagjax.models.candidates import bind_models, candidates_of, prior_probabilities
from bagjax.models.numpyro.influence import (
    affordable,
    expansion,
    influence,
    obstacle_to_expansion,
    standardised,
)
from bagjax.models.numpyro.mcmc import fits_of, model_and_data, opened
from bagjax.models.numpyro.problem import NumPyroProblem
from bagjax.models.numpyro.rows import Choice
from bagjax.models.numpyro.weighted_model import Method
from bagjax.models.plan import Plan
from bagjax.models.problem import ModelProblem
from bagjax.results import health, tables
from bagjax.results.previews import Preview, WeightsPreview
from bagjax.results.tables import Covariance, Names
from bagjax.stats import reduce
from bagjax.stats.expansion import ApproximateMoments, log_evidences

#: Bootstrap data sets that the approximation is worked out on, and the checks are chosen from.
_DATA_SETS = 1000
#: The share of them that an extreme one stands for.
_TAIL = 0.01


class _Checks(NamedTuple):
    replicates: list[int]
    shares: np.ndarray  #: Of all data sets, that each stands for.

    @classmethod
    def choose(
        cls, suspicion: np.ndarray, count: int, extremes: Sequence[np.intp] = ()
    ) -> "_Checks":
        """The most suspect data set, and any `extremes`, are checked for certain. For the rest,
        half of the chance is even, and half goes where the approximation looks worst."""
        suspicion = np.nan_to_num(suspicion, nan=1e9, posinf=1e9) + 1e-12
        chances = (suspicion / suspicion.sum() + 1 / len(suspicion)) / 2
        order, certain = np.argsort(suspicion), [suspicion.argmax(), *extremes][: count // 2]
        count -= len(certain)
        drawn = order[np.searchsorted(np.cumsum(chances[order]), (np.arange(count) + 0.5) / count)]
        shares = [*1 / (count * len(suspicion) * chances[drawn]), *[_TAIL] * len(certain)]
        chosen, places = np.unique([*drawn, *certain], return_inverse=True)
        return cls(chosen.tolist(), np.bincount(places, shares))

    def fit(
        self, problem: NumPyroProblem, scheme: Scheme, standard: Fits
    ) -> tuple[Fits, pd.DataFrame]:
        if not standard.statistics:  # A user's own MCMC, whose tuning bagjax cannot use.
            standard = problem.fit_standard(scheme, None)
        fits = problem.fit_shared(scheme, standard, self.replicates, None)
        table = health.diagnostics(fits, "replicate")[["status"]].assign(share=self.shares)
        return fits, table.set_axis(pd.Index(self.replicates, name="replicate"))


def preview(
    model: Any,
    data: Mapping[str, Any] | pd.DataFrame | None = None,
    *,
    check: int = 8,
    quantities: Names = None,
    prior: Mapping[str, float] | Sequence[float] | None = None,
    bootstrap_size: int | str | None = None,
    clusters: Clusters = None,
    strata: ArrayLike | None = None,
    block_length: int | None = None,
    seed: int = 0,
    progress: bool = True,
    plate: str | None = None,
    sites: Sequence[str] | str | None = None,
    prior_sites: Sequence[str] | str | None = None,
) -> Any:
    """Approximate the bagged posterior, or bagged model weights, from standard fits alone.

    Args:
        model: A NumPyro `MCMC` that has been run, or a model or formula to fit once. That gives a
            `Preview`. A dictionary of those by name gives a `WeightsPreview`.
        data: As for `bag`. An `MCMC` knows its own, and needs only entries that hold labels.
        check: How many exact replicates test the approximation. With 0 nothing is refitted.
        quantities: The sites to approximate, of up to 256 entries in all; by default the smallest.
        prior: The models' prior probabilities, as for `average`.
        bootstrap_size: M: "N" by default, and "N^0.95" for model weights.

    The other arguments are those of `bagjax.bag`.

    Warns:
        ConvergenceWarning: If the check finds the approximation poor, or a standard fit is unsound.
    """
    several = isinstance(model, Mapping)
    drawn = clusters, strata, block_length, SELECTION_SIZE if several else "N"
    resampling = Resampling(_DATA_SETS, bootstrap_size, None, seed, *drawn)
    if resampling.is_auto:
        raise ValueError("A preview cannot choose M. Give bootstrap_size a number or a rule.")
    whole_number("check", check, least=0, most=_DATA_SETS)
    if (quantities if several else prior) is not None:
        raise ValueError("quantities is for one model, and prior for several. Leave the other out.")
    settings = Settings(evidence="bridge" if several else None)
    plan = Plan.of(settings, Choice(plate, sites, prior_sites), resampling)
    shared = {} if data is None else data, plan, resampling, Driver.of(progress), check
    result = _weights(model, prior, *shared) if several else _posterior(model, quantities, *shared)
    health.announce(result.problems)
    return result


def _posterior(
    source: Any,
    wanted: Names,
    data: Any,
    plan: Plan,
    resampling: Resampling,
    driver: Driver,
    check: int,
) -> Preview:
    model, own, resampling = opened(source, data, resampling)
    found, resampling = plan.problem(model, own, resampling)
    problem = _expandable(found)
    scheme = resampling.over(problem.units)
    standard = _standard(source, problem, scheme, driver)
    draws, left_out = _quantities(problem, scheme, standard, wanted)

    values = tables.pooled(draws)
    scaled, sd = standardised(values)
    positions = np.concatenate(standard.unconstrained)
    influences = influence(problem.densities(scheme)[0], problem.effects, positions, scaled)
    approximate = ApproximateMoments.of(influences, scheme)
    within, between = approximate.covariances(scaled.T @ scaled / len(scaled))
    index, table, errors = tables.labels(draws), None, None
    if check:
        # A skewed posterior, as of a rare event, responds unevenly to large shifts either way.
        shifts = approximate.linear_means[:, np.abs(np.mean(scaled**3, axis=0)).argmax()]
        chosen = _Checks.choose(approximate.suspicion, check, [shifts.argmin(), shifts.argmax()])
        fits, table = chosen.fit(problem, scheme, standard)
        exact = tables.columns({name: fits.values[name] for name in draws})
        exact = (exact - values.mean(0, float)) / np.where(sd > 0, sd, np.inf)
        distances = approximate.distances(exact.mean(1), exact.std(1), chosen.replicates)
        errors = pd.Series(np.sqrt(chosen.shares @ distances) * (sd > 0), index)

    scales = np.outer(sd, sd)
    moments = pd.DataFrame({"mean": values.mean(0, float), "sd": sd}, index)
    notes = list(problem.notes(scheme, problem.shared(scheme)))
    notes += [f"Site {listing(left_out)} is left out; see quantities=."] * bool(left_out)
    return Preview(
        table,
        errors,
        _message(standard),
        tuple(notes),
        moments,
        moments["mean"] + approximate.mean * sd,
        Covariance.of(within * scales, between * scales, index),
        scheme.size / scheme.num_units,
    )


def _quantities(
    problem: NumPyroProblem, scheme: Scheme, standard: Fits, wanted: Names
) -> tuple[tables.Draws, list[str]]:
    """The draws of the sites to approximate, and the names of those that are too large."""
    known = [name for name in problem.shared(scheme) if name in standard.values]
    names = [name for name in problem.facts.shown or known if name in known]
    names = names if wanted is None else list(names_among("quantities", wanted, known))
    fitting = affordable({k: standard.values[k][0, 0].size for k in names}, scheme.num_units)
    if not fitting or (wanted is not None and len(fitting) < len(names)):
        raise ValueError(
            f"Site {listing(names)} has too many entries for a preview. Name smaller ones in "
            "quantities=, such as a deterministic site that holds what you need."
        )
    return {k: standard.values[k] for k in fitting}, [k for k in names if k not in fitting]


def _weights(
    sources: Any,
    prior: Any,
    data: Any,
    plan: Plan,
    resampling: Resampling,
    driver: Driver,
    check: int,
) -> WeightsPreview:
    runs = {k: model_and_data(v, data) for k, v in sources.items() if isinstance(v, MCMC)}
    bound = bind_models({**sources, **runs}, data, plan.label_entries) | runs
    log_prior = np.log(prior_probabilities(prior, list(bound)))
    labelled = {**next(iter(bound.values()))[1], **data}
    candidates, resampling = candidates_of(bound, labelled, plan, resampling, None)
    scheme = resampling.over(next(iter(candidates.values())).problem.units)
    standards, expansions, messages = {}, [], []
    for name, candidate in candidates.items():
        with about(name):
            problem = _expandable(candidate.problem)
            density = problem.densities(scheme)[0]
            impossible = "it gives some row zero density" if candidate.impossible.any() else None
            if obstacle := impossible or obstacle_to_expansion(density):
                raise ValueError(f"It has no preview, since {obstacle}. Use bagjax.average.")
            standards[problem] = standard = _standard(sources[name], problem, scheme, driver)
        expansions.append(expansion(density, standard.unconstrained))
        messages += [f"Model {name!r}: {text}" for text in [_message(standard)] if text]
    evidences = [_evidence(each).log[0] for each in standards.values()]

    def weights(logs: ArrayLike) -> np.ndarray:
        return np.exp(reduce.model_weights(np.asarray(logs), log_prior).log_by_replicate)

    first, second = map(weights, log_evidences(expansions, evidences, scheme))
    if not np.isfinite(second).all():
        raise ValueError("A model has no finite density at its posterior mean. Use bagjax.average.")
    index, table, errors = pd.Index(list(candidates), name="model"), None, None
    if check:
        chosen = _Checks.choose(np.abs(first - second).sum(1), check)
        pairs = (chosen.fit(problem, scheme, each) for problem, each in standards.items())
        fits, checked = zip(*pairs, strict=True)
        exact = weights(np.column_stack([each.log_evidence for each in fits]))
        table = pd.concat(dict(zip(index, checked, strict=True)), names=["model"])
        gaps = abs(exact - second[chosen.replicates])
        errors = pd.Series(chosen.shares @ gaps, index)
    return WeightsPreview(
        table,
        errors,
        "\n".join(messages) or None,
        problem.notes(scheme, problem.kept)[:1],
        pd.Series(weights([evidences])[0], index, name="weight"),
        pd.DataFrame(second, columns=index).rename_axis("replicate"),
    )


def _expandable(found: ModelProblem) -> NumPyroProblem:
    problem = found.as_numpyro("A preview")
    if problem.model.has_shared_states:
        raise ValueError(
            "The model's rows share a discrete site, whose jumps a preview cannot see. Bag it."
        )
    apart = problem.likelihood_is_separable and problem.model.prior_is_separable
    if problem.model.method is Method.REPEAT and not apart:
        raise ValueError(
            "The model computes statistics of its data, such as a mean, and a preview cannot see "
            "how they would vary. Compute them before the model, or bag it."
        )
    return problem


def _standard(source: object, problem: NumPyroProblem, scheme: Scheme, driver: Driver) -> Fits:
    if isinstance(source, MCMC):
        return fits_of(source, problem, scheme)
    return driver.standard(problem, scheme)


def _evidence(standard: Fits) -> bridge.Estimate:
    return bridge.pooled(np.asarray(standard.log_evidence), np.asarray(standard.log_evidence_error))


def _message(standard: Fits) -> str | None:
    table = health.diagnostics(standard, "chain")
    if standard.log_evidence is not None:
        unsure = np.full(len(table), _evidence(standard).error[0] > health.MOST_EVIDENCE_ERROR)
        table["status"] = health.with_fault(table["status"], "evidence", unsure)
    return health.message(table, "preview")
