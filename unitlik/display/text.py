"""Tables and summaries as text and as HTML."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from unitlik.wording import label, number

_WIDTH = 88
_SAME = 1e-7  # values that are relatively this close differ only by rounding
# Columns outside this range are written with exponents.
_SMALLEST_FIXED, _LARGEST_FIXED = 1e-4, 1e9


def aligned(column: pd.Series) -> pd.Series:
    """Write a column of comparable numbers with one number of decimals, so that their points line up."""
    sizes = column[np.isfinite(column)].abs()
    if column.dtype.kind != "f" or not _SMALLEST_FIXED < sizes.max() < _LARGEST_FIXED:
        return column.map(number)
    if sizes.max() > 1e5 and sizes.max() > 1e4 * sizes.median():  # one vast number would round the rest away
        return column.map(number)
    spread = np.ptp(column[np.isfinite(column)])
    spread = spread if spread > _SAME * sizes.max() else sizes.max()
    decimals = int(np.clip(3 - np.floor(np.log10(max(min(spread, sizes.max()), 1e-4 * sizes.max()))), 0, 8))
    return column.map(
        lambda value: f"{round(value, decimals) + 0.0:,.{decimals}f}" if np.isfinite(value) else number(value)
    )


def cells(table: pd.DataFrame) -> list[list[str]]:
    """Return a table as rows of text, with the header first and the index as the first column."""
    header = [", ".join(str(name) for name in table.index.names if name is not None), *map(str, table.columns)]
    body = zip(table.index, table.itertuples(index=False), strict=True)
    return [header, *([label(unit), *map(_cell, row)] for unit, row in body)]


def _cell(value: Any) -> str:
    return number(value) if isinstance(value, int | float | np.number) and not isinstance(value, bool) else str(value)


def render(template: str, **values: Any) -> str:
    """Fill an HTML template. All values are escaped."""
    return _environment().get_template(template).render(**values)


@cache
def _environment() -> Any:
    import jinja2

    loader = jinja2.PackageLoader("unitlik.display")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """A titled list of facts, a table and some sentences. It prints as text, and as HTML in a notebook."""

    title: str
    facts: Sequence[tuple[str, str]]
    table: pd.DataFrame | None = None
    notes: Sequence[str] = ()
    caption: str = ""
    lead: str = ""
    """What to read first."""

    def as_text(self) -> str:
        """Return the summary as plain text."""
        rows = [] if self.table is None else cells(self.table)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        width = max([_WIDTH, *map(len, table)])
        indent = max((len(name) for name, _ in self.facts), default=0) + 3

        def wrapped(text: str, lead: str) -> str:
            keep_words: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
            return textwrap.fill(text, width, initial_indent=lead, subsequent_indent=" " * len(lead), **keep_words)

        sections = [
            [wrapped(self.lead, "")] * bool(self.lead),
            [wrapped(value, f"{name}:".ljust(indent)) for name, value in self.facts],
            [*filter(None, [self.caption]), *table],
            [wrapped(note, "* ") for note in self.notes],
        ]
        body = f"\n{'-' * width}\n".join("\n".join(lines) for lines in sections if lines)
        return "\n".join([self.title.center(width).rstrip(), "=" * width, body, "=" * width])

    def as_html(self) -> str:
        """Return the summary as an HTML fragment."""
        return render("summary.html", summary=self, rows=[] if self.table is None else cells(self.table))

    __str__ = __repr__ = as_text
    _repr_html_ = as_html
