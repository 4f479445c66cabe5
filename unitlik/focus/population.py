"""The population that an average is taken over: which of the fit's rows, and with what weights."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from unitlik.likelihood.source import DataRows
from unitlik.likelihood.units import aligned
from unitlik.numerics.arrays import Array

_NAME = re.compile(r"""'[^']*'|"[^"]*"|(?:`([^`]*)`|(?<![\w.])([^\W\d]\w*))(\.(?:is|not)(?:na|null))?""")


@dataclass(frozen=True, eq=False)
class Population:
    """The user's `subset` and `weights`. Either is None if it was not given."""

    subset: Any = None
    weights: Any = None

    def describe(self) -> str:
        """Return what to add to the label of an average."""
        subset, weights = self.subset, self.weights
        where = f", where {' '.join(subset.split())}" if isinstance(subset, str) else ", in a subset"
        weighted = f", weighted by {weights}" if isinstance(weights, str) else ", weighted"
        return where * (subset is not None) + weighted * (weights is not None)

    def row_weights(self, rows: DataRows, own: Array | None) -> Array:
        """Return the weight of each row used, which is 0 outside the subset. `own` are the fit's weights."""
        weights = own if self.weights is None else _weights(rows, self.weights)
        weights = np.ones(len(rows.labels)) if weights is None else weights
        if self.subset is not None:
            weights = weights * _members(rows, self.subset)
        if not weights.any():
            raise ValueError(
                f"No row that the fit used is left to average over{self.describe()}. "
                "Check the spelling and case of levels, and that some weight is above 0."
            )
        return weights


def _weights(rows: DataRows, weights: Any) -> Array:
    values = _complete(aligned(rows, weights, "weights"), rows, "weights")
    numbers = pd.to_numeric(values.astype(object), errors="coerce").to_numpy(float)
    if values.dtype.kind in "mM" or not (np.isfinite(numbers) & (numbers >= 0)).all():
        raise ValueError("weights must be finite numbers, none below 0. To choose rows by a label, use subset=.")
    return numbers


def _members(rows: DataRows, subset: Any) -> Array:
    frame = rows.frame() if isinstance(subset, str) else None
    if frame is not None and subset not in frame.columns and not subset.isidentifier():
        values = _query(rows, frame, subset)
    else:
        values = aligned(rows, subset, "subset")
    values = _complete(values, rows, "subset").astype(object)
    if not ((values == 0) | (values == 1)).all():
        raise ValueError(
            "subset must be True or False for each row. Give a mask, or a query such as \"arm == 'new'\" or 'age > 65'."
        )
    return values.to_numpy(bool)


def _query(rows: DataRows, frame: pd.DataFrame, query: str) -> pd.Series:
    """Evaluate a query on all of the user's data, as `DataFrame.query` does, and return it for the rows used."""
    try:
        found = frame.eval(" ".join(query.splitlines()), engine="python", local_dict={}, global_dict={})
    except Exception as error:  # a bad query can raise any kind of error
        raise ValueError(
            f"subset={query!r} cannot be evaluated on the data: {error}. Write it as for DataFrame.query, with "
            "== for equality, quotes round text and no @ variables, or pass a mask."
        ) from error
    if not isinstance(found, pd.Series) or len(found) != len(frame):
        raise ValueError(f"subset={query!r} must give True or False for each row, as 'age > 65' does.")
    # A comparison with a missing value is False, which would settle the row's membership silently.
    mentions = [(ticked or bare, bool(test)) for ticked, bare, test in _NAME.findall(query)]
    tested = {name for name, is_tested in mentions if is_tested}
    for name in dict(mentions):
        if name in frame.columns and name not in tested:
            _complete(rows.column(name), rows, f"{name!r} in subset", f"say where they go with {_quoted(name)}.notna()")
    return rows.used(found)


def _quoted(name: Hashable) -> str:
    return str(name) if str(name).isidentifier() else f"`{name}`"


def _complete(values: pd.Series, rows: DataRows, what: str, remedy: str = "leave them out of the fit") -> pd.Series:
    if (missing := values.isna().to_numpy()).any():
        raise ValueError(
            f"{what} is missing for {missing.sum()} of the rows that the fit used, first at "
            f"{rows.labels.tolist()[np.argmax(missing)]!r}. Fill these in, or {remedy}."
        )
    return values
