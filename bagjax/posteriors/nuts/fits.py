"""Fit the standard posterior once, and start every replicate from what it learnt."""

from dataclasses import replace
from typing import Any

import numpy as np

from bagjax import execute
from bagjax.diagnose import mixing
from bagjax.posteriors.model.binding import finite_points
from bagjax.posteriors.model.density import Density, Selection
from bagjax.posteriors.nuts.chains import State, pick, put
from bagjax.posteriors.nuts.metric import Metric, refit_to_draws
from bagjax.posteriors.nuts.placement import Programs
from bagjax.posteriors.nuts.posterior import NutsPosterior
from bagjax.posteriors.nuts.sampling import MOST_GRADIENTS, default_draws, planned_iterations
from bagjax.posteriors.nuts.warmup import ROUGH_STEP, full_warmup, lockstep_depth, short_warmup
from bagjax.resample import random_stream

MOST_R_HAT = 1.05


def replicates(
    programs: Programs,
    whole: Density,
    density: Density,
    standard: execute.Solutions,
    reported: tuple[str, ...],
    seed: int,
    evidence: Any,
) -> NutsPosterior:
    """The weighted posterior whose chains begin at the standard fit's draws, with its tuning."""
    settings = programs.settings
    states, draws = (
        State(**standard["state"] | {"metric": Metric(**standard["metric"])}),
        standard["unconstrained"],
    )
    # A chain that failed its checks is a poor guide, unless all did.
    failed = np.any(list(standard["faults"].values()), axis=0)
    guides = np.flatnonzero(~failed | failed.all())
    step = float(np.median(states.step[guides]))
    states = pick(states, np.arange(len(draws)))
    states.iterations[:] = states.gradients[:] = 0
    if step < ROUGH_STEP:
        pooled = draws[guides].reshape(1, -1, draws.shape[-1])
        put(states.metric, slice(None), refit_to_draws(pick(states.metric, guides[:1]), pooled))
    by_chain = [pick(states, chain) for chain in guides]

    def start(index: int, selection: Selection) -> State:
        turn, chain = divmod(index, len(guides))
        state = by_chain[chain]
        # A large odd stride takes draws that are far apart in the chain.
        position = draws[guides[chain], turn * 101 % draws.shape[1]]
        origins = density.origins(whole, selection)
        if origins is None:
            return state._replace(position=position)
        local = origins[density.num_globals :] - density.num_globals
        shell = Metric.identity(1, density.dimension, density.num_globals)
        coupling = None if shell.coupling is None else shell.coupling[0]
        if coupling is not None and state.metric.coupling is not None:
            coupling = state.metric.coupling[local]
        metric = Metric(state.metric.dense, state.metric.scale[local], coupling)
        return state._replace(position=position[origins], metric=metric)

    num_draws = settings.num_draws or default_draws(density.dimension, settings.target_ess)
    statistics = standard["statistics"]
    ess, iterations = statistics["ess_bulk"][guides], statistics["iterations"][guides]
    # Where the standard fit diverged, shorter steps from the start cost less than reruns.
    delicate = statistics["divergences"].any() or (statistics["attempts"] > 1).any()
    target_accept = max(settings.target_accept, 0.9 * delicate)
    return NutsPosterior(
        programs=programs,
        density=density,
        seed=seed,
        purpose="replicate",
        num_draws=num_draws,
        iterations=planned_iterations(ess, iterations, num_draws, settings.ess_for(num_draws)),
        reported=reported,
        start=start,
        warm_up=lambda chains: short_warmup(chains, target_accept, step),
        lockstep_depth=lockstep_depth(step),
        evidence=evidence,
    )


def fit_standard(
    programs: Programs,
    density: Density,
    reported: tuple[str, ...],
    seed: int,
    progress: str | None,
    evidence: Any,
) -> execute.Solutions:
    settings = programs.settings
    rng = np.random.Generator(random_stream(seed, "start", 0))
    points = finite_points(density.binding, rng, [1.0] * settings.num_chains)
    fresh = State(
        np.stack([density.flatten(point) for point in points]),
        Metric.identity(settings.num_chains, density.dimension, density.num_globals),
        np.full(settings.num_chains, 0.1),
        np.full(settings.num_chains, np.inf),
        np.zeros(settings.num_chains, np.int32),
        np.zeros(settings.num_chains, np.int64),
    )
    posterior = NutsPosterior(
        programs,
        density,
        seed,
        "standard",
        max(settings.num_standard_draws, default_draws(density.dimension, settings.target_ess)),
        reported,
        start=lambda chain, _: pick(fresh, chain),
        warm_up=lambda chains: full_warmup(chains, settings.target_accept),
        evidence=evidence,
        keep_state=True,
    )
    ones = np.ones(density.units.count, np.int32)

    def run(posterior: NutsPosterior) -> execute.Solutions:
        return posterior.run(lambda _: ones, range(settings.num_chains), progress)

    solutions = run(posterior)
    if _disagree(solutions) and np.median(solutions["statistics"]["gradients"]) < MOST_GRADIENTS:
        solutions = run(_second_try(posterior, solutions["state"]))
    solutions["faults"]["chains disagree"] = np.full(settings.num_chains, _disagree(solutions))
    state = solutions["state"]._asdict()  # As dictionaries, which a checkpoint can hold.
    return solutions | {"metric": state.pop("metric")._asdict(), "state": state}


def _disagree(solutions: execute.Solutions) -> bool:
    return bool(mixing(solutions["unconstrained"]).r_hat.max() > MOST_R_HAT)


def _second_try(posterior: NutsPosterior, states: State) -> NutsPosterior:
    """Warm up for longer. A chain caught in a mode of negligible density joins the best one."""
    potential = np.nan_to_num(states.potential, nan=np.inf)
    trapped = potential > potential.min() + 20 + 6 * np.sqrt(posterior.density.dimension)
    sources: Any = np.where(trapped, potential.argmin(), np.arange(len(potential)))
    target_accept = max(posterior.programs.settings.target_accept, 0.9)
    return replace(
        posterior,
        purpose="again",
        start=lambda chain, _: pick(states, sources[chain]),
        warm_up=lambda chains: full_warmup(chains, target_accept, patience=3),
    )
