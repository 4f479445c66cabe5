"""Forest plots: a line for each unit, with the effect within it or with its pull."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from unitlik.display import style
from unitlik.numerics.tolerances import ROUNDING


def _rows(ax: Axes | None, names: Sequence[str]) -> Axes:
    ax = style.axes_or_new(ax, height=max(1.3 + 0.24 * len(names), 2.2))
    ax.set_yticks(range(len(names)), [style.plain(name) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.7)
    ax.tick_params(axis="y", length=0, pad=8, labelsize="small" if len(names) > 15 else None)
    ax.spines["left"].set_visible(False)
    return ax


def _colours(table: pd.DataFrame) -> list[Any]:
    accent = style.accents(1)[0]
    return [accent if named else style.ink() for named in table["named"]]


def draw_forest(
    table: pd.DataFrame,
    estimate: float,
    interval: Sequence[tuple[float, float]],
    pooled_name: str,
    x_label: str,
    limits: tuple[float, float],
    log_x: bool,
    note: str,
    ax: Axes | None = None,
) -> Axes:
    """Draw `table`'s `peak`, `lower` and `upper`, sized by `information`. An arrow marks an end out of view."""
    ax = _rows(ax, [*table["text"], pooled_name])
    style.focus_axis(ax, x_label, limits, log_x)
    style.mark_interval(ax, interval)
    last, colours = len(table), _colours(table)
    units = zip(range(last), table["lower"], table["upper"], colours, strict=True)
    for row, lower, upper, colour in [*units, *((last, *piece, style.LIKELIHOOD) for piece in interval)]:
        width = 2.4 if row == last else 1.2
        if row < last and table["level"].iat[row]:
            where = ax.get_yaxis_transform()
            ax.text(0.01, row, "not estimable", transform=where, va="center", color=style.GREY, fontsize="small")
            continue
        ax.plot(np.clip([lower, upper], *limits), [row, row], color=colour, linewidth=width, solid_capstyle="butt")
        for beyond, edge, arrow in ((lower < limits[0], limits[0], "<"), (upper > limits[1], limits[1], ">")):
            if beyond:
                ax.plot(edge, row, marker=arrow, color=colour, markersize=4.5, clip_on=False)

    share = table["information"].clip(lower=0)
    points = pd.DataFrame(
        {"peak": table["peak"], "row": range(last), "area": 14 + 80 * share / max(share.max(), ROUNDING)}
    )
    seen = table["peak"].between(*limits).to_numpy()
    if seen.any():
        colour = [each for each, visible in zip(colours, seen, strict=True) if visible]
        sns.scatterplot(
            points[seen], x="peak", y="row", s=points["area"][seen], color=colour, marker="s", lw=0, zorder=3, ax=ax
        )
    if limits[0] <= estimate <= limits[1]:
        ax.axvline(estimate, color=style.LIKELIHOOD, linestyle="--", linewidth=1, zorder=1)
        ax.plot(estimate, last, marker="D", color=style.LIKELIHOOD, markersize=7)
    ax.get_yticklabels()[-1].set(color=style.LIKELIHOOD, fontweight="bold")
    ax.set_ylabel("")
    style.focus_axis(ax, x_label, limits, log_x)
    style.warn(ax, note)
    return ax


def draw_pulls(table: pd.DataFrame, x_label: str, note: str, ax: Axes | None = None) -> Axes:
    """Draw `table`'s `pull`, in its order, as bars from 0, which cannot be taken for estimates with intervals."""
    ax = _rows(ax, list(table["text"]))
    ax.axvline(0, color=style.GREY, linewidth=0.8)
    accent, reach = style.accents(1)[0], 1.08 * table["pull"].abs().max() or 1
    ax.barh(range(len(table)), table["pull"], 0.7, color=[accent if named else style.GREY for named in table["named"]])
    ax.set_xlim(-reach, reach)
    ax.set(xlabel=style.plain(x_label), ylabel="")
    style.warn(ax, note)
    return ax
