"""`Calibration`: how the real curves compare with those of data for which the model is true."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.calibration import ConflictSimulation
from unitlik.checks.selection import unit_names
from unitlik.checks.set_search import ranked
from unitlik.display.text import Summary
from unitlik.numerics.progress import shows_progress
from unitlik.results.simulated import Simulated
from unitlik.wording import counted, number

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Calibration(Simulated):
    """The answer to "could it be chance?". Make one with :meth:`Contributions.calibrate`.

    Attributes
    ----------
    pvalue
        The share of simulated data sets in which some unit is as far out as `unit` is in the real one.
    unit
        The label of the unit furthest out, by the measure of :attr:`Contributions.verdict`.
    statistic, simulated
        Its distance, and the largest distance in each simulated data set. With `statistic=`, these and
        `pvalue` are of your own statistic.
    units
        A row per unit: its `distance` and `conflict`, its own `pvalue`, and the `adjusted_pvalue` that allows for
        all the others.
    """

    def __init__(self, simulation: ConflictSimulation, wrap: Callable[[Analysis], Any], progress: bool) -> None:
        self._shows_progress = progress
        self._simulation, self._analysis, self._table, self._wrap = (
            simulation,
            simulation.analysis,
            simulation.table,
            wrap,
        )
        self.pvalue, self.unit = simulation.pvalue, simulation.unit
        self.statistic, self.simulated = simulation.statistic, simulation.simulated
        self.n_sims, self._failures = simulation.n_sims, simulation.failures

    @property
    def units(self) -> pd.DataFrame:
        return self._table.copy()

    def summary(self) -> Summary:
        """Return the p-value, the units furthest out, and any replicates that failed."""
        analysis, units = self._analysis, self._analysis.units
        simulator, own = self._simulation.simulator, self._simulation.has_own_statistic
        top = ranked(self._table["distance"].to_numpy(), 5)
        name = unit_names(units.labels[top[:1]], units.noun)
        subject = "Your statistic" if own else "Largest distance"
        error = np.sqrt(self.pvalue * (1 - self.pvalue) / len(self.simulated))
        facts = [
            ("Model", analysis.source.description),
            ("Simulated", f"{counted(self.n_sims, 'data set')} from {simulator.description}"),
            ("Failed", number(self.n_failed)),
            (subject, number(self.statistic) + ("" if own else f", in {name}")),
            ("p-value", f"{self.pvalue:.3g} (simulation error {error:.1g})"),
        ]
        notes = [
            f"pvalue suits a {units.noun} named before the data were seen. adjusted_pvalue allows for there "
            f"being {counted(len(units), units.noun)} to pick from."
        ]
        if simulator.own is None and (analysis.source.robust or analysis.source.clusters is not None):
            notes.append(
                "The data were simulated with the model's own variance and independence, which the fit's robust "
                "covariance doubts. A small p-value may reflect only that: pass simulate= to allow for it."
            )
        notes += self._failure_notes(self.pvalue)
        title = f"Calibration of the contributions to {analysis.focus.label}"
        return Summary(title, facts, self._table.iloc[top], notes, "The units furthest out")

    @shows_progress
    def envelope(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the `lower` and `upper` heights between which all the units' curves usually lie.

        At each value of the focus, the highest curve of a simulated data set is above `upper` with chance
        `alpha / 2`, and likewise the lowest. Curves are 0 at the estimate, as in ``at()``. The envelope is
        made on first use, from the full curves of up to 199 replicates.
        """
        return self._simulation.envelope(alpha)

    @shows_progress
    def plot(self, ax: "Axes | None" = None, *, alpha: float = 0.05, **options: Any) -> "Axes":
        """Draw the contribution plot over the :meth:`envelope`. Other keywords are those of its ``plot()``."""
        from unitlik.display.checks import add_envelope

        if options.get("anchor") is not None:
            raise ValueError("The envelope is of curves that meet at the estimate, so leave anchor= out.")
        analysis, envelope = self._analysis, self.envelope(alpha)
        if options.get("highlight") is None and options.get("hue") is None:
            # These simulations take the verdict's place, since they may be of another model.
            options["highlight"] = (
                self._table.nsmallest(6, "adjusted_pvalue").query("adjusted_pvalue <= @alpha").index[::-1].tolist()
            )
        ax = self._wrap(analysis.on_grid(analysis.grid)).plot(ax, alpha=alpha, **options)
        n_sims, n_failed = envelope.attrs["n_sims"], envelope.attrs["n_failed"]
        note = f"Gold: {100 * (1 - alpha):g}% envelope of all the curves, from {n_sims - n_failed} simulations"
        note += f" ({n_failed} more failed)" * bool(n_failed)
        note += f". Furthest out: p = {self._table['adjusted_pvalue'].min():.2g}."
        add_envelope(ax, envelope + 2 / len(analysis.units), note)
        return ax

    @property
    def lineup_position(self) -> int:
        """The number, from 1 to 20, of the panel of :meth:`lineup` that shows the real data."""
        return self._simulation.lineup_position + 1

    @shows_progress
    def lineup(self, reveal: bool = False) -> "Figure":
        """Draw the real units' curves among those of 19 simulated data sets.

        Someone who has not seen the data picks the real panel by chance 1 time in 20. It is number
        `lineup_position`, which `reveal` marks.
        """
        from unitlik.display.checks import draw_lineup

        panels, n_failed = self._simulation.lineup()
        title = "Which panel is the real data?" + f" ({counted(n_failed, 'simulation')} failed)" * bool(n_failed)
        real = self.lineup_position - 1 if reveal else None
        return draw_lineup(self._simulation.offsets, panels, self._analysis.focus.label, title, real)
