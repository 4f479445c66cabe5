"""From the log density of one quantity, known up to a constant, to its quantiles."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import legendre

from unitlik.errors import SearchError
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.ranges import Range

# A tail is followed until its mass is this far below the rest, in logs.
_NEGLIGIBLE = 14.0
_DOUBLINGS = 44
_NODES, _WEIGHTS = legendre.leggauss(16)
_TO_SERIES = np.linalg.inv(legendre.legvander(_NODES, 15))


class ImproperError(ValueError):
    """A density has no finite integral."""


class Distribution:
    """A normalised density, held as polynomials on stretches that reach far into both tails.

    `seeds` are pairs of a place where there may be mass and a length on which it varies there.
    """

    @quiet
    def __init__(self, log_density: Callable[[Array], Array], limits: Range, seeds: Sequence[tuple[float, float]]):
        self._log_density, self.range = log_density, limits
        breaks = None
        while breaks is None:
            breaks = self._breaks(seeds)
        self._integrate(breaks)

    def _log(self, u: Array) -> Array:
        """Return the log density on the line."""
        x = self.range.bounded(u)
        values, inside = np.full(len(u), -np.inf), (x > self.range.lower) & (x < self.range.upper)
        values[inside] = self._log_density(x[inside]) + self.range.log_jacobian(u[inside])
        return np.where(np.isnan(values), -np.inf, values)

    def _breaks(self, seeds: Sequence[tuple[float, float]]) -> Array | None:
        """Return places that cover the mass, or None after finding that the range is narrower than was known."""
        inner = [(self.range.inside(x, step), step) for x, step in seeds if np.isfinite(x + step)]
        places, steps = np.array([(self.range.free(x), self.range.free_step(x, step)) for x, step in inner]).T
        masses = self._log(places) + np.log(steps)
        if not np.isfinite(masses.max()):
            raise SearchError("The posterior is 0 wherever it was looked for. Check that the prior allows the data.")
        top, breaks = masses.max(), []
        for seed in np.argsort(-masses)[: np.sum(masses > top - 2 * _NEGLIGIBLE)]:
            for side in (-1, 1):
                walked, heights = [places[seed]], [masses[seed]]
                for distance in steps[seed] * 1.7 * 2.0 ** np.arange(_DOUBLINGS):
                    walked.append(places[seed] + side * distance)
                    heights.append(self._log(np.array(walked[-1:]))[0] + np.log(distance))
                    top = max(top, heights[-1])
                    if (
                        heights[-1] == -np.inf
                        and heights[-2] > top - _NEGLIGIBLE
                        and self._narrow(walked[-2], walked[-1], top)
                    ):
                        return None
                    if heights[-1] < min(top - _NEGLIGIBLE, heights[-2]):
                        break
                    # Each doubling must add less than the one before, or the sum has no limit.
                    if len(heights) > 16 and -0.01 < heights[-1] - heights[-2] > heights[-2] - heights[-3] - 0.01:
                        raise ImproperError
                else:
                    if heights[-1] > top - 7:
                        raise ImproperError
                breaks += walked
        self._top = top
        return np.unique(breaks)

    def _narrow(self, inner: float, outer: float, top: float) -> bool:
        """Find where the density ends between two places. If it ends abruptly, end the range there."""
        side, span = int(outer > inner), abs(outer - inner)
        for _ in range(44):
            middle = (inner + outer) / 2
            height = self._log(np.array([middle]))[0]
            if -np.inf < height < top - 2 * _NEGLIGIBLE - np.log(span):
                return False
            inner, outer = (middle, outer) if height > -np.inf else (inner, middle)
        edge, known = float(self.range.bounded(inner)), self.range[side]
        if not abs(edge) < 1e150 or abs(edge - known) < 1e-150 + 1e-11 * abs(edge):
            # Only floating point ends here, so the density should have faded already.
            if self._log(np.array([inner]))[0] > top - 5:
                raise ImproperError
            return False
        self.range = Range(self.range.lower, edge) if side else Range(edge, self.range.upper)
        return True

    def _integrate(self, breaks: Array) -> None:
        pending = np.c_[breaks[:-1], breaks[1:]]
        done: list[Array] = []
        for depth in range(14):
            half = np.diff(pending) / 2
            places = pending[:, :1] + half * (_NODES + 1)
            series = half * np.exp(self._log(places.ravel()).reshape(places.shape) - self._top) @ _TO_SERIES.T
            total = series[:, 0].sum() + sum(each[2] for each in done)
            # The cap on their number stops a noisy density from being split without end.
            rough = (np.abs(series[:, -2:]).sum(axis=1) > 1e-7 * total) & (depth < 13) & (len(done) < 100)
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
        self._places = (table[:, :1] + np.diff(table[:, :2]) * (fine + 1) / 2).ravel()
        before = np.cumsum(within[:, -1]) - within[:, -1]
        self._shares = np.maximum.accumulate((before[:, None] + within).ravel() / total)

    @quiet
    def quantile(self, shares: Array) -> Array:
        return self.range.bounded(np.interp(shares, self._shares, self._places))
