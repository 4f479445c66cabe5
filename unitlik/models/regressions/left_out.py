"""Each row of a GLM beside the fit without it, from one step of Fisher scoring (Pregibon 1981; Williams 1987).

For least squares the step is exact, and the tail probabilities are those of the externally studentised residuals.
Only the leverages are kept. All else is worked out for a block of rows when it is asked for.
"""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import linalg, special

from unitlik.likelihood.capabilities import Predictions
from unitlik.models.regressions.dispersed import DispersedFamily
from unitlik.numerics.arrays import ALL, Array, Rows, by_blocks, quiet
from unitlik.numerics.design import hessians_along

if TYPE_CHECKING:
    from unitlik.models.regressions.glm import GeneralisedLinear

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
# With no more rows than this, their predictions are kept too.
_FEW_ROWS = 2**15
_ELEMENTS = 2**17


class _Fitted(NamedTuple):
    """Some rows at the whole fit."""

    predictor: Array
    mean: Array
    slope: Array
    """The mean's derivative in the predictor."""
    weights: Array


class _Predictive(NamedTuple):
    """Some rows' distributions, given the other rows."""

    predictor: Array
    mean: Array
    spread: Array
    """The standard deviation of the response less its prediction."""
    precision: Array
    odds: Array
    """The variance of the estimated mean over that of the response."""
    judged: Array
    pearson: Array


