"""The mass matrix, held as the linear map x = L z that makes a posterior a standard normal in z.

L L' is Stan's inverse metric. The first coordinates are global parameters, with a dense block. The
rest are random effects, nearly independent given those: each has a scale and, in small models, a
regression on the global ones. So L = [[dense, 0], [coupling, diag(scale)]].

`refit` minimises the Fisher divergence from a standard normal (Seyboldt, Carlson and Carpenter,
2026, arXiv:2603.18845). With C the covariance of the draws and G that of their gradients, it solves

    (L L') G (L L') = C,    which for one coordinate is    scale = (C / G)^(1/4).

A normal's gradients are linear in its draws, so 1.5 draws a dimension give its covariance, up to a
small ridge. The coupling is bagjax's own. Where curvature varies greatly, as in a funnel, large
gradients make a wide posterior look narrow; `refit_to_draws` then takes L L' = C, like Stan.
"""

from typing import NamedTuple

import jax
import numpy as np

#: Past this many entries the regression costs more to apply and learn than it saves.
_MOST_COUPLINGS = 4096


class MassMatrix(NamedTuple):
    """With any leading axes. Only `unwhiten` is also used inside compiled programs."""

    dense: np.ndarray  #: (global, global)
    scale: np.ndarray = np.ones(0)  #: (local,)
    coupling: np.ndarray | None = None  #: (local, global)

    @classmethod
    def identity(cls, count: int, dimension: int, num_dense: int) -> "MassMatrix":
        num_locals = dimension - num_dense
        coupled = 0 < num_locals * num_dense <= _MOST_COUPLINGS
        return cls(
            np.tile(np.eye(num_dense), (count, 1, 1)),
            np.ones((count, num_locals)),
            np.zeros((count, num_locals, num_dense)) if coupled else None,
        )

    def unwhiten[Array: (np.ndarray, jax.Array)](self, z: Array) -> Array:
        """From whitened displacements, shaped (..., draw, coordinate), to the model's."""
        head, tail = self.split(z)
        parts = [head @ self.dense.mT]
        if self.scale.shape[-1]:
            local = tail * self.scale[..., None, :]
            parts.append(local if self.coupling is None else local + head @ self.coupling.mT)
        return z.__array_namespace__().concat(parts, axis=-1)

    def whiten(self, x: np.ndarray) -> np.ndarray:
        head, tail = self.split(x)
        head = head @ np.linalg.inv(self.dense).mT
        if self.coupling is not None:
            tail = tail - head @ self.coupling.mT
        tail = tail / self.scale[..., None, :]
        return np.concatenate([head, tail], axis=-1)

    def whiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        head, tail = self.split(gradient)
        head = head @ self.dense
        if self.coupling is not None:
            head = head + tail @ self.coupling
        tail = tail * self.scale[..., None, :]
        return np.concatenate([head, tail], axis=-1)

    def unwhiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        head, tail = self.split(gradient)
        tail = tail / self.scale[..., None, :]
        if self.coupling is not None:
            head = head - tail @ self.coupling
        return np.concatenate([head @ np.linalg.inv(self.dense), tail], axis=-1)

    def after(self, inner: "MassMatrix") -> "MassMatrix":
        """The map that applies `inner` and then this one."""
        coupling = None
        if self.coupling is not None and inner.coupling is not None:
            coupling = self.coupling @ inner.dense + self.scale[..., None] * inner.coupling
        return MassMatrix(self.dense @ inner.dense, self.scale * inner.scale, coupling)

    def split[Array: (np.ndarray, jax.Array)](self, values: Array) -> tuple[Array, Array]:
        """The global coordinates, and the rest."""
        return values[..., : self.dense.shape[-1]], values[..., self.dense.shape[-1] :]


def refit(mass_matrix: MassMatrix, draws: np.ndarray, gradients: np.ndarray) -> MassMatrix:
    """Each chain's new mass matrix, from draws and gradients shaped (chain, draw, coordinate)."""
    z = mass_matrix.whiten(draws - draws.mean(1, keepdims=True))
    g = mass_matrix.whiten_gradient(gradients - gradients.mean(1, keepdims=True))
    # A chain that has not moved, or has overflowed, keeps its own: equal z and g change nothing.
    with np.errstate(all="ignore"):
        usable = np.isfinite(np.log(_mean_square(z) * _mean_square(g))).all(-1)
        usable &= (draws != draws[:, :1]).any(axis=(1, 2))
    z[~usable] = g[~usable] = 1

    scale = (_mean_square(z) / _mean_square(g)) ** 0.25
    head, tail = mass_matrix.split(z / scale[:, None])
    head_gradient, tail_gradient = mass_matrix.split(g * scale[:, None])
    head_scale, tail_scale = mass_matrix.split(scale)

    slopes = None
    if mass_matrix.coupling is not None:
        # For a normal effect with unit variance, its value less its gradient is its mean.
        slopes = np.linalg.solve(_scatter(head, 2.0), head.mT @ (tail - tail_gradient)).mT
        tail, head_gradient = tail - head @ slopes.mT, head_gradient + tail_gradient @ slopes

    # The geometric mean of the draws' covariance and the inverse of the gradients'. The same ridge
    # on both leaves directions that no draw has explored as they are.
    ridge = 1.0 if z.shape[1] < 1.5 * head.shape[2] else 1e-3
    root = np.linalg.cholesky(_scatter(head, ridge))
    stiffness, directions = np.linalg.eigh(root.mT @ _scatter(head_gradient, ridge) @ root)
    dense = root @ directions * np.maximum(stiffness, 1e-16 * stiffness[:, -1:])[:, None] ** -0.25
    local = tail_scale * (_mean_square(tail) / _mean_square(tail_gradient)) ** 0.25
    coupling = None if slopes is None else tail_scale[..., None] * slopes @ dense
    return mass_matrix.after(MassMatrix(head_scale[..., None] * dense, local, coupling))


def refit_to_draws(
    mass_matrix: MassMatrix, draws: np.ndarray, weight_of_old: int = 80
) -> MassMatrix:
    """Each chain's new mass matrix, from the covariance of its draws alone.

    Among thousands of coordinates some always look too narrow by chance, and those would barely
    move, so their scales shrink towards the old ones, which count for `weight_of_old` draws.
    """
    head, tail = mass_matrix.split(mass_matrix.whiten(draws - draws.mean(1, keepdims=True)))
    count, size = head.shape[1:]
    covariance = (_scatter(head, 6 * size) + np.eye(size)) / (count + 6 * size)
    variance = (count * _mean_square(tail) + weight_of_old) / (count + weight_of_old)
    coupling = None if mass_matrix.coupling is None else np.zeros_like(mass_matrix.coupling)
    inner = MassMatrix(np.linalg.cholesky(covariance), np.sqrt(variance), coupling)
    return mass_matrix.after(inner)


def _mean_square(values: np.ndarray) -> np.ndarray:
    return np.einsum("lnd,lnd->ld", values, values) / values.shape[1]


def _scatter(values: np.ndarray, ridge: float) -> np.ndarray:
    """The sum of outer products, plus `ridge` draws' worth of its diagonal."""
    diagonal = _mean_square(values)[..., None] * np.eye(values.shape[-1])
    return values.mT @ values + ridge * diagonal
