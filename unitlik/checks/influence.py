"""The tables of what removals do: every unit in turn, the sets that overturn a conclusion, the strongest set."""

import warnings
from collections import Counter
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis, focus_values
from unitlik.checks.dropping import for_many_refits, for_workers, perfect_fit_peak, require_estimate, without
from unitlik.checks.fragility import Goal, Refit, SetSearch
from unitlik.checks.leave_out import least_squares_refits
from unitlik.checks.replicates import Failure, Runner, failure_note, require_count
from unitlik.checks.tolerances import SAME_POSITION
from unitlik.errors import NoIntervalError, SearchError
from unitlik.focus.base import LinearFocus, ScaleFocus
from unitlik.inference.signed_root import signed_roots
from unitlik.likelihood.capabilities import LinearModel
from unitlik.numerics.arrays import Array, quiet
from unitlik.wording import counted, number

MOST_REFITS = 20_000
MOST_REFITTED_ROWS = 500_000_000
_MOST_REFITS_FOR_INTERVALS = 500
# More than this repay the work that some models can share among them.
_MANY_REFITS = 10


def _refit(analysis: Analysis, dropped: Array, needs_estimate: bool) -> Analysis | float:
    """Return the analysis without some units, or only the position of the estimate if the rest fit perfectly."""
    try:
        return without(analysis, dropped, needs_estimate)
    except ValueError:
        peak = perfect_fit_peak(analysis, dropped)
        if peak is None:
            raise
        return peak


def _numbers(new: Analysis | float, whole: Analysis, alpha: float) -> tuple[float, float, float]:
    """Return a refit's estimate and the ends of its interval."""
    if isinstance(new, Analysis):
        return new.estimate, new.conf_int(alpha).lower, new.conf_int(alpha).upper
    estimate = float(whole.focus.axis.value(new))
    return estimate, estimate, estimate


def _numbers_without(analysis: Analysis, alpha: float, intervals: bool, unit: int) -> tuple[float, float, float]:
    new = _refit(analysis, np.array([unit]), needs_estimate=True)
    if isinstance(new, Analysis) and not intervals:
        return new.estimate, np.nan, np.nan
    return _numbers(new, analysis, alpha)


@quiet
def _shift(estimates: Array, estimate: float) -> Array:
    return np.where(estimates == estimate, 0.0, estimates - estimate)


def leave_one_out(
    analysis: Analysis, chosen: Array, alpha: float, intervals: bool | None, runner: Runner
) -> pd.DataFrame:
    analysis.reference.quantile(alpha)
    source, focus = analysis.source, analysis.focus
    found = np.full((len(chosen), 3), np.nan)
    linear = isinstance(source.likelihood, LinearModel) and analysis.inferential is analysis.profile
    if linear and focus.take(np.arange(source.likelihood.n_terms)) is focus:
        found = least_squares_refits(analysis.profile, analysis.units, alpha)[chosen]
        classical = source.robust is None and source.clusters is None and source.quasi_scale == 1
        if not classical:
            found[:, 1:] = np.nan
        if intervals is None and not (classical and isinstance(focus, LinearFocus)):
            intervals = len(chosen) <= _MOST_REFITS_FOR_INTERVALS
    if intervals is None and analysis.method == "integrated":
        intervals = bool(analysis.pieces(alpha))
    width = 1 if intervals is False else 3
    pending = np.flatnonzero(np.isnan(found[:, :width]).any(axis=1))
    if len(pending) > MOST_REFITS or len(pending) * source.likelihood.n_terms > MOST_REFITTED_ROWS:
        raise ValueError(
            f'That would take {len(pending):,} refits of {source.likelihood.n_terms:,} rows. .units["shift"] has '
            "a shift for every unit: pass the labels of the largest as units=, or group the rows with by=."
        )
    failures = {}
    whole = for_many_refits(analysis) if len(pending) > _MANY_REFITS else for_workers(analysis)
    outcomes = runner.map(partial(_numbers_without, whole, alpha, width == 3), chosen[pending].tolist(), "refits")
    for outcome, place in zip(outcomes, pending.tolist(), strict=True):
        if isinstance(outcome, Failure):
            failures[place], found[place] = outcome.reason, np.nan
        else:
            found[place] = outcome
    columns = {"estimate": found[:, 0], "shift": _shift(found[:, 0], analysis.estimate)}
    if width == 3:
        columns |= {"lower": found[:, 1], "upper": found[:, 2]}
    table = pd.DataFrame(columns, index=analysis.units.labels[chosen])
    table.attrs["n_failed"] = len(failures)
    if failures:
        table["note"] = [failures.get(place, "") for place in range(len(table))]
        warnings.warn(failure_note(Counter(failures.values()), len(table), "refits", "NaN"), stacklevel=4)
    return table


