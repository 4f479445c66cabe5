"""The three pictures of a cost-effectiveness analysis, for one comparison and for several arms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter

from unitlik.display import style
from unitlik.display.contours import (
    ContourPicture,
    Plane,
    add_key,
    contour_grid,
    draw_regions,
    frame_plane,
    label_points,
    name_dots,
)
from unitlik.display.labels import Label, label_curves
from unitlik.numerics.arrays import Array
from unitlik.wording import interval_text, number

_K_LABEL = "willingness to pay for one unit of effect, k"


def _amount(value: float, _: Any = None) -> str:
    return f"{round(value, 12) + 0.0:,.10g}".replace("-", "−")


def _against_k(ax: Axes | None, values: pd.Series, y_label: str, marked: float | None) -> tuple[Axes, Line2D]:
    ax, tidy = style.axes_or_new(ax), pd.DataFrame({"k": values.index, "y": values.to_numpy()})
    sns.lineplot(tidy, x="k", y="y", estimator=None, color=style.LIKELIHOOD, linewidth=2.2, gid="estimate", ax=ax)
    line = ax.lines[-1]
    _frame_k(ax, values.index, y_label, marked)
    return ax, line


def _frame_k(ax: Axes, k: pd.Index, y_label: str, marked: float | None) -> None:
    style.focus_axis(ax, _K_LABEL, (k[0], k[-1]))
    ax.xaxis.set_major_formatter(FuncFormatter(_amount))
    ax.set_ylabel(style.plain(y_label))
    if marked is not None:
        ax.axvline(marked, color=style.GREY, linewidth=0.8, linestyle=":", gid="k")


def _arms_against_k(
    ax: Axes | None, values: pd.DataFrame, y_label: str, marked: float | None
) -> tuple[Axes, list[Any]]:
    """Draw a line for each column, and return the lines. An arm has one colour in all the pictures."""
    ax, tidy = style.axes_or_new(ax), values.melt(value_name="y", ignore_index=False).reset_index()
    before, colours = len(ax.lines), style.accents(values.shape[1], ())
    look: dict[str, Any] = {"hue": "arm", "style": "arm", "palette": colours, "linewidth": 2, "legend": False}
    sns.lineplot(tidy, x="k", y="y", estimator=None, ax=ax, **look)
    lines = list(ax.lines)[before:]
    for arm, line in zip(values, lines, strict=True):
        line.set_gid(f"arm-{arm}")
    _frame_k(ax, values.index, y_label, marked)
    return ax, lines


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


def draw_arms_net_benefit(table: pd.DataFrame, alpha: float, marked: float | None, ax: Axes | None) -> Axes:
    """Draw each arm's net benefit against the best of the others. The table has a row for each k and arm."""
    arms = table.index.unique("arm")
    estimate, lower, upper = (table[name].unstack("arm")[arms] for name in ("estimate", "lower", "upper"))
    ax, lines = _arms_against_k(ax, estimate, "net benefit against the best other arm", marked)
    key: dict[str, Any] = {}
    for arm, line in zip(arms, lines, strict=True):
        band = ax.fill_between(lower.index, lower[arm], upper[arm], color=line.get_color(), alpha=0.12, lw=0)
        key[style.shortened(arm)] = (band, line)
    key[f"{100 * (1 - alpha):g}% interval"] = Patch(color=style.GREY, alpha=0.25, lw=0)
    ax.axhline(0, color=style.GREY, linewidth=0.8, gid="zero")
    ax.yaxis.set_major_formatter(FuncFormatter(_amount))
    add_key(ax, key)
    return ax


def draw_arms_acceptability(curves: pd.DataFrame, marked: float | None, ax: Axes | None) -> Axes:
    ax, lines = _arms_against_k(ax, curves, "confidence that the arm is the best value", marked)
    ax.set_ylim(-0.01, 1.01)
    ax.set_yticks(np.linspace(0, 1, 5))
    key = {}
    for (arm, curve), line in zip(curves.items(), lines, strict=True):
        name = style.shortened(str(arm))
        if marked is not None:
            height = float(np.interp(marked, curve.index, curve))
            _dot(ax, marked, height, line.get_color())
            name += f" ({height:.2f})"
        key[name] = line
    add_key(ax, key)
    return ax


def _frame_quadrants(ax: Axes, plane: Plane, points: Array, margin: float) -> tuple[float, float, float, float]:
    """Set up a plane that shows the points and the origin, and return its left, right, bottom and top."""
    reach = np.r_[points, [[0, 0]]]
    room = margin * np.ptp(reach, axis=0)
    (left, bottom), (right, top) = reach.min(axis=0) - room, reach.max(axis=0) + room
    frame_plane(ax, plane, (left, right), (bottom, top))
    ax.axhline(0, color=style.GREY, linewidth=0.8, zorder=0.8)
    ax.axvline(0, color=style.GREY, linewidth=0.8, zorder=0.8)
    ax.yaxis.set_major_formatter(FuncFormatter(_amount))
    return left, right, bottom, top


