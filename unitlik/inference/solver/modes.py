"""The distinct local maxima of a model's likelihood, with the focus free or held on some levels.

The model's own starts are followed together, and `TrustRegion` finishes those that may lead somewhere new.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from unitlik.errors import SearchError
from unitlik.focus.base import Focus
from unitlik.inference.solver.continuation import maximum_on_level
from unitlik.inference.solver.geometry import in_frame, norms, valid_loglik
from unitlik.inference.solver.multistart import MultiStart
from unitlik.inference.solver.newton import BatchedNewton
from unitlik.inference.solver.safeguarded import Ends, climbed, peaks_of
from unitlik.inference.solver.trust_region import Maximum, TrustRegion
from unitlik.likelihood.base import Likelihood, coordinates
from unitlik.likelihood.wrappers import Wrapper
from unitlik.numerics.arrays import Array, quiet, scattered
from unitlik.numerics.tolerances import ROUNDING, TIE, TINY

# Maxima of one height are the same if they are within so many standard errors.
_SAME_PLACE = 0.01
_VALUE_ROUNDING = 1e-13
AMPLE = 10
"""With fewer observations than this for each parameter, maxima can have small basins, so every start is followed."""
STARTS_PER_SAMPLED = 3
# Starts towards infinity: their number, their scatter in natural lengths, and the share of the way that they cover.
_STARTS_TOWARDS, _SCATTER, _PART_OF_WAY = 32, 3, 0.3
# How far the steep ones among them move a typical row's predictor, in its own standard errors.
_STEEP_LENGTHS = 2.5, 25
# Steeper starts: the factor by which each is stretched, and their scatter in standard errors.
_STRETCHES, _STEEPER_SCATTER = np.geomspace(1, 3, 12), 0.7
# An infinite parameter has a huge standard error, so for that scatter each is capped at so many natural lengths.
_WIDEST_ERROR = 10
# A start is profiled for at most so many steps, or until Newton's decrement is this small.
_PROFILING_STEPS, _PROFILED = 12, 0.05


class LevelSearch(NamedTuple):
    """Where to look for maxima with the focus at t, and one that is known there."""

    t: float
    starts: Sequence[Array]
    known: Maximum | None
    spare: Sequence[Array] = ()
    """More starts, for if any start on any level leads somewhere new."""
    is_remote: bool = False
    """Whether the known maximum is too low for any interval or picture. Only a start that passes it is finished."""


def sampled(likelihood: Likelihood, count: int, turn: int) -> Array:
    """Return which of so many starts to follow first, where others have already shown just one maximum.

    Each `turn` takes different ones. The rest are needed only if one of these leads somewhere new.
    """
    if count < 2 * STARTS_PER_SAMPLED or likelihood.n_terms < AMPLE * likelihood.basis.shape[1]:
        return np.ones(count, bool)
    # A model's trial values come in a short cycle, so a run of starts is more varied than every third.
    return np.roll(np.arange(count) < count / STARTS_PER_SAMPLED, turn * (count // STARTS_PER_SAMPLED))


def starts_towards(likelihood: Likelihood, limit: Maximum) -> Array:
    """Return starts about the first part of the way to a maximum at infinity, and steep ones in nearby directions."""
    basis, neutral = likelihood.basis, likelihood.neutral
    way, scatter = coordinates(likelihood, limit.theta - neutral), scattered(_STARTS_TOWARDS, basis.shape[1])
    along = _SCATTER * scatter + np.outer(np.linspace(0, _PART_OF_WAY, len(scatter)), way)
    turned = way / max(norms(way), TINY) + scatter / np.sqrt(len(way))
    lengths = np.geomspace(*_STEEP_LENGTHS, len(scatter)) * np.sqrt(likelihood.n_terms)
    return neutral + np.r_[along, lengths[:, None] * turned] @ basis.T


def steeper_starts(likelihood: Likelihood, mode: Maximum) -> Array:
    """Return starts that are scattered about a maximum, and then stretched away from the neutral point."""
    spread = mode.spread * np.minimum(1, _WIDEST_ERROR / norms(mode.spread.T))
    around = _STEEPER_SCATTER * scattered(len(_STRETCHES), spread.shape[1]) @ (likelihood.basis @ spread).T
    return likelihood.neutral + _STRETCHES[:, None] * (mode.theta + around - likelihood.neutral)


def profiled(likelihood: Likelihood, starts: Array, held: Array) -> Array:
    """Return starts in which all but the `held` parameters are roughly at their best, and so on a ridge already."""
    others = Wrapper(likelihood, basis=likelihood.basis[:, ~likelihood.basis[held].any(axis=0)])
    newton, moved = BatchedNewton(others, safeguarded=True), starts.copy()
    with suppress(np.linalg.LinAlgError):  # they serve as starts wherever they have got to
        for steps in newton.steps(starts, _PROFILING_STEPS):
            moved[steps.which] = steps.theta.clip(*likelihood.bounds)
            newton.finish(steps.decrement < _PROFILED)
    return moved


def modes_of(likelihood: Likelihood) -> list[Maximum]:
    """Return `find_modes`, searching once for each likelihood however many foci ask."""
    if likelihood._modes is None:
        likelihood._modes = find_modes(likelihood)
    return likelihood._modes


@quiet
def find_modes(likelihood: Likelihood, extra_starts: Iterable[Array] = (), own_starts: bool = True) -> list[Maximum]:
    """Return the distinct local maxima that matter, best first. `own_starts` are the likelihood's further ones."""
    first = _first_maximum(likelihood)
    restarts = likelihood.starts() if own_starts and first.loglik <= likelihood.hints.unimodal_above else ()
    return climb_from(likelihood, [*restarts, *extra_starts], [first])


