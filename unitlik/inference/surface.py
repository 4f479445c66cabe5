"""The profile likelihood of two foci: for each value of one, an ordinary profile of the other."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from unitlik.focus.base import Focus, Level
from unitlik.inference.curve import Curve
from unitlik.inference.intervals import level_set
from unitlik.inference.profile import Profile
from unitlik.inference.solver.continuation import start_on_level
from unitlik.inference.solver.geometry import complement, in_bounds, norms, project
from unitlik.likelihood.base import Derivatives, Inequalities, Likelihood
from unitlik.numerics.arrays import ALL, Array, Rows, quiet
from unitlik.numerics.chebyshev import approximate, nodes


class Subspace(Likelihood):
    """A likelihood whose parameters may move from `start` only along `basis`."""

    def __init__(self, whole: Likelihood, start: Array, basis: Array) -> None:
        self.whole, self.start, self.basis = whole, start, basis
        self.parameters, self.n_terms, self.bounds = whole.parameters, whole.n_terms, whole.bounds
        self.concave, self.hints = whole.concave, replace(whole.hints, transforms={})

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        return self.whole.terms(theta, rows)

    def loglik(self, theta: Array) -> Array:
        return self.whole.loglik(theta)

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        return self.whole.derivatives(theta, basis, order)

    @cached_property
    def inequalities(self) -> Inequalities:
        normals, limits = self.whole.inequalities
        # Rounding must not make a wall that the subspace runs along seem to be in its way.
        moving = norms(normals @ self.basis) > 1e-10 * norms(normals @ self.whole.basis)
        return Inequalities(normals[moving], limits[moving])


class _Slice(Subspace):
    """The likelihood with one focus held at the position t, where its level set is a hyperplane."""

    def __init__(self, profile: Profile, t: float, start: Array, restarts: Array) -> None:
        self.pinned, self.t, self._restarts = profile.focus, t, restarts
        natural = profile.likelihood.basis
        self.normal = self.pinned.level(start[None], np.array([t])).gradient
        across = self.normal @ natural
        tied = across[0] != 0
        basis = np.c_[natural[:, tied] @ complement(across[:, tied]), natural[:, ~tied]]
        basis[norms(basis) < 1e-12 * norms(natural)] = 0
        super().__init__(profile.likelihood, start, basis)
        # Searches in other coordinates would bend the hyperplane, unless it leaves their parameters free.
        self.covariances = tuple(each for each in self.whole.covariances if not np.isin(each, self.pinned.uses).any())
        free = {place: link for place, link in self.whole.hints.transforms.items() if place not in self.pinned.uses}
        self.hints = replace(self.hints, transforms=free)

    def placed(self, theta: Array) -> Array:
        """Return the parameters of the whole likelihood that these stand for."""
        return theta

    def seen(self, focus: Focus) -> Focus:
        """Return another focus as a function of this likelihood's parameters."""
        return focus

    def _on_level(self, theta: Array) -> Array:
        frame = np.eye(self.whole.basis.shape[1])
        found, value, _ = start_on_level(self.whole, self.pinned, theta, self.t, frame, None)
        return found if found is not None and np.isfinite(value) else self.start

    @cached_property
    def _neutral(self) -> Array:
        return self._on_level(self.whole.neutral)

    @property
    def neutral(self) -> Array:
        return self._neutral

    @cached_property
    def _starts(self) -> Array:
        return np.reshape([self._on_level(each) for each in self._restarts], self._restarts.shape)

    def starts(self) -> Array:
        return self._starts

    def rivals(self, theta: Array) -> Array:
        found = self.whole.rivals(self.placed(theta[None])[0])
        return np.reshape([self._on_level(each) for each in found], found.shape)


