"""`bagjax.bag`: the bagged posterior of a NumPyro model."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd

from bagjax import runtime
from bagjax.checks import listing, names_among
from bagjax.posteriors.model.density import Density
from bagjax.posteriors.model.rows import Choice
from bagjax.posteriors.model.weighting import Method, Survey, Weighting, find_weighting
from bagjax.posteriors.nuts.fits import fit_standard
from bagjax.posteriors.nuts.placement import Programs
from bagjax.posteriors.nuts.settings import Settings
from bagjax.resample import Resampling
from bagjax.results import health
from bagjax.results.bagged import BaggedFit
from bagjax.results.standard import StandardFit

#: A deterministic site with an entry for each row is kept unasked only up to this size.
_MOST_ROW_VALUES = 1000


def bag(
    model: Callable[..., Any],
    data: Mapping[str, Any] | pd.DataFrame,
    *,
    num_bootstraps: int | None = None,
    bootstrap_size: int | str | None = None,
    counts: Any = None,
    seed: int = 0,
    progress: bool = True,
    plate: str | None = None,
    sites: Sequence[str] | str | None = None,
    prior_sites: Sequence[str] | str | None = None,
    deterministic: Sequence[str] | str | None = None,
    num_draws: int | None = None,
    target_ess: int = 100,
    num_chains: int = 4,
    num_standard_draws: int = 500,
    target_accept: float = 0.8,
    precision: str = "float64",
    vmap_width: int | None = None,
) -> BaggedFit:
    """Average a NumPyro model's posterior over bootstrap data sets.

    Args:
        model: An unmodified NumPyro model, called as `model(**data)`.
        data: Its arguments by name (NumPy, JAX or pandas), or a DataFrame with a column for each.
        num_bootstraps: B, the number of bootstrap data sets. 100 unless `counts` is given.
        bootstrap_size: M, the size of each: an integer, or a rule such as "N" (the default),
            "2N", "0.5N" or "N^0.95".
        counts: Your own (B, N) table of counts, instead of drawing them.
        seed: Fixes the counts and the draws. A replicate depends only on it and its own index.
        progress: Whether to show progress bars.
        plate: The plate whose entries are the units, where there are several.
        sites: The observed sites to weight, where that is ambiguous. Others are held fixed.
        prior_sites: Observed sites and factors that belong to the prior.
        deterministic: The deterministic sites to keep. By default all, except those with an
            entry for each row and more than 1000 entries.
        num_draws: Draws kept for each replicate. By default, enough for `target_ess`.
        target_ess: Each chain runs until its smallest bulk ESS reaches this.
        num_chains: Chains of the standard fit.
        num_standard_draws: The fewest draws kept for each of them.
        target_accept: The acceptance rate that step sizes are tuned to.
        precision: "float64" or "float32".
        vmap_width: Chains run in lockstep. By default 1 on a CPU, and all that fit on a GPU.

    Raises:
        ValueError: For bad data or settings, and for a model that cannot be weighted rightly.

    Warns:
        ConvergenceWarning: If a chain fails its checks even when rerun.
    """
    resampling = Resampling(num_bootstraps, bootstrap_size, counts, seed)
    settings = Settings(
        num_draws, target_ess, num_chains, num_standard_draws, target_accept, precision, vmap_width
    )
    survey = Survey.of(model, data, Choice(plate, sites, prior_sites))
    kept = _kept_sites(survey, deterministic)
    if not survey.may_mask_rows:
        resampling.over(survey.rows.count)  # Refuses a bad size or counts before anything compiles.
    weighting = find_weighting(survey)
    resampler = resampling.over(len(weighting.units))
    whole, resampled = Density.pair(weighting, resampler.sizes(), resampler.usual_support())
    bagged = _bagged_sites(weighting, kept)

    programs = Programs(settings, resampler.num_bootstraps)
    with programs.compiling_ahead(resampled, resampler.counts(0)):
        standard = fit_standard(programs, whole, kept, resampler.seed, "standard" if progress else None)
    replicates = standard.replicates(resampled, bagged).run(
        resampler.counts,
        range(resampler.num_bootstraps),
        "replicates" if progress else None,
    )

    fit = BaggedFit(
        {name: replicates["draws"][name] for name in bagged},
        health.diagnostics(replicates, "replicate"),
        StandardFit(
            {name: standard.solutions["draws"][name] for name in kept},
            health.diagnostics(standard.solutions, "chain"),
        ),
        resampler,
        tuple(weighting.rows.sites),
        _notes(weighting, kept, bagged, asked=deterministic is not None),
        asdict(settings) | {"versions": runtime.versions()},
    )
    health.announce(fit.standard.problems, fit.problems)
    return fit


def _kept_sites(survey: Survey, deterministic: Any) -> tuple[str, ...]:
    sites, rows = survey.sites, survey.rows.count
    computed = {name: shape for name, shape in sites.reported.items() if name not in sites.latent}
    if deterministic is not None:
        wanted = set(names_among("deterministic", deterministic, computed))
    else:
        wanted = {
            name
            for name, shape in computed.items()
            if rows not in shape or math.prod(shape) <= _MOST_ROW_VALUES
        }
    return tuple(
        name
        for name, shape in sites.reported.items()
        if (name in sites.latent or name in wanted) and math.prod(shape)
    )


def _bagged_sites(weighting: Weighting, kept: tuple[str, ...]) -> tuple[str, ...]:
    bagged = tuple(name for name in kept if name not in weighting.moving)
    if not bagged:
        raise ValueError(
            f"Every latent site ({listing(kept)}) belongs to single rows, which differ between "
            "bootstrap data sets. Bagging needs a parameter that the rows share."
        )
    return bagged


def _notes(
    weighting: Weighting, kept: tuple[str, ...], bagged: tuple[str, ...], asked: bool
) -> tuple[str, ...]:
    sites, rows = weighting.binding.sites, weighting.rows
    masked = rows.count - len(weighting.units)
    notes = [
        f"Resampled the {len(weighting.units)} rows of site {listing(rows.sites)}"
        + (f", leaving out {masked} masked rows." if masked else ".")
    ]
    if fixed := [name for name in sites.observed if name not in rows.sites]:
        notes.append(f"Site {listing(fixed)} is not resampled, and acts as part of the prior.")
    if weighting.method is Method.REPEAT:
        notes.append(
            "The model ran on each bootstrap data set itself, so statistics that it computes "
            "from the data are those of that data set."
        )
    if apart := [name for name in kept if name not in bagged]:
        notes.append(f"Site {listing(apart)} belongs to single rows: see fit.standard for it.")
    if not asked and (large := [name for name in sites.reported if name not in kept]):
        notes.append(f"Site {listing(large)} is large; keep it with deterministic=[...].")
    return tuple(notes)
