"""A whole grid of a surface, solved from coarse to fine with each point started by interpolation (nested iteration).

If there may be several maxima at a point, the coarse grids also try the likelihood's and the foci's other starts. A
point that then proves unlike its neighbours tries theirs, and they its, so each ridge spreads as far as it is highest.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy.interpolate import make_interp_spline

from unitlik.inference.profile import Profile
from unitlik.inference.solver.geometry import in_bounds, in_frame, norms
from unitlik.inference.solver.modes import BranchFinder
from unitlik.inference.solver.safeguarded import climbed
from unitlik.models.random_effects import has_valid_variances
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import TIE

# The most values of a focus in the first grid, and in the last that tries other starts.
_COARSEST, _RESTARTED = 6, 11
_DEGREE = 7
# For numbers and for a picture, in standard errors: a search's last step, and the error of a prediction from the grid
# before at which no finer one is solved. Each grid interpolates about a hundred times as well as the one before.
_EXACT, _DRAWN = (1e-4, 2e-5), (0.01, 0.05)
# A maximum this many standard errors from where its neighbours put it may be on another ridge.
_UNLIKE = 0.02
_MOST_UNSOLVED = 0.25
_NEIGHBOURS = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])


def grid_states(profiles: Sequence[Profile], positions: Sequence[Array], drawn_to: float | None) -> Array | None:
    """Return the parameters and the pooled surface at each pair of positions, with NaN where the search failed.

    Return None where slices are quicker, or where only their solver will do.
    """
    likelihood = profiles[0].likelihood
    curved = not all(each.focus.flat_levels for each in profiles)
    may_be_rough = drawn_to is not None and not likelihood.concave
    slow_by_slices = curved or (likelihood.hints.cheap_hessian and (may_be_rough or len(likelihood.starts())))
    suits = _suits_newton(profiles) or (
        may_be_rough and (_are_beside_variances(profiles) or _are_beside_infinity(profiles))
    )
    if not (suits and slow_by_slices and np.isfinite(np.concatenate(positions)).all()):
        return None
    values, places = zip(*(np.unique(t, return_inverse=True) for t in positions), strict=True)
    states = _Grid(profiles, drawn_to).solve(values)
    return None if states is None else states[np.ix_(*places)]


def restarted(profiles: Sequence[Profile], points: Array, states: Array) -> Array:
    """Return the states at some points, (m, 2), raised wherever the likelihood's other starts lead higher."""
    solved = np.flatnonzero(np.isfinite(states[:, -1] + points.sum(axis=1)))
    if not (_suits_newton(profiles) and len(profiles[0].likelihood.starts()) and len(solved)):
        return states
    raised = states.copy()
    raised[solved] = _Grid(profiles, None).restarted(points[solved], states[solved])
    return raised


def _suits_newton(profiles: Sequence[Profile]) -> bool:
    likelihood = profiles[0].likelihood
    plain = likelihood.hints.smooth and not likelihood.covariances
    return bool(plain) and all(
        each.is_regular and not each.mode.flat.size and len(each.modes) == 1 for each in profiles
    )


def _are_beside_variances(profiles: Sequence[Profile]) -> bool:
    """Whether the foci are plain coefficients, so that only the other parameters can reach the edge of their range."""
    likelihood, modes = profiles[0].likelihood, profiles[0].modes
    variances = np.concatenate([likelihood.structure.dispersions, *map(np.ravel, likelihood.covariances)])
    plain = all(each.focus.flat_levels and not np.isin(each.focus.uses, variances).any() for each in profiles)
    return bool(plain and len(variances) and likelihood.hints.smooth and len(modes) == 1 and not modes[0].flat.size)


def _are_beside_infinity(profiles: Sequence[Profile]) -> bool:
    """Whether the foci are plain finite coefficients, and others are infinite, as where no zeros are in excess."""
    likelihood, modes = profiles[0].likelihood, profiles[0].modes
    plain = all(each.focus.flat_levels and each.is_regular for each in profiles) and not likelihood.covariances
    return bool(plain and likelihood.hints.smooth and len(modes) == 1 and modes[0].flat.size)


def _nested(size: int) -> list[Array]:
    """Return ever larger choices of so many positions, each with those before it and both ends."""
    found = [np.arange(size)]
    while len(found[0]) > _COARSEST:
        found.insert(0, np.union1d(found[0][::2], size - 1))
    return found


def _interpolated(values: Sequence[Array], states: Array, wanted: Sequence[Array], degree: int) -> Array:
    for axis, (known, t) in enumerate(zip(values, wanted, strict=True)):
        if len(t) > len(known):
            states = make_interp_spline(known, states, min(degree, len(known) - 1), axis=axis)(t)
    return states


