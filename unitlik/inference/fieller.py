"""Fieller's (1954) method for a ratio a / b whose variance is not the likelihood's.

Each value t is another hypothesis, a - t b = 0, with its own robust variance and degrees of freedom.
"""

from dataclasses import replace

import numpy as np

from unitlik.inference.curve import Curve
from unitlik.inference.default_reference import profile_reference
from unitlik.inference.profile import Profile
from unitlik.inference.reference import ReferenceDistribution
from unitlik.likelihood.source import Source
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import HUGE

_LEAST_PVALUE = 1e-250


def contrast_reference(source: Source, profile: Profile, t: float) -> ReferenceDistribution:
    """Return the reference distribution for the test that a ratio is at t."""
    contrast = profile.focus.contrast_at(t)
    assert contrast is not None
    # Only the maximum is read, and the ratio's own profile has looked for a higher one already.
    no_starts = np.empty((0, len(profile.peak_theta)))
    return profile_reference(source, Profile(profile.likelihood, contrast, profile.modes, restarts=no_starts))


def ratio_reference(source: Source, profile: Profile) -> ReferenceDistribution:
    """Return the reference by which the ratio's curves are drawn: that of the test at its estimate."""
    reference = contrast_reference(source, profile, profile.peak)
    note = "Each value of the ratio is tested with its own variance, so the curve's height at the limits may differ."
    return replace(reference, notes=(*reference.notes, note))


class FiellerCurve(Curve):
    """A ratio's profile, with each drop replaced by the one that has the same p-value under one `reference`."""

    method = "widened"

    def __init__(self, source: Source, profile: Profile, reference: ReferenceDistribution) -> None:
        self.source, self.profile, self.reference = source, profile, reference
        self.likelihood, self.focus, self.other_peaks = profile.likelihood, profile.focus, profile.other_peaks
        self.peak, self.peak_theta, self.anchor, self.step = (
            profile.peak,
            profile.peak_theta,
            profile.anchor,
            profile.step,
        )
        self._references: dict[float, ReferenceDistribution] = {}

    def path(self, t: Array) -> Array:
        return self.profile.path(t)

    def _drop(self, t: float, own_drop: float) -> float:
        if not 0 < own_drop < np.inf:
            return own_drop
        if t not in self._references:
            self._references[t] = contrast_reference(self.source, self.profile, t)
        pvalue = self._references[t].test(own_drop).pvalue
        return min(self.reference.drop(max(pvalue, _LEAST_PVALUE)), HUGE) if pvalue < 1 else 0.0

    @quiet
    def pooled(self, t: Array) -> Array:
        return -np.array([self._drop(*each) for each in zip(t.tolist(), -self.profile.pooled(t), strict=True)])
