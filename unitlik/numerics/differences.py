"""Numerical derivatives: central differences, weights for any stencil, and the complex step.

With a step h, f′ ≈ (f(x + h) − f(x − h)) / 2h and f″ ≈ (f(x + h) − 2 f(x) + f(x − h)) / h². Both err by O(h²),
and by rounding that grows as h shrinks (Nocedal and Wright 2006, section 8.1). Callers that know a
function's scale give the step. `differentiate` and `natural_steps` find one for a black box.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from scipy import special

from unitlik.numerics.arrays import Array

Batched = Callable[[Array], Array]

WHITENED_STEP = 1e-3
"""A step along a direction that is one standard deviation long."""
_COMPLEX_STEP = 1e-100  # its square vanishes beside any value, so there is no truncation error
_SUM_ROUNDING = 3e-15  # the relative rounding error of a sum of terms
_LEAST_MAGNITUDE = 300.0  # a sum that is small by cancellation is taken to have the rounding of one this large
_KINK_DIFFERENCE = 1e-2  # only a second difference below this comes from a step short enough to test for a kink


def first_difference(below: Any, above: Any, step: Any) -> Any:
    """Return f′(x) from f(x − step) and f(x + step)."""
    return (above - below) / (2 * step)


def second_difference(below: Any, value: Any, above: Any, step: Any) -> Any:
    """Return f″(x) from f(x − step), f(x) and f(x + step)."""
    return (above + below - 2 * value) / step**2


def central_differences(function: Callable[[Any], Array], x: Any, step: Any) -> tuple[Array, Array, Array]:
    """Return the value and the first two derivatives of an elementwise function."""
    below, value, above = function(x - step), function(x), function(x + step)
    return value, first_difference(below, above, step), second_difference(below, value, above, step)


def partial_differences(
    function: Callable[[Sequence[Array]], Array], arguments: Sequence[Array], steps: Sequence[Any], order: int
) -> tuple[Array, list[Array], dict[tuple[int, int], Array]]:
    """Return the value and the partial derivatives of an elementwise function of several arrays.

    Second derivatives are keyed by (i, j) with i <= j. The mixed ones are left out unless `order` is 2.
    """

    def moved(sign: int, *which: int) -> Array:
        return function([each + sign * steps[i] if i in which else each for i, each in enumerate(arguments)])

    value, first, unscaled = function(arguments), [], {}
    for i, step in enumerate(steps):
        below, above = moved(-1, i), moved(1, i)
        first.append(first_difference(below, above, step))
        unscaled[i, i] = second_difference(below, value, above, 1)
    for i, j in combinations(range(len(steps)), 2) if order > 1 else ():
        diagonal = second_difference(moved(-1, i, j), value, moved(1, i, j), 1)
        unscaled[i, j] = (diagonal - unscaled[i, i] - unscaled[j, j]) / 2
    return value, first, {(i, j): each / (steps[i] * steps[j]) for (i, j), each in unscaled.items()}


def jacobian(function: Batched, point: Array, directions: Array, step: float | Array = WHITENED_STEP) -> Array:
    """Return the derivatives (k, ...) at one point along `directions` (k, p), with one step or one for each.

    `function` maps points (B, p) to values (B, ...), and is called once.
    """
    moves = directions * np.reshape(step, (-1, 1))
    below, above = np.split(function(np.r_[point - moves, point + moves]), 2)
    return first_difference(below.T, above.T, step).T


def complex_step(function: Batched, points: Array, coordinates: Array) -> Array:
    """Return the derivatives (B, k) in some coordinates, of an analytic function from (..., p) to (...).

    f′(x) = Im f(x + ih) / h subtracts nothing, and so loses no digits (Squire and Trapp 1998).
    """
    moved = np.repeat(points[:, None, :].astype(complex), len(coordinates), axis=1)
    moved[:, np.arange(len(coordinates)), coordinates] += 1j * _COMPLEX_STEP
    return np.imag(function(moved)) / _COMPLEX_STEP


def stencil_weights(offsets: Array) -> Array:
    """Return the matrix whose row k turns values at x + `offsets` into the kth derivative at x.

    It inverts the values' Taylor expansions. The offsets are few, distinct, and not far from 1 in size.
    """
    powers = np.arange(len(offsets))
    return np.linalg.inv(np.asarray(offsets, float)[:, None] ** powers / special.factorial(powers))


def differentiate(
    function: Batched,
    point: Array,
    basis: Array,
    order: int,
    bounds: tuple[Array, Array],
    noise: float = 0.0,
    smooth_only: bool = False,
    thrifty: bool = False,
) -> tuple[Array, Array, Array]:
    """Return the value, gradient (q, ...) and Hessian (q, q, ...) of a function along `basis`.

    `function` maps points (B, p) to values (B, ...), and is never called outside `bounds`. `noise` is
    the error in its sum, if that is more than rounding. With `smooth_only`, the derivatives at a kink are NaN.
    `thrifty` takes cross derivatives from one side, for half the points and an error of the order of the step.
    """
    value = function(point[None])[0]
    size = basis.shape[1]
    blank = np.broadcast_to(np.nan, (size, size, *value.shape))
    undefined = value, np.full((size, *value.shape), np.nan), blank if order > 1 else np.empty(0)
    if not np.isfinite(value).all():
        return undefined
    # This step balances rounding in the value against the third derivative.
    nominal = np.cbrt(max(_SUM_ROUNDING * max(np.abs(value).sum(), _LEAST_MAGNITUDE), 3 * noise))
    steps, last_curvature = np.full(size, nominal), np.full(size, np.nan)
    for _ in range(12):
        moves = (basis * steps).T
        margin = 2.000001 * np.abs(moves).max(axis=0, initial=0)
        room = np.minimum(margin, (bounds[1] - bounds[0]) / 2)
        # Near a bound the stencil moves inwards, and the Hessian later carries the gradient back to the point.
        centre = np.clip(point, bounds[0] + room, bounds[1] - room)
        shifted = not np.array_equal(centre, point)
        middle = function(centre[None])[0] if shifted else value
        up, down = np.split(function(np.clip(np.r_[centre + moves, centre - moves], *bounds)), 2)
        curvature = second_difference(down, middle, up, 1)
        # A basis that is too long for the curvature here would give a secant, not a derivative.
        total_curvature = np.abs(curvature.reshape(size, -1).sum(axis=1))
        # A step 8 times shorter divides the second difference by 64 where the function is smooth, but by 8 at a kink.
        if smooth_only and ((last_curvature < _KINK_DIFFERENCE) & (last_curvature < 20 * total_curvature)).any():
            return undefined
        too_long = ~(total_curvature < 100 * nominal**2)
        last_curvature = np.where(too_long, total_curvature, np.nan)
        too_long |= (2 * np.abs(moves) > room * 1.000001).any(axis=1)
        if not too_long.any():
            break
        steps[too_long] /= 8
    per_step = steps.reshape(size, *[1] * value.ndim)
    gradient = first_difference(down, up, per_step)
    if order < 2 and not shifted:
        return value, gradient, np.empty(0)

    hessian = np.empty((size, size, *value.shape))
    hessian[np.diag_indices(size)] = curvature
    first, second = np.triu_indices(size, 1)
    if size > 1:
        diagonal = moves[first] + moves[second]
        ahead = function(np.clip(centre + diagonal, *bounds))
        cross = (ahead - up[first]) - (up[second] - middle)
        if not thrifty:
            behind = function(np.clip(centre - diagonal, *bounds))
            cross = (cross + (behind - down[first]) - (down[second] - middle)) / 2
        hessian[first, second] = hessian[second, first] = cross
    hessian /= per_step * per_step[:, None]
    if shifted:
        back = np.linalg.lstsq(basis, point - centre, rcond=None)[0]
        gradient = gradient + np.tensordot(back, hessian, 1)
    return value, gradient, hessian if order > 1 else np.empty(0)


def natural_steps(function: Batched, point: Array, bounds: tuple[Array, Array], guess: Array | None = None) -> Array:
    """Return for each coordinate a step that changes the function by about a half."""
    value = function(point[None])[0]
    guess = 0.1 * np.where(point == 0, 1, np.abs(point)) if guess is None else guess
    steps, short, long = guess.copy(), np.zeros(len(point)), np.full(len(point), np.inf)
    pending = np.arange(len(point))
    for _ in range(24):
        moves = np.diag(steps)[pending]
        change = np.abs(function(np.clip(np.r_[point + moves, point - moves], *bounds)) - value)
        # On the edge of the valid parameters, only the side that is inside has a scale.
        ahead, behind = np.split(change, 2)
        change = np.where(np.isinf(ahead + behind), np.minimum(ahead, behind), np.maximum(ahead, behind))
        spans_range = steps[pending] > (bounds[1] - bounds[0])[pending]
        settled = (change < 2) & ((change > 0.1) | spans_range)
        pending, change = pending[~settled], change[~settled]
        if not len(pending):
            return np.minimum(steps, bounds[1] - bounds[0])
        short[pending] = np.where(change <= 0.1, steps[pending], short[pending])
        long[pending] = np.where(change <= 0.1, long[pending], steps[pending])
        # The step that a quadratic would need, or else bisection between those known to be too short and too long.
        proposal = steps[pending] * np.clip(np.sqrt(0.5 / change), 1e-2, 1e2)
        inside = (proposal > short[pending]) & (proposal < long[pending])
        steps[pending] = np.where(inside, proposal, np.sqrt(short[pending] * long[pending]))
    # A parameter that changes nothing has no scale of its own.
    steps[pending] = np.where(np.isfinite(long) & (short > 0), short, guess)[pending]
    return steps
