"""Each row of a GLM beside the fit without it, from one step of Fisher scoring (Pregibon 1981; Williams 1987).

For least squares the step is exact, and the tail probabilities are those of the externally studentised residuals.
"""

from functools import partial

import numpy as np
from scipy import special

from unitlik.likelihood.capabilities import LeftOut
from unitlik.models.regressions.dispersed import DispersedFamily
from unitlik.models.regressions.families import Family
from unitlik.models.regressions.regression import Regression
from unitlik.numerics.arrays import ALL, Array, quiet

# A row with more leverage than this fits itself, so the others predict nothing about it.
_OWN_FIT = 1 - 1e-7
# Directions with less than this share of the largest information, as under separation, have none.
_NO_INFORMATION = 1e-10
# Subtraction cannot resolve a smaller share of the deviance.
_LEAST_DEVIANCE_LEFT = 1e-12
_TIE = 1e-9
_LEAST_TAIL = 1e-300


@quiet
def left_out(model: Regression, family: Family, theta: Array, basis: Array) -> LeftOut | None:
    """Return what the other rows predict for each, or None if the family's tails have no closed form."""
    if not family.has_tails:
        return None
    y, counts = model.data["y"], model.counts
    precision = np.broadcast_to(model.data.get("precision", model.data.get("trials", 1.0)), y.shape)
    eta = model.predictors[0](theta[None], ALL)[0]
    mean, slope, _ = family.link.mean(eta)
    weights = np.nan_to_num(slope**2 * precision / family.variance(mean), posinf=0) * (counts > 0)
    design = model.predictors[0].along(basis, ALL) * np.sqrt(weights)[:, None]
    values, vectors = np.linalg.eigh((design.T * counts) @ design)
    informed = values > _NO_INFORMATION * values.max()
    root = vectors[:, informed] / np.sqrt(values[informed])
    loadings = design @ root
    leverage = np.einsum("nq,nq->n", loadings, loadings)
    judged = (leverage < _OWN_FIT) & (weights > 0)
    leverage = np.where(judged, leverage, 0)

    expected = family.link.mean(eta - leverage / (1 - leverage) * (y - mean) / slope)[0]
    expected = np.where((expected > family.mean_range[0]) & (expected < family.mean_range[1]), expected, mean)
    pearson, df = np.where(judged, (y - mean) * np.sqrt(precision / family.variance(mean)), 0), np.inf
    if model.dispersion is not None:
        df = counts.sum() - informed.sum() - 1
        deviances = -2 * family.valid_kernel(model.data, eta, 0)[0] * precision
        left = np.maximum(1 - deviances / (1 - leverage) / (counts @ deviances), _LEAST_DEVIANCE_LEFT)
        precision = precision * df / (theta[model.dispersion] ** model.dispersion_exponent * left * counts.sum())
    elif isinstance(family, DispersedFamily) and family.known_scale:
        precision, pearson = precision / family.known_scale, pearson / family.known_scale**0.5
    spread = np.sqrt(family.variance(expected) / precision)
    judged &= (spread > 0) & (df > 0)
    residuals = np.where(judged, (y - expected) / spread * np.sqrt(1 - leverage), 0)
    tail = partial(_two_tails, family, expected, spread, precision, leverage, df, judged)
    return LeftOut(residuals, pearson, leverage, loadings * judged[:, None], basis @ root, y, expected, tail)


@quiet
def _two_tails(
    family: Family, mean: Array, spread: Array, precision: Array, leverage: Array, df: float, judged: Array, size: Array
) -> Array:
    kept = np.sqrt(1 - leverage)
    reach, total = size * spread / kept, np.zeros(len(mean))
    for side in (-1, 1):
        ends = mean + side * reach * (1 - _TIE)
        rows = np.flatnonzero(judged & (ends > family.mean_range[0]) & (ends < family.mean_range[1]))
        tail = family.tail(ends[rows], mean[rows], precision[rows], side)
        # Lancaster's (1961) mid-p: an outcome that is just this far out counts half.
        beyond = mean[rows] + side * reach[rows] * (1 + _TIE)
        tied = np.floor(beyond * precision[rows]) != np.floor(ends[rows] * precision[rows])
        if family.is_discrete and tied.any():
            tail[tied] = (tail[tied] + family.tail(beyond[tied], mean[rows[tied]], precision[rows[tied]], side)) / 2
        # The mean and the dispersion are estimates, which widens the tail as it does a normal one.
        score = special.ndtri(np.clip(tail, _LEAST_TAIL, 1)) * kept[rows]
        total[rows] += special.ndtr(score) if np.isinf(df) else special.stdtr(df, score)
    return np.minimum(total, 1)
