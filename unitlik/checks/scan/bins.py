"""A column of the user's data, cut into the bins within which scores are summed."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from unitlik.checks.scan.scores import Scores
from unitlik.likelihood.quantile_groups import is_named_as_code
from unitlik.numerics.arrays import Array
from unitlik.wording import label, listing

FEWEST_UNITS = 4
"""A bin needs so many independent units, for their spread to say how sure it is."""
_MOST_BINS, _MOST_LEVELS = 20, 60
_MOST_CODES = 12  # a number with no more values than this may be a code, so each value is also a level
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T][\d:.]+)?")
_TIME = re.compile(r"(?i)(?<![a-z])(t|time|date|day|week|month|quarter|year|period|order|sequence)s?(?![a-z])")


class NotScannedError(ValueError):
    """A column cannot be scanned. The message says why, and follows "it"."""


@dataclass(eq=False)
class Bins:
    name: Hashable
    codes: Array
    """Each term's bin. The ordered bins come first."""
    labels: list[str]
    n_ordered: int = 0
    has_levels: bool = True
    """Whether each bin is one value, or else a range of them."""
    has_missing: bool = False
    """Whether the last bin is that of the missing values."""
    values: Array | None = None
    """Each term's number, where the bins are ranges."""
    as_shown: Callable[[Array], Any] = np.asarray
    """Turns such numbers back into the column's own type."""
    cuts: tuple[tuple[str, str], ...] = ()
    """The words for the two sides of each cut between ordered bins."""
    with_cut: Callable[[int, float], "Bins"] = field(init=False)
    """Returns ordered bins with the cut after one of them moved to a value."""

    def __len__(self) -> int:
        return len(self.labels)

    def describe(self, chosen: Array) -> str:
        """Return some of the bins in words, such as "age ≤ 40" or "site = B or C"."""
        name, places = label(self.name), np.flatnonzero(chosen)
        if self.has_missing and places.tolist() in ([len(self) - 1], list(range(len(self) - 1))):
            return f"{name} is {'missing' if chosen[-1] else 'recorded'}"
        if places[-1] < self.n_ordered and np.ptp(places) == len(places) - 1 >= self.has_levels:
            if places[0] == 0:
                return f"{name} {self.cuts[places[-1]][0]}"
            if places[-1] == self.n_ordered - 1:
                return f"{name} {self.cuts[places[0] - 1][1]}"
        return f"{name} = {listing([self.labels[each] for each in places], 5, 'or')}"


def make_bins(column: pd.Series, scores: Scores, asked_for: bool) -> Bins:
    """Cut a column that has a value for each term."""
    column, clusters, size, count = _typed(column), scores.clusters, scores.n_observations, scores.count
    is_category = isinstance(column.dtype, pd.CategoricalDtype)
    if column.dtype.kind not in "fiumM" and not (is_category and column.cat.ordered):
        return _factor(column, count)
    values, as_shown = _numbers(column)
    known = np.sort(values)[: np.isfinite(values).sum()]
    distinct = known[np.r_[True, known[1:] > known[:-1]][: len(known)]]
    if column.dtype.kind in "fiu" and not asked_for and not (distinct % 1).any():
        is_code = is_named_as_code(column.name)
        # Row numbers are all different, and leave few gaps.
        numbered = _MOST_CODES < len(distinct) == len(known) > np.ptp(known) / 2 if len(known) else False
        if (numbered and not _TIME.search(str(column.name))) or (is_code and len(distinct) > _MOST_LEVELS):
            raise NotScannedError("is an identifier")
        if is_code:
            return _factor(column, count)
    if clusters is not None and pd.Series(values).groupby(clusters).nunique().max() == 1:
        size = min(size, clusters.max() + 1)
    # An even number, so that the median is a cut.
    wanted = int(np.clip(2 * round(np.sqrt(size * len(known) / len(values)) / 4.4), 2, _MOST_BINS))
    few = len(distinct) <= min(_MOST_CODES, 2 * wanted) or is_category
    edges = distinct[:-1] if few else _quantile_edges(known, distinct, wanted, column.dtype.kind)
    return _ordered(column, values, as_shown, edges, distinct, count)


