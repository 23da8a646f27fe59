"""A linear mixed model that stands in for a generalised one, so as to shape the sampler's space.

Near the posterior, row n's log-likelihood in its linear predictor is about that of a normal
observation, the working response, with a working weight as its precision:

    weight = E[information],    response = E[predictor] + E[score] / weight.

They come from a few rounds of mean-field variational EM (as in Khan and Lin, 2017), once, on the
whole table. They need only be roughly right: they change how fast chains mix, and no posterior.
"""

from typing import NamedTuple

import numpy as np

from bagjax.core.problem import Arrays
from bagjax.models.formula.elimination import Term
from bagjax.models.formula.families import Family
from bagjax.models.formula.scores import NODES

_ROUNDS = 20
#: On a log or logit scale, the farthest that one row may pull in one round.
_LONGEST_STEP = 3
#: What is kept of the weights in a group whose trials all fail, or all succeed. Its likelihood is a
#: wall and not a peak, so its effect scales with the groups' sd, as a non-centred one does.
_UNANIMOUS = 1e-3


class Working(NamedTuple):
    weight: np.ndarray
    response: np.ndarray  #: With the offset in it.
    fitted: np.ndarray  #: (term, row): each group term's share of the predictor.
    unit: float = 1.0  #: What the weights are multiples of.
    coefficients: np.ndarray = np.zeros(0)


def working_model(
    family: Family, rows: Arrays, terms: list[Term], start: np.ndarray, scale: float
) -> Working:
    """`start` is a rough predictor, and `scale` the size of a large change in it."""
    X, predictor, beta = rows["X"], start.astype(float), np.zeros(rows["X"].shape[1])
    fitted, variances = np.zeros((2, len(terms), len(X)))
    sizes = [np.square(term.columns).mean(0) + 1e-300 for term in terms]
    precisions = [np.diag(size) / scale**2 for size in sizes]
    ridge = np.diag(np.square(X).mean(0) + 1e-300) / (10 * scale) ** 2

    def expected() -> tuple[np.ndarray, np.ndarray]:
        nodes = predictor + NODES[:, None] * np.sqrt(variances.sum(0))
        assert family.working
        score, information = family.working(rows, nodes)
        return score, np.maximum(information, 1e-9 * information.mean())

    for _ in range(_ROUNDS):
        score, weight = expected()
        if family.support != "real":
            weight = np.maximum(weight, np.abs(score) / _LONGEST_STEP)
        response = predictor + score / weight
        step = np.linalg.solve((X.T * weight) @ X + ridge, X.T @ score - ridge @ beta)
        beta, predictor = beta + step, predictor + X @ step
        for number, term in enumerate(terms):
            Z, rest = term.columns, predictor - fitted[number]
            sums = term.design.T @ (np.column_stack([Z, response - rest]) * weight[:, None])
            sums = sums.reshape(term.num_levels, Z.shape[1], -1)
            covariances = np.linalg.inv(sums[..., :-1] + precisions[number])
            means = (covariances @ sums[..., -1:])[..., 0]
            spread = means.T @ means / len(means) + covariances.mean(0)
            precisions[number] = np.linalg.inv(spread + 1e-9 * np.diag(spread.diagonal()))
            fitted[number] = (means[term.codes] * Z).sum(1)
            by_effect = term.design @ covariances.reshape(term.size, -1)
            variances[number], predictor = (by_effect * Z).sum(1).clip(0), rest + fitted[number]
    score, weight = expected()
    # A family with a sigma has its weights in units of that, which the sampler then supplies.
    unit = weight.mean() if "sigma" in family.parameters else 1
    response = predictor + score / weight
    if terms and family.support in ("binary", "share"):
        codes, y = max(terms, key=lambda term: term.num_levels).codes, rows["y"]
        successes, failures = (np.bincount(codes, each) for each in (y, rows.get("trials", 1) - y))
        weight = np.where((successes * failures > 0)[codes], weight, _UNANIMOUS * weight)
    return Working(weight / unit, response, fitted, unit, beta)
