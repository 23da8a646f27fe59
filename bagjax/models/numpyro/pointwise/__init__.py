"""Rewrite a model so that it has a term for each row, which is what counts can multiply.

Each rewrite wraps the user's function in handlers, and leaves its posterior as it is. It looks at
the model's sites, and returns None if it has nothing to do.
"""

from dataclasses import replace

from bagjax.models.numpyro.binding import BoundModel, bind
from bagjax.models.numpyro.inputs import Inputs
from bagjax.models.numpyro.pointwise import (
    enumeration,
    gaps,
    loops,
    markov,
    recorded_sums,
    shared_states,
    subsets,
    sums,
    totals,
)
from bagjax.models.numpyro.rows import Choice
from bagjax.models.templates import Built

_REWRITES = (
    subsets.with_own_indices,
    gaps.with_proper_imputations,
    loops.stacked,
    sums.without_events,
    shared_states.in_one_state,
    markov.filtered,
    enumeration.summed_out,
    sums.row_by_row,
    recorded_sums.unsummed,
    totals.in_equal_shares,
    subsets.on_all_rows,
    shared_states.over_states,
)


def pointwise(inputs: Inputs, choice: Choice) -> tuple[Inputs, list[BoundModel]]:
    """The inputs with the rewritten function, and the ways to call that, as from `bind`."""
    try:
        ways = bind(inputs)
    except ValueError as error:
        if "carry" not in str(error):
            raise
        inputs = replace(inputs, function=markov.with_fitting_carries(inputs.function))
        ways = bind(inputs)
    for rewrite in () if isinstance(inputs.function, Built) else _REWRITES:
        if function := rewrite(ways[0], inputs, choice):
            inputs = replace(inputs, function=function)
            ways = bind(inputs)
    return inputs, ways
