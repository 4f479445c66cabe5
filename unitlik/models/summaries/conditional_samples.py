"""Samples whose summary is exactly the reported one, with weights that make them conditional draws.

Rejection keeps almost nothing, and a tolerance biases what it keeps. Here a sorted sample is a smooth function
of n + 1 standard normals, through its exponential spacings. With k summaries, k directions of those normals
are solved for and the rest are drawn. The weight is the normal density along the k, over the Jacobian.
This is conditional Monte Carlo (Trotter and Tukey 1956; Lindqvist and Taraldsen 2005).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import interpolate, optimize, special

from unitlik.models.regressions.density import LOG_ROOT_2PI
from unitlik.models.summaries.families import SummaryFamily, blom_scores
from unitlik.numerics.arrays import Array

_DEPENDENT = 1e-6
"""A summary follows from the others if they explain all but this share of its gradient."""
_SOLVED = 1e-3
"""In standard normal units: a Newton step or a radius this short ends the search."""
_ROUGH_FIT = 1e-3
"""The relative tolerance for parameters that only start a simulation."""
Summarise = Callable[[Array], Array]
"""From sorted samples, (N, n), to their summaries, (N, k)."""

_SCORES = np.linspace(-8, 8, 161)
_STEP = 1e-5
"""For forward differences in the standard normals."""


class ConflictError(ValueError):
    """No sample of the family has this summary, or none that can be found."""


class Draws(NamedTuple):
    scores: Array
    """Each value's normal score, which `Sampler.values` turns into the value."""
    log_weights: Array
    """Their exponentials sum to an unbiased estimate of the summary's density."""


def _scores(normals: Array) -> Array:
    sums = np.cumsum(special.log_ndtr(-normals), axis=1)
    return special.ndtri(sums[:, :-1] / sums[:, -1:]).clip(-8, 8)


