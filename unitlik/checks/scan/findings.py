"""The tests along many columns, adjusted for their number, and a closer look at any one."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.dropping import require_model
from unitlik.checks.scan.bins import Bins, NotScannedError, make_bins
from unitlik.checks.scan.column_model import ColumnModel
from unitlik.checks.scan.column_test import ColumnTest
from unitlik.checks.scan.columns import ScannedColumns
from unitlik.checks.scan.scores import Scores
from unitlik.checks.scan.sums import term_pulls
from unitlik.numerics.arrays import Array, quiet

_MOST_CELLS = 30_000_000


class ScanFindings:
    """`tests` are in order of strength, and `skipped` says why each other column has none."""

    def __init__(self, analysis: Analysis, columns: Any) -> None:
        require_model(analysis)
        source = analysis.source
        if source.imputations:
            raise ValueError("scan() and plot_along() cannot serve pooled imputations. Scan each imputation's own fit.")
        if source.robust is not None and source.sandwich is None and source.clusters is None:
            raise ValueError(
                f"The scan cannot tell which rows the {source.robust} covariance takes to be independent. "
                "Scan one fit by itself, and give it any robust covariance by cov_type=."
            )
        chosen = ScannedColumns(source, columns)
        self.analysis, self.scores = analysis, Scores(analysis)
        tests, self.skipped, self.time = [], dict[Hashable, str](), chosen.time
        for name in chosen:
            try:
                scores = self._scores_along(name)
                if scores is self.scores:
                    bins = make_bins(chosen.per_term(name), scores, chosen.asked_for)
                else:
                    bins = make_bins(pd.Series(scores.times, name=name), scores, asked_for=True)
                tests.append(ColumnTest(ColumnModel(scores, bins)))
            except NotScannedError as error:
                self.skipped[name] = str(error)
        self.tests = sorted(tests, key=lambda test: (test.pvalue, -test.statistic))
        self.adjusted = _holm_sidak(np.array([test.pvalue for test in self.tests]))

    def _scores_along(self, name: Hashable) -> Scores:
        return self._by_event if name in self.time else self.scores

    @cached_property
    def _by_event(self) -> Scores:
        n_rows, size = self.scores.n_observations, self.scores.size
        if n_rows * size**2 > _MOST_CELLS:
            raise NotScannedError(f"would take too much memory with {size} coefficients and so many events")
        return Scores(self.analysis, by_event=True)

    def split(self, test: ColumnTest, is_found: bool) -> "BestSplit":
        return BestSplit(self._scores_along(test.bins.name), test, is_found)


class BestSplit:
    """The two sides of a column that differ most, and the focus within these or any other sets of bins.

    For a finding, the cut is moved from the edge of a bin to where the cumulative sum of the scores peaks.
    """

    @quiet
    def __init__(self, scores: Scores, test: ColumnTest, is_found: bool) -> None:
        self._scores, self.test, self.sides = scores, test, test.sides
        self._model = ColumnModel(scores, test.bins)
        if is_found and test.cut is not None and test.bins.values is not None and not self._model.is_bend:
            moved = test.bins.with_cut(test.cut, _peak(test.bins, test.cut, *term_pulls(self._model)))
            if len(moved) == len(test.bins):
                self._model = ColumnModel(scores, moved)
                self.test = ColumnTest(self._model)
        self.bins = self.test.bins

    @cached_property
    def words(self) -> tuple[str, str]:
        return self.bins.describe(self.sides[0]), self.bins.describe(self.sides[1])

    @cached_property
    def estimates(self) -> Array:
        return self.values(self.positions(self.sides))

    def positions(self, sets: Array) -> Array:
        """Return the focus in some disjoint sets of bins, (S, K), with NaN where a set has no information."""
        sums, informative = self.test.sums, self.test.informative(sets * 1.0)
        by_bin = self._model.fitted(np.vstack([sets, 1 - sets.sum(axis=0)]))
        if self._scores.is_averaged:  # centre the bins on the overall average, which their own baselines would shift
            by_bin += sums.centre - sums.shares @ by_bin
        return np.where(informative, by_bin[sets.argmax(axis=1)], np.nan)

    @quiet
    def values(self, positions: Any) -> Array:
        """Return values of the focus. A Newton step may pass the limits of its range."""
        analysis, focus = self._scores.analysis, self._scores.analysis.focus
        limits = focus.limits
        if focus.parameter is not None:
            points = np.tile(analysis.profile.peak_theta, (2, 1))
            points[:, focus.parameter] = [each[focus.parameter] for each in analysis.source.likelihood.bounds]
            ends = focus.position(points)
            limits = (ends.min(), ends.max()) if ends.min() < analysis.profile.peak < ends.max() else limits
        return focus.axis.value(np.clip(positions, *limits))


def _peak(bins: Bins, cut: int, pulls: Array, informations: Array) -> float:
    """Return the value, in the two bins beside a cut, up to which the standardised sum of the scores is largest."""
    assert bins.values is not None
    recorded, near = bins.codes < bins.n_ordered, np.isin(bins.codes, [cut, cut + 1])
    values, places = np.unique(bins.values[near & ~np.isnan(bins.values)], return_inverse=True)
    sums, held, counts = (
        each[bins.codes < cut].sum() + np.bincount(places, each[near & ~np.isnan(bins.values)]).cumsum()
        for each in (pulls, informations, np.ones(len(pulls)))
    )
    share = held / informations[recorded].sum()
    sizes = np.abs(sums - share * pulls[recorded].sum()) / np.sqrt(share * (1 - share))
    # Each of the two bins keeps a tenth of their rows.
    within = (counts - (bins.codes < cut).sum()) / len(places)
    allowed = (np.abs(within - 0.5) <= 0.4) | (
        values == bins.values[(bins.codes == cut) & ~np.isnan(bins.values)].max()
    )
    return float(values[np.argmax(np.where(allowed, np.nan_to_num(sizes), -1))])


@quiet
def _holm_sidak(pvalues: Array) -> Array:
    """Adjust sorted p-values. By Šidák's (1967) inequality this holds its level however the columns are related."""
    return np.maximum.accumulate(-np.expm1(np.arange(len(pvalues), 0, -1) * np.log1p(-pvalues)))
