"""A fit's formula, whichever engine built it."""

import inspect
import re
import warnings
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import patsy
import patsy.builtins

from unitlik.numerics.arrays import Array

_TOKEN = re.compile(
    r"""Q\(\s*(?P<mark>['"])(?P<quoted>.*?)(?P=mark)\s*\)|`(?P<ticked>[^`]*)`|'[^']*'|"[^"]*"|"""
    r"(?<![\w.])(?P<bare>[^\W\d]\w*)\b(?!\s*(?:\(|=(?!=)))"
)


def formula_spec(model: Any) -> Any:
    """Return the patsy or formulaic description of the right-hand side, or None for a fit from arrays."""
    return getattr(model.data, "model_spec", None) or getattr(model.data, "design_info", None)


def column_names(model: Any) -> list[str]:
    """Return the names of the design's columns. Many models add to `exog_names`, and some overwrite it."""
    if model.exog is None:
        return []
    original, width = model.data.orig_exog, model.exog.shape[1]
    if hasattr(original, "columns"):
        return [str(name) for name in original.columns]
    names = [name for name in model.exog_names if not str(name).startswith(("inflate_", "zm_"))]
    return [str(name) for name in names[:width]]


def mentioned(code: str, columns: Collection[Hashable]) -> list[str]:
    """Return the data's columns that a piece of a formula reads."""
    if code in columns:
        return [code]
    names = (match["quoted"] or match["ticked"] or match["bare"] for match in _TOKEN.finditer(code))
    return [name for name in names if name in columns]


def formula_variables(spec: Any, columns: Collection[Hashable]) -> list[str]:
    """Return the data's columns that the right-hand side reads, in its order."""
    factors = (factor for term in spec.terms for factor in term.factors)
    codes = [factor.name() if isinstance(spec, patsy.DesignInfo) else factor.expr for factor in factors]
    return list(dict.fromkeys(name for code in codes for name in mentioned(code, columns)))


def build_design(spec: Any, frame: pd.DataFrame, names: list[str]) -> Array:
    """Return the named columns of the design of some rows, with the transformations and levels that the fit learnt.

    An unseen level is an error. A missing value gives a row of NaN.
    """
    frame = frame.reset_index(drop=True)
    if isinstance(spec, patsy.DesignInfo):
        built = patsy.build_design_matrices([spec], frame, return_type="dataframe")[0]
    else:
        # statsmodels converts nullable text for the fit, and formulaic would take it for numbers.
        frame = frame.astype({name: object for name, kind in frame.dtypes.items() if isinstance(kind, pd.StringDtype)})
        with warnings.catch_warnings():
            # formulaic would only warn, and code the level as the baseline.
            warnings.filterwarnings("error", ".*categories outside of the nominated levels")
            built = spec.get_model_matrix(frame, context=callers_names(), na_action="drop")
    # After drop_cols=, the formula still has the columns that the fit left out.
    if list(built.columns) != names and set(names) <= set(built.columns):
        built = built[names]
    return np.asarray(built.reindex(frame.index).astype(float))


def build_response(code: str, frame: pd.DataFrame) -> Array:
    """Return a response such as np.log(cost), from the name that statsmodels prints for it."""
    columns = {name: frame[name] for name in mentioned(code, frame.columns)}
    environment = patsy.EvalEnvironment([columns, vars(patsy.builtins), callers_names(), {"np": np}])
    return np.asarray(environment.eval(code), float)


def callers_names() -> Mapping[str, Any]:
    """Return the names that the user's code can see, since formulaic forgets the functions that a formula called."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("unitlik", "numpy", "functools"):
        frame = frame.f_back
    names = {} if frame is None else {**frame.f_globals, **frame.f_locals}
    # The formula's own words, such as C and I, mean what they did at the fit.
    return {name: value for name, value in names.items() if name not in ("C", "I", "Q")}
