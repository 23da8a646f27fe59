"""Forecasts of a series that feeds on its own values, where the new data leave those out.

A placeholder would be fed back too. So the model is called with None in their place, as NumPyro's
`Predictive` would call it, and draws each value before it needs it.
"""

from collections.abc import Callable
from typing import Any

import numpyro
import numpyro.distributions as dist

from bagjax.models.numpyro.inputs import named_arguments
from bagjax.models.numpyro.pointwise.terms import run_hiding
from bagjax.models.numpyro.weighted_model import WeightedModel


def running_free(model: WeightedModel, absent: frozenset[str]) -> tuple[Callable, frozenset[str]]:
    """The function to run, and the entries that it still lacks."""
    sites, arguments = model.sites, named_arguments(model.inputs.original) or {}
    optional = absent & {name for name, each in arguments.items() if each.default is None}
    fed_back = {k: optional & sites.needs[k] & sites.observed[k].observes for k in model.rows.sites}
    names = [name for name, entries in fed_back.items() if entries]
    if not (entries := frozenset[str]().union(*map(fed_back.__getitem__, names))):
        return model.function, absent

    def run(**data: Any) -> None:
        trace = run_hiding(model.function, data | dict.fromkeys(entries), names)
        for name in names:
            value = trace[name]["value"]
            numpyro.sample(
                name, dist.Delta(value, event_dim=trace[name]["fn"].event_dim), obs=value
            )

    return run, absent - entries
