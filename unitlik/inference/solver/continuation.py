"""Following one branch of constrained maxima as the focus moves: continuation (Allgower and Georg 1990).

Each position is predicted from solved ones, along the tangent or by interpolation, and corrected by Newton's method.
The step along the focus doubles after a success, and is quartered after a failure.
"""

import copy
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from unitlik.errors import SearchError
from unitlik.focus.base import Focus
from unitlik.inference.solver.batch import solve_batch, solve_safeguarded
from unitlik.inference.solver.cholesky import CholeskyParametrisation
from unitlik.inference.solver.elimination import solve_eliminated
from unitlik.inference.solver.geometry import LinearConstraints, project, valid_loglik
from unitlik.inference.solver.least_squares import LeastSquaresPath, is_least_squares
from unitlik.inference.solver.nonsmooth import NonsmoothSearch
from unitlik.inference.solver.search_scale import search_scale
from unitlik.inference.solver.trust_region import Maximum, TrustRegion
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import eliminated_levels
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import TIE

_MAX_FAILURES, _MAX_STEPS = 30, 1000
# The shares of its slack that a start tries in turn to keep from each constraint, on which the likelihood may be 0.
_SLACK_KEPT = (0.2, 1e-3, 1e-7, 0.0)
# Neighbours may be on different branches if their heights are further than this from what their slopes imply. A smooth
# curve's skewness may add this share of the slopes' own effect, for each standard error between them.
_JUMP, _SKEW = 1e-3, 0.03
_DEEPEST_MENDED = 10
# Steps along the focus, in standard errors: the shortest of all, and the shortest to retry after a failed search.
_MIN_STEP, _MIN_RETRY_STEP = 1e-10, 1e-3
_POSITION_ROUNDING = 1e-14
SHORT_OF_LIMIT = 1e-4
"""In steps: how near an average need be followed to a limit, where rounding hides its levels."""
_PLUNGE = 10  # a fall in the log-likelihood for each standard error


class Start(NamedTuple):
    """Starting values on a level of the focus."""

    theta: Array | None
    """None if the level could not be reached."""
    loglik: float
    constraints: LinearConstraints | None
    """Set once a constraint has been met."""


def start_on_level(
    likelihood: Likelihood, focus: Focus, theta: Array, t: float, frame: Array, constraints: LinearConstraints | None
) -> Start:
    """Return a point near `theta` with the focus at t."""
    if scale := search_scale(likelihood, focus):
        inner, theta = scale.likelihood(), scale.inverse(theta)
        focus, frame = scale.focus(focus, inner), scale.rescale(frame, theta, -1)
        point, value, constraints = start_on_level(inner, focus, theta, t, frame, constraints)
        return Start(None if point is None else scale.natural(point), value, constraints)
    natural, found, value = likelihood.basis, None, -np.inf
    # Constraints that have not been met are at first ignored.
    for keep in (None, *_SLACK_KEPT)[constraints is not None :]:
        if keep is not None:
            constraints = constraints or LinearConstraints(likelihood)
        moved, arrived = project(focus, theta[None], np.array([t]), natural @ frame, natural, constraints, keep or 0.0)
        if arrived[0]:
            found, value = moved[0], valid_loglik(likelihood, moved[0])
        if np.isfinite(value) or (keep is None and not arrived[0]) or (constraints and not len(constraints.limits)):
            break
    if value == -np.inf and likelihood.covariances:
        cholesky = CholeskyParametrisation(likelihood, theta, focus, t)
        inside: Array | None = cholesky.start
        if cholesky.focus is not None:
            frame = np.eye(cholesky.basis.shape[1])
            inside = start_on_level(cholesky.likelihood, cholesky.focus, cholesky.start, t, frame, None)[0]
        found = None if inside is None else cholesky.natural(inside[None])[0]
        value = -np.inf if found is None else valid_loglik(likelihood, found)
    elif value == -np.inf and found is not None and not likelihood.hints.smooth:
        found, value = NonsmoothSearch(likelihood, found, focus, t).any_valid()
    return Start(found, value, constraints)


def _sides(t: Array, sources: Array) -> list[Array]:
    return [side for side in (t < sources, t > sources) if side.any()]


def _better(start: Start, other: Start) -> Start:
    return other if other.loglik > start.loglik else start


