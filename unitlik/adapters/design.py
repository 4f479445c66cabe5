"""A fit's linear predictors at other values of its variables."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from unitlik.adapters.formula import build_design, column_names, formula_spec, formula_variables, mentioned
from unitlik.adapters.rows import ModelRows
from unitlik.errors import suggestion
from unitlik.focus.response import Design
from unitlik.likelihood.base import Likelihood
from unitlik.models.regressions.density import Density
from unitlik.models.regressions.dispersed import Gaussian
from unitlik.models.regressions.families import Binomial
from unitlik.models.regressions.regression import Regression
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.design import Predictor
from unitlik.numerics.links import Identity
from unitlik.numerics.tolerances import TINY

_SAME_COLUMN = 1e-10
"""The relative difference within which a rebuilt column is the fit's."""
_SAME_OFFSET = 1e-6
"""The same for an offset, which may have been computed in float32."""
_SAME_WIDENED = 1e-4
"""The same, beyond the type's own rounding, for a column that is built again in 64 bits."""
_ROWS_CHECKED = 200


class ModelDesign(Design):
    """The design of a regression, or the fixed part of a mixed model. An array fit's variables are its columns.

    `sampled` says that the fit's weights are sampling weights, as they are under a robust covariance.
    `density` is that of a model that is no `Regression`, if not normal.
    """

    def __init__(
        self, model: Any, rows: ModelRows, likelihood: Likelihood, sampled: bool, density: Density | None = None
    ) -> None:
        self.rows, self.spec, self.names = rows, formula_spec(model), column_names(model)
        self.parameter_names, self.exog = likelihood.names, model.exog
        self.offsets = {name: getattr(model, name, None) for name in ("offset", "exposure")}
        if isinstance(likelihood, Regression):
            self.density, self.predictors = likelihood.density, list(likelihood.predictors)
            # A binomial row stands for each of its trials.
            counted = sampled or isinstance(self.density, Binomial)
            self.weights = self.predictors[0].weights if counted else likelihood.repeats
        else:
            self.density, self.weights = density or Gaussian(Identity()), None
            self.predictors = [Predictor(slice(0, len(self.names)), model.exog)]
        if self.density.link is not None:
            self.predictors = self.predictors[:1]
        if self.predictors[0].offset is None:
            self.offsets = dict.fromkeys(self.offsets)
        self.response, self._endog = str(model.endog_names), model.endog

    @property
    def is_binary(self) -> bool:
        if isinstance(self.density, Binomial) or self.density.outcomes:
            return True
        # With an exposure, the mean of a response of 0 or 1 is a rate.
        return self.predictors[0].offset is None and bool(np.isin(self._endog, (0, 1)).all())

    @cached_property
    def frame(self) -> pd.DataFrame:
        """The user's data in the rows used, or the columns of a fit from arrays."""
        frame = None if self.spec is None else self.rows.frame()
        if frame is None:
            return pd.DataFrame(self.exog, columns=self.names, index=range(len(self.rows.labels)), copy=False)
        return self.rows.used(frame).reset_index(drop=True)

    @cached_property
    def variables(self) -> list[str]:
        if self.spec is not None:
            return formula_variables(self.spec, self.frame.columns)
        return [name for name, column in self.frame.items() if column.iloc[0] != 1 or not (column == 1).all()]

    @cached_property
    def _exact_variables(self) -> pd.DataFrame:
        """The variables, once every row of them is known to be the fit's, as an average needs."""
        if self.spec is not None:
            self.rows.frame(exact=True)
        return self.frame[self.variables]

    def column(self, name: str) -> pd.Series:
        known = [*self.variables, *(each for each in self._own_columns if each not in self.variables)]
        if name not in known:
            raise ValueError(f"The model has no variable {name!r}. {suggestion(name, known)}")
        return self.frame[name] if name in self.variables else pd.Series(self._own_columns[name], name=name)

    def reference_level(self, name: str, levels: Sequence[Any]) -> Any:
        coded = " ".join(each for each in self.names if mentioned(each.partition("[T.")[0], [name]))
        uncoded = [level for level in levels if f"[T.{level}]" not in coded]
        return uncoded[0] if len(uncoded) == 1 < len(levels) else None

    def with_values(self, values: Mapping[str, Any]) -> list[Predictor]:
        table = self._exact_variables.copy()
        for name, value in values.items():
            self.column(name)  # refuses a variable that the model lacks
            self._check_inflation_follows(name)
            if name in self.variables:
                table[name] = self._like(name, pd.Series(self._as_recorded(name, value), table.index))
        matrix = self._matrix(table, list(values)) if values else np.array(self.exog, float)
        return self._predictors(matrix, {**self._own_columns, **values}, self.predictors[0].offset)

    def of_rows(self, rows: pd.DataFrame) -> Array:
        """Return the design of new rows, which have every variable and no missing value."""
        rows = rows.reset_index(drop=True)
        table = pd.DataFrame({name: self._like(name, rows[name]) for name in self.variables}, rows.index)
        return self._matrix(table, self.variables)

    def _check_inflation_follows(self, name: str) -> None:
        for column in self._own_columns:
            if column != name and mentioned(column, [name]):
                raise ValueError(
                    f"The inflation column {column!r} was made outside the formula, so it cannot follow {name!r}. "
                    "Put the same term in the model's formula, or use the variable itself in exog_infl."
                )

    @quiet
    def at(self, row: Any, offset: float | None, exposure: float | None) -> tuple[list[Predictor], dict[str, Any]]:
        if not isinstance(row, Mapping):
            if self.spec is not None or len(row) != len(self.names):
                raise ValueError(f"Give the new row as a dict or a one-row DataFrame of {', '.join(self.variables)}.")
            row = dict(zip(self.names, row, strict=True))
        needed = list(dict.fromkeys([*self.variables, *self._own_columns]))
        if absent := [name for name in needed if name not in row or pd.isna(row[name])]:
            raise ValueError(
                f"The new row has no value for {', '.join(map(repr, absent))}. The model needs {', '.join(needed)}."
            )
        shown = {name: row[name] for name in needed}
        values = {name: self._like(name, pd.Series([self._as_recorded(name, row[name])])) for name in self.variables}
        offsets = self._offsets_of(row, {"offset": offset, "exposure": exposure})
        total = offsets.get("offset", 0.0) + np.log(offsets.get("exposure", 1.0))
        if not np.isfinite(total):
            raise ValueError("The new row's offset must be finite, and its exposure above 0.")
        matrix = self._matrix(pd.DataFrame(values, index=[0]), self.variables)
        return self._predictors(matrix, row, np.array([total])), shown | offsets

    def _offsets_of(self, row: Mapping[Hashable, Any], keywords: dict[str, float | None]) -> dict[str, float]:
        """Return a new row's offset and exposure. Either, if given, stands for the one that the fit has."""
        others = {name: value for name, value in row.items() if name not in [*self.variables, *self._own_columns]}
        fitted = [kind for kind in keywords if self.offsets[kind] is not None]
        named = {kind: others[kind] for kind in keywords if fitted and kind in others and kind not in self.frame}
        given = named | {kind: value for kind, value in keywords.items() if value is not None}
        if len(fitted) == 2 or not given:
            found = {kind: self._offset_in(row, others, kind) for kind in fitted if kind not in given}
            missing = [kind for kind, value in found.items() if value is None]
            unused = [name for name, value in others.items() if isinstance(value, Real) and name not in given]
            if missing and len(unused) > len(found) - len(missing):
                raise ValueError(
                    f"The new row has {', '.join(map(repr, unused[:5]))}, but no one column gives the fit's "
                    f"{missing[0]}. Say what it is, as in prediction(row, {missing[0]}=...). An offset of 0 or an "
                    "exposure of 1 gives a rate."
                )
            given |= found | {kind: kind == "exposure" for kind in missing}
        return {kind: float(value) for kind, value in given.items()}

    def _offset_in(self, row: Mapping[Hashable, Any], others: Mapping[Hashable, Any], kind: str) -> float | None:
        """Return a new row's offset or exposure, from the column of which the fit's is a function."""
        fitted = np.asarray(self.offsets[kind], float)
        for name in dict.fromkeys([*others, *row]):
            if name in self.frame and _is_number(self.frame[name]):
                offset = _offset_from(self.frame[name].to_numpy(float, na_value=np.nan), fitted, row[name])
                if offset is not None:
                    return float(np.exp(offset)) if kind == "exposure" else offset
        return others.get(kind)

    def _as_recorded(self, name: str, value: Any) -> Any:
        """Return the value of a float32 column that a typed one such as 0.1 stands for, if the data have it."""
        column = self.frame[name]
        if column.dtype.kind == "f" and column.dtype.itemsize < 8 and isinstance(value, Real):
            rounded = float(column.dtype.type(value))
            return rounded if (column == rounded).any() else value
        return value

    def _like(self, name: str, values: pd.Series) -> pd.Series:
        """Return new values of a variable in a type that its formula terms accept."""
        column = self.frame[name]
        if _is_number(column):
            if not (_is_number(values) or pd.api.types.is_bool_dtype(values)):
                raise ValueError(f"{name!r} is a number in the data, but {values.iloc[0]!r} is not.")
            whole = column.dtype.kind in "iu" and (values % 1 == 0).all()
            return values.astype("int64" if whole else float)
        if pd.api.types.is_datetime64_any_dtype(column):
            return pd.to_datetime(values)
        levels = column.unique().tolist()
        if unseen := [value for value in values.unique().tolist() if value not in levels]:
            raise ValueError(f"The fit saw no level {unseen[0]!r} of {name!r}. {suggestion(unseen[0], levels)}")
        return values.astype(column.dtype)

    @cached_property
    def _second_design(self) -> list[tuple[str, Array, int | None]]:
        """Each column of a design that the formula did not build, with the formula's column that equals it."""
        found = []
        for predictor in self.predictors[1:]:
            if predictor.design is not None and predictor.design is not self.predictors[0].design:
                for name, column in zip(self.parameter_names[predictor.slots], predictor.design.T, strict=True):
                    duplicates = (place for place, other in enumerate(self.exog.T) if _same(column, other))
                    found.append((name.removeprefix("inflate_"), column, next(duplicates, None)))
        return [(self._free_name(name, column), column, duplicate) for name, column, duplicate in found]

    def _free_name(self, name: str, column: Array) -> str:
        """Return a column's own name, unless a variable with other values has it."""
        clashes = name in self.variables and not (_is_number(self.frame[name]) and _same(self.frame[name], column))
        return f"inflate_{name}" if clashes else name

    @cached_property
    def _own_columns(self) -> dict[str, Array]:
        """The second design's columns that must be given by name."""
        return {
            name: column for name, column, duplicate in self._second_design if duplicate is None and np.ptp(column) > 0
        }

    def _predictors(self, matrix: Array, own: Mapping[str, Any], offset: Array | None) -> list[Predictor]:
        second = np.empty((len(matrix), len(self._second_design)))
        for place, (name, column, duplicate) in enumerate(self._second_design):
            second[:, place] = (
                own[name] if name in self._own_columns else column[0] if duplicate is None else matrix[:, duplicate]
            )
        first, *others = self.predictors
        return [
            Predictor(first.slots, matrix, offset),
            *(
                each if each.design is None else replace(each, design=matrix if each.design is first.design else second)
                for each in others
            ),
        ]

    def _matrix(self, table: pd.DataFrame, changed: list[str]) -> Array:
        """Return the design of new rows, in which some variables have new values.

        Rows of the fit are built with them, and must come out as they did.
        """
        if self.spec is None or not self.variables:
            if self.spec is not None and np.ptp(self.exog, axis=0).any():
                raise ValueError("The formula's variables are not columns of its data. Put them there and fit again.")
            matrix = np.ones((len(table), len(self.names)))
            matrix[:, [self.names.index(name) for name in table]] = table
        else:
            sample = np.unique(np.linspace(0, len(self.frame) - 1, _ROWS_CHECKED).astype(int))[::-1]
            known, fitted = self._widened(changed)
            again, matrix = self._built_together(known.iloc[sample], table)
            if not _same(again, fitted[sample]):
                matrix = self._by_linear_combination(table, *self._widened(self.variables))
        if not np.isfinite(matrix).all():
            finite = np.isfinite(matrix).all(axis=0)
            term = f"The term {self.names[np.argmin(finite)]}" if finite.any() else "A term of the formula"
            raise ValueError(f"{term} is not finite at the new values. Choose values in its range.")
        return matrix

    def _widened(self, names: list[str]) -> tuple[pd.DataFrame, Array]:
        """Return the fit's variables and design, with these variables in 64 bits, as their new values are.

        The fit's own columns have the precision of its data: the log of an int8 has three digits.
        """
        known = self.frame[self.variables]
        numbers = {name: known[name].dtype for name in names if name in known and _is_number(known[name])}
        narrow = {name: dtype for name, dtype in numbers.items() if dtype.itemsize < 8}
        if not narrow:
            return known, self.exog
        types = {name: float if dtype.kind == "f" else "int64" for name, dtype in narrow.items()}
        known, wide = known.astype(types), self.rows.design_with(types)
        wide = self._built_together(known, known.iloc[:0])[0] if wide is None else wide
        rounding = max(np.finfo(np.result_type(dtype.type, np.float16)).eps for dtype in narrow.values())
        agrees = np.abs(wide - self.exog).max(axis=0) <= (8 * rounding + _SAME_WIDENED) * np.abs(self.exog).max(axis=0)
        if not agrees.all():
            raise ValueError(
                f"The term {self.names[np.argmin(agrees)]} is not the same in full precision: it overflowed or was "
                f"rounded in the narrow type of {', '.join(narrow)}. Convert with astype(float), and fit again."
            )
        return known, wide

    def _built_together(self, known: pd.DataFrame, table: pd.DataFrame) -> list[Array]:
        try:
            return np.split(build_design(self.spec, pd.concat([known, table]), self.names), [len(known)])
        except Exception as error:  # patsy and formulaic can raise any kind of error
            raise ValueError(
                f"The formula cannot be evaluated at the new values: {str(error).splitlines()[0]} "
                "Use levels that the fit saw and values within a spline's range, and keep every variable in the data."
            ) from error

    def _by_linear_combination(self, table: pd.DataFrame, variables: pd.DataFrame, fitted: Array) -> Array:
        """Build new rows where a term such as I(x - x.mean()) changes with the rows that it is given.

        If the fit's columns are linear combinations of the changed ones, the same combinations serve the new rows.
        """
        table = table.astype({name: float for name, kind in variables.dtypes.items() if kind.kind == "f"})
        (again, matrix), fitted = self._built_together(variables.iloc[::-1], table), fitted[::-1]
        changed = [place for place in range(len(self.names)) if not _same(again[:, place], fitted[:, place])]
        if not changed:
            return matrix
        sizes = np.r_[np.abs(again).max(axis=0).clip(TINY), 1]
        known, new = (np.c_[each, np.ones(len(each))] / sizes for each in (again, matrix))
        if np.isfinite(known).all():
            combinations = np.linalg.lstsq(known, fitted[:, changed], rcond=None)[0]
            if _same(known @ combinations, fitted[:, changed]):
                matrix = matrix.copy()
                matrix[:, changed] = new @ combinations
                return matrix
        raise ValueError(
            f"The term {self.names[changed[0]]} depends on the other rows, or on something that has changed since "
            "the fit, so it has no value for a new row. Use center() or standardize(), or make it a column of the data."
        )


