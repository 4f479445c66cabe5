"""The likelihood of the minimum, the mean and the maximum.

It is the density of the two extremes, times that of the sum of the other observations, which lie between them.
The sum's density is found by exponential tilting (Daniels 1954), and then by inverting its characteristic function.
"""

import numpy as np

from unitlik.models.summaries.arm import Arm, log_sum
from unitlik.models.summaries.families import SummaryFamily, blom_scores
from unitlik.models.summaries.order_statistics import spacing_deviance
from unitlik.numerics.arrays import Array
from unitlik.numerics.batched_newton import maximise
from unitlik.numerics.jet import Jet
from unitlik.numerics.quadrature_rules import gauss_legendre
from unitlik.numerics.tolerances import ROUNDING

_TILT_CONVERGED = 1e-2
"""The Newton decrement for the whole sum. The inversion is exact at any tilt, so a rough one will do."""
_LEAST_SERIES = 1e-3
"""A floor that keeps a truncated Fourier series positive."""
_FREQUENCIES = 96


class MeanAndRange(Arm):
    def __init__(self, family: SummaryFamily, n: int, lowest: float, mean: float, highest: float) -> None:
        self.family, self.n, self.ends, self.inner = family, n, np.array([lowest, highest]), n - 2
        self.inner_mean = mean + (2 * mean - lowest - highest) / self.inner
        z = blom_scores(n, n)
        self.guess = family.match(np.array([lowest, self.inner_mean, highest]), np.array([-z, 0, z]))
        start, length = family.linear(lowest), np.ptp(family.linear(self.ends))
        nodes, weights = gauss_legendre(96 if self.inner > 7 else 256)
        self.nodes = family.value(start + length * nodes)
        self.weights = weights * length * np.exp(family.span.log_jacobian(start + length * nodes))
        self.offsets = (self.nodes - self.inner_mean) / (highest - lowest)

    def loglik(self, m: Array, s: Array) -> Array:
        m, s = m[:, None], s[:, None]
        extremes = self.family.log("pdf", self.ends, m, s).sum(axis=1) + np.log(self.n**2 * (self.n - 1.0))
        if self.inner == 1:
            return extremes + self.family.log("pdf", self.inner_mean, m, s)[:, 0]
        if self.inner == 2:
            (nodes, weights), room = gauss_legendre(48), np.abs(self.ends - self.inner_mean).min()
            pair = sum(self.family.log("pdf", self.inner_mean + side * room * nodes, m, s) for side in (-1, 1))
            return extremes + log_sum(pair + np.log(2 * room * weights))
        log_mass, tilted, variance = self._tilted(self._log_masses(m, s))
        return extremes + self.inner * log_mass + np.log(self._density_at_centre(tilted, variance) / np.ptp(self.ends))

    def _log_masses(self, m: Array | float, s: Array | float) -> Array:
        return self.family.log("pdf", self.nodes, m, s) + np.log(self.weights)

    def _tilted(self, log_masses: Array) -> tuple[Array, Array, Array]:
        """Tilt each density until its mean is the observed one. Return its log mass, its shares and its variance."""
        powers = self.offsets[:, None] ** np.arange(3)

        def negative_cumulant(tilt: Array, which: Array) -> Jet:
            exponents = log_masses[which] + tilt.T * self.offsets
            top = exponents.max(axis=1)
            mass, first, second = (np.exp(exponents - top[:, None]) @ powers).T
            return Jet.scalar(-top - np.log(mass), -first / mass, (first / mass) ** 2 - second / mass)

        # The starting tilt makes the density flat at the observed mean.
        near = np.searchsorted(self.offsets, 0).clip(1, len(self.offsets) - 1)
        pair = log_masses[:, near - 1 : near + 1] - np.log(self.weights[near - 1 : near + 1])
        start = -np.diff(pair).T / (self.offsets[near] - self.offsets[near - 1]) * (not self.family.positive)
        tilt, jet, _ = maximise(negative_cumulant, start, np.full(start.shape, 8.0), _TILT_CONVERGED / self.inner)
        return -jet.value, np.exp(log_masses + tilt.T * self.offsets + jet.value[:, None]), -jet.hessian[0, 0]

    def _density_at_centre(self, shares: Array, variance: Array) -> Array:
        """Return the density at 0 of the sum of the inner offsets, as a Fourier series."""
        tails = np.sqrt(np.nanmax(variance, initial=ROUNDING)) * (9 * np.sqrt(self.inner) + 20)
        period = min(self.inner * np.abs(self.offsets).max(), tails)
        frequencies = 2 * np.pi / period * np.arange(1, _FREQUENCIES + 1)
        # Frequencies higher than the nodes resolve would only be aliased.
        spacing = (shares @ self.weights).max() / np.ptp(self.ends)
        frequencies = frequencies[~(frequencies * spacing > 2.5)]
        characteristic = shares @ np.exp(1j * np.outer(self.offsets, frequencies))
        return np.maximum(1 + 2 * (characteristic**self.inner).real.sum(axis=1), _LEAST_SERIES) / period

    def misfit(self, m: float, s: float) -> float:
        log_masses = self._log_masses(m, s)[None]
        of_mean = 2 * self.inner * (log_sum(log_masses) - self._tilted(log_masses)[0]).item()
        return of_mean + spacing_deviance(self.family, self.n, np.array([1, self.n]), self.ends, 0, m, s)