class _CurvedSlice(_Slice):
    """The same for a curved level set. Parameters move in its tangent plane, and stand for their shadows on it."""

    def __init__(self, profile: Profile, t: float, start: Array, restarts: Array) -> None:
        super().__init__(profile, t, start, restarts)
        whitened = self.whole.basis @ profile.mode.frame if profile.is_regular else self.whole.basis
        if special := [*self.hints.transforms, *(place for each in self.covariances for place in each.flat)]:
            whitened = whitened @ complement(whitened[special])
            whitened[special] = 0
        across = self.normal @ whitened
        self.direction, self.concave = whitened @ across.T / norms(across), False
        self._last: tuple[Array, Array, Array] = (np.empty(0),) * 3

    def _shadows(self, theta: Array) -> tuple[Array, Array]:
        """Return points moved to the level, with NaN where they cannot be, and its normals there."""
        last = self._last
        if not np.array_equal(theta, last[0]):
            t = np.full(len(theta), self.t)
            moved, arrived = project(self.pinned, theta, t, self.direction, self.whole.basis)
            normals = self.pinned.level(moved, t).gradient
            moved[~(arrived & in_bounds(self.whole, moved))] = np.nan
            last = self._last = theta.copy(), moved, normals
        return last[1], last[2]

    def placed(self, theta: Array) -> Array:
        return self._shadows(theta)[0].copy()

    def seen(self, focus: Focus) -> Focus:
        return _Shadowed(self, focus)

    def pulled_back(
        self, theta: Array, basis: Array, differentiate: Callable[[Array, Array], Derivatives]
    ) -> Derivatives:
        """Differentiate a function of the shadows along `basis`, given its derivatives at them along any basis."""
        (moved, normals), wider = self._shadows(theta), np.c_[basis, self.direction]
        valid = ~np.isnan(moved[:, 0])
        value, gradient, hessian = differentiate(np.where(valid[:, None], moved, self.start), wider)
        normals = normals @ wider
        multipliers = gradient[:, -1] / normals[:, -1]
        if hessian.size:
            steps = norms(self.whole.basis)
            for row in np.flatnonzero(valid):
                hessian[row] -= multipliers[row] * self.pinned.curvature(moved[row], self.t, wider, steps)
            tangents = np.tile(np.eye(wider.shape[1], basis.shape[1]), (len(theta), 1, 1))
            tangents[:, -1] = -normals[:, :-1] / normals[:, -1:]
            hessian = tangents.transpose(0, 2, 1) @ hessian @ tangents
        return Derivatives(
            np.where(valid, value, -np.inf), (gradient - multipliers[:, None] * normals)[:, :-1], hessian
        )

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        moved = self.placed(theta)
        invalid = np.isnan(moved[:, :1])
        return np.where(invalid, -np.inf, self.whole.terms(np.where(invalid, self.start, moved), rows))

    def loglik(self, theta: Array) -> Array:
        moved = self.placed(theta)
        invalid = np.isnan(moved[:, :1])
        return np.where(invalid[:, 0], -np.inf, self.whole.loglik(np.where(invalid, self.start, moved)))

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        return self.pulled_back(theta, basis, lambda at, along: self.whole.derivatives(at, along, order))


class _Shadowed(Focus):
    """A focus at the shadows that a curved slice gives its parameters."""

    def __init__(self, within: _CurvedSlice, focus: Focus) -> None:
        self.within, self.focus = within, focus
        self.label, self.axis, self.limits, self.may_branch = focus.label, focus.axis, focus.limits, focus.may_branch
        self.connected_levels = focus.connected_levels
        self.uses = np.union1d(focus.uses, within.pinned.uses)

    def position(self, theta: Array) -> Array:
        moved = self.within.placed(theta)
        positions, valid = np.full(len(theta), np.nan), ~np.isnan(moved[:, 0])
        positions[valid] = self.focus.position(moved[valid]) if valid.any() else ()
        return positions

    def gradient(self, theta: Array) -> Array:
        level = self.level(theta, self.position(theta))
        return level.gradient / level.rate[:, None]

    def level(self, theta: Array, t: Array) -> Level:
        rates = []

        def differentiate(at: Array, along: Array) -> Derivatives:
            level = self.focus.level(at, t)
            rates.append(level.rate)
            return Derivatives(level.residual, level.gradient @ along, np.empty(0))

        residual, gradient, _ = self.within.pulled_back(theta, np.eye(theta.shape[1]), differentiate)
        return Level(np.where(np.isfinite(residual), residual, np.nan), gradient, rates[0])

    def curvature(self, theta: Array, t: float, basis: Array, steps: Array) -> Array:
        def differentiate(at: Array, along: Array) -> Derivatives:
            level = self.focus.level(at, np.array([t]))
            hessian = self.focus.curvature(at[0], t, along, norms(self.within.whole.basis))
            return Derivatives(level.residual, level.gradient @ along, hessian[None])

        return self.within.pulled_back(theta[None], basis, differentiate).hessian[0]


class Visited(Curve):
    """Some points of a sheet, as a curve whose positions are their numbers. This gives the units' surfaces."""

    def __init__(self, likelihood: Likelihood, peak_theta: Array, states: Array) -> None:
        self.likelihood, self.peak_theta, self.states, self.peak = likelihood, peak_theta, states, -1
        self.positions = np.arange(len(states))

    def path(self, t: Array) -> Array:
        return self.states[t, :-1]

    def pooled(self, t: Array) -> Array:
        return self.states[t, -1]


def _cost_of_holding(profile: Profile) -> tuple[bool, ...]:
    focus, matrices = profile.focus, profile.likelihood.covariances
    return any(np.isin(each, focus.uses).any() for each in matrices), not focus.flat_levels, focus.may_branch


