"""Smooth log densities from draws.

For a few thousand draws, one polynomial by Lindsey's method (Efron and Tibshirani 1996). For very many, a local
quadratic likelihood, which with a normal kernel has a closed form (Loader 1996).
"""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev
from scipy import optimize

from unitlik.inference.solver.modes import find_modes
from unitlik.models.regressions.families import Poisson
from unitlik.models.regressions.glm import glm
from unitlik.numerics.arrays import Array
from unitlik.numerics.links import Log
from unitlik.numerics.ranges import Range
from unitlik.numerics.tolerances import HUGE

_BINS = 200
_HIGHEST_DEGREE = 10
# A further degree must raise the log-likelihood by this much.
_PENALTY = 2.5
# The range ends where this many independent draws are left beyond it.
_LEFT_OUT = 4
_WIDTH_TOLERANCE = 1e-6  # in the log of a kernel's width
_FURTHEST = 100  # in a kernel's widths: any further draw has no weight
_INTERPOLATION_TOLERANCE = 0.003  # in the log density


def autocorrelation_time(draws: Array) -> float:
    """Return how many draws in sequence are worth one independent draw, by the means of batches of ranks."""
    size = int(np.sqrt(len(draws)))
    ranks = draws.argsort().argsort() / len(draws)
    if (np.diff(draws) >= 0).all() or (np.diff(draws) <= 0).all():
        return 1.0  # sorted, so their order says nothing
    return max(1.0, 12 * size * float(ranks[: size**2].reshape(size, size).mean(axis=1).var(ddof=1)))


def supported(draws: Array) -> Range:
    """Return the range in which there are enough draws to estimate their density."""
    share = min(_LEFT_OUT * autocorrelation_time(draws) / len(draws), 0.05)
    return Range(*np.quantile(draws, [share, 1 - share]))


class LogDensity:
    """The log density of some draws, less a known `offset`, as a polynomial over the range `within`.

    It is fitted by Poisson regression on their histogram. The polynomial is in the draws themselves or,
    if that suits their tails better, in their arcsinh.
    """

    def __init__(self, draws: Array, within: Range, offset: Callable[[Array], Array] = np.zeros_like) -> None:
        self.within, inflation = within, autocorrelation_time(draws)
        lower, self._centre, upper = np.quantile(np.clip(draws, *within), [0.25, 0.5, 0.75])
        self._width = (upper - lower) / 2 or np.ptp(within)
        first, last = self._arcsinh(np.array(within))
        edges = self._centre + self._width * np.sinh(np.linspace(first, last, _BINS + 1))
        middles, counts = (edges[1:] + edges[:-1]) / 2, np.histogram(draws, edges)[0].astype(float)
        exposure = offset(middles) + np.log(np.diff(edges) * len(draws))
        fits = []
        for self._in_arcsinh in (False, True):
            for degree in range(2, _HIGHEST_DEGREE + 1):
                names = list(map(str, range(degree + 1)))
                model = glm(Poisson(Log()), counts, self._design(middles, degree), names, offset=exposure)
                mode = find_modes(model)[0]
                score = mode.loglik / inflation - _PENALTY * (degree + 0.5 * self._in_arcsinh)
                fits.append((score, self._in_arcsinh, mode.theta, model.basis @ mode.spread * np.sqrt(inflation)))
                if degree > 4 and score < max(fit[0] for fit in fits[-4:]) - 2 * _PENALTY:
                    break
        _, self._in_arcsinh, self._coefficients, self._spread = max(fits, key=lambda fit: fit[0])

    def _arcsinh(self, x: Array) -> Array:
        return np.arcsinh((x - self._centre) / self._width)

    def _design(self, x: Array, degree: int) -> Array:
        x = np.r_[self.within, x]
        x = self._arcsinh(x) if self._in_arcsinh else x
        return chebyshev.chebvander(2 * (x[2:] - x[0]) / (x[1] - x[0]) - 1, degree)

    def __call__(self, x: Array) -> Array:
        return self._design(x, len(self._coefficients) - 1) @ self._coefficients

    def error(self, x: Array, reference: float) -> Array:
        """Return the standard error of the difference from the value at `reference`."""
        design = self._design(np.r_[reference, x], len(self._coefficients) - 1)
        return np.linalg.norm((design[1:] - design[0]) @ self._spread, axis=1)


class LocalDensity:
    """The log density at a place, from the normal density that matches the draws under a kernel there."""

    def __init__(self, draws: Array) -> None:
        # The means of runs of sorted draws lose nothing that a kernel could see, and the tails stay whole.
        draws, run = np.sort(draws).clip(-HUGE, HUGE), max(len(draws) // 4096, 1)
        firsts = np.r_[:512, np.arange(512, len(draws) - 512, run), len(draws) - 512 : len(draws)]
        self._weights = np.diff(np.r_[firsts, len(draws)]) / len(draws)
        self._places = np.add.reduceat(draws, firsts) / self._weights / len(draws)
        self._share = 0.35 * len(draws) ** -0.25

    def _kernel(self, t: float, width: float) -> tuple[Array, Array]:
        """Return the draws' distances in widths, and their weights. Under a log link they span hundreds of digits."""
        z = ((self._places - t) / width).clip(-_FURTHEST, _FURTHEST)
        return z, self._weights * np.exp(-0.5 * z**2)

    def _log_density(self, t: float, width: float) -> float:
        z, kernel = self._kernel(t, width)
        mean = np.average(z, weights=kernel)
        variance = np.average((z - mean) ** 2, weights=kernel)
        return float(np.log(kernel.sum() / width / np.sqrt(2 * np.pi * variance)) - mean**2 / variance / 2)

    def __call__(self, t: float) -> Array:
        """Return the three columns that an `Interpolant` reads, and then the estimate's own error."""

        def covered(log_width: float) -> float:
            return float(self._kernel(t, np.exp(log_width))[1].sum())

        gaps = np.abs(self._places - t)
        ends = np.log([gaps[gaps > 0].min() / _FURTHEST, gaps.max() * _FURTHEST])
        # Many draws can round to t itself, as a risk does to 1. The kernel must then take in more than those.
        share = self._share + (1 - self._share) * covered(ends[0])
        width = np.exp(optimize.brentq(lambda x: covered(x) - share, *ends, xtol=_WIDTH_TOLERANCE))
        value = self._log_density(t, width)
        return np.array([value, 0.0, _INTERPOLATION_TOLERANCE, value - self._log_density(t, width / 1.5)])
