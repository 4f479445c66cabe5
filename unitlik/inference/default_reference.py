"""The default reference distribution, under which an interval holds its level in a small sample.

It allows for estimated variances, and for the robust covariance or quasi-likelihood scale of the user's fit.
"""

from dataclasses import replace

import numpy as np

from unitlik.focus.base import LinearFocus
from unitlik.inference.profile import Profile
from unitlik.inference.reference import ReferenceDistribution
from unitlik.inference.robust import RobustVariance, pearson_excess, reported_variance, whitening_basis
from unitlik.inference.satterthwaite import ClusterVariances, components_reference
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import HasBartlettFactor, HasRiskSets
from unitlik.likelihood.penalty_unit import data_part
from unitlik.likelihood.source import Source
from unitlik.numerics.arrays import Array, blocks, quiet

# A clustered variance is refused if one cluster's own parameters hold more of it than this.
_MOST_UNCHECKED = 0.34
# A printed variance this many times the likelihood's comes from a singular Hessian.
_SINGULAR_RATIO = 3.0
# A sandwich below this share of the bias-reduced variance is 0 but for rounding.
_NO_VARIANCE = 1e-6
# A weaker link than this between an infinite estimate and the finite ones is none.
_UNLINKED = 1e-3
# With a smaller Bartlett factor, the plain χ² interval covers about 94% or more.
_LEAST_FACTOR = 1.1


@quiet
def profile_reference(source: Source, profile: Profile) -> ReferenceDistribution:
    """Return the default reference for the model's own profile."""
    if source.own_reference is not None:
        return source.own_reference(source, profile)
    reference = _model_reference(source, profile)
    if source.robust is None and source.clusters is None:
        return _with_bartlett(_with_scale(reference, source, profile), profile)
    if source.reported and (profile.focus.uses >= len(source.reported.params)).all():
        return reference  # the covariance says nothing of a dispersion
    if not 0 < profile.standard_error < np.inf or (profile.mode.flat.size and profile.peak != profile.anchor):
        return _under_separation(_with_scale(reference, source, profile), source, profile)
    if source.clusters is not None:
        ratio = _sandwich_ratio(profile, source.clusters)
        df = min(reference.df, len(np.unique(source.clusters)) - 1.0)
        return replace(reference, df=df, ratio=ratio, variance_ratio=ratio)
    return _with_sandwich(reference, source, profile)


def residual_df(source: Source) -> float:
    """Return the observations less the coefficients, those that the user absorbed included."""
    likelihood = source.likelihood
    coefficients = likelihood.basis.shape[1] - len(likelihood.structure.variance_parameters)
    return max(float(likelihood.counts.sum()) - coefficients - source.absorbed, 1.0)


def concerns_variances(profile: Profile) -> bool:
    """Return whether the focus is made of variances alone."""
    return set(profile.focus.uses.tolist()) <= set(profile.likelihood.structure.variance_parameters)


def _model_reference(source: Source, profile: Profile) -> ReferenceDistribution:
    """Allow for the variances that the likelihood estimates."""
    likelihood = profile.likelihood
    if concerns_variances(profile) and source.absorbed:
        raise ValueError(
            f"The fit's degrees of freedom were set by hand, so its likelihood misstates {profile.focus.label}. "
            "Fit with the absorbed effects in the formula."
        )
    if likelihood.structure.dispersion is None:
        if concerns_variances(profile):
            return _variance_reference(likelihood, profile)
        if not likelihood.structure.variance_parameters:
            return ReferenceDistribution()
        if (reference := components_reference(profile)) is not None:
            return replace(reference, floor=max(reference.floor, _reported_floor(source, profile)))
        if likelihood.structure.dispersions:
            return ReferenceDistribution()
    df = residual_df(source)
    return ReferenceDistribution(float(likelihood.counts.sum()), df, df)


def _variance_reference(likelihood: Likelihood, profile: Profile) -> ReferenceDistribution:
    """Treat a variance between groups as the variance of one normal sample, with an observation for each group."""
    residual = all(likelihood.parameters[each].is_scale for each in profile.focus.uses)
    if residual or not np.isin(profile.focus.uses, likelihood.structure.dispersions).any():
        return ReferenceDistribution()
    size, coefficients = likelihood.n_terms, likelihood.basis.shape[1] - len(likelihood.structure.variance_parameters)
    # Some of the coefficients may be estimated within groups, so they take at most half of the groups.
    df = float(max(size - coefficients, size / 2))
    return ReferenceDistribution(float(size), df, df)


