"""Likelihood intervals: the set on which a curve is within some drop of its peak, however many pieces it has.

Each end is bracketed by doubling the distance from a peak, and then found by Brent's (1973) method. The bracketing
is done here, not by SciPy, since it must also tell a curve that levels off above the cut from one that crosses late.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple, Self

import numpy as np
from scipy import optimize

from unitlik.errors import SearchError
from unitlik.focus.base import Axis
from unitlik.inference.curve import Curve
from unitlik.numerics.arrays import quiet
from unitlik.numerics.tolerances import TINY

# Differences in the log-likelihood: none at all, a true dip, a point above the peak, and a jump.
_LEVEL, _DIP, _ABOVE_PEAK, _JUMP = 1e-9, 1e-6, 1e-5, 1e-3
# Lengths on the axis, in standard errors: the error in an end, the width of a jump, and a little past an end.
_END_ERROR, _JUMP_WIDTH, _PAST_END = 1e-11, 1e-9, 1e-4
_POSITION_ROUNDING = 4e-16
# The error in the bottom of a dip, as a share of its bracket.
_DIP_ERROR = 1e-5
_MOST_REPAIRS = 100

Reason = Literal["crossed", "unbounded", "boundary"]


class End(NamedTuple):
    position: float
    reason: Reason


Pieces = Sequence[tuple[End, End]]


class Interval(tuple[float, float]):
    """A set of values of the focus. It unpacks as `lower, upper`, the ends of its hull.

    Attributes
    ----------
    pieces
        The separate intervals `(lower, upper)`, in order. There is usually one.
    reasons
        Why `lower` and `upper` lie where they do: the curve "crossed" its cut-off, the set is
        "unbounded", or the focus is on the "boundary" of its range.
    """

    pieces: list[tuple[float, float]]
    reasons: tuple[Reason, Reason]

    def __new__(cls, pieces: Sequence[tuple[float, float]], reasons: tuple[Reason, Reason]) -> Self:
        interval = super().__new__(cls, (pieces[0][0], pieces[-1][1]))
        vars(interval).update(pieces=list(pieces), reasons=reasons)
        return interval

    @classmethod
    def on_axis(cls, pieces: Pieces, axis: Axis) -> Self:
        values = [(float(axis.value(low.position)), float(axis.value(high.position))) for low, high in pieces]
        return cls(values, (pieces[0][0].reason, pieces[-1][1].reason))

    @property
    def lower(self) -> float:
        return self[0]

    @property
    def upper(self) -> float:
        return self[1]

    def __contains__(self, value: object) -> bool:
        return isinstance(value, int | float | np.number) and any(a <= value <= b for a, b in self.pieces)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("An Interval cannot be changed.")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.pieces, self.reasons)

    def __repr__(self) -> str:
        return " and ".join(f"({lower:.6g}, {upper:.6g})" for lower, upper in self.pieces)


@quiet
def level_set(curve: Curve, drop: float, within: tuple[float, float] = (-np.inf, np.inf)) -> Pieces:
    """Return the pieces, in positions, on which the pooled curve is at least `-drop`. The search stays `within`."""
    if (quick := curve.quick_ends(drop)) is not None:
        pieces: Pieces = [(End(quick[0], "crossed"), End(quick[1], "crossed"))]
        if not _has_risen_beyond(curve, pieces):
            return pieces
    for _ in range(_MOST_REPAIRS):
        search = _Search(curve, drop, within)
        pieces = search.pieces()
        if not (any(curve.repair_jump(*jump) for jump in search.jumps()) or _has_risen_beyond(curve, pieces)):
            return pieces
    raise SearchError(f"The profile of {curve.focus.label} has too many ridges to follow. Simplify the model.")


def _has_risen_beyond(curve: Curve, pieces: Pieces) -> bool:
    """Look for other ridges a little outside the ends. At a jump, rounding hides which side an end is on."""
    outwards = _PAST_END * min(curve.step, 1) * np.array([-1, 1])
    ends = [(end, past) for piece in pieces for end, past in zip(piece, outwards, strict=True)]
    return curve.search_closely(np.array([end.position + past for end, past in ends if end.reason == "crossed"]))


class _Search:
    """Samples the curve outwards from each peak, then refines every change from inside to outside."""

    def __init__(self, curve: Curve, drop: float, within: tuple[float, float]) -> None:
        self.curve, self.cut, self.first_step = curve, -drop, curve.step * np.sqrt(2 * drop)
        self.limits = max(within[0], curve.focus.limits[0]), min(within[1], curve.focus.limits[1])
        self.samples: dict[float, float] = {curve.peak: 0.0}
        # A peak that is far out is reached from the anchor, so the side between them is searched from there.
        self.far_side = np.sign(curve.peak - curve.anchor) * (abs(curve.peak - curve.anchor) > 8 * curve.step)

    def height(self, t: float) -> float:
        if t not in self.samples:
            self.samples[t] = float(self.curve.pooled(np.array([t]))[0])
            if not self.samples[t] < _ABOVE_PEAK:
                value = self.curve.focus.axis.value(t)
                raise SearchError(
                    f"The likelihood at {self.curve.focus.label} = {value:.8g} is above the peak that was found. "
                    "Include that value in grid= to take the estimate from there."
                )
        return self.samples[t]

    def inside(self, t: float) -> bool:
        return self.height(t) >= self.cut

    def pieces(self) -> Pieces:
        curve = self.curve
        peaks = sorted(t for t in (curve.peak, *curve.other_peaks) if np.isfinite(t) and self.inside(t))
        for origin in [*peaks, curve.anchor] if self.far_side or np.isinf(curve.peak) else peaks:
            for side in (-1, 1):
                if not (origin == curve.peak and side == -self.far_side):
                    self._bracket(origin, side)
        for left, right in pairwise(peaks):
            self.height((left + right) / 2)
        for side in (-1, 1) if curve.focus.may_branch and not curve.focus.no_pole else ():
            if side * np.inf in self.samples and -side * np.inf not in self.samples:
                self._search_past_pole(-side)
        if np.isinf(list(self.samples)).any() and curve.focus.limits[0] < 0 < curve.focus.limits[1]:
            self.height(0.0)  # long steps over a plateau can miss a dip, and most dips hold 0
        self._find_gaps()

        ordered = sorted(self.samples)
        ends = [self._cross(a, b) for a, b in pairwise(ordered) if self.inside(a) != self.inside(b)]
        for place, t in ((0, ordered[0]), (len(ends) + 1, ordered[-1])):
            if self.inside(t):
                ends.insert(place, End(t, "boundary" if np.isfinite(t) else "unbounded"))
        return list(zip(ends[::2], ends[1::2], strict=True))

    def jumps(self) -> list[tuple[float, float]]:
        """Return the positions inside and outside, wherever the curve jumps across the cut."""
        pairs = [(a, b) if self.inside(a) else (b, a) for a, b in pairwise(sorted(self.samples))]
        return [
            (inner, outer)
            for inner, outer in pairs
            if self.inside(inner) > self.inside(outer) and abs(inner - outer) < _JUMP_WIDTH * self.curve.step
            if _JUMP < self.height(inner) - self.height(outer) < np.inf
        ]

    def _bracket(self, origin: float, side: int) -> None:
        """Double the distance from a origin until the curve leaves the set, or plainly never will."""
        limit, heights = self.limits[side > 0], [self.height(origin)]
        uphill = side == self.far_side and (origin == self.curve.anchor or np.isinf(self.curve.peak))
        for doubling in range(200):
            if self.inside(origin) if uphill else heights[-1] < self.cut:
                return
            t = float(np.clip(origin + side * self.first_step * 2.0**doubling, *self.limits))
            # The limit itself may be a hard place to solve, so look first for an end short of it.
            short = (limit + (origin - limit) * 0.1**power for power in range(1, 5))
            if t == limit and not uphill and not all(map(self.inside, short)):
                return
            heights.append(self.height(t))
            if t == limit or (uphill and heights[-1] >= self.cut):
                return
            # A curve that has already levelled off below its peak need not be followed until numbers overflow.
            is_level = len(heights) > 2 and heights[-1] < -_DIP and abs(heights[-2] - heights[-1]) < _LEVEL
            if (doubling >= 10 or is_level) and heights[-1] >= self.cut:
                # If the falls shrink geometrically, their sum is bounded and may never reach the cut.
                before, last = heights[-3] - heights[-2], heights[-2] - heights[-1]
                levelling = last < 0.8 * before and heights[-1] - 5 * last > self.cut
                if np.isinf(limit) and (last < _LEVEL or levelling):
                    self.samples[limit] = heights[-1]
                    return
        raise SearchError(f"No end was found for the interval of {self.curve.focus.label}. Try its logarithm.")

    def _search_past_pole(self, side: int) -> None:
        """A ratio's set that is unbounded on one side may go on from the other, as Fieller's (1954) does."""
        for distance in self.first_step * 4.0 ** np.arange(11):
            height = self.height(self.curve.anchor + side * distance)
            if height == -np.inf:
                return
        if height >= self.cut:
            self.samples[side * np.inf] = height

    def _find_gaps(self) -> None:
        """Follow each dip between samples that are inside to its bottom, which may be outside."""
        ordered = sorted(t for t in self.samples if np.isfinite(t))
        for left, middle, right in zip(ordered, ordered[1:], ordered[2:], strict=False):
            if self.cut <= self.height(middle) < min(self.height(left), self.height(right)) - _DIP:
                options = {"xatol": _DIP_ERROR * (right - left)}
                optimize.minimize_scalar(self.height, bounds=(left, right), method="bounded", options=options)

    def _cross(self, left: float, right: float) -> End:
        inner, outer = (left, right) if self.inside(left) else (right, left)
        tolerance = _END_ERROR * min(self.curve.step, right - left) + _POSITION_ROUNDING * abs(inner)
        while self.height(outer) == -np.inf:
            middle = (inner + outer) / 2
            if not abs(outer - inner) > tolerance or middle in (inner, outer):
                return End(inner, "boundary")
            inner, outer = (middle, outer) if self.inside(middle) else (inner, middle)

        def excess(t: float) -> float:
            return float(np.arcsinh(max(self.height(t) - self.cut, -1 / TINY)))

        return End(optimize.brentq(excess, inner, outer, xtol=10 * tolerance, maxiter=300), "crossed")


def plotting_range(curve: Curve, drop: float) -> tuple[float, float]:
    """Return finite positions between which all that happens within `drop` of the peak can be seen."""
    ends = [end for piece in level_set(curve, drop) for end in piece]
    lower, upper = ends[0].position, ends[-1].position
    if np.isfinite(upper - lower) and upper - lower < 60 * curve.step:
        return lower, upper
    if curve.focus.may_branch and np.isinf([lower, upper]).all():
        # A ratio's curve is a plateau with one valley, which may be far narrower than the standard error.
        for each in (2.0, 0.5, 0.1):
            pieces = level_set(curve, each)
            if len(pieces) > 1:
                left, right = pieces[0][1].position, pieces[-1][0].position
                marks = [left, right, *[curve.peak] * bool(abs(curve.peak - left) < 5 * (right - left))]
                margin = max(right - left, 0.3 * (max(marks) - min(marks)))
                return min(marks) - margin, max(marks) + margin
    # A curve that levels off is shown as far as it has features: its peak, its support and its rise.
    drops = (drop, 2.0, 0.5, 0.03) if np.isinf(curve.peak) or curve.peak != curve.anchor else (2.0, 0.5)
    marks = [end.position for each in drops for piece in level_set(curve, each) for end in piece]
    nearest = min((abs(t - curve.anchor) for t in marks if np.isfinite(t) and t not in (lower, upper)), default=0)
    reach = max(300 * curve.step, 30 * nearest)
    marks = [t for t in (*marks, curve.peak, *curve.other_peaks) if abs(t - curve.anchor) < reach]
    marks = marks or [curve.anchor]
    margin = max(0.3 * (max(marks) - min(marks)), 2 * curve.step)
    return max(lower, min(marks) - margin), min(upper, max(marks) + margin)
