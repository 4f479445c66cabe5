"""Maxima with two foci held at once, at many points in each pass over the rows.

Each step returns to the two levels and takes Newton's step within them, with the Hessian of the Lagrangian (the
null-space form of sequential quadratic programming; Nocedal and Wright 2006). Curvatures are made positive, a step
is cut to a trust radius, and one that loses is taken back.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unitlik.focus.base import Focus
from unitlik.inference.solver.geometry import in_bounds, norms
from unitlik.likelihood.base import Likelihood, coordinates
from unitlik.numerics.arrays import Array, blocks

_MAX_STEPS, _MAX_RETURNS = 40, 25
# Lengths in standard errors: the first trust radius, a distance from the levels that the next step can make up, and
# one at which a search is on its way to a known maximum.
_RADIUS, _NEAR_LEVELS, _ON_ITS_WAY = 4.0, 0.02, 0.2
# A curvature, or a normal's part that is not along the other, below this share counts as none.
_SINGULAR = 1e-8
# The loss that is put down to a point's being a little off its levels.
_LOSS = 1e-4


class _Levels(NamedTuple):
    """The two levels near each of some points, in the coordinates of the basis."""

    back: Array
    """(B, q): the shortest move onto both."""
    multipliers: Array
    """(B, 2, q): turns a gradient into its Lagrange multipliers."""
    normals: Array


class _Models(NamedTuple):
    """The quadratic model at each of some points on their levels."""

    theta: Array
    value: Array
    """NaN where there is no model."""
    step: Array
    gain: Array
    """What the step should gain, or NaN where the curvature is not that of a maximum."""
    off: Array
    """How far from its levels the point was when it was differentiated."""


def _times(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[:, :, None])[:, :, 0]


class TwoLevels:
    """`frame` is that of the maximum. A search ends with a step of at most `last_step` standard errors."""

    def __init__(self, likelihood: Likelihood, foci: Sequence[Focus], frame: Array, last_step: float) -> None:
        self.last_step = last_step
        self.likelihood, self.foci, self.basis = likelihood, foci, likelihood.basis @ frame
        self._to_steps = np.linalg.solve(frame, coordinates(likelihood, np.eye(len(self.basis))).T).T

    def distances(self, moves: Array) -> Array:
        """Return the lengths of moves of the parameters, in standard errors."""
        return norms(moves @ self._to_steps)

    def maxima(self, starts: Array, points: Array, known: Array | None = None) -> Array:
        """Return the parameters and then the log-likelihood, (B, p + 1), of the maximum that each start leads to.

        The log-likelihood is -inf where it leads to none, or towards the parameters that are `known` for its point.
        """
        found = np.c_[starts, np.full(len(starts), -np.inf)]
        known = np.full(starts.shape, np.nan) if known is None else known
        for rows in blocks(len(starts), self.basis.shape[1] ** 2, 2**20):
            self._climb(found[rows], points[rows], known[rows])
        return found

    def _levels(self, theta: Array, points: Array) -> _Levels:
        levels = [focus.level(theta, t) for focus, t in zip(self.foci, points.T, strict=True)]
        normals = np.stack([each.gradient @ self.basis for each in levels], axis=1)
        (a, b), (_, c) = (normals @ normals.swapaxes(1, 2)).transpose(1, 2, 0)
        determinant = np.where(a * c - b * b > _SINGULAR * a * c, a * c - b * b, np.nan)
        multipliers = (np.array([[c, -b], [-b, a]]) / determinant).transpose(2, 0, 1) @ normals
        return _Levels(-np.einsum("kb,bkq->bq", [each.residual for each in levels], multipliers), multipliers, normals)

    def _returned(self, theta: Array, points: Array) -> tuple[Array, _Levels]:
        """Move points close to their levels by Gauss-Newton steps. Those that do not get there become NaN."""
        theta, levels = theta.copy(), self._levels(theta, points)
        for count in range(_MAX_RETURNS):
            lengths = norms(levels.back)
            far = np.flatnonzero(lengths > _NEAR_LEVELS)
            if not len(far):
                break
            # A long step may overshoot a curved level, so longer ones are allowed only as they prove to be needed.
            theta[far] += levels.back[far] * np.fmin(1, _RADIUS * 1.3**count / lengths[far, None]) @ self.basis.T
            for whole, part in zip(levels, self._levels(theta[far], points[far]), strict=True):
                whole[far] = part
        theta[~(norms(levels.back) <= _NEAR_LEVELS)] = np.nan
        return theta, levels

    def _expand(self, theta: Array, points: Array) -> _Models:
        theta, levels = self._returned(theta, points)
        value, gain = np.full((2, len(theta)), np.nan)
        models = _Models(theta, value, np.zeros(levels.back.shape), gain, norms(levels.back))
        rows = np.flatnonzero(in_bounds(self.likelihood, theta))
        if not len(rows):
            return models
        back, multipliers, normals = (each[rows] for each in levels)
        own, gradient, hessian = self.likelihood.derivatives(theta[rows], self.basis, 2)
        for focus, t, weight in zip(self.foci, points[rows].T, _times(multipliers, gradient).T, strict=True):
            if not focus.flat_levels:
                bends = focus.curvatures(theta[rows], t, self.basis, norms(self.likelihood.basis))
                hessian = hessian - weight[:, None, None] * bends
        finite = np.isfinite(own + gradient.sum(axis=1) + hessian.sum(axis=(1, 2)))
        hessian[~finite] = 0
        on_levels = gradient + _times(hessian, back)
        theta[rows] += back @ self.basis.T
        value[rows] = np.where(finite, own + ((gradient + on_levels) * back).sum(axis=1) / 2, np.nan)
        across = normals.swapaxes(1, 2) @ multipliers
        within = np.eye(self.basis.shape[1]) - across
        curvatures, axes = np.linalg.eigh(across - within @ hessian @ within)
        least = _SINGULAR * np.abs(curvatures).max(axis=1, keepdims=True)
        pulls = _times(axes.swapaxes(1, 2), _times(within, on_levels))
        moves = pulls / np.maximum(np.abs(curvatures), least)
        models.step[rows] = _times(axes, moves)
        gain[rows] = np.where((curvatures > least).all(axis=1), (pulls * moves).sum(axis=1) / 2, np.nan)
        return models

    def _climb(self, found: Array, points: Array, known: Array) -> None:
        """Replace each row of `found` that converges with its maximum."""
        best = self._expand(found[:, :-1], points)
        which, radius = np.arange(len(found)), np.full(len(found), _RADIUS)
        for _ in range(_MAX_STEPS):
            ends = best.theta + best.step @ self.basis.T
            done = (best.gain + best.off**2 < self.last_step**2) & np.isfinite(best.value)
            found[which[done]] = np.c_[ends, best.value + best.gain][done]
            arrives = (best.gain < 1) & (self.distances(ends - known[which]) < _ON_ITS_WAY)
            going = np.isfinite(best.value) & ~done & ~arrives & (radius > self.last_step)
            if not going.any():
                return
            which, radius, best = which[going], radius[going], _Models(*(each[going] for each in best))
            theta, value, step, *_ = best
            length = np.minimum(norms(step), radius)
            tried = self._expand(theta + step * np.fmin(radius / norms(step), 1)[:, None] @ self.basis.T, points[which])
            gained = tried.value > value - _LOSS
            radius = np.where(gained, np.maximum(radius, 2 * length), length / 4)
            for old, new in zip(best, tried, strict=True):
                old[gained] = new[gained]
