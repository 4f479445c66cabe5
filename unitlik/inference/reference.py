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

_SHOWN = 1.8


class LikelihoodRatioTest(NamedTuple):
    """A test of one value of the focus. The statistic is χ², or F where variances are estimated."""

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
    """Whose degrees of freedom or ratio these are, for the summary."""
    refusal: str = ""
    """Why no interval or test can be given, if none can."""
    numerator_df: int = 1
    """How many values are tested at once."""

    def quantile(self, alpha: float) -> float:
        """Return the critical value on the scale of z or t: the root of χ², or of F times its numerator's df."""
        if not 0 < alpha < 1:
            raise ValueError(f"alpha must lie between 0 and 1, such as 0.05 for a 95% interval, not {alpha!r}.")
        return float(np.sqrt(self._critical(alpha, self.df)))

    def _critical(self, alpha: float, df: float) -> float:
        if self.numerator_df == 1:
            return special.stdtrit(df, alpha / 2) ** 2
        if df == np.inf:
            return special.chdtri(self.numerator_df, alpha)
        return df * (1 / special.betaincinv(df / 2, self.numerator_df / 2, alpha) - 1)

    def _tail(self, squares: float, df: float) -> float:
        size = self.numerator_df
        return special.chdtrc(size, squares) if df == np.inf else special.fdtrc(size, df, squares / size)

    def drop(self, alpha: float) -> float:
        plain = self.drop_at(np.sqrt(self.ratio) * self.quantile(alpha))
        return float(max(plain - self.truncation, self.floor * self._critical(alpha, np.inf) / 2))

    def drop_at(self, errors: float) -> float:
        """Return the drop at so many standard errors from the estimate, as it would be in least squares."""
        if self.residual_df == np.inf:
            return errors**2 / 2
        return float(self.observations * np.log1p(errors**2 / self.residual_df) / 2)

    def drop_to_show(self) -> float:
        """Return the drop that a picture needs, somewhat beyond the 95% limits.

        The statistic is stretched and not the drop, since with few degrees of freedom a curve falls like a logarithm.
        """
        return replace(self, ratio=_SHOWN * self.ratio, floor=_SHOWN * self.floor).drop(0.05)

    @quiet
    def statistic(self, drop: Array | float) -> Array:
        twice = 2 * np.asarray(drop + self.truncation)
        if self.residual_df < np.inf:
            twice = self.residual_df * np.expm1(twice / self.observations)
        return twice / self.ratio

    def test(self, drop: float, given: float = 0.0) -> LikelihoodRatioTest:
        """Test a hypothesis with this drop, within the whole model or within a smaller one that has dropped `given`."""
        drop = max(drop, given)
        squares = float(self.statistic(drop) - (self.statistic(given) if given else 0))
        tail = self._tail(squares, self.df)
        if self.floor and (least := self._tail(2 * (drop - given) / self.floor, np.inf)) > tail:
            squares, tail = self._critical(least, self.df), least
        return LikelihoodRatioTest(float(squares / (1 if self.df == np.inf else self.numerator_df)), float(tail))

    def rescaled(self) -> Self:
        """Return the same reference for curves that have been divided by `variance_ratio`."""
        lengths = ("observations", "residual_df", "ratio", "variance_ratio", "truncation", "floor")
        return replace(self, **{name: getattr(self, name) / self.variance_ratio for name in lengths})

    def with_light_tails(self) -> Self:
        """Return the reference with the residual degrees of freedom, and the ratio that keeps its 95% interval."""
        light = replace(self, df=self.residual_df)
        return replace(light, ratio=self.ratio * (self.quantile(0.05) / light.quantile(0.05)) ** 2)

    def restricted(self) -> Self:
        """Return the reference for a curve that has already allowed for the other coefficients, as REML does."""
        return replace(self, observations=self.residual_df + 1, truncation=0.0, floor=0.0)

    def describe(self, alpha: float) -> str:
        """Name what sets an interval at this level."""
        if self.df == np.inf:
            bartlett = f" with Bartlett's factor {self.ratio:.2f}" * (self.origin == "Bartlett")
            return f"chi-squared({self.numerator_df}){bartlett}"
        name = f"F({self.numerator_df}, {round(self.df, 1 if self.df < 1e4 else 0):.10g})"
        name += f" ({self.origin})" * bool(self.origin)
        if self.drop(alpha) > replace(self, floor=0.0).drop(alpha):
            return f"{name}, widened to " + ("chi-squared's" if self.floor <= 1 else "the fit's own")
        return name


def check_rule(rule: str | None) -> None:
    if rule not in (None, "chi2"):
        raise ValueError(f'rule must be "chi2", or None for the small-sample default, not {rule!r}.')
