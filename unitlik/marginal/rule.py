"""How far a curve must drop for a given confidence. Intervals and tests share this, so they always agree."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from unitlik.arrays import Array, blocks, quiet
from unitlik.likelihood.source import Source
from unitlik.marginal.claims import RobustVariance, quasi_scale, reported_variance
from unitlik.marginal.profile import Profile


class LikelihoodRatioTest(NamedTuple):
    """A test of one value of the focus. The statistic is χ² with 1 degree of freedom, or F(1, df)."""

    statistic: float
    pvalue: float


@dataclass(frozen=True)
class Rule:
    """The map between a drop in the curve and a test statistic. The default is the plain χ² rule."""

    observations: float = np.inf
    residual_df: float = np.inf
    """Finite for a free dispersion, which turns the drop into an F statistic."""
    df: float = np.inf
    """The denominator degrees of freedom of the statistic."""
    ratio: float = 1.0
    """How many times the fit's own variance of the focus is the likelihood's."""
    notes: tuple[str, ...] = ()

    @property
    def _ratios(self) -> tuple[float, float]:
        """Split the ratio into a factor on F and one on the drop.

        Scaling the drop down would give a narrower interval than the fit's own t interval; scaling F does not.
        """
        return (self.ratio, 1.0) if self.ratio < 1 and self.df < np.inf else (1.0, self.ratio)

    def quantile(self, alpha: float) -> float:
        if not 0 < alpha < 1:
            raise ValueError(f"alpha must lie between 0 and 1, such as 0.05 for a 95% interval, not {alpha!r}.")
        return float(-(special.ndtri(alpha / 2) if self.df == np.inf else special.stdtrit(self.df, alpha / 2)))

    def drop(self, alpha: float) -> float:
        inner, outer = self._ratios
        critical = inner * self.quantile(alpha) ** 2
        if self.residual_df == np.inf:
            return outer * critical / 2
        return outer * self.observations / 2 * float(np.log1p(critical / self.residual_df))

    @quiet
    def test(self, drop: float) -> LikelihoodRatioTest:
        inner, outer = self._ratios
        statistic = 2 * max(drop, 0.0) / outer
        if self.residual_df < np.inf:
            statistic = self.residual_df * np.expm1(statistic / self.observations)
        root = -np.sqrt(statistic / inner)
        tail = special.ndtr(root) if self.df == np.inf else special.stdtr(self.df, root)
        return LikelihoodRatioTest(float(statistic / inner), float(2 * tail))

    def describe(self) -> str:
        name = "chi-squared(1)" if self.df == np.inf else f"F(1, {self.df:g})"
        return name if self.ratio == 1 else f"{name}, variance × {self.ratio:.3g}"


@quiet
def profile_rule(source: Source, profile: Profile) -> Rule:
    """Return the rule under which a profile claims no more than the fit that it came from."""
    if source.own_rule is not None:
        return source.own_rule(source, profile)
    likelihood = profile.likelihood
    observations = residual_df = df = np.inf
    if likelihood.dispersion is not None:
        observations = float(likelihood.counts.sum())
        residual_df = df = observations - likelihood.basis.shape[1] + 1
    if source.robust is None and source.clusters is None:
        reported_df = source.reported.df if source.reported and source.quasi_scale != 1 else np.inf
        return Rule(observations, residual_df, min(df, reported_df), quasi_scale(source, profile))
    if not 0 < profile.standard_error < np.inf or (profile.mode.flat.size and profile.peak != profile.anchor):
        note = "The estimate is not finite, so it has no robust variance: the interval is the model's own."
        return Rule(observations, residual_df, df, quasi_scale(source, profile), (note,))
    if source.clusters is not None:
        return Rule(observations, residual_df, df, _sandwich_ratio(profile, source.clusters))
    assert source.reported is not None
    ratio = float(RobustVariance(source, profile).ratio(profile.focus.gradient(profile.peak_theta[None])[0]))
    # The F rule already allows for the residual degrees of freedom, so the ratio must not do so again.
    ratio *= 1 if df == np.inf else residual_df / observations
    if not 0 < ratio < np.inf:
        raise ValueError(
            f"The fit's {source.robust} covariance gives {profile.focus.label} no positive variance, so there "
            "is no interval to scale. Fit with more clusters, or with another cov_type."
        )
    uses_reported = (profile.focus.uses < len(source.reported.params)).any()
    return Rule(observations, residual_df, min(df, source.reported.df), ratio if uses_reported else 1.0)


def _sandwich_ratio(profile: Profile, clusters: Array) -> float:
    likelihood, theta = profile.likelihood, profile.peak_theta
    spread = likelihood.basis @ profile.mode.spread
    tangent = spread @ (profile.focus.gradient(theta[None]) @ spread).T / profile.standard_error
    pulls = [likelihood.term_derivatives(theta, tangent, rows).gradients() for rows in blocks(likelihood.n_terms)]
    return float(np.sum(np.bincount(clusters, np.concatenate(pulls)[:, 0]) ** 2))


@quiet
def wald_interval(source: Source, profile: Profile, rule: Rule, alpha: float) -> tuple[float, float]:
    """Return the fit's own Wald interval, made on the focus's axis and mapped to its values."""
    theta, reported, focus = profile.mode.theta.copy(), source.reported, profile.focus
    if reported is not None:
        theta[: len(reported.params)] = reported.params
    variance = reported_variance(source, profile, focus.gradient(theta[None])[0])
    variance *= rule.ratio if reported is None else 1
    half_width = Rule(df=np.inf if reported is None else reported.df).quantile(alpha) * np.sqrt(variance)
    lower, upper = focus.axis.value(focus.position(theta[None])[0] + np.array([-half_width, half_width]))
    return float(lower), float(upper)
