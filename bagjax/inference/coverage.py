"""Whether one short chain has covered its posterior, though it has too few draws for an ESS.

Gradients g say what the posterior is like wherever the draws z are: for a normal, g = H (z - mean),
and the mass matrix is meant to make H the identity. So a chain is far from done if

    its gradients do not average 0: it is still on its way to its posterior;
    H is nearly flat in some direction: the posterior is far wider there than the chain's steps can
        cover, as when the replicate lacks a rare level.

Such a direction stands out in z - g, where all the ordinary ones cancel. The checks are bagjax's
own. With over about 100 global coordinates, they can miss one that lies along none of the axes.
"""

import numpy as np

from bagjax.inference.mass_matrix import MassMatrix

_LEAST_ACCEPT_RATE = 0.45
#: For a mean gradient, in its own sds. Among thousands of effects, some miss by chance the steep
#: side of their posteriors, so they are allowed twice as much.
_MOST_PULL = 1.5
#: That of a posterior three times as wide as the mass matrix says.
_LEAST_CURVATURE = 1 / 9
#: More directions find the flat one more often, but 32 draws would then show some by chance.
_DIRECTIONS = 4


def is_rough(accept_rate: np.ndarray, divergences: np.ndarray) -> np.ndarray:
    """Whether each chain's steps are too long for its posterior."""
    return (divergences > 0) | ~(accept_rate > _LEAST_ACCEPT_RATE)


def is_far(mass_matrix: MassMatrix, draws: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """For each chain, from arrays shaped (chain, draw, coordinate). Gradients come whitened."""
    with np.errstate(all="ignore"):
        z = mass_matrix.whiten(draws - draws.mean(1, float, keepdims=True))
        mean = gradients.mean(1, float, keepdims=True)
        g, size = gradients - mean, mass_matrix.dense.shape[-1]
        spread = _sd(g)
        limits = _MOST_PULL * (1 + (np.arange(g.shape[2]) >= size))
        near = (np.abs(mean[:, 0]) < limits * spread) & (spread > _LEAST_CURVATURE * _sd(z))
        far = ~(near & (spread < 1e100)).all(1)  # On a wall, the gradients' squares overflow.
        if size and (rest := np.flatnonzero(~far)).size:
            z, g, inverse = (
                z[rest, :, :size],
                g[rest, :, :size],
                np.linalg.inv(mass_matrix.dense[rest]),
            )
            along_axes = (_sd(g @ inverse) / np.linalg.norm(inverse, axis=1)).min(1)
            # With more coordinates than draws, a flat direction is seen only through a blur.
            blur = np.clip(size / z.shape[1], 1, 4) ** 0.5
            far[rest] = ~(np.minimum(along_axes, _least_curvature(z, g) / blur) > _LEAST_CURVATURE)
    return far


def _sd(centred: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("cnd,cnd->cd", centred, centred) / centred.shape[1])


def _least_curvature(z: np.ndarray, g: np.ndarray) -> np.ndarray:
    """The least sd of g over that of z, in the span of z - g's leading principal components."""
    excess = z - g
    if z.shape[2] <= z.shape[1]:
        directions = np.linalg.eigh(excess.mT @ excess)[1][..., -_DIRECTIONS:]
    else:
        directions = excess.mT @ np.linalg.eigh(excess @ excess.mT)[1][..., -_DIRECTIONS:]
    z, g = z @ directions, g @ directions
    variances, axes = np.linalg.eigh(z.mT @ z)
    whitening = axes / np.sqrt(variances.clip(1e-12 * variances[:, -1:] + 1e-300))[:, None]
    g = g @ whitening
    return np.sqrt(np.abs(np.linalg.eigvalsh(np.nan_to_num(g.mT @ g))[:, 0]))
