"""`resolution=` for a user's own function: which column was rounded, and calling the function at other values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from unitlik.errors import suggestion
from unitlik.likelihood.source import DataRows
from unitlik.models.regressions.recorded import interval_widths
from unitlik.models.rounding import Rounded
from unitlik.numerics.arrays import Array
from unitlik.own.function import UserFunction

_SAME_VALUE = 1e-10  # relative: a row's value may differ this much between selections of rows, by rounding


@dataclass(frozen=True, eq=False)
class _Response:
    """The data, and the column that is the response: None if the data are that column."""

    data: Any
    column: Any
    length: int

    def values(self) -> Array:
        return np.array(self.data if self.column is None else self._column(), float)

    def _column(self) -> Any:
        return self.data[:, self.column] if isinstance(self.data, np.ndarray) else self.data[self.column]

    def at(self, rows: Array, y: Array) -> Any:
        """Return data like the user's, of some rows and with other responses."""
        data = self.data
        if isinstance(data, dict):
            return {name: self._part(each, rows, y if name == self.column else None) for name, each in data.items()}
        if self.column is None:
            return self._part(data, rows, y)
        chosen = self._part(data, rows, None)
        chosen = chosen.astype(float) if isinstance(chosen, np.ndarray) else chosen
        chosen[(slice(None), self.column) if isinstance(chosen, np.ndarray) else self.column] = y
        return chosen

    def _part(self, part: Any, rows: Array, y: Array | None) -> Any:
        if y is not None:
            return pd.Series(y, name=part.name) if isinstance(part, pd.Series) else y
        if np.shape(part)[:1] != (self.length,):
            return part
        if not isinstance(part, pd.Series | pd.DataFrame):
            return part[rows]
        chosen = part.take(rows)
        chosen.index = pd.RangeIndex(len(rows))  # reset_index would copy again
        return chosen


@dataclass(frozen=True, eq=False)
class _AtValues:
    function: UserFunction
    response: _Response

    def __call__(self, theta: Array, rows: Array, y: Array) -> Array:
        return self.function(theta, self.response.at(rows, y))


def rounded(loglik: UserFunction, cdf: UserFunction | None, data: Any, rows: DataRows, resolution: Any) -> Rounded:
    """Return the rows' log-probabilities as a function of the parameters."""
    length, start, table = len(rows.labels), loglik.layout.start, rows.frame()
    if not isinstance(data, pd.DataFrame | pd.Series | dict | np.ndarray) or getattr(data, "dtype", None) == "V":
        raise TypeError("resolution= needs data as a pandas DataFrame or Series, a plain array or a dict of columns.")
    if isinstance(data, np.ndarray) and data.ndim > 1:
        table = pd.DataFrame(data)
    column = None
    if isinstance(resolution, Mapping):
        if len(resolution) != 1:
            raise ValueError("resolution must name one column, the response, as in resolution={'y': 0.01}.")
        ((column, resolution),) = resolution.items()
        if table is None or column not in table.columns:
            known = "They are one array, so give the width alone." if table is None else suggestion(column, table)
            raise ValueError(f"resolution names {column!r}, but the data have no such column. {known}")
    elif table is not None and not isinstance(data, pd.Series):
        column = _only_column_used(loglik, data, table)
    response = _Response(data, None if isinstance(data, pd.Series) else column, length)
    y, density = response.values(), _AtValues(loglik, response)
    _check_rows_stand_alone(density, start, y)

    alike = np.zeros(length, int)
    if response.column is not None and table is not None and table.shape[1] > 1:
        alike = pd.util.hash_pandas_object(table.drop(columns=column), index=False).to_numpy()
    found = Rounded(
        density, None if cdf is None else _AtValues(cdf, response), y, interval_widths(resolution, rows), alike
    )
    if cdf is not None:
        cdf.checked(start, data)
        found.check_cdf(start)
    return found


def _only_column_used(loglik: UserFunction, data: Any, table: pd.DataFrame) -> Any:
    """Return the one numeric column that changes `loglik` when it is changed, which must be the response."""
    start, everything = loglik.layout.start, np.arange(len(table))
    used, values = [], loglik(start, data)
    for column in table.select_dtypes("number"):
        response = _Response(data, column, len(table))
        try:
            changed = loglik(start, response.at(everything, response.values() * 1.001 + 1e-3))
        except (IndexError, KeyError, TypeError, ValueError):  # a column of codes, which is no response
            continue
        used += [] if np.array_equal(changed, values) else [column]
    if len(used) != 1:
        raise ValueError(
            f"loglik reads {len(used)} numeric columns, so say which is the rounded response, "
            f"as in resolution={{{[*used, 'y'][0]!r}: 0.01}}."
        )
    return used[0]


def _check_rows_stand_alone(density: _AtValues, start: Array, y: Array) -> None:
    """Refuse a function whose value for a row depends on the other rows, or on their order."""
    some = np.resize(np.arange(0, len(y), 2)[::-1], len(y) + 1)
    problem = (
        "With resolution=, loglik is called on other selections of rows, so each row's value must come from that "
        "row of data alone. Move outside arrays, and whatever is computed from a whole column, into columns of data."
    )
    try:
        values = density(start, some, y[some])
    except (IndexError, KeyError, ValueError) as error:
        raise ValueError(problem) from error
    if values.shape != some.shape or not np.allclose(
        values, density.function(start, density.response.data)[some], _SAME_VALUE
    ):
        raise ValueError(problem)
