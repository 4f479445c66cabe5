"""The restricted likelihood (REML) of a normal model whose mean is linear (Patterson and Thompson 1971).

Integrating out the coefficients adds -log|X'V⁻¹X| / 2 to the log-likelihood (Harville 1974), which is a penalty.
A model declares whether it has this form. One that cannot, such as a user's own function, is tested for it.
"""

import numpy as np
from scipy import linalg

from unitlik.focus.base import Focus, LinearFocus
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.base import Derivatives, Likelihood
from unitlik.likelihood.capabilities import HasRestrictedLikelihood, linear_parameters_of
from unitlik.likelihood.wrappers import Penalty
from unitlik.numerics.arrays import ALL, Array, Rows
from unitlik.numerics.differences import differentiate
from unitlik.numerics.tolerances import NEGLIGIBLE

# The rounding in a third difference, as a share of the values.
_DIFFERENCE_ROUNDING = 1e-13
# Residuals that differ by less than this share are the same.
_SAME_RESIDUALS = 1e-7


class RemlPenalty(Penalty):
    """Minus half the log determinant of the information along `directions`, (p, k).

    Adding it integrates those directions out exactly. The parameters outside the mask `linear` set the variances.
    """

    def __init__(self, likelihood: Likelihood, linear: Array, directions: Array) -> None:
        super().__init__(likelihood)
        self.linear, self.directions = linear, directions
        self._closed_form = likelihood.restriction if isinstance(likelihood, HasRestrictedLikelihood) else None
        self._variances = np.flatnonzero(~linear & (norms(likelihood.basis) > 0))
        self._steps = norms(likelihood.basis)[self._variances]

    def on(self, likelihood: Likelihood, rows: Rows = ALL) -> Penalty:
        return RemlPenalty(likelihood, self.linear, self.directions)

    def value(self, theta: Array) -> Array:
        return -np.linalg.slogdet(self._information(theta))[1] / 2

    def _information(self, theta: Array) -> Array:
        if self._closed_form:
            return -self.likelihood.derivatives(theta, self.directions, 2).hessian
        # Differences over whole steps are exact for a quadratic, and lose no digits.
        size, singles = self.directions.shape[1], self.directions.T
        first, second = np.triu_indices(size)
        moves = np.r_[np.zeros((1, len(self.linear))), singles, singles[first] + singles[second]]
        values = self.likelihood.loglik((theta[:, None] + moves).reshape(-1, theta.shape[1])).reshape(len(theta), -1)
        information = np.empty((len(theta), size, size))
        differences = values[:, 1 + first] + values[:, 1 + second] - values[:, :1] - values[:, 1 + size :]
        information[:, first, second] = information[:, second, first] = differences
        return information

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        return Derivatives.stack(self._derivatives_at(point, basis, order) for point in theta)

    def _derivatives_at(self, theta: Array, basis: Array, order: int) -> tuple[Array | float, Array, Array]:
        if self._closed_form:
            return self._closed_form(theta, self.directions, basis)
        # The penalty depends on the variances alone, so only they are differenced.
        own = np.eye(len(self.linear))[:, self._variances] * self._steps
        value, gradient, hessian = differentiate(self.value, theta, own, order, self.likelihood.bounds)
        along = basis[self._variances] / self._steps[:, None]
        return value, gradient @ along, along.T @ hessian @ along if order > 1 else hessian


def reml_penalty(likelihood: Likelihood, focus: Focus, theta: Array) -> RemlPenalty | None:
    """Return the penalty that integrates the linear nuisance parameters out, if the model has that form."""
    linear = linear_parameters_of(likelihood)
    if linear is None:
        linear = _quadratic_parameters(likelihood, theta)
        linear &= linear.any() and _rest_set_variances(likelihood, theta, linear)
    if not linear.any():
        return None
    on_linear = linear[focus.uses]
    if linear.all() or (on_linear.any() and not (on_linear.all() and isinstance(focus, LinearFocus))):
        return None
    basis, reach = likelihood.basis, norms(likelihood.basis)
    held = basis[~linear & (reach > 0)]
    if on_linear.any():
        held = np.r_[held, focus.gradient(theta[None]) @ basis]
    directions = basis @ linalg.null_space(held / norms(held)[:, None]) * linear[:, None]
    return RemlPenalty(likelihood, linear, directions) if directions.size else None


def _quadratic_parameters(likelihood: Likelihood, theta: Array) -> Array:
    """Return a mask of parameters in which the log-likelihood is quadratic, each alone and all together."""
    unbounded = np.isinf(likelihood.bounds).all(axis=0)
    steps = norms(likelihood.basis) * unbounded

    def is_quadratic(moves: Array) -> Array:
        points = theta + np.multiply.outer([-3.0, -1.0, 1.0, 3.0, 5.0], moves)
        values = likelihood.loglik(points.reshape(-1, len(theta))).reshape(5, -1)
        second, third = np.abs(np.diff(values, 2, axis=0)[0]), np.abs(np.diff(values, 3, axis=0)).max(axis=0)
        return third < NEGLIGIBLE * second + _DIFFERENCE_ROUNDING * np.abs(values).max(axis=0)

    linear = is_quadratic(np.diag(steps)) & unbounded
    return linear & is_quadratic(_generic_move(steps * linear)[None])


def _generic_move(steps: Array) -> Array:
    """Return a move of all these parameters, in proportions that no model is likely to single out."""
    return steps * np.cos(np.arange(len(steps)) + 0.3)


def _rest_set_variances(likelihood: Likelihood, theta: Array, linear: Array) -> bool:
    """Return whether the other parameters leave each term's residual, its slope over its curvature, as it is."""
    steps = norms(likelihood.basis)
    move, differences = _generic_move(steps * linear), []
    for point in (theta, np.clip(theta + 0.3 * np.abs(_generic_move(steps * ~linear)), *likelihood.bounds)):
        down, middle, up = likelihood.terms(np.array([point - move, point, point + move]))
        differences.append((up - down, up + down - 2 * middle))
    (slope, curvature), (other_slope, other_curvature) = differences
    change = np.abs(slope * other_curvature - other_slope * curvature).sum()
    return bool(change < _SAME_RESIDUALS * np.abs(slope * other_curvature).sum())
