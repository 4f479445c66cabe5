"""Which rows of the user's data a statsmodels fit used, and whether those data have changed since."""

import warnings
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from unitlik.adapters.formula import build_design, build_response, column_names, formula_spec, mentioned
from unitlik.likelihood.units import LiveRows
from unitlik.numerics.arrays import ALL, Array

_SAME_VALUE = 1e-9
"""The relative difference within which a rebuilt value is the fit's."""
_ZERO_VALUE = 1e-13
"""The same near 0, as a share of the column's largest value."""
# Building a formula's columns costs as much as a fit, so in large data only a sample is built to check the order.
_ROWS_BUILT_IN_FULL = 2000
_ROWS_SAMPLED = 500


class ModelRows(LiveRows):
    """The rows behind a model. Its frame is the user's own object, so it is checked each time it is read.

    `kept` marks which of the rows with no missing value the model went on to use, if not all.
    `missing` are the positions of the incomplete rows, for a model that does not record them.
    """

    def __init__(self, model: Any, kept: Array | None = None, missing: Array | None = None) -> None:
        data = model.data
        missing = np.asarray(getattr(data, "missing_row_idx", ()), int) if missing is None else missing
        n_complete = len(model.endog) if kept is None else len(kept)
        n_original, self.n_incomplete = n_complete + len(missing), len(missing)
        positions = np.delete(np.arange(n_original), missing) if len(missing) or kept is not None else None
        self._original = getattr(data, "frame", None)
        labels = data.row_labels
        self.labelled = labels is not None and (self._original is None or isinstance(self._original, pd.DataFrame))
        if not self.labelled or len(labels) != n_complete:
            labels = pd.RangeIndex(n_original) if positions is None else pd.Index(positions)
        if kept is not None and positions is not None:
            labels, positions = labels[kept], positions[kept]
        super().__init__(labels, None, positions, n_original)
        self._spec, self._names, self._exog = formula_spec(model), column_names(model), model.exog
        self._responses = {} if self._original is None else _responses(model, kept)
        self._left = str(getattr(model, "formula", "")).partition("~")[0]

    @property
    def responses(self) -> frozenset[Hashable]:  # type: ignore[override]
        return frozenset(() if self._original is None else mentioned(self._left.strip(), self._table().columns))

    def variables(self) -> dict[Hashable, pd.Series]:
        """A fit from arrays has only the columns of its design."""
        if self._original is not None:
            return super().variables()
        design = pd.DataFrame(self._exog, columns=self._names, copy=False)
        return super().variables() | {name: column for name, column in design.items() if np.ptp(column) > 0}

    def __getstate__(self) -> dict[str, Any]:
        # patsy cannot be pickled, and without it the plain columns can still be checked.
        return vars(self) | {"_spec": None}

    def frame(self, exact: bool = False) -> pd.DataFrame | None:
        """Return the user's data. `exact` checks every row of every term, however large the data."""
        if self._original is None:
            return None
        frame = self._table()
        pairs = self._rebuilt(frame, exact)
        if not self._same_index(frame) or not all(_close(self._kept(now), then) for now, then in pairs):
            raise ValueError(
                "The data frame has changed since the fit: it was sorted, edited or resized in place, so its "
                "rows may no longer be the fit's. Fit again, or pass the values themselves in the fit's order."
            )
        return frame

    def is_out_of_order(self, values: pd.Series) -> bool:
        if self._original is None or len(frame := self._table()) != self.n_original:
            return False
        column = frame.get(values.name)
        if not isinstance(column, pd.Series):
            return self.name_of(values) is not None and self._was_sorted(frame)
        if _equal(self.used(column), values):
            return self._was_sorted(frame)
        # A recoding such as 1 - arm may have the column's values too, but it keeps the groups.
        recoded = np.array_equal(pd.factorize(self.used(column))[0], pd.factorize(values)[0])
        return not (recoded or values.hasnans) and _holds(column, values) and not self._was_sorted(frame)

    def _was_sorted(self, frame: pd.DataFrame) -> bool:
        """Whether the frame still has the fit's rows, but in other places."""
        if not self._same_index(frame):
            return bool(self.labels.isin(frame.index).all())
        pairs = self._rebuilt(frame, exact=False)
        return any(not _close(self._kept(now), then) and _holds(now, then) for now, then in pairs)

    def design_with(self, types: dict[str, Any]) -> Array | None:
        """Return the design as the fit would have built it from columns of other types, or None if that fails."""
        frame = self._table()
        types = {name: float if frame[name].hasnans else kind for name, kind in types.items()}
        built = self._design(frame.astype(types))
        return None if built is None else self._kept(built)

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

    def _table(self) -> pd.DataFrame:
        frame: Any = self._original
        if isinstance(frame, pd.DataFrame):
            return frame
        return pd.DataFrame({name: np.asarray(frame[name]) for name in getattr(frame, "columns", frame)})

    def _kept(self, rebuilt: Any) -> Any:
        return rebuilt if self.positions is None or len(rebuilt) != self.n_original else rebuilt[self.positions]

    def _same_index(self, frame: pd.DataFrame) -> bool:
        if len(frame) != self.n_original:
            return False
        return not self.labelled or self._kept(frame.index).equals(self.labels)

    def _rebuilt(self, frame: pd.DataFrame, exact: bool) -> Iterator[tuple[Array, Array]]:
        """Yield what the frame gives today for the response and the design, each beside what the fit has."""
        for name, fitted in self._responses.items():
            if (now := _response_now(name, frame)) is not None:
                yield now, fitted
        all_plain = True
        for place, name in enumerate(self._names):
            if (now := _plain_column(name, frame)) is not None:
                yield now, self._exog[:, place]
            all_plain &= now is not None or name == "Intercept"
        if self._spec is None or all_plain:
            return
        if not exact and len(frame) > _ROWS_BUILT_IN_FULL:
            sample = np.linspace(0, len(self.labels) - 1, _ROWS_SAMPLED).astype(int)
            some = self._design(frame.iloc[sample if self.positions is None else self.positions[sample]])
            if some is None or _close(some, self._exog[sample]):
                return
        # A term such as I(x - x.mean()) comes out the same only on all the rows.
        now = self._design(frame)
        now = self._design(self.used(frame)) if now is None and self.positions is not None else now
        if now is not None:
            yield now, self._exog

    def _design(self, frame: pd.DataFrame) -> Array | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                return build_design(self._spec, frame, self._names)
        except Exception:  # the formula may call functions that are gone, with any kind of error
            return None


