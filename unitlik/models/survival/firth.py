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
_EVENTS_PER_PARAMETER_FOR_RESTARTS = 5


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

    def starts(self) -> Array:
        """The penalty is not concave, so with few events a second maximum may lie towards the data's own."""
        model = self.likelihood
        if model.effective_observations() > _EVENTS_PER_PARAMETER_FOR_RESTARTS * model.basis.shape[1]:
            return super().starts()
        reach = max(np.abs(model.within @ model.start).max() / _MODERATE, 1)
        return np.array([model.neutral, model.start / reach])

    def value(self, theta: Array) -> Array:
        information = -self.likelihood.derivatives(theta, self.likelihood.basis, 2).hessian
        sign, log_determinant = np.linalg.slogdet(np.nan_to_num(information))
        return np.where(sign > 0, log_determinant / 2, -np.inf)

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        def gradients(points: Array) -> Array:
            parts = self.likelihood.batches(len(points), self._moves.shape[1])
            return np.concatenate([self._gradients(points[some]) for some in parts]) @ basis

        size = basis.shape[1]
        hessian = np.zeros((len(theta), size, size) if order > 1 else 0)
        # In a large model the penalty's curvature is costly, and slight beside the data's.
        if order > 1 and self._moves.size * size <= _MOST_HESSIAN_PRODUCTS:

            def moved(steps: Array) -> Array:
                return gradients((theta + steps[:, None]).reshape(-1, theta.shape[1])).reshape(len(steps), -1, size)

            hessian = jacobian(moved, np.zeros(theta.shape[1]), basis.T, _STEP).swapaxes(0, 1)
            hessian = (hessian + hessian.swapaxes(1, 2)) / 2
        return Derivatives(self.value(theta), gradients(theta), hessian)

    def _gradients(self, theta: Array) -> Array:
        """With u the design whitened by the information, it is half the sum over steps of E[|u - ū|² (x - x̄)]."""
        model, sets, moves = self.likelihood, self.likelihood.sets, self._moves
        information = -model.derivatives(theta, model.basis, 2).hessian
        sizes, axes = np.linalg.eigh(np.nan_to_num(information))
        u = (moves @ (axes / np.sqrt(sizes)[:, None])).swapaxes(0, 1)
        risk = model.risks(model.within @ theta.T)[1]
        hazard, squares = 1 / sets.at_risk(risk), np.square(u).sum(axis=2)
        centres = sets.at_risk(risk[..., None] * u) * hazard[..., None]
        # Each step's E|u|² - 2|ū|² multiplies its x̄, which is itself a sum over its risk set.
        of_step = sets.at_risk(risk * squares) * hazard - 2 * np.square(centres).sum(axis=2)
        crossed = (u * sets.over_follow_up(hazard[..., None] * centres)).sum(axis=2)
        weights = sets.over_follow_up(hazard) * squares - 2 * crossed - sets.over_follow_up(hazard * of_step)
        return (risk * weights).astype(float).T @ model.within / 2
