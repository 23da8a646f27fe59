"""The posteriors of one or more models, mixed by their weights in each replicate or chain.

A run is a replicate or a chain. Models are mixed within each run, and the runs then count equally.
"""

import warnings
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import reduce
from itertools import repeat
from typing import Any

import numpy as np

from bagjax.common.checks import ConvergenceWarning, listing, one_of, whole_number
from bagjax.core.schemes import evenly_spread
from bagjax.models.numpyro.forward import VALUES_AT_ONCE
from bagjax.models.numpyro.predictive import Predictor
from bagjax.results.prediction.values import refuse_if_too_many
from bagjax.results.tables import Draws
from bagjax.stats.reduce import log_sum

#: Draws for each run where no model has any, so that predictions still have a distribution.
_DRAWS_WITHOUT_PARAMETERS = 200
_PRIOR_DRAWS = 500
#: Past so many in all, more draws of each run add time but hardly any accuracy.
_USUAL_DRAWS, _FEWEST_DRAWS = 64_000, 20
#: Weighted draws that are worth fewer than this give a biased prediction.
_FEWEST_EFFECTIVE = 10


@dataclass(frozen=True, eq=False)
class Ensemble:
    draws: list[Draws]  #: Of each model, all shaped (run, draw, ...) with the same lengths.
    log_weights: np.ndarray  #: (run, model)
    length: int  #: Draws in each run.
    seed: int
    #: Whether parameters are drawn from each model's prior. A new row is then no evidence for one
    #: model against another.
    from_prior: bool = False

    @classmethod
    def of(
        cls,
        draws: Sequence[Draws],
        log_weights: np.ndarray,
        num_draws: int | None = None,
        seed: int = 0,
        parameters: str = "posterior",
    ) -> "Ensemble":
        from_prior = one_of("parameters", parameters, ["posterior", "prior"]) == "prior"
        lengths = [values.shape[1] for each in draws for values in each.values()]
        length = min(lengths, default=_DRAWS_WITHOUT_PARAMETERS)
        if from_prior:
            length = max(length, _PRIOR_DRAWS)
        if num_draws is not None:
            asked = whole_number("num_draws", num_draws, least=1)
            length = asked if from_prior or not lengths else min(asked, length)
        thinned = [{} if from_prior else _thinned(each, length) for each in draws]
        return cls(thinned, log_weights, length, whole_number("seed", seed, least=0), from_prior)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.log_weights), self.length

    def of_latents(self, latents: Sequence[Set[str]]) -> "Ensemble":
        """With only the sites that each model is run forwards from."""
        draws = []
        for each, names in zip(self.draws, latents, strict=True):
            if not self.from_prior and (missing := names - each.keys()):
                raise ValueError(
                    f"Site {listing(sorted(missing))} has no bagged draws, as its groups' effects "
                    "are not independent. Pass groups='new', or predict with fit.standard."
                )
            draws.append({name: values for name, values in each.items() if name in names})
        return replace(self, draws=draws)

    def economical(self) -> "Ensemble":
        """With fewer draws of each run, if there are very many runs."""
        length = min(self.length, max(_USUAL_DRAWS // len(self.log_weights), _FEWEST_DRAWS))
        return replace(self, draws=[_thinned(each, length) for each in self.draws], length=length)

    def mixed(self, name: str) -> np.ndarray:
        """A site that every model has, with each draw taken from one of them."""
        return np.take_along_axis(
            values := np.stack([each[name] for each in self.draws]),
            self._chosen_models().reshape(1, *self.shape, *[1] * (values.ndim - 3)),
            axis=0,
        )[0]

    def block_length(self, predictors: Sequence[Predictor], width: int = 1) -> int:
        """How many rows to predict at once. `width` is the number of values kept for each."""
        held = self.shape[0] * self.length
        if predictors[0].is_weighted:
            held *= len(predictors)
        length = max(VALUES_AT_ONCE // (held * width), 64 // width, 8)
        if all(each.can_split(length) for each in predictors):
            return length
        sizes = (each.new.num_values(each.names) for each in predictors)
        refuse_if_too_many(held * width * max(sizes))
        return predictors[0].new.num_rows

    def simulated(self, predictors: Sequence[Predictor]) -> Iterator[list[np.ndarray]]:
        """Blocks of rows: for each of the predictors' sites, values shaped (run, draw, ...)."""
        if not predictors[0].is_weighted:
            yield from self._from_chosen_models(predictors)
            return
        new, names = predictors[0].new, predictors[0].names
        for values, weights in self.weighted(predictors, self.block_length(predictors)):
            by_row, overall = self.resampled(weights), self._resampled_without_rows()
            yield [
                pick(site, overall if axis is None else by_row, axis)
                for site, axis in zip(values, map(new.row_axis, names), strict=True)
            ]

    def weighted(
        self, predictors: Sequence[Predictor], length: int
    ) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
        """Blocks of rows: values shaped (run, candidate, ...), and weights (run, candidate, row).

        The candidates are every draw of every model. Their weights sum to 1 in each run.
        """

        def candidates(arrays: Sequence[np.ndarray]) -> np.ndarray:
            return np.stack(arrays, 1).reshape(self.shape[0], -1, *arrays[0].shape[1:])

        numbers = np.arange(self.shape[0] * self.length)
        streams = (
            each.blocks(_pooled(draws), numbers, self.seed, length)
            for each, draws in zip(predictors, self.draws, strict=True)
        )
        for blocks in zip(*streams, strict=True):
            log_weights = [block.log_weights for block in blocks]
            if self.from_prior:
                log_weights = [each - log_sum(each, 0) for each in log_weights]
            total = candidates(log_weights) + np.tile(self.log_weights, self.length)[..., None]
            top = total.max(1, keepdims=True)
            if not np.isfinite(top).all():
                raise ValueError(
                    "Some new rows have zero or undefined density under every model, so nothing "
                    "can be predicted from them. Check their values."
                )
            weights = np.exp(total - top)
            weights /= weights.sum(1, keepdims=True)
            _warn_if_few_count(weights)
            by_model = (
                [block.values[name] for name in each.reports]
                for each, block in zip(predictors, blocks, strict=True)
            )
            values = [candidates(site) for site in zip(*by_model, strict=True)]
            yield values, weights

    def resampled(self, weights: np.ndarray) -> np.ndarray:
        """For weights shaped (run, candidate, row), candidates shaped (run, draw, row)."""
        runs, count, rows = weights.shape
        offsets = np.arange(runs * rows).reshape(runs, rows, 1)
        ends = np.cumsum(weights.mT, axis=2).clip(max=1) + offsets
        wanted = ((np.arange(self.length) + self._evenly_spread()) / self.length)[:, None] + offsets
        found = np.searchsorted(ends.ravel(), wanted, "right") - offsets * count
        return found.clip(0, count - 1).mT

    def log_density(self, joint: Sequence[Predictor], given: Sequence[Predictor]) -> np.ndarray:
        """For each row, the log density of the whole row, over that of its `given` part if any."""
        runs, models = self.log_weights.shape
        numbers = np.arange(runs * self.length).reshape(runs, -1)

        def by_run(predictors: Sequence[Predictor]) -> Iterator[np.ndarray]:
            def slices(draws: Draws) -> Iterator[tuple[Draws, np.ndarray]]:
                if self.from_prior:  # All runs share the prior, and so can pool their draws.
                    return iter([({}, numbers.ravel())])
                return (
                    ({k: v[run] for k, v in draws.items()}, numbers[run]) for run in range(runs)
                )

            pairs = zip(predictors, self.draws, strict=True)
            streams = [each.log_means(slices(draws), self.seed) for each, draws in pairs]
            return map(np.stack, zip(*streams, strict=True))

        nothing = repeat(np.zeros((models, 1)))
        pairs = zip(by_run(joint), by_run(given) if given else nothing, strict=False)
        if self.from_prior:
            whole, part = next(pairs)
            return log_sum(whole - part + log_sum(self.log_weights, 0)[:, None], 0) - np.log(runs)
        ratios = (
            log_sum(whole + weights[:, None], 0) - log_sum(part + weights[:, None], 0)
            for weights, (whole, part) in zip(self.log_weights, pairs, strict=True)
        )
        return reduce(np.logaddexp, ratios) - np.log(runs)

    def _from_chosen_models(self, predictors: Sequence[Predictor]) -> Iterator[list[np.ndarray]]:
        """With the same weights for every row, each draw needs only the model that it falls to."""
        chosen, length = self._chosen_models().ravel(), self.block_length(predictors)
        shares = {model: np.flatnonzero(chosen == model) for model in np.unique(chosen)}
        streams = (
            predictors[model].blocks(_pooled(self.draws[model], which), which, self.seed, length)
            for model, which in shares.items()
        )
        order = np.argsort(np.concatenate(list(shares.values())))
        for blocks in zip(*streams, strict=True):
            by_model = (
                [block.values[name] for name in predictors[model].reports]
                for model, block in zip(shares, blocks, strict=True)
            )
            yield [
                (site[0] if len(site) == 1 else np.concatenate(site)[order]).reshape(
                    *self.shape, *site[0].shape[1:]
                )
                for site in zip(*by_model, strict=True)
            ]

    def _chosen_models(self) -> np.ndarray:
        """The model of each draw, shaped (run, draw)."""
        ends = np.cumsum(np.exp(self.log_weights), axis=1)
        return np.sum(self._evenly_spread()[..., None] * ends[:, None, -1:] >= ends[:, None], -1)

    def _resampled_without_rows(self) -> np.ndarray:
        return (np.arange(self.length) * len(self.draws) + self._chosen_models())[..., None]

    def _evenly_spread(self) -> np.ndarray:
        """Uniform numbers, shaped (run, draw), that every segment of a run covers evenly."""
        runs, draws = np.indices(self.shape)
        return evenly_spread(self.seed, "mixing", runs * (self.length + 1) + draws)


def pick(values: np.ndarray, candidates: np.ndarray, row_axis: int | None) -> np.ndarray:
    """From values shaped (run, candidate, ...), the candidates shaped (run, draw, row)."""
    shape = [*candidates.shape[:2], *[1] * (values.ndim - 2)]
    if row_axis is not None:
        shape[2 + row_axis] = candidates.shape[2]
    return np.take_along_axis(values, candidates.reshape(shape), axis=1)


def _warn_if_few_count(weights: np.ndarray) -> None:
    effective = np.median(1 / np.einsum("rcn,rcn->rn", weights, weights), axis=0)
    if few := int((effective < min(_FEWEST_EFFECTIVE, weights.shape[1] / 50)).sum()):
        warnings.warn(
            f"What is given of {few} new row(s) is explained by very few of the draws, so their "
            "predictions may be biased. They lie far from the fitted data, or need more num_draws.",
            ConvergenceWarning,
            stacklevel=2,
        )


def _thinned(draws: Draws, length: int) -> Draws:
    return {
        name: v if v.shape[1] == length else v[:, np.arange(length) * v.shape[1] // length]
        for name, v in draws.items()
    }


def _pooled(draws: Draws, which: Any = slice(None)) -> Draws:
    return {name: values.reshape(-1, *values.shape[2:])[which] for name, values in draws.items()}
