"""The contribution plot: the units' curves, and the pooled curve that they add up to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from unitlik.display import style
from unitlik.display.labels import Label, label_curves
from unitlik.numerics.arrays import Array
from unitlik.wording import plural

# Units whose curves all stay this close to level cannot be told apart beside the pooled curve.
_TOO_SMALL = 0.32
_LETTERS_PER_INCH = 17


class Rest(NamedTuple):
    """Units that are too many to draw one by one."""

    name: str
    lower: Array
    upper: Array
    total: Array
    hue: int = -1


class Shifts(NamedTuple):
    """A histogram of how far the estimate moves without each unit."""

    counts: Array
    edges: Array
    noun: str
    note: str


@dataclass(frozen=True, eq=False)
class CurvePicture:
    """Everything in the plot, at its final height."""

    x: Array
    x_label: str
    y_label: str
    pooled: Array
    lines: pd.DataFrame
    """A row per distinct curve: `text` to write on it, whether it is `named`, its `hue`, its `unit`."""
    curves: Array
    """(lines, K)."""
    bold: Array
    """(lines, K): where each curve is within its own support."""
    interval: Sequence[tuple[float, float]]
    interval_name: str
    estimate: float
    units_name: str
    log_x: bool = False
    hue_names: Sequence[str] = ()
    rest: Sequence[Rest] = ()
    rows: Array | None = None
    """(rows, K): the curves of the rows beneath the groups."""
    row_lines: Array | None = None
    """The line that each of those rows belongs to."""
    overlays: Mapping[str, Array] = field(default_factory=dict)
    warning: str | None = None
    verdict: str = ""
    null: float | None = None
    """The value that means no effect."""
    shifts: Shifts | None = None
    pooled_name: str = "pooled"


def draw_curves(picture: CurvePicture, ax: Axes | None = None, legend: bool = True) -> Axes:
    ax = style.axes_or_new(ax)
    x, lines = picture.x, picture.lines
    colours, hue_colours = _colours(picture)
    style.focus_axis(ax, picture.x_label, (x[0], x[-1]), picture.log_x)
    ax.axhline(0, color=style.GREY, linewidth=0.7, zorder=0.8, gid="zero")
    key = _draw_units(ax, picture, colours, hue_colours)

    main = {"pooled": (picture.pooled, style.POOLED_LINE)}
    overlay_styles = {"prior": style.PRIOR_LINE, "posterior": style.POSTERIOR_LINE, "penalty": style.PRIOR_LINE}
    main |= {name: (y, overlay_styles[name]) for name, y in picture.overlays.items()}
    heads = {}
    for name, (y, line_style) in main.items():
        shown = picture.pooled_name if name == "pooled" else name
        heads[shown] = ax.plot(x, _finite(y), zorder=5, gid=name, label=shown, **line_style)[0]
    for rest in picture.rest:
        colour = style.ink() if rest.hue < 0 else hue_colours[rest.hue]
        ax.plot(x, _finite(rest.total), color=colour, linewidth=1, zorder=4, gid="rest")
        name = f"sum of {rest.name}" if rest.hue < 0 else "sum of the rest"
        key[name] = Line2D([], [], color=style.ink(), linewidth=1)
    # An entry is about as wide as its name and seven more letters.
    room = _LETTERS_PER_INCH * ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi
    longest = max(map(len, [*key, picture.interval_name]))
    columns = int(np.clip(room // (longest + 7), 1, min(len(heads) + len(key) + 1, 4)))
    headroom = legend * (0.015 + 0.05 * -(-(len(heads) + len(key) + 1) // columns))
    if picture.interval:
        heads[picture.interval_name] = style.mark_interval(ax, picture.interval, 1 - headroom)
    key = heads | key

    ax.set_xlim(x[0], x[-1])
    ax.set_ylabel(style.plain(picture.y_label))
    style.warn(ax, " ".join(filter(None, [picture.verdict * legend, picture.warning])))
    _set_heights(ax, picture, headroom)
    obstacles: list[Any] = []
    if legend:
        options: dict[str, Any] = {"edgecolor": "none", "fontsize": "small", "columnspacing": 1.4, "borderaxespad": 0.2}
        names = [style.plain(name) for name in key]
        obstacles.append(ax.legend(list(key.values()), [""] * len(key), loc="upper center", ncols=columns, **options))
        # Set afterwards, since a legend would drop a name that starts with an underscore.
        for text, name in zip(obstacles[0].get_texts(), names, strict=True):
            text.set_text(name)
    obstacles += _mark_estimate(ax, picture)
    if picture.null is not None and x[0] < picture.null < x[-1]:
        ax.axvline(picture.null, ymax=1 - headroom, color=style.GREY, linewidth=0.7, zorder=0.8, gid="null")
    if picture.shifts is not None:
        obstacles += _draw_shifts(ax, picture, picture.shifts)
    elif picture.rest and np.nanmax(np.ptp(picture.curves, axis=1), initial=0) < 2 * _TOO_SMALL:
        obstacles += _magnify(ax, picture, colours, hue_colours)

    written = np.flatnonzero(lines["text"] != "")
    labels = [
        Label(
            lines["text"].iat[i],
            picture.curves[i],
            colours[i] or style.ink(),
            "small" if lines["named"].iat[i] else "x-small",
        )
        for i in written
    ]
    label_curves(ax, x, labels, [*(y for y, _ in main.values()), *picture.curves], obstacles)
    return ax


def _finite(y: Array) -> Array:
    return np.where(np.isfinite(y), y, np.nan)


def _colours(picture: CurvePicture) -> tuple[list[Any], list[Any]]:
    """Return each line's own colour, or None for an ordinary one, and the colours of the hue's levels."""
    avoid = (style.LIKELIHOOD, style.PRIOR, style.POSTERIOR) if picture.overlays else (style.LIKELIHOOD,)
    if picture.hue_names:
        hue_colours = style.accents(len(picture.hue_names), avoid)
        return [hue_colours[level] for level in picture.lines["hue"]], hue_colours
    spare = iter(style.accents(int(picture.lines["named"].sum()), avoid))
    return [next(spare) if named else None for named in picture.lines["named"]], []


def _draw_lines(ax: Axes, x: Array, curves: Array, gids: Sequence[str], **line_style: Any) -> list[Line2D]:
    """Draw one line for each curve that has a finite part, and return the lines."""
    drawn = np.flatnonzero(np.isfinite(curves).any(axis=1))
    if not len(drawn):
        return []
    tidy = pd.DataFrame({"unit": drawn.repeat(len(x)), "x": np.tile(x, len(drawn)), "y": curves[drawn].ravel()})
    before = len(ax.lines)
    labels = ax.get_xlabel(), ax.get_ylabel()
    sns.lineplot(tidy, x="x", y="y", units="unit", estimator=None, sort=False, legend=False, ax=ax, **line_style)
    ax.set(xlabel=labels[0], ylabel=labels[1])
    lines = list(ax.lines)[before:]
    for line, place in zip(lines, drawn.tolist(), strict=True):
        line.set_gid(gids[place])
    return lines


def _draw_units(ax: Axes, picture: CurvePicture, colours: list[Any], hue_colours: list[Any]) -> dict[str, Any]:
    """Draw the units' own curves, and return their entries for the legend."""
    x, curves, named = picture.x, _finite(picture.curves), picture.lines["named"].to_numpy()
    ordinary = style.GREY
    width = 1.7 if len(curves) <= 20 and not picture.rest else 1.0 if len(curves) <= 100 else 0.6
    gids = [f"unit-{unit}" for unit in picture.lines["unit"]]
    faint = np.flatnonzero(~picture.bold.all(axis=1) & np.isfinite(curves).any(axis=1))

    if picture.rows is not None and picture.row_lines is not None:
        beneath = _draw_lines(ax, x, picture.rows, ["row"] * len(picture.rows), linewidth=0.5, alpha=0.45, zorder=1)
        for line, owner in zip(beneath, picture.row_lines, strict=True):
            line.set_color(colours[owner] or style.GREY)
    for line, place in zip(_draw_lines(ax, x, curves, gids, zorder=2), range(len(curves)), strict=True):
        look: dict[str, Any] = {
            "color": colours[place] or ordinary,
            "linewidth": width,
            "alpha": 0.8 if colours[place] or len(curves) <= 20 else 0.55,
        }
        if picture.lines["text"].iat[place]:
            look |= {"linewidth": max(width, 1.5), "zorder": 3}
        if named[place]:
            look |= {"linewidth": 2.0, "alpha": 1.0, "zorder": 6}
        if place in faint:
            ax.plot(
                x,
                np.where(picture.bold[place], curves[place], np.nan),
                gid=gids[place].replace("unit", "support"),
                **look,
            )
            look |= {"color": colours[place] or style.GREY, "linewidth": 1.1 if named[place] else 0.6}
        line.set(**look)

    key: dict[str, Any] = {
        name: Line2D([], [], color=colour, linewidth=1.7)
        for name, colour in zip(picture.hue_names, hue_colours, strict=True)
    }
    if not key and not named.all():
        key[picture.units_name] = Line2D([], [], color=ordinary, linewidth=width, alpha=0.55)
    for rest in picture.rest:
        colour = style.GREY if rest.hue < 0 else hue_colours[rest.hue]
        band = ax.fill_between(x, _finite(rest.lower), _finite(rest.upper), color=colour, alpha=0.3, lw=0, gid="band")
        if rest.hue < 0:
            key[f"range of {rest.name}"] = band
    return key


