"""`Heterogeneity`: whether the focus is common to the groups, and the effect within each."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.groups import likelihood_ratio as tests
from unitlik.checks.groups.bartlett import effective_sample, matters, rough_excess
from unitlik.checks.groups.baselines import knows_baselines
from unitlik.checks.groups.effects import GroupEffects
from unitlik.checks.replicates import Replicates, monte_carlo_pvalue
from unitlik.checks.simulation import make_simulator
from unitlik.display.text import Summary, aligned
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import HasBartlettTerms, traits_of
from unitlik.likelihood.source import Source
from unitlik.likelihood.units import Units
from unitlik.results.calibration import Simulated
from unitlik.wording import counted, number, plural

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# χ² stands while the rough excess, which errs on the high side, is within so many standard deviations.
_MOST_ROUGH_EXCESS = 0.1
# A simulated correction goes through these numbers of replicates until the p-value is this sure.
_STAGES = (49, 99, 199, 399)
_COUNTED_SIMS = 999
_SHUFFLES = 199
_MOST_ERROR = 0.008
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
        self._analysis, self._units, self._alpha, self._notes = analysis, units, alpha, list[str]()
        self._effects = GroupEffects(analysis, units)
        self._fits = fits = self._effects.fits
        self.df = len(fits.profiles) - 1
        if self.df < 1 or (not fits.averaged and fits.split.basis.shape[1] == fits.common.basis.shape[1]):
            raise ValueError(
                f"Fewer than two of the {plural(units.noun)} can estimate {analysis.focus.label} for themselves, so "
                "there is nothing to compare. Choose groups within which it can be estimated."
            )
        self.n_sims, self._failures, self.simulated, self.pvalue_error = 0, Counter(), np.empty(0), 0.0
        self._name = "Likelihood ratio"
        if self._effects.is_robust and simulate is None:
            self._test_robustly(n_sims)
            return
        self.statistic = tests.likelihood_ratio(fits)
        self._scale, self._denominator = (1.0, np.inf) if self._effects.is_robust else self._effects.scale_and_df
        if self._scale != 1:
            self._notes.append(f"The statistic is divided by the scale, {number(self._scale)}.")
        self.pvalue = self.large_sample_pvalue = self._tail(1.0)
        denominator = self._denominator
        self.reference = f"chi-squared({self.df})" if denominator == np.inf else f"F({self.df}, {denominator:.4g})"
        if n_sims or (n_sims is None and simulate is not None):
            self._simulate(n_sims or _COUNTED_SIMS, simulate, replicates)
        elif n_sims is None:
            self._correct(replicates)

    def _tail(self, bartlett: float) -> float:
        fits, statistic = self._fits, self.statistic / bartlett
        if self._effects.has_variances:
            statistic = fits.residual_df * np.expm1(statistic / fits.split.counts.sum())
        return tests.tail(statistic / self._scale, self.df, self._denominator)

    def _test_robustly(self, n_sims: int | None) -> None:
        effects, name = self._effects, self._analysis.source.robust or "cluster"
        if n_sims:
            raise ValueError(
                f"Data drawn from the model lack what the fit's {name} covariance allows for. "
                "Leave n_sims out, or pass your own generator as simulate=."
            )
        if not effects.can_remake:
            raise ValueError(
                f"heterogeneity() cannot allow for the {name} covariance: it takes HC0 to HC3, or one set of "
                "clusters. Fit with one of those, or add the interaction to the formula and use the fit's wald_test."
            )
        robust = effects.at_estimates if self._fits.averaged else effects.at_common
        self.statistic, self.df, denominator, self.pvalue = robust.equality_test()
        if np.isnan(self.pvalue):
            cause = effects.why_no_interval() if not self.df else f"too few independent units for {self.df + 1} groups"
            raise ValueError(
                f"The groups cannot be compared under the fit's {name} covariance: {cause}. Use groups that each "
                "hold several clusters or rows. If rows are independent within a group, fit with cov_type='HC3'."
            )
        self.large_sample_pvalue = tests.tail(self.statistic, self.df, np.inf)
        self._name, self.reference = "Robust Wald statistic", f"Hotelling's F({self.df}, {denominator:.4g})"

    def _correct(self, replicates: Replicates) -> None:
        """Divide the statistic by its mean over its df, where the groups are small (Bartlett 1937)."""
        fits, spread = self._fits, np.sqrt(2 * self.df)
        if isinstance(fits.split, HasBartlettTerms):
            if matters(excess := self._effects.excess.sum(), self.df):
                self._apply(1 + excess / self.df)
        elif self._effects.has_variances:
            return
        elif fits.split.structure.dispersions and not np.isin(fits.layout.pivot, fits.common.structure.dispersions):
            self._allow_for_variances()
        elif not rough_excess(fits) < _MOST_ROUGH_EXCESS * spread:
            try:
                make_simulator(self._analysis, None, replicates, use_prior=False)
            except ValueError:
                self._simulate(_SHUFFLES, None, replicates)
            else:
                self._simulate_mean(replicates)

    def _allow_for_variances(self) -> None:
        observations, residual_df = effective_sample(self._fits, self.df)
        if residual_df < np.inf:
            self.pvalue = tests.tail(residual_df * np.expm1(self.statistic / observations), self.df, residual_df)
            self.reference = f"F({self.df}, {residual_df:.4g})"

    def _apply(self, bartlett: float) -> None:
        self.pvalue = self._tail(bartlett)
        self.reference += f" with Bartlett's factor {bartlett:.2f}"

    def _simulate_mean(self, replicates: Replicates) -> None:
        """Take Bartlett's factor from simulated data (Rocke 1989), which needs far fewer than a tail does."""
        fits, found = self._fits, list[tuple[float, float]]()
        # A term that maximises parameters of its own is no true likelihood, so its control would be biased.
        profiled = traits_of(fits.common).profiled_terms
        added = fits.split.basis[:, :0] if profiled else tests.added_directions(fits)
        added = added if added.size else 0 * fits.split.basis[:, :1]
        task = partial(tests.statistic_and_control, fits.common, fits.common_mode.theta, fits.layout, fits.codes, added)
        for total in _STAGES:
            found += replicates.run(task, range(self.n_sims, total), "simulations", self._failures)
            (self.simulated, controls), self.n_sims = np.transpose(found), total
            mean, error = tests.controlled_mean(self.simulated, controls)
            # Sparse data lower the mean but not the tail, so the statistic is never scaled up.
            bartlett = max(mean / self.df, 1.0)
            factors = np.maximum((mean + np.array([-error, 0, error])) / self.df, 1)
            low, self.pvalue, high = map(self._tail, factors)
            self.pvalue_error = (high - low) / 2
            if self.pvalue_error < _MOST_ERROR:
                break
        self.reference += f" with Bartlett's factor {bartlett:.2f}, simulated"

    def _simulate(self, n_sims: int, simulate: Any, replicates: Replicates) -> None:
        fits, observed = self._fits, self.statistic
        task, self.reference, scale = self._task(simulate, replicates)
        if not fits.averaged:
            observed = tests.quick_statistic(fits.common, fits.layout, fits.codes)
        self.simulated = np.array(list(replicates.run(task, range(n_sims), "simulations", self._failures)))
        self.n_sims, self.pvalue = n_sims, float(monte_carlo_pvalue(self.simulated, observed / scale))
        self.pvalue_error = float(np.sqrt(self.pvalue * (1 - self.pvalue) / len(self.simulated)))

    def _task(self, simulate: Any, replicates: Replicates) -> tuple[Callable[..., float], str, float]:
        """Return a replicate, its description, and the part of the variance that its data lack."""
        fits = self._fits
        try:
            simulator = make_simulator(self._analysis, simulate, replicates, use_prior=False)
        except ValueError as error:
            if len(fits.codes) < 2 * len(self._units):
                raise ValueError(f"The groups are too small for χ² (n_sims=0 uses it all the same). {error}") from error
            return partial(tests.permuted_statistic, fits.common, fits.layout, fits.codes), "shuffling the groups", 1.0
        draw: tests.Draw = partial(fits.common.simulate, fits.common_mode.theta)
        if simulator.own is not None:
            draw = partial(_with_baselines, fits.with_baselines, simulator)
        task = partial(tests.simulated_statistic, draw, fits.layout, fits.codes)
        return task, f"simulation from {simulator.description}", self._scale if simulator.own is None else 1.0

    @cached_property
    def _table(self) -> pd.DataFrame:
        return self._effects.table(self._alpha)

    @property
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

    def summary(self) -> Summary:
        """Return the test, and each group's estimate and interval."""
        analysis, units, table, focus = self._analysis, self._units, self._table, self._analysis.focus.label
        by = self.reference + (f" ({self.n_sims:,} data sets, {self.n_failed:,} failed)" if self.n_sims else "")
        facts = [
            ("Model", analysis.source.description),
            ("Groups", counted(len(units), units.noun)),
            ("The fit's estimate", number(analysis.focus.axis.value(analysis.profile.peak))),
            (self._name, f"{number(self.statistic)} on {self.df} df"),
            ("p-value", f"{self._pvalue_text}, by {by}"),
        ]
        notes = [f"Each {units.noun} has its own baseline and its own {focus}. They share the other parameters."]
        if not knows_baselines(analysis.source.likelihood):
            notes = [
                f"Each {units.noun} has its own {focus}, and they share all else, so differences in level can pass "
                'for differences in effect. Call a parameter "intercept" to give each its own.'
            ]
        if self._fits.averaged:
            notes.append(
                "Each group's value is for its own rows and baseline, so groups can differ in it even where they "
                "share every coefficient. To test that, take the coefficient as the focus."
            )
        silent, shown = table["estimate"].isna(), table.head(_MOST_LISTED)
        # Ratios span powers of ten, so one number of decimals would round the small ones away.
        shown = shown.map(number) if analysis.focus.axis.is_log else shown.apply(aligned)
        shown.loc[silent.to_numpy()[:_MOST_LISTED], "estimate"] = "not estimable"
        if silent.any():
            notes.append(f"{counted(int(silent.sum()), units.noun)} cannot estimate {focus}. The test is of the rest.")
        if (table["lower"].isna() & ~silent).any():
            notes.append(f"Those with no interval are not in the test: {self._effects.why_no_interval()}.")
        if analysis.inferential is not analysis.profile:
            notes.append(f"All of this is from the profile likelihood, not the {analysis.method} one.")
        caption = f"The effect within each {units.noun}, and its {100 * (1 - self._alpha):g}% interval"
        caption += f" (the first {_MOST_LISTED}; .groups has all)" * (len(table) > _MOST_LISTED)
        counted_pvalue = None if "Bartlett" in self.reference else self.pvalue
        notes += [*self._notes, *self._failure_notes(counted_pvalue)]
        return Summary(f"Is {focus} common to the groups?", facts, shown, notes, caption)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the effect within each group above the fit's own estimate, as a forest plot."""
        from unitlik.display.frames.forests import plot_effects

        test = f" Heterogeneity: p {'= ' * (not self.pvalue_error)}{self._pvalue_text}."
        return plot_effects(self._effects, self._table, self._alpha, np.empty(0, int), test, ax)


def _with_baselines(rebuild: Callable[[Likelihood], Likelihood], draw: tests.Draw, rng: Any) -> Likelihood:
    return rebuild(draw(rng))


def _refuse_shared_subjects(source: Source, units: Units) -> None:
    if not traits_of(source.likelihood).shared_subjects:
        return
    if pd.Series(units.of_term).groupby(source.clusters).nunique().max() > 1:
        raise ValueError(
            "These groups share subjects, and the product of the fits does not say how a subject's outcomes go "
            "together. To compare the fits, leave the parameter out of common= and take the difference as the "
            "focus, as in 'left.x - right.x'."
        )
