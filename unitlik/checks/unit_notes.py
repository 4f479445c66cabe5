"""What a summary says of the units: a table of those furthest out, and sentences on those that the verdict names."""

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.plain_words import own_data
from unitlik.checks.selection import largest, unit_names
from unitlik.checks.tolerances import NO_CONFLICT, SAME_POSITION
from unitlik.checks.unit_table import range_of_values
from unitlik.checks.verdict import LEVEL, judgement_of, standing_of
from unitlik.inference.curve import unit_curves
from unitlik.likelihood.capabilities import traits_of
from unitlik.likelihood.penalty_unit import data_part
from unitlik.likelihood.units import Units
from unitlik.numerics.arrays import Array, quiet
from unitlik.wording import counted, number, plural

# Shares of the information tie if they agree this closely, which the differences behind them can just resolve.
_SAME_SHARE = 1e-6
_MOST_DESCRIBED = 3
# Rows' shares can be negative and are noisy, so only one as large as this is worth a sentence.
_LARGE_SHARE = 0.5
# A curve is U-shaped if its lower end rises by this share of the higher.
_BOTH_SIDES = 0.25


def furthest_out(analysis: Analysis, alpha: float, top: int) -> tuple[pd.DataFrame, str]:
    """Return the table of the units that the verdict names and then those furthest out, with its caption."""
    judgement, units = judgement_of(analysis, alpha), analysis.units
    standing = judgement.standing
    shown = pd.unique(np.r_[judgement.named, largest(standing.measured.distances, top)])[:top]
    table = analysis.full_table.iloc[np.r_[shown, len(units) : len(analysis.full_table)]]
    ends = table[["peak", "lower", "upper"]].iloc[: len(shown)]
    # A group's peak and support are left out, since they would be read as the effect within it.
    unbounded = ends.isin(range_of_values(analysis.curve))
    idle = (
        list(ends)
        if units.noun != "row" or unbounded.iloc[:, 1:].all(axis=None)
        else list(ends.columns[unbounded.all()])
    )
    caption = f"The {plural(units.noun)}" + (" furthest out" if top < len(units) else ", furthest out first")
    caption += " (all within chance)" * (not standing.untested and not standing.out)
    return table.drop(columns=idle + ["n"] * bool(units.sizes.max() == 1)), caption


@quiet
def about_units(analysis: Analysis, alpha: float = LEVEL) -> list[str]:
    """Describe the units that the verdict names, and say who carries the information."""
    units, table = analysis.units, analysis.table
    if analysis.is_flat or len(units) == 1:
        return []
    judgement = judgement_of(analysis, alpha)
    sentences = [_about_the_worst(analysis, unit) for unit in judgement.standing.out[:1]]
    _, firsts = np.unique(analysis.identical.keys[judgement.named] if len(judgement.named) else [], return_index=True)
    sentences += [_about_a_row(analysis, unit) for unit in judgement.named[np.sort(firsts)][:_MOST_DESCRIBED]]
    if table["information"].any():
        sentences.append(_about_information(units, table["information"].to_numpy()))
    if units.noun != "row" and units.sizes.max() > 1:
        sentences.append(
            f"A {units.noun}'s curve and pull say how it moves the pooled answer. For the effect within "
            f"each {units.noun}, use heterogeneity()."
        )
    return [each for each in sentences if each]


def _about_the_worst(analysis: Analysis, unit: int) -> str:
    row, alike = analysis.table.iloc[unit], analysis.identical.alike(unit)
    several = len(alike) > 1
    sentence = f"In most conflict: {unit_names(alike, analysis.units.noun)}."
    ends = unit_curves(analysis.curve, analysis.units, np.array(analysis.span), np.array([unit]))
    subject = "Each" if several else "It"
    if ends.min() > max(_BOTH_SIDES * ends.max(), NO_CONFLICT):
        sentence += f" {subject} fits badly, and its curve rises on both sides of the estimate."
    elif row["conflict"] > NO_CONFLICT and row["pull"]:
        sentence += f" {subject} pulls the estimate towards {'higher' if row['pull'] > 0 else 'lower'} values."
    opening = f"Without {'one of them' if several else 'it'}"
    if np.isnan(row["shift"]):
        return f"{sentence} {opening} no estimate of {analysis.focus.label} is found."
    if not np.isfinite(analysis.profile.peak):
        return sentence
    which = "estimate" if analysis.inferential is analysis.profile else "profile estimate"
    return f"{sentence} {opening} the {which} would {_move(row['shift'], np.ptp(analysis.grid[[0, -1]]))}."


def _about_a_row(analysis: Analysis, unit: int) -> str:
    units, values = analysis.units, own_data(analysis, unit)
    if not values:
        return ""
    sentence = f"The data of {unit_names(units.labels[[unit]], units.noun)}: {values}."
    standing = standing_of(analysis)
    rows = standing.measured.rows
    term = int(np.argmax(units.of_term == unit))
    # The fit without a masked row still holds the other outliers, so its prediction would mislead.
    if rows is None or standing.are_masked or not (found := rows.at(np.array([term]))).residuals[0]:
        return sentence
    observed, expected = found.observed[0], found.expected[0]
    if traits_of(data_part(analysis.source.likelihood)).binomial:
        seen = {0: "it had no event", 1: "it had the event"}.get(observed, f"it had {observed:.1%}")
        return f"{sentence} The other rows give it a risk of about {_percent(expected)}, and {seen}."
    return f"{sentence} Its outcome is {number(observed)}, where the other rows predict {number(expected)}."


def _about_information(units: Units, share: Array) -> str:
    most = share.max()
    tied = share >= most * (1 - _SAME_SHARE)
    if tied.all():
        return f"Every {units.noun} is equally informative, with {_percent(most)} of the information."
    if units.noun == "row" and most < _LARGE_SHARE:
        return ""
    half = int(np.argmax(np.cumsum(np.sort(share)[::-1]) >= 0.5 * (1 - _SAME_SHARE))) + 1
    top = unit_names(units.labels[tied], units.noun)
    sentence = f"Most informative: {top}, {'each ' * bool(tied.sum() > 1)}with {_percent(most)} of the information."
    return sentence + (f" Half of it comes from {counted(half, units.noun)}." if half > 1 else "")


def _move(shift: float, plotted_width: float) -> str:
    if np.isinf(shift):
        return f"be {number(shift)}"
    return "stay as it is" if abs(shift) < SAME_POSITION * plotted_width else f"move by {shift:+.3g}"


def _percent(share: float) -> str:
    return (
        f"{100 * share:.1f}%" if 0.99 < share < 1 else f"{100 * share:.0f}%" if share > 0.095 else f"{100 * share:.2g}%"
    )
