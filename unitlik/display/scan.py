"""Drawing a scan: a line of evidence for each column, and the focus along one."""

import textwrap
from typing import Any, NamedTuple

import matplotlib.dates as mdates
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from unitlik.display import style

_LEAST_PVALUE = 1e-4
_BAND: dict[str, Any] = {"color": style.GREY, "alpha": 0.2, "linewidth": 0}


class AlongPicture(NamedTuple):
    points: pd.DataFrame
    """`text`, `value`, the band's `lower` and `upper`, and the `side`'s value. Ranges have `left`, `x` and `right`."""
    n_ranges: int
    """How many of the points, from the first, are ranges on a continuous axis."""
    centre: float
    centre_name: str
    point_name: str
    band_name: str
    x_label: str
    y_label: str
    log_y: bool
    note: str


def draw_evidence(lines: pd.DataFrame, alpha: float, note: str, ax: Axes | None) -> Axes:
    """Draw each `pvalue` as a bar that grows as it falls. Those `found` are coloured, and say `where`."""
    ax = style.axes_or_new(ax, height=max(1.3 + 0.28 * len(lines), 2.2))
    lengths, accent = -np.log10(lines["pvalue"].clip(_LEAST_PVALUE)), style.accents(1)[0]
    rows, colours = np.arange(len(lines)), [accent if found else style.GREY for found in lines["found"]]
    ax.hlines(rows, 0, lengths, colours, linewidth=2)
    sns.scatterplot(x=lengths, y=rows, color=colours, linewidth=0, clip_on=False, zorder=3, ax=ax)
    ax.axvline(-np.log10(alpha), color=style.GREY, linestyle=":", linewidth=1)
    for row in np.flatnonzero(lines["found"]):
        place: dict[str, Any] = {"xytext": (0, 3), "textcoords": "offset points", "fontsize": "small", "va": "bottom"}
        ax.annotate(style.plain(lines["where"].iat[row]), (0, row), **place)
    reach = max(lengths.max(), 1.7 - np.log10(alpha), 3)
    ticks = [1, alpha, *(each for each in 10.0 ** -np.arange(2, reach + 0.01) if each < alpha / 3)]
    names = [f"{'≤ ' * bool(each <= _LEAST_PVALUE)}{np.format_float_positional(each, 6, trim='-')}" for each in ticks]
    ax.set_xticks(-np.log10(ticks), names)
    ax.set_yticks(rows, [style.plain(each) for each in lines["text"]])
    ax.tick_params(axis="y", length=0, pad=8)
    ax.spines["left"].set_visible(False)
    ax.set(xlim=(0, 1.04 * reach), ylim=(len(lines) - 0.4, -0.9), ylabel="")
    ax.set_xlabel("p-value, allowing for all the columns scanned")
    style.warn(ax, note)
    return ax


def draw_along(picture: AlongPicture, ax: Axes | None) -> Axes:
    ax, accent = style.axes_or_new(ax), style.accents(1)[0]
    points = _on_ranges(picture.points, picture.n_ranges, ax) if picture.n_ranges else _on_levels(picture.points, ax)
    ax.bar(
        points["left"],
        points["upper"] - points["lower"],
        points["right"] - points["left"],
        points["lower"],
        align="edge",
        **_BAND,
    )
    pooled = ax.axhline(picture.centre, **style.POOLED_LINE | {"linewidth": 1.4})
    ax.hlines(points["side"], points["left"], points["right"], color=accent, linewidth=2.5)
    left, right = ax.get_xlim()
    for x in points["x"][points["value"].isna()].clip(left + 0.02 * (right - left), right - 0.02 * (right - left)):
        place: dict[str, Any] = {
            "transform": ax.get_xaxis_transform(),
            "rotation": 90,
            "ha": "center",
            "fontsize": "small",
        }
        ax.text(x, 0.03, "not estimable", color=style.GREY, **place)
    _draw_points(ax, points, picture.log_y)
    ax.set(xlabel=style.plain(picture.x_label), ylabel=style.plain(textwrap.fill(picture.y_label, 45)))
    handles = {
        picture.point_name: Line2D([], [], color=style.ink(), marker="o", markersize=5, linestyle=""),
        picture.centre_name: pooled,
        picture.band_name: Patch(**_BAND),
    }
    if points["side"].notna().any():
        handles["the two sides that differ most"] = Line2D([], [], color=accent, linewidth=2.5)
    ax.legend(handles.values(), map(style.plain, handles), loc="upper center", ncols=2, frameon=False, fontsize="small")
    style.warn(ax, picture.note)
    return ax


