"""Maximising a likelihood with kinks, steps or edges, where Newton's method fails.

Two methods take turns. BFGS with a weak Wolfe line search follows kinks (Lewis and Overton 2013); SciPy's BFGS asks
for the strong Wolfe conditions, which may have no solution at a kink. The simplex of Nelder and Mead (1965) crosses
steps and edges.
"""

import numpy as np
from scipy import optimize

from unitlik.focus.base import Focus
from unitlik.inference.solver.geometry import complement, norms, project, valid_loglik
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array, scattered
from unitlik.numerics.tolerances import TIE, TINY

_MAX_ROUNDS = 40
# In more directions than this, the search is too slow to try unless the likelihood is known to need it.
_MAX_DIRECTIONS = 10

# Lengths, in standard errors.
_DIFFERENCE_STEP = 2e-8
_SIMPLEX_TOLERANCE, _SIMPLEX_AT_KINK = 1e-7, 1e-5
_SPIKE_WIDTH, _ON_BOUND, _STATIONARY, _DIVERGED = 1e-6, 1e-6, 1e-3, 1e12

# A fall in the log-likelihood of more than this, within `_SPIKE_WIDTH` on both sides, marks a spike.
_SPIKE_FALL = 1e-2
_VALUE_ROUNDING = 1e-14
# The weak Wolfe conditions: the least share of the predicted gain, and the most of the slope that may remain.
_SUFFICIENT_GAIN, _REMAINING_SLOPE = 1e-4, 0.9


