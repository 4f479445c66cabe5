"""What a report says and shows about one focus."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from unitlik.checks import findings
from unitlik.checks.selection import largest, unit_names
from unitlik.display.svg import inline_svg
from unitlik.display.text import aligned
from unitlik.errors import SearchError
from unitlik.numerics.arrays import Array
from unitlik.results.contributions import Contributions
from unitlik.wording import counted, interval_text, label

# Limits on the tables, for one focus and for the whole page, which keep the file small.
MOST_TABLE_ROWS = 300
MOST_ROWS_IN_ALL = 1200
# A curve's peak and support are left out, since beside a group's name they would pass for its own effect.
_COLUMNS = ["n", "pull", "information", "conflict", "shift"]


@dataclass(frozen=True)
class Section:
    focus: str
    estimate: str
    interval: str
    sentences: list[str]
    cautions: list[str]
    facts: list[tuple[str, str]]
    thumbnail: str
    pictures: Mapping[str, str]
    header: list[str]
    rows: list[dict[str, Any]]
    table_note: str


def section(result: Contributions, alpha: float, n_sections: int) -> Section:
    analysis, name = result._analysis, result.focus
    curves, drawn = inline_svg(lambda ax: result.plot(ax, alpha=alpha), (8, 4.8), f"The units' curves for {name}")
    pictures = {
        "curves": curves,
        "forest": inline_svg(lambda ax: _forest(result, ax, alpha), (5.4, 4), "Forest plot")[0],
    }
    if analysis.profile.likelihood.basis.shape[1] > 1:
        pictures["path"] = inline_svg(lambda ax: result.plot_path(ax, alpha=alpha), (5.4, 4), "The other parameters")[0]
    small = inline_svg(lambda ax: _thumbnail(result, ax, alpha), (3.3, 2.5), name)[0] if n_sections > 1 else ""
    rows = _table_rows(result, np.array(drawn, int), min(MOST_TABLE_ROWS, MOST_ROWS_IN_ALL // n_sections))
    everyone = counted(len(analysis.units), analysis.units.noun)
    pieces = analysis.pieces(alpha)
    return Section(
        focus=name,
        estimate=findings.estimate_text(analysis),
        interval=interval_text(pieces) if pieces else "none",
        sentences=[_headline(result, alpha), *findings.about_units(analysis), *_without_them(result, alpha)],
        cautions=findings.cautions(analysis, alpha),
        facts=findings.facts(analysis, alpha),
        thumbnail=small,
        pictures=pictures,
        header=[analysis.units.noun, *_COLUMNS],
        rows=rows,
        table_note=f"All {everyone}."
        if len(rows) == len(analysis.units)
        else f"The {len(rows)} that matter most, of {everyone}.",
    )


def _forest(result: Contributions, ax: Axes, alpha: float) -> None:
    result.plot_forest(ax, alpha=alpha)
    ax.get_figure(root=True).set_figheight(max(1.3 + 0.17 * len(ax.get_yticks()), 2.4))  # type: ignore[union-attr]


def _thumbnail(result: Contributions, ax: Axes, alpha: float) -> None:
    result.plot(ax, alpha=alpha, legend=False)
    for inset in ax.child_axes:
        inset.set_visible(False)
    ax.set(xlabel="", ylabel="")
    ax.set_title("", loc="left")
    ax.tick_params(labelsize="small")
    if ax.get_xscale() == "linear":
        ax.locator_params(axis="x", nbins=4)


def _answer(result: Contributions, alpha: float) -> str:
    pieces = result._analysis.pieces(alpha)
    interval = f", with {100 * (1 - alpha):g}% interval {interval_text(pieces)}" if pieces else ""
    return f"{findings.estimate_text(result._analysis)}{interval}"


def _headline(result: Contributions, alpha: float) -> str:
    return f"The estimate of {result.focus} is {_answer(result, alpha)}."


def _without_them(result: Contributions, alpha: float) -> list[str]:
    """Refit without the units that the plot names."""
    analysis = result._analysis
    named = np.isin(
        analysis.identical.codes, analysis.identical.in_most_conflict(analysis.table["conflict"].to_numpy())
    )
    if not 0 < named.sum() <= len(named) / 2:
        return []
    names = unit_names(analysis.units.labels[named], analysis.units.noun)
    try:
        return [f"Refitted without {names}, the estimate is {_answer(result.drop(named), alpha)}."]
    except (ValueError, SearchError) as error:
        return [f"Without {names} there is no answer. {error}"]


def _table_rows(result: Contributions, drawn: Array, count: int) -> list[dict[str, Any]]:
    """Return the units in most conflict, the most informative and all that are drawn, by conflict."""
    table, identical = result._analysis.table, result._analysis.identical
    conflict = table["conflict"].to_numpy()
    informative = largest(table["information"].to_numpy(), count // 10)
    chosen = np.unique(np.r_[largest(conflict, count), informative, drawn])
    chosen = chosen[np.argsort(-conflict[chosen], kind="stable")]
    curve_of = dict(zip(identical.codes[drawn], drawn, strict=True))
    shown = table.iloc[chosen][_COLUMNS]
    return [
        {
            "unit": curve_of.get(identical.codes[unit], ""),
            "label": label(name),
            "cells": list(zip(values, text, strict=True)),
        }
        for unit, name, values, text in zip(
            chosen, shown.index, shown.to_numpy(), shown.apply(aligned).to_numpy(), strict=True
        )
    ]
