"""Climbing where the likelihood has kinks, steps or edges, so that derivatives say nothing."""

import numpy as np
from scipy import optimize, stats

from unitlik.arrays import Array
from unitlik.focus.base import Focus
from unitlik.likelihood.base import Likelihood
from unitlik.marginal.geometry import complement, project, valid_loglik

# Beyond this many free directions a simplex stalls on ridges too often to be trusted.
MAX_DIRECTIONS = 8
_ROUNDS = 40
_NO_GAIN = 1e-8


class Surroundings:
    """The points around `theta` on its level of the focus, or all points if there is no focus."""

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
        return theta, valid_loglik(self.likelihood, theta)

    def any_valid(self) -> tuple[Array, float]:
        """Return a valid point, if looking around at many distances finds one."""
        size = self.directions.shape[1]
        spread = stats.norm.ppf(stats.qmc.Halton(size, rng=0).random(48)) if size else ()
        for steps, radius in zip(spread, np.geomspace(1e-2, 1e3, 48), strict=False):
            for theta, value in map(self.point, (radius * steps, -radius * steps)):
                if np.isfinite(value):
                    return theta, value
        return self.theta, -np.inf

    def summit(self) -> tuple[Array, float] | None:
        """Return a local maximum and its value, or None if the search does not settle.

        A simplex can collapse on a ridge, so it starts afresh, turned another way, until that gains nothing.
        """
        size, rng = self.directions.shape[1], np.random.default_rng(0)
        if size > MAX_DIRECTIONS:
            return None
        best, height, idle = np.zeros(size), self.point(np.zeros(size))[1], 0
        for attempt in range(_ROUNDS):
            if not np.isfinite(height) or np.abs(best).max(initial=0) > 1e12:
                break
            if idle >= min(size, 3) or (attempt and size == 1):
                return self._snapped(*self.point(best))
            edges = np.linalg.qr(rng.standard_normal((size, size)))[0] * (0.5, 0.02, 0.1)[attempt % 3]
            options = {"initial_simplex": np.r_[[best], best + edges], "xatol": 1e-8, "fatol": np.inf}
            found = optimize.minimize(
                lambda steps: -self.point(steps)[1],
                best,
                method="Nelder-Mead",
                options=options | {"adaptive": size > 2, "maxfev": 400 * size},
            )
            idle = idle + 1 if -found.fun < height + _NO_GAIN + 1e-14 * abs(height) else 0
            if size == 1 and not found.success:
                break
            best, height = found.x, -found.fun
        return None

    def _snapped(self, theta: Array, value: float) -> tuple[Array, float]:
        """Put parameters that have crept up to a bound on it, unless that is worse."""
        (lower, upper), near = self.likelihood.bounds, 1e-6 * np.abs(self.directions).sum(axis=1)
        moved = np.where(theta - lower < near, lower, np.where(upper - theta < near, upper, theta))
        on_bound = valid_loglik(self.likelihood, moved)
        return (moved, on_bound) if value <= on_bound < np.inf else (theta, value)
