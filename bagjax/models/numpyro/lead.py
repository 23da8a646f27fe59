"""Fitted rows that go before the new ones, for a model that counts or numbers its own labels.

On the new rows alone, `np.unique` would find other levels, and number them otherwise. So the model
is given a fitted row of each level first, and what it says of those is left out.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bagjax.models.numpyro.binding import take_rows
from bagjax.models.numpyro.inputs import PANDAS
from bagjax.models.numpyro.sites import Shape, Sites
from bagjax.models.numpyro.weighted_model import WeightedModel


class Lead(NamedTuple):
    num_rows: int = 0
    sites: Sites | None = None  #: Of the model on these rows alone.

    def part(self, name: str, shape: Shape, total: int) -> tuple[slice, ...]:
        """What belongs to the new rows of a site with this shape, among so many rows in all."""
        if not self.sites or name not in self.sites.observed.keys() | self.sites.reported.keys():
            return ()
        pairs, is_observed = (
            zip(self.sites.shape(name), shape, strict=True),
            name in self.sites.observed,
        )
        # Only an observed site can be known to be on a subset of the rows.
        has_rows = [
            (a == self.num_rows and b == total) or (is_observed and a != b) for a, b in pairs
        ]
        if is_observed and not any(has_rows):  # None of the new rows is in its subset.
            has_rows[:1] = [True]
        return tuple(
            slice(n * rows, None) for n, rows in zip(self.sites.shape(name), has_rows, strict=False)
        )


def with_lead(model: WeightedModel, data: dict[str, Any]) -> tuple[dict[str, Any], Lead]:
    """The data to run on. They are as given unless the model may look at its labels' values."""
    has_levels = any(site.indexed_by is not None for site in model.sites.latent.values())
    columns = label_columns(model, model.inputs.given)
    if model.traced or model.sizes is None or not (has_levels and columns):
        return data, Lead()
    rows = first_of_each_level(model, model.rows.count)
    try:
        sites = model.select(model.axes, rows, model.sizes).sites
    except Exception:  # They lack some other kind of row, which it may say with any error.
        rows, sites = np.arange(model.rows.count), model.sites
    return after_fitted(model, rows, data), Lead(len(rows), sites)


def first_of_each_level(model: WeightedModel, most_levels: int) -> np.ndarray:
    """The rows at which some label appears for the first time."""
    columns = label_columns(model, model.inputs.given).values()
    firsts = [np.flatnonzero(~each.duplicated()) for each in columns]
    return np.unique([row for each in firsts if len(each) <= most_levels for row in each]).astype(
        int
    )


def after_fitted(model: WeightedModel, rows: np.ndarray, data: dict[str, Any]) -> dict[str, Any]:
    """The data, with these fitted rows before their own."""
    lead, joined = take_rows(model.inputs.given, model.axes, rows), {}
    for name, axis in model.axes.items():
        if isinstance(first := lead[name], PANDAS):
            joined[name] = pd.concat([first, type(first)(data[name])], ignore_index=True)
        else:
            joined[name] = np.concatenate([first, data[name]], axis)
    return data | joined | dict.fromkeys(model.sizes or (), np.shape(joined[name])[axis])


def refuse_renumbering(
    model: WeightedModel, data: dict[str, Any], name: str, is_effect: bool
) -> None:
    """For a site to which these data add levels."""
    new = label_columns(model, data)
    for key, fitted in label_columns(model, model.inputs.given).items():
        unseen = sorted(set(new[key].dropna()) - set(fitted))
        counts_it = unseen and fitted.nunique() in model.sites.reported[name]
        if counts_it and not (is_effect and unseen[0] > max(fitted.dropna())):
            raise ValueError(
                f"{key[0]!r} holds the label {unseen[0]}, for which site {name!r} has no level. "
                "Give new groups labels that sort after the fitted ones, or pass groups='new'."
            )


def label_columns(
    model: WeightedModel, data: dict[str, Any]
) -> dict[tuple[str, object], pd.Series]:
    """The columns that hold text or whole numbers in the fitted data."""

    def table(value: Any, axis: int) -> pd.DataFrame:
        if isinstance(value, pd.DataFrame):
            return value
        array = np.moveaxis(np.asarray(value), axis, 0)
        return pd.DataFrame(array.reshape(len(array), -1))

    found = {}
    for name, axis in () if model.traced else model.axes.items():
        given = table(data[name], axis)
        for key, fitted in table(model.inputs.given[name], axis).items():
            if key in given and (fitted.dtype.kind != "f" or (fitted.dropna() % 1 == 0).all()):
                found[name, key] = given[key]
    return found
