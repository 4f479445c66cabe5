"""Quantiles of a univariate density whose logarithm is known up to a constant.

The range is mapped to the real line, and each tail is followed by doubling steps until its mass is negligible. Adaptive
Gauss-Legendre panels then hold the density as Legendre series, whose integrals give the distribution function
(Davis and Rabinowitz 1984).
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import legendre

from unitlik.errors import SearchError
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.quadrature_rules import gauss_legendre
from unitlik.numerics.ranges import Range
from unitlik.numerics.roots import support_edge

# A tail is followed until its mass is this far below the rest, in logs.
_NEGLIGIBLE = 14.0
_DOUBLINGS = 44
_FIRST_STEP = 1.5  # two doublings then end a normal tail within the middle panel of an `Interpolant`
_STEEP, _LEAST_GROWTH = 2.0, 1.25  # after a fall of so many logs, the next step may be less than a doubling
_PANEL_TOLERANCE = 1e-7  # the last coefficients of a panel, relative to the total mass
_SAME_EDGE = 1e-11  # relative: an edge this close to a known bound is that bound
_LARGEST = 1e150  # an edge beyond this, or within its reciprocal of a bound, comes from overflow or underflow
_NODES = gauss_legendre(16, -1, 1).nodes
_TO_SERIES = np.linalg.inv(legendre.legvander(_NODES, 15))


class ImproperError(ValueError):
    """A density has no finite integral."""


def _growth(visited: list[float], log_masses: list[float], floor: float) -> float:
    """Return by how much to go further: twice, unless less should reach the floor. Far out, each value is costly."""
    before, distance = np.abs(np.subtract(visited[-2:], visited[0]))
    if len(visited) < 3 or not (fall := log_masses[-2] - log_masses[-1]) > _STEEP:
        return 2.0
    return float(np.clip(1.1 + (log_masses[-1] - floor) / fall * (1 - before / distance), _LEAST_GROWTH, 2))


class Distribution:
    """A normalised density, held as polynomials on panels that extend far into both tails.

    `starts` are pairs of a point where there may be mass and a length on which it varies there.
    """

    @quiet
    def __init__(self, log_density: Callable[[Array], Array], limits: Range, starts: Sequence[tuple[float, float]]):
        self._log_density, self.range = log_density, limits
        breaks = None
        while breaks is None:
            breaks = self._breaks(starts)
        self._integrate(breaks)

    def _log(self, u: Array) -> Array:
        """Return the log density on the line."""
        x = self.range.bounded(u)
        values, inside = np.full(len(u), -np.inf), (x > self.range.lower) & (x < self.range.upper)
        values[inside] = self._log_density(x[inside]) + self.range.log_jacobian(u[inside])
        return np.where(np.isnan(values), -np.inf, values)

    def _breaks(self, starts: Sequence[tuple[float, float]]) -> Array | None:
        """Return the ends of panels that cover the mass, or None after narrowing the range to an edge."""
        inner = [(self.range.inside(x, step), step) for x, step in starts if np.isfinite(x + step)]
        points, steps = np.array([(self.range.free(x), self.range.free_step(x, step)) for x, step in inner]).T
        masses = self._log(points) + np.log(steps)
        if not np.isfinite(masses.max()):
            raise SearchError("The posterior is 0 wherever it was looked for. Check that the prior allows the data.")
        top, breaks = masses.max(), []
        for start in np.argsort(-masses)[: np.sum(masses > top - 2 * _NEGLIGIBLE)]:
            for side in (-1, 1):
                visited, log_masses = [points[start]], [masses[start]]
                distance = steps[start] * _FIRST_STEP
                for _ in range(_DOUBLINGS):
                    visited.append(points[start] + side * distance)
                    log_masses.append(self._log(np.array(visited[-1:]))[0] + np.log(distance))
                    top = max(top, log_masses[-1])
                    if (
                        log_masses[-1] == -np.inf
                        and log_masses[-2] > top - _NEGLIGIBLE
                        and self._truncate(visited[-2], visited[-1], top)
                    ):
                        return None
                    if log_masses[-1] < min(top - _NEGLIGIBLE, log_masses[-2]):
                        break
                    # Each doubling must add less than the one before, or the sum has no limit.
                    if (
                        len(log_masses) > 16
                        and -0.01 < log_masses[-1] - log_masses[-2] > log_masses[-2] - log_masses[-3] - 0.01
                    ):
                        raise ImproperError
                    distance *= _growth(visited, log_masses, top - _NEGLIGIBLE)
                else:
                    if log_masses[-1] > top - 7:
                        raise ImproperError
                breaks += visited
        self._top = top
        return np.unique(breaks)

    def _truncate(self, inner: float, outer: float, top: float) -> bool:
        """Find where the density ends between two points. If it ends abruptly, end the range there."""
        side, floor = int(outer > inner), top - 2 * _NEGLIGIBLE - np.log(abs(outer - inner))
        last = support_edge(self._log, inner, outer, floor, _DOUBLINGS)
        if last is None:
            return False
        edge, known = float(self.range.bounded(last)), self.range[side]
        if not abs(edge) < _LARGEST or abs(edge - known) < 1 / _LARGEST + _SAME_EDGE * abs(edge):
            # This is the limit of floating point, and a proper density has vanished well before it.
            if self._log(np.array([last]))[0] > top - 5:
                raise ImproperError
            return False
        self.range = Range(self.range.lower, edge) if side else Range(edge, self.range.upper)
        return True

    def _integrate(self, breaks: Array) -> None:
        pending = np.c_[breaks[:-1], breaks[1:]]
        done: list[Array] = []
        for depth in range(14):
            half = np.diff(pending) / 2
            points = pending[:, :1] + half * (_NODES + 1)
            series = half * np.exp(self._log(points.ravel()).reshape(points.shape) - self._top) @ _TO_SERIES.T
            total = series[:, 0].sum() + sum(each[2] for each in done)
            # The cap on their number stops a noisy density from being split without end.
            rough = (np.abs(series[:, -2:]).sum(axis=1) > _PANEL_TOLERANCE * total) & (depth < 13) & (len(done) < 100)
            done += list(np.c_[pending, series][~rough])
            middles = pending[rough].mean(axis=1)
            pending = np.r_[np.c_[pending[rough, 0], middles], np.c_[middles, pending[rough, 1]]]
            if not len(pending):
                break
        table = np.array(sorted(done, key=lambda each: each[0]))
        fine = np.linspace(-1, 1, 257)
        within = legendre.legval(fine, legendre.legint(table[:, 2:].T, lbnd=-1))
        total = within[:, -1].sum()
        if not 0 < total < np.inf:
            raise SearchError("The posterior's peak was not found. Check that the prior is on the scale of the data.")
        self.log_mass = float(np.log(total) + self._top)
        self._points = (table[:, :1] + np.diff(table[:, :2]) * (fine + 1) / 2).ravel()
        before = np.cumsum(within[:, -1]) - within[:, -1]
        self._cdf = np.maximum.accumulate((before[:, None] + within).ravel() / total)

    @quiet
    def quantile(self, probabilities: Array) -> Array:
        return self.range.bounded(np.interp(probabilities, self._cdf, self._points))
