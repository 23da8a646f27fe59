"""`bagjax.bag`: the bagged posterior of a NumPyro model."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace

from numpy.typing import ArrayLike
from numpyro.infer import MCMC

from bagjax.common.checks import whole_number
from bagjax.core.driver import Driver, Pilot
from bagjax.core.resampling import DEFAULT_NUM_BOOTSTRAPS, Clusters, Resampling
from bagjax.inference.settings import Settings
from bagjax.models.numpyro import mcmc
from bagjax.models.numpyro.rows import Choice
from bagjax.models.plan import Plan
from bagjax.models.problem import Init
from bagjax.models.templates import Data, Model
from bagjax.results import health
from bagjax.results.bagged import BaggedFit
from bagjax.results.growth import MAX_BOOTSTRAPS, growth_to, usual_growth
from bagjax.results.recipe import Recipe

#: Enough to tune the sampler, where the standard draws are the user's own.
_TUNING_DRAWS = 200


def bag(
    model: Model | MCMC,
    data: Data | tuple | None = None,
    *,
    num_bootstraps: int | None = None,
    bootstrap_size: int | str | None = None,
    counts: ArrayLike | None = None,
    clusters: Clusters = None,
    strata: ArrayLike | None = None,
    block_length: int | None = None,
    target_mcse: float | None = None,
    max_bootstraps: int = MAX_BOOTSTRAPS,
    seed: int = 0,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    plate: str | None = None,
    sites: Sequence[str] | str | None = None,
    prior_sites: Sequence[str] | str | None = None,
    deterministic: Sequence[str] | str | None = None,
    num_draws: int | None = None,
    target_ess: int | None = None,
    num_chains: int = 4,
    num_standard_draws: int = 500,
    target_accept: float = 0.8,
    init: Init | None = None,
    num_warmup: int | None = None,
    max_tree_depth: int = 10,
    precision: str = "float64",
    vmap_width: int | None = None,
) -> BaggedFit:
    """Average a NumPyro model's posterior over bootstrap data sets.

    Args:
        model: An unmodified NumPyro model, called as `model(**data)`; a `bagjax.formula`; a
            `bagjax.closed_form`; or an `MCMC` that has been run, whose draws are the standard fit.
        data: Its arguments (NumPy, JAX or pandas) by name or as a tuple, or a DataFrame with a
            column for each. An `MCMC` knows its own, and needs only entries that hold labels.
        num_bootstraps: B, the number of bootstrap data sets. By default 100, and then more until
            the Monte Carlo error of each shared parameter's mean is under 3% of its sd.
        bootstrap_size: M, the size of each: an integer, or a rule such as "N" (the default),
            "2N", "0.5N" or "N^0.95". "auto" chooses it from a first run at M = N.
        counts: Your own (B, N) table of counts, instead of drawing them.
        clusters: Draw whole clusters: a label for each row, or the name of an entry of `data`.
            Two of those give two-way clusters, and False gives rows. By default a model with group
            effects has its outermost groups drawn, and any other its rows.
        strata: Draw within strata, in proportion to their sizes; given like `clusters`.
        block_length: For ordered data, draw runs of this many consecutive units.
        target_mcse: Add replicates until the Monte Carlo error of every mean and sd is under this
            share of the bagged sd.
        max_bootstraps: The most that `target_mcse`, or the default rule, may lead to.
        seed: Fixes the counts and the draws. A replicate depends only on it and its own index.
        progress: Whether to show progress bars.
        checkpoint: A folder to keep finished work in. The same call again goes on from it.
        executor: A Dask client, or any `concurrent.futures` executor, to do the work.
        plate: The plate whose entries are the units, where there are several.
        sites: The observed sites to weight, where that is ambiguous. Others are held fixed.
        prior_sites: Observed sites and factors that belong to the prior.
        deterministic: The deterministic sites to keep. By default all, except those with an
            entry for each row and more than 1000 entries.
        num_draws: Give every replicate a long chain, and keep so many draws of it.
        target_ess: Give every replicate a long chain, which runs until its smallest bulk ESS
            reaches this. By default chains are short, where a trial shows that they can be.
        num_chains: Chains of the standard fit.
        num_standard_draws: The fewest draws kept for each of them.
        target_accept: The acceptance rate that step sizes are tuned to.
        init: Where the standard fit's chains start: values by site, or one of NumPyro's
            strategies, such as `init_to_median`.
        num_warmup: Give every chain Stan's warm-up of this length, in place of the short ones.
        max_tree_depth: An iteration takes up to 2 to this power of leapfrog steps.
        precision: "float64" or "float32".
        vmap_width: Chains vectorised together: by default 1 on a CPU, and all that fit on a GPU.

    Raises:
        ValueError: For bad data or settings, and for a model that cannot be weighted rightly.

    Warns:
        ConvergenceWarning: If a chain fails its checks even when rerun.
    """
    chooses = num_bootstraps is None and counts is None
    if chooses and whole_number("max_bootstraps", max_bootstraps, least=1) < DEFAULT_NUM_BOOTSTRAPS:
        num_bootstraps = max_bootstraps
    resampling = Resampling(
        num_bootstraps, bootstrap_size, counts, seed, clusters, strata, block_length
    )
    if isinstance(model, MCMC):
        num_standard_draws = min(num_standard_draws, _TUNING_DRAWS)
    sampler = num_draws, target_ess, num_chains, num_standard_draws, target_accept
    settings = Settings(*sampler, precision, vmap_width, None, num_warmup, max_tree_depth)
    if target_mcse is not None and counts is not None:
        raise ValueError("counts fixes the number of replicates: leave target_mcse out.")
    growth = None
    if target_mcse is not None:
        growth = growth_to(target_mcse, max_bootstraps, lambda run: BaggedFit.of(run, recipe))
    elif chooses:
        growth = usual_growth(max_bootstraps, lambda run: BaggedFit.of(run, recipe))
    driver = Driver.of(progress, checkpoint, executor)
    plan = Plan.of(settings, Choice(plate, sites, prior_sites), resampling)
    function, given, resampling = mcmc.opened(model, data, resampling)
    problem, resampling = plan.problem(function, given, resampling, deterministic)
    theirs = mcmc.adopt(model, problem, resampling) if isinstance(model, MCMC) else None
    problem.start_at(init, seed)
    recipe = Recipe.of(problem, plan)

    def best_size(pilot: Pilot) -> int:
        # A model that needs M = N is refused before the pilot, and not after it.
        whole = resampling.over(problem.units)
        problem.check(replace(whole, size=whole.size + 1))
        fit = BaggedFit.of(pilot(problem), recipe)
        return fit.best_bootstrap_size(fit.shared_sites or None)

    fit = BaggedFit.of(driver.run(problem, resampling, best_size, growth), recipe)
    if theirs:
        draws, checks = (
            {k: theirs.values[k] for k in recipe.kept},
            health.diagnostics(theirs, "chain"),
        )
        fit = replace(fit, standard=replace(fit.standard, draws=draws, diagnostics=checks))
    health.announce(fit.standard.problems, fit.problems, fit.label_switching())
    return fit
