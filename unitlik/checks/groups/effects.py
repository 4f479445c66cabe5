"""The effect within each group, with an interval that allows for the fit's own scale or robust covariance."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import stats

from unitlik.checks.analysis import Analysis
from unitlik.checks.groups.bartlett import closed_form_excess, matters, two_by_two_excess
from unitlik.checks.groups.baselines import knows_baselines
from unitlik.checks.groups.fits import MOST_GROUPS, GroupFits
from unitlik.checks.groups.robust import RobustFoci
from unitlik.checks.reduced import is_quasi, refreshed
from unitlik.checks.selection import unit_names
from unitlik.errors import NoIntervalError, SearchError
from unitlik.inference.intervals import Interval, level_set
from unitlik.inference.profile import Profile
from unitlik.likelihood.capabilities import HasBartlettTerms, HasBinaryOutcome
from unitlik.likelihood.source import DataRows, Source
from unitlik.likelihood.units import Units, make_units
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.progress import counting

_FEWEST_ROWS = 4  # in an average group, for most effects within groups to be finite
_FEWEST_AVERAGED = 8  # the same for a curved focus, which is slow to follow to infinity
_MOST_CELLS = 3_000_000  # rows × groups, past which the larger model is fitted only on request
_MOST_GROUPS = 60


class GroupEffects:
    """Each group's own value of the focus, in the model that also gives each its own baseline."""

    def __init__(self, analysis: Analysis, units: Units) -> None:
        self.analysis, self.units, source = analysis, units, analysis.source
        if source.imputations:
            raise ValueError(
                "heterogeneity() and effects within groups cannot serve pooled imputations. Put the interaction in "
                "the imputation model and in the formula, and ask for its coefficients."
            )
        # What leaves the whole fit without an interval leaves each group so too.
        if refusal := analysis.separation_refusal or (source.own_reference and analysis.model_reference.refusal):
            raise NoIntervalError(refusal)
        of_row = units.of_row(source.term_of_row)
        foci = (analysis.focus.take(np.flatnonzero(of_row == each)) for each in range(len(units)))
        if len(units) <= MOST_GROUPS and not any(focus.has_contrast for focus in foci):
            raise ValueError(
                f"No {units.noun} can estimate {analysis.focus.label} for itself, as none holds both arms. "
                "Choose groups that do, with by=."
            )
        self.fits = GroupFits(analysis.profile, units, source.term_of_row)
        self.is_robust = source.robust is not None or source.clusters is not None
        self._is_scaled = source.quasi_scale != 1 or source.own_reference is not None
        clusters = source.clusters if source.sandwich is None else source.sandwich.clusters
        self._clusters = None if clusters is None else pd.factorize(clusters[self.fits.terms])[0]
        self.can_remake = clusters is not None or str(source.robust).upper().startswith("HC")
        """Whether the robust covariance is of independent rows or clusters, which the larger model can have too."""

    def _robust_at(self, theta: Array) -> RobustFoci:
        fits = self.fits
        return RobustFoci(fits.split, theta, [fits.foci[code] for code in fits.profiles], self._clusters)

    @cached_property
    def at_estimates(self) -> RobustFoci:
        return self._robust_at(self.fits.modes[0].theta)

    @cached_property
    def at_common(self) -> RobustFoci:
        """The same from the common fit, where even a group with an infinite estimate has a variance."""
        return self._robust_at(self.fits.layout.common(self.fits.common_mode.theta))

    def _analysis_of(self, profile: Profile, scale: float = 1.0) -> Analysis:
        rows = DataRows(pd.RangeIndex(profile.likelihood.n_terms))
        source = Source(profile.likelihood, rows, self.analysis.source.description, quasi_scale=scale)
        return Analysis(source, profile.focus, make_units(source, None)).reusing(profile=profile)

    @cached_property
    def scale_and_df(self) -> tuple[float, float]:
        """The factor by which a fit that is not robust takes the variance to exceed the model's, and its df.

        The scale is the larger model's: differences between groups must not inflate the scale that tests them.
        """
        fits, source = self.fits, self.analysis.source
        own, scale = next(iter(fits.profiles.values())), source.quasi_scale
        df = np.inf if fits.split.structure.dispersion is None else fits.residual_df
        if is_quasi(source):
            scale = refreshed(replace(source, likelihood=fits.split), source, own, lambda: 1.0).quasi_scale
            df = df if scale == source.quasi_scale else fits.residual_df
        if fits.split.structure.dispersion is not None:
            scale = self._analysis_of(own, scale).model_reference.ratio
        if source.own_reference is not None:
            # Each baseline and each further focus takes a residual degree of freedom. A smaller df, such as
            # Satterthwaite's, loses the same share.
            reference = self.analysis.model_reference
            taken = fits.split.basis.shape[1] - source.likelihood.basis.shape[1]
            left = 1 - taken / (reference.residual_df if reference.residual_df < np.inf else reference.df)
            return scale * reference.ratio, min(df, max(reference.df * left, 1))
        return scale, df

    @property
    def has_variances(self) -> bool:
        """Whether the likelihood holds variances for which F allows, as in a linear model."""
        split = self.fits.split
        return split.structure.dispersion is not None or (
            bool(split.structure.dispersions) and self.scale_and_df[1] < np.inf
        )

    @cached_property
    def excess(self) -> Array:
        """Each group's Bartlett correction, where it has a closed form. With a free dispersion, F stands for it."""
        fits = self.fits
        if isinstance(fits.split, HasBartlettTerms) and fits.split.structure.dispersion is None:
            return closed_form_excess(fits, self.scale_and_df[0])
        whole = self.analysis.source.likelihood
        if isinstance(whole, HasBinaryOutcome) and (table := whole.binary_outcome(self.analysis.focus.uses)):
            return two_by_two_excess(fits, *table)
        return np.zeros(len(fits.profiles))

    def _robust_for(self, profile: Profile) -> RobustFoci:
        return self.at_estimates if np.isfinite(profile.peak) else self.at_common

    def _has_limits(self, place: int, profile: Profile) -> bool:
        return not self.is_robust or (self.can_remake and self._robust_for(profile).has_variance[place])

    @quiet
    def _interval(self, place: int, profile: Profile, alpha: float) -> tuple[float, float]:
        split, source = self.fits.split, self.analysis.source
        n = split.counts.sum()
        if self.is_robust:
            ratio, df = self._robust_for(profile).ratio_and_df(place)
        elif (small := matters(self.excess[place], 1)) or (split.structure.dispersion is None and self._is_scaled):
            ratio, df = self.scale_and_df
            ratio *= n / self.fits.residual_df if self.has_variances else 1 + small * self.excess[place]
        else:
            return self._analysis_of(profile, source.quasi_scale).conf_int(alpha)
        critical = ratio * stats.t.isf(alpha / 2, df) ** 2
        if self.is_robust and split.structure.dispersion is None:
            # Any other variances, such as a trial's, flatten a group's profile as they do the whole fit's.
            drop = self.analysis.model_reference.drop_at(np.sqrt(critical))
        else:
            drop = n / 2 * np.log1p(critical / n) if self.has_variances else critical / 2
        return Interval.on_axis(level_set(profile, drop), profile.focus.axis)

    def table(self, alpha: float) -> pd.DataFrame:
        found = np.full((len(self.units), 3), np.nan)
        for place, (code, profile) in enumerate(counting(self.fits.profiles.items(), "groups")):
            group = self.fits.present[code]
            try:
                has_limits = self._has_limits(place, profile)
                profile = self.fits.searched(profile) if has_limits else profile
                limits = self._interval(place, profile, alpha) if has_limits else (np.nan, np.nan)
                found[group] = profile.focus.axis.value(profile.peak), *limits
            except SearchError as error:
                name = unit_names(self.units.labels[[group]], self.units.noun)
                raise SearchError(f"There is no interval for {name}. Name larger groups with by=. {error}") from error
        table = pd.DataFrame(found, self.units.labels, ["estimate", "lower", "upper"])
        table.insert(0, "n", self.units.sizes)
        return table

    def why_no_interval(self) -> str:
        """Say why some groups have an estimate but no interval."""
        if not self.can_remake:
            return f"the fit's {self.analysis.source.robust} covariance cannot be made for single groups"
        if self._clusters is None:
            return "too few rows are left over for a robust variance"
        return "a group that lies within one cluster has no clustered variance"


def suits_effects(analysis: Analysis) -> bool:
    """Return whether the units are few and large enough for their own effects to be shown unasked."""
    units, likelihood = analysis.units, analysis.source.likelihood
    # A variance between units has no value within one.
    between = units.codes is None and np.isin(analysis.focus.uses, likelihood.structure.dispersions).any()
    large = units.sizes.mean() >= _FEWEST_ROWS or (units.codes is not None and len(units) < likelihood.n_terms / 1.5)
    large &= analysis.focus.flat_levels or units.sizes.mean() >= _FEWEST_AVERAGED
    quick = len(units) <= _MOST_GROUPS and len(units) * likelihood.n_terms <= _MOST_CELLS
    return large and quick and not between and knows_baselines(likelihood)


def estimable_effects(analysis: Analysis, alpha: float) -> tuple[GroupEffects, pd.DataFrame]:
    effects = GroupEffects(analysis, analysis.units)
    if not effects.fits.profiles:
        raise ValueError(
            f"No {analysis.units.noun} can estimate {analysis.focus.label} for itself. "
            'Use kind="pull", or choose groups within which it varies.'
        )
    return effects, effects.table(alpha)
