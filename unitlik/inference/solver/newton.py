"""Newton's method on many maximisations of one model at once, with one pass over the rows for each step.

With gradient g, inverse information C, and held foci whose levels have normals A and residuals r, the step is
C (g - A'λ), where the Lagrange multipliers solve ACA'λ = ACg + r (sequential quadratic programming; Nocedal and Wright
2006). C may be kept from an earlier point (the chord method).

From poor starts it is safeguarded: curvatures are made positive, steps are damped to a trust radius (Levenberg 1944)
and held at the parameters' bounds, and one that loses is taken back. The caller says when a problem is finished, and
leaves to `TrustRegion` any that is not.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unitlik.focus.base import Focus
from unitlik.inference.solver.geometry import (
    ON_LEVEL,
    combined,
    complement,
    in_bounds,
    levels,
    multipliers,
    norms,
    project,
)
from unitlik.inference.solver.trust_region import FLAT
from unitlik.likelihood.base import Derivatives, Likelihood
from unitlik.numerics.arrays import Array
from unitlik.numerics.progress import tick
from unitlik.numerics.tolerances import HUGE, ROUNDING, TINY

# Along a direction that runs to infinity, a gradient below this is rounding and is not followed.
_GRADIENT_ROUNDING = 1e-11
# The least curvature, in natural units, that any direction is taken to have.
_RIDGE = 1e-13
# A fall in the log-likelihood of more than this means that the iteration diverges.
_DIVERGING = 1e-6
# A curvature below this share of the largest counts as none.
_SINGULAR = 1e-10
# Along a curvature of the wrong sign that is larger than the first, a step shorter than the second is made the third.
# Steps are in standard errors.
_UPWARD, _LEVEL, _OFF_SADDLE = 1e-4, 0.01, 0.3
# The dampings that are tried, as shares of one that is sure to keep a step within the radius.
_DAMPINGS = np.r_[0, 0.5 ** np.arange(14, -1, -1)]
# The gain over the predicted one, above which the radius grows.
_GROW = 0.7
# The least share of itself that a step leaves of a scale parameter.
_SCALE_KEPT = 0.1
# A search that leaves the valid parameters so many times is at a curved edge, and one that loses so many times in a row
# is at a kink. Only `TrustRegion` can go on from there.
_MOST_INVALID, _MOST_LOSSES = 4, 6
_MAX_ELEMENTS = 2**24
# The steps also close in on a curved level, so a point need only be this many natural lengths from it. Safeguarded
# steps compare heights, which must be nearer.
_NEAR_LEVEL, _NEAR_LEVEL_IF_COMPARED = 0.05, 1e-3
_NO_POSITIONS = np.empty((0, 0))

Differentiate = Callable[[Array, Array, Array, int], Derivatives]
"""`Likelihood.derivatives`, after a first argument that says which problem each point belongs to."""


class NewtonSteps(NamedTuple):
    """One step of each problem that is not finished. Vectors are along the solver's `basis`."""

    which: Array
    theta: Array
    """Where the step ends."""
    value: Array
    """The log-likelihood where it begins."""
    decrement: Array
    """The squared length of the step in standard errors, which is twice the gain that a plain one predicts."""
    slopes: Array
    """(B, k): the derivatives of the maximum in the positions of the foci."""
    plain: Array
    """Whether it is Newton's own step, undamped and with the curvature of a maximum."""
    flat: Array
    """Whether it is undamped, with no curvature to speak of in some direction and that of a maximum in the rest."""


