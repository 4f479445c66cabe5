"""Places from which to look for other maxima of a likelihood about which nothing is known."""

import numpy as np
from scipy import spatial, special, stats

from unitlik.errors import SearchError
from unitlik.inference.solver.bhhh import Unbounded
from unitlik.inference.solver.geometry import norms, valid_loglik
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array, scattered

_CLIMBS = 8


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


def _heights(likelihood: Likelihood, points: Array) -> Array:
    def height(theta: Array) -> float:
        try:
            return valid_loglik(likelihood, theta)
        except SearchError:
            return -np.inf

    return np.nan_to_num([height(theta) for theta in points], posinf=-np.inf, neginf=-np.inf)


def scatter(likelihood: Likelihood) -> Array:
    """Return promising starts: of many points at many distances, those that beat their nearest neighbours."""
    size = len(likelihood.start)
    draws = special.ndtr(scattered(min(60 + 30 * size, 250), size + 1))
    uniform = np.arange(len(draws))[:, None] % 3 > 0
    points = np.r_[[likelihood.start], _around(likelihood, draws[:, 1:], 0.5 * 100 ** draws[:, :1] ** 2, uniform)]
    heights, ranks = _heights(likelihood, points), stats.rankdata(points, axis=0)
    neighbours = spatial.KDTree(ranks).query(ranks, 3 if size == 1 else 4)[1]
    peaks = np.flatnonzero((heights >= heights[neighbours].max(axis=1)) & np.isfinite(heights))
    peaks = peaks[peaks > 0]
    return points[peaks[np.argsort(-heights[peaks])][: _CLIMBS + size]]


def along_axes(likelihood: Likelihood) -> list[Array]:
    """Return the best other peaks on the lines along which one parameter moves from the start."""
    start, count = likelihood.start, 40 if likelihood.hints.smooth is None else 300
    shares = (np.arange(count)[:, None] + 0.5) / count
    values = np.sort(
        np.r_[[start], _around(likelihood, shares, 1 / np.sqrt(shares * (1 - shares)), np.array(True))], axis=0
    )
    starts = []
    for place, alone in enumerate(np.eye(len(start), dtype=bool)):
        points = np.where(alone, values, start)
        heights = _heights(likelihood, points)
        rise = np.diff(heights, prepend=-np.inf, append=np.inf)
        peaks = np.flatnonzero((rise[:-1] > 1e-9) & (rise[1:] <= 0) & (values[:, place] != start[place]))
        starts += list(points[peaks[np.argsort(-heights[peaks])][:2]])
    return starts
