"""A standard posterior's draws: bagjax's own, or those of a NumPyro `MCMC` that the user ran."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from numpyro.infer import MCMC
from numpyro.infer.util import unconstrain_fn

from bagjax import runtime
from bagjax.checks import listing
from bagjax.diagnose import mixing
from bagjax.posteriors.evidence import bridge
from bagjax.posteriors.job import Job
from bagjax.posteriors.model.forward import OverDraws
from bagjax.posteriors.nuts.fits import MOST_R_HAT
from bagjax.posteriors.nuts.placement import Programs
from bagjax.resample import Resampler, random_stream
from bagjax.runner import Runner

_FEWEST_DRAWS = 200


class Sampled(NamedTuple):
    draws: dict[str, np.ndarray]  #: By site, shaped (chain, draw, ...).
    unconstrained: np.ndarray  #: (draw, coordinate), with the chains one after another.
    faults: dict[str, np.ndarray]  #: For each chain.
    log_evidence: float  #: NaN unless the job asks for it.
    log_evidence_error: float

    @classmethod
    def of(cls, source: Any, job: Job, resampler: Resampler, runner: Runner) -> "Sampled":
        if isinstance(source, MCMC):
            return cls._of_mcmc(source, job, resampler)
        solved = job.fit_standard(resampler, runner)
        log, error = (solved.get("evidence", {}).get(k, [np.nan]) for k in ("log", "error"))
        evidence = float(np.mean(log)), float(np.linalg.norm(error) / len(error))
        return cls(solved["draws"], job.unconstrained, solved["faults"], *evidence)

    @classmethod
    def _of_mcmc(cls, mcmc: Any, job: Job, resampler: Resampler) -> "Sampled":
        draws = {k: np.asarray(v) for k, v in mcmc.get_samples(group_by_chain=True).items()}
        density, binding = job.densities(resampler)[0], job.weighting.binding
        shapes = {name: values.shape[2:] for name, values in draws.items()}
        if odd := [k for k in density.shapes if shapes.get(k) != binding.sites.reported[k]]:
            raise ValueError(f"The MCMC has no draws of site {listing(odd)}. Run it on this model.")
        latent = {name: np.concatenate(draws[name]) for name in density.shapes}
        chains, length = next(iter(draws.values())).shape[:2]
        if chains * length < _FEWEST_DRAWS:
            raise ValueError(f"The MCMC has {chains * length} draws. Take {_FEWEST_DRAWS} or more.")

        def flat(arrays: Any, _: Any, values: Any) -> Any:
            point = unconstrain_fn(binding.run, (arrays,), {}, values)
            return jax.numpy.concatenate([point[name].ravel() for name in density.shapes])

        over_draws = OverDraws(flat, density.dimension)
        unconstrained = over_draws.joined(latent, np.arange(chains * length), binding.traced)
        ess, r_hat = mixing(unconstrained.reshape(chains, length, -1))
        diverging = np.asarray(mcmc.get_extra_fields(True).get("diverging", np.zeros((chains, 1))))
        faults = {
            "divergences": diverging.mean(1) > 0.005,
            "chains disagree": np.full(chains, r_hat.max() > MOST_R_HAT),
            "low ess": np.full(chains, ess.min() < job.settings.target_ess),
        }
        evidence = np.nan, np.nan
        if job.settings.evidence:
            program = Programs(job.settings, 1).get(density, runtime.host_cpu(), lockstep=False)
            generator = np.random.Generator(random_stream(resampler.seed, "bridge", 0))
            evidence = bridge.of_draws(program, unconstrained, generator)
        return cls(draws, unconstrained, faults, *evidence)


def model_and_data(mcmc: Any, data: Any) -> tuple[Any, dict[str, Any]]:
    """What an MCMC was run on. Any `data` that are given too must agree with it."""
    model: Any = getattr(mcmc.sampler, "model", None)
    if model is None or mcmc.last_state is None or mcmc._states is None:
        raise ValueError("The MCMC must have been run, with a kernel that was given a model.")
    inner = model
    while hasattr(inner, "fn") and not inspect.isfunction(inner):  # A handler hides the names.
        inner = inner.fn
    # NumPyro has no public way to ask for the arguments.
    own = dict(inspect.signature(inner).bind_partial(*mcmc._args).arguments) | mcmc._kwargs
    for name in data if isinstance(data, Mapping | pd.DataFrame) else ():
        if name in own and np.asarray(own[name]).dtype.kind in "biuf":
            same = np.shape(own[name]) == np.shape(data[name])
            if not (same and np.allclose(np.asarray(own[name]), np.asarray(data[name]), 1e-5, 0)):
                raise ValueError(f"The MCMC was run on another {name!r}. Leave it out of data.")
    return model, own
