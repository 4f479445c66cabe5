"""Newton's method with a factor's levels eliminated, for a regression with hundreds of dummies.

Each row has one level, so the information on the levels is diagonal, and a step needs only a system as large as the
other parameters (Prentice and Gloeckler 1978). On a level of the focus the step is that of `batch`. A step is halved
until it raises the Lagrangian. Whatever is not settled so, such as a maximum on a bound, is left to `TrustRegion`.
"""

from dataclasses import replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from unitlik.focus.base import Focus
from unitlik.inference.solver.geometry import in_bounds, without_direction
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.arrow import Arrow
from unitlik.numerics.tolerances import ROUNDING

# The Newton decrement at which to stop. The curvature of a curved level is left out, so there convergence is linear.
_CONVERGED, _CONVERGED_IF_CURVED = 1e-11, 1e-15
# Curvatures, in natural units: the least that a level is taken to have, and that of one that runs to infinity.
_RIDGE, _FLAT = 1e-13, 1e-6
# The other parameters are left to the general solver if their curvature is below this, since they too may be infinite.
_LEAST_CURVATURE = 1e-4
_VALUE_ROUNDING = 1e-13
_MAX_STEPS, _MAX_HALVINGS = 60, 15


@runtime_checkable
class HasLevels(Protocol):
    """A model with a large factor. The first columns of its `basis` each move the terms of one level alone."""

    def eliminated_levels(self) -> int:
        """Return how many such columns are worth eliminating, which may be 0."""

    def eliminated_derivatives(self, theta: Array) -> tuple[float, Array, Arrow]:
        """Return the value, the gradient and the information along `basis` at one point, (p,)."""


def eliminated_levels(likelihood: Likelihood) -> int:
    return likelihood.eliminated_levels() if isinstance(likelihood, HasLevels) else 0


class Solution(NamedTuple):
    theta: Array
    loglik: float
    slope: float
    information: Arrow
    normal: Array | None
    """That of the focus's level, in natural coordinates."""

    def frames(self) -> tuple[Array, Array]:
        """Return the `frame` and the `spread` of a `Maximum`."""
        frame = _longest_first(self.information.whitening())
        return frame, frame if self.normal is None else _longest_first(without_direction(frame, self.normal @ frame))


def _longest_first(directions: Array) -> Array:
    return directions.take(np.argsort(-np.einsum("pq,pq->q", directions, directions), kind="stable"), axis=1)


@quiet
def solve_eliminated(likelihood: Any, theta: Array, focus: Focus | None = None, t: float = np.nan) -> Solution | None:
    """Return the maximum near `theta`, on the level t if there is a focus, or None if the steps do not find one."""
    basis, curved = likelihood.basis, focus is not None and not focus.flat_levels
    longest = 10 + 3 * np.sqrt(likelihood.n_terms)
    multiplier, residual, slope, normal = 0.0, 0.0, np.nan, None
    move, to_beat, halvings = None, -np.inf, 0
    for _ in range(_MAX_STEPS):
        value, gradient, information = likelihood.eliminated_derivatives(theta)
        if focus is not None:
            level = focus.level(theta[None], np.array([t]))
            residual, normal = level.residual[0], level.gradient[0] @ basis
        valid = np.isfinite(value + gradient.sum() + information.corner.sum()) and in_bounds(likelihood, theta)
        if not (valid and value - multiplier * residual > to_beat - ROUNDING - _VALUE_ROUNDING * abs(value)):
            if move is None or (halvings := halvings + 1) > _MAX_HALVINGS:
                return None
            move = move / 2
            theta = theta - move
            continue
        if information.diagonal.min() < -_RIDGE:
            return None
        information = replace(information, diagonal=np.maximum(information.diagonal, _RIDGE))
        flat = np.flatnonzero(information.diagonal < _FLAT)
        curvatures = np.linalg.eigvalsh(information.schur)
        if np.abs(curvatures).min(initial=1) < _LEAST_CURVATURE:
            return None
        step, pull, wrong = information.solve(gradient), gradient.copy(), np.count_nonzero(curvatures < 0)
        if normal is not None:
            across = information.solve(normal)
            multiplier = (normal @ step + residual) / (normal @ across)
            step, pull, slope = step - multiplier * across, pull - multiplier * normal, multiplier * level.rate[0]
            wrong -= normal @ across < 0  # curvature across the level may have either sign
        if wrong:
            return None
        gains = step * information.times(step)
        move = basis @ step * min(longest / np.abs(step).max(initial=ROUNDING), 1)
        if abs(gains.sum()) < _CONVERGED and not (curved and abs(np.delete(gains, flat).sum()) > _CONVERGED_IF_CURVED):
            # Unless the problem is concave, finite values may be better for a level that has run to infinity.
            if len(flat) and (not likelihood.concave or (curved and (pull * gradient)[flat].min() < 0)):
                return None
            return Solution(theta + move, value - multiplier * residual + step @ pull / 2, slope, information, normal)
        theta, to_beat = theta + move, value - multiplier * residual if curvatures.min(initial=1) > 0 else -np.inf
    return None
