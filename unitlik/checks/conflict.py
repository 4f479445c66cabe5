"""The statistic that calibration compares: each unit's conflict, along a path that costs no further fit.

The path is the profile's tangent at the estimate, with a free dispersion growing as it does in a linear
model. For linear models that is the profile itself. Real and simulated data go through the same function,
so the comparison is fair whatever the model.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from unitlik.checks.unit_table import searches_widely
from unitlik.focus.base import Focus
from unitlik.inference.profile import Profile
from unitlik.inference.solver.geometry import in_bounds
from unitlik.inference.solver.modes import find_modes
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import LinearModel
from unitlik.likelihood.units import Units
from unitlik.numerics.arrays import Array, blocks, quiet

# Standard errors from the estimate: the plotted range, and the widest that the table of units searches.
_NEAR = np.array([0.0, -1, 1, -3, 3])
_FAR = np.append(0, np.outer([-1, 1], np.geomspace(0.25, 64, 17)))


class Maximum(NamedTuple):
    theta: Array
    loglik: float
    spread: Array
    """(p, r): directions that whiten the information."""


class SharedDesign(NamedTuple):
    """What simulated data sets can take from the real fit, where they differ from it only in their responses."""

    basis: Array
    spread: Array


@quiet
def maximum(likelihood: Likelihood, design: SharedDesign | None = None, steps: int = 8) -> Maximum:
    """Return a replicate's maximum, to a thousandth of a standard error.

    Simulated data start beside their maximum, where a few plain Newton steps cost a fraction of the
    general solver. Whatever is not that easy goes to the general solver.
    """
    if likelihood.concave:
        basis, theta, last = likelihood.basis if design is None else design.basis, likelihood.start, -np.inf
        # With more data, a Newton step from further away lands as close.
        bounded, close = _is_bounded(likelihood), min(max(1e-8 * likelihood.n_terms**2, 1e-5), 1e-2)
        if isinstance(likelihood, LinearModel):
            theta = likelihood.least_squares_estimate()
        elif design is not None and not bounded:
            theta = _approach(likelihood, design.spread, max(30 * close, 3e-2))
        for _ in range(steps):
            value, gradient, hessian = likelihood.derivatives(theta[None], basis, 2)
            root, failed = linalg.lapack.dpotrf(-hessian[0], clean=True)
            if failed or not value[0] > last:
                break
            inverse = linalg.lapack.dtrtri(root)[0]
            spread, score = basis @ inverse, gradient[0] @ inverse
            theta, last = theta + spread @ score, value[0]
            if bounded and not in_bounds(likelihood, theta):
                break
            if score @ score < close:
                return Maximum(theta, last + score @ score / 2, spread)
    mode = find_modes(likelihood)[0]
    return Maximum(mode.theta, mode.loglik, likelihood.basis @ mode.spread)


def _is_bounded(likelihood: Likelihood) -> bool:
    return any(each.lower > -np.inf or each.upper < np.inf for each in likelihood.parameters)


def _approach(likelihood: Likelihood, spread: Array, near: float) -> Array:
    """Go most of the way from the start with the real fit's curvature, which spares two Hessians."""
    theta = likelihood.start
    for _ in range(3):
        score = likelihood.derivatives(theta[None], spread, 1).gradient[0]
        if not score @ score < 20 + 3 * len(score):
            break
        theta = theta + spread @ score
        if score @ score < near:
            break
    return theta


def _tangent(likelihood: Likelihood, focus: Focus, top: Maximum, basis: Array, distances: Array) -> Array:
    """Return the parameters at so many standard errors from the estimate."""
    peak = top.theta
    gradient = focus.gradient(peak[None])[0]
    spread, along, natural = top.spread, gradient @ top.spread, gradient @ basis
    # An estimate at infinity or on a boundary has no tangent to go by.
    if not 1e-12 < (along @ along) / (natural @ natural) < 1e4:
        profile = Profile(likelihood, focus)
        t = np.clip(profile.anchor + profile.step * np.unique(distances.clip(-8, 8)), *focus.limits)
        return np.r_[[profile.peak_theta], profile.path(t)]
    moves = distances[:, None] * (spread @ along / np.sqrt(along @ along))
    theta = peak + moves
    for place, parameter in enumerate(likelihood.parameters):
        if parameter.is_scale and peak[place] > 0:
            theta[:, place] = peak[place] * np.exp(np.clip(moves[:, place] / peak[place], -30, 30))
    scale = likelihood.structure.dispersion
    if scale is not None and scale not in focus.uses:
        theta[:, scale] *= (1 + distances**2 / likelihood.counts.sum()) ** (
            1 / likelihood.structure.dispersion_exponent
        )
    return theta.clip(*likelihood.bounds) if _is_bounded(likelihood) else theta


@quiet
def conflicts(likelihood: Likelihood, focus: Focus, units: Units, design: SharedDesign | None = None) -> Array:
    """Fit the likelihood, and return how far each unit's curve rises above its height at the estimate."""
    basis = likelihood.basis if design is None else design.basis
    distances = _FAR if searches_widely(likelihood, units) else _NEAR
    theta = _tangent(likelihood, focus, maximum(likelihood, design), basis, distances)
    heights, totals = np.empty(len(units)), np.zeros((len(theta), 0 if units.codes is None else len(units)))
    for rows in blocks(likelihood.n_terms, len(theta), 2**17):
        values = likelihood.terms(theta, rows)
        if units.codes is None:
            heights[rows] = np.fmax.reduce(values) - values[0]
        else:
            totals += [np.bincount(units.codes[rows], each, len(units)) for each in values]
    return heights if units.codes is None else np.fmax.reduce(totals) - totals[0]
