"""A mixed model's density with its effects integrated out, or else standardised by the data.

Given the variance parameters, the effects of a Gaussian model have a normal posterior, which
`elimination` writes as a function of standard normals ε. The sampler then sees the variance
parameters alone, and ε is drawn afterwards, exactly. Coefficients with the default prior are
integrated out too, where that is cheap.

In any other family the same function comes from the `working` model, and ε is sampled (Tan, 2021).
It is non-centred for a group with little data, centred for one with much, and nearly a standard
normal whatever the variance parameters are.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer.util import potential_energy

from bagjax.inference.density import Cost, DeviceArrays, Potential
from bagjax.models.formula.coordinates import STANDARDISED, WIDTH
from bagjax.models.formula.elimination import Factor, Products, Root, Term, factorise
from bagjax.models.formula.working import Working, working_model
from bagjax.models.numpyro.density import NumPyroDensity, RowWeights, unflatten
from bagjax.models.numpyro.reparametrised import MapWeights, Reparametrised

if TYPE_CHECKING:
    from bagjax.models.formula.model import FormulaModel, Population

#: In multiplications for each gradient: what the coefficients may add to the border; and what
#: crossed terms may cost there, for any table and for each of its rows.
_FOR_COEFFICIENTS, _FOR_CROSSED, _FOR_EACH_ROW = 50_000, 2_000_000, 200


class Block(NamedTuple):
    """Group terms that are eliminated together, by their numbers."""

    nested: tuple[int, ...]  #: The innermost first.
    crossed: tuple[int, ...] = ()
    num_coefficients: int = 0  #: All those with the default prior, or none.


@dataclass(frozen=True, eq=False)
class MixedModel:
    """What the densities of the standard posterior and of the replicates have in common."""

    model: FormulaModel
    arrays: dict[str, np.ndarray]

    def is_as_built(self, constant: dict[str, object]) -> bool:
        """Arguments that have been altered since `build` may mean what is not seen here."""
        levels = {f"levels{n}": len(each.groups) for n, each in enumerate(self.model.groupings)}
        if constant.keys() != levels.keys() or constant != levels:
            return False
        return all(0 <= t.codes.min() <= t.codes.max() < t.num_levels for t in self.terms)

    @cached_property
    def terms(self) -> list[Term]:
        ones = np.ones((len(self.arrays["X"]), 1))
        return [
            Term(self.arrays[f"group{n}"], self.arrays.get(f"Z{n}", ones), len(each.groups))
            for n, each in enumerate(self.model.groupings)
        ]

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """One, unless crossed terms are too large. Each then holds the others' effects fixed."""
        terms, chains = self.terms, list[list[int]]()
        for number in sorted(range(len(terms)), key=lambda n: -terms[n].num_levels):
            inner = [each for each in chains if terms[each[-1]].is_nested_in(terms[number])]
            if inner:
                inner[0].append(number)
            else:
                chains.append([number])
        crossed = tuple(number for chain in chains[1:] for number in chain)
        length, width = (sum(terms[n].size for n in each) for each in (chains[0], crossed))

        def cost(border: int) -> int:
            return (length + 3 * border) * border**2

        if cost(width) > _FOR_CROSSED + _FOR_EACH_ROW * len(self.arrays["X"]):
            return tuple(Block(tuple(chain)) for chain in chains)
        count = len(self.model.coordinates.constant)
        is_cheap = cost(width + count) < 2 * cost(width) + _FOR_COEFFICIENTS
        return (Block(tuple(chains[0]), crossed, count * is_cheap),)

    @property
    def is_normal(self) -> bool:
        """Whether the effects' posterior is exactly the normal that the blocks give."""
        return self.model.family.is_gaussian and len(self.blocks) == 1

    @cached_property
    def centre(self) -> np.ndarray:
        """Of the coefficients' coordinates: their default prior's mean, or 0."""
        centre = self.arrays.get("centre", np.zeros(0))
        return np.pad(centre, (0, self.arrays["X"].shape[1] - len(centre)))

    @cached_property
    def working(self) -> Working:
        """With a response from which the offset and the centre have been taken."""
        rows = self.arrays
        start = rows["X"] @ self.centre + rows.get("offset", 0)
        if self.is_normal:
            return Working(np.ones(len(start)), rows["y"] - start, np.zeros((0, len(start))))
        found = working_model(self.model.family, rows, self.terms, start, rows["scale"][0])
        return found._replace(response=found.response - start)


