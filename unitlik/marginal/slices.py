"""A density over the parameters, cut along one level of the focus, in coordinates that have no bounds.

One coordinate, the pivot, is solved for to keep the level. The others are integrated over.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, stats
from scipy.optimize import elementwise

from unitlik.arrays import Array, blocks
from unitlik.focus.base import Focus
from unitlik.likelihood.base import Likelihood
from unitlik.marginal.geometry import norms, project
from unitlik.marginal.prior import Prior


@dataclass(frozen=True, eq=False)
class Space:
    """The parameters `free`, each mapped to the line, with the density of `prior` times `likelihood` over them."""

    prior: Prior
    likelihood: Likelihood | None
    free: Array
    base: Array
    """Supplies the parameters that are not free."""
    moves: Array
    """(p, k): how all the parameters move with each free one."""
    steps: Array
    """A natural length for each free parameter."""
    to_basis: Array
    """(p, q): turns a move of the parameters into steps along the likelihood's basis."""

    @classmethod
    def of(cls, prior: Prior, likelihood: Likelihood) -> "Space":
        """Return the space within the fit's constraints. An aliased coefficient with no prior stays at 0."""
        basis, aliased, base = likelihood.basis, likelihood.aliased, likelihood.start
        whole = np.c_[basis, aliased]
        scale = np.where(norms(whole) > 0, norms(whole), np.inf)
        to_basis = (np.linalg.pinv(whole / scale[:, None]) / scale)[: basis.shape[1]].T
        left_out = (norms(basis) == 0) & prior.flat
        if aliased.size and left_out.any():
            base = base - aliased @ np.linalg.lstsq(aliased[left_out], base[left_out], rcond=None)[0]
            aliased = aliased @ linalg.null_space(aliased[left_out])
        span = np.c_[basis, aliased]
        steps = np.where(norms(basis) > 0, norms(basis), norms(span))
        free, moves = np.arange(len(base)), np.eye(len(base))
        if span.shape[1] < len(base):
            scaled = span / np.where(steps > 1e-14 * steps.max(), steps, np.inf)[:, None]
            free = np.sort(linalg.qr(scaled.T, pivoting=True)[2][: span.shape[1]])
            moves = scaled @ np.linalg.inv(scaled[free])
            moves = np.where(np.abs(moves) > 1e-9, moves, 0) * steps[:, None] / steps[free]
        # Bounded parameters go first, so that a scale, which sets the width of the rest, has an axis of its own.
        order = np.argsort([prior.ranges[slot].is_line for slot in free], kind="stable")
        return cls(prior, likelihood, free[order], base, moves[:, order], steps[free[order]], to_basis)

    def only(self, kept: Array) -> "Space":
        return replace(self, free=self.free[kept], moves=self.moves[:, kept], steps=self.steps[kept])

    @cached_property
    def moving(self) -> Array:
        return np.asarray(self.moves.any(axis=1))

    @cached_property
    def bounded(self) -> list[int]:
        return [place for place, slot in enumerate(self.free) if not self.prior.ranges[slot].is_line]

    @cached_property
    def coupled(self) -> Array:
        """Which pairs of coordinates interact in the prior."""
        reach = (self.moves != 0).astype(float)
        return reach.T @ self.prior.coupled @ reach > 0

    def tied_to(self, focus: Focus) -> Array:
        """Return a mask of the coordinates that move the focus."""
        return np.asarray(self.moves[focus.uses].any(axis=0))

    def theta(self, u: Array) -> Array:
        x = u.copy()
        for place in self.bounded:
            x[:, place] = self.prior.ranges[self.free[place]].bounded(u[:, place])
        plain = self.moving.sum() == len(self.free)
        theta = np.tile(self.base, (len(u), 1)) if plain else self.base + (x - self.base[self.free]) @ self.moves.T
        theta[:, self.free] = x
        return theta

    def place(self, theta: Array) -> tuple[Array, Array]:
        """Return coordinates close to one parameter vector, and a natural length in each."""
        u, steps = theta[self.free], self.steps.copy()
        for place in self.bounded:
            line = self.prior.ranges[self.free[place]]
            x = line.inside(u[place], steps[place])
            u[place], steps[place] = line.free(x), line.free_step(x, steps[place])
        return u, steps

    def draw(self, size: int, rng: np.random.Generator, evenly: bool = False) -> Array:
        """Return parameter vectors from the prior."""
        if self.moving.sum() > len(self.free):
            raise ValueError("Parameters cannot be drawn from a prior within linear constraints. Fit without them.")
        return np.where(self.moving, self.prior.draw(size, rng, self.moving, evenly), self.base)

    def log_prior(self, u: Array, theta: Array) -> Array:
        """Return the log prior density of the coordinates."""
        total = self.prior.log_density(theta, self.moving)
        for place in self.bounded:
            total += self.prior.ranges[self.free[place]].log_rate(u[:, place])
        lower, upper = np.array(self.prior.ranges)[self.moving].reshape(-1, 2).T
        # Rounding can put a point on an end of its range, where a density may be infinite.
        inside = ((theta[:, self.moving] > lower) & (theta[:, self.moving] < upper)).all(axis=1)
        return np.where(inside & (total < np.inf), total, -np.inf)

    def log_density(self, u: Array) -> Array:
        theta = self.theta(u)
        total = np.full(len(u), -np.inf)
        finite = np.flatnonzero(np.isfinite(theta).all(axis=1))
        if len(finite):
            total[finite] = self.log_prior(u[finite], theta[finite])
        if self.likelihood is not None:
            possible = np.flatnonzero(total > -np.inf)
            for some in blocks(len(possible), min(self.likelihood.n_terms, 256)):
                total[possible[some]] += self.likelihood.loglik(theta[possible[some]])
        return np.where(total < np.inf, total, -np.inf)


