"""Which columns to scan, each with one value for each term."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from unitlik.checks.scan.bins import NotScannedError
from unitlik.likelihood.capabilities import HasRiskSets
from unitlik.likelihood.penalty_unit import data_part
from unitlik.likelihood.source import Source
from unitlik.likelihood.units import aligned, constant_within

_ROWS_COMPARED = 1000


class ScannedColumns:
    """The columns that the user named, or else all that the fit's data have."""

    def __init__(self, source: Source, columns: Any) -> None:
        self.source, self.asked_for = source, columns is not None
        self._table = table = source.rows.variables()
        self._responses = source.rows.responses or ()
        self.time: tuple[Hashable, ...] = ()
        """The names that stand for the time of the events, along which a model with risk sets is scanned."""
        if isinstance(data_part(source.likelihood), HasRiskSets):
            own = () if source.design is None else (source.design.response,)
            self.time = (*own, *["time"] * ("time" not in table or "time" in self._responses))
        if columns is None and source.rows.responses is None:
            raise ValueError(
                "This fit does not say which columns are its response, and the scan must leave those out. "
                "Name the others, as in scan(['age', 'sex'])."
            )
        if isinstance(columns, pd.DataFrame | Mapping):
            given = list(columns.items())
        elif isinstance(columns, pd.Series) or (isinstance(columns, np.ndarray) and columns.dtype.kind not in "OU"):
            given = [(getattr(columns, "name", None) or "values", columns)]
        else:
            names = columns if pd.api.types.is_list_like(columns) else [columns]
            names = [*table, *self.time[:1]] if columns is None else names
            given = [(each.name if isinstance(each, pd.Series) else each, each) for each in names]
        if not given:
            problem = "columns is empty" if self.asked_for else "This fit has no columns to scan"
            raise ValueError(f"{problem}. Give their names, or their values as a DataFrame with a row for each row.")
        if not all(isinstance(name, Hashable) for name, _ in given):
            raise TypeError("columns takes names, or values as a DataFrame or as a dict from names to values.")
        self._given = dict(given)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._given)

    def per_term(self, name: Hashable) -> pd.Series:
        source, key = self.source, self._given[name]
        is_name = isinstance(key, Hashable)
        if is_name and key in self._responses:
            raise NotScannedError("is the response")
        column = self._table[key] if is_name and key in self._table else aligned(source.rows, key, "columns")
        column = column.rename(name).reset_index(drop=True)
        if not self.asked_for and any(_recodes(column, self._table.get(each)) for each in self._responses):
            raise NotScannedError("is the response in another form")
        if source.term_of_row is None:
            return column
        codes = pd.factorize(column.astype(str) if column.dtype == object else column)[0]
        if constant_within(codes, source.term_of_row, source.likelihood.n_terms) is None:
            raise NotScannedError(f"varies within a {source.unit_noun}")
        return column.iloc[np.unique(source.term_of_row, return_index=True)[1]].reset_index(drop=True)


def _recodes(column: pd.Series, response: pd.Series | None) -> bool:
    """Return whether one is a monotone function of the other, as a weight and "low weight" are, or a relabelling."""
    if response is None:
        return False
    for step in dict.fromkeys([max(len(column) // _ROWS_COMPARED, 1), 1]):  # a few rows settle nearly every case
        try:
            a, b = (pd.factorize(each.iloc[::step], sort=True)[0] for each in (column, response))
        except TypeError:
            return False
        a, b = a[(a >= 0) & (b >= 0)], b[(a >= 0) & (b >= 0)]
        pairs = np.unique(a * (b.max(initial=0) + 1) + b)
        n_first, n_second = len(np.unique(a)), len(np.unique(b))
        if len(pairs) > max(n_first, n_second):
            return False
    steps = np.diff(pairs % (b.max(initial=0) + 1))
    relabelled = max(n_first, n_second) < len(a) / 4
    return min(n_first, n_second) > 1 and bool(relabelled or (steps >= 0).all() or (steps <= 0).all())
