"""Whether two fits, to separate data sets, agree."""

import pandas as pd

from bagjax.results.bagged import BaggedFit
from bagjax.results.standard import StandardFit
from bagjax.results.tables import Names


def overlap(
    first: BaggedFit | StandardFit,
    second: BaggedFit | StandardFit,
    sites: Names = None,
    level: float = 0.9,
) -> pd.DataFrame:
    """Whether two fits' central intervals meet, for each quantity that they share.

    Valid intervals from independent data sets meet with probability `level` squared or more. For
    two bagged fits, the column "standard_overlap" says the same of their standard posteriors.
    """
    for fit in (first, second):
        if not isinstance(fit, BaggedFit | StandardFit):
            raise ValueError(
                f"overlap takes two results of bagjax.bag, not a {type(fit).__name__}."
            )
    one, other = (fit.summary(sites, level)[["lower", "upper"]] for fit in (first, second))
    table = one.add_suffix("_first", axis=1).join(other.add_suffix("_second", axis=1), how="inner")
    if table.empty:
        raise ValueError("The two fits share no quantity. Give their sites the same names.")
    lower, upper = table[["lower_first", "lower_second"]], table[["upper_first", "upper_second"]]
    table["overlap"] = lower.max(axis=1, skipna=False) <= upper.min(axis=1, skipna=False)
    if isinstance(first, BaggedFit) and isinstance(second, BaggedFit):
        table["standard_overlap"] = overlap(first.standard, second.standard, sites, level)[
            "overlap"
        ]
    return table
