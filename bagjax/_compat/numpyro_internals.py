"""What bagjax needs of NumPyro beyond its documented interface."""

from collections.abc import Callable, Container
from typing import Any

import jax
from numpyro.distributions import MaskedDistribution

# It corrects the shape of distributions whose parameters have been stacked, as after a `scan`.
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.infer import MCMC

# NumPyro's own NUTS fixes its integrator, and keeps its settings in a closure. With its parts,
# bagjax has its own leapfrog, and one compiled program for every setting. It reads the fields of
# the tree, and the first two entries of the dual averaging's state: the log step and its average.
from numpyro.infer.hmc_util import IntegratorState, build_tree, dual_averaging, velocity_verlet
from numpyro.primitives import Messenger

__all__ = [
    "IntegratorState",
    "build_tree",
    "dual_averaging",
    "promote_batch_shape",
    "velocity_verlet",
]


def own_mask(distribution: MaskedDistribution) -> jax.Array | bool:
    """A mask says which rows are units, and `False` that a prior is flat. It has no accessor."""
    return distribution._mask


def is_degree_of_centring(param: str, latents: Container[str]) -> bool:
    """`LocScaleReparam` adds a param, which changes no posterior. Only the names mark it."""
    return param.removesuffix("_centered") + "_decentered" in latents


def is_in_control_flow(site: dict[str, Any]) -> bool:
    """Handlers meet such a site inside `scan` or `cond`, where they can keep none of its values."""
    return bool(site.get("_control_flow_done"))


class edit_scan_start(Messenger):
    """Replaces each `scan`'s first carry by `edit(step, carry, the first step's input)`."""

    def __init__(self, model: Callable, edit: Callable[[Callable, Any, Any], Any]) -> None:
        super().__init__(model)
        self.edit = edit

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow" and "history" in msg["kwargs"]:  # `cond` has none.
            step, start, inputs, *rest = msg["args"]
            first = jax.tree.map(lambda each: each[0], inputs)
            msg["args"] = step, self.edit(step, start, first), inputs, *rest


def arguments_of(mcmc: MCMC) -> tuple[tuple[object, ...], dict[str, Any]] | None:
    """What an MCMC's model was run on, which NumPyro keeps privately; None if it has not run."""
    return None if mcmc.last_state is None or mcmc._states is None else (mcmc._args, mcmc._kwargs)
