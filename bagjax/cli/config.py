"""Experiment files: read, overridden and validated before any work."""

import itertools
import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from bagjax.cli import yaml_values
from bagjax.common.checks import one_of, probability, suggest

Names = str | list[str] | None
Count = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(gt=0, lt=1)]
_MOST_RUNS = 10_000


class Config(msgspec.Struct, frozen=True, kw_only=True, tag_field="task"):
    """The keys of every task. A setting left as None takes the verb's default."""

    #: Keys that say what to fit or how to report it, and are not keywords of the verb.
    OWN: ClassVar[tuple[str, ...]] = ("data", "level", "device")

    data: str
    level: float = 0.9
    num_bootstraps: Count | None = None
    bootstrap_size: Count | str | None = None
    block_length: Count | None = None
    seed: Annotated[int, Meta(ge=0)] = 0
    progress: bool = True
    device: Literal["auto", "cpu", "gpu"] = "auto"

    @property
    def keywords(self) -> dict[str, Any]:
        """What to pass to the verb."""
        given = msgspec.structs.asdict(self)
        return {k: v for k, v in given.items() if k not in self.OWN and v is not None}

    @property
    def files(self) -> list[tuple[str, str]]:
        """The role and path of each file that it reads."""
        return [("data", self.data)]

    def located(self, folder: Path) -> Self:
        """With absolute paths in place of those that are relative to the folder."""
        return replace(self, data=_absolute(folder, self.data))


class Tabular(Config, frozen=True, kw_only=True):
    """The keys of the tasks whose data are a table."""

    OWN = (*Config.OWN, "sheet", "drop_missing", "factors", "clusters", "strata", "formula")

    sheet: str | None = None
    drop_missing: bool = False
    factors: list[str] = []
    clusters: str | list[str] | bool | None = None
    strata: str | None = None


class ModelConfig(Tabular, frozen=True, kw_only=True):
    """The keys of the tasks that fit NumPyro models."""

    OWN = (
        *Tabular.OWN,
        "model",
        "models",
        "columns",
        "arguments",
        "family",
        "link",
        "priors",
        "unit",
    )

    columns: dict[str, str | list[str]] = {}
    arguments: dict[str, Any] = {}
    family: str | None = None
    link: str | None = None
    priors: dict[str, str] = {}
    unit: Literal["rows", "trials"] | None = None
    plate: str | None = None
    sites: Names = None
    prior_sites: Names = None
    deterministic: Names = None
    num_draws: Count | None = None
    target_ess: Count | None = None
    num_chains: Count | None = None
    num_standard_draws: Count | None = None
    target_accept: Share | None = None
    init: dict[str, Any] | str | None = None
    num_warmup: Count | None = None
    max_tree_depth: Count | None = None
    precision: Literal["float64", "float32"] | None = None
    vmap_width: Count | None = None

    @property
    def functions(self) -> dict[str, str]:
        """Models by name, each as "file.py:function"."""
        raise NotImplementedError

    @property
    def formulas(self) -> "dict[str, str | FormulaEntry]":
        raise NotImplementedError

    @property
    def files(self) -> list[tuple[str, str]]:
        models = dict.fromkeys(each.rpartition(":")[0] for each in self.functions.values())
        return [*super().files, *(("model", file) for file in models)]

    def _check_models(self, key: str) -> None:
        if bool(self.functions) == bool(self.formulas):
            raise ValueError(f"Give either 'formula' or {key!r}")
        for_formulas = "family", "link", "priors", "unit", "factors"
        unused = ("columns", "arguments") if self.formulas else for_formulas
        for name in filter(lambda name: getattr(self, name), unused):
            raise ValueError(f"{name!r} has no use with {'formula' if self.formulas else key!r}")


