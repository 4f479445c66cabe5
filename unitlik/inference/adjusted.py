"""Curves that are the profile plus an adjustment, which the observations share equally."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy import optimize

from unitlik.errors import SearchError
from unitlik.inference.curve import Curve, Terms
from unitlik.inference.intervals import level_set
from unitlik.inference.profile import Profile
from unitlik.numerics.arrays import Array, Rows, quiet
from unitlik.numerics.chebyshev import approximate
from unitlik.numerics.ranges import Range
from unitlik.numerics.tolerances import HUGE, TIE

# The error in a peak's position, as a share of its bracket.
_PEAK_ERROR = 1e-8
# Distances from the centre, in steps, at which a function may be judged level, unbounded, or rising for ever.
_LEVEL_AT, _UNBOUNDED_AT, _FURTHEST = 30, 1e3, 3e4


class Peak(NamedTuple):
    position: float
    """Infinite if the function keeps rising."""
    place: float
    """The position, or if that is infinite the furthest one tried."""
    height: float
    others: tuple[float, ...] = ()
    unbounded: bool = False
    """Whether the function rises without limit."""


@quiet
def find_peak(
    function: Callable[[Array], Array], limits: Range, seeds: Iterable[tuple[float, float]], noise: float = TIE
) -> Peak:
    """Return the highest point of a function of the position. `seeds` are places to look, each with a step.

    The grid is widened by doubling while an edge is near the top, and each local maximum on it is refined by
    Brent's (1973) method.
    """
    (centre, step), *rest = seeds
    heights: dict[float, float] = {}

    def evaluate_at(t: Array) -> None:
        t = np.unique(np.clip(t, *limits))
        heights.update(zip(t.tolist(), np.nan_to_num(function(t), nan=-np.inf, neginf=-np.inf), strict=True))

    evaluate_at(np.concatenate([at + length * np.array([-2, -1, 0, 1, 2]) for at, length in [(centre, step), *rest]]))
    if not np.isfinite(max(heights.values())):
        raise SearchError("The adjusted likelihood is not finite near the estimate. Check the prior's range.")
    rising = {}
    for side in (-1, 1):
        edge = side * max(side * t for t in heights)
        gains = [np.inf, np.inf]
        while edge != limits[side > 0] and heights[edge] > max(heights.values()) - 0.1:
            distance = abs(edge - centre) / step
            steady = distance > _UNBOUNDED_AT and gains[-1] > max(0.9 * gains[-2], 0.05)
            if steady or distance > _FURTHEST or (distance > _LEVEL_AT and abs(gains[-1]) + abs(gains[-2]) < 6 * noise):
                if heights[edge] > max(heights.values()) - 3 * noise:
                    rising[side] = Peak(side * np.inf, edge, max(heights.values()), (), bool(steady))
                break
            further = float(np.clip(2 * edge - centre, *limits))
            evaluate_at(np.array([further]))
            gains.append(heights[further] - heights[edge])
            edge = further
    places = np.array(sorted(heights))
    values = np.array([heights[t] for t in places.tolist()])
    if len(rising) == 2 and np.ptp(values) < 3 * noise:
        return Peak(0.0, 0.0, values.max())
    if rising:
        return max(rising.values(), key=lambda peak: heights[peak.place])
    padded = np.r_[-np.inf, values, -np.inf]
    local_maxima = np.flatnonzero((values > padded[:-2]) & (values >= padded[2:]) & (values > values.max() - 10))
    found = [_refine(function, places[max(at - 1, 0) : at + 2], places[at], values[at]) for at in local_maxima]
    (height, position), *others = sorted(found, reverse=True)
    return Peak(position, position, height, tuple(t for _, t in others))


def _refine(function: Callable[[Array], Array], around: Array, best: float, height: float) -> tuple[float, float]:
    width = around[-1] - around[0]
    # A profile is solved more quickly at many positions together than at each in turn.
    panel = approximate(function, around[0], around[-1], TIE, splits=0, sizes=(9, 17))[0]
    searched = panel if panel.resolved else function
    found = optimize.minimize_scalar(
        lambda x: -np.fmax(searched(np.array([best + width * x]))[0], -HUGE),
        bounds=(around[[0, -1]] - best) / width,
        method="bounded",
        options={"xatol": _PEAK_ERROR},
    )
    position = float(best + width * found.x)
    return max((float(height), float(best)), (float(np.fmax(function(np.array([position]))[0], -HUGE)), position))


class Adjusted(Curve):
    """A subclass supplies `_height`, and calls `_settle` once that works."""

    noise = TIE
    """Differences in `_height` below this mean nothing."""

    def __init__(self, profile: Profile) -> None:
        self.profile, self.likelihood, self.focus = profile, profile.likelihood, profile.focus

    @abstractmethod
    def _height(self, t: Array) -> Array:
        """Return the pooled curve at finite positions, up to a constant, with -inf where the focus cannot be."""

    def _find_peak(self, seeds: Iterable[tuple[float, float]] = ()) -> Peak:
        profile = self.profile
        known = [(t, profile.step) for t in (profile.anchor, *profile.other_peaks)]
        if profile.is_regular and profile.is_nearly_infinite:
            # Steps of so huge a standard error would pass over the profile's shoulder.
            ends = [end.position for piece in level_set(profile, 1.0) for end in piece if end.reason == "crossed"]
            known += [(t, abs(t - profile.anchor) / 8) for t in ends]
        return find_peak(self._height, Range(*self.focus.limits), [*known, *seeds], self.noise)

    @quiet
    def _settle(self, peak: Peak | None = None) -> None:
        """Set the estimate, and the point at which every curve is 0."""
        peak, profile = peak or self._find_peak(), self.profile
        self.peak, self.other_peaks, self._top = peak.position, peak.others, peak.height
        self.anchor, self.step = profile.anchor, profile.step
        if np.isfinite(self.peak):
            self.anchor = self.peak
            # A flat or separated profile has a step that may be far from this curve's standard error.
            for _ in range(5):
                curvature = 4 * (2 * self._top - self._height(self.peak + self.step * np.array([-0.5, 0.5])).sum())
                factor = float(np.clip(curvature**-0.5, 0.01, 5)) if 0 < curvature < np.inf else 1.0
                self.step *= factor
                if factor > 0.8:
                    break
        reference = np.array([peak.place])
        self.peak_theta, self._profile_top = profile.path(reference)[0], profile.pooled(reference)[0]

    def path(self, t: Array) -> Array:
        theta = self.profile.path(t)
        theta[t == self.peak] = self.peak_theta
        return theta

    @quiet
    def pooled(self, t: Array) -> Array:
        values, finite = np.full(len(t), -np.inf), np.isfinite(t)
        values[finite] = self._height(t[finite]) - self._top
        values[(t == self.peak) | ((values > 0) & (values < 3 * self.noise))] = 0
        return values

    @quiet
    def profile_part(self, t: Array) -> Array:
        """Return the profile, less its value at this curve's estimate."""
        return np.where(t == self.peak, 0, self.profile.pooled(t) - self._profile_top)

    def _shares(self) -> Array:
        """Return how many shares of the adjustment each term takes."""
        return self.likelihood.counts

    @quiet
    def terms(self, t: Array) -> Terms:
        own, pooled, counts = super().terms(t), self.pooled(t), self._shares()
        adjustment = np.nan_to_num(pooled - self.profile_part(t), nan=0, posinf=0, neginf=0) / counts.sum()
        undefined = ~np.isfinite(pooled)

        def evaluate(rows: Rows) -> Array:
            values = own(rows) + adjustment[:, None] * counts[rows]
            values[undefined] = pooled[undefined, None]
            return values

        return evaluate
