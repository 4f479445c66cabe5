"""Several contribution plots side by side, on shared axes."""

from collections.abc import Callable, Mapping
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from unitlik.display import style


def hue_key(draw: Callable[..., Any]) -> dict[str, Any]:
    """Return the legend's entries for the units, as a drawing function makes them."""
    legend = draw(Figure().subplots(), legend=True).get_legend()
    entries = zip(legend.get_texts(), legend.legend_handles, strict=True)
    return {text.get_text(): each for text, each in entries if isinstance(each, Line2D) and each.get_linestyle() == "-"}


def side_by_side(
    panels: Mapping[str, Callable[..., Any]], interval_name: str, axes: Any, legend: bool, hue: bool
) -> Figure:
    """Call each panel's drawing function on axes of its own, under its title."""
    if axes is None:
        width, height = mpl.rcParams["figure.figsize"]
        size = (0.6 * width * len(panels), 0.9 * height)
        axes = plt.subplots(1, len(panels), figsize=size, squeeze=False, layout="constrained")[1][0]
        sns.despine(fig=axes[0].figure)
    for ax, draw in zip(axes, panels.values(), strict=True):
        draw(ax)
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
    figure = axes[0].figure
    if legend:
        key = {
            "pooled likelihood": Line2D([], [], **style.POOLED_LINE),
            interval_name: style.mark_interval(axes[0], []),
        }
        key |= {line.get_gid(): line for ax in axes for line in ax.lines if line.get_gid() in ("prior", "posterior")}
        key |= hue_key(next(iter(panels.values()))) if hue else {}
        # Only a figure with constrained layout can make room outside its axes.
        place = "outside lower center" if figure.get_constrained_layout() else "lower center"
        drawn = figure.legend(list(key.values()), [""] * len(key), loc=place, ncols=min(len(key), 6), frameon=False)
        for text, name in zip(drawn.get_texts(), key, strict=True):
            text.set_text(name)
    return figure
