"""Extrapolating a function to a parameter's limit at infinity, where its own arithmetic would be all rounding.

A t density tends to the normal like 1 / df, and a negative binomial to the Poisson like 1 / size. Written with
log-gamma functions, both turn to noise long before they get there. So beyond a large value, each row is taken to be
a + b / parameter (Richardson extrapolation).
"""

from dataclasses import dataclass

import numpy as np

from unitlik.models.black_box import RowFunction
from unitlik.numerics.arrays import Array

# Rows whose second differences are below this are linear in the reciprocal.
_LINEAR = 1e-7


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
