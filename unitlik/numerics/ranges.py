"""Intervals, and smooth maps from them to the real line, on which a density has no bounds."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from unitlik.numerics.arrays import Array

_ON_BOUND = 1e-6  # a point within this share of a step from a bound is on it


class Range(NamedTuple):
    """An interval with its increasing map to the line: the identity, a logarithm or a logit."""

    lower: float = -np.inf
    upper: float = np.inf

    @property
    def is_line(self) -> bool:
        return self.lower == -np.inf and self.upper == np.inf

    def within(self, other: "Range") -> "Range":
        """Return the intersection."""
        return Range(max(self.lower, other.lower), min(self.upper, other.upper))

    def free(self, x: Any) -> Array:
        """Return the images on the line: infinite at the ends of the range, and NaN beyond them."""
        if self.is_line:
            return np.asarray(x, float)
        above = np.log(x - self.lower) if self.lower > -np.inf else 0
        below = np.log(self.upper - x) if self.upper < np.inf else 0
        return np.asarray(above - below)

    def bounded(self, u: Any) -> Array:
        """Invert `free`."""
        if self.lower == -np.inf:
            return np.asarray(u if self.upper == np.inf else self.upper - np.exp(-u), float)
        if self.upper == np.inf:
            return np.asarray(self.lower + np.exp(u))
        gap = (self.upper - self.lower) * special.expit(-np.abs(u))
        return np.where(u < 0, self.lower + gap, self.upper - gap)

    def log_jacobian(self, u: Any) -> Array:
        """Return the log of the derivative of `bounded`."""
        if self.lower == -np.inf:
            return np.zeros(np.shape(u)) if self.upper == np.inf else -np.asarray(u)
        if self.upper == np.inf:
            return np.asarray(u)
        return np.log(self.upper - self.lower) + special.log_expit(u) + special.log_expit(-u)

    def inside(self, x: float, step: float) -> float:
        """Return `x`, or if it is on an end or beyond, a point about a step inside."""
        margin = min(step, (self.upper - self.lower) / 4)
        if x <= self.lower + _ON_BOUND * margin:
            return self.lower + margin
        return self.upper - margin if x >= self.upper - _ON_BOUND * margin else x

    def free_step(self, x: float, step: float) -> float:
        """Return the length on the line that matches a step at `x`. Near an end, it is at most 1."""
        return step if self.is_line else min(float(step * np.exp(-self.log_jacobian(self.free(x)))), 1.0)
