"""A smooth log density from draws, by Poisson regression on their histogram (Lindsey's method)."""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

from unitlik.arrays import Array
from unitlik.likelihood.families import Poisson
from unitlik.likelihood.glm import glm
from unitlik.likelihood.links import Log
from unitlik.marginal.modes import find_modes
from unitlik.marginal.ranges import Range

_BINS = 200
_HIGHEST_DEGREE = 10
# A further degree must raise the log-likelihood by this much.
_PENALTY = 2.5
# The range ends where this many independent draws are left beyond it.
_LEFT_OUT = 4


def autocorrelation_time(draws: Array) -> float:
    """Return how many draws in sequence are worth one independent draw, by the means of batches of ranks."""
    size = int(np.sqrt(len(draws)))
    ranks = draws.argsort().argsort() / len(draws)
    if (np.diff(draws) >= 0).all() or (np.diff(draws) <= 0).all():
        return 1.0  # sorted, so their order says nothing
    return max(1.0, 12 * size * float(ranks[: size**2].reshape(size, size).mean(axis=1).var(ddof=1)))


def supported(draws: Array) -> Range:
    share = min(_LEFT_OUT * autocorrelation_time(draws) / len(draws), 0.05)
    return Range(*np.quantile(draws, [share, 1 - share]))


class LogDensity:
    """The log density of some draws, less a known `offset`, as a polynomial over the range `within`.

    The polynomial is in the draws themselves or, if that suits their tails better, in their arcsinh.
    """

    def __init__(self, draws: Array, within: Range, offset: Callable[[Array], Array] = np.zeros_like) -> None:
        self.within, inflation = within, autocorrelation_time(draws)
        lower, self._centre, upper = np.quantile(np.clip(draws, *within), [0.25, 0.5, 0.75])
        self._width = (upper - lower) / 2 or np.ptp(within)
        edges = self._centre + self._width * np.sinh(np.linspace(*self._bent(np.array(within)), _BINS + 1))
        middles, counts = (edges[1:] + edges[:-1]) / 2, np.histogram(draws, edges)[0].astype(float)
        exposure = offset(middles) + np.log(np.diff(edges) * len(draws))
        fits = []
        for self._is_bent in (False, True):
            for degree in range(2, _HIGHEST_DEGREE + 1):
                names = list(map(str, range(degree + 1)))
                model = glm(Poisson(Log()), counts, self._design(middles, degree), names, offset=exposure)
                mode = find_modes(model)[0]
                score = mode.loglik / inflation - _PENALTY * (degree + 0.5 * self._is_bent)
                fits.append((score, self._is_bent, mode.theta, model.basis @ mode.spread * np.sqrt(inflation)))
                if degree > 4 and score < max(fit[0] for fit in fits[-4:]) - 2 * _PENALTY:
                    break
        _, self._is_bent, self._coefficients, self._spread = max(fits, key=lambda fit: fit[0])

    def _bent(self, x: Array) -> Array:
        return np.arcsinh((x - self._centre) / self._width)

    def _design(self, x: Array, degree: int) -> Array:
        x = np.r_[self.within, x]
        x = self._bent(x) if self._is_bent else x
        return chebyshev.chebvander(2 * (x[2:] - x[0]) / (x[1] - x[0]) - 1, degree)

    def __call__(self, x: Array) -> Array:
        return self._design(x, len(self._coefficients) - 1) @ self._coefficients

    def error(self, x: Array, reference: float) -> Array:
        """Return the standard error of the difference from the value at `reference`."""
        design = self._design(np.r_[reference, x], len(self._coefficients) - 1)
        return np.linalg.norm((design[1:] - design[0]) @ self._spread, axis=1)
