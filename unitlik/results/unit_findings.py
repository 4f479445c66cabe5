"""What an analysis found about its units, in plain sentences."""

import numpy as np

from unitlik.display.text import counted, number
from unitlik.numerics.arrays import quiet
from unitlik.results.analysis import Analysis
from unitlik.results.selection import largest, unit_names


@quiet
def about_units(analysis: Analysis) -> list[str]:
    """Say who conflicts with the estimate, what changes without them, and who carries the information."""
    units, table = analysis.units, analysis.table
    if analysis.is_flat or len(units) == 1:
        return []
    sentences = []
    first = largest(table["conflict"].to_numpy(), 1)[0]
    row, alike = table.iloc[first], analysis.twins.alike(first)
    if row["conflict"] > 1e-6:
        several = len(alike) > 1
        direction = "higher" if row["peak"] > analysis.estimate else "lower"
        sentence = (
            f"In most conflict: {unit_names(alike, units.noun)}. {'Each curve' if several else 'Its curve'} rises "
            f"{row['conflict']:.3g} above its height at the estimate, towards {direction} values."
        )
        opening = f"Without {'one of them' if several else 'it'}"
        shift = row["shift"]
        if np.isnan(shift):
            sentence += f" {opening} no estimate of {analysis.focus.label} is found."
        elif np.isfinite(analysis.profile.peak):
            which = "estimate" if analysis.inferential is analysis.profile else "profile estimate"
            sentence += f" {opening} the {which} would {_move(shift, np.ptp(analysis.grid[[0, -1]]))}."
        sentences.append(sentence)

    share = table["information"].to_numpy()
    if share.any():
        ranked = np.sort(share)[::-1]
        half = int(np.argmax(np.cumsum(ranked) >= 0.5 - 1e-9)) + 1
        top = unit_names(units.labels[largest(share, 1)], units.noun)
        sentence = f"Most informative: {top}, with {_percent(ranked[0])} of the curvature."
        sentences.append(sentence + (f" Half of it comes from {counted(half, units.noun)}." if half > 1 else ""))
    if units.noun != "row" and units.sizes.max() > 1:
        sentences.append(
            f"A {units.noun}'s curve and pull say how it moves the pooled answer. For the effect within "
            f"each {units.noun}, use heterogeneity()."
        )
    return sentences


def _move(shift: float, plotted_width: float) -> str:
    if np.isinf(shift):
        return f"be {number(shift)}"
    return "stay as it is" if abs(shift) < 1e-7 * plotted_width else f"move by {shift:+.3g}"


def _percent(share: float) -> str:
    return f"{100 * share:.0f}%" if share > 0.095 else f"{100 * share:.2g}%"
