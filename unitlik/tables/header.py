"""Headers that are not one plain row: a title above, arms above their columns, or headings that repeat."""

import re
from collections.abc import Iterable
from typing import Any

import pandas as pd

from unitlik.tables.cells import is_blank, read_numbers, tidy
from unitlik.tables.headings import ARMS, read_heading

_ROWS_SEARCHED = 12


def _is_unnamed(name: Any) -> bool:
    return is_blank(name) or str(name).startswith("Unnamed: ")


def with_one_header_row(frame: pd.DataFrame) -> pd.DataFrame:
    """Join two rows of headings. A merged cell of the upper row names each quantity below it."""
    if frame.columns.nlevels != 2:
        return frame
    names, above = [], ""
    for upper, lower in frame.columns:
        is_merged = _is_unnamed(upper) and not _is_unnamed(lower) and read_heading(lower).quantities
        above = above if is_merged else "" if _is_unnamed(upper) else tidy(str(upper))
        names.append(tidy(f"{above} {'' if _is_unnamed(lower) else lower}"))
    return frame.set_axis(names, axis=1)


def _known(names: Iterable[Any]) -> int:
    """Count the headings that name a quantity, an arm or the studies."""
    headings = [read_heading(name) for name in names if isinstance(name, str) and not re.match(r"[\W\d]*$", name)]
    return sum(bool(each.quantities or each.arm in ARMS or "study" in each.unknown) for each in headings)


def misplaced_header(frame: pd.DataFrame) -> str:
    """Return what to do if the header is among the first rows of the table or all in one cell, and else nothing."""
    if frame.shape[1] == 1 and (separator := re.search(r"[;\t|]", str(frame.columns[0]))):
        return f"It has one column, with all the headings in it. Read the file with sep={separator[0]!r}."
    top = frame.head(_ROWS_SEARCHED)
    # Below a title with no separators in it, pandas takes all but the last column for the index.
    rows = zip(top.index.to_flat_index(), top.to_numpy(object).tolist(), strict=True)
    for place, (index, cells) in enumerate(rows):
        cells = [*(index if isinstance(index, tuple) else [index] * isinstance(index, str)), *cells]
        if pd.notna(read_numbers(pd.Series(cells, dtype=object))[0]).any():
            break
        if _known(cells) < 2:
            continue
        if place == 0 and sum(not _is_unnamed(name) for name in frame.columns) > 1:
            return "Its header has two rows. Read it with header=[0, 1] if the first names the arms, or else header=1."
        return (
            f"A title or note stands above its header, which is the row that begins {str(cells[0])[:40]!r}. "
            f"Read the file with header={place + 1}, or delete the lines above the header."
        )
    return ""
