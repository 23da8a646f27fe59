"""Chains' diagnostics as a table, and failures as sentences that say what to do."""

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from bagjax.common.checks import ConvergenceWarning, listing
from bagjax.core.problem import Arrays, Fits
from bagjax.results import tables
from bagjax.stats import pooled
from bagjax.stats.control_variates import FEWEST_REPLICATES

OK = "ok"
#: In nats. An error of this size moves a weight by at most 0.08.
MOST_EVIDENCE_ERROR = 0.3
#: Each holds for any model. None says to non-centre, which the sampler tries by itself.
_REMEDIES = {
    "not finite": "look for overflow, or a logarithm or root of a negative number, in the model",
    "divergences": "the posterior has a funnel or a sharp edge that the sampler could not "
    "follow, and chains that passed may miss it too; look for a parameter that the data hardly "
    "determine, and narrow its prior",
    "tree depth": "some direction is far wider than the rest; raise max_tree_depth, or narrow the "
    "prior of a parameter that the data hardly determine",
    "r_hat": "the chain drifts or jumps between modes; raise num_warmup, or look for parameters "
    "that the data cannot tell apart",
    "low ess": "raise num_draws and num_standard_draws; if that does not help, look for a funnel, "
    "from a scale that the data hardly determine, and narrow its prior",
    "effects": "some group's effects are too far from normal to be drawn reliably given the shared "
    "parameters, which are sound; take the effects from fit.standard",
    "no mode": "the posterior has no peak that a normal fits; use evidence='bridge'",
    "evidence": "the posterior is too far from normal for its log evidence to be known within "
    f"{MOST_EVIDENCE_ERROR}; use evidence='bridge' with a larger target_ess",
    "not converged": "the chains keep to different sets of models; drop or group variables that "
    "are nearly collinear, or set a max_size that allows enumeration",
    "runs disagree": "raise max_generations",
    "chains disagree": "there may be several modes; compare the chains' draws, and rule out with "
    "priors or init any that make no sense",
}
_COLUMNS = (
    "ess_bulk",
    "r_hat",
    "divergences",
    "max_depth_hits",
    "accept_rate",
    "step_size",
    "iterations",
    "gradients",
    "attempts",
)


def diagnostics(fits: Fits, unit: str) -> pd.DataFrame:
    """A row for each fit: its status, and then its statistics."""
    faults, status = _in_order(fits.faults), np.full(fits.size, OK, object)
    for row in np.flatnonzero(fits.failed):
        status[row] = ", ".join(name for name in faults if fits.faults[name][row])
    names = dict.fromkeys([*_COLUMNS, *sorted(fits.statistics)])
    columns = {name: fits.statistics[name] for name in names if name in fits.statistics}
    return pd.DataFrame({"status": status.tolist()} | columns).rename_axis(unit)


def as_fits(values: Arrays, table: pd.DataFrame) -> Fits:
    """The inverse of `diagnostics`."""
    found = table["status"].str.get_dummies(", ").astype(bool).drop(columns=OK, errors="ignore")
    faults, statistics = (
        {str(name): column.to_numpy() for name, column in each.items()}
        for each in (found, table.drop(columns="status"))
    )
    return Fits(values, faults, statistics)


def with_fault(status: pd.Series, fault: str, found: np.ndarray) -> pd.Series:
    return status.mask(found, (status + f", {fault}").str.removeprefix(f"{OK}, "))


def failed(table: pd.DataFrame) -> np.ndarray:
    return np.flatnonzero(table["status"].to_numpy() != OK)


def message(table: pd.DataFrame, whole: str, flat_priors: Collection[str] = ()) -> str | None:
    """What failed and how to mend it, or None if nothing did."""
    count, unit = len(failed(table)), table.index.name
    if not count:
        return None
    lines = [
        f"{count} of {len(table)} {unit}s failed their checks. They are still "
        f"part of the {whole}, since dropping them would bias it, so it may be wrong."
    ]
    faults = {int(row): table["status"].iloc[row].split(", ") for row in failed(table)}
    for fault in _in_order({name for names in faults.values() for name in names}):
        which = [row for row, names in faults.items() if fault in names]
        remedy = _REMEDIES.get(fault, "see the diagnostics")
        lines.append(f"  {fault} in {unit} {listing(which)}: {remedy}.")
    if flat_priors:
        lines.append(
            f"  Site {listing(flat_priors)} has a flat prior, which can leave the posterior "
            "improper: give it a proper one."
        )
    return "\n".join(lines)


def pooled_diagnostics(draws: tables.Draws) -> pd.DataFrame:
    """A row for each quantity checked: its status, and then its statistics."""
    sizes = [values[0, 0].size for values in draws.values()]
    starts = np.cumsum([0, *sizes])
    places = np.concatenate([*map(np.add, starts, pooled.spread_evenly(sizes))])
    columns, index = pooled.some_columns(list(draws.values())), tables.labels(draws)[places]
    if len(columns) < FEWEST_REPLICATES:  # The trial, which has more, has vouched for them.
        return pd.DataFrame({"status": OK} | dict.fromkeys(pooled.Pooled._fields, np.nan), index)
    found = pooled.Pooled.of(columns)
    faults = found.faults(len(columns), pooled.OF_RESULT)
    return diagnostics(Fits({}, faults, {}), "").set_axis(index).assign(**found._asdict())


def pooled_message(table: pd.DataFrame) -> str | None:
    if not len(rows := failed(table)):
        return None
    return (
        f"Taken together, the short chains have not settled in {listing(table.index[rows], 4)}, so "
        "the bagged posterior may be wrong. Fit again with target_ess=100, for long chains."
    )


def standard_first(problems: str | None) -> str | None:
    """What is printed above every number of a result whose standard fit failed."""
    return problems and f"The standard fit failed, so do not rely on the numbers below. {problems}"


def _in_order(faults: Collection[str]) -> list[str]:
    """Every fault, whether or not it has a remedy."""
    return [name for name in dict.fromkeys([*_REMEDIES, *sorted(faults)]) if name in faults]


def announce(*accounts: str | None) -> None:
    """Warn on behalf of the caller's caller."""
    for text in filter(None, accounts):
        warnings.warn(text, ConvergenceWarning, stacklevel=3)


def to_stored(table: pd.DataFrame) -> dict[str, Any]:
    return {"status": table["status"].tolist()} | {
        name: table[name].to_numpy() for name in _COLUMNS if name in table
    }