@dataclass(frozen=True, eq=False)
class MixedDensity(Reparametrised):
    mixed: MixedModel
    integrates: bool

    @cached_property
    def key(self) -> Hashable:
        return self.base.key, self.mixed.blocks, self.integrates

    @cached_property
    def num_integrated(self) -> int:
        return self._size(self._eliminated) if self.integrates else 0

    @property
    def num_dense(self) -> int:
        return self._size([name for name in self.base.global_sites if name in self._sampled])

    @property
    def needs_descent(self) -> bool:
        return False

    @property
    def cost(self) -> Cost:
        if not self.integrates:
            return self.base.cost
        width = self.base.model.traced["X"].shape[1] + 2 * len(self.mixed.terms)
        return Cost(self.base.num_rows, self.num_integrated, width * self.num_integrated, True)

    def starting_points(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return np.stack([*map(self._at_centre, self.base.starting_points(rng, count))])

    def near(self, weights: MapWeights, position: np.ndarray) -> np.ndarray:
        return self._at_centre(position)

    def origins(self, standard: Reparametrised, weights: MapWeights) -> np.ndarray | None:
        return None if self.integrates else super().origins(standard, weights)

    def weights(self, counts: np.ndarray) -> MapWeights:
        rows = self.base.weights(counts)
        index = slice(None) if rows.index is None else rows.index
        weight = self.mixed.working.weight[index] * (1 if rows.weight is None else rows.weight)
        products = [self._products(block, rows, index, weight) for block in self.mixed.blocks]
        return MapWeights(rows, (products, weight.sum(keepdims=True)))

    def potential(self, data: DeviceArrays, weights: MapWeights, fast: bool = False) -> Potential:
        if not self.integrates:
            return super().potential(data, weights, fast)

        def at(position: jax.Array) -> jax.Array:
            prior, population = self._population(data, unflatten(position, self._sampled))
            (factor,) = self._factors(data, weights, population)
            noise = jnp.log(2 * np.pi) / 2 + jnp.log(population.parameters["sigma"])
            # Rounding can make it negative where sigma is absurdly small.
            residual = jnp.where(factor.residual > 0, factor.residual, jnp.inf)
            return prior + weights.own[1][0] * noise + factor.log_determinant + residual / 2

        return at

    def to_base(
        self, data: DeviceArrays, weights: MapWeights, position: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        point, log_jacobian = unflatten(position, self._sampled | self._eliminated), jnp.zeros(())
        factors = self._factors(data, weights, self._population(data, point)[1])
        for block, factor in zip(self.mixed.blocks, factors, strict=True):
            nested, border = self._sites(block)
            noise = [point[name].reshape(len(point[name]), -1) for name in nested]
            if border:
                noise.append(jnp.concatenate([point[name].ravel() for name in border])[None])
            effects = jnp.concatenate([each.ravel() for each in factor.solve(noise)])
            point |= unflatten(effects, {name: point[name].shape for name in nested + border})
            log_jacobian -= factor.log_determinant
            if block.num_coefficients:
                point[STANDARDISED] = data["centre"] + _width(data) * point[STANDARDISED]
                log_jacobian += block.num_coefficients * jnp.log(_width(data))
        return self.base.flatten(point), log_jacobian

    @cached_property
    def _eliminated(self) -> dict[str, tuple[int, ...]]:
        names = [
            name for block in self.mixed.blocks for part in self._sites(block) for name in part
        ]
        return {name: self.base.shapes[name] for name in names}

    @cached_property
    def _sampled(self) -> dict[str, tuple[int, ...]]:
        shapes = self.base.shapes
        return {k: shapes[k] for k in shapes if not (self.integrates and k in self._eliminated)}

    def _at_centre(self, position: np.ndarray) -> np.ndarray:
        """What is eliminated needs no start: ε = 0 is near its one mode, given the rest."""
        point = self.base.unflatten(position)
        parts = [point[name].ravel() * (name not in self._eliminated) for name in self._sampled]
        return np.concatenate(parts)

    def _size(self, names: list[str] | dict) -> int:
        return sum(self.base.resized.sites.latent[name].size for name in names)

    def _sites(self, block: Block) -> tuple[list[str], list[str]]:
        """Those of its nested terms, and those of its border."""
        model = self.mixed.model
        nested, crossed = ([*map(model.effects_site, each)] for each in block[:2])
        return nested, crossed + [STANDARDISED] * bool(block.num_coefficients)

    def _num_levels(self, number: int) -> int:
        return self.base.shapes[self.mixed.model.effects_site(number)][0]

    def _products(
        self, block: Block, rows: RowWeights, index: np.ndarray | slice, weight: np.ndarray
    ) -> Products:
        def term(number: int) -> Term:
            codes, columns, _ = self.mixed.terms[number]
            codes = (rows.labels or {}).get(f"group{number}", codes[index])
            return Term(codes, columns[index], self._num_levels(number))

        response, fitted = self.mixed.working[1:3]
        others = [each for n, each in enumerate(fitted) if n not in block.nested + block.crossed]
        dense = np.column_stack([self.mixed.arrays["X"][index], (response - sum(others))[index]])
        return Products.of([*map(term, block.nested)], [*map(term, block.crossed)], dense, weight)

    def _population(self, data: DeviceArrays, point: DeviceArrays) -> tuple[jax.Array, Population]:
        """The prior's potential for all but what is eliminated, and the values there."""
        found: list[Population] = []

        def model() -> None:
            found.append(self.mixed.model.population(data))

        count = self.mixed.blocks[0].num_coefficients
        point = point | ({STANDARDISED: data["centre"]} if count else {})
        potential = potential_energy(handlers.seed(model, 0), (), {}, point)
        return potential - count * jnp.log(np.sqrt(2 * np.pi) * _width(data)), found[0]

    def _factors(
        self, data: DeviceArrays, weights: MapWeights, population: Population
    ) -> list[Factor]:
        sigma, factors = population.parameters.get("sigma", 1.0), []
        roots, shift = [root / sigma for root in population.roots], -population.coordinates
        if "centre" in data:
            shift = shift.at[: len(data["centre"])].add(data["centre"])
        for block, products in zip(self.mixed.blocks, weights.own[0], strict=True):
            border = [Root(self._num_levels(n), roots[n]) for n in block.crossed]
            if count := block.num_coefficients:
                border.append(Root(count, jnp.full((1, 1), _width(data) / sigma)))
            proportions = jnp.append(shift[count:], 1) / sigma
            factors.append(
                factorise(products, [roots[n] for n in block.nested], border, proportions)
            )
        return factors


def parametrisations(
    model: FormulaModel, densities: tuple[NumPyroDensity, ...], precision: str
) -> list[tuple[MixedDensity, ...]]:
    """Each density with its effects integrated out, if they can be; and with them sampled."""
    mixed = MixedModel(model, densities[0].model.traced)
    if not mixed.is_as_built(densities[0].model.constant):
        return []
    # The integral is a small difference of large sums, which float32 would lose.
    ways = [True, False] if mixed.is_normal and precision == "float64" else [False]
    made = [{each: MixedDensity(each, mixed, way) for each in densities} for way in ways]
    return [tuple(way[each] for each in densities) for way in made]


def _width(data: DeviceArrays) -> jax.Array:
    return WIDTH * data["scale"][0]
