"""The local modes of a density, each with the Laplace approximation on which cubature is centred.

Near a mode m with Hessian H, log p(u) ≈ log p(m) + ½ (u − m)′ H (u − m) (Tierney and Kadane 1986). Cubature needs only
a rough centre, and priors may have kinks and bounds. So where `TrustRegion` fails, its best point serves as the mode.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from unitlik.errors import SearchError
from unitlik.inference.bayes.slices import Slice
from unitlik.inference.solver.geometry import norms
from unitlik.inference.solver.multistart import MultiStart
from unitlik.inference.solver.trust_region import TrustRegion
from unitlik.likelihood.base import Derivatives, Likelihood, Parameter
from unitlik.numerics.arrays import ALL, Array, Rows
from unitlik.numerics.cubature import LaplaceApproximation
from unitlik.numerics.differences import first_difference, second_difference

_DIFFERENCE = 0.01  # in conditional standard deviations
_CONVERGED = 1e-6  # the gain that is left, in the log density
_LONGEST_STEP = 1e6  # in natural lengths: the standard deviation of a direction with no curvature
_MOST_SHORTENINGS = 5  # of differences that reach past a bound
_SAME_HEIGHT = 1e-3  # in the log density
_COVERED = 2.5  # in standard deviations
_NEGLIGIBLE_MODE = 14  # a mode whose log mass is this far below the best one's is left out


class LocalMode(NamedTuple):
    u: Array
    """All the coordinates of the space."""
    laplace: LaplaceApproximation
    """In the coordinates that the slice keeps."""


class _SliceDensity(Likelihood):
    """A slice's log density in its kept coordinates, as the solver takes it. It remembers its highest point."""

    n_terms, concave = 1, True  # other starts, and not the solver, look for other modes

    def __init__(self, piece: Slice, u: Array, height: float, steps: Array) -> None:
        self.piece, self.u, self.height, self.start = piece, u, height, u[piece.kept]
        self.parameters = tuple(Parameter(str(place)) for place in piece.kept)
        self.basis = np.diag(piece.lengths(u, steps)[piece.kept])

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        points = self.piece.follow(theta, self.u)
        values = self.piece.log_density(points)
        if values.max() > self.height:
            self.u, self.height = points[values.argmax()], float(values.max())
        return values[:, None]

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        is_best = np.array_equal(theta[0], self.u[self.piece.kept])
        u, value = (self.u, self.height) if is_best else (self.piece.follow(theta, self.u)[0], self.loglik(theta)[0])
        inverse = np.linalg.inv(basis)
        steps = np.minimum(1 / norms(inverse.T), _LONGEST_STEP * self.basis.diagonal())
        for _ in range(_MOST_SHORTENINGS):
            gradient, hessian = _derivatives(self.piece, u, steps)
            if np.isfinite(gradient.sum() + hessian.sum()):
                along = basis / steps[:, None]
                return Derivatives.stack([(value, gradient @ along, along.T @ hessian @ along)])
            steps = steps / 10
        raise SearchError("The density has no derivatives here.")


def _local_mode(piece: Slice, u: Array, height: float, steps: Array) -> LocalMode:
    """Return the mode near a point, given natural lengths for all the coordinates."""
    density = _SliceDensity(piece, u, height, steps)
    root = density.basis
    if root.size:
        search = TrustRegion(density, density.start, rough_gain=_CONVERGED)
        with suppress(SearchError):
            search.run()
        lengths = norms(search.frame.T)
        root = root @ search.frame * np.minimum(_LONGEST_STEP / lengths, 1)
    triangle = np.linalg.qr(root.T).R.T
    root = triangle * np.sign(triangle.diagonal())
    return LocalMode(density.u, LaplaceApproximation(density.u[piece.kept], root, density.height))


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


def _covered(piece: Slice, mode: LocalMode, starts: Array) -> Array:
    """Return which starts are on a mode's own branch, and so near that its cubature takes in whatever is there."""
    kept = starts[:, piece.kept]
    if not kept.size:
        return np.zeros(len(starts), bool)
    on_branch = np.isclose(piece.follow(kept, mode.u), starts).all(axis=1)
    return np.asarray(on_branch & (mode.laplace.squared_distances(kept) < _COVERED**2))


def local_modes(piece: Slice, groups: list[Array], steps: Array) -> list[LocalMode]:
    """Maximise from the best of each group of starts, and return the distinct modes that matter, best first."""
    search = MultiStart[LocalMode](lambda mode: mode.laplace.height, _overlaps, _SAME_HEIGHT)
    for group in groups:
        starts = piece.enter(group[np.isfinite(group).all(axis=1)])
        for mode in search.found:
            starts = starts[~_covered(piece, mode, starts)]
        heights = piece.log_density(starts)
        if not len(starts) or not np.isfinite(heights.max()):
            continue
        # Starts that share the best one's kept coordinates lie on other branches, which have their own modes.
        best = starts[np.argmax(heights), piece.kept]
        branches = np.flatnonzero((starts[:, piece.kept] == best).all(axis=1) & (heights > heights.max() - 30))
        chosen = branches[np.unique(starts[branches], axis=0, return_index=True)[1]][:3]
        search.follow(
            zip(starts[chosen], heights[chosen], strict=True), lambda at: _local_mode(piece, at[0], at[1], steps)
        )
    found = sorted(search.distinct(np.inf), key=lambda mode: -mode.laplace.log_mass)
    return [mode for mode in found if mode.laplace.log_mass > found[0].laplace.log_mass - _NEGLIGIBLE_MODE]
