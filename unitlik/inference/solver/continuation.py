"""Following one ridge of the likelihood as the focus moves."""

import copy
from contextlib import suppress

import numpy as np

from unitlik.errors import SearchError
from unitlik.focus.base import Focus
from unitlik.inference.solver.batch import solve_batch
from unitlik.inference.solver.cholesky import CholeskyParametrisation
from unitlik.inference.solver.geometry import LinearConstraints, project, valid_loglik
from unitlik.inference.solver.link_scale import LinkScale
from unitlik.inference.solver.simplex import Surroundings
from unitlik.inference.solver.trust_region import Maximum, TrustRegion
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array

_MOST_FAILURES = 30


def start_on_level(
    likelihood: Likelihood, focus: Focus, theta: Array, t: float, frame: Array, walls: LinearConstraints | None
) -> tuple[Array | None, float, LinearConstraints | None]:
    """Return a point near `theta` with the focus at t, its log-likelihood, and the walls if it met any.

    The point is None if the focus cannot get there from here.
    """
    if likelihood.hints.transforms:
        scale = LinkScale(likelihood)
        inner, theta = scale.likelihood(), scale.inverse(theta)
        focus, frame = scale.focus(focus, inner), scale.rescale(frame, theta, -1)
        point, value, walls = start_on_level(inner, focus, theta, t, frame, walls)
        return None if point is None else scale.natural(point), value, walls
    natural, found, value = likelihood.basis, None, -np.inf
    # The likelihood may be 0 on a wall, so first try to stay well clear of them.
    for keep in (None, 0.2, 1e-3, 1e-7, 0.0)[walls is not None :]:
        if keep is not None:
            walls = walls or LinearConstraints(likelihood)
        moved, arrived = project(focus, theta[None], np.array([t]), natural @ frame, natural, walls, keep or 0.0)
        if arrived[0]:
            found, value = moved[0], valid_loglik(likelihood, moved[0])
        if np.isfinite(value) or (keep is None and not arrived[0]) or (walls and not len(walls.limits)):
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
        found, value = Surroundings(likelihood, found, focus, t).any_valid()
    return found, value, walls


