"""Finite differences, for likelihoods that give no derivatives."""

from collections.abc import Callable

import numpy as np

from unitlik.numerics.arrays import Array

Batched = Callable[[Array], Array]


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
    """Return the value, gradient (q, ...) and Hessian (q, q, ...) of a log-likelihood along `basis`.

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
    nominal = np.cbrt(max(3e-15 * max(np.abs(value).sum(), 300.0), 3 * noise))
    steps, last_bend = np.full(size, nominal), np.full(size, np.nan)
    for _ in range(12):
        moves = (basis * steps).T
        margin = 2.000001 * np.abs(moves).max(axis=0, initial=0)
        room = np.minimum(margin, (bounds[1] - bounds[0]) / 2)
        centre = np.clip(point, bounds[0] + room, bounds[1] - room)
        shifted = not np.array_equal(centre, point)
        middle = function(centre[None])[0] if shifted else value
        up, down = np.split(function(np.clip(np.r_[centre + moves, centre - moves], *bounds)), 2)
        bend = up + down - 2 * middle
        # A basis that is too long for the curvature here would give a secant, not a derivative.
        total_bend = np.abs(bend.reshape(size, -1).sum(axis=1))
        # A step 8 times shorter bends 64 times less where the function is smooth, but 8 times less at a kink.
        if smooth_only and ((last_bend < 1e-2) & (last_bend < 20 * total_bend)).any():
            return undefined
        too_long = ~(total_bend < 100 * nominal**2)
        last_bend = np.where(too_long, total_bend, np.nan)
        too_long |= (2 * np.abs(moves) > room * 1.000001).any(axis=1)
        if not too_long.any():
            break
        steps[too_long] /= 8
    per_step = steps.reshape(size, *[1] * value.ndim)
    gradient = (up - down) / (2 * per_step)
    if order < 2 and not shifted:
        return value, gradient, np.empty(0)

    hessian = np.empty((size, size, *value.shape))
    hessian[np.diag_indices(size)] = bend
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


def natural_steps(loglik: Batched, point: Array, bounds: tuple[Array, Array], guess: Array | None = None) -> Array:
    """Return for each parameter a step that changes the log-likelihood by about a half."""
    value = loglik(point[None])[0]
    guess = 0.1 * np.where(point == 0, 1, np.abs(point)) if guess is None else guess
    steps, short, long = guess.copy(), np.zeros(len(point)), np.full(len(point), np.inf)
    pending = np.arange(len(point))
    for _ in range(24):
        moves = np.diag(steps)[pending]
        change = np.abs(loglik(np.clip(np.r_[point + moves, point - moves], *bounds)) - value)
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
        proposal = steps[pending] * np.clip(np.sqrt(0.5 / change), 1e-2, 1e2)
        inside = (proposal > short[pending]) & (proposal < long[pending])
        steps[pending] = np.where(inside, proposal, np.sqrt(short[pending] * long[pending]))
    # A parameter that changes nothing has no scale of its own.
    steps[pending] = np.where(np.isfinite(long) & (short > 0), short, guess)[pending]
    return steps
