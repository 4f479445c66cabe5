"""The ends of intervals, found together with the other parameters (Venzon and Moolgavkar 1988).

At an end, the gradient g is a multiple λ of the focus's gradient a, and the log-likelihood is at its target. With
inverse information C, each step is C (g - λa), and λ puts the quadratic model on the target. From Wald's ends that
takes about three Hessians, so it suits a small model, whose time goes on the number of passes and not on their length.
"""

import numpy as np

from unitlik.inference.solver.geometry import in_bounds, norms
from unitlik.inference.solver.trust_region import Maximum
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array

# The error that a step leaves is below its square, in standard errors.
_LAST_STEP = 3e-5
_MOST_STEPS = 6


def direct_ends(likelihood: Likelihood, mode: Maximum, weights: Array, roots: Array) -> Array:
    """Return how far each `weights @ theta` moves before the signed likelihood root is at its value in `roots`.

    A distance is NaN unless Hessians are cheap, the maxima are unique and the steps converge.
    """
    found = np.full(len(roots), np.nan)
    if not (likelihood.concave and likelihood.hints.cheap_hessian and likelihood.hints.smooth) or mode.flat.size:
        return found
    basis, which = likelihood.basis @ mode.spread, np.arange(len(roots))
    normals = weights @ basis
    moves = normals * (roots / norms(normals))[:, None]
    for _ in range(_MOST_STEPS):
        theta = mode.theta + moves @ basis.T
        if not in_bounds(likelihood, theta).all():
            break
        value, gradient, hessian = likelihood.derivatives(theta, basis, 2)
        sides = np.stack([gradient, normals], axis=2)
        try:
            solved = np.linalg.solve(-hessian, sides)
        except np.linalg.LinAlgError:
            break
        gain, variance = (sides * solved).sum(axis=1).T
        multiplier = np.copysign(np.sqrt((2 * (value - mode.loglik) + roots**2 + gain) / variance), -roots)
        steps = solved[..., 0] - multiplier[:, None] * solved[..., 1]
        moves, lengths = moves + steps, norms(steps)
        found[which] = np.where(lengths < _LAST_STEP, (moves * normals).sum(axis=1), np.nan)
        # A longer step than the interval's own half-width is no refinement.
        if not (going := (lengths >= _LAST_STEP) & (lengths < np.abs(roots))).any():
            break
        which, moves, normals, roots = which[going], moves[going], normals[going], roots[going]
    return found
