"""The ends of regular intervals, by Newton's method on the signed likelihood root r = ±√(2 × drop).

The root is nearly linear in the focus (Bates and Watts 1988), and each maximum comes with its slope, so this needs
fewer maxima than a general root finder does.
"""

from collections.abc import Callable

import numpy as np

from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array

# The error allowed in an end, in standard errors, where maxima are cheap and where they are not.
_END_ERROR, _COSTLY_END_ERROR = 3e-9, 1e-7
# Where a parameter may reach or leave a bound, the curvature jumps, and earlier steps do not tell a later one's error.
_LONGEST_LAST_STEP, _LONGEST_WITH_BOUNDS = 0.02, 2e-4
_MOST_STEPS = 8


def signed_roots(peak: float, t: Array, heights: Array) -> Array:
    """Return the roots at positions where a curve has these heights. They are positive where the peak is above."""
    return np.sign(peak - t) * np.sqrt(np.maximum(-2 * heights, 0))


def signed_root_ends(
    solve: Callable[[Array, Array], Array],
    targets: Array,
    errors: Array,
    likelihood: Likelihood,
    on_boundary: bool = False,
) -> Array:
    """Return the distances from the estimates at which the roots reach their targets, or NaN where that is unsure.

    `solve(which, distances)` gives the drops and the slopes of some of the curves. `errors` are standard errors.
    """
    tolerance = _END_ERROR if likelihood.hints.cheap_hessian else _COSTLY_END_ERROR
    longest = _LONGEST_WITH_BOUNDS if on_boundary else _LONGEST_LAST_STEP
    found, which, away = np.full(len(targets), np.nan), np.arange(len(targets)), targets * errors
    for _ in range(_MOST_STEPS):
        if not len(which):
            break
        target, error, (drop, slope) = targets[which], errors[which], solve(which, away)
        root = np.sign(target) * np.sqrt(2 * drop)
        rate, chord, gap = -root / slope, away / root, target - root
        # The Hermite cubic that also matches the estimate and its standard error gains an order on Newton's step.
        away = away + gap * rate + gap**2 / root * (rate - chord + target / root * (rate - 2 * chord + error))
        # An end that is not between 0.3 and 2.9 times Wald's is left to the general search.
        regular = (rate > 0) & (np.abs(away / (target * error) - 1.6) < 1.3)
        miss = gap**2 * (np.abs(rate - chord) + np.abs(chord - error)) / np.abs(root)
        done = regular & (miss < tolerance * np.minimum(rate, error)) & (np.abs(gap) < longest)
        found[which[done]] = away[done]
        which, away = which[regular & ~done], away[regular & ~done]
    return found
