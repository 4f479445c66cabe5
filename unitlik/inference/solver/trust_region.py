"""The general solver: Newton's method with a trust region and an active set (Nocedal and Wright 2006).

It finds a local maximum within the likelihood's linear constraints, on one level of the focus if asked. With gradient
g and information H, a step is (H + λI)⁻¹ g, where λ keeps it within the trust radius (Moré and Sorensen 1983). On a
curved level H is that of the Lagrangian, and each step is projected back on the level.

The frame is renewed at each step, so bad scaling costs no digits, and a maximum at infinity is approached until what
is left to gain is below rounding.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from unitlik.errors import SearchError
from unitlik.focus.base import Focus
from unitlik.inference.solver.cholesky import CholeskyParametrisation
from unitlik.inference.solver.elimination import solve_eliminated
from unitlik.inference.solver.geometry import (
    LinearConstraints,
    complement,
    in_bounds,
    is_sharp_peak,
    norms,
    project,
    snapped,
    worth_projecting,
)
from unitlik.inference.solver.nonsmooth import NonsmoothSearch
from unitlik.inference.solver.search_scale import SearchScale, search_scale
from unitlik.likelihood.base import Derivatives, Likelihood, coordinates
from unitlik.likelihood.capabilities import eliminated_levels
from unitlik.numerics.arrays import Array
from unitlik.numerics.progress import tick
from unitlik.numerics.tolerances import NEGLIGIBLE, ROUNDING, TIE

# The least curvature, in natural units, that any direction is taken to have.
RIDGE = 1e-20
# A direction whose standard error is this many natural lengths may run to infinity.
FLAT = 1e3
# Past so many natural lengths, a search for a variance with noisy integrals may leave this much of the log-likelihood.
_RUNAWAY, _RUNAWAY_GAIN = 1e3, 1e-4
_MAX_STEPS, _MAX_IDLE_STEPS, _MAX_SHRINKINGS = 300, 12, 40
_MAX_IDLE_STEPS_IF_ROUGH, _STALLED = 2, 3e-3

# Curvatures, in the current frame. Smaller ones than this share of the largest are raised to it.
_LEAST_CURVATURE = 1e-10
_WRONG_SIGN = -1e-6
# Above this the frame is too far from whitening the curvature for convergence to be judged.
_MAX_CURVATURE = 1e5
# Below this a finite difference may be all rounding, so only a longer frame shows whether a direction is flat.
_NOISY_CURVATURE = 1e-4

# Gains in the log-likelihood. Its rounding error is this share of its size.
_VALUE_ROUNDING = 2e-15
NO_GAIN, _CONVERGED_GAIN = 1e-9, 1e-8
# Below this a difference of two values is a worse guide than the gradient.
_UNCHECKED_GAIN = 1e-5

# Steps, in natural lengths. One shorter than `_UNCHECKED_STEP` is accepted even if rounding hides its gain.
_CONVERGED_STEP, _UNCHECKED_STEP = 1e-3, 1e-2
_MIN_STEP, _MIN_RADIUS = 1e-14, 1e-13

# A likelihood is unbounded if a step still gains this much with a scale at this share of its natural step.
_STILL_RISING, _COLLAPSED = 0.1, 1e-5
# So is one whose scale has moved that far, to a peak that is narrower than this share of some parameter.
_SPIKE_WIDTH = 1e-6

# The gain over the predicted one, above which a step is accepted, the radius grows, and a longer step is tried.
_ACCEPT, _GROW, _LENGTHEN = 0.05, 0.7, 1.15


@dataclass(frozen=True, eq=False)
class Maximum:
    """A maximum, with what a solver needs to go on from it."""

    theta: Array
    loglik: float
    frame: Array
    """(q, q): `likelihood.basis @ frame` whitens the curvature near here. Its columns come longest first."""
    spread: Array
    """(q, r): the same within the active constraints, which is a root of the covariance."""
    t: float = np.nan
    slope: float = np.nan
    """The derivative of `loglik` in t."""
    constraints: LinearConstraints | None = None
    """Set once the search has met a constraint."""
    on_boundary: bool = False
    precise: bool = True
    """False if only `loglik` and `slope` have converged, and not yet `theta`."""
    is_finite: bool = False
    """Whether a search in better coordinates has shown that no direction is `flat`, however long it is in these."""

    @cached_property
    def flat(self) -> Array:
        """The natural directions, (q, k), in which the likelihood has no curvature to speak of."""
        lengths = norms(self.spread.T)
        is_flat = (lengths > FLAT) & (not self.is_finite)
        return self.spread[:, is_flat] / lengths[is_flat]

    @property
    def fits_perfectly(self) -> bool:
        """Whether no direction has a finite estimate, as under complete separation."""
        return self.flat.shape[1] == self.spread.shape[1] > 0

    @property
    def finite_spread(self) -> Array:
        """The columns of `spread` that are not `flat`."""
        return self.spread[:, self.flat.shape[1] :]


class _QuadraticModel(NamedTuple):
    """The quadratic model, in coordinates where its curvature is 1 and natural lengths are diagonal."""

    directions: Array  # (q, r), natural and orthogonal
    lengths: Array
    gradient: Array
    convex: Array  # (q, k), the natural directions in which the true curvature has the wrong sign
    resolved: bool  # whether the frame was good enough for the model to be accurate

    def damping(self, radius: float) -> Array:
        """Return the factors that shrink the Newton step to a natural length of about `radius`."""
        squares, ridge = self.lengths**2, RIDGE
        for _ in range(30):
            damping = 1 + ridge * squares
            step = self.lengths * self.gradient / damping
            length = norms(step)
            if length <= 1.1 * radius:
                break
            ridge += (length / radius - 1) / np.sum((step / length) ** 2 * squares / damping)
        return damping


def _model(frame: Array, gradient: Array, information: Array, free: Array | None = None) -> _QuadraticModel:
    """Return the model along the columns of `free`, with each curvature made positive."""
    if free is not None:
        frame, gradient, information = frame @ free, gradient @ free, free.T @ information @ free
    curvatures, axes = np.linalg.eigh(information)
    largest = np.abs(curvatures).max(initial=1.0)
    whitening = axes / np.sqrt(np.maximum(np.abs(curvatures), _LEAST_CURVATURE * largest))
    directions, lengths, turn = np.linalg.svd(frame @ whitening, full_matrices=False)
    convex = frame @ axes[:, curvatures < _WRONG_SIGN]
    may_be_flat = np.abs(curvatures).min(initial=1.0) < _NOISY_CURVATURE and lengths.max() < FLAT
    resolved = bool(largest < _MAX_CURVATURE and not may_be_flat)
    return _QuadraticModel(directions * lengths, lengths, turn @ (gradient @ whitening), convex, resolved)


def _capped(model: _QuadraticModel) -> Array:
    """Return the model's frame, with a finite length even where there is no curvature."""
    return model.directions / np.sqrt(1 + RIDGE * model.lengths**2)


