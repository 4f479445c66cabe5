"""Finite differences, for likelihoods that give no derivatives."""

from collections.abc import Callable

import numpy as np

from unitlik.arrays import Array

Batched = Callable[[Array], Array]


def differentiate(
    function: Batched, point: Array, basis: Array, order: int, bounds: tuple[Array, Array]
) -> tuple[Array, Array, Array]:
    """Return the value, gradient (q, ...) and Hessian (q, q, ...) of a log-likelihood along `basis`.

    `function` maps points (B, p) to values (B, ...), and is never called outside `bounds`.
    """
    value = function(point[None])[0]
    size = basis.shape[1]
    if not np.isfinite(value).all():
        blank = np.full((size, size, *value.shape), np.nan)
        return value, blank[0], blank if order > 1 else np.empty(0)
    # This step balances rounding in the value against the third derivative.
    nominal = np.cbrt(3e-15 * max(np.abs(value).sum(), 300.0))
    steps = np.full(size, nominal)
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
        too_long = ~(np.abs(bend.reshape(size, -1).sum(axis=1)) < 100 * nominal**2)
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
        ahead, behind = np.split(function(np.clip(np.r_[centre + diagonal, centre - diagonal], *bounds)), 2)
        cross = (ahead + behind - 2 * middle - bend[first] - bend[second]) / 2
        hessian[first, second] = hessian[second, first] = cross
    hessian /= per_step * per_step[:, None]
    if shifted:
        back = np.linalg.lstsq(basis, point - centre, rcond=None)[0]
        gradient = gradient + np.tensordot(back, hessian, 1)
    return value, gradient, hessian if order > 1 else np.empty(0)


def natural_steps(loglik: Batched, point: Array, bounds: tuple[Array, Array]) -> Array:
    """Return for each parameter a step that changes the log-likelihood by about a half."""
    value = loglik(point[None])[0]
    guess = 0.1 * np.where(point == 0, 1, np.abs(point))
    steps, short, long = guess.copy(), np.zeros(len(point)), np.full(len(point), np.inf)
    pending = np.arange(len(point))
    for _ in range(24):
        moves = np.diag(steps)[pending]
        change = np.abs(loglik(np.clip(np.r_[point + moves, point - moves], *bounds)) - value)
        change = np.maximum(*np.split(change, 2))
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
