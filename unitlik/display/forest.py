"""The forest plot, for groups, studies and coefficients alike, and the bars that show pulls instead."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FixedLocator
from matplotlib.transforms import ScaledTranslation

from unitlik.display import style

RESIZABLE = "resizable"
"""The gid of axes that are alone in a figure of ours, which may then take the size that the lines need."""
# Lengths in the size of the font.
_LINE_HEIGHT, _TIGHTEST_LINE, _GAP, _PLOT_WIDTH, _MARGINS = 1.75, 1.15, 1.4, 26, 6
_MOST_TEXT = 0.68
"""The share of the width of the user's axes that the columns of text may take."""
_POOLED = ("subtotal", "total", "prediction")


@dataclass(frozen=True)
class Forest:
    """All that a forest plot shows.

    `lines` has a row for each line, from the top: its `kind` ("unit", "heading", "subtotal", "total" or
    "prediction"), `label`, `estimate`, `lower` and `upper`. It may have the relative `area` of a unit's square, whether
    it is `named`, a `fitted` value to mark, and the `pieces` of a confidence set that is not one interval.
    """

    lines: pd.DataFrame
    title: str
    """The heading of the labels."""
    left: Mapping[str, Sequence[str]]
    right: Mapping[str, Sequence[str]]
    """The columns of text on each side of the plot, under their headings."""
    x_label: str
    limits: tuple[float, float]
    log_x: bool = False
    null: float = np.nan
    notes: Sequence[str] = field(default_factory=list)


def draw_forest(forest: Forest, ax: Axes | None = None) -> Axes:
    """Draw the estimates and intervals between columns of text. An arrow marks an end that is out of view."""
    defaults = {"area": 0.25, "named": False, "fitted": np.nan, "pieces": None}
    lines = forest.lines.assign(**{name: value for name, value in defaults.items() if name not in forest.lines})
    is_new_part = lines["kind"].isin(["heading", "total"]).to_numpy() & (np.arange(len(lines)) > 0)
    lines = lines.assign(y=np.arange(len(lines)) + 0.5 * np.cumsum(is_new_part)).reset_index(drop=True)
    left = {forest.title: list(lines["label"]), **forest.left}
    widths = [np.array([_width(*column) + _GAP for column in side.items()]) for side in (left, forest.right)]
    ax, size = _axes(ax, forest, lines["y"].iat[-1] + 1.4, widths[0].sum(), widths[1].sum())

    ax.set_yticks(lines["y"], [style.plain(text) for text in lines["label"]], ha="left")
    ax.tick_params(axis="y", length=0, pad=size * widths[0].sum(), labelsize=size)
    ax.tick_params(axis="x", labelsize=size)
    ax.set_ylim(lines["y"].iat[-1] + 0.7, -0.7)
    ax.grid(False, axis="y")
    sns.despine(ax=ax, left=True)
    looks = [_look(line.kind, line.named) for line in lines.itertuples()]
    for text, look in zip(ax.get_yticklabels(), looks, strict=True):
        text.set(**look)
    start = -widths[0].sum()
    _heading(ax, forest.title, 0, start * size, "left", size)
    for (name, cells), end in zip(forest.left.items(), start + np.cumsum(widths[0])[1:] - _GAP, strict=True):
        _column(ax, name, cells, lines["y"], looks, 0, end * size, size)
    for (name, cells), end in zip(forest.right.items(), np.cumsum(widths[1]), strict=True):
        _column(ax, name, cells, lines["y"], looks, 1, end * size, size)
    rule: dict[str, Any] = {"arrowstyle": "-", "linewidth": 0.8, "color": style.ink(), "shrinkA": 0, "shrinkB": 0}
    ends = _beside(ax, ax.transAxes, start * size), _beside(ax, ax.transAxes, widths[1].sum() * size)
    ax.annotate("", (0, 1), (1, 1), ends[0], ends[1], arrowprops=rule, annotation_clip=False)

    _marks(ax, lines, forest, size)
    style.focus_axis(ax, forest.x_label, forest.limits, forest.log_x)
    _thin_ticks(ax, forest)
    ax.xaxis.label.set_fontsize(size)
    ax.set_ylabel("")
    if forest.notes:
        below = (ax.transAxes + ScaledTranslation(start * size / 72, 0, ax.figure.dpi_scale_trans), ax.xaxis.label)
        words = _footnote(forest, widths[0].sum() + widths[1].sum())
        note: dict[str, Any] = {"va": "top", "fontsize": 0.9 * size, "gid": "note"}
        ax.annotate(words, (0, 0), (0, -0.6 * size), below, "offset points", annotation_clip=False, **note)
    return ax


