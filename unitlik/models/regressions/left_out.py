"""Each row of a GLM beside the fit without it, from one step of Fisher scoring (Pregibon 1981; Williams 1987).

For least squares the step is exact, and the tail probabilities are those of the externally studentised residuals.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special

from unitlik.likelihood.capabilities import LeftOut
from unitlik.models.regressions.dispersed import DispersedFamily
from unitlik.models.regressions.families import Family
from unitlik.models.regressions.regression import Regression
from unitlik.numerics.arrays import ALL, Array, Rows, blocks, quiet

# A row with more leverage than this fits itself, so the others predict nothing about it.
_OWN_FIT = 1 - 1e-7
# Directions with less than this share of the largest information, as under separation, have none.
_NO_INFORMATION = 1e-10
# Subtraction cannot resolve a smaller share of the deviance.
_LEAST_DEVIANCE_LEFT = 1e-12
_TIE = 1e-9
# An outcome that is just as far out as the observed one counts this much. In binary data with weak covariates the
# whole gives 2% of false alarms, and the half of Lancaster's (1961) mid-p gives up to 12%.
_TIED_SHARE = 0.8
# A tail below this share of the largest is not worth widening, if the estimates add less than this to the variance.
_SLIGHT, _WELL_KNOWN = 1e-4, 1e-3
_LEAST_TAIL, _MOST_TAIL = 1e-300, 1 - 1e-15


@quiet
def left_out(model: Regression, family: Family, theta: Array, basis: Array) -> LeftOut | None:
    """Return what the other rows predict for each, or None if the family's tails have no closed form."""
    if not family.has_tails:
        return None
    y, counts = model.data["y"], model.counts
    precision = np.broadcast_to(model.data.get("precision", model.data.get("trials", 1.0)), y.shape)
    eta = model.predictors[0](theta[None], ALL)[0]
    mean, slope, _ = family.link.mean(eta)
    weights = _weights(family, eta) * precision * (counts > 0)
    # In blocks, so that no second copy of the design is held.
    runs = list(blocks(len(y), basis.shape[1]))
    directions = _whitened(basis, model.predictors[0].information(weights * counts, basis))
    loadings = partial(_weighted_rows, model, weights, directions)
    leverage = np.concatenate([np.einsum("nq,nq->n", each, each) for each in map(loadings, runs)])
    judged = (leverage < _OWN_FIT) & (weights > 0)
    leverage = np.where(judged, leverage, 0)

    odds = leverage / (1 - leverage)
    moved = eta - odds * (y - mean) / slope
    expected = family.link.mean(moved)[0]
    moved = np.where(judged & (expected > family.mean_range[0]) & (expected < family.mean_range[1]), moved, eta)
    expected = family.link.mean(moved)[0]
    # An odd outcome raises its own row's weight in the fit, and must not be counted twice.
    odds = np.where(judged, odds * _weights(family, moved) * precision / weights, 0)
    kept, leverage = 1 - leverage, odds / (1 + odds)
    pearson, df = np.where(judged, (y - mean) * np.sqrt(precision / family.variance(mean)), 0), np.inf
    if model.dispersion is not None:
        df = counts.sum() - directions.shape[1] - 1
        deviances = -2 * family.valid_kernel(model.data, eta, 0)[0] * precision
        left = np.maximum(1 - deviances / kept / (counts @ deviances), _LEAST_DEVIANCE_LEFT)
        precision = precision * df / (theta[model.dispersion] ** model.dispersion_exponent * left * counts.sum())
    elif isinstance(family, DispersedFamily) and family.known_scale:
        precision, pearson = precision / family.known_scale, pearson / family.known_scale**0.5
    spread = np.sqrt(family.variance(expected) / precision)
    judged &= (spread > 0) & (df > 0)
    residuals = np.where(judged, (y - expected) / spread * np.sqrt(1 - leverage), 0)
    error = np.sqrt(odds / (_weights(family, moved) * precision))
    near = np.sort([family.link.mean(moved + side * error)[0] for side in (-1, 1)], axis=0)
    tails = _Tails(family, expected, near, spread / np.sqrt(1 - leverage), precision, odds, df, judged)
    loadings = partial(_weighted_rows, model, weights * judged, directions)
    return LeftOut(residuals, pearson, leverage, loadings, directions, y, expected, tails)


def _whitened(basis: Array, information: Array) -> Array:
    """Return combinations of `basis` that whiten the information, leaving out the directions that have none."""
    values, vectors = np.linalg.eigh(information)
    informed = values > _NO_INFORMATION * values.max(initial=0)
    return basis @ vectors[:, informed] / np.sqrt(values[informed])


def _weighted_rows(model: Regression, weights: Array, basis: Array, rows: Rows) -> Array:
    return model.predictors[0].along(basis, rows) * np.sqrt(weights[rows])[:, None]


def _weights(family: Family, eta: Array) -> Array:
    mean, slope, _ = family.link.mean(eta)
    return np.nan_to_num(slope**2 / family.variance(mean), posinf=0)


@dataclass(frozen=True, eq=False)
class _Tails:
    """Each row's predictive distribution, given the other rows."""

    family: Family
    mean: Array
    near: Array
    """(2, n): the means one standard error below and above."""
    spread: Array
    precision: Array
    odds: Array
    """The variance of the estimated mean over that of the response."""
    df: float
    judged: Array

    @quiet
    def __call__(self, size: Array) -> Array:
        """Return the chances of studentised residuals of these sizes or more, on either side."""
        total, (least, most) = np.zeros(len(self.mean)), self.family.mean_range
        for side in (-1, 1):
            within, beyond = (self.mean + side * size * self.spread * (1 + step) for step in (-_TIE, _TIE))
            rows = np.flatnonzero(self.judged & (within > least) & (within < most))
            total[rows] += self._one_side(within, rows, side)
            if self.family.is_discrete:
                tied = rows[(np.floor(within * self.precision) != np.floor(beyond * self.precision))[rows]]
                total[tied] += (1 - _TIED_SHARE) * (
                    self._one_side(beyond, tied, side) - self._one_side(within, tied, side)
                )
        return np.clip(total, 0, 1)

    def _one_side(self, ends: Array, rows: Array, side: int) -> Array:
        """Average the tail over the error of the mean: exactly, if its normal score is linear in the predictor."""
        tail = self.family.tail(ends[rows], self.mean[rows], self.precision[rows], side)
        slight = (tail < _SLIGHT * tail.max(initial=0)) & (self.odds[rows] + 1 / self.df < _WELL_KNOWN)
        rows = rows[~slight]
        moved = self.family.tail(ends[rows], self.near[max(side, 0), rows], self.precision[rows], side)
        score, nearer = (special.ndtri(np.clip(each, _LEAST_TAIL, _MOST_TAIL)) for each in (tail[~slight], moved))
        # The change is unknown where the link leaves the family's range, or the tail underflows.
        known = np.isfinite(nearer) & (score > special.ndtri(_LEAST_TAIL))
        score /= np.sqrt(1 + np.where(known, (nearer - score) ** 2, self.odds[rows]))
        tail[~slight] = special.ndtr(score) if np.isinf(self.df) else special.stdtr(self.df, score)
        return tail
