"""The upper envelope of a profile's branches: the highest at each position.

The first branch is solved everywhere. Any other is solved only where it may be the highest, as its neighbouring points
show, and it ends where it joins an earlier one.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from unitlik.errors import SearchError
from unitlik.inference.solver.continuation import Continuation
from unitlik.inference.solver.geometry import norms
from unitlik.inference.solver.trust_region import Maximum
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import TIE

# A later branch replaces an earlier one only if it is higher by more than this.
_HIGHER = 1e-10
# In natural lengths.
_SAME_PLACE = 1e-4
# Two points of a branch bound it between them if they are within so many steps.
_CLOSE = 0.5
# In steps: the bins from each of which one point is solved first. On an even grid those points are close.
_SPACING = 0.3
# For each step between them, it may rise this far above that bound.
_MARGIN = 0.5


def highest(branches: Sequence[Continuation], t: Array, precise: bool, unbeatable: float) -> list[Maximum | None]:
    """Return the highest of the branches at each position. Where one reaches `unbeatable`, the rest are not solved."""
    best = branches[0].solve(t, precise)
    for count, branch in enumerate(branches[1:], 1):
        earlier, heights = branches[:count], np.array([-np.inf if point is None else point.loglik for point in best])
        wanted = heights < unbeatable
        # A lesser branch may fail. The points that it reached still count.
        with suppress(SearchError):
            if 2 * len(some := _spaced(t[wanted], _SPACING * branch.step)) < wanted.sum():
                branch.solve(some, precise)
                _end_where_it_joins(branch, earlier, some)
            branch.solve(t[wanted & ~_is_beaten(branch, t, heights)], precise)
        for place, point in enumerate(map(branch.known.get, t.tolist())):
            if point is not None and point.loglik > heights[place] + _HIGHER:
                best[place] = point
        _end_where_it_joins(branch, earlier, t)
    return best


def _spaced(t: Array, width: float) -> Array:
    """Return the first position in each bin of this width, and the last of all."""
    t = np.sort(t)
    return np.union1d(t[np.unique((t - t[:1]) // width, return_index=True)[1]], t[-1:])


def _is_beaten(branch: Continuation, t: Array, heights: Array) -> Array:
    """Return where a branch lies between two close points, and they show it to be below `heights`."""
    points = [branch.known[each] for each in sorted(branch.known)]
    known, loglik, slope = np.array([(each.t, each.loglik, each.slope) for each in points]).T
    above = np.searchsorted(known, t)
    is_inside = (above > 0) & (above < len(known))
    pairs = np.array([above - 1, above]).clip(0, len(known) - 1)
    gaps = np.diff(known[pairs], axis=0)[0] / branch.step
    # A concave piece lies below its tangents, and a convex one below its ends.
    ceiling = np.maximum(loglik[pairs], loglik[pairs] + slope[pairs] * (t - known[pairs])).max(axis=0)
    return np.asarray(is_inside & (gaps <= _CLOSE) & (ceiling + _MARGIN * gaps + TIE < heights))


def _meet(branch: Continuation, other: Continuation, t: float) -> bool:
    """Return whether two branches are known to have the same maximum at a position."""
    own, theirs = branch.known.get(t), other.known.get(t)
    if not (own and theirs and abs(own.loglik - theirs.loglik) < TIE):
        return False
    return bool((np.abs(own.theta - theirs.theta) <= _SAME_PLACE * norms(branch.likelihood.basis)).all())


def _end_where_it_joins(branch: Continuation, earlier: Sequence[Continuation], t: Array) -> None:
    """Let a branch go no further than where, beyond both their origins, it meets another.

    One may start on another, to go on where that has dropped to a lower ridge.
    """
    for other in () if branch.origin.flat.size else earlier:
        first, last = sorted([branch.origin.t, other.origin.t])
        for at in t[(t < first) | (t > last)].tolist():
            if _meet(branch, other, at):
                lower, upper = branch.reach
                branch.reach = [max(lower, at), upper] if at < first else [lower, min(upper, at)]