def _width(heading: str, cells: Sequence[str]) -> float:
    """Return the width of a column, in the size of the font. Measuring is slow, so only long cells are measured."""
    bold = FontProperties(size=10, weight="bold")
    longest = [*heading.splitlines(), *sorted(set(cells), key=lambda cell: (len(cell), cell))[-6:]]
    return max(text_to_path.get_text_width_height_descent(text, bold, False)[0] for text in longest) / 10


def _footnote(forest: Forest, text_width: float) -> str:
    return style.plain(textwrap.fill(" ".join(forest.notes), int(1.9 * (text_width + 0.5 * _PLOT_WIDTH))))


def _axes(ax: Axes | None, forest: Forest, height: float, left: float, right: float) -> tuple[Axes, float]:
    """Return new axes as large as the lines need, or the user's, with the size of font that fits in them."""
    size = 0.9 * mpl.rcParams["font.size"]
    below = 1.1 * len(_footnote(forest, left + right).splitlines()) + 2 * bool(forest.notes)
    wanted = np.array([left + _PLOT_WIDTH + right, _LINE_HEIGHT * height + _MARGINS + below]) * size / 72
    if ax is None:
        return plt.subplots(figsize=wanted, layout="constrained")[1], size
    figure = ax.get_figure(root=True)
    assert figure is not None
    if ax.get_gid() == RESIZABLE:
        figure.set_size_inches(*wanted)
        return ax, size
    wide, tall = np.array(ax.bbox.size) * 72 / figure.dpi
    size = max(min(size, _MOST_TEXT * wide / (left + right), tall / (_TIGHTEST_LINE * height + below)), 1)
    if figure.get_layout_engine() is None:
        # Nothing will make room for the text, so it is taken from the axes' own place.
        x, y, across, up = ax.get_position().bounds
        before, after, under = np.minimum(size * np.array([left / wide, right / wide, below / tall]), 0.45)
        ax.set_position((x + across * before, y + up * under, across * (1 - before - after), up * (1 - under)))
        ax.set_in_layout(True)
    return ax, size


def _look(kind: str, named: bool) -> dict[str, Any]:
    colour = style.accents(1)[0] if named else style.ink()
    return {"color": colour, "fontweight": "normal" if kind in ("unit", "prediction") else "bold"}


def _beside(ax: Axes, transform: Any, points: float, up: float = 0) -> Any:
    return transform + ScaledTranslation(points / 72, up / 72, ax.figure.dpi_scale_trans)


def _heading(ax: Axes, text: str, side: int, points: float, align: str, size: float) -> None:
    where = _beside(ax, ax.transAxes, points, 0.3 * size)
    ax.text(side, 1, style.plain(text), transform=where, ha=align, va="bottom", fontsize=size, fontweight="bold")


def _column(
    ax: Axes, name: str, cells: Sequence[str], y: pd.Series, looks: list[Any], side: int, points: float, size: float
) -> None:
    _heading(ax, name, side, points, "right", size)
    shared = {"transform": _beside(ax, ax.get_yaxis_transform(), points), "ha": "right", "va": "center_baseline"}
    for cell, height, look in zip(cells, y, looks, strict=True):
        if cell:  # the heading already tells the layout where the column ends
            ax.text(side, height, style.plain(cell), fontsize=size, in_layout=False, **shared, **look)