def _reported_floor(source: Source, profile: Profile) -> float:
    """Return the ratio at which the χ² reference gives an interval as wide as the fit's own, which may be REML's."""
    if source.reported is None or not source.converged or not isinstance(profile.focus, LinearFocus):
        return 1.0
    variance = reported_variance(source, profile, profile.focus.gradient(profile.peak_theta[None])[0])
    z = ReferenceDistribution().quantile(0.05)
    if not 0 < variance < _SINGULAR_RATIO * profile.step**2:
        return 1.0
    drops = -profile.pooled(profile.peak + z * np.sqrt(variance) * np.array([-1, 1]))
    return float(min(2 * drops.mean() / z**2, _SINGULAR_RATIO))


def _with_scale(reference: ReferenceDistribution, source: Source, profile: Profile) -> ReferenceDistribution:
    """Allow for a quasi-likelihood's scale, and for a Pearson scale above the likelihood's."""
    df = min(reference.df, residual_df(source)) if source.scale_is_estimated else reference.df
    return replace(
        reference, df=df, ratio=source.quasi_scale * pearson_excess(profile), variance_ratio=source.quasi_scale
    )


def _with_bartlett(reference: ReferenceDistribution, profile: Profile) -> ReferenceDistribution:
    """Divide the likelihood ratio by its mean in a small sample, if the model knows that (Bartlett 1937)."""
    likelihood = profile.likelihood
    if not (isinstance(likelihood, HasBartlettFactor) and np.isfinite(profile.peak)):
        return reference
    factor = likelihood.bartlett_factor(profile.focus.uses)
    return (
        reference if factor < _LEAST_FACTOR else replace(reference, ratio=reference.ratio * factor, origin="Bartlett")
    )


def _with_sandwich(reference: ReferenceDistribution, source: Source, profile: Profile) -> ReferenceDistribution:
    """Take the larger of the fit's robust variance and the bias-reduced one, with the fewer degrees of freedom."""
    assert source.reported is not None
    gradient = profile.focus.gradient(profile.peak_theta[None])[0]
    # The F reference already allows for the residual degrees of freedom, so a ratio must not do so again.
    unbiased = 1.0 if reference.residual_df == np.inf else reference.residual_df / reference.observations
    own = float(RobustVariance(source, profile).ratio(gradient))
    reported = own * (1.0 if profile.likelihood.structure.dispersion is None else unbiased)
    reference = replace(
        reference, df=min(reference.df, source.reported.df), ratio=own * unbiased, variance_ratio=reported
    )
    if source.sandwich is not None:
        likelihood = profile.likelihood
        # One outlier has nearly all the observed information on a scale, which would pass for a leverage of 1.
        scales = [each for each in likelihood.structure.dispersions if likelihood.parameters[each].is_scale]
        basis = whitening_basis(profile, [] if concerns_variances(profile) else scales)
        tangent = gradient @ basis
        share = min(tangent @ tangent / profile.standard_error**2, 1.0)
        reference = _bias_reduced(reference, source, profile, basis, tangent, unbiased * share, unbiased * (1 - share))
    if not 0 < reference.ratio < np.inf:
        raise ValueError(
            f"The fit's {source.robust} covariance gives {profile.focus.label} no positive variance, so there "
            "is no interval to scale. Fit with more clusters, or with another cov_type."
        )
    # A sandwich is 0 but for rounding along a cluster's own parameters, and curves cannot be divided by that.
    return (
        reference
        if reference.variance_ratio > _NO_VARIANCE * reference.ratio
        else replace(reference, variance_ratio=reference.ratio)
    )


