"""How a fit was made: enough to say so, and to carry on from it given its model and data."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from bagjax._compat import runtime
from bagjax.core.schemes import Units
from bagjax.inference.settings import Settings
from bagjax.models.numpyro.rows import Choice
from bagjax.models.plan import Plan
from bagjax.models.problem import ModelProblem, Structure
from bagjax.models.templates import Data, Model, Template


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
    flat_priors: Sequence[str] = ()
    starts: dict[str, np.ndarray] | None = None  #: What `init` came to.
    #: These three are as in `Facts`.
    shared_groups: Sequence[str] = ()
    unit_specific: Sequence[str] = ()
    levels: dict[str, list[str]] | None = None
    starts_are_draws: bool = False

    @classmethod
    def of(cls, problem: ModelProblem, plan: Plan) -> "Recipe":
        labels, facts = problem.units.labels, problem.facts
        choice = asdict(plan.choice).items()
        return cls(
            asdict(plan.settings),
            runtime.versions(),
            {k: v if v is None or isinstance(v, str) else list(v) for k, v in choice},
            plan.label_entries,
            plan.ordered,
            list(problem.shapes),
            unit_of_row=None if labels is None else problem.units.of_row,
            unit_labels=labels and list(map(_plain, labels)),
            signature=problem.signature(facts.point),
            starts=problem.starts,
            starts_are_draws=problem.starts_are_draws,
            **facts._asdict(),
        )

    @property
    def plan(self) -> Plan:
        settings, choice = Settings(**self.settings), Choice(**self.choice)
        return Plan(settings, choice, self.label_entries, self.ordered)

    def structure(self, model: Model, data: Data) -> Structure:
        if isinstance(model, Template):
            version = tuple(map(int, self.versions["bagjax"].split(".")[:2]))
            model = model.as_saved(version, [*self.kept, *self.weighted_sites])
        return self.plan.structure(model, data)

    def problem(self, structure: Structure) -> ModelProblem:
        def units(unmasked: np.ndarray) -> Units:
            if self.unit_of_row is None:
                return Units.rows(unmasked)
            if len(self.unit_of_row) != len(unmasked):
                raise _changed()
            return Units(len(self.unit_labels or ()), self.unit_of_row, self.unit_labels)

        problem = structure.problem(self.plan.options(units, self.kept))
        self.check(problem)
        problem.starts, problem.starts_are_draws = self.starts, self.starts_are_draws
        return problem

    def check(self, problem: ModelProblem) -> None:
        found, expected = problem.signature(self.point), self.signature
        if found is None or expected is None or found.shape != expected.shape:
            raise _changed()
        if not np.allclose(found, expected, 1e-11, 1e-11) or set(self.kept) - problem.shapes.keys():
            raise _changed()


def _plain(label: object) -> object:
    if isinstance(label, tuple):  # Of a cell of two-way clusters.
        return list(map(_plain, label))
    return label if isinstance(label, int | float | str) else str(label)


def _changed() -> ValueError:
    return ValueError(
        "The model or its data are not the ones that this result was fitted to. Give it those, "
        "with the rows in the same order; or fit again."
    )
