"""The results of `bagjax.select`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from bagjax import store
from bagjax.checks import listing, probability, whole_number
from bagjax.execute import Solutions
from bagjax.posteriors.subsets import design
from bagjax.posteriors.subsets.found import Found
from bagjax.posteriors.subsets.gram import Moments
from bagjax.posteriors.subsets.posterior import SubsetsPosterior
from bagjax.posteriors.subsets.regression import Regression
from bagjax.reduce import log_sum
from bagjax.resample import Resampler, bootstrap_size, random_stream
from bagjax.results import health, tables
from bagjax.results.criticism import Criticism, criticise
from bagjax.results.predicted import Prediction
from bagjax.results.resampled import Resampled, shown
from bagjax.results.tables import Draws
from bagjax.runner import Runner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_VALUES_AT_ONCE = 2**22
_MOST_MODELS = 1000


@dataclass(frozen=True, eq=False, repr=False)
class _Selection:
    """What a standard and a bagged selection can both do. A run is a replicate or a chain."""

    _RUN: ClassVar[str]

    regression: Regression
    solved: Solutions
    seed: int

    @property
    def method(self) -> str:
        """Either "enumeration", which is exact, or "mcmc"."""
        return "mcmc" if "mcse" in self.solved["statistics"] else "enumeration"

    @property
    def inclusion(self) -> pd.Series:
        """Each variable's posterior probability of being in the model."""
        return self._by_run.mean().rename("inclusion")

    @property
    def median_model(self) -> tuple[str, ...]:
        """The variables whose inclusion probability is over one half."""
        return tuple(self.inclusion.index[self.inclusion > 0.5])

    @property
    def size_distribution(self) -> pd.Series:
        """The posterior probability of each number of variables."""
        space = self.regression.space
        sizes = pd.Index(space.forced.sum() + np.arange(space.most_terms + 1), name="size")
        return pd.Series(self._found.sizes.mean(0)[: len(sizes)], sizes, name="probability")

    @cached_property
    def diagnostics(self) -> pd.DataFrame:
        """A row for each run. Under MCMC it has the largest error of an inclusion probability."""
        statistics = dict(self.solved["statistics"])
        status = np.where(statistics.pop("converged"), health.OK, "not converged")
        return pd.DataFrame({"status": status.tolist()} | statistics).rename_axis(self._RUN)

    @property
    def problems(self) -> str | None:
        """An account of the runs that did not converge, with remedies; None if all did."""
        if self.solved["statistics"]["converged"].all():
            return None
        whole = "bagged posterior" if self._RUN == "replicate" else "standard posterior"
        return health.account(self.diagnostics, whole)

    @cached_property
    def draws(self) -> Draws:
        """The intercept, coefficients and sigma in original units, shaped (run, draw, ...)."""
        found = []
        for run, models in enumerate(self._found.models):
            generator = np.random.Generator(random_stream(self.seed, f"{self._RUN} draws", run))
            found.append(
                self.regression.draws(self._moments(run), generator.permutation(models), generator)
            )
        values = np.stack(found)
        return {
            "intercept": values[..., 0],
            "coefficients": values[..., 1:-1],
            "sigma": values[..., -1],
        }

    def coefficients(self, level: float = 0.9) -> pd.DataFrame:
        """Averaged over models, in original units. A coefficient is 0 where its variable is out."""
        health.announce(self.problems)
        names = pd.Index(
            ["(intercept)", *self.regression.encoding.names, "(sigma)"], name="quantity"
        )
        table = self._table(self.draws, level).set_axis(names)
        table.insert(0, "inclusion", [1, *self.inclusion.iloc[self.regression.space.owner], 1])
        return table

    def top_models(self, count: int = 10) -> pd.DataFrame:
        """The most probable models: their variables, probabilities and Monte Carlo errors."""
        health.announce(self.problems)
        if whole_number("count", count, least=1) > _MOST_MODELS:
            raise ValueError(f"top_models lists at most {_MOST_MODELS} models. Ask for fewer.")
        found, space = self._found, self.regression.space
        runs, draws, _ = found.models.shape
        packed = np.packbits(space.by_variable(found.models).reshape(runs * draws, -1), axis=1)
        _, first, number, times = np.unique(packed, True, True, True, axis=0)
        likely = np.argsort(-times, kind="stable")[: 3 * count + 100]
        models = found.models.reshape(runs * draws, space.num_terms)[first[likely]]
        if self.method == "mcmc":
            by_run = np.stack([(number.reshape(runs, draws) == each).mean(1) for each in likely], 1)
        else:
            models, by_run = self._best_near(models, count)
        names, inside = self.inclusion.index, space.by_variable(models)
        table = {
            "variables": [tuple(names[each]) for each in inside],
            "size": inside.sum(1),
            "probability": by_run.mean(0),
            "mcse": self._error(by_run),
        }
        return pd.DataFrame(table).nlargest(count, "probability").reset_index(drop=True)

    def predict(
        self, X: Any, level: float = 0.9, seed: int = 0, *, noise: bool = True
    ) -> Prediction:
        """The model-averaged response at new rows; without `noise`, its expected value."""
        health.announce(self.problems)
        whole_number("seed", seed, least=0)
        table = self.regression.encoding.new_table(X)
        matrix, sigma = self.regression.encoding.matrix(table), self.draws["sigma"][..., None]

        def blocks() -> Iterator[tuple[int, Draws]]:
            for start, means in self._means(matrix):
                if noise:
                    # Mirrored like the draws, so that it leaves their average alone.
                    generator = np.random.Generator(random_stream(seed, "noise", start))
                    errors = generator.standard_normal(means[:, ::2].shape) * sigma[:, ::2]
                    means[:, ::2] += errors
                    means[:, 1::2] -= errors
                yield start, {"y": means}

        return Prediction(
            blocks, self._table, sigma.size * len(matrix), probability("level", level), ()
        )

    def log_predictive_density(self, X: Any, y: Any) -> pd.Series:
        """The log density of each new row's response, averaged over the posterior."""
        health.announce(self.problems)
        table = self.regression.encoding.new_table(X)
        design.refuse_other_order("y", y, X)
        values = design.response(table[y] if isinstance(y, str) else y, table)
        sigma, parts = self.draws["sigma"].reshape(-1, 1).clip(1e-100), []
        for start, means in self._means(self.regression.encoding.matrix(table)):
            errors = (
                values[start : start + means.shape[2]] - means.reshape(len(sigma), -1)
            ) / sigma
            parts.append(log_sum(-(errors**2) / 2 - np.log(sigma), 0))
        total = np.concatenate(parts) - np.log(len(sigma) * np.sqrt(2 * np.pi))
        return pd.Series(total, table.index, name="log_predictive_density")

    def _best_near(self, models: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The best of these models and their neighbours, with exact probabilities in each run."""
        flips = np.eye(models.shape[1], dtype=bool)
        for _ in range(3):
            near = models[: min(count, _MOST_MODELS // max(len(flips), 1)), None] ^ flips
            models = np.unique(np.concatenate([models, *near]), axis=0) if len(flips) else models
            runs = range(len(self._found.log_total))
            logs = [self.regression.log_posterior(self._moments(run), models) for run in runs]
            by_run = np.exp(logs - self._found.log_total[:, None])
            best = np.argsort(-by_run.mean(0), kind="stable")[
                : min(count, np.isfinite(logs[0]).sum())
            ]
            models, by_run = models[best], by_run[:, best]
        return models, by_run

    def _means(self, matrix: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        step = max(_VALUES_AT_ONCE // self.draws["sigma"].size, 16)
        for start in range(0, len(matrix), step):
            slopes = self.draws["coefficients"] @ matrix[start : start + step].T
            yield start, slopes + self.draws["intercept"][..., None]

    @property
    def _found(self) -> Found:
        return Found(**self.solved["found"])

    def _moments(self, run: int) -> Moments:
        return Moments(
            **{name: each[run : run + 1] for name, each in self.solved["moments"].items()}
        )

    @cached_property
    def _by_run(self) -> pd.DataFrame:
        names = pd.Index(list(self.regression.encoding.columns), name="variable")
        values = self.regression.space.by_variable(self._found.inclusion.clip(0, 1))
        return pd.DataFrame(values, columns=names).rename_axis(self._RUN)

    def _error(self, by_run: np.ndarray) -> np.ndarray:
        if len(by_run) == 1:
            return np.full(by_run.shape[1], np.nan if self._RUN == "replicate" else 0.0)
        return by_run.std(0, ddof=1) / np.sqrt(len(by_run))

    def _table(self, draws: Draws, level: float) -> pd.DataFrame:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class StandardSelection(_Selection):
    """The ordinary posterior over models, on the data as given."""

    _RUN: ClassVar[str] = "chain"

    def summary(self) -> pd.DataFrame:
        """A row for each variable: its inclusion probability and Monte Carlo error."""
        health.announce(self.problems)
        return self._summary()

    def _summary(self) -> pd.DataFrame:
        return self.inclusion.to_frame().assign(mcse=self._error(self._by_run.to_numpy()))

    def _table(self, draws: Draws, level: float) -> pd.DataFrame:
        return tables.chain_summary(draws, level)

    def __repr__(self) -> str:
        lines = ["Standard inclusion probabilities.", shown(self._summary()), self.problems]
        return "\n".join(filter(None, lines))


@dataclass(frozen=True, eq=False, repr=False)
class BaggedSelection(_Selection, Resampled):
    """The posterior over models, averaged over B bootstrap data sets."""

    KIND: ClassVar[str] = "select"
    _RUN: ClassVar[str] = "replicate"

    standard: StandardSelection
    resampler: Resampler
    notes: tuple[str, ...]  #: What was resampled, and how the models were explored.
    #: Holds the data, which are not saved.
    _posterior: SubsetsPosterior | None = field(default=None, kw_only=True)

    @classmethod
    def run(
        cls,
        regression: Regression,
        posterior: SubsetsPosterior,
        resampler: Resampler,
        notes: list[str],
        runner: Runner,
    ) -> "BaggedSelection":
        standard = StandardSelection(
            regression, runner.standard(SubsetsPosterior.standard, posterior), resampler.seed
        )
        indices = range(resampler.num_bootstraps)
        solved = runner.replicates(
            resampler.size, indices, SubsetsPosterior.replicates, posterior, resampler
        )
        how = "Every model was enumerated, so each posterior is exact."
        if standard.method == "mcmc":
            how = "Models were sampled by MCMC, with two chains for each posterior."
        notes = [
            *resampler.describe(posterior.units, f"the {len(posterior.data)} rows"),
            how,
            *notes,
        ]
        result = cls(
            regression, solved, resampler.seed, standard, resampler, (), _posterior=posterior
        )
        checked = indices if regression.prior.NEGLIGIBLE else ()
        if exact := sum(regression.can_interpolate(result._moments(index)) for index in checked):
            notes.append(
                f"In {exact} replicates some models fit every drawn row exactly, and a g-prior "
                "rewards that heavily. Prefer NormalInverseGamma, or set max_size."
            )
        return replace(result, notes=tuple(notes))

    @property
    def replicate_inclusion(self) -> pd.DataFrame:
        """The inclusion probabilities in each replicate."""
        return self._by_run.copy()

    @property
    def failed(self) -> np.ndarray:
        """The replicates whose MCMC did not converge. They are still in the bag."""
        return health.failed(self.diagnostics)

    def summary(self, level: float = 0.9) -> pd.DataFrame:
        """A row for each variable: its inclusion probability, error and spread over replicates.

        The standard ones stand beside them, in columns "standard_...".
        """
        health.announce(self.standard.problems, self.problems)
        return self._summary(level)

    def mismatch(self) -> pd.Series:
        """The full model's mismatch indices: near 0 it fits, near 1 it is overconfident."""
        return self.criticism().table["mismatch"]

    def criticism(self) -> Criticism:
        """Those indices with their errors, the overall index, a verdict and a plot."""
        if not self._one_size:
            raise ValueError("The mismatch index needs bootstrap data sets of one size.")
        replicates = map(self._moments, range(self.num_bootstraps))
        ratio = self.bootstrap_size / self.resampler.num_units
        return full_model_criticism(self.regression, self.standard._moments(0), replicates, ratio)

    def compare_sizes(self, sizes: Sequence[int | str] = ("N", "N^0.95", "N^0.75")) -> pd.DataFrame:
        """Inclusion probabilities: the standard ones, and a column for each bootstrap size."""
        if self._posterior is None or self.resampler.given is not None:
            raise ValueError(
                "compare_sizes draws new counts from the data, which a saved result does not hold "
                "and your own counts rule out. Call bagjax.select without counts."
            )
        columns = {"standard": self.standard.inclusion}
        for rule in [sizes] if isinstance(sizes, str | int) else sizes:
            other = replace(self.resampler, size=bootstrap_size(rule, self.resampler.num_units))
            result = self
            if other.size != self.bootstrap_size:
                solved = self._posterior.replicates(other, range(self.num_bootstraps), None)
                result = replace(self, solved=solved, resampler=other)
            health.announce(result.problems)
            columns[str(rule)] = result.inclusion
        return pd.DataFrame(columns)

    def plot(self) -> "Figure":
        """Standard and bagged inclusion probabilities, over a dot for each replicate's."""
        from bagjax.results.plots import probabilities

        health.announce(self.standard.problems, self.problems)
        return probabilities(
            self._summary(0.9), "inclusion", self._by_run, "Inclusion probabilities"
        )

    def plot_sizes(self) -> "Figure":
        """The standard and bagged distributions of the number of variables."""
        from bagjax.results.plots import model_sizes

        health.announce(self.standard.problems, self.problems)
        return model_sizes(self.size_distribution, self.standard.size_distribution)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one file that `bagjax.load` opens. An old file is replaced only by a whole one."""
        content = {
            "regression": self.regression.to_stored(),
            "replicates": self.solved,
            "standard": self.standard.solved,
            "resampler": asdict(self.resampler),
            "notes": self.notes,
        }
        return store.write(path, self.KIND, content)

    @classmethod
    def from_stored(cls, content: dict[str, Any]) -> "BaggedSelection":
        regression, resampler = (
            Regression.from_stored(content["regression"]),
            Resampler(**content["resampler"]),
        )
        standard = StandardSelection(regression, content["standard"], resampler.seed)
        return cls(
            regression,
            content["replicates"],
            resampler.seed,
            standard,
            resampler,
            tuple(content["notes"]),
        )

    def with_model(self, model: Any, data: Any) -> "BaggedSelection":
        raise ValueError("A saved selection predicts as it is. Call load with the path alone.")

    @property
    def verdict(self) -> str:
        """What the inclusion probabilities mean, in a sentence."""
        standard, bagged = self.standard.inclusion, self.inclusion
        shaky = standard.index[((standard - 0.5).abs() > 0.4) & ((standard - bagged).abs() > 0.15)]
        text = f"More likely in than out: {listing(self.median_model, 12) or 'no variable'}."
        if len(shaky):
            text += f" The standard posterior is overconfident about {listing(shaky)}."
        return text

    def _summary(self, level: float) -> pd.DataFrame:
        tail = (1 - probability("level", level)) / 2
        by_run = self._by_run.to_numpy()
        lower, upper = np.quantile(by_run, [tail, 1 - tail], axis=0)
        table = self.inclusion.to_frame().assign(mcse=self._error(by_run), lower=lower, upper=upper)
        return table.join(self.standard._summary().add_prefix("standard_"))

    def _table(self, draws: Draws, level: float) -> pd.DataFrame:
        return tables.summary(draws, level)

    def __repr__(self) -> str:
        lines = [
            f"Bagged inclusion probabilities: {self._sizes}.",
            shown(self._summary(0.9)[["inclusion", "mcse", "standard_inclusion"]]),
            self.verdict,
            *self.notes,
            self.standard.problems,
            self.problems,
        ]
        return "\n".join(filter(None, lines))


def full_model_criticism(
    regression: Regression, whole: Moments, replicates: Iterable[Moments], ratio: float
) -> Criticism:
    """From each replicate's exact posterior moments, with every column in."""
    means, variances = map(np.array, zip(*map(regression.full_model, replicates), strict=True))
    parts = variances + (means - means.mean(0)) ** 2
    sd, count = np.sqrt(parts.mean(0)), len(parts)
    names = pd.Index([*regression.encoding.names, "(log variance)"], name="quantity")
    error = parts.std(0) / np.sqrt(max(count - 1, 1)) / (2 * sd).clip(1e-300)
    within = np.sqrt(variances.mean(0))
    bagged = pd.DataFrame(
        {"mean": means.mean(0), "sd": sd, "sd_within": within, "mcse_sd": error}, names
    )
    standard = pd.DataFrame({"sd": np.sqrt(regression.full_model(whole)[1]), "mcse_sd": 0.0}, names)
    return criticise(
        bagged, standard, ratio, np.full(len(names), count >= health.FEWEST_FOR_ERRORS)
    )