def _summarised(analysis: Analysis | float, whole: Analysis, null: float, alpha: float) -> Refit:
    if isinstance(analysis, Analysis):
        root, critical = partial(_root_at, analysis, null), partial(_critical_root, analysis, alpha)
        return Refit(analysis.tested.peak, root, critical, analysis.profile, analysis.units)
    on_null = abs(analysis - null) < SAME_POSITION * whole.profile.step
    return Refit(
        analysis, lambda: 0.0 if on_null else np.sign(analysis - null) * np.inf, lambda: 1.0, None, whole.units
    )


@quiet
def _root_at(analysis: Analysis, null: float) -> float:
    curve, t = analysis.tested, np.array([null])
    return np.nan if np.isnan(null) else signed_roots(curve.peak, t, curve.pooled(t))[0]


@quiet
def _critical_root(analysis: Analysis, alpha: float) -> float:
    return np.sqrt(2 * analysis.named_reference(None).drop(alpha))


class _Refits:
    """Refits without sets of units. Those with the full search for modes are kept."""

    def __init__(self, analysis: Analysis, null: float, alpha: float) -> None:
        if analysis.is_flat:
            raise ValueError(
                f"These data say nothing about {analysis.focus.label}, so no unit has any influence on it."
            )
        self.analysis, self.null, self.alpha = analysis, null, alpha
        self._portable, self._kept = for_workers(analysis), dict[bytes, Analysis | float]()
        self._count = 0
        # Under complete separation an average has a range of best values, which may lie on both sides of a null.
        self._needs_estimate = not np.isnan(null)
        self.search = SetSearch(self.refit, _summarised(analysis, analysis, null, alpha))

    @cached_property
    def _shared(self) -> Analysis:
        return for_many_refits(self.analysis)

    def _without(self, dropped: Array, restarts: Array | None) -> Analysis | float:
        if restarts is not None:
            self._count += 1
            whole = self._shared if self._count > _MANY_REFITS else self._portable
            return _refit(replace(whole, restarts=restarts), dropped, self._needs_estimate)
        if (key := np.sort(dropped).tobytes()) not in self._kept:
            self._kept[key] = _refit(self._portable, dropped, self._needs_estimate)
        return self._kept[key]

    def refit(self, dropped: Array, restarts: Array | None) -> Refit:
        return _summarised(self._without(dropped, restarts), self.analysis, self.null, self.alpha)

    def row(self, dropped: Array | None) -> dict[str, Any]:
        if dropped is None:
            return {"n_dropped": np.nan, "units": [], "estimate": np.nan, "lower": np.nan, "upper": np.nan}
        units, new = self.analysis.units.labels[np.sort(dropped)].tolist(), self._without(dropped, None)
        try:
            estimate, lower, upper = _numbers(new, self.analysis, self.alpha)
        except (SearchError, NoIntervalError) as error:  # the set is the answer, and must not be lost with its interval
            assert isinstance(new, Analysis)
            estimate, lower, upper = new.estimate, np.nan, np.nan
            warnings.warn(
                f"The refit without {counted(len(units), self.analysis.units.noun)} has no interval: {error}",
                stacklevel=6,
            )
        return {"n_dropped": len(dropped), "units": units, "estimate": estimate, "lower": lower, "upper": upper}


