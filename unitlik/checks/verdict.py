"""The verdict: whether any unit stands out beyond chance, and whether the conclusion turns on one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from unitlik.checks.analysis import Analysis
from unitlik.checks.decisive import Conclusion, conclusion
from unitlik.checks.dropping import Subtracted
from unitlik.checks.masking import masked_rows
from unitlik.checks.outlying import Outlyingness, outlyingness
from unitlik.checks.quick_fit import Maximum
from unitlik.checks.reduced import is_quasi
from unitlik.checks.selection import largest, unit_names
from unitlik.likelihood.capabilities import HasRowTails
from unitlik.numerics.arrays import Array, quiet
from unitlik.wording import listing, number, plural, pvalue_text

LEVEL = 0.05
MOST_STANDING_OUT = 10


@dataclass(frozen=True, repr=False)
class Verdict:
    """Whether any unit stands out, and whether one changes the conclusion. ``str()`` says so in plain sentences.

    Attributes
    ----------
    pvalue
        The chance that the model would put some unit as far out as the furthest. It is NaN for a fit that
        claims no distribution, such as a robust one.
    units
        The labels of the units that stand out at the 5% level, worst first: often none, and at most ten.
    decisive
        The labels of the one or two units without which the interval would say otherwise about no effect.
    """

    pvalue: float
    units: list[Any]
    decisive: list[Any]
    text: str

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__


class Standing(NamedTuple):
    """Who stands out. Units are given by position."""

    measured: Outlyingness
    pvalue: float = np.nan
    out: tuple[int, ...] = ()
    are_masked: bool = False
    untested: str = ""
    """Why there is no p-value."""


class Judgement(NamedTuple):
    standing: Standing
    conclusion: Conclusion | None

    @property
    def decisive(self) -> tuple[int, ...]:
        found = self.conclusion
        if found is None:
            return ()
        return tuple(unit for unit in found.decisive if unit in self.standing.out or not found.is_borderline)

    @property
    def named(self) -> Array:
        """The units that a summary names and a plot colours, worst first."""
        return np.array(list(dict.fromkeys([*self.standing.out, *self.decisive])), int)


def standing_of(analysis: Analysis) -> Standing:
    if "standing" not in vars(analysis):
        analysis.reusing(standing=_standing(analysis))
    return vars(analysis)["standing"]


def judgement_of(analysis: Analysis, alpha: float = LEVEL) -> Judgement:
    known = vars(analysis).setdefault("judgements", {})
    if alpha not in known:
        asked = not analysis.is_flat and len(analysis.units) > 1
        found = conclusion(analysis, alpha, _are_data(analysis)) if asked else None
        known[alpha] = Judgement(standing_of(analysis), found)
    return known[alpha]


def _are_data(analysis: Analysis) -> Array:
    """Return which units hold observations, as a penalty does not."""
    return analysis.units.total(analysis.source.likelihood.counts) > 0


def _why_untested(analysis: Analysis) -> str:
    source, likelihood = analysis.source, analysis.source.likelihood
    if source.imputations:
        return "imputed values are not observations"
    if source.robust is not None or source.clusters is not None:
        return "a robust fit assumes no distribution"
    if is_quasi(source) or (isinstance(likelihood, HasRowTails) and not likelihood.has_possible_responses()):
        return "a quasi-likelihood assumes no distribution"
    return ""


@quiet
def _standing(analysis: Analysis) -> Standing:
    profile, units = analysis.profile, analysis.units
    likelihood, mode = profile.likelihood, profile.mode
    if analysis.is_flat or len(units) == 1 or isinstance(analysis, Subtracted):
        reason = "the data say nothing about the focus" if analysis.is_flat else "there is no other to compare it with"
        reason = "these curves were only subtracted" if isinstance(analysis, Subtracted) else reason
        return Standing(Outlyingness(analysis.table["conflict"].to_numpy()), untested=reason)
    fit = Maximum(profile.peak_theta, mode.loglik, likelihood.basis @ mode.spread[:, mode.flat.shape[1] :])
    untested = _why_untested(analysis)
    measured = outlyingness(likelihood, analysis.focus, units, fit, simulate=not untested)
    distances = measured.distances * _are_data(analysis)
    measured = measured._replace(distances=distances)
    if untested or measured.chance is None:
        return Standing(measured, untested=untested or "this model does not say how its data would vary")
    if not distances.any() or (measured.rows is None and not np.isfinite(profile.peak)):
        cause = "the others predict nothing about it" if np.isfinite(profile.peak) else "the estimate is infinite"
        return Standing(measured, untested=cause)

    pvalues, out = [], []
    for unit in largest(distances, MOST_STANDING_OUT):
        pvalues.append(measured.chance(distances[unit]))
        if not pvalues[-1] <= LEVEL:
            break
        out.append(int(unit))
    masked = None if measured.rows is None else masked_rows(likelihood, fit, measured.rows, distances)
    if masked is None or set(members := units.of_term[masked.terms].tolist()) <= set(out):
        return Standing(measured, pvalues[0], tuple(out))
    # The set's members lead, since the others were judged by a fit that the set had bent.
    distances[members] += distances.max()
    out = largest(distances, len(members)).tolist()
    return Standing(measured, min(masked.pvalue, pvalues[0]), tuple(out), are_masked=True)


def verdict_of(analysis: Analysis, alpha: float = LEVEL) -> Verdict:
    judgement, labels = judgement_of(analysis, alpha), analysis.units.labels
    standing = judgement.standing
    sentences = [_about_chance(analysis, standing), _about_influence(analysis, judgement, alpha)]
    return Verdict(
        standing.pvalue,
        labels[list(standing.out)].tolist(),
        labels[list(judgement.decisive)].tolist(),
        " ".join(filter(None, sentences)),
    )


def _names(analysis: Analysis, places: Any) -> str:
    return unit_names(analysis.units.labels[list(places)], analysis.units.noun)


def chance_text(standing: Standing) -> str:
    least = standing.measured.least_chance
    return f"p ≤ {least:.2g}" if 0 < standing.pvalue <= least else pvalue_text(standing.pvalue)


def _about_chance(analysis: Analysis, standing: Standing) -> str:
    noun, out = analysis.units.noun, standing.out
    if standing.untested:
        return f"No {noun} is tested for standing out, since {standing.untested}."
    if not out:
        return f"No {noun} stands out from the rest by more than chance ({chance_text(standing)})."
    if len(out) == MOST_STANDING_OUT:
        return (
            f"At least {len(out)} {plural(noun)} stand out by more than chance ({chance_text(standing)}), led by "
            f"{_names(analysis, out[:1])}: the data vary more than the model allows."
        )
    names = _names(analysis, out)
    if names.split()[0] not in map(str, analysis.units.labels[list(out)]) and any(map(str.isdigit, names)):
        names = names[0].upper() + names[1:]
    verb = "stands out" if len(out) == 1 else "stand out together" if standing.are_masked else "stand out"
    return f"{names} {verb} from the rest by more than chance ({chance_text(standing)})."


def _about_influence(analysis: Analysis, judgement: Judgement, alpha: float) -> str:
    found, noun, out = judgement.conclusion, analysis.units.noun, judgement.standing.out
    if found is None:
        return _largest_shift(analysis)
    interval = f"the {100 * (1 - alpha):g}% interval"
    if not found.decisive:
        says = f"{'excludes' if found.side else 'includes'} {found.null:g}"
        moved = _moved(analysis, out[0]) if len(out) == 1 else ""
        if moved:
            return f"Without it {moved}, but no single {noun} changes the conclusion: {interval} still {says}."
        return f"No single {noun} changes the conclusion: without any one, {interval} still {says}."
    would = f"would {'exclude' if found.new_side else 'include'} {found.null:g}"
    would += " from the other side" * bool(found.side and found.new_side)
    before, after = map(pvalue_text, found.pvalues)
    if not judgement.decisive:
        return (
            f"The result is borderline ({before}): without any one of several {plural(noun)}, {interval} {would} "
            f"({after} without the most influential)."
        )
    first, *others = judgement.decisive
    also = f" So it would without {_names(analysis, others)}." if others else ""
    change = listing([*filter(None, [_moved(analysis, first)]), f"{interval} {would}"])
    return f"The conclusion turns on {_names(analysis, [first])}: without it {change} ({after}, not {before}).{also}"


def _moved(analysis: Analysis, unit: int) -> str:
    shift, estimate = analysis.table["shift"].iat[unit], analysis.estimate
    if analysis.inferential is not analysis.profile or not np.isfinite(shift + estimate):
        return ""
    return f"the estimate would go from {number(estimate)} to {number(estimate + shift)}"


def _largest_shift(analysis: Analysis) -> str:
    shifts = analysis.table["shift"].to_numpy()[_are_data(analysis)]
    if analysis.is_flat or len(shifts) < 2 or not np.isfinite(analysis.estimate + shifts).all():
        return ""
    which = "estimate" if analysis.inferential is analysis.profile else "profile estimate"
    return f"Leaving out one {analysis.units.noun} moves the {which} by at most {np.abs(shifts).max():.2g}."
