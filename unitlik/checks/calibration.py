"""How the units' distances compare with those in data for which the model is true: a parametric bootstrap.

The adjusted p-value compares a unit with the furthest out in each replicate (the single-step max-T method of
Westfall and Young 1993). The envelope is as in Atkinson (1985), and the line-up as in Buja et al. (2009).
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.conflict import conflicts
from unitlik.checks.dropping import for_workers, reanalysed, require_refittable
from unitlik.checks.outlying import Outlyingness, distances_in
from unitlik.checks.quick_fit import Estimate, batch_size, quick_fit, quick_fits
from unitlik.checks.replicates import Replicates, monte_carlo_pvalue, tie_level
from unitlik.checks.set_search import ranked
from unitlik.checks.simulation import Simulator
from unitlik.checks.verdict import Standing, standing_of
from unitlik.inference.curve import unit_blocks
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.penalty_unit import data_part
from unitlik.numerics.arrays import Array, quiet

_ENVELOPE_SIMS = (39, 199)
_PANELS = 20
_LINEUP_STREAM = 2**31 + 1
_CURVES_PER_PANEL = 60


class ConflictSimulation:
    """Runs the replicates. `wrap` makes of an analysis what the user's own `statistic` takes."""

    def __init__(
        self,
        analysis: Analysis,
        simulator: Simulator,
        replicates: Replicates,
        n_sims: int,
        statistic: Callable[[Any], float] | None,
        wrap: Callable[[Analysis], Any],
    ) -> None:
        self.analysis, self.simulator, self._replicates = analysis, simulator, replicates
        self.n_sims, self.has_own_statistic = n_sims, statistic is not None
        self.failures: Counter[str] = Counter()
        units = analysis.units
        standing = standing_of(analysis)
        observed, real = standing.measured.distances, analysis.source.likelihood
        if standing.is_conflict:
            observed = conflicts(real, analysis.focus, units, quick_fit(real))
        # Workers need only the way in which the distances were measured.
        standing = standing._replace(measured=Outlyingness(observed[:0], scales=standing.measured.scales))
        own = None if statistic is None else partial(_own_statistic, statistic, wrap)
        self.statistic = float(observed.max()) if own is None else own(analysis)
        portable = for_workers(analysis)
        draw = simulator if own is None else partial(_simulated_analysis, portable, simulator)
        measure = partial(_replicates, portable, simulator, standing, tie_level(observed), own)
        found, reached = [], np.zeros(len(units))
        size = batch_size(simulator.likelihood) if simulator.design and own is None else 1
        for value, highest, bits in replicates.run(draw, range(n_sims), "simulations", self.failures, measure, size):
            found.append((value, highest))
            reached += np.unpackbits(bits, count=len(units))
        self.simulated, maxima = np.array(found).T
        self.pvalue = float(monte_carlo_pvalue(self.simulated, self.statistic))
        self.unit = units.labels[[observed.argmax()]].tolist()[0]
        self.table = pd.DataFrame(
            {
                "distance": observed,
                "conflict": analysis.table["conflict"].to_numpy(),
                "pvalue": (1 + reached) / (1 + len(found)),
                "adjusted_pvalue": monte_carlo_pvalue(maxima, observed),
            },
            index=units.labels,
        )

    @cached_property
    def offsets(self) -> Array:
        """The plotted range, in standard errors from the estimate."""
        curve, positions = self.analysis.curve, self.analysis.positions
        lower, upper = (np.sort(positions[np.isfinite(positions)])[[0, -1]] - curve.anchor) / curve.step
        return np.union1d(np.linspace(lower, upper, 24), np.clip(0, lower, upper))

    def _curves(self, numbers: range) -> tuple[list[Array], int]:
        """Return the outer curves of some replicates, exactly as they would be plotted, and how many failed."""
        failures: Counter[str] = Counter()
        task = partial(_simulated_curves, for_workers(self.analysis), self.simulator, self.offsets)
        return list(self._replicates.run(task, numbers, "curves", failures)), failures.total()

    @cached_property
    def _extremes(self) -> tuple[Array, int]:
        curves, n_failed = self._curves(range(int(np.clip(self.n_sims, *_ENVELOPE_SIMS))))
        return np.array([[np.fmin.reduce(each), np.fmax.reduce(each)] for each in curves]), n_failed

    def envelope(self, alpha: float) -> pd.DataFrame:
        analysis, (extremes, n_failed) = self.analysis, self._extremes
        analysis.reference.quantile(alpha)
        values = analysis.focus.axis.value(analysis.curve.anchor + analysis.curve.step * self.offsets)
        lower = pd.DataFrame(extremes[:, 0]).quantile(alpha / 2).to_numpy()
        upper = pd.DataFrame(extremes[:, 1]).quantile(1 - alpha / 2).to_numpy()
        table = pd.DataFrame({"lower": lower, "upper": upper}, pd.Index(values, name=analysis.focus.label))
        table.attrs.update(n_sims=len(extremes) + n_failed, n_failed=n_failed)
        return table

    @property
    def lineup_position(self) -> int:
        # The data take part, so that one seed does not put the real panel in one place for every data set.
        digits = int(self.table["conflict"].sum() * 1e3)
        return (int(self._replicates.generator(_LINEUP_STREAM).integers(_PANELS)) + digits) % _PANELS

    def lineup(self) -> tuple[list[Array], int]:
        """Return each panel's curves, with the real ones at `lineup_position`, and how many replicates failed."""
        panels: list[Array] = []
        n_failed = tried = 0
        while len(panels) < _PANELS - 1:
            more, failed = self._curves(range(tried, tried + _PANELS - 1))
            panels, n_failed, tried = panels + more, n_failed + failed, tried + _PANELS - 1
        panels = panels[: _PANELS - 1]
        panels.insert(self.lineup_position, _outer_curves(self.analysis, self.offsets))
        return panels, n_failed


