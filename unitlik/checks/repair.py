"""The default method: the profile, unless too little replication biases it."""

from dataclasses import replace
from typing import Any

from unitlik.checks.analysis import Analysis
from unitlik.checks.method_notes import interval_allows, repair_note
from unitlik.checks.replication import distortion, is_poorly_replicated, rough_distortion
from unitlik.checks.selection import default_units
from unitlik.errors import SearchError
from unitlik.focus.resolve import check_estimable
from unitlik.inference.default_reference import concerns_variances
from unitlik.inference.modified import is_reliable
from unitlik.likelihood.source import Source
from unitlik.models.strata import conditional_source
from unitlik.numerics.arrays import quiet

# With this many strata conditioning loses little information, so it is chosen at half the usual distortion.
_MANY_STRATA = 10


@quiet
def repaired(analysis: Analysis, by: Any) -> Analysis:
    """Return the conditional or modified analysis where the profile is biased, and otherwise the one given."""
    source, profile = analysis.source, analysis.profile
    if source.is_reml and concerns_variances(profile):
        return _modified(analysis, "The fit used REML, so its variances take the restricted likelihood.")
    # A model with its own modification has its own choice of conditioning too, which the user has made.
    if source.own_curve is not None or not is_poorly_replicated(source.likelihood):
        return analysis
    if not concerns_variances(profile) and source.likelihood.structure.variance_parameters:
        return analysis  # the F distribution allows for what the coefficients take from the variances
    rough = rough_distortion(profile)
    strata = _strata(analysis) if rough is None or rough.exceeds(0.5) else None
    if strata is not None:
        many = strata.likelihood.n_terms >= _MANY_STRATA
        if many if rough is None else rough.exceeds(0.5 if many else 1.0):
            return _on_strata(analysis, strata, by, repair_note(analysis, None, "conditional"))
    if rough is None or not rough.exceeds(0.7) or interval_allows(analysis, rough) or not is_reliable(profile):
        return analysis
    found = distortion(source, profile)
    return analysis if found is None else _modified(analysis, repair_note(analysis, found, "modified"))


def conditional(analysis: Analysis, by: Any) -> Analysis:
    strata = _strata(analysis)
    if strata is None:
        raise ValueError(
            'method="conditional" needs a logistic regression of whole counts, with a factor for the strata, a focus '
            'that does not involve it, and any clusters made of whole strata. Use method="modified".'
        )
    return _on_strata(analysis, strata, by)


def _strata(analysis: Analysis) -> Source | None:
    strata = conditional_source(analysis.source, analysis.focus.uses)
    try:
        if strata is not None:
            check_estimable(analysis.focus, strata.likelihood)
    except ValueError:
        return None
    return strata


def _on_strata(analysis: Analysis, strata: Source, by: Any, *notes: str) -> Analysis:
    if by is not None:
        default_units(analysis.source, by)  # any other fault in `by` gets its own message
    try:
        units = default_units(strata, by)
    except ValueError as error:
        raise ValueError(
            "With so few rows to a stratum the profile likelihood is biased, and the conditional likelihood that "
            'repairs it has one curve for each stratum, which by= splits. Leave by out, or pass method="modified".'
        ) from error
    source = replace(strata, notes=(*strata.notes, *notes), conditioned=True)
    return replace(analysis, source=source, units=units)


def _modified(analysis: Analysis, note: str) -> Analysis:
    source = replace(analysis.source, notes=(*analysis.source.notes, note))
    modified = analysis.with_source(source).with_method("modified", analysis.options)
    try:
        modified.curve  # noqa: B018 - it is computed here to see that it exists
    except (ValueError, SearchError):
        return analysis
    return modified
