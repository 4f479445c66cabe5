"""Correlations and standardised mean differences, each by the exact distribution of its estimate in normal samples.

Each density holds an integral. Its log is a closed form plus a small remainder that is smooth in a bounded variable.
The remainder is found once by quadrature, and kept as a Chebyshev interpolant.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.polynomial import chebyshev
from scipy import special

from unitlik.models.studies.base import Studies
from unitlik.numerics.arrays import Array, blocks, quiet
from unitlik.numerics.jet import Jet
from unitlik.numerics.quadrature import integrate

_POINTS = chebyshev.chebpts1(17)
_TO_POWERS = np.array([np.pad(chebyshev.cheb2poly(each), (0, 17))[:17] for each in np.eye(17)])
_NEGLIGIBLE_COEFFICIENT = 1e-9


def _remainders(log_integrand: Callable[[Array, Array, Array], Array], count: int) -> Array:
    """Return for each study the coefficients of a polynomial in y, (degree + 1, count), from the lowest power up.

    It is the log integral over x of exp `log_integrand(x, y, study)`, which is close to a standard normal curve.
    """
    y, study = np.tile(_POINTS, count), np.arange(count).repeat(len(_POINTS))

    def logs(some: slice) -> Array:
        def integrand(x: Array, which: Array) -> Jet:
            value = log_integrand(x, y[some][which, None], study[some][which, None])
            return Jet.zeros(0, x.shape)._replace(value=value)

        return integrate(integrand, np.zeros(len(y[some])), np.ones(len(y[some]))).log

    values = np.concatenate([logs(some) for some in blocks(len(y), 1, 2048)]).reshape(count, -1)
    series = chebyshev.chebfit(_POINTS, values.T, len(_POINTS) - 1)
    size = 1 + np.flatnonzero(np.abs(series).max(axis=1) > _NEGLIGIBLE_COEFFICIENT).max(initial=0)
    return _TO_POWERS[:size, :size].T @ series[:size]


def _polynomial(coefficients: Array, y: Array) -> tuple[Array, Array, Array]:
    """Return the value and the first two derivatives, by Horner's rule."""
    value, slope, bend = np.zeros((3, *y.shape))
    for coefficient in coefficients[::-1]:
        for part, added in (bend, slope), (slope, value), (value, coefficient):
            part *= y
            part += added
    return value, slope, 2 * bend


def _log_cosh(x: Array) -> Array:
    return np.abs(x) + np.log1p(np.expm1(-2 * np.abs(x)) / 2)


@dataclass(frozen=True, eq=False)
class Correlations(Studies):
    """Pearson's r in bivariate normal samples of size n. The effect is Fisher's z of the true correlation ρ.

    The density is (n - 2) / π (1 - ρ²)^((n - 1) / 2) (1 - r²)^((n - 4) / 2) ∫₀^∞ (cosh w - ρr)^(1 - n) dw
    (Fisher 1915). A partial correlation has the same, with n less the number of variables held fixed (Fisher 1924).
    """

    r: Array
    n: Array

    def rough(self) -> tuple[Array, Array]:
        return np.arctanh(self.r), (self.n - 3) ** -0.5

    @property
    def constant(self) -> float:
        return float(np.log((self.n - 2) / (2 * np.pi * np.sqrt(self.n - 1)) * (1 - self.r**2) ** -1.25).sum())

    @cached_property
    @quiet
    def _remainder(self) -> Array:
        def log_integrand(x: Array, rho: Array, study: Array) -> Array:
            gap, df = 1 - rho * self.r[study], self.n[study] - 1
            return -df * np.log1p(2 * np.sinh(x * np.sqrt(gap / df) / 2) ** 2 / gap)

        return _remainders(log_integrand, len(self))

    def jet(self, effect: Array, own: Array, study: Array) -> Jet:
        power, distance, rho = self.n[study] - 1.5, effect - self.guess[0][study], np.tanh(effect)
        miss, rate = np.tanh(distance), 1 - rho**2
        rest, slope, curvature = _polynomial(self._remainder[:, study], rho)
        return Jet.scalar(
            rest - power * _log_cosh(distance) - _log_cosh(effect) / 2,
            slope * rate - power * miss - rho / 2,
            (curvature * rate - 2 * rho * slope - 0.5) * rate - power * (1 - miss**2),
        )

    def draw(self, effect: Array, own: Array, rng: np.random.Generator) -> Self:
        # Bartlett's decomposition of the sums of squares and products.
        along = np.sinh(effect) * np.sqrt(rng.chisquare(self.n - 1)) + rng.normal(size=len(self))
        return replace(self, r=along / np.sqrt(along**2 + rng.chisquare(self.n - 2)))