def _simulated_analysis(analysis: Analysis, simulator: Simulator, rng: np.random.Generator) -> Analysis:
    require_refittable(analysis)
    return reanalysed(analysis, replace(analysis.source, likelihood=simulator(rng)), analysis.focus, analysis.units)


def _distances(standing: Standing, analysis: Analysis, drawn: Sequence[Likelihood], fits: Sequence[Estimate]) -> Array:
    """Return each data set's distances, by the measure that the verdict on the real one used."""
    focus, units = analysis.focus, analysis.units
    if standing.is_conflict:
        return np.array([conflicts(each, focus, units, fit) for each, fit in zip(drawn, fits, strict=True)])
    return np.array(distances_in(list(map(data_part, drawn)), focus, units, fits, standing.measured.scales))


def _replicates(
    analysis: Analysis,
    simulator: Simulator,
    standing: Standing,
    levels: Array,
    statistic: Callable[[Analysis], float] | None,
    simulated: Sequence[Any],
) -> list[tuple[float, float, Array]]:
    """Return each data set's statistic, its largest distance, and which units reach their real one, as bits.

    The data sets are likelihoods, or whole analyses if there is a `statistic`.
    """
    drawn = [each.source.likelihood for each in simulated] if statistic else simulated
    heights = _distances(standing, analysis, drawn, quick_fits(drawn, simulator.design))
    highest = heights.max(axis=1).tolist()
    values = map(statistic, simulated) if statistic else highest
    return list(zip(values, highest, np.packbits(heights >= levels, axis=1), strict=True))


@quiet
def _outer_curves(analysis: Analysis, offsets: Array) -> Array:
    """Return the curves that reach furthest, (lines, K), at so many standard errors from the estimate."""
    curve = analysis.curve
    kept = np.empty((0, len(offsets)))
    for _, block in unit_blocks(curve, analysis.units, curve.anchor + curve.step * offsets):
        kept = np.r_[kept, np.where(np.isfinite(block), block, np.nan).T]
        filled = np.nan_to_num(kept)
        outermost = np.r_[filled.argmax(axis=0), filled.argmin(axis=0)]
        kept = kept[pd.unique(np.r_[ranked(filled.max(axis=1), _CURVES_PER_PANEL), outermost])]
    return kept


def _simulated_curves(analysis: Analysis, simulator: Simulator, offsets: Array, rng: np.random.Generator) -> Array:
    return _outer_curves(_simulated_analysis(analysis, simulator, rng), offsets)


def _own_statistic(statistic: Callable[[Any], float], wrap: Callable[[Analysis], Any], analysis: Analysis) -> float:
    value = statistic(wrap(analysis))
    if np.ndim(value) or np.isnan(value):
        raise ValueError(f"statistic= must return one number, but it returned {value!r}.")
    return float(value)
