"""Totals that add up over the rows, but cannot be split, as when NumPy has done the summing.

Each row is given an equal share. No count can multiply that, so the rows must be physically
repeated, as for a model that computes a statistic. `weighting` sees to it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from bagjax.models.numpyro.binding import BoundModel, finite_points
from bagjax.models.numpyro.inputs import Inputs
from bagjax.models.numpyro.pointwise.recorded_sums import vary_with_rows
from bagjax.models.numpyro.pointwise.sums import lone_sites
from bagjax.models.numpyro.pointwise.terms import Merged, emit_terms, log_prob, run_hiding
from bagjax.models.numpyro.rows import Choice
from bagjax.models.numpyro.sites import Axes, axes_of_length


@dataclass(frozen=True, eq=False)
class InEqualShares(Merged):
    names: list[str]
    axes: Axes

    def __call__(self, **data: Any) -> None:
        trace, (entry, axis) = run_hiding(self.inner, data, self.names), min(self.axes.items())
        total, count = (
            sum(log_prob(trace[k]).sum() for k in self.names),
            np.shape(data[entry])[axis],
        )
        emit_terms(self.names, jnp.full(count, total / count))


def in_equal_shares(model: BoundModel, inputs: Inputs, choice: Choice) -> Callable | None:
    """None also where groups have effects, which equal shares would hide from `effects`."""
    sites, axes = model.sites, axes_of_length(inputs.longest, inputs.shapes)
    names = lone_sites(model, choice)
    if model.traced:
        names = [name for name in names if sites.observed[name].reads & axes.keys()]
    else:
        names = vary_with_rows(model, inputs, names)
    has_groups = any(
        site.size > 1 and (site.indexed_by is not None or site.has_hyperparameters)
        for site in sites.latent.values()
    )
    if not names or has_groups or not _adds_up(model, names, axes, inputs.longest):
        return None
    return InEqualShares(model.function, names, axes)


def _adds_up(model: BoundModel, names: list[str], axes: Axes, count: int) -> bool:
    """Whether further rows add the same to it in any company, but for a term of the data alone."""
    rng = np.random.default_rng(0)
    points, extra = finite_points(model, rng, [0.3, 1.0]), rng.integers(count, size=(2, count))

    def change(sizes: tuple[str, ...], *more: np.ndarray) -> float:
        bound = model.select(axes, np.concatenate([np.arange(count), *more]), sizes)
        one, other = (bound.evaluate(point).log_probs for point in points)
        return float(sum(np.sum(one[name] - other[name]) for name in names))

    for sizes in model.size_arguments(count)[::-1]:
        try:
            none, both = change(sizes), change(sizes, *extra)
            apart = change(sizes, extra[0]) + change(sizes, extra[1])
        except Exception:  # The model has N built in, and may say so with any error.
            continue
        return none != both and bool(np.isclose(none + both, apart, 1e-9, 0))
    return False
