"""Rubin's (1987) rules for multiple imputations, with Barnard and Rubin's (1999) degrees of freedom.

With m imputations, a mean variance U within them and a variance B between their estimates, the total variance is
T = U + (1 + 1/m) B. The mean likelihood knows only U, so its curves are divided by T over its own variance.
"""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from unitlik.focus.base import Focus
from unitlik.focus.imputations import foci_of
from unitlik.focus.resolve import check_estimable
from unitlik.inference.default_reference import profile_reference, residual_df
from unitlik.inference.intervals import level_set
from unitlik.inference.profile import Profile
from unitlik.inference.reference import ReferenceDistribution
from unitlik.inference.solver.modes import modes_of
from unitlik.likelihood.source import Reported, Source
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import NEGLIGIBLE

# Estimates and standard errors describe the imputations while each error is within this factor of the pooled one.
_ALIKE = 2.0


@quiet
def own_estimates(source: Source) -> tuple[Array, Array]:
    """Return all the estimates of one imputation and their covariance: its fit's, or else its likelihood's."""
    mode = modes_of(source.likelihood)[0]
    spread = source.likelihood.basis @ mode.spread
    theta, covariance = mode.theta.copy(), spread @ spread.T
    if source.reported is not None:
        size = len(source.reported.params)
        covariance[:size], covariance[:, :size] = 0, 0
        theta[:size], covariance[:size, :size] = source.reported.params, source.reported.covariance
    return theta, covariance


@quiet
def pooled_estimates(imputations: Sequence[Source]) -> Reported:
    """Return the mean estimates and their total covariance. Each focus has degrees of freedom of its own."""
    estimates, covariances = map(np.array, zip(*map(own_estimates, imputations), strict=True))
    between = (1 + 1 / len(imputations)) * np.atleast_2d(np.cov(estimates.T))
    return Reported(estimates.mean(axis=0), covariances.mean(axis=0) + between, np.nan)


@quiet
def barnard_rubin_df(share: float, between_df: float, complete_df: float) -> float:
    """Return the degrees of freedom when `share` of the total variance lies between the imputations."""
    observed = (1 - 2 / (complete_df + 3)) * complete_df * (1 - share)
    return float(np.divide(1, share**2 / between_df + np.divide(1, observed)))


def imputation_profiles(source: Source, focus: Focus) -> list[Profile]:
    """Return the profile of a focus in each imputed data set."""
    pairs = list(zip(source.imputations, foci_of(focus, len(source.imputations)), strict=True))
    for each, own in pairs:
        check_estimable(own, each.likelihood)
    return [Profile(each.likelihood, own) for each, own in pairs]


def rubin_reference(source: Source, profile: Profile) -> ReferenceDistribution:
    """Return the rule for the profile of the mean likelihood. Each imputation's own rule gives its U."""
    profiles = imputation_profiles(source, profile.focus)
    return pooled_reference(source, list(map(profile_reference, source.imputations, profiles)), [(profile, profiles)])


@quiet
def pooled_reference(
    source: Source, rules: Sequence[ReferenceDistribution], foci: Sequence[tuple[Profile, Sequence[Profile]]]
) -> ReferenceDistribution:
    """Pool the imputations' rules for a test of some uncorrelated foci, each with its pooled and separate profiles.

    Several foci share their mean U and B (Li, Raghunathan and Rubin 1991), since few imputations give no stable matrix.
    """
    imputations, count = source.imputations, len(source.imputations)
    unbiased = np.array([rule.observations / rule.residual_df if rule.residual_df < np.inf else 1.0 for rule in rules])
    claimed = unbiased * [rule.ratio for rule in rules]
    within, between = np.mean([_variances(pooled, each, claimed) for pooled, each in foci], axis=0)
    total = within + (1 + 1 / count) * between
    share, inflation = float(1 - within / total), total / claimed.mean()

    complete_df = float(stats.hmean([rule.df for rule in rules]))
    if complete_df == np.inf and source.unit_noun == "row":
        complete_df = residual_df(imputations[0])
    df = barnard_rubin_df(share, len(foci) * (count - 1), complete_df)
    observations = float(stats.hmean([rule.observations for rule in rules]))
    ratio = float(total / unbiased.mean())
    return ReferenceDistribution(
        observations=observations,
        residual_df=observations / unbiased.mean(),
        df=df,
        ratio=ratio,
        notes=(*dict.fromkeys(note for rule in rules for note in rule.notes), _note(share, count)),
        variance_ratio=ratio * float(np.mean([rule.variance_ratio / rule.ratio for rule in rules])),
        truncation=float(np.mean([rule.truncation for rule in rules])),
        floor=float(inflation * np.mean([rule.floor for rule in rules])),
        numerator_df=len(foci),
        origin="Barnard-Rubin",
        refusal=next((rule.refusal for rule in rules if rule.refusal), ""),
    )


def _variances(pooled: Profile, profiles: Sequence[Profile], claimed: Array) -> tuple[float, float]:
    """Return U and B over the mean likelihood's variance. Each imputation claims a multiple of its likelihood's."""
    peaks = np.array([each.peak for each in profiles])
    errors = np.array([each.standard_error for each in profiles]) / pooled.standard_error
    alike = np.isfinite(peaks).all() and (np.abs(np.log(errors)) < np.log(_ALIKE)).all()
    if alike and not pooled.focus.may_branch:
        return float(np.mean(claimed * errors**2)), float(peaks.var(ddof=1) / pooled.standard_error**2)
    return float(claimed.mean()), float(_signed_roots(pooled, profiles).var(ddof=1))


def _signed_roots(pooled: Profile, profiles: Sequence[Profile]) -> Array:
    """Return how many standard errors each imputation lies from the pooled estimate, by its likelihood ratio.

    Unlike a Wald statistic, this still means something for an infinite estimate, and for a ratio near its pole.
    """
    at = pooled.peak
    if np.isinf(at):
        at = next((end.position for ends in level_set(pooled, 2.0) for end in ends if end.reason == "crossed"), 0.0)
    t = np.array([at])
    sides = [each.focus.level(each.peak_theta[None], t).residual[0] for each in profiles]
    roots = np.sign(sides) * np.sqrt(np.maximum([-2 * each.pooled(t)[0] for each in profiles], 0))
    if not np.isfinite(roots).all():
        raise ValueError(
            f"The pooled estimate of {pooled.focus.label} is impossible in some imputed data set, so the variance "
            "between imputations is not finite. Look at each imputation's own fit."
        )
    return roots


def _note(share: float, count: int) -> str:
    if share < NEGLIGIBLE:
        return "The imputations all give the same estimate, so they add nothing to the variance."
    note = f"Of the total variance, {share:.0%} lies between the {count} imputations."
    # As many imputations as that percentage (Bodner 2008; White, Royston and Wood 2011).
    enough = 5 * int(np.ceil(20 * share))
    return note + f" About {enough} would make the interval steadier." * (count < 0.7 * enough)
