"""Control variates for a bagged fit: each replicate's linear approximation, from its counts."""

from dataclasses import dataclass

import numpy as np

from bagjax.posteriors.job import Job
from bagjax.posteriors.model.influence import affordable, standardised
from bagjax.posteriors.plan import AnyJob
from bagjax.resample import Resampler
from bagjax.results import tables
from bagjax.results.tables import Draws

#: So many draws, over all replicates, fix the covariances to within 1%.
_DRAWS, _QUANTITIES_AT_ONCE = 16_000, 256


@dataclass(frozen=True, eq=False)
class Controls:
    """The score is the slope of a replicate's log likelihood over some latent sites.

    Over counts, its mean is exactly 0 and its covariance is exactly known. Any quantity moves by
    about the score times its posterior covariance with those sites, so derived ones are served too.
    """

    sites: list[str]
    scores: np.ndarray  #: (replicate, entry of the sites)
    covariance: np.ndarray

    @classmethod
    def of(cls, job: AnyJob, resampler: Resampler) -> "Controls | None":
        if not (resampler.can_be_controlled and isinstance(job, Job)):
            return None
        draws, latent = job.standard["draws"], job.weighting.binding.sites.latent
        sizes = {k: draws[k][0, 0].size for k in job.bagged(resampler) if k in latent}
        if not (sites := affordable(sizes, resampler.num_units)):
            return None
        quantities, sd = standardised(tables.pooled({name: draws[name] for name in sites}))
        slopes = job.influence(resampler, job.unconstrained, quantities).slopes
        correlation = quantities.T @ quantities / len(quantities)
        precision = np.linalg.pinv(correlation, 1e-10, hermitian=True) / np.where(sd > 0, sd, 1)
        slopes = np.nan_to_num(slopes, posinf=0, neginf=0) @ precision
        slopes, covariance = resampler.spread(slopes)
        return cls(sites, resampler.sums(slopes), covariance)

    def linear(self, draws: Draws, wanted: Draws) -> np.ndarray:
        """For `wanted` quantities of a fit with these draws: (quantity, replicate), with sd 1."""
        count, length = draws[self.sites[0]].shape[:2]
        step = max(length // max(_DRAWS // count, 8), 1)

        def within(values: np.ndarray) -> np.ndarray:
            return (values - values.mean(1, float, keepdims=True)).reshape(-1, values.shape[2])

        with np.errstate(all="ignore"):
            own = within(tables.columns({name: draws[name][:, ::step] for name in self.sites}))
            columns = tables.columns({name: values[:, ::step] for name, values in wanted.items()})
            starts = range(0, columns.shape[2], _QUANTITIES_AT_ONCE)
            blocks = (within(columns[..., start : start + _QUANTITIES_AT_ONCE]) for start in starts)
            slopes = np.concatenate([block.T @ own for block in blocks])
            variances = np.sum(slopes @ self.covariance * slopes, axis=1, keepdims=True)
            return np.nan_to_num(slopes @ self.scores.T / np.sqrt(variances), posinf=0, neginf=0)
