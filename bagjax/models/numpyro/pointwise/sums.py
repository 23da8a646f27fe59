"""Sites that give one log-probability for all their rows.

`to_event` is simply undone. Any other such total F, as of a summed `factor`, is split by running
the model on each row alone, under `vmap`, which compiles to about what a term for each row would.
If F = c + the sum of the rows' terms, then c = 2 F(a row) - F(two copies of it). That F does add
up is tested at three random points, on the data and on a bootstrap data set.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from bagjax.core.problem import Arrays
from bagjax.models.numpyro.binding import BoundModel, finite_points, take_rows
from bagjax.models.numpyro.inputs import Inputs
from bagjax.models.numpyro.pointwise.terms import (
    Merged,
    Site,
    emit_terms,
    latent_values,
    log_prob,
    run_apart,
    run_hiding,
)
from bagjax.models.numpyro.rows import Choice, candidates
from bagjax.models.numpyro.sites import Axes, EditSamples, axes_of_length, is_prior


def without_events(model: BoundModel, _: Inputs, choice: Choice) -> Callable | None:
    names = [name for name in lone_sites(model, choice) if model.sites.observed[name].has_to_event]

    def edit(site: Site) -> None:
        while site["name"] in names and isinstance(site["fn"], dist.Independent):
            site["fn"] = site["fn"].base_dist

    return EditSamples(model.function, edit) if names else None


@dataclass(frozen=True, eq=False)
class _RowByRow(Merged):
    names: list[str]
    axes: Axes
    sizes: tuple[str, ...]
    per_row: Axes
    #: A row of the data, from which to find c; None where that is 0.
    example: Arrays | None = None

    def __call__(self, **data: Any) -> None:
        trace = run_hiding(self.inner, data, self.names)
        values = latent_values(trace)

        def total(copies: int, *row: dict[str, Any]) -> jax.Array:
            given, own = (
                {k: jnp.stack([v] * copies, axes[k]) for k, v in each.items()}
                for each, axes in zip(row, (self.axes, self.per_row), strict=True)
            )
            found = run_apart(
                self.inner, data | given | dict.fromkeys(self.sizes, copies), values | own
            )
            return jnp.asarray(sum(log_prob(found[name]).sum() for name in self.names))

        rows = {k: data[k] for k in self.axes}, {k: values[k] for k in self.per_row}
        terms = jax.vmap(total, (None, self.axes, self.per_row))(1, *rows)
        if self.example is not None:
            own = {k: jnp.take(values[k], 0, axis) for k, axis in self.per_row.items()}
            rest = 2 * total(1, self.example, own) - total(2, self.example, own)
            numpyro.factor(f"(rest of {self.names[0]})", rest)
            terms -= rest
        emit_terms(self.names, terms)


def row_by_row(model: BoundModel, inputs: Inputs, choice: Choice) -> Callable | None:
    """None also where the totals do not add up, which `rows` then refuses."""
    names = [name for name in lone_sites(model, choice) if model.sites.observed[name].reads]
    read = frozenset().union(*(model.sites.observed[name].reads for name in names))
    if not names or (count := max(inputs.shapes[entry][0] for entry in read)) < 2:
        return None
    axes, rng = (
        axes_of_length(count, {k: v.shape for k, v in model.traced.items()}),
        np.random.default_rng(0),
    )
    points = finite_points(model, rng, [0.01, 0.3, 1.0])
    data_sets = model.traced, take_rows(model.traced, axes, rng.integers(count, size=count))

    def totals(bound: BoundModel) -> list[float]:
        runs = (bound.evaluate(point, data).log_probs for point in points for data in data_sets)
        return [sum(each.sum() for each in run.values()) for run in runs]

    for sizes in model.size_arguments(count):
        try:
            alone = model.select(axes, np.zeros(1, int), sizes).sites.latent
            shapes = {
                k: v.shape for k, v in model.sites.latent.items() if v.shape != alone[k].shape
            }
            plain = _RowByRow(model.function, names, axes, sizes, axes_of_length(count, shapes))
            example = {k: model.traced[k].take(0, axis) for k, axis in axes.items()}
            for function in (plain, replace(plain, example=example)):
                found = totals(BoundModel.of(function, model.traced, model.constant))
                if np.allclose(found, totals(model), 1e-9, 1e-9, equal_nan=True):
                    return function
        except Exception:  # The model has N built in, and may say so with any error.
            continue
    return None


def lone_sites(model: BoundModel, choice: Choice) -> list[str]:
    """The sites with one log-probability, unless they are the prior's."""
    sites = candidates(model.sites.observed, choice)
    sites = {name: site for name, site in sites.items() if site.shape or not is_prior(name)}
    lone = {name: site for name, site in sites.items() if max(site.shape, default=1) == 1}
    may_read = not model.traced or len(lone) == len(sites)
    return [name for name, site in lone.items() if (site.reads or may_read) and not site.restates]
