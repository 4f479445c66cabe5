"""Finding where a slice has its mass, so that a rule of integration can be laid over it.

A rule only needs a rough centre, and priors may have kinks and edges. So unlike the solvers of the
profile, this one never fails: it returns the best point that it reached.
"""

from typing import NamedTuple

import numpy as np

from unitlik.inference.bayes.slices import Slice
from unitlik.inference.solver.geometry import norms
from unitlik.numerics.arrays import Array
from unitlik.numerics.cubature import LaplaceApproximation

_TRIAL_LENGTHS = (np.array([1, 2, 0.5]), np.r_[4, 16, 0.4 ** np.arange(2, 28)])
_DIFFERENCE = 0.01  # in conditional standard deviations


class Summit(NamedTuple):
    u: Array
    """All the coordinates of the space."""
    bump: LaplaceApproximation
    """In the coordinates that the slice keeps."""


def climb(piece: Slice, u: Array, height: float, steps: Array) -> Summit:
    """Return the top that Newton steps reach from a point, given natural lengths for all the coordinates."""
    steps = piece.lengths(u, steps)[piece.kept]
    root, idle = np.diag(steps), 0
    for _ in range(60 if len(steps) else 0):
        gradient, hessian = _expand(piece, u, steps)
        if not np.isfinite(gradient.sum() + hessian.sum()):
            if (steps < 1e-4 * np.abs(root).max(axis=1)).all():
                break
            steps = steps / 10
            continue
        scale = np.clip(np.abs(hessian.diagonal()), 1e-4, 1e16) ** -0.5
        curvatures, axes = np.linalg.eigh(-hessian * scale * scale[:, None])
        spread = scale[:, None] * axes / np.sqrt(np.maximum(np.abs(curvatures), 1e-13 + 1e-4 * (scale.max() > 99)))
        slope, root, steps = gradient @ spread, steps[:, None] * spread, steps * scale
        if slope @ slope < 1e-6 and np.abs(np.log(scale)).max() < 2:
            break
        gain, move = 0.0, root @ slope * min(1, 1e3 / norms(slope))
        start = u
        for lengths in _TRIAL_LENGTHS:
            trials = piece.follow(start[piece.kept] + lengths[:, None] * move, start)
            values = piece.log_density(trials)
            best = int(np.argmax(values))
            if values[best] > height:
                u, gain, height = trials[best], gain + values[best] - height, float(values[best])
            if gain and best == 0:
                break
        # A climb that gains far less than it was promised is at a kink, a wall or a fold.
        idle += gain < 1e-8 + 1e-13 * abs(height) + 1e-3 * min(slope @ slope, 1)
        if idle > (1 if np.abs(np.log(scale)).max() < 2 else 3):
            break
    triangle = np.linalg.qr(root.T).R.T
    return Summit(u, LaplaceApproximation(u[piece.kept], triangle * np.sign(triangle.diagonal()), height))


def _expand(piece: Slice, u: Array, steps: Array) -> tuple[Array, Array]:
    """Return the gradient and Hessian of the log density, per step.

    The likelihood gives its own derivatives. The prior and the shape of the slice are differenced,
    and only in the pairs of coordinates that interact.
    """
    space, size = piece.space, len(steps)
    first, second = np.nonzero(np.triu(piece.coupled, 1))
    moves = np.diag(steps * _DIFFERENCE)
    moves = np.r_[moves, moves[first] + moves[second]]
    points = piece.follow(u[piece.kept] + np.r_[np.zeros((1, size)), moves, -moves], u)
    theta = space.theta(points)
    if not np.isfinite(theta).all():
        return np.full(size, np.nan), np.empty(0)
    values, hessian = space.log_prior(points, theta) + piece.log_share(theta), np.zeros((size, size))
    if space.likelihood is not None:
        _, (slope,), (bend,) = space.likelihood.derivatives(theta[:1], space.likelihood.basis, 2)
        along = (theta - theta[0]) @ space.to_basis
        tangents = np.subtract(*np.split(along[1:], 2))[:size] / (2 * _DIFFERENCE)
        values, hessian = values - values[0] + along @ slope, tangents @ bend @ tangents.T
    up, down = np.split(values[1:] - values[0], 2)
    bends = (up + down) / _DIFFERENCE**2
    cross = np.zeros((size, size))
    cross[first, second] = (bends[size:] - bends[first] - bends[second]) / 2
    return (up - down)[:size] / (2 * _DIFFERENCE), hessian + np.diag(bends[:size]) + cross + cross.T


def fitted(piece: Slice, summit: Summit) -> LaplaceApproximation:
    """Return the summit's bump, mended along any axis where its curvature says little about its width.

    That is so on a plateau between cliffs, at a kink and against a wall.
    """
    bump, size = summit.bump, len(piece.kept)

    def drops(axes: Array, lengths: Array) -> Array:
        moves = np.multiply.outer(np.outer([-1, 1], lengths), bump.root.T[axes])
        points = piece.follow(bump.centre + moves.reshape(-1, size), summit.u)
        return bump.height - piece.log_density(points).reshape(moves.shape[:-1])

    near = drops(np.arange(size), np.ones(1))[:, 0] if size else np.empty((2, 0))
    axes = np.flatnonzero((near.max(axis=0) > 4) | (near.max(axis=0) < 0.1))
    if not len(axes):
        return bump
    lengths = np.geomspace(1e-12, 1e3, 91)
    beyond = drops(axes, lengths) > 1
    left, right = np.where(beyond.any(axis=1), lengths[beyond.argmax(axis=1)], 1.0)
    shifts, scales = np.zeros(size), np.ones(size)
    shifts[axes], scales[axes] = (right - left) / 3.5, (right + left) / 3.5
    return LaplaceApproximation(bump.centre + bump.root @ shifts, bump.root * scales, bump.height)


def summits(piece: Slice, groups: list[Array], steps: Array) -> list[Summit]:
    """Climb from the best of each group of starts, and return the distinct tops that matter, best first."""
    found: list[Summit] = []
    for group in groups:
        starts = piece.enter(group[np.isfinite(group).all(axis=1)])
        heights = piece.log_density(starts)
        if not len(starts) or not np.isfinite(heights.max()):
            continue
        # Starts that share the best one's kept coordinates lie on other sheets, which have tops of their own.
        best = starts[np.argmax(heights), piece.kept]
        sheets = np.flatnonzero((starts[:, piece.kept] == best).all(axis=1) & (heights > heights.max() - 30))
        for start in sheets[np.unique(starts[sheets], axis=0, return_index=True)[1]][:3]:
            summit = climb(piece, starts[start], heights[start], steps)
            if all(other.bump.squared_distances(summit.bump.centre[None])[0] > 1 for other in found):
                found.append(summit)
    found.sort(key=lambda summit: -summit.bump.log_mass)
    return [summit for summit in found if summit.bump.log_mass > found[0].bump.log_mass - 14]
