"""Move the last rows outside the data's range, to see whether a model takes their extremes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpyro import validation_enabled

from bagjax._compat import runtime
from bagjax.core.problem import Arrays
from bagjax.models.numpyro.binding import BoundModel, Evaluation

#: A data entry, and its column if it is a DataFrame.
_Column = tuple[str, Any]


def with_late_extremes(model: BoundModel, count: int, point: Arrays) -> Iterator[Evaluation]:
    """The model with those rows above the range, and then below. Columns stay as they are if
    moving them would change its shapes, as labels that it counts would."""
    data: dict[str, Any] = model.traced or model.constant
    columns: list[_Column] = [
        (name, key)
        for name, value in data.items()
        if getattr(value, "shape", ()) and value.shape[0] >= count
        for key in (value if isinstance(value, pd.DataFrame) else [None])
    ]

    def moved(some: list[_Column], sign: int) -> dict[str, Any]:
        found = {k: v.copy() if isinstance(v, pd.DataFrame) else v for k, v in data.items()}
        for name, key in some:
            holder, place = (found, name) if key is None else (found[name], key)
            holder[place] = _moved(holder[place], sign, min(3, max(count // 4, 1)))
        return found

    def bound(some: list[_Column], sign: int) -> BoundModel | None:
        try:
            other = BoundModel.of(model.function, {}, moved(some, sign))
        except Exception:  # It may say with any error that it cannot take such values.
            return None
        shapes = [{k: v.shape for k, v in each.sites.latent.items()} for each in (model, other)]
        return (
            other
            if shapes[0] == shapes[1] and other.sites.observed.keys() == model.sites.observed.keys()
            else None
        )

    for sign in (1, -1):
        if model.traced:
            yield model.evaluate(point, moved(columns, sign))
            continue
        # The rows may lie outside the model's support, which is no matter here.
        with runtime.TRACING, validation_enabled(False), np.errstate(all="ignore"):
            other = bound(columns, sign) or bound([c for c in columns if bound([c], sign)], sign)
            found = other and other.evaluate(point)
        if found:
            yield found


def _moved(value: Any, sign: int, rows: int) -> Any:
    array = np.array(value)
    if array.dtype.kind in "fi":
        array[-rows:] = 0 * array[-rows:] + sign * (3 * np.abs(np.nan_to_num(array)).max() + 1)
    elif array.dtype.kind in "ub" and (array[:-1] == array[-1]).any():
        array[-1] = array.max() if sign > 0 else array.min()
    else:
        return value
    return pd.Series(array, value.index) if isinstance(value, pd.Series) else array
