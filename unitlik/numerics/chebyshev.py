"""Piecewise Chebyshev interpolation of a costly smooth function.

On each panel, f(x) ≈ Σ cₖ Tₖ(x) through the Chebyshev points of the second kind. The last coefficients
estimate the error, and a panel on which they have not decayed gets more points or is halved (Trefethen 2013).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev

from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import ROUNDING


@cache
def unit_nodes(size: int) -> Array:
    """Return the Chebyshev points of the second kind on [-1, 1], in increasing order."""
    # The sine form is symmetric to the last bit, and 2n - 1 points contain the n points exactly.
    return np.sin(np.pi * (np.arange(size) / (size - 1) - 0.5))


@cache
def to_coefficients(size: int) -> Array:
    """Return the matrix that turns values at `size` nodes into Chebyshev coefficients."""
    return np.linalg.inv(chebyshev.chebvander(unit_nodes(size), size - 1))


def coefficient_sizes(values: Array) -> Array:
    """Return the absolute Chebyshev coefficients of values (K, ...) at the nodes."""
    return np.abs(np.tensordot(to_coefficients(len(values)), values, 1))


def basis_with_derivatives(x: Array, size: int) -> Array:
    """Return the first `size` Chebyshev polynomials and their first two derivatives at x, (..., 3, size)."""
    return (np.cos(np.arccos(x[..., None]) * np.arange(size)) @ _to_derivatives(size)).reshape(*x.shape, 3, size)


@cache
def _to_derivatives(size: int) -> Array:
    return np.hstack([np.pad(chebyshev.chebder(np.eye(size), order), ((0, order), (0, 0))) for order in range(3)])


def nodes(lower: float, upper: float, size: int) -> Array:
    """Return the Chebyshev points of an interval, with its ends exact."""
    inner = (lower + upper) / 2 + (upper - lower) / 2 * unit_nodes(size)[1:-1]
    return np.concatenate([[lower], inner, [upper]])


@dataclass(frozen=True, eq=False)
class Panel:
    """A polynomial through `values` (K, ...) at the Chebyshev `nodes` of one interval."""

    nodes: Array
    values: Array
    resolved: bool

    def weights(self, t: Array) -> Array:
        """Return the matrix (len(t), K) that turns values at the nodes into values at t."""
        lower, upper, size = self.nodes[0], self.nodes[-1], len(self.nodes)
        return chebyshev.chebvander((2 * t - lower - upper) / (upper - lower), size - 1) @ to_coefficients(size)

    def __call__(self, t: Array) -> Array:
        return np.tensordot(self.weights(t), self.values, 1)

    def covers(self, t: Array) -> Array:
        return (t >= self.nodes[0]) & (t <= self.nodes[-1])


def approximate(
    function: Callable[[Array], Array],
    lower: float,
    upper: float,
    tolerance: float,
    splits: int = 6,
    sizes: tuple[int, ...] = (9, 17, 33),
) -> list[Panel]:
    """Cover a range with panels, in order, on which `function` (K,) -> (K, ...) is a polynomial.

    A panel that misses the tolerance is halved up to `splits` times, and then kept as not resolved.
    """
    values = np.empty(0)
    for size in sizes:
        points = nodes(lower, upper, size)
        if len(values):
            values = np.insert(values, np.arange(1, len(values)), function(points[1::2]), axis=0)
        else:
            values = function(points)
        tail = coefficient_sizes(values)[-2:].max(initial=0)
        if tail < tolerance + ROUNDING * np.abs(values).max(initial=0):
            return [Panel(points, values, True)]
    if not splits:
        return [Panel(points, values, False)]
    middle = points[size // 2]
    halves = (lower, middle), (middle, upper)
    return [panel for a, b in halves for panel in approximate(function, a, b, tolerance, splits - 1, sizes)]