def climb_from(likelihood: Likelihood, starts: Sequence[Array], known: Sequence[Maximum]) -> list[Maximum]:
    """Return the distinct maxima, best first, among some that are known and those to which the starts lead."""
    size, search = len(likelihood.start), MultiStart(_height, partial(_same, likelihood), TIE / 100, list(known))
    ends = climbed(likelihood, np.reshape(starts, (-1, size)), peaks_of([known] * len(starts), size))
    promising = _promising(ends, search.found)
    search.follow(promising, partial(_maximum_if_valid, likelihood))
    return search.distinct()


def modes_on_levels(likelihood: Likelihood, focus: Focus, levels: Sequence[LevelSearch]) -> list[list[Maximum]]:
    """Return each level's maxima of distinct heights, best first, with the known one among them."""
    searches = [MultiStart(_height, _same_height, TIE, [each.known] if each.known else []) for each in levels]
    level_of = np.repeat(np.arange(len(levels)), [len(each.starts) for each in levels])
    starts = np.reshape([start for each in levels for start in each.starts], (-1, len(likelihood.start)))
    t = np.array([each.t for each in levels])[level_of]
    peaks = peaks_of([search.found for search in searches], len(likelihood.start))[level_of]
    ends = climbed(likelihood, starts, peaks, [focus], t[:, None])
    if not ends.known.all() and any(len(each.spare) for each in levels):
        every = [each._replace(starts=[*each.starts, *each.spare], spare=()) for each in levels]
        return modes_on_levels(likelihood, focus, every)
    for number, (level, search) in enumerate(zip(levels, searches, strict=True)):
        behind = ends.reached <= search.top + TIE if level.is_remote else False
        promising = _promising(ends.at((level_of == number) & np.logical_not(behind)), search.found)
        search.follow(promising, partial(maximum_on_level, likelihood, focus, level.t))
    return [search.distinct(np.inf) for search in searches]


def _maximum_if_valid(likelihood: Likelihood, start: Array) -> Maximum | None:
    return TrustRegion(likelihood, start).run() if np.isfinite(valid_loglik(likelihood, start)) else None


def _promising(ends: Ends, found: list[Maximum]) -> Iterator[Array]:
    """Yield the points worth finishing, judging each by what has been `found` when its turn comes."""
    for row in np.flatnonzero(~ends.known).tolist():
        if not any(ends.reaches(row, each) for each in found):
            yield ends.theta[row]


def _first_maximum(likelihood: Likelihood) -> Maximum:
    try:
        point = TrustRegion(likelihood, likelihood.start).run()
    except SearchError:
        if np.array_equal(likelihood.neutral, likelihood.start):
            raise
        return TrustRegion(likelihood, likelihood.neutral).run()
    if point.flat.size and not np.array_equal(likelihood.neutral, likelihood.start):
        # A start that is already on its way to infinity may be so far out that rounding blurs the other parameters.
        with suppress(SearchError):
            again = TrustRegion(likelihood, likelihood.neutral).run()
            return again if again.loglik > point.loglik - TIE else point
    return point


def _height(point: Maximum) -> float:
    return point.loglik


def _same_height(point: Maximum, other: Maximum) -> bool:
    return abs(point.loglik - other.loglik) <= TIE + ROUNDING * abs(other.loglik)


def _same(likelihood: Likelihood, point: Maximum, other: Maximum) -> bool:
    if abs(point.loglik - other.loglik) > 10 * TIE + _VALUE_ROUNDING * abs(other.loglik):
        return False
    apart = in_frame(likelihood, other.frame, point.theta - other.theta)
    return bool(other.flat.size or norms(apart) < _SAME_PLACE)


class BranchFinder:
    """Finds the separate pieces of a level set, as of a product, from the focus on rays from the mode.

    It does not evaluate the likelihood. `basis` should whiten the curvature at `centre`.
    """

    def __init__(self, focus: Focus, centre: Array, basis: Array) -> None:
        used = basis[focus.uses]
        _, sizes, span = np.linalg.svd(used / norms(used).clip(TINY)[:, None], full_matrices=False)
        span = span[sizes > ROUNDING]
        rays = scattered(1 if len(span) == 1 else 16, len(span))
        self.rays = np.r_[rays, -rays] / np.tile(norms(rays), 2)[:, None]
        self.radii = np.r_[0, np.geomspace(0.25, 60, 19)]
        self.points = centre + (self.rays @ span @ basis.T)[:, None, :] * self.radii[:, None]
        self.positions = focus.position(self.points.reshape(-1, len(centre))).reshape(self.points.shape[:2])

    def starts(self, t: float) -> list[Array]:
        """Return a point beside each piece of the level t that comes near enough to the mode to compete."""
        above = self.positions - t
        rays, places = np.nonzero(above[:, :-1] * above[:, 1:] < 0)
        share = np.nan_to_num(above[rays, places] / (above[rays, places] - above[rays, places + 1]))
        radii = self.radii[places] + share * np.diff(self.radii)[places]
        chosen: list[int] = []
        for each in np.argsort(radii):
            # A crossing near or beyond the tangent plane at a chosen one is on the same piece, or hidden by it.
            depths = radii[each] * self.rays[rays[chosen]] @ self.rays[rays[each]]
            if radii[each] < 2 * radii.min() + 1 and len(chosen) < 4 and (depths < 0.5 * radii[chosen]).all():
                chosen.append(int(each))
        return list(self.points[rays[chosen], places[chosen] + 1])
