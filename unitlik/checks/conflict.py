"""What calibration compares where units have no distance, as under separation: their conflicts, with no further fit.

A unit's conflict is how far its curve rises above its height at the estimate.
The path is the profile's tangent at the estimate, with a free dispersion growing as it does in a linear
model. For linear models that is the profile itself. Real and simulated data go through the same function,
so the comparison is fair whatever the model.
"""

import numpy as np

from unitlik.checks.quick_fit import Estimate
from unitlik.checks.unit_table import searches_widely
from unitlik.focus.base import Focus
from unitlik.inference.profile import Profile
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.units import Units
from unitlik.numerics.arrays import Array, blocks, quiet

# Standard errors from the estimate: the plotted range, and the widest that the table of units searches.
_NEAR = np.array([0.0, -1, 1, -3, 3])
_FAR = np.append(0, np.outer([-1, 1], np.geomspace(0.25, 64, 17)))
# Outside these multiples of its rough variance, the focus's estimate is on a boundary or at infinity.
_LEAST_VARIANCE, _MOST_VARIANCE = 1e-12, 1e4


def _tangent(likelihood: Likelihood, focus: Focus, fit: Estimate, distances: Array) -> Array:
    """Return the parameters at so many standard errors from the estimate."""
    peak = fit.theta
    gradient = focus.gradient(peak[None])[0]
    spread, along, natural = fit.spread, gradient @ fit.spread, gradient @ likelihood.basis
    # An estimate at infinity or on a boundary has no tangent, so the profile itself is used.
    if not _LEAST_VARIANCE < (along @ along) / (natural @ natural) < _MOST_VARIANCE:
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
    return theta.clip(*likelihood.bounds)


@quiet
def conflicts(likelihood: Likelihood, focus: Focus, units: Units, fit: Estimate) -> Array:
    """Return how far each unit's curve rises above its height at the estimate."""
    distances = _FAR if searches_widely(likelihood, focus, units) else _NEAR
    theta = _tangent(likelihood, focus, fit, distances)
    heights, totals = np.empty(len(units)), np.zeros((len(theta), 0 if units.codes is None else len(units)))
    for rows in blocks(likelihood.n_terms, len(theta), 2**17):
        values = likelihood.terms(theta, rows)
        if units.codes is None:
            heights[rows] = np.fmax.reduce(values) - values[0]
        else:
            totals += [np.bincount(units.codes[rows], each, len(units)) for each in values]
    return heights if units.codes is None else np.fmax.reduce(totals) - totals[0]
