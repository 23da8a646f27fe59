"""A NumPyro model on one data set, as a problem for the driver."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bagjax.common.checks import Unsupported, listing
from bagjax.core.execute import pick, stack
from bagjax.core.problem import Arrays, Fits
from bagjax.core.schemes import Bootstrap, Scheme, random_stream
from bagjax.inference import bridge, laplace
from bagjax.inference.density import WeightedDensity
from bagjax.inference.fitter import Task
from bagjax.inference.nuts.sampler import EvidenceEstimator
from bagjax.inference.nuts.standard import fit_standard
from bagjax.inference.placement import Programs, compiling_ahead
from bagjax.inference.replicates import Replicates
from bagjax.inference.short.trial import SCOUTED, TRIAL
from bagjax.models.grouping import GroupingFactor
from bagjax.models.numpyro import float32, forward, influence, statistics
from bagjax.models.numpyro.copies import densities
from bagjax.models.numpyro.density import NumPyroDensity
from bagjax.models.numpyro.effects import RandomEffects, own_latents
from bagjax.models.numpyro.observed_groups import ObservedGroups
from bagjax.models.numpyro.pointwise.shared_states import PICK
from bagjax.models.numpyro.reparametrised import POSITION, NonCentred, Reparametrised
from bagjax.models.numpyro.rescalings import Rescalings, Unfixable
from bagjax.models.numpyro.restaged import Restaged
from bagjax.models.numpyro.sites import is_prior, parts_of
from bagjax.models.numpyro.starts import users_starts
from bagjax.models.numpyro.statistics import Statistics
from bagjax.models.numpyro.weighted_model import Method, WeightedModel
from bagjax.models.problem import Facts, Init, ModelProblem, schedule_in, with_schedule
from bagjax.models.templates import Built


@dataclass(eq=False)
class NumPyroProblem(ModelProblem):
    model: WeightedModel
    effects: list[RandomEffects]  #: Those whose levels each lie within one unit.
    kept: tuple[str, ...]
    factors: list[GroupingFactor]
    fitted: dict[str, object]  #: The model's arguments for the rows as the user gave them.
    _made: dict[Scheme, tuple[NumPyroDensity, NumPyroDensity]] = field(default_factory=dict)
    _forms: dict[tuple, list[tuple]] = field(default_factory=dict)
    _groups: ObservedGroups | None = None
    _scores: tuple[Arrays, tuple[list[str], np.ndarray] | None] | None = None  #: With their draws.

    def __getstate__(self) -> dict[str, object]:
        return {k: v for k, v in vars(self).items() if k != "_frozen"} | _nothing_made()

    def identity(self) -> dict[str, object]:
        # What the model computes vouches for what its fingerprint might miss, or stands in for it.
        # The digits are few, and zero is avoided, so that another CPU's rounding changes nothing.
        compiled, found = self.model.compiled, self.model.evaluate(self.model.point)
        totals = map(_checksum, [*found.log_probs.values(), *found.values.values()])
        model = [f"{total + 1e-3:.{10 if compiled.is_opaque else 5}g}" for total in totals]
        model += [] if compiled.is_opaque else [compiled.fingerprint]
        settings = self.settings, self.kept, self.model.rows, self.model.method.name, self.starts
        return {"model": model, "data": self.model.inputs.arrays, "settings": settings}

    def check(self, scheme: Scheme) -> None:
        if not (self.shared(scheme) or self.settings.evidence):
            raise Unsupported(
                f"Every latent site ({listing(self.kept)}) belongs to single units, which differ "
                "between bootstrap data sets. Bagging needs a parameter that the units share."
            )

    def start_at(self, init: Init | None, seed: int) -> None:
        if init is not None and self.dimension:
            rng = np.random.Generator(random_stream(seed, "init", 0))
            self.starts = stack(users_starts(self.model, init, rng, self.settings.num_chains))
            self.starts_are_draws = False

    def prepare(self, scheme: Scheme) -> None:
        if self._samples:
            for compilation in self._compilations(scheme):
                compilation()

    def fit_standard(self, scheme: Scheme, progress: str | None) -> Fits:
        forms, programs = self.parametrisations(scheme), self._programs(scheme)
        own = self.densities(scheme)[0]
        init, chains = None, range(self.settings.num_chains)
        if self.starts:
            init = np.stack([own.flatten(pick(self.starts, chain)) for chain in chains])
        tasks = [Task(programs, each, self._reported(each), scheme.seed, init) for each, _ in forms]
        check = float32.check_for(own, self.settings.precision, bool(self.settings.evidence))
        if self._samples:
            with compiling_ahead(self._compilations(scheme, programs)):
                form, fits = fit_standard(tasks, progress, self._bridge)
        else:
            form, fits = 0, laplace.fit_standard(tasks[0], progress)
        fits.warm_start["form"] = np.full(fits.size, form)
        if POSITION in fits.values:
            fits.warm_start["unconstrained"] = fits.values.pop(POSITION)
        check(np.concatenate(fits.unconstrained))
        return fits

    def has_trial(self, scheme: Scheme) -> bool:
        enough = scheme.is_random or scheme.num_bootstraps >= TRIAL
        return self._samples and self.settings.allows_short_chains and enough

    def trial(self, scheme: Scheme, standard: Fits, progress: str | None) -> Fits:
        width = scheme.num_bootstraps  # That of the programs which are compiled already.
        scheme = replace(scheme, num_bootstraps=max(width, SCOUTED)) if scheme.is_random else scheme
        scouted = SCOUTED if scheme.is_random else TRIAL
        indices = range(min(width, TRIAL))
        replicates = self._replicates(scheme, standard, width, short=True)
        if not (found := replicates.trial(indices, scouted, progress)):
            return Fits({}, {}, {})
        fits = self._with_effects(found[1], scheme, standard, indices, progress)
        return with_schedule(fits, found[0])

    def fit_replicates(
        self, scheme: Scheme, standard: Fits, indices: Sequence[int], progress: str | None
    ) -> Fits:
        fits = self.fit_shared(scheme, standard, indices, progress)
        return self._with_effects(fits, scheme, standard, indices, progress)

    def seconds(self, scheme: Scheme, standard: Fits, replicates: Fits) -> float:
        density = self.parametrisations(scheme)[standard.warm_start["form"][0]][1]
        return float(np.mean(replicates.statistics["gradients"])) * density.microseconds / 1e6

    def _with_effects(
        self,
        fits: Fits,
        scheme: Scheme,
        standard: Fits,
        indices: Sequence[int],
        progress: str | None,
    ) -> Fits:
        if not self.own_latents:
            return fits
        points = self.densities(scheme)[0].unflatten(np.concatenate(standard.unconstrained).T)
        if found := self._effects(fits.values, points, scheme, indices, progress):
            fits.values.update(found.values)
            fits.faults["effects"] = found.faults["effects"] & ~fits.failed
        return fits

    def missing_effects(self, draws: Arrays, standard: Arrays, scheme: Scheme) -> Fits | None:
        if self.own_latents <= draws.keys() or self.model.has_shared_states:
            return None
        some = {name: np.concatenate(standard[name])[::100] for name in self.model.sites.latent}
        count, rng = len(next(iter(some.values()))), np.random.default_rng(0)
        points = stack(users_starts(self.model, some, rng, count))
        points = {name: np.moveaxis(values, 0, -1) for name, values in points.items()}
        shared = {name: draws[name] for name in self.shared(scheme)}
        return self._effects(shared, points, scheme, range(scheme.num_bootstraps), None)

    def _effects(
        self,
        shared: Arrays,
        standard: Arrays,
        scheme: Scheme,
        indices: Sequence[int],
        progress: str | None,
    ) -> Fits | None:
        """The sites of single units, given some replicates' draws of the rest. `standard` has that
        posterior's unconstrained draws, along its last axis."""
        latent = {name: each for name, each in shared.items() if name in self.model.sites.latent}
        if not latent:
            return None
        frozen, given = self.with_statistics(shared, scheme, indices)
        if frozen is not self:
            count = next(iter(standard.values())).shape[-1]
            at_whole = {
                k: np.zeros((*v.shape[2:], count)) for k, v in given.items() if k not in shared
            }
            return frozen._effects(given, standard | at_whole, scheme, indices, progress)
        if not self.likelihood_is_separable or self.model.has_shared_states:
            return None
        if self._groups is None:
            names = tuple(name for name in self.kept if name not in shared)
            self._groups = ObservedGroups(self.model, self.units, self.effects, names)
        return self._groups.fit(latent, standard, scheme, indices, progress)

    def with_statistics(
        self, draws: Arrays, scheme: Scheme | None = None, indices: Sequence[int] = ()
    ) -> tuple["NumPyroProblem", Arrays]:
        """For a likelihood that uses statistics of the rows: the problem in which those are sites,
        and the draws with their values, on the whole data or in these replicates."""
        if self.likelihood_is_separable or not (draws and self._frozen):
            return self, draws
        held, problem = self._frozen
        counts = [np.ones(self.units.count, int)]
        if scheme and self.densities(scheme)[1].method is Method.REPEAT:
            counts = list(map(scheme.counts, indices))
        try:
            found = held.sites(self.units.row_counts(each, masked=1) for each in counts)
        except Unfixable:
            return self, draws
        shape = next(iter(draws.values())).shape[:2]
        return problem, draws | {
            name: np.broadcast_to(values[:, None], shape + values.shape[1:])
            for name, values in found.items()
        }

    def with_model(self, edit: Callable[[WeightedModel], WeightedModel]) -> "NumPyroProblem":
        """`edit` is one of those in `unmerged`."""
        model = edit(self.model)
        return self if model is self.model else self._with(model, self.likelihood_is_separable)

    @cached_property
    def _frozen(self) -> tuple[Statistics | Rescalings, "NumPyroProblem"] | None:
        found = statistics.frozen(self.model)
        return found and (found[0], self._with(found[1], is_separable=True))

    def _with(self, model: WeightedModel, is_separable: bool) -> "NumPyroProblem":
        other = replace(self, model=model, **_nothing_made())
        other.likelihood_is_separable = is_separable
        return other

    def fit_shared(
        self, scheme: Scheme, standard: Fits, indices: Sequence[int], progress: str | None
    ) -> Fits:
        """The replicates, with only the sites that the units share."""
        schedule = schedule_in(standard)
        replicates = self._replicates(scheme, standard, len(indices), schedule is not None)
        if not self._samples:
            arguments = replicates.task, replicates.whole, standard, scheme.counts
            return laplace.fit_replicates(*arguments, indices, progress)
        return replicates.fit(schedule, indices, progress)

    def _replicates(self, scheme: Scheme, standard: Fits, count: int, short: bool) -> Replicates:
        forms = self.parametrisations(scheme)
        whole, density = forms[standard.warm_start["form"][0]]
        task = Task(
            Programs(self.settings, count, short), density, self.shared(scheme), scheme.seed
        )
        non_centred = forms[1][1] if density.may_have_funnel else None
        # With `init`, the user has said which mode is meant.
        seeks_modes = not self.starts or self.starts_are_draws
        return Replicates(
            task, whole, standard, scheme.counts, self._bridge, non_centred, seeks_modes
        )

    def densities(self, scheme: Scheme) -> tuple[NumPyroDensity, NumPyroDensity]:
        """That of the standard posterior, and that of the replicates."""
        if scheme not in self._made:
            still_good = (
                made
                for other, made in reversed(self._made.copy().items())
                if scheme.draws_like(other)
                and made[1].has_room_for(scheme, range(other.num_bootstraps, scheme.num_bootstraps))
            )
            found = next(still_good, None)
            self._made[scheme] = found or densities(self.model, self.units, self.effects, scheme)
        return self._made[scheme]

    def parametrisations(self, scheme: Scheme) -> list[tuple[WeightedDensity, WeightedDensity]]:
        """Those two in each of the coordinates that a sampler may try, the best first.

        There are at most two. If the first `may_have_funnel`, the second is non-centred.
        """
        whole, density = own = self.densities(scheme)
        if own not in self._forms:
            forms: list[tuple] = [own]
            if isinstance(built := self.model.function, Built):
                forms[:0] = built.parametrisations(own, self.settings.precision)
            elif whole.may_have_funnel:
                first = NonCentred(whole)
                forms.append((first, first if density is whole else NonCentred(density)))
            self._forms[own] = forms[:2]
        return self._forms[own]

    def shared(self, scheme: Scheme) -> tuple[str, ...]:
        """The kept sites that mean the same in every replicate."""
        _, density = self.densities(scheme)
        return tuple(name for name in self.kept if name not in density.unit_specific)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: self.model.sites.reported[name] for name in self.kept}

    @property
    def dimension(self) -> int:
        return self.model.sites.dimension

    @property
    def own_latents(self) -> frozenset[str]:
        return own_latents(self.model, self.effects)

    @property
    def group_effects(self) -> frozenset[str]:
        """The latent sites with an entry for each group, whether or not units share the groups."""
        found = [*(each.sites for each in self.factors), *(each.latents for each in self.effects)]
        return frozenset[str]().union(*found)

    @property
    def facts(self) -> Facts:
        model, original = self.model, self.model.inputs.original
        built = original if isinstance(original, Built) else None
        own, parents, computed = self.own_latents, model.sites.parents, model.sites.computed
        return Facts(
            [part for name in model.rows.sites for part in ([name] if built else parts_of(name))],
            sorted(self.group_effects | self.own_latents),
            model.may_be_mixture,
            model.point,
            built and built.shown,
            tuple(name for name, site in model.sites.latent.items() if site.is_flat),
            self._shared_groups,
            tuple(k for k in self.kept if own & {k, *(parents[k] if k in computed else ())}),
            built.levels if built else self._cluster_names,
        )

    def as_numpyro(self, purpose: str) -> Self:
        return self

    def signature(self, point: Arrays) -> np.ndarray | None:
        latent = self.model.sites.latent
        if {k: v.shape for k, v in point.items()} != {k: v.shape for k, v in latent.items()}:
            return None
        log_probs = self.model.evaluate(point).log_probs
        return np.array([_checksum(log_probs[name]) for name in sorted(log_probs)])

    def has_changed(self) -> bool:
        return self.model.has_changed()

    def scores(self, scheme: Scheme, standard: Fits) -> tuple[list[str], np.ndarray] | None:
        draws = {k: standard.values[k] for k in self.shared(scheme) if k in self.model.sites.latent}
        whole, _ = self.densities(scheme)
        if self.model.has_shared_states:
            return None
        if not (self._scores and self._scores[0] is standard.values):
            spent = int(np.sum(standard.statistics.get("gradients", 0)))
            found = influence.scores(whole, self.effects, standard.unconstrained, draws, spent)
            self._scores = standard.values, found
        return self._scores[1]

    def expansion(self, scheme: Scheme, standard: Fits) -> np.ndarray | None:
        density = self.densities(scheme)[0]
        if influence.obstacle_to_expansion(density):
            return None
        return influence.expansion(density, standard.unconstrained)

    def prior_variances(self, functions: Mapping[str, Callable[[Arrays], object]]) -> Arrays:
        return forward.prior_variances(self.model, self.kept, functions)

    @cached_property
    def likelihood_is_separable(self) -> bool:
        """Whether a unit's log-likelihood is free of the other units' data."""
        if not (self.effects and self.model.likelihood_is_separable):
            return self.model.likelihood_is_separable
        count = self.units.count
        made = (s for s in self._made if s.is_random and s.size == count and s.num_bootstraps >= 5)
        density = self.densities(next(made, Bootstrap(count, 5, count, seed=0)))[1]
        return density.units_are_separable

    def notes(self, scheme: Scheme, bagged: Collection[str]) -> tuple[str, ...]:
        sites, rows = self.model.sites, self.model.rows
        used = int(self.model.unmasked.sum())
        what = f"the {used} rows of site {listing(rows.sites)}"
        if used < rows.count:
            what += f", leaving out {rows.count - used} masked rows"
        notes = scheme.describe(self.units, what)
        if self._shared_groups:
            notes.append(
                f"The result conditions on the groups of {listing(self._shared_groups)}, whose "
                "effects all copies of a unit share."
            )
        if isinstance(built := self.model.inputs.original, Built):
            return (*notes, *built.notes)
        if self.dimension and not self._samples:
            notes.append("Evidences and draws are from Laplace's normal approximation.")
        if fixed := [name for name in sites.observed if not (name in rows.sites or is_prior(name))]:
            notes.append(f"Site {listing(fixed)} is not resampled, and acts as part of the prior.")
        if self.model.method is Method.REPEAT and not self.model.is_separable:
            notes.append("Statistics that the model computes are those of each bootstrap data set.")
        elif not self.model.likelihood_is_separable:
            notes.append("Statistics that the model computes keep their values on the whole data.")
        if isinstance(self.densities(scheme)[1], Restaged):
            notes.append("The model's code was run on each bootstrap data set, which is slower.")
        if own := [name for name in bagged if name in self.own_latents]:
            notes.append(f"Site {listing(own)} is drawn given each unit's own, original rows.")
        if apart := [name for name in self.kept if name not in bagged]:
            notes.append(f"Site {listing(apart)} belongs to single units: see fit.standard for it.")
        if large := [name for name in sites.reported if name not in {*self.kept, PICK}]:
            notes.append(f"Site {listing(large)} was not kept; keep it with deterministic=[...].")
        return tuple(notes)

    def _reported(self, whole: WeightedDensity) -> tuple[str, ...]:
        """What a standard fit of this density keeps."""
        return self.kept + (POSITION,) * isinstance(whole, Reparametrised)

    def _programs(self, scheme: Scheme) -> Programs:
        return Programs(self.settings, scheme.num_bootstraps, self.settings.allows_short_chains)

    def _compilations(self, scheme: Scheme, programs: Programs | None = None) -> list[Callable]:
        """What a fit will compile if all goes well, in the order that it will need them."""
        programs = programs or self._programs(scheme)
        whole, density = self.parametrisations(scheme)[0]
        chains, ones = self.settings.num_chains, np.ones(self.units.count, np.int32)
        standard = programs.compilations(whole, chains, ones, self._reported(whole))
        arguments = scheme.num_bootstraps, scheme.counts(0), self.shared(scheme)
        replicates = programs.compilations(density, *arguments)
        first = ["sampler", "descent"] if whole.needs_descent else ["sampler"]
        then = "short" if self.has_trial(scheme) else "sampler"
        order = [(standard, first), (replicates, [then]), (standard + replicates, ["values"])]
        return [each[name] for found, names in order for each in found for name in names]

    @property
    def _shared_groups(self) -> tuple[str, ...]:
        own = self.own_latents
        return tuple({each.name: None for each in self.factors if not own.issuperset(each.sites)})

    @property
    def _cluster_names(self) -> dict[str, list[str]]:
        """For sites with a level for each cluster, where those have names and not numbers."""
        labels, found = self.units.labels or [None], dict[str, list[str]]()
        for effect in self.effects if isinstance(labels[0], str) else ():
            if np.array_equal(np.sort(effect.unit_of_level), np.arange(len(labels))):
                names = [labels[unit] for unit in effect.unit_of_level]
                found |= {site: names for site, axis in effect.latents.items() if axis == 0}
        return found

    @property
    def _samples(self) -> bool:
        """Whether its draws come from NUTS, and not from a normal at the mode."""
        return self.dimension > 0 and self.settings.evidence != "laplace"

    @property
    def _bridge(self) -> EvidenceEstimator | None:
        return bridge.estimate if self.settings.evidence else None


def _nothing_made() -> dict[str, Any]:
    return {"_made": {}, "_forms": {}, "_groups": None, "_scores": None}


def _checksum(values: np.ndarray) -> float:
    return float(np.ravel(values) @ (2 + np.sin(np.arange(np.size(values)))))
