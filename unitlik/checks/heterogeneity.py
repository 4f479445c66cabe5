"""Is the focus common to the groups? The likelihood ratio against one value for each."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np
from scipy import special

from unitlik.arrays import Array, quiet
from unitlik.checks.conflict import maximum
from unitlik.checks.equal_foci import best_with_equal_foci
from unitlik.checks.leave_out import unit_sums
from unitlik.checks.split import GroupFocus, Layout
from unitlik.errors import SearchError
from unitlik.focus.base import Focus
from unitlik.focus.resolve import check_estimable
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.regressions.glm import LeastSquares
from unitlik.likelihood.units import Units
from unitlik.marginal.profile import Profile
from unitlik.marginal.solver.geometry import in_bounds, norms
from unitlik.marginal.solver.modes import find_modes

MOST_GROUPS = 200
# χ² is trusted while the statistic's mean is within this many of its standard deviations of the χ² mean.
_MOST_EXCESS = 0.1


class Comparison:
    """The fit with one value of the focus for each group, beside the common fit."""

    @quiet
    def __init__(self, profile: Profile, units: Units, term_of_row: Array | None) -> None:
        if not 2 <= len(units) <= MOST_GROUPS:
            raise ValueError(
                f"heterogeneity() compares 2 to {MOST_GROUPS} groups, but there are {len(units):,} units. "
                "Name the groups with by=, or use calibrate() to ask whether any one unit stands out."
            )
        self.profile, self.units, self.layout = profile, units, Layout(profile, len(units))
        whole = profile.likelihood
        try:
            start = whole.neutral if profile.mode.flat.size else profile.mode.theta
            self.split = self.layout.split(whole, units.of_term, start)
            self.modes = find_modes(self.split, self._starts_on_bound())
        except (ValueError, SearchError) as error:
            raise type(error)(
                f"There is no fit with one {profile.focus.label} for each {units.noun}. "
                f"Name larger groups with by=. The cause: {error}"
            ) from error
        own = self._own_foci(units.of_term if term_of_row is None else units.of_term[term_of_row])
        self.averaged = own is not None
        """Whether the focus is an average over rows, which differs between the groups even under the common fit."""
        foci = [GroupFocus(each, self.layout, group) for group, each in enumerate(own or [profile.focus] * len(units))]
        self.groups = [self._profile(focus) for focus in foci]
        """Each group's profile, or None where its own value is aliased."""
        # A group that no value suits better than another, such as one with no events, adds no freedom.
        flat = sum(each is not None and each.is_flat for each in self.groups)
        self.df = self.split.basis.shape[1] - whole.basis.shape[1] + self.layout.no_tau - flat
        if self.df < 1:
            raise ValueError(
                f"Fewer than two of the {units.noun}s can estimate {profile.focus.label} for themselves, so there "
                "is nothing to compare. Choose groups within which it can be estimated."
            )
        common = profile.top
        if self.averaged:
            compared = [each.focus for each in self.groups if each is not None and not each.is_flat]
            starts = [self.split.start, self.layout.common(whole.neutral)]
            common, self.df = best_with_equal_foci(self.split, compared, starts), len(compared) - 1
        self.statistic = max(2 * (self.modes[0].loglik - common), 0.0)

    def _own_foci(self, group_of_row: Array) -> list[Focus] | None:
        """Return the focus averaged over each group's own rows, unless that makes no difference."""
        focus, theta = self.profile.focus, self.profile.peak_theta[None]
        own = [focus.take(np.flatnonzero(group_of_row == group)) for group in range(len(self.units))]
        if all(each is focus for each in own):
            return None
        return own if np.ptp([each.position(theta) for each in own]) > 1e-6 * self.profile.step else None

    def _starts_on_bound(self) -> Array:
        """A group whose variance is 0 can pin the shared parameters down, which makes a mode of its own."""
        pivot, count = self.profile.likelihood.parameters[self.layout.pivot], len(self.units)
        starts = np.tile(self.split.start, (count, 1))
        np.fill_diagonal(starts[:, self.layout.own], pivot.lower)
        return starts[:0] if self.split.concave or pivot.is_scale or np.isinf(pivot.lower) else starts

    def _profile(self, focus: GroupFocus) -> Profile | None:
        with suppress(ValueError):
            check_estimable(focus, self.split)
            return Profile(self.split, focus, self.modes)
        return None

    @cached_property
    def residual_df(self) -> float:
        if self.split.dispersion is None:
            return np.inf
        return float(self.split.counts.sum()) - self.split.basis.shape[1] + 1

    def large_sample_pvalue(self, ratio: float, df: float) -> float:
        """Refer the statistic, over a variance `ratio`, to χ², or to F with `df` in its denominator."""
        statistic = self.statistic
        if self.residual_df < np.inf:
            statistic = self.residual_df * np.expm1(statistic / self.split.counts.sum())
        if df == np.inf:
            return float(special.chdtrc(self.df, statistic / ratio))
        return float(special.fdtrc(self.df, df, statistic / ratio / self.df))

    @cached_property
    @quiet
    def too_small(self) -> bool:
        """Whether the groups are too small for χ², judged by how far their curves are from parabolas."""
        if isinstance(self.split, LeastSquares):
            return False
        whole, nuisance = self.profile.likelihood, self.profile.likelihood.basis.shape[1] - 1
        groups = [group for group, each in enumerate(self.groups) if each is not None and not each.is_flat]
        excess = sum(map(self._bartlett, groups)) * (1 + 2 * nuisance / len(self.units))
        if nuisance and not whole.concave and self.split.dispersion is None:
            # Variances that the groups' own values eat into inflate the statistic further.
            before = sum(self._slope_and_information(group, self.profile.mode.theta)[1] for group in groups)
            own = [self.layout.to_group(group) @ self.modes[0].theta for group in groups]
            after = sum(self._slope_and_information(group, at)[1] for group, at in zip(groups, own, strict=True))
            seen = np.abs(np.log(np.divide(after, before))) / 2 + nuisance / whole.counts.sum()
            excess += self.df * np.fmin(seen, (nuisance + self.df / 2) / whole.n_terms)
        return not excess < _MOST_EXCESS * np.sqrt(2 * self.df)

    @cached_property
    def _direction(self) -> Array:
        return self.layout.direction / norms(self.profile.likelihood.coordinates(self.layout.direction))

    def _slope_and_information(self, group: int, theta: Array) -> tuple[float, float]:
        rows = np.flatnonzero(self.units.of_term == group)
        slope, information = unit_sums(
            self.profile.likelihood.term_derivatives(theta, self._direction[:, None], rows), 1
        )
        return slope.item(), information.item()

    def _bartlett(self, group: int) -> float:
        """Return about how much one group adds to the mean of the statistic, from its skewness and kurtosis."""
        whole, theta = self.profile.likelihood, self.profile.mode.theta
        slope, information = self._slope_and_information(group, theta)
        step = 1 / np.sqrt(information)
        points = theta + np.outer([0, -step, step], self._direction)
        if not (np.isfinite(step) and in_bounds(whole, points).all()):
            return np.inf
        centre, below, above = whole.terms(points, np.flatnonzero(self.units.of_term == group)).sum(axis=1)
        skewness, kurtosis = 6 * ((above - below) / 2 - slope * step), 12 * (above + below - 2 * centre + 1)
        return float(5 * skewness**2 + 3 * abs(kurtosis)) / 12


def simulated_statistic(
    draw: Callable[[np.random.Generator], Likelihood], layout: Layout, codes: Array, rng: np.random.Generator
) -> float:
    return quick_statistic(draw(rng), layout, codes)


def permuted_statistic(likelihood: Likelihood, layout: Layout, codes: Array, rng: np.random.Generator) -> float:
    return quick_statistic(likelihood, layout, rng.permutation(codes))


@quiet
def quick_statistic(likelihood: Likelihood, layout: Layout, codes: Array) -> float:
    """Return the statistic as replicates compute it. The real data must go the same way to be compared with them."""
    # Only heights are wanted, so Newton's steps may follow a small group's estimate towards infinity.
    common = maximum(likelihood, steps=30)
    apart = maximum(layout.split(likelihood, codes, common.theta), steps=30)
    return max(2 * (apart.loglik - common.loglik), 0.0)
