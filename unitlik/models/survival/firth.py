"""Firth's penalty for Cox's model: half the log determinant of the information (Heinze and Schemper 2001)."""

from functools import cached_property

import numpy as np

from unitlik.likelihood.base import Derivatives
from unitlik.likelihood.wrappers import Penalty
from unitlik.models.survival.cox import Cox
from unitlik.numerics.arrays import Array
from unitlik.numerics.differences import jacobian

_STEP = 1e-3  # standard errors
_MODERATE = 10.0  # in the linear predictor
_MOST_HESSIAN_PRODUCTS = 2e5


class CoxFirthPenalty(Penalty):
    likelihood: Cox

    @cached_property
    def _moves(self) -> Array:
        return self.likelihood.within @ self.likelihood.basis

    @property
    def start(self) -> Array:
        model = self.likelihood
        # The data's own maximum may be at infinity, where the penalty is not finite.
        return model.start if np.abs(model.within @ model.start).max() < _MODERATE else model.neutral

    def value(self, theta: Array) -> Array:
        information = -self.likelihood.derivatives(theta, self.likelihood.basis, 2).hessian
        sign, log_determinant = np.linalg.slogdet(np.nan_to_num(information))
        return np.where(sign > 0, log_determinant / 2, -np.inf)

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        def gradients(points: Array) -> Array:
            return np.array([self._gradient(point) for point in points]) @ basis

        size = basis.shape[1]
        hessian = np.zeros((len(theta), size, size) if order > 1 else 0)
        # In a large model the penalty's curvature is costly, and slight beside the data's.
        if order > 1 and self._moves.size * size <= _MOST_HESSIAN_PRODUCTS:
            hessian = np.array([jacobian(gradients, point, basis.T, _STEP) for point in theta])
            hessian = (hessian + hessian.swapaxes(1, 2)) / 2
        return Derivatives(self.value(theta), gradients(theta), hessian)

    def _gradient(self, theta: Array) -> Array:
        """With u the design whitened by the information, it is half the sum over steps of E[|u - ū|² (x - x̄)]."""
        model, sets, moves = self.likelihood, self.likelihood.sets, self._moves
        risk = model.relative_risks(theta)
        hazard = 1 / sets.at_risk(risk)
        expected, means = risk * sets.over_follow_up(hazard), sets.at_risk(risk * moves) * hazard
        sizes, axes = np.linalg.eigh(np.nan_to_num((moves * expected).T @ moves - means.T @ means))
        whitening = axes / np.sqrt(sizes)
        u, centres = moves @ whitening, means @ whitening
        squares = np.square(u).sum(axis=1, keepdims=True)
        # Each step's E|u|² - 2|ū|² multiplies its x̄, which is itself a sum over its risk set.
        of_step = sets.at_risk(risk * squares) * hazard - 2 * np.square(centres).sum(axis=1, keepdims=True)
        crossed = (u * sets.over_follow_up(hazard * centres)).sum(axis=1, keepdims=True)
        weights = expected * squares - risk * (2 * crossed + sets.over_follow_up(hazard * of_step))
        return weights[:, 0] @ model.within / 2
