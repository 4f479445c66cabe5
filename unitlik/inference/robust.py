"""The variance that the user's own fit reports, beside the likelihood's."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from unitlik.inference.curve import Curve
from unitlik.inference.profile import Profile
from unitlik.inference.solver.geometry import complement, norms
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import excess_variance_of
from unitlik.likelihood.source import Source
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import HUGE, NEGLIGIBLE

# A fit inverts its information as it stands, and has lost the digits that matter if the design is worse than this.
_WORST_CONDITION = 1e6
# A fit has missed the maximum if an estimate is out by more than so many standard errors.
_MISSED = 0.02


def whitening_basis(profile: Profile, also_held: Sequence[int] = ()) -> Array:
    """Return directions that whiten the information, leaving out a dispersion and those with no information."""
    likelihood = profile.likelihood
    basis = likelihood.basis @ profile.mode.finite_spread
    held = [each for each in likelihood.structure.dispersions if each not in profile.focus.uses]
    held += [] if likelihood.structure.dispersion is None else [likelihood.structure.dispersion]
    return holding(likelihood, basis, [*held, *also_held])


def holding(likelihood: Likelihood, basis: Array, held: list[int]) -> Array:
    """Return the mixes of some directions that leave some parameters where they are."""
    # A variance on its bound is held already. Its row is rounding error, which must not cost a direction.
    moving = [each for each in held if norms(basis[each]) > NEGLIGIBLE * norms(likelihood.basis[each])]
    basis = basis @ complement(basis[moving]) if moving else basis.copy()
    basis[held] = 0
    return basis


def pearson_excess(profile: Profile) -> float:
    """Return the factor by which Pearson's scale, which the fit uses, exceeds the likelihood's."""
    likelihood = profile.likelihood
    if profile.focus.uses.tolist() == [likelihood.structure.dispersion]:
        return 1.0
    return excess_variance_of(likelihood, profile.mode.theta)


def missed_the_maximum(source: Source, profile: Profile) -> bool:
    """Return whether the fit's estimates are plainly not those of a maximum that is finite and unique."""
    likelihood = profile.likelihood
    if source.reported is None or source.imputations or profile.mode.flat.size or likelihood.aliased.size:
        return False
    given = source.reported.params
    errors = np.maximum(norms(likelihood.basis @ profile.mode.spread), norms(likelihood.basis))[: len(given)]
    return bool(
        (np.abs(given - profile.mode.theta[: len(given)]) > _MISSED * errors + NEGLIGIBLE * np.abs(given)).any()
    )


def reported_variance(source: Source, profile: Profile, gradient: Array) -> float:
    """Return the delta-method variance by the covariance that the fit prints.

    Parameters that the fit gives no variance for, such as a dispersion, take the likelihood's.
    """
    size = 0 if source.reported is None else len(source.reported.params)
    rest = float(norms(gradient[size:] @ profile.likelihood.basis[size:] @ profile.mode.spread)) ** 2
    if source.reported is None:
        return rest
    used = np.flatnonzero(gradient[:size])
    return rest + float(gradient[used] @ source.reported.covariance[np.ix_(used, used)] @ gradient[used])


class RobustVariance:
    """A fit's robust covariance. It is made again, at the true maximum, where the printed one cannot be trusted."""

    def __init__(self, source: Source, profile: Profile) -> None:
        self.source, self.profile = source, profile

    @cached_property
    def _remade(self) -> tuple[Array, Array] | None:
        source, profile, likelihood = self.source, self.profile, self.profile.likelihood
        if source.sandwich is None or source.reported is None:
            return None
        basis = whitening_basis(profile)
        # statsmodels' Hessians are wrong for some other models, and any is unreliable near infinity.
        sound = likelihood.concave and source.converged and not profile.mode.flat.size
        sound = sound and bool(np.isfinite(source.reported.covariance).all())
        if not basis.size or (
            sound and np.linalg.cond(basis) < _WORST_CONDITION and not missed_the_maximum(source, profile)
        ):
            return None
        terms = likelihood.term_derivatives(profile.mode.theta, basis)
        return basis, source.sandwich.covariance(terms, likelihood.counts)[0]

    def covariance(self, gradients: Array) -> Array:
        """Return the covariance that it gives to some functions of the coefficients, with gradients (k, p)."""
        if self._remade is not None:
            along, covariance = gradients @ self._remade[0], self._remade[1]
        else:
            assert self.source.reported is not None
            along, covariance = gradients[:, : len(self.source.reported.params)], self.source.reported.covariance
        return along @ covariance @ along.T

    def ratio(self, gradient: Array) -> float:
        """Return how many times the likelihood's variance it gives to a function with this gradient."""
        classical = float(norms(gradient @ self.profile.likelihood.basis @ self.profile.mode.spread)) ** 2
        if self._remade is None:
            return np.divide(reported_variance(self.source, self.profile, gradient), classical)
        basis, covariance = self._remade
        along = gradient @ basis
        return np.divide(along @ covariance @ along + max(classical - along @ along, 0), classical)


class RobustRatio(Curve):
    """The profile of a ratio, flattened wherever a robust covariance is less sure of it than at the estimate.

    Each value of a ratio is a different linear hypothesis: that a / b is 0 is that a is 0.
    """

    method = "widened"

    def __init__(self, source: Source, profile: Profile) -> None:
        self.profile, self.likelihood, self.focus = profile, profile.likelihood, profile.focus
        self.peak, self.peak_theta, self.other_peaks = profile.peak, profile.peak_theta, profile.other_peaks
        self.anchor, self.step, self._variance = profile.anchor, profile.step, RobustVariance(source, profile)

    def path(self, t: Array) -> Array:
        return self.profile.path(t)

    @quiet
    def pooled(self, t: Array) -> Array:
        levels = self.focus.level(np.tile(self.peak_theta, (len(t) + 1, 1)), np.r_[self.peak, t].clip(-HUGE, HUGE))
        at_peak, *ratios = map(self._variance.ratio, levels.gradient)
        return self.profile.pooled(t) / np.fmax(np.divide(ratios, at_peak), 1)
