"""The reference distribution: how far a curve must drop for a given confidence.

Intervals and tests share it, so they always agree. If a variance is estimated from n observations with ν degrees
of freedom left, a drop d in the profile gives F = ν (exp(2d / n) - 1), on 1 and ν degrees of freedom. That is exact
for least squares. Other models get the n and ν that match the uncertainty of their variance (Satterthwaite 1946).
As n grows it becomes the χ² reference, 2d on 1 degree of freedom.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from unitlik.numerics.arrays import Array, quiet


class LikelihoodRatioTest(NamedTuple):
    """A test of one value of the focus. The statistic is χ² with 1 degree of freedom, or F(1, df)."""

    statistic: float
    pvalue: float


@dataclass(frozen=True)
class ReferenceDistribution:
    """The map between a drop in the curve and a test statistic. The default is the plain χ² reference."""

    observations: float = np.inf
    residual_df: float = np.inf
    """Finite where variances are estimated, which turns the drop into an F statistic."""
    df: float = np.inf
    """The denominator degrees of freedom of the statistic."""
    ratio: float = 1.0
    """What the statistic is divided by: the variance of the focus over the likelihood's."""
    notes: tuple[str, ...] = ()
    variance_ratio: float = 1.0
    """The part of `ratio` that is the fit's own robust covariance or quasi-likelihood scale."""
    truncation: float = 0.0
    """How much higher the peak would be if an estimated variance had not stopped at 0. It adds to each drop."""
    floor: float = 0.0
    """No test is more significant than by the χ² reference with this ratio."""
    origin: str = ""
    """Whose degrees of freedom these are, for the summary."""
    refusal: str = ""
    """Why no interval or test can be given, if none can."""

    def quantile(self, alpha: float) -> float:
        if not 0 < alpha < 1:
            raise ValueError(f"alpha must lie between 0 and 1, such as 0.05 for a 95% interval, not {alpha!r}.")
        return float(-special.stdtrit(self.df, alpha / 2))

    def drop(self, alpha: float) -> float:
        twice = self.ratio * self.quantile(alpha) ** 2
        if self.residual_df < np.inf:
            twice = self.observations * np.log1p(twice / self.residual_df)
        return float(max(twice / 2 - self.truncation, self.floor * special.ndtri(alpha / 2) ** 2 / 2))

    @quiet
    def statistic(self, drop: Array | float) -> Array:
        twice = 2 * np.asarray(drop + self.truncation)
        if self.residual_df < np.inf:
            twice = self.residual_df * np.expm1(twice / self.observations)
        return twice / self.ratio

    def test(self, drop: float) -> LikelihoodRatioTest:
        drop = max(drop, 0.0)
        statistic = float(self.statistic(drop))
        tail = special.stdtr(self.df, -np.sqrt(statistic))
        if self.floor and (least := special.ndtr(-np.sqrt(2 * drop / self.floor))) > tail:
            statistic, tail = float(special.stdtrit(self.df, least) ** 2), least
        return LikelihoodRatioTest(statistic, float(2 * tail))

    def rescaled(self) -> Self:
        """Return the same reference for curves that have been divided by `variance_ratio`."""
        lengths = ("observations", "residual_df", "ratio", "variance_ratio", "truncation", "floor")
        return replace(self, **{name: getattr(self, name) / self.variance_ratio for name in lengths})

    def restricted(self) -> Self:
        """Return the reference for a curve that has already allowed for the other coefficients, as REML does."""
        return replace(self, observations=self.residual_df + 1, truncation=0.0, floor=0.0)

    def describe(self) -> str:
        if self.df == np.inf:
            return "chi-squared(1)"
        return f"F(1, {round(self.df, 1):.10g})" + f" ({self.origin})" * bool(self.origin)
