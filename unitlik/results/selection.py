"""Which units to name, and which have the same curve."""

import numpy as np
import pandas as pd

from unitlik.arrays import Array, quiet
from unitlik.display.text import counted, label, listing
from unitlik.marginal.curve import unit_curves
from unitlik.results.analysis import Analysis

_MOST_NAMED = 6
_GAP = 2.5


def largest(values: Array, count: int) -> Array:
    """Return the positions of the largest values, largest first and in their own order among ties."""
    values = np.nan_to_num(values, nan=-np.inf)
    cut = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    candidates = np.flatnonzero(values >= cut)
    return candidates[np.argsort(-values[candidates], kind="stable")][:count]


class Twins:
    """The units sorted into classes with identical curves. `apart` keeps units with different codes apart."""

    @quiet
    def __init__(self, analysis: Analysis, apart: Array | None = None) -> None:
        self.labels, self.noun = analysis.units.labels, analysis.units.noun
        lower, upper = analysis.span
        probes = unit_curves(analysis.curve, analysis.units, np.array([lower, 0.37 * lower + 0.63 * upper, upper]))
        fingerprint = np.array([1, np.pi, np.e]) @ np.clip(probes, -1e6, 1e6)
        # Single precision forgives rounding in a curve of any size; the offset does so for a level one.
        self.codes = pd.factorize((fingerprint + 1e-4).astype(np.float32))[0]
        if apart is not None:
            self.codes = pd.factorize(self.codes * (apart.max() + 1) + apart)[0]
        self.counts = np.bincount(self.codes)
        self.firsts = np.empty(len(self.counts), int)
        self.firsts[self.codes[::-1]] = np.arange(len(self.codes))[::-1]

    def members(self, twin: int) -> Array:
        return np.flatnonzero(self.codes == twin)

    def name(self, twin: int) -> str:
        """Return a class's units in words: "Ohio", "row 4", or "rows 10, 11 and 12"."""
        return unit_names(self.labels[self.members(twin)], self.noun)

    def in_most_conflict(self, conflict: Array) -> Array:
        """Return the classes that stand out from the rest, or else the first three. The highest curve leads."""
        alone = conflict[self.firsts]
        # A few identical outliers mask each other, so they count together.
        together = alone * np.where(self.counts <= _MOST_NAMED, self.counts, 1)
        together[largest(alone, 1)] = np.nextafter(together.max(), np.inf)
        ranked = largest(together, _MOST_NAMED + 1)
        heights = together[ranked]
        notable = int((heights > max(0.03 * heights[0], 1e-6)).sum())
        gaps = np.flatnonzero(heights[:-1] > _GAP * heights[1:]) + 1
        # A gap counts only while most of the curves are below it.
        gaps = gaps[(gaps <= notable) & (gaps <= max(len(self.counts) // 3, 1))]
        return ranked[: gaps[-1] if len(gaps) else min(3, notable)]


def unit_names(labels: pd.Index, noun: str) -> str:
    """Return some units in words. Bare numbers get their noun, so that a sentence can start with them."""
    words = [label(each) for each in labels[:5]]
    text = listing(words) if len(labels) <= 5 else f"{', '.join(words[:3])} and {len(labels) - 3:,} more"
    if not all(word[:1].isalpha() and len(word) > 1 for word in words):
        return f"{counted(len(labels), noun).split(' ', 1)[1]} {text}"
    return text
