"""The results of `bagjax.average`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from bagjax.common.checks import about, listing, names_among, probability
from bagjax.core.schemes import Scheme
from bagjax.models.candidates import bind_models, entries_for
from bagjax.models.numpyro.new_data import NewData
from bagjax.models.numpyro.problem import NumPyroProblem
from bagjax.results import health, tables
from bagjax.results.base import BaggedResult, shown
from bagjax.results.member import Member
from bagjax.results.prediction.ensemble import Ensemble
from bagjax.results.prediction.methods import Predicting
from bagjax.results.tables import Draws, Names
from bagjax.stats import control_variates, reduce

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class _Average(Predicting):
    """What a standard and a bagged average can both do."""

    _BAGGED: ClassVar[bool]

    members: dict[str, Member]
    prior: pd.Series  #: The models' prior probabilities.

    @property
    def weights(self) -> pd.Series:
        """Each model's posterior probability."""
        return self._by_model(np.exp(self._weights.log_mean), "weight")

    @property
    def log_bayes_factors(self) -> pd.DataFrame:
        """The log of the posterior odds over the prior odds, of each row against each column."""
        support = self._weights.log_mean - np.log(self.prior.to_numpy())
        with np.errstate(invalid="ignore"):
            table = support[:, None] - support
        np.fill_diagonal(table, 0)
        return pd.DataFrame(table, self.prior.index, self.prior.index.rename("against"))

    @property
    def bayes_factors(self) -> pd.DataFrame:
        with np.errstate(over="ignore"):
            return pd.DataFrame(np.exp(self.log_bayes_factors))

    @property
    def fits(self) -> dict[str, Any]:
        """Each model's own fit, unless it has no parameters or gives some row zero density."""
        members = self.members.items()
        return {name: each.part(self._BAGGED)[0] for name, each in members if each.has_posterior}

    @cached_property
    def diagnostics(self) -> pd.DataFrame:
        """A row for each model in each replicate or chain."""
        parts = {name: each.diagnostics(self._BAGGED) for name, each in self.members.items()}
        return pd.concat(parts, names=["model"])

    @cached_property
    def problems(self) -> str | None:
        """A message about the chains and evidences that failed their checks; None if all passed."""
        whole = "bagged weights" if self._BAGGED else "standard weights"
        accounts = {
            name: health.message(each.diagnostics(self._BAGGED), whole)
            for name, each in self.members.items()
            if not each.is_sound(self._BAGGED)
        }
        return "\n".join(f"Model {k!r}: {v}" for k, v in accounts.items() if v) or None

    def parameters(self, sites: Names = None, level: float = 0.9) -> pd.DataFrame:
        """Model-averaged summaries of the sites that models share.

        A site that only some models have is averaged over those. The column "weight" is their
        total probability.
        """
        health.announce(self.problems)
        holders: dict[str, list[int]] = {}
        parts = [each.part(self._BAGGED)[0] for each in self.members.values()]
        draws = [
            each._chosen(None) if sites is None and each.draws else each.draws for each in parts
        ]
        for model, found in enumerate(draws):
            for name in found:
                holders.setdefault(name, []).append(model)
        shapes = {k: {draws[model][k].shape[2:] for model in v} for k, v in holders.items()}
        names = [
            k for k, v in holders.items() if len(v) >= min(2, len(draws)) and len(shapes[k]) == 1
        ]
        if sites is not None:
            names = list(names_among("sites", sites, holders))
        if not names:
            raise ValueError(
                "The models share no site of one name and shape. See each model's own in .fits."
            )
        rows = []
        for name in names:
            if len(shapes[name]) > 1:
                raise ValueError(
                    f"Site {name!r} has the shapes {listing(sorted(shapes[name]))} in different "
                    "models. Give the entries that they share a deterministic site of their own."
                )
            table, first = self._averaged(name, holders[name], draws, level), holders[name][0]
            rows.append(parts[first]._labelled(table, {name: draws[first][name]}))
        return pd.concat(rows)

    def _averaged(self, name: str, models: list[int], draws: list[Draws], level: float) -> Any:
        log_weights = self._run_weights[:, models]
        total = reduce.log_sum(log_weights, 1)[:, None]
        possible = np.isfinite(total[:, 0])
        if not possible.any():
            labels = tables.labels({name: draws[models[0]][name]})
            return pd.DataFrame({"mean": np.nan, "weight": 0.0}, labels)
        own = [{name: draws[model][name][possible]} for model in models]
        ensemble = Ensemble.of(own, log_weights[possible] - total[possible])
        return self._table({name: ensemble.mixed(name)}, level).assign(weight=np.exp(total).mean())

    @cached_property
    def _weights(self) -> reduce.ModelWeights:
        found = [each.bagged if self._BAGGED else each.standard for each in self.members.values()]
        log_evidence = np.column_stack([each.log for each in found])
        return reduce.model_weights(log_evidence, np.log(self.prior.to_numpy()))

    @property
    def _run_weights(self) -> np.ndarray:
        runs = len(next(iter(self.members.values())).part(self._BAGGED)[0].diagnostics)
        return np.broadcast_to(self._weights.log_by_replicate, (runs, len(self.members)))

    def _table(self, draws: Draws, level: float) -> pd.DataFrame:
        summarise = tables.summary if self._BAGGED else tables.chain_summary
        return summarise(draws, level)

    def _by_model(self, values: Any, name: str) -> pd.Series:
        return pd.Series(values, self.prior.index, name=name)

    def _members(self, purpose: str) -> tuple[list[NumPyroProblem], list[Draws], np.ndarray]:
        found = [
            each.part(self._BAGGED)[0].for_prediction(purpose) for each in self.members.values()
        ]
        return [each[0] for each in found], [each[1] for each in found], self._run_weights

    def _new_data(
        self, problems: list[NumPyroProblem], data: Any, groups: str | None
    ) -> list[NewData]:
        """New data are shared, except for a dictionary under a model's name, which is its own."""
        if data is None:
            return super()._new_data(problems, data, groups)
        own = {}
        if isinstance(data, dict):
            own = {k: v for k, v in data.items() if k in self.members and isinstance(v, dict)}
            data = {name: value for name, value in data.items() if name not in own}
        given, taken = {}, set(self.members)
        for (name, member), problem in zip(self.members.items(), problems, strict=True):
            shared = entries_for(problem.model.inputs.original, data)
            taken |= shared.keys() - set(member.own)
            given[name] = {k: v for k, v in shared.items() if k not in member.own} | own.get(
                name, {}
            )
        for key in data.keys() - taken if isinstance(data, dict) else ():
            raise ValueError(
                f"No model shares the new data entry {key!r}. What a model was given as its own "
                f"goes in a dictionary under its name: {listing(self.members)}."
            )
        # A model with no covariates learns from the others how many rows there are.
        lengths = (
            np.shape(entries[entry])[axis]
            for entries, problem in zip(given.values(), problems, strict=True)
            for entry, axis in problem.model.axes.items()
            if np.ndim(entries.get(entry, 0)) > axis
        )
        rows = len(data) if isinstance(data, pd.DataFrame) else next(lengths, None)
        found = []
        for (name, entries), problem in zip(given.items(), problems, strict=True):
            with about(name):
                found.append(NewData.of(problem, entries, groups, rows))
        return found


