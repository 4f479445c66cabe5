"""The likelihood of any summary, as an importance ratio over conditional samples.

With samples y drawn given the summary at θ₀, L(θ) / L(θ₀) is the mean of f(y; θ) / f(y; θ₀) (Geyer and Thompson 1992).
The ratio degenerates far from θ₀, so samples from several such values, the anchors, are pooled by multiple importance
sampling with the balance heuristic (Veach and Guibas 1995).
"""

import copy
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
from scipy import interpolate

from unitlik.models.summaries.arm import Arm, log_sum
from unitlik.models.summaries.conditional_samples import (
    ConflictError,
    Sampler,
    Summarise,
    matching_parameters,
)
from unitlik.models.summaries.families import SummaryFamily
from unitlik.numerics.arrays import Array, blocks
from unitlik.numerics.tolerances import HUGE, NEGLIGIBLE

_CELLS = 40
_EACH_KNOT = np.eye(_CELLS + 1)
# From the powers 3 to 0 of the place in each cell, to weights on the knots: a cubic spline's, then a linear spline's.
_FROM_POWERS = np.concatenate(
    [
        interpolate.CubicSpline(np.arange(_CELLS + 1), _EACH_KNOT).c,
        [0 * _EACH_KNOT[1:], 0 * _EACH_KNOT[1:], np.diff(_EACH_KNOT, axis=0), _EACH_KNOT[:-1]],
    ],
    axis=2,
).reshape(4 * _CELLS, -1)
_MOST_ANCHORS = 24
_COVERED_DROP = 5.0
ENOUGH = 0.2
"""The effective sample size to aim for wherever the likelihood matters, as a share of one anchor's draws."""


class _Batch(NamedTuple):
    """One anchor's samples. A sample's log-density is `loadings` @ the log-density at `knots`, whatever n is."""

    anchor: tuple[float, float]
    knots: Array
    loadings: Array
    log_weights: Array
    log_mixture_weight: float
    """The log of the factor on this anchor's density in the balance heuristic's mixture."""


class MonteCarlo(Arm):
    """It draws until its own likelihood is well covered. `covering` draws for further points."""

    tolerance = 1e-3

    def __init__(
        self, family: SummaryFamily, n: int, summarise: Summarise, target: Array, start: Array, draws: int, seed: Array
    ) -> None:
        self.family, self.n, self.summarise, self.target = family, n, summarise, target
        self.draws, self.seed = draws, seed
        self._batches: tuple[_Batch, ...] = ()
        centre, errors = self._centre(start)
        self._add(*centre)
        steps = 1.5 * np.sinh(np.linspace(-3, 3, 17))
        for _ in range(_MOST_ANCHORS - 1):
            m, s = (each.ravel() for each in np.meshgrid(*(centre[:, None] + errors[:, None] * steps)))
            loglik, effective, _ = self.precision(m, s)
            centre = np.array([m, s])[:, np.nanargmax(loglik)]
            worst = np.argmin(np.where(loglik > np.nanmax(loglik) - _COVERED_DROP, effective, np.inf))
            if effective[worst] > ENOUGH * draws:
                break
            try:
                self._add(m[worst], s[worst])
            except ConflictError:
                break
        self.guess = centre[0], centre[1]

    def _centre(self, start: Array) -> tuple[Array, Array]:
        """Return the first anchor, and rough standard errors there."""
        centre = matching_parameters(self.family, self.n, self.summarise, self.target, start)
        return centre, np.array([self.family.unit(centre[1]), self.family.has_spread]) / np.sqrt(self.n)

    def _add(self, m: float, s: float) -> None:
        rng = np.random.default_rng([*self.seed, len(self._batches)])
        sampler = Sampler(self.family, self.n, self.summarise, self.target, m, s)
        scores, log_weights = sampler.draw(self.draws, rng)
        # In the normal score a log-density is smooth, however long the family's tails are.
        knots = np.linspace(scores.min(), scores.max() + NEGLIGIBLE, _CELLS + 1)
        cells, places = np.divmod((scores - knots[0]).ravel(), knots[1] - knots[0])
        bins = np.arange(self.draws).repeat(self.n) * _CELLS + cells.astype(int)
        sums = [np.bincount(bins, (places / (knots[1] - knots[0])) ** k, self.draws * _CELLS) for k in (3, 2, 1, 0)]
        loadings = np.hstack([each.reshape(self.draws, _CELLS) for each in sums]) @ _FROM_POWERS
        # Uneven weights underestimate the likelihood here, which would let this batch dominate the mixture. So take
        # the larger of two estimates, and weight the batch by its effective sample size.
        own = log_sum(log_weights)
        known = self.loglik(np.array([m]), np.array([s]))[0] if self._batches else own
        log_mixture_weight = 2 * own - log_sum(2 * log_weights) - np.fmax(own, known)
        self._batches += (_Batch((m, s), sampler.values(knots), loadings, log_weights, log_mixture_weight),)
        anchors, self._knots, self._loadings, log_weights, log_mixture_weights = map(
            np.array, zip(*self._batches, strict=True)
        )
        mixture = log_sum(np.moveaxis(self._log_densities(*anchors.T), 0, -1) + log_mixture_weights)
        self._offsets = log_weights + log_mixture_weights[:, None] - mixture

    def _log_densities(self, m: Array, s: Array) -> Array:
        """Return every sample's log-density at each point, (P, anchors, draws)."""
        at_knots = np.maximum(self.family.log("pdf", self._knots[:, None, :], m[:, None], s[:, None]), -HUGE)
        return (self._to_load(at_knots) @ self._loadings.transpose(0, 2, 1)).transpose(1, 0, 2)

    def _to_load(self, at_knots: Array) -> Array:
        """Share the log-densities between the cubic spline and the linear, which cannot overshoot in a steep tail."""
        roughness = (np.diff(at_knots, 2) ** 2).sum(axis=-1, keepdims=True) / 100
        smooth = np.exp(-roughness) * at_knots
        return np.concatenate([smooth, at_knots - smooth], axis=-1)

    def precision(self, m: Array, s: Array) -> tuple[Array, Array, Array]:
        """Return the log-likelihood, its effective sample size and its standard error."""
        found = np.empty((3, len(m)))
        for some in blocks(len(m), self._offsets.size, 2**18):
            exponents = self._log_densities(m[some], s[some]) + self._offsets
            top = exponents.max(axis=(1, 2))
            weights = np.exp(np.maximum(exponents - top[:, None, None], -200))
            sums, squares = weights.sum(axis=2), np.einsum("pad,pad->p", weights, weights)
            total = sums.sum(axis=1)
            variance = np.maximum(squares - (sums**2).sum(axis=1) / self.draws, 0)
            found[:, some] = top + np.log(total), total**2 / squares, np.sqrt(variance) / total
        return found[0], found[1], found[2]

    def loglik(self, m: Array, s: Array) -> Array:
        return self.precision(m, s)[0]

    @property
    def size(self) -> int:
        return self._offsets.size

    def covering(self, points: Iterable[tuple[float, float]]) -> Self:
        """Return the arm with more samples at those points where it has too few, or itself if there are none."""
        arm = self
        for m, s in points:
            if arm.precision(np.array([m]), np.array([s]))[1][0] < ENOUGH * self.draws:
                with suppress(ConflictError):
                    wider = copy.copy(arm)
                    wider._add(m, s)
                    arm = wider
        return arm

    def misfit(self, m: float, s: float) -> float:
        try:
            normals = Sampler(self.family, self.n, self.summarise, self.target, m, s).likeliest()
        except ConflictError:
            return np.inf
        return float(normals @ normals)
