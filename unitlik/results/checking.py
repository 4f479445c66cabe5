"""The methods of a `Contributions` that ask whether an odd curve matters, and whether it could be chance."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from unitlik.checks import influence
from unitlik.checks.analysis import Analysis
from unitlik.checks.bootstrap import resampled_curves
from unitlik.checks.calibration import ConflictSimulation
from unitlik.checks.dropping import (
    dropped_analysis,
    find_units,
    require_estimate,
    require_model,
    require_refittable,
)
from unitlik.checks.groups.heterogeneity import HeterogeneityTest
from unitlik.checks.penalty_notes import without_penalty
from unitlik.checks.replicates import Replicates, Runner, require_count
from unitlik.checks.scan.findings import ScanFindings
from unitlik.checks.selection import unit_names
from unitlik.checks.simulation import make_simulator
from unitlik.likelihood.units import make_units
from unitlik.numerics.progress import shows_progress
from unitlik.results.arguments import By
from unitlik.results.bootstrap import Bootstrap
from unitlik.results.calibration import Calibration
from unitlik.results.heterogeneity import Heterogeneity
from unitlik.results.scan import Scan
from unitlik.wording import interval_text, number

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_HIGHLIGHTED = 12


class CheckMethods:
    _analysis: Analysis

    def _like(self, analysis: Analysis) -> Any:
        return type(self)(analysis)  # type: ignore[call-arg]

    def _refittable(self) -> Analysis:
        require_refittable(self._analysis)
        return self._analysis

    @shows_progress
    def drop(self, units: Any, refit: bool = True) -> Self:
        """Return the contributions without some units.

        The result is that of a fresh fit to the other units, so their curves move. A group's own
        parameters leave with it, and degrees of freedom, a robust covariance and a quasi-likelihood's
        scale are all made again.

        Parameters
        ----------
        units
            A label, a list of labels, or a mask with one flag for each row of ``.units``.
        refit
            False only subtracts the curves, and leaves the others on the path that all the data found.

        Examples
        --------
        >>> import statsmodels.api as sm, statsmodels.formula.api as smf
        >>> crime = sm.datasets.statecrime.load_pandas().data
        >>> c = smf.ols("murder ~ poverty + urban", crime).fit().contributions("poverty")
        >>> round(c.estimate, 3), round(c.drop("District of Columbia").estimate, 3)
        (0.731, 0.54)
        """
        analysis = self._analysis
        return self._like(dropped_analysis(analysis, find_units(analysis, units), refit))

    @shows_progress
    def plot_drop(
        self, units: Any, refit: bool = True, *, ax: "Sequence[Axes] | None" = None, **options: Any
    ) -> "Figure":
        """Draw the contributions before and after :meth:`drop`, side by side on one scale.

        `ax` is a pair of axes. Other keywords are those of :meth:`plot`.
        """
        from unitlik.display.checks import link_panels, other_colours, two_panels

        before = self._analysis
        dropped = find_units(before, units)
        if not len(dropped):
            raise ValueError("units is empty, so there is no after. Name the units to drop.")
        after = dropped_analysis(before, dropped, refit)
        grid = before.shared_grid([*before.span, *after.span], options.get("anchor"))
        labels = before.units.labels[dropped]
        named = {"highlight": labels.tolist()} if before.units.labels.isin(labels).sum() <= _MOST_HIGHLIGHTED else {}
        panels = two_panels(ax)
        self._like(before.on_grid(grid)).plot(panels[0], **(options | named))
        with nullcontext() if "hue" in options else other_colours(len(dropped)):
            self._like(after.on_grid(grid)).plot(panels[1], **options)
        heads = "All units", f"{'Without' if refit else 'Subtracting'} {unit_names(labels, before.units.noun)}"
        titles = [
            f"{head}\n{number(each.estimate)} {interval_text(each.pieces(options.get('alpha', 0.05)))}"
            for head, each in zip(heads, (before, after), strict=True)
        ]
        link_panels(panels[0], panels[1], titles)
        return panels[0].figure  # type: ignore[return-value]

    @shows_progress
    def leave_one_out(
        self,
        units: Any = None,
        *,
        alpha: float = 0.05,
        intervals: bool | None = None,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> pd.DataFrame:
        """Return the exact `estimate`, its `shift`, and the interval's `lower` and `upper` without each unit.

        Each row is what :meth:`drop` gives. Linear models need no refit, so they take time in proportion to
        the number of rows. Other models are refitted once for each unit. A unit whose refit fails has NaN, and
        the reason in a column `note`.

        Parameters
        ----------
        units
            Labels or a mask, to leave out only those in turn.
        intervals
            Whether to give `lower` and `upper`. By default they are left out only where a linear model would need
            over 500 refits for them alone: with a robust covariance, or a focus that is not linear.
        n_jobs, progress
            As for :meth:`calibrate`.
        """
        analysis = self._refittable()
        chosen = np.arange(len(analysis.units)) if units is None else find_units(analysis, units)
        return influence.leave_one_out(analysis, chosen, alpha, intervals, Runner(n_jobs))

    @shows_progress
    def fragility(
        self, null: float | None = None, *, alpha: float = 0.05, max_dropped: int | None = None, progress: bool = True
    ) -> pd.DataFrame:
        """Return the smallest sets found whose removal overturns the conclusion, each confirmed by a refit.

        The row ``"sign"`` takes the estimate across `null`. The row ``"significance"`` makes a significant
        result lose its significance, or one that is not gain it. The columns are `n_dropped`, `units`, then
        `estimate`, `lower` and `upper` without those units, and a `note`. Where no set was found, the note
        says so and the numbers are NaN. A smaller set than the one found may exist.

        Parameters
        ----------
        null
            The value of no effect: by default 0, or 1 for a ratio such as ``"exp(x)"``.
        max_dropped
            The largest set to consider. The default is half of the units.
        progress
            Whether a search of over two seconds shows a count of its refits.

        Examples
        --------
        >>> import statsmodels.api as sm, statsmodels.formula.api as smf
        >>> crime = sm.datasets.statecrime.load_pandas().data
        >>> c = smf.ols("murder ~ poverty + urban", crime).fit().contributions("urban")
        >>> c.fragility().loc["significance", "n_dropped"].item()
        6
        """
        return influence.fragility(self._refittable(), null, alpha, max_dropped)

    @shows_progress
    def most_influential(self, size: int, *, alpha: float = 0.05, progress: bool = True) -> pd.DataFrame:
        """Return the sets of `size` units found to move the estimate furthest ``"down"`` and ``"up"``.

        The larger move comes first. The columns are `n_dropped`, `units`, and from a refit without them
        `estimate`, `shift`, `lower` and `upper`. The search finds units that mask each other.
        `progress` is as for :meth:`fragility`.

        Examples
        --------
        >>> import statsmodels.formula.api as smf
        >>> data = pd.DataFrame({"x": [*range(1, 11), 17, 17, 17], "y": [*range(1, 11), 25, 25, 25]})
        >>> best = smf.ols("y ~ x", data).fit().contributions("x").most_influential(3).iloc[0]
        >>> best["units"], round(float(best["shift"]), 3)
        ([10, 11, 12], -0.548)
        """
        return influence.most_influential(self._refittable(), size, alpha)

    @shows_progress
    def heterogeneity(
        self,
        by: By | None = None,
        *,
        alpha: float = 0.05,
        n_sims: int | None = None,
        rng: Any = 0,
        simulate: Any = None,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> Heterogeneity:
        """Test whether the focus is common to the groups, against one value for each.

        The result has `statistic`, `df`, `pvalue`, the table `groups` of effects within the groups, ``summary()``
        and ``plot()``. Each group gets its own baseline, whether or not the formula has one.

        Parameters
        ----------
        by
            The groups, in any form that ``contributions()`` takes. The default is the present units.
        n_sims
            By default χ² or F is corrected where the groups are small. 0 leaves the correction out, and any other
            number takes the p-value from so many simulated data sets: 999, if only `simulate` is given.
        rng, simulate, n_jobs, progress
            As for :meth:`calibrate`. Data are simulated from the fit with a common focus.
        """
        analysis = self._analysis
        require_model(analysis)
        units = analysis.units if by is None else make_units(analysis.source, by)
        n_sims = None if n_sims is None else require_count(n_sims, "n_sims", 0)
        analysis.reference.quantile(alpha)
        replicates = Replicates(rng, Runner(n_jobs))
        test = HeterogeneityTest(without_penalty(analysis), units, n_sims, simulate, replicates)
        if analysis.is_penalised:
            test.notes.append("The groups are compared without the penalty, which differs between the two models.")
        return Heterogeneity(test, alpha, progress)

    @shows_progress
    def scan(self, columns: Any = None, *, alpha: float = 0.05) -> Scan:
        """Ask whether the focus differs along any column of the data, in the model or not.

        The result has `table`, the columns `found`, a plain `text`, ``summary()`` and ``plot()``. Where the focus is
        common to all rows, the chance of any finding is at most `alpha`. Predicting the outcome is no finding.

        Parameters
        ----------
        columns
            Names, or values as a DataFrame or a dict. The default is all but the response and identifiers.
        """
        self._analysis.reference.quantile(alpha)
        return Scan(ScanFindings(self._analysis, columns), alpha)

    @shows_progress
    def plot_along(self, column: Any, ax: "Axes | None" = None, *, alpha: float = 0.05) -> "Axes":
        """Draw the focus as the rows in each range or level of a column would have it, with a band for chance.

        `column` is a name, or a value for each row. If the focus is common, the chance that any point leaves the
        band is about `alpha`.
        """
        from unitlik.display.frames.scan import plot_along

        self._analysis.reference.quantile(alpha)
        return plot_along(self._analysis, column, alpha, ax)

    @shows_progress
    def calibrate(
        self,
        n_sims: int = 999,
        rng: Any = 0,
        *,
        simulate: Any = None,
        statistic: Callable[[Any], float] | None = None,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> Calibration:
        """Ask whether the most conflicting unit could be chance, by simulating new data and refitting.

        The result has `pvalue`, the table `units`, `n_failed`, ``envelope()``, ``plot()`` and ``lineup()``.

        Parameters
        ----------
        n_sims
            How many data sets to simulate.
        rng
            A seed or a ``numpy.random.Generator``; None for fresh randomness. One seed gives one answer on
            any number of workers.
        simulate
            By default data come from the fitted model, or from the prior predictive when there is a prior;
            ``"fitted"`` insists on the former. Or a function of ``rng``, or of ``params, rng``, that returns the
            model fitted to new data. For least squares and GLMs it may return just the new responses.
        statistic
            A function of a `Contributions` to calibrate in place of the highest conflict, such as
            ``lambda c: c.test(0).statistic``. Large values count as extreme.
        n_jobs
            The number of joblib workers. By default an enclosing ``joblib.parallel_config`` decides.
        progress
            Whether a run of over two seconds shows a progress bar.

        Examples
        --------
        >>> import statsmodels.api as sm, statsmodels.formula.api as smf
        >>> crime = sm.datasets.statecrime.load_pandas().data
        >>> c = smf.ols("murder ~ poverty + urban", crime).fit().contributions("poverty")
        >>> calibration = c.calibrate(n_sims=199, rng=1)
        >>> calibration.unit, calibration.pvalue
        ('District of Columbia', 0.005)
        """
        analysis, replicates = self._analysis, Replicates(rng, Runner(n_jobs))
        require_model(analysis)
        require_estimate(analysis)
        n_sims = require_count(n_sims, "n_sims")
        simulator = make_simulator(analysis, simulate, replicates, use_prior=True)
        return Calibration(
            ConflictSimulation(analysis, simulator, replicates, n_sims, statistic, type(self)), type(self), progress
        )

    @shows_progress
    def bootstrap(
        self,
        unit: Any,
        n_sims: int = 200,
        rng: Any = 0,
        *,
        alpha: float = 0.05,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> Bootstrap:
        """Show how much one unit's curve depends on the other units, through the path that they share.

        The unit is kept, and the others are resampled with replacement `n_sims` times. The result has the
        table `band`, the resampled `curves`, `n_failed` and ``plot()``. The other arguments are as for
        :meth:`calibrate`.
        """
        analysis = self._refittable()
        require_estimate(analysis)
        found = find_units(analysis, unit)
        if len(found) != 1:
            raise ValueError(f"bootstrap() takes one unit, but {unit!r} names {len(found)}. Give a label of .units.")
        if len(analysis.units) < 3:
            raise ValueError("bootstrap() needs at least two other units to resample. Use smaller groups.")
        replicates = Replicates(rng, Runner(n_jobs))
        unit, n_sims = int(found[0]), require_count(n_sims, "n_sims")
        analysis.reference.quantile(alpha)
        return Bootstrap(analysis, unit, alpha, resampled_curves(analysis, unit, n_sims, replicates))
