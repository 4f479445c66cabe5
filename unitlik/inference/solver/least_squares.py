"""The profile of a linear focus in a normal linear model, which needs no search.

The coefficients move along a straight line, and the variance is the mean of the squared residuals.
"""

from dataclasses import replace

import numpy as np

from unitlik.focus.base import Focus, LinearFocus
from unitlik.inference.solver.trust_region import Maximum
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import LinearModel, has
from unitlik.numerics.arrays import Array


def is_least_squares(likelihood: Likelihood, focus: Focus) -> bool:
    """Return whether the focus is linear in the coefficients of a normal linear model."""
    linear = isinstance(focus, LinearFocus) and likelihood.structure.dispersion not in focus.uses
    return linear and has(likelihood, LinearModel)


class LeastSquaresPath:
    """The constrained maxima, from the free one."""

    def __init__(self, likelihood: Likelihood, focus: Focus, mode: Maximum) -> None:
        self.likelihood, self.focus, self.mode = likelihood, focus, mode
        weights, self.sigma = focus.gradient(mode.theta[None])[0], likelihood.structure.dispersion
        self.tangent = likelihood.basis @ (mode.spread @ (weights @ likelihood.basis @ mode.spread))
        if self.sigma is not None:
            self.tangent[self.sigma] = 0
        self.tangent /= weights @ self.tangent

    def solve(self, t: Array) -> dict[float, Maximum]:
        likelihood, centre = self.likelihood, self.mode.theta
        theta = centre + np.outer(t - self.focus.position(centre[None]), self.tangent)
        if self.sigma is not None:
            # The score in log σ is the sum of the squared standardised residuals, less their number.
            relative = centre * (np.arange(len(centre)) == self.sigma)
            score = likelihood.derivatives(theta, relative[:, None], 1).gradient[:, 0]
            theta[:, self.sigma] *= np.sqrt(1 + score / likelihood.counts.sum())
        values, slopes, _ = likelihood.derivatives(theta, self.tangent[:, None], 1)
        return {
            t[row]: replace(self.mode, theta=theta[row], loglik=values[row], t=t[row], slope=slopes[row, 0])
            for row in np.flatnonzero(np.isfinite(values))
        }