class FormulaEntry(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One of several formulas, with settings of its own."""

    formula: str
    family: str | None = None
    link: str | None = None
    priors: dict[str, str] = {}


class BagConfig(ModelConfig, frozen=True, kw_only=True, tag="bag"):
    formula: str | None = None
    model: str | None = None
    bootstrap_size: Count | str = "N"
    target_mcse: Share | None = None
    max_bootstraps: Count | None = None

    def __post_init__(self) -> None:
        self._check_models("model")

    @property
    def functions(self) -> dict[str, str]:
        return {"": self.model} if self.model else {}

    @property
    def formulas(self) -> dict[str, str | FormulaEntry]:
        return {"": self.formula} if self.formula else {}

    def located(self, folder: Path) -> Self:
        return replace(super().located(folder), model=self.model and _function(folder, self.model))


class AverageConfig(ModelConfig, frozen=True, kw_only=True, tag="average"):
    formula: dict[str, str | FormulaEntry] = {}
    models: dict[str, str] = {}
    prior: dict[str, float] | list[float] | None = None
    evidence: Literal["bridge", "laplace"] | None = None

    def __post_init__(self) -> None:
        self._check_models("models")

    @property
    def functions(self) -> dict[str, str]:
        return self.models

    @property
    def formulas(self) -> dict[str, str | FormulaEntry]:
        return self.formula

    def located(self, folder: Path) -> Self:
        models = {name: _function(folder, each) for name, each in self.models.items()}
        return replace(super().located(folder), models=models)


class SelectConfig(Tabular, frozen=True, kw_only=True, tag="select"):
    formula: str
    prior: str | None = None  #: Such as "GPrior(g=100)".
    inclusion_prior: float | dict[str, float] | str | None = None
    max_size: Count | None = None
    always: Names = None
    groups: dict[str, list[str]] | None = None
    requires: dict[str, str | list[str]] | None = None
    intercept: bool | None = None
    standardize: bool | None = None
    method: Literal["auto", "enumerate", "mcmc"] | None = None
    mcmc_error: Share | None = None


class TreesConfig(Config, frozen=True, kw_only=True, tag="trees"):
    model: str = "GTR"
    codon_positions: bool | None = None
    outgroup: str | None = None
    engine: Literal["auto", "jax", "mrbayes"] | None = None
    mcmc_error: Share | None = None
    max_generations: Count | None = None


TASKS: dict[str, type[Config]] = {
    "bag": BagConfig,
    "average": AverageConfig,
    "select": SelectConfig,
    "trees": TreesConfig,
}


@dataclass(frozen=True)
class Experiment:
    """One run, or the grid of a sweep."""

    runs: list[tuple[dict[str, Any], Config]]  #: Each with the swept values that make it.
    source: Path  #: The config file.

    @property
    def inputs(self) -> set[Path]:
        """The config file, and every file that it names."""
        return {self.source, *(Path(file) for _, config in self.runs for _, file in config.files)}

    @property
    def is_sweep(self) -> bool:
        return bool(self.runs[0][0])

    @property
    def device(self) -> str:
        return self.runs[0][1].device


def read_experiment(path: Path, overrides: Sequence[str] = ()) -> Experiment:
    """Every run's config, with absolute paths. Those in the file are relative to its folder."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no config file at {path}. Check the path.")
    entries = yaml_values.parse(path.read_bytes(), str(path))
    if not isinstance(entries, dict):
        raise ValueError(f"{path} must hold lines of 'key: value', such as 'task: bag'.")
    for override in overrides:
        key, equals, value = (part.strip() for part in override.partition("="))
        if not equals:
            raise ValueError(f"--set takes KEY=VALUE, such as --set seed=1, not {override!r}.")
        holder, name = _place(entries, key)
        holder[name] = yaml_values.parse(value, f"--set {key}")
        if isinstance(entries.get("sweep"), dict):
            entries["sweep"].pop(key, None)
    sweep = entries.pop("sweep", None) or {}
    if yaml_values.is_null(sweep):
        sweep = {}
    if not (isinstance(sweep, dict) and all(isinstance(v, list) and v for v in sweep.values())):
        raise ValueError(
            f"{path}: sweep must give each key a list of values, as in 'seed: [0, 1]'."
        )
    if fixed := {"task", "device"} & sweep.keys():
        raise ValueError(f"{path}: a sweep cannot vary {fixed.pop()!r}. Write a config for each.")
    if (count := math.prod(map(len, sweep.values()))) > _MOST_RUNS:
        raise ValueError(f"{path}: the sweep has {count} runs, and the limit is {_MOST_RUNS}.")
    runs = [
        _run(entries, dict(zip(sweep, values, strict=True)), path)
        for values in itertools.product(*sweep.values())
    ]
    for role, file in dict.fromkeys(each for _, config in runs for each in config.files):
        if not Path(file).is_file():
            raise FileNotFoundError(
                f"There is no {role} file at {file}. Paths in a config are relative to its folder."
            )
    return Experiment(runs, path)


def as_entries(config: Config) -> dict[str, Any]:
    """The keys that are set."""
    quiet = {"device": "auto", "drop_missing": False}
    entries = yaml_values.for_dumping(msgspec.to_builtins(config)).items()
    return {k: v for k, v in entries if v not in (None, {}, []) and quiet.get(k, []) != v}


def _run(
    shared: dict[str, Any], point: dict[str, Any], path: Path
) -> tuple[dict[str, Any], Config]:
    """The swept values as their keys read them, and the config that they make."""
    entries, origin = deepcopy(shared), f"{path} at {point}" if point else str(path)
    for key, value in point.items():
        holder, name = _place(entries, key)
        holder[name] = deepcopy(value)
    task = yaml_values.typed(entries.get("task"), msgspec.inspect.StrType())
    kind = TASKS[one_of("task", task, TASKS)]
    try:
        entries = yaml_values.typed(entries, _key_types(kind))
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None
    places = {key: _place(entries, key) for key in point}
    swept = {key: holder.get(name) for key, (holder, name) in places.items()}
    return swept, _validated(entries, kind, origin).located(path.parent)


_key_types = cache(msgspec.inspect.type_info)


def _validated(entries: dict[str, Any], kind: type[Config], origin: str) -> Config:
    for key in entries.keys() - {"task", *kind.__struct_fields__}:
        hint = suggest(str(key), [*kind.__struct_fields__, "sweep"])
        raise ValueError(f"{origin} has the unknown key {key!r}. {hint}")
    try:
        config = msgspec.convert(entries, kind, strict=False)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$.")
        where = f", {place.strip('`')}" if place else ""
        raise ValueError(f"{origin}{where}: {cause}. docs/command.md lists the keys.") from None
    probability("level", config.level)
    return config


def _place(entries: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """The mapping that a key such as "priors.x" is an entry of, and its name there."""
    outer, dot, name = key.partition(".")
    if not dot:
        return entries, key
    if not isinstance(entries.setdefault(outer, {}), dict):
        raise ValueError(f"{key!r} cannot be set, since {outer!r} is not a mapping.")
    # A name may have dots of its own, so only mappings that exist are entered.
    holder = entries[outer]
    while "." in name and isinstance(holder.get(name.partition(".")[0]), dict):
        outer, _, name = name.partition(".")
        holder = holder[outer]
    return holder, name


def _absolute(folder: Path, name: str) -> str:
    return str((folder / Path(name).expanduser()).resolve())


def _function(folder: Path, reference: str) -> str:
    file, colon, function = reference.rpartition(":")
    if not (colon and function.isidentifier()):
        raise ValueError(f"A model must be 'file.py:function', not {reference!r}.")
    return f"{_absolute(folder, file)}:{function}"