class Sampler:
    """Draws at one value of the family's (m, s)."""

    def __init__(self, family: SummaryFamily, n: int, summarise: Summarise, target: Array, m: float, s: float) -> None:
        self.family, self.n, self.summarise, self.target = family, n, summarise, target
        # Tabulated once, since many of scipy's quantile functions are slow.
        linear = family.linear(family.quantile(_SCORES, m, s))
        usable = np.isfinite(linear)
        if usable.sum() < len(_SCORES) // 2:
            raise ConflictError
        self.quantile = interpolate.CubicSpline(_SCORES[usable], linear[usable])

    def values(self, scores: Array) -> Array:
        return self.family.value(self.quantile(scores))

    def residuals(self, normals: Array) -> Array:
        return self.summarise(self.values(_scores(normals))) - self.target

    def linearise(self, normals: Array) -> tuple[Array, Array]:
        """Return the directions, (k, n + 1), in which the summary moves, and a map from residuals to steps."""
        residuals = self.residuals(normals + _STEP * np.eye(self.n + 2, self.n + 1))
        slopes = (residuals[:-1] - residuals[-1]) / _STEP
        directions, triangle = np.linalg.qr(np.nan_to_num(slopes))
        if not (np.abs(triangle.diagonal()) > _DEPENDENT * np.linalg.norm(slopes, axis=0)).all():
            raise ConflictError
        return directions.T, np.linalg.inv(triangle)

    def _solve(self, rest: Array, start: Array, directions: Array, whiten: Array) -> tuple[Array, Array]:
        """Solve for each draw's steps along the directions, by damped Newton. A failure has the log Jacobian inf."""
        size, active = len(directions), np.arange(len(rest))
        lengths, log_jacobian = np.tile(start, (len(rest), 1)), np.full(len(rest), np.inf)
        residuals = self.residuals(rest + lengths @ directions) @ whiten
        radius = np.full(len(rest), 2.0)
        for _ in range(40):
            normals, residual = rest[active] + lengths[active] @ directions, residuals[active]
            shifted = self.residuals((normals[:, None] + _STEP * directions).reshape(-1, self.n + 1)) @ whiten
            jacobian = np.nan_to_num(shifted.reshape(-1, size, size) - residual[:, None]).transpose(0, 2, 1) / _STEP
            log_size = np.linalg.slogdet(jacobian)[1]
            regular = np.isfinite(log_size)
            step = np.zeros(residual.shape)
            step[regular] = -np.linalg.solve(jacobian[regular], residual[regular, :, None])[..., 0]
            distance = np.linalg.norm(step, axis=1)
            done = regular & (distance < _SOLVED)
            lengths[active[done]] += step[done]
            log_jacobian[active[done]] = log_size[done] - np.linalg.slogdet(whiten)[1]
            going = regular & ~done & (radius[active] > _SOLVED)
            active, step, distance = active[going], step[going], distance[going]
            if not len(active):
                break
            taken = np.minimum(distance, radius[active])
            trial = lengths[active] + step * (taken / distance)[:, None]
            tried = self.residuals(rest[active] + trial @ directions) @ whiten
            # Progress is measured by the Newton step, which no scaling of the summaries changes.
            better = np.linalg.norm(np.linalg.solve(jacobian[going], tried[..., None])[..., 0], axis=1) < distance
            lengths[active[better]], residuals[active[better]] = trial[better], tried[better]
            radius[active] = np.where(better, np.minimum(2 * radius[active], 4), taken / 3)
        return lengths, log_jacobian

    def likeliest(self) -> Array:
        """Return roughly the shortest normals that give the summary. Their squared length is a deviance."""
        normals, deviance = np.zeros(self.n + 1), np.inf
        for attempt in range(12):
            directions, whiten = self.linearise(normals)
            along = directions @ normals
            # Dropping all of the rest is right for a linear summary, and can overshoot for others.
            rests = np.outer([0, 0.5, 0.8, 1], normals - along @ directions)
            lengths, log_jacobian = self._solve(rests, along, directions, whiten)
            trials = rests + lengths @ directions
            squares = np.where(np.isfinite(log_jacobian), (trials**2).sum(axis=1), np.inf)
            if squares.min() == deviance == np.inf and attempt < 2:
                normals = trials[-1]
                continue
            if not squares.min() < deviance - 0.1:
                break
            normals, deviance = trials[np.argmin(squares)], squares.min()
            if deviance < 4:
                break
        if deviance == np.inf:
            raise ConflictError
        return normals

    def draw(self, size: int, rng: np.random.Generator) -> Draws:
        centre = self.likeliest()
        directions, whiten = self.linearise(centre)
        # Drawing about the likeliest sample, and weighting for it, keeps the weights even for an odd summary.
        shift = centre - centre @ directions.T @ directions
        noise = rng.standard_normal((size, self.n + 1))
        rest = shift + noise - noise @ directions.T @ directions
        lengths, log_jacobian = self._solve(rest, directions @ centre, directions, whiten)
        solved = np.isfinite(log_jacobian)
        if solved.mean() < 0.1:
            raise ConflictError
        log_weights = -(lengths**2).sum(axis=1) / 2 - len(directions) * LOG_ROOT_2PI - log_jacobian - np.log(size)
        log_weights -= noise @ shift + shift @ shift / 2
        # A draw that cannot meet the summary has weight 0, and any valid sample may stand in for it.
        return Draws(_scores(np.where(solved[:, None], rest + lengths @ directions, centre)), log_weights)


def matching_parameters(family: SummaryFamily, n: int, summarise: Summarise, target: Array, start: Array) -> Array:
    """Return the (m, s) at which an evenly spread sample comes closest to the summary."""
    scores, point = blom_scores(np.arange(1, n + 1), n), start

    def residuals(move: Array, origin: Array, whiten: Array) -> Array:
        m, s = origin + move * [family.unit(origin[1]), family.has_spread]
        return np.nan_to_num((summarise(family.quantile(scores, m, s)[None])[0] - target) @ whiten, nan=1e6)

    for attempt in range(3):
        sampler = Sampler(family, n, summarise, target, *point)
        try:
            whiten = sampler.linearise(np.zeros(n + 1))[1]
        except ConflictError:
            if attempt:
                raise
            raise ValueError(
                "one of the summaries follows from the others, or is not a smooth function of the data. Empty its cell"
            ) from None
        move = optimize.least_squares(
            residuals, np.zeros(2), args=(point, whiten), max_nfev=40, ftol=_ROUGH_FIT, xtol=_ROUGH_FIT
        ).x
        point = point + move * [family.unit(point[1]), family.has_spread]
        if np.abs(move).max() < 0.3:
            break
    return point
