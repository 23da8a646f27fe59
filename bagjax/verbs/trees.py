"""`bagjax.bag_trees`: the bagged posterior over the phylogenies of an alignment."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bagjax.checks import one_of, probability, true_or_false, whole_number
from bagjax.posteriors.trees import mrbayes
from bagjax.posteriors.trees.alignment import DNA, Alignment
from bagjax.posteriors.trees.posterior import MOST_SEARCHED_TAXA, TreesPosterior
from bagjax.posteriors.trees.substitution import MODELS, Model
from bagjax.readers.alignments import read_alignment
from bagjax.resample import SELECTION_SIZE, Resampling
from bagjax.results import health
from bagjax.results.newick import Taxa
from bagjax.results.trees import BaggedTrees, StandardTrees
from bagjax.runner import Runner


def bag_trees(
    alignment: str | os.PathLike[str] | Mapping[str, str],
    model: str = "GTR",
    *,
    codon_positions: bool = False,
    outgroup: str | None = None,
    engine: str = "auto",
    mcmc_error: float = 0.015,
    max_generations: int = 2_000_000,
    num_bootstraps: int | None = None,
    bootstrap_size: int | str | None = None,
    counts: Any = None,
    clusters: Any = None,
    strata: Any = None,
    block_length: int | None = None,
    seed: int = 0,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Any = None,
) -> BaggedTrees:
    """Average the posterior over unrooted topologies over bootstrap alignments.

    Args:
        alignment: A NEXUS, FASTA or PHYLIP file, or sequences by name.
        model: "JC", "HKY", "GTR" or "mixed" for DNA, and "mtmam" for proteins.
        codon_positions: Resample within the three codon positions, and under HKY, GTR and mixed
            give each its own parameters. The first site is taken for the first position.
        outgroup: The taxon that trees are written from; by default the first. It changes no
            probability.
        engine: "jax", "mrbayes", or "auto" for the first wherever it captures the posterior.
        mcmc_error: The Monte Carlo error that MrBayes aims for in standard clade probabilities.
        max_generations: The most that MrBayes runs to reach it.
        bootstrap_size: M, in sites: "N^0.95" by default, which is also what "auto" gives, since
            the trees together have more parameters than any alignment has sites.
        clusters, strata: A label for each site, such as its gene.

    The other arguments are those of `bagjax.bag`.

    Warns:
        ConvergenceWarning: If MrBayes's runs disagree after `max_generations`.
    """
    resampling = Resampling(
        num_bootstraps, bootstrap_size, counts, seed, clusters, strata, block_length
    )
    runner = Runner.of(progress, checkpoint, executor)
    names = {name.lower(): name for name in MODELS}
    chosen = MODELS[one_of("model", names.get(str(model).lower(), model), MODELS)]
    true_or_false("codon_positions", codon_positions)
    if codon_positions and chosen.alphabet != DNA:
        raise ValueError("Proteins have no codon positions. Leave codon_positions out.")
    limits = (
        probability("mcmc_error", mcmc_error),
        whole_number("max_generations", max_generations, 1000),
    )
    sequences = _sequences(alignment)
    aligned = Alignment.of(
        sequences, chosen.alphabet, 3 if codon_positions and chosen.by_position else 1
    )
    root = next(iter(sequences)) if outgroup is None else one_of("outgroup", outgroup, aligned.taxa)
    engine = _engine(engine, chosen, len(aligned.taxa))
    if isinstance(clusters, str) or isinstance(strata, str):
        raise ValueError("clusters and strata must hold a label for each site of the alignment.")

    sites = len(aligned.pattern_of_site)
    # Clusters and blocks draw runs of sites, which hold all three positions as they are.
    if codon_positions and all(each is None for each in (counts, clusters, block_length)):
        resampling.units(np.ones(sites, bool))  # Refuses strata of the wrong length.
        given = 0 if strata is None else np.unique(strata, return_inverse=True)[1]
        resampling = replace(resampling, strata=3 * given + np.arange(sites) % 3)
    if resampling.is_auto:
        resampling = replace(resampling, bootstrap_size=None)
    units = resampling.units(np.ones(sites, bool))
    resampler = resampling.over(units, SELECTION_SIZE)

    posterior = TreesPosterior(chosen, aligned, units, engine, resampler.seed, *limits)
    with runner.working_on(lambda: posterior.identity() | resampling.identity()):
        standard = runner.standard(TreesPosterior.standard, posterior)
        indices = range(resampler.num_bootstraps)
        solved = runner.replicates(
            resampler.size, indices, TreesPosterior.replicates, posterior, resampler, standard
        )
    notes = [
        *resampler.describe(units, f"the {sites} sites of {len(aligned.taxa)} taxa"),
        f"The model is {chosen.name}{', by codon position' * (len(aligned.shares) > 1)}. MrBayes "
        f"ran {np.count_nonzero(solved['statistics']['generations'])} of the replicates.",
    ]
    taxa = Taxa(aligned.taxa, aligned.taxa.index(root))
    result = BaggedTrees(
        taxa, solved, StandardTrees(taxa, standard["runs"]), resampler, tuple(notes)
    )
    health.announce(result.standard.problems, result.problems)
    return result


def _sequences(alignment: Any) -> Mapping[str, str]:
    if isinstance(alignment, str | os.PathLike):
        return read_alignment(Path(alignment).expanduser())
    if isinstance(alignment, Mapping) and all(
        isinstance(each, str) for pair in alignment.items() for each in pair
    ):
        return alignment
    raise ValueError("alignment must be the path of a file, or a dictionary of sequences by name.")


def _engine(engine: str, model: Model, num_taxa: int) -> str:
    reason = (
        "engine is 'mrbayes'"
        if one_of("engine", engine, ["auto", "jax", "mrbayes"]) == "mrbayes"
        else None
    )
    if model.exchanges is None:
        reason = "The mixed model averages over substitution schemes"
    elif num_taxa > MOST_SEARCHED_TAXA:
        reason = f"There are over {MOST_SEARCHED_TAXA} taxa"
    if reason and engine == "jax":
        raise ValueError(f"{reason}, which the JAX engine cannot take. Leave engine out.")
    return "mrbayes" if reason and mrbayes.program(reason) else engine
