"""From a user's start to near a maximum in few calls of their function: BHHH (Berndt, Hall, Hall and Hausman 1974).

The rows' scores s cost no more calls than the gradient does, and Σ ss' estimates the information. A step is
(Σ ss')⁻¹ Σ s, corrected by the last few secants as in L-BFGS (Nocedal 1980). `TrustRegion` finishes the search.
SciPy's BFGS must learn the curvature from secants alone, and takes up to several times as many calls.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from unitlik.inference.solver.geometry import norms
from unitlik.models.black_box import RowFunction
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import TINY

_MAX_STEPS = 60
_SECANTS = 6
_MAX_LOG_DISTANCE = 100  # from a bound
# A direction is rescaled until the length of its scores is within this factor of 1.
_WELL_SCALED = 1e2
# The limits of one rescaling, and the factor for a direction that has left the valid parameters.
_RESCALING, _RETREAT = (1e-5, 1e5), -1e-3
# The relative error of a search along one coordinate.
_ROUGHLY = 1e-3
# The differences cannot resolve a direction with less than this share of the largest information.
_RESOLVED = 1e-10
# The search ends when the slope along the step is small, and what will be left of it is, per row or in all.
_SMALL_SLOPE, _LEFT_PER_ROW, _LEFT = 1e-2, 3e-10, 3e-6
# A gain below this share of the log-likelihood is no progress.
_STALLED = 1e-6
# The shortest difference step: in standard errors, and as a share of the length of the rows' values.
_MIN_DIFFERENCE, _MIN_RELATIVE_DIFFERENCE = 1e-7, 1e-9
_EPSILON = 2e-16


class Unbounded:
    """Coordinates without bounds: the logarithm of the distance to a bound, or the logit between two."""

    def __init__(self, bounds: tuple[Array, Array]) -> None:
        self.lower, self.upper = bounds
        below, above = np.isfinite(bounds)
        self.both, self.one = below & above, below ^ above
        self.edge, self.side = np.where(below, self.lower, self.upper), np.where(below, 1, -1)

    def theta(self, u: Array) -> Array:
        theta = np.where(self.one, self.edge + self.side * np.exp(u), u)
        if not self.both.any():
            return theta
        between = self.lower + (self.upper - self.lower) * special.expit(u)
        return np.where(self.both, np.minimum(between, self.upper), theta)

    def free(self, theta: Array) -> Array:
        """Return the coordinates of a point, or of one well inside if it is on a bound."""
        u = np.where(self.one, np.log(self.side * (theta - self.edge)), theta)
        u = np.where(self.both, special.logit((theta - self.lower) / (self.upper - self.lower)), u)
        return np.where(np.isinf(u), 4 * np.sign(u), u)

    def rate(self, u: Array) -> Array:
        rate = np.where(self.one, self.side * np.exp(u), 1)
        return np.where(self.both, (self.upper - self.lower) * special.expit(u) * special.expit(-u), rate)


class BhhhResult(NamedTuple):
    """Where a search ended."""

    theta: Array
    loglik: float
    whitening: Array | None
    """Directions in which the rows' scores have the products I. None if the search did not converge."""


