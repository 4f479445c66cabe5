"""The dose-response curve in its band."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from unitlik.display import style
from unitlik.numerics.arrays import Array
from unitlik.wording import label

_COUNTS_SHOWN, _LONGEST_RUG, _MOST_NAMED = 9, 1000, 4
_LEAST_FOR_A_LINE = 9  # fewer values do not show the shape between them
_WIDEST_RATIO = 1000  # the axis goes no further from 1, however wide the band is


@dataclass(frozen=True, eq=False)
class DosePicture:
    table: pd.DataFrame
    """`estimate`, `lower`, `upper`, `share` and `half`, by value."""
    observed: Array | None
    """The variable in the data. None draws separate levels."""
    null: float | None
    y_label: str
    band_name: str
    half_name: str
    dominated: Mapping[str, Array]
    """The rows of the table at which each named unit dominates."""


def draw_dose_response(picture: DosePicture, ax: Axes | None = None) -> Axes:
    ax, table, observed = style.axes_or_new(ax), picture.table, picture.observed
    x = np.arange(len(table)) if observed is None else table.index.to_numpy(float)
    bottom, top = _set_heights(ax, picture)
    lower, upper = (table[end].clip(bottom, top).to_numpy() for end in ("lower", "upper"))
    estimate = table["estimate"].where(np.isfinite(table["estimate"])).to_numpy()
    if observed is None or len(table) < _LEAST_FOR_A_LINE:
        ax.vlines(x, lower, upper, color=style.LIKELIHOOD, gid="band", label=picture.band_name)
        ax.plot(x, estimate, "o", color=style.LIKELIHOOD, gid="estimate")
    else:
        ax.fill_between(
            x, lower, upper, gid="band", label=picture.band_name, color=style.LIKELIHOOD, alpha=0.15, linewidth=0
        )
        ax.plot(x, estimate, color=style.LIKELIHOOD, linewidth=2, gid="estimate")
    if observed is None:
        ax.set_xticks(x, [style.plain(style.shortened(label(level), 20)) for level in table.index])
        ax.tick_params(axis="x", labelrotation=90 * (sum(len(label(level)) + 2 for level in table.index) > 60))
        ax.set_xlim(-0.5, len(x) - 0.5)
    else:
        rug = np.unique(observed[(observed >= x[0]) & (observed <= x[-1])])
        rug = rug[np.linspace(0, len(rug) - 1, min(len(rug), _LONGEST_RUG)).astype(int)]
        sns.rugplot(x=rug, ax=ax, color=style.GREY, linewidth=0.6, height=0.02, expand_margins=False, gid="rug")
        ax.plot([], [], "|", color=style.GREY, label="values in the data")
    if picture.null is not None:
        ax.axhline(picture.null, color=style.GREY, linewidth=0.7, zorder=0.8, gid="null")

    named = sorted(picture.dominated.items(), key=lambda each: -table["share"].iloc[each[1]].max())[:_MOST_NAMED]
    for (name, places), colour in zip(named, style.accents(len(named)), strict=True):
        share = f"{'up to ' * (len(places) > 1)}{table['share'].iloc[places].max():.0%}"
        text = style.plain(f"{share} of the information is from {style.shortened(name)}")
        ax.plot(x[places], estimate[places], "o", color=colour, gid="dominated", label=text)
    ax.set(xlabel=style.plain(str(table.index.name)), ylabel=style.plain(textwrap.fill(picture.y_label, 50)))
    ax.legend(edgecolor="none", fontsize="small", loc="best")
    _write_counts(ax, x, table["half"].to_numpy(), picture.half_name)
    return ax


def _set_heights(ax: Axes, picture: DosePicture) -> Array:
    """Set the vertical axis to hold every finite end, on the log scale for a positive ratio, and return its limits."""
    heights = picture.table[["estimate", "lower", "upper"]].to_numpy()
    log = picture.null == 1 and not (heights < 0).any()
    heights = np.r_[heights[np.isfinite(heights)], [] if picture.null is None else [picture.null]]
    if log:
        estimates = picture.table["estimate"].loc[lambda each: np.isfinite(each) & (each > 0)].tolist()
        heights = np.log([*heights[heights > 0].clip(1 / _WIDEST_RATIO, _WIDEST_RATIO), *estimates])
        ax.set_yscale("log")
        decades = np.ptp(heights) / np.log(10)
        ax.yaxis.set_major_locator(
            LogLocator(subs=(1, 1.5, 2, 3, 5, 7) if decades < 1.1 else (1, 2, 5) if decades < 2.5 else (1,))
        )
        ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        ax.yaxis.set_minor_formatter(NullFormatter())
    limits = np.array([heights.min(), heights.max()]) + (np.ptp(heights) or 1) * np.array([-0.06, 0.06])
    limits = np.exp(limits) if log else limits
    # A curve that is drawn on another's axes keeps the first in view.
    if ax.has_data():
        limits = np.array([min(limits[0], ax.get_ylim()[0]), max(limits[1], ax.get_ylim()[1])])
    ax.set_ylim(limits)
    return limits


def _write_counts(ax: Axes, x: Array, counts: Array, name: str) -> None:
    """Write counts along the top, as a survival plot does the numbers at risk."""
    places = np.flatnonzero(np.isfinite(counts))
    if not len(places):
        return
    chosen = [places[0]]
    for place in places[1:]:
        if min(x[place] - x[chosen[-1]], x[places[-1]] - x[place] or np.inf) >= np.ptp(x) / (1.5 * _COUNTS_SHOWN):
            chosen.append(place)
    top = ax.secondary_xaxis("top", gid="half")
    top.set_xticks(x[chosen], [f"{count:,.0f}" for count in counts[chosen]])
    top.set_xlabel(style.plain(name), fontsize="small")
    top.tick_params(labelsize="small", length=2)
    top.spines["top"].set_visible(False)
