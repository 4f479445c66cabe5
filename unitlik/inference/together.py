"""The profiles of many linear foci of one likelihood, solved in the same passes over the rows.

A focus w'θ has its maximum near θ + d Vw / w'Vw at a distance d from its estimate, where V is the covariance. All the
foci start there, and take their Newton steps together (Nocedal and Wright 2006).
"""

from collections.abc import Sequence

import numpy as np

from unitlik.focus.base import Focus, Level, LinearFocus
from unitlik.inference.direct_ends import direct_ends
from unitlik.inference.profile import Profile
from unitlik.inference.signed_root import signed_root_ends
from unitlik.inference.solver.batch import solve_batch
from unitlik.numerics.arrays import Array, quiet

# A value that is further out than this many standard errors has a p-value below the smallest float.
_BEYOND_DOUBT = 60.0
# On large data the curvature at the maximum is right to a percent or so, so a step that gains this is good to 1e-6.
_LAST_GAIN, _LARGE = 5e-5, 20_000


class _Hyperplanes(Focus):
    """Many hyperplanes `weights @ theta = values`. A position is the number of one of them."""

    flat_levels = True

    def __init__(self, weights: Array, values: Array) -> None:
        self.weights, self.values, self.label, self.uses = weights, values, "", np.flatnonzero(weights.any(axis=0))

    def position(self, theta: Array) -> Array:
        raise NotImplementedError("Each hyperplane belongs to a different focus.")

    gradient = position

    def level(self, theta: Array, t: Array) -> Level:
        weights = self.weights[t.astype(int)]
        return Level((weights * theta).sum(axis=1) - self.values[t.astype(int)], weights, np.ones(len(t)))


def can_share(profile: Profile) -> bool:
    """Return whether Newton's method from the maximum is sure to find this profile of a linear focus."""
    likelihood = profile.likelihood
    return likelihood.concave and profile.is_regular and not profile.mode.flat.size and likelihood.hints.smooth is True


class LinearProfiles:
    """Profiles that `can_share`. An answer is NaN where the plain steps fail, and the profile must be asked itself."""

    def __init__(self, profiles: Sequence[Profile]) -> None:
        self.likelihood, self.mode = profiles[0].likelihood, profiles[0].mode
        self.peaks, self.errors = np.array([(each.peak, each.step) for each in profiles]).T
        self.weights = np.concatenate([each.focus.gradient(self.mode.theta[None]) for each in profiles])
        self._are_linear = all(isinstance(each.focus, LinearFocus) for each in profiles)
        spread = self.likelihood.basis @ self.mode.spread
        # Each path is taken for a parabola, whose bend is learnt from the points that have been solved.
        self.tangents = self.weights @ spread @ spread.T / self.errors[:, None] ** 2
        self.bends = np.zeros(self.tangents.shape)

    def _levels(self, which: Array, away: Array) -> Focus:
        """Return the focus whose position i is where profile `which[i]` is `away[i]` from its peak."""
        return _Hyperplanes(self.weights[which], self.weights[which] @ self.mode.theta + away)

    def _solve(self, which: Array, away: Array) -> Array:
        """Return the drop and the slope of some profiles, at some distances from their peaks."""
        straight = self.mode.theta + away[:, None] * self.tangents[which]
        levels = self._levels(which, away)
        starts, numbers = straight + away[:, None] ** 2 * self.bends[which], np.arange(len(away), dtype=float)
        drops, slopes = np.full((2, len(away)), np.nan)
        last_gain = _LAST_GAIN * (self.likelihood.n_terms >= _LARGE)
        for number, point in solve_batch(self.likelihood, levels, numbers, starts, self.mode, False, last_gain).items():
            row = int(number)
            drops[row], slopes[row] = self.mode.loglik - point.loglik, point.slope
            if abs(away[row]) > self.errors[which[row]]:
                self.bends[which[row]] = (point.theta - straight[row]) / away[row] ** 2
        return np.array([drops, slopes])

    @quiet
    def ends(self, drops: Array) -> Array:
        """Return the positions, (m, 2), at which each profile has dropped by its own amount."""
        which = np.repeat(np.arange(len(drops)), 2)
        targets = np.sqrt(2 * drops[which]) * np.tile([-1.0, 1.0], len(drops))
        away = np.full(len(which), np.nan)
        if self._are_linear:
            away = direct_ends(self.likelihood, self.mode, self.weights[which], targets)
        left = np.isnan(away)
        away[left] = signed_root_ends(
            lambda some, at: self._solve(which[left][some], at),
            targets[left],
            self.errors[which[left]],
            self.likelihood,
        )
        return (self.peaks[which] + away).reshape(-1, 2)

    @quiet
    def drops_at_zero(self, light_tailed: Array) -> Array:
        """Return each profile's drop at 0. It is inf where that is very far out and the test is `light_tailed`."""
        drops = np.full(len(self.peaks), np.inf)
        near = np.flatnonzero(~light_tailed | (np.abs(self.peaks) < _BEYOND_DOUBT * self.errors))
        drops[near] = self._solve(near, -self.peaks[near])[0]
        return drops