class Bhhh:
    """One search. `known` says whether a point is as good as at a maximum that has been found before."""

    def __init__(
        self, function: RowFunction, bounds: tuple[Array, Array], known: Callable[[Array], bool] = lambda _: False
    ) -> None:
        self.function, self.space, self.known = function, Unbounded(bounds), known

    def _at(self, u: Array) -> tuple[Array, float]:
        rows = self.function(self.space.theta(u))
        total = rows.sum()
        return rows, total if np.isfinite(total) and not (u[self.space.one] > _MAX_LOG_DISTANCE).any() else -np.inf

    def _scores(self, u: Array, rows: Array, directions: Array) -> tuple[Array, Array]:
        """Return the rows' scores, (q, n), and the directions, rescaled where rounding or curvature blurred them."""
        wanted, directions = _difference_step(rows), directions.copy()
        scores = np.zeros((directions.shape[1], len(rows)))
        points = self.space.theta(u + wanted * directions.T)
        for score, direction, point in zip(scores, directions.T, points, strict=True):
            given = direction.copy()
            for _ in range(5):
                np.subtract(self.function(point), rows, out=score)
                size = np.sqrt(score @ score) / wanted
                if 1 / _WELL_SCALED < size < _WELL_SCALED:
                    break
                direction *= np.clip(1 / size, *_RESCALING) if np.isfinite(size) else _RETREAT
                point = self.space.theta(u + wanted * direction)
            else:
                direction[:], score[:] = given, 0
        scores *= 1 / wanted
        return scores, directions

    def run(self, start: Array) -> BhhhResult:
        u = self.space.free(start)
        rows, value = self._at(u)
        bounded = self.space.one | self.space.both
        directions = np.diag(np.where(bounded | (u == 0), 1, np.abs(u)))
        directions /= max(np.sqrt(len(rows)), 1e4 * _difference_step(rows))
        secants: list[tuple[Array, Array]] = []
        last: tuple[Array, Array] | None = None
        last_slope = np.inf
        for _ in range(_MAX_STEPS if np.isfinite(value) else 0):
            scores, directions = self._scores(u, rows, directions)
            products = scores @ scores.T
            if not (np.isfinite(products).all() and np.isfinite(directions).all() and products.any()):
                break
            reach = norms(directions).clip(TINY)
            gradient = np.linalg.lstsq(directions.T / reach, scores.sum(axis=1), rcond=None)[0] / reach
            sizes, axes = np.linalg.eigh(products)
            # Directions that the differences cannot resolve may be aliased, and are left to `TrustRegion`.
            clear = sizes > _RESOLVED * sizes[-1]
            resolved = directions @ axes[:, clear] / np.sqrt(sizes[clear])
            directions = resolved if clear.all() else directions
            if last is not None and (u - last[0]) @ (last[1] - gradient) > 0:
                secants = [*secants[1 - _SECANTS :], (u - last[0], last[1] - gradient)]
            step = _quasi_newton(gradient, resolved, secants)
            slope = float(step @ gradient)
            # Steps shrink at least as fast as they have been doing, which says how much the next one leaves.
            left, last_slope = slope * min(slope / last_slope, 1) if secants else slope, slope
            if left < min(_LEFT_PER_ROW * len(rows), _LEFT) and slope < _SMALL_SLOPE:
                if np.abs(step[bounded]).max(initial=0) > 1:
                    break  # a parameter is on its way to a bound or to infinity
                whitening = self.space.rate(u)[:, None] * directions if clear.all() else None
                return BhhhResult(self.space.theta(u + step), value + slope / 2, whitening)
            step *= min(1, 3 / np.abs(step[bounded]).max(initial=TINY))
            moved, rows, higher = self._line_search(u, rows, value, step, float(step @ gradient))
            # Far from the data the scores' products overstate the curvature without limit, and steps get nowhere.
            if slope > 0.95 * len(rows) or (slope > 1 and higher - value < _STALLED * abs(value) - 10):
                moved = self._coordinate_search(
                    moved, np.where(bounded, np.sign(gradient), 0.1 * abs(value) / gradient)
                )
                rows, higher = self._at(moved)
            if not higher > value:
                break
            # A secant over a long way says little about the curvature at its end.
            local = higher - value < 2 + 0.02 * len(rows)
            last, secants = ((u, gradient), secants) if local else (None, [])
            u, value = moved, higher
            if self.known(self.space.theta(u)):
                break
        return BhhhResult(self.space.theta(u), value, None)

    def _coordinate_search(self, u: Array, guesses: Array) -> Array:
        """Maximise roughly in one coordinate after another, each from a guess at how far it has to go."""

        def objective(length: float, origin: Array, move: Array) -> float:
            return float(np.arcsinh(min(-self._at(origin + length * move)[1], 1e300)))

        for move in np.diag(np.where(np.isfinite(guesses), guesses, 0)):
            found = optimize.minimize_scalar(
                objective, (0, 1), args=(u, move), options={"maxiter": 12, "xtol": _ROUGHLY}
            )
            if found.fun < objective(0, u, move):
                u = u + found.x * move
        return u

    def _line_search(
        self, u: Array, rows: Array, value: float, step: Array, slope: float
    ) -> tuple[Array, Array, float]:
        """Return a higher point along a step, with its rows and their sum, by quadratic interpolation."""
        best, length, too_long = (u, rows, value), 1.0, np.inf
        for _ in range(25):
            rows, found = self._at(u + length * step)
            gained = found > best[2]
            if gained:
                best = u + length * step, rows, found
            elif best[2] > value:
                break
            else:
                too_long = length
            # Where the parabola through the slope and this value peaks, as a multiple of the length.
            peak = 0.5 / max(1 - (found - value) / (slope * length), 0.1)
            if gained and (0.7 < peak < 1.4 or length * peak > too_long):
                break
            length *= max(peak, 0.1)
        return best


def _difference_step(rows: Array) -> float:
    """Return a step, in standard errors, that is well clear of the rounding in these values."""
    length = float(norms(rows))
    return max(np.sqrt(_EPSILON * np.sqrt(len(rows)) * length), _MIN_RELATIVE_DIFFERENCE * length, _MIN_DIFFERENCE)


def _quasi_newton(gradient: Array, whitening: Array, secants: list[tuple[Array, Array]]) -> Array:
    """Return the step under the scores' curvature, after a BFGS update for each secant."""
    if not secants:
        return whitening @ (gradient @ whitening)
    move, change = secants[-1]
    weight = move @ gradient / (move @ change)
    step = _quasi_newton(gradient - weight * change, whitening, secants[:-1])
    return step + move * (weight - change @ step / (move @ change))