def _responses(model: Any, kept: Array | None) -> dict[str, Array]:
    """Return the columns that the left of the formula gave, before the model recoded them."""
    table = pd.DataFrame(model.data.orig_endog)
    numbers = {str(name): column for name, column in table.items() if column.dtype.kind in "fiub"}
    return {name: column.to_numpy(float)[ALL if kept is None else kept] for name, column in numbers.items()}


def _response_now(name: str, frame: pd.DataFrame) -> Array | None:
    """Return a column of the response: a variable, one level of it such as y[yes], or an expression."""
    if name in frame.columns:
        return _plain_column(name, frame)
    variable, _, level = name.removesuffix("]").partition("[")
    if isinstance(frame.get(variable), pd.Series):
        codes, levels = pd.factorize(frame[variable])
        matches = [place for place, each in enumerate(levels) if str(each) == level.removeprefix("T.")]
        return (codes == matches[0]).astype(float) if matches else None
    try:
        with warnings.catch_warnings(action="ignore"):
            now = build_response(name, frame) if mentioned(name, frame.columns) else None
    except Exception:  # as for the design
        return None
    return now if now is not None and now.shape == (len(frame),) else None


def _plain_column(name: str, frame: pd.DataFrame) -> Array | None:
    column = frame[name] if name in frame.columns else None  # get() is slow to miss
    if isinstance(column, pd.Series) and column.dtype.kind in "fiu":
        return column.to_numpy(float, na_value=np.nan)
    return None


def _equal(left: pd.Series, right: pd.Series) -> bool:
    if left.dtype == right.dtype:
        return left.array.equals(right.array)
    return not (left.hasnans or right.hasnans) and np.array_equal(left.to_numpy(), right.to_numpy())


def _holds(whole: Any, part: Any) -> bool:
    """Whether each value or row of `part` occurs in `whole` at least as often."""
    tables = (pd.DataFrame(each.astype(float) if isinstance(each, np.ndarray) else each) for each in (whole, part))
    have, need = (pd.util.hash_pandas_object(each, index=False).value_counts() for each in tables)
    return bool((have.reindex(need.index, fill_value=0) >= need).all())


def _close(rebuilt: Array, fitted: Array) -> bool:
    if rebuilt.shape != fitted.shape:
        return False
    return np.array_equal(rebuilt, fitted) or np.allclose(
        rebuilt, fitted, _SAME_VALUE, _ZERO_VALUE * np.abs(fitted).max(axis=0)
    )
