"""The statistic that calibration compares: each unit's conflict, along a path that costs no further fit.

The path is the profile's tangent at the estimate, with a free dispersion growing as it does in a linear
model. For linear models that is the profile itself. Real and simulated data go through the same function,
so the comparison is fair whatever the model.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from unitlik.arrays import Array, quiet
from unitlik.checks.unit_table import FEW_UNITS
from unitlik.focus.base import Focus
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.glm import LeastSquares
from unitlik.likelihood.units import Units
from unitlik.marginal.curve import Curve, unit_blocks
from unitlik.marginal.geometry import in_bounds, norms
from unitlik.marginal.modes import find_modes

# Standard errors from the estimate. They cover the ranges that the table of units searches.
_NEAR = np.outer([-1, 1], [1.0, 3.0]).ravel()
_FAR = np.outer([-1, 1], np.geomspace(0.25, 64, 17)).ravel()


class Maximum(NamedTuple):
    theta: Array
    loglik: float
    spread: Array
    """(p, r): directions that whiten the information."""


@quiet
def maximum(likelihood: Likelihood, basis: Array | None = None, steps: int = 8) -> Maximum:
    """Return a replicate's maximum, to a thousandth of a standard error.

    Simulated data start beside their maximum, where a few plain Newton steps along a known `basis` cost
    a third of the general solver. Whatever is not that easy goes to the general solver.
    """
    if likelihood.concave:
        if isinstance(likelihood, LeastSquares):
            likelihood = likelihood.with_best_dispersion()
        basis = likelihood.basis if basis is None else basis
        theta, last = likelihood.start, -np.inf
        for _ in range(steps):
            value, gradient, hessian = likelihood.derivatives(theta[None], basis, 2)
            root, failed = linalg.lapack.dpotrf(-hessian[0], clean=True)
            if failed or not value[0] > last:
                break
            inverse = linalg.lapack.dtrtri(root)[0]
            spread, score = basis @ inverse, gradient[0] @ inverse
            theta, last = theta + spread @ score, value[0]
            if not in_bounds(likelihood, theta):
                break
            if score @ score < 1e-5:
                return Maximum(theta, last + score @ score / 2, spread)
    mode = find_modes(likelihood)[0]
    return Maximum(mode.theta, mode.loglik, likelihood.basis @ mode.spread)


class Tangent(Curve):
    """The likelihood along the profile's tangent. Its positions are standard errors from the estimate."""

    method, peak, anchor, step = "tangent", 0.0, 0.0, 1.0

    def __init__(self, likelihood: Likelihood, focus: Focus, top: Maximum, basis: Array) -> None:
        self.likelihood, self.focus, self.peak_theta, self.top = likelihood, focus, top.theta, top.loglik
        gradient = focus.gradient(top.theta[None])[0]
        spread = top.spread
        # An estimate at infinity or on a boundary has no standard error to go by.
        if not 1e-6 < norms(gradient @ spread) / norms(gradient @ basis) < 100:
            spread = basis
        self.direction = spread @ (gradient @ spread) / norms(gradient @ spread)

    def path(self, t: Array) -> Array:
        likelihood, peak = self.likelihood, self.peak_theta
        theta = peak + t[:, None] * self.direction
        for place, parameter in enumerate(likelihood.parameters):
            if parameter.is_scale and peak[place] > 0:
                theta[:, place] = peak[place] * np.exp(np.clip(t * self.direction[place] / peak[place], -30, 30))
        scale = likelihood.dispersion
        if scale is not None and scale not in self.focus.uses:
            theta[:, scale] *= (1 + t * t / likelihood.counts.sum()) ** (1 / likelihood.dispersion_exponent)
        return np.clip(theta, *likelihood.bounds)

    def pooled(self, t: Array) -> Array:
        return self.likelihood.loglik(self.path(t)) - self.top


@quiet
def conflicts(likelihood: Likelihood, focus: Focus, units: Units, basis: Array | None = None) -> Array:
    """Fit the likelihood, and return how far each unit's curve rises above its height at the estimate."""
    basis = likelihood.basis if basis is None else basis
    curve = Tangent(likelihood, focus, maximum(likelihood, basis), basis)
    if not np.isfinite(curve.direction).all():
        raise ValueError(f"The focus {focus.label!r} has no gradient at the estimates.")
    heights = np.empty(len(units))
    for which, values in unit_blocks(curve, units, _FAR if len(units) <= FEW_UNITS else _NEAR):
        heights[which] = values.max(axis=0, initial=0)
    return heights
