"""The curves of a meta-analysis under rival assumptions about what was reported."""

from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from unitlik.display import style

_DASHES = ["--", "-", "-.", ":"]


def draw_sensitivity(frame: pd.DataFrame, x_label: str, ax: Axes | None = None) -> Axes:
    """Draw `loglik` against `value` for each `scenario`. Its `line` 0 is the pooled curve, and the rest studies."""
    ax, names = style.axes_or_new(ax), list(frame["scenario"].unique())
    ax.axhline(0, color=style.GREY, linewidth=0.8, zorder=0.7)
    handles = []
    for place, colour in enumerate([style.LIKELIHOOD, *style.accents(len(names) - 1)]):
        curves = frame[(frame["scenario"] == names[place]) & np.isfinite(frame["loglik"])]
        look: dict[str, Any] = {"color": colour, "linestyle": _DASHES[place % len(_DASHES)]}
        for lines, weight in ((curves["line"] > 0, {"lw": 0.7, "alpha": 0.5}), (curves["line"] == 0, {"lw": 2.2})):
            if lines.any():
                sns.lineplot(
                    curves[lines], x="value", y="loglik", units="line", estimator=None, ax=ax, **look, **weight
                )
        handles.append(Line2D([], [], linewidth=2.2, **look))
    style.focus_axis(ax, x_label, (frame["value"].min(), frame["value"].max()))
    ax.set(ylim=(-2.5, 3.4), ylabel="profile log-likelihood")
    texts = [style.plain(style.shortened(name)) for name in names]
    ax.legend(handles, texts, loc="upper center", ncols=min(len(names), 3), frameon=False, fontsize="small")
    style.warn(ax, "Thick curves are pooled, and thin ones are studies" if frame["line"].any() else None)
    return ax
