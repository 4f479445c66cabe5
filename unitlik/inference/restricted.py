"""The restricted (REML) likelihood of any normal model whose mean is linear in some parameters."""

import numpy as np
from scipy import linalg

from unitlik.focus.base import Focus, LinearFocus
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.base import Derivatives, Likelihood
from unitlik.likelihood.wrappers import Penalty
from unitlik.models.mixed import Mixed
from unitlik.numerics.arrays import ALL, Array, Rows
from unitlik.numerics.differences import differentiate


class RemlPenalty(Penalty):
    """Minus half the log determinant of the information along `directions`, (p, k).

    Adding it integrates those directions out exactly. The parameters outside `linear` set the variances.
    """

    def __init__(self, likelihood: Likelihood, linear: Array, directions: Array) -> None:
        super().__init__(likelihood)
        self.linear, self.directions = linear, directions
        self._variances = np.flatnonzero(~linear & (norms(likelihood.basis) > 0))
        self._steps = norms(likelihood.basis)[self._variances]

    def on(self, likelihood: Likelihood, rows: Rows = ALL) -> Penalty:
        return RemlPenalty(likelihood, self.linear, self.directions)

    def value(self, theta: Array) -> Array:
        return -np.linalg.slogdet(self._information(theta))[1] / 2

    def _information(self, theta: Array) -> Array:
        if isinstance(self.likelihood, Mixed):
            return -self.likelihood.derivatives(theta, self.directions, 2).hessian
        # Differences over whole steps are exact for a quadratic, and lose no digits.
        size = self.directions.shape[1]
        first, second = np.triu_indices(size)
        moves = np.r_[
            np.zeros((1, len(self.linear))), self.directions.T, (self.directions.T[first] + self.directions.T[second])
        ]
        values = self.likelihood.loglik((theta[:, None] + moves).reshape(-1, theta.shape[1])).reshape(len(theta), -1)
        information = np.empty((len(theta), size, size))
        bends = values[:, 1 + first] + values[:, 1 + second] - values[:, :1] - values[:, 1 + size :]
        information[:, first, second] = information[:, second, first] = bends
        return information

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        return Derivatives.stack(self._derivatives_at(point, basis, order) for point in theta)

    def _derivatives_at(self, theta: Array, basis: Array, order: int) -> tuple[Array | float, Array, Array]:
        if isinstance(self.likelihood, Mixed):
            return self.likelihood.restriction(theta, self.directions, basis)
        own = np.eye(len(self.linear))[:, self._variances] * self._steps
        value, gradient, hessian = differentiate(self.value, theta, own, order, self.likelihood.bounds)
        along = basis[self._variances] / self._steps[:, None]
        return value, gradient @ along, along.T @ hessian @ along if order > 1 else hessian


def reml_penalty(likelihood: Likelihood, focus: Focus, theta: Array) -> RemlPenalty | None:
    """Return the penalty that integrates the linear nuisance parameters out, if the model has that form."""
    linear = _linear_parameters(likelihood, theta)
    on_linear = linear[focus.uses]
    if linear.all() or (on_linear.any() and not (on_linear.all() and isinstance(focus, LinearFocus))):
        return None
    basis, reach = likelihood.basis, norms(likelihood.basis)
    held = basis[~linear & (reach > 0)]
    if on_linear.any():
        held = np.r_[held, focus.gradient(theta[None]) @ basis]
    directions = basis @ linalg.null_space(held / norms(held)[:, None]) * linear[:, None]
    if not directions.size or not (isinstance(likelihood, Mixed) or _rest_set_variances(likelihood, theta, linear)):
        return None
    return RemlPenalty(likelihood, linear, directions)


def _linear_parameters(likelihood: Likelihood, theta: Array) -> Array:
    """Return a mask of parameters in which the log-likelihood is quadratic, each alone and all together."""
    steps = norms(likelihood.basis) * np.isinf(likelihood.bounds).all(axis=0)

    def is_quadratic(moves: Array) -> Array:
        points = theta + np.multiply.outer([-3.0, -1.0, 1.0, 3.0, 5.0], moves)
        values = likelihood.loglik(points.reshape(-1, len(theta))).reshape(5, -1)
        third = np.abs(np.diff(values, 3, axis=0)).max(axis=0)
        return third < 1e-9 * np.abs(np.diff(values, 2, axis=0)[0]) + 1e-13 * np.abs(values).max(axis=0)

    linear = is_quadratic(np.diag(steps))
    linear &= np.isinf(likelihood.bounds).all(axis=0)
    return linear & is_quadratic(_mixture(steps * linear)[None])


def _mixture(steps: Array) -> Array:
    return steps * np.cos(np.arange(len(steps)) + 0.3)


def _rest_set_variances(likelihood: Likelihood, theta: Array, linear: Array) -> bool:
    """Return whether the other parameters leave each term's residual as it is."""
    steps = norms(likelihood.basis)
    move, residuals = _mixture(steps * linear), []
    for point in (theta, np.clip(theta + 0.3 * np.abs(_mixture(steps * ~linear)), *likelihood.bounds)):
        down, middle, up = likelihood.terms(np.array([point - move, point, point + move]))
        residuals.append((up - down, up + down - 2 * middle))
    (slope, bend), (other_slope, other_bend) = residuals
    return bool(np.abs(slope * other_bend - other_slope * bend).sum() < 1e-7 * np.abs(slope * other_bend).sum())
