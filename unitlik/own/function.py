"""A user's own function, data and parameter names, reduced to arrays. Mistakes in them are caught here."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from unitlik.errors import suggestion
from unitlik.likelihood.base import Parameter
from unitlik.likelihood.source import DataRows
from unitlik.numerics.arrays import Array


class Params(dict[str, Any]):
    """What a user's function receives: ``params["mu"]``, or ``params.mu``."""

    def __missing__(self, name: str) -> Any:
        raise UnknownParameterError(f"There is no parameter {name!r} in start. {suggestion(name, self)}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self[name]


class UnknownParameterError(ValueError):
    """A function asked for a parameter that `start` does not name."""


class ParameterLayout:
    """Where each name in `start` sits in the parameter vector. A name may stand for a whole array."""

    def __init__(self, start: Any, bounds: Any) -> None:
        start, bounds = _as_mapping(start, "start"), _as_mapping({} if bounds is None else bounds, "bounds")
        self.places: dict[str, int | slice] = {}
        names: list[str] = []
        values: list[float] = []
        for name, given in start.items():
            numbers = _numbers(given, f"start[{name!r}]")
            if not isinstance(name, str) or numbers.ndim > 1 or not numbers.size or not np.isfinite(numbers).all():
                raise ValueError(f"start must map names to finite numbers or flat arrays, not {name!r} to {given!r}.")
            self.places[name] = slice(len(names), len(names) + len(numbers)) if numbers.ndim else len(names)
            labels = given.index if isinstance(given, pd.Series) else range(numbers.size)
            names += [f"{name}[{label}]" for label in labels] if numbers.ndim else [name]
            values += numbers.ravel().tolist()
        if not names:
            raise ValueError("start is empty. Name each parameter with a first guess, as in {'mu': 0, 'sigma': 1}.")
        self.start, ranges = np.array(values), np.tile([-np.inf, np.inf], (len(names), 1))
        for name, pair in bounds.items():
            if name not in self.places and name not in names:
                raise ValueError(f"bounds names {name!r}, which is not in start. {suggestion(name, self.places)}")
            ranges[self.places[name] if name in self.places else names.index(name)] = _range(name, pair)
        for name, value, (lower, upper) in zip(names, values, ranges, strict=True):
            if not lower <= value <= upper:
                raise ValueError(f"The start of {name!r}, {value:g}, is outside its bounds ({lower:g}, {upper:g}).")
        self.parameters = tuple(Parameter(name, *each) for name, each in zip(names, ranges.tolist(), strict=True))

    def named(self, theta: Array) -> Params:
        theta = theta.copy()
        return Params({name: theta[place] for name, place in self.places.items()})

    def vector(self, changes: Any) -> Array:
        """Return the start with some parameters changed."""
        theta = self.start.copy()
        for name, value in _as_mapping(changes, "Each of starts").items():
            if name not in self.places:
                raise ValueError(f"starts names {name!r}, which is not in start. {suggestion(name, self.places)}")
            theta[self.places[name]] = _numbers(value, f"starts' {name!r}")
        if not all(each.lower <= value <= each.upper for each, value in zip(self.parameters, theta, strict=True)):
            raise ValueError(f"One of starts is outside the bounds: {changes!r}.")
        return theta


def _as_mapping(given: Any, argument: str) -> dict[Any, Any]:
    if not isinstance(given, Mapping | pd.Series):
        raise TypeError(f"{argument} must be a dict keyed by the parameters' names, not {given!r}.")
    return dict(given.items())


def _numbers(given: Any, what: str) -> Array:
    try:
        return np.array(given, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} must be a number, or an array of numbers, not {given!r}.") from error


def _range(name: str, pair: Any) -> Array:
    ends = _numbers((None, None) if pair is None else pair, f"Each end of bounds[{name!r}]")
    if ends.shape != (2,):
        raise ValueError(f"bounds[{name!r}] must be a pair (lower, upper), such as (0, None), not {pair!r}.")
    ends = np.where(np.isnan(ends), [-np.inf, np.inf], ends)
    if not ends[0] < ends[1]:
        raise ValueError(
            f"bounds[{name!r}] must have lower < upper, not {pair!r}. To fix a parameter, write its value in loglik."
        )
    return ends


def own_data(data: Any) -> Any:
    """Return a copy of the data that later changes to the user's cannot reach, with lists as arrays."""
    if isinstance(data, Mapping):
        return {name: own_data(each) for name, each in data.items()}
    if isinstance(data, list | range) or (isinstance(data, tuple) and all(map(np.isscalar, data))):
        return np.array(data) if len({np.shape(each) for each in data}) < 2 else copy.deepcopy(data)
    return copy.deepcopy(data)


def row_counts(data: Any) -> list[int]:
    """Return the lengths that the data's rows may have."""
    parts = data.values() if isinstance(data, dict) else data if isinstance(data, tuple) else [data]
    return sorted({len(each) for each in parts if isinstance(each, list) or np.ndim(each)}, reverse=True)


def as_table(data: Any, length: int) -> pd.DataFrame | None:
    """Return the columns of the data that have names and a value for each row."""
    if isinstance(data, pd.DataFrame | pd.Series):
        return pd.DataFrame(data)
    names = data if isinstance(data, dict) else getattr(data, "columns", None)
    names = getattr(getattr(data, "dtype", None), "names", None) if names is None else names
    if names is None:
        return None
    columns = {name: data[name] for name in names if getattr(data[name], "shape", ()) == (length,)}
    index = next((each.index for each in columns.values() if isinstance(each, pd.Series)), pd.RangeIndex(length))
    return pd.DataFrame({name: getattr(each, "array", each) for name, each in columns.items()}, index)


def data_rows(data: Any, length: int) -> DataRows:
    table = as_table(data, length)
    rows = DataRows(pd.RangeIndex(length) if table is None else table.index, table)
    parts = data.values() if isinstance(data, dict) else [data]
    rows.labelled = any(isinstance(each, pd.DataFrame | pd.Series) for each in parts)
    return rows


@dataclass(frozen=True, eq=False)
class UserFunction:
    """Calls ``function(params, data)``, and returns a float for each row."""

    function: Callable[..., Any]
    layout: ParameterLayout
    name: str = "loglik"

    def __call__(self, theta: Array, data: Any) -> Array:
        values = self.function(self.layout.named(theta), data)
        if isinstance(values, pd.Series):
            labels = getattr(data, "index", None)
            if isinstance(labels, pd.Index) and not values.index.equals(labels) and _same_labels(values.index, labels):
                values = values.reindex(labels)
            return values.to_numpy(float, na_value=np.nan)
        return np.array(values, float)

    def checked(self, theta: Array, data: Any) -> Array:
        """Return the values, or say what is wrong with their shape."""
        values, counts = self(theta, data), row_counts(data)
        if not counts or not counts[0]:
            raise ValueError("data has no rows. Pass a DataFrame, a Series, an array or a dict of columns.")
        if values.ndim == 1 and len(values) in counts:
            return values
        found = "a single number" if values.ndim == 0 else f"an array of shape {values.shape}"
        advice = {
            0: "Leave out the sum.",
            1: "If a term belongs to several rows, reshape the data to one row for each term.",
        }.get(values.ndim, "Sum over the columns, or flatten a single one with ravel().")
        raise ValueError(
            f"{self.name} must return one value for each of the {counts[0]:,} rows, but it returned {found}. {advice}"
        )


def _same_labels(first: pd.Index, second: pd.Index) -> bool:
    return len(first) == len(second) and first.is_unique and second.is_unique and bool(second.isin(first).all())


def check_start(values: Array, data: Any, rows: DataRows) -> None:
    """Refuse a start at which some row has no finite value, and blame missing data where they are the cause."""
    bad = np.flatnonzero(~np.isfinite(values))
    if not len(bad):
        return
    where = f"{len(bad):,} of the {len(values):,} rows, first at {rows.labels[bad[:1]].tolist()[0]!r}"
    table = rows.frame()
    if table is None and isinstance(data, np.ndarray):
        table = pd.DataFrame(data.reshape(len(data), -1))
    if table is not None and (missing := table.iloc[bad].isna()).any(axis=1).all():
        columns = missing.columns[missing.any()].tolist()
        named = f" in {', '.join(map(repr, columns[:6]))}" if all(isinstance(each, str) for each in columns) else ""
        raise ValueError(
            f"The data have missing values{named}, so loglik is not finite for {where}. "
            "Remove those rows with dropna(), or return 0 for them."
        )
    raise ValueError(
        f"loglik is {values[bad[0]]} at the start for {where}. Choose a start at which every row is possible, "
        "and check that loglik returns the logarithm of a density, computed with logpdf and not log(pdf)."
    )
