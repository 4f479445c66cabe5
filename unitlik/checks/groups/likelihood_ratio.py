"""Is the focus common to the groups? The likelihood ratio against one value for each, in real and simulated data."""

from collections.abc import Callable

import numpy as np
from scipy import linalg, special

from unitlik.checks.groups.equal_foci import best_with_equal_foci
from unitlik.checks.groups.fits import GroupFits
from unitlik.checks.groups.split import split_likelihood
from unitlik.checks.quick_fit import maximum
from unitlik.checks.tolerances import NO_INFORMATION
from unitlik.likelihood.base import Likelihood, coordinates
from unitlik.likelihood.interaction import GroupLayout
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import NEGLIGIBLE

Draw = Callable[[np.random.Generator], Likelihood]


@quiet
def likelihood_ratio(fits: GroupFits) -> float:
    common = fits.common_mode.loglik
    if fits.averaged:
        starts = [fits.split.start, fits.layout.common(fits.common.neutral)]
        common = best_with_equal_foci(fits.split, [fits.foci[code] for code in fits.profiles], starts)
    return max(2 * (fits.modes[0].loglik - common), 0.0)


def tail(statistic: float, df: int, denominator: float) -> float:
    """Refer a statistic to χ², or over its `df` to F."""
    if denominator == np.inf:
        return float(special.chdtrc(df, statistic))
    return float(special.fdtrc(df, denominator, statistic / df))


def simulated_statistic(draw: Draw, layout: GroupLayout, codes: Array, rng: np.random.Generator) -> float:
    return quick_statistic(draw(rng), layout, codes)


def permuted_statistic(likelihood: Likelihood, layout: GroupLayout, codes: Array, rng: np.random.Generator) -> float:
    return quick_statistic(likelihood, layout, rng.permutation(codes))


@quiet
def quick_statistic(likelihood: Likelihood, layout: GroupLayout, codes: Array) -> float:
    """Return the statistic as replicates compute it. The real data must go the same way to be compared with them."""
    # Only the log-likelihoods are wanted, so Newton's steps may follow a small group's estimate towards infinity.
    common = maximum(likelihood, steps=30)
    apart = maximum(split_likelihood(likelihood, layout, codes, common.theta), steps=30)
    return max(2 * (apart.loglik - common.loglik), 0.0)


@quiet
def added_directions(fits: GroupFits) -> Array:
    """Return the directions that only `split` has, whitened by the information and orthogonal in it to the rest."""
    split, theta = fits.split, fits.layout.common(fits.common_mode.theta)
    information = -split.derivatives(theta[None], split.basis, 2).hessian[0]
    shared = coordinates(split, fits.layout.common(fits.common.basis.T))
    added = linalg.null_space(np.nan_to_num(shared @ information), NEGLIGIBLE)
    eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(added.T @ information @ added))
    return (
        split.basis
        @ added
        @ (vectors[:, eigenvalues > NO_INFORMATION] / np.sqrt(eigenvalues[eigenvalues > NO_INFORMATION]))
    )


@quiet
def statistic_and_control(
    common: Likelihood, theta: Array, layout: GroupLayout, codes: Array, added: Array, rng: np.random.Generator
) -> tuple[float, float]:
    """Return a simulated statistic, and a control variate that follows it closely.

    The control is the squared score less the information, whose mean is 0 at the parameters that drew the data.
    """
    drawn = common.simulate(theta, rng)
    _, score, hessian = split_likelihood(drawn, layout, codes, theta).derivatives(layout.common(theta)[None], added, 2)
    return quick_statistic(drawn, layout, codes), float(np.nan_to_num(score[0] @ score[0] + np.trace(hessian[0])))


def controlled_mean(statistics: Array, controls: Array) -> tuple[float, float]:
    """Return the statistics' mean and its standard error, from their regression on controls whose mean is 0."""
    design = np.c_[np.ones(len(controls)), controls]
    solver = np.linalg.pinv(design)
    residuals = statistics - design @ (solver @ statistics)
    return float(solver[0] @ statistics), float(np.linalg.norm(solver[0] * residuals))