def _draw_thresholds(ax: Axes, slopes: Sequence[float], intercepts: Sequence[float], **look: Any) -> None:
    along = np.linspace(*ax.get_xlim(), 400)
    labels = [Label(f"k = {_amount(k)}", k * along + at, style.ink()) for k, at in zip(slopes, intercepts, strict=True)]
    for each in labels:
        ax.plot(along, each.y, color=each.colour, lw=1, zorder=4, gid=each.text, scalex=False, scaley=False, **look)
    taken = [ax.get_legend(), *(each for each in ax.texts if each.get_text())]
    label_curves(ax, along, labels, [each.y for each in labels], taken)


def draw_arms_plane(
    arms: pd.DataFrame,
    order: Array,
    control: str,
    regions: Mapping[str, ContourPicture],
    slopes: Sequence[float],
    ax: Axes | None,
) -> Axes:
    """Draw the arms' effects and costs against the control's, and join the efficient ones in their `order` of cost."""
    ax, points = style.axes_or_new(ax), arms[["effect", "cost"]].to_numpy()
    colours, key, reach = dict(zip(arms.index, style.accents(len(arms), ()), strict=True)), {}, [points]
    for arm, picture in regions.items():
        drop = list(picture.levels.values())[-1]
        grid = contour_grid(picture.plane, picture.region)
        ax.contourf(*grid, [-drop, np.inf], colors=[colours[arm]], alpha=0.12, zorder=1)
        edge = ax.contour(*grid, [-drop], colors=[colours[arm]], linewidths=0.8, linestyles="-", zorder=2)
        edge.set_gid(f"region-{arm}")
        reach.append(np.asarray(edge.get_paths()[0].vertices))
    if regions:
        key[max(regions.values(), key=lambda each: each.is_cut_off).region_name] = Patch(
            color=style.GREY, alpha=0.25, lw=0
        )
    x_label, y_label = (f"incremental {what} (against {control})" for what in ("effect", "cost"))
    _frame_quadrants(ax, Plane(points[:, 0], points[:, 1], x_label, y_label, (0, 0)), np.concatenate(reach), 0.1)
    efficient = (arms["status"] == "efficient").to_numpy()
    look: dict[str, Any] = {"scalex": False, "scaley": False, "zorder": 5}
    line = ax.plot(*points[order[efficient[order]]].T, color=style.ink(), linewidth=1.6, gid="frontier", **look)[0]
    names = []
    for (arm, status), (x, y), is_on in zip(arms["status"].items(), points, efficient, strict=True):
        face = colours[arm] if is_on else ax.get_facecolor()
        ax.plot(x, y, "o", color=colours[arm], mfc=face, mew=1.6, markersize=7, gid=f"arm-{arm}", **look)
        names.append((x, Label(style.shortened(str(arm)) + f" ({status})" * (not is_on), np.full(2, y), colours[arm])))
    add_key(ax, {"efficiency frontier": line, **key})
    label_points(ax, names, [each for each in ax.lines if each.get_gid()])
    _draw_thresholds(ax, slopes, [(points @ [-k, 1]).min() for k in slopes], linestyle=":")
    return ax


def draw_plane(picture: ContourPicture, slopes: Sequence[float], ax: Axes | None) -> Axes:
    """Draw incremental cost against incremental effect, with the origin in view and a line for each k."""
    ax, plane = style.axes_or_new(ax), picture.plane
    reach = np.array([[plane.x[0], plane.y[0]], [plane.x[-1], plane.y[-1]], *picture.named.values()])
    left, right, bottom, top = _frame_quadrants(ax, plane, reach, 0.08)
    below_key = add_key(ax, draw_regions(ax, picture)) - 0.01
    for x, horizontal, effect, width in ((0.01, "left", "less", -left), (0.99, "right", "more", right)):
        for y, vertical, cost, height in ((0.01, "bottom", "less", -bottom), (below_key, "top", "more", top)):
            if width > 0.17 * (right - left) and height > 0.11 * (top - bottom):
                look: dict[str, Any] = {"ha": horizontal, "va": vertical, "fontsize": "x-small", "color": style.GREY}
                ax.text(x, y, f"{cost} cost,\n{effect} effect", transform=ax.transAxes, **look)
    name_dots(ax, picture)
    _draw_thresholds(ax, slopes, [0.0] * len(slopes))
    return ax