def _marks(ax: Axes, lines: pd.DataFrame, forest: Forest, size: float) -> None:
    """Draw a square and a line for each unit, and a diamond for each pooled interval that is all in view."""
    low, high = forest.limits
    if low < forest.null < high:
        ax.axvline(forest.null, color=style.ink(), linewidth=0.8, zorder=1, gid="null")
    for total in lines.loc[(lines["kind"] == "total") & lines["estimate"].between(low, high), "estimate"]:
        ax.axvline(total, color=style.LIKELIHOOD, linestyle=":", linewidth=1, zorder=1, gid="pooled")
    is_pooled, accent = lines["kind"].isin(_POOLED), style.accents(1)[0]
    colours = [
        style.LIKELIHOOD if a else accent if b else style.ink() for a, b in zip(is_pooled, lines["named"], strict=True)
    ]
    lines = lines.assign(colour=colours, in_view=lines["estimate"].between(low, high))
    is_diamond = (
        is_pooled & lines["in_view"] & lines["pieces"].isna() & (lines["lower"] >= low) & (lines["upper"] <= high)
    )
    for line in lines[is_diamond].itertuples():
        corners = [line.lower, line.estimate, line.upper, line.estimate], line.y + np.array([0, -0.33, 0, 0.33])
        ax.fill(*corners, color=style.LIKELIHOOD, linewidth=0.5, zorder=3, gid=line.kind)

    lines = lines[~is_diamond]
    spans = lines[lines["estimate"].notna() | (lines["kind"] == "prediction")]
    own = zip(spans["pieces"], spans["lower"], spans["upper"], strict=True)
    spans = spans.assign(pieces=[each if isinstance(each, list) else [(a, b)] for each, a, b in own]).explode("pieces")
    lower, upper = np.array(list(spans["pieces"]), float).reshape(-1, 2).T
    starts, ends = np.clip([lower, upper], low, high)
    is_bar = (spans["kind"] == "prediction").to_numpy()
    for some, width, name in (~is_bar, size / 9, "intervals"), (is_bar, size / 3, "prediction"):
        ax.hlines(spans["y"][some], starts[some], ends[some], list(spans["colour"][some]), linewidth=width, gid=name)
    for beyond, edge, arrow in (lower < low, low, "<"), (upper > high, high, ">"):
        _points(ax, spans[beyond].assign(edge=edge), "edge", arrow, size**2 / 4, "arrows")
    squares = lines[lines["in_view"] & (lines["kind"] == "unit")]
    _points(ax, squares, "estimate", "s", size**2 * np.fmax(0.85 * squares["area"], 0.06), "estimates")
    _points(ax, lines[lines["in_view"] & (lines["kind"] != "unit")], "estimate", "D", size**2 / 2, "open totals")
    fitted = lines[lines["fitted"].between(low, high)].assign(colour=style.LIKELIHOOD)
    _points(ax, fitted, "fitted", "D", size**2 / 3.5, "fitted")


def _points(ax: Axes, lines: pd.DataFrame, x: str, marker: str, area: Any, name: str) -> None:
    if len(lines):
        look: dict[str, Any] = {"color": list(lines["colour"]), "lw": 0, "zorder": 3, "clip_on": False, "gid": name}
        sns.scatterplot(lines, x=x, y="y", s=area, marker=marker, ax=ax, **look)


def _thin_ticks(ax: Axes, forest: Forest) -> None:
    """Keep few enough ticks for a narrow plot."""
    if not forest.log_x:
        ax.locator_params(axis="x", nbins=5)
        return
    ax.xaxis.set_minor_locator(FixedLocator([]))
    low, high = np.log10(forest.limits)
    if high - low < 0.5:
        ax.xaxis.set_major_locator(mpl.ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    elif high - low > 5:
        stride = np.ceil((high - low) / 5)
        ax.xaxis.set_major_locator(FixedLocator(10 ** (stride * np.arange(np.ceil(low / stride), high / stride))))


def draw_pulls(table: pd.DataFrame, x_label: str, note: str, ax: Axes | None = None) -> Axes:
    """Draw `table`'s `pull`, in its order, as bars from 0, which cannot be taken for estimates with intervals."""
    ax = style.axes_or_new(ax, height=max(1.3 + 0.24 * len(table), 2.2))
    ax.set_yticks(range(len(table)), [style.plain(name) for name in table["text"]])
    ax.set_ylim(len(table) - 0.4, -0.7)
    ax.tick_params(axis="y", length=0, pad=8, labelsize="small" if len(table) > 15 else None)
    ax.spines["left"].set_visible(False)
    ax.axvline(0, color=style.GREY, linewidth=0.8)
    accent, reach = style.accents(1)[0], 1.08 * table["pull"].abs().max() or 1
    ax.barh(range(len(table)), table["pull"], 0.7, color=[accent if named else style.GREY for named in table["named"]])
    ax.set_xlim(-reach, reach)
    ax.set(xlabel=style.plain(x_label), ylabel="")
    style.warn(ax, note)
    return ax
