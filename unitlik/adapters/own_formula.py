"""The formula of a model that unitlik fits itself, as the statsmodels model that rows and designs are read from."""

from typing import Any

import numpy as np
import pandas as pd
import patsy
from statsmodels.base.model import Model

from unitlik.adapters.formula import build_response, callers_names, mentioned
from unitlik.errors import suggestion
from unitlik.numerics.arrays import Array, quiet


def plain_frame(data: Any) -> pd.DataFrame:
    """Return a copy of the user's table, without the nullable types that patsy cannot read."""
    if not (hasattr(data, "columns") or isinstance(data, dict)):
        raise TypeError(f"data must be a DataFrame, not a {type(data).__name__}.")
    if not isinstance(data, pd.DataFrame):
        data = pd.DataFrame({name: np.asarray(data[name]) for name in getattr(data, "columns", data)})
    frame = data.copy()
    for place, (_, column) in enumerate(data.items()):
        kind = column.dtype
        if pd.api.types.is_object_dtype(kind) and pd.api.types.infer_dtype(column) in (
            "floating",
            "mixed-integer-float",
        ):
            frame.isetitem(place, pd.to_numeric(column))  # or else each value would be a level
        elif not isinstance(kind, np.dtype | pd.CategoricalDtype) and kind.kind in "fiubOU":
            if kind.kind in "fiu" or (kind.kind == "b" and not column.hasnans):
                frame.isetitem(place, column.astype(float if column.hasnans else kind.numpy_dtype))
            else:
                frame.isetitem(place, column.astype(object).where(column.notna(), np.nan))
    return frame


def sides_of(formula: Any) -> tuple[str, str]:
    if not isinstance(formula, str) or not all(side.strip() for side in formula.partition("~")):
        raise ValueError(f"The formula must have a response and terms, as in 'y ~ arm + age', not {formula!r}.")
    left, _, right = formula.partition("~")
    return left.strip(), right.strip()


@quiet
def response_of(code: str, frame: pd.DataFrame) -> pd.Series:
    """Return the left side of a formula, with its missing values."""
    if code in frame.columns and isinstance(frame[code], pd.Series):
        return frame[code]
    try:
        return pd.Series(build_response(code, frame), frame.index, name=code)
    except Exception as error:  # an expression may raise anything
        raise ValueError(f"The response {code!r} cannot be read: {error}. {suggestion(code, frame.columns)}") from error


@quiet
def formula_model(formula: str, frame: pd.DataFrame, response: pd.Series, complete: Array) -> Any:
    """Return a model of the rows marked `complete` that also have every variable on the right."""
    right = sides_of(formula)[1]
    variables = list(dict.fromkeys(mentioned(right, frame.columns)))
    complete = complete & frame[variables].notna().all(axis=1).to_numpy()
    if not complete.any():
        raise ValueError("No row has a value for every variable of the model. Leave out the column that is empty.")
    used = frame[variables].reset_index(drop=True)[complete]
    # A level that no row has would be a column of zeros, or else a reference with no data.
    used = used.assign(
        **{name: each.cat.remove_unused_categories() for name, each in used.select_dtypes("category").items()}
    )
    try:
        design = patsy.dmatrix(
            right, used, patsy.EvalEnvironment([{"np": np, **_functions()}]), return_type="dataframe"
        )
    except (patsy.PatsyError, SyntaxError) as error:
        unknown = getattr(error.__cause__, "name", None)
        hint = "" if unknown is None else f"\n{suggestion(unknown, frame.columns)}"
        raise ValueError(f"The formula {formula!r} cannot be used. {error}{hint}") from error
    spec, kept = design.design_info, design.index.to_numpy()
    if not (finite := np.isfinite(design.to_numpy()).all(axis=0)).all():
        raise ValueError(
            f"The term {design.columns[np.argmin(finite)]} is infinite in some rows. Transform it otherwise."
        )
    labels = frame.index[kept]
    model = Model(response.iloc[kept].set_axis(labels), design.set_axis(labels), hasconst=False)
    model.data.const_idx = spec.column_name_indexes.get("Intercept")
    model.formula, model.data.frame, model.data.design_info = formula, frame, spec
    model.data.missing_row_idx = np.delete(np.arange(len(frame)), kept)
    return model


def _functions() -> dict[str, Any]:
    """Return the caller's names, without those that would hide the formula's own words."""
    return {name: value for name, value in callers_names().items() if name not in patsy.builtins.__all__}
