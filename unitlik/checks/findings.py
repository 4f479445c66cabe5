"""What an analysis found, and what limits trust in it, in plain sentences."""

from contextlib import suppress

import numpy as np

from unitlik.checks import method_notes
from unitlik.checks.analysis import Analysis
from unitlik.checks.between_studies import about_disagreement
from unitlik.checks.decisive import null_of, pvalue_down_to
from unitlik.checks.pair import PairAnalysis
from unitlik.checks.penalty_notes import about_penalty
from unitlik.checks.plain_words import effect_of, events_by_arm
from unitlik.checks.selection import largest, unit_names
from unitlik.checks.tolerances import NO_CONFLICT
from unitlik.errors import NoIntervalError, SearchError
from unitlik.inference.default_reference import wald_interval
from unitlik.inference.intervals import Interval
from unitlik.inference.robust import missed_the_maximum
from unitlik.inference.solver.geometry import norms
from unitlik.models.firth import firth_penalty
from unitlik.numerics.arrays import quiet
from unitlik.numerics.tolerances import INVOLVED, NEGLIGIBLE
from unitlik.wording import LEAST_PVALUE, counted, interval_text, listing, number, pvalue_text

METHOD_NAMES = {
    "estimated": "estimated likelihood",
    "profile": "profile likelihood",
    "conditional": "conditional likelihood",
    "modified": "modified profile likelihood",
    "integrated": "integrated likelihood",
}


def estimate_text(analysis: Analysis) -> str:
    if analysis.is_undetermined:
        return "not determined"
    return number(analysis.estimate, np.ptp(analysis.grid[[0, -1]]) / 20)


@quiet
def facts(analysis: Analysis, alpha: float) -> list[tuple[str, str]]:
    """Return the head of the summary."""
    units, level = analysis.units, f"{100 * (1 - alpha):g}%"
    pieces, size = analysis.pieces(alpha), counted(len(units), units.noun)
    if units.sizes.sum() != len(units) and units.noun != "study":
        size += f" of {counted(int(units.sizes.sum()), 'row')} in all"
    effect = effect_of(analysis)
    lines = [
        ("Model", analysis.source.description),
        ("Method", METHOD_NAMES[analysis.method_name]),
        ("Units", size + ", and the penalty" * analysis.is_penalised),
        ("Events", events_by_arm(analysis, effect.variable)),
        ("Focus", str(effect)),
        ("Estimate", estimate_text(analysis)),
        (
            f"{level} interval",
            f"{interval_text(pieces)}, by {analysis.reference.describe(alpha)}" if pieces else "none: see below",
        ),
        ("p-value", _test_text(analysis)),
    ]
    if effect.measure.startswith("log ") and pieces and not analysis.is_undetermined:
        ratio = f"{number(np.exp(analysis.estimate))} {interval_text(np.exp(pieces))}"
        lines.append((effect.measure.removeprefix("log ").capitalize(), ratio))
    wald = wald_interval(analysis.source, analysis.profile, analysis.model_reference, alpha)
    usable = wald[1] - wald[0] > NEGLIGIBLE * np.abs(wald).min() and (
        analysis.source.reported is not None or analysis.profile.is_regular
    )
    wald_text = interval_text([wald]) if usable else "none"
    if usable and analysis.method_name in ("conditional", "modified") and not _is_as_fitted(analysis):
        wald_text += f", the fit's own, without the {analysis.method_name} likelihood's correction"
    lines.append((f"{level} Wald interval", wald_text))
    return [line for line in lines if line[1]] + method_notes.facts(analysis, alpha)


def _is_as_fitted(analysis: Analysis) -> bool:
    """Whether the fit has made the correction itself, as REML does, or there is no fit's interval to show."""
    return analysis.source.is_reml or (analysis.source.conditioned and analysis.source.reported is None)


def _test_text(analysis: Analysis) -> str:
    null = null_of(analysis)
    if null is not None:
        with suppress(NoIntervalError, SearchError):  # the cautions say why there is no interval
            pvalue = pvalue_down_to(analysis, float(analysis.focus.axis.position(null)), LEAST_PVALUE)
            return f"{pvalue_text(pvalue).removeprefix('p ').removeprefix('= ')}, against a value of {null:g}"
    return ""


@quiet
def cautions(analysis: Analysis, alpha: float) -> list[str]:
    """Say whatever limits trust in the estimate and the interval."""
    notes = [*_about_the_peak(analysis), *_about_the_interval(analysis, alpha), *_about_the_variance(analysis)]
    notes += _about_the_fit(analysis) + about_penalty(analysis, alpha)
    notes += about_disagreement(analysis.profile.likelihood, analysis.profile.mode.theta)
    return [
        *notes,
        *analysis.reference.notes,
        *analysis.curve.notes,
        *analysis.source.notes,
        *method_notes.cautions(analysis),
    ]