class _Quadratics(NamedTuple):
    """Each problem's quadratic model at its last good point."""

    theta: Array
    value: Array
    gradient: Array
    normals: Array
    """(B, k, q), for k held foci."""
    residuals: Array
    rates: Array
    curvatures: Array
    axes: Array
    """(B, q, q), or (B, 0, 0) while the curvature is taken to be 1 along the basis."""

    def at(self, rows: Array) -> "_Quadratics":
        return _Quadratics(*(each[rows] for each in self))

    def or_else(self, rows: Array, other: "_Quadratics") -> "_Quadratics":
        """Return these models, with the other's in some rows."""
        if self.axes.size and not other.axes.size:
            other = other._replace(axes=np.broadcast_to(np.eye(self.axes.shape[1]), self.axes.shape))
        return _Quadratics(*(np.where(rows, theirs.T, own.T).T for own, theirs in zip(self, other, strict=True)))

    def onto_axes(self, vectors: Array) -> Array:
        return (vectors[:, None, :] @ self.axes)[:, 0] if self.axes.size else vectors

    def whitened_normals(self, scales: Array) -> Array:
        """Return the normals along the axes, each axis times its scale."""
        return (self.normals @ self.axes if self.axes.size else self.normals) * scales[:, None, :]

    def multipliers(self, curvatures: Array) -> Array:
        """Return the Lagrange multipliers, (B, k), of the steps that these positive curvatures give."""
        if not self.residuals.size:
            return self.residuals
        scales = curvatures**-0.5
        normals, gradient = self.whitened_normals(scales), self.onto_axes(self.gradient) * scales
        return multipliers(normals, (normals * gradient[:, None, :]).sum(axis=2) + self.residuals)

    def from_axes(self, vectors: Array) -> Array:
        return (self.axes @ vectors[:, :, None])[:, :, 0] if self.axes.size else vectors


