"""One chain's compiled work: a segment of NUTS transitions.

The tree is NumPyro's, and the step is tuned by dual averaging (Hoffman and Gelman, 2014). The chain
moves in whitened coordinates whose origin is its starting point, and its step is an angle a:

    r -= tan(a / 2) grad U(z);    z += sin(a) r;    r -= tan(a / 2) grad U(z).

For a standard normal of any mean these three shears compose to a rotation of (z, r) by a, which is
the exact flow: energy is conserved in any dimension. For any other U they are still reversible and
preserve volume, so the draws are valid, and for small a they are the ordinary leapfrog. So a
posterior far from normal gains nothing. Limiting the depth by the angle is bagjax's own rule.

Every setting is an array, so that the standard fit, the replicates, warm-up and sampling all share
one compiled program.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

from bagjax._compat.numpyro_internals import (
    IntegratorState,
    build_tree,
    dual_averaging,
    velocity_verlet,
)
from bagjax._compat.splitmix import key_from
from bagjax.inference.density import Potential
from bagjax.inference.mass_matrix import MassMatrix
from bagjax.inference.settings import MAX_TREE_DEPTH

#: A quarter turn gives independent draws of a normal. A little more makes them antithetic, which
#: helps means and costs variances under a tenth.
MAX_STEP = 0.57 * np.pi
#: From this angle up, one step makes a draw.
SINGLE_STEP = 1.35


class Request[Array: (np.ndarray, jax.Array)](NamedTuple):
    """What one chain is to do."""

    key: Array
    elapsed: Array  #: Iterations so far, which make each one's random numbers its own.
    position: Array
    mass_matrix: MassMatrix
    step: Array
    max_depth: Array
    truncates: Array  #: Whether long steps may end the tree early; see `_depth_limit`.
    target_accept: Array  #: 0 holds the step fixed.
    iterations: Array
    keep: Array  #: How many of the iterations to return, evenly spaced.
    jump: Array  #: Unless it is 0, each iteration first tries this or its opposite; see `modes`.


class Segment[Array: (np.ndarray, jax.Array)](NamedTuple):
    """What it did. Only the first `keep` rows of the first three are filled."""

    draws: Array
    gradients: Array  #: Of the potential, in whitened coordinates.
    potentials: Array
    step: Array
    accept: Array  #: Summed over iterations, like the three below.
    divergences: Array
    saturated: Array  #: Trees that reached the greatest depth.
    evaluations: Array


def advance(potential: Potential, deepest: int, length: int, request: Request) -> Segment:
    """Run one chain, with trees no deeper than `deepest` and room for `length` draws."""

    def unwhitened(z: jax.Array) -> jax.Array:
        return request.position + request.mass_matrix.unwhiten(z[None])[0]

    def whitened(z: jax.Array) -> jax.Array:
        return potential(unwhitened(z))

    # An iteration -1 finds the potential and its gradient, by a step of 0 that is sure to be
    # accepted. The model is then compiled only once, and LLVM's time grows as the square.
    origin = jnp.zeros_like(request.position)
    unknown = jnp.full((), jnp.finfo(origin.dtype).max / 4, origin.dtype)
    start = IntegratorState(origin, None, unknown, origin)
    start_tuning, tune = dual_averaging(gamma=0.15)
    adapting = request.target_accept > 0
    key = key_from(request.key)
    # A jump is such a step too, from the other mode, and takes a turn of the loop to itself.
    turns = 1 + request.jump.any().astype(request.iterations.dtype)

    def iterate(turn: jax.Array, carry: tuple) -> tuple:
        state, step, tuning, out = carry
        i, jumps = turn // turns, turn % turns < turns - 1
        glides = (i >= 0) & ~jumps
        own_key = random.fold_in(key, (request.elapsed + i + 1) * (1 - 2 * jumps))
        depth = jnp.where(glides, jnp.minimum(_depth_limit(step, request), deepest), 1)
        shift = jumps * request.jump
        tree = _tree(whitened, own_key, state, shift, glides * step, (depth, deepest))
        is_refused = jumps & (tree.z_proposal_pe == state.potential_energy)
        place = jnp.where(is_refused, state.z, tree.z_proposal)
        state = IntegratorState(place, None, tree.z_proposal_pe, tree.z_proposal_grad)
        accept = tree.sum_accept_probs / tree.num_proposals
        tuning = tune(_wanted_acceptance(step, request) - accept, tuning)
        step, settled = jnp.where(
            adapting, jnp.minimum(jnp.exp(jnp.stack(tuning[:2])), MAX_STEP), request.step
        )
        slot = jnp.maximum(i, 0) * request.keep // request.iterations
        stored = partial(lax.dynamic_update_index_in_dim, index=slot, axis=0)
        out = Segment(
            draws=stored(out.draws, unwhitened(state.z)),
            gradients=stored(out.gradients, state.z_grad),
            potentials=stored(out.potentials, state.potential_energy),
            step=settled,
            accept=out.accept + accept,
            divergences=out.divergences + tree.diverging,
            saturated=out.saturated + ((tree.depth == deepest) & ~tree.turning),
            evaluations=out.evaluations + tree.num_proposals,
        )
        unmoved = *carry[1:3], carry[3][3:]
        step, tuning, totals = jax.tree.map(
            partial(jnp.where, glides), (step, tuning, out[3:]), unmoved
        )
        return state, step, tuning, Segment._make([*out[:3], *totals])

    probes = 1 + (turns - 1) * request.iterations
    empty = idle(length, request)._replace(evaluations=probes.astype(request.step.dtype))
    carry = (start, request.step, start_tuning(jnp.log(request.step)), empty)
    return lax.fori_loop(-1, turns * request.iterations, iterate, carry)[-1]


def blank_request(dimension: int, num_dense: int) -> Request:
    """On the host: a request of the right shapes and types, for one chain to do nothing."""
    whole, real = np.zeros(1, np.int32), np.ones(1)
    return Request(
        key=np.zeros((1, 2), np.uint32),
        elapsed=whole,
        position=np.zeros((1, dimension)),
        mass_matrix=MassMatrix.identity(1, dimension, num_dense),
        step=real,
        max_depth=whole,
        truncates=np.zeros(1, bool),
        target_accept=real,
        iterations=whole,
        keep=whole,
        jump=np.zeros((1, dimension)),
    )


def idle(length: int, request: Request) -> Segment:
    """The segment of a chain that does nothing."""
    rows = jnp.zeros((length, len(request.position)), request.position.dtype)
    zero = jnp.zeros_like(request.step)
    return Segment(rows, rows, rows[:, 0], request.step, zero, zero, zero, zero)


def _wanted_acceptance(step: jax.Array, request: Request) -> jax.Array:
    """Long steps must be accepted more often, the fewer coordinates there are.

    In few dimensions a rejection means a skewed tail, in which long steps would stick.
    """
    strict = 1 - 0.04 * math.sqrt(len(request.position))
    return jnp.where(step > 0.8, jnp.maximum(request.target_accept, strict), request.target_accept)


def _depth_limit(step: jax.Array, request: Request) -> jax.Array:
    """Only a nearly normal posterior accepts long steps, and there a quarter turn is enough.

    NUTS would go on to a half turn, at two to three times the cost and with worse variances.
    """
    short = jnp.where(step >= SINGLE_STEP, 1, jnp.where(step >= 0.9, 2, MAX_TREE_DEPTH))
    return jnp.where(request.truncates, jnp.minimum(short, request.max_depth), request.max_depth)


def leapfrog(potential: Potential, kick: jax.Array, state: IntegratorState) -> IntegratorState:
    """One step by the angle a, for a `kick` of 2 tan(a / 2). A negative one goes backwards."""
    _, update = velocity_verlet(potential, lambda speed, momentum: speed * _kinetic(None, momentum))
    return update(kick, 1 / (1 + kick**2 / 4), state)  # At that speed, the drift is sin(a).


def _kinetic(_: object, momentum: jax.Array) -> jax.Array:
    return 0.5 * jnp.dot(momentum, momentum)


def _tree(
    potential: Potential,
    key: jax.Array,
    state: IntegratorState,
    shift: jax.Array,
    step: jax.Array,
    depths: tuple[jax.Array, int],
) -> Any:
    """One NUTS transition, from a fresh momentum, whose sign is also the coin for the `shift`.

    `depths` are its limit, and any limit's bound.
    """
    momentum_key, tree_key = random.split(key)
    momentum = random.normal(momentum_key, state.z.shape, state.z.dtype)
    return build_tree(
        lambda kick, _, state: leapfrog(potential, kick, state),
        _kinetic,
        state._replace(z=state.z + jnp.sign(momentum[0]) * shift, r=momentum),
        jnp.ones_like(momentum),
        2 * jnp.tan(step / 2),
        tree_key,
        max_tree_depth=depths,
    )
