"""The simulated regression of Huggins and Miller, which two studies share."""

from functools import cache

import numpy as np

TRUTHS = {"linear": lambda Z: Z, "cubic": lambda Z: Z * Z * Z}


def covariates(
    rng: np.random.Generator, rows: int, columns: int, correlated: bool = True
) -> np.ndarray:
    """Neighbouring columns are almost equal. The odd ones, counting from 1, have heavy tails."""
    Z = rng.standard_normal((rows, columns))
    if correlated:
        Z = Z @ _root(columns)
        Z[:, ::2] /= np.sqrt(rng.chisquare(10, (rows, 1)) / 8)
    return Z


def response(rng: np.random.Generator, Z: np.ndarray, beta: np.ndarray, truth: str) -> np.ndarray:
    return TRUTHS[truth](Z) @ beta + rng.standard_normal(len(Z))


@cache
def _root(columns: int) -> np.ndarray:
    # The correlations are singular to rounding, so they have no Cholesky factor.
    places = np.arange(columns)
    values, vectors = np.linalg.eigh(np.exp(-np.square(places - places[:, None]) / 64))
    return vectors * np.sqrt(values.clip(0)) @ vectors.T