def _set_heights(ax: Axes, picture: CurvePicture, headroom: float) -> None:
    """Show the pooled curve's support with room to spare, and every unit's rise, but not every fall."""
    pooled, curves = _finite(picture.pooled), _finite(picture.curves)
    top = np.nanmax(pooled)
    ends = np.clip(np.ravel(picture.interval), picture.x[0], picture.x[-1])
    cut = np.nanmin([top - 2, *np.interp(ends, picture.x, pooled)])
    # Curves that are pinned to 0 far from the estimate can fall as well as rise on their way to it.
    floor = min(top - 2.4 * (top - cut), 1 - top / 2)
    lowest = max(np.nanmin(np.r_[pooled, curves.ravel(), 0]), floor)
    others = [*picture.overlays.values(), *(rest.total for rest in picture.rest)]
    highest = np.nanmax(np.r_[top, 0, curves.ravel(), *map(_finite, others)])
    highest = min(highest, top + 3 * (top - floor))
    span = max(highest - lowest, 1.0)
    ax.set_ylim(lowest - 0.02 * span, highest + span * (0.05 + 1.1 * headroom / (1 - headroom)))


def _mark_estimate(ax: Axes, picture: CurvePicture) -> list[Any]:
    x, estimate = picture.x, picture.estimate
    if x[0] <= estimate <= x[-1]:
        ax.axvline(estimate, ymax=0.025, color=style.LIKELIHOOD, linewidth=2, gid="estimate")
    if not (estimate < x[0] or estimate > x[-1]):
        return []
    right = estimate > x[-1]
    value = {np.inf: "+∞", -np.inf: "−∞"}.get(estimate, f"{estimate:.3g}")
    return [
        ax.annotate(
            f"estimate {value} →" if right else f"← estimate {value}",
            (1 if right else 0, 0),
            (-4 if right else 4, 5),
            xycoords="axes fraction",
            textcoords="offset points",
            ha="right" if right else "left",
            color=style.LIKELIHOOD,
            fontsize="small",
        )
    ]


