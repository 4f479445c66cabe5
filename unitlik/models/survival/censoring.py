"""Censoring times for simulated data, by the conditional bootstrap (Davison and Hinkley 1997, chapter 7).

A row that was censored keeps its time. For any other the censoring time is known only to be later than its event, so
it is drawn from the Kaplan-Meier estimate of the censoring distribution beyond that.
"""

import numpy as np

from unitlik.numerics.arrays import Array

_CERTAIN = 40.0
"""A cumulative hazard that no draw outlasts."""


class Censoring:
    """Rows followed over (first, last], where times are ranks from 0 to `size`."""

    def __init__(self, first: Array, last: Array, censored: Array, size: int) -> None:
        self._last, self._open = last, np.flatnonzero(~censored)

        def count(ranks: Array) -> Array:
            return np.bincount(ranks, minlength=size + 2)

        lost = count(last[censored & (last > first)])
        # Where both fall at one time, events come before censoring.
        exposed = np.cumsum(count(first + 1) - count(last + censored))
        hazards = -np.log(np.maximum(1 - lost / np.maximum(exposed, 1), np.exp(-_CERTAIN)))
        self._cumulative = np.cumsum(hazards[: size + 1])

    def draw(self, rng: np.random.Generator) -> Array:
        """Return the rank at which each row is censored, or `size + 1` if it never is."""
        ranks = self._last.copy()
        reached = self._cumulative[ranks[self._open] - 1] + rng.standard_exponential(len(self._open))
        ranks[self._open] = np.searchsorted(self._cumulative, reached)
        return ranks


def censored_like(
    times: Array, lower: Array, upper: Array, entry: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the ends between which new times would be recorded, in a study that recorded (lower, upper].

    A row that was seen at two visits goes on being seen at that spacing. One with an open end borrows the spacing of
    another row, which is 0 where times are exact. If no row has two ends, each was seen only at its own one visit.
    """
    right, left = np.isinf(upper), (lower == 0) & np.isfinite(upper)
    visit, closed = np.where(left, upper, lower), ~(right | left)
    if not closed.any():
        return np.where(times > visit, visit, 0), np.where(times > visit, np.inf, visit)
    spacing = upper - lower
    spacing[~closed] = rng.choice(spacing[closed], (~closed).sum())
    latest = np.where(spacing > 0, visit + np.ceil((times - visit) / spacing) * spacing, times)
    earliest = np.maximum(latest - spacing, 0)
    if left.any():
        # A detection limit is a censoring time with the axis reversed.
        limit = -_censoring_times(np.full(len(times), -np.inf), -visit, left, rng)
        earliest, latest = np.where(times <= limit, 0, earliest), np.where(times <= limit, limit, latest)
    if right.any():
        end = np.minimum(
            _censoring_times(entry, np.where(right, lower, upper), right, rng), upper[~right].max(initial=lower.max())
        )
        earliest, latest = np.where(times > end, end, earliest), np.where(times > end, np.inf, latest)
    return earliest, latest


def _censoring_times(entry: Array, time: Array, censored: Array, rng: np.random.Generator) -> Array:
    values, ranks = np.unique(time, return_inverse=True)
    drawn = Censoring(np.searchsorted(values, entry, "right"), ranks + 1, censored, len(values)).draw(rng)
    return np.append(values, np.inf)[drawn - 1]
