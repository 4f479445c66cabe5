"""Which units hold up an estimate: each one's share of the information on the focus.

With the profile's tangent v, a unit whose information is H has the share v'Hv / Σ v'Hv.
"""

import numpy as np

from unitlik.checks.analysis import Analysis
from unitlik.inference.robust import whitening_basis
from unitlik.numerics.arrays import Array, blocks, quiet


@quiet
def information_shares(analysis: Analysis) -> Array:
    """Return shares that add up to 1, or NaN if the estimate is at a limit and so has no information.

    They split the information along the profile's tangent, which needs no refit. For least squares they are the
    squares of the weights that the estimate gives to the responses, and so the units' shares of its variance.
    """
    profile, likelihood = analysis.profile, analysis.source.likelihood
    if not (profile.is_regular or profile.mode.on_boundary) or profile.peak != profile.anchor:
        return np.full(len(analysis.units), np.nan)
    theta, basis = profile.peak_theta, whitening_basis(profile)
    tangent = basis @ (profile.focus.gradient(theta[None]) @ basis).T
    parts = [likelihood.term_derivatives(theta, tangent, rows).hessians() for rows in blocks(likelihood.n_terms)]
    information = analysis.units.total(np.concatenate(parts).ravel())
    return information / information.sum()
