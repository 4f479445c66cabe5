"""Choosing few points through which to draw a costly curve, by adaptive bisection."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from unitlik.numerics.arrays import Array

_FIRST_PIECES = 5  # odd, so that the middle of the range is always among the points
# A piece is straight if its middle is within this share of the picture's height from its chord. The middle is drawn
# too, which leaves a quarter of that: less than a pixel.
_STRAIGHT = 0.005


def sampled_for_drawing(function: Callable[[Array], Any], x: Array) -> Any:
    """Return the function's Series or table, indexed first by x, at enough of those even steps to draw it by lines."""
    first = np.linspace(0, len(x) - 1, _FIRST_PIECES + 1).astype(int)
    pieces, parts, heights = list(pairwise(first.tolist())), [], dict[int, Array]()
    while pieces:
        wanted = sorted({each for a, b in pieces for each in (a, (a + b) // 2, b)} - heights.keys())
        parts.append(function(x[wanted]))
        numbers = pd.DataFrame(parts[-1]).select_dtypes("number").to_numpy()
        heights.update(zip(wanted, numbers.reshape(len(wanted), -1), strict=True))
        allowed = _STRAIGHT * np.ptp(np.nan_to_num(list(heights.values()), posinf=0, neginf=0))
        halves = []
        for a, b in pieces:
            middle = (a + b) // 2
            chord = heights[a] + (heights[b] - heights[a]) * (middle - a) / (b - a)
            if not (np.abs(heights[middle] - chord) <= allowed).all():
                halves += [(a, middle), (middle, b)]
        pieces = [(a, b) for a, b in halves if b - a > 1]
    table = pd.concat(parts)
    return table.iloc[np.argsort(table.index.get_level_values(0), kind="stable")]
