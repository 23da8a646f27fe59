"""A NumPyro model with its data. Nothing is compiled until it is made a problem."""

import math
from collections.abc import Collection
from functools import cached_property

import numpy as np

from bagjax.common.checks import Unsupported, listing
from bagjax.core.problem import Arrays
from bagjax.core.schemes import Units
from bagjax.inference.laplace import MOST_DIMENSIONS
from bagjax.models.grouping import GroupingFactor
from bagjax.models.numpyro.binding import BoundModel, finite_points, random_points, take_rows
from bagjax.models.numpyro.effects import find_random_effects
from bagjax.models.numpyro.factors import find_categories, find_factors
from bagjax.models.numpyro.inputs import read_inputs
from bagjax.models.numpyro.missing import blaming_gaps, refuse_unhandled_gaps
from bagjax.models.numpyro.observations import Observations
from bagjax.models.numpyro.pointwise import pointwise
from bagjax.models.numpyro.pointwise.shared_states import PICK, OverStates
from bagjax.models.numpyro.priors import check_prior, refuse_interchangeable_components
from bagjax.models.numpyro.problem import NumPyroProblem
from bagjax.models.numpyro.rows import Choice, find_rows
from bagjax.models.numpyro.sites import axes_of_length
from bagjax.models.numpyro.unmerged import as_written
from bagjax.models.numpyro.weighted_model import WeightedModel
from bagjax.models.numpyro.weighting import find_weighting, refuse_ties
from bagjax.models.problem import Candidate, Options, Structure
from bagjax.models.templates import Built, Data, Model

#: A deterministic site with an entry for each row is kept unasked only up to this size.
_MOST_ROW_VALUES = 1000


