"""Notice when a mixture's components have swapped places, between replicates or within them."""

from itertools import combinations

import numpy as np

from bagjax.common.checks import listing
from bagjax.results.tables import Draws

_MOST_COMPONENTS, _MOST_VALUES, _FEWEST_REPLICATES = 20, 400, 4
_DRAWS_EACH = 8


def message(draws: Draws) -> str | None:
    sites = [name for name, values in draws.items() if _switches(values)]
    scalars = {name: values for name, values in draws.items() if values.ndim == 2}
    if len(scalars) <= _MOST_COMPONENTS:
        pairs = [p for p in combinations(scalars, 2) if _switches(np.dstack([draws[k] for k in p]))]
        sites += [name for name in scalars if any(name in pair for pair in pairs)]
    if not sites:
        return None
    return (
        f"The values of site {listing(sites)} swap places between draws (label switching), "
        "so their summaries blend different components. Order the components in the model, or "
        "summarise what does not depend on their order, with derive() or predict()."
    )


def _switches(values: np.ndarray) -> bool:
    """Whether, once sorted, entries fall in groups far apart whose members differ by draw."""
    if values.ndim < 3 or len(values) < _FEWEST_REPLICATES or values[0, 0].size > _MOST_VALUES:
        return False
    draws = np.concatenate(values[:, :: max(values.shape[1] // _DRAWS_EACH, 1)])
    for axis in range(1, draws.ndim):
        if not 2 <= draws.shape[axis] <= _MOST_COMPONENTS:
            continue
        entries = np.moveaxis(draws, axis, -1)
        order = np.argsort(entries, axis=-1)
        ranked = np.take_along_axis(entries, order, -1)
        spread = ranked.std(0)
        apart = np.diff(ranked.mean(0)) > 3 * (spread[..., 1:] + spread[..., :-1])
        below = np.cumsum(2**order, axis=-1)[..., :-1]
        if (apart & (below != below[0]).any(axis=0)).any():
            return True
    return False
