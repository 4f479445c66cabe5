"""The fast solver: the constrained maxima at many positions of the focus at once, from good starts.

`BatchedNewton` keeps the curvature of a known maximum for as long as it converges fast. That has no safeguards: a
position at which the value falls, or the curvature has the wrong sign, is left to the safeguarded steps.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unitlik.focus.base import Focus
from unitlik.inference.solver.geometry import in_bounds
from unitlik.inference.solver.newton import BatchedNewton, batches
from unitlik.inference.solver.safeguarded import climbed, peaks_of
from unitlik.inference.solver.trust_region import Maximum
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array

# Errors in the path, in standard errors, and in the pooled curve alone, which is second-order in the path's.
_PRECISE = 5e-9
_ROUGH = 3e-8
# With a fresh Hessian, a Newton decrement below this leaves a negligible error after its step.
_CONVERGED_DECREMENT = 2e-10
_MAX_STEPS = 16


def solve_batch(
    likelihood: Likelihood, focus: Focus, t: Array, starts: Array, near: Maximum, precise: bool, last_gain: float = 0.0
) -> dict[float, Maximum]:
    """Return the constrained maxima at those positions where plain Newton steps find them.

    Where the path need not be `precise`, a step that gains less than `last_gain` is trusted with no further pass.
    """
    solved: dict[float, Maximum] = {}
    for some in batches(len(t), len(near.frame)):
        solved |= _solve(likelihood, focus, t[some], starts[some], near, precise, last_gain)
    return solved


def _solve(
    likelihood: Likelihood, focus: Focus, t: Array, starts: Array, near: Maximum, precise: bool, last_gain: float
) -> dict[float, Maximum]:
    newton, solved = BatchedNewton(likelihood, near.frame, [focus], t[:, None]), {}
    starts, arrived = newton.near_levels(starts, np.arange(len(t)))
    lengths = np.full(len(t), np.nan)
    for which, theta, value, decrement, slopes, *_ in newton.steps(starts, _MAX_STEPS, arrived):
        fresh, length, last = newton.fresh_hessian, np.sqrt(decrement), lengths[which]
        # The chord method converges linearly, so the ratio of the last two steps tells what is left.
        rate = np.fmin(length / last, 1.0)
        exact = decrement < _CONVERGED_DECREMENT if fresh else np.where(rate < 0.5, length * rate, length) < _PRECISE
        rough = exact | ((decrement * rate < (_ROUGH / 10 if fresh else _ROUGH)) & (rate < 0.2))
        rough |= (decrement < 2 * last_gain) & (np.isnan(last) | (rate < 0.2))
        done = (exact if precise else rough) & in_bounds(likelihood, theta)
        for row in np.flatnonzero(done):
            found = {"theta": theta[row], "loglik": value[row] + decrement[row] / 2, "slope": slopes[row, 0]}
            solved[t[which[row]]] = replace(near, t=t[which[row]], precise=bool(exact[row]), **found)
        newton.finish(done)
        slow = (length > 0.2 * last) & ~done
        newton.fresh_hessian = likelihood.hints.cheap_hessian or (not fresh and bool(slow.any()))
        lengths[which] = length
    return solved


def solve_safeguarded(
    likelihood: Likelihood, focus: Focus, t: Array, starts: Array, near: Maximum, known: Sequence[Maximum] = ()
) -> list[Maximum | None]:
    """Return the constrained maximum that safeguarded steps find from each start, or None where they find none.

    If one is `known` at each position, a search that is heading for it ends there.
    """
    peaks = peaks_of([[each] for each in known], starts.shape[1]) if known else None
    ends = climbed(likelihood, starts, peaks, [focus], t[:, None], settled_at=_CONVERGED_DECREMENT)
    found: list[Maximum | None] = [known[row] if is_known else None for row, is_known in enumerate(ends.known)]
    for row in np.flatnonzero(np.isfinite(ends.loglik)):
        found[row] = replace(near, t=t[row], theta=ends.theta[row], loglik=ends.loglik[row], slope=ends.slopes[row, 0])
    return found
