"""The effects within units, laid out as the tree of cells that `inference.conditional` takes."""

import math

import numpy as np

from bagjax.core.schemes import Units
from bagjax.inference.conditional import Tier, Tree
from bagjax.models.numpyro.density import unflatten
from bagjax.models.numpyro.effects import RandomEffects
from bagjax.models.numpyro.sites import Shape


def tree_of(
    effects: list[RandomEffects],
    shapes: dict[str, Shape],
    units: Units,
    on_some_rows: dict[RandomEffects, np.ndarray],
) -> Tree:
    """Effects that are nested in each other are its tiers. Any that cross within a unit share a
    last tier, whose cells are the units.

    The effects come finest first, and `shapes` has their sites in the order of the coordinates. The
    potential has a term for each row, and then for each level of each effect. Those
    `on_some_rows` join the first tier, whose cells must then be the rows.
    """
    dimension = sum(map(math.prod, shapes.values()))
    numbered = unflatten(np.arange(dimension), shapes)

    def coordinates(effect: RandomEffects) -> np.ndarray:
        sites = (np.moveaxis(numbered[name], axis, 0) for name, axis in effect.latents.items())
        none = np.zeros((effect.num_levels, 0), int)
        return np.hstack([none, *(each.reshape(effect.num_levels, -1) for each in sites)])

    def table_of(cells: dict[RandomEffects, np.ndarray], count: int) -> np.ndarray:
        owners = [cell.repeat(coordinates(each).shape[1]) for each, cell in cells.items()]
        places = np.concatenate([coordinates(each).ravel() for each in cells])
        return _table(np.concatenate(owners), places, count)

    chain, crossed, parents = effects[:1], list[RandomEffects](), list[np.ndarray]()
    for effect in (each for each in effects[1:] if each not in on_some_rows):
        if (found := _parents(chain[-1], effect, units.of_row >= 0)) is None:
            crossed.append(effect)
        else:
            chain.append(effect)
            parents.append(found)
    tables = list(map(coordinates, chain))
    # For each tier, the effects that enter there, and the cell of each of their levels.
    entering = [{effect: np.arange(effect.num_levels)} for effect in chain]
    if on_some_rows:
        entering[0] |= on_some_rows
        tables[0] = table_of(entering[0], chain[0].num_levels)
    if crossed:
        entering.append({effect: effect.unit_of_level.clip(0) for effect in crossed})
        parents.append(chain[-1].unit_of_level.clip(0))
        tables.append(table_of(entering[-1], units.count))
    parents.append(np.arange(len(tables[-1])))

    cells: dict = {"rows": np.where(units.of_row < 0, -1, chain[0].level_of_row)}
    cells |= {effect: np.full(effect.num_levels, -1) for effect in effects}
    tiers = []
    for table, new, outer in zip(tables, entering, parents, strict=True):
        cells |= new
        tiers.append(Tier(table, np.concatenate(list(cells.values())), outer))
        cells = {block: np.append(outer, -1)[each] for block, each in cells.items()}
    return Tree(tiers, dimension)


def _parents(inner: RandomEffects, outer: RandomEffects, inside: np.ndarray) -> np.ndarray | None:
    """The outer level that each inner one lies in; None if some lies in several."""
    for lookup in outer.lookups.values():
        if lookup.parent is inner:  # It knows of levels that no row uses, too.
            return lookup.levels
    found = np.zeros(inner.num_levels, int)
    found[inner.level_of_row] = outer.level_of_row
    found[inner.level_of_row[inside]] = outer.level_of_row[inside]
    return found if (found[inner.level_of_row] == outer.level_of_row)[inside].all() else None


def _table(owners: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """A row of values for each owner, filled up with -1."""
    order, sizes = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=count)
    table = np.full((count, sizes.max()), -1)
    table[np.arange(sizes.max()) < sizes[:, None]] = values[order]
    return table
