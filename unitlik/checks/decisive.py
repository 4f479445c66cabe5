"""Whether the conclusion turns on one unit: whether leaving it out moves an end of the interval across the null.

One Newton step for each unit (Pregibon 1981) finds the few that might. Only those are refitted.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from unitlik.checks.analysis import Analysis
from unitlik.checks.dropping import require_refittable, without
from unitlik.checks.influence import default_null
from unitlik.checks.selection import largest
from unitlik.checks.shifts import Average
from unitlik.errors import SearchError
from unitlik.focus.base import LinearFocus
from unitlik.likelihood.capabilities import traits_of
from unitlik.numerics.arrays import Array, blocks, quiet

# If more units than this would each change the conclusion, it is borderline and none of them is to blame.
MOST_DECISIVE = 2
# The step's error in the test statistic is taken to be at most this, plus this share of the change.
_ERROR, _RELATIVE_ERROR = 0.02, 0.4
# Further than this from the null, in standard errors, the curve need not be followed there.
_FAR, _NEARER = 8, 5


class Conclusion(NamedTuple):
    null: float
    side: int
    """1 if the interval is above the null, -1 if it is below, and 0 if it includes it."""
    decisive: tuple[int, ...] = ()
    """The units without which that changes, by position."""
    is_borderline: bool = False
    pvalues: tuple[float, float] = (np.nan, np.nan)
    """Of the null, with all the units and without the first of `decisive`."""
    new_side: int = 0


def null_of(analysis: Analysis) -> float | None:
    """Return the value that means no effect, or None for a focus that has none, such as a variance or a prediction."""
    focus, null = analysis.focus, default_null(analysis)
    is_spread = set(focus.uses) <= set(analysis.source.likelihood.structure.variance_parameters)
    is_level = isinstance(focus, Average) and focus.recipe.kind not in ("difference", "ratio", "slope")
    is_level |= traits_of(analysis.source.likelihood).estimates_level and 0 in focus.uses
    possible = focus.limits[0] < focus.axis.position(null) < focus.limits[1]
    return null if possible and not (is_spread or is_level or analysis.is_flat) else None


@quiet
def conclusion(analysis: Analysis, alpha: float) -> Conclusion | None:
    """Return what the interval says of the null and which units change that, or None if there is no such question."""
    null, pieces = null_of(analysis), analysis.pieces(alpha)
    if null is None or not pieces or not np.isfinite(analysis.profile.peak):
        return None
    if analysis.reference.numerator_df > 1:
        return None  # a refit would keep a whole term's coefficients in their old proportions
    position = float(analysis.focus.axis.position(null))
    try:
        require_refittable(analysis)
    except ValueError:
        return None
    side = 0 if any(a <= null <= b for a, b in pieces) else int(np.sign(analysis.tested.peak - position))
    critical = analysis.reference.quantile(alpha)
    root, roots = _roots(analysis, position, critical, pieces)
    doubt, crossing = np.empty(len(analysis.units)), 0
    for some in blocks(len(doubt)):
        without_each = roots(some)
        # How far past the critical value each removal takes the statistic.
        past = critical - side * without_each if side else np.abs(without_each) - critical
        doubt[some] = past + _ERROR + _RELATIVE_ERROR * np.abs(without_each - root)
        crossing += int(np.count_nonzero(past > 0))
    crowd = crossing > MOST_DECISIVE
    changes: dict[int, tuple[int, float]] = {}
    for unit in largest(doubt, MOST_DECISIVE):
        if not doubt[unit] > 0 or (crowd and changes):
            break
        if (found := _refitted(analysis, unit, position, alpha)) is not None and found[0] != side:
            changes[int(unit)] = found
    if not changes:
        return Conclusion(null, side)
    new_side, pvalue = next(iter(changes.values()))
    return Conclusion(null, side, tuple(changes), crowd, (pvalue_of(analysis, position), pvalue), new_side)


def pvalue_of(analysis: Analysis, position: float) -> float:
    return analysis.named_reference(None).test(analysis.tested.drop_to_test(position)).pvalue


def pvalue_down_to(analysis: Analysis, position: float, least: float) -> float:
    """Return the p-value, or if that is below `least` any number that is, which may spare a long search."""
    profile = analysis.profile
    falls = profile.likelihood.concave and isinstance(analysis.focus, LinearFocus) and analysis.inferential is profile
    if falls and profile.is_regular and abs(position - profile.peak) > _FAR * profile.step:
        nearer = pvalue_of(analysis, profile.peak + np.copysign(_NEARER * profile.step, position - profile.peak))
        if nearer < least:
            return nearer
    return pvalue_of(analysis, position)


def _roots(
    analysis: Analysis, null: float, critical: float, pieces: list[tuple[float, float]]
) -> tuple[float, Callable[[slice], Array]]:
    """Return the signed root of the test statistic, and what gives it roughly without each of some units."""
    profile, axis, table = analysis.profile, analysis.focus.axis, analysis.table
    peak = analysis.tested.peak
    end = float(axis.position(pieces[0][0] if peak > null else pieces[-1][1]))
    error = abs(end - peak) / critical if np.isfinite(end) else profile.step
    root = (peak - null) / error
    if 0 < abs(root) < _FAR:
        with suppress(SearchError):  # a curve may be too uncertain to test there, and this only screens the units
            root = np.sign(root) * np.sqrt(analysis.reference.statistic(max(analysis.tested.drop_to_test(null), 0)))
        error = (peak - null) / root if 0 < abs(root) < np.inf else error
    shifts, value = table["shift"].to_numpy(), axis.value(profile.peak)

    def moves(units: slice) -> Array:
        return np.nan_to_num(axis.position(value + shifts[units]) - profile.peak)

    if analysis.source.robust is not None or analysis.source.clusters is not None:
        squares = moves(slice(None)) ** 2
        variances, whole = squares.sum() - squares, float(squares.sum())
    else:
        variances, whole = analysis.expansion.variances(), profile.standard_error**2

    def roots(units: slice) -> Array:
        ratios = variances[units] / whole
        return (peak + moves(units) - null) / (error * np.sqrt(np.where(np.isfinite(ratios) & (ratios > 0), ratios, 1)))

    return (peak - null) / error, roots


def _refitted(analysis: Analysis, unit: int, null: float, alpha: float) -> tuple[int, float] | None:
    try:
        new = without(analysis, np.array([unit]))
        pvalue = pvalue_of(new, null)
    except (ValueError, SearchError):
        return None
    return int(np.sign(new.tested.peak - null)) if pvalue < alpha else 0, pvalue
