"""For the `working` model: each row's expected score and information in its linear predictor.

Each function takes the rows' entries, and the predictor at each of the `NODES`. A family's own
parameters are estimated roughly on the way. Errors here cost only time.
"""

import numpy as np
from scipy.special import gammaln, logit

from bagjax.core.problem import Arrays
from bagjax.models.formula.links import LINKS, Link

#: Three-point Gauss-Hermite quadrature over a standard normal.
NODES, _SHARES = np.sqrt(3) * np.array([-1, 0, 1]), np.array([1, 4, 1]) / 6
Scores = tuple[np.ndarray, np.ndarray]


def normal(rows: Arrays, eta: np.ndarray) -> Scores:
    y = rows["y"]
    variance = (_SHARES @ (y - eta) ** 2).mean()
    return _SHARES @ (y - eta) / variance, np.full(len(y), 1 / variance)


def student(rows: Arrays, eta: np.ndarray) -> Scores:
    """The EM algorithm's weights, for four degrees of freedom."""
    squares = _SHARES @ (rows["y"] - eta) ** 2
    weight = 5 / (4 * np.median(squares) + 1e-9 * squares.mean() + squares)
    return weight * (_SHARES @ (rows["y"] - eta)), weight


def lognormal(rows: Arrays, eta: np.ndarray) -> Scores:
    """A censored time counts only where it is later than expected."""
    score, information = normal({"y": np.log(rows["y"])}, eta)
    counts = np.where(rows.get("event", 1) | (score > 0), 1, 0.1)
    return counts * score, counts * information


def beta(rows: Arrays, eta: np.ndarray) -> Scores:
    return normal({"y": logit(rows["y"])}, eta)


def gamma(rows: Arrays, eta: np.ndarray) -> Scores:
    ratio = rows["y"] * (_SHARES @ np.exp(-eta))
    shape = 1 / (2 * np.mean(ratio - 1 - np.log(ratio)) + 1e-9)
    return shape * (ratio - 1), shape * np.maximum(ratio, 1)


def weibull(rows: Arrays, eta: np.ndarray) -> Scores:
    residuals, event = np.log(rows["y"]) - eta, rows.get("event", np.ones(eta.shape[1], bool))
    shape = 1 / (np.sqrt((_SHARES @ residuals**2)[event].mean()) + 1e-9)
    hazard = _SHARES @ np.exp((shape * residuals).clip(max=5))
    return shape * (hazard - event), shape**2 * hazard


def binomial(link: Link, rows: Arrays, eta: np.ndarray) -> Scores:
    (chance, slope), trials = link.curve(eta), rows.get("trials", 1)
    ratio = 1 if link is LINKS["logit"] else slope / (chance * (1 - chance))
    return _SHARES @ ((rows["y"] - trials * chance) * ratio), trials * (_SHARES @ (slope * ratio))


def cumulative(link: Link, rows: Arrays, eta: np.ndarray) -> Scores:
    """With the cuts that the classes' shares suggest, as a mean of the binary splits at each."""
    below = rows["y"] <= np.unique(rows["y"])[:-1, None]
    cuts = link.predictor(below.mean(1))
    splits = [
        binomial(link, {"y": y}, cut - eta)
        for y, cut in zip(below, cuts - cuts.mean(), strict=True)
    ]
    score, information = np.mean(splits, axis=0) * min(len(cuts), 1.5)
    return -score, information


def poisson(rows: Arrays, eta: np.ndarray) -> Scores:
    mean = _SHARES @ np.exp(eta)
    return rows["y"] - mean, mean


def negative_binomial(rows: Arrays, eta: np.ndarray) -> Scores:
    y, mean, shape = rows["y"], np.exp(eta), np.geomspace(0.1, 1000, 13)[:, None, None]
    counts, means = (each[..., :: len(y) // 2000 + 1] for each in (y, mean))
    fits = gammaln(counts + shape) - gammaln(shape) + shape * np.log(shape)
    fits = _SHARES @ (fits - (counts + shape) * np.log(shape + means))
    inflation = 1 + mean / shape[fits.sum(1).argmax()]
    return _SHARES @ ((y - mean) / inflation), _SHARES @ (mean / inflation)


def beyond_zero(rows: Arrays, eta: np.ndarray) -> Scores:
    """For a zero-inflated or hurdle model, from the positive counts alone."""
    counted, mean = rows["y"] > 0, np.exp(eta.clip(-20, 40))
    expected = mean / -np.expm1(-mean)
    variance = _SHARES @ (expected * (1 + mean - expected)) + 1e-9
    residuals = rows["y"] - _SHARES @ expected
    inflation = max(np.median((residuals**2 / variance)[counted]) / 0.45, 1)
    return counted * residuals / inflation, counted * variance / inflation