class _Grid:
    """`states` end with the log-likelihood itself, which is -inf at a point that is not solved."""

    states: Array

    def __init__(self, profiles: Sequence[Profile], drawn_to: float | None) -> None:
        self.likelihood, self.mode = profiles[0].likelihood, profiles[0].mode
        self.foci = [each.focus for each in profiles]
        self.last_step, self.tolerance = _EXACT if drawn_to is None else _DRAWN
        self.lowest = -np.inf if drawn_to is None else self.mode.loglik - drawn_to
        """A picture's contours are all well above this."""
        self.to_standard_errors = in_frame(self.likelihood, self.mode.frame, np.eye(len(self.mode.theta)))
        self.has_branches = any(focus.has_branches for focus in self.foci)
        self.has_rivals = len(self.likelihood.starts()) > 0
        self.is_smooth = not self.mode.flat.size
        """A parameter that comes back from infinity jumps, so a spline cannot follow it and every point is solved."""

    def solve(self, values: Sequence[Array]) -> Array | None:
        choices = [_nested(len(t)) for t in values]
        rounds, before = max(map(len, choices)), None
        for number in range(rounds):
            chosen = [t[own[max(number - rounds + len(own), 0)]] for t, own in zip(values, choices, strict=True)]
            errors = self._refine(before, chosen)
            before, heights = chosen, self.states[..., -1]
            # A point above the peak means that the estimate is not the maximum, which the slices know how to say.
            if np.isinf(heights).mean() > _MOST_UNSOLVED or heights.max() > self.mode.loglik + 10 * TIE:
                return None
            shown = errors[heights > self.lowest]
            if self.is_smooth and np.isfinite(heights).all() and shown.size > 0 and shown.max() < self.tolerance:
                finest = _interpolated(chosen, self.states, values, _DEGREE)
                if self._are_valid(finest[..., :-1].reshape(-1, len(self.mode.theta))):
                    self.states = finest
                    break
        self.states[..., -1] = np.minimum(self.states[..., -1] - self.mode.loglik, 0)
        self.states[np.isinf(self.states[..., -1])] = np.nan
        return self.states

    def _are_valid(self, theta: Array) -> bool:
        """Interpolation overshoots where a variance comes to rest at 0."""
        return bool((in_bounds(self.likelihood, theta) & has_valid_variances(self.likelihood, theta)).all())

    def restarted(self, points: Array, states: Array) -> Array:
        """Take scattered points as a grid of one column, and try the other starts at each."""
        top = np.r_[np.zeros(len(self.mode.theta)), self.mode.loglik]
        self.points, self.states = points[:, None], (states + top)[:, None]
        raised = self._restart(np.argwhere(np.ones((len(points), 1))))
        return np.where(raised, self.states[:, 0] - top, states)

    def _refine(self, before: Sequence[Array] | None, values: Sequence[Array]) -> Array:
        """Solve a finer grid, and return how far each of its states is from what the one before predicted."""
        self.points = np.stack(np.meshgrid(*values, indexing="ij"), axis=-1)
        predicted = np.tile([*self.mode.theta, np.inf], (*self.points.shape[:2], 1))
        old, self.states = None if before is None else self.states, predicted * [*np.ones(len(self.mode.theta)), -1]
        if before is not None and old is not None:
            solved = np.isfinite(old[..., -1:])
            filled = np.where(solved, old, [*self.mode.theta, self.mode.loglik])
            predicted = _interpolated(before, filled, values, _DEGREE if self.is_smooth and solved.all() else 1)
            self.states[np.ix_(*map(np.searchsorted, values, before))] = old
        new = np.argwhere(np.isinf(self.states[..., -1]))
        self._try(new, predicted[*new.T, :-1])

        def errors() -> Array:
            apart = self.states - predicted
            return np.hypot(norms(apart[..., :-1] @ self.to_standard_errors), apart[..., -1])

        changed = errors() > _UNLIKE
        if max(map(len, values)) <= _RESTARTED:
            changed |= self._restart(new)
        self._spread(changed)
        return errors()

    def _try(self, places: Array, starts: Array) -> Array:
        """Search from a start for each of some places in the grid, and return where that found something higher."""
        raised = np.zeros(self.points.shape[:2], bool)
        if len(places):
            known = self.states[*places.T]
            peaks, t = np.where(np.isinf(known[:, -1:]), np.nan, known)[:, None], self.points[*places.T]
            ends = climbed(self.likelihood, starts, peaks, self.foci, t, None, self.mode.frame, 2 * self.last_step**2)
            found = np.c_[ends.theta, ends.loglik]
            higher = np.flatnonzero(found[:, -1] > known[:, -1] + TIE / 100)
            for row in higher[np.argsort(found[higher, -1])]:
                self.states[*places[row]], raised[*places[row]] = found[row], True
        return raised

    def _in_doubt(self) -> Array:
        heights = self.states[..., -1]
        rivalled = self.has_rivals & (heights <= self.likelihood.hints.unimodal_above)
        return np.isinf(heights) | (rivalled & (heights > self.lowest - 1)) | self.has_branches

    def _restart(self, places: Array) -> Array:
        theta, starts = self.mode.theta, []
        basis = self.likelihood.basis @ self.mode.frame
        finders = [BranchFinder(focus, theta, basis) for focus in self.foci if self.has_branches]
        for place in places[self._in_doubt()[*places.T]]:
            state = self.states[*place]
            found = [*self.likelihood.rivals(state[:-1] if np.isfinite(state[-1]) else theta)] * self.has_rivals
            if finders:
                pieces = [each.starts(t) or [theta] for each, t in zip(finders, self.points[*place], strict=True)]
                found += [one + other - theta for one, other in product(*pieces)]
            starts += [(place, start) for start in found]
        return self._try(np.array([place for place, _ in starts]), np.array([start for _, start in starts]))

    def _spread(self, changed: Array) -> None:
        """Let each changed point and its neighbours try one another's maxima, until none gains."""
        both_ways = True
        while changed.any():
            sources = np.repeat(np.argwhere(changed), len(_NEIGHBOURS), axis=0)
            targets = sources + np.resize(_NEIGHBOURS, sources.shape)
            pairs = np.c_[sources, targets][((targets >= 0) & (targets < changed.shape)).all(axis=1)]
            pairs = np.unique(np.r_[pairs, pairs[:, [2, 3, 0, 1]]], axis=0) if both_ways else pairs
            pairs = pairs[self._in_doubt()[*pairs.T[2:]] & np.isfinite(self.states[*pairs.T[:2], -1])]
            changed, both_ways = self._try(pairs[:, 2:], self.states[*pairs.T[:2], :-1]), False
