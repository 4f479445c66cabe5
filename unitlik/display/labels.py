"""Writing each curve's name on the curve, clear of the other names and, where possible, of other lines."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes

from unitlik.display.style import plain
from unitlik.numerics.arrays import Array, quiet

_CANDIDATES = 25


class Label(NamedTuple):
    text: str
    y: Array
    colour: Any
    size: str = "small"


@quiet
def label_curves(
    ax: Axes, x: Array, labels: Sequence[Label], lines: Sequence[Array], clear_of: Sequence[Any] = ()
) -> None:
    """Place the labels in turn. `lines` are curves to avoid crossing, and `clear_of` artists never to cover."""
    frame = ax.get_window_extent()
    to_points = 72 / ax.figure.dpi
    taken = [artist.get_window_extent().padded(2).extents for artist in clear_of]
    # The first lines matter most, and tracing the others more coarsely keeps this quick.
    traced = [_pixels(ax, x, y)[:: 1 if rank < len(labels) + 3 else 8] for rank, y in enumerate(lines[:60])]
    dots = np.concatenate([np.empty((0, 2)), *traced])
    for label in labels:
        halo = patheffects.withStroke(linewidth=2.5, foreground=ax.get_facecolor())
        text = ax.annotate(
            plain(label.text),
            (x[0], 0),
            xytext=(0, 0),
            textcoords="offset points",
            color=label.colour,
            fontsize=label.size,
            va="bottom",
            zorder=10,
            annotation_clip=False,
            path_effects=[halo],
        )
        text.set_in_layout(False)
        size = np.array(text.get_window_extent().size)
        own = _pixels(ax, x, label.y)
        own = own[((own >= frame.min) & (own <= frame.max)).all(axis=1)]
        if not len(own):
            text.remove()
            continue
        spot, corner, far = _best_place(own, size, np.array(frame.extents), np.array(taken).reshape(-1, 4), dots)
        text.xy = tuple(ax.transData.inverted().transform(spot))
        text.set_position(tuple((corner - spot) * to_points))
        taken.append(np.r_[corner - 0.25 * size[1], corner + size + 0.25 * size[1]])
        if far:
            nearest = np.clip(spot, corner, corner + size)
            leader = {"arrowstyle": "-", "color": label.colour, "linewidth": 0.6, "shrinkA": 0, "shrinkB": 0}
            offset = tuple((nearest - spot) * to_points)
            ax.annotate("", text.xy, offset, textcoords="offset points", arrowprops=leader).set_in_layout(False)


def _pixels(ax: Axes, x: Array, y: Array) -> Array:
    """Trace a curve on the screen, finely enough that no label fits between its points."""
    points = ax.transData.transform(np.c_[x, np.where(np.isfinite(y), y, np.nan)])
    along = np.linspace(0, len(x) - 1, 300)
    traced = np.array([np.interp(along, np.arange(len(x)), each) for each in points.T]).T
    return traced[np.isfinite(traced).all(axis=1)]


def _best_place(own: Array, size: Array, frame: Array, taken: Array, dots: Array) -> tuple[Array, Array, bool]:
    """Return the point of the curve to label, the label's lower left corner, and whether it needs a leader."""
    spots = own[np.linspace(0, len(own) - 1, _CANDIDATES).astype(int)]
    gaps = size[1] * np.array([0.25, 1.4, 2.6, 3.8, 5.0])
    place, gap, side, align = (each.ravel() for each in np.meshgrid(range(_CANDIDATES), gaps, [1, -1], [0, 0.5, 1]))
    spot = spots[place]
    lower = spot + np.c_[-align * size[0], np.where(side > 0, gap, -gap - size[1])]
    upper = lower + size
    outside = np.maximum(frame[:2] + 3 - lower, 0).sum(axis=1) + np.maximum(upper - frame[2:] + 3, 0).sum(axis=1)
    covered = ((lower[:, None] < taken[:, 2:]) & (upper[:, None] > taken[:, :2])).all(axis=2).sum(axis=1)
    within = [(lower[:, k, None] < dots[:, k]) & (upper[:, k, None] > dots[:, k]) for k in (0, 1)]
    crossed = (within[0] & within[1]).sum(axis=1)
    # A curve is easiest to tell from the others where it is highest and has no close neighbour.
    crowd = (np.abs(spots[:, None] - dots).max(axis=2) < size[1]).sum(axis=1)
    lowness = (spots[:, 1].max() - spot[:, 1]) / max(np.ptp(spots[:, 1]), 2 * size[1])
    cost = 1e4 * covered + 100 * outside + 6 * np.sqrt(crossed) + 2 * gap / size[1] + 14 * lowness
    best = np.argmin(cost + 4 * np.log1p(crowd[place]) + 0.3 * (side < 0))
    return spot[best], lower[best], bool(gap[best] > gaps[0])
