"""What the summary and the plot say about priors, and about a profile that misleads."""

import numpy as np

from unitlik.checks.analysis import Analysis
from unitlik.checks.replication import SHIFT, WIDTH, Distortion, has_binary_strata
from unitlik.inference.bayes.bayesian import CurveWithPrior
from unitlik.likelihood.capabilities import traits_of
from unitlik.numerics.arrays import quiet
from unitlik.wording import counted, interval_text, number, pvalue_text

_CONDITIONAL = 'method="conditional"'


@quiet
def largest_error(analysis: Analysis, curve: CurveWithPrior) -> float:
    """Return the largest numerical error of the pooled curve, where it is within the 95% interval or near it."""
    t = np.r_[np.linspace(*analysis.span, 25), curve.anchor]
    return float(np.nanmax(curve.error(t[curve.pooled(t) > -3]), initial=0))


def facts(analysis: Analysis, alpha: float) -> list[tuple[str, str]]:
    """Return the lines that a prior adds to the summary's head."""
    curve = analysis.curve
    if not isinstance(curve, CurveWithPrior):
        return []
    shares = np.array([alpha / 2, 0.5, 1 - alpha / 2])
    lower, median, upper = analysis.focus.axis.value(curve.posterior_quantile(shares))
    error, conflict = largest_error(analysis, curve), curve.conflict
    return [
        ("Prior", curve.prior_description),
        ("Posterior median", number(median, (upper - lower) / 20)),
        (f"{100 * (1 - alpha):g}% credible interval", interval_text([(lower, upper)])),
        (
            "Prior-data conflict",
            "not defined for a flat or improper prior" if conflict is None else pvalue_text(conflict),
        ),
        ("Integration", curve.integration + (f", error about {error:.1g}" if error else "")),
    ]


def cautions(analysis: Analysis) -> list[str]:
    """Return the sentences that the method adds to the summary's notes."""
    if isinstance(analysis.curve, CurveWithPrior):
        return _prior_notes(analysis, analysis.curve)
    if analysis.method == "modified":
        return _modified_notes(analysis)
    return [] if analysis.distortion is None else [_distortion_note(analysis, analysis.distortion)]


def plot_warning(analysis: Analysis) -> str:
    """Return a short line for the plot, if the curves as drawn mislead."""
    narrow = "Other parameters are held at their estimates, so these curves are too narrow."
    distorted = [] if analysis.distortion is None else [_distortion_warning(analysis, analysis.distortion)]
    return " ".join([narrow] * (analysis.method == "estimated") + distorted)


def _prior_notes(analysis: Analysis, curve: CurveWithPrior) -> list[str]:
    notes = []
    if curve.conflict is not None and curve.conflict < 0.05:
        notes.append(
            f"The prior and the data conflict ({pvalue_text(curve.conflict)}): the prior would rarely give an "
            "estimate this far out. The posterior is a compromise that neither may support."
        )
    if (error := largest_error(analysis, curve)) > 0.02:
        notes.append(
            f"The integrated curve is known only to about {error:.1g} log-likelihood units, which can move the "
            f"ends of an interval by {error / 2:.1g} standard errors."
        )
    return notes


def _modified_notes(analysis: Analysis) -> list[str]:
    if not has_binary_strata(analysis.source.likelihood):
        return []
    return [
        "With binary outcomes in very small strata the modification removes only part of the profile's bias. "
        f"For those, use {_CONDITIONAL}."
    ]


def interval_allows(analysis: Analysis, found: Distortion) -> bool:
    """Return whether the F distribution has already widened the interval by what the curve lacks."""
    reference = analysis.reference
    allowed = np.sqrt(reference.residual_df / reference.observations) if np.isfinite(reference.residual_df) else np.nan
    return abs(found.shift) <= SHIFT and found.width > allowed * (1 - WIDTH)


def _faults(analysis: Analysis, found: Distortion) -> str:
    faults = []
    if abs(found.shift) > SHIFT / 2:
        faults.append(f"peaks about {abs(found.shift):.1f} standard errors too {'high' if found.shift > 0 else 'low'}")
    if found.width > 1 + WIDTH and traits_of(analysis.source.likelihood).binomial:
        # The profile multiplies every log odds ratio by about width², so "too wide" would understate the fault.
        # That factor holds only near 0, so it is reported only where there is no shift.
        faults = faults or [f"exaggerates effects by a factor of about {found.width**2:.1f}"]
    elif abs(found.width - 1) > WIDTH:
        faults.append(f"is about {abs(found.width - 1):.0%} too {'narrow' if found.width < 1 else 'wide'}")
    return " and ".join(faults)


def _distortion_warning(analysis: Analysis, found: Distortion) -> str:
    if interval_allows(analysis, found):
        repair = "The interval allows for this."
    elif has_binary_strata(analysis.source.likelihood):
        repair = f"Use {_CONDITIONAL}."
    else:
        repair = 'Use method="modified".'
    return f"Too little replication: the profile {_faults(analysis, found)}. {repair}"


def _cause(analysis: Analysis) -> str:
    likelihood = analysis.source.likelihood
    others = likelihood.basis.shape[1] - 1
    cause = (
        f"only {likelihood.counts.sum() / max(others, 1):.3g} observations for each of the {others:,} other parameters"
    )
    if analysis.source.term_labels is not None or others < 2:
        cause = f"only {counted(likelihood.n_terms, analysis.source.unit_noun)}"
    return cause


def repair_note(analysis: Analysis, found: Distortion | None, method: str) -> str:
    """Say why the default is not the profile."""
    faults = "is biased away from 0" if found is None else _faults(analysis, found)
    return (
        f"With {_cause(analysis)}, the profile likelihood {faults}, so this is the {method} likelihood. "
        f'method="profile" gives the fit\'s own estimate, {number(analysis.estimate)}.'
    )


def _distortion_note(analysis: Analysis, found: Distortion) -> str:
    likelihood, axis = analysis.source.likelihood, analysis.focus.axis
    note = f"Too little replication: with {_cause(analysis)}, the profile likelihood {_faults(analysis, found)}."
    if interval_allows(analysis, found):
        return f"{note} The interval and tests already allow for this, but support() and the drawn curve do not."
    if abs(found.shift) > SHIFT / 2:
        peaks = [number(float(axis.value(t))) for t in (found.modified_peak, analysis.profile.peak)]
        note += f" The modified likelihood puts {analysis.focus.label} at {peaks[0]}, not {peaks[1]}."
    if has_binary_strata(likelihood):
        return (
            f"{note} The full bias away from 0 is larger still: in matched pairs the profile doubles the log odds "
            f'ratio. The repair is {_CONDITIONAL}; method="modified" goes part of the way.'
        )
    return f'{note} The repair is method="modified" (REML, for a variance). unitlik.replication() lists the parameters.'
