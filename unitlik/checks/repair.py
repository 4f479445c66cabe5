"""The default method: the profile, unless too little replication biases it."""

from dataclasses import replace
from typing import Any

from unitlik.checks.analysis import Analysis
from unitlik.checks.method_notes import interval_allows, plot_warning, repair_note
from unitlik.checks.replication import Distortion, distortion, may_be_distorted, rough_distortion
from unitlik.checks.selection import default_units
from unitlik.errors import SearchError
from unitlik.focus.resolve import check_estimable
from unitlik.inference.default_reference import concerns_variances
from unitlik.inference.modified import is_reliable
from unitlik.likelihood.source import Source
from unitlik.models.strata import conditional_source
from unitlik.numerics.arrays import quiet

# With this many strata of this few rows the bias is certain, so conditioning is chosen at half the usual distortion.
_MANY_STRATA, _SMALL_STRATUM = 10, 12


@quiet
def repaired(analysis: Analysis, by: Any) -> Analysis:
    """Return the conditional or modified analysis where the profile is biased, and otherwise the one given."""
    source, profile = analysis.source, analysis.profile
    if source.is_reml and concerns_variances(profile):
        return _modified(analysis, "The fit used REML, so its variances take the restricted likelihood.")
    if not _is_suspect(analysis):
        return analysis
    rough = rough_distortion(profile)
    if (on_strata := _conditioned(analysis, rough, by)) is not None:
        return on_strata
    if rough is None or not rough.exceeds(0.7) or interval_allows(analysis, rough) or not is_reliable(profile):
        return analysis
    found = distortion(source, profile)
    return analysis if found is None else _modified(analysis, repair_note(analysis, found, "modified"))


@quiet
def unrepaired_warning(analysis: Analysis) -> str:
    """Return what the plot says of a biased profile that `repaired` left, as its modification is too rough."""
    is_left = analysis.method == "profile" and _is_suspect(analysis) and not is_reliable(analysis.profile)
    return plot_warning(analysis) if is_left else ""


@quiet
def on_strata_if_biased(analysis: Analysis, by: Any) -> Analysis | None:
    """Return the conditional analysis, if that is the default."""
    return _conditioned(analysis, rough_distortion(analysis.profile), by) if _is_suspect(analysis) else None


def _is_suspect(analysis: Analysis) -> bool:
    source, profile = analysis.source, analysis.profile
    if source.own_curve is not None:
        return False  # such a model has its own option for conditioning, which the user has already chosen
    if not concerns_variances(profile) and source.likelihood.structure.variance_parameters:
        return False  # the F distribution allows for what the coefficients take from the variances
    return bool(may_be_distorted([profile])[0])


def _conditioned(analysis: Analysis, rough: Distortion | None, by: Any) -> Analysis | None:
    strata = _strata(analysis) if rough is None or rough.exceeds(0.5) else None
    if strata is None:
        return None
    size = strata.likelihood.counts.mean()
    many = strata.likelihood.n_terms >= _MANY_STRATA and (size <= _SMALL_STRATUM or rough is None)
    if not (many if rough is None else rough.exceeds(0.5 if many else 1.0)):
        return None
    return _on_strata(analysis, strata, by, repair_note(analysis, None, "conditional"))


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
