"""The fast solver: Newton's method at many positions of the focus at once, with one pass over the rows each step.

With gradient g, inverse information C, and a level with normal a and residual r, the step is C (g - λa), where the
Lagrange multiplier is λ = (a'Cg + r) / a'Ca (sequential quadratic programming; Nocedal and Wright 2006). C is kept from
a known maximum while convergence is fast (the chord method). There is no line search: a position at which the value
falls, or the curvature has the wrong sign, is left to `TrustRegion`.
"""

from dataclasses import replace

import numpy as np

from unitlik.focus.base import Focus
from unitlik.inference.solver.geometry import ON_LEVEL, in_bounds, norms, project
from unitlik.inference.solver.trust_region import FLAT, Maximum
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import ROUNDING

# Errors in the path, in standard errors, and in the pooled curve alone, which is second-order in the path's.
_PRECISE = 5e-9
_ROUGH = 3e-8
# Along a direction that runs to infinity, a gradient below this is rounding and is not followed.
_GRADIENT_ROUNDING = 1e-11
# The least curvature, in natural units, that any direction is taken to have.
_RIDGE = 1e-13
# With a fresh Hessian, a Newton decrement below this leaves a negligible error after its step.
_CONVERGED_DECREMENT = 2e-10
# A fall in the log-likelihood of more than this means that the iteration diverges.
_DIVERGING = 1e-6
# The steps also close in on a curved level, so a start need only be this many natural lengths from it.
_NEAR_LEVEL = 0.05
# A curvature below this share of the largest counts as none.
_SINGULAR = 1e-10
_MAX_STEPS = 16
_MAX_ELEMENTS = 2**24


def solve_batch(
    likelihood: Likelihood, focus: Focus, t: Array, starts: Array, near: Maximum, precise: bool, last_gain: float = 0.0
) -> dict[float, Maximum]:
    """Return the constrained maxima at those positions where plain Newton steps find them.

    Where the path need not be `precise`, a step that gains less than `last_gain` is trusted with no further pass.
    """
    size = max(2, min(256, _MAX_ELEMENTS // len(near.frame) ** 2))
    solved: dict[float, Maximum] = {}
    for first in range(0, len(t), size):
        chunk = slice(first, first + size)
        solved |= _solve(likelihood, focus, t[chunk], starts[chunk], near, precise, last_gain)
    return solved


def _solve(
    likelihood: Likelihood, focus: Focus, t: Array, theta: Array, near: Maximum, precise: bool, last_gain: float
) -> dict[float, Maximum]:
    natural = likelihood.basis
    lengths = norms(near.frame.T)
    shrink = 1 / np.sqrt(1 + _RIDGE * lengths**2)
    basis, lengths = natural @ near.frame * shrink, lengths * shrink
    rounding = np.where(lengths > FLAT, _GRADIENT_ROUNDING * lengths, 0)
    solved = {}
    theta, active = project(focus, theta, t, basis, natural, tolerance=ON_LEVEL if focus.flat_levels else _NEAR_LEVEL)
    last_step, last_value = np.full(len(t), np.nan), np.full(len(t), -np.inf)
    inverse: Array | None = None
    fresh_hessian = likelihood.hints.cheap_hessian
    for _ in range(_MAX_STEPS):
        active &= in_bounds(likelihood, theta)
        if not active.all():
            t, theta, last_step, last_value = t[active], theta[active], last_step[active], last_value[active]
            inverse = None if inverse is None else inverse[active]
        if not len(t):
            break
        value, gradient, hessian = likelihood.derivatives(theta, basis, 2 if fresh_hessian else 1)
        if rounding[0]:
            gradient = np.where(np.abs(gradient) < rounding, 0, gradient)
        level = focus.level(theta, t)
        normal = level.gradient @ basis
        active = np.isfinite(value + gradient.sum(axis=1))
        if fresh_hessian:
            for row in np.flatnonzero(active) if not focus.flat_levels else ():
                multiplier = gradient[row] @ normal[row] / (normal[row] @ normal[row])
                hessian[row] -= multiplier * focus.curvature(theta[row], t[row], basis, norms(natural))
            inverse, definite = _inverse_on_level(np.diag(_RIDGE * lengths**2) - hessian, normal)
            active &= definite
        free_step, across = (
            (gradient, normal) if inverse is None else (_apply(inverse, gradient), _apply(inverse, normal))
        )
        multiplier = ((normal * free_step).sum(axis=1) + level.residual) / (normal * across).sum(axis=1)
        step = free_step - multiplier[:, None] * across
        decrement = np.abs((step * (gradient - multiplier[:, None] * normal)).sum(axis=1))
        # A step leaves a curved level a little, and the next one returns to it. This is the value back on it.
        value = value - multiplier * level.residual
        active &= value > last_value - _DIVERGING - ROUNDING * np.abs(value)
        length, loglik = np.sqrt(decrement), value + decrement / 2
        theta = theta + step @ basis.T

        # The chord method converges linearly, so the ratio of the last two steps tells what is left.
        rate = np.fmin(length / last_step, 1.0)
        exact = (
            decrement < _CONVERGED_DECREMENT
            if fresh_hessian
            else np.where(rate < 0.5, length * rate, length) < _PRECISE
        )
        rough = exact | ((decrement * rate < (_ROUGH / 10 if fresh_hessian else _ROUGH)) & (rate < 0.2))
        rough |= (decrement < 2 * last_gain) & (np.isnan(last_step) | (rate < 0.2))
        done = active & (exact if precise else rough) & in_bounds(likelihood, theta)
        slope = multiplier * level.rate
        for row in np.flatnonzero(done):
            found = {"theta": theta[row], "loglik": loglik[row], "t": t[row], "slope": slope[row]}
            solved[t[row]] = replace(near, precise=bool(exact[row]), **found)
        active &= ~done
        slow = (length > 0.2 * last_step) & active
        fresh_hessian = likelihood.hints.cheap_hessian or (not fresh_hessian and bool(slow.any()))
        last_step, last_value = length, value
    return solved


def _apply(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[:, :, None])[:, :, 0]


def _inverse_on_level(information: Array, normal: Array) -> tuple[Array, Array]:
    """Invert each curvature within its level of the focus, and say where it is that of a maximum."""
    unit = normal / norms(normal)[:, None]
    across = _apply(information, unit)
    # Curvature across the level changes no constrained step, so enough is added to rule out a false saddle.
    extra = 1 + 100 * norms(across)
    information = information + extra[:, None, None] * unit[:, :, None] * unit[:, None, :]
    finite = np.isfinite(information.sum(axis=(1, 2)))
    information[~finite] = np.eye(normal.shape[1])
    curvatures, axes = np.linalg.eigh(information)
    inverse = (axes / curvatures[:, None, :]) @ axes.transpose(0, 2, 1)
    return inverse, finite & (curvatures[:, 0] > _SINGULAR * curvatures[:, -1])
