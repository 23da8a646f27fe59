"""NaN in the data is for the model to handle, by a mask or by imputing it. One that it does not
handle is refused: if it makes a density or a gradient NaN, or passes for a number in a comparison.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from bagjax.common.checks import Unsupported
from bagjax.core.problem import Arrays
from bagjax.models.numpyro.binding import BoundModel, bind, close, finite_points, random_points
from bagjax.models.numpyro.inputs import PANDAS, Inputs, missing_values

_POINTS, _MOST_FILLS = 20, 6


@contextmanager
def blaming_gaps(inputs: Inputs) -> Iterator[None]:
    """If the model fails, and would not with them filled in."""
    try:
        yield
    except ValueError as error:
        if isinstance(error, Unsupported) or not (gaps := inputs.gaps):
            raise
        given = inputs.given | {name: _filled(inputs.given[name], 1.0) for name in gaps}
        arrays = inputs.arrays | {k: _filled(v, 1.0) for k, v in inputs.arrays.items() if k in gaps}
        bind(replace(inputs, given=given, arrays=arrays))
        raise missing_values(*next(iter(gaps.items()))) from error


def refuse_unhandled_gaps(inputs: Inputs, model: BoundModel) -> None:
    if not (gaps := inputs.gaps):
        return
    rng = np.random.default_rng(0)
    runs = [
        model.evaluate(point).log_probs for point in islice(random_points(model, rng, 0.3), _POINTS)
    ]
    spoilt = [~np.any([np.isfinite(run[name]) for run in runs], axis=0) for name in runs[0]]
    for name, flags in gaps.items():
        for terms in (each for each in spoilt if each.any()):
            rows: Any = True
            if len(flags) in terms.shape:
                rows = (
                    np.moveaxis(terms, terms.shape.index(len(flags)), 0)
                    .reshape(len(flags), -1)
                    .any(1)
                )
            if (reaching := (flags.T & rows).T).any():
                raise missing_values(name, reaching)
    if any(each.any() for each in spoilt):
        return  # Something else is wrong, which the usual checks will name.
    (point,) = finite_points(model, rng, [0.3])
    for name in (name for name in gaps if _passes_for_a_number(model, name, point)):
        raise missing_values(name, gaps[name], ", which the model takes for a number")
    if not model.has_finite_gradient(point):
        # A mask keeps an observation's NaN from the gradient, but not a covariate's.
        observed = {site.entry for site in model.sites.observed.values() if site.is_masked}
        name = min(gaps, key=observed.__contains__)
        raise missing_values(name, gaps[name], ", which makes the density's gradient NaN")


def _passes_for_a_number(model: BoundModel, name: str, point: Arrays) -> bool:
    """Whether the model treats NaN as it does a range of numbers, though not as it does all."""
    given, expected = (model.constant | model.traced)[name], model.evaluate(point).log_probs

    def is_same(fill: float) -> bool:
        filled = {name: _filled(given, fill)}
        try:
            if model.traced and name in model.traced:
                found = model.evaluate(point, model.traced | filled)
            else:
                found = BoundModel.of(
                    model.function, model.traced, model.constant | filled
                ).evaluate(point)
        except Exception:  # Its shapes follow the gaps, so it knows of them.
            return False
        return all(close(each, found.log_probs.get(k, np.zeros(0))) for k, each in expected.items())

    numbers = given.select_dtypes(float) if isinstance(given, pd.DataFrame) else given
    values = np.unique(np.asarray(numbers, float))[:-1]
    fills = values if len(values) <= _MOST_FILLS else values[[0, -1]]
    alike = [fill for fill in fills if is_same(fill)]
    return len(alike) < len(fills) and any(is_same(fill - 1e-3 * np.ptp(values)) for fill in alike)


def _filled(value: Any, fill: float) -> Any:
    return (
        value.fillna(fill) if isinstance(value, PANDAS) else np.where(np.isnan(value), fill, value)
    )
