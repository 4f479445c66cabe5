"""Continuing a user's function to its limits at infinity, where its own arithmetic breaks down.

A t density tends to the normal like 1 / df, and a negative binomial to the Poisson like 1 / size. Written with
log-gamma functions, both turn to noise long before they get there. So beyond a large value, each row is taken to be
a + b / parameter (Richardson extrapolation).

An outcome that is all but certain has a log-probability of 0, but y log(p) + (1 - y) log(1 - p) is NaN once p rounds
to 1. Taking that for the edge of the valid parameters would turn an infinite estimate into a finite one.
"""

from dataclasses import dataclass

import numpy as np

from unitlik.models.black_box import RowFunction
from unitlik.numerics.arrays import Array

# Rows whose second differences are below this are linear in the reciprocal.
_LINEAR = 1e-7
# A row that gets this close to 0 before it turns to NaN is certain.
_CERTAIN = 1e-6
# Depths for the bisection. Under a cloglog link a row is that close, and not yet NaN, over only a tenth of the way.
_FIRST_DEPTH, _DEPTH_ERROR, _DEEPEST = 0.5, 0.05, 700
# A row that is further from 0 than this times the square of the depth that is left has met a true edge.
_FASTEST_RISE = 3


@dataclass(frozen=True, eq=False)
class Extrapolated:
    """A function whose rows, once one parameter exceeds `last`, are extrapolated linearly in its reciprocal."""

    function: RowFunction
    place: int
    last: float

    def __call__(self, theta: Array) -> Array:
        if theta[self.place] <= self.last:
            return self.function(theta)
        first, before, at = (self.function(_with(theta, self.place, self.last / part)) for part in (3, 2, 1))
        # Other parameters may have grown with this one, so check that the rows are still linear in its reciprocal.
        if not np.abs(first - 2 * before + at).max() < _LINEAR:
            return self.function(theta)
        return at + (at - before) * (1 - self.last / theta[self.place])


@dataclass(frozen=True, eq=False)
class CertainAsZero:
    """A function whose NaN rows are 0 wherever they rose to 0 on the way from `start`."""

    function: RowFunction
    start: Array

    def __call__(self, theta: Array) -> Array:
        values = self.function(theta)
        rows = np.flatnonzero(np.isnan(values))
        # Bisect for where each row turns to NaN. A point at a depth d is exp(-d) of the way from `start`.
        # Each row keeps the depths that bracket that place, and its gap from 0 at the valid one.
        nan_at, (valid_at, gaps) = np.zeros(len(rows)), np.full((2, len(rows)), np.inf)
        while len(rows):
            depth = min((nan_at[0] + valid_at[0]) / 2, 2 * nan_at[0] + _FIRST_DEPTH)
            sizes = np.abs(self.function(self.start + np.exp(-depth) * (theta - self.start))[rows])
            within = (nan_at < depth) & (depth < valid_at)
            found = within & ~np.isnan(sizes)
            nan_at[within & ~found], valid_at[found], gaps[found] = depth, depth, sizes[found]
            values[rows[gaps < _CERTAIN]] = 0
            may_rise = (valid_at - nan_at > _DEPTH_ERROR) & (gaps <= _FASTEST_RISE * (valid_at - nan_at) ** 2)
            going = (gaps >= _CERTAIN) & may_rise & (nan_at < _DEEPEST)
            rows, nan_at, valid_at, gaps = rows[going], nan_at[going], valid_at[going], gaps[going]
        return values


def _with(theta: Array, place: int, value: float) -> Array:
    moved = theta.copy()
    moved[place] = value
    return moved


def continued(function: RowFunction, start: Array, place: int) -> RowFunction:
    """Return the function, extrapolated in a parameter if its distance from a limit is proportional to 1 / it."""
    values = max(start[place], 1) * 10.0 ** np.arange(8)
    gaps = np.abs(np.diff([function(_with(start, place, value)) for value in values], axis=0)).max(axis=1)
    # Each tenfold rise must shrink the change tenfold.
    steady = np.flatnonzero(np.abs(gaps[:-1] / gaps[1:] - 10) < 0.1)
    return Extrapolated(function, place, values[steady[0] + 2]) if len(steady) else function
