"""The posterior over topologies for each count vector, by the search or else by MrBayes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from bagjax import execute
from bagjax.execute import Chunk, Solutions
from bagjax.posteriors.trees import mrbayes, topology
from bagjax.posteriors.trees.alignment import Alignment
from bagjax.posteriors.trees.evidence import Likelihood
from bagjax.posteriors.trees.search import LEFT_OUT, MOST_TREES, Search
from bagjax.posteriors.trees.substitution import Model
from bagjax.posteriors.trees.topology import Topology
from bagjax.resample import Resampler, Units, random_stream

#: Past this many taxa the search's partial likelihoods could underflow.
MOST_SEARCHED_TAXA = 100
#: What the trees that one call of MrBayes keeps can reach. The standard posterior pools several.
_LEAST_ERROR = 0.03
_DIFFUSE = "The posterior spreads over more topologies than the JAX engine can list"


@dataclass(frozen=True, eq=False)
class TreesPosterior:
    model: Model
    alignment: Alignment
    units: Units
    engine: str  #: "auto", "jax" or "mrbayes".
    seed: int
    mcmc_error: float
    max_generations: int
    #: What the standard search gathered. Without it, MrBayes does every run.
    pool: Solutions | None = None
    purpose: str = "replicate"

    def standard(self, progress: str | None) -> Solutions:
        ones = np.ones(self.units.count, np.int32)
        if self.engine != "mrbayes":
            searched = execute.run(
                execute.Solver(self.capacity, self._search_afresh), lambda _: ones, range(1)
            )
            if searched:
                return searched
        runs = replace(self, purpose="standard")
        count = max(round((_LEAST_ERROR / self.mcmc_error) ** 2), 4)
        return {
            "runs": execute.run(
                runs, lambda _: ones, range(count), progress, [jax.devices("cpu")[0]]
            )
        }

    def replicates(
        self, resampler: Resampler, standard: Solutions, indices: range, progress: str | None
    ) -> Solutions:
        pool = standard.get("pool")
        devices = None if pool else [jax.devices("cpu")[0]]
        return execute.run(replace(self, pool=pool), resampler.counts, indices, progress, devices)

    def identity(self) -> dict[str, Any]:
        """All that its results depend on, beside the counts."""
        settings = self.engine, self.mcmc_error, self.max_generations
        return {"data": self.alignment, "model": self.model, "settings": settings}

    def capacity(self, device: Any) -> int:
        return 1

    def solve(self, chunk: Chunk) -> Solutions:
        (index,) = chunk.indices
        weights = self._weights(chunk.counts(index))
        if self.pool:
            search = self._search(weights, chunk)
            search.start_from_pool(self.pool)
            if found := self._searched(search):
                return found
        seed = (
            int(random_stream(self.seed, f"{self.purpose} trees", index).random_raw() % 2**30) + 1
        )
        # A replicate's error averages out in the bag.
        target = max(self.mcmc_error * (2 if self.purpose == "standard" else 4), _LEAST_ERROR)
        trees, error, generations = mrbayes.sample(
            self.model,
            self.alignment,
            weights,
            seed,
            target,
            self.max_generations,
            chunk.stop_if_cancelled,
        )
        return _solutions(trees, error <= 1.5 * target, mcse=error, generations=generations)

    def _search_afresh(self, chunk: Chunk) -> Solutions:
        search = self._search(self._weights(chunk.counts(0)), chunk)
        generator = np.random.Generator(random_stream(self.seed, "start", 0))
        search.start_from_distances(
            self.alignment, self.model.size(len(self.alignment.shares)), generator
        )
        found = self._searched(search, before_the_end=search.widen)
        return found and {"runs": found, "pool": search.pool()}

    def _search(self, weights: np.ndarray, chunk: Chunk) -> Search:
        likelihood = Likelihood(self.model, self.alignment, weights, chunk.device)
        return Search(likelihood, chunk.stop_if_cancelled)

    def _searched(
        self, search: Search, before_the_end: Callable[[], None] | None = None
    ) -> Solutions:
        """Nothing, if the search has not captured the mass and MrBayes is to take over."""
        left_out = search.explore()
        if before_the_end and left_out < 1:
            before_the_end()
            left_out = search.explore()
        if left_out > 2 * LEFT_OUT:
            if self.engine == "jax":
                raise ValueError(f"{_DIFFUSE}. Use engine='auto', which hands over to MrBayes.")
            mrbayes.program(_DIFFUSE)
            return {}
        top = search.best.log_evidence
        masses = {tree: np.exp(fit.log_evidence - top) for tree, fit in search.fits.items()}
        return _solutions({k: v for k, v in masses.items() if v > 1e-7}, True, left_out=left_out)

    def _weights(self, counts: np.ndarray) -> np.ndarray:
        return self.alignment.weights(self.units.row_counts(counts))


def _solutions(
    masses: Mapping[Topology, float],
    converged: bool,
    left_out: float = np.nan,
    mcse: float = np.nan,
    generations: int = 0,
) -> Solutions:
    """One run's trees, in arrays of a fixed size."""
    trees = sorted(masses, key=lambda tree: (-masses[tree], sorted(tree)))
    children, probabilities = (
        np.zeros((1, MOST_TREES, len(trees[0]), 2), np.int16),
        np.zeros((1, MOST_TREES)),
    )
    children[0, : len(trees)] = [topology.children(tree) for tree in trees]
    probabilities[0, : len(trees)] = [masses[tree] for tree in trees]
    statistics = {
        "converged": converged,
        "left_out": left_out,
        "mcse": mcse,
        "generations": generations,
    }
    return {
        "children": children,
        "probabilities": probabilities / probabilities.sum(),
        "statistics": {name: np.array([value]) for name, value in statistics.items()},
    }