class Continuation:
    """The constrained maxima that connect to one origin. It remembers them, to start each from its neighbours."""

    def __init__(
        self, likelihood: Likelihood, focus: Focus, origin: Maximum, step: float, creeps: bool = False
    ) -> None:
        self.likelihood, self.focus, self.origin, self.step = likelihood, focus, origin, step
        self.creeps = creeps
        """Whether it takes short strides near its origin."""
        self.known = {origin.t: origin}
        self.reach = list(focus.limits)
        self.unique = likelihood.concave and focus.flat_levels
        self._tried: set[tuple[float, float]] = set()
        self.may_jump = likelihood.hints.unimodal_above == np.inf and len(likelihood.starts()) > 0
        # At infinity only `TrustRegion` can tell a maximum from a ridge that has turned back.
        self.batched = (
            likelihood.hints.smooth is not False and not origin.on_boundary and (self.unique or not origin.flat.size)
        )

    def copy(self) -> "Continuation":
        """Return the branch as it is known now. What either one solves later does not reach the other."""
        twin = copy.copy(self)
        twin.known, twin.reach, twin._tried = dict(self.known), list(self.reach), set(self._tried)
        return twin

    def solve(self, t: Array, precise: bool = True) -> list[Maximum | None]:
        """Return the maximum at each position, or None where the focus cannot take that value."""
        pending = np.array(sorted({each for each in t.tolist() if self._wanted(each, precise)}))
        may_batch = np.full(len(pending), self.batched)
        while len(pending):
            sources, starts = self._starts(pending)
            gaps = np.abs(pending - sources)
            batch = may_batch & (gaps <= self._stride(sources))
            if batch.any():
                self.known |= solve_batch(
                    self.likelihood, self.focus, pending[batch], starts[batch], self.origin, precise
                )
                may_batch &= ~batch
            else:
                nearest = np.argmin(gaps)
                self._walk(self.known[sources[nearest]], pending[nearest])
            left = [self._wanted(each, precise) for each in pending.tolist()]
            pending, may_batch = pending[left], may_batch[left]
        if self.may_jump:
            self._mend_jumps(t[np.isfinite(t)])
        return [self.known.get(each) for each in t.tolist()]

    def _mend_jumps(self, asked: Array) -> None:
        """Where a point sags below its neighbours, try the ridge that the outer one is on."""
        before = sorted(self.known.keys() - set(asked.tolist()) | {self.origin.t})
        heights = np.interp(asked, before, [self.known[each].loglik for each in before], -np.inf, -np.inf)
        for t, height, place in zip(asked.tolist(), heights, np.searchsorted(before, asked), strict=True):
            sagging = self.known.get(t)
            if sagging is None or not self.origin.loglik - 10 < sagging.loglik < height - 2e-3:
                continue
            outer = before[place - (t < self.origin.t)]
            if (t, outer) in self._tried:
                continue
            self._tried.add((t, outer))
            theta, value, walls = self._start(self.known[outer], t, sagging.walls)
            if theta is not None and np.isfinite(value):
                with suppress(SearchError):
                    other = TrustRegion(self.likelihood, theta, self.focus, t, sagging.frame, walls).run()
                    self.known[t] = max(sagging, other, key=lambda point: point.loglik)

    def _wanted(self, t: float, precise: bool) -> bool:
        if t in self.known:
            return precise and not self.known[t].precise
        return self.reach[0] <= t <= self.reach[1] and abs(t) < np.inf

    def _stride(self, t: Array | float) -> Array:
        """Return how far to trust a start from a solved position: further, the further out it is."""
        # With more data, a concave likelihood stays near its parabola for more standard errors.
        steps = max(8, np.sqrt(self.likelihood.n_terms) / 20) if self.unique else 3
        away = np.abs(t - self.origin.t)
        if self.creeps:
            steps, away = 0.25, np.maximum(away - 3 * self.step, 0)
        return np.maximum(steps * self.step, 1.5 * away)

    def _starts(self, t: Array) -> tuple[Array, Array]:
        """Return the solved position from which to reach each of these, and parameters to start from."""
        known = np.array(sorted(self.known))
        above = np.searchsorted(known, t).clip(max=len(known) - 1)
        below = (np.searchsorted(known, t, side="right") - 1).clip(min=0)
        lower, upper = known[below], known[above]
        # A ridge that can jump is only ever followed outwards, so that it cannot be lost on the way back.
        sources = np.where(t - lower < upper - t if self.unique else t > self.origin.t, lower, upper)
        share = np.where(upper > lower, (t - lower) / (upper - lower), 0)
        if not self.unique:
            share = np.where(upper - lower < self.step, share, sources == upper)
        left, right = (np.array([self.known[each].theta for each in side.tolist()]) for side in (lower, upper))
        return sources, left + share[:, None] * (right - left)

    def _start(
        self, point: Maximum, t: float, walls: LinearConstraints | None
    ) -> tuple[Array | None, float, LinearConstraints | None]:
        """Return the better of two guesses at t: along the local tangent, and straight on from the origin."""
        # At infinity the tangent to a curved level flings what ran away so far that it never comes back.
        adrift = point.flat.size and not self.focus.flat_levels
        frame = np.eye(len(point.frame)) if adrift else point.frame
        found = start_on_level(self.likelihood, self.focus, point.theta, t, frame, walls)
        if adrift and found[1] < point.loglik - 1:
            # The focus may have lost its gradient there too, so the way back starts from a moderate point.
            other = start_on_level(self.likelihood, self.focus, self.likelihood.neutral, t, frame, found[2])
            found = other if other[1] > found[1] else found
        if self.focus.connected_levels and not self.focus.flat_levels and found[1] < self.origin.loglik - 2:
            # A ratio's levels turn about a pole, so one that is far along the axis can pass close to the origin.
            other = start_on_level(self.likelihood, self.focus, self.origin.theta, t, self.origin.frame, found[2])
            found = other if other[1] > found[1] else found
        travelled = point.t - self.origin.t
        if found[1] < point.loglik - 1 and abs(travelled) >= self.step:
            # On the way to infinity the curvature fades, and the tangent with it.
            straight = point.theta + (point.theta - self.origin.theta) * (t - point.t) / travelled
            other = start_on_level(self.likelihood, self.focus, straight, t, frame, found[2])
            return other if other[1] > found[1] else found
        return found

    def _walk(self, point: Maximum, t: float) -> None:
        """Go from a solved point to t, in strides that shrink where the going is hard."""
        side, stride = np.sign(t - point.t), float(self._stride(point.t))
        walls = point.walls
        failures: list[SearchError] = []
        for _ in range(1000):
            stride = min(stride, abs(t - point.t), float(self._stride(point.t)))
            target = t if stride == abs(t - point.t) else point.t + side * stride
            theta, value, walls = self._start(point, target, walls)
            tiny = stride <= 1e-10 * self.step + 1e-14 * abs(point.t)
            plausible = point.loglik - value < (1e4 if self.unique else 100) + 20 * abs(
                self.origin.loglik - point.loglik
            )
            if theta is not None and np.isfinite(value) and (plausible or tiny):
                try:
                    point = TrustRegion(self.likelihood, theta, self.focus, target, point.frame, walls).run()
                except SearchError as error:
                    if len(failures) > _MOST_FAILURES or (failures and stride < 1e-3 * self.step):
                        raise
                    failures.append(error)
                else:
                    self.known[target] = point
                    if target == t:
                        return
                    stride *= 2
                    continue
            elif tiny or (theta is None and self.focus.flat_levels and not self.focus.may_branch):
                self.reach[int(side > 0)] = np.nextafter(target, -side * np.inf)
                return
            stride /= 4
        if failures:
            raise failures[-1]
        raise SearchError(
            f"The profile could not be followed to {self.focus.label} = {self.focus.axis.value(t):.6g}. "
            "Ask for values nearer to the estimate."
        )
