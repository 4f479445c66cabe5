"""The expected information of the linear mixed model that a GLMM resembles (Breslow and Clayton 1993).

A group's working responses have the covariance V = ZGZ' + W⁻¹, where W holds the rows' information at the predicted
effects. A negative binomial's alpha adds to W⁻¹, as a residual variance would. Woodbury's identity gives
V⁻¹ = W - WZKZ'W, with K = G (I + Z'WZG)⁻¹, so nothing larger than d × d is inverted.
"""

from typing import NamedTuple

import numpy as np

from unitlik.models.glmm.groups import Groups
from unitlik.numerics.arrays import Array


class WorkingInformation(NamedTuple):
    coefficients: Array
    """X'V⁻¹X."""
    slopes: Array
    """Its derivative in each variance: alpha first if there is one, and then the entries of G."""
    variances: Array
    """tr(V⁻¹ dV V⁻¹ dV) / 2."""


def working_information(
    groups: Groups, weights: Array, fixed: Array, random: Array, covariance: Array, patterns: Array, has_alpha: bool
) -> WorkingInformation:
    """`patterns`, (k, d, d), are what the entries of the `covariance` G add to it."""
    weighted = weights[:, None] * random
    own = groups.products(weighted, random)
    kernel = covariance @ np.linalg.inv(np.eye(len(covariance)) + own @ covariance)
    shrunk = np.einsum("ni,nij->nj", weighted, kernel[groups.codes])

    def solved(design: Array) -> Array:
        """Return V⁻¹ times a design."""
        return weights[:, None] * design - np.einsum(
            "nj,njq->nq", shrunk, groups.products(weighted, design)[groups.codes]
        )

    on_fixed, on_random = solved(fixed), solved(random)
    across = groups.products(random, on_fixed)
    within = patterns[:, None] @ groups.products(random, on_random)
    slopes = -across.reshape(-1, fixed.shape[1]).T @ (patterns[:, None] @ across).reshape(
        len(patterns), -1, fixed.shape[1]
    )
    traces = np.einsum("kmij,lmji->kl", within, within)
    if has_alpha:
        square = groups.products(shrunk, weighted)
        alone = weights @ (weights - 2 * (shrunk * weighted).sum(axis=1)) + np.einsum("mij,mji->", square, square)
        mixed = np.tensordot(patterns, on_random.T @ on_random)
        traces = np.block([[alone, mixed], [mixed[:, None], traces]])
        slopes = np.r_[-(on_fixed.T @ on_fixed)[None], slopes]
    return WorkingInformation(fixed.T @ on_fixed, slopes, traces / 2)
