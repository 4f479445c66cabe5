"""The starts of `MultiStart` for a black box: a likelihood about which nothing is known.

Starts are the user's, then scattered points that beat their nearest neighbours (topographical search; Törn and
Viitanen 1992), then the peaks along each parameter's axis. Each is followed by `Bhhh`, and only one that leads
somewhere new is finished.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import spatial, special, stats

from unitlik.errors import SearchError
from unitlik.inference.solver.bhhh import Bhhh, BhhhResult, Unbounded
from unitlik.inference.solver.black_box_scale import (
    MANY_PARAMETERS,
    SAME_VALUE,
    SpikeError,
    at_maximum,
    start_loglik,
)
from unitlik.inference.solver.geometry import norms, valid_loglik
from unitlik.inference.solver.multistart import IRRELEVANT_DROP, MultiStart
from unitlik.inference.solver.safeguarded import ON_ITS_WAY
from unitlik.likelihood.base import Likelihood, Parameter
from unitlik.models.black_box import BlackBox
from unitlik.models.limits import continued
from unitlik.numerics.arrays import Array, quiet, scattered

# Rows × parameters up to which other modes are always looked for. Above it, only a suspect maximum prompts that.
AFFORDABLE = 20_000
_FEW_ROWS_PER_PARAMETER = 15
_SCATTERED_STARTS = 8  # and one more for each parameter
# A maximum on a bound, with standard errors below this share of the first one's, has collapsed onto one row.
_COLLAPSED = 1e-3
# A smaller rise along an axis is rounding.
_LEAST_RISE = 1e-9
# Multiples of a positive parameter: an extreme and a milder one towards 0, and the same towards infinity.
_SCALE_PROBES = 1e-12, 1e-6, 1e8, 1e4
# A parameter that grows by this factor from its start may be on its way to infinity.
_DIVERGING = 1e3


@quiet
def set_up(initial: BlackBox, given: Array) -> tuple[BlackBox, list[BlackBox], bool]:
    """Return the likelihood set up at its highest maximum, the same at lower ones, and whether any were looked for.

    It is maximised from its start, from those `given`, and from others where that is affordable or called for.
    """
    size = len(initial.start)
    initial, first = _first_search(initial)
    bhhh = Bhhh(initial.function, initial.bounds)
    maxima = MultiStart(start_loglik, _no_valley, SAME_VALUE)
    maxima.follow([initial.start], lambda start: at_maximum(replace(initial, moderate=start), first))
    maxima.follow(given, lambda start: at_maximum(replace(initial, moderate=start), bhhh.run(start)))
    found, climb = maxima.found, partial(_new_maximum, initial, maxima)
    suspect = not found or found[0].expansion is None
    search = size <= MANY_PARAMETERS and initial.n_terms * size <= AFFORDABLE * (50 if suspect else 1)
    spread_out = given
    if search or (found and found[0].sparsity is not None):
        spread_out = _scattered_starts(found[0] if found else initial)
    maxima.follow(spread_out if search else (), climb)
    if not found:
        raise maxima.failure or AssertionError
    for _ in range(3 * search):
        # Moving one parameter at a time finds what scattering them all does not, such as a better change point.
        highest = max(found, key=start_loglik)
        maxima.follow(_axis_starts(highest), climb)
        if maxima.top < start_loglik(highest) + SAME_VALUE:
            break
    best, *others = maxima.distinct()
    restarts = [each.start for each in others]
    if initial.n_terms < _FEW_ROWS_PER_PARAMETER * size and size > 1 and best.hints.smooth is None:
        # In a small sample, a branch of the profile that has no mode of its own can rise above the main one.
        restarts += list(spread_out[:2])
    return replace(best, restarts=np.array(restarts), parameters=_with_scales(best)), others, search


def _first_search(initial: BlackBox) -> tuple[BlackBox, BhhhResult]:
    """Return the likelihood, extrapolated in any parameter that has a limit at infinity, and a search from its start.

    A t distribution's degrees of freedom are such a parameter. If calls are costly, a search shows which to try.
    """
    size, (lower, upper) = len(initial.start), initial.bounds
    candidates, first = (lower >= 0) & (upper == np.inf), None
    if size > MANY_PARAMETERS or initial.n_terms * size > AFFORDABLE:
        first = Bhhh(initial.function, initial.bounds).run(initial.start)
        candidates &= first.theta > _DIVERGING * np.maximum(initial.start, 1)
    function = initial.function
    for place in np.flatnonzero(candidates):
        with suppress(SearchError):
            function = continued(function, initial.start, int(place))
    if first is not None and function is initial.function:
        return initial, first
    return replace(initial, function=function), Bhhh(function, initial.bounds).run(initial.start)


def _with_scales(likelihood: BlackBox) -> tuple[Parameter, ...]:
    """Mark as scales the positive parameters at both of whose ends the likelihood falls without limit."""
    parameters = list(likelihood.parameters)
    for place in np.flatnonzero((likelihood.bounds[0] == 0) & (likelihood.bounds[1] == np.inf)):
        points = np.tile(likelihood.start, (4, 1))
        points[:, place] *= _SCALE_PROBES
        with suppress(SearchError):
            small, large = likelihood.loglik(points).reshape(2, 2)
            if -np.inf < small[0] < small[1] - 5 and (large[0] < large[1] - 5 or large[1] == -np.inf):
                parameters[place] = Parameter.scale(parameters[place].name)
    return tuple(parameters)


def _reached(theta: Array, found: list[BlackBox], distance: float) -> bool:
    return any(norms(each.coordinates(theta - each.start)) < distance for each in found)


def _no_valley(lower: BlackBox, higher: BlackBox) -> bool:
    """Return whether no valley lies between two maxima, as when they are two places on one plateau."""
    between = lower.loglik(lower.start + np.outer([0.1, 0.5], higher.start - lower.start))
    return not (between.min() < start_loglik(lower) - SAME_VALUE)


def _new_maximum(initial: BlackBox, maxima: MultiStart[BlackBox], start: Array) -> BlackBox | None:
    """Return the maximum that a start leads to, if it is new and may matter."""
    found, top = maxima.found, maxima.top
    result = Bhhh(initial.function, initial.bounds, lambda theta: _reached(theta, found, ON_ITS_WAY)).run(start)
    # A search that did not converge is on its way to a limit, which matters only if it is higher.
    matters = result.whitening is not None and result.loglik > top - IRRELEVANT_DROP
    if not (result.loglik > top + SAME_VALUE or (matters and not _reached(result.theta, found, ON_ITS_WAY))):
        return None
    diverges = not matters and (np.abs(result.theta) > _DIVERGING * np.maximum(np.abs(start), 1)).any()
    if diverges and not found and isinstance(maxima.failure, SpikeError):
        return None  # it is on its way up the same spike, which takes long
    other = at_maximum(replace(initial, moderate=start), result)
    # A component that shrinks onto one row has no maximum: it is only stopped by a bound such as 1e-6.
    on_bound = (other.start == np.array(other.bounds)).any()
    return None if found and on_bound and (other.steps < _COLLAPSED * found[0].steps).any() else other


def _around(likelihood: Likelihood, shares: Array, spread: Array, uniform: Array) -> Array:
    """Turn numbers between 0 and 1 into points around the start or, where `uniform`, anywhere between two bounds."""
    space = Unbounded(likelihood.bounds)
    centre = space.free(likelihood.start)
    # One row's worth of information spans about the spread of the data.
    reach = norms(likelihood.basis) * np.sqrt(likelihood.n_terms) / np.abs(space.rate(centre))
    reach = np.maximum(reach, np.abs(space.free(likelihood.neutral) - centre) / 3)
    away = special.ndtri(shares) * reach * spread
    away = np.where(space.one, 3 * np.tanh(away / 3), away)
    return space.theta(np.where(space.both & uniform, special.logit(shares), centre + away))


def _logliks(likelihood: Likelihood, points: Array) -> Array:
    def height(theta: Array) -> float:
        try:
            return valid_loglik(likelihood, theta)
        except SearchError:
            return -np.inf

    return np.nan_to_num([height(theta) for theta in points], posinf=-np.inf, neginf=-np.inf)


def _scattered_starts(likelihood: Likelihood) -> Array:
    """Return promising starts: of many points at many distances, those that beat their nearest neighbours."""
    size = len(likelihood.start)
    draws = special.ndtr(scattered(min(60 + 30 * size, 250), size + 1))
    uniform = np.arange(len(draws))[:, None] % 3 > 0
    points = np.r_[[likelihood.start], _around(likelihood, draws[:, 1:], 0.5 * 100 ** draws[:, :1] ** 2, uniform)]
    heights, ranks = _logliks(likelihood, points), stats.rankdata(points, axis=0)
    neighbours = spatial.KDTree(ranks).query(ranks, 3 if size == 1 else 4)[1]
    peaks = np.flatnonzero((heights >= heights[neighbours].max(axis=1)) & np.isfinite(heights))
    peaks = peaks[peaks > 0]
    return points[peaks[np.argsort(-heights[peaks])][: _SCATTERED_STARTS + size]]


def _axis_starts(likelihood: Likelihood) -> list[Array]:
    """Return the best other peaks on the lines along which one parameter moves from the start."""
    start, count = likelihood.start, 40 if likelihood.hints.smooth is None else 300
    shares = (np.arange(count)[:, None] + 0.5) / count
    values = np.sort(
        np.r_[[start], _around(likelihood, shares, 1 / np.sqrt(shares * (1 - shares)), np.array(True))], axis=0
    )
    starts = []
    for place, alone in enumerate(np.eye(len(start), dtype=bool)):
        points = np.where(alone, values, start)
        heights = _logliks(likelihood, points)
        rise = np.diff(heights, prepend=-np.inf, append=np.inf)
        peaks = np.flatnonzero((rise[:-1] > _LEAST_RISE) & (rise[1:] <= 0) & (values[:, place] != start[place]))
        starts += list(points[peaks[np.argsort(-heights[peaks])][:2]])
    return starts
