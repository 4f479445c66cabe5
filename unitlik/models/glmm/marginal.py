"""Each group's likelihood, averaged over its random effects, for a batch of parameter vectors.

The coefficients are differentiated through the rows' densities, and the covariance through the normal density of the
effects. That density has no derivatives where the covariance is singular. So a variance below a tiny floor is raised to
it, and a Taylor series leads back: a variance of 0, or a correlation of ±1, is then an ordinary point.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from unitlik.models.glmm.given_effects import GroupedRows
from unitlik.models.random_effects import covariance_derivatives, integrate_effects, marginal_jet, standardised
from unitlik.numerics.arrays import Array
from unitlik.numerics.batched_newton import maximise
from unitlik.numerics.jet import Jet
from unitlik.numerics.quadrature import Integrals

ROUGH_MODE = 1e-3
"""The Newton decrement that is close enough for centring a quadrature rule."""
_FIRST_STEP = 2.0
"""How far the first step towards a mode may move a linear predictor."""


class Accuracy(NamedTuple):
    floor: float
    """The least variance that is integrated over."""
    tolerance: Array
    """For each group, how closely two quadrature rules must agree."""


class Marginal:
    """A problem for each pair of a parameter vector and a `chosen` group, in that order.

    `predictors` are as `GivenEffects` takes them, and the effects have the `covariance` (B, d, d).
    """

    def __init__(
        self, rows: GroupedRows, predictors: Sequence[Array], covariance: Array, chosen: Array, accuracy: Accuracy
    ) -> None:
        self.group, self.point = np.tile(chosen, len(covariance)), np.repeat(np.arange(len(covariance)), len(chosen))
        self.conditional, self.tolerance = rows.kind(rows, predictors, self.group, self.point), accuracy.tolerance
        sizes, turn = _eigh(covariance)
        raised = np.maximum(sizes, accuracy.floor)
        self.root = (turn * np.sqrt(raised)[:, None]).transpose(1, 2, 0)[..., self.point]
        self.true_root = turn * np.sqrt(sizes.clip(0))[:, None]
        """(B, d, d): the root with no variance raised."""
        self._inverse_root = (turn / np.sqrt(raised)[:, None]).swapaxes(1, 2)
        self._way_back = (sizes / raised - 1)[..., None] * np.eye(sizes.shape[1])

    def _values(self, effects: Array, which: Array) -> Jet:
        return Jet.zeros(0, effects.shape[1:])._replace(value=self.conditional.values(effects, which))

    def _joint(self, z: Array, which: Array) -> Jet:
        root = self.root[..., which]
        return standardised(self.conditional.jet((root * z).sum(axis=1), which), z, root)

    def modes(self, tolerance: float = ROUGH_MODE) -> tuple[Array, Array]:
        """Return the modes in z, (d, E), and roots of the covariances there, (d, d, E). NaN marks a failed search."""
        max_step = _FIRST_STEP / np.linalg.norm(self.root, axis=0)
        z, jet, converged = maximise(self._joint, np.zeros(max_step.shape), max_step, tolerance)
        found = converged & np.isfinite(jet.value + jet.hessian.sum(axis=(0, 1)))
        sizes, turn = _eigh(np.where(found, -jet.hessian, 0).T)
        return np.where(found, z, np.nan), (turn / np.sqrt(np.maximum(sizes, 1))[:, None]).transpose(1, 2, 0)

    @cached_property
    def integrals(self) -> list[tuple[Array, Integrals]]:
        return list(integrate_effects(self._values, self.root, *self.modes(), self.tolerance[self.group]))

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
        for run, jet in self.conditional.densities(effects, problems, 2, count):
            weights, groups = found.weights[run.groups].take(run.owner, axis=0), len(run.firsts)
            along = [each[run.rows] if len(each) > 1 else each.repeat(len(run.rows), axis=0) for each in moves]
            crossings = [run.crossing(each) for each in along]
            for index, first in jet.first.items():
                score[:, run.groups] += (crossings[index] @ first).reshape(groups, count, -1).swapaxes(0, 1)
            for (i, j), second in jet.second.items():
                expected = np.einsum("nk,nk->n", second, weights)[:, None]
                part = (crossings[i] @ (expected * along[j])).reshape(groups, count, count)
                curvature[..., run.groups] += (part if i == j else part + part.swapaxes(1, 2)).T


def _eigh(matrices: Array) -> tuple[Array, Array]:
    """LAPACK would take longer over a matrix of one entry than the whole integral does."""
    return (matrices[:, 0], np.ones(matrices.shape)) if matrices.shape[1] == 1 else np.linalg.eigh(matrices)
