"""The table of a meta-analysis: a row for each study or arm, with errors that name the cell and its study."""

import re
from collections.abc import Callable, Hashable
from copy import copy
from typing import Any, Self

import numpy as np
import pandas as pd

from unitlik.numerics.arrays import Array
from unitlik.tables.cells import blanks, folded, is_blank, read_amount, read_numbers, tidy
from unitlik.tables.header import misplaced_header, with_one_header_row
from unitlik.tables.table import Table, TableLike, copy_as_frame
from unitlik.wording import label

MAX_ROWS = 100_000
NOT_REPORTED = dict.fromkeys(
    ["na", "n/a", "n.a.", "nan", "nr", "n.r.", "null", "not reported", "-", "–", "—", ".", "#n/a"], np.nan
)
_LABELS = ("study_or_subgroup", "study_name", "study_label", "study_id")
_ONE_VALUE = "differs from the study's other arm. Give each study one value"
_WHOLE = 1e-9
"""A count that a spreadsheet computed may be this far from a whole number."""


class StudyTable(Table):
    """The rows that are not empty, with the study that each belongs to."""

    def __init__(self, data: TableLike, study: Hashable | None, cluster: Hashable | None = None) -> None:
        frame = with_one_header_row(copy_as_frame(data))
        if len(frame) > MAX_ROWS:
            raise ValueError(f"The table has {len(frame):,} rows, and the limit is {MAX_ROWS:,}. Leave some out.")
        filled = np.flatnonzero(np.any([~blanks(column) for _, column in frame.items()], axis=0))
        if not len(filled):
            raise ValueError("The table has no studies. Give it a row for each.")
        if cause := misplaced_header(frame):
            raise ValueError(f"The table cannot be read. {cause}")
        super().__init__(frame, filled)
        self.studies, self.codes = self.labels.to_flat_index(), np.arange(len(filled))
        self._named, self.responses = False, frozenset()
        self.notes: list[str] = []
        """Whatever was assumed in reading the table."""
        self.cluster_column = None if cluster is None else self.require(cluster, "cluster")
        self.study_column = self._find_labels() if study is None else self.require(study, "study")
        if self.study_column is not None:
            self.codes, self.studies = self.levels(self.study_column)
            self._named = True
        elif not self.studies.is_unique and cluster is None:
            raise ValueError("The table has no column 'study', and its index repeats. Add one, or pass study=.")
        self.studies = self.studies.rename("study")

    def _find_labels(self) -> pd.Series | None:
        if (column := self.find("study", required=False)) is not None:
            return column
        names = [*_LABELS, *["name"] * (self.find("total_1", required=False) is not None)]  # as RevMan exports them
        has_arms, columns = self.find("arm", required=False) is not None, (self.find(n, required=False) for n in names)
        return next((c for c in columns if c is not None and not blanks(c).any() and (has_arms or c.is_unique)), None)

    def with_row_per_arm(self) -> Self:
        """Return the table with each row twice, for studies whose two arms stand side by side."""
        new, rows = copy(self), np.arange(len(self.codes)).repeat(2)
        assert self.positions is not None
        Table.__init__(new, self._whole, self.positions[rows])
        new.codes = self.codes[rows]
        new.study_column, new.cluster_column = (
            None if column is None else column.iloc[rows] for column in (self.study_column, self.cluster_column)
        )
        return new

    def clusters(self) -> tuple[Array, pd.Index]:
        """Return each study's cluster as a code, and the clusters' labels."""
        assert self.cluster_column is not None
        codes, labels = self.levels(self.cluster_column)
        of_study = pd.Series(codes).groupby(self.codes).first().to_numpy()
        self.refuse(codes != of_study[self.codes], self.cluster_column, _ONE_VALUE)
        return of_study, labels.rename(self.cluster_column.name)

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
        values, is_text = read_numbers(column, NOT_REPORTED)
        self.refuse(is_text, column, lambda row: _not_a_number(column, row))
        self.refuse(np.isinf(values), column, "is infinite. Give a finite number, or leave the study out")
        self.refuse(np.isnan(values) & complete, column, "is missing. Fill it in, or leave the study out")
        return values

    def positive(self, column: pd.Series, complete: bool = True) -> Array:
        values = self.numbers(column, complete)
        self.refuse(values <= 0, column, "must be above 0. Correct it, or leave the study out")
        return values

    def counts(self, column: pd.Series, least: int) -> Array:
        values = self.numbers(column)
        wrong = (np.abs(values - np.rint(values)) > _WHOLE) | (values < least)
        self.refuse(wrong, column, f"must be a whole number, {least} or more")
        self.refuse(values > 1e12, column, "is above the limit of 10¹²")
        return np.rint(values)

    def require_one_row_each(self, advice: str = ". For several effects from one paper, pass cluster=") -> None:
        """Refuse a study that repeats. In clusters it may, and its effects are then numbered."""
        if self.cluster_column is not None:
            labels = pd.Series(self.studies[self.codes])
            if not labels.is_unique:
                numbers = labels.groupby(labels, sort=False).cumcount() + 1
                self.studies = pd.Index(
                    [f"{label(a)} #{b}" for a, b in zip(labels, numbers, strict=True)], name="study"
                )
                self.codes = np.arange(len(labels))
            return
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
                and read_numbers(column.iloc[:1], NOT_REPORTED)[1].all()
            ):
                twice = repeated & self.cells.astype(str).duplicated().to_numpy()
                self.refuse(
                    twice, column, "and its whole row repeat an earlier study. Remove it, or add a column 'study'"
                )

    def per_study(self, name: str, is_factor: bool = False) -> pd.Series:
        """Return a moderator's value for each study, as numbers if that is what the column holds."""
        column = self.require(name)
        values = self.column(name).reset_index(drop=True)
        if column.dtype.kind != "b" and not isinstance(column.dtype, pd.CategoricalDtype):
            numbers, is_text = read_numbers(column, NOT_REPORTED)
            n_commas = sum(bool(re.fullmatch(r"\s*[-−]?\d+,\d+\s*", str(cell))) for cell in column)
            amounts = [read_amount(cell) if text else None for cell, text in zip(column, is_text, strict=True)]
            if not is_factor and 2 * sum(map(bool, amounts)) >= is_text.sum() > 0:
                values = pd.Series(self._amounts(column, amounts, numbers, is_text))
            # A few words among numbers are slips, not the levels of a factor.
            elif not (is_factor and any(amounts)) and (~np.isnan(numbers)).sum() + n_commas >= is_text.sum():
                values = pd.Series(self._numbers(column, complete=False))
        first = values.groupby(self.codes).first()
        self.refuse(first.isna().to_numpy()[self.codes], column, "is missing. Fill it in, or leave the study out")
        differs = values.notna() & (values != first.take(self.codes).reset_index(drop=True))
        self.refuse(differs.to_numpy(bool), column, _ONE_VALUE)
        if first.dtype == "category":
            return first.cat.remove_unused_categories()
        # Whole numbers stay whole, so that C(dose) names its levels 1 and 2.
        whole = first.dtype.kind == "f" and (first % 1 == 0).all() and first.abs().max() < 1e4
        return first.astype(int) if whole else pd.Series(first.tolist())

    def _amounts(self, column: pd.Series, amounts: list[Any], numbers: Array, is_text: Array) -> Array:
        """Return a moderator such as "10 mg" as numbers, if all its cells have one unit."""
        unit = next((each.unit for each in amounts if each and each.unit), None)
        unlike = is_text & [not (each and each.unit and each.unit == unit) for each in amounts]
        self.refuse(
            unlike,
            column,
            f"is not a plain amount{f' in {unit}' if unit else ''}, so the moderator is neither clearly a number nor a "
            f"factor. Give each cell one number in one unit or, for a factor, write C({column.name}) in moderators",
        )
        self.notes.append(f"The moderator {column.name!r} is read as a number, in {unit}.")
        return np.where(is_text, [each.value if each else np.nan for each in amounts], numbers)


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
    return "is not a number. Remove any footnote or unit, or empty the cell if it was not reported"
