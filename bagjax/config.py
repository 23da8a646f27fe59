"""Experiment files: read, overridden and validated before any work."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml

from bagjax.checks import probability, suggest

Names = str | list[str] | None


class BagConfig(msgspec.Struct, frozen=True, kw_only=True):
    """`task: bag`. A setting left as None takes the default of `bagjax.bag`."""

    task: Literal["bag"]
    data: str
    model: str
    columns: dict[str, str | list[str]] = {}
    arguments: dict[str, Any] = {}
    level: float = 0.9

    num_bootstraps: int = 100
    bootstrap_size: int | str = "N"
    clusters: str | None = None
    strata: str | None = None
    block_length: int | None = None
    target_mcse: float | None = None
    max_bootstraps: int | None = None
    seed: int = 0
    progress: bool = True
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

    @property
    def keywords(self) -> dict[str, Any]:
        """What to pass to the verb."""
        own = ("task", "data", "model", "columns", "arguments", "level", "clusters", "strata")
        given = msgspec.structs.asdict(self)
        return {key: value for key, value in given.items() if key not in own and value is not None}


class _Loader(yaml.SafeLoader):
    """YAML lets a repeated key silently replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for key, _ in node.value:
            if keys.count(key.value) > 1:
                raise yaml.YAMLError(f"the key {key.value!r} is given more than once")
        return super().construct_mapping(node, deep)


def read_config(path: Path, overrides: Sequence[str] = ()) -> BagConfig:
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
    for key in entries:
        if key not in BagConfig.__struct_fields__:
            hint = suggest(str(key), BagConfig.__struct_fields__)
            raise ValueError(f"{path} has the unknown key {key!r}. {hint}")
    try:
        config = msgspec.convert(entries, BagConfig, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(
            f"{path}: {str(error).replace('`$.', '`')}. A config needs 'task: bag', 'data' and "
            "'model'; its other keys are those of bagjax.bag."
        ) from None
    probability("level", config.level)
    file, colon, function = config.model.rpartition(":")
    if not (colon and function.isidentifier()):
        raise ValueError(f"model must be 'file.py:function', not {config.model!r}.")

    def absolute(name: str) -> Path:
        return (path.parent / Path(name).expanduser()).resolve()

    return msgspec.structs.replace(
        config, data=str(absolute(config.data)), model=f"{absolute(file)}:{function}"
    )


def as_yaml(config: BagConfig) -> str:
    entries = {k: v for k, v in msgspec.structs.asdict(config).items() if v not in (None, {})}
    return yaml.safe_dump(entries, sort_keys=False, allow_unicode=True)


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{origin} is not valid YAML: {error}") from None
