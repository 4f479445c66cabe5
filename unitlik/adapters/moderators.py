"""The design matrix of a formula's right-hand side, over columns that are looked up only when it names them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import patsy
from patsy import builtins

from unitlik.numerics.arrays import Array, quiet

_FUNCTIONS = {"np": np, "log": np.log, "exp": np.exp, "sqrt": np.sqrt, "abs": np.abs}


class _Columns:
    def __init__(self, column: Callable[[str], pd.Series]) -> None:
        self.column = column

    def __getitem__(self, name: str) -> Any:
        if name in _FUNCTIONS or name in builtins.__all__ or name.startswith("_patsy"):
            raise KeyError(name)
        return self.column(name)


@quiet
def moderator_design(formula: str, column: Callable[[str], pd.Series]) -> tuple[Array, list[str]]:
    """Return the matrix and its columns' names. A formula that names no column gives one row."""
    try:
        description = patsy.ModelDesc.from_formula(formula)
        if description.lhs_termlist:
            raise ValueError(f"moderators has nothing to the left of ~. Write it as '~{formula.partition('~')[2]}'.")
        if not any(term.factors for term in description.rhs_termlist):
            if not description.rhs_termlist:
                raise ValueError(f"moderators={formula!r} leaves no coefficient. Name a column, or leave it out.")
            return np.ones((1, 1)), ["Intercept"]
        environment = patsy.EvalEnvironment([_FUNCTIONS])
        matrix = patsy.dmatrix(description, _Columns(column), environment, NA_action=patsy.NAAction(NA_types=[]))
    except (patsy.PatsyError, SyntaxError) as error:
        if isinstance(error.__cause__, ValueError):
            raise error.__cause__ from None
        raise ValueError(f"moderators={formula!r} cannot be read as a formula: {error}") from error
    return np.array(matrix), matrix.design_info.column_names
