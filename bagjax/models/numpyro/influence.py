"""Each unit's influence on the standard posterior: the Bayesian infinitesimal jackknife.

If unit n has log-likelihood l_n and weight w_n, then d E[g] / d w_n = Cov(l_n, g) under the
posterior (Giordano and Broderick, "The Bayesian infinitesimal jackknife for variance"). In place of
the sample covariance, bagjax takes the derivative of l_n along Cov(theta, g). By Stein's lemma the
two agree as the posterior nears a normal, and the second has far less Monte Carlo error. Finite
differences give it, and the second derivative, from a program that is compiled already.

It fails where the posterior is far from normal on the unconstrained scale, or one unit dominates.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bagjax._compat import runtime
from bagjax.core.problem import Arrays
from bagjax.models.numpyro.density import NumPyroDensity
from bagjax.models.numpyro.effects import RandomEffects
from bagjax.stats.expansion import Influence

_MOST_QUANTITIES, _MOST_VALUES = 256, 2**26
#: In posterior sds: for central differences, and for one-sided ones.
_STEP, _SMALL_STEP = 0.01, 1e-4
_FEWEST_RUNS, _MOST_RUNS, _LEAST_CURVATURE = 500, 8000, 0.7


def affordable(sizes: dict[str, int], num_units: int) -> list[str]:
    """The sites, smallest first, whose influences cost little beside a fit."""
    names = sorted(sizes, key=sizes.__getitem__)
    totals = np.cumsum([sizes[name] for name in names])
    fitting = names[: int(np.sum(totals <= min(_MOST_QUANTITIES, _MOST_VALUES // num_units)))]
    return [name for name in sizes if name in fitting]


def standardised(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Columns with mean 0 and sd 1, and their sds. A constant has 0 for all."""
    centred = values - values.mean(0, dtype=float)
    sd = centred.std(0)
    rounding = max(1e-12, 4 * np.finfo(np.result_type(values, np.float32)).eps)
    sd[~(sd > rounding * np.abs(values[0]))] = 0
    return np.where(sd > 0, centred, 0) / np.where(sd > 0, sd, 1), sd


def influence(
    density: NumPyroDensity, effects: list[RandomEffects], draws: np.ndarray, quantities: np.ndarray
) -> Influence:
    """From unconstrained draws, and standardised quantities at each; both (draw, column)."""
    steps = _STEP * _directions(draws, quantities)
    middle, moved = _means(density, effects, draws, np.vstack([steps, -steps]), 2 * _FEWEST_RUNS)
    up, down = np.split(moved, 2)
    with np.errstate(invalid="ignore"):
        first, second = (up - down).T / (2 * _STEP), (2 * middle - up - down).T / _STEP**2
        curvature = second.sum(0).clip(_LEAST_CURVATURE)
        return Influence(middle[1:], first[1:], second[1:] / curvature, curvature)


def _directions(draws: np.ndarray, quantities: np.ndarray) -> np.ndarray:
    return quantities.T @ (draws - draws.mean(0, dtype=float)) / len(draws)


def _means(
    density: NumPyroDensity,
    effects: list[RandomEffects],
    draws: np.ndarray,
    steps: np.ndarray,
    runs: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The terms of `_by_unit` at the posterior's centre, and after each of the steps from there.

    A unit's likelihood has its own effects integrated out. By Fisher's identity its slope is that
    of the joint density, averaged over draws, which takes about so many `runs` of the model. Moving
    the effects too only lessens the noise.
    """
    points = draws.mean(0, dtype=float)[None]
    if density.own_latents:
        count = np.clip(runs // (len(steps) + 1), 4, runs // 12)
        points = draws[:: max(len(draws) // count, 1)].astype(float)

    def mean(step: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.mean([_by_unit(density, effects, each + step) for each in points], axis=0)

    # Threads gain only where the compiled model takes longer than the Python around it.
    with ThreadPoolExecutor(
        min(runtime.num_cores(), 1 + int(density.microseconds // 50), 4)
    ) as pool:
        found = np.array(list(pool.map(mean, [0 * points[0], *steps])))
    return found[0], found[1:]


def scores(
    density: NumPyroDensity,
    effects: list[RandomEffects],
    positions: np.ndarray,
    draws: Arrays,
    gradients: int,
) -> tuple[list[str], np.ndarray] | None:
    """The affordable sites of `draws`, and the gradient of each unit's log-likelihood in them.

    The more `gradients` the standard fit took, the more a replicate saved by precision is worth.
    """
    sites = affordable({name: each[0, 0].size for name, each in draws.items()}, density.num_units)
    if not sites:
        return None
    pooled = np.concatenate(positions)
    quantities, sd = standardised(np.hstack([draws[k].reshape(len(pooled), -1) for k in sites]))
    runs = int(np.clip(gradients // 40, _FEWEST_RUNS, _MOST_RUNS))
    steps = _SMALL_STEP * _directions(pooled, quantities)
    middle, moved = _means(density, effects, pooled, steps, runs)
    with np.errstate(invalid="ignore"):
        slopes = (moved - middle).T[1:] / _SMALL_STEP
    correlation = quantities.T @ quantities / len(quantities)
    precision = np.linalg.pinv(correlation, 1e-10, hermitian=True) / np.where(sd > 0, sd, 1)
    return sites, np.nan_to_num(slopes, posinf=0, neginf=0) @ precision


def obstacle_to_expansion(density: NumPyroDensity) -> str | None:
    """Why the model's evidence cannot be expanded in the counts, if it cannot."""
    if density.model.has_shared_states:
        return "its rows share a discrete site"
    if density.own_latents:
        return "its units have effects of their own"
    is_small = affordable({"": density.dimension}, density.num_units)
    return None if is_small else "it has too many parameters"


def expansion(density: NumPyroDensity, positions: np.ndarray) -> np.ndarray:
    """The table of `log_evidences`, from positions shaped (chain, draw, coordinate)."""
    draws = np.concatenate(positions)
    whitened = np.linalg.svd(standardised(draws)[0], full_matrices=False).U
    found = influence(density, [], draws, whitened * np.sqrt(len(draws)))
    # The curvature corrects the draws' own estimate of the posterior's width. One share for all
    # directions is steadier than one for each, and alike in models that are alike.
    share = found.leverages.sum(1) / max(density.dimension, 1)
    return np.column_stack([found.log_likelihood, share, found.slopes / np.sqrt(found.curvature)])


def _by_unit(
    density: NumPyroDensity, effects: list[RandomEffects], position: np.ndarray
) -> np.ndarray:
    """The log density that belongs to no unit, and then each unit's."""
    model, units = density.model, density.units
    found = model.evaluate(density.unflatten(position))
    parts = [(found.log_probs[k], axis, units.of_row) for k, axis in model.rows.sites.items()]
    own = [(model.per_row, units.of_row), *((e.latents, e.unit_of_level) for e in effects)]
    own += [({k: v.axis}, units.of_row[v.rows]) for k, v in model.on_some_rows.items()]
    parts += [(found.entry_log_probs[k], axis, of) for axes, of in own for k, axis in axes.items()]
    total = np.zeros(units.count + 1)
    for values, axis, unit in parts:
        if values.shape[axis : axis + 1] == unit.shape:
            sums = np.moveaxis(values, axis, 0).reshape(len(unit), -1).sum(1)
            total += np.bincount(unit + 1, sums, len(total))
    total[0] = sum(each.sum() for each in found.log_probs.values()) - total[1:].sum()
    return total
