"""A focus in the coordinates of a reparametrised likelihood."""

import numpy as np

from unitlik.focus.base import Focus, Level
from unitlik.likelihood.base import Derivatives
from unitlik.likelihood.wrappers import Reparametrised
from unitlik.numerics.arrays import Array


class ReparametrisedFocus(Focus):
    """The focus `whole`, of the natural parameters. `nonlinear` are those that the transform does not leave alone."""

    def __init__(self, whole: Focus, likelihood: Reparametrised, nonlinear: Array) -> None:
        self.whole, self.likelihood, self.transform = whole, likelihood, likelihood.transform
        self.label, self.axis, self.limits = whole.label, whole.axis, whole.limits
        self.may_branch, self.connected_levels = whole.may_branch, whole.connected_levels
        untouched = set(nonlinear.tolist()).isdisjoint(whole.uses.tolist())
        self.uses = whole.uses if untouched else np.union1d(whole.uses, nonlinear)
        self.flat_levels = whole.flat_levels and untouched

    def _natural(self, theta: Array) -> tuple[Array, Array]:
        return self.likelihood.evaluable(self.transform.natural(theta))

    def position(self, theta: Array) -> Array:
        natural, missing = self._natural(theta)
        return np.where(missing, np.nan, self.whole.position(natural))

    def gradient(self, theta: Array) -> Array:
        return self.transform.pull_back(theta, self.whole.gradient(self._natural(theta)[0]))

    def level(self, theta: Array, t: Array) -> Level:
        natural, missing = self._natural(theta)
        residual, gradient, rate = self.whole.level(natural, t)
        return Level(np.where(missing, np.nan, residual), self.transform.pull_back(theta, gradient), rate)

    def curvature(self, theta: Array, t: float, basis: Array, steps: Array) -> Array:
        (expansion,) = self.transform.expand(theta[None], basis, 2)
        natural, directions = self.likelihood.evaluable(expansion.theta)[0], expansion.directions
        residual, gradient, _ = self.whole.level(natural, np.array([t]))
        hessian = np.zeros((directions.shape[1],) * 2)
        if not self.whole.flat_levels:
            steps = np.linalg.norm(self.likelihood.whole.basis, axis=1) * self.transform.step_factors(theta)
            hessian = self.whole.curvature(natural[0], t, directions, steps)
        return expansion.chain(Derivatives(residual, gradient @ directions, hessian[None]), basis.shape[1]).hessian[0]
