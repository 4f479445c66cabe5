"""Several contribution plots side by side, on shared axes."""

from collections.abc import Callable, Mapping
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from unitlik.display import style


def side_by_side(
    panels: Mapping[str, Callable[[Axes], Any]], interval_name: str, axes: Any = None, legend: bool = True
) -> Figure:
    """Call each panel's drawing function on axes of its own, under its title."""
    if axes is None:
        width, height = mpl.rcParams["figure.figsize"]
        size = (0.6 * width * len(panels), 0.9 * height)
        axes = plt.subplots(1, len(panels), figsize=size, squeeze=False, layout="constrained")[1][0]
        sns.despine(fig=axes[0].figure)
    for ax, draw in zip(axes, panels.values(), strict=True):
        draw(ax)
    heights = [limit for ax in axes for limit in ax.get_ylim()]
    for ax, title in zip(axes, panels, strict=True):
        ax.set_title("", loc="left")
        ax.set(title=style.plain(title), ylim=(min(heights), max(heights)))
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
        figure.legend(list(key.values()), list(key), loc="outside lower center", ncols=len(key), frameon=False)
    return figure
