"""What a report says and shows about one focus."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup

from unitlik.checks import findings
from unitlik.checks.selection import largest, unit_names
from unitlik.checks.unit_notes import about_units
from unitlik.checks.verdict import judgement_of, verdict_of
from unitlik.display.svg import inline_svg
from unitlik.display.text import aligned
from unitlik.errors import SearchError
from unitlik.numerics.arrays import Array
from unitlik.results.contributions import Contributions
from unitlik.wording import counted, interval_text, label

# Limits on the tables, for one focus and for the whole page, which keep the file small.
MOST_TABLE_ROWS = 300
MOST_ROWS_IN_ALL = 1200
MOST_FOREST_LINES = 300
# A curve's peak and support are left out, since beside a group's name they would pass for its own effect.
_COLUMNS = ["n", "pull", "information", "conflict", "shift"]


@dataclass(frozen=True)
class Section:
    headline: str
    verdict: str
    sentences: list[str]
    facts: list[tuple[str, str]]
    curves: Markup
    forest: Markup | None
    header: list[str]
    rows: list[dict[str, Any]]
    table_note: str


def section(result: Contributions, alpha: float, n_sections: int) -> Section:
    analysis, units = result._analysis, result._analysis.units
    description = f"The units' curves for {result.focus}"
    curves, drawn = inline_svg(lambda ax: result.plot(ax, alpha=alpha), (8, 4.8), description)
    named, forest = judgement_of(analysis, alpha).named, None
    marked = units.labels[named].tolist()
    if units.noun != "row" and len(units) <= MOST_FOREST_LINES:
        forest = inline_svg(
            lambda ax: result.plot_forest(ax, alpha=alpha, highlight=marked), (7, 4), f"Forest plot of {result.focus}"
        )[0]
    rows = _table_rows(result, named, np.array(drawn, int), min(MOST_TABLE_ROWS, MOST_ROWS_IN_ALL // n_sections))
    everyone = counted(len(units), units.noun)
    return Section(
        headline=headline(result, alpha),
        verdict=str(verdict_of(analysis, alpha)),
        sentences=[
            *_without_them(result, named, alpha),
            *(about_units(analysis, alpha) if len(named) else []),
        ],
        facts=findings.facts(analysis, alpha),
        curves=curves,
        forest=forest,
        header=[units.noun, *_COLUMNS],
        rows=rows,
        table_note=f"All {everyone}."
        if len(rows) == len(units)
        else f"The {len(rows)} that matter most, of {everyone}.",
    )


def _answer(result: Contributions, alpha: float) -> str:
    pieces = result._analysis.pieces(alpha)
    interval = f", with {100 * (1 - alpha):g}% interval {interval_text(pieces)}" if pieces else ""
    return f"{findings.estimate_text(result._analysis)}{interval}"


def headline(result: Contributions, alpha: float) -> str:
    return f"The estimate of {result.focus} is {_answer(result, alpha)}."


def _without_them(result: Contributions, named: Array, alpha: float) -> list[str]:
    """Refit without the units that the verdict names."""
    analysis = result._analysis
    if not 0 < len(named) <= len(analysis.units) / 2:
        return []
    names = unit_names(analysis.units.labels[named], analysis.units.noun)
    mask = np.isin(np.arange(len(analysis.units)), named)
    try:
        return [f"Refitted without {names}, the estimate is {_answer(result.drop(mask), alpha)}."]
    except (ValueError, SearchError) as error:
        return [f"Without {names} there is no answer. {error}"]


def _table_rows(result: Contributions, named: Array, drawn: Array, count: int) -> list[dict[str, Any]]:
    """Return the units in most conflict, the most informative, the named and the drawn, by conflict."""
    table, identical = result._analysis.table, result._analysis.identical
    conflict = table["conflict"].to_numpy()
    informative = largest(table["information"].to_numpy(), count // 10)
    chosen = np.unique(np.r_[largest(conflict, count), informative, named, drawn])
    chosen = chosen[np.argsort(-conflict[chosen], kind="stable")]
    curve_of = dict(zip(identical.codes[drawn], drawn, strict=True))
    shown = table.iloc[chosen][_COLUMNS]
    return [
        {
            "unit": curve_of.get(identical.codes[unit], ""),
            "label": label(name),
            "is_named": unit in named,
            "cells": list(zip(values, text, strict=True)),
        }
        for unit, name, values, text in zip(
            chosen, shown.index, shown.to_numpy(), shown.apply(aligned).to_numpy(), strict=True
        )
    ]
