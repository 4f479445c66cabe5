"""Altman's (1998) axis for a number needed to treat."""

import textwrap

import numpy as np
from matplotlib.axes import Axes

from unitlik.display import style

# Round numbers in the order in which they are given a place, if there is room.
_ROUND = np.outer([1, 5, 2, 3, 4, 1.5, 7, 2.5, 6, 8, 1.2, 9, 1.1], 10.0 ** np.arange(7)).ravel()
_LEAST_GAP = 0.11  # as a share of the axis


def number_needed_axis(ax: Axes, benefit_sign: int, comparison: str) -> None:
    """Label an axis of risk differences with their reciprocals. Those of `benefit_sign` are benefits."""
    left, right = ax.get_xlim()
    ticks: list[float] = []
    for tick in [0.0, *np.c_[1 / _ROUND, -1 / _ROUND].ravel()]:
        if left <= tick <= right and all(abs(tick - other) > _LEAST_GAP * (right - left) for other in ticks):
            ticks.append(tick)
    ticks = sorted(ticks) if len(ticks) > 2 else np.linspace(left, right, 6)[1:-1].tolist()

    def name(tick: float) -> str:
        count = f"{float(f'{1 / abs(tick):.3g}'):,.10g}" if tick else "∞"
        return f"{count}\n{'no effect' if not tick else 'benefit' if tick * benefit_sign > 0 else 'harm'}"

    ax.set_xticks(ticks, [name(tick) for tick in ticks])
    ax.set_xlabel(style.plain(textwrap.fill(f"number needed to treat, {comparison}", 75)))
