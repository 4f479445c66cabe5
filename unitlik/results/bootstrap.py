"""`Bootstrap`: how much one unit's curve owes to the other units, which set the path that it is read along."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.dropping import for_workers
from unitlik.checks.replicates import Replicates
from unitlik.checks.selection import unit_names
from unitlik.display.text import Summary
from unitlik.focus.resolve import check_estimable
from unitlik.inference.curve import unit_curves
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.chebyshev import approximate
from unitlik.results.calibration import Simulated
from unitlik.wording import counted, number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NODES = (9, 17, 33)


@quiet
def _resampled_curve(analysis: Analysis, unit: int, t: Array, rng: np.random.Generator) -> Array:
    """Return the unit's curve when it is fitted with a resample of the other units."""
    units = analysis.units
    times = np.insert(np.bincount(rng.integers(len(units) - 1, size=len(units) - 1), minlength=len(units) - 1), unit, 1)
    terms = np.repeat(np.arange(len(units.of_term)), times[units.of_term])
    source = analysis.source
    unit_of_row = units.of_term if source.term_of_row is None else units.of_term[source.term_of_row]
    likelihood = source.likelihood.take(terms)
    focus = analysis.focus.take(np.repeat(np.arange(len(unit_of_row)), times[unit_of_row]))
    check_estimable(focus, likelihood)
    curve = replace(analysis, source=replace(source, likelihood=likelihood), focus=focus).curve
    own = np.flatnonzero(units.of_term[terms] == unit)

    def exact(at: Array) -> Array:
        return curve.terms(at)(own).sum(axis=1)

    if len(t) > 2 * _NODES[-1] and np.isfinite(t).all():
        panel = approximate(exact, t.min(), t.max(), 1e-6, splits=0, sizes=_NODES)[0]
        if panel.resolved:
            return panel(t)
    return exact(t)


class Bootstrap(Simulated):
    """One unit's curve, with the other units resampled. Make one with :meth:`Contributions.bootstrap`.

    Attributes
    ----------
    unit
        Its label.
    """

    def __init__(self, analysis: Analysis, unit: int, n_sims: int, alpha: float, replicates: Replicates) -> None:
        analysis.rule.quantile(alpha)
        self._analysis, self._alpha, self.n_sims, self._failures = analysis, alpha, n_sims, Counter()
        units, t = analysis.units, analysis.positions
        self.unit, self._name = units.labels[[unit]].tolist()[0], unit_names(units.labels[[unit]], units.noun)
        # The curves meet at the estimate, or as near to an infinite one as the grid goes.
        peak = analysis.curve.peak
        t = np.r_[t, peak if np.isfinite(peak) else np.clip(peak, *analysis.span)]
        self._curve = unit_curves(analysis.curve, units, t, np.array([unit]))[:, 0]
        task = partial(_resampled_curve, for_workers(analysis), unit, t)
        curves = np.array(list(replicates.run(task, range(n_sims), "resamples", self._failures)))
        self._curves = (curves - curves[:, -1:] + self._curve[-1])[:, :-1]

    @property
    def curves(self) -> pd.DataFrame:
        """The unit's curve in each resample, as resamples × grid."""
        return pd.DataFrame(self._curves, columns=self.band.index, copy=True)

    @property
    def band(self) -> pd.DataFrame:
        """The unit's own `curve` on the grid, and the `lower` and `upper` percentiles of its resampled ones."""
        lower = np.quantile(self._curves, self._alpha / 2, axis=0, method="lower")
        upper = np.quantile(self._curves, 1 - self._alpha / 2, axis=0, method="higher")
        index = pd.Index(self._analysis.grid, name=self._analysis.focus.label, copy=True)
        return pd.DataFrame({"curve": self._curve[:-1], "lower": lower, "upper": upper}, index)

    def summary(self) -> Summary:
        """Return the band at five values of the focus, and any resamples that failed."""
        analysis, band = self._analysis, self.band
        facts = [
            ("Model", analysis.source.description),
            ("Unit", self._name),
            ("Resampled", f"the other {counted(len(analysis.units) - 1, analysis.units.noun)}, {self.n_sims:,} times"),
            ("Failed", number(self.n_failed)),
        ]
        shown = band.iloc[np.unique(np.linspace(0, len(band) - 1, 5).astype(int))].rename(index=number)
        caption = f"The curve, and where {100 * (1 - self._alpha):g}% of the resampled curves lie"
        return Summary(
            f"Bootstrap of one curve for {analysis.focus.label}", facts, shown, self._failure_notes(), caption
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the unit's curve in its band."""
        from unitlik.display.checks import draw_band

        analysis = self._analysis
        note = f"{100 * (1 - self._alpha):g}% band from {len(self._curves):,} resamples of the other units"
        note += f" ({self.n_failed:,} more failed)" * bool(self.n_failed)
        band, y_label = self.band.sort_index(), f"{analysis.method} log-likelihood"
        log_x = analysis.focus.axis.is_log and band.index[-1] > 8 * band.index[0]
        return draw_band(band, self._name, y_label, note, log_x, ax)