def maximum_from(likelihood: Likelihood, focus: Focus, t: float, frame: Array, start: Start) -> Maximum | None:
    """Return the maximum on the level t from one of several starts, or None if that start is invalid or fails."""
    if start.theta is not None and np.isfinite(start.loglik):
        with suppress(SearchError):
            return TrustRegion(likelihood, start.theta, focus, t, frame, start.constraints).run()
    return None


def maximum_on_level(likelihood: Likelihood, focus: Focus, t: float, theta: Array) -> Maximum | None:
    """Return the same from a point that is not yet on the level, and has no maximum nearby to give a frame."""
    frame = np.eye(likelihood.basis.shape[1])
    return maximum_from(likelihood, focus, t, frame, start_on_level(likelihood, focus, theta, t, frame, None))


class Continuation:
    """The constrained maxima that connect to one origin. It remembers them, to start each from its neighbours."""

    def __init__(self, likelihood: Likelihood, focus: Focus, origin: Maximum, step: float) -> None:
        self.likelihood, self.focus, self.origin, self.step = likelihood, focus, origin, step
        self.known = {origin.t: origin}
        self.reach = list(focus.limits)
        """The positions beyond which the branch is known not to go."""
        self.unique = likelihood.concave and focus.flat_levels
        self._tried: set[tuple[float, float, float]] = set()
        self.may_jump = likelihood.hints.unimodal_above == np.inf and len(likelihood.starts()) > 0
        self._exact = LeastSquaresPath(likelihood, focus, origin) if is_least_squares(likelihood, focus) else None
        self._eliminates = eliminated_levels(likelihood) > 0
        # Where parameters are infinite, `solve_batch` does not check whether finite values have become better.
        is_plain = not origin.on_boundary and (self.unique or not origin.flat.size)
        self.batched = likelihood.hints.smooth is not False and (is_plain or self._eliminates)

    def copy(self) -> "Continuation":
        """Return the branch as it is known now. What either one solves later does not reach the other."""
        duplicate = copy.copy(self)
        duplicate.known, duplicate.reach, duplicate._tried = dict(self.known), list(self.reach), set(self._tried)
        return duplicate

    def solve(self, t: Array, precise: bool = True) -> list[Maximum | None]:
        """Return the maximum at each position, or None where the focus cannot take that value."""
        pending = np.array(sorted({each for each in t.tolist() if self._wanted(each, precise)}))
        is_new = len(pending) > 0
        if self._exact is not None and is_new:
            self.known |= self._exact.solve(pending)
            pending = pending[[each not in self.known for each in pending.tolist()]]
        may_batch, may_guard = np.full(len(pending), self.batched), np.full(len(pending), self._has_only_bounds)
        may_halve = not self.focus.has_branches
        # At infinity `TrustRegion` spends most of its time trying ways back, which a batch does for all at once.
        may_march = self._has_only_bounds and not self.batched and self.origin.flat.size > 0
        while len(pending):
            sources, starts = self._interpolated_starts(pending)
            gaps = np.abs(pending - sources)
            near = gaps <= self._max_step(sources)
            if (batch := may_batch & near).any():
                self.known |= self._by_newton(pending[batch], starts[batch], precise)
                may_batch &= ~batch
            elif (batch := may_guard & near).sum() >= (1 if may_march else 2):
                self._with_safeguards(pending[batch], starts[batch])
                may_guard &= ~batch
            elif may_march and not near.any():
                # Each side takes its longest step towards the positions that are out of reach.
                ends = np.unique([np.argmin(np.where(side, gaps, np.inf)) for side in _sides(pending, sources)])
                steps = np.sign(pending - sources)[ends] * self._max_step(sources[ends])
                # Far enough out, a step is lost in the rounding of the position.
                goes_on = (np.abs(steps) > _POSITION_ROUNDING * np.abs(sources[ends])).all()
                may_march = goes_on and self._with_safeguards(sources[ends] + steps, starts[ends])
            elif (batch := may_halve & may_batch & (gaps <= 2 * self._max_step(sources))).any():
                # The furthest position on each side that is only just out of reach gets a solved point half way.
                ends = np.unique(np.flatnonzero(batch)[[0, -1]])
                self.known |= self._by_newton((pending + sources)[ends] / 2, starts[ends], precise=False)
                may_halve = False
            else:
                nearest = np.argmin(gaps)
                self._continue_to(self.known[sources[nearest]], pending[nearest])
            left = [self._wanted(each, precise) for each in pending.tolist()]
            pending, may_batch, may_guard = pending[left], may_batch[left], may_guard[left]
        while self.may_jump and is_new and self._mend_jumps():
            pass
        return [self.known.get(each) for each in t.tolist()]

    @cached_property
    def _has_only_bounds(self) -> bool:
        """Safeguarded steps keep to the parameters' own ranges, but know of no other linear constraints."""
        return len(self.likelihood.inequalities.limits) <= np.isfinite(self.likelihood.bounds).sum()

    def _by_newton(self, t: Array, starts: Array, precise: bool) -> dict[float, Maximum]:
        """Return the maxima that plain steps find from good starts."""
        if not self._eliminates:
            return solve_batch(self.likelihood, self.focus, t, starts, self.origin, precise)
        return {
            at: replace(self.origin, theta=found.theta, loglik=found.loglik, t=at, slope=found.slope)
            for at, start in zip(t.tolist(), starts, strict=True)
            if (found := solve_eliminated(self.likelihood, start, self.focus, at))
        }

    def _with_safeguards(self, t: Array, starts: Array) -> bool:
        """Keep the maxima that safeguarded steps find, and return whether they found them all."""
        found = solve_safeguarded(self.likelihood, self.focus, t, starts, self.origin)
        self.known |= {each.t: each for each in found if each is not None}
        return None not in found

    def _mend_jumps(self) -> bool:
        """Solve again each point that does not join a neighbour smoothly, from there. Return whether any gained."""
        again = [(t, source) for t, source in self._rough_joins() if (t, source.t, source.loglik) not in self._tried]
        self._tried.update((t, source.t, source.loglik) for t, source in again)
        if not again:
            return False
        owners, gained = [self.known[t] for t, _ in again], False
        found: list[Maximum | None] = [None] * len(again)
        if self._has_only_bounds:
            t, starts = np.array([t for t, _ in again]), np.array([source.theta for _, source in again])
            found = solve_safeguarded(self.likelihood, self.focus, t, starts, self.origin, owners)
        for (_, source), own, other in zip(again, owners, found, strict=True):
            other = other or maximum_from(
                self.likelihood, self.focus, own.t, own.frame, self._predict(source, own.t, own.constraints)
            )
            if other is not None and other.loglik > self.known[own.t].loglik + TIE:
                self.known[own.t], gained = other, True
        return gained

    def _rough_joins(self) -> list[tuple[float, Maximum]]:
        """Return positions, each with a neighbour whose height the two slopes do not explain by the trapezoid rule."""
        points = [self.known[each] for each in sorted(self.known)]
        if len(points) < 2:
            return []
        t, heights, slopes = np.array([(each.t, each.loglik, each.slope) for each in points]).T
        slopes = np.where(np.isnan(slopes), np.gradient(heights, t), slopes) if np.isnan(slopes).any() else slopes
        gaps, turns = np.diff(t), np.diff(slopes)
        defects = np.diff(heights) - gaps * (slopes[:-1] + turns / 2)
        allowed = _JUMP + _SKEW * np.abs(gaps * turns) * np.minimum(gaps / self.step, 2)
        pairs = [(points[k], points[k + 1]) for k in np.flatnonzero(np.abs(defects) > allowed)]
        return [
            (own.t, other)
            for pair in pairs
            for own, other in (pair, pair[::-1])
            if own.t != self.origin.t and own.loglik > self.origin.loglik - _DEEPEST_MENDED
        ]

    def _wanted(self, t: float, precise: bool) -> bool:
        if t in self.known:
            return precise and not self.known[t].precise
        return self.reach[0] <= t <= self.reach[1] and abs(t) < np.inf

    def _max_step(self, t: Array | float) -> Array:
        """Return how far to trust a start from a solved position: further, the further out it is."""
        # With more data, a concave likelihood stays near its parabola for more standard errors.
        steps = max(8, np.sqrt(self.likelihood.n_terms) / 20) if self.unique else 3
        return np.maximum(steps * self.step, 1.5 * np.abs(t - self.origin.t))

    def _interpolated_starts(self, t: Array) -> tuple[Array, Array]:
        """Return the solved position from which to reach each of these, and parameters to start from."""
        known = np.array(sorted(self.known))
        above = np.searchsorted(known, t).clip(max=len(known) - 1)
        below = (np.searchsorted(known, t, side="right") - 1).clip(min=0)
        lower, upper = known[below], known[above]
        # Where there may be other branches, start only from nearer the origin: further out may be on another.
        sources = np.where(t - lower < upper - t if self.unique else t > self.origin.t, lower, upper)
        share = np.where(upper > lower, (t - lower) / (upper - lower), 0)
        if not self.unique:
            share = np.where(upper - lower < self.step, share, sources == upper)
        left, right = (np.array([self.known[each].theta for each in side.tolist()]) for side in (lower, upper))
        return sources, left + share[:, None] * (right - left)

    def _predict(self, point: Maximum, t: float, constraints: LinearConstraints | None) -> Start:
        """Predict the maximum at t along the tangent at a solved point. If that is poor, try other predictions."""
        # Standard errors are huge for infinite parameters, so projecting in the frame would move only those, and
        # too far for the solver to recover. The plain basis is used instead.
        at_infinity = point.flat.size and not self.focus.flat_levels
        frame = np.eye(len(point.frame)) if at_infinity else point.frame
        found = start_on_level(self.likelihood, self.focus, point.theta, t, frame, constraints)
        if at_infinity and found.loglik < point.loglik - 1:
            # The gradient of the focus may also vanish at infinity, so try a moderate point.
            other = start_on_level(self.likelihood, self.focus, self.likelihood.neutral, t, frame, found.constraints)
            found = _better(found, other)
        if self.focus.connected_levels and not self.focus.flat_levels and found.loglik < self.origin.loglik - 2:
            # A ratio's levels all meet at its pole, so a distant position can have a level close to the origin.
            other = start_on_level(
                self.likelihood, self.focus, self.origin.theta, t, self.origin.frame, found.constraints
            )
            found = _better(found, other)
        travelled = point.t - self.origin.t
        if found.loglik < point.loglik - 1 and abs(travelled) >= self.step:
            # Towards infinity the curvature vanishes and the tangent is unreliable, so try the secant from the origin.
            straight = point.theta + (point.theta - self.origin.theta) * (t - point.t) / travelled
            other = start_on_level(self.likelihood, self.focus, straight, t, frame, found.constraints)
            return _better(found, other)
        return found

    def _continue_to(self, point: Maximum, t: float) -> None:
        """Go from a solved point to t, in steps that shrink after a poor start or a failed search."""
        side, length = np.sign(t - point.t), float(self._max_step(point.t))
        constraints, end = point.constraints, int(side > 0)
        failures: list[SearchError] = []
        afresh = cache(partial(maximum_on_level, self.likelihood, self.focus, t, self.likelihood.neutral))
        # The ridge of an average of chances can plunge to -inf as it nears a multiple of 1/n, and never reach t.
        may_plunge = self.focus.averages_chances and self.focus.has_branches
        for _ in range(_MAX_STEPS):
            plunges = may_plunge and -side * point.slope * self.step > _PLUNGE
            if plunges and length < abs(t - point.t) and (other := afresh()) and other.loglik > point.loglik:
                self.known[t] = other
                return
            length = min(length, abs(t - point.t), float(self._max_step(point.t)))
            target = t if length == abs(t - point.t) else point.t + side * length
            theta, value, constraints = self._predict(point, target, constraints)
            tiny = length <= _MIN_STEP * self.step + _POSITION_ROUNDING * abs(point.t)
            # A start far below the last point may lead to another branch, or to overflow.
            drop = abs(self.origin.loglik - point.loglik)
            plausible = point.loglik - value < (1e4 if self.unique else 100) + 20 * drop
            # From a perfect fit a curved level is reached by way of the neutral point, however short the step.
            plausible |= point.fits_perfectly and not self.focus.flat_levels
            if theta is not None and np.isfinite(value) and (plausible or tiny):
                try:
                    point = TrustRegion(self.likelihood, theta, self.focus, target, point.frame, constraints).run()
                except SearchError as error:
                    if self.focus.predicts and abs(point.t - self.focus.limits[end]) < SHORT_OF_LIMIT * self.step:
                        self.reach[end] = point.t
                        return
                    if len(failures) > _MAX_FAILURES or (failures and length < _MIN_RETRY_STEP * self.step):
                        raise
                    failures.append(error)
                else:
                    self.known[target] = point
                    if target == t:
                        return
                    length *= 2
                    continue
            elif tiny or (theta is None and self.focus.flat_levels and not self.focus.may_branch):
                self.reach[end] = np.nextafter(target, -side * np.inf)
                return
            length /= 4
        if failures:
            raise failures[-1]
        raise SearchError(
            f"The profile could not be followed to {self.focus.label} = {self.focus.axis.value(t):.6g}. "
            "Ask for values nearer to the estimate."
        )
