"""The local modes of a density, each with the Laplace approximation on which cubature is centred.

Near a mode m with Hessian H, log p(u) ≈ log p(m) + ½ (u − m)′ H (u − m) (Tierney and Kadane 1986). Cubature needs only
a rough centre, and priors may have kinks and bounds. So unlike the profile's solvers, this search never fails: it
returns the best point that it reached.
"""

from typing import NamedTuple

import numpy as np

from unitlik.inference.bayes.slices import Slice
from unitlik.inference.solver.geometry import norms
from unitlik.inference.solver.multistart import MultiStart
from unitlik.numerics.arrays import Array
from unitlik.numerics.cubature import LaplaceApproximation
from unitlik.numerics.differences import first_difference, second_difference

_TRIAL_LENGTHS = (np.array([1, 2, 0.5]), np.r_[4, 16, 0.4 ** np.arange(2, 28)])  # multiples of a Newton step
_DIFFERENCE = 0.01  # in conditional standard deviations
_CONVERGED = 1e-6  # the squared length of a Newton step, in standard deviations
_SHORTEST_STEP = 1e-4  # in standard deviations: derivatives that are not finite even with this step are given up
_FLAT, _STEEP = 1e-4, 1e16  # limits on the curvature per step, which bound each rescaling of the steps
_SINGULAR = 1e-13  # the least eigenvalue of the scaled Hessian
_NO_GAIN = 1e-8  # in the log density
_LOG_ROUNDING = 1e-13  # the relative rounding error of a log density
_STALLED = 1e-3  # the share of its predicted gain below which a step has stalled
_SAME_HEIGHT = 1e-3  # in the log density
_NEGLIGIBLE_MODE = 14  # a mode whose log mass is this far below the best one's is left out


class LocalMode(NamedTuple):
    u: Array
    """All the coordinates of the space."""
    laplace: LaplaceApproximation
    """In the coordinates that the slice keeps."""


def _newton_mode(piece: Slice, u: Array, height: float, steps: Array) -> LocalMode:
    """Return the mode near a point, given natural lengths for all the coordinates.

    It is Newton's method with absolute eigenvalues and a line search (Nocedal and Wright 2006, section 3.4). The
    search tries many lengths in one call, and the steps of the differences follow the curvature as it changes.
    `batched_newton.maximise` does neither, and is not reliable here under separation.
    """
    steps = piece.lengths(u, steps)[piece.kept]
    root, stalls = np.diag(steps), 0
    for _ in range(60 if len(steps) else 0):
        gradient, hessian = _derivatives(piece, u, steps)
        if not np.isfinite(gradient.sum() + hessian.sum()):
            if (steps < _SHORTEST_STEP * np.abs(root).max(axis=1)).all():
                break
            steps = steps / 10
            continue
        scale = np.clip(np.abs(hessian.diagonal()), _FLAT, _STEEP) ** -0.5
        curvatures, axes = np.linalg.eigh(-hessian * scale * scale[:, None])
        spread = scale[:, None] * axes / np.sqrt(np.maximum(np.abs(curvatures), _SINGULAR + _FLAT * (scale.max() > 99)))
        slope, root, steps = gradient @ spread, steps[:, None] * spread, steps * scale
        if slope @ slope < _CONVERGED and np.abs(np.log(scale)).max() < 2:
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
        # A step that gains far less than predicted has met a kink, a bound or a turning point of the level set.
        stalls += gain < _NO_GAIN + _LOG_ROUNDING * abs(height) + _STALLED * min(slope @ slope, 1)
        if stalls > (1 if np.abs(np.log(scale)).max() < 2 else 3):
            break
    triangle = np.linalg.qr(root.T).R.T
    return LocalMode(u, LaplaceApproximation(u[piece.kept], triangle * np.sign(triangle.diagonal()), height))


def _derivatives(piece: Slice, u: Array, steps: Array) -> tuple[Array, Array]:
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
        _, (slope,), (curvature,) = space.likelihood.derivatives(theta[:1], space.likelihood.basis, 2)
        along = (theta - theta[0]) @ space.to_basis
        ahead, behind = np.split(along[1:], 2)
        tangents = first_difference(behind[:size], ahead[:size], _DIFFERENCE)
        values, hessian = values - values[0] + along @ slope, tangents @ curvature @ tangents.T
    up, down = np.split(values[1:] - values[0], 2)
    curvatures = second_difference(down, 0, up, _DIFFERENCE)
    cross = np.zeros((size, size))
    cross[first, second] = (curvatures[size:] - curvatures[first] - curvatures[second]) / 2
    return first_difference(down[:size], up[:size], _DIFFERENCE), hessian + np.diag(curvatures[:size]) + cross + cross.T


def with_measured_widths(piece: Slice, mode: LocalMode) -> LaplaceApproximation:
    """Return a mode's approximation, with the width measured along any axis where the curvature misleads.

    It does so where the density is flat between bounds, at a kink, and at a bound.
    """
    laplace, size = mode.laplace, len(piece.kept)

    def drops(axes: Array, lengths: Array) -> Array:
        moves = np.multiply.outer(np.outer([-1, 1], lengths), laplace.root.T[axes])
        points = piece.follow(laplace.centre + moves.reshape(-1, size), mode.u)
        return laplace.height - piece.log_density(points).reshape(moves.shape[:-1])

    near = drops(np.arange(size), np.ones(1))[:, 0] if size else np.empty((2, 0))
    axes = np.flatnonzero((near.max(axis=0) > 4) | (near.max(axis=0) < 0.1))
    if not len(axes):
        return laplace
    lengths = np.geomspace(1e-12, 1e3, 91)
    beyond = drops(axes, lengths) > 1
    left, right = np.where(beyond.any(axis=1), lengths[beyond.argmax(axis=1)], 1.0)
    shifts, scales = np.zeros(size), np.ones(size)
    shifts[axes], scales[axes] = (right - left) / 3.5, (right + left) / 3.5
    return LaplaceApproximation(laplace.centre + laplace.root @ shifts, laplace.root * scales, laplace.height)


def _overlaps(mode: LocalMode, higher: LocalMode) -> bool:
    return not higher.laplace.squared_distances(mode.laplace.centre[None])[0] > 1


def local_modes(piece: Slice, groups: list[Array], steps: Array) -> list[LocalMode]:
    """Maximise from the best of each group of starts, and return the distinct modes that matter, best first."""
    search = MultiStart[LocalMode](lambda mode: mode.laplace.height, _overlaps, _SAME_HEIGHT)
    for group in groups:
        starts = piece.enter(group[np.isfinite(group).all(axis=1)])
        heights = piece.log_density(starts)
        if not len(starts) or not np.isfinite(heights.max()):
            continue
        # Starts that share the best one's kept coordinates lie on other branches, which have their own modes.
        best = starts[np.argmax(heights), piece.kept]
        branches = np.flatnonzero((starts[:, piece.kept] == best).all(axis=1) & (heights > heights.max() - 30))
        chosen = branches[np.unique(starts[branches], axis=0, return_index=True)[1]][:3]
        search.follow(
            zip(starts[chosen], heights[chosen], strict=True), lambda at: _newton_mode(piece, at[0], at[1], steps)
        )
    found = sorted(search.distinct(np.inf), key=lambda mode: -mode.laplace.log_mass)
    return [mode for mode in found if mode.laplace.log_mass > found[0].laplace.log_mass - _NEGLIGIBLE_MODE]
