"""Each group's likelihood, averaged over its random effects, for a batch of parameter vectors.

The coefficients are differentiated through the rows' densities, and the covariance through the normal density of the
effects. That density has no derivatives where the covariance is singular. So a variance below a tiny floor is raised to
it, and a Taylor series leads back: a variance of 0, or a correlation of ±1, is then an ordinary point.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from unitlik.models.glmm.groups import Groups, Run
from unitlik.models.random_effects import covariance_derivatives, integrate_effects, marginal_jet, standardised
from unitlik.models.regressions.density import Columns, Density
from unitlik.numerics.arrays import Array
from unitlik.numerics.batched_newton import Jet, maximise
from unitlik.numerics.dual import Dual
from unitlik.numerics.quadrature import Integrals

_ROUGH_MODE = 1e-3
"""The Newton decrement that is close enough for centring a quadrature rule."""
_FIRST_STEP = 2.0
"""How far the first step towards a mode may move a linear predictor."""


class GroupedData(NamedTuple):
    """What the integrals need of the data."""

    density: Density
    data: Columns
    weights: Array | None
    groups: Groups
    loadings: Array
    """(n, d): the random effects' design, with columns of about unit size."""
    floor: float
    """The least variance that is integrated over."""
    tolerance: Array
    """For each group, how closely two quadrature rules must agree."""


