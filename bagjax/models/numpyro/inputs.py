"""The user's data: checked, and split into numeric arrays and everything else."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bagjax.common.checks import listing, suggest
from bagjax.models.templates import Built, Data, Model, Template

PANDAS = (pd.DataFrame, pd.Series)


@dataclass(frozen=True, eq=False)
class Inputs:
    """A model and its keyword arguments. Those in a dictionary `d` become arguments "d.key"."""

    function: Callable[..., object]
    given: dict[str, Any]
    arrays: dict[str, np.ndarray]  #: The entries that are numeric arrays, as NumPy.
    original: Callable[..., object]  #: The model as the user wrote it.

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each entry that could hold rows."""
        tables = {k: v.shape for k, v in self.given.items() if isinstance(v, (*PANDAS, np.ndarray))}
        shapes = tables | {name: array.shape for name, array in self.arrays.items()}
        return {name: shape for name, shape in shapes.items() if shape}

    @property
    def source_rows(self) -> np.ndarray | None:
        """Where the model's rows are not the user's, the one that each came from."""
        return self.original.source_rows if isinstance(self.original, Built) else None

    @property
    def longest(self) -> int:
        """The most rows that any entry has along its first axis."""
        return max((shape[0] for shape in self.shapes.values()), default=0)

    @property
    def gaps(self) -> dict[str, np.ndarray]:
        """Where each entry that has any is NaN."""
        found = {k: np.asarray(pd.isna(self.arrays.get(k, self.given[k]))) for k in self.shapes}
        return {name: flags for name, flags in found.items() if flags.any()}

    def describe(self) -> str:
        return ", ".join(f"{name} {shape}" for name, shape in self.shapes.items())


@dataclass(frozen=True, eq=False)
class _Positional:
    """A model that must be given these arguments by position."""

    model: Callable[..., object]
    names: list[str]

    def __call__(self, **data: object) -> None:
        self.model(*[data.pop(name) for name in self.names], **data)


def by_name(model: Any, data: Any) -> tuple[Any, Any]:
    """A model with a tuple of arguments, as `MCMC.run` takes them, as one with a dictionary."""
    if not (isinstance(data, tuple) and callable(model)):
        return model, data
    if isinstance(model, _Positional):
        return model, dict(zip(model.names, data, strict=False))
    inner = model
    while hasattr(inner, "fn") and not inspect.isfunction(inner):  # A handler hides the names.
        inner = inner.fn
    try:
        (signature := inspect.signature(inner)).bind_partial(*data)
    except TypeError as error:
        raise ValueError(f"The model is called as model(*data), which fails: {error}.") from None
    kinds = [(name, each.kind.name) for name, each in signature.parameters.items()][: len(data)]
    names = [name for name, kind in kinds if kind.startswith("POSITIONAL")]
    is_plain = all(kind == "POSITIONAL_OR_KEYWORD" for _, kind in kinds)
    names += [f"argument{number}" for number in range(len(names), len(data))]
    return model if is_plain else _Positional(model, names), dict(zip(names, data, strict=True))


def read_inputs(model: Model, data: Data, labels: Collection[str] = ()) -> Inputs:
    """`labels` names entries that may be there only to say what to resample."""
    if isinstance(model, Template):
        model, data = model.build(data)
    if not callable(model):
        raise ValueError(f"model must be a NumPyro model function, not {type(model).__name__}.")
    refuse_unless_data(data)
    if isinstance(data, pd.DataFrame):
        data = _columns_for(model, data)
    wanted = named_arguments(model)
    data = {k: v for k, v in data.items() if k not in labels or wanted is None or k in wanted}
    _check_arguments(model, data)
    flat_model, data = _unnested(model, data), flattened(data)
    # JAX remembers an array, by its identity, in the precision that the user's own code gave it.
    data = {k: v.view() if isinstance(v, np.ndarray) else v for k, v in data.items()}
    # What is remembered of a table must not outlast a change to it in place.
    data = {k: v.copy(deep=False) if isinstance(v, PANDAS) else v for k, v in data.items()}
    arrays = {}
    for name, value in data.items():
        refuse_gaps(name, value, allows_nan=not isinstance(model, Built))
        if (array := _as_numbers(value)) is not None:
            arrays[name] = array.view()
    return Inputs(flat_model, data, arrays, model)


def refuse_unless_data(data: object) -> None:
    if not isinstance(data, Mapping | pd.DataFrame):
        raise ValueError(
            "data must be a dictionary of the model's arguments, such as {'X': X, 'y': y}, a "
            f"tuple of them, or a DataFrame with a column for each; it is a {type(data).__name__}."
        )


