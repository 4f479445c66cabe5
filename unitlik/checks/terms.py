"""Whole terms of a model: one as a focus, and the type II test of each (Fox and Weisberg 2019)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.groups.robust import RobustFoci
from unitlik.checks.repair import on_strata_if_biased, repaired
from unitlik.errors import NoIntervalError, SearchError
from unitlik.focus.base import LinearFocus
from unitlik.focus.terms import ModelTerm, model_terms
from unitlik.inference.default_reference import profile_reference
from unitlik.inference.hypotheses import AlongEstimate, estimable_contrasts, metric, null_drop, whitened
from unitlik.inference.profile import Profile
from unitlik.inference.reference import ReferenceDistribution
from unitlik.inference.robust import RobustVariance
from unitlik.inference.rubin import imputation_profiles, pooled_reference
from unitlik.inference.solver.modes import modes_of
from unitlik.likelihood.source import Source
from unitlik.likelihood.units import Units
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.progress import counting
from unitlik.numerics.tolerances import NEGLIGIBLE

# The statistic, its two degrees of freedom, the p-value and a note.
_Test = tuple[float, int, float, float, str]


def _multiple_of_estimate(source: Source, contrasts: Array, name: str) -> LinearFocus:
    """Return the focus that is 1 at the estimates, 0 under the hypothesis, and as precise as such a focus can be."""
    contrasts = whitened(contrasts, metric(source.likelihood))
    if not len(contrasts):
        raise ValueError(f"The term {name} is not estimable: its columns are aliased with others, or constrained.")
    z = contrasts @ modes_of(source.likelihood)[0].theta
    weights = z @ contrasts / (z @ z) if z @ z > NEGLIGIBLE**2 else contrasts[0]
    return LinearFocus(f"{name}, as a multiple of its estimate", weights)


@quiet
def joint_reference(source: Source, profile: Profile, contrasts: Array) -> ReferenceDistribution:
    """Return the reference distribution of a test of several contrasts, from the profile of one mix of them."""
    if source.imputations and len(contrasts) > 1:
        return _over_imputations(source, profile, contrasts)
    single, size = profile_reference(source, profile), len(contrasts)
    reference = replace(single, numerator_df=size)
    if size == 1 or (source.robust is None and source.clusters is None) or not np.isfinite(profile.peak):
        return reference
    likelihood, theta = profile.likelihood, profile.mode.theta
    contrasts = whitened(contrasts, likelihood.basis @ profile.mode.spread)
    z, sandwich = contrasts @ theta, source.sandwich

    def ratio_to(covariance: Array) -> float:
        """The model's Wald statistic over the one that this covariance gives."""
        return float(z @ z / (z @ np.linalg.pinv(covariance, hermitian=True) @ z))

    if source.reported is not None:
        covariance = RobustVariance(source, profile).covariance(contrasts)
        change = ratio_to(covariance) / (z @ covariance @ z / (z @ z))
        reference = replace(reference, ratio=single.ratio * change, variance_ratio=single.variance_ratio * change)
    if source.clusters is None and not (sandwich is not None and sandwich.independent):
        return reference
    clusters = source.clusters if sandwich is None else sandwich.clusters
    robust = RobustFoci(likelihood, theta, [LinearFocus("", each) for each in contrasts], clusters)
    wishart = robust.df(np.eye(size)) if robust.has_variance.all() else 0.0
    if not (df := wishart - size + 1) >= 1:
        cause = "rows" if clusters is None else "clusters"
        refusal = (
            f"Too few {cause} vary this term for a robust test on {size} degrees of freedom. Fit without cov_type."
        )
        return replace(reference, ratio=single.ratio, variance_ratio=single.variance_ratio, refusal=refusal)
    # Hotelling's T², as in Pustejovsky and Tipton (2018). The F rule already allows for the residual df.
    unbiased = 1.0 if single.residual_df == np.inf else single.residual_df / single.observations
    ratio = max(ratio_to(robust.covariance) * unbiased, reference.variance_ratio) * wishart / df
    return replace(
        reference,
        ratio=ratio,
        df=min(df, single.df if source.reported is None else source.reported.df),
        origin="Hotelling",
        refusal="",
    )


def _over_imputations(source: Source, profile: Profile, contrasts: Array) -> ReferenceDistribution:
    pairs = zip(source.imputations, imputation_profiles(source, profile.focus), strict=True)
    rules = [joint_reference(each, own, contrasts) for each, own in pairs]
    foci = [LinearFocus(profile.focus.label, each) for each in whitened(contrasts, metric(profile.likelihood))]
    profiles = [(Profile(profile.likelihood, focus), imputation_profiles(source, focus)) for focus in foci]
    return pooled_reference(source, rules, profiles)