class TrustRegion:
    """One search from `theta`, which must be valid, and on the level t if there is a focus.

    Its state is the current point, the frame and the trust radius. A search that need only be rough may leave
    `rough_gain` of the log-likelihood.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        theta: Array,
        focus: Focus | None = None,
        t: float = np.nan,
        frame: Array | None = None,
        constraints: LinearConstraints | None = None,
        rough_gain: float = 0.0,
    ) -> None:
        self.likelihood, self.natural, self.focus, self.t = likelihood, likelihood.basis, focus, t
        self.theta, self.rough_gain = theta, rough_gain
        self.frame = np.eye(self.natural.shape[1]) if frame is None else frame
        self.constraints = constraints
        self.value, self.slope, self.on_boundary = -np.inf, np.nan, False
        self._multiplier = 0.0
        self._ahead: tuple[Array, Array, Derivatives] | None = None
        """The last point and frame at which a trial step was differentiated."""
        self.radius = 10 + 3 * np.sqrt(likelihood.n_terms)

    def run(self) -> Maximum:
        """Return the maximum, or raise a SearchError."""
        if eliminated_levels(self.likelihood) and (
            found := solve_eliminated(self.likelihood, self.theta, self.focus, self.t)
        ):
            return Maximum(
                found.theta, found.loglik, *found.frames(), self.t, found.slope, on_boundary=found.held.size > 0
            )
        try:
            if self.likelihood.covariances:
                return self._maximise_in_factors()
            if scale := search_scale(self.likelihood, self.focus):
                return self._maximise_on(scale)
            return self._newton() if self.likelihood.hints.smooth else self._unless_spike(self._maximise_nonsmooth())
        except np.linalg.LinAlgError as error:
            raise SearchError(self._failure("met a curvature that cannot be factorised")) from error

    def _maximise_in_factors(self) -> Maximum:
        cholesky = CholeskyParametrisation(self.likelihood, self.theta, self.focus, self.t)
        found = TrustRegion(cholesky.likelihood, cholesky.start, cholesky.focus, self.t).run()
        inside, singular = cholesky.snapped(found.theta)
        self.theta, focus = cholesky.natural(inside[None])[0], self.focus
        moves = coordinates(self.likelihood, (cholesky.jacobians(inside[None])[0] @ cholesky.basis @ found.spread).T).T
        directions, lengths, _ = np.linalg.svd(moves, full_matrices=False)
        spread = (directions * lengths)[:, lengths > NEGLIGIBLE]
        self.focus = None if cholesky.focus is None else focus
        self._expand()
        return Maximum(
            self.theta, found.loglik, self.frame, spread, self.t, found.slope, None, found.on_boundary or singular
        )

    def _maximise_nonsmooth(self) -> Maximum:
        """Fall back on a search without derivatives where Newton's method cannot be trusted, or fails."""
        start = self.theta
        if self.likelihood.hints.smooth is None:
            with suppress(SearchError):
                return self._newton()
        found = NonsmoothSearch(self.likelihood, start, self.focus, self.t).run()
        if found is None:
            raise SearchError(self._failure("did not converge"))
        if self.likelihood.hints.smooth is None and self.focus is None:
            # The maximum itself may be smooth, and only its curvature shows whether it is at infinity.
            with suppress(SearchError):
                return TrustRegion(self.likelihood, found[0])._newton()
        frame, on_boundary = np.eye(len(self.frame)), bool(np.any(found[0] == np.array(self.likelihood.bounds)))
        return Maximum(*found, frame, frame, self.t, on_boundary=on_boundary)

    def _unless_spike(self, found: Maximum) -> Maximum:
        """Finite differences stall part of the way up a spike, as where a refit can fit its few events exactly."""
        likelihood, theta = self.likelihood, found.theta
        scales = [each.is_scale for each in likelihood.parameters]
        has_run_away = self.focus is None and any(
            np.abs(np.log(theta[scales] / likelihood.start[scales])) > -np.log(_COLLAPSED)
        )
        if has_run_away and is_sharp_peak(likelihood, theta, found.loglik, np.diag(_SPIKE_WIDTH * theta)):
            raise SearchError(self._failure("found that the likelihood keeps rising as a spread nears 0"))
        return found

    def _maximise_on(self, scale: SearchScale) -> Maximum:
        inner, start = scale.likelihood(), scale.inverse(self.theta)
        focus = self.focus and scale.focus(self.focus, inner)
        point = TrustRegion(
            inner, start, focus, self.t, scale.rescale(self.frame, start, -1), self.constraints
        )._newton()
        frame, spread = (scale.rescale(each, point.theta, 1) for each in (point.frame, point.spread))
        is_finite = scale.judges_flatness and not point.flat.size
        return replace(point, theta=scale.natural(point.theta), frame=frame, spread=spread, is_finite=is_finite)

    def _newton(self) -> Maximum:
        """Iterate until the predicted gain is negligible, or many steps in a row have been idle."""
        idle = 0
        for _ in range(_MAX_STEPS):
            tick()
            model = self._expand()
            rough_gain = self.rough_gain or _RUNAWAY_GAIN * self._variance_runs_away()
            noise = ROUNDING + _VALUE_ROUNDING * abs(self.value) + rough_gain / 5
            step, predicted = self._step(model, np.inf if norms(model.gradient) < _CONVERGED_STEP else self.radius)
            short = norms(step) < _CONVERGED_STEP
            converged = predicted < 5 * noise or (predicted < _CONVERGED_GAIN and (short or idle > 2))
            if not (converged and model.resolved):
                gain = self._advance(model, noise)
                if gain > _STILL_RISING and self._has_collapsed():
                    raise SearchError(self._failure("found that the likelihood keeps rising as a scale nears 0"))
                # Near a limit that is approached like a power, the curvature falls below `RIDGE` and steps stall.
                stalled = gain < _CONVERGED_GAIN and RIDGE * model.lengths.max(initial=0) ** 2 > 1
                # At a kink a step gains far less than Newton's own should.
                stalled |= bool(self.rough_gain) and gain < _STALLED * min(float(norms(model.gradient)) ** 2, 1)
                idle = idle + 1 if gain < 10 * noise or stalled else 0
                if idle < (_MAX_IDLE_STEPS_IF_ROUGH if self.rough_gain else _MAX_IDLE_STEPS):
                    continue
                if not predicted < TIE + 100 * noise:
                    break
            else:
                if not norms(step) < _UNCHECKED_STEP:
                    step, predicted = self._step(model, _UNCHECKED_STEP)
                self._finish(step, predicted)
            if not self._escape(model, noise):
                spread = _capped(model)
                return Maximum(
                    self.theta, self.value, self.frame, spread, self.t, self.slope, self.constraints, self.on_boundary
                )
        raise SearchError(self._failure("did not converge"))

    def _variance_runs_away(self) -> bool:
        is_noisy = self.focus is None and self.likelihood.hints.noisy_when_wide
        variances = list(self.likelihood.structure.dispersions) if is_noisy else []
        return bool(variances and (self.theta[variances] > _RUNAWAY * norms(self.natural[variances])).any())

    def _has_collapsed(self) -> bool:
        """Return whether a free scale has all but vanished, as where a few times are fitted exactly."""
        likelihood, held = self.likelihood, () if self.focus is None else self.focus.uses
        scales = [k for k in likelihood.structure.shapes if likelihood.parameters[k].is_scale and k not in held]
        return bool(scales and (self.theta[scales] < _COLLAPSED * norms(self.natural[scales])).any())

    def _finish(self, step: Array, predicted: float) -> None:
        """Take a last step, too short to be worth checking against the data."""
        theta, arrived = self._moved(step[None])
        if arrived[0]:
            self.theta, self.value = snapped(self.likelihood, theta[0]), self.value + predicted

    def _failure(self, what: str) -> str:
        where = "" if self.focus is None else f" at {self.focus.label} = {self.focus.axis.value(self.t):.6g}"
        return (
            f"The search for the maximum likelihood{where} {what}. The likelihood may be unbounded or not "
            "smooth: bound the parameters that run away, start elsewhere, or simplify the model."
        )

    def _derivatives(self, theta: Array) -> Derivatives:
        if self._ahead is None or self._ahead[1] is not self.frame or not np.array_equal(self._ahead[0], theta):
            self._ahead = theta, self.frame, self.likelihood.derivatives(theta[None], self.natural @ self.frame, 2)
        return self._ahead[2]

    def _expand(self) -> _QuadraticModel:
        """Differentiate at the current point, and return the model within the constraints that bind."""
        frame, basis = self.frame, self.natural @ self.frame
        value, gradient, hessian = (each[0] for each in self._derivatives(self.theta))
        if not np.isfinite(value + gradient.sum() + hessian.sum()):
            raise SearchError(self._failure("met a point where the likelihood has no finite derivatives"))
        self.value, self.slope, self.on_boundary = float(value), np.nan, False
        fixed, free_gradient = np.empty((0, len(gradient))), gradient
        if self.focus is not None:
            curved = not self.focus.flat_levels
            bend = self.focus.curvature(self.theta, self.t, basis, norms(self.natural)) if curved else 0.0
            level = self.focus.level(self.theta[None], np.array([self.t]))
            fixed = level.gradient @ basis
            if not 0 < norms(fixed)[0] < np.inf:
                raise SearchError(self._failure("met a point where the focus has no gradient"))
        if self.constraints is not None:
            binding, free_gradient = self.constraints.binding(self.theta, basis, gradient, fixed)
            fixed, self.on_boundary = np.r_[fixed, binding], len(binding) > 0
        if self.focus is not None:
            self._multiplier = free_gradient @ fixed[0] / (fixed[0] @ fixed[0])
            self.slope, hessian = self._multiplier * level.rate[0], hessian - self._multiplier * bend
        if not len(fixed):
            model = _model(frame, gradient, -hessian)
            self.frame = _capped(model)
            return model
        # Directions that constraints hold keep a natural length, however flat the likelihood is along them.
        held = fixed / norms(np.linalg.solve(frame.T, fixed.T).T)[:, None]
        self.frame = _capped(_model(frame, gradient, held.T @ held - hessian))
        return _model(frame, gradient, -hessian, complement(fixed))

    def _step(self, model: _QuadraticModel, radius: float) -> tuple[Array, float]:
        """Return the best natural step within the radius and the constraints, and its predicted gain."""
        damping = model.damping(radius)
        step = model.gradient / damping
        if self.constraints is not None:
            directions = self.natural @ model.directions
            move = self.constraints.correction(self.theta + directions @ step, directions / np.sqrt(damping))
            if move is None:  # only by rounding, since a step of 0 is always valid
                shorter = min(radius, float(norms(model.lengths * step))) / 10
                return self._step(model, shorter) if shorter > _MIN_RADIUS else (np.zeros(len(self.frame)), 0.0)
            step = step + move / np.sqrt(damping)
        return model.directions @ step, float(step @ (model.gradient - step / 2))

    def _moved(self, steps: Array) -> tuple[Array, Array]:
        """Return the points after some natural steps, brought back to the level of the focus, and which got there."""
        theta = self.theta + steps @ self.natural.T
        if self.constraints is not None:
            theta = snapped(self.likelihood, theta)
        if self.focus is None:
            return theta, np.ones(len(theta), bool)
        basis, t = self.natural @ self.frame, np.full(len(theta), self.t)
        is_one_curved = len(theta) == 1 and not self.focus.flat_levels
        if is_one_curved and self.constraints is not None and len(reached := self.constraints.touching(theta[0])):
            # The shortest way back would lift the point just off these constraints, and they would never bind.
            along = project(self.focus, theta, t, basis @ complement(reached @ basis), self.natural, self.constraints)
            if along[1][0]:
                return along
        return project(self.focus, theta, t, basis, self.natural, self.constraints)

    def _try(self, *steps: Array, is_likely: bool = False) -> tuple[Array, float]:
        """Return the best point that any of the steps leads to, and its gain."""
        theta, arrived = self._moved(np.array(steps))
        theta = theta[arrived & in_bounds(self.likelihood, theta)]
        if not len(theta):
            return self.theta, -np.inf
        # A step that is likely to be taken gets its value from the derivatives that the next one needs.
        values = np.fmax(self._derivatives(theta[0]).value, -np.inf) if is_likely else self.likelihood.loglik(theta)
        best = np.argmax(values)
        if values[best] == np.inf:
            raise SearchError(self._failure("found that the likelihood is infinite"))
        return theta[best], float(values[best]) - self.value

    def _advance(self, model: _QuadraticModel, noise: float) -> float:
        """Take one step that gains, shrinking the radius until there is one, and return the gain."""
        for _ in range(_MAX_SHRINKINGS):
            step, predicted = self._step(model, self.radius)
            length = norms(step)
            theta, gain = self._try(step, is_likely=self.likelihood.hints.cheap_hessian and length < self.radius / 2)
            if gain == -np.inf and self.constraints is None:
                # Constraints cost time, so they are set up only once a step has left the valid parameters.
                self.constraints = LinearConstraints(self.likelihood)
                return np.inf
            below_rounding = predicted < _UNCHECKED_GAIN and abs(gain) < _UNCHECKED_GAIN and length < _UNCHECKED_STEP
            if gain > _ACCEPT * predicted - noise or below_rounding:
                break
            self.radius = length / 4
            if length < _MIN_STEP:
                return 0.0
        else:
            return 0.0
        if gain > _GROW * predicted - noise or below_rounding:
            self.radius = max(self.radius, 4 * length)
        # A gain above the prediction marks an exponential tail, where Newton steps are too short.
        for factor in (2, 4, 8, 16) if gain > _LENGTHEN * predicted > NO_GAIN else ():
            further, more = self._try(factor * step)
            if not more > gain + 10 * noise:
                break
            theta, gain = further, more
        self.theta, self.value = theta, self.value + gain
        return gain

    def _escape(self, model: _QuadraticModel, noise: float) -> bool:
        """Leave a saddle, or come back from infinity, if that gains. Return whether it did."""
        if self.likelihood.concave and (self.focus is None or self.focus.flat_levels):
            return False
        steps = np.array(list(self._escape_steps(model)))
        if len(steps) and self.focus is not None:
            trials, t = self.theta + steps @ self.natural.T, np.full((len(steps), 1), self.t)
            weights = np.full(t.shape, self._multiplier)
            steps = steps[worth_projecting(self.likelihood, [self.focus], trials, t, weights, self.value)]
        theta, gain = self._try(*steps) if len(steps) else (self.theta, 0.0)
        if gain < NO_GAIN + 1000 * noise:
            return False
        self.theta, self.frame, self.radius = theta, np.eye(len(self.frame)), max(self.radius, 1.0)
        return True

    def _escape_steps(self, model: _QuadraticModel) -> Iterator[Array]:
        """Yield steps along upward curvature, and along flat directions back towards the neutral point."""
        for direction in model.convex.T[:2]:
            yield from np.outer([1, -1, 0.05, -0.05], direction / norms(direction))
        flat = (model.directions / model.lengths)[:, model.lengths > FLAT]
        if flat.size:
            yield from steps_back(flat, coordinates(self.likelihood, self.likelihood.neutral - self.theta))


def steps_back(flat: Array, way_back: Array) -> Array:
    """Return steps from infinity towards a moderate point, along all the `flat` directions and along each."""
    choices = [flat, *(flat.T[:, :, None] if 1 < flat.shape[1] <= 6 else ())]
    return np.concatenate([np.outer([0.5, 0.7, 0.85, 0.93, 0.98, 1], some @ (way_back @ some)) for some in choices])
