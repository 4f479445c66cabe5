"""What an analysis found about its units, in plain sentences."""

from dataclasses import replace

import numpy as np

from unitlik.arrays import quiet
from unitlik.display.text import counted, number
from unitlik.errors import SearchError
from unitlik.focus.base import LinearFocus
from unitlik.likelihood.regressions.glm import LeastSquares
from unitlik.results.analysis import Analysis
from unitlik.results.dropping import Subtracted, without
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
        shift = _shift_without(analysis, first)
        if shift is not None and np.isnan(shift):
            sentence += f" {opening} {analysis.focus.label} could not be estimated."
        elif shift is not None and np.isfinite(analysis.profile.peak):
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
    return sentences


def _shift_without(analysis: Analysis, unit: int) -> float | None:
    """Return the change in the profile's estimate, or None if the rest have no fit.

    One Newton step is trusted only where it is exact or short. Otherwise it can even have the wrong sign.
    """
    profile, stepped = analysis.profile, float(analysis.table["shift"].iloc[unit])
    exact = isinstance(profile.likelihood, LeastSquares) and isinstance(profile.focus, LinearFocus)
    short = len(analysis.units) > 1000 and abs(stepped) < 0.5 * profile.step * profile.focus.axis.rate(profile.peak)
    if exact or (short and profile.is_regular) or np.isinf(profile.peak) or isinstance(analysis, Subtracted):
        return stepped
    try:
        peak = without(replace(analysis, method="profile", options={}), np.array([unit])).profile.peak
    except (ValueError, SearchError):
        return stepped if np.isnan(stepped) else None
    return float(np.subtract(*profile.focus.axis.value([peak, profile.peak])))


def _move(shift: float, plotted_width: float) -> str:
    if np.isinf(shift):
        return f"be {number(shift)}"
    return "stay as it is" if abs(shift) < 1e-7 * plotted_width else f"move by about {shift:+.3g}"


def _percent(share: float) -> str:
    return f"{100 * share:.0f}%" if share > 0.095 else f"{100 * share:.2g}%"
