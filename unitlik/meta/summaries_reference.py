"""The reference distribution for a common effect of reported summaries, whose spreads are estimated."""

from dataclasses import replace

import numpy as np

from unitlik.inference.profile import Profile
from unitlik.inference.reference import ReferenceDistribution
from unitlik.inference.shares import Share, combined_reference
from unitlik.likelihood.source import Source
from unitlik.likelihood.wrappers import Penalised
from unitlik.models.studies.alone import own_peaks
from unitlik.models.studies.pooled import MetaAnalysis
from unitlik.models.summaries.studies import Summaries
from unitlik.numerics.arrays import quiet
from unitlik.numerics.tolerances import HUGE


@quiet
def study_shares(studies: Summaries) -> list[Share]:
    """Return the variance of each study's own estimate, with its reference distribution.

    That is Student's t, or close to Welch's (1947) for arms with a spread each.
    A report counts as the size of the normal sample that would say as much about its spread.
    """
    peaks, arms = own_peaks(studies), studies.arms
    own = studies.common(peaks, np.arange(len(studies)))[1]
    arm, centre, s = studies.arm_centres(peaks, own)
    m, apart = studies.location(centre, s, arm).value, arms.own_spread[arm]
    (curvature, cross), (_, spread_curvature) = studies.arm_jet(centre, s, arm).hessian
    variances = -1 / np.where(apart, curvature - cross**2 / spread_curvature, curvature)
    widening = np.array([arms.arms[each].family.widening(*at) for each, *at in zip(arm, m, s, strict=True)])
    sizes = np.where(arms.has_spread[arm], -arms.jet(m, s, arm).hessian[1, 1] / (2 * widening**2), np.inf)
    # An arm whose peak is at infinity has no curvature, and next to no weight.
    variances = np.where((variances > 0) & (variances < HUGE), variances, HUGE)
    by_study = (each.reshape(len(studies), -1) for each in (variances, sizes, apart))
    return [
        Share(variance.sum(), combined_reference([*map(Share, variance, map(_student, size))]))
        if separate[0]
        else Share(variance.sum(), _student(size.sum(), len(size)))
        for variance, size, separate in zip(*by_study, strict=True)
    ]


def _student(observations: float, centres: int = 1) -> ReferenceDistribution:
    if not observations < 1e12:
        return ReferenceDistribution()
    df = max(observations - centres, 1.0)
    return ReferenceDistribution(df + centres, df, df)


@quiet
def common_effect_reference(source: Source, profile: Profile) -> ReferenceDistribution:
    """Combine the studies' reference distributions, and allow for the noise in their weights (Meier 1953).

    Among many studies, one with df degrees of freedom has a score whose variance is df / (df - 1) times what
    its own distribution allows. A study that alone fixes its fitted effect, at a leverage of 1, needs no allowance.
    """
    likelihood = profile.likelihood
    pooled = likelihood.whole if isinstance(likelihood, Penalised) else likelihood
    assert isinstance(pooled, MetaAnalysis) and isinstance(pooled.studies, Summaries)
    variances, references = zip(*study_shares(pooled.studies), strict=True)
    whitened = pooled.design @ pooled.basis / np.sqrt(variances)[:, None]
    solver = np.linalg.pinv(whitened)
    leverages = np.einsum("sq,qs->s", whitened, solver).clip(0, 1)
    weights = (profile.focus.gradient(profile.peak_theta[None])[0] @ pooled.basis @ solver) ** 2
    weights = weights if 0 < weights.sum() < np.inf else leverages
    return combined_reference(
        [
            Share(weight, replace(own, residual_df=own.residual_df / (1 + (1 - leverage) / max(own.df - 1, 0.5))))
            for weight, leverage, own in zip(weights, leverages, references, strict=True)
        ]
    )
