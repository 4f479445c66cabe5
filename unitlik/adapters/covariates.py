"""Formulas that unitlik reads itself: a trial's covariates, a meta-analysis's moderators, and a fit's variables."""

import ast
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import patsy
from patsy import builtins

from unitlik.numerics.arrays import Array, quiet

_FUNCTIONS = {"np": np, "log": np.log, "exp": np.exp, "sqrt": np.sqrt, "abs": np.abs}


def variables(code: str) -> set[str]:
    """Return the names that a factor of a formula reads, whether bare or as Q("...")."""
    try:
        nodes = list(ast.walk(ast.parse(code.strip(), mode="eval")))
    except SyntaxError:
        return {code.strip("` ")}
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    functions = {id(each) for call in calls for each in ast.walk(call.func)}
    quoted = [call.args[0] for call in calls if getattr(call.func, "id", "") == "Q" and call.args]
    names = {node.id for node in nodes if isinstance(node, ast.Name) and id(node) not in functions}
    return names | {str(node.value) for node in quoted if isinstance(node, ast.Constant)}


class Formula:
    """`outcome ~ covariates`. Functions are looked up in `namespace`."""

    def __init__(self, text: str, namespace: Mapping[str, Any], argument: str) -> None:
        self.text, self.argument = " ".join(text.split()), argument
        self.environment = patsy.EvalEnvironment([namespace, {"np": np}])
        try:
            parsed = patsy.ModelDesc.from_formula(text)
        except patsy.PatsyError as error:
            raise self._unreadable(error) from error
        left = [factor.code for term in parsed.lhs_termlist for factor in term.factors]
        self.outcome = next(iter(variables(left[0])), None) if len(left) == 1 else None
        """The column on the left, or None unless that side is one plain column."""
        if self.outcome is not None and left[0] not in (self.outcome, f"Q({self.outcome!r})", f'Q("{self.outcome}")'):
            self.outcome = None
        # Each arm has an intercept, so factors are coded as contrasts even if the formula leaves it out.
        self.terms = patsy.ModelDesc([], list(dict.fromkeys([patsy.INTERCEPT, *parsed.rhs_termlist])))
        self.factors = {factor.code for term in parsed.rhs_termlist for factor in term.factors}
        self.variables = {name for code in self.factors for name in variables(code)}

    def _unreadable(self, error: Exception) -> ValueError:
        return ValueError(f"The {self.argument} formula {self.text!r} cannot be used. {error}")

    def designs(self, frame: pd.DataFrame, versions: list[pd.DataFrame]) -> tuple[Array, list[str]]:
        """Return the designs of other versions of a frame, as the frame itself codes them, and their columns."""
        # A row that a function makes NaN stays, so that the caller can name it.
        keep = patsy.NAAction(NA_types=[])
        try:
            own = patsy.dmatrix(self.terms, frame, self.environment, NA_action=keep)
            others = [
                own if each is frame else patsy.dmatrix(own.design_info, each, NA_action=keep) for each in versions
            ]
        except patsy.PatsyError as error:
            raise self._unreadable(error) from error
        return np.array(others), own.design_info.column_names


class _Columns:
    """Data for patsy, whose columns are read only when the formula names them."""

    def __init__(self, column: Callable[[str, bool], pd.Series], factors: set[str]) -> None:
        self.column, self.factors = column, factors

    def __getitem__(self, name: str) -> Any:
        if name in _FUNCTIONS or name in builtins.__all__ or name.startswith("_patsy"):
            raise KeyError(name)
        return self.column(name, name in self.factors)


@quiet
def moderator_design(
    formula: str, column: Callable[[str, bool], pd.Series], new: Callable[[str, bool], pd.Series] | None = None
) -> tuple[Array, list[str]]:
    """Return the matrix and its columns' names, or the matrix of `new` values as `column` codes them.

    Each takes a variable's name and whether the formula calls it a factor. A formula with no variable gives one row.
    """
    try:
        description = patsy.ModelDesc.from_formula(formula)
        if description.lhs_termlist:
            raise ValueError(f"moderators has nothing to the left of ~. Write it as '~{formula.partition('~')[2]}'.")
        if not any(term.factors for term in description.rhs_termlist):
            if not description.rhs_termlist:
                raise ValueError(f"moderators={formula!r} leaves no coefficient. Name a column, or leave it out.")
            return np.ones((1, 1)), ["Intercept"]
        environment = patsy.EvalEnvironment([_FUNCTIONS])
        codes = [factor.code for term in description.rhs_termlist for factor in term.factors]
        factors = {name for code in codes if code.startswith("C(") for name in variables(code)}
        keep = patsy.NAAction(NA_types=[])
        matrix = patsy.dmatrix(description, _Columns(column, factors), environment, NA_action=keep)
        if new is not None:
            matrix = patsy.dmatrix(matrix.design_info, _Columns(new, factors), NA_action=keep)
    except (patsy.PatsyError, SyntaxError) as error:
        if isinstance(error.__cause__, ValueError):
            raise error.__cause__ from None
        raise ValueError(f"moderators={formula!r} cannot be read as a formula: {error}") from error
    return np.array(matrix), matrix.design_info.column_names


def response_and_covariates(results: Any) -> tuple[set[str], set[str]]:
    """Return the names of the variables that a statsmodels fit models, and of those that it conditions on."""
    model = results.model
    formula = getattr(model, "formula", None)
    if not isinstance(formula, str):
        return {str(model.endog_names)}, set(map(str, model.exog_names))
    try:
        parsed = patsy.ModelDesc.from_formula(formula)
    except patsy.PatsyError:  # formulaic reads more than patsy does
        return {str(model.endog_names)}, set(map(str, model.exog_names))
    left, right = (
        {name for term in side for factor in term.factors for name in variables(factor.code)}
        for side in (parsed.lhs_termlist, parsed.rhs_termlist)
    )
    return left, right
