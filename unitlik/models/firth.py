"""Firth's (1993) penalty: half the log determinant of the expected information, which is Jeffreys' prior.

With a canonical link it removes the estimates' bias of order 1/n. With any link served here it keeps them finite
(Kosmidis and Firth 2021).
"""

from functools import cached_property

import numpy as np
from scipy import linalg

from unitlik.likelihood.base import Derivatives, Likelihood, coordinates
from unitlik.likelihood.wrappers import Penalty
from unitlik.models.imputations import MeanLikelihood, MeanPenalty
from unitlik.models.regressions.families import Binomial, Family, Poisson
from unitlik.models.regressions.glm import GeneralisedLinear
from unitlik.models.survival.cox import Cox
from unitlik.models.survival.firth import CoxFirthPenalty
from unitlik.numerics.arrays import ALL, Array, blocks, quiet, scattered
from unitlik.numerics.differences import first_difference
from unitlik.numerics.links import Link, Logit
from unitlik.numerics.tolerances import TINY

_STEP = 1e-4  # in the linear predictor
# Cholesky's factor has lost half its digits once its diagonal spans this ratio.
_WORST_SPAN = 1e3
_MOST_HESSIAN_PRODUCTS = 2e7
_MODERATE = 10.0  # in the linear predictor
_SCORING_STEPS = 12
_ROWS_PER_PARAMETER_FOR_RESTARTS = 25
# In simulated small samples, second maxima came only where some row's predictor had a variance above 6.
_WELL_KNOWN = 5.5
_BLOCK = 15_000  # numbers: larger temporary arrays cost more to allocate than to fill


def firth_penalty(likelihood: Likelihood) -> Penalty | None:
    """Return the model's penalty, or None if it has none."""
    if isinstance(likelihood, MeanLikelihood):
        penalties = [penalty for part in likelihood.parts if (penalty := firth_penalty(part))]
        return MeanPenalty(likelihood, penalties) if penalties else None
    if isinstance(likelihood, Cox):
        return CoxFirthPenalty(likelihood)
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
        return np.asarray(
            np.linalg.qr(np.concatenate([(z * np.sqrt(weight[rows])).T for rows, z in self._blocks]), mode="r")
        )

    @property
    def start(self) -> Array:
        model = self.likelihood
        # The data's own maximum may be at infinity, where the penalty is not finite.
        return model.start if np.abs(model.predictors[0](model.start[None], ALL)).max() < _MODERATE else model.neutral

    @quiet
    def starts(self) -> Array:
        """The penalty is not concave: a row that is far out may be fitted well at one maximum and ill at another."""
        model, size = self.likelihood, self.likelihood.basis.shape[1]
        if model.n_terms > _ROWS_PER_PARAMETER_FOR_RESTARTS * size or self._largest_variance() < _WELL_KNOWN:
            return super().starts()
        # Towards the data's own maximum, and in other directions. A step of `basis` is 1 / sqrt(n) of the spread.
        towards = coordinates(model, model.start - model.neutral)
        lines = np.r_[
            np.outer([0, 1, 4], towards / max(np.linalg.norm(towards), TINY)), scattered(6, size) * 2 / size**0.5
        ]
        return model.neutral + lines @ model.basis.T * np.sqrt(model.n_terms)

    def _largest_variance(self) -> float:
        """Return roughly the largest variance of a row's predictor, after a few steps of Fisher scoring."""
        model, theta = self.likelihood, self.start
        for _ in range(_SCORING_STEPS):
            whitening = linalg.lapack.dtrtri(self._root(self._weights(theta)[0]))[0]
            spread = model.basis @ whitening
            score = model.derivatives(theta[None], spread, 1).gradient[0] + self._derivatives_at(theta, spread, 1)[1]
            if not (length := np.linalg.norm(score)) > 0.1:
                break
            theta = theta + spread @ score / max(1, length / 2)
        return max(np.square(whitening.T @ z).sum(axis=0).max() for _, z in self._blocks)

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
    return weight, slope, first_difference(below, above, _STEP)


def _binomial_weight(link: Link, eta: Array) -> tuple[Array, Array]:
    """The weight μ'² / (μ (1 - μ)) is the product of the slopes of the two log tails, which keep their digits."""
    event, no_event = link.log_tails(eta)
    weight, slope = -event[1] * no_event[1], event[2] / event[1] + no_event[2] / no_event[1]
    counts = (weight > 0) & np.isfinite(slope)
    return np.where(counts, weight, 0), np.where(counts, slope, 0)