def _typed(column: pd.Series) -> pd.Series:
    """Return numbers and dates as such, also where they were read as text."""
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        return column.dt.tz_localize(None)
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return column
    try:
        codes, levels = pd.factorize(column)
    except TypeError as error:
        raise NotScannedError("holds lists or the like") from error
    blank = [place for place, each in enumerate(levels[:1000]) if isinstance(each, str) and not each.strip()]
    column, levels = column.mask(np.isin(codes, blank)) if blank else column, levels.delete(blank)
    if len(levels) <= 2:
        return column
    if all(isinstance(each, date) or _ISO_DATE.fullmatch(str(each)) for each in levels):
        return pd.to_datetime(column, format="ISO8601", errors="coerce", utc=True).dt.tz_localize(None)
    is_text = isinstance(levels[0], str)
    if len(levels) > _MOST_CODES * is_text and pd.to_numeric(pd.Series(levels, dtype=object), "coerce").notna().all():
        return pd.to_numeric(column)
    return column


def _numbers(column: pd.Series) -> tuple[Array, Callable[[Array], Any]]:
    """Return floats in the column's order, with NaN where it is missing, and the way back. Times are in days."""
    day = pd.Timedelta(days=1)
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes = column.cat.codes.to_numpy()
        return np.where(codes < 0, np.nan, codes), lambda values: column.cat.categories[values.astype(int)]
    if column.dtype.kind in "mM":
        origin = pd.Timestamp(0) if column.dtype.kind == "M" else 0 * day
        days = ((column - origin) / day).to_numpy(float, na_value=np.nan)
        return days, lambda values: origin + pd.to_timedelta(np.rint(values * day.total_seconds()), "s")
    values = column.to_numpy(float, na_value=np.nan)
    if np.isinf(values).any():  # as from the log of 0: they keep their place in the order
        finite = values[np.isfinite(values)]
        values = values.clip(finite.min(initial=0), finite.max(initial=0))
    return values, np.asarray


