"""Which units to name, and which have the same curve."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from unitlik.inference.curve import Curve, unit_blocks
from unitlik.likelihood.source import Source
from unitlik.likelihood.units import Units, make_units
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import NEGLIGIBLE
from unitlik.wording import label, listing, plural


def default_units(source: Source, by: Any) -> Units:
    """Return the units that a result shows."""
    return with_unique_labels(make_units(source, by))


def with_unique_labels(units: Units) -> Units:
    """Number the units that share a label, as after `pandas.concat`: (7, "#2") is the second row labelled 7."""
    labels = units.labels
    if labels.is_unique:
        return units
    codes = pd.Series(labels.factorize()[0])
    before = codes.groupby(codes).cumcount().to_numpy()
    copies = pd.Index([f"#{number + 1}" for number in range(before.max() + 1)])[before]
    levels = [labels.get_level_values(level) for level in range(labels.nlevels)]
    return replace(units, labels=pd.MultiIndex.from_arrays([*levels, copies]))


def largest(values: Array, count: int) -> Array:
    """Return the positions of the largest values, largest first and in their own order among ties."""
    cut = -np.inf
    if count < len(values):
        (parted := np.fmax(values, -np.inf)).partition(-count)
        cut = parted[-count]
    candidates = np.flatnonzero(values >= cut) if cut > -np.inf else np.arange(len(values))
    return candidates[np.argsort(-np.fmax(values[candidates], -np.inf), kind="stable")][:count]


class IdenticalCurves:
    """The units sorted into classes with identical curves. Equal `keys` make a class."""

    def __init__(self, units: Units, keys: Array) -> None:
        self.units, self.labels, self.noun, self.keys = units, units.labels, units.noun, keys

    @classmethod
    @quiet
    def of(cls, curve: Curve, units: Units, span: tuple[float, float]) -> "IdenticalCurves":
        """Key each curve by a weighted sum of its heights at three positions."""
        keys = np.empty(len(units))
        for which, values in unit_blocks(curve, units, np.array([span[0], 0.37 * span[0] + 0.63 * span[1], span[1]])):
            fingerprint = np.array([1, np.pi, np.e]) @ np.clip(values, -1e6, 1e6)
            # Keeping ten digits hides rounding errors. The offset does the same for a curve that is 0 throughout.
            mantissa, exponent = np.frexp(np.abs(fingerprint) + 0.1234567)
            keys[which] = np.ldexp(np.rint(mantissa * 2**32), exponent) * np.where(fingerprint < -NEGLIGIBLE, -1, 1)
        return cls(units, keys)

    @cached_property
    def codes(self) -> Array:
        return pd.factorize(self.keys)[0]

    @cached_property
    def counts(self) -> Array:
        return np.bincount(self.codes)

    @cached_property
    def firsts(self) -> Array:
        firsts = np.empty(len(self.counts), int)
        firsts[self.codes[::-1]] = np.arange(len(self.codes))[::-1]
        return firsts

    def split(self, levels: Array) -> "IdenticalCurves":
        """Return classes that also keep units of different levels apart."""
        return IdenticalCurves(self.units, self.codes * (levels.max() + 1) + levels)

    def alike(self, unit: int) -> pd.Index:
        """Return the labels of the units that have this unit's curve."""
        return self.labels[self.keys == self.keys[unit]]


def kind_of(labels: pd.Index, noun: str, several: bool) -> str:
    """Return the word to put before a bare number: the name of the index or of the groups, or else the units' noun."""
    if noun in ("group", "row") and isinstance(labels.name, str) and labels.name.strip():
        name = label(labels.name)
        return plural(name) if several and name.isalpha() and name[-1] not in "sxhy" and noun == "row" else name
    return plural(noun) if several else noun


def unit_names(labels: pd.Index, noun: str, capital: bool = False) -> str:
    """Return some units in words. Bare numbers get their noun, so that a sentence can start with them."""
    words = [label(each) for each in labels[:5]]
    text = listing(words) if len(labels) <= 5 else f"{', '.join(words[:3])} and {len(labels) - 3:,} more"
    if not all(word[:1].isalpha() and len(word) > 1 and word not in ("True", "False") for word in words):
        kind = kind_of(labels, noun, len(labels) > 1)
        return f"{kind[0].upper() + kind[1:] if capital else kind} {text}"
    return text
