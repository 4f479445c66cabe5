"""The pictures of a surface: contours of the pooled log-likelihood, and of the units that add up to it."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from unitlik.display import style
from unitlik.display.labels import Label, label_curves
from unitlik.numerics.arrays import Array


class Plane(NamedTuple):
    x: Array
    y: Array
    x_label: str
    y_label: str
    estimate: tuple[float, float]
    log_x: bool = False
    log_y: bool = False


class Layer(NamedTuple):
    name: str
    heights: Array
    """(len(x), len(y))."""


@dataclass(frozen=True, eq=False)
class ContourPicture:
    plane: Plane
    region: Array
    """The heights whose contours are the joint regions."""
    levels: Mapping[str, float]
    """Each confidence level's name and drop. The last is the one reported."""
    is_cut_off: bool
    outlines: Sequence[Layer] = ()
    support: float = 2.0
    dots: Array = field(default_factory=lambda: np.empty((0, 2)))
    """Where the estimate would be without each unit."""
    named: Mapping[str, Array] = field(default_factory=dict)
    noun: str = "unit"
    warning: str | None = None

    @property
    def region_name(self) -> str:
        return f"{list(self.levels)[-1]} joint region" + ", shown in part" * self.is_cut_off


def contour_grid(plane: Plane, heights: Array) -> tuple[Array, Array, Array]:
    return plane.x, plane.y, np.nan_to_num(heights.T, nan=-1e6, neginf=-1e6)


def frame_plane(ax: Axes, plane: Plane, x_limits: Any = None, y_limits: Any = None) -> None:
    style.focus_axis(ax, plane.x_label, x_limits or (plane.x[0], plane.x[-1]), plane.log_x)
    if plane.log_y:
        ax.set_yscale("log")
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if plane.y[-1] < 300 * plane.y[0] else (1,)))
        ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        ax.yaxis.set_minor_formatter(NullFormatter())
    ax.set_ylim(y_limits or (plane.y[0], plane.y[-1]))
    ax.set_ylabel(style.plain(textwrap.fill(plane.y_label, 55)))


def draw_regions(ax: Axes, picture: ContourPicture) -> dict[str, Any]:
    """Draw the nested regions, the estimate and the units, and return their entries for a legend."""
    grid = contour_grid(picture.plane, picture.region)
    key: dict[str, Any] = {}
    look: dict[str, Any]
    for depth, (name, drop) in enumerate(reversed(list(picture.levels.items()))):
        ax.contourf(*grid, [-drop, np.inf], colors=[style.LIKELIHOOD], alpha=0.12, zorder=1).set_gid(f"region {name}")
        look = {"linewidths": 0.7, "linestyles": "-"} if depth else {"linewidths": 2.0, "linestyles": "--"}
        ax.contour(*grid, [-drop], colors=[style.LIKELIHOOD], zorder=3, **look).set_gid(f"contour {name}")
        shade = mpl.colors.to_rgba(style.LIKELIHOOD, 1 - 0.88 ** (depth + 1))
        edge = {"linewidth": 0.7} if depth else {"linewidth": 1.3, "linestyle": "--"}
        key[name if depth else picture.region_name] = mpl.patches.Patch(fc=shade, ec=style.LIKELIHOOD, **edge)
    if np.isfinite(picture.plane.estimate).all():
        look = {"marker": "+", "markersize": 11, "markeredgewidth": 1.8, "linestyle": "", "color": style.ink()}
        key["estimate"] = ax.plot(
            *picture.plane.estimate, zorder=6, gid="estimate", scalex=False, scaley=False, **look
        )[0]
    dots = pd.DataFrame(picture.dots[np.isfinite(picture.dots).all(axis=1)], columns=["x", "y"])
    if len(dots):
        labels = ax.get_xlabel(), ax.get_ylabel()
        sns.scatterplot(
            dots, x="x", y="y", color=style.GREY, s=12, linewidth=0, alpha=0.7, zorder=4, gid="units", ax=ax
        )
        ax.set(xlabel=labels[0], ylabel=labels[1])
        key[f"without one {picture.noun}"] = Line2D([], [], color=style.GREY, marker="o", markersize=3.5, linestyle="")
    return key