def _inset(ax: Axes, picture: CurvePicture, gid: str, bottom_margin: float) -> Axes | None:
    """Return axes in the empty space under the pooled curve, if there is enough."""
    bottom, top = ax.get_ylim()
    height = (min(np.nanmin(picture.curves), 0) - bottom) / (top - bottom) - 0.12 - bottom_margin
    if height < 0.15:
        return None
    return ax.inset_axes((0.28, bottom_margin, 0.5, min(height, 0.45)), facecolor=ax.get_facecolor(), gid=gid)


def _draw_shifts(ax: Axes, picture: CurvePicture, shifts: Shifts) -> list[Any]:
    inset = _inset(ax, picture, "shifts", 0.09)
    if inset is None:
        return []
    inset.stairs(shifts.counts, shifts.edges, fill=True, color=style.GREY, baseline=0.5)
    inset.set(yscale="log", ylim=(0.5, 2 * shifts.counts.max()))
    inset.yaxis.set_major_formatter("{x:,.0f}")
    inset.minorticks_off()
    inset.grid(False)
    inset.locator_params(axis="x", nbins=5)
    inset.tick_params(labelsize="x-small", pad=1)
    inset.set_ylabel(plural(shifts.noun), fontsize="x-small", labelpad=1)
    inset.set_title(f"change in the estimate without one {shifts.noun}:\n{shifts.note}", fontsize="x-small", pad=2)
    sns.despine(ax=inset)
    return [inset, inset.title]


def _magnify(ax: Axes, picture: CurvePicture, colours: list[Any], hue_colours: list[Any]) -> list[Any]:
    """Show the units again on a scale of their own."""
    inset = _inset(ax, picture, "magnified", 0.04)
    if inset is None:
        return []
    inset.set(xscale=ax.get_xscale(), xlim=ax.get_xlim())
    _draw_units(inset, picture, colours, hue_colours)
    inset.set_xticks([])
    inset.minorticks_off()
    inset.grid(False)
    inset.locator_params(axis="y", nbins=3)
    inset.tick_params(labelsize="x-small")
    inset.set_title("the units, magnified", fontsize="x-small", pad=2)
    inset.spines[:].set(visible=True, color=style.GREY, linewidth=0.6)
    named = np.flatnonzero(picture.lines["named"])
    inset.set_ylim(inset.get_ylim())
    labels = [Label(picture.lines["text"].iat[i], picture.curves[i], colours[i], "x-small") for i in named]
    label_curves(inset, picture.x, labels, list(picture.curves[named]))
    return [inset, inset.title]
