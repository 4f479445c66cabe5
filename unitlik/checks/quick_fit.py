"""The maximum of a simulated data set's likelihood, by the Newton-Raphson method with no line search.

A replicate starts beside its maximum, so a few steps cost a fraction of the general solver, which takes over whenever
a step fails. The first steps reuse the real fit's Hessian (the chord method). `numerics.batched_newton` is for many
problems in a few parameters each: on one problem at a time it makes a calibration up to three times slower.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from unitlik.inference.solver.geometry import in_bounds
from unitlik.inference.solver.modes import find_modes
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import LinearModel
from unitlik.numerics.arrays import Array, quiet

# The last Newton decrement, in squared standard errors, may be this times the squared number of terms, within limits.
_DECREMENT_PER_SQUARED_TERM = 1e-8
_LEAST_DECREMENT, _MOST_DECREMENT = 1e-5, 1e-2
# Chord steps end at this decrement, or at 30 times the last one if that is more.
_CHORD_DECREMENT = 0.03


class Maximum(NamedTuple):
    theta: Array
    loglik: float
    spread: Array
    """(p, r): directions that whiten the information."""


class SharedDesign(NamedTuple):
    """What simulated data sets can take from the real fit, where they differ from it only in their responses."""

    basis: Array
    spread: Array


@quiet
def maximum(likelihood: Likelihood, design: SharedDesign | None = None, steps: int = 8) -> Maximum:
    """Return a replicate's maximum, to a thousandth of a standard error."""
    if likelihood.concave:
        basis, theta, last = likelihood.basis if design is None else design.basis, likelihood.start, -np.inf
        # With more data, a Newton step from further away lands as close.
        close = min(max(_DECREMENT_PER_SQUARED_TERM * likelihood.n_terms**2, _LEAST_DECREMENT), _MOST_DECREMENT)
        bounded = is_bounded(likelihood)
        if isinstance(likelihood, LinearModel):
            theta = likelihood.least_squares_estimate()
        elif design is not None and not bounded:
            theta = _chord_steps(likelihood, design.spread, max(30 * close, _CHORD_DECREMENT))
        for _ in range(steps):
            value, gradient, hessian = likelihood.derivatives(theta[None], basis, 2)
            root, failed = linalg.lapack.dpotrf(-hessian[0], clean=True)
            if failed or not value[0] > last:
                break
            inverse = linalg.lapack.dtrtri(root)[0]
            spread, score = basis @ inverse, gradient[0] @ inverse
            theta, last = theta + spread @ score, value[0]
            if bounded and not in_bounds(likelihood, theta):
                break
            if score @ score < close:
                return Maximum(theta, last + score @ score / 2, spread)
    mode = find_modes(likelihood)[0]
    return Maximum(mode.theta, mode.loglik, likelihood.basis @ mode.spread)


def is_bounded(likelihood: Likelihood) -> bool:
    return any(each.lower > -np.inf or each.upper < np.inf for each in likelihood.parameters)


def _chord_steps(likelihood: Likelihood, spread: Array, near: float) -> Array:
    """Go most of the way from the start with the real fit's curvature, which spares two Hessians."""
    theta = likelihood.start
    for _ in range(3):
        score = likelihood.derivatives(theta[None], spread, 1).gradient[0]
        if not score @ score < 20 + 3 * len(score):
            break
        theta = theta + spread @ score
        if score @ score < near:
            break
    return theta
