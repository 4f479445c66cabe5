"""A density over the parameters, cut along one level of the focus.

One coordinate, the pivot, is solved for to keep the level. The others are integrated over.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unitlik.focus.base import Focus
from unitlik.inference.bayes.space import Space
from unitlik.numerics.arrays import Array, blocks, scattered
from unitlik.numerics.roots import all_roots, secant

_MOST_PIVOTS = 3
_ROOT_TOLERANCE = 1e-7  # in natural steps
_NO_CHANGE = 1e-13  # a smaller change in the focus is rounding


class Slice:
    """A whole space. `LevelSet` narrows it to one value of the focus."""

    def __init__(self, space: Space) -> None:
        self.space, self.kept = space, np.arange(len(space.free))

    @property
    def coupled(self) -> Array:
        return self.space.coupled

    def follow(self, v: Array, near: Array) -> Array:
        """Return all the coordinates, (B, k), given the kept ones, on the sheet that passes `near`."""
        return v

    def lengths(self, u: Array, steps: Array) -> Array:
        """Return the natural lengths of all the coordinates at a point of the slice."""
        return steps

    def enter(self, u: Array) -> Array:
        """Return points of the slice that have the same kept coordinates as these."""
        return u

    def log_share(self, theta: Array) -> Array | float:
        """Return the log of the part of the density that is this slice's to integrate."""
        return 0.0

    def log_density(self, u: Array) -> Array:
        return self.space.log_density(u)

    def log_integrand(self, v: Array) -> Array:
        return self.log_density(v)


@dataclass(frozen=True, eq=False)
class Pivot:
    """A coordinate to solve for, the places at which to look for it, and whether it has but one solution."""

    place: int
    grid: Array
    unique: bool
    rivals: Array | None = None
    """Where several pivots share a level: a move of the parameters for each coordinate, (p, k), or 0."""


def choose_pivots(space: Space, focus: Focus, centre: Array, spread: Array) -> list[Pivot]:
    """Choose the coordinate in which the focus is most nearly linear, where the density has its mass.

    On a circle or a hyperbola, every coordinate stops moving the focus somewhere. Then they share the level.
    """
    tied = np.flatnonzero(space.tied_to(focus))
    probes = centre + 1.5 * spread * scattered(24, len(centre))
    lengths = np.subtract(*space.theta(np.array([centre + spread, centre])))[space.free]
    rates = np.log(np.abs(focus.gradient(space.theta(probes)) @ space.moves * lengths))[:, tied]
    rates = np.nan_to_num(rates, nan=-700, neginf=-700, posinf=700)
    cost = rates.std(axis=0) + 0.3 * np.isin(tied, space.bounded) - 0.02 * np.median(rates, axis=0)
    size, reach = (81, 9) if len(tied) == 1 else (17, 3.2) if len(tied) <= _MOST_PIVOTS else (11, 2.7)
    pivots, stalls = [], np.median(rates, axis=0) - rates.min(axis=0) > 2
    for choice in np.argsort(cost)[:_MOST_PIVOTS]:
        place = int(tied[choice])
        grid = centre[place] + spread[place] * np.sinh(np.linspace(-reach, reach, size))
        # A turn far from the mass brings in a second sheet only where neither sheet matters.
        lines = np.repeat(probes[:8], size, axis=0)
        lines[:, place] = np.tile(
            grid if len(tied) == 1 else centre[place] + spread[place] * np.linspace(-5, 5, size), 8
        )
        changes = np.diff(focus.position(space.theta(lines)).reshape(8, size))
        turns = ((changes > _NO_CHANGE).any(axis=1) & (changes < -_NO_CHANGE).any(axis=1)).any()
        if not (turns or stalls[choice]) or not 1 < len(tied) <= _MOST_PIVOTS:
            return [Pivot(place, grid, not turns)]
        pivots.append(Pivot(place, grid, not turns, space.moves * lengths))
    return pivots


