"""The three pictures of a cost-effectiveness analysis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from unitlik.display import style
from unitlik.display.contours import ContourPicture, add_key, draw_regions, frame_plane, name_dots
from unitlik.display.labels import Label, label_curves
from unitlik.wording import interval_text, number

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


def _dot(ax: Axes, k: float, y: float, colour: Any) -> Line2D:
    return ax.plot(k, y, "o", color=colour, markersize=6, zorder=6, scalex=False, scaley=False)[0]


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
    key: dict[str, Any] = {f"estimate and {level} interval": (band, line)}
    if marked is not None:
        height, lower, upper = (float(np.interp(marked, k, table[name])) for name in table)
        text = f"at k = {_amount(marked)}: {number(height)} {interval_text([(lower, upper)])}"
        key[text] = _dot(ax, marked, height, style.LIKELIHOOD)
    key[f"ICER {number(ratio)}"] = _dot(ax, ratio if np.isfinite(ratio) else np.nan, 0, accent)
    key[f"its {level} set {interval_text(pieces)}"] = Line2D([], [], color=accent, linewidth=2.2)
    for lower, upper in pieces:
        if lower < k[-1] and upper > k[0]:
            ax.plot(np.clip([lower, upper], k[0], k[-1]), [0, 0], color=accent, linewidth=2.2, gid="icer")
    add_key(ax, key)
    return ax


def draw_acceptability(curve: pd.Series, comparison: str, marked: float | None, ax: Axes | None) -> Axes:
    ax, _ = _against_k(ax, curve, f"confidence that net benefit is above 0\n({comparison})", marked)
    for height in (0.025, 0.5, 0.975):
        ax.axhline(height, color=style.GREY, linewidth=0.6, linestyle="-" if height == 0.5 else "--", zorder=0.8)
    ax.set_ylim(-0.01, 1.01)
    ax.set_yticks([0.025, 0.25, 0.5, 0.75, 0.975], ["0.025", "0.25", "0.5", "0.75", "0.975"])
    if marked is not None:
        height = float(np.interp(marked, curve.index, curve))
        add_key(ax, {f"at k = {_amount(marked)}: {height:.3f}": _dot(ax, marked, height, style.LIKELIHOOD)})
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
    below_key = add_key(ax, draw_regions(ax, picture)) - 0.01
    for x, horizontal, effect, width in ((0.01, "left", "less", -left), (0.99, "right", "more", right)):
        for y, vertical, cost, height in ((0.01, "bottom", "less", -bottom), (below_key, "top", "more", top)):
            if width > 0.17 * (right - left) and height > 0.11 * (top - bottom):
                look: dict[str, Any] = {"ha": horizontal, "va": vertical, "fontsize": "x-small", "color": style.GREY}
                ax.text(x, y, f"{cost} cost,\n{effect} effect", transform=ax.transAxes, **look)
    name_dots(ax, picture)
    along = np.linspace(left, right, 400)
    labels = [Label(f"k = {_amount(k)}", k * along, style.ink()) for k in slopes]
    for each in labels:
        ax.plot(along, each.y, color=each.colour, linewidth=1, zorder=4, gid=each.text, scalex=False, scaley=False)
    taken = [ax.get_legend(), *(each for each in ax.texts if each.get_text())]
    label_curves(ax, along, labels, [each.y for each in labels], taken)
    return ax
