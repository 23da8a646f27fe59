"""A NumPyro `MCMC` that the user has run, as a standard fit."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpyro.infer import MCMC
from numpyro.infer.util import unconstrain_fn

from bagjax._compat import runtime
from bagjax._compat.numpyro_internals import arguments_of
from bagjax.common.checks import listing
from bagjax.core.execute import stack
from bagjax.core.problem import Fits
from bagjax.core.resampling import Resampling
from bagjax.core.schemes import Scheme, random_stream
from bagjax.inference import bridge
from bagjax.inference.density import DeviceArrays
from bagjax.inference.nuts.sampling import diverges_too_often
from bagjax.inference.nuts.standard import DISAGREE, disagree
from bagjax.inference.placement import Programs
from bagjax.models.numpyro.forward import OverDraws
from bagjax.models.numpyro.inputs import by_name
from bagjax.models.numpyro.pointwise.shared_states import PICK
from bagjax.models.numpyro.problem import NumPyroProblem
from bagjax.models.problem import ModelProblem
from bagjax.models.templates import Data
from bagjax.stats.diagnostics import mixing

_FEWEST_DRAWS = 200


def fits_of(mcmc: MCMC, problem: NumPyroProblem, scheme: Scheme) -> Fits:
    """Its chains as a standard fit, with their checks, and their evidence if that is wanted."""
    draws = {k: np.asarray(v) for k, v in mcmc.get_samples(group_by_chain=True).items()}
    density, model = problem.densities(scheme)[0], problem.model
    chains, length = next(iter(draws.values())).shape[:2]
    if model.has_shared_states:
        draws[PICK] = np.random.Generator(random_stream(scheme.seed, "init", 1)).normal(
            size=(chains, length)
        )
    shapes = {name: values.shape[2:] for name, values in draws.items()}
    if odd := [k for k in density.shapes if shapes.get(k) != model.sites.reported[k]]:
        raise ValueError(f"The MCMC has no draws of site {listing(odd)}. Run it on this model.")
    latent = {name: np.concatenate(draws[name]) for name in density.shapes}
    if chains * length < _FEWEST_DRAWS:
        raise ValueError(f"The MCMC has {chains * length} draws. Take {_FEWEST_DRAWS} or more.")

    def flat(arrays: DeviceArrays, _: jax.Array, values: DeviceArrays) -> jax.Array:
        point = unconstrain_fn(model.run, (arrays,), {}, values)
        return jax.numpy.concatenate([point[name].ravel() for name in density.shapes])

    over_draws = OverDraws(flat, density.dimension)
    unconstrained = over_draws.joined(latent, np.arange(chains * length), model.traced)
    positions = unconstrained.reshape(chains, length, -1)
    if lacking := tuple(k for k in problem.kept if k not in draws and model.has_shared_states):
        weights = density.weights(np.ones(density.num_units, int))
        states = OverDraws(
            lambda arrays, _, at: density.constrain(arrays, weights, lacking)(at[""]),
            model.sites.num_values(),
        ).joined({"": unconstrained}, np.arange(chains * length), model.traced)
        draws |= {
            k: v.reshape(chains, length, *v.shape[1:]) for k, v in zip(lacking, states, strict=True)
        }
    diverging = np.asarray(mcmc.get_extra_fields(True).get("diverging", np.zeros((chains, 1))))
    faults = {
        "divergences": diverges_too_often(diverging.sum(1), np.full(chains, length), length),
        DISAGREE: np.full(chains, disagree(positions)),
        "low ess": np.full(chains, mixing(positions).ess.min() < problem.settings.ess),
    }
    fits = Fits(draws, faults, {}, warm_start={"draws": positions})
    if not problem.settings.evidence:
        return fits
    program = Programs(problem.settings, 1).get(density, runtime.host_cpu(), vectorised=False)
    generator = np.random.Generator(random_stream(scheme.seed, "bridge", 0))
    log, error = bridge.of_draws(program, unconstrained, generator)
    return fits._replace(log_evidence=log, log_evidence_error=error)


def adopt(mcmc: MCMC, found: ModelProblem, resampling: Resampling) -> Fits:
    """Its fits. The problem's own chains, which tune its sampler, will begin at some of them."""
    problem = found.as_numpyro("An MCMC")
    fits = fits_of(mcmc, problem, scheme := resampling.over(problem.units))
    if lacking := [name for name in problem.kept if name not in fits.values]:
        raise ValueError(
            f"The MCMC has no draws of site {listing(lacking)}. Name those that it has in "
            "deterministic=[...]."
        )
    draws = np.concatenate(fits.unconstrained)
    some = draws[np.linspace(len(draws) - 1, 0, problem.settings.num_chains, False).astype(int)]
    problem.starts = stack([*map(problem.densities(scheme)[0].unflatten, some)])
    problem.starts_are_draws = True
    return fits


def opened(source: Any, data: Any, resampling: Resampling) -> tuple[Any, Any, Resampling]:
    """A model and its data as they are; or an MCMC's, with labels from those or from `data`."""
    if not isinstance(source, MCMC):
        return source, data, resampling
    model, own = model_and_data(source, data)
    labels = {} if data is None else dict(data.items())
    return model, own, resampling.with_labels_from(own | labels)


def model_and_data(mcmc: MCMC, data: Data | None) -> tuple[Callable, dict[str, object]]:
    """What an MCMC was run on. Any `data` that are given too must agree with it."""
    model = getattr(mcmc.sampler, "model", None)
    if model is None or (arguments := arguments_of(mcmc)) is None:
        raise ValueError("The MCMC must have been run, with a kernel that was given a model.")
    model, own = by_name(model, tuple(arguments[0]))
    own |= arguments[1]
    given: Any = data if isinstance(data, Mapping | pd.DataFrame) else {}
    for name in given:
        if name in own and np.asarray(own[name]).dtype.kind in "biuf":
            same = np.shape(own[name]) == np.shape(given[name])
            if not (
                same and np.allclose(np.asarray(own[name]), np.asarray(given[name]), 1e-5, 0, True)
            ):
                raise ValueError(f"The MCMC was run on another {name!r}. Leave it out of data.")
    return model, own
