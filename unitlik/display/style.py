"""What all the pictures share: colours with a meaning, and users' text kept as text."""

import textwrap
from collections.abc import Iterable
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from unitlik.wording import printable

LIKELIHOOD = "#1f5fa8"
PRIOR = "#c62828"
POSTERIOR = "#7b3294"
GREY = "#8c8c8c"
# Told apart by line style as well as by colour.
POOLED_LINE: dict[str, Any] = {"color": LIKELIHOOD, "linestyle": "--", "linewidth": 2.2}
PRIOR_LINE: dict[str, Any] = {"color": PRIOR, "linestyle": ":", "linewidth": 2.2}
POSTERIOR_LINE: dict[str, Any] = {"color": POSTERIOR, "linestyle": "-.", "linewidth": 2.2}


def plain(text: str) -> str:
    """Escape text so that matplotlib prints it as typed, and not as mathematics."""
    text = printable(text)
    return text.replace("$", r"\$") if mpl.rcParams["text.parse_math"] else text


def shortened(text: str, most: int = 36) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def ink() -> Any:
    """Return the theme's colour for text."""
    return mpl.rcParams["text.color"]


def accents(count: int, avoid: Iterable[Any] = (LIKELIHOOD,)) -> list[Any]:
    """Return colours from the user's theme, leaving out greys and those too like one that has a meaning."""
    taken = [mpl.colors.rgb_to_hsv(mpl.colors.to_rgb(colour))[0] for colour in avoid]

    def distinct(colour: Any) -> bool:
        hue, saturation, _ = mpl.colors.rgb_to_hsv(colour)
        return saturation > 0.2 and all(0.04 < abs(hue - other) < 0.96 for other in taken)

    usable = [colour for colour in sns.color_palette() if distinct(colour)] or sns.color_palette()
    # Red goes last, since many readers cannot tell it from green.
    usable = sorted(usable, key=lambda colour: not 0.03 < mpl.colors.rgb_to_hsv(colour)[0] < 0.97)
    return list(sns.color_palette(usable if count <= len(usable) else "husl", count))


def axes_or_new(ax: Axes | None, height: float | None = None) -> Axes:
    """Return the user's axes, or those of a new figure in the theme's size, or of this height in inches."""
    if ax is None:
        width, usual = mpl.rcParams["figure.figsize"]
        ax = plt.subplots(figsize=(width, height or usual), layout="constrained")[1]
        sns.despine(ax=ax)
    return ax


def focus_axis(ax: Axes, label: str, limits: tuple[float, float], log: bool = False) -> None:
    """Set up the horizontal axis as that of the focus."""
    if log:
        ax.set_xscale("log")
        decades = np.log10(limits[1] / limits[0])
        ax.xaxis.set_major_locator(
            LogLocator(subs=(1, 1.5, 2, 3, 5, 7) if decades < 1.1 else (1, 2, 5) if decades < 2.5 else (1,))
        )
        ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        ax.xaxis.set_minor_formatter(NullFormatter())
    else:
        ax.locator_params(axis="x", nbins=7 if limits[1] - limits[0] > 0.05 * max(map(abs, limits)) else 5)
    ax.set_xlim(limits)
    ax.set_xlabel(plain(textwrap.fill(label, 75)))


def mark_interval(ax: Axes, pieces: Iterable[tuple[float, float]], height: float = 1.0) -> Any:
    """Shade the reported interval within the axes' limits, and return a handle for a legend."""
    left, right = ax.get_xlim()
    style: dict[str, Any] = {"color": LIKELIHOOD, "alpha": 0.1, "linewidth": 0}
    for lower, upper in pieces:
        if lower < right and upper > left:
            ax.axvspan(max(lower, left), min(upper, right), ymax=height, zorder=0.6, gid="interval", **style)
    return mpl.patches.Patch(**style)


def warn(ax: Axes, text: str | None) -> None:
    """Put a caution above the axes, clear of a title that the user may add."""
    if text:
        letters = 1.85 * ax.bbox.width / ax.figure.dpi * 72 / (0.83 * mpl.rcParams["font.size"])
        ax.set_title(plain(textwrap.fill(text, max(int(letters), 25))), loc="left", fontsize="small", style="italic")
