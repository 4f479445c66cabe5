"""The pictures of the checks: before and after, the envelope, the line-up and the bootstrap band."""

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from unitlik.checks.tolerances import NO_CONFLICT
from unitlik.display import style
from unitlik.display.labels import Label, label_curves
from unitlik.numerics.arrays import Array

_ENVELOPE = "#d9a441"


def two_panels(axes: Sequence[Axes] | None) -> Sequence[Axes]:
    """Return the user's pair of axes, or those of a new figure."""
    if axes is None:
        width, height = mpl.rcParams["figure.figsize"]
        figure, pair = plt.subplots(1, 2, figsize=(1.75 * width, height), layout="constrained")
        sns.despine(figure)
        return list(pair)
    if np.asarray(axes, object).shape != (2,):
        raise ValueError("Before and after need two axes, such as those of plt.subplots(1, 2).")
    return axes


def link_panels(before: Axes, after: Axes, titles: Sequence[str]) -> None:
    """Put two contribution plots on one scale, and repeat the first one's pooled curve faintly in the second."""
    old = next(line for line in before.lines if line.get_gid() == "pooled")
    after.plot(*old.get_data(), color=style.GREY, linestyle=(0, (1, 2)), linewidth=1.4, zorder=3, gid="before")
    clear_of = [*after.texts, *filter(None, [after.get_legend()])]
    lows, highs = zip(before.get_ylim(), after.get_ylim(), strict=True)
    for ax, title in zip((before, after), titles, strict=True):
        ax.set_ylim(min(lows), max(highs))
        _add_note(ax, title, fontsize="medium", style="normal")
    after.set_ylabel("")
    x, y = map(np.asarray, old.get_data())
    others = [np.asarray(line.get_ydata()) for line in after.lines if np.shape(line.get_ydata()) == x.shape]
    label_curves(after, x, [Label("pooled, before", y, style.GREY)], others, clear_of)


def other_colours(used: int) -> Any:
    """Return a context in which the theme's first few accents come last, so that no colour has two meanings."""
    colours = style.accents(6)
    return mpl.rc_context({"axes.prop_cycle": mpl.rcsetup.cycler(color=colours[used % 6 :] + colours[: used % 6])})


def _add_note(ax: Axes, note: str, **look: str) -> None:
    """Write a line above the axes, and above any caution that is there."""
    title = "\n".join(filter(None, [style.plain(note), ax.get_title("left")]))
    ax.set_title(title, loc="left", **({"fontsize": "small", "style": "italic"} | look))  # type: ignore[arg-type]


def add_envelope(ax: Axes, envelope: pd.DataFrame, note: str) -> None:
    """Shade an envelope behind a contribution plot, and behind its magnified copy if it has one."""
    for each in (ax, *(child for child in ax.child_axes if isinstance(child, Axes) and child.get_gid() == "magnified")):
        bottom, top = each.get_ylim()
        band = envelope.index, envelope["lower"], envelope["upper"]
        each.fill_between(*band, color=_ENVELOPE, alpha=0.22, linewidth=0, zorder=0.7, gid="envelope")
        for edge in band[1:]:
            each.plot(band[0], edge, color=_ENVELOPE, linewidth=0.9, zorder=0.75, gid="envelope")
        if each is not ax:
            bottom, top = min(bottom, 1.05 * band[1].min()), max(top, 1.05 * band[2].max())
        each.set_ylim(bottom, top)
    _add_note(ax, note)


def draw_lineup(x: Array, panels: Sequence[Array], focus: str, title: str, real: int | None) -> Figure:
    """Draw panels of curves alike, with the highest curve of each in colour. Only `real` marks one out."""
    width, height = mpl.rcParams["figure.figsize"]
    figure, axes = plt.subplots(4, 5, figsize=(1.7 * width, 1.7 * height), layout="constrained")
    accent = style.accents(1)[0]
    top = max(np.nanmax(each) for each in panels)
    bottom = max(min(np.nanmin(each) for each in panels), -1.5 * top)
    limits = np.array([bottom, top]) + 0.05 * max(top - bottom, NO_CONFLICT) * np.array([-1, 1])
    for number, (ax, curves) in enumerate(zip(axes.flat, panels, strict=True)):
        tidy = pd.DataFrame({"unit": np.arange(len(curves)).repeat(len(x)), "x": np.tile(x, len(curves))})
        tidy["y"] = curves.ravel()
        look = {"color": style.GREY, "linewidth": 0.7, "alpha": 0.7}
        sns.lineplot(tidy, x="x", y="y", units="unit", estimator=None, sort=False, legend=False, ax=ax, **look)
        ax.plot(x, curves[0], color=accent, linewidth=1.6)
        ax.set(xlabel="", ylabel="", xlim=(x[0], x[-1]), ylim=limits)
        ax.tick_params(labelsize="small")
        ax.locator_params(nbins=4)
        ax.label_outer()
        marked = {"fontweight": "bold", "color": accent} if number == real else {}
        ax.set_title(f"{number + 1}{': the real data' * (number == real)}", fontsize="small", pad=2, **marked)
    sns.despine(figure)
    figure.suptitle(style.plain(title))
    figure.supxlabel(style.plain(f"{style.shortened(focus, 60)}, in standard errors from the estimate"), size="medium")
    figure.supylabel("log-likelihood of each unit", size="medium")
    return figure


def draw_band(band: pd.DataFrame, name: str, y_label: str, note: str, log_x: bool, ax: Axes | None) -> Axes:
    """Draw `band`'s `curve` between its `lower` and `upper`."""
    ax, colour = style.axes_or_new(ax), style.accents(1)[0]
    tidy = band.where(np.isfinite(band)).rename_axis("x").reset_index()
    ax.axhline(0, color=style.GREY, linewidth=0.7, zorder=0.8)
    ax.fill_between(tidy["x"], tidy["lower"], tidy["upper"], color=colour, alpha=0.22, linewidth=0, gid="band")
    sns.lineplot(tidy, x="x", y="curve", color=colour, linewidth=2, gid="curve", ax=ax)
    style.focus_axis(ax, str(band.index.name), (band.index[0], band.index[-1]), log_x)
    ax.set_ylabel(style.plain(f"{y_label} of {style.shortened(name)}"))
    style.warn(ax, note)
    return ax