class Marginal:
    """A problem for each pair of a parameter vector and a chosen group, in that order.

    `predictors` are each (B, n), or (B, 1) if all rows share one. The effects add to the first, and have the
    `covariance` (B, d, d).
    """

    def __init__(self, rows: GroupedData, predictors: Sequence[Array], covariance: Array, chosen: Array) -> None:
        self.rows, self.predictors = rows, predictors
        self.group, self.point = np.tile(chosen, len(covariance)), np.repeat(np.arange(len(covariance)), len(chosen))
        sizes, turn = np.linalg.eigh(covariance)
        raised = np.maximum(sizes, rows.floor)
        self.root = (turn * np.sqrt(raised)[:, None]).transpose(1, 2, 0)[..., self.point]
        self.true_root = turn * np.sqrt(sizes.clip(0))[:, None]
        self._inverse_root = (turn / np.sqrt(raised)[:, None]).swapaxes(1, 2)
        self._way_back = (sizes / raised - 1)[..., None] * np.eye(sizes.shape[1])

    def _densities(self, effects: Array, which: Array, order: int, width: int = 1) -> Iterator[tuple[Run, Dual]]:
        """Yield the rows' weighted log-densities, (rows, K), at the effects (d, P, K) of the problems `which`."""
        rows, points = self.rows, self.point[which]
        for run in rows.groups.runs(self.group[which], max(effects.shape[2], width)):
            point = points[run.groups][run.owner]
            eta, *others = (each[point, run.rows if each.shape[1] > 1 else 0][:, None] for each in self.predictors)
            for effect, loading in zip(effects[:, run.groups], rows.loadings[run.rows].T, strict=True):
                eta = effect.take(run.owner, axis=0) * loading[:, None] + eta
            data = {name: column[run.rows, None] for name, column in rows.data.items()}
            if order:
                jet = rows.density.jet(data, [eta, *others], order)
            else:
                jet = Dual(rows.density.log_density(data, [eta, *others]), {}, {}, 0)
            yield run, jet if rows.weights is None else jet * rows.weights[run.rows, None]

    def _values(self, effects: Array, which: Array) -> Jet:
        total = Jet.zeros(0, effects.shape[1:])
        for run, jet in self._densities(effects, which, 0):
            total.value[run.groups] += run.total(jet.value)
        return total

    def _joint(self, z: Array, which: Array) -> Jet:
        root, total = self.root[..., which], Jet.zeros(len(z), which.shape)
        for run, jet in self._densities((root * z).sum(axis=1)[..., None], which, 2, 4):
            loadings = self.rows.loadings[run.rows]
            total.value[run.groups] += run.total(jet.value[:, 0])
            total.gradient[:, run.groups] += run.total(jet.first[0] * loadings).T
            total.hessian[..., run.groups] += run.total((jet.second[0, 0] * loadings)[..., None] * loadings[:, None]).T
        return standardised(total, z, root)

    def modes(self, tolerance: float = _ROUGH_MODE) -> tuple[Array, Array]:
        """Return the modes in z, (d, E), and roots of the covariances there, (d, d, E). NaN marks a failed search."""
        max_step = _FIRST_STEP / np.linalg.norm(self.root, axis=0)
        z, jet, converged = maximise(self._joint, np.zeros(max_step.shape), max_step, tolerance)
        found = converged & np.isfinite(jet.value + jet.hessian.sum(axis=(0, 1)))
        sizes, turn = np.linalg.eigh(np.where(found, -jet.hessian, 0).T)
        return np.where(found, z, np.nan), (turn / np.sqrt(np.maximum(sizes, 1))[:, None]).transpose(1, 2, 0)

    @cached_property
    def integrals(self) -> list[tuple[Array, Integrals]]:
        return list(integrate_effects(self._values, self.root, *self.modes(), self.rows.tolerance[self.group]))

    def errors(self) -> Array:
        """Return each integral's error, where that is above its tolerance, and else 0."""
        errors = np.zeros(len(self.group))
        for which, found in self.integrals:
            errors[which] = found.error
        return errors

    def values(self) -> Array:
        if self._way_back.any():
            return self.jets([], np.empty((0, *self._way_back.shape[1:]))).value
        values = np.empty(len(self.group))
        for which, found in self.integrals:
            values[which] = found.log
        return values

    def jets(self, moves: Sequence[Array], changes: Array) -> Jet:
        """Differentiate along q directions, which move each predictor, (n or 1, q), and the covariance, (q, d, d)."""
        count, inverse = len(changes), self._inverse_root[:, None]
        changes = np.concatenate([inverse @ changes @ inverse.swapaxes(2, 3), self._way_back[:, None]], axis=1)
        jets = Jet.zeros(count + 1, self.group.shape)
        for which, found in self.integrals:
            problems = which[found.owner]
            score, curvature = covariance_derivatives(found, changes[self.point[problems]])
            if moves:
                self._add_rows(found, problems, moves, score[:count], curvature[:count, :count])
            jets.put(which, marginal_jet(found, score, curvature))
        value, gradient, hessian = jets
        return Jet(value + gradient[-1] + hessian[-1, -1] / 2, gradient[:-1] + hessian[-1, :-1], hessian[:-1, :-1])

    def _add_rows(
        self, found: Integrals, problems: Array, moves: Sequence[Array], score: Array, curvature: Array
    ) -> None:
        """Add the derivatives through the rows' densities, in place."""
        # A node with no weight may be so far out that its derivatives overflow, so the best node stands in.
        best = np.take_along_axis(found.nodes, found.weights.argmax(axis=1)[None, :, None], axis=2)
        z, count = np.where(found.weights > 0, found.nodes, best), len(score)
        effects = (self.root[..., problems, None] * z).sum(axis=1)
        for run, jet in self._densities(effects, problems, 2, count):
            weights, groups = found.weights[run.groups].take(run.owner, axis=0), len(run.firsts)
            along = [each[run.rows] if len(each) > 1 else each.repeat(len(run.rows), axis=0) for each in moves]
            crossings = [run.crossing(each) for each in along]
            for index, first in jet.first.items():
                score[:, run.groups] += (crossings[index] @ first).reshape(groups, count, -1).swapaxes(0, 1)
            for (i, j), second in jet.second.items():
                expected = np.einsum("nk,nk->n", second, weights)[:, None]
                part = (crossings[i] @ (expected * along[j])).reshape(groups, count, count)
                curvature[..., run.groups] += (part if i == j else part + part.swapaxes(1, 2)).T