def _quantile_edges(known: Array, distinct: Array, wanted: int, kind: str) -> Array:
    """Return upper ends of bins near the quantiles of sorted values, as round as their spacing allows."""
    places = np.arange(1, wanted) * len(known) // wanted
    edges = _rounded(known, places - 1, len(known) // (8 * wanted), kind)
    # A value that many share, such as a dose of 0 or a ceiling, ends one bin and the value before it another.
    shared = np.searchsorted(known, edges, "right") - np.searchsorted(known, edges) > len(known) / wanted
    edges = np.r_[edges, distinct[(np.searchsorted(distinct, edges[shared]) - 1).clip(0)]]
    return np.unique(edges[edges < known[-1]])


def _rounded(known: Array, places: Array, slack: int, kind: str) -> Array:
    """Return the roundest numbers that cut sorted values within `slack` of these places. Times stay as they are."""
    edges = known[places]
    lows, highs = (known[np.clip(places + step, 0, len(known) - 1)] for step in (-slack, slack + 1))
    for place in np.flatnonzero((highs > lows) & (kind not in "mM")):
        low, high = lows[place], highs[place]
        first = -int(np.ceil(np.log10(high - low))) - 1
        tried = (
            round(float(each), digits)
            for digits in range(first, first + 4)
            for each in (edges[place], (low + high) / 2)
        )
        edges[place] = next((each for each in tried if low <= each < high), edges[place])
    return edges + 0.0


def _ordered(
    column: pd.Series,
    values: Array,
    as_shown: Callable[[Array], Any],
    edges: Array,
    distinct: Array,
    count: Callable[[Array, int], Array],
) -> Bins:
    missing, codes = np.isnan(values), np.zeros(len(values), np.int16)
    for edge in edges:  # quicker than a binary search
        codes += values > edge
    codes[missing] = len(edges) + 1
    *sizes, n_missing = count(codes, len(edges) + 2)
    kept, held = list[int](), 0
    for place, size in enumerate(sizes[:-1]):
        if (held := held + size) >= FEWEST_UNITS <= sum(sizes[place + 1 :]):
            kept, held = [*kept, place], 0
    has_missing = n_missing >= FEWEST_UNITS <= sum(sizes)
    if not kept and not has_missing:
        raise NotScannedError(_too_alike(len(distinct) + int(missing.any())))
    # A few missing values say nothing by themselves, and join the middle.
    merged = np.searchsorted(kept, np.arange(len(edges) + 1))
    middle = merged[np.searchsorted(np.cumsum(sizes), sum(sizes) / 2)]
    codes, edges = np.r_[merged, len(kept) + 1 if has_missing else middle].astype(np.int16)[codes], edges[kept]

    def words(numbers: Array) -> list[str]:
        return [f"{each:.7g}" if isinstance(each, float) and each % 1 else label(each) for each in as_shown(numbers)]

    after = np.searchsorted(distinct, edges, "right")
    ranges = zip(words(distinct[np.r_[0, after]]), words(distinct[np.r_[after - 1, -1]]), strict=True)
    labels = [low if low == high else f"{low} to {high}" for low, high in ranges] + ["missing"] * int(has_missing)
    below, above = ("is up to", "is after") if column.dtype.kind == "M" else ("≤", ">")
    cuts = tuple((f"{below} {each}", f"{above} {each}") for each in words(edges))
    has_levels = isinstance(column.dtype, pd.CategoricalDtype) or len(distinct) <= min(_MOST_CODES, 2 * len(kept) + 2)
    has_ranges = len(distinct) > len(kept) + 1
    ranged = values if has_ranges else None
    bins = Bins(column.name, codes, labels, len(kept) + 1, has_levels, has_missing, ranged, as_shown, cuts)

    def with_cut(place: int, value: float) -> Bins:
        at, slack = np.searchsorted(distinct, [value]), len(distinct) // 400
        moved = np.r_[edges[:place], _rounded(distinct, at, slack, column.dtype.kind), edges[place + 1 :]]
        return _ordered(column, values, as_shown, np.sort(moved), distinct, count)

    bins.with_cut = with_cut
    return bins


def _factor(column: pd.Series, count: Callable[[Array, int], Array]) -> Bins:
    """Give each common level a bin. The rare ones share another."""
    codes, levels = pd.factorize(column)
    codes = np.where(codes < 0, len(levels), codes)
    sizes, terms = count(codes, len(levels) + 1), np.bincount(codes, minlength=len(levels) + 1)
    has_missing = bool(sizes[-1] >= FEWEST_UNITS)
    common = np.flatnonzero(sizes[:-1] >= FEWEST_UNITS)
    if len(common) > _MOST_LEVELS:  # levels that tie at the limit all go, whatever the order of the rows
        common = common[terms[common] > np.sort(terms[common])[-_MOST_LEVELS - 1]]
    if terms[common].sum() < terms[:-1].sum() / 2 and len(levels) > 2:
        is_identifier = len(levels) > _MOST_LEVELS or terms[:-1].max() == 1
        raise NotScannedError("is an identifier" if is_identifier else _too_alike(len(levels)))
    common = common[pd.factorize(levels[common], sort=True)[0].argsort()]
    labels, to_bin = [label(each) for each in levels[common]], np.full(len(sizes), len(common))
    to_bin[common], to_bin[-1] = np.arange(len(common)), len(common) + has_missing
    if count(to_bin[codes], len(common) + 2)[len(common)] >= FEWEST_UNITS:
        labels.append("(rare levels)")
    elif len(common):
        to_bin[to_bin == len(common)] = np.argmax(terms[common])
        to_bin[to_bin > len(common)] -= 1
    labels += ["missing"] * has_missing
    if len(labels) < 2:
        raise NotScannedError(_too_alike((terms > 0).sum()))
    return Bins(column.name, to_bin.astype(np.int16)[codes], labels, has_missing=has_missing)


def _too_alike(n_values: int) -> str:
    return "never varies" if n_values < 2 else "has too few independent units at its different values"
