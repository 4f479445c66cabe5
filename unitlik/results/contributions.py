"""`Contributions`: each unit's log-likelihood curve for one focus, and the inference that they add up to."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from unitlik.checks import findings
from unitlik.checks.analysis import Analysis, check_cells, focus_values
from unitlik.checks.unit_notes import about_units, furthest_out
from unitlik.checks.verdict import Verdict, verdict_of
from unitlik.display.text import Summary, aligned
from unitlik.inference.curve import unit_curves
from unitlik.inference.intervals import Interval
from unitlik.inference.penalty_curve import with_penalty
from unitlik.inference.reference import LikelihoodRatioTest
from unitlik.numerics.arrays import Array
from unitlik.numerics.progress import shows_progress
from unitlik.numerics.tolerances import NEGLIGIBLE
from unitlik.results.checking import CheckMethods
from unitlik.results.posterior import PosteriorMethods

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# More values than this are a grid for a picture, and are not each searched for other ridges.
_CLOSELY_SEARCHED = 20


class Contributions(PosteriorMethods, CheckMethods):
    """The units' curves for one focus. It never changes, and what it returns is yours to change.

    Make one with ``results.contributions(focus)`` or :func:`unitlik.contributions`.
    """

    _analysis: Analysis

    def __init__(self, analysis: Analysis) -> None:
        analysis.curve  # noqa: B018 - a search that fails should do so in the call that asked for it
        vars(self)["_analysis"] = analysis

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A Contributions cannot be changed. Call contributions() again for another.")

    @property
    def focus(self) -> str:
        """The name of the quantity of interest."""
        return self._analysis.focus.label

    @property
    def method(self) -> str:
        """How the other parameters were removed."""
        return self._analysis.method_name

    @property
    def variance_ratio(self) -> float:
        """What every curve is divided by: a robust or quasi fit's variance of the focus over the model's, else 1."""
        return self._analysis.variance_ratio

    @property
    def estimate(self) -> float:
        """Where the pooled curve peaks: ±inf under separation."""
        return self._analysis.estimate

    @property
    def grid(self) -> Array:
        """The default values of the focus."""
        return self._analysis.grid.copy()

    @shows_progress
    def at(self, values: Any, units: Any = None) -> pd.DataFrame:
        """Return the units' curves at any values of the focus, as units × values. Each is 0 at the estimate.

        Parameters
        ----------
        values
            A number or a list of them. Every curve is -inf at a value that the focus cannot take.
        units
            A label or a list of labels, for those units alone.
        """
        values = focus_values(values, "values")
        positions = self._analysis.to_positions(values)
        if len(positions) <= _CLOSELY_SEARCHED:
            self._analysis.curve.search_closely(positions)
        return self._curves(values, positions, units)

    def _curves(self, values: Array, positions: Array, wanted: Any = None) -> pd.DataFrame:
        curve, units = with_penalty(self._analysis.curve, self._analysis.units)
        chosen = None if wanted is None else units.find(wanted)
        labels = units.labels.copy() if chosen is None else units.labels[chosen]
        check_cells(len(labels), len(values))
        curves = unit_curves(curve, units, positions, chosen)
        return pd.DataFrame(curves.T, labels, pd.Index(values, name=self.focus, copy=True), copy=False)

    @property
    @shows_progress
    def curves(self) -> pd.DataFrame:
        """``at(grid)``, built each time it is asked for."""
        return self._curves(self._analysis.grid, self._analysis.positions)

    @property
    @shows_progress
    def pooled(self) -> pd.Series:
        """The sum of the units' curves on the grid."""
        values = self._analysis.curve.pooled(self._analysis.positions)
        return pd.Series(values, pd.Index(self.grid, name=self.focus), name="pooled")

    @property
    @shows_progress
    def path(self) -> pd.DataFrame:
        """The other parameters at each value on the grid."""
        analysis = self._analysis
        names = analysis.source.likelihood.names
        path = pd.DataFrame(analysis.curve.path(analysis.positions), pd.Index(self.grid, name=self.focus), names)
        own = analysis.focus.parameter
        is_focus = (
            own is not None and not (np.abs(path.iloc[:, own] - self.grid) > NEGLIGIBLE * np.abs(self.grid).max()).any()
        )
        return path.drop(columns=names[own]) if own is not None and is_focus else path

    @shows_progress
    def to_frame(self) -> pd.DataFrame:
        """Return the curves in long form, with the columns ``unit``, ``value`` and ``loglik``."""
        curves = self.curves
        return pd.DataFrame(
            {
                "unit": curves.index.to_flat_index().repeat(curves.shape[1]),
                "value": np.tile(curves.columns, len(curves)),
                "loglik": curves.to_numpy().ravel(),
            }
        )

    @property
    @shows_progress
    def units(self) -> pd.DataFrame:
        """A row per unit: n, pull, information, peak, lower, upper, conflict and shift."""
        return self._analysis.full_table.copy()

    @property
    @shows_progress
    def verdict(self) -> Verdict:
        """Whether any unit stands out beyond chance (`pvalue`, `units`), and whether one changes the conclusion."""
        return verdict_of(self._analysis)

    @shows_progress
    def support(self, drop: float = 2) -> Interval:
        """Return the values at which the pooled curve, as drawn, is within `drop` of its peak."""
        if not 0 < drop < np.inf:
            raise ValueError(f"drop must be a positive number of log-likelihood units, such as 2, not {drop!r}.")
        return self._analysis.interval(self._analysis.curve, float(drop))

    @shows_progress
    def conf_int(self, alpha: float = 0.05, *, rule: str | None = None) -> Interval:
        """Return the likelihood-ratio confidence set: the values that :meth:`test` does not reject.

        By default it allows for variances that were estimated from few rows, groups or clusters.
        ``rule="chi2"`` gives the plain χ² interval, as R's ``confint`` does.
        """
        return self._analysis.conf_int(alpha, rule)

    @shows_progress
    def test(self, value: float, *, rule: str | None = None) -> LikelihoodRatioTest:
        """Test that the focus equals `value`, by the rule of :meth:`conf_int`. It has ``statistic`` and ``pvalue``."""
        analysis, values = self._analysis, focus_values(value, "value")
        if len(values) != 1:
            raise ValueError("test() takes one value of the focus. Call it once for each.")
        return analysis.named_reference(rule).test(analysis.tested.drop_to_test(analysis.to_positions(values)[0]))

    @shows_progress
    def summary(self, alpha: float = 0.05, top: int = 5) -> Summary:
        """Return the verdict, the estimate and interval, the `top` units furthest out, and whatever limits trust."""
        analysis = self._analysis
        if not (isinstance(top, int | np.integer) and top > 0):
            raise ValueError(f"top must be a number of units, such as 5, not {top!r}.")
        table, caption = furthest_out(analysis, alpha, top)
        return Summary(
            title=f"Contributions to {self.focus}",
            lead=str(verdict_of(analysis, alpha)),
            facts=findings.facts(analysis, alpha),
            table=table.apply(aligned),
            notes=[*about_units(analysis, alpha), *findings.cautions(analysis, alpha)],
            caption=caption,
        )

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    @shows_progress
    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        anchor: float | None = None,
        highlight: Any = None,
        hue: Any = None,
        rows: bool = False,
        alpha: float = 0.05,
        legend: bool = True,
    ) -> "Axes":
        """Draw the units' curves and the dashed pooled curve that they add up to.

        Each of m units stands at 2/m at the estimate, so the pooled curve peaks at 2 and crosses 0 at the
        ends of its 2-unit support. The band is :meth:`conf_int`.

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.
        anchor
            A value of the focus, such as a null, at which to pin every curve to 0.
        highlight
            The label or labels of the units to colour and name. The default is those that :attr:`verdict` names.
        hue
            A column, or a value for each row or unit, to colour the curves by.
        rows
            Whether to show each group's rows beneath it.
        """
        # Imported here so that `import unitlik` loads no plotting library.
        from unitlik.display.curves import draw_curves
        from unitlik.display.frames.curves import curve_picture

        picture = curve_picture(self._analysis, alpha=alpha, anchor=anchor, highlight=highlight, hue=hue, rows=rows)
        return draw_curves(picture, ax, legend)

    @shows_progress
    def plot_forest(
        self,
        ax: "Axes | None" = None,
        *,
        kind: str | None = None,
        highlight: Any = None,
        alpha: float = 0.05,
        subgroups: Any = None,
        sort: Any = None,
    ) -> "Axes":
        """Draw the effect within each group or study, with its counts and interval, above the pooled estimate.

        Parameters
        ----------
        kind
            "effect", or "pull" for each unit's pull on the pooled estimate. By default studies, and up to 60
            groups, get effects. A group that cannot tell is marked "not estimable".
        highlight
            The label or labels to colour.
        subgroups
            A column, or a value for each row or unit. Each subgroup gets a heading and a fit of its own.
        sort
            "estimate", "precision", "weight", "label", or a column.
        """
        from unitlik.display.frames.forests import Choices, plot_forest

        return plot_forest(self._analysis, kind, Choices(alpha, highlight, subgroups, sort), ax)

    @shows_progress
    def plot_path(self, ax: "Axes | None" = None, *, parameters: Any = None, alpha: float = 0.05) -> "Axes":
        """Draw how the other parameters, or the named `parameters`, move with the focus.

        One parameter is drawn in its own units, and several in standard errors from their estimates.
        """
        from unitlik.display.frames.curves import plot_path

        return plot_path(self._analysis, parameters, alpha, ax)

    def __repr__(self) -> str:
        units = self._analysis.units
        return f"<Contributions of {len(units):,} units to {self.focus} ({self.method}): estimate {self.estimate:.6g}>"