def _bias_reduced(
    reference: ReferenceDistribution,
    source: Source,
    profile: Profile,
    basis: Array,
    tangent: Array,
    factor: float,
    rest: float,
) -> ReferenceDistribution:
    """Raise the reference's ratio to `factor` × CR2 + `rest`, and lower its degrees of freedom to those of CR2."""
    sandwich, name = source.sandwich, profile.focus.label
    assert sandwich is not None
    if not (sandwich.independent and tangent.any()):
        return replace(reference, df=min(reference.df, sandwich.degrees_of_freedom(profile.likelihood.n_terms)))
    variances = sandwich.last_variances
    if not (variances and variances.likelihood is profile.likelihood and np.array_equal(variances.basis, basis)):
        variances = ClusterVariances(profile.likelihood, profile.mode.theta, basis, sandwich.clusters)
        vars(sandwich)["last_variances"] = variances
    found = variances.of(tangent)
    if isinstance(data_part(profile.likelihood), HasRiskSets):
        # The baseline hazard takes a share of each cluster's residual, as an intercept does, but is no parameter here.
        found = found._replace(ratio=found.ratio * (1 + 1 / found.df), df=max(found.df - 1, 1))
    reference = replace(reference, ratio=float(np.fmax(reference.ratio, factor * found.ratio + rest)))
    if found.df < reference.df:
        reference = replace(reference, df=found.df, origin="Satterthwaite")
    if sandwich.clusters is not None and found.largest_unchecked > _MOST_UNCHECKED:
        refusal = (
            f"The estimate of {name} rests on a single cluster, as when only one is exposed or each has its own "
            "dummy, so the clustered covariance cannot measure its variance. Use MixedLM or unitlik.glmm, or fit "
            "without cov_type for an answer about these clusters alone."
        )
        return replace(reference, refusal=refusal)
    return reference


def _under_separation(reference: ReferenceDistribution, source: Source, profile: Profile) -> ReferenceDistribution:
    """An infinite estimate has no sandwich. Take the design effect of the finite estimates that move with it.

    Dividing a likelihood ratio by a design effect is Rao and Scott's (1984) correction.
    """
    likelihood, theta, basis = profile.likelihood, profile.mode.theta, whitening_basis(profile)
    reference = replace(reference, ratio=max(reference.ratio, 1.0), variance_ratio=max(reference.variance_ratio, 1.0))
    clustered = source.clusters is not None or (source.sandwich is not None and source.sandwich.clusters is not None)
    ends = profile.path(np.clip(profile.anchor + profile.step * np.array([-0.5, 0.5]), *profile.focus.limits))
    tangent = np.zeros(0)
    if source.sandwich is not None and basis.size and np.isfinite(ends).all():
        tangent = -likelihood.derivatives(theta[None], np.c_[ends[1] - ends[0], basis], 2).hessian[0, 0, 1:]
    if np.linalg.norm(tangent) > _UNLINKED:
        reference = _bias_reduced(reference, source, profile, basis, tangent, 1.0, 0.0)
        note = "An infinite estimate has no robust variance, so that of the finite estimates beside it stands in."
        return replace(reference, variance_ratio=reference.ratio, notes=(note,))
    refusal = (
        f"The estimate of {profile.focus.label} is not finite, and no residuals are left to show how the clusters "
        "differ. Compare the clusters' totals, or fit without cov_type if the rows are independent."
    )
    return replace(reference, refusal=refusal * (clustered and not profile.is_flat))


def _sandwich_ratio(profile: Profile, clusters: Array) -> float:
    likelihood, theta = profile.likelihood, profile.peak_theta
    spread = likelihood.basis @ profile.mode.spread
    tangent = spread @ (profile.focus.gradient(theta[None]) @ spread).T / profile.standard_error
    pulls = [likelihood.term_derivatives(theta, tangent, rows).gradients() for rows in blocks(likelihood.n_terms)]
    return float(np.sum(np.bincount(clusters, np.concatenate(pulls)[:, 0]) ** 2))


@quiet
def wald_interval(
    source: Source, profile: Profile, reference: ReferenceDistribution, alpha: float
) -> tuple[float, float]:
    """Return the fit's own Wald interval, made on the focus's axis and mapped to its values."""
    theta, reported, focus = profile.mode.theta.copy(), source.reported, profile.focus
    if reported is not None:
        theta[: len(reported.params)] = reported.params
    variance = reported_variance(source, profile, focus.gradient(theta[None])[0])
    variance *= reference.variance_ratio if reported is None else 1
    df = np.inf if reported is None else reference.df if np.isnan(reported.df) else reported.df
    quantile = ReferenceDistribution(df=df).quantile(alpha)
    half_width = quantile * np.sqrt(variance)
    lower, upper = focus.axis.value(focus.position(theta[None])[0] + np.array([-half_width, half_width]))
    return float(lower), float(upper)
