"""Which observed sites are the rows to resample, judged from shapes alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bagjax.common.checks import Unsupported, listing, names_among, one_of
from bagjax.core.problem import Arrays
from bagjax.models.numpyro.sites import Observed, Sites, is_prior, parts_of

_CHOOSE = (
    "Name the sites that share the rows to resample with sites=[...] or plate=..., or name "
    "those that are not to be resampled with prior_sites=[...]."
)


@dataclass(frozen=True)
class Choice:
    """The keywords that settle what is ambiguous."""

    plate: str | None = None
    sites: Sequence[str] | str | None = None
    prior_sites: Sequence[str] | str | None = None


@dataclass(frozen=True)
class Rows:
    count: int
    sites: dict[str, int]  #: The weighted sites, and the axis along which each has its rows.

    def count_in(self, sites: Sites) -> int:
        """The number of rows where the same model is run on other data."""
        name, axis = next(iter(self.sites.items()))
        return sites.observed[name].shape[axis]

    def any(self, flags: Arrays) -> np.ndarray:
        """For each row, whether any of its flags is set, in any weighted site."""
        moved = (np.moveaxis(flags[name], axis, 0) for name, axis in self.sites.items())
        return np.any([each.reshape(self.count, -1).any(1) for each in moved], axis=0)


def find_rows(sites: Sites, choice: Choice) -> Rows:
    chosen = candidates(sites.observed, choice)
    axes = {name: _row_axis(name, site, choice.plate) for name, site in chosen.items()}
    for name, site in chosen.items():
        # A lone number is a penalty or a soft constraint only if it has nothing to do with data.
        is_data = not is_prior(name) and (choice.sites or (site.reads and not site.restates))
        if axes[name] is None and (is_data or set(axes.values()) == {None}):
            raise unsplit(name)
    weighted = {name: axis for name, axis in axes.items() if axis is not None}
    counts = {name: chosen[name].shape[axis] for name, axis in weighted.items()}
    if choice.sites is None:
        for name in _priors_on_coefficients(chosen, counts):
            del weighted[name], counts[name]
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise Unsupported(
            f"The observed sites differ in their number of rows: {found}. If they are parts of one "
            "data set, as deaths and censored times are, pass it whole with a flag for each row, "
            f"and take the parts in the model, as in time[died]. Otherwise: {_CHOOSE}"
        )
    rows = Rows(next(iter(counts.values())), weighted)
    if choice.sites is None:
        _refuse_unless_linked(sites, rows)
    return rows


def unsplit(name: str) -> Unsupported:
    return Unsupported(
        f"Site {name!r} gives one log-probability for all its data, which could not be split into "
        "a term for each row. If the rows are independent, leave out the sum over them. If it ties "
        "them together, as a Gaussian process does, a row cannot be copied: use a basis with far "
        f"fewer functions than rows. If it is part of the prior, pass prior_sites=[{name!r}]."
    )


def candidates(observed: dict[str, Observed], choice: Choice) -> dict[str, Observed]:
    """The sites that the keywords leave to be weighted."""
    if not observed:
        raise Unsupported(
            "The model has no observed site. Pass the response in data, and give it to "
            "numpyro.sample as obs=."
        )
    names = list(observed)
    # Sites that have been merged still go by their own names.
    known = {part: name for name in observed for part in (name, *parts_of(name))}
    if choice.sites is not None:
        names = [known[each] for each in names_among("sites", choice.sites, known)]
    if choice.prior_sites is not None:
        prior = [known[each] for each in names_among("prior_sites", choice.prior_sites, known)]
        names = [name for name in names if name not in prior]
    if choice.plate is not None:
        one_of("plate", choice.plate, {p: None for site in observed.values() for p in site.plates})
        if choice.sites is None:
            names = [name for name in names if choice.plate in observed[name].plates]
    if not names:
        raise Unsupported(
            "sites, prior_sites and plate leave no observed site to weight. "
            f"The observed sites are {listing(observed)}."
        )
    return {name: observed[name] for name in names}


def _priors_on_coefficients(sites: dict[str, Observed], counts: dict[str, int]) -> list[str]:
    """Penalties that read no data, and sites that observe latents, unless as long as the rows."""
    has_data = any(sites[name].reads for name in counts)
    suspects = [
        name
        for name in counts
        if sites[name].restates or (has_data and sites[name].is_factor and not sites[name].reads)
    ]
    lengths = {count for name, count in counts.items() if name not in suspects}
    return [name for name in suspects if lengths and counts[name] not in lengths]


def _row_axis(name: str, site: Observed, plate: str | None) -> int | None:
    long_axes = [axis for axis, length in enumerate(site.shape) if length > 1]
    if not long_axes:
        return None
    observations, log_probs = math.prod(site.value_shape), math.prod(site.shape)
    square = len({site.shape[axis] for axis in long_axes}) < len(long_axes)
    if (square and len(site.plates) < 2) if site.is_factor else (1 < observations < log_probs):
        raise Unsupported(
            f"Site {name!r} broadcasts to a table of shape {site.shape}, which counts each "
            "observation many times. Give the observations and the distribution's parameters the "
            "same shape: look for a column, such as y[:, None], that meets a vector."
        )
    if plate in site.plates:
        return site.plates[plate]
    if len(site.plates) > 1 or any(axis != long_axes[0] for axis in site.plates.values()):
        raise Unsupported(
            f"Site {name!r} has shape {site.shape} and lies in plate(s) {listing(site.plates)}, "
            "which leaves open what one unit is. Put the units in a plate, and name it with "
            "plate=..."
        )
    return long_axes[0]


def _refuse_unless_linked(sites: Sites, rows: Rows) -> None:
    """Equal length proves nothing: sites are on the same rows if they share a plate, data, or a
    latent of the rows."""
    own = {name for name, shape in sites.reported.items() if rows.count in shape}
    own = own.union(*(site.holds for site in sites.observed.values()))
    links = {
        name: {("plate", each) for each in sites.observed[name].plates}
        | {("data", each) for each in sites.observed[name].reads}
        | {("site", k) for k in sites.parents[name] & own}
        for name in rows.sites
    }
    first, *apart = rows.sites
    reached = links[first]
    while joined := [name for name in apart if links[name] & reached]:
        reached = reached.union(*(links[name] for name in joined))
        apart = [name for name in apart if name not in joined]
    if apart:
        raise Unsupported(
            f"Sites {first!r} and {listing(apart)} have the same length but share no plate and no "
            f"data, so they may be the same rows or separate data sets. {_CHOOSE}"
        )
