"""The pictures of a scan: the evidence for each column, and the focus along one."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import special

from unitlik.checks.analysis import Analysis
from unitlik.checks.plain_words import estimate_name
from unitlik.checks.scan.findings import BestSplit, ScanFindings
from unitlik.display.scan import AlongPicture, draw_along, draw_evidence
from unitlik.display.style import shortened
from unitlik.numerics.arrays import Array, quiet
from unitlik.wording import label, plural, pvalue_text

_MOST_COLUMNS = 25
# Few ranges keep the band narrow, until the data are so large that it is narrow anyway.
_FEW_RANGES, _MANY_RANGES, _LARGE_SAMPLE = 6, 10, 10_000


def plot_scan(table: pd.DataFrame, subject: str, alpha: float, ax: Axes | None) -> Axes:
    if table.empty:
        raise ValueError("No column could be scanned, so there is nothing to draw. summary() says why.")
    shown = table.head(_MOST_COLUMNS)
    lines = pd.DataFrame(
        {
            "text": [shortened(label(name)) for name in shown.index],
            "pvalue": shown["adjusted_pvalue"].to_numpy(),
            "found": shown["adjusted_pvalue"].to_numpy() < alpha,
            "where": [shortened(where, 50) for where in shown["where"]],
        }
    )
    note = f"Does the {subject} differ along any column?"
    note += f" The {len(shown)} strongest of {len(table):,}." * (len(shown) < len(table))
    return draw_evidence(lines, alpha, note, ax)


@quiet
def plot_along(analysis: Analysis, column: Any, alpha: float, ax: Axes | None) -> Axes:
    findings = ScanFindings(analysis, column)
    if column is None or len(findings.tests) + len(findings.skipped) != 1:
        raise ValueError("plot_along() takes one column: its name, or a value for each row. scan() takes many.")
    for name, reason in findings.skipped.items():
        raise ValueError(f"There is no picture along {name!r}: it {reason}. Choose a column from scan().table.")
    (test,), focus = findings.tests, analysis.focus
    split = findings.split(test, is_found := test.pvalue < alpha)
    bins, centre, sets = split.bins, split.test.sums.centre, _sets(split)
    positions, (steps, errors) = split.positions(sets), split.test.departures(sets)
    reach = -special.ndtri((1 - (1 - alpha) ** (1 / max(np.isfinite(positions).sum(), 1))) / 2) * errors
    # Where events are few, an estimate goes further than its score's step. The band stretches with it on that side.
    stretch = np.where(np.abs(steps) > errors, np.fmax((positions - centre) / steps, 1), 1)
    below, above = (reach * np.where(sign * steps > 0, stretch, 1) for sign in (-1, 1))
    sides = split.estimates
    on_side = sets @ split.sides.T > 0
    points = pd.DataFrame(
        {
            "text": [shortened(bins.labels[np.argmax(each)], 24) for each in sets],
            "value": split.values(positions),
            "lower": split.values(np.where(np.isnan(positions), np.nan, centre - below)),
            "upper": split.values(np.where(np.isnan(positions), np.nan, centre + above)),
            "side": np.where(is_found & (on_side.sum(axis=1) == 1), sides[on_side.argmax(axis=1)], np.nan),
        }
    )
    noun, n_ranges = "event" if bins.name in findings.time else analysis.source.unit_noun, 0
    if bins.values is not None and not bins.has_levels:
        members = [bins.values[each[bins.codes] > 0] for each in sets[: len(sets) - bins.has_missing]]
        lows, middles, highs = np.array([np.nanpercentile(each, [0, 50, 100]) for each in members]).T
        # A few far values would squeeze all the rest.
        first, last = max(lows[0], 2 * middles[0] - middles[1]), min(highs[-1], 2 * middles[-1] - middles[-2])
        edges, n_ranges = np.r_[first, (highs[:-1] + lows[1:]) / 2, last], len(members)
        ends = {"left": edges[:-1], "x": middles, "right": edges[1:]}
        points = points.join(pd.DataFrame({name: bins.as_shown(each) for name, each in ends.items()}))
    adjusted = abs(centre - analysis.profile.peak) > 0.5 * analysis.profile.step
    picture = AlongPicture(
        points,
        n_ranges,
        float(split.values(centre)),
        f"all {plural(noun)}" + f", allowing for {shortened(label(bins.name), 20)}" * bool(adjusted),
        f"{plural(noun)} {'in each range' if n_ranges else 'at each value'}",
        f"{100 * (1 - alpha):g}% band for chance",
        label(bins.name),
        estimate_name(analysis),
        focus.axis.is_log,
        f"{'The estimate differs' if is_found else 'No clear difference'} with {label(bins.name)} "
        f"({pvalue_text(test.pvalue)} for this column alone).",
    )
    return draw_along(picture, ax)


def _sets(split: BestSplit) -> Array:
    """Return the bins to draw as one point each, (S, K). Many ranges are joined, but never across the cut."""
    bins, places = split.bins, np.arange(len(split.bins))
    width = -(-bins.n_ordered // (_MANY_RANGES if split.test.sums.sizes.sum() > _LARGE_SAMPLE else _FEW_RANGES))
    if bins.has_levels or bins.values is None:
        return np.eye(len(bins))
    cut = int(split.sides[1].argmax())
    joined = np.where(places < bins.n_ordered, (places - cut) // width, len(bins))
    return (np.unique(joined)[:, None] == joined).astype(float)
