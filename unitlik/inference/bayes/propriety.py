"""Detecting an improper posterior before any integral is tried."""

import numpy as np
from scipy import linalg

from unitlik.inference.bayes.bayesian import improper
from unitlik.inference.bayes.space import Space
from unitlik.inference.profile import Profile
from unitlik.inference.solver.geometry import norms
from unitlik.inference.solver.modes import modes_of
from unitlik.inference.solver.trust_region import TrustRegion
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.wrappers import Wrapper
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import INVOLVED

FAR = np.array([1e4, 1e7])
"""Two distances, in natural steps, at which a tail is compared with itself."""
_FAR_IN_LOGS = np.array([14.0, 20.0])  # the same for a bounded parameter, on its log or logit scale


def check_proper(space: Space, profile: Profile) -> None:
    """Raise if the posterior does not vanish along some parameter, or along a ridge of those with flat priors."""
    prior, likelihood = space.prior, profile.likelihood
    names = np.array(prior.names)
    unbounded = prior.flat & prior.doubtful
    if profile.mode.flat.size and unbounded.any():
        basis, lengths = likelihood.basis, norms(likelihood.basis)
        held = ~unbounded & (lengths > 0)
        basis = basis @ linalg.null_space(basis[held] / lengths[held, None]) if held.any() else basis
        if basis.size:
            basis[held] = 0
            flat = TrustRegion(Wrapper(likelihood, basis=basis), likelihood.neutral).run().flat
            if flat.size:
                raise improper(list(names[unbounded & (norms(basis @ flat) > INVOLVED * norms(basis))]))
    u, steps = space.place(prior.typical(likelihood.neutral)[0] if profile.mode.flat.size else profile.mode.theta)
    check_tails(space, u, steps)


def has_light_tails(likelihood: Likelihood | None) -> bool:
    """Return whether it is concave with a finite maximum, and so falls fast enough for any flat prior."""
    if likelihood is None or not likelihood.concave or likelihood.structure.variance_parameters:
        return False
    return not modes_of(likelihood)[0].flat.size


def check_tails(space: Space, u: Array, steps: Array) -> None:
    """Raise if, far along one coordinate from a point, the mass in each further decade does not shrink."""
    doubtful = np.flatnonzero(space.prior.doubtful[space.free])
    if not len(doubtful):
        return
    bounded = np.isin(doubtful, space.bounded)
    distances = np.where(bounded[:, None], _FAR_IN_LOGS, steps[doubtful, None] * FAR)
    moves = np.eye(len(u))[doubtful][:, None, None, :] * (distances[:, None, :, None] * [[[-1]], [[1]]])
    heights = space.log_density(u + np.r_[np.zeros((1, len(u))), moves.reshape(-1, len(u))])
    near, far = np.moveaxis(heights[1:].reshape(-1, 2, 2), -1, 0)
    # A plateau that is hundreds of units down comes from a likelihood that clips its probabilities.
    level = (far + np.where(bounded, 0, np.log(FAR[1] / FAR[0]))[:, None] > near - 0.05) & (far > heights[0] - 300)
    if np.isfinite(heights[0]) and level.any():
        raise improper([space.prior.names[slot] for slot in space.free[doubtful[level.any(axis=1)]]])
