"""What `bag` and `average` need of a model, whether it is sampled or in closed form."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bagjax.core.problem import Arrays, Fits, Problem
from bagjax.core.schemes import Scheme, Units
from bagjax.inference.nuts.sampling import default_draws
from bagjax.inference.settings import Settings
from bagjax.inference.short.kernel import Schedule
from bagjax.models.grouping import GroupingFactor

if TYPE_CHECKING:
    from bagjax.models.numpyro.observations import Observations
    from bagjax.models.numpyro.problem import NumPyroProblem


#: Initial values by site; or one of NumPyro's strategies, or its name, such as "median".
Init = Mapping[str, ArrayLike] | Callable[..., object] | str


def with_schedule(standard: Fits, schedule: Schedule) -> Fits:
    """A standard fit whose replicates are to have short chains."""
    return standard._replace(warm_start=standard.warm_start | {"schedule": np.array(schedule)})


def schedule_in(standard: Fits) -> Schedule | None:
    if "schedule" not in standard.warm_start:
        return None
    warmup, iterations, step, steps, jumps = standard.warm_start["schedule"].tolist()
    return Schedule(int(warmup), int(iterations), step, steps, bool(jumps))


class Facts(NamedTuple):
    """What a saved result remembers of its model."""

    weighted_sites: list[str]
    group_effects: list[str]  #: The sites that have an entry for each group or row.
    #: Whether the likelihood is a mixture, or is written by hand and so may be one.
    may_switch_labels: bool
    point: Arrays  #: Where its `signature` is taken.
    shown: list[str] | None  #: The sites that summaries list unasked; None for all.
    flat_priors: tuple[str, ...] = ()
    shared_groups: tuple[str, ...] = ()  #: The factors whose groups span several units.
    unit_specific: tuple[str, ...] = ()  #: The sites whose entries belong to single units.
    levels: dict[str, list[str]] | None = None  #: By site, the labels along its first axis.


@dataclass(eq=False)
class ModelProblem(Problem):
    """One whose fits are draws of named sites."""

    units: Units
    settings: Settings
    #: The user's unconstrained starting points, by site, with a leading axis over chains.
    starts: Arrays | None = field(default=None, kw_only=True)
    #: Whether they are draws of the user's own MCMC, and so no choice among modes.
    starts_are_draws: bool = field(default=False, kw_only=True)

    @property
    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the sites whose draws the standard posterior keeps."""

    @property
    @abstractmethod
    def dimension(self) -> int: ...

    @property
    @abstractmethod
    def facts(self) -> Facts: ...

    @abstractmethod
    def signature(self, point: Arrays) -> np.ndarray | None:
        """A few numbers that change if the model or its data do, to tell them again later."""

    @abstractmethod
    def notes(self, scheme: Scheme, bagged: Collection[str]) -> tuple[str, ...]:
        """What was resampled and how, and which sites were left out."""

    @abstractmethod
    def as_numpyro(self, purpose: str) -> "NumPyroProblem":
        """Itself, for what needs a model that can be run. Any other kind says why it cannot."""

    def missing_effects(self, draws: Arrays, standard: Arrays, scheme: Scheme) -> Fits | None:
        """Any effects of single units that these bagged draws were saved without."""
        return None

    def start_at(self, init: Init | None, seed: int) -> None:
        """Set its `starts`, if it has chains."""

    def bytes_kept(self, scheme: Scheme) -> float:
        settings, values = self.settings, sum(map(np.prod, self.shapes.values()))
        usual = default_draws(max(self.dimension, 1), settings.ess)
        draws = settings.num_chains * max(settings.num_standard_draws, usual)
        draws += scheme.num_bootstraps * (settings.num_draws or usual)
        return float(values) * draws * np.dtype(settings.precision).itemsize

    def seconds(self, scheme: Scheme, standard: Fits, replicates: Fits) -> float:
        """A nominal time for one more replicate like these, on one core."""
        return 0

    def has_changed(self) -> bool:
        """Whether something outside its arguments has changed that `signature` would not show."""
        return False

    def scores(self, scheme: Scheme, standard: Fits) -> tuple[list[str], np.ndarray] | None:
        """For control variates: some sites, and the gradient of each unit's log-likelihood."""
        return None

    def expansion(self, scheme: Scheme, standard: Fits) -> np.ndarray | None:
        """The table of `stats.expansion.log_evidences`, if its evidence can be expanded."""
        return None

    def prior_variances(self, functions: Mapping[str, Callable[[Arrays], object]]) -> Arrays | None:
        """Of its sites, and of functions of them; None if its prior cannot be seen."""
        return None


class Candidate(NamedTuple):
    """A model of an average."""

    problem: ModelProblem
    observations: "Observations"
    impossible: np.ndarray  #: For each row, whether it has zero density whatever the parameters.
    notes: list[str]

    def allows(self, counts: np.ndarray) -> bool:
        """Whether a data set with these counts over units has any density."""
        return not self.problem.units.row_counts(counts)[self.impossible].any()


class Options(NamedTuple):
    """How a structure is to become a problem."""

    units_for: Callable[[np.ndarray], Units]  #: From the rows that are not masked.
    settings: Settings
    ordered: bool  #: Whether the rows are a series.
    #: The deterministic sites to keep, of which a model need not have all; None for the usual.
    deterministic: Collection[str] | None


class Structure(ABC):
    """A model with its data: all that is known of it before anything compiles."""

    num_rows: int
    #: For each of the model's rows, the user's row that it came from; None if they are the same.
    source_rows: np.ndarray | None = None
    may_mask_rows: bool = False
    may_have_groups: bool = False
    deterministic: Collection[str] = ()  #: The sites that `deterministic=` can name.
    latent: Collection[str] = ()

    def factors(self, ordered: bool) -> list[GroupingFactor]:
        """Those that could be the unit. `ordered` is as in `Options`."""
        return []

    def categories(self, ordered: bool) -> Arrays:
        """By name, each row's level of the fixed factors."""
        return {}

    def refuse_tied_rows(self, ordered: bool, by_rows: bool) -> None:  # noqa: B027
        """Refuse a model that no unit suits. `by_rows` is whether the user insists on rows."""

    @abstractmethod
    def problem(self, options: Options) -> ModelProblem: ...

    @abstractmethod
    def candidate(self, options: Options) -> Candidate:
        """Refuses a model whose evidence would mean nothing."""

    def without_impossible_rows(self) -> tuple["Structure", np.ndarray]:
        """The model with other rows in place of those of zero density, and which those are."""
        return self, np.zeros(self.num_rows, bool)
