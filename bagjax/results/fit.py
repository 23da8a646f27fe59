"""What a standard and a bagged posterior can both do with their draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from bagjax.models.numpyro.forward import transform
from bagjax.models.numpyro.problem import NumPyroProblem
from bagjax.models.problem import ModelProblem
from bagjax.results import tables
from bagjax.results.prediction.methods import Predicting
from bagjax.results.tables import Draws, Names


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Predicting):
    draws: Draws  #: By site, shaped (replicate or chain, draw, ...).
    diagnostics: pd.DataFrame  #: A row for each replicate or chain.
    #: The model and its data. They are not saved, and come back only if `load` is given them.
    problem: ModelProblem | None = field(default=None, kw_only=True)
    shown: list[str] | None = field(default=None, kw_only=True)  #: The default sites; None for all.
    #: For each site with an entry for each group, the groups' labels along its first axis.
    levels: dict[str, list[str]] = field(default_factory=dict, kw_only=True)

    def _labelled[Table: (pd.DataFrame, pd.Series)](self, table: Table, draws: Draws) -> Table:
        """A table of these sites' quantities, with groups under the user's own labels."""
        if not (labels := tables.users_labels(draws, self.levels)):
            return table
        return table.rename(index=labels)

    def _chosen(self, sites: Names) -> Draws:
        if sites is None and self.shown is not None:
            sites = [name for name in self.shown if name in self.draws]
        return tables.chosen(self.draws, sites)

    def _members(self, purpose: str) -> tuple[list[NumPyroProblem], list[Draws], np.ndarray]:
        problem, draws = self.for_prediction(purpose)
        return [problem], [draws], np.zeros((len(self.diagnostics), 1))

    def for_prediction(self, purpose: str) -> tuple[NumPyroProblem, Draws]:
        return self.problem_for(purpose).as_numpyro(purpose).with_statistics(self.draws)

    def problem_for(self, purpose: str) -> ModelProblem:
        if self.problem is None:
            raise ValueError(
                f"{purpose} needs the model and its data, which a saved result does not hold. "
                "Open it with bagjax.load(path, model=model, data=data)."
            )
        return self.problem

    def __getstate__(self) -> dict[str, Any]:
        # Compiled programs cannot be pickled, and results do get sent between processes.
        return vars(self) | {"problem": None}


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


def inherited_levels(
    draws: Draws, functions: dict[str, Callable[[Draws], Any]], levels: dict[str, list[str]]
) -> dict[str, list[str]]:
    """With those of each derived site whose entries follow some groups when they are reordered."""
    found = dict(levels)
    for name, function in functions.items():
        known = {k: v[0, :1] for k, v in draws.items() if k != name}
        for labels in {tuple(v) for v in found.values() if (len(v),) == draws[name].shape[2:3]}:
            order = np.roll(np.arange(len(labels)), 1)
            moved = {k: v[:, order] for k, v in known.items() if tuple(found.get(k, ())) == labels}
            expected = draws[name][0, :1][:, order]
            if np.allclose(transform(function, known | moved), expected, 1e-5):
                found[name] = list(labels)
    return found


def made_from(
    draws: Draws, functions: dict[str, Callable[[Draws], Any]], sites: Sequence[str]
) -> tuple[str, ...]:
    """These sites, and the derived ones that cannot be computed without them."""
    found = list(sites)
    for name, function in functions.items() if sites else ():
        try:
            transform(function, {k: v[0, :1] for k, v in draws.items() if k not in found})
        except KeyError:
            found.append(name)
    return tuple(found)
