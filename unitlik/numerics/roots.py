"""Roots of many scalar equations at once, and the edge of a function's support.

Bracketed roots of f(x) = 0 are found by Chandrupatla's (1997) method, in SciPy. Others take secant steps,
-f(x₁) (x₁ - x₀) / (f(x₁) - f(x₀)).
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import elementwise

from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import ROUNDING

Residual = Callable[[Array, Array], Array]
"""From values of the unknown, and the number of the equation that each is for, to the residuals."""

_SECANT_STEPS = 20
_STEP_ROUNDING = 1e-13  # relative: a shorter step cannot change the unknown reliably
_ROOT_TOLERANCE = 1e-9  # relative
_POLE = 1e-3  # a change of sign at which the residual has not shrunk by this factor is a pole or a jump


def secant(residual: Residual, start: Array, step: Array, tolerance: float) -> Array:
    """Return a root of each equation by the secant method from `start` and `start + step`, or NaN where it diverges.

    It needs no bracket, and solves a linear equation in three evaluations. That makes it several times as quick
    as SciPy's `bracket_root` and `find_root` for the nearly linear equations inside an integrand.
    """
    roots, active, x = np.full(len(start), np.nan), np.arange(len(start)), start + step
    previous, value = residual(start, active), residual(x, active)
    small = _POLE * np.maximum(np.abs(previous), np.abs(value))
    for count in range(_SECANT_STEPS):
        step = np.where(value == 0, 0, step * value / (previous - value))
        # After a leap to a huge residual, the secant is so steep that its step is tiny far from any root.
        done = (np.abs(step) < tolerance + _STEP_ROUNDING * np.abs(x)) & (np.abs(value) <= small[active])
        roots[active[done]] = (x + step)[done]
        going = ~done & np.isfinite(step) & ((np.abs(value) < np.abs(previous)) | (count < 2))
        if not going.any():
            break
        active, x, previous, step = active[going], (x + step)[going], value[going], step[going]
        value = residual(x, active)
    return roots


def all_roots(residual: Residual, grid: Array, count: int) -> tuple[Array, Array]:
    """Return the equations' numbers and their roots, for every root of `count` equations that a sorted grid brackets.

    SciPy refines each bracket by Chandrupatla's (1997) method.
    """

    def evaluate(x: Array, which: Array) -> Array:
        return residual(x.ravel(), which.astype(int).ravel()).reshape(x.shape)

    which, grid = np.broadcast_arrays(np.arange(count)[:, None], grid)
    grid, values = grid.copy(), evaluate(grid, which)
    # Two roots close to a turning point are told apart by moving a node onto the vertex of the parabola there.
    slopes = np.diff(values) / np.diff(grid)
    row, at = np.nonzero(slopes[:, :-1] * slopes[:, 1:] < 0)
    if len(row):
        left, right = (grid[row, at] + grid[row, at + 1]) / 2, (grid[row, at + 1] + grid[row, at + 2]) / 2
        vertex = left + (right - left) * slopes[row, at] / (slopes[row, at] - slopes[row, at + 1])
        there = evaluate(vertex, row)
        better = (there * values[row, at + 1] < 0) & (there * slopes[row, at] > 0)
        grid[row[better], at[better] + 1], values[row[better], at[better] + 1] = vertex[better], there[better]
    row, at = np.nonzero(((values[:, :-1] < 0) != (values[:, 1:] < 0)) & ~np.isnan(np.diff(values)))
    if not len(row):
        return row, np.empty(0)
    bracket = grid[row, at], grid[row, at + 1]
    found = elementwise.find_root(evaluate, bracket, args=(row,), tolerances={"xrtol": _ROOT_TOLERANCE})
    real = np.abs(found.f_x) <= _POLE * np.minimum(np.abs(values[row, at]), np.abs(values[row, at + 1])) + ROUNDING
    return row[real], found.x[real]


def support_edge(
    log_function: Callable[[Array], Array], inside: float, outside: float, floor: float, halvings: int
) -> float | None:
    """Return by bisection the last point from `inside` towards `outside` at which a function's log is above -inf.

    Return None if it first falls below `floor`: the function then underflows, and has no edge there.
    """
    for _ in range(halvings):
        middle = (inside + outside) / 2
        value = log_function(np.array([middle]))[0]
        if -np.inf < value < floor:
            return None
        inside, outside = (middle, outside) if value > -np.inf else (inside, middle)
    return inside
