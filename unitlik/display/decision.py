"""The three pictures of a cost-effectiveness analysis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from unitlik.arrays import Array
from unitlik.display import style
from unitlik.display.contours import ContourPicture, add_key, draw_regions, frame_plane, name_dots
from unitlik.display.labels import Label, label_curves
from unitlik.display.text import number

_K_LABEL = "willingness to pay for one unit of effect, k"


def _amount(value: float, _: Any = None) -> str:
    return f"{round(value, 12) + 0.0:,.10g}".replace("-", "−")


def _against_k(ax: Axes | None, values: pd.Series, y_label: str, marked: float | None) -> tuple[Axes, Line2D]:
    ax, tidy = style.axes_or_new(ax), pd.DataFrame({"k": values.index, "y": values.to_numpy()})
    sns.lineplot(tidy, x="k", y="y", estimator=None, color=style.LIKELIHOOD, linewidth=2.2, gid="estimate", ax=ax)
    line = ax.lines[-1]
    style.focus_axis(ax, _K_LABEL, (values.index[0], values.index[-1]))
    ax.xaxis.set_major_formatter(FuncFormatter(_amount))
    ax.set_ylabel(style.plain(y_label))
    if marked is not None:
        ax.axvline(marked, color=style.GREY, linewidth=0.8, linestyle=":", gid="k")
    return ax, line


def _mark(ax: Axes, curve: pd.Series, k: float, text: str, colour: Any, lines: Sequence[Array]) -> None:
    """Put a named dot on a curve at k, clear of the names before it."""
    x = curve.index.to_numpy()
    y = float(np.interp(k, x, curve))
    dot = ax.plot(k, y, "o", color=colour, markersize=5.5, zorder=6, gid=text, scalex=False, scaley=False)[0]
    x = np.union1d(np.linspace(x[0], x[-1], 300), [k])
    only_there = np.where(np.abs(x - k) <= 1.5 * np.ptp(x) / 299, y, np.nan)
    others = [np.interp(x, curve.index, each) for each in lines]
    label_curves(
        ax, x, [Label(text, only_there, colour)], others, [dot, *(each for each in ax.texts if each.get_text())]
    )


def draw_net_benefit(
    table: pd.DataFrame,
    ratio: float,
    pieces: Sequence[tuple[float, float]],
    alpha: float,
    marked: float | None,
    ax: Axes | None,
) -> Axes:
    """Draw net benefit against k, and on its zero line the ICER and the `pieces` of its confidence set."""
    ax, line = _against_k(ax, table["estimate"], f"incremental net benefit\n({table.columns.name})", marked)
    k, level, accent = table.index.to_numpy(), f"{100 * (1 - alpha):g}%", style.accents(1)[0]
    band = ax.fill_between(k, table["lower"], table["upper"], color=style.LIKELIHOOD, alpha=0.15, lw=0, gid="interval")
    for end in ("lower", "upper"):
        ax.plot(k, table[end], color=style.LIKELIHOOD, linewidth=0.8, gid=end)
    ax.axhline(0, color=style.GREY, linewidth=0.8, gid="zero")
    ax.yaxis.set_major_formatter(FuncFormatter(_amount))
    ax.set_ylim(ax.get_ylim())
    key: dict[str, Any] = {"estimate": line, f"{level} interval": band}
    for lower, upper in pieces:
        if lower < k[-1] and upper > k[0]:
            shown = np.clip([lower, upper], k[0], k[-1])
            key[f"{level} set for the ICER"] = ax.plot(shown, [0, 0], color=accent, linewidth=2.2, gid="icer")[0]
    add_key(ax, key)
    zero, lines = table["estimate"] * 0, [*table.to_numpy().T, np.zeros(len(k))]
    for value, prefix in [(ratio, "ICER "), *((end, "") for piece in pieces for end in piece)]:
        if k[0] <= value <= k[-1]:
            _mark(ax, zero, value, prefix + number(value), accent, lines)
    if marked is not None:
        text = f"{number(np.interp(marked, k, table['estimate']))} at k = {_amount(marked)}"
        _mark(ax, table["estimate"], marked, text, style.LIKELIHOOD, lines)
    return ax


def draw_acceptability(curve: pd.Series, comparison: str, marked: float | None, ax: Axes | None) -> Axes:
    ax, _ = _against_k(ax, curve, f"confidence that net benefit is above 0\n({comparison})", marked)
    for height in (0.025, 0.5, 0.975):
        ax.axhline(height, color=style.GREY, linewidth=0.6, linestyle="-" if height == 0.5 else "--", zorder=0.8)
    ax.set_ylim(-0.01, 1.01)
    ax.set_yticks([0.025, 0.25, 0.5, 0.75, 0.975], ["0.025", "0.25", "0.5", "0.75", "0.975"])
    if marked is not None:
        text = f"{np.interp(marked, curve.index, curve):.3f} at k = {_amount(marked)}"
        _mark(ax, curve, marked, text, style.LIKELIHOOD, [curve.to_numpy()])
    return ax


def draw_plane(picture: ContourPicture, slopes: Sequence[float], ax: Axes | None) -> Axes:
    """Draw incremental cost against incremental effect, with the origin in view and a line for each k."""
    ax, plane = style.axes_or_new(ax), picture.plane
    reach = np.array([[plane.x[0], plane.y[0]], [plane.x[-1], plane.y[-1]], [0, 0], *picture.named.values()])
    margin = 0.08 * np.ptp(reach, axis=0)
    (left, bottom), (right, top) = reach.min(axis=0) - margin, reach.max(axis=0) + margin
    frame_plane(ax, plane, (left, right), (bottom, top))
    ax.axhline(0, color=style.GREY, linewidth=0.8, zorder=0.8)
    ax.axvline(0, color=style.GREY, linewidth=0.8, zorder=0.8)
    ax.yaxis.set_major_formatter(FuncFormatter(_amount))
    add_key(ax, draw_regions(ax, picture))
    corners = []
    for x, horizontal, effect, width in ((0.01, "left", "less", -left), (0.99, "right", "more", right)):
        for y, vertical, cost in ((0.01, "bottom", "cheaper"), (0.99, "top", "dearer")):
            if width > 0.17 * (right - left):
                look: dict[str, Any] = {"ha": horizontal, "va": vertical, "fontsize": "x-small", "color": style.GREY}
                corners.append(ax.text(x, y, f"{cost},\n{effect} effect", transform=ax.transAxes, **look))
    name_dots(ax, picture)
    x = np.linspace(left, right, 400)
    for k in slopes:
        ax.plot(x, k * x, color=style.ink(), linewidth=1, zorder=4, gid=f"k = {k:g}", scalex=False, scaley=False)
    labels = [Label(f"k = {_amount(k)}", k * x, style.ink()) for k in slopes]
    label_curves(ax, x, labels, [each.y for each in labels], [each for each in ax.texts if each.get_text()])
    return ax
