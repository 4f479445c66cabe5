"""The test that the groups share one value of the focus, and the choice of its reference distribution.

The statistic is the likelihood ratio, or Wald's under a robust covariance. A model with a free dispersion takes F.
Otherwise small groups take Bartlett's (1937) correction, in closed form where the model has one and else simulated.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.groups import likelihood_ratio as tests
from unitlik.checks.groups.bartlett import effective_sample, matters, rough_excess
from unitlik.checks.groups.effects import GroupEffects
from unitlik.checks.groups.permutation import GroupScores
from unitlik.checks.quick_fit import batch_size
from unitlik.checks.replicates import Replicates, monte_carlo_pvalue
from unitlik.checks.simulation import make_simulator
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import HasBartlettTerms, traits_of
from unitlik.likelihood.source import Source
from unitlik.likelihood.units import Units
from unitlik.wording import number, plural

# χ² needs no correction if the rough excess, which errs high, is within this many of its standard deviations.
_MOST_ROUGH_EXCESS = 0.1
# A simulated correction tries these numbers of replicates, until the p-value's standard error is below _MOST_ERROR.
_STAGES = (49, 99, 199, 399)
_COUNTED_SIMS = 999
_MOST_ERROR = 0.008


class HeterogeneityTest:
    """Its results are those that `Heterogeneity` documents."""

    def __init__(
        self,
        analysis: Analysis,
        units: Units,
        n_sims: int | None,
        simulate: Any,
        replicates: Replicates,
    ) -> None:
        _refuse_shared_subjects(analysis.source, units)
        self._analysis, self._units, self.notes = analysis, units, list[str]()
        self.effects = GroupEffects(analysis, units)
        self._fits = fits = self.effects.fits
        self.df = len(fits.profiles) - 1
        if self.df < 1 or (not fits.averaged and fits.split.basis.shape[1] == fits.common.basis.shape[1]):
            raise ValueError(
                f"Fewer than two of the {plural(units.noun)} can estimate {analysis.focus.label} for themselves, so "
                "there is nothing to compare. Choose groups within which it can be estimated."
            )
        self.n_sims, self.failures, self.simulated, self.pvalue_error = 0, Counter[str](), np.empty(0), 0.0
        self.name = "Likelihood ratio"
        if self.effects.is_robust and simulate is None:
            self._test_robustly(n_sims)
            return
        self.statistic = tests.likelihood_ratio(fits)
        self._scale, self._denominator = (1.0, np.inf) if self.effects.is_robust else self.effects.scale_and_df
        if self._scale != 1:
            self.notes.append(f"The statistic is divided by the scale, {number(self._scale)}.")
        self.pvalue = self.large_sample_pvalue = self._tail(1.0)
        denominator = self._denominator
        self.reference = f"chi-squared({self.df})" if denominator == np.inf else f"F({self.df}, {denominator:.4g})"
        if n_sims or (n_sims is None and simulate is not None):
            self._simulate(n_sims or _COUNTED_SIMS, simulate, replicates)
        elif n_sims is None:
            self._correct(replicates)

    def _tail(self, bartlett: float) -> float:
        fits, statistic = self._fits, self.statistic / bartlett
        if self.effects.has_variances:
            statistic = fits.residual_df * np.expm1(statistic / fits.split.counts.sum())
        return tests.tail(statistic / self._scale, self.df, self._denominator)

    def _test_robustly(self, n_sims: int | None) -> None:
        effects, name = self.effects, self._analysis.source.robust or "cluster"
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
        self.name, self.reference = "Robust Wald statistic", f"Hotelling's F({self.df}, {denominator:.4g})"

    def _correct(self, replicates: Replicates) -> None:
        """Divide the statistic by its mean over its df, where the groups are small (Bartlett 1937)."""
        fits, spread = self._fits, np.sqrt(2 * self.df)
        if isinstance(fits.split, HasBartlettTerms) or self.effects.has_variances:
            if matters(excess := self.effects.excess.sum(), self.df):
                self._apply(1 + excess / self.df)
        elif fits.split.structure.dispersions and not np.isin(fits.layout.pivot, fits.common.structure.dispersions):
            self._allow_for_variances()
        elif not rough_excess(fits) < _MOST_ROUGH_EXCESS * spread:
            try:
                make_simulator(self._analysis, None, replicates, use_prior=False)
            except ValueError:
                self._simulate(_COUNTED_SIMS, None, replicates)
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
        """Take Bartlett's factor from simulated data, which needs far fewer than a tail does."""
        fits, found = self._fits, list[tuple[float, float]]()
        # A term that maximises parameters of its own is no true likelihood, so its control would be biased.
        profiled = traits_of(fits.common).profiled_terms
        added = fits.split.basis[:, :0] if profiled else tests.added_directions(fits)
        added = added if added.size else 0 * fits.split.basis[:, :1]
        draw = partial(fits.common.simulate, fits.common_mode.theta)
        together = partial(tests.GroupComparison.of(fits).with_controls, fits.common_mode.theta, added)
        for total in _STAGES:
            found += replicates.run(
                draw, range(self.n_sims, total), "simulations", self.failures, together, batch_size(fits.split)
            )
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
        fits = self._fits
        run = partial(replicates.run, numbers=range(n_sims), name="simulations", failures=self.failures)
        try:
            simulator = make_simulator(self._analysis, simulate, replicates, use_prior=False)
        except ValueError as error:
            if len(fits.codes) < 2 * len(self._units):
                raise ValueError(f"The groups are too small for χ² (n_sims=0 uses it all the same). {error}") from error
            scores, self.reference = GroupScores.of(fits), "shuffling the groups"
            observed = self.statistic if fits.averaged else scores.statistic()
            self._count(run(scores.adjusted().shuffled), observed, n_sims)
            return
        comparison, self.reference = tests.GroupComparison.of(fits), f"simulation from {simulator.description}"
        observed = self.statistic if fits.averaged else comparison.observed(fits.common)
        if simulator.own is None:
            draw, size = partial(fits.common.simulate, fits.common_mode.theta), batch_size(fits.split)
            self._count(run(draw, together=comparison.statistics, batch_size=size), observed / self._scale, n_sims)
        else:  # the user's own data sets may differ in more than their responses
            draw = partial(_with_baselines, fits.with_baselines, simulator)
            self._count(run(draw, together=comparison.statistics), observed, n_sims)

    def _count(self, statistics: Iterable[float], observed: float, n_sims: int) -> None:
        """Take the p-value from the share of replicates whose statistic is as large."""
        self.simulated = np.array(list(statistics))
        self.n_sims, self.pvalue = n_sims, float(monte_carlo_pvalue(self.simulated, observed))
        self.pvalue_error = float(np.sqrt(self.pvalue * (1 - self.pvalue) / len(self.simulated)))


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
