"""The rows that imputed data sets share, and the columns in which they agree."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from unitlik.likelihood.source import DataRows


class ImputedRows(DataRows):
    """The first imputation's rows. Only a column that is the same in all of them can describe a unit."""

    def __init__(self, each: Sequence[DataRows]) -> None:
        first = each[0]
        super().__init__(first.labels, None, first.positions, first.n_original)
        self.each, self.labelled = each, first.labelled

    def frame(self) -> pd.DataFrame | None:
        """Return the columns that were not imputed."""
        frames = [frame for rows in self.each if (frame := _frame(rows)) is not None]
        if len(frames) < len(self.each):
            return None
        used = [rows.used(frame) for rows, frame in zip(self.each, frames, strict=True)]
        same = [all(name in one and _same(column, one[name]) for one in used) for name, column in used[0].items()]
        return frames[0].loc[:, same]

    def column(self, name: Hashable) -> pd.Series:
        for rows in self.each:
            _frame(rows)
        first, *others = (rows.column(name) for rows in self.each)
        if not all(_same(first, other) for other in others):
            raise ValueError(
                f"The column {name!r} differs between the imputed data sets, so a row has no one value of it. Use a "
                "column that was not imputed, or pass the values from before imputation, with fillna('unknown')."
            )
        return first


def _frame(rows: DataRows) -> pd.DataFrame | None:
    try:
        return rows.frame()
    except ValueError as error:
        raise ValueError(
            f"{error} Each imputation needs a frame of its own: use imputer.next_sample().copy()."
        ) from error


def _same(one: pd.Series, other: pd.Series) -> bool:
    return one.array.equals(other.array) or np.array_equal(*(each.astype(str).to_numpy() for each in (one, other)))
