"""Several contribution plots side by side, on shared axes."""

from collections.abc import Callable, Mapping
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from unitlik.display import style
from unitlik.display.labels import Label, label_curves


def hue_key(draw: Callable[..., Any]) -> dict[str, Any]:
    """Return the legend's entries for the units, as a drawing function makes them."""
    legend = draw(Figure().subplots(), legend=True).get_legend()
    entries = zip(legend.get_texts(), legend.legend_handles, strict=True)
    return {text.get_text(): each for text, each in entries if isinstance(each, Line2D) and each.get_linestyle() == "-"}


def _place_labels_again(ax: Axes) -> None:
    """Labels are placed to suit the limits, so they must move when those do."""
    main = [line for line in ax.lines if line.get_gid() in ("pooled", "prior", "posterior")]
    x, labels = np.asarray(main[0].get_xdata()), []
    units: list[Any] = [line.get_data() for line in ax.lines if str(line.get_gid()).startswith("unit-")]
    curves = [np.interp(x, at, y, left=np.nan, right=np.nan) for at, y in units]
    texts: list[Any] = [text for text in ax.texts if text.get_path_effects() or not text.get_text()]
    for text in texts:
        if text.get_text():
            own = curves[np.nanargmin([abs(np.interp(text.xy[0], *each) - text.xy[1]) for each in units])]
            labels.append(Label(text.get_text().replace(r"\$", "$"), own, text.get_color(), text.get_fontsize()))
        text.remove()
    lines = [np.asarray(line.get_ydata()) for line in main] + [label.y for label in labels]
    label_curves(ax, x, labels, lines, list(ax.texts))


def side_by_side(
    panels: Mapping[str, Callable[..., Any]], pooled_name: str, interval_name: str, axes: Any, legend: bool, hue: bool
) -> Figure:
    """Call each panel's drawing function on axes of its own, under its title."""
    if axes is None:
        width, height = mpl.rcParams["figure.figsize"]
        size = (0.6 * width * len(panels), 0.9 * height)
        axes = plt.subplots(1, len(panels), figsize=size, squeeze=False, layout="constrained")[1][0]
        sns.despine(fig=axes[0].figure)
    # A unit has one colour throughout, so no panel uses those of the prior and the posterior.
    accents = style.accents(4, (style.LIKELIHOOD, style.PRIOR, style.POSTERIOR))
    with mpl.rc_context({"axes.prop_cycle": mpl.rcsetup.cycler(color=accents)}):
        for ax, draw in zip(axes, panels.values(), strict=True):
            draw(ax)
        hues = hue_key(next(iter(panels.values()))) if hue and legend else {}
    floors, ceilings = zip(*(ax.get_ylim() for ax in axes), strict=True)
    # A curve that is far too narrow would otherwise flatten all the others.
    heights = max(min(floors), max(floors) - 2.6), max(ceilings)
    for ax, title in zip(axes, panels, strict=True):
        ax.set_title("", loc="left")
        ax.set(title=style.plain(title), ylim=heights)
        if ax is axes[0]:
            ax.set_ylabel(" ".join(["log-likelihood", *ax.get_ylabel().split("log-likelihood")[1:]]).replace(" ,", ","))
        else:
            ax.sharex(axes[0])
            ax.sharey(axes[0])
            ax.set_ylabel("")
            ax.tick_params(labelleft=False)
        _place_labels_again(ax)
    figure = axes[0].figure
    if legend:
        key = {pooled_name: Line2D([], [], **style.POOLED_LINE), interval_name: style.mark_interval(axes[0], [])}
        key |= {line.get_gid(): line for ax in axes for line in ax.lines if line.get_gid() in ("prior", "posterior")}
        rest = [line for line in axes[0].lines if line.get_gid() == "rest"]
        key |= {"sum of the other units": rest[0]} if rest and not hue else hues
        # Only a figure with constrained layout can make room outside its axes.
        place = "outside lower center" if figure.get_constrained_layout() else "lower center"
        drawn = figure.legend(list(key.values()), [""] * len(key), loc=place, ncols=min(len(key), 6), frameon=False)
        for text, name in zip(drawn.get_texts(), key, strict=True):
            text.set_text(name)
    return figure
