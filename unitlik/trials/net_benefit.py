"""One comparison's net benefit at many values of k, solved in the same passes over the patients."""

from collections.abc import Sequence

import numpy as np

from unitlik.errors import NoIntervalError
from unitlik.focus.base import Focus, Level
from unitlik.focus.resolve import resolve_focus
from unitlik.focus.trials import nmb
from unitlik.inference.default_reference import profile_reference
from unitlik.inference.intervals import level_set
from unitlik.inference.profile import Profile
from unitlik.inference.together import LinearProfiles
from unitlik.likelihood.source import Source
from unitlik.numerics.arrays import ALL, Array, Rows
from unitlik.numerics.progress import counting
from unitlik.numerics.tolerances import ROUNDING


class _Levels(Focus):
    """Net benefit at each k is at its value. A position is the number of one such pair."""

    def __init__(self, ends: Sequence[Focus], shares: Array, values: Array) -> None:
        """Net benefit is linear in k, so it is a mix of the two `ends`, with these `shares` of the second."""
        self.ends, self.weights, self.values = ends, np.array([1 - shares, shares]), values
        self.label, self.uses = "", np.union1d(*(each.uses for each in ends))
        self.flat_levels = all(each.flat_levels for each in ends)

    def position(self, theta: Array) -> Array:
        raise NotImplementedError("Each level belongs to a different focus.")

    gradient = position

    def level(self, theta: Array, t: Array) -> Level:
        residuals, gradients, _ = zip(*(each.level(theta, 0 * t) for each in self.ends), strict=True)
        weights, values = self.weights[:, t.astype(int)], self.values[t.astype(int)]
        return Level((weights * residuals).sum(0) - values, (weights[..., None] * gradients).sum(0), np.ones(len(t)))

    def curvatures(self, theta: Array, t: Array, basis: Array, steps: Array) -> Array:
        bends = [each.curvatures(theta, 0 * t, basis, steps) for each in self.ends]
        return (self.weights[:, t.astype(int), None, None] * bends).sum(axis=0)


class _Together(LinearProfiles):
    def __init__(self, profiles: Sequence[Profile], k: Array) -> None:
        super().__init__(profiles)
        self._ends, self._shares = (
            [profiles[int(k.argmin())].focus, profiles[int(k.argmax())].focus],
            (k - k.min()) / np.ptp(k),
        )

    def _levels(self, which: Array, away: Array) -> Focus:
        return _Levels(self._ends, self._shares[which], self.peaks[which] + away)


class NetBenefits:
    """Shared steps settle each answer that is too near the peak for another ridge. Its own profile finds any other."""

    def __init__(self, source: Source, k: Array) -> None:
        likelihood, self._profiles, self._references = source.likelihood, [], []
        for each in counting(k.tolist(), "values of k"):
            self._profiles.append(profile := Profile(likelihood, resolve_focus(nmb(each), source)))
            self._references.append(reference := profile_reference(source, profile))
            if reference.refusal:
                raise NoIntervalError(reference.refusal)
        self.estimates = np.array([each.peak for each in self._profiles])
        self.variances = np.array([a.step**2 * b.ratio for a, b in zip(self._profiles, self._references, strict=True)])
        self._k, self._one_ridge = k, profile.top - likelihood.hints.unimodal_above

    def _together(self, places: Array) -> _Together | None:
        profiles = [self._profiles[place] for place in places]
        regular = all(each.is_regular and not each.mode.flat.size for each in profiles)
        return _Together(profiles, self._k[places]) if regular and len(set(self._k[places])) > 1 else None

    def intervals(self, alpha: Array | float, some: Rows = ALL) -> Array:
        """Return the limits, (m, 2), at some of the values of k. Each may have its own alpha."""
        places = np.arange(len(self._k))[some]
        alphas = np.broadcast_to(alpha, len(places)).tolist()
        drops = np.array([self._references[place].drop(each) for place, each in zip(places, alphas, strict=True)])
        limits, near = np.full((len(places), 2), np.nan), drops < self._one_ridge
        if together := self._together(places[near]):
            limits[near] = together.ends(drops[near])
        for row in counting(np.flatnonzero(np.isnan(limits).any(axis=1)).tolist(), "values of k"):
            pieces = level_set(self._profiles[places[row]], drops[row])
            limits[row] = pieces[0][0].position, pieces[-1][1].position
        return limits

    def confidences(self, error: float = 0.0) -> Array:
        """Return 1 minus the one-sided p-value against a net benefit of 0 or less, to within `error`."""
        size = len(self._k)
        together, tails = self._together(np.arange(size)), np.empty(size)
        drops = np.full(size, np.nan) if together is None else together.drops_at_zero(np.zeros(size, bool))
        for place in counting(range(size), "values of k"):
            reference, drop = self._references[place], drops[place]
            # Another ridge can be no higher than where the one ridge ends, so past that the p-value has a bound.
            is_remote = drop < np.inf and reference.test(self._one_ridge).pvalue < 2 * max(error, ROUNDING)
            if not (drop < self._one_ridge or is_remote):
                drop = -self._profiles[place].pooled(np.zeros(1))[0]
            tails[place] = reference.test(drop).pvalue / 2
        return np.where(self.estimates > 0, 1 - tails, tails)
