"""Which of a table's columns hold the quantities that a model needs, by the user's keywords or by their headings."""

import re
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unitlik.meta.study_table import NOT_REPORTED, StudyTable
from unitlik.numerics.arrays import Array
from unitlik.tables.cells import blanks, folded, read_numbers
from unitlik.tables.compound import split_cell
from unitlik.tables.headings import ARMS, Heading, read_heading
from unitlik.wording import listing

_NUMBERED = dict(zip(("first", "second"), ARMS, strict=True))
_EXAMPLES = {
    "events": "'Events/Total' for 12/50",
    "mean": "'Mean (SD)', 'Mean (SE)' or 'Mean (range)'",
    "median": "'Median (IQR)' for the two quartiles, or 'Median (range)'",
    "estimate": "'Estimate (95% CI)' or 'Estimate (SE)'",
}


class _Column(NamedTuple):
    cells: pd.Series
    heading: Heading
    is_named: bool = False
    """Whether the user named it with a keyword."""


def by_arm(names: Mapping[str, Any], table: StudyTable) -> dict[str, Any]:
    """Return keywords with each pair of columns, treated first, as one keyword for each arm."""
    keywords = {}
    for key, name in names.items():
        if not isinstance(name, list | tuple) or (isinstance(name, tuple) and name in table.cells.columns):
            keywords[key] = name
        elif len(name) == 2:
            keywords |= {f"{arm}_{key}": each for arm, each in zip(ARMS, name, strict=True)}
        else:
            raise ValueError(f"{key} must be a column's name, or two names with the treated arm's first, not {name!r}.")
    return keywords


def _meaning(keyword: str) -> tuple[str, str]:
    """Return the arm and the quantity of a keyword such as "treated_total"."""
    arm = next((each for each in ARMS if keyword.startswith(f"{each}_")), "")
    quantity = keyword.removeprefix(f"{arm}_")
    return arm, "n" if quantity == "total" else quantity