def batches(count: int, size: int) -> Iterator[slice]:
    """Cut so many problems in `size` parameters into batches whose Hessians fit in memory."""
    most = max(2, min(256, _MAX_ELEMENTS // max(size, 1) ** 2))
    return (slice(first, first + most) for first in range(0, count, most))


class BatchedNewton:
    """Maximises from each row of `starts`, with any k `foci` held at its row of positions `t`, (B, k).

    `frame` is that of a maximum nearby, if one is known. Unless it is `safeguarded`, a problem that needs the
    safeguards is dropped. Pass `differentiate` if the problems differ in their data.
    """

    _models: _Quadratics | None
    weights: Array
    """The Lagrange multipliers, (B, k), of the last steps."""

    def __init__(
        self,
        likelihood: Likelihood,
        frame: Array | None = None,
        foci: Sequence[Focus] = (),
        t: Array = _NO_POSITIONS,
        safeguarded: bool = False,
        differentiate: Differentiate | None = None,
    ) -> None:
        self.likelihood, self.foci, self.t = likelihood, foci, t
        self.basis, self._lengths = _framed(likelihood, frame)
        self.differentiate = differentiate or (lambda _, *arguments: likelihood.derivatives(*arguments))
        self._data_differ = differentiate is not None
        self.fresh_hessian = frame is None or likelihood.hints.cheap_hessian
        """Whether the next step works out the curvature again. The caller may change it at any time."""
        self._safeguarded = safeguarded

    def steps(self, starts: Array, most: int, wanted: Array | None = None) -> Iterator[NewtonSteps]:
        """Yield up to so many steps from the starts that are `wanted`. Call `finish` between them."""
        count = len(starts)
        self._trial, self._which, self._models = starts, np.arange(count), None
        # A longer first step tends to leave a start's own basin, and costs more steps than it saves.
        self._radius = np.full(count, 3 + np.sqrt(self.likelihood.n_terms))
        (self._length, self._invalid, self._losses), self._predicted = np.zeros((3, count)), np.full(count, np.inf)
        self._keep(in_bounds(self.likelihood, starts) & (True if wanted is None else wanted))
        for _ in range(most):
            if not self._safeguarded:
                self._keep(in_bounds(self.likelihood, self._trial))
            if len(self._which):
                self._move()
            if not len(self._which):
                return
            tick()
            yield self._step()

    def near_levels(self, theta: Array, which: Array) -> tuple[Array, Array]:
        """Return some problems' points brought close to their levels, and which of them got there."""
        near = _NEAR_LEVEL_IF_COMPARED if self._safeguarded else _NEAR_LEVEL
        tolerance = ON_LEVEL if all(focus.flat_levels for focus in self.foci) else near
        t, natural, bounds = self.t[which], self.likelihood.basis, self.likelihood.bounds
        theta, arrived = project(self.foci, theta, t, self.basis, natural, tolerance=tolerance)
        if self._safeguarded and (crossed := np.asarray((theta < bounds[0]) | (theta > bounds[1]))).any():
            # Parameters that crossed a bound go back on it, and the others make up the difference.
            rows, held = np.flatnonzero(crossed.any(axis=1)), np.asarray(crossed.any(axis=0))
            others = self.basis @ complement(self.basis[held]) * ~held[:, None]
            inside = theta[rows].clip(*bounds)
            theta[rows], arrived[rows] = project(self.foci, inside, t[rows], others, natural, tolerance=tolerance)
        return theta, arrived

    def heights(self, which: Array, theta: Array) -> Array:
        """Return the log-likelihoods of some problems, each at its own point."""
        return (
            self.differentiate(which, theta, self.basis, 1).value
            if self._data_differ
            else self.likelihood.loglik(theta)
        )

    def finish(self, done: Array) -> None:
        """Take no more steps in the problems that are marked, in the order of the last step."""
        self._keep(~done)

    def flat_directions(self, row: int) -> Array:
        """Return those of one of the last steps, (q, k)."""
        assert self._models is not None
        return self._models.axes[row][:, self._models.curvatures[row] < FLAT**-2]

    def jump(self, row: int, theta: Array) -> None:
        """Replace one of the last steps by a move to a higher point on the same levels."""
        self._trial[row] = theta

    def spreads(self, rows: Array) -> Array:
        """Return directions, (m, p, q), that whiten the information within the constraints of some last steps."""
        assert self._models is not None
        axes = self._models.axes[rows] if self._models.axes.size else np.eye(self.basis.shape[1])
        spreads = self.basis @ (axes * self._scales[rows, None, :])
        for unit in self._held:
            spreads = spreads - spreads @ unit[rows, :, None] * unit[rows, None, :]
        return spreads

    def squared_distances(self, moves: Array) -> Array:
        """Return the squared lengths, in standard errors at each problem's point, of moves (B, K, q) on its level."""
        assert self._models is not None
        return ((moves @ self._models.axes) ** 2 * np.abs(self._models.curvatures[:, None, :])).sum(axis=2)

    def _keep(self, rows: Array) -> None:
        if not rows.all():
            self._trial, self._which = self._trial[rows], self._which[rows]
            self._models = self._models and self._models.at(rows)

    def _move(self) -> None:
        """Go to the trial points, except those that are lower."""
        old, new, which = self._models, self._expand(), self._which
        gain = new.value - (-np.inf if old is None else old.value)
        good = (gain > -_DIVERGING - ROUNDING * np.abs(new.value)) & np.isfinite(new.value)
        self._models = new
        if not self._safeguarded:
            self._keep(good & _definite(new.curvatures))
        elif old is None:
            self._keep(good)
        else:
            length, grows = self._length[which], gain > _GROW * self._predicted[which]
            self._radius[which] = np.where(good, np.maximum(self._radius[which], 2 * length * grows), length / 4)
            self._models = new if good.all() else new.or_else(~good, old)
            self._invalid[which] += ~np.isfinite(new.value)
            self._losses[which] = np.where(good, 0, self._losses[which] + 1)
            self._keep((self._invalid[which] < _MOST_INVALID) & (self._losses[which] < _MOST_LOSSES))

    def _expand(self) -> _Quadratics:
        """Return the models at the trial points. The value is NaN where there is none."""
        theta, basis = self._trial, self.basis
        value, gradient, hessian = self.differentiate(self._which, theta, basis, 2 if self.fresh_hessian else 1)
        if self._lengths.max(initial=0) > FLAT:
            rounding = np.where(self._lengths > FLAT, _GRADIENT_ROUNDING * self._lengths, 0)
            gradient = np.where(np.abs(gradient) < rounding, 0, gradient)
        finite = np.isfinite(value + gradient.sum(axis=1))
        residuals, normals, rates = np.empty((len(theta), 0)), gradient[:, None][:, :0], np.empty((len(theta), 0))
        bends = {
            place: focus.curvatures(
                theta[finite], self.t[self._which[finite], place], basis, norms(self.likelihood.basis)
            )
            for place, focus in enumerate(self.foci)
            if self.fresh_hessian and not focus.flat_levels and finite.any()
        }
        if self.foci:
            residuals, normals, rates = levels(self.foci, theta, self.t[self._which])
            normals = normals @ basis
        if self.fresh_hessian:
            pulls = (normals * gradient[:, None, :]).sum(axis=2)
            weights = multipliers(normals, pulls) if self.foci else pulls
            for place, bend in bends.items():
                hessian[finite] -= weights[finite, place, None, None] * bend
            fixed = _orthonormal(normals) + self._binding(gradient - combined(weights, normals))
            information = _stiffened(np.diag(_RIDGE * self._lengths**2) - hessian, fixed)
            finite &= np.isfinite(information.sum(axis=(1, 2)))
            information[~finite] = np.eye(basis.shape[1])
            curvatures, axes = np.linalg.eigh(information)
        elif self._models is None:
            curvatures, axes = np.ones(gradient.shape), np.empty((len(theta), 0, 0))
        else:
            curvatures, axes = self._models.curvatures, self._models.axes
        value = np.where(finite, value, np.nan)
        models = _Quadratics(theta, value, gradient, normals, residuals, rates, curvatures, axes)
        # A step leaves a curved level a little, and the next one returns to it. This is the value back on it.
        return models._replace(value=value - (models.multipliers(np.abs(curvatures)) * residuals).sum(axis=1))

    def _binding(self, gradient: Array) -> list[Array]:
        """Return the normals of the bounds that hold some problems, with 0 for the others."""
        if not self._safeguarded:
            return []
        (lower, upper), outward = self.likelihood.bounds, gradient @ self.basis.T
        binds = ((self._trial <= lower) & (outward < 0)) | ((self._trial >= upper) & (outward > 0))
        return [binds[:, place, None] * self.basis[place] for place in np.flatnonzero(binds.any(axis=0))]

    def _step(self) -> NewtonSteps:
        models, which = self._models, self._which
        assert models is not None
        curvatures, plain = models.curvatures, _definite(models.curvatures)
        flat = np.abs(curvatures[:, 0]) < FLAT**-2
        if self._safeguarded:
            models = self._off_saddles(models)
            curvatures, damped = self._damped(models)
            plain, flat = plain & ~damped, flat & ~damped
        # In these coordinates the curvature is 1, so the free step is the gradient.
        self._scales = curvatures**-0.5
        weights, normals = models.multipliers(curvatures), models.whitened_normals(self._scales)
        step = gradient = models.onto_axes(models.gradient) * self._scales - combined(weights, normals)
        self.weights, self._held = weights, _orthonormal(normals)
        if self._safeguarded:
            step = self._within_bounds(models, step)
        self._trial = models.theta + models.from_axes(step * self._scales) @ self.basis.T
        if self._safeguarded:
            self._aim(models, step, gradient)
        return NewtonSteps(
            which, self._trial, models.value, (step * step).sum(axis=1), weights * models.rates, plain, flat
        )

    def _off_saddles(self, models: _Quadratics) -> _Quadratics:
        """Return the models with a slope along any upward curvature that has none, as at a standard deviation of 0."""
        least = -models.curvatures[:, 0]
        if not (saddle := least > _UPWARD).any():
            return models
        axis, (lower, upper) = models.axes[:, :, 0], self.likelihood.bounds
        weights = models.multipliers(np.abs(models.curvatures))
        slope = ((models.gradient - combined(weights, models.normals)) * axis).sum(axis=1)
        inward = (((models.theta <= lower) * 1.0 - (models.theta >= upper)) * (axis @ self.basis.T)).sum(axis=1)
        side = np.where(np.where(inward == 0, slope, inward) < 0, -1, 1)
        added = saddle * (slope**2 < _LEVEL**2 * least) * side * _OFF_SADDLE * np.sqrt(np.abs(least))
        return models._replace(gradient=models.gradient + added[:, None] * axis)

    def _damped(self, models: _Quadratics) -> tuple[Array, Array]:
        """Return positive curvatures that keep each step within its radius, and which had to be raised for that."""
        curvatures = np.abs(models.curvatures)
        curvatures = np.maximum(curvatures, _SINGULAR * curvatures.max(axis=1, keepdims=True))
        radius = self._radius[self._which]
        gradient = models.gradient - combined(models.multipliers(curvatures), models.normals)
        dampings = np.outer(norms(gradient) / radius, _DAMPINGS)
        lengths = norms(models.onto_axes(gradient)[:, None] / (curvatures[:, None] + dampings[:, :, None]))
        first = np.argmax(lengths <= radius[:, None], axis=1)
        return curvatures + np.take_along_axis(dampings, first[:, None], axis=1), first > 0

    def _within_bounds(self, models: _Quadratics, step: Array) -> Array:
        """Bend each step, within the constraints that hold it already, to end on any bound that it would cross."""
        lower, upper = self.likelihood.bounds
        for place in np.flatnonzero(np.isfinite(lower) | np.isfinite(upper)):
            now = models.theta[:, place]
            normal = models.onto_axes(np.tile(self.basis[place], (len(now), 1))) * self._scales
            least = _SCALE_KEPT * now if self.likelihood.parameters[place].is_scale else lower[place]
            end = now + (normal * step).sum(axis=1)
            if (excess := end - np.clip(end, least, upper[place])).any():
                free = _apart_from(normal, self._held)
                free = free * ((excess != 0) & (norms(free) > _SINGULAR * norms(normal)))[:, None]
                size = np.maximum(norms(free), TINY)[:, None]
                self._held.append(free / size)
                step = step - self._held[-1] * (excess[:, None] / size).clip(-HUGE, HUGE)
        return step

    def _aim(self, models: _Quadratics, step: Array, gradient: Array) -> None:
        """Set the trial points of safeguarded steps, and note what they should gain."""
        which, natural, (lower, upper) = self._which, self.likelihood.basis, self.likelihood.bounds
        trial = self._trial
        for bound in (lower, upper):
            trial = np.where(np.abs(trial - bound) < ROUNDING * norms(natural), bound, trial)
        trial = np.clip(trial, lower, upper)
        self._length[which] = norms(step * self._scales)
        self._predicted[which] = (step * (gradient - step / 2)).sum(axis=1)
        # A short step leaves a curved level by no more than its square.
        if self.foci and len(far := np.flatnonzero(self._length[which] ** 2 > _NEAR_LEVEL_IF_COMPARED)):
            trial[far], arrived = self.near_levels(trial[far], which[far])
            lost = far[~(arrived & in_bounds(self.likelihood, trial[far]))]
            trial[lost], self._radius[which[lost]] = models.theta[lost], self._length[which[lost]] / 4
            self._predicted[which[lost]] = np.inf
        self._trial = trial


def _framed(likelihood: Likelihood, frame: Array | None) -> tuple[Array, Array]:
    """Return the basis that a frame gives, finite even where there is no curvature, and its natural lengths."""
    if frame is None:
        return likelihood.basis, np.ones(likelihood.basis.shape[1])
    lengths = norms(frame.T)
    shrink = 1 / np.sqrt(1 + _RIDGE * lengths**2)
    return likelihood.basis @ frame * shrink, lengths * shrink


def _orthonormal(normals: Array) -> list[Array]:
    """Return k orthonormal vectors, each (B, q), that span some normals (Gram-Schmidt)."""
    units: list[Array] = []
    for normal in normals.swapaxes(0, 1):
        free = _apart_from(normal, units)
        units.append(free / norms(free)[:, None])
    return units


def _apart_from(vectors: Array, units: list[Array]) -> Array:
    return vectors - sum(unit * (unit * vectors).sum(axis=1, keepdims=True) for unit in units)


def _definite(curvatures: Array) -> Array:
    return np.asarray(curvatures[:, 0] > _SINGULAR * curvatures[:, -1])


def _stiffened(information: Array, normals: list[Array]) -> Array:
    """Curvature across a constraint changes no step within it, so add enough to rule out a false saddle."""
    for normal in normals:
        unit = normal / np.maximum(norms(normal), TINY)[:, None]
        extra = 1 + 100 * norms((information @ unit[:, :, None])[:, :, 0])
        information = information + extra[:, None, None] * unit[:, :, None] * unit[:, None, :]
    return information