def _table(rows: dict[str, dict[str, Any]], sets: dict[str, Array | None], search: SetSearch) -> pd.DataFrame:
    table = pd.DataFrame(list(rows.values()), index=list(rows))
    table.attrs["positions"] = {name: [] if each is None else sorted(each.tolist()) for name, each in sets.items()}
    table.attrs["n_failed"] = search.failures.total()
    return table


def default_null(analysis: Analysis) -> float:
    """Return 1 for a ratio such as exp(x), and otherwise 0."""
    return float(analysis.focus.axis.is_log and not isinstance(analysis.focus, ScaleFocus))


def fragility(analysis: Analysis, null: Any, alpha: float, max_dropped: int | None) -> pd.DataFrame:
    values = focus_values(default_null(analysis) if null is None else null, "null")
    if len(values) != 1:
        raise ValueError("null must be one value of the focus, such as 0.")
    units, position, shown = analysis.units, float(analysis.to_positions(values)[0]), f"{values[0]:g}"
    limit = len(units) // 2 if max_dropped is None else min(require_count(max_dropped, "max_dropped"), len(units) - 1)
    possible = np.isfinite(position) and np.isfinite(analysis.inferential.pooled(np.array([position]))[0])
    refits = _Refits(analysis, position if possible else np.nan, alpha)
    search, whole = refits.search, refits.search.whole
    side = (
        int(np.sign(whole.peak - position))
        if possible and abs(whole.peak - position) > SAME_POSITION * search.step
        else 0
    )
    significant = abs(whole.root) > whole.critical

    sets: dict[str, Array | None] = {"sign": None, "significance": None}
    if side:
        sets["sign"] = search.smallest(Goal(-side, 0, position), limit)
    goals = (
        [Goal(-side, 1, position)] if significant else [Goal(each, -1, position) for each in (side or 1, -side or -1)]
    )
    for goal in goals if possible else ():
        best = sets["significance"]
        found = search.smallest(goal, limit if best is None else len(best) - 1)
        sets["significance"] = best if found is None else found
    if significant and sets["sign"] is not None:
        # Whatever takes the estimate across the null has also ended its significance on this side.
        sets["significance"] = min((each for each in (sets["significance"], sets["sign"]) if each is not None), key=len)

    rows = {name: refits.row(dropped) for name, dropped in sets.items()}
    for name, row in rows.items():
        dropped = sets[name]
        if not possible:
            note = f"No set found: {analysis.focus.label} cannot be {shown}. Pass another value as null=."
        elif name == "sign" and not side:
            note = f"No set found: the estimate is {shown} already."
        elif dropped is None:
            note = f"No set found among those of up to {counted(limit, units.noun)}."
            note += f" {counted(search.failures.total(), 'refit')} failed." * bool(search.failures)
        elif name == "sign":
            note = f"The estimate falls below {shown}." if side > 0 else f"The estimate rises above {shown}."
        elif significant and abs((fit := refits.refit(dropped, None)).root) <= fit.critical:
            note = f"The interval now includes {shown}."
        else:
            note = f"The interval now excludes {shown}{' from the other side' * bool(significant)}."
        row["note"] = note
    return _table(rows, sets, search)


def most_influential(analysis: Analysis, size: int, alpha: float) -> pd.DataFrame:
    if require_count(size, "size") >= len(analysis.units):
        raise ValueError(f"size must be less than the number of units, {number(len(analysis.units))}.")
    require_estimate(analysis)
    refits = _Refits(analysis, np.nan, alpha)
    search = refits.search
    sets = {"down": search.furthest(-1, size), "up": search.furthest(1, size)}
    if all(each is None for each in sets.values()):
        cause = f" {search.failures.most_common(1)[0][0]}" if search.failures else ""
        raise ValueError(f"No {counted(size, analysis.units.noun)} were found that can be left out.{cause}")
    table = _table({name: refits.row(dropped) for name, dropped in sets.items()}, sets, search)
    table.insert(3, "shift", _shift(table["estimate"].to_numpy(), analysis.estimate))
    return table.sort_values("shift", key=np.abs, ascending=False, kind="stable")
