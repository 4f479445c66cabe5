"""A density over the parameters, restricted to one level set of the focus.

One coordinate, the dependent one, is solved for to keep the focus g at t, and the others, v, are integrated over.
The density of the focus is then ∫ Σ p(v, x) / |∂g/∂x| dv, summed over the roots x of g(v, x) = t
(Tierney, Kass and Kadane 1989).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unitlik.focus.base import Focus
from unitlik.inference.bayes.space import Space
from unitlik.numerics.arrays import Array, blocks, scattered
from unitlik.numerics.differences import jacobian
from unitlik.numerics.roots import all_roots, secant

_MOST_DEPENDENT = 3
_STEEPER = 3  # another coordinate is solved for where it moves the focus so many times as much
# In natural steps: the secant method's last step, where roots are differenced and where they are only integrated over.
_ROOT_TOLERANCE, _ROUGH_ROOT = 1e-7, 1e-3
_NO_CHANGE = 1e-13  # a smaller change in the focus is rounding


class Slice:
    """A whole space. `LevelSet` narrows it to one value of the focus."""

    def __init__(self, space: Space) -> None:
        self.space, self.kept = space, np.arange(len(space.free))

    @property
    def coupled(self) -> Array:
        return self.space.coupled

    def follow(self, v: Array, near: Array) -> Array:
        """Return all the coordinates, (B, k), given the kept ones, on the branch through `near`."""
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
class Dependent:
    """A coordinate to solve for, the grid on which to look for it, and whether its root is unique."""

    place: int
    grid: Array
    unique: bool
    shared_moves: Array | None = None
    """Where several such coordinates share a level set: the parameters' move with each coordinate, (p, k)."""
    rate: float | None = None
    """The focus's derivative in its parameter, if that is the same everywhere."""


def choose_dependents(space: Space, focus: Focus, centre: Array, spread: Array) -> list[Dependent]:
    """Choose the coordinate in which the focus is most nearly linear, where the density has its mass.

    On a circle or a hyperbola, the focus's derivative in each coordinate is 0 somewhere. Several coordinates are
    then chosen, and a partition of unity shares the level set among them.
    """
    tied = np.flatnonzero(space.tied_to(focus))
    probes = centre + 1.5 * spread * scattered(24, len(centre))
    lengths = np.subtract(*space.theta(np.array([centre + spread, centre])))[space.free]
    slopes = focus.gradient(space.theta(probes)) @ space.moves
    rates = np.nan_to_num(np.log(np.abs(slopes * lengths))[:, tied], nan=-700, neginf=-700, posinf=700)
    cost = rates.std(axis=0) + 0.3 * np.isin(tied, space.bounded) - 0.02 * np.median(rates, axis=0)
    size, limit = (81, 9) if len(tied) == 1 else (17, 3.2) if len(tied) <= _MOST_DEPENDENT else (11, 2.7)
    chosen, vanishes = [], np.median(rates, axis=0) - rates.min(axis=0) > 2
    for choice in np.argsort(cost)[:_MOST_DEPENDENT]:
        place = int(tied[choice])
        grid = centre[place] + spread[place] * np.sinh(np.linspace(-limit, limit, size))
        # Look for turning points only near the mass: a second root far from it adds nothing.
        near = centre[place] + spread[place] * np.linspace(-5, 5, size)
        turns = _turns(space, focus, probes[:8], place, grid if len(tied) == 1 else near)
        if not (turns or vanishes[choice]) or not 1 < len(tied) <= _MOST_DEPENDENT:
            is_linear = not focus.may_branch and np.ptp(slopes[:, place]) < _NO_CHANGE * abs(slopes[0, place])
            return [Dependent(place, grid, not turns, rate=slopes[0, place] if is_linear else None)]
        chosen.append(Dependent(place, grid, not turns, space.moves * lengths))
    return chosen


def _turns(space: Space, focus: Focus, probes: Array, place: int, values: Array, t: float = 0.0) -> bool:
    """Return whether the focus both rises and falls as one coordinate of any probe goes through some values."""
    lines = np.repeat(probes, len(values), axis=0)
    lines[:, place] = np.tile(values, len(probes))
    changes = np.diff(focus.residual(space.theta(lines), t).reshape(len(probes), -1))
    return bool(((changes > _NO_CHANGE).any(axis=1) & (changes < -_NO_CHANGE).any(axis=1)).any())


