"""The forest plot of a table of coefficients."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from unitlik.display.forest import Forest
from unitlik.display.frames import forest_lines
from unitlik.errors import suggestion
from unitlik.numerics.arrays import Array
from unitlik.wording import label, listing

_INTERCEPTS = ("intercept", "const")
_ENDS = ["estimate", "lower", "upper"]


def coefficient_forest(
    table: pd.DataFrame, intercept: bool, subgroups: Any, sort: Any, highlight: Any, exponentiated: bool, alpha: float
) -> Forest:
    numbers = table.filter([*_ENDS, "pvalue"]).apply(lambda column: column.to_numpy(float, na_value=np.nan))
    is_no_ratio = _are_no_effects(table) & exponentiated
    if exponentiated and (numbers[_ENDS][~is_no_ratio] < 0).any(axis=None):
        raise ValueError("The table has values below 0, so they are not ratios. Pass exponentiated=False.")
    named = (
        list(highlight)
        if isinstance(highlight, list | pd.Index | np.ndarray)
        else [highlight] * (highlight is not None)
    )
    for name in named:
        if name not in table.index:
            raise ValueError(f"The table has no row {name!r}. {suggestion(name, table.index)}")
    lines = forest_lines.unit_lines(numbers, exponentiated).assign(named=table.index.isin(named))
    shown = np.array([intercept or label(name).lower() not in _INTERCEPTS for name in table.index], bool)
    shown &= ~is_no_ratio
    left_out = listing([label(name) for name in table.index[is_no_ratio]])
    if not shown.any():
        raise ValueError("The table has no row to draw. For the intercept alone, pass intercept=True.")
    lines = lines[shown]
    if subgroups is not None:
        values = _per_row(table, subgroups, "subgroups")[shown]
        lines["subgroup"], levels = pd.factorize(values.astype(object).where(values.notna(), "Other"))
    if sort is not None and sort is not False:
        sort = "estimate" if sort is True else sort
        if isinstance(sort, str) and sort in ("label", "precision") and sort not in table:
            key = lines["label"].str.casefold() if sort == "label" else -lines["precision"]
        else:
            key = _per_row(table, sort, "sort")[shown]
        lines = forest_lines.in_order(lines, key)
    if subgroups is not None:
        lines = forest_lines.under_headings(lines, [label(level) for level in levels], {})
    return forest_lines.forest_of(
        lines,
        title="Coefficient",
        x_label="ratio (log scale)" if exponentiated else "coefficient",
        alpha=alpha,
        is_ratio=exponentiated,
        null=float(exponentiated),
        notes=[f"Not a ratio, and so not drawn: {left_out}."] if left_out else [],
        after={"p-value": [forest_lines.pvalue_cell(each) for each in lines["pvalue"]]} if "pvalue" in lines else {},
    )


def _are_no_effects(table: pd.DataFrame) -> Array:
    """Return the dispersions and cuts of `unitlik.table`: they have an interval but no test of 0."""
    if not {"pvalue", "note"} <= set(table.columns):
        return np.zeros(len(table), bool)
    return (table["pvalue"].isna() & table["upper"].notna()).to_numpy(bool)


def _per_row(table: pd.DataFrame, key: Any, argument: str) -> pd.Series:
    """Return a column, a mapping from the rows' names, or a list, as one value for each row."""
    if isinstance(key, Mapping | pd.Series):
        if not any(name in key for name in table.index):
            raise ValueError(f"{argument} names no row of the table. Map each row's name to its value.")
        return pd.Series([key.get(name) for name in table.index])
    if not pd.api.types.is_list_like(key):
        if key not in table:
            raise ValueError(f"The table has no column {key!r} for {argument}. {suggestion(key, table.columns)}")
        return table[key].reset_index(drop=True)
    if len(key) != len(table):
        raise ValueError(f"{argument} has {len(key)} values, but the table has {len(table)} rows. Give one for each.")
    return pd.Series(key)
