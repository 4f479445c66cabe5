"""`Bootstrap`: how much one unit's curve owes to the other units, which set the path that it is read along."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.bootstrap import ResampledCurves
from unitlik.checks.selection import unit_names
from unitlik.display.text import Summary
from unitlik.results.simulated import Simulated
from unitlik.wording import counted, number

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Bootstrap(Simulated):
    """One unit's curve, with the other units resampled. Make one with :meth:`Contributions.bootstrap`.

    Attributes
    ----------
    unit
        Its label.
    """

    def __init__(self, analysis: Analysis, unit: int, alpha: float, curves: ResampledCurves) -> None:
        self._analysis, self._alpha, labels = analysis, alpha, analysis.units.labels[[unit]]
        self._curve, self._curves, self._failures = curves
        self.n_sims = len(self._curves) + self.n_failed
        self.unit, self._name = labels.tolist()[0], unit_names(labels, analysis.units.noun)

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
        return pd.DataFrame({"curve": self._curve, "lower": lower, "upper": upper}, index)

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
