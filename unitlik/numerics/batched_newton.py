"""Many small maximisations at once, by Newton's method with a modified Hessian and a limit on the step.

The step is -H⁻¹g, with each pivot of H made negative so that it points uphill (Nocedal and Wright 2006, section 3.4).
It is cut to a radius that grows when the value rises and shrinks when it falls. Problems run along the last axis, so
that a system of two or three unknowns is solved by a few operations on whole arrays.
"""

from collections.abc import Callable

import numpy as np

from unitlik.numerics.arrays import Array
from unitlik.numerics.jet import Jet
from unitlik.numerics.tolerances import HUGE, ROUNDING, TIE

_CONVERGED = 1e-10
"""The default limit on the Newton decrement g'H⁻¹g, which is twice the gain that is left."""
_NEARLY_CONVERGED = 1e-5
"""The decrement below which a step may lose a little."""
_VALUE_NOISE = 1e-13
"""The relative rounding error of a value."""
_SHARE_OF_NOISE = 1e-3
"""A decrement below this share of that rounding error has converged, whatever the tolerance."""


def newton_step(gradient: Array, hessian: Array) -> Array:
    """Return -H⁻¹g for (d, E) and (d, d, E), with every pivot given the sign that it has at a maximum."""
    pivot = np.abs(hessian[0, 0]) + 1 / HUGE
    if len(gradient) == 1:
        return gradient / pivot
    ratio = hessian[0, 1:] / pivot
    rest = newton_step(gradient[1:] + ratio * gradient[0], hessian[1:, 1:] + ratio * hessian[1:, 0][:, None])
    return np.concatenate([[gradient[0] / pivot + (ratio * rest).sum(axis=0)], rest])


def maximise(
    function: Callable[[Array, Array], Jet],
    start: Array,
    max_step: Array,
    tolerance: float = _CONVERGED,
    steps: int = 200,
) -> tuple[Array, Jet, Array]:
    """Maximise from each column of `start` (d, E). Return the points, their jets, and which have converged.

    `function(points, which)` returns the jets of the problems `which`, and the last d of its coordinates
    are the ones that move. `max_step` is how far a first step may go in each. A start with no finite value stays.
    """
    size, active = len(start), np.arange(start.shape[1])
    points, best = start.copy(), function(start, active)
    radius, converged = np.ones(len(active)), np.ones(len(active), bool)
    for _ in range(steps):
        gradient = best.gradient[-size:, active]
        step = newton_step(gradient, best.hessian[-size:, -size:, active])
        decrement, noise = (step * gradient).sum(axis=0), _VALUE_NOISE * np.abs(best.value[active])
        unfinished = (decrement > tolerance + _SHARE_OF_NOISE * noise) & (radius[active] > ROUNDING)
        if not unfinished.any():
            return points, best, converged
        active, step, decrement, noise = (
            active[unfinished],
            step[:, unfinished],
            decrement[unfinished],
            noise[unfinished],
        )
        length = np.abs(step / max_step[:, active]).max(axis=0)
        taken = np.minimum(length, radius[active])
        trial = points[:, active] + step * (taken / length)
        jet = function(trial, active)
        # Close to the maximum the gradient is a better guide than differences in the value.
        better = jet.value > best.value[active] - np.where(decrement < _NEARLY_CONVERGED, TIE, 0) - noise
        better &= np.isfinite(jet.hessian[-1, -1])
        radius[active] = np.where(better, np.maximum(radius[active], 2.5 * taken), taken / 4)
        points[:, active[better]] = trial[:, better]
        best.put(active[better], jet.at(better))
    converged[active] = False
    return points, best, converged
