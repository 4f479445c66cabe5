"""Finding the likelihood's maxima, and places from which to look for other ridges."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from unitlik.errors import SearchError
from unitlik.focus.base import Focus
from unitlik.inference.solver.geometry import norms, valid_loglik
from unitlik.inference.solver.trust_region import Maximum, TrustRegion
from unitlik.likelihood.base import Likelihood, coordinates
from unitlik.numerics.arrays import Array, quiet, scattered
from unitlik.numerics.tolerances import TIE, TINY

# A mode this far below the best cannot reach any curve that is drawn or any interval.
_HOPELESS = 50


def modes_of(likelihood: Likelihood) -> list[Maximum]:
    """Return `find_modes`, searching once for each likelihood however many foci ask."""
    if likelihood._modes is None:
        likelihood._modes = find_modes(likelihood)
    return likelihood._modes


@quiet
def find_modes(likelihood: Likelihood, extra_starts: Iterable[Array] = ()) -> list[Maximum]:
    """Return the distinct local maxima that matter, best first."""
    found = [_climb(likelihood)]
    restarts = () if found[0].loglik > likelihood.hints.unimodal_above else likelihood.starts()
    for start in [*restarts, *extra_starts]:
        if np.isfinite(valid_loglik(likelihood, start)):
            with suppress(SearchError):
                point = TrustRegion(likelihood, start).run()
                if not any(_same(likelihood, point, other) for other in found):
                    found.append(point)
    # Of maxima that tie, such as a mixture's with its labels switched, the one nearest to the start leads.
    best = max(point.loglik for point in found)
    found.sort(key=lambda point: -point.loglik if point.loglik < best - TIE / 100 else -np.inf)
    return [point for point in found if point.loglik >= found[0].loglik - _HOPELESS]


def _climb(likelihood: Likelihood) -> Maximum:
    try:
        point = TrustRegion(likelihood, likelihood.start).run()
    except SearchError:
        if np.array_equal(likelihood.neutral, likelihood.start):
            raise
        return TrustRegion(likelihood, likelihood.neutral).run()
    if point.flat.size and not np.array_equal(likelihood.neutral, likelihood.start):
        # A start that has already run away may be so far out that rounding blurs the other parameters.
        with suppress(SearchError):
            again = TrustRegion(likelihood, likelihood.neutral).run()
            return again if again.loglik > point.loglik - TIE else point
    return point


def _same(likelihood: Likelihood, point: Maximum, other: Maximum) -> bool:
    if abs(point.loglik - other.loglik) > 10 * TIE + 1e-13 * abs(other.loglik):
        return False
    apart = np.linalg.solve(other.frame, coordinates(likelihood, point.theta - other.theta))
    return bool(other.flat.size or norms(apart) < 0.01)


class BranchFinder:
    """Values of a curved focus on rays from the mode. They show other sheets of a level, at no cost in data."""

    def __init__(self, focus: Focus, centre: Array, basis: Array) -> None:
        used = basis[focus.uses]
        _, sizes, span = np.linalg.svd(used / norms(used).clip(TINY)[:, None], full_matrices=False)
        span = span[sizes > 1e-12]
        rays = scattered(1 if len(span) == 1 else 16, len(span))
        self.rays = np.r_[rays, -rays] / np.tile(norms(rays), 2)[:, None]
        self.radii = np.r_[0, np.geomspace(0.25, 60, 19)]
        self.points = centre + (self.rays @ span @ basis.T)[:, None, :] * self.radii[:, None]
        self.positions = focus.position(self.points.reshape(-1, len(centre))).reshape(self.points.shape[:2])

    def starts(self, t: float) -> list[Array]:
        """Return a point beside each sheet of the level t that comes near enough to the mode to compete."""
        above = self.positions - t
        rays, places = np.nonzero(above[:, :-1] * above[:, 1:] < 0)
        share = np.nan_to_num(above[rays, places] / (above[rays, places] - above[rays, places + 1]))
        radii = self.radii[places] + share * np.diff(self.radii)[places]
        chosen: list[int] = []
        for each in np.argsort(radii):
            # A crossing that is not well short of a sheet's tangent plane is on that sheet, or behind it.
            depths = radii[each] * self.rays[rays[chosen]] @ self.rays[rays[each]]
            if radii[each] < 2 * radii.min() + 1 and len(chosen) < 4 and (depths < 0.5 * radii[chosen]).all():
                chosen.append(int(each))
        return list(self.points[rays[chosen], places[chosen] + 1])
