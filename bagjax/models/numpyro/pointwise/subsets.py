"""Sites on some of the rows, which the model picks out itself, as in `time[observed]`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bagjax.common.checks import Unsupported, listing
from bagjax.models.numpyro.attribution import Share, Shares
from bagjax.models.numpyro.binding import BoundModel, mask_of
from bagjax.models.numpyro.inputs import Inputs
from bagjax.models.numpyro.pointwise.recorded_sums import vary_with_rows
from bagjax.models.numpyro.pointwise.terms import Merged, emit_terms, log_prob, run_hiding
from bagjax.models.numpyro.rows import Choice, candidates
from bagjax.models.numpyro.sites import Axes, axes_of_length, is_prior

_REMEMBERED = 4


@dataclass(frozen=True, eq=False)
class OnAllRows(Merged):
    """Each row's term is the sum of its entries in those sites. A row with none is masked."""

    names: list[str]
    axes: Axes
    _known: list[tuple[dict[str, Any], Shares]] = field(default_factory=list)

    def __call__(self, **data: Any) -> None:
        shares, trace = self.shares(data), run_hiding(self.inner, data, self.names)
        name, axis = next(iter(self.axes.items()))
        terms = jnp.zeros(np.shape(data[name])[axis])
        unmasked = jnp.zeros(len(terms), bool)
        for name, share in shares.items():
            if name not in self.names:  # A row's own latent is a term of it too.
                unmasked |= (share.amounts > 0) & (not trace[name]["is_observed"])
                continue
            own = log_prob(trace[name])
            others = tuple(other for other in range(own.ndim) if other != share.axis)
            seen = jnp.broadcast_to(mask_of(trace[name]["fn"]), own.shape).any(others)
            terms, unmasked = (
                terms + _by_row(own.sum(others), share),
                unmasked | _by_row(seen, share),
            )
        emit_terms(self.names, terms, unmasked)

    def shares(self, data: dict[str, Any]) -> dict[str, Share]:
        for known, shares in self._known:
            if all(known[name] is data[name] for name in self.axes):
                return shares.sites
        if (found := Shares.of(BoundModel.of(self.inner, {}, data), self.axes)) is None:
            raise Unsupported(f"Site {listing(self.names)} does not grow with these rows.")
        self._known[_REMEMBERED:] = []
        self._known.append((data, found))
        return found.sites


def on_all_rows(model: BoundModel, inputs: Inputs, choice: Choice) -> Callable | None:
    sites, count = candidates(model.sites.observed, choice), inputs.longest
    if model.traced or not count or all(count in site.shape for site in sites.values()):
        return None
    if len(sites) == 1 and choice != Choice():  # The user has said that its entries are the rows.
        return None
    axes = axes_of_length(count, inputs.shapes)
    shares = Shares.of(model, axes)
    names = [name for name in sites if shares and name in shares.sites]
    if not shares or all((shares.sites[name].amounts == 1).all() for name in names):
        return None
    for name in vary_with_rows(model, inputs, {k for k in sites.keys() - names if not is_prior(k)}):
        raise Unsupported(
            f"Site {name!r} holds a total or a count of some rows, which could not be split into "
            "a term for each. Write it with one, as in factor(name, terms[censored]), or a "
            "Bernoulli for each row in place of a binomial for all."
        )
    return OnAllRows(model.function, names, axes, [(model.constant, shares)])


def _by_row(values: Any, share: Share) -> Any:
    """The sum of each row's entries. Where it has one at most, a lookup is quicker."""
    if share.amounts.max() > 1:
        return jax.ops.segment_sum(1.0 * values, share.rows, len(share.amounts), True).astype(
            values.dtype
        )
    places = np.where(share.amounts, np.cumsum(share.amounts), 0)
    return jnp.pad(values, (1, 0))[places]


class _Rule(NamedTuple):
    """Picks out the rows where a column has a value, which may be NaN."""

    entry: str
    value: float
    negated: bool

    def rows(self, data: dict[str, Any]) -> np.ndarray:
        column = np.asarray(data[self.entry], float)
        has = np.isnan(column) if np.isnan(self.value) else column == self.value
        return np.flatnonzero(has != self.negated)


@dataclass(frozen=True, eq=False)
class _WithOwnIndices:
    inner: Callable[..., object]
    indices: dict[str, _Rule]
    lengths: dict[str, _Rule]

    def __call__(self, **data: Any) -> None:
        found: dict[str, Any] = {name: rule.rows(data) for name, rule in self.indices.items()}
        found |= {name: len(rule.rows(data)) for name, rule in self.lengths.items()}
        self.inner(**data | found)


def with_own_indices(model: BoundModel, inputs: Inputs, _: Choice) -> Callable | None:
    """Entries that list the rows where a column is missing, or a flag is set, follow their rows."""
    count, sites, indices = inputs.longest, model.sites, {}
    observed = {length for site in sites.observed.values() for length in site.shape}
    for name, rows in inputs.arrays.items():
        if rows.ndim == 1 and rows.dtype.kind in "iu" and len(rows) < count:
            rules = _rules(inputs, flags=len(rows) in observed)
            if rule := next(
                (r for r in rules if np.array_equal(r.rows(inputs.arrays), rows)), None
            ):
                indices[name] = rule
    if not indices:
        return None
    # A whole number that equals their length may do so by chance.
    lengths = {
        argument: rule
        for name, rule in indices.items()
        for argument in model.size_arguments(len(inputs.arrays[name]))[-1]
    }
    for function in (_WithOwnIndices(model.function, indices, each) for each in ({}, lengths)):
        bound = BoundModel.of(function, {}, model.constant | model.traced)
        if Shares.of(bound, axes_of_length(count, inputs.shapes)):
            return function
    return None


def _rules(inputs: Inputs, flags: bool) -> Iterator[_Rule]:
    for entry, column in inputs.arrays.items():
        if column.shape == (inputs.longest,):
            values = [np.nan] * bool(np.isnan(column).any())
            values += [0.0, 1.0] * bool(flags and np.isin(column, [0, 1]).all())
            yield from (
                _Rule(entry, value, negated) for value in values for negated in (False, True)
            )