@dataclass(frozen=True, eq=False)
class StandardisedDifferences(Studies):
    """Cohen's d in two normal samples with one spread. The effect δ is the true difference in standard deviations.

    With m = n₁n₂ / (n₁ + n₂), t = d√m is noncentral t on ν = n₁ + n₂ - 2 degrees of freedom (Hedges 1981). Its density
    is proportional to exp(-mδ² / 2) ∫₀^∞ u^ν exp(au - u² / 2) du, for a = δt√(m / (ν + t²)).
    """

    d: Array
    n_treated: Array
    n_control: Array

    @cached_property
    def _m(self) -> Array:
        return 1 / (1 / self.n_treated + 1 / self.n_control)

    @cached_property
    def _df(self) -> Array:
        return self.n_treated + self.n_control - 2

    def rough(self) -> tuple[Array, Array]:
        return self.d, self.errors_at(self.d)

    def errors_at(self, effect: Array) -> Array:
        return np.sqrt(1 / self._m + effect**2 / (2 * (self._df + 2)))

    @property
    def constant(self) -> float:
        df, size, squares = self._df, self._df + 1, self.d**2 * self._m
        logs = df * np.log(size / 2) - size * (1 + np.log1p(squares / df)) + np.log(2 * self._m / (np.pi * df))
        return float((logs / 2 - special.gammaln(df / 2)).sum())

    @cached_property
    @quiet
    def _remainder(self) -> Array:
        sizes, of_study = np.unique(self._df + 1, return_inverse=True)

        def log_integrand(x: Array, y: Array, which: Array) -> Array:
            size = sizes[which]
            log_u = x * np.sqrt((1 - y) / (2 * size))
            change = np.expm1(log_u)
            return size * (log_u - change - (1 + y) / (1 - y) * change**2 / 2)

        return _remainders(log_integrand, len(sizes))[:, of_study]

    def jet(self, effect: Array, own: Array, study: Array) -> Jet:
        """The closed form is Laplace's approximation in log u, whose mode is u = √(ν + 1) exp(s)."""
        m, size, d = self._m[study], self._df[study] + 1, self.d[study]
        rate = m * d / np.sqrt(size - 1 + m * d**2)
        a = rate * effect
        s, root = np.arcsinh(a / (2 * np.sqrt(size))), np.sqrt(a**2 + 4 * size)
        y, growth = a / root, np.expm1(2 * s)
        share, flat = (1 + y) / 2, 1 - y**2
        rest, slope, curvature = _polynomial(self._remainder[:, study], y)
        bend = (flat * (curvature * flat - 3 * y * slope - 0.5) + share * y) / root**2
        return Jet.scalar(
            rest + size * (s + growth / 2) - np.log(2 + growth) / 2 - m * effect**2 / 2,
            rate * (share * root + (slope * flat - share) / root) - m * effect,
            rate**2 * (share + bend) - m,
        )

    def draw(self, effect: Array, own: Array, rng: np.random.Generator) -> Self:
        return replace(self, d=rng.normal(effect, self._m**-0.5) / np.sqrt(rng.chisquare(self._df) / self._df))
