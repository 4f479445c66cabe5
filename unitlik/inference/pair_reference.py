"""The reference distribution of two foci at once, where the fit's own variance differs from the likelihood's.

A contour of the surface must allow for the largest ratio of variances in any direction. If one focus needs much more
than the other, that overstates the doubt about the other. So the contour is cut for the surer focus, and stretched
along the less sure until it reaches as far as that one's own reference allows. This is a horizontal adjustment
(Chandler and Bate 2007) that keeps the shape of each margin.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg
from scipy.optimize import elementwise

from unitlik.errors import NoIntervalError, SearchError
from unitlik.focus.base import LinearFocus
from unitlik.inference.default_reference import profile_reference
from unitlik.inference.profile import Profile
from unitlik.inference.reference import ReferenceDistribution
from unitlik.likelihood.source import Source
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import NEGLIGIBLE

# A plain contour is simpler, so it is kept unless the stretched region has under this share of its area.
_WORTH_STRETCHING = 0.8


@dataclass(frozen=True, eq=False)
class PairReference:
    profiles: Sequence[Profile]
    contour: ReferenceDistribution
    """That of the surface's height, at a point that has been moved `inwards`."""
    margins: tuple[ReferenceDistribution, ReferenceDistribution]
    """Those that say how far the region reaches in each focus."""

    @property
    def stretched(self) -> int | None:
        """The focus along which the contour is stretched, if any."""
        return next((k for k, each in enumerate(self.margins) if each != self.contour), None)

    def margin_drop(self, k: int, drop: float) -> float:
        """Return how far the margin of focus k has dropped where the region with this contour ends."""
        return self.margins[k].drop(self.contour.test(drop).pvalue) if k == self.stretched else drop

    def inwards(self, positions: Iterable[Array]) -> list[Array]:
        """Return the positions on the surface that stand for these of each focus."""
        return [self._matched(k, t, self.margins[k], self.contour, t) for k, t in enumerate(positions)]

    def outwards(self, k: int, t: Array, ends: Array) -> Array:
        """Return the positions that these stand for, which are known to lie within the `ends`."""
        return self._matched(k, t, self.contour, self.margins[k], ends[1 * (t > self.profiles[k].peak)])

    @quiet
    def _matched(
        self, k: int, t: Array, given: ReferenceDistribution, wanted: ReferenceDistribution, furthest: Array
    ) -> Array:
        """Return where the margin has the p-value by `wanted` that it has at t by `given`, or else the `furthest`."""
        if k != self.stretched:
            return t
        profile, found = self.profiles[k], np.array(furthest, float)
        pvalues = np.array([given.test(-height).pvalue for height in profile.pooled(t)])
        found[pvalues == 1] = profile.peak
        sought = np.flatnonzero((pvalues > 0) & (pvalues < 1))
        roots = np.sqrt([wanted.drop(each) for each in pvalues[sought]])

        def excess(position: Array, root: Array) -> Array:
            return np.arctan(np.sqrt(-profile.pooled(position).clip(max=0)) - root)

        reached = excess(found[sought], roots) > 0
        if (sought := sought[reached]).size:
            bracket = np.minimum(profile.peak, found[sought]), np.maximum(profile.peak, found[sought])
            tolerances = {"fatol": NEGLIGIBLE, "xatol": NEGLIGIBLE * profile.step}
            search = elementwise.find_root(excess, bracket, args=(roots[reached],), tolerances=tolerances)
            if not search.success.all():
                raise SearchError(
                    f"The joint region could not be followed along {profile.focus.label}. Ask for it alone."
                )
            found[sought] = search.x
        return found

    def drop_to_show(self, k: int, drop: float) -> float:
        """Return the drop in focus k that leaves as much room round the 95% region as `drop` does round its contour."""
        if k != self.stretched:
            return drop
        own, share = self.margins[k], self.contour.statistic(drop) / self.contour.quantile(0.05) ** 2
        return own.drop_at(float(np.sqrt(share * _reach(own))))


UNSTRETCHED = PairReference((), ReferenceDistribution(), (ReferenceDistribution(),) * 2)


def _reach(reference: ReferenceDistribution) -> float:
    """Return the square of the number of the likelihood's standard errors that the 95% region reaches."""
    return reference.ratio * reference.quantile(0.05) ** 2


@quiet
def pair_reference(source: Source, profiles: Sequence[Profile], own: Sequence[ReferenceDistribution]) -> PairReference:
    """Return the reference for two foci from each one's `own`."""
    if refusal := own[0].refusal or own[1].refusal:
        raise NoIntervalError(refusal)
    widest = max(own, key=lambda reference: replace(reference, ratio=1.0).drop(0.05))
    ratios, notes = np.array([each.ratio for each in own]), tuple(dict.fromkeys(own[0].notes + own[1].notes))
    df = min(each.df for each in own)
    common = ReferenceDistribution(widest.observations, widest.residual_df, df, ratios.max(), notes, numerator_df=2)
    if ratios[0] == ratios[1] or not all(each.is_regular for each in profiles):
        return PairReference(profiles, common, (common, common))
    model, allowed = _covariances(source, profiles)
    common = replace(common, ratio=float(max(*ratios, *linalg.eigvalsh(allowed, model))))
    # The stretch keeps the model's correlation, so both foci are widened until the region holds the fit's ellipse.
    ratios = ratios * max(1, *linalg.eigvalsh(allowed, model * np.sqrt(np.outer(ratios, ratios))))
    surer, other = np.argsort(ratios)
    narrow = replace(common, ratio=float(ratios[surer]), df=own[surer].df)
    wide = replace(common, ratio=float(ratios[other]))
    is_unimodal = not any(each.other_peaks or each.focus.may_branch for each in profiles)
    if is_unimodal and np.sqrt(_reach(narrow) * _reach(wide)) < _WORTH_STRETCHING * _reach(common):
        return PairReference(profiles, narrow, (wide, narrow) if surer else (narrow, wide))
    return PairReference(profiles, common, (common, common))


def _covariances(source: Source, profiles: Sequence[Profile]) -> tuple[Array, Array]:
    """Return the foci's covariance by the likelihood, and the one that their references allow for.

    The second comes from the ratio of variances in three directions. The foci are in the likelihood's standard errors.
    """
    first = profiles[0]
    gradients = np.concatenate([each.focus.gradient(first.peak_theta[None]) for each in profiles])
    root = np.linalg.qr((gradients @ first.likelihood.basis @ first.mode.spread).T).R
    one, other = np.linalg.solve(root.T, gradients)
    a, b, both = (
        profile_reference(
            source, Profile(first.likelihood, LinearFocus("a mix of the foci", weights), first.modes)
        ).ratio
        for weights in (one, other, one + other)
    )
    root, cross = root / np.linalg.norm(root, axis=0), both - (a + b) / 2
    return root.T @ root, root.T @ np.array([[a, cross], [cross, b]]) @ root
