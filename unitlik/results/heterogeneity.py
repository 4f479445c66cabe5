"""`Heterogeneity`: whether the focus is common to the groups, and what each would make of it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from unitlik.checks.heterogeneity import Comparison, permuted_statistic, quick_statistic, simulated_statistic
from unitlik.checks.reduced import refreshed
from unitlik.checks.replicates import Replicates, monte_carlo_pvalue
from unitlik.display.text import Summary, aligned, counted, label, number
from unitlik.likelihood.product import JointLikelihood
from unitlik.likelihood.source import Source
from unitlik.likelihood.units import Units, constant_within
from unitlik.marginal.claims import quasi_scale
from unitlik.marginal.intervals import Interval, level_set
from unitlik.marginal.profile import Profile
from unitlik.marginal.rule import profile_rule
from unitlik.results.analysis import Analysis
from unitlik.results.calibration import Simulated
from unitlik.results.simulation import make_simulator

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Left to itself, the test goes through these numbers of replicates until enough of them beat the data.
_STAGES = (49, 99, 199, 499, 999)
_ENOUGH_AS_LARGE = 20
_MOST_LISTED = 30


class Heterogeneity(Simulated):
    """The test of a common focus against one value for each group. Make one with :meth:`Contributions.heterogeneity`.

    Attributes
    ----------
    statistic, df
        Twice the gain in log-likelihood, and the number of parameters that it took.
    pvalue
        From χ², from F where a dispersion is estimated, or from simulation: `reference` says which.
    large_sample_pvalue
        The p-value from χ² or F, whether or not it can be trusted.
    """

    def __init__(
        self,
        analysis: Analysis,
        units: Units,
        alpha: float,
        n_sims: int | None,
        simulate: Any,
        replicates: Replicates,
    ) -> None:
        analysis.rule.quantile(alpha)
        _refuse_shared_subjects(analysis.source, units)
        self._analysis, self._units, self._alpha, self._notes = analysis, units, alpha, []
        self._comparison = comparison = Comparison(analysis.profile, units, analysis.source.term_of_row)
        self.statistic, self.df = comparison.statistic, comparison.df
        self._ratio, self._denominator = self._variance()
        denominator = self._denominator
        self.pvalue = self.large_sample_pvalue = comparison.large_sample_pvalue(self._ratio, denominator)
        self.reference = f"chi-squared({self.df})" if denominator == np.inf else f"F({self.df}, {denominator:g})"
        self.n_sims, self._failures, self.simulated = 0, Counter(), np.empty(0)
        if n_sims is None and (simulate is not None or comparison.too_small):
            self._simulate(_STAGES, simulate, replicates)
        elif n_sims:
            self._simulate((n_sims,), simulate, replicates)
        elif comparison.too_small:
            self._notes.append(f"The groups are too small for {self.reference}. Leave n_sims=0 out to simulate.")

    def _variance(self) -> tuple[float, float]:
        """Return the factor by which the variance exceeds the model's, and the denominator's degrees of freedom."""
        analysis, comparison = self._analysis, self._comparison
        source, df = analysis.source, comparison.residual_df
        plain = replace(source, robust=None, sandwich=None, clusters=None, own_rule=None)
        own = next((each for each in comparison.groups if each is not None), None)
        self._source = replace(plain, likelihood=comparison.split)
        if source.robust is None and source.clusters is None and source.own_rule is None:
            # Differences between the groups must not count towards the scale that they are judged by.
            if own is not None:
                self._source = refreshed(self._source, plain, own, lambda: 1.0)
            scale = source.quasi_scale if own is None else quasi_scale(self._source, own)
            if scale != 1:
                self._notes.append(f"The statistic is divided by the scale, {number(scale)}.")
            if self._source.quasi_scale != source.quasi_scale:
                df = comparison.split.counts.sum() - comparison.split.basis.shape[1]
            return scale, df
        if _within_clusters(source, self._units):
            self._notes.append(
                "Each group lies within a cluster, so differences between groups are the very thing that the "
                "clustered covariance allows for. This test and these intervals take the rows as independent."
            )
            return source.quasi_scale, df
        if analysis.rule.ratio != 1:
            self._notes.append(
                "The statistic and the intervals allow for the fit's own covariance by its average effect, "
                f"a variance {analysis.rule.ratio:.3g} times the model's."
            )
        return analysis.rule.ratio, min(df, analysis.rule.df)

    def _simulate(self, stages: tuple[int, ...], simulate: Any, replicates: Replicates) -> None:
        task, self.reference, ratio = self._task(simulate, replicates)
        comparison, observed = self._comparison, self.statistic
        if not comparison.averaged:
            observed = quick_statistic(self._analysis.source.likelihood, comparison.layout, self._units.of_term)
        for total in stages:
            found = replicates.run(task, range(self.n_sims, total), "simulations", self._failures)
            self.simulated, self.n_sims = np.r_[self.simulated, list(found)], total
            self.pvalue = float(monte_carlo_pvalue(self.simulated, observed / ratio))
            if self.pvalue * (total + 1) > _ENOUGH_AS_LARGE:
                break

    def _task(self, simulate: Any, replicates: Replicates) -> tuple[Callable[..., float], str, float]:
        """Return a replicate, its description, and the part of the variance that its data lack."""
        analysis, layout, codes = self._analysis, self._comparison.layout, self._units.of_term
        try:
            simulator = make_simulator(analysis, simulate, replicates, use_prior=False)
        except ValueError as error:
            if len(codes) < 2 * len(self._units):
                raise ValueError(f"The groups are too small for χ² (n_sims=0 uses it all the same). {error}") from error
            task = partial(permuted_statistic, analysis.source.likelihood, layout, codes)
            return task, "shuffling the groups", 1.0
        task = partial(simulated_statistic, simulator, layout, codes)
        return task, f"simulation from {simulator.description}", self._ratio if simulator.own is None else 1.0

    def _interval(self, profile: Profile) -> Interval:
        analysis = self._analysis
        rule = analysis.rule if analysis.source.own_rule else profile_rule(self._source, profile)
        rule = replace(rule, ratio=self._ratio, df=min(rule.df, self._denominator))
        return Interval.on_axis(level_set(profile, rule.drop(self._alpha)), profile.focus.axis)

    @cached_property
    def _table(self) -> pd.DataFrame:
        found = np.full((len(self._units), 3), np.nan)
        for row, profile in zip(found, self._comparison.groups, strict=True):
            if profile is not None:
                estimate = np.nan if profile.is_flat else profile.focus.axis.value(profile.peak)
                row[:] = estimate, *self._interval(profile)
        table = pd.DataFrame(found, self._units.labels, ["estimate", "lower", "upper"])
        table.insert(0, "n", self._units.sizes)
        return table

    @property
    def groups(self) -> pd.DataFrame:
        """A row per group: `n`, and its own `estimate`, `lower` and `upper` with the other parameters shared.

        The estimate is NaN for a group that cannot tell.
        """
        return self._table.copy()

    @property
    def _pooled_name(self) -> str:
        return "overall" if self._comparison.averaged else "common"

    def summary(self) -> Summary:
        """Return the test, and each group's estimate and interval."""
        analysis, units, table = self._analysis, self._units, self._table
        by = self.reference + (f", {self.n_sims:,} times with {self.n_failed:,} failed" if self.n_sims else "")
        facts = [
            ("Model", analysis.source.description),
            ("Groups", counted(len(units), units.noun)),
            (f"{self._pooled_name.capitalize()} estimate", number(analysis.focus.axis.value(analysis.profile.peak))),
            ("Likelihood ratio", f"{number(self.statistic)} on {self.df} df"),
            ("p-value", f"{self.pvalue:.3g}, by {by}"),
        ]
        notes = [f"Each group has its own {analysis.focus.label}. The other parameters stay as the model has them."]
        if self._comparison.averaged:
            notes.append(
                "Each group's value is the average over its own rows, so groups can differ in it even where they "
                "share every coefficient. To test that, take the coefficient as the focus."
            )
        if silent := int(table["estimate"].isna().sum()):
            notes.append(f"{counted(silent, units.noun)} cannot estimate {analysis.focus.label}.")
        if self._comparison.layout.no_tau:
            notes.append(
                "The model already lets the studies differ at random, and this asks whether they differ by more. "
                'To test whether they differ at all, fit with effects="common".'
            )
        if analysis.inferential is not analysis.profile:
            notes.append(f"All of this is from the profile likelihood, not the {analysis.method} one.")
        caption = f"Each group's estimate and {100 * (1 - self._alpha):g}% interval"
        caption += f" (the first {_MOST_LISTED}; .groups has all)" * (len(table) > _MOST_LISTED)
        notes += [*self._notes, *self._failure_notes(self.pvalue)]
        title = f"Is {analysis.focus.label} common to the groups?"
        return Summary(title, facts, table.head(_MOST_LISTED).apply(aligned), notes, caption)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each group's estimate and interval above the common one, as a forest plot."""
        from unitlik.display.forest import draw_forest
        from unitlik.display.style import shortened

        analysis, table, axis = self._analysis, self._table, self._analysis.focus.axis
        marks = axis.position(table[["estimate", "lower", "upper"]].to_numpy().ravel())
        marks = np.r_[marks[np.isfinite(marks)], analysis.span]
        # One very wide interval must not squeeze all the others.
        quartiles = np.percentile(marks, [25, 75])
        marks = np.clip(marks, *(quartiles + 3 * np.ptp(quartiles) * np.array([-1, 1])))
        marks = np.r_[marks, analysis.span]
        limits = axis.value(np.array([marks.min(), marks.max()]) + 0.04 * np.ptp(marks) * np.array([-1, 1]))
        lines = table.reset_index(drop=True).assign(
            text=[shortened(label(each)) for each in table.index],
            peak=table["estimate"].to_numpy(),
            information=table["n"].to_numpy(float),
            level=table["estimate"].isna().to_numpy(),
            named=False,
        )
        note = f"Own estimates and {100 * (1 - self._alpha):g}% intervals. Heterogeneity: p = {self.pvalue:.2g}."
        pieces, log_x = analysis.pieces(self._alpha), axis.is_log and limits[1] > 8 * limits[0]
        return draw_forest(
            lines, analysis.estimate, pieces, self._pooled_name, analysis.focus.label, tuple(limits), log_x, note, ax
        )


def _within_clusters(source: Source, units: Units) -> bool:
    clusters = source.clusters if source.sandwich is None else source.sandwich.clusters
    return clusters is not None and constant_within(pd.factorize(clusters)[0], units.of_term, len(units)) is not None


def _refuse_shared_subjects(source: Source, units: Units) -> None:
    if not (isinstance(source.likelihood, JointLikelihood) and source.likelihood.dependent):
        return
    if pd.Series(units.of_term).groupby(source.clusters).nunique().max() > 1:
        raise ValueError(
            "These groups share subjects, and the product of the fits does not say how a subject's outcomes go "
            "together. To compare the fits, leave the parameter out of common= and take the difference as the "
            "focus, as in 'left.x - right.x'."
        )
