"""The reference distribution of a trial's intervals: for the arms' estimated variances, and for any clusters."""

from dataclasses import replace

import numpy as np
from scipy import linalg

from unitlik.inference.default_reference import profile_reference
from unitlik.inference.profile import Profile
from unitlik.inference.reference import ReferenceDistribution
from unitlik.inference.shares import Share, combined_reference
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.source import Source
from unitlik.models.trials.likelihood import TrialLikelihood
from unitlik.models.trials.pearson import excessive_scales
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import NEGLIGIBLE, TINY

# Where the Wald interval of a mean cost reaches this multiple of it, the profile reaches hundreds, or has no end.
_WIDEST_FACTOR = 20


def trial_reference(source: Source, profile: Profile) -> ReferenceDistribution:
    if source.sandwich is None:
        return _with_pearson_scales(_for_variances(profile), profile)
    # No variance rests on less than one arm. A smaller size comes from a curved ridge, as beside one huge cost.
    size = max(_effective_size(profile), float(_arm_sizes(profile).min()))
    reference = profile_reference(replace(source, own_reference=None), profile)
    refusal = reference.refusal or _skewed_cost_refusal(profile, reference)
    return replace(reference, observations=size, residual_df=size, refusal=refusal)


def _skewed_cost_refusal(profile: Profile, reference: ReferenceDistribution) -> str:
    """Return why there is no interval, if the data say so little that a log link lets a mean cost run away."""
    likelihood = profile.likelihood
    assert isinstance(likelihood, TrialLikelihood)
    trial, spread = likelihood.trial, likelihood.basis @ profile.mode.finite_spread
    errors = np.sqrt(reference.ratio) * reference.quantile(0.05)
    for arm in () if trial.cost_family.is_normal else trial.compared:
        places = likelihood.places[arm].cost
        if np.isin(places[:1], profile.focus.uses).any() and (
            errors * norms(trial.cost.designs[arm].mean(axis=0) @ spread[places]) > np.log(_WIDEST_FACTOR)
        ):
            return (
                f"The {trial.cost_family.name} model cannot place the mean cost of arm {trial.arms[arm]!r} to within a "
                f"factor of {_WIDEST_FACTOR}, as when one cost is huge or clusters are very few. So it gives no "
                "limits. Use cost_family='normal', whose means need no such model."
            )
    return ""


def _arm_sizes(profile: Profile) -> Array:
    """Return how many patients inform the variances of each arm that the focus compares."""
    likelihood = profile.likelihood
    assert isinstance(likelihood, TrialLikelihood)
    trial, arms = likelihood.trial, likelihood.trial.compared
    if trial.treated is None:
        own = [[block[0] for block in likelihood.places[arm] if len(block)] for arm in arms]
        arms = [arm for arm in arms if np.isin(own[arm], profile.focus.uses).any()] or arms
    return np.where(trial.two_part, np.minimum(likelihood.sizes, likelihood.cost_sizes), likelihood.sizes)[arms]


def _for_variances(profile: Profile) -> ReferenceDistribution:
    """All the foci of a comparison share this one, so that without Pearson's scales the ICER needs no other."""
    likelihood, sizes = profile.likelihood, _arm_sizes(profile)
    assert isinstance(likelihood, TrialLikelihood)
    covariates = max(len(likelihood.trial.cost.covariates), len(likelihood.trial.effect.covariates))
    left = np.maximum(sizes - 1 - covariates * sizes / likelihood.sizes.sum(), 1)
    return combined_reference(
        [Share(1 / size, ReferenceDistribution(size, df, df)) for size, df in zip(sizes, left, strict=True)]
    )


def _with_pearson_scales(reference: ReferenceDistribution, profile: Profile) -> ReferenceDistribution:
    """Allow for costs that vary more than their gamma model says, as far as the focus depends on them."""
    likelihood, mode = profile.likelihood, profile.mode
    assert isinstance(likelihood, TrialLikelihood)
    if not (scales := excessive_scales(likelihood.trial, mode.theta)):
        return reference
    tangent = np.nan_to_num(np.dot(*_whitened_gradient(profile)))
    shares = np.array([tangent[each.places] @ each.information @ tangent[each.places] for each in scales])
    excesses, dfs = np.array([(each.excess, each.df) for each in scales]).T
    ratio = 1 + shares @ (excesses - 1)
    df = 1 / max(1 / reference.df, np.sum((shares * excesses / ratio) ** 2 / dfs))
    reference = replace(reference, ratio=float(reference.ratio * ratio), df=float(df))
    return replace(reference, refusal=_skewed_cost_refusal(profile, reference))


def _whitened_gradient(profile: Profile) -> tuple[Array, Array]:
    """Return directions that whiten the finite estimates, and the unit vector in them along which the focus rises."""
    mode = profile.mode
    spread = profile.likelihood.basis @ mode.finite_spread
    towards = profile.focus.gradient(mode.theta[None])[0] @ spread
    return spread, towards / norms(towards)


def _effective_size(profile: Profile) -> float:
    """Return the size of the one normal sample whose free variance would flatten its profile as much as this one is.

    Few clusters put an interval's ends many of the model's standard errors out, where that matters. With v the
    variance of the focus as a function of the dispersions, the size is 2 / var(log v).
    """
    likelihood, mode, (spread, towards) = profile.likelihood, profile.mode, _whitened_gradient(profile)
    free = spread[
        [k for k, each in enumerate(likelihood.parameters) if each.is_scale or k in likelihood.structure.dispersions]
    ]
    if not (len(free) and np.isfinite(towards).all()):
        return np.inf
    free = linalg.orth(free.T / np.maximum(norms(free), TINY), NEGLIGIBLE)
    free -= np.outer(towards, towards @ free)
    either_side = mode.theta + np.outer([1, -1], spread @ towards)
    rates = likelihood.derivatives(either_side, spread @ free, 1).gradient.sum(axis=0)
    return float(2 / (rates @ rates)) if rates @ rates > NEGLIGIBLE else np.inf