class Slice:
    """A whole space. `Level` narrows it to one value of the focus."""

    def __init__(self, space: Space) -> None:
        self.space, self.kept = space, np.arange(len(space.free))

    @property
    def coupled(self) -> Array:
        return self.space.coupled

    def follow(self, v: Array, near: Array) -> Array:
        """Return all the coordinates, (B, k), given the kept ones, on the sheet that passes `near`."""
        return v

    def enter(self, u: Array) -> Array:
        """Return points of the slice that have the same kept coordinates as these."""
        return u

    def log_integrand(self, v: Array) -> Array:
        return self.space.log_density(v)


@dataclass(frozen=True, eq=False)
class Pivot:
    """The coordinate to solve for, the places at which to look for it, and whether it has but one solution."""

    place: int
    grid: Array
    unique: bool

    @classmethod
    def choose(cls, space: Space, focus: Focus, centre: Array, spread: Array) -> "Pivot":
        """Choose the coordinate in which the focus is most nearly linear, where the density has its mass."""
        tied = np.flatnonzero(space.tied_to(focus))
        probes = centre + 1.5 * spread * stats.norm.ppf(stats.qmc.Halton(len(centre), rng=0).random(24))
        rates = np.log(np.abs(focus.gradient(space.theta(probes)) @ space.moves[:, tied]))
        rates = np.nan_to_num(rates, nan=-700, neginf=-700, posinf=700)
        effect = np.median(rates, axis=0) + np.log(
            np.abs(space.theta((centre + spread)[None]) - space.theta(centre[None]))[0, space.free[tied]]
        )
        cost = rates.std(axis=0) + 0.3 * np.isin(tied, space.bounded) + 0.02 * (effect.max() - effect)
        place = int(tied[np.argmin(np.nan_to_num(cost, nan=np.inf))])
        size = 81 if len(tied) == 1 else 25 if len(tied) < 4 else 13
        grid = centre[place] + spread[place] * np.sinh(np.linspace(-1, 1, size) * (9 if len(tied) < 4 else 3))
        lines = np.repeat(probes[:8], size, axis=0)
        lines[:, place] = np.tile(grid, 8)
        changes = np.diff(focus.position(space.theta(lines)).reshape(8, size))
        return cls(place, grid, not ((changes > 1e-13).any(axis=1) & (changes < -1e-13).any(axis=1)).any())


