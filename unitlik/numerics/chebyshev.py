"""Replacing a costly smooth function by polynomials that are checked against it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev

from unitlik.numerics.arrays import Array


@cache
def _unit_nodes(size: int) -> Array:
    # The sine form is symmetric to the last bit, and each size contains the nodes of the one before.
    return np.sin(np.pi * (np.arange(size) / (size - 1) - 0.5))


@cache
def to_coefficients(size: int) -> Array:
    """Return the matrix that turns values at `size` nodes into Chebyshev coefficients."""
    return np.linalg.inv(chebyshev.chebvander(_unit_nodes(size), size - 1))


def nodes(lower: float, upper: float, size: int) -> Array:
    inner = (lower + upper) / 2 + (upper - lower) / 2 * _unit_nodes(size)[1:-1]
    return np.concatenate([[lower], inner, [upper]])


@dataclass(frozen=True, eq=False)
class Panel:
    """A polynomial through `values` (K, ...) at the Chebyshev `nodes` of one stretch."""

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
        places = nodes(lower, upper, size)
        if len(values):
            values = np.insert(values, np.arange(1, len(values)), function(places[1::2]), axis=0)
        else:
            values = function(places)
        tail = np.abs(np.tensordot(to_coefficients(size)[-2:], values, 1)).max(initial=0)
        if tail < tolerance + 1e-12 * np.abs(values).max(initial=0):
            return [Panel(places, values, True)]
    if not splits:
        return [Panel(places, values, False)]
    middle = places[size // 2]
    halves = (lower, middle), (middle, upper)
    return [panel for a, b in halves for panel in approximate(function, a, b, tolerance, splits - 1, sizes)]
