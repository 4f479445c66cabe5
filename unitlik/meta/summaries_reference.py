"""The reference distribution for a common effect of reported summaries, whose spreads are estimated."""

from dataclasses import replace

import numpy as np

from unitlik.inference.profile import Profile
from unitlik.inference.reference import ReferenceDistribution
from unitlik.inference.shares import Share, combined_reference
from unitlik.likelihood.source import Source
from unitlik.likelihood.wrappers import Penalised
from unitlik.models.studies.pooled import MetaAnalysis
from unitlik.models.summaries.studies import Summaries
from unitlik.numerics.arrays import quiet


@quiet
def study_shares(studies: Summaries) -> list[Share]:
    """Return the variance of each study's own estimate, with its reference distribution.

    That is Student's t, or close to Welch's (1947) for arms with a spread each.
    A report counts as the size of the normal sample that would say as much about its spread.
    """
    by_study = studies.alone.variances, studies.alone.sizes, studies.arms.own_spread[studies.first_arm]
    return [
        Share(variance.sum(), combined_reference([*map(Share, variance, map(_student, size))]))
        if separate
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
