"""From a config to the call of its verb."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

import bagjax
from bagjax.cli.config import (
    AverageConfig,
    Config,
    FormulaEntry,
    ModelConfig,
    SelectConfig,
    Tabular,
)
from bagjax.cli.readers.files import read_table
from bagjax.cli.readers.functions import read_function
from bagjax.cli.readers.tables import Table, folded
from bagjax.common.calls import read_call

if TYPE_CHECKING:
    from bagjax.models.formula.terms import Specification

#: A verb with its arguments, the rows that it uses, and notes for its result.
_Call = tuple[Callable[..., Any], Table, list[str]]


def call_verb(config: Config, **where: Any) -> Any:
    """The result. `where` holds the keywords `checkpoint` and `executor`."""
    if not isinstance(config, Tabular):
        return bagjax.bag_trees(config.data, **config.keywords, **where)
    whole = _table(Path(config.data), config.sheet, Path(config.data).stat().st_mtime_ns)
    if isinstance(config, SelectConfig):
        verb, table, notes = _selection(config, whole)
    else:
        assert isinstance(config, ModelConfig)
        verb, table, notes = _models(config, whole)
    clusters = [*map(table.labels, _cluster_columns(config))] or None
    result = verb(
        clusters=config.clusters if isinstance(config.clusters, bool) else clusters,
        strata=table.labels(config.strata) if config.strata else None,
        **where,
    )
    if config.drop_missing:
        dropped = len(whole.cells) - len(table.cells)
        notes.append(f"Dropped {dropped} of {len(whole.cells)} rows for missing values.")
    return replace(result, notes=(*result.notes, *notes)) if notes else result


@lru_cache(maxsize=1)
def _table(path: Path, sheet: str | None, modified: int) -> Table:
    """A sweep reads its file once."""
    return read_table(path, sheet)


def _cluster_columns(config: Tabular) -> list[str]:
    names = config.clusters
    return [names] if isinstance(names, str) else names if isinstance(names, list) else []


def _labels(config: Tabular) -> list[str]:
    """The columns that say what to resample."""
    return [*_cluster_columns(config), *filter(None, [config.strata])]


def _rows(config: Tabular, whole: Table, used: list[str]) -> Table:
    return whole.complete_in([*used, *_labels(config)]) if config.drop_missing else whole


def _selection(config: SelectConfig, whole: Table) -> _Call:
    from bagjax.selection.from_formula import selection_arguments

    keywords = config.keywords
    priors = "NormalInverseGamma", "GPrior", "HyperG"
    for key, names in {"prior": priors, "inclusion_prior": ("BetaBinomial",)}.items():
        if isinstance(keywords.get(key), str):
            keywords[key] = read_call(key, keywords[key], {n: getattr(bagjax, n) for n in names})
    specification = _specification(config.formula, config, whole)
    table, frame = _frame(config, whole, [specification])
    arguments, notes = selection_arguments(specification.text, frame)
    if keywords.get("intercept") and "intercept" in arguments:
        raise ValueError("The formula has no intercept, but 'intercept' is true. Change one.")
    both = {k: arguments[k] | keywords.get(k, {}) for k in ("groups", "requires")}
    if keywords.get("standardize") and "standardize" in arguments:
        del keywords["standardize"]  # The formula has no intercept, so nothing is centred.
    verb = partial(bagjax.select, **arguments | keywords | both)
    return verb, table, [*specification.notes, *notes]


def _models(config: ModelConfig, whole: Table) -> _Call:
    models, data, table = (_from_formulas if config.formulas else _from_functions)(config, whole)
    if isinstance(config, AverageConfig):
        return partial(bagjax.average, models, data, **config.keywords), table, []
    return partial(bagjax.bag, models[""], data, **config.keywords), table, []


def _from_functions(config: ModelConfig, whole: Table) -> tuple[dict[str, Any], Any, Table]:
    """Each argument of a model is a constant, the columns given for it, or its namesake column."""
    from bagjax.models.numpyro.inputs import named_arguments

    models = {}
    sources: dict[str, str | list[str]] = {}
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
    used = [name for v in sources.values() for name in ([v] if isinstance(v, str) else v)]
    table = _rows(config, whole, used)
    return models, {k: table.numbers(v) for k, v in sources.items()} | config.arguments, table


def _from_formulas(config: ModelConfig, whole: Table) -> tuple[dict[str, Any], Any, Table]:
    from bagjax.models.formula.formula import has_prior_for

    given = {k: FormulaEntry(v) if isinstance(v, str) else v for k, v in config.formulas.items()}
    specifications = [_specification(each.formula, config, whole) for each in given.values()]
    table, frame = _frame(config, whole, specifications)
    models, unused = {}, set(config.priors)
    for (name, own), specification in zip(given.items(), specifications, strict=True):
        family, unit = own.family or config.family or "gaussian", config.unit or "rows"
        link = own.link or (None if own.family else config.link)
        make = partial(bagjax.formula, specification.text, family, unit=unit, link=link)
        shared = config.priors
        if len(given) > 1 and shared:  # A shared prior is for the models with its parameter.
            model = make().build(frame)[0]
            shared = {k: v for k, v in shared.items() if has_prior_for(model, k)}
        unused -= shared.keys()
        models[name] = make(shared | own.priors)
    for name in unused:
        raise ValueError(f"No model has the parameter {name!r} that is named in priors.")
    return models, frame, table


def _specification(text: str, config: Tabular, table: Table) -> "Specification":
    """A dot does not stand for the columns that say what to resample."""
    from bagjax.models.formula.terms import Specification

    apart = set(map(folded, _labels(config)))
    found = Specification.of(text, [n for n in table.names if folded(n) not in apart], table.key)
    for name in found.mentioned:
        table.refuse_unless_it_has(name)
    return found


def _frame(
    config: Tabular, whole: Table, specifications: list["Specification"]
) -> tuple[Table, pd.DataFrame]:
    used = list(dict.fromkeys(name for each in specifications for name in each.columns))
    table = _rows(config, whole, used)
    for name in config.factors:
        if name not in used:
            raise ValueError(f"'factors' names {name!r}, which the formula does not use.")
    labels = {name for each in specifications for name in each.labels}
    values = {name for each in specifications for name in each.values}
    return table, table.frame(used, {*config.factors} | (labels - values), labels & values)