@dataclass(frozen=True)
class _TermReference:
    """The reference distribution of a term as a focus. It is worked out in the whole model."""

    own: Callable[..., Any] | None

    def __call__(self, source: Source, profile: Profile) -> ReferenceDistribution:
        along = profile.likelihood
        assert isinstance(along, AlongEstimate)
        whole = replace(source, likelihood=along.whole, own_reference=self.own)
        focus = _multiple_of_estimate(whole, along.contrasts, profile.focus.label)
        return joint_reference(whole, Profile(along.whole, focus), along.contrasts)


@quiet
def term_analysis(source: Source, term: ModelTerm, units: Units, by: Any, repair: bool) -> Analysis:
    """Return the profile analysis of a term. With `repair`, small strata are conditioned on as for a coefficient."""
    contrasts = estimable_contrasts(source.likelihood, term.places)
    analysis = Analysis(source, _multiple_of_estimate(source, contrasts, term.name), units)
    if repair and (on_strata := on_strata_if_biased(analysis, by)) is not None:
        return term_analysis(on_strata.source, term, on_strata.units, by, repair=False)
    notes = [f"The coefficients of {term.name} are held in proportion to their estimates: 0 is the model without it."]
    if inside := [each.name for each in model_terms(source) if each.contains(term)]:
        notes.append(f"The model keeps {inside[0]}, so this term's meaning depends on the coding. anova() does not.")
    along = AlongEstimate(source.likelihood, term.places)
    reference = _TermReference(source.own_reference)
    return replace(
        analysis, source=replace(source, likelihood=along, own_reference=reference, notes=(*source.notes, *notes))
    )


@quiet
def anova_table(source: Source, units: Units, rule: str | None, repair: bool) -> pd.DataFrame:
    """Test each term in the model that lacks the interactions that contain it."""
    if source.named_foci:
        raise ValueError(
            "The parameters of a cost-effectiveness fit are each arm's means, so it has no terms to test. "
            'Test a difference, as in fit.contributions("incremental_cost").test(0).'
        )
    terms = model_terms(source)
    if not terms:
        raise ValueError("The model has no terms but its intercept. Use unitlik.table for that.")
    rows, strata = {}, None

    def untested(term: ModelTerm, reason: str) -> _Test:
        return np.nan, len(estimable_contrasts(source.likelihood, term.places)), np.nan, np.nan, reason

    for term in counting(terms, "terms"):
        above = [place for each in terms if each.contains(term) for place in each.places]
        try:
            rows[term.name], tested = _type_two_test(source, units, term, above, rule, repair)
            strata = tested.likelihood if tested.conditioned else strata
        except (ValueError, SearchError) as error:
            rows[term.name] = untested(term, str(error))
    for term in terms:
        if strata is not None and not len(estimable_contrasts(strata, term.places)):
            rows[term.name] = untested(term, "Conditioning on the strata removes this term, so it has no test.")
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["statistic", "df", "df_denom", "pvalue", "note"])
    return table.rename_axis("term")


def _type_two_test(
    source: Source, units: Units, term: ModelTerm, above: list[int], rule: str | None, repair: bool
) -> tuple[_Test, Source]:
    """Return the test, and the source whose likelihood it used."""
    likelihood = source.likelihood
    without_above, without_both = (estimable_contrasts(likelihood, each) for each in (above, above + term.places))
    tested = whitened(without_both, metric(likelihood), without_above)
    analysis = Analysis(source, _multiple_of_estimate(source, tested, term.name), units)
    if len(tested) == 1 and not above:
        # One coefficient is tested as in the table, by whichever likelihood is the default for it.
        analysis = repaired(analysis, None) if repair else analysis
        reference = analysis.named_reference(rule)
        statistic, pvalue = reference.test(analysis.tested.drop_to_test(0.0))
        return (statistic, 1, reference.df, pvalue, method_note(analysis)), analysis.source
    if repair and (on_strata := on_strata_if_biased(analysis, None)) is not None:
        return _type_two_test(on_strata.source, on_strata.units, term, above, rule, repair=False)
    reference = joint_reference(source, analysis.profile, tested)
    if rule is not None:
        reference = ReferenceDistribution(ratio=reference.variance_ratio, numerator_df=len(tested))
    if reference.refusal:
        raise NoIntervalError(reference.refusal)
    statistic, pvalue = reference.test(null_drop(likelihood, without_both), null_drop(likelihood, without_above))
    return (statistic, len(tested), reference.df, pvalue, method_note(analysis)), source


def method_note(analysis: Analysis) -> str:
    method = analysis.method_name
    return "" if method == "profile" else f"By the {method} likelihood, since the profile is biased."