class NonsmoothSearch:
    """A search from `theta` on its level of the focus, or among all points if there is no focus."""

    def __init__(self, likelihood: Likelihood, theta: Array, focus: Focus | None, t: float) -> None:
        self.likelihood, self.theta, self.focus, self.t = likelihood, theta, focus, np.array([t])
        self.directions = basis = likelihood.basis
        if focus is not None:
            self.directions = basis @ complement(np.nan_to_num(focus.level(theta[None], self.t).gradient @ basis))

    def point(self, steps: Array) -> tuple[Array, float]:
        """Return where some steps lead, and the log-likelihood there."""
        theta, basis = self.theta + self.directions @ steps, self.likelihood.basis
        if self.focus is not None and not self.focus.flat_levels:
            moved, arrived = project(self.focus, theta[None], self.t, basis, basis)
            theta = moved[0] if arrived[0] else theta * np.nan
        elif self.focus is not None:
            theta = self.focus.snap(theta[None], self.t)[0]
        return theta, valid_loglik(self.likelihood, theta)

    def any_valid(self) -> tuple[Array, float]:
        """Return a valid point, if looking around at many distances finds one."""
        size = self.directions.shape[1]
        spread = scattered(48, size) if size else ()
        for steps, radius in zip(spread, np.geomspace(1e-2, 1e3, 48), strict=False):
            for theta, value in map(self.point, (radius * steps, -radius * steps)):
                if np.isfinite(value):
                    return theta, value
        return self.theta, -np.inf

    def loglik(self, steps: Array) -> float:
        return self.point(steps)[1]

    def run(self) -> tuple[Array, float] | None:
        """Return a local maximum and its value, or None if the search does not settle.

        Either method can stall, so they alternate, with the simplex rotated each time, until that gains nothing.
        """
        size, rng = self.directions.shape[1], np.random.default_rng(0)
        best, height = np.zeros(size), self.loglik(np.zeros(size))
        if not size:
            return (self.theta, height) if np.isfinite(height) else None
        if size > _MAX_DIRECTIONS and self.likelihood.hints.smooth is None:
            return None
        if self.focus is not None:
            # The overall maximum may be on a narrow step that continuation has left, so try a start from there too.
            alone = np.diag(norms(self.likelihood.basis))
            other = project(self.focus, self.likelihood.start[None], self.t, alone, alone)[0][0]
            reach = norms(self.directions).clip(TINY)
            steps = np.linalg.lstsq(self.directions / reach[:, None], (other - self.theta) / reach, rcond=None)[0]
            if self.loglik(steps) > height:
                best, height = steps, self.loglik(steps)
        edge, idle = 1.0, 0
        for attempt in range(_MAX_ROUNDS):
            if not np.isfinite(height) or np.abs(best).max() > _DIVERGED:
                break
            best, reached, at_kink = self._bfgs(best, height)
            edges = np.linalg.qr(rng.standard_normal((size, size)))[0] * (_SIMPLEX_AT_KINK if at_kink else edge)
            options = {"initial_simplex": np.r_[[best], best + edges], "xatol": _SIMPLEX_TOLERANCE, "fatol": np.inf}
            found = optimize.minimize(
                lambda steps: -self.loglik(steps), best, method="Nelder-Mead", options=options | {"adaptive": size > 2}
            )
            gain = -found.fun - (reached if at_kink else height)
            best, height, edge = found.x, -found.fun, (0.03, 0.3)[attempt % 2]
            negligible = (10 * TIE if at_kink else TIE) + _VALUE_ROUNDING * abs(height)
            idle = idle + 1 if found.success and gain < negligible else 0
            if self._is_spike(best, height):
                break
            if idle > (0 if at_kink or size == 1 else 2):
                return self._snapped(*self.point(best))
        return None

    def _is_spike(self, steps: Array, height: float) -> bool:
        """Return whether the likelihood falls abruptly on both sides, as where it is unbounded."""
        moves = _SPIKE_WIDTH * np.eye(len(steps))
        drops = height - np.array([[self.loglik(steps + move), self.loglik(steps - move)] for move in moves])
        return bool(((drops.min(axis=1) > _SPIKE_FALL) & (drops.min(axis=1) < np.inf)).any() or not np.isfinite(height))

    def _bfgs(self, steps: Array, height: float) -> tuple[Array, float, bool]:
        """Maximise by BFGS. Return the point, its value, and whether it ended at a kink, not a step or an edge."""
        unit = np.eye(len(steps))

        def slopes(at: Array, value: float, along: Array) -> Array:
            return np.array([self.loglik(at + _DIFFERENCE_STEP * each) - value for each in along]) / _DIFFERENCE_STEP

        gradient, inverse = slopes(steps, height, unit), unit
        sloping = bool(gradient.all())
        for _ in range(60 * len(steps)):
            move = inverse @ gradient
            distance = float(norms(move))
            if not (sloping and np.isfinite(distance)):
                return steps, height, False
            short, long, length, slope = 0.0, np.inf, 1.0, move @ gradient
            while _DIFFERENCE_STEP < (min(long, 2 * length) - short) * distance < _DIVERGED:
                value = self.loglik(steps + length * move)
                if not value > height + _SUFFICIENT_GAIN * length * slope:
                    long = length
                elif (
                    slopes(steps + length * move, value, move[None] / distance)[0] * distance > _REMAINING_SLOPE * slope
                ):
                    short = length
                else:
                    break
                length = (short + long) / 2 if long < np.inf else 2 * length
            else:
                # A line that was still rising where it ended has met a step or an edge.
                return steps, height, bool(short * distance < 1e3 * _DIFFERENCE_STEP and distance < _STATIONARY)
            move, height = length * move, value
            steps, last = steps + move, gradient
            gradient = slopes(steps, height, unit)
            if (curvature := move @ (last - gradient)) > 0:
                turn = unit - np.outer(move, last - gradient) / curvature
                inverse = turn @ inverse @ turn.T + np.outer(move, move) / curvature
        return steps, height, False

    def _snapped(self, theta: Array, value: float) -> tuple[Array, float]:
        """Put parameters that are all but at a bound on it, unless that is worse."""
        (lower, upper), near = self.likelihood.bounds, _ON_BOUND * np.abs(self.directions).sum(axis=1)
        moved = np.where(theta - lower < near, lower, np.where(upper - theta < near, upper, theta))
        on_bound = valid_loglik(self.likelihood, moved)
        return (moved, on_bound) if value <= on_bound < np.inf else (theta, value)
