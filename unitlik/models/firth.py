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
from unitlik.numerics.arrays import Array, blocks
from unitlik.numerics.links import Link, Logit

_STEP = 1e-4  # in the linear predictor
# Cholesky's factor has lost half its digits once its diagonal spans this ratio.
_WORST_SPAN = 1e3
_MOST_HESSIAN_PRODUCTS = 2e7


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
    def _columns(self) -> Array:
        """The whitened design, transposed: (q, n)."""
        return self.likelihood.predictors[0].along(self.likelihood.basis, slice(None)).T

    def _weighted(self, theta: Array) -> tuple[Array, Array, Array]:
        """Return (W^½ X)', and the first two derivatives of the log of each row's weight in its predictor."""
        model = self.likelihood
        weight, slope, bend = _working_weights(model.density, model.predictors[0](theta[None], slice(None))[0])
        return self._columns * np.sqrt(weight if model.weights is None else weight * model.weights), slope, bend

    def value(self, theta: Array) -> Array:
        return np.array([_half_log_determinant(_root(self._weighted(point)[0])) for point in theta])

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        moves = self.likelihood.predictors[0].along(basis, slice(None)).T if order > 1 else None
        return Derivatives.stack(self._derivatives_at(point, basis, moves) for point in theta)

    def _derivatives_at(self, theta: Array, basis: Array, moves: Array | None) -> tuple[float, Array, Array]:
        """With leverages h and g = log W, the gradient is X'(h g') / 2. The Hessian needs the `moves`, (k, n)."""
        weighted, slope, bend = self._weighted(theta)
        root, size = _root(weighted), basis.shape[1]
        value = _half_log_determinant(root)
        if not np.isfinite(value):
            return -np.inf, np.zeros(size), np.zeros(0 if moves is None else (size, size))
        orthonormal = linalg.lapack.dtrtri(root)[0].T @ weighted
        leverage = np.einsum("qn,qn->n", orthonormal, orthonormal)
        gradient = (leverage * slope) @ self.likelihood.predictors[0].design @ basis / 2
        if moves is None:
            return value, gradient, np.zeros(0)
        hessian = (moves * (leverage * bend)) @ moves.T
        # The rest is 0 in a saturated model and slight beside the data's curvature in a large one, where it is dear.
        if moves.size * len(root) * min(weighted.shape) <= _MOST_HESSIAN_PRODUCTS:
            hessian += _leverage_curvature(orthonormal, leverage, moves * slope)
        return value, gradient, hessian / 2


def _leverage_curvature(orthonormal: Array, leverage: Array, moves: Array) -> Array:
    """Return A'(diag(h) - H∘H)A for the hat matrix H = Q'Q, without forming H."""
    size, length = orthonormal.shape
    changes = np.zeros((size * size, len(moves)))
    for rows in blocks(length, size * size, 2**18):
        some = orthonormal[:, rows]
        changes += (some[:, None] * some).reshape(size * size, -1) @ moves[:, rows].T
    return (moves * leverage) @ moves.T - changes.T @ changes


def _root(weighted: Array) -> Array:
    """Return a triangular R with R'R = X'WX."""
    root, failed = linalg.lapack.dpotrf(weighted @ weighted.T, clean=True)
    if not failed and root.diagonal().max() < _WORST_SPAN * root.diagonal().min():
        return root
    return np.linalg.qr(weighted.T, mode="r")


def _half_log_determinant(root: Array) -> float:
    return float(np.log(np.abs(root.diagonal())).sum())


def _working_weights(family: Family, eta: Array) -> tuple[Array, Array, Array]:
    """Return each row's expected information on its predictor, and the first two derivatives of its log."""
    if isinstance(family, Poisson):
        return np.exp(eta), np.ones(len(eta)), np.zeros(len(eta))
    if isinstance(family.link, Logit):
        odds = np.exp(-np.abs(eta))
        weight = odds / (1 + odds) ** 2
        return weight, np.copysign((1 - odds) / (1 + odds), -eta), -2 * weight
    (weight, slope), (_, above), (_, below) = (_binomial_weight(family.link, eta + step) for step in (0, _STEP, -_STEP))
    return weight, slope, (above - below) / (2 * _STEP)


def _binomial_weight(link: Link, eta: Array) -> tuple[Array, Array]:
    """The weight μ'² / (μ (1 - μ)) is the product of the slopes of the two log tails, which keep their digits."""
    event, no_event = link.log_tails(eta)
    weight, slope = -event[1] * no_event[1], event[2] / event[1] + no_event[2] / no_event[1]
    counts = (weight > 0) & np.isfinite(slope)
    return np.where(counts, weight, 0), np.where(counts, slope, 0)