class SurfaceProfile:
    """The likelihood maximised over all but two foci. Points are pairs of positions on their axes.

    A state is the parameters at a point, then the pooled surface: NaN and -inf where the foci cannot be.
    """

    def __init__(self, first: Profile, second: Profile) -> None:
        self.profiles = first, second
        self.likelihood, self.peak_theta, self.top = first.likelihood, first.peak_theta, first.top
        self.held = min((1, 0), key=lambda k: _cost_of_holding(self.profiles[k]))
        self._restarts = self.likelihood.starts()
        self._slices: dict[float, Profile | None] = {}

    def _slices_at(self, t: Array) -> list[Profile | None]:
        """Return the profile of the moving focus for each position of the held one."""
        held, moving = self.profiles[self.held], self.profiles[1 - self.held].focus
        t = np.where(np.isnan(t), np.inf, t)
        new = np.array([each for each in t.tolist() if each not in self._slices])
        kind = _Slice if held.focus.flat_levels else _CurvedSlice
        for position, start in zip(new.tolist(), held.path(new) if len(new) else (), strict=True):
            self._slices[position] = None
            if np.isfinite(position + start.sum()):
                within = kind(held, position, start, self._restarts)
                self._slices[position] = Profile(within, within.seen(moving))
        return [self._slices[each] for each in t.tolist()]

    def _states(self, profile: Profile | None, t: Array) -> Array:
        states = np.tile([*np.full(len(self.peak_theta), np.nan), -np.inf], (len(t), 1))
        if profile is not None:
            assert isinstance(profile.likelihood, _Slice)
            theta, states[:, -1] = profile.path(t), profile.pooled(t) + (profile.top - self.top)
            possible = ~np.isnan(theta[:, 0])
            states[possible, :-1] = profile.likelihood.placed(theta[possible]) if possible.any() else 0
        return states

    @quiet
    def at(self, points: Array) -> Array:
        """Return the states at any points, (m, 2)."""
        states = np.tile([*self.peak_theta, 0.0], (len(points), 1))
        rest = np.flatnonzero((points != [each.peak for each in self.profiles]).any(axis=1))
        held, codes = np.unique(points[rest, self.held], return_inverse=True)
        for code, profile in enumerate(self._slices_at(held)):
            states[rest[codes == code]] = self._states(profile, points[rest[codes == code], 1 - self.held])
        return states

    @quiet
    def on_grid(self, first: Array, second: Array) -> Array:
        """Return the states at all pairs of positions. Where they are smooth, a few slices give the rest."""
        held, moving = (first, second) if self.held == 0 else (second, first)
        solved: dict[float, Array] = {}

        def solve(t: Array) -> Array:
            for position, profile in zip(t.tolist(), self._slices_at(t), strict=True):
                if position not in solved:
                    solved[position] = self._states(profile, moving)
            return np.array([solved[each] for each in t.tolist()])

        def whitened(t: Array) -> Array:
            states = solve(t).reshape(-1, len(self.peak_theta) + 1)
            moves = self.likelihood.coordinates(np.nan_to_num(states[:, :-1] - self.peak_theta))
            return np.c_[np.linalg.solve(self.profiles[0].mode.frame, moves.T).T, states[:, -1]].reshape(len(t), -1)

        states = None
        if len(held) > 17 and np.isfinite(held).all() and np.ptp(held) > 0 and all(p.is_regular for p in self.profiles):
            panel = approximate(whitened, held.min(), held.max(), 5e-7, splits=0, sizes=(9, 17))[0]
            if panel.resolved and np.isfinite(panel.values).all():
                states = np.tensordot(panel.weights(held), solve(panel.nodes), 1)
        states = solve(held) if states is None else states
        states = states if self.held == 0 else states.swapaxes(0, 1)
        states[np.outer(first == self.profiles[0].peak, second == self.profiles[1].peak)] = [*self.peak_theta, 0]
        return states

    @quiet
    def outline(self, drop: float, window: list[tuple[float, float]]) -> Array:
        """Return points, (m, 2), at which the surface has dropped this much, in order round each piece."""
        found = []
        for low, high in level_set(self.profiles[self.held], drop):
            ends = np.where(np.isinf([low.position, high.position]), window[self.held], [low.position, high.position])
            sides: tuple[list[tuple[float, float]], ...] = [], []
            held = nodes(ends[0], ends[1], 33)
            for t, profile in zip(held, self._slices_at(held), strict=True):
                if profile is not None:
                    left = drop + profile.top - self.top
                    if left < 1e-7:
                        sides[0].append((t, profile.peak))
                        continue
                    for piece in level_set(profile, left):
                        for side, end in zip(sides, piece, strict=True):
                            side.append((t, end.position))
            found += sides[0] + sides[1][::-1]
        points = np.reshape(found, (-1, 2))[:, :: 1 if self.held == 0 else -1]
        return points[np.isfinite(points).all(axis=1)]
