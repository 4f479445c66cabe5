"""Firth's (1993) penalty: half the log determinant of the expected information, which is Jeffreys' prior.

With a canonical link it removes the estimates' bias of order 1/n. With any link served here it keeps them finite
(Kosmidis and Firth 2021).
"""

from functools import cached_property

import numpy as np
from scipy import linalg

from unitlik.likelihood.base import Derivatives, Likelihood
from unitlik.likelihood.wrappers import Penalty
from unitlik.models.imputations import MeanLikelihood, MeanPenalty
from unitlik.models.regressions.families import Binomial, Family, Poisson
from unitlik.models.regressions.glm import GeneralisedLinear
from unitlik.numerics.arrays import ALL, Array, blocks
from unitlik.numerics.links import Link, Logit

_STEP = 1e-4  # in the linear predictor
# Cholesky's factor has lost half its digits once its diagonal spans this ratio.
_WORST_SPAN = 1e3
_MOST_HESSIAN_PRODUCTS = 2e7
_BLOCK = 15_000  # numbers: larger temporary arrays cost more to allocate than to fill


def firth_penalty(likelihood: Likelihood) -> Penalty | None:
    """Return the model's penalty, or None if it has none."""
    if isinstance(likelihood, MeanLikelihood):
        penalties = [penalty for part in likelihood.parts if (penalty := firth_penalty(part))]
        return MeanPenalty(likelihood, penalties) if penalties else None
    if not isinstance(likelihood, GeneralisedLinear) or type(likelihood.density) not in (Binomial, Poisson):
        return None
    # Where a link lets the mean reach the end of its range, the information there is infinite.
    return GlmFirthPenalty(likelihood) if np.isinf(likelihood.density.valid).all() else None


class GlmFirthPenalty(Penalty):
    """log|X'WX| / 2, over the directions that the data can estimate."""

    likelihood: GeneralisedLinear

    @cached_property
    def _blocks(self) -> list[tuple[slice, Array]]:
        """Runs of rows, each with its whitened design Z', (q, n)."""
        mean, basis = self.likelihood.predictors[0], self.likelihood.basis
        return [(rows, mean.along(basis, rows).T) for rows in blocks(self.likelihood.n_terms, basis.shape[1], _BLOCK)]

    def _weights(self, theta: Array) -> tuple[Array, Array, Array]:
        """Return each row's weight, and the first two derivatives of its log in the row's predictor."""
        model = self.likelihood
        weight, slope, bend = _working_weights(model.density, model.predictors[0](theta[None], ALL)[0])
        return weight if model.weights is None else weight * model.weights, slope, bend

    def _root(self, weight: Array) -> Array:
        """Return a triangular R with R'R = Z'WZ."""
        root, failed = linalg.lapack.dpotrf(sum((z * weight[rows]) @ z.T for rows, z in self._blocks), clean=True)
        if not failed and root.diagonal().max() < _WORST_SPAN * root.diagonal().min():
            return root
        return np.linalg.qr(np.concatenate([(z * np.sqrt(weight[rows])).T for rows, z in self._blocks]), mode="r")

    def value(self, theta: Array) -> Array:
        return np.array([_half_log_determinant(self._root(self._weights(point)[0])) for point in theta])

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        return Derivatives.stack(self._derivatives_at(point, basis, order) for point in theta)

    def _derivatives_at(self, theta: Array, basis: Array, order: int) -> tuple[float, Array, Array]:
        """With the hat matrix H, its diagonal h and g = log W, the gradient is X'(h g') / 2."""
        (weight, slope, bend), mean, size = self._weights(theta), self.likelihood.predictors[0], basis.shape[1]
        root = self._root(weight)
        value = _half_log_determinant(root)
        if not np.isfinite(value):
            return -np.inf, np.zeros(size), np.zeros((size, size) if order > 1 else 0)
        whitening = linalg.lapack.dtrtri(root)[0].T
        whitened = (whitening @ z for _, z in self._blocks)
        leverage = weight * np.concatenate([np.einsum("qn,qn->n", each, each) for each in whitened])
        gradient = (leverage * slope) @ mean.design @ basis / 2
        if order < 2:
            return value, gradient, np.zeros(0)
        # Twice the Hessian is X' diag(h g") X + X' g' (diag(h) - H∘H) g' X. The second part is 0 in a saturated
        # model. In a large one it is costly and slight beside the data's curvature, so it is left out.
        exact = len(weight) * len(root) ** 2 * size <= _MOST_HESSIAN_PRODUCTS
        diagonal, hessian, changes = leverage * (bend + exact * slope**2), np.zeros((size, size)), 0.0
        for rows, z in self._blocks:
            moves = mean.along(basis, rows)
            hessian += (moves.T * diagonal[rows]) @ moves
            if exact:
                some = whitening @ z
                changes += ((some * (weight * slope)[rows])[:, None] * some).reshape(-1, z.shape[1]) @ moves
        return value, gradient, (hessian - np.dot(np.transpose(changes), changes)) / 2


def _half_log_determinant(root: Array) -> float:
    return float(np.log(np.abs(root.diagonal())).sum())


def _working_weights(family: Family, eta: Array) -> tuple[Array, Array, Array]:
    """Return each row's expected information on its predictor, and the first two derivatives of its log."""
    if isinstance(family, Poisson):
        return np.exp(eta), np.ones(len(eta)), np.zeros(len(eta))
    if isinstance(family.link, Logit):
        odds = np.exp(-np.abs(eta))
        larger = 1 / (1 + odds)
        weight = odds * larger * larger
        return weight, np.copysign(2 * larger - 1, -eta), -2 * weight
    (weight, slope), (_, above), (_, below) = (_binomial_weight(family.link, eta + step) for step in (0, _STEP, -_STEP))
    return weight, slope, (above - below) / (2 * _STEP)


def _binomial_weight(link: Link, eta: Array) -> tuple[Array, Array]:
    """The weight μ'² / (μ (1 - μ)) is the product of the slopes of the two log tails, which keep their digits."""
    event, no_event = link.log_tails(eta)
    weight, slope = -event[1] * no_event[1], event[2] / event[1] + no_event[2] / no_event[1]
    counts = (weight > 0) & np.isfinite(slope)
    return np.where(counts, weight, 0), np.where(counts, slope, 0)
