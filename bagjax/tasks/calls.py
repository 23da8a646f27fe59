"""From a config to the call of its verb."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import pandas as pd

import bagjax
from bagjax.config import AverageConfig, Config, Formula, Sampled, SelectConfig, Tabular
from bagjax.readers.calls import read_call
from bagjax.readers.files import read_table
from bagjax.readers.functions import read_function
from bagjax.readers.tables import Table


def call_verb(config: Config, **where: Any) -> Any:
    """The result. `where` holds the keywords `checkpoint` and `executor`."""
    if not isinstance(config, Tabular):
        return bagjax.bag_trees(config.data, **config.keywords, **where)
    whole = _table(Path(config.data), config.sheet, Path(config.data).stat().st_mtime_ns)
    labels = {k: name for k in ("clusters", "strata") if (name := getattr(config, k))}
    reader: Any = _selection if isinstance(config, SelectConfig) else _models
    used, call_on = reader(config, whole, list(labels.values()))
    table = whole.complete_in([*used, *labels.values()]) if config.drop_missing else whole
    result = call_on(table)(**{k: table.labels(name) for k, name in labels.items()}, **where)
    if not config.drop_missing:
        return result
    dropped = len(whole.cells) - len(table.cells)
    note = f"Dropped {dropped} of {len(whole.cells)} rows for missing values."
    return replace(result, notes=(*result.notes, note))


@lru_cache(maxsize=1)
def _table(path: Path, sheet: str | None, modified: int) -> Table:
    """A sweep reads its file once."""
    return read_table(path, sheet)


#: The columns that a task uses, and the verb with its arguments from a table that has those.
Reading = tuple[list[str], Callable[[Table], Callable[..., Any]]]


def _selection(config: SelectConfig, whole: Table, labels: list[str]) -> Reading:
    from bagjax.formulas.formula import selection_arguments

    keywords = config.keywords
    kinds = {
        "prior": ("NormalInverseGamma", "GPrior", "HyperG"),
        "inclusion_prior": ("BetaBinomial",),
    }
    for key, names in kinds.items():
        if isinstance(keywords.get(key), str):
            keywords[key] = read_call(key, keywords[key], {n: getattr(bagjax, n) for n in names})
    text, used, _ = _expanded(config.formula, whole, labels)

    def call_on(table: Table) -> Callable[..., Any]:
        arguments = selection_arguments(text, _frame(table, used, config.factors))
        groups = arguments["groups"] | keywords.get("groups", {})
        return partial(bagjax.select, **arguments | keywords | {"groups": groups})

    return used, call_on


def _models(config: Sampled, whole: Table, labels: list[str]) -> Reading:
    read = _from_formulas if config.formulas else _from_functions
    used, models_and_data = read(config, whole, labels)

    def call_on(table: Table) -> Callable[..., Any]:
        models, data = models_and_data(table)
        if isinstance(config, AverageConfig):
            return partial(bagjax.average, models, data, **config.keywords)
        return partial(bagjax.bag, models[""], data, **config.keywords)

    return used, call_on


def _from_functions(config: Sampled, whole: Table, labels: list[str]) -> tuple[list[str], Any]:
    """Each argument of a model is a constant, the columns given for it, or its namesake column."""
    from bagjax.posteriors.model.inputs import named_arguments

    models = {}
    sources: dict[str, Any] = {}
    for name, reference in config.functions.items():
        file, _, function = reference.rpartition(":")
        models[name] = read_function(Path(file), function)
        wanted = named_arguments(models[name])
        sources |= {column: column for column in whole.names} if wanted is None else {}
        for argument, parameter in (wanted or {}).items():
            known = argument in config.columns or argument in config.arguments
            if whole.has(argument):
                sources[argument] = argument
            elif parameter.default is parameter.empty and not known:
                raise ValueError(
                    f"The model takes {argument!r}, but {whole.path} has no such column. Map it to "
                    f"one of {whole.names} in 'columns', or to a constant in 'arguments'."
                )
    sources = {k: v for k, v in (sources | config.columns).items() if k not in config.arguments}
    used = [
        name for each in sources.values() for name in ([each] if isinstance(each, str) else each)
    ]
    return used, lambda table: (
        models,
        {k: table.numbers(v) for k, v in sources.items()} | config.arguments,
    )


def _from_formulas(config: Sampled, whole: Table, labels: list[str]) -> tuple[list[str], Any]:
    from bagjax.formulas.formula import prior_names

    given = {k: Formula(v) if isinstance(v, str) else v for k, v in config.formulas.items()}
    texts, columns, groups = zip(
        *(_expanded(f.formula, whole, labels) for f in given.values()), strict=True
    )
    used = list(dict.fromkeys(name for each in columns for name in each))

    def models_and_data(table: Table) -> tuple[dict[str, Any], pd.DataFrame]:
        frame = _frame(table, used, {*config.factors}.union(*groups))
        models, unused = {}, set(config.priors)
        for (name, own), text in zip(given.items(), texts, strict=True):
            make = partial(
                bagjax.formula,
                text,
                own.family or config.family or "gaussian",
                unit=config.unit or "rows",
            )
            # A shared prior applies to the models that have its parameter.
            known = (
                prior_names(make().on(frame)) if len(given) > 1 and config.priors else config.priors
            )
            unused -= set(known)
            models[name] = make({k: v for k, v in config.priors.items() if k in known} | own.priors)
        for name in unused:
            raise ValueError(f"No model has the parameter {name!r} that is named in priors.")
        return models, frame

    return used, models_and_data


def _expanded(text: str, table: Table, labels: list[str]) -> tuple[str, list[str], list[str]]:
    """The formula with its dot written out; its columns; and those that only label groups."""
    from bagjax.formulas.parse import Parsed

    apart = {name.casefold() for name in labels}
    parsed = Parsed.of(text, [name for name in table.names if name.casefold() not in apart])
    groups = [name for name in parsed.groups if name not in parsed.predictors]
    return parsed.text, parsed.variables, groups


def _frame(table: Table, used: list[str], factors: Collection[str]) -> pd.DataFrame:
    for name in factors:
        if name not in used:
            raise ValueError(f"'factors' names {name!r}, which the formula does not use.")
    return table.frame(used, factors)
