"""Newton's method with a factor's levels eliminated, for a regression with hundreds of dummies.

Each row has one level, so the information on the levels is diagonal, and a step needs only a system as large as the
other parameters (Prentice and Gloeckler 1978). On a level of the focus the step is that of `newton`. A step is halved
until it raises the Lagrangian. A parameter that is pressed against a bound is held there. Whatever is not settled so
is left to `TrustRegion`.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from unitlik.focus.base import Focus
from unitlik.inference.solver.geometry import in_bounds, norms, without_direction
from unitlik.likelihood.capabilities import eliminated_levels
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.arrow import Arrow
from unitlik.numerics.tolerances import ROUNDING, TIE

# The Newton decrement at which to stop. The curvature of a curved level is left out, so there convergence is linear.
_CONVERGED, _CONVERGED_IF_CURVED = 1e-11, 1e-15
# Curvatures, in natural units: the least that a level is taken to have, and that of one that runs to infinity.
_RIDGE, _FLAT = 1e-13, 1e-6
# The other parameters are left to the general solver if their curvature is below this, since they too may be infinite.
_LEAST_CURVATURE = 1e-4
# The longest first step of a level, in standard deviations of one row, and how much longer each later one may be.
_RADIUS, _GROWTH = 2.0, 1.5
# A flat direction can close a long gap to the focus's level at no predicted cost, so the gap must be below this.
_NEAR_LEVEL = 1e-4
# In natural lengths.
_ON_BOUND = 1e-10
_VALUE_ROUNDING = 1e-13
_MAX_STEPS, _MAX_HALVINGS = 60, 15


class Solution(NamedTuple):
    theta: Array
    loglik: float
    slope: float
    information: Arrow
    normal: Array | None
    """That of the focus's level, in natural coordinates."""
    held: Array
    """The columns of the basis that bounds hold."""

    def frames(self) -> tuple[Array, Array]:
        """Return the `frame` and the `spread` of a `Maximum`."""
        frame = spread = _longest_first(self.information.whitening())
        for normal in [*np.eye(len(frame))[self.held], *([] if self.normal is None else [self.normal])]:
            spread = _longest_first(without_direction(spread, normal @ spread))
        return frame, spread


def _longest_first(directions: Array) -> Array:
    return directions.take(np.argsort(-np.einsum("pq,pq->q", directions, directions), kind="stable"), axis=1)


