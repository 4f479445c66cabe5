"""`Calibration`: how the real curves compare with those of data for which the model is true."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.conflict import conflicts
from unitlik.checks.dropping import for_workers, on_grid, reanalysed, require_refittable
from unitlik.checks.replicates import Replicates, failure_note, monte_carlo_pvalue, tie_level
from unitlik.checks.selection import unit_names
from unitlik.checks.set_search import ranked
from unitlik.checks.simulation import Simulator
from unitlik.display.text import Summary
from unitlik.inference.curve import unit_blocks
from unitlik.numerics.arrays import Array, quiet
from unitlik.wording import counted, number

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ENVELOPE_SIMS = (39, 199)
_PANELS = 20
_LINEUP_STREAM = 2**31 + 1
_CURVES_PER_PANEL = 60


class Simulated:
    """What results from replicates have in common. Its `summary()` is also how it prints."""

    n_sims: int
    """The number of replicates that were run."""
    _failures: Counter[str]

    @property
    def n_failed(self) -> int:
        """The number of replicates that failed, and are left out."""
        return self._failures.total()

    @property
    def failures(self) -> dict[str, int]:
        """Why replicates failed, and how many for each reason."""
        return dict(self._failures)

    def _failure_notes(self, pvalue: float | None = None) -> list[str]:
        if not self._failures:
            return []
        notes = [failure_note(self._failures, self.n_sims)]
        if pvalue is not None:
            reached = pvalue * (1 + self.n_sims - self.n_failed)
            least, most = reached / (1 + self.n_sims), (reached + self.n_failed) / (1 + self.n_sims)
            notes.append(f"Whatever those would have given, the p-value is between {least:.3g} and {most:.3g}.")
        return notes

    def summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()


def _simulated_analysis(analysis: Analysis, simulator: Simulator, rng: np.random.Generator) -> Analysis:
    require_refittable(analysis)
    return reanalysed(analysis, replace(analysis.source, likelihood=simulator(rng)), analysis.focus, analysis.units)


def _replicate(
    analysis: Analysis,
    simulator: Simulator,
    levels: Array,
    statistic: Callable[[Analysis], float] | None,
    rng: np.random.Generator,
) -> tuple[float, float, Array]:
    """Return one data set's statistic, its highest conflict, and which units reach their real conflict, as bits."""
    new = None if statistic is None else _simulated_analysis(analysis, simulator, rng)
    likelihood = simulator(rng) if new is None else new.source.likelihood
    heights = conflicts(likelihood, analysis.focus, analysis.units, simulator.design)
    highest = float(heights.max())
    return highest if statistic is None or new is None else statistic(new), highest, np.packbits(heights >= levels)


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


