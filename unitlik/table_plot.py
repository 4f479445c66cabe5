"""`plot_table`: the forest plot of a model's coefficients."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from unitlik.inference.reference import ReferenceDistribution

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_table(
    table: pd.DataFrame,
    ax: "Axes | None" = None,
    *,
    intercept: bool = False,
    subgroups: Any = None,
    sort: Any = None,
    highlight: Any = None,
    exponentiated: bool | None = None,
    alpha: float | None = None,
) -> "Axes":
    """Draw the result of :func:`table` as a forest plot. Slice it or rename its rows first, as you like.

    Parameters
    ----------
    table
        A DataFrame with ``estimate``, ``lower`` and ``upper``, and perhaps ``pvalue``.
    intercept
        Whether to draw a row that is called "Intercept" or "const".
    subgroups
        Headings to gather the rows under: a column, a dict from the rows' names, or a value for each row.
    sort
        A column such as "estimate" or "pvalue", or "precision", "label", or a value for each row.
    highlight
        The row or rows to colour.
    exponentiated, alpha
        What the table holds: whether ratios, and one minus the level of its intervals. They change no number, and
        are needed only for a table that has lost its ``attrs``, or that you made yourself.
    """
    # Imported here so that `import unitlik` loads no plotting library.
    from unitlik.display.forest import draw_forest
    from unitlik.display.frames.coefficients import coefficient_forest

    if not isinstance(table, pd.DataFrame):
        raise TypeError("plot_table takes a DataFrame, such as unitlik.table(results) or its rows .loc[['x']].")
    if missing := [name for name in ("estimate", "lower", "upper") if name not in table]:
        raise ValueError(f"The table has no column {missing[0]!r}. Keep the names estimate, lower and upper.")
    exponentiated = table.attrs.get("exponentiated") if exponentiated is None else exponentiated
    if exponentiated is None:
        if not (table[["estimate", "lower", "upper"]] < 0).any(axis=None):
            raise ValueError("The table does not say whether it holds ratios. Pass exponentiated=True or False.")
        exponentiated = False
    if alpha is not None and alpha != table.attrs.get("alpha", alpha):
        raise ValueError(f"The table's intervals have alpha={table.attrs['alpha']}. Pass alpha to unitlik.table().")
    alpha = table.attrs.get("alpha", 0.05) if alpha is None else alpha
    ReferenceDistribution().quantile(alpha)
    return draw_forest(coefficient_forest(table, intercept, subgroups, sort, highlight, bool(exponentiated), alpha), ax)