def steeper_dependent(space: Space, focus: Focus, usual: Dependent, centre: Array, spread: Array) -> Dependent:
    """Return an unbounded coordinate that moves the focus far more than the `usual` one here, or else that one."""
    rates = np.abs(focus.gradient(space.theta(centre[None]))[0] @ space.moves) * spread
    rates[space.bounded] = 0
    if not rates.max() > _STEEPER * rates[usual.place]:
        return usual
    steeper = dependent_at(space, focus, int(rates.argmax()), centre, np.diag(spread))
    return steeper if steeper.unique else usual


def dependent_at(space: Space, focus: Focus, place: int, centre: Array, root: Array) -> Dependent:
    """Return one coordinate, with whether its root is unique where a normal density has its mass."""
    probes = centre + 1.5 * scattered(8, len(centre)) @ root.T
    spread = np.linalg.norm(root[place])
    t = focus.position(space.theta(centre[None]))[0]
    turns = _turns(space, focus, probes, place, centre[place] + spread * np.linspace(-5, 5, 11), t)
    return Dependent(place, centre[place] + spread * np.sinh(np.linspace(-2.7, 2.7, 11)), unique=not turns)


class LevelSet(Slice):
    """The points at which the focus is at position t. Its integral is the density of the position."""

    def __init__(self, space: Space, focus: Focus, dependent: Dependent, t: float) -> None:
        self.space, self.focus, self.dependent, self.t = space, focus, dependent, t
        self.kept = np.delete(np.arange(len(space.free)), dependent.place)
        self.range = space.prior.ranges[space.free[dependent.place]]
        self.direction = space.directions[:, [dependent.place]]
        self._alone = space.tied_to(focus).sum() == 1
        self._near, self._tangent = dependent.grid[len(dependent.grid) // 2], np.zeros(len(self.kept))

    def start_on_tangent(self, u: Array, root: Array) -> None:
        """Start searches for the dependent coordinate on the plane that touches the level at a mode."""
        self._near = u[self.dependent.place]
        if self.dependent.unique and self.dependent.rate is None and not self._alone:
            rates = jacobian(lambda v: self.follow(v, u)[:, self.dependent.place], u[self.kept], root.T)
            self._tangent = np.nan_to_num(np.linalg.solve(root.T, rates), posinf=0, neginf=0)
            self._near -= u[self.kept] @ self._tangent

    @property
    def coupled(self) -> Array:
        tied = self.space.tied_to(self.focus)
        tied = (tied | self.space.coupled[self.dependent.place]) & (tied.sum() > 1)
        return (self.space.coupled | np.outer(tied, tied))[np.ix_(self.kept, self.kept)]

    def _with(self, v: Array, roots: Array | float) -> Array:
        return np.insert(v, self.dependent.place, roots, axis=1)

    def lengths(self, u: Array, steps: Array) -> Array:
        if self.dependent.shared_moves is None:
            return steps
        # A level that passes close to 0, as a small circle does, bends within that distance.
        tied = self.space.tied_to(self.focus)
        return np.where(tied, np.fmin(steps, np.abs(u[..., tied]).max(initial=0) or np.inf), steps)

    def _solve(self, v: Array, near: Array | float, tolerance: float = _ROOT_TOLERANCE) -> Array:
        """Return the roots that the secant method finds: NaN where it finds none, and infinite if out of range."""
        theta, move = self.space.theta(self._with(v, near)), self.direction[:, 0]
        slot = self.space.free[self.dependent.place]
        length = self.lengths(self._with(v, near)[:1], self.space.steps)[self.dependent.place]

        def residual(x: Array, rows: Array) -> Array:
            return self.focus.residual(theta[rows] + np.outer(x - theta[rows, slot], move), self.t)

        if self.dependent.rate is None:
            step = np.where(theta[:, slot] + 0.01 * length < self.range.upper, 0.01, -0.01) * length
            roots = secant(residual, theta[:, slot], step, tolerance * length)
        else:
            roots = theta[:, slot] - self.focus.residual(theta, self.t) / self.dependent.rate
        return self.range.free(roots.clip(*self.range))

    def follow(self, v: Array, near: Array) -> Array:
        start = near[self.dependent.place]
        return self._with(v, start if self._alone else self._solve(v, start))

    def enter(self, u: Array) -> Array:
        rows, roots = self._roots(u[:, self.kept], u[:, self.dependent.place])
        if not (self.dependent.unique or self._alone):
            # A grid can miss two close roots, though a start lies on one of them.
            own = self._solve(u[:, self.kept], u[:, self.dependent.place])
            missed = np.flatnonzero(np.isfinite(own) & ~np.isclose(own[:, None], roots).any(axis=1))
            rows, roots = np.r_[rows, missed], np.r_[roots, own[missed]]
        return self._with(u[rows][:, self.kept], roots)

    def _roots(self, v: Array, near: Array, tolerance: float = _ROOT_TOLERANCE) -> tuple[Array, Array]:
        """Return every root for the dependent coordinate, with the row that it belongs to."""
        if self._alone:
            roots = self._own_roots
            return np.arange(len(v)).repeat(len(roots)), np.tile(roots, len(v))
        return self._search(v, near, tolerance)

    @cached_property
    def _own_roots(self) -> Array:
        v = np.zeros((1, len(self.kept)))
        roots = self._scan(v)[1]
        roots = roots if len(roots) else self._solve(v, self._near)
        return roots[np.isfinite(roots)]

    def _search(self, v: Array, near: Array, tolerance: float) -> tuple[Array, Array]:
        if not self.dependent.unique:
            return self._scan(v)
        roots = self._solve(v, near, tolerance)
        found, failed = np.flatnonzero(np.isfinite(roots)), np.flatnonzero(np.isnan(roots))
        if not len(failed) or self.focus.flat_levels:
            return found, roots[found]
        rows, more = self._scan(v[failed])
        return np.r_[found, failed[rows]], np.r_[roots[found], more]

    def _scan(self, v: Array) -> tuple[Array, Array]:
        def residual(roots: Array, rows: Array) -> Array:
            theta = self.space.theta(self._with(v[rows], roots))
            # The level function has no poles, but costs a gradient.
            if self._alone:
                return self.focus.level(theta, np.full(len(theta), self.t)).residual
            return self.focus.residual(theta, self.t)

        # The grid's ends are pushed far out, to catch solutions that lie deep in a tail.
        grid = np.r_[self.dependent.grid[0] - 30 * np.ptp(self.dependent.grid), self.dependent.grid]
        # A node at 0 separates the two roots on a small circle, however small.
        grid = np.unique(np.r_[grid, grid[-1] + np.ptp(grid), 0])
        return all_roots(residual, grid, len(v))

    def log_integrand(self, v: Array) -> Array:
        total = np.full(len(v), -np.inf)
        for some in blocks(len(v), v.shape[1] + 1):
            rows, roots = self._roots(v[some], self._near + v[some] @ self._tangent, _ROUGH_ROOT)
            if len(rows):
                u = self._with(v[some][rows], roots)
                logs = self.log_density(u) - self.log_derivative(u)
                np.logaddexp.at(total[some], rows, np.where(logs < np.inf, logs, -np.inf))
        return total

    def log_share(self, theta: Array) -> Array | float:
        if self.dependent.shared_moves is None:
            return 0.0
        # A coordinate's share goes smoothly to 0 where the level set is parallel to it.
        weights = np.abs(self.focus.gradient(theta) @ self.dependent.shared_moves)
        weights = (weights / weights.max(axis=1, keepdims=True)) ** 6
        return np.nan_to_num(
            np.log(weights[:, self.dependent.place] / weights.sum(axis=1)), nan=-np.inf, neginf=-np.inf
        )

    def log_density(self, u: Array) -> Array:
        return self.space.log_density(u) + (
            0 if self.dependent.shared_moves is None else self.log_share(self.space.theta(u))
        )

    def log_derivative(self, u: Array) -> Array:
        """Return the log of the focus's absolute derivative in the dependent coordinate."""
        rates = self.dependent.rate or self.focus.gradient(self.space.theta(u)) @ self.direction[:, 0]
        return np.log(np.abs(rates)) + self.range.log_jacobian(u[:, self.dependent.place])