class LeftOutRows:
    """What the other rows predict for each. It is a `LeftOut`, for a family that `has_tails`.

    With paired replicates and no dispersion, `theta` is (B, p), and `at` and `alignments` gain that first axis.
    """

    @quiet
    def __init__(self, model: "GeneralisedLinear", theta: Array, basis: Array) -> None:
        self.model, self.family, self.theta, mean = model, model.density, theta, model.predictors[0]
        self._ones = np.broadcast_to(1.0, model.n_terms)
        self._are_few, self._shape = model.n_terms <= _FEW_ROWS, (*theta.shape[:-1], model.n_terms)
        weights = by_blocks(lambda rows: self._fitted(rows).weights, self._shape)
        if theta.ndim == 1:
            self.directions = _whitened(basis, mean.information(weights * model.counts, basis))
        else:
            informations = hessians_along([mean], {(0, 0): weights * model.counts}, basis)
            self.directions = basis @ np.linalg.inv(np.linalg.cholesky(informations)).swapaxes(1, 2)

        def leverage(rows: slice) -> Array:
            moves = self._along(self.directions.swapaxes(-1, -2), rows)
            return weights[..., rows] * np.einsum("...qn,...qn->...n", moves, moves)

        self.leverage = by_blocks(leverage, self._shape, self.directions.size // theta.shape[-1], _ELEMENTS)
        self._fit_themselves = ~(self.leverage < _OWN_FIT)
        self.leverage[self._fit_themselves] = 0
        self.df = np.inf
        if model.dispersion is not None:
            self._observations, self._deviance = model.counts.sum(), model.residual_sums(theta)[1]
            self.df = self._observations - self.directions.shape[1] - 1

    def _along(self, directions: Array, rows: Rows) -> Array:
        """Return how some rows' predictors move, (..., m), along directions (..., p)."""
        moves = self.model.predictors[0].along(directions.reshape(-1, directions.shape[-1]).T, rows).T
        return moves.reshape(*directions.shape[:-1], moves.shape[-1])

    def _weights(self, mean: Array, slope: Array) -> Array:
        weights = slope**2 / self.family.variance(mean)
        return np.where(np.isfinite(weights), weights, 0)

    def _precision(self, rows: Rows) -> Array:
        data = self.model.data
        return data.get("precision", data.get("trials", self._ones))[..., rows]

    def _fit(self, rows: Rows) -> _Fitted:
        eta = self.model.predictors[0](np.atleast_2d(self.theta), rows).reshape(*self._shape[:-1], -1)
        mean, slope = self._mean(eta)
        weights = self._weights(mean, slope) * self._precision(rows) * (self.model.counts[rows] > 0)
        return _Fitted(eta, mean, slope, weights)

    def _mean(self, eta: Array) -> tuple[Array, Array]:
        mean, slope, _ = self.family.link.mean(eta)
        return mean, slope if np.ndim(slope) else np.full(eta.shape, slope)

    @cached_property
    def _all_fitted(self) -> _Fitted:
        return self._fit(ALL)

    @cached_property
    def _all_predictive(self) -> _Predictive:
        return self._predict(ALL)

    def _fitted(self, rows: Rows) -> _Fitted:
        return _Fitted(*(each[..., rows] for each in self._all_fitted)) if self._are_few else self._fit(rows)

    def _predictive(self, rows: Rows) -> _Predictive:
        if not self._are_few:
            return self._predict(rows)
        return _Predictive(*(each[..., rows] for each in self._all_predictive))

    def _predict(self, rows: Rows) -> _Predictive:
        model, family, (eta, mean, slope, weights) = self.model, self.family, self._fitted(rows)
        y, precision, kept = model.data["y"][..., rows], self._precision(rows), 1 - self.leverage[..., rows]
        judged, odds = ~self._fit_themselves[..., rows] & (weights > 0), self.leverage[..., rows] / kept
        moved = eta - odds * (y - mean) / slope
        expected, rate = self._mean(moved)
        inside = judged & (expected > family.mean_range[0]) & (expected < family.mean_range[1])
        if not inside.all():
            moved, expected, rate = np.where(inside, [moved, expected, rate], [eta, mean, slope])
        # An odd outcome raises its own row's weight in the fit, and must not be counted twice.
        odds = np.where(judged, odds * self._weights(expected, rate) * precision / weights, 0)
        pearson = np.where(judged, (y - mean) * np.sqrt(precision / family.variance(mean)), 0)
        if model.dispersion is not None:
            data = {name: column[rows] for name, column in model.data.items()}
            deviances = -2 * family.valid_kernel(data, eta, 0)[0] * precision
            left = np.maximum(1 - deviances / kept / self._deviance, _LEAST_DEVIANCE_LEFT)
            scale = self.theta[model.dispersion] ** model.dispersion_exponent
            precision = precision * self.df / (scale * left * self._observations)
        elif isinstance(family, DispersedFamily) and family.known_scale:
            precision, pearson = precision / family.known_scale, pearson / family.known_scale**0.5
        spread = np.sqrt(family.variance(expected) / precision * (1 + odds))
        return _Predictive(moved, expected, spread, precision, odds, judged & (spread > 0) & (self.df > 0), pearson)

    @quiet
    def at(self, rows: Rows) -> Predictions:
        found, y = self._predictive(rows), self.model.data["y"][..., rows]
        residuals = np.where(found.judged, (y - found.mean) / found.spread, 0)
        return Predictions(residuals, found.pearson, found.odds, y, found.mean)

    @quiet
    def loadings(self, rows: Rows) -> Array:
        weights = self._fitted(rows).weights * self._predictive(rows).judged
        return self.model.predictors[0].along(self.directions, rows) * np.sqrt(weights)[:, None]

    @quiet
    def alignments(self, gradient: Array) -> Array:
        along = np.einsum("...p,...pq->...q", gradient, self.directions)
        towards = np.einsum("...pq,...q->...p", self.directions, along / np.linalg.norm(along, axis=-1, keepdims=True))

        def squared_cosines(rows: slice) -> Array:
            found = self._fitted(rows).weights * self._along(towards, rows) ** 2 / self.leverage[..., rows]
            return np.where(np.isfinite(found), found, 0)

        return by_blocks(squared_cosines, self._shape)

    @quiet
    def tail(self, sizes: Array | float, rows: Rows) -> Array:
        found, (least, most) = self._predictive(rows), self.family.mean_range
        total = np.zeros(len(found.mean))
        for side in (-1, 1):
            within, beyond = (found.mean + side * sizes * found.spread * (1 + step) for step in (-_TIE, _TIE))
            some = np.flatnonzero(found.judged & (within > least) & (within < most))
            total[some] += self._one_side(found, within, some, side)
            if self.family.is_discrete:
                tied = some[np.floor((within * found.precision)[some]) != np.floor((beyond * found.precision)[some])]
                whole, strict = (self._one_side(found, ends, tied, side) for ends in (within, beyond))
                total[tied] += (1 - _TIED_SHARE) * (strict - whole)
        return np.clip(total, 0, 1)

    def _one_side(self, found: _Predictive, ends: Array, some: Array, side: int) -> Array:
        """Average the tail over the error of the mean: exactly, if its normal score is linear in the predictor."""
        tail = self.family.tail(ends[some], found.mean[some], found.precision[some], side)
        slight = (tail < _SLIGHT * tail.max(initial=0)) & (found.odds[some] + 1 / self.df < _WELL_KNOWN)
        some = some[~slight]
        predictor, precision, odds = found.predictor[some], found.precision[some], found.odds[some]
        error = np.sqrt(odds / (self._weights(*self._mean(predictor)) * precision))
        # The mean that is one standard error nearer to the end.
        near = self.family.link.mean(predictor + (side if self.family.link.increasing else -side) * error)[0]
        moved = self.family.tail(ends[some], near, precision, side)
        score, nearer = (special.ndtri(np.clip(each, _LEAST_TAIL, _MOST_TAIL)) for each in (tail[~slight], moved))
        # The change is unknown where the link leaves the family's range, or the tail underflows.
        known = np.isfinite(nearer) & (score > special.ndtri(_LEAST_TAIL))
        score /= np.sqrt(1 + np.where(known, (nearer - score) ** 2, odds))
        tail[~slight] = special.ndtr(score) if np.isinf(self.df) else special.stdtr(self.df, score)
        return tail


def _whitened(basis: Array, information: Array) -> Array:
    """Return combinations of `basis` that whiten the information, by a pivoted Cholesky factor of what it has."""
    if not information.any():
        return basis[:, :0]
    root, order, rank, _ = linalg.lapack.dpstrf(information, _NO_INFORMATION * information.diagonal().max())
    return linalg.blas.dtrsm(1.0, root[:rank, :rank], basis.take(order[:rank] - 1, axis=1).T, trans_a=1).T