class ModelStructure(Structure):
    def __init__(self, model: Model, data: Data, choice: Choice, labels: Collection[str] = ()):
        inputs, self.choice = read_inputs(model, data, labels), choice
        with blaming_gaps(inputs):
            self.inputs, self.ways = pointwise(inputs, choice)
        refuse_unhandled_gaps(self.inputs, self.ways[0])
        self.sites = self.ways[0].sites
        self.rows = find_rows(self.sites, choice)
        self.num_rows, self.source_rows = self.rows.count, self.inputs.source_rows
        self.may_mask_rows = all(self.sites.observed[name].is_masked for name in self.rows.sites)
        self.deterministic, self.latent = self.sites.computed, self.sites.latent
        self.may_have_groups = any(
            site.size > 1 and (site.has_hyperparameters or site.multipliers or site.indexed_by)
            for site in self.sites.latent.values()
        )
        #: The arguments for the rows as the user gave them.
        self.fitted = self.inputs.given
        if isinstance(built := self.inputs.original, Built):
            self.fitted = self.fitted | (built.table_rows or {})
        self._found: dict[bool, tuple[WeightedModel, list[GroupingFactor]]] = {}

    def factors(self, ordered: bool) -> list[GroupingFactor]:
        # A formula whose rows are single trials has been told its unit.
        return self._weighted(ordered)[1] if self.source_rows is None else []

    def categories(self, ordered: bool) -> Arrays:
        return find_categories(*self._weighted(ordered))

    def refuse_tied_rows(self, ordered: bool, by_rows: bool) -> None:
        model = self._weighted(ordered)[0]
        refuse_ties(model, model.per_row)
        shapes = {name: site.shape for name, site in model.sites.latent.items()}
        if not (by_rows or isinstance(model.function, Built)):
            remedy = " If they are a regression's coefficients, clusters=False resamples its rows."
            # Labels with a level for each row are left to the search for effects.
            labelled = [k for k, site in model.sites.latent.items() if site.indexed_by]
            others = axes_of_length(self.num_rows, shapes, [*labelled, *model.row_latents])
            refuse_ties(model, others, remedy)

    def problem(self, options: Options) -> NumPyroProblem:
        if not (self.latent or options.settings.evidence):
            raise Unsupported("The model has no latent sample site, so there is nothing to infer.")
        model, factors = self._weighted(options.ordered)
        units = options.units_for(model.unmasked)
        _refuse_effects_of_either_way(factors, units)
        effects, kept = find_random_effects(model, units), self._kept(options.deterministic)
        return NumPyroProblem(units, options.settings, model, effects, kept, factors, self.fitted)

    def candidate(self, options: Options) -> Candidate:
        patched, impossible = self.without_impossible_rows()
        problem = patched.problem(options)
        if options.settings.evidence == "laplace" and problem.dimension > MOST_DIMENSIONS:
            raise Unsupported(
                f"It has {problem.dimension} parameters, and evidence='laplace' takes at most "
                f"{MOST_DIMENSIONS}. Use evidence='bridge'."
            )
        unchecked = check_prior(problem.model, self.choice.prior_sites)
        refuse_interchangeable_components(problem.model)
        given = problem.model if patched is self else self.ways[0]
        seen = as_written(problem.model)
        if any(site.is_discrete for site in seen.sites.latent.values()):
            given = BoundModel.of(seen.function, given.traced, given.constant)
        else:
            seen = problem.model
        observations = Observations.of(seen, given)
        notes = []
        if unchecked:
            notes.append(f"The density of site {listing(unchecked)} is taken to be normalised.")
        if problem.dimension and any(s.is_mixture for s in problem.model.sites.observed.values()):
            notes.append("If its mixture's components can swap places, its evidence is too low.")
        if observations.unseen:
            notes.append(
                f"Factor {listing(observations.unseen)} is taken to be a normalised density of "
                "the same observations as the other models'."
            )
        if impossible.any():
            notes.append(
                f"Row {listing(np.flatnonzero(impossible).tolist())} has zero density, so the "
                "model has weight 0 wherever such a row is drawn."
            )
        return Candidate(problem, observations, impossible, notes)

    def without_impossible_rows(self) -> tuple["ModelStructure", np.ndarray]:
        return self._patched

    def _weighted(self, ordered: bool) -> tuple[WeightedModel, list[GroupingFactor]]:
        if ordered not in self._found:
            model = find_weighting(self.inputs, self.ways, self.choice, ordered)
            self._found[ordered] = model, find_factors(model)
        return self._found[ordered]

    @cached_property
    def _patched(self) -> tuple["ModelStructure", np.ndarray]:
        """A replicate that lacks such rows has the same evidence either way. One that holds any has
        none."""
        model, rows = self.ways[0], self.rows
        rng = np.random.default_rng(0)
        never, zero = np.ones(rows.count, bool), np.zeros(rows.count, bool)
        for point in random_points(model, rng, 0.01):
            log_probs = model.evaluate(point).log_probs
            never &= rows.any({name: ~np.isfinite(log_probs[name]) for name in rows.sites})
            zero |= rows.any({name: log_probs[name] == -np.inf for name in rows.sites})
            if not never.any():
                return self, never
        if never.all() or (never & ~zero).any():
            return self, np.zeros_like(never)  # The usual checks will say what is wrong.

        # Labels stay, so that each row keeps its place in its group.
        labels = {entry for site in self.sites.latent.values() for entry in site.indexed_by or ()}
        axes = axes_of_length(rows.count, self.inputs.shapes, but=labels)
        index = np.where(never, np.argmin(never), np.arange(rows.count))
        data = take_rows(self.inputs.given, axes, index)
        patched = ModelStructure(self.inputs.function, data, self.choice)
        patched.fitted = self.fitted
        point = finite_points(patched.ways[0], rng, [0.3])[0]
        before, after = (each.ways[0].evaluate(point).log_probs for each in (self, patched))
        changed = rows.any({n: ~np.isclose(before[n], after[n], 1e-9) for n in rows.sites})
        if (changed & ~never).any():
            return self, np.zeros_like(never)
        return patched, never

    def _kept(self, named: Collection[str] | None) -> tuple[str, ...]:
        original = self.inputs.original
        if named is None and not isinstance(original, Built):
            named = [
                name
                for name, shape in self.sites.computed.items()
                if self.num_rows not in shape or math.prod(shape) <= _MOST_ROW_VALUES
            ]
        shown = [*original.shown, *original.levels] if isinstance(original, Built) else ()
        function = self.inputs.function
        states = function.given.states if isinstance(function, OverStates) else ()
        wanted = {*self.latent, *states, *shown, *(named or ())} - {PICK}
        return tuple(k for k, each in self.sites.reported.items() if k in wanted and 0 not in each)


def _refuse_effects_of_either_way(factors: list[GroupingFactor], units: Units) -> None:
    """A copy of such a group would have to be a new group in each of its cells at once."""
    for factor in factors if units.cells is not None else ():
        ways = (each[units.of_row] for each in np.asarray(units.cells))
        if not factor.is_nested_in(units.of_row) and any(map(factor.is_nested_in, ways)):
            raise Unsupported(
                f"The model has effects for the groups of {factor.name!r}, and two-way clusters "
                "repeat rows within those groups, which would overstate their spread. Leave "
                "clusters out, to resample the grouping that distorts least; or leave those "
                "effects out of the model."
            )
