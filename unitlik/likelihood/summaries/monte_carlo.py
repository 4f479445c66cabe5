"""The likelihood of any summary, as an importance ratio over conditional samples.

With samples y drawn given the summary at θ₀, L(θ) / L(θ₀) is the mean of f(y; θ) / f(y; θ₀). The ratio
degenerates far from θ₀, so samples from several such anchors are pooled by the balance heuristic.
"""

import copy
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
from numpy.polynomial import chebyshev

from unitlik.arrays import Array, blocks
from unitlik.likelihood.summaries.arm import Arm, log_sum
from unitlik.likelihood.summaries.conditional_samples import (
    ConflictError,
    Sampler,
    Summarise,
    matching_parameters,
)
from unitlik.likelihood.summaries.families import Family

_KNOTS = chebyshev.chebpts1(24)
_FROM_KNOTS = np.linalg.inv(chebyshev.chebvander(_KNOTS, len(_KNOTS) - 1))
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


class MonteCarlo(Arm):
    """It draws until its own likelihood is well covered. `covering` draws for further points."""

    tolerance = 1e-3

    def __init__(
        self, family: Family, n: int, summarise: Summarise, target: Array, start: Array, draws: int, seed: Array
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
        samples, log_weights = Sampler(self.family, self.n, self.summarise, self.target, m, s).draw(self.draws, rng)
        linear, unit = self.family.linear(samples), 2 * self.family.unit(s)
        middle = np.median(linear)
        stretched = np.arcsinh((linear - middle) / unit)
        lowest, half = stretched.min(), np.ptp(stretched) / 2
        x = (stretched - lowest) / half - 1
        sums = [chebyshev.chebvander(x[some], len(_KNOTS) - 1).sum(axis=1) for some in blocks(len(x), self.n, 2**12)]
        knots = self.family.value(middle + unit * np.sinh(lowest + half * (_KNOTS + 1)))
        self._batches += (_Batch((m, s), knots, np.concatenate(sums) @ _FROM_KNOTS, log_weights),)
        anchors, self._knots, self._loadings, log_weights = map(np.array, zip(*self._batches, strict=True))
        at_anchors = log_sum(log_weights)
        mixture = log_sum(np.moveaxis(self._log_densities(*anchors.T), 0, -1) - at_anchors)
        self._offsets = log_weights - at_anchors[:, None] - mixture

    def _log_densities(self, m: Array, s: Array) -> Array:
        """Return every sample's log-density at each point, (P, anchors, draws)."""
        at_knots = np.maximum(self.family.log("pdf", self._knots[:, None, :], m[:, None], s[:, None]), -1e100)
        return (at_knots @ self._loadings.transpose(0, 2, 1)).transpose(1, 0, 2)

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