def flattened(data: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in data.items():
        inner = flattened(value) if _nests(value) else None
        flat |= {name: value} if inner is None else {f"{name}.{k}": v for k, v in inner.items()}
    return flat


def _nests(value: object) -> bool:
    return type(value) is dict and all(isinstance(key, str) for key in value)


def _unnested(model: Callable[..., object], data: Mapping[str, Any]) -> Callable[..., object]:
    """The model, taking flattened data, so that the arrays in a dictionary can be resampled."""

    def rebuilt(layout: Mapping[str, Any], flat: dict[str, Any], prefix: str) -> dict[str, Any]:
        return {
            name: rebuilt(value, flat, f"{prefix}{name}.") if _nests(value) else flat[prefix + name]
            for name, value in layout.items()
        }

    if not any(map(_nests, data.values())):
        return model
    return lambda **flat: model(**rebuilt(data, flat, ""))


def named_arguments(model: Model) -> dict[str, inspect.Parameter] | None:
    """The arguments that the model takes by name, or None if it takes any."""
    if isinstance(model, Template):
        return None
    parameters = inspect.signature(model).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return None
    return {name: p for name, p in parameters.items() if p.kind is not p.VAR_POSITIONAL}


def _columns_for(model: Callable[..., object], table: pd.DataFrame) -> dict[str, Any]:
    wanted = named_arguments(model)
    for name, parameter in (wanted or {}).items():
        if name not in table and parameter.default is parameter.empty:
            raise ValueError(
                f"The model takes {name!r}, but the table has no such column. "
                + suggest(name, map(str, table.columns))
            )
    return {str(name): table[name] for name in table if wanted is None or name in wanted}


def _check_arguments(model: Callable[..., object], data: Mapping[str, Any]) -> None:
    try:
        inspect.signature(model).bind(**data)
    except TypeError as error:
        raise ValueError(
            f"The model is called as model(**data), which fails: {error}. "
            f"It takes {listing(inspect.signature(model).parameters, 20) or 'nothing'}; "
            f"data has {listing(data, 20) or 'nothing'}."
        ) from None


def refuse_gaps(name: str, value: object, allows_nan: bool = False) -> None:
    """Refuse empty arrays and missing values, however deeply they are nested.

    NaN in an array of floats may be left to the model, where `missing` checks that it is handled.
    """
    is_nested = isinstance(value, Mapping)
    if isinstance(value, pd.DataFrame) and value.size:
        value = dict(value.items())
    if isinstance(value, Mapping):
        for key, entry in value.items():
            refuse_gaps(f"{name}[{key!r}]", entry, allows_nan and not is_nested)
        return
    array: Any = _as_numbers(value) if isinstance(value, list | tuple) else value
    if not (hasattr(array, "__array__") or isinstance(array, float)):
        return
    if np.size(array) == 0:
        raise ValueError(f"Data entry {name} is empty. Give it at least one row.")
    missing = pd.isna(np.asarray(array)) | np.ma.getmask(array)
    is_nan = np.ndim(array) and np.asarray(array).dtype.kind == "f" and not np.ma.is_masked(array)
    if missing.any() and not (allows_nan and is_nan):
        raise missing_values(name, missing)


def missing_values(name: str, missing: np.ndarray, harm: str = "") -> ValueError:
    where = f", first in row {np.argwhere(missing)[0, 0]} (counting from 0)" if missing.ndim else ""
    return ValueError(
        f"Data entry {name} has {missing.sum()} missing (NaN) value(s){where}{harm}. "
        "Drop those rows from every entry, or fill them in."
    )


def _as_numbers(value: object) -> np.ndarray | None:
    if isinstance(value, pd.DataFrame) and all(map(pd.api.types.is_numeric_dtype, value.dtypes)):
        # Columns of mixed types, such as booleans beside floats, would come out as objects.
        is_mixed = value.dtypes.nunique() > 1 or value.to_numpy().dtype == object
        value = value.to_numpy(float if is_mixed else None)
    if not (hasattr(value, "__array__") or isinstance(value, list | tuple)):
        return None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):  # A ragged list, which is the model's to make sense of.
        return None
    if array.ndim == 0 or array.dtype.kind not in "biuf":
        return None
    if array.dtype.kind in "iu" and array.itemsize < 4:  # Relabelled groups may need more room.
        return array.astype(np.int32)
    return array.astype(float, copy=False) if array.dtype.kind == "f" else array
