"""Model criticism: how far the standard posterior's confidence can be trusted."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bagjax import mismatch
from bagjax.checks import listing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: The indices of a correct model scatter about 0 by chance, in small samples by nearly this much.
ALARMING = 0.3


@dataclass(frozen=True, eq=False, repr=False)
class Criticism:
    #: A row for each quantity: "mismatch", its "mcse", and whether the verdict rests on it.
    table: pd.DataFrame
    finite_sample: bool = False

    @property
    def overall(self) -> float:
        """The largest index; NaN if any is not available."""
        return float(self.table["mismatch"].max(skipna=False))

    @property
    def overall_mcse(self) -> float:
        if np.isnan(self.overall):
            return np.nan
        return float(self.table["mcse"].iloc[self.table["mismatch"].argmax()])

    @property
    def verdict(self) -> str:
        """What the indices mean, in a sentence."""
        judged = self.table[self.table["judged"]].dropna()
        if judged.empty:
            return (
                "Model fit cannot be judged: there are too few replicates, or the prior rather "
                "than the data decides these quantities."
            )
        # The largest of many noisy indices is large by chance, so the margin grows with them.
        least = judged["mismatch"] + NormalDist().inv_cdf(0.05 / len(judged)) * judged["mcse"]
        if least.max() <= ALARMING:
            worst = judged.loc[judged["mismatch"].idxmax()]
            return (
                "No clear sign that the standard posterior is overconfident: the largest mismatch "
                f"index is {worst['mismatch']:.2f} ± {worst['mcse']:.2f}, where 0 is a correct "
                "model and 1 the worst."
            )
        flagged = judged[least > ALARMING].sort_values("mismatch", ascending=False)
        index, error = flagged.iloc[0][["mismatch", "mcse"]]
        return (
            f"The standard posterior is overconfident about {listing(flagged.index, 4)}: a "
            f"mismatch index of {index:.2f} ± {error:.2f} means that the estimate varies between "
            f"data sets about {np.sqrt((1 + index) / (1 - index)):.1f} times as much as it claims."
        )

    def plot(self) -> "Figure":
        """Each quantity's index with two Monte Carlo errors, for the 30 largest."""
        from bagjax.results.plots import mismatch_indices

        return mismatch_indices(self.table, self.finite_sample, ALARMING)

    def __repr__(self) -> str:
        shown = self.table.to_string(float_format="{:.2f}".format, max_rows=20)
        return f"{shown}\n{self.verdict}"


def criticise(
    bagged: pd.DataFrame,
    standard: pd.DataFrame,
    ratio: float,
    judged: np.ndarray,
    prior: np.ndarray | None = None,
    num_units: int = 0,
) -> Criticism:
    """From the two summaries. With prior variances, the finite-sample indices."""

    def indices(standard_sd: np.ndarray, bagged_sd: np.ndarray) -> np.ndarray:
        if prior is None:
            return mismatch.asymptotic_index(standard_sd**2, bagged_sd**2, ratio)
        sizes = mismatch.best_size(standard_sd**2, bagged_sd**2, prior, num_units)
        return 2 * num_units / sizes - 1

    sd, bagged_sd = standard["sd"].to_numpy(), bagged["sd"].to_numpy()
    index, nudge = indices(sd, bagged_sd), 1e-3
    error = np.hypot(
        indices(sd - nudge * standard["mcse_sd"].to_numpy(), bagged_sd) - index,
        indices(sd, bagged_sd + nudge * bagged["mcse_sd"].to_numpy()) - index,
    )
    # The theory has every replicate's posterior as wide as the standard one, allowing for M. That
    # fails for the effect of a rare level, which some replicates lack, however right the model.
    regular = ratio * bagged["sd_within"].to_numpy() ** 2 < 2 * sd**2
    table = pd.DataFrame(
        {"mismatch": index, "mcse": error / nudge, "judged": judged & regular}, bagged.index
    )
    # A constant, such as the corner of a correlation matrix, has nothing to be wrong about.
    return Criticism(
        table[bagged_sd > 1e-12 * np.abs(bagged["mean"].to_numpy())], prior is not None
    )
