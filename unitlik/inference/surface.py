"""The profile likelihood of two foci: for each value of one, an ordinary profile of the other."""

import numpy as np

from unitlik.inference.curve import Curve
from unitlik.inference.intervals import level_set
from unitlik.inference.profile import Profile
from unitlik.inference.solver.subspace import on_level_set
from unitlik.inference.surface_grid import grid_states, restarted
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.wrappers import Reparametrised, Wrapper
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.chebyshev import approximate, nodes
from unitlik.numerics.tolerances import TIE

# The error of interpolated states, in standard errors.
_STATE_ERROR = 5e-7


class SurfacePoints(Curve):
    """Some points of a surface, as a curve whose positions are their numbers. This gives the units' surfaces."""

    def __init__(self, likelihood: Likelihood, peak_theta: Array, states: Array) -> None:
        self.likelihood, self.peak_theta, self.states, self.peak = likelihood, peak_theta, states, -1
        self.positions = np.arange(len(states))

    def path(self, t: Array) -> Array:
        return self.states[t, :-1]

    def pooled(self, t: Array) -> Array:
        return self.states[t, -1]


def _cost_of_holding(profile: Profile) -> tuple[bool, ...]:
    """Return a key by which the focus that is easier to hold still sorts first."""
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
        # Wrapped, so that all the slices share one search for starting values.
        self._whole = Wrapper(self.likelihood)
        if self.likelihood.hints.smooth is None and first.has_one_ridge and second.has_one_ridge:
            # Each start costs hundreds of calls of a user's function, and both margins have tried them all.
            self._whole = Wrapper(self.likelihood, _starts=self.likelihood.starts()[:0])
        self._slices: dict[float, Profile | None] = {}

    def _slices_at(self, t: Array) -> list[Profile | None]:
        """Return the profile of the moving focus for each position of the held one."""
        held, moving = self.profiles[self.held], self.profiles[1 - self.held].focus
        t = np.where(np.isnan(t), np.inf, t)
        new = np.array([each for each in t.tolist() if each not in self._slices])
        whitening = self.likelihood.basis @ held.mode.frame if held.is_regular else self.likelihood.basis
        for position, start in zip(new.tolist(), held.path(new) if len(new) else (), strict=True):
            self._slices[position] = None
            if np.isfinite(position + start.sum()):
                within, focus = on_level_set(self._whole, held.focus, position, start, whitening, moving)
                self._slices[position] = Profile(within, focus)
        return [self._slices[each] for each in t.tolist()]

    def _states(self, profile: Profile | None, t: Array) -> Array:
        states = np.tile([*np.full(len(self.peak_theta), np.nan), -np.inf], (len(t), 1))
        if profile is not None:
            assert isinstance(profile.likelihood, Reparametrised)
            theta, states[:, -1] = profile.path(t), profile.pooled(t) + (profile.top - self.top)
            possible = ~np.isnan(theta[:, 0])
            states[possible, :-1] = profile.likelihood.transform.natural(theta[possible]) if possible.any() else 0
        return states

    @quiet
    def at(self, points: Array) -> Array:
        """Return the states at any points, (m, 2)."""
        states = np.tile([*self.peak_theta, 0.0], (len(points), 1))
        rest = np.flatnonzero((points != [each.peak for each in self.profiles]).any(axis=1))
        held, codes = np.unique(points[rest, self.held], return_inverse=True)
        for code, profile in enumerate(self._slices_at(held)):
            states[rest[codes == code]] = self._states(profile, points[rest[codes == code], 1 - self.held])
        # A slice follows the ridges through its own peak, and far from there another may be higher.
        states[rest] = restarted(self.profiles, points[rest], states[rest])
        return states

    @quiet
    def on_grid(self, first: Array, second: Array, drawn_to: float | None = None) -> Array:
        """Return the states at all pairs of positions. For a picture, say the deepest drop that it is `drawn_to`."""
        states = grid_states(self.profiles, (first, second), drawn_to)
        if states is None:
            states = self._by_slices(first, second)
        elif (unsolved := np.argwhere(np.isnan(states[..., -1])).T).size:
            states[*unsolved] = self.at(np.c_[first[unsolved[0]], second[unsolved[1]]])
        states[np.outer(first == self.profiles[0].peak, second == self.profiles[1].peak)] = [*self.peak_theta, 0]
        return states

    def _by_slices(self, first: Array, second: Array) -> Array:
        """Where the states are smooth, a few slices give the rest."""
        held, moving = (first, second) if self.held == 0 else (second, first)
        solved: dict[float, Array] = {}

        def solve(t: Array) -> Array:
            for position, profile in zip(t.tolist(), self._slices_at(t), strict=True):
                if position not in solved:
                    solved[position] = self._states(profile, moving)
            return np.array([solved[each] for each in t.tolist()])

        def whitened(t: Array) -> Array:
            states = solve(t).reshape(-1, len(self.peak_theta) + 1)
            return self.profiles[0].in_standard_errors(states).reshape(len(t), -1)

        states = None
        if len(held) > 17 and np.isfinite(held).all() and np.ptp(held) > 0 and all(p.is_regular for p in self.profiles):
            panel = approximate(whitened, held.min(), held.max(), _STATE_ERROR, splits=0, sizes=(9, 17))[0]
            if panel.resolved and np.isfinite(panel.values).all():
                states = np.tensordot(panel.weights(held), solve(panel.nodes), 1)
        states = solve(held) if states is None else states
        return states if self.held == 0 else states.swapaxes(0, 1)

    @quiet
    def outline(self, drop: float, window: Array) -> Array:
        """Return points, (m, 2), at which the surface has dropped this much, in order round each piece."""
        found = []
        for low, high in level_set(self.profiles[self.held], drop):
            ends = np.where(np.isinf([low.position, high.position]), window[self.held], [low.position, high.position])
            sides: tuple[list[tuple[float, float]], ...] = [], []
            held = nodes(ends[0], ends[1], 33)
            for t, profile in zip(held, self._slices_at(held), strict=True):
                if profile is not None:
                    left = drop + profile.top - self.top
                    if left < TIE:
                        sides[0].append((t, profile.peak))
                        continue
                    for piece in level_set(profile, left):
                        for side, end in zip(sides, piece, strict=True):
                            side.append((t, end.position))
            found += sides[0] + sides[1][::-1]
        points = np.reshape(found, (-1, 2))[:, :: 1 if self.held == 0 else -1]
        return points[np.isfinite(points).all(axis=1)]
