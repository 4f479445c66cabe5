"""The verdict: whether any unit stands out beyond chance, and whether the conclusion turns on one."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from unitlik.checks.analysis import Analysis
from unitlik.checks.decisive import Conclusion, conclusion
from unitlik.checks.dropping import Subtracted
from unitlik.checks.masking import masked_rows
from unitlik.checks.outlying import Outlyingness, outlyingness
from unitlik.checks.quick_fit import Estimate
from unitlik.checks.reduced import is_quasi
from unitlik.checks.selection import largest, unit_names
from unitlik.likelihood.capabilities import HasRowTails
from unitlik.likelihood.penalty_unit import data_part
from unitlik.numerics.arrays import Array, quiet
from unitlik.wording import counted, listing, number, plural, pvalue_text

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
    is_conflict: bool = False
    """Whether the units' conflicts stand in for their distances."""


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
        known[alpha] = Judgement(standing_of(analysis), conclusion(analysis, alpha) if asked else None)
    return known[alpha]


def _why_untested(analysis: Analysis) -> str:
    source, likelihood = analysis.source, data_part(analysis.source.likelihood)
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
    likelihood, mode = data_part(profile.likelihood), profile.mode
    if analysis.is_flat:
        return _by_conflict(analysis, "the data say nothing about the focus")
    if isinstance(analysis, Subtracted):
        return _by_conflict(analysis, "these curves were only subtracted")
    if len(units) == 1:
        return _by_conflict(analysis, "there is no other to compare it with")
    if not np.isfinite(profile.peak):
        return _by_conflict(analysis, "the estimate is infinite")
    if profile.mode.fits_perfectly:
        return _by_conflict(analysis, "the data are fitted perfectly")
    fit = Estimate(profile.peak_theta, mode.loglik, profile.likelihood.basis @ mode.finite_spread)
    untested = _why_untested(analysis)
    measured = outlyingness(likelihood, analysis.focus, units, fit, simulate=not untested)
    distances = measured.distances
    if not distances.any():
        return _by_conflict(analysis, untested or "none can be predicted from the others")
    if untested or measured.chance is None:
        return Standing(measured, untested=untested or "this model cannot draw data to compare it with")

    ranked, chance = largest(distances, MOST_STANDING_OUT).tolist(), measured.chance
    pvalue = chance(float(distances[ranked[0]]))
    count = bisect_right(ranked, LEVEL, lo=1, key=lambda unit: chance(float(distances[unit]))) if pvalue <= LEVEL else 0
    out = ranked[:count]
    masked = None if measured.rows is None else masked_rows(likelihood, fit, measured.rows, distances)
    # A set that adds only one row to those that stand out by themselves is no evidence about that row.
    if masked is None or len(masked.terms) < len(out) + 2:
        return Standing(measured, pvalue, tuple(out))
    # The masked rows come first, since the others were judged by a fit that those rows distort.
    distances[units.of_term[masked.terms]] = np.maximum(masked.residuals, np.nextafter(distances.max(), np.inf))
    members = tuple(largest(distances, len(masked.terms)).tolist())
    return Standing(measured, min(masked.pvalue, pvalue), members, are_masked=members[0] not in out)


def _by_conflict(analysis: Analysis, untested: str) -> Standing:
    """Where no unit has a distance, their order is that of their conflicts."""
    return Standing(Outlyingness(analysis.table["conflict"].to_numpy()), untested=untested, is_conflict=True)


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


def headline(analysis: Analysis, alpha: float) -> str:
    """Return the verdict in a line, for a picture."""
    judgement, noun = judgement_of(analysis, alpha), analysis.units.noun
    standing, found = judgement.standing, judgement.conclusion
    parts = []
    if not standing.untested:
        count = len(standing.out)
        who = f"No {noun}" if not count else "At least " * (count == MOST_STANDING_OUT) + counted(count, noun)
        parts.append(f"{who} {'stand' if count > 1 else 'stands'} out beyond chance ({chance_text(standing)}).")
    if judgement.decisive:
        parts.append(f"The conclusion turns on {_names(analysis, judgement.decisive)}.")
    elif found is not None:
        parts.append("The result is borderline." if found.decisive else f"No single {noun} changes the conclusion.")
    return " ".join(parts)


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
    names = unit_names(analysis.units.labels[list(out)], noun, capital=True)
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
    was = before.removeprefix("p ").removeprefix("= ")
    return f"The conclusion turns on {_names(analysis, [first])}: without it {change} ({after}, from {was}).{also}"


def _moved(analysis: Analysis, unit: int) -> str:
    shift, estimate = analysis.table["shift"].iat[unit], analysis.estimate
    if analysis.inferential is not analysis.profile or analysis.is_undetermined or not np.isfinite(shift + estimate):
        return ""
    return f"the estimate would go from {number(estimate)} to {number(estimate + shift)}"


def _largest_shift(analysis: Analysis) -> str:
    shifts = analysis.table["shift"].to_numpy()
    if analysis.is_undetermined or len(shifts) < 2 or not np.isfinite(np.r_[analysis.estimate, shifts]).all():
        return ""
    which = "estimate" if analysis.inferential is analysis.profile else "profile estimate"
    return f"Leaving out one {analysis.units.noun} moves the {which} by at most {np.abs(shifts).max():.2g}."
