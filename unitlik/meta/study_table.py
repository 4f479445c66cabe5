"""The table of a meta-analysis: a row for each study or arm, with errors that name the cell and its study."""

import re
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pandas as pd

from unitlik.numerics.arrays import Array
from unitlik.tables.cells import blanks, folded, is_blank, read_numbers, tidy
from unitlik.tables.table import Table, TableLike, copy_as_frame

MAX_ROWS = 100_000
_NOT_REPORTED = dict.fromkeys(
    ["na", "n/a", "n.a.", "nan", "nr", "n.r.", "null", "not reported", "-", "–", "—", ".", "#n/a"], np.nan
)
_WHOLE = 1e-9
"""A count that a spreadsheet computed may be this far from a whole number."""


class StudyTable(Table):
    """The rows that are not empty, with the study that each belongs to."""

    def __init__(self, data: TableLike, study: Hashable | None) -> None:
        frame = copy_as_frame(data)
        if len(frame) > MAX_ROWS:
            raise ValueError(f"The table has {len(frame):,} rows, and the limit is {MAX_ROWS:,}. Leave some out.")
        filled = np.flatnonzero(np.any([~blanks(column) for _, column in frame.items()], axis=0))
        if not len(filled):
            raise ValueError("The table has no studies. Give it a row for each.")
        super().__init__(frame, filled)
        self.studies, self.codes = self.labels.to_flat_index(), np.arange(len(filled))
        self._named, self.responses = False, frozenset()
        self.study_column = self.find("study" if study is None else study, "study", required=study is not None)
        if self.study_column is None:
            if not self.studies.is_unique:
                raise ValueError("The table has no column 'study', and its index repeats. Add one, or pass study=.")
        else:
            self.codes, self.studies = self.levels(self.study_column)
            self._named = True
        self.studies = self.studies.rename("study")

    def column(self, name: Hashable) -> pd.Series:
        """Return a column to group by, with the spellings of each label made one."""
        return _respelt(self.require(name))

    def variables(self) -> dict[Hashable, pd.Series]:
        return {name: _respelt(column) for name, column in super().variables().items()}

    def place(self, row: int) -> str:
        """Describe a row so that the user can find it."""
        study = f" (study {self.studies.tolist()[self.codes[row]]!r})" if self._named else ""
        return f"row {self.labels.tolist()[row]!r}{study}"

    def refuse(self, wrong: Array, column: pd.Series, problem: str | Callable[[int], str]) -> None:
        """Raise an error that names the first wrong cell, if there is one."""
        if wrong.any():
            row = int(np.argmax(wrong))
            cell = column.tolist()[row]
            shown = "" if is_blank(cell) else f" {cell!r}" if isinstance(cell, str) else f" {cell}"
            more = f" The column has {wrong.sum() - 1:,} more like it." if wrong.sum() > 1 else ""
            problem = problem if isinstance(problem, str) else problem(row)
            raise ValueError(f"In {self.place(row)}, column {column.name!r}: the cell{shown[:60]} {problem}.{more}")

    def levels(self, column: pd.Series) -> tuple[Array, pd.Index]:
        """Return each row's label as a code, and the labels in order of appearance."""
        self.refuse(blanks(column), column, "is empty. Fill it in, also where the spreadsheet had merged cells")
        codes, labels = pd.factorize(pd.Series(_one_spelling(column), dtype=object))
        labels = pd.Index(labels.tolist(), tupleize_cols=False)
        # An empty row turns a column of whole numbers into floats.
        return codes, labels.astype(int) if labels.dtype.kind == "f" and (labels % 1 == 0).all() else labels

    def numbers(self, column: pd.Series, complete: bool = True) -> Array:
        """Return a column of the studies' results as floats, with NaN for empty cells if these are allowed."""
        self.responses = frozenset([*(self.responses or ()), column.name])
        return self._numbers(column, complete)

    def _numbers(self, column: pd.Series, complete: bool) -> Array:
        values, is_text = read_numbers(column, _NOT_REPORTED)
        self.refuse(is_text, column, lambda row: _not_a_number(column, row))
        self.refuse(np.isinf(values), column, "is infinite. Give a finite number, or leave the study out")
        self.refuse(np.isnan(values) & complete, column, "is missing. Fill it in, or leave the study out")
        return values

    def counts(self, column: pd.Series, least: int) -> Array:
        values = self.numbers(column)
        wrong = (np.abs(values - np.rint(values)) > _WHOLE) | (values < least)
        self.refuse(wrong, column, f"must be a whole number, {least} or more")
        self.refuse(values > 1e12, column, "is above the limit of 10¹²")
        return np.rint(values)

    def events_of(self, events: Hashable, total: Hashable, prefix: str = "") -> tuple[Array, Array]:
        """Return one arm's events and totals."""
        columns = self.require(events, f"{prefix}events"), self.require(total, f"{prefix}total")
        hits, trials = self.counts(columns[0], 0), self.counts(columns[1], 1)
        self.refuse(hits > trials, columns[0], lambda row: f"is above the total, {trials[row]:.0f}. Correct one")
        return hits, trials

    def require_one_row_each(self, advice: str = "") -> None:
        if self.study_column is not None:
            repeated = pd.Series(self.codes).duplicated().to_numpy()
            problem = f"repeats an earlier study. Remove the row, or give each study a label of its own{advice}"
            self.refuse(repeated, self.study_column, problem)
            return
        # A column under another name is the labels if it repeats only where a whole row was entered twice.
        for _, column in self.cells.items():
            repeated = column.duplicated().to_numpy()
            if (
                column.dtype.kind == "O"
                and repeated.sum() == 1
                and len(column) > 3
                and read_numbers(column.iloc[:1], _NOT_REPORTED)[1].all()
            ):
                twice = repeated & self.cells.astype(str).duplicated().to_numpy()
                self.refuse(
                    twice, column, "and its whole row repeat an earlier study. Remove it, or add a column 'study'"
                )

    def per_study(self, name: str) -> pd.Series:
        """Return a moderator's value for each study, as numbers if that is what the column holds."""
        column = self.require(name)
        values = self.column(name).reset_index(drop=True)
        if column.dtype.kind != "b" and not isinstance(column.dtype, pd.CategoricalDtype):
            numbers, is_text = read_numbers(column, _NOT_REPORTED)
            n_commas = sum(bool(re.fullmatch(r"\s*[-−]?\d+,\d+\s*", str(cell))) for cell in column)
            # A few words among numbers are slips, not the levels of a factor.
            if (~np.isnan(numbers)).sum() + n_commas >= is_text.sum():
                values = pd.Series(self._numbers(column, complete=False))
        first = values.groupby(self.codes).first()
        self.refuse(first.isna().to_numpy()[self.codes], column, "is missing. Fill it in, or leave the study out")
        differs = values.notna() & (values != first.take(self.codes).reset_index(drop=True))
        self.refuse(differs.to_numpy(bool), column, "differs from the study's other arm. Give each study one value")
        if first.dtype == "category":
            return first.cat.remove_unused_categories()
        # Whole numbers stay whole, so that C(dose) names its levels 1 and 2.
        whole = first.dtype.kind == "f" and (first % 1 == 0).all() and first.abs().max() < 1e4
        return first.astype(int) if whole else pd.Series(first.tolist())


def _respelt(column: pd.Series) -> pd.Series:
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return column
    return pd.Series(_one_spelling(column), column.index, name=column.name)


def _one_spelling(column: pd.Series) -> list[Any]:
    """Return the cells, with labels that differ only in case or spacing spelt as the first of them is."""
    first: dict[str, str] = {}
    return [
        (first.setdefault(folded(cell), tidy(cell)) or None) if isinstance(cell, str) else cell
        for cell in column.tolist()
    ]


def _not_a_number(column: pd.Series, row: int) -> str:
    if re.fullmatch(r"[^,]*\d,\d[^,]*", str(column.iloc[row])):
        return (
            "has a comma, which may mark decimals or thousands. "
            "Read the file with decimal=',' or with thousands=',' to say which"
        )
    return "is not a number. Keep only the number, or empty the cell if it was not reported"