def _about_the_peak(analysis: Analysis) -> list[str]:
    profile, curve, name = analysis.profile, analysis.curve, analysis.focus.label
    likelihood, notes = profile.likelihood, []
    if analysis.is_flat:
        notes.append(
            f"The likelihood is flat: every value of {name} fits equally well, so these data say nothing about it."
        )
    elif analysis.is_undetermined and not analysis.separation_refusal:
        notes.append(f"A range of values of {name} fits equally well, so only the interval means anything.")
    elif np.isinf(curve.peak) and not analysis.separation_refusal:
        cause = "separation or an empty cell" if profile.mode.flat.size else "its denominator is 0"
        notes.append(
            f"The likelihood keeps rising as {name} goes to {number(analysis.estimate)} ({cause}), "
            "so the interval is open on that side. The fit's own estimate and Wald interval mean nothing."
        )
    running = norms(likelihood.basis @ profile.mode.flat) > INVOLVED * norms(likelihood.basis)
    others = [likelihood.names[each] for each in np.flatnonzero(running) if each != analysis.focus.parameter]
    if others:
        notes.append(
            f"There is no finite estimate of {listing(others)} (separation, or no information). The curves are "
            "the limits, in which rows that are fitted perfectly add nothing."
        )
    if profile.mode.flat.size and firth_penalty(likelihood) is not None and not analysis.separation_refusal:
        notes.append('For finite estimates, pass penalty="firth" to contributions().')
    if profile.mode.on_boundary:
        notes.append(
            "The maximum is on the boundary of the valid parameters. The Wald interval does not apply there, "
            "and the pulls need not sum to 0."
        )
    other_peaks = np.array([t for t in curve.other_peaks if abs(t - curve.peak) > 0.05 * curve.step])
    for t, height in zip(other_peaks, curve.pooled(other_peaks) if len(other_peaks) else (), strict=True):
        if height > -10 and (curve.pooled(t + curve.step * np.array([-0.05, 0.05])) < height).all():
            notes.append(
                f"The curve has another mode at {number(analysis.focus.axis.value(t))}, {number(abs(height))} lower."
            )
    return notes


def _about_the_interval(analysis: Analysis, alpha: float) -> list[str]:
    try:
        interval, notes = analysis.conf_int(alpha), []
    except NoIntervalError as error:
        return [str(error)]
    if len(interval.pieces) > 1:
        notes.append("The confidence set is not one interval: the values between its pieces are rejected.")
    if "unbounded" in interval.reasons and np.isfinite(analysis.inferential.peak) and not analysis.is_flat:
        notes.append(
            f"The confidence set is unbounded: the data cannot rule out extreme values of {analysis.focus.label}."
        )
    for side, reason in zip(("lower", "upper"), interval.reasons, strict=True):
        if reason == "boundary":
            notes.append(f"The interval's {side} end is the limit of what {analysis.focus.label} can be.")
    return notes


def _about_the_variance(analysis: Analysis) -> list[str]:
    source, reference, notes = analysis.source, analysis.reference, []
    is_sandwich = source.robust is not None or source.clusters is not None
    if analysis.variance_ratio != 1:
        cause = f"{source.robust or 'sandwich'} covariance" if is_sandwich else "quasi-likelihood scale"
        notes.append(
            f"The {cause} makes the variance {analysis.variance_ratio:.3g} times the model's, "
            "so every curve is divided by that."
        )
    if reference.ratio > 1.05 and not reference.refusal:
        cause = "the sandwich's bias in a small sample (CR2)" if is_sandwich else "the fit's Pearson scale"
        notes.append(f"The interval and tests allow for {cause}, which adds {reference.ratio - 1:.0%} to the variance.")
    return notes


def _about_the_fit(analysis: Analysis) -> list[str]:
    source, profile, notes = analysis.source, analysis.profile, []
    likelihood = profile.likelihood
    if not source.converged:
        notes.append("The fit had not converged. Everything here but the Wald interval comes from the true maximum.")
    elif not source.is_reml and missed_the_maximum(source, profile):
        notes.append(
            "The fit's estimates are not at the maximum of the likelihood. "
            "Everything here but the Wald interval comes from the true maximum."
        )
    if likelihood.aliased.size and not source.conditioned:
        notes.append(
            f"The design has {counted(likelihood.aliased.shape[1], 'aliased column')}, "
            "which the curves and the degrees of freedom leave out."
        )
    return notes


def about_pair(pair: PairAnalysis, bounds: tuple[Interval, Interval]) -> list[str]:
    """Say who conflicts most with two foci, and what limits trust in the region that has these bounds."""
    units, top, notes = pair.margins[0].units, largest(pair.table["conflict"].to_numpy(), 1), []
    if (conflict := pair.table["conflict"].iloc[top[0]]) > NO_CONFLICT:
        notes.append(
            f"In most conflict: {unit_names(units.labels[top], units.noun)}. "
            f"Its surface rises {conflict:.3g} above its height at the estimate."
        )
    for name, reach in zip(pair.labels, bounds, strict=True):
        if "unbounded" in reach.reasons:
            notes.append(f"The region is unbounded: the data cannot rule out extreme values of {name}.")
    if pair.profile.profiles[0].mode.on_boundary:
        notes.append("The maximum is on the boundary of the valid parameters, so the coverage is approximate.")
    ratios = [each.ratio for each in pair.reference.margins]
    if pair.reference.stretched is not None:
        notes.append(
            f"The region and tests allow for {ratios[0]:.3g} times the model's variance of {pair.labels[0]}, and "
            f"{ratios[1]:.3g} times that of {pair.labels[1]}. The surfaces are the model's own."
        )
    elif ratios[0] != 1:
        notes.append(
            f"The region and tests allow for the fit's own variance, which for some mix of the foci is "
            f"{ratios[0]:.3g} times the model's, and for none is more. The surfaces are the model's own."
        )
    if pair.method == "estimated":
        notes.append(
            "The surfaces hold the other parameters at their estimates, so they are too narrow. "
            "The region and tests are the profile likelihood's."
        )
    return notes
