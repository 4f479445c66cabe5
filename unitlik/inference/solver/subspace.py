"""A likelihood confined to a subspace of its parameters, or to one level set of a focus."""

from dataclasses import replace
from typing import Any

import numpy as np

from unitlik.focus.base import Focus
from unitlik.focus.reparametrised import ReparametrisedFocus
from unitlik.inference.solver.continuation import start_on_level
from unitlik.inference.solver.geometry import complement, in_bounds, norms, project
from unitlik.likelihood.base import Inequalities, Likelihood
from unitlik.likelihood.wrappers import Expansion, Reparametrised, Transform
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import ROUNDING

# A constraint is parallel to a subspace if moves in the subspace change it by less than this share of the usual.
_PARALLEL = 1e-10


class _NoStarts(Transform):
    def inverse(self, theta: Array) -> Array:
        return np.full(theta.shape, np.nan)


def subspace(whole: Likelihood, start: Array, basis: Array) -> Likelihood:
    """Return the likelihood whose parameters may move from `start` only along `basis`."""
    return confined(whole, _NoStarts(), start, basis, covariances=(), hints=replace(whole.hints, transforms={}))


def confined(whole: Likelihood, transform: Transform, start: Array, basis: Array, **changes: Any) -> Reparametrised:
    """Return the likelihood that moves only along `basis`. The transform brings starting values there."""
    normals, limits = whole.inequalities
    crossed = norms(normals @ basis) > _PARALLEL * norms(normals @ whole.basis)
    inequalities = Inequalities(normals[crossed], limits[crossed])
    return Reparametrised(whole, transform, start=start, basis=basis, inequalities=inequalities, **changes)


def on_level_set(
    whole: Likelihood, held: Focus, t: float, start: Array, whitening: Array, moving: Focus
) -> tuple[Reparametrised, Focus]:
    """Return the likelihood with the focus `held` at position t, and the focus `moving` in its coordinates.

    `start` is on the level set, and the columns of `whitening` about whiten the curvature.
    """
    normal = held.level(start[None], np.array([t])).gradient
    across = normal @ whole.basis
    tied = across[0] != 0
    basis = np.c_[whole.basis[:, tied] @ complement(across[:, tied]), whole.basis[:, ~tied]]
    basis[norms(basis) < ROUNDING * norms(whole.basis)] = 0
    # A search in other coordinates would leave the level set, unless the held focus does not use their parameters.
    covariances = tuple(each for each in whole.covariances if not np.isin(each, held.uses).any())
    links = {place: link for place, link in whole.hints.transforms.items() if place not in held.uses}
    power = whole.hints.scale_power * (held.flat_levels and len(held.uses) == 1)
    changes = {"covariances": covariances, "hints": replace(whole.hints, transforms=links, scale_power=power)}
    if held.flat_levels:
        return confined(whole, _Hyperplane(whole, held, t, start), start, basis, **changes), moving
    if transformed := [*links, *(place for each in covariances for place in each.flat)]:
        whitening = whitening @ complement(whitening[transformed])
        whitening[transformed] = 0
    across = normal @ whitening
    projection = _Projection(whole, held, t, start, whitening @ across.T / norms(across))
    likelihood = confined(whole, projection, start, basis, concave=False, **changes)
    return likelihood, ReparametrisedFocus(moving, likelihood, np.union1d(moving.uses, held.uses))


class _Hyperplane(Transform):
    """A flat level set needs no new coordinates, but starting values must be moved onto it."""

    def __init__(self, whole: Likelihood, held: Focus, t: float, start: Array) -> None:
        self.whole, self.held, self.t, self.start = whole, held, t, start

    def inverse(self, theta: Array) -> Array:
        points, frame = np.tile(self.start, (len(theta), 1)), np.eye(self.whole.basis.shape[1])
        for row, each in enumerate(theta):
            found, value, _ = start_on_level(self.whole, self.held, each, self.t, frame, None)
            if found is not None and np.isfinite(value):
                points[row] = found
        return points


class _Projection(_Hyperplane):
    """A point in the tangent plane of a curved level set stands for its projection on the set along `direction`.

    The derivatives of the projection follow from the implicit function theorem.
    """

    def __init__(self, whole: Likelihood, held: Focus, t: float, start: Array, direction: Array) -> None:
        super().__init__(whole, held, t, start)
        self.direction = direction
        self._last: tuple[Array, Array, Array] = (np.empty(0),) * 3

    def _projected(self, point: Array) -> tuple[Array, Array]:
        """Return the projections, with NaN where there are none, and the normals of the level set there."""
        last = self._last
        if not np.array_equal(point, last[0]):
            t = np.full(len(point), self.t)
            theta, arrived = project(self.held, point, t, self.direction, self.whole.basis)
            normals = self.held.level(theta, t).gradient
            theta[~(arrived & in_bounds(self.whole, theta))] = np.nan
            last = self._last = point.copy(), theta, normals
        return last[1], last[2]

    def natural(self, point: Array) -> Array:
        return self._projected(point)[0].copy()

    def pull_back(self, point: Array, gradient: Array) -> Array:
        normals = self._projected(point)[1]
        return gradient - (gradient @ self.direction) / (normals @ self.direction) * normals

    def expand(self, point: Array, basis: Array, order: int) -> Expansion:
        (theta, normals), directions = self._projected(point), np.c_[basis, self.direction]
        normals = (normals @ directions)[:, None, :]
        expansion = Expansion(theta, directions, -normals[..., :-1] / normals[..., -1:])
        if order < 2:
            return expansion
        hessians, steps = np.zeros((len(theta), *[directions.shape[1]] * 2)), norms(self.whole.basis)
        if (valid := ~np.isnan(theta[:, 0])).any():
            hessians[valid] = self.held.curvatures(theta[valid], np.full(valid.sum(), self.t), directions, steps)
        curvatures = -expansion.along_tangents(hessians, basis.shape[1]) / normals[..., -1:]
        return expansion._replace(curvatures=curvatures[:, None])
