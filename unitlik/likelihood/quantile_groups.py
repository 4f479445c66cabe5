"""Telling a measurement from a label, and cutting a measurement into a few groups."""

import re
from collections.abc import Hashable

import numpy as np
import pandas as pd

from unitlik.numerics.arrays import Array

_N_GROUPS = 4
_MOST_LABELS = 20  # so many values may be doses or codes, whatever they look like
_CODE = re.compile(r"(?i:(?<![a-z])(id|code|rownames|unnamed: 0)(?![a-z]))|[a-z](ID|Id)$|^(?i:(usubj|subj|pat|p)id)$")


def is_named_as_code(name: Hashable) -> bool:
    return isinstance(name, str) and bool(_CODE.search(name))


def is_measurement(values: pd.Series, term_of_row: Array | None) -> bool:
    """Return whether values are many, have fractions and seldom repeat at their ends, as labels do not."""
    if values.dtype.kind != "f" or values.hasnans or is_named_as_code(values.name):
        return False
    numbers = values.to_numpy(float)
    if not np.modf(numbers)[0].any():
        return False
    per_term = numbers if term_of_row is None else numbers[np.unique(term_of_row, return_index=True)[1]]
    counts = np.unique(per_term, return_counts=True)[1]
    return len(counts) > _MOST_LABELS and bool(counts.min() == 1 or counts.min() < np.median(counts) / 10)


def quantile_groups(values: pd.Series) -> pd.Series:
    """Return each value's quartile group, labelled by its range. Tied values stay together."""
    numbers = values.to_numpy(float)
    distinct = np.unique(numbers)
    edges = np.unique(np.quantile(numbers, np.arange(1, _N_GROUPS) / _N_GROUPS, method="inverted_cdf"))
    edges = np.unique(np.minimum(edges, distinct[-2]))
    lows = distinct[np.r_[0, np.searchsorted(distinct, edges, "right")]]
    ends = np.c_[lows, np.r_[edges, distinct[-1]]].ravel()
    for digits in range(3, 18):  # the fewest that keep the ranges apart
        words = [np.format_float_positional(each, digits, fractional=False, trim="-") for each in ends]
        if len(set(words)) == len(set(ends)):
            break
    labels = [low if low == high else f"{low} to {high}" for low, high in zip(words[::2], words[1::2], strict=True)]
    groups = pd.Categorical.from_codes(np.searchsorted(edges, numbers), labels, ordered=True)
    return pd.Series(groups, values.index, name=values.name)
