"""The funnel plot: studies' estimates against their standard errors."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from unitlik.display import style
from unitlik.numerics.arrays import Array
from unitlik.wording import counted, label


class Funnel(NamedTuple):
    points: pd.DataFrame
    """Under each study's label: its `effect`, its standard `error`, and whether it is `named`."""
    centre: float
    tau: float
    z: float
    level: str
    """The share of the studies that lie within `z` standard errors, as text."""
    x_label: str
    is_log: bool
    """Whether the effects are logs, to be shown as ratios."""
    note: str


def draw_funnel(funnel: Funnel, ax: Axes | None = None) -> Axes:
    """Draw the most precise studies at the top. An infinite estimate is an arrow at the edge."""
    ax, points = style.axes_or_new(ax), funnel.points.dropna()
    errors = np.linspace(0, 1.08 * points["error"].max(), 60)
    chance, spread = funnel.z * errors, funnel.z * np.hypot(errors, funnel.tau)
    distances = (points["effect"] - funnel.centre).abs()
    reach = 1.06 * max(spread[-1], distances[np.isfinite(distances)].to_numpy().max(initial=0))

    def shown(offset: Any) -> Array:
        return np.exp(np.clip(funnel.centre + offset, -300, 300)) if funnel.is_log else funnel.centre + offset

    look: dict[str, Any] = {"color": style.LIKELIHOOD, "linewidth": 1}
    fill = {"color": style.LIKELIHOOD, "alpha": 0.1, "linewidth": 0, "gid": "chance"}
    ax.fill_betweenx(errors, shown(-chance), shown(chance), label=f"{funnel.level} by chance", **fill)  # type: ignore[arg-type]
    if funnel.tau > 0:
        outline = np.r_[shown(-spread), np.nan, shown(spread)], np.r_[errors, np.nan, errors]
        ax.plot(*outline, linestyle="--", label=f"{funnel.level} with heterogeneity", gid="spread", **look)
    ax.axvline(float(shown(0.0)), linestyle=":", label="pooled", gid="pooled", **look)
    offsets = points["effect"] - funnel.centre
    points = points.assign(x=shown(offsets.clip(-0.97 * reach, 0.97 * reach)))
    points["colour"] = [style.accents(1)[0] if named else style.ink() for named in points["named"]]
    for marker, some in ("o", np.isfinite(offsets)), ("<", offsets == -np.inf), (">", offsets == np.inf):
        if some.any():
            marks: dict[str, Any] = {"s": 24, "linewidth": 0, "alpha": 0.8, "clip_on": False, "zorder": 3}
            colours, gid = list(points["colour"][some]), "studies" if marker == "o" else "arrows"
            sns.scatterplot(points[some], x="x", y="error", marker=marker, color=colours, gid=gid, ax=ax, **marks)
    for name, point in points[points["named"]].iterrows():
        text = style.plain(style.shortened(label(name)))
        ax.annotate(text, (point.x, point.error), (5, 2), textcoords="offset points", color=point.colour, size="small")
    style.focus_axis(ax, funnel.x_label, (float(shown(-reach)), float(shown(reach))), funnel.is_log)
    ax.set(ylim=(errors[-1], 0), ylabel="standard error" + " of the log" * funnel.is_log)
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=3, frameon=False, fontsize="small")
    notes = [funnel.note, "An arrow is a study with an empty cell." * bool(np.isinf(offsets).any())]
    if left_out := len(funnel.points) - len(points):
        notes.append(f"Not shown: {counted(left_out, 'study')} with no estimate.")
    style.warn(ax, " ".join(filter(None, notes)))
    return ax
