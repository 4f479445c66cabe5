"""Piecewise Chebyshev interpolation of a costly smooth function.

On each panel, f(x) ≈ Σ cₖ Tₖ(x) through the Chebyshev points of the second kind. The last coefficients
estimate the error, and a panel on which they have not decayed gets more points or is split (Trefethen 2013).
It is split at a corner if it shows one, as in Pachón, Platte and Trefethen (2010).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.polynomial import chebyshev
from scipy import interpolate

from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import ROUNDING, TINY

_BESIDE_CORNER = 5  # the nodes on each side of a corner, whose two polynomials meet there
_AT_CORNER = 0.8  # the least share of the roughness of a panel that shows a corner


@cache
def unit_nodes(size: int) -> Array:
    """Return the Chebyshev points of the second kind on [-1, 1], in increasing order."""
    # The sine form is symmetric to the last bit, and 2n - 1 points contain the n points exactly.
    return np.sin(np.pi * (np.arange(size) / (size - 1) - 0.5))


@cache
def to_coefficients(size: int) -> Array:
    """Return the matrix that turns values at `size` nodes into Chebyshev coefficients."""
    return np.linalg.inv(chebyshev.chebvander(unit_nodes(size), size - 1))


def decay(values: Array) -> tuple[float, float]:
    """Return the size of the last Chebyshev coefficients of values (K, ...) at the nodes, and of those half way."""
    sizes, middle = np.abs(np.tensordot(to_coefficients(len(values)), values, 1)), len(values) // 2
    return sizes[-2:].max(initial=0), sizes[middle - 1 : middle + 1].max(initial=0) + TINY


def is_worth_doubling(tail: float, earlier: float, allowed: float) -> bool:
    """Twice the nodes would shrink the tail to about tail² / earlier. If that is far too much, halve the panel."""
    return tail**2 <= 30 * allowed * earlier


def basis_with_derivatives(x: Array, size: int) -> Array:
    """Return the first `size` Chebyshev polynomials and their first two derivatives at x, (..., 3, size)."""
    return (chebyshev.chebvander(x.ravel(), size - 1) @ _to_derivatives(size)).reshape(*x.shape, 3, size)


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


def _place_to_split(points: Array, values: Array) -> float:
    """Return any clear corner, such as a path has where a variance reaches 0, or else the middle."""
    size, values = _BESIDE_CORNER, values.reshape(len(points), -1)
    # Roughness is the scaled divided difference over a run of nodes. It is large only for runs that span a corner.
    runs = np.arange(len(points) - size)[:, None] + np.arange(size + 1)
    weights = 1 / (points[runs, None] - points[runs][:, None] + np.eye(size + 1)).prod(axis=2)
    roughness = np.linalg.norm(np.einsum("rk,rkm->rm", weights, values[runs]), axis=1) / np.abs(weights).sum(axis=1)
    across_gaps = np.convolve(roughness, np.ones(size))
    gap = int(np.argmax(across_gaps))
    if not (1 < gap < len(points) - 3 and across_gaps[gap] > _AT_CORNER * roughness.sum()):
        return float(points[len(points) // 2])
    # Beside the gap that holds the corner, the polynomials meet only at a node.
    shares = {each: _meeting(points, values, each) for each in range(gap - 1, gap + 2)}
    gap = min(shares, key=lambda each: abs(shares[each] - 0.5))
    return float(points[gap] + shares[gap] * (points[gap + 1] - points[gap]))


def _meeting(points: Array, values: Array, gap: int) -> float:
    """Return the share of the way across a gap between nodes at which polynomials from its two sides come closest."""
    t, size = np.linspace(points[gap], points[gap + 1], 2001), _BESIDE_CORNER
    sides = slice(max(gap + 1 - size, 0), gap + 1), slice(gap + 1, gap + 1 + size)
    left, right = (interpolate.krogh_interpolate(points[side], values[side], t) for side in sides)
    return float(np.argmin(np.linalg.norm(left - right, axis=1)) / (len(t) - 1))


def approximate(
    function: Callable[[Array], Array],
    lower: float,
    upper: float,
    tolerance: float,
    splits: int = 6,
    sizes: tuple[int, ...] = (9, 17, 33),
) -> list[Panel]:
    """Cover a range with panels, in order, on which `function` (K,) -> (K, ...) is a polynomial.

    A panel that misses the tolerance is split up to `splits` times, and then kept as not resolved.
    """
    known: dict[float, Array] = {}
    panels: list[Panel] = []
    # All the panels that are still open are evaluated in one call, since the function may solve them as a batch.
    waiting = [(nodes(lower, upper, sizes[0]), splits)]
    while waiting:
        if new := sorted({x for points, _ in waiting for x in points.tolist()} - known.keys()):
            known.update(zip(new, function(np.array(new)), strict=True))
        current, waiting = waiting, []
        for points, left in current:
            values, size = np.array([known[x] for x in points.tolist()]), len(points)
            tail, earlier = decay(values)
            allowed = tolerance + ROUNDING * np.abs(values).max(initial=0)
            # A panel that is left unresolved after its last split is still used, so it gets every node.
            doubles = size == sizes[0] or is_worth_doubling(tail, earlier, allowed) or splits > left == 0
            if not tail < allowed and size < sizes[-1] and doubles:
                waiting.append((nodes(points[0], points[-1], 2 * size - 1), left))
            elif tail < allowed or not left:
                panels.append(Panel(points, values, bool(tail < allowed)))
            else:
                ends = points[0], _place_to_split(points, values), points[-1]
                waiting += [(nodes(a, b, sizes[0]), left - 1) for a, b in pairwise(ends)]
    return sorted(panels, key=lambda panel: panel.nodes[0])
