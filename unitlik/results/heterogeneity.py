"""`Heterogeneity`: whether the focus is common to the groups, and the effect within each."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from unitlik.checks.groups.baselines import knows_baselines
from unitlik.checks.groups.heterogeneity import HeterogeneityTest
from unitlik.display.text import Summary, aligned
from unitlik.numerics.progress import shows_progress
from unitlik.results.simulated import Simulated
from unitlik.wording import counted, number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LISTED = 60


class Heterogeneity(Simulated):
    """The test of a common focus against one value for each group. Make one with :meth:`Contributions.heterogeneity`.

    Attributes
    ----------
    statistic, df
        Twice the gain in log-likelihood, or Wald's statistic under a robust covariance; and its degrees of freedom.
    pvalue
        From χ² or F, corrected where the groups are small: `reference` says how.
    large_sample_pvalue
        The p-value with no such correction.
    pvalue_error
        The standard error of `pvalue` that comes from simulation, or 0.
    """

    def __init__(self, test: HeterogeneityTest, alpha: float, progress: bool) -> None:
        self._test, self._effects, self._alpha, self._shows_progress = test, test.effects, alpha, progress
        self.statistic, self.df, self.reference = test.statistic, test.df, test.reference
        self.pvalue, self.pvalue_error = test.pvalue, test.pvalue_error
        self.large_sample_pvalue = test.large_sample_pvalue
        self.simulated, self.n_sims, self._failures = test.simulated, test.n_sims, test.failures

    @cached_property
    def _table(self) -> pd.DataFrame:
        return self._effects.table(self._alpha)

    @property
    @shows_progress
    def groups(self) -> pd.DataFrame:
        """A row per group: `n`, and the `estimate`, `lower` and `upper` of the effect within it.

        All three are NaN where it is not estimable, as in a group that has no events or never varies the exposure.
        """
        return self._table.copy()

    @property
    def _pvalue_text(self) -> str:
        """The p-value to the digits that another seed would leave alone."""
        if not self.pvalue_error:
            return f"{self.pvalue:.3g}"
        if 4 * self.pvalue_error > self.pvalue:
            return f"below {10 ** np.ceil(np.log10(self.pvalue + 2 * self.pvalue_error)):.1g}"
        return f"about {self.pvalue:.{1 + (self.pvalue_error < 10 ** np.floor(np.log10(self.pvalue)) / 100)}g}"

    @shows_progress
    def summary(self) -> Summary:
        """Return the test, and each group's estimate and interval."""
        analysis, units, table = self._effects.analysis, self._effects.units, self._table
        focus = analysis.focus.label
        by = self.reference + (f" ({self.n_sims:,} data sets, {self.n_failed:,} failed)" if self.n_sims else "")
        facts = [
            ("Model", analysis.source.description),
            ("Groups", counted(len(units), units.noun)),
            ("The fit's estimate", number(analysis.focus.axis.value(analysis.profile.peak))),
            (self._test.name, f"{number(self.statistic)} on {self.df} df"),
            ("p-value", f"{self._pvalue_text}, by {by}"),
        ]
        notes = [f"Each {units.noun} has its own baseline and its own {focus}. They share the other parameters."]
        if not knows_baselines(analysis.source.likelihood):
            notes = [
                f"Each {units.noun} has its own {focus}, and they share all else, so differences in level can pass "
                'for differences in effect. Call a parameter "intercept" to give each its own.'
            ]
        if self._effects.fits.averaged:
            notes.append(
                "Each group's value is for its own rows and baseline, so groups can differ in it even where they "
                "share every coefficient. To test that, take the coefficient as the focus."
            )
        inestimable, shown = table["estimate"].isna(), table.head(_MOST_LISTED)
        # Ratios span powers of ten, so one number of decimals would round the small ones away.
        shown = shown.map(number) if analysis.focus.axis.is_log else shown.apply(aligned)
        shown.loc[inestimable.to_numpy()[:_MOST_LISTED], "estimate"] = "not estimable"
        if inestimable.any():
            notes.append(
                f"{counted(int(inestimable.sum()), units.noun)} cannot estimate {focus}. The test is of the rest."
            )
        if (table["lower"].isna() & ~inestimable).any():
            notes.append(f"Those with no interval are not in the test: {self._effects.why_no_interval()}.")
        if analysis.inferential is not analysis.profile:
            notes.append(f"All of this is from the profile likelihood, not the {analysis.method} one.")
        caption = f"The effect within each {units.noun}, and its {100 * (1 - self._alpha):g}% interval"
        caption += f" (the first {_MOST_LISTED}; .groups has all)" * (len(table) > _MOST_LISTED)
        counted_pvalue = None if "Bartlett" in self.reference else self.pvalue
        notes += [*self._test.notes, *self._failure_notes(counted_pvalue)]
        return Summary(f"Is {focus} common to the groups?", facts, shown, notes, caption)

    @shows_progress
    def plot(
        self, ax: "Axes | None" = None, *, subgroups: Any = None, sort: Any = None, highlight: Any = None
    ) -> "Axes":
        """Draw the effect within each group, with the test. The arguments are those of ``plot_forest()``."""
        from unitlik.display.frames.forests import Choices, plot_effects

        test = f"Heterogeneity: p {'= ' * (not self.pvalue_error)}{self._pvalue_text}."
        return plot_effects(self._effects, self._table, Choices(self._alpha, highlight, subgroups, sort), [test], ax)