class LevelSet(Slice):
    """The points at which the focus is at position t. Its integral is the density of the position."""

    def __init__(self, space: Space, focus: Focus, pivot: Pivot, t: float) -> None:
        self.space, self.focus, self.pivot, self.t = space, focus, pivot, t
        self.kept = np.delete(np.arange(len(space.free)), pivot.place)
        self.line, self.direction = space.prior.ranges[space.free[pivot.place]], space.moves[:, [pivot.place]]
        self._alone = space.tied_to(focus).sum() == 1
        self.near = pivot.grid[len(pivot.grid) // 2]
        """Where searches for the pivot start."""

    @property
    def coupled(self) -> Array:
        tied = self.space.tied_to(self.focus)
        tied = (tied | self.space.coupled[self.pivot.place]) & (tied.sum() > 1)
        return (self.space.coupled | np.outer(tied, tied))[np.ix_(self.kept, self.kept)]

    def _with(self, v: Array, pivots: Array | float) -> Array:
        return np.insert(v, self.pivot.place, pivots, axis=1)

    def lengths(self, u: Array, steps: Array) -> Array:
        if self.pivot.rivals is None:
            return steps
        # A level that passes close to 0, as a small circle does, bends within that distance.
        tied = self.space.tied_to(self.focus)
        return np.where(tied, np.fmin(steps, np.abs(u[..., tied]).max(initial=0) or np.inf), steps)

    def _solve(self, v: Array, near: float) -> Array:
        """Return the pivots that the secant method finds, with NaN where it finds none."""
        theta, move = self.space.theta(self._with(v, near)), self.direction[:, 0]
        slot = self.space.free[self.pivot.place]
        length = self.lengths(self._with(v[:1], near), self.space.steps)[self.pivot.place]

        def residual(x: Array, rows: Array) -> Array:
            return self.focus.position(theta[rows] + np.outer(x - theta[rows, slot], move)) - self.t

        step = np.where(theta[:, slot] + 0.01 * length < self.line.upper, 0.01, -0.01) * length
        return self.line.free(secant(residual, theta[:, slot], step, _ROOT_TOLERANCE * length))

    def follow(self, v: Array, near: Array) -> Array:
        pivot = near[self.pivot.place]
        return self._with(v, pivot if self._alone else self._solve(v, pivot))

    def enter(self, u: Array) -> Array:
        rows, pivots = self._roots(u[:, self.kept])
        return self._with(u[rows][:, self.kept], pivots)

    def _roots(self, v: Array) -> tuple[Array, Array]:
        """Return every solution for the pivot, with the row that it belongs to."""
        if self._alone:
            pivots = self._own_roots
            return np.arange(len(v)).repeat(len(pivots)), np.tile(pivots, len(v))
        return self._search(v)

    @cached_property
    def _own_roots(self) -> Array:
        v = np.zeros((1, len(self.kept)))
        pivots = self._scan(v)[1]
        pivots = pivots if len(pivots) else self._solve(v, self.near)
        return pivots[np.isfinite(pivots)]

    def _search(self, v: Array) -> tuple[Array, Array]:
        if not self.pivot.unique:
            return self._scan(v)
        pivots = self._solve(v, self.near)
        found, lost = np.flatnonzero(np.isfinite(pivots)), np.flatnonzero(~np.isfinite(pivots))
        if not len(lost) or self.focus.flat_levels:
            return found, pivots[found]
        rows, more = self._scan(v[lost])
        return np.r_[found, lost[rows]], np.r_[pivots[found], more]

    def _scan(self, v: Array) -> tuple[Array, Array]:
        def residual(pivots: Array, rows: Array) -> Array:
            theta = self.space.theta(self._with(v[rows], pivots))
            # The level function has no poles, but costs a gradient.
            if self._alone:
                return self.focus.level(theta, np.full(len(theta), self.t)).residual
            return self.focus.position(theta) - self.t

        # The grid's ends are pushed far out, to catch solutions that lie deep in a tail.
        grid = np.r_[self.pivot.grid[0] - 30 * np.ptp(self.pivot.grid), self.pivot.grid]
        # A node at 0 parts the two solutions on a small circle, however small.
        grid = np.unique(np.r_[grid, grid[-1] + np.ptp(grid), 0])
        return all_roots(residual, grid, len(v))

    def log_integrand(self, v: Array) -> Array:
        total = np.full(len(v), -np.inf)
        for some in blocks(len(v), v.shape[1] + 1):
            rows, pivots = self._roots(v[some])
            if len(rows):
                u = self._with(v[some][rows], pivots)
                logs = self.log_density(u) - self.log_stretch(u)
                np.logaddexp.at(total[some], rows, np.where(logs < np.inf, logs, -np.inf))
        return total

    def log_share(self, theta: Array) -> Array | float:
        if self.pivot.rivals is None:
            return 0.0
        # A pivot's share fades smoothly where the level runs along it.
        claims = np.abs(self.focus.gradient(theta) @ self.pivot.rivals)
        claims = (claims / claims.max(axis=1, keepdims=True)) ** 6
        return np.nan_to_num(np.log(claims[:, self.pivot.place] / claims.sum(axis=1)), nan=-np.inf, neginf=-np.inf)

    def log_density(self, u: Array) -> Array:
        return self.space.log_density(u) + (0 if self.pivot.rivals is None else self.log_share(self.space.theta(u)))

    def log_stretch(self, u: Array) -> Array:
        """Return the log of the rate at which the pivot moves the focus."""
        rates = self.focus.gradient(self.space.theta(u)) @ self.direction[:, 0]
        return np.log(np.abs(rates)) + self.line.log_jacobian(u[:, self.pivot.place])