class Level(Slice):
    """The points at which the focus is at position t. Its integral is the density of the position."""

    def __init__(self, space: Space, focus: Focus, pivot: Pivot, t: float) -> None:
        self.space, self.focus, self.pivot, self.t = space, focus, pivot, t
        self.kept = np.delete(np.arange(len(space.free)), pivot.place)
        self.line, self.direction = space.prior.ranges[space.free[pivot.place]], space.moves[:, [pivot.place]]
        self._alone = space.tied_to(focus).sum() == 1
        self._near = pivot.grid[len(pivot.grid) // 2]

    @property
    def coupled(self) -> Array:
        tied = self.space.tied_to(self.focus)
        tied = (tied | self.space.coupled[self.pivot.place]) & (tied.sum() > 1)
        return (self.space.coupled | np.outer(tied, tied))[np.ix_(self.kept, self.kept)]

    def _with(self, v: Array, pivots: Array | float) -> Array:
        return np.insert(v, self.pivot.place, pivots, axis=1)

    def _solve(self, v: Array, near: float) -> Array:
        """Return the pivots that Newton's method finds, with NaN where it finds none."""
        theta, length = self.space.theta(self._with(v, near)), self.space.steps[self.pivot.place]
        theta, arrived = project(self.focus, theta, np.full(len(v), self.t), self.direction, self.direction * length)
        return np.where(arrived, self.line.free(theta[:, self.space.free[self.pivot.place]]), np.nan)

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
        return self._search(np.zeros((1, len(self.kept))))[1]

    def _search(self, v: Array) -> tuple[Array, Array]:
        if not self.pivot.unique:
            return self._scan(v)
        pivots = self._solve(v, self._near)
        found, lost = np.flatnonzero(np.isfinite(pivots)), np.flatnonzero(~np.isfinite(pivots))
        if not len(lost) or (self.focus.flat_levels and not self._alone):
            return found, pivots[found]
        rows, more = self._scan(v[lost])
        return np.r_[found, lost[rows]], np.r_[pivots[found], more]

    def _scan(self, v: Array) -> tuple[Array, Array]:
        def residual(pivots: Array, rows: Array) -> Array:
            theta = self.space.theta(self._with(v[rows.astype(int).ravel()], pivots.ravel()))
            # The level function has no poles, but costs a gradient.
            if self._alone:
                return self.focus.level(theta, np.full(len(theta), self.t)).residual.reshape(pivots.shape)
            return self.focus.position(theta).reshape(pivots.shape) - self.t

        rows, grid = np.broadcast_arrays(np.arange(len(v))[:, None], self.pivot.grid)
        grid, values = grid.copy(), residual(grid, rows)
        # Two solutions close to a turning point are told apart by moving a node onto it.
        slopes = np.diff(values) / np.diff(grid)
        row, at = np.nonzero(slopes[:, :-1] * slopes[:, 1:] < 0)
        if len(row):
            left, right = (grid[row, at] + grid[row, at + 1]) / 2, (grid[row, at + 1] + grid[row, at + 2]) / 2
            vertex = left + (right - left) * slopes[row, at] / (slopes[row, at] - slopes[row, at + 1])
            there = residual(vertex, row)
            better = there * values[row, at + 1] < 0
            grid[row[better], at[better] + 1], values[row[better], at[better] + 1] = vertex[better], there[better]
        row, at = np.nonzero(((values[:, :-1] < 0) != (values[:, 1:] < 0)) & ~np.isnan(np.diff(values)))
        if not len(row):
            return row, np.empty(0)
        found = elementwise.find_root(
            residual, (grid[row, at], grid[row, at + 1]), args=(row,), tolerances={"xrtol": 1e-9}
        )
        real = np.abs(found.f_x) <= 1e-3 * np.minimum(np.abs(values[row, at]), np.abs(values[row, at + 1])) + 1e-12
        return row[real], found.x[real]

    def log_integrand(self, v: Array) -> Array:
        total = np.full(len(v), -np.inf)
        for some in blocks(len(v), v.shape[1] + 1):
            rows, pivots = self._roots(v[some])
            if len(rows):
                u = self._with(v[some][rows], pivots)
                rates = self.focus.gradient(self.space.theta(u)) @ self.direction[:, 0]
                logs = self.space.log_density(u) - np.log(np.abs(rates)) - self.line.log_rate(pivots)
                np.logaddexp.at(total[some], rows, np.where(logs < np.inf, logs, -np.inf))
        return total
