"""Which rows of the user's data a statsmodels fit used, and whether those data still stand."""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from unitlik.adapters.formula import build_design, column_names, formula_spec
from unitlik.arrays import Array
from unitlik.likelihood.source import DataRows

_ROWS_CHECKED = 500


class ModelRows(DataRows):
    """The rows behind a model. Its frame is the user's own object, so it is checked each time it is read.

    `kept` marks which of the rows with no missing value the model went on to use, if not all.
    """

    def __init__(self, model: Any, kept: Array | None = None) -> None:
        data = model.data
        missing = np.asarray(getattr(data, "missing_row_idx", ()), int)
        n_complete = len(model.endog) if kept is None else len(kept)
        n_original = n_complete + len(missing)
        positions = np.delete(np.arange(n_original), missing) if len(missing) or kept is not None else None
        self._original = getattr(data, "frame", None)
        labels = data.row_labels
        self.labelled = labels is not None and (self._original is None or isinstance(self._original, pd.DataFrame))
        if not self.labelled or len(labels) != n_complete:
            labels = pd.RangeIndex(n_original) if positions is None else pd.Index(positions)
        if kept is not None and positions is not None:
            labels, positions = labels[kept], positions[kept]
        super().__init__(labels, None, positions, n_original)
        self._spec, self._names = formula_spec(model), (model.endog_names, column_names(model))
        self._endog, self._exog = model.endog, model.exog

    def __getstate__(self) -> dict[str, Any]:
        # patsy cannot be pickled, and without it the plain columns still vouch for the frame.
        return vars(self) | {"_spec": None}

    def frame(self) -> pd.DataFrame | None:
        if self._original is None:
            return None
        frame = self._original
        if not isinstance(frame, pd.DataFrame):
            frame = pd.DataFrame({name: np.asarray(frame[name]) for name in getattr(frame, "columns", frame)})
        if len(frame) != self.n_original or not self._unchanged(frame):
            raise ValueError(
                "The data frame has changed since the fit: it was sorted, edited or resized in place, so its "
                "rows may no longer be the fit's. Fit again, or pass the values themselves in the fit's order."
            )
        return frame

    def name_of(self, values: pd.Series) -> Hashable:
        """Return the name of the first column of the data that holds these values in the rows used, or None."""
        frame = self._original
        if not isinstance(frame, pd.DataFrame) or len(frame) != self.n_original:
            return None
        for name, column in frame.items():
            column = self.used(column)
            if all(_equal(column.iloc[:size], values.iloc[:size]) for size in (100, len(values))):
                return name
        return None

    def _unchanged(self, frame: pd.DataFrame) -> bool:
        index = frame.index if self.positions is None else frame.index[self.positions]
        if self.labelled and not index.equals(self.labels):
            return False
        response, columns = self._names
        if isinstance(response, str) and not self._column_stands(frame, response, self._endog):
            return False
        sample = np.unique(np.linspace(0, len(self.labels) - 1, _ROWS_CHECKED).astype(int))
        places = sample if self.positions is None else self.positions[sample]
        try:
            with warnings.catch_warnings(action="ignore"):
                if _close(build_design(self._spec, frame.iloc[places]), self._exog[sample]):
                    return True
                # A term such as I(x - x.mean()) comes out the same only on all the rows.
                if self.positions is None:
                    return _close(build_design(self._spec, frame), self._exog)
        except Exception:  # the formula may call functions that are gone, and the engines raise anything
            pass
        plain = zip(columns, self._exog.T, strict=False)
        return all(self._column_stands(frame, name, values) for name, values in plain)

    def _column_stands(self, frame: pd.DataFrame, name: str, fitted: Array) -> bool:
        if name not in frame.columns or fitted.ndim > 1 or fitted.dtype.kind != "f":
            return True
        column = self.used(frame[name])
        if not isinstance(column, pd.Series) or column.dtype.kind not in "fiu":
            return True
        return _close(column.to_numpy(float, na_value=np.nan), fitted)


def _equal(left: pd.Series, right: pd.Series) -> bool:
    return not (left.hasnans or right.hasnans) and np.array_equal(left.to_numpy(), right.to_numpy())


def _close(rebuilt: Array, fitted: Array) -> bool:
    return rebuilt.shape == fitted.shape and (np.array_equal(rebuilt, fitted) or np.allclose(rebuilt, fitted, 1e-9, 0))
