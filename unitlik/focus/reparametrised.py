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
        self.uses = np.union1d(whole.uses, nonlinear)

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

    def curvatures(self, theta: Array, t: Array, basis: Array, steps: Array) -> Array:
        whole = self.whole
        steps = np.linalg.norm(self.likelihood.whole.basis, axis=1) * np.fmin.reduce(self.transform.step_factors(theta))

        def of_level(natural: Array, directions: Array, _: int) -> Derivatives:
            flat = np.zeros((len(t), *[directions.shape[1]] * 2))
            hessians = flat if whole.flat_levels else whole.curvatures(natural, t, directions, steps)
            residual, gradient, _rate = whole.level(natural, t)  # last, since a focus may keep it from its curvatures
            return Derivatives(residual, gradient @ directions, hessians)

        return self.likelihood.carried(of_level, theta, basis, 2).hessian


def reparametrised(focus: Focus, likelihood: Reparametrised, nonlinear: Array) -> Focus:
    """Return the focus in a likelihood's new coordinates. One that reads none of the `nonlinear` is as it was."""
    is_changed = not set(nonlinear.tolist()).isdisjoint(focus.uses.tolist())
    return ReparametrisedFocus(focus, likelihood, nonlinear) if is_changed else focus