def add_key(ax: Axes, key: Mapping[str, Any]) -> float:
    """Put the legend in room that is made for it at the top, and return the share of the height that is left."""
    options: dict[str, Any] = {"fontsize": "small", "columnspacing": 1.0, "handletextpad": 0.4, "borderaxespad": 0.1}
    rows = 1 if sum(map(len, key)) < 45 else 2 if max(map(len, key)) < 40 else len(key)
    names = [style.plain(name) for name in key]
    legend = ax.legend(list(key.values()), names, loc="upper center", ncols=-(-len(key) // rows), **options)
    legend.get_frame().set(linewidth=0, alpha=0.9)
    legend.set_in_layout(False)
    left = max(1 - legend.get_window_extent().height / ax.bbox.height, 0.5)
    ax.set_ylim(top=(ax.transAxes - ax.transData).transform((0, 1 / left))[1])
    return left


def name_dots(ax: Axes, picture: ContourPicture) -> None:
    """Mark the named units, each with an arrow from the estimate to where it would be without that unit."""
    labels, names = [], list(picture.named)
    for name, colour in zip(names, style.accents(len(names)), strict=True):
        x, y = picture.named[name]
        arrow = {"arrowstyle": "-", "color": colour, "linewidth": 1.0, "shrinkA": 0, "shrinkB": 0}
        ax.annotate("", (x, y), picture.plane.estimate, arrowprops=arrow, zorder=5).set_in_layout(False)
        ax.plot(x, y, "o", color=colour, markersize=5.5, zorder=7, gid=f"unit-{name}", scalex=False, scaley=False)
        labels.append((x, Label(f"without {name}", np.full(2, y), colour)))
    label_points(ax, labels, [each for each in ax.lines if each.get_gid()])


def label_points(ax: Axes, labels: Sequence[tuple[float, Label]], markers: list[Any]) -> None:
    taken = [ax.get_legend(), *(each for each in markers if len(each.get_xdata()) == 1)]
    for x, label in labels:
        before = len(ax.texts)
        label_curves(ax, np.full(2, x), [label], [], taken)
        taken += list(ax.texts)[before : before + 1]


def _outline_units(ax: Axes, picture: ContourPicture) -> None:
    plane, labels = picture.plane, []
    for layer, colour in zip(picture.outlines, style.accents(len(picture.outlines)), strict=True):
        x, y, heights = contour_grid(plane, layer.heights)
        row, column = np.unravel_index(np.argmax(heights), heights.shape)
        cut = heights[row, column] - picture.support
        if heights.min() < cut:
            outline = ax.contour(x, y, heights, [cut], colors=[colour], linewidths=1.4, linestyles="-", zorder=2)
            outline.set_gid(f"unit-{layer.name}")
            points = np.asarray(outline.get_paths()[0].vertices)
            away = (ax.transData.transform(points) - ax.transData.transform([[x.mean(), y.mean()]])) / ax.bbox.size
            # Its name goes where it is furthest from the crowd in the middle, but not on the frame.
            spot = points[np.argmax(np.hypot(*away.T) - 10 * np.maximum(np.abs(away).max(axis=1) - 0.42, 0))]
            labels.append((spot[0], Label(layer.name, np.full(2, spot[1]), colour)))
        if 0 < row < len(y) - 1 and 0 < column < len(x) - 1 and heights.min() < cut:
            ax.plot(
                x[column], y[row], "o", color=colour, markersize=4.5, zorder=5, gid="peak", scalex=False, scaley=False
            )
    label_points(ax, labels, list(ax.lines))


def draw_contours(picture: ContourPicture, ax: Axes | None = None) -> Axes:
    ax, plane = style.axes_or_new(ax), picture.plane
    reach = np.array([[plane.x[0], plane.y[0]], [plane.x[-1], plane.y[-1]], *picture.named.values()])
    margin = 0.06 * np.ptp(reach[:2], axis=0) * [not plane.log_x, not plane.log_y]
    lower = np.minimum(reach[0], (reach[2:] - margin).min(axis=0, initial=np.inf))
    upper = np.maximum(reach[1], (reach[2:] + margin).max(axis=0, initial=-np.inf))
    frame_plane(ax, plane, (lower[0], upper[0]), (lower[1], upper[1]))
    key = draw_regions(ax, picture)
    if picture.outlines:
        key[f"each unit, within {picture.support:g} of its peak"] = Line2D([], [], color=style.GREY, linewidth=1.4)
    add_key(ax, key)
    _outline_units(ax, picture)
    name_dots(ax, picture)
    if picture.warning:
        ax.text(0.01, 0.01, picture.warning, transform=ax.transAxes, fontsize="small", style="italic", va="bottom")
    return ax


def draw_panels(plane: Plane, layers: Sequence[Layer], region: Array, drop: float) -> Figure:
    """Draw a panel per layer on one scale of colour. All show where the `region` has dropped so far."""
    columns = len(layers) if len(layers) <= 3 else 2 if len(layers) == 4 else 3 if len(layers) < 10 else 4
    rows = -(-len(layers) // columns)
    size = (2.9 * columns + 1.2, 2.6 * rows + 0.6)
    figure, axes = plt.subplots(
        rows, columns, figsize=size, sharex=True, sharey=True, squeeze=False, layout="constrained"
    )
    pooled = contour_grid(plane, region)
    near = pooled[2] > -2 * drop
    highest = max(1.0, *(contour_grid(plane, each.heights)[2][near].max(initial=0) for each in layers))
    levels = MaxNLocator(12, symmetric=True).tick_values(-max(highest, drop), max(highest, drop))
    colours = sns.color_palette("vlag", as_cmap=True)
    for ax, layer in zip(axes.flat, layers, strict=False):
        frame_plane(ax, plane._replace(x_label="", y_label=""))
        grid = contour_grid(plane, layer.heights)
        filled = ax.contourf(*grid, levels, cmap=colours, extend="both")
        filled.set_gid(f"surface-{layer.name}")
        ax.contour(*pooled, [-drop], colors="black", linewidths=1.0, linestyles="--")
        ax.plot(*plane.estimate, "+", color="black", markersize=8, scalex=False, scaley=False)
        ax.set_title(style.plain(layer.name), fontsize="medium")
        if not plane.log_x:
            ax.locator_params(axis="x", nbins=4)
    for place in range(len(layers), axes.size):
        axes.flat[place].remove()
        axes.flat[place - columns].tick_params(labelbottom=True)
    figure.supxlabel(style.plain(plane.x_label), fontsize="medium")
    figure.supylabel(style.plain(textwrap.fill(plane.y_label, 32 * rows)), fontsize="medium")
    figure.colorbar(filled, ax=axes.flat[: len(layers)], shrink=0.9, label="log-likelihood (dashed: 95% region)")
    return figure