@dataclass(frozen=True, eq=False, repr=False)
class StandardAverage(_Average):
    """Ordinary Bayesian model averaging, on the data as given."""

    _BAGGED: ClassVar[bool] = False

    @property
    def log_evidence(self) -> pd.Series:
        found = [each.standard.log[0] for each in self.members.values()]
        return self._by_model(found, "log_evidence")

    @property
    def log_evidence_error(self) -> pd.Series:
        found = [each.standard.error[0] for each in self.members.values()]
        return self._by_model(found, "log_evidence_error")

    def summary(self) -> pd.DataFrame:
        """A row for each model: its weight and log evidence, each with its Monte Carlo error."""
        health.announce(self.problems)
        return self._summary()

    def _summary(self) -> pd.DataFrame:
        weights = self.weights.to_numpy()
        slopes = np.diag(weights) - np.outer(weights, weights)
        error = np.linalg.norm(slopes * self.log_evidence_error.to_numpy().clip(max=1e9), axis=1)
        columns = [self.weights, self._by_model(error.clip(max=1), "mcse"), self.prior]
        return pd.concat([*columns, self.log_evidence, self.log_evidence_error], axis=1)

    def __repr__(self) -> str:
        lines = [self.problems, "Standard model weights.", shown(self._summary())]
        return "\n".join(filter(None, lines))


