"""The fast path: many positions of the focus at once, from good starts, with one pass over the rows each step.

It reuses the curvature at a known point until that stops paying, and gives up on any position that
is not plain sailing. Those go to `TrustRegion`.
"""

from dataclasses import replace

import numpy as np

from unitlik.focus.base import Focus
from unitlik.inference.solver.geometry import in_bounds, norms, project
from unitlik.inference.solver.trust_region import FLAT, Maximum
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array

# Errors in the path, in standard errors, and in the pooled curve alone, which is second-order in the path's.
_PRECISE = 5e-9
_ROUGH = 3e-8
# Along a direction that runs to infinity, a gradient below this is rounding and is not followed.
_SPENT = 1e-11
_RIDGE = 1e-13
_MAX_ELEMENTS = 2**24


def solve_batch(
    likelihood: Likelihood, focus: Focus, t: Array, starts: Array, near: Maximum, precise: bool
) -> dict[float, Maximum]:
    """Return the constrained maxima at those positions where plain Newton steps find them."""
    size = max(2, min(256, _MAX_ELEMENTS // len(near.frame) ** 2))
    solved: dict[float, Maximum] = {}
    for first in range(0, len(t), size):
        chunk = slice(first, first + size)
        solved |= _solve(likelihood, focus, t[chunk], starts[chunk], near, precise)
    return solved


def _solve(
    likelihood: Likelihood, focus: Focus, t: Array, theta: Array, near: Maximum, precise: bool
) -> dict[float, Maximum]:
    natural = likelihood.basis
    lengths = norms(near.frame.T)
    shrink = 1 / np.sqrt(1 + _RIDGE * lengths**2)
    basis, lengths = natural @ near.frame * shrink, lengths * shrink
    spent = np.where(lengths > FLAT, _SPENT * lengths, 0)
    solved = {}
    # The steps below also close in on a curved level, so a start need only be near it.
    theta, going = project(focus, theta, t, basis, natural, tolerance=1e-11 if focus.flat_levels else 0.05)
    last_step, last_value = np.full(len(t), np.nan), np.full(len(t), -np.inf)
    inverse: Array | None = None
    renew = likelihood.hints.cheap_hessian
    for _ in range(16):
        going &= in_bounds(likelihood, theta)
        if not going.all():
            t, theta, last_step, last_value = t[going], theta[going], last_step[going], last_value[going]
            inverse = None if inverse is None else inverse[going]
        if not len(t):
            break
        value, gradient, hessian = likelihood.derivatives(theta, basis, 2 if renew else 1)
        if spent[0]:
            gradient = np.where(np.abs(gradient) < spent, 0, gradient)
        level = focus.level(theta, t)
        normal = level.gradient @ basis
        going = np.isfinite(value + gradient.sum(axis=1))
        if renew:
            for row in np.flatnonzero(going) if not focus.flat_levels else ():
                multiplier = gradient[row] @ normal[row] / (normal[row] @ normal[row])
                hessian[row] -= multiplier * focus.curvature(theta[row], t[row], basis, norms(natural))
            inverse, definite = _inverse_on_level(np.diag(_RIDGE * lengths**2) - hessian, normal)
            going &= definite
        up, across = (gradient, normal) if inverse is None else (_apply(inverse, gradient), _apply(inverse, normal))
        multiplier = ((normal * up).sum(axis=1) + level.residual) / (normal * across).sum(axis=1)
        step = up - multiplier[:, None] * across
        decrement = np.abs((step * (gradient - multiplier[:, None] * normal)).sum(axis=1))
        # A step leaves a curved level a little, and the next one returns to it. This is the value back on it.
        value = value - multiplier * level.residual
        going &= value > last_value - 1e-6 - 1e-12 * np.abs(value)
        length, loglik = np.sqrt(decrement), value + decrement / 2
        theta = theta + step @ basis.T

        rate = np.fmin(length / last_step, 1.0)
        exact = decrement < 2e-10 if renew else np.where(rate < 0.5, length * rate, length) < _PRECISE
        rough = exact | ((decrement * rate < (_ROUGH / 10 if renew else _ROUGH)) & (rate < 0.2))
        done = going & (exact if precise else rough) & in_bounds(likelihood, theta)
        slope = multiplier * level.rate
        for row in np.flatnonzero(done):
            found = {"theta": theta[row], "loglik": loglik[row], "t": t[row], "slope": slope[row]}
            solved[t[row]] = replace(near, precise=bool(exact[row]), **found)
        going &= ~done
        slow = (length > 0.2 * last_step) & going
        renew = likelihood.hints.cheap_hessian or (not renew and bool(slow.any()))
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
    return inverse, finite & (curvatures[:, 0] > 1e-10 * curvatures[:, -1])