def _offset_from(column: Array, offsets: Array, value: Any) -> float | None:
    """Return the offset at a new value of a column, if the offsets are a line in that column or in its log."""
    value = np.nan if pd.isna(value) else float(value)
    for scale in (np.log, np.positive):
        x = scale(column)
        if not np.isfinite(x).all():
            continue
        low, high, slopes = np.argmin(x), np.argmax(x), [1.0]
        # Any two points lie on a line, so only more of them can show a slope other than 1.
        if ((x > x[low]) & (x < x[high])).any():
            slopes.append((offsets[high] - offsets[low]) / (x[high] - x[low]))
        for slope in slopes:
            shifts = offsets - slope * x
            tolerance = _SAME_OFFSET * (np.abs(offsets).max() + np.abs(slope * x).max())
            if np.ptp(shifts) <= tolerance < np.ptp(offsets) / 100 or np.abs(shifts).max() <= tolerance:
                return float(shifts.mean() + slope * scale(value))
    return None


def _is_number(column: pd.Series) -> bool:
    return column.dtype.kind in "fiu"


def _same(left: Any, right: Array) -> bool:
    """Whether arrays agree to rounding, judged by the size of each column."""
    return bool((np.abs(left - right) <= _SAME_COLUMN * np.abs(right).max(axis=0)).all())
