"""The path: how the other parameters move as the focus does."""

from collections.abc import Sequence

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from unitlik.display import style
from unitlik.display.labels import Label, label_curves


def draw_path(
    path: pd.DataFrame,
    n_named: int,
    interval: Sequence[tuple[float, float]],
    x_label: str,
    y_label: str,
    log_x: bool,
    ax: Axes | None = None,
) -> Axes:
    """Draw each column of `path` against its index. The first `n_named` are coloured and labelled."""
    ax = style.axes_or_new(ax)
    x, values = path.index.to_numpy(), path.to_numpy().T
    colours = [*style.accents(n_named), *[style.GREY] * (len(values) - n_named)]
    tidy = pd.DataFrame(values.T, pd.Index(x, name="x")).melt(var_name="parameter", ignore_index=False).reset_index()
    palette = dict(enumerate(colours))
    sns.lineplot(tidy, x="x", y="value", hue="parameter", palette=palette, estimator=None, legend=False, ax=ax)
    for line in list(ax.lines)[len(ax.lines) - len(values) + n_named :]:
        line.set(linewidth=0.6, zorder=1.5)
    style.focus_axis(ax, x_label, (x[0], x[-1]), log_x)
    style.mark_interval(ax, interval)
    ax.set_ylabel(style.plain(y_label))
    ax.margins(y=0.1)
    ax.set_ylim(ax.get_ylim())
    if len(values) > 1:
        named = zip(path.columns[:n_named], values, colours, strict=False)
        label_curves(
            ax, x, [Label(style.shortened(name), y, colour) for name, y, colour in named], list(values[:n_named])
        )
    return ax