class Columns:
    """Finds a quantity by its keyword, such as "sd" or "treated_events".

    `names` has the columns that the user named, or None. Those in `taken` have another use, and are not searched.
    One that `moderators` names may go unread.
    """

    def __init__(
        self,
        table: StudyTable,
        names: Mapping[str, Hashable | None],
        taken: Sequence[Hashable] = (),
        moderators: Any = None,
    ) -> None:
        self._moderators = _words(moderators)
        self.table, self._used = table, set[Hashable]()
        self._found: dict[tuple[str, str], _Column | None] = {}
        named = [self._named(keyword, name) for keyword, name in names.items() if name is not None]
        known = {folded(each) for each in (*taken, *(column.cells.name for column in named))}
        others = [each for each in self._with_arms() if folded(each.cells.name) not in known]
        self._columns = named + others

    def _named(self, keyword: str, name: Hashable) -> _Column:
        (arm, quantity), heading = _meaning(keyword), read_heading(name)
        quantities = heading.quantities if quantity in heading.quantities else (quantity,)
        heading = heading._replace(quantities=quantities, arm=arm, unknown=())
        return _Column(self.table.require(name, keyword), heading, True)

    def _with_arms(self) -> list[_Column]:
        """Read the headings, and work out the arms that they only number, repeat, or call by a drug's name."""
        levels = [self.table.require(name) for name in self.table.labels.names if name is not None]
        cells = [*(column for _, column in self.table.cells.items()), *levels]
        names = [str(column.name) for column in cells]
        headings = [read_heading(name) for name in names]
        if {"study_or_subgroup", "total_1"} & set(map(folded, names)):
            # RevMan puts the treated arm first. pandas marks a heading that repeats with ".1".
            for second, name in enumerate(names):
                first = names.index(name.removesuffix(".1")) if name.removesuffix(".1") in names else second
                if first < second:
                    headings[first], headings[second] = (read_heading(names[first])._replace(arm=a) for a in _NUMBERED)
            if any(each.arm in _NUMBERED and each.quantities for each in headings):
                self.table.notes.append("As in RevMan, the first arm is taken to be treated and the second control.")
            headings = [each._replace(arm=_NUMBERED.get(each.arm, each.arm)) for each in headings]
        controls = {each.quantities for each in headings if each.arm == "control" and not each.unknown}
        if any(controls) and not any(each.arm == "treated" and each.quantities for each in headings):
            others: dict[tuple[str, ...], set[tuple[str, ...]]] = {}
            for each in headings:
                if each.unknown and not each.arm:
                    others.setdefault(each.unknown, set()).add(each.quantities)
            if len(drugs := [words for words, quantities in others.items() if quantities >= controls]) == 1:
                headings = [h._replace(arm="treated", unknown=()) if h.unknown == drugs[0] else h for h in headings]
        return [_Column(*each) for each in zip(cells, headings, strict=True)]

    def has_arms(self, *quantities: str) -> bool:
        """Return whether the table has any of these quantities for two arms side by side."""
        return any(
            each.heading.arm in (*ARMS, *_NUMBERED) and set(quantities) & set(self._holds(each))
            for each in self._columns
            if not each.heading.unknown
        )

    def _holds(self, column: _Column) -> tuple[str, ...]:
        """Return the quantities in a column's heading, and those that its cells add."""
        listed = column.heading.quantities
        if column.cells.dtype.kind != "O" or not (listed or column.heading.arm):
            return listed
        parts = (split_cell(cell, listed) for cell in set(column.cells) if isinstance(cell, str))
        return tuple(dict.fromkeys([*listed, *(name for each in parts for name in each or ())]))

    def _part(self, column: _Column, quantity: str) -> pd.Series:
        """Return one quantity from each cell of a column."""
        cells, listed = column.cells, column.heading.quantities
        self._used.add(cells.name)
        values, is_text = read_numbers(cells, NOT_REPORTED)
        rows = np.flatnonzero(is_text)
        parts = [split_cell(str(cell), listed) for cell in cells.iloc[rows]]
        wrong = np.zeros(len(cells), bool)
        wrong[rows] = [each is None for each in parts]
        if len(listed) == 1 and not any(parts) and not any(map(_has_several_numbers, cells[wrong])):
            return cells
        # A number that stands alone is the first that the heading lists, unless that is one end of a range.
        if not listed or (len(listed) > 1 and listed[0] in ("q1", "min", "lower")):
            wrong |= ~np.isnan(values)
        self.table.refuse(wrong, cells, lambda row: _misfit(listed, cells.iloc[row]))
        values = values if listed[:1] == (quantity,) else np.full(len(cells), np.nan)
        values[rows] = [each.get(quantity, np.nan) for each in parts if each]
        if quantity == "sd" and "sd" not in listed and any("sd" not in folded(cell) for cell in cells.iloc[rows]):
            self.table.notes.append(
                f"In column {cells.name!r}, what follows ± is taken to be the sd. If it is a standard error, "
                "put 'Mean ± SE' in the heading."
            )
        return pd.Series(values, cells.index, name=cells.name)

    def find(self, keyword: str) -> pd.Series | None:
        """Return a quantity's cells under the name of the user's column, or None if the table has none."""
        found = self._find(keyword)
        return None if found is None else found.cells

    def heading(self, keyword: str) -> Heading:
        found = self._find(keyword)
        return Heading(()) if found is None else found.heading

    def _find(self, keyword: str) -> _Column | None:
        key = arm, quantity = _meaning(keyword)
        if key not in self._found:
            clear = [each for each in self._columns if each.heading.arm == arm and not each.heading.unknown]
            offered = [each for each in clear if quantity in self._holds(each)]
            offered = [each for each in offered if each.is_named] or offered
            if not any(each.is_named for each in offered):
                self.table.find(keyword, required=False)  # refuses two columns of this very name
            offered.sort(key=lambda each: folded(each.cells.name) != keyword)
            self._found[key] = self._merged(keyword, offered) if offered else None
        return self._found[key]

    def _merged(self, keyword: str, offered: list[_Column]) -> _Column:
        """Fill the first column's gaps from the others, as where medians stand with either quartiles or ranges."""
        quantity = _meaning(keyword)[1]
        first = offered[0]._replace(cells=self._part(offered[0], quantity))
        for other in offered[1:]:
            ours = self.table.numbers(first.cells, complete=False)
            is_ours = folded(first.cells.name) == keyword
            if is_ours and not np.isnan(ours).any() and len(other.heading.quantities) == 1:
                continue
            theirs = self.table.numbers(self._part(other, quantity), complete=False)
            if (np.abs(ours - theirs) > 0).any() or other.heading.is_log != first.heading.is_log:
                raise ValueError(
                    f"The columns {first.cells.name!r} and {other.cells.name!r} both seem to hold the {quantity}, "
                    f"and they differ. Name the right one with {keyword}=, or remove the other."
                )
            first = first._replace(cells=pd.Series(np.fmax(ours, theirs), first.cells.index, name=first.cells.name))
        return first

    def _lookalikes(self, arm: str, quantity: str) -> list[_Column]:
        return [
            each
            for each in self._columns
            if quantity in (*each.heading.quantities, each.heading.misspelt)
            and each.heading.arm in (arm, *_NUMBERED, *[""] * bool(arm))
            and each.cells.name not in self._used
        ]

    def require(self, keyword: str, way_out: str = "") -> pd.Series:
        if (found := self.find(keyword)) is not None:
            return found
        way_out = way_out or f"Name the column with {keyword}=."
        if lookalikes := [repr(each.cells.name) for each in self._lookalikes(*_meaning(keyword))]:
            way_out += f" It may be {listing(lookalikes, conjunction='or')}, but the heading does not make that sure."
        raise self.table.no_column(keyword, f" {way_out}")

    def counts(self, arm: str = "") -> tuple[Array, Array]:
        """Return one arm's events and totals."""
        table, prefix = self.table, f"{arm}_" * bool(arm)
        events = table.counts(column := self.require(f"{prefix}events"), 0)
        others = self._find(f"{prefix}nonevents")
        if others is not None and (others.is_named or self.find(f"{prefix}total") is None):
            totals = events + table.counts(others.cells, 0)
            table.refuse(totals == 0, column, "and the non-events are both 0. Correct one, or leave the study out")
            return events, totals
        totals = table.counts(self.require(f"{prefix}total"), 1)
        table.refuse(events > totals, column, lambda row: f"is above the total, {totals[row]:.0f}. Correct one")
        return events, totals

    def warn_of_unread(self, keywords: Mapping[str, str]) -> None:
        """Warn of each column that seems to hold one of these quantities, which no other does. Values are ways out."""
        for keyword, way_out in keywords.items():
            arm, quantity = _meaning(keyword)
            for each in self._lookalikes(arm, quantity):
                is_needed = self._found.get((arm, quantity)) is None or bool(each.heading.misspelt)
                is_needed = is_needed and _words(each.cells.name) not in self._moderators
                if is_needed and (each.heading.arm or not arm) and not blanks(each.cells).all():
                    self._used.add(each.cells.name)
                    note = f"The column {each.cells.name!r} was not used, though it may hold the {quantity}. {way_out}"
                    self.table.notes.append(note)
                    warnings.warn(note, stacklevel=5)


def _words(text: Any) -> str:
    return " ".join(["", *re.findall(r"[^\W_]+", folded(text)), ""])


def _has_several_numbers(cell: Any) -> bool:
    return bool(re.search(r"\d\W*([(\[/±–]|\+/?-|\d-| to )\D*\d", str(cell)))


def _misfit(listed: tuple[str, ...], cell: Any) -> str:
    if len(listed) < 2 and not _has_several_numbers(cell):
        return "is not a number, or numbers such as 12/50 or 10.2 ± 2.1. Correct it, or empty it if it was not reported"
    if len(listed) < 2:
        example = _EXAMPLES.get("".join(listed), "'Mean (SD)' or 'Median (IQR)'")
        return f"holds several numbers, but the heading does not say what they are. Say so, as in {example}"
    width = " The width of the IQR needs a column of its own, named in statistics=." * ("q3" in listed)
    return f"does not hold the {listing(listed)} that the heading lists.{width} Correct the cell or the heading"
