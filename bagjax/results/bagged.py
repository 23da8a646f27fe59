"""The result of `bagjax.bag`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from bagjax.common.checks import whole_number
from bagjax.core.driver import Driver, Growth, Run
from bagjax.core.problem import Fits
from bagjax.core.schemes import Scheme
from bagjax.inference.short.kernel import Schedule
from bagjax.models.numpyro.problem import NumPyroProblem
from bagjax.models.problem import ModelProblem, Structure, schedule_in, with_schedule
from bagjax.models.templates import Data, Model
from bagjax.results import health, judging, label_switching, tables
from bagjax.results.base import BaggedResult
from bagjax.results.control_variates import ControlVariates
from bagjax.results.criticism import Criticism
from bagjax.results.fit import Fit, derived, inherited_levels, made_from
from bagjax.results.growth import MAX_BOOTSTRAPS, growth_to, imprecision, relative_errors
from bagjax.results.recipe import Recipe
from bagjax.results.standard import StandardFit
from bagjax.results.tables import Covariance, Draws, Names
from bagjax.stats.reduce import Linear

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure

_ROWS_SHOWN = 12


@dataclass(frozen=True, eq=False, repr=False)
class BaggedFit(Fit, BaggedResult):
    """The equal mixture of the posteriors of B bootstrap data sets."""

    KIND: ClassVar[str] = "bag"

    standard: StandardFit
    scheme: Scheme
    recipe: Recipe
    notes: tuple[str, ...]  #: What was resampled and how, and what was left out.
    control_variates: ControlVariates | None = None
    schedule: Schedule | None = None  #: Of the short chains; None if all are long.
    _functions: dict[str, Any] = field(default_factory=dict)  #: Given to `derive`.
    _priors: Draws = field(default_factory=dict)  #: Prior variances by site, once computed.
    #: What replicates start from. It is not saved, and is fitted again if it is needed.
    _standard_fits: Fits | None = None

    @classmethod
    def of(cls, run: Run[ModelProblem], recipe: Recipe) -> "BaggedFit":
        problem, found = run.problem, run.replicates.values
        standard = StandardFit(
            {name: run.standard.values[name] for name in recipe.kept},
            health.diagnostics(run.standard, "chain"),
            recipe.flat_priors,
            problem=problem,
            shown=recipe.shown,
            levels=recipe.levels or {},
        )
        return cls(
            {name: found[name] for name in recipe.kept if name in found},
            health.diagnostics(run.replicates, "replicate"),
            standard,
            run.scheme,
            recipe,
            (*problem.notes(run.scheme, found), *run.notes),
            ControlVariates.of(run),
            schedule_in(run.standard),
            _standard_fits=run.standard,
            problem=problem,
            shown=recipe.shown,
            levels=standard.levels,
        )

    @property
    def clusters(self) -> list[Any] | None:
        """The cluster that each column of `counts` stands for: a pair, if they are two-way."""
        labels = self.recipe.unit_labels
        return labels and [tuple(each) if isinstance(each, list) else each for each in labels]

    @property
    def weighted_sites(self) -> tuple[str, ...]:
        return tuple(self.recipe.weighted_sites)

    @property
    def settings(self) -> dict[str, Any]:
        """The sampler's keywords, and the versions that ran."""
        return self.recipe.settings | {"versions": self.recipe.versions}

    @property
    def problems(self) -> str | None:
        """A message about the failed replicates, with remedies; None if all passed."""
        each = health.message(self.diagnostics, "bagged posterior", self.recipe.flat_priors)
        together = self.schedule and health.pooled_message(self.pooled_diagnostics)
        return "\n".join(filter(None, [each, together])) or None

    @cached_property
    def pooled_diagnostics(self) -> pd.DataFrame:
        """The checks of all the chains together, for up to 200 of the shared quantities."""
        left_out = {*self.recipe.unit_specific, *self._functions}
        draws = {k: values for k, values in self._chosen(None).items() if k not in left_out}
        return self._labelled(health.pooled_diagnostics(draws), draws)

    def label_switching(self, sites: Names = None) -> str | None:
        """A message about mixture components that swap places between replicates, if any do."""
        draws = self._chosen(sites)
        return label_switching.message(draws) if self.recipe.may_switch_labels else None

    def summary(
        self, sites: Names = None, level: float = 0.9, *, plain: bool = False
    ) -> pd.DataFrame:
        """A row for each quantity: its mean, sd, central interval, and their Monte Carlo errors.

        Control variates make these more accurate than the pooled draws', which `plain` gives.
        """
        draws = self._chosen(sites)
        health.announce(self.problems, self.label_switching(sites))
        table = tables.summary(draws, level, None if plain else self._linear(draws))
        return self._labelled(table, draws)

    def compare(self, sites: Names = None, level: float = 0.9) -> pd.DataFrame:
        """The summary, with the standard posterior's beside it in columns "standard_..."."""
        draws = self._chosen(sites)
        health.announce(self.standard.problems, self.problems, self.label_switching(sites))
        return self._labelled(self._compare(draws, level), draws)

    def covariance(self, sites: Names = None, *, plain: bool = False) -> Covariance:
        """The bagged covariance, and its parts within and between replicates."""
        draws = self._chosen(sites)
        health.announce(self.problems, self.label_switching(sites))
        parts = tables.covariance(draws, None if plain else self._linear(draws))
        return Covariance(*(self._labelled(self._labelled(m, draws).T, draws) for m in parts))

    def mismatch(self, sites: Names = None, finite_sample: bool = False) -> pd.Series:
        """Each quantity's mismatch index: near 0 the model fits, near 1 it is overconfident."""
        health.announce(self.standard.problems, self.problems)
        draws = self._judged(sites)
        labels = self._labelled(pd.Series(0, tables.labels(draws)), draws).index
        return self._criticism(draws, finite_sample).table["mismatch"].reindex(labels)

    def criticism(self, sites: Names = None, finite_sample: bool = False) -> Criticism:
        """The mismatch indices with their errors, the overall index, a verdict and a plot."""
        health.announce(self.standard.problems, self.problems)
        return self._criticism(self._judged(sites), finite_sample)

    def best_bootstrap_size(self, sites: Names = None) -> int:
        """The M whose bagged variance best matches the sampling variance, by this fit at M = N."""
        units = self.scheme.num_units
        indices = self._criticism(self._judged(sites), True).table["mismatch"]
        sizes = (2 * units / (1 + indices)).fillna(units)
        return int(np.clip(sizes.min() if len(sizes) else units, 1, 10 * units))

    def derive(self, **functions: Callable[[Draws], Any]) -> "BaggedFit":
        """This result with more sites, each a function of one draw's dictionary of sites."""
        draws = derived(self.draws, functions)
        shown = self.shown and [*self.shown, *functions]
        levels = inherited_levels(draws, functions, self.levels)
        specific = made_from(draws, functions, self.recipe.unit_specific)
        own = derived(self.standard.draws, functions)
        standard = replace(self.standard, draws=own, shown=shown, levels=levels)
        return replace(
            self,
            draws=draws,
            standard=standard,
            shown=shown,
            levels=levels,
            recipe=replace(self.recipe, unit_specific=specific),
            _functions=self._functions | functions,
            _priors={},
        )

    def extend(
        self,
        num_bootstraps: int | None = None,
        *,
        target_mcse: float | None = None,
        max_bootstraps: int = MAX_BOOTSTRAPS,
        progress: bool = True,
    ) -> "BaggedFit":
        """This result with more replicates: the same as if they had been asked for at first.

        Args:
            num_bootstraps: How many to add.
            target_mcse: Or add as many as it takes to bring the Monte Carlo error of every mean
                and sd under this share of the bagged sd.
            max_bootstraps: The most that `target_mcse` may lead to.
            progress: Whether to show progress bars.
        """
        if (num_bootstraps is None) == (target_mcse is None):
            raise ValueError(
                "Give extend either num_bootstraps, the number to add, or target_mcse."
            )
        by: int | Growth
        if num_bootstraps is None:
            by = growth_to(target_mcse, max_bootstraps, self._continued_by)
        else:
            by = whole_number("num_bootstraps", num_bootstraps, least=1)
        driver = Driver.of(progress)
        fit = self._continued_by(driver.extend(self._as_run(driver), by))
        health.announce(fit.problems, fit.label_switching())
        return fit

    @property
    def relative_mcse(self) -> float:
        """The largest Monte Carlo error of a mean or sd, as a share of its sd."""
        return float(relative_errors(self._moments(self._judged(None))).max())

    def shared_summary(self) -> pd.DataFrame:
        """The summary of the sites that B is chosen for, with no warnings."""
        draws = self._chosen(self.shared_sites or None)
        return tables.summary(draws, 0.9, self._linear(draws))

    def plot(self, sites: Names = None, level: float = 0.9) -> "Figure":
        """Standard against bagged densities and intervals, a panel for each quantity."""
        from bagjax.results.plots import MOST_PANELS, densities

        health.announce(self.standard.problems, self.problems)
        draws = self._chosen(sites)
        shown = tables.overview(draws, MOST_PANELS)
        summary = tables.summary_and_weights(shown, level, self._linear(shown))
        labels = tables.users_labels(draws, self.levels)
        bagged, beside = (
            {labels.get(name, name): values for name, values in each.items()}
            for each in (shown, tables.matching(self.standard.draws, shown))
        )
        return densities(
            bagged, *summary, beside, level, len(tables.labels(draws)), len(self.failed)
        )

    def to_datatree(self) -> "xarray.DataTree":
        """The result as ArviZ takes it. Its posterior is the mixture, as one chain."""
        from bagjax.results.export import bagged_tree

        health.announce(self.problems)
        return bagged_tree(self.draws, self.standard.draws, self.diagnostics, self.levels)

    def to_stored(self) -> dict[str, Any]:
        return {
            "draws": self.draws,
            "diagnostics": health.to_stored(self.diagnostics),
            "standard_draws": self.standard.draws,
            "standard_diagnostics": health.to_stored(self.standard.diagnostics),
            "resampler": self.scheme.to_stored(),
            "recipe": asdict(self.recipe) | {"shown": self.shown, "levels": self.levels},
            "notes": self.notes,
            "prior_variances": self._priors,
            "schedule": self.schedule and self.schedule._asdict(),
            "controls": self.control_variates and asdict(self.control_variates),
        }

    @classmethod
    def from_stored(cls, content: dict[str, Any]) -> "BaggedFit":
        chains = pd.DataFrame(content["standard_diagnostics"]).rename_axis("chain")
        recipe = Recipe(**content["recipe"])
        own: dict[str, Any] = {"shown": recipe.shown, "levels": recipe.levels or {}}
        return cls(
            content["draws"],
            pd.DataFrame(content["diagnostics"]).rename_axis("replicate"),
            StandardFit(content["standard_draws"], chains, recipe.flat_priors, **own),
            Scheme.from_stored(content["resampler"]),
            recipe,
            tuple(content["notes"]),
            ControlVariates(**content["controls"]) if content.get("controls") else None,
            Schedule(**content["schedule"]) if content.get("schedule") else None,
            _priors=content["prior_variances"],
            **own,
        )

    def with_model(self, model: Model, data: Data) -> "BaggedFit":
        """This result, rejoined with the model and data that it was fitted to."""
        return self.with_structure(self.recipe.structure(model, data))

    def with_structure(self, structure: Structure) -> "BaggedFit":
        problem = self.recipe.problem(structure)
        specific = self.recipe.unit_specific or problem.facts.unit_specific
        draws, status = self.draws, self.diagnostics["status"]
        if effects := problem.missing_effects(draws, self.standard.draws, self.scheme):
            draws = draws | effects.values
            status = health.with_fault(status, "effects", effects.failed & (status == health.OK))
        return replace(
            self,
            draws={name: draws[name] for name in self.standard.draws if name in draws},
            diagnostics=self.diagnostics.assign(status=status),
            standard=replace(self.standard, problem=problem),
            recipe=replace(self.recipe, unit_specific=specific),
            problem=problem,
        )

    @property
    def shared_sites(self) -> list[str]:
        """Those that M is chosen for. A group's own effect is not among them."""
        return [name for name in self._judged(None) if name not in self.recipe.group_effects]

    @property
    def verdict(self) -> str | None:
        """What the mismatch indices mean, in a sentence; None if they cannot be judged."""
        judged = self._judged(None)
        # Chains that went wrong would be read as a model that is wrong.
        if (
            self.standard.problems
            or self.label_switching()
            or not (judged and self.scheme.has_one_size)
        ):
            return None
        return self._criticism(judged, False).verdict

    def __repr__(self) -> str:
        table = self._compare(tables.overview(self._chosen(None), _ROWS_SHOWN), 0.9)
        shared = tuple(f"{name}[" for name in self.shared_sites)
        caution = imprecision(table[(table.index + "[").str.startswith(shared)])
        table = table[["mean", "sd", "lower", "upper", "standard_sd"]].rename_axis(None)
        table = self._labelled(table, self._chosen(None))
        hidden = len(tables.labels(self._chosen(None))) - len(table)
        text = table.to_string(float_format="{:.4g}".format)
        text += f"\n... and {hidden} more in summary()." if hidden else ""
        text += f"\n{caution}" if caution else ""
        return self._printed(
            "Bagged posterior", ", with 90% intervals.", text, self.label_switching()
        )

    def for_prediction(self, purpose: str) -> tuple[NumPyroProblem, Draws]:
        problem = self.problem_for(purpose).as_numpyro(purpose)
        return problem.with_statistics(self.draws, self.scheme, range(self.num_bootstraps))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_functions": {}, "_standard_fits": None}

    def _table(self, draws: Draws, level: float) -> pd.DataFrame:
        return tables.summary(draws, level)

    def _judged(self, sites: Names) -> Draws:
        """Unless they are named, not the units' own sites, which no replicate resamples."""
        draws = self._chosen(sites)
        own = self.recipe.unit_specific if sites is None else ()
        return {name: values for name, values in draws.items() if name not in own}

    def _linear(self, draws: Draws) -> Linear | None:
        return self.control_variates.linear(self.draws, draws) if self.control_variates else None

    def _moments(self, draws: Draws) -> pd.DataFrame:
        return tables.moments(draws, self._linear(draws))

    def _compare(self, draws: Draws, level: float) -> pd.DataFrame:
        standard = tables.chain_summary(tables.matching(self.standard.draws, draws), level)
        beside = standard[["mean", "sd", "lower", "upper"]].add_prefix("standard_")
        return tables.summary(draws, level, self._linear(draws)).join(beside)

    def _criticism(self, draws: Draws, finite_sample: bool) -> Criticism:
        units = self.scheme.num_units
        if not self.scheme.has_one_size or (finite_sample and self.bootstrap_size != units):
            raise ValueError(
                "The mismatch index needs bootstrap data sets of one size, and its finite-sample "
                "form needs that size to be N. Fit with bootstrap_size='N'."
            )
        prior = self._prior_variances(draws) if finite_sample else None
        return judging.criticism(self, draws, self._labelled(self._moments(draws), draws), prior)

    def _prior_variances(self, draws: Draws) -> np.ndarray:
        if not draws.keys() <= self._priors.keys():
            problem = self.problem_for("The finite-sample index")
            if (found := problem.prior_variances(self._derivations())) is None:
                return np.full(len(tables.labels(draws)), np.inf)  # The prior is taken as flat.
            self._priors.update(found)
        return np.concatenate([np.ravel(self._priors[name]) for name in draws])

    def _derivations(self) -> dict[str, Any]:
        if lost := [
            k for k in self.draws if k not in self.recipe.kept and k not in self._functions
        ]:
            raise ValueError(
                f"Site {lost} came from derive(), whose functions are not saved. Do this before "
                "derive(), on a result saved without such sites."
            )
        return self._functions

    def _as_run(self, driver: Driver) -> Run[ModelProblem]:
        problem, functions = self.problem_for("Adding replicates"), self._derivations()
        self.recipe.check(problem)
        if problem.has_changed():
            raise ValueError(
                "A global or other outside value that the model reads has changed since this "
                "result was fitted. Put it back, or fit again."
            )
        standard = self._standard_fits or driver.standard(problem, self.scheme)
        if self.schedule:
            standard = with_schedule(standard, self.schedule)
        own = {name: values for name, values in self.draws.items() if name not in functions}
        return Run(problem, self.scheme, standard, health.as_fits(own, self.diagnostics))

    def _continued_by(self, run: Run[ModelProblem]) -> "BaggedFit":
        return replace(
            self,
            draws=derived(run.replicates.values, self._functions),
            diagnostics=health.diagnostics(run.replicates, "replicate"),
            scheme=run.scheme,
            control_variates=ControlVariates.of(run),
            _standard_fits=run.standard,
        )