@quiet
def solve_eliminated(likelihood: Any, theta: Array, focus: Focus | None = None, t: float = np.nan) -> Solution | None:
    """Return the maximum near `theta`, on the level t if there is a focus, or None if the steps do not find one."""
    basis, curved = likelihood.basis, focus is not None and not focus.flat_levels
    levels = eliminated_levels(likelihood)
    radius = _RADIUS * np.sqrt(likelihood.n_terms / levels)
    multiplier, residual, slope, normal = 0.0, 0.0, np.nan, None
    places, columns = _bounded(likelihood)
    (lower, upper), step, to_beat, halvings = likelihood.bounds, np.zeros(basis.shape[1]), -np.inf, 0
    for _ in range(_MAX_STEPS):
        value, gradient, information = likelihood.eliminated_derivatives(theta)
        if focus is not None:
            level = focus.level(theta[None], np.array([t]))
            residual, normal = level.residual[0], level.gradient[0] @ basis
        valid = np.isfinite(value + gradient.sum() + information.corner.sum()) and in_bounds(likelihood, theta)
        if not (valid and value - multiplier * residual > to_beat - ROUNDING - _VALUE_ROUNDING * abs(value)):
            if not step.any() or (halvings := halvings + 1) > _MAX_HALVINGS:
                return None
            step, radius = step / 2, radius / 2
            theta = np.clip(theta - basis @ step, lower, upper)
            continue

        # A level that is far out in a tail has little curvature, so each level's step is damped by itself.
        radius = max(radius, _GROWTH * np.abs(step[:levels]).max())
        pull = gradient if normal is None else gradient - multiplier * normal
        room = (np.array([lower, upper])[:, places] - theta[places]) / basis[places, columns]
        held = columns[np.where(pull[columns] < 0, -room.min(axis=0), room.max(axis=0)) < _ON_BOUND]
        if len(held):
            if normal is not None and normal[held].any():
                return None
            gradient[held], information = 0, information.decoupled(held)
        least = np.maximum(np.abs(pull[:levels]) / radius, _RIDGE)
        wrong_sign = information.diagonal.min() < -_RIDGE
        information = replace(information, diagonal=np.maximum(np.abs(information.diagonal), least))
        step, multiplier, is_ascent, is_plain = _newton_step(information, gradient, normal, residual)
        if normal is not None:
            pull, slope = gradient - multiplier * normal, multiplier * level.rate[0]
        value -= multiplier * residual

        gains, flat = step * information.times(step), np.flatnonzero(information.diagonal < _FLAT)
        settled = abs(gains.sum()) < _CONVERGED and (normal is None or abs(residual) < _NEAR_LEVEL * norms(normal))
        if settled and not (curved and abs(np.delete(gains, flat).sum()) > _CONVERGED_IF_CURVED):
            # A level stays at infinity only if the focus does not pull it back, and no finite value can fit better.
            returns = curved and (pull * gradient)[flat].min(initial=0) < 0
            doubtful = not likelihood.concave and np.abs(likelihood.level_totals(theta)[flat]).max(initial=0) > TIE
            if returns or doubtful or wrong_sign or not is_plain:
                return None
            theta = np.clip(theta + basis @ step, lower, upper)
            for bound in (lower, upper):
                theta = np.where(np.abs(theta - bound) < _ON_BOUND * norms(basis[:, held]), bound, theta)
            return Solution(theta, value + step @ pull / 2, slope, information, normal, held)
        step *= min(radius * np.sqrt(levels) / np.abs(step).max(), 1)
        shares = np.abs(np.where(step[columns] < 0, room.min(axis=0), room.max(axis=0)) / step[columns])
        step *= shares[shares > _ON_BOUND].min(initial=1)
        theta, to_beat = np.clip(theta + basis @ step, lower, upper), value if is_ascent else -np.inf
    return None


def _bounded(likelihood: Any) -> tuple[Array, Array]:
    """Return the parameters that can be on a bound, and the one column of the basis that moves each."""
    can_reach = np.isfinite(likelihood.bounds).any(axis=0) & [not each.is_scale for each in likelihood.parameters]
    rows, columns = np.nonzero(likelihood.basis[can_reach])
    return np.flatnonzero(can_reach)[rows], columns


def _newton_step(
    information: Arrow, gradient: Array, normal: Array | None, residual: float
) -> tuple[Array, float, bool, bool]:
    """Return the step, its multiplier, whether it must raise the Lagrangian, and whether it is Newton's own.

    Unless the curvature is that of a maximum, it is first made positive.
    """
    curvatures, axes = np.linalg.eigh(information.schur)
    negative, is_plain = np.count_nonzero(curvatures < 0), bool(np.abs(curvatures).min(initial=1) > _LEAST_CURVATURE)
    if is_plain and negative:  # only the curvature across the focus's level may have either sign
        is_plain = bool(negative == 1 and normal is not None and normal @ information.solve(normal) < 0)
    if not is_plain:
        raised = np.maximum(np.abs(curvatures), _LEAST_CURVATURE) - curvatures
        information = replace(information, corner=information.corner + axes * raised @ axes.T)
    step, multiplier = information.solve(gradient), 0.0
    if normal is not None:
        across = information.solve(normal)
        multiplier = (normal @ step + residual) / (normal @ across)
        step -= multiplier * across
    return step, multiplier, not (is_plain and negative), is_plain