class Calibration(Simulated):
    """The answer to "could it be chance?". Make one with :meth:`Contributions.calibrate`.

    Attributes
    ----------
    pvalue
        The share of simulated data sets in which some unit conflicts as much as `unit` does in the real one.
    unit
        The label of the unit in most conflict.
    statistic, simulated
        Its conflict, and the highest conflict in each simulated data set. With `statistic=`, these and
        `pvalue` are of your own statistic.
    units
        A row per unit: its `conflict`, its own `pvalue`, and the `adjusted_pvalue` that allows for all the others.
    """

    def __init__(
        self,
        analysis: Analysis,
        simulator: Simulator,
        replicates: Replicates,
        n_sims: int,
        statistic: Callable[[Any], float] | None,
        wrap: Callable[[Analysis], Any],
    ) -> None:
        self._analysis, self._simulator, self._replicates, self._wrap = analysis, simulator, replicates, wrap
        self.n_sims, self._failures, self._own_statistic = n_sims, Counter(), statistic is not None
        units = analysis.units
        observed = conflicts(analysis.source.likelihood, analysis.focus, units)
        own = None if statistic is None else partial(_own_statistic, statistic, wrap)
        self.statistic = float(observed.max()) if own is None else own(analysis)
        task = partial(_replicate, for_workers(analysis), simulator, tie_level(observed), own)
        found, reached = [], np.zeros(len(units))
        for value, highest, bits in replicates.run(task, range(n_sims), "simulations", self._failures):
            found.append((value, highest))
            reached += np.unpackbits(bits, count=len(units))
        self.simulated, maxima = np.array(found).T
        self.pvalue = float(monte_carlo_pvalue(self.simulated, self.statistic))
        self.unit = units.labels[[observed.argmax()]].tolist()[0]
        self._table = pd.DataFrame(
            {
                "conflict": observed,
                "pvalue": (1 + reached) / (1 + len(found)),
                "adjusted_pvalue": monte_carlo_pvalue(maxima, observed),
            },
            index=units.labels,
        )

    @property
    def units(self) -> pd.DataFrame:
        return self._table.copy()

    def summary(self) -> Summary:
        """Return the p-value, the units in most conflict, and any replicates that failed."""
        analysis, units = self._analysis, self._analysis.units
        top = ranked(self._table["conflict"].to_numpy(), 5)
        name = unit_names(units.labels[top[:1]], units.noun)
        subject = "Your statistic" if self._own_statistic else "Most conflict"
        error = np.sqrt(self.pvalue * (1 - self.pvalue) / len(self.simulated))
        facts = [
            ("Model", analysis.source.description),
            ("Simulated", f"{counted(self.n_sims, 'data set')} from {self._simulator.description}"),
            ("Failed", number(self.n_failed)),
            (subject, number(self.statistic) + ("" if self._own_statistic else f", in {name}")),
            ("p-value", f"{self.pvalue:.3g} (simulation error {error:.1g})"),
        ]
        notes = [
            f"pvalue suits a {units.noun} named before the data were seen. adjusted_pvalue allows for there "
            f"being {counted(len(units), units.noun)} to pick from."
        ]
        if self._simulator.own is None and (analysis.source.robust or analysis.source.clusters is not None):
            notes.append(
                "The data were simulated with the model's own variance and independence, which the fit's robust "
                "covariance doubts. A small p-value may reflect only that: pass simulate= to allow for it."
            )
        notes += self._failure_notes(self.pvalue)
        title = f"Calibration of the contributions to {analysis.focus.label}"
        return Summary(title, facts, self._table.iloc[top], notes, "The units in most conflict")

    @cached_property
    def _offsets(self) -> Array:
        """The plotted range, in standard errors from the estimate."""
        curve, positions = self._analysis.curve, self._analysis.positions
        lower, upper = (np.sort(positions[np.isfinite(positions)])[[0, -1]] - curve.anchor) / curve.step
        return np.union1d(np.linspace(lower, upper, 24), np.clip(0, lower, upper))

    def _curves(self, numbers: range) -> tuple[list[Array], int]:
        """Return the outer curves of some replicates, exactly as they would be plotted, and how many failed."""
        failures: Counter[str] = Counter()
        task = partial(_simulated_curves, for_workers(self._analysis), self._simulator, self._offsets)
        return list(self._replicates.run(task, numbers, "curves", failures)), failures.total()

    @cached_property
    def _extremes(self) -> tuple[Array, int]:
        curves, n_failed = self._curves(range(int(np.clip(self.n_sims, *_ENVELOPE_SIMS))))
        return np.array([[np.fmin.reduce(each), np.fmax.reduce(each)] for each in curves]), n_failed

    def envelope(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the `lower` and `upper` heights between which all the units' curves usually lie.

        At each value of the focus, the highest curve of a simulated data set is above `upper` with chance
        `alpha / 2`, and likewise the lowest. Curves are 0 at the estimate, as in ``at()``. The envelope is
        made on first use, from the full curves of up to 199 replicates.
        """
        analysis, (extremes, n_failed) = self._analysis, self._extremes
        analysis.rule.quantile(alpha)
        values = analysis.focus.axis.value(analysis.curve.anchor + analysis.curve.step * self._offsets)
        lower = pd.DataFrame(extremes[:, 0]).quantile(alpha / 2).to_numpy()
        upper = pd.DataFrame(extremes[:, 1]).quantile(1 - alpha / 2).to_numpy()
        table = pd.DataFrame({"lower": lower, "upper": upper}, pd.Index(values, name=analysis.focus.label))
        table.attrs.update(n_sims=len(extremes) + n_failed, n_failed=n_failed)
        return table

    def plot(self, ax: "Axes | None" = None, *, alpha: float = 0.05, **options: Any) -> "Axes":
        """Draw the contribution plot over the :meth:`envelope`. Other keywords are those of its ``plot()``."""
        from unitlik.display.checks import add_envelope

        if options.get("anchor") is not None:
            raise ValueError("The envelope is of curves that meet at the estimate, so leave anchor= out.")
        analysis, envelope = self._analysis, self.envelope(alpha)
        ax = self._wrap(on_grid(analysis, analysis.grid)).plot(ax, alpha=alpha, **options)
        n_sims, n_failed = envelope.attrs["n_sims"], envelope.attrs["n_failed"]
        note = f"Gold: {100 * (1 - alpha):g}% envelope of all the curves, from {n_sims - n_failed} simulations"
        note += f" ({n_failed} more failed)" * bool(n_failed)
        note += f". Most conflict: p = {self._table['adjusted_pvalue'].min():.2g}."
        add_envelope(ax, envelope + 2 / len(analysis.units), note)
        return ax

    @property
    def lineup_position(self) -> int:
        """The number, from 1 to 20, of the panel of :meth:`lineup` that shows the real data."""
        # The data take part, so that one seed does not put the real panel in one place for every data set.
        digits = int(self._table["conflict"].sum() * 1e3)
        return (int(self._replicates.generator(_LINEUP_STREAM).integers(_PANELS)) + digits) % _PANELS + 1

    def lineup(self, reveal: bool = False) -> "Figure":
        """Draw the real units' curves among those of 19 simulated data sets.

        Someone who has not seen the data picks the real panel by chance 1 time in 20. It is number
        `lineup_position`, which `reveal` marks.
        """
        from unitlik.display.checks import draw_lineup

        panels: list[Array] = []
        n_failed = tried = 0
        while len(panels) < _PANELS - 1:
            more, failed = self._curves(range(tried, tried + _PANELS - 1))
            panels, n_failed, tried = panels + more, n_failed + failed, tried + _PANELS - 1
        panels = panels[: _PANELS - 1]
        panels.insert(self.lineup_position - 1, _outer_curves(self._analysis, self._offsets))
        title = "Which panel is the real data?" + f" ({counted(n_failed, 'simulation')} failed)" * bool(n_failed)
        real = self.lineup_position - 1 if reveal else None
        return draw_lineup(self._offsets, panels, self._analysis.focus.label, title, real)


def _own_statistic(statistic: Callable[[Any], float], wrap: Callable[[Analysis], Any], analysis: Analysis) -> float:
    value = statistic(wrap(analysis))
    if np.ndim(value) or np.isnan(value):
        raise ValueError(f"statistic= must return one number, but it returned {value!r}.")
    return float(value)