@dataclass(frozen=True, eq=False, repr=False)
class BaggedAverage(_Average, BaggedResult):
    """The models' posterior probabilities, averaged over B bootstrap data sets."""

    KIND: ClassVar[str] = "average"
    _BAGGED: ClassVar[bool] = True

    scheme: Scheme
    notes: tuple[str, ...]  #: What was resampled, and what was taken on trust.
    #: Approximate weights, shaped (data set, model), for the replicates and then for many more.
    surrogate: np.ndarray | None

    @classmethod
    def of(
        cls,
        members: dict[str, Member],
        prior: np.ndarray,
        surrogate: np.ndarray | None,
    ) -> "BaggedAverage":
        for part in ([m.bagged for m in members.values()], [m.chains for m in members.values()]):
            if np.all([each.is_impossible for each in part], axis=0).any():
                raise ValueError(
                    "Every model gives some data set zero evidence. Add one that fits."
                )
        first = next(iter(members.values())).fit
        holders: dict[str, list[str]] = {}
        for name, each in members.items():
            for note in (*each.fit.notes[1:], *each.notes):
                holders.setdefault(note, []).append(name)
        own = [
            note if len(names) == len(members) else f"Model {listing(names)}: {note}"
            for note, names in holders.items()
        ]
        labelled = pd.Series(prior, pd.Index(list(members), name="model"), name="prior")
        return cls(members, labelled, first.scheme, (first.notes[0], *own), surrogate)

    @cached_property
    def standard(self) -> StandardAverage:
        return StandardAverage(self.members, self.prior)

    @property
    def log_evidence(self) -> pd.DataFrame:
        """A row for each replicate, and a column for each model."""
        return self._by_replicate([each.bagged.log for each in self.members.values()])

    @property
    def log_evidence_error(self) -> pd.DataFrame:
        return self._by_replicate([each.bagged.error for each in self.members.values()])

    @property
    def replicate_weights(self) -> pd.DataFrame:
        """The models' posterior probabilities in each replicate."""
        return self._by_replicate(np.exp(self._weights.log_by_replicate).T)

    @property
    def failed(self) -> np.ndarray:
        """The replicates in which some model failed its checks. They are still in the bag."""
        table = self.diagnostics
        return np.unique(table.index.get_level_values("replicate")[table["status"] != health.OK])

    def summary(self, level: float = 0.9) -> pd.DataFrame:
        """A row for each model: its weight, Monte Carlo error and spread over replicates.

        The standard weight and log evidence stand beside them, in columns "standard_...".
        """
        health.announce(self.standard.problems, self.problems)
        return self._summary(level)

    def plot(self) -> "Figure":
        """Standard and bagged weights, over a dot for each replicate's."""
        from bagjax.results.plots import probabilities

        health.announce(self.standard.problems, self.problems)
        return probabilities(self._summary(0.9), "weight", self.replicate_weights, "Model weights")

    def to_stored(self) -> dict[str, Any]:
        members = {name: each.to_stored() for name, each in self.members.items()}
        shared = {"prior": self.prior.to_numpy(), "notes": self.notes, "surrogate": self.surrogate}
        return {"members": members} | shared

    @classmethod
    def from_stored(cls, content: dict[str, Any]) -> "BaggedAverage":
        members = {name: Member.from_stored(each) for name, each in content["members"].items()}
        result = cls.of(members, content["prior"], content.get("surrogate"))
        return replace(result, notes=tuple(content["notes"]))

    def with_model(self, models: Any, data: Any) -> "BaggedAverage":
        """This result, rejoined with the models and data that it was fitted to."""
        labels = next(iter(self.members.values())).fit.recipe.label_entries
        bound = bind_models(models, data, labels)
        if bound.keys() != self.members.keys():
            raise ValueError(f"This result needs the models {listing(self.members, 50)}, by name.")
        members = {}
        for name, member in self.members.items():
            with about(name):
                members[name] = member.with_model(bound[name])
        return replace(self, members=members)

    def _summary(self, level: float) -> pd.DataFrame:
        tail = (1 - probability("level", level)) / 2
        spread = self.replicate_weights.quantile([tail, 1 - tail]).set_axis(["lower", "upper"]).T
        standard = self.standard._summary().drop(columns="prior").add_prefix("standard_")
        found = self.replicate_weights.to_numpy().T
        error = self._by_model(control_variates.error(found), "mcse")
        return pd.concat(
            [self.weights, error, spread, self.prior, standard, self._adjusted(found)], axis=1
        )

    def _adjusted(self, found: np.ndarray) -> pd.DataFrame:
        """With each model's approximate weight as the control variate of its exact one."""
        doubt = np.zeros(len(found))
        if self.surrogate is not None:
            own, others = np.split(self.surrogate.T, [self.num_bootstraps], axis=1)
            slopes = control_variates.slopes(own, found)[:, None]
            found = found - slopes * (own - others.mean(1, keepdims=True))
            doubt = control_variates.error(slopes * others)  # Their means are estimates too.
        weights, error = found.mean(1).clip(0), np.hypot(control_variates.error(found), doubt)
        return pd.DataFrame(
            {"adjusted": weights / weights.sum(), "adjusted_mcse": error}, self.prior.index
        )

    def _by_replicate(self, columns: Any) -> pd.DataFrame:
        return pd.DataFrame(np.transpose(columns), columns=self.prior.index).rename_axis(
            "replicate"
        )

    @property
    def verdict(self) -> str:
        """What the weights mean, in a sentence."""
        standard, bagged = self.standard.weights, self.weights
        favourite = standard.idxmax()
        wins = (self.replicate_weights.idxmax(axis=1) == favourite).mean()
        return (
            f"The standard posterior gives {favourite!r} {standard[favourite]:.3f}. Bagged, it has "
            f"{bagged[favourite]:.3f}, and it leads in {wins:.0%} of the bootstrap data sets."
        )

    def __repr__(self) -> str:
        table = self._summary(0.9)[["weight", "mcse", "standard_weight", "prior"]]
        return self._printed("Bagged model weights", ".", shown(table))