def _on_levels(points: pd.DataFrame, ax: Axes) -> pd.DataFrame:
    x, crowded = np.arange(len(points)), points["text"].str.len().max() * len(points) > 60
    ax.set_xticks(x, map(style.plain, points["text"]), rotation=90 * crowded)
    if len(points) > 20:
        ax.tick_params(axis="x", labelsize="x-small" if len(points) <= 35 else 5)
    ax.set_xlim(-0.6, len(points) - 0.4)
    return points.assign(left=x - 0.4, x=x, right=x + 0.4)


def _on_ranges(points: pd.DataFrame, n_ranges: int, ax: Axes) -> pd.DataFrame:
    """Put the ranges on the column's own axis, and the missing values apart at its right."""
    ends, kind = ["left", "x", "right"], points["x"].dtype.kind
    if kind in "mM":
        in_days = mdates.date2num if kind == "M" else lambda times: times / pd.Timedelta(days=1)
        points = points.assign(**{name: in_days(points[name]) for name in ends})
    if kind == "M":
        ax.xaxis.set_major_locator(locator := mdates.AutoDateLocator(minticks=3, maxticks=8))
        ax.xaxis.set_major_formatter(mdates.ConciseDateFormatter(locator))
    first, last = points["left"].iat[0], points["right"].iat[n_ranges - 1]
    ax.set_xlim(first, last)
    if n_ranges < len(points):
        ticks = [each for each in ax.get_xticks() if first <= each <= last]
        points = points.copy()
        points.loc[n_ranges, ends] = last + (last - first) * np.array([0.08, 0.13, 0.18])
        ax.set_xticks([*ticks, points["x"].iat[-1]], [*ax.xaxis.get_major_formatter().format_ticks(ticks), "missing"])
        ax.set_xlim(first, points["right"].iat[-1])
    return points


def _draw_points(ax: Axes, points: pd.DataFrame, is_log: bool) -> None:
    """Leave room for the legend. An arrow stands for a point that would squeeze all the others."""
    marks = points[["value", "lower", "upper", "side"]].to_numpy()
    log_y = is_log and np.nanmax(marks) > 3 * np.nanmin(marks) > 0
    marks = np.log(marks) if log_y else marks
    widths = marks[:, 2] - marks[:, 1]
    middle, usual = np.nanmedian(marks[:, 1:3]), np.nanmedian(widths)
    far = np.abs(marks[:, 0] - middle) > 4 * np.nanmax(
        [usual, *np.abs(marks[:, 3] - middle), np.nanmedian(np.abs(marks[:, 0] - middle))]
    )
    marks = np.r_[marks[~far & (widths <= 4 * usual)].ravel(), marks[widths <= 4 * usual, 1:3].ravel(), marks[:, 3]]
    limits = np.nanmin(marks) + (np.nanmax(marks) - np.nanmin(marks)) * np.array([-0.05, 1.2])
    if log_y:
        ax.set_yscale("log")
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if np.ptp(limits) < 6 else (1,)))
        ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        ax.yaxis.set_minor_formatter(NullFormatter())
    low, high = np.exp(limits) if log_y else limits
    ax.set_ylim(low, high)
    seen = points[points["value"].between(low, high)]
    sns.scatterplot(seen, x="x", y="value", color=style.ink(), linewidth=0, clip_on=False, zorder=3, ax=ax)
    for beyond, edge, arrow in ((points["value"] < low, low, "v"), (points["value"] > high, high, "^")):
        for x in points["x"][beyond]:
            ax.plot(x, edge, arrow, color=style.ink(), clip_on=False)
