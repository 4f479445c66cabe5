"""Pictures with a line for each unit: the effect within it, or its pull on the pooled answer."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from unitlik.checks.analysis import Analysis
from unitlik.checks.groups.effects import GroupEffects, estimable_effects, suits_effects
from unitlik.checks.penalty_notes import without_penalty
from unitlik.checks.selection import largest
from unitlik.checks.tolerances import NO_CONFLICT
from unitlik.display.forest import draw_forest, draw_pulls
from unitlik.display.frames.curves import highlighted, interval_name, named_classes
from unitlik.display.style import shortened
from unitlik.errors import SearchError, suggestion
from unitlik.numerics.arrays import Array, quiet
from unitlik.wording import counted, label, plural

_MOST_LINES = 60
_MOST_PULLS = 20


@quiet
def plot_forest(analysis: Analysis, alpha: float, highlight: Any, kind: str | None, ax: Axes | None) -> Axes:
    if kind not in (None, "effect", "support", "pull"):
        raise ValueError(f"There is no kind {kind!r} of forest plot. {suggestion(kind, ['effect', 'pull'])}")
    analysis.reference.quantile(alpha)
    units, source = analysis.units, analysis.source
    if kind != "pull" and source.alone and (alone := source.alone(analysis.focus, units)) is not None:
        return _plot_studies(analysis, alone, alpha, highlight, ax)
    found = None
    if kind in ("effect", "support"):
        found = estimable_effects(without_penalty(analysis), alpha)
    elif kind is None and not analysis.is_penalised and suits_effects(analysis):
        with suppress(ValueError, SearchError):
            found = estimable_effects(analysis, alpha)
    if found is None:
        return _plot_pulls(analysis, highlight, ax)
    marked = highlighted(analysis, [] if highlight is None else highlight)
    return plot_effects(*found, alpha, marked, " All are without the penalty." * analysis.is_penalised, ax)


def _names(labels: pd.Index) -> list[str]:
    return [shortened(label(each)) for each in labels]


@quiet
def plot_effects(
    effects: GroupEffects, table: pd.DataFrame, alpha: float, highlighted: Array, more: str, ax: Axes | None
) -> Axes:
    lines = table.rename(columns={"estimate": "peak"}).assign(named=np.isin(np.arange(len(table)), highlighted))
    note = f"The effect within each {effects.units.noun}, with its {interval_name(alpha)}."
    if (lines["lower"].isna() & lines["peak"].notna()).any():
        note = (
            f"The effect within each {effects.units.noun}. Intervals are missing because {effects.why_no_interval()}."
        )
    return _forest(effects.analysis, lines, alpha, note + more, ax)


def _plot_studies(analysis: Analysis, alone: pd.DataFrame, alpha: float, highlight: Any, ax: Axes | None) -> Axes:
    units, named = analysis.units, _named(analysis, highlight)
    chosen = np.sort(largest(np.where(named, np.inf, analysis.table["conflict"]), _MOST_LINES))
    note = f"Each {units.noun} alone: its peak and 2-unit support"
    if len(chosen) < len(units):
        note += f"; the {len(chosen)} in most conflict of {len(units):,}"
    inestimable = (analysis.table["conflict"] < NO_CONFLICT).to_numpy() & np.isinf(alone[["lower", "upper"]]).all(
        axis=1
    ).to_numpy()
    lines = alone.set_axis(units.labels).assign(named=named, peak=np.where(inestimable, np.nan, alone["peak"]))
    return _forest(analysis, lines.iloc[chosen], alpha, note, ax)


def _named(analysis: Analysis, highlight: Any) -> Array:
    if highlight is not None and analysis.units.noun != "row":
        return np.isin(np.arange(len(analysis.units)), highlighted(analysis, highlight))
    return np.isin(analysis.identical.codes, list(named_classes(analysis, analysis.identical, highlight)))


def _forest(analysis: Analysis, lines: pd.DataFrame, alpha: float, note: str, ax: Axes | None) -> Axes:
    """Draw `peak`, `lower` and `upper`, with squares that grow with precision. A NaN peak is not estimable."""
    axis, pieces = analysis.focus.axis, analysis.pieces(alpha)
    peaks, lower, upper = axis.position(lines[["peak", "lower", "upper"]].to_numpy()).T
    precision = np.nan_to_num((upper - lower) ** -2.0, posinf=0)
    marks = np.r_[peaks, lower, upper, axis.position(np.ravel(pieces))]
    marks = np.r_[marks[np.isfinite(marks)], analysis.span]
    # One very wide interval must not squeeze all the others.
    quartiles = np.percentile(marks, [25, 75])
    fences = quartiles + 3 * np.ptp(quartiles) * np.array([-1, 1])
    marks = np.r_[np.clip(marks, *fences), peaks[np.isfinite(peaks)], analysis.span]
    limits = axis.value(np.array([marks.min(), marks.max()]) + 0.03 * np.ptp(marks) * np.array([-1, 1]))
    lines = lines.reset_index(drop=True).assign(
        text=_names(lines.index),
        information=precision / (precision.max() or 1),
        level=np.isnan(lines["peak"].to_numpy()),
    )
    estimate = np.nan if analysis.is_flat else analysis.estimate
    log_x = axis.is_log and limits[1] > 4 * limits[0] > 0
    pooled = f"pooled, {interval_name(alpha)}"
    return draw_forest(lines, estimate, pieces, pooled, analysis.focus.label, tuple(limits), log_x, note, ax)


def _plot_pulls(analysis: Analysis, highlight: Any, ax: Axes | None) -> Axes:
    units, identical, named = analysis.units, analysis.identical, _named(analysis, highlight)
    pull, are_rows = analysis.table["pull"].to_numpy(), units.noun == "row"
    # Identical rows share a line; groups and studies are listed whatever their curves.
    listed = identical.firsts if are_rows else np.arange(len(units))
    if are_rows and highlight is not None:
        wanted = highlighted(analysis, highlight)
        listed = listed.copy()
        listed[identical.codes[wanted]] = wanted
    chosen = listed[largest(np.where(named, np.inf, np.abs(pull))[listed], _MOST_PULLS)]
    chosen = chosen[np.argsort(-pull[chosen], kind="stable")]
    counts = identical.counts[identical.codes[chosen]] if are_rows else np.ones(len(chosen), int)
    names = zip(_names(units.labels[chosen]), counts, strict=True)
    text = [name + (f"  ×{count:,}" if count > 1 else "") for name, count in names]
    note = f"How each {units.noun} pulls on the pooled estimate"
    note += f": the {len(chosen)} strongest of {counted(len(units), units.noun)}." if len(chosen) < len(listed) else "."
    note += "" if are_rows else f" These are not effects within {plural(units.noun)}."
    lines = pd.DataFrame({"text": text, "pull": pull[chosen], "named": named[chosen]})
    if analysis.is_penalised:
        lines.loc[len(lines)] = "penalty", analysis.full_table["pull"].iloc[-1], True
        lines = lines.sort_values("pull", ascending=False, kind="stable", ignore_index=True)
    return draw_pulls(lines, f"← lowers it      pull on {analysis.focus.label}      raises it →", note, ax)
