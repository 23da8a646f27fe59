"""Experiment files: read, overridden and validated before any work."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import msgspec
import yaml

from bagjax.checks import one_of, probability, suggest

Names = str | list[str] | None


class Config(msgspec.Struct, frozen=True, kw_only=True, tag_field="task"):
    """The keys of every task. A setting left as None takes the verb's default."""

    #: Keys that say what to fit or how to report it, and are not keywords of the verb.
    OWN: ClassVar[tuple[str, ...]] = ("data", "level", "clusters", "strata")

    data: str
    level: float = 0.9
    num_bootstraps: int = 100
    bootstrap_size: int | str | None = None
    clusters: str | None = None
    strata: str | None = None
    block_length: int | None = None
    seed: int = 0
    progress: bool = True

    @property
    def keywords(self) -> dict[str, Any]:
        """What to pass to the verb."""
        given = msgspec.structs.asdict(self)
        return {k: v for k, v in given.items() if k not in self.OWN and v is not None}

    def located(self, folder: Path) -> Self:
        """With absolute paths in place of those that are relative to the folder."""
        return msgspec.structs.replace(self, data=_absolute(folder, self.data))


class Sampled(Config, frozen=True, kw_only=True):
    """The keys of the tasks that fit NumPyro models."""

    OWN = (*Config.OWN, "model", "models", "columns", "arguments")

    columns: dict[str, str | list[str]] = {}
    arguments: dict[str, Any] = {}
    plate: str | None = None
    sites: Names = None
    prior_sites: Names = None
    deterministic: Names = None
    num_draws: int | None = None
    target_ess: int | None = None
    num_chains: int | None = None
    num_standard_draws: int | None = None
    target_accept: float | None = None
    precision: str | None = None
    vmap_width: int | None = None


class BagConfig(Sampled, frozen=True, kw_only=True, tag="bag"):
    model: str
    bootstrap_size: int | str = "N"
    target_mcse: float | None = None
    max_bootstraps: int | None = None

    def located(self, folder: Path) -> Self:
        return msgspec.structs.replace(super().located(folder), model=_function(folder, self.model))


class AverageConfig(Sampled, frozen=True, kw_only=True, tag="average"):
    models: dict[str, str]
    prior: dict[str, float] | list[float] | None = None
    evidence: Literal["bridge", "laplace"] | None = None

    def located(self, folder: Path) -> Self:
        models = {name: _function(folder, each) for name, each in self.models.items()}
        return msgspec.structs.replace(super().located(folder), models=models)


TASKS: dict[str, type[Config]] = {"bag": BagConfig, "average": AverageConfig}


class _Loader(yaml.SafeLoader):
    """YAML lets a repeated key silently replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for key, _ in node.value:
            if keys.count(key.value) > 1:
                raise yaml.YAMLError(f"the key {key.value!r} is given more than once")
        return super().construct_mapping(node, deep)


def read_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """The config with its paths made absolute. Those in it are relative to its own folder."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no config file at {path}. Check the path.")
    entries = _parse(path.read_bytes(), str(path))
    if not isinstance(entries, dict):
        raise ValueError(f"{path} must hold lines of 'key: value', such as 'task: bag'.")
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise ValueError(f"--set takes KEY=VALUE, such as --set seed=1, not {override!r}.")
        entries[key.strip()] = _parse(value, f"--set {key}")
    kind = TASKS[one_of("task", entries.get("task"), TASKS)]
    for key in entries.keys() - {"task", *kind.__struct_fields__}:
        hint = suggest(str(key), kind.__struct_fields__)
        raise ValueError(f"{path} has the unknown key {key!r}. {hint}")
    try:
        config = msgspec.convert(entries, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path}: {str(error).replace('`$.', '`')}.") from None
    probability("level", config.level)
    return config.located(path.parent)


def as_yaml(config: Config) -> str:
    entries = {k: v for k, v in msgspec.to_builtins(config).items() if v not in (None, {})}
    return yaml.safe_dump(entries, sort_keys=False, allow_unicode=True)


def _absolute(folder: Path, name: str) -> str:
    return str((folder / Path(name).expanduser()).resolve())


def _function(folder: Path, reference: str) -> str:
    file, colon, function = reference.rpartition(":")
    if not (colon and function.isidentifier()):
        raise ValueError(f"A model must be 'file.py:function', not {reference!r}.")
    return f"{_absolute(folder, file)}:{function}"


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{origin} is not valid YAML: {error}") from None
