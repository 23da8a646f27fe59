"""From the keywords that say how models are fitted, and a model with its data, to a problem."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from bagjax.common.checks import about, names_among
from bagjax.core.resampling import Resampling
from bagjax.core.schemes import Units
from bagjax.inference.settings import Settings
from bagjax.models.closed_form import ClosedForm, ClosedStructure
from bagjax.models.grouping import is_open, with_best_unit
from bagjax.models.numpyro.inputs import by_name
from bagjax.models.numpyro.rows import Choice
from bagjax.models.numpyro.structure import ModelStructure
from bagjax.models.problem import ModelProblem, Options, Structure
from bagjax.models.templates import Data, Model


@dataclass(frozen=True)
class Plan:
    settings: Settings
    choice: Choice
    label_entries: list[str]  #: Data entries that `clusters` and `strata` named.
    ordered: bool  #: Whether the rows are a series.

    @classmethod
    def of(cls, settings: Settings, choice: Choice, resampling: Resampling) -> "Plan":
        return cls(settings, choice, resampling.entries, resampling.block_length is not None)

    def structure(self, model: Model, data: Data) -> Structure:
        if isinstance(model, ClosedForm):
            return ClosedStructure.of(model, data, self.label_entries)
        return ModelStructure(*by_name(model, data), self.choice, self.label_entries)

    def options(
        self, units_for: Callable[[np.ndarray], Units], deterministic: Collection[str] | None
    ) -> Options:
        return Options(units_for, self.settings, self.ordered, deterministic)

    def problem(
        self,
        model: Model,
        data: Data,
        resampling: Resampling,
        deterministic: Collection[str] | None = None,
    ) -> tuple[ModelProblem, Resampling]:
        """The problem; and the resampling, with a label for each of the model's rows."""
        model, data = by_name(model, data)
        structure = self.structure(model, data)
        resampling = resampling.with_labels_from(data).on_rows(structure.source_rows)
        if not (structure.may_mask_rows or (structure.may_have_groups and is_open(resampling))):
            resampling.over(structure.num_rows)  # Refuses bad labels before anything compiles.
        if deterministic is not None:
            deterministic = names_among("deterministic", deterministic, structure.deterministic)
        return self.with_unit(
            {"": structure},
            resampling,
            lambda each: structure.problem(self.options(each.units, deterministic)),
            lambda problem: {"": problem},
        )

    def with_unit[T](
        self,
        structures: Mapping[str, Structure],
        resampling: Resampling,
        build: Callable[[Resampling], T],
        problems_in: Callable[[T], Mapping[str, ModelProblem]],
    ) -> tuple[T, Resampling]:
        """What `build` makes of the user's unit, or else of the best one for all these models."""
        factors = []
        for name, structure in structures.items():
            with about(name):
                structure.refuse_tied_rows(self.ordered, resampling.by_rows)
                factors.append(structure.factors(self.ordered) if is_open(resampling) else [])

        def checked(each: Resampling) -> T:
            problems = problems_in(built := build(each))
            for name, problem in problems.items() if any(factors) and each.reason else ():
                with about(name):
                    problem.check(each.over(next(iter(problems.values())).units))
            return built

        found = [each.categories(self.ordered) for each in structures.values() if any(factors)]
        return with_best_unit(factors, dict(ChainMap(*found)), resampling, checked)
