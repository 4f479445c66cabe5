"""Is the focus common to the groups? The likelihood ratio against one value for each, in real and simulated data."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import linalg, special

from unitlik.checks.groups.equal_foci import best_with_equal_foci
from unitlik.checks.groups.fits import GroupFits
from unitlik.checks.groups.split import split_likelihood
from unitlik.checks.quick_fit import quick_fits
from unitlik.checks.tolerances import NO_INFORMATION
from unitlik.likelihood.base import Likelihood, coordinates
from unitlik.likelihood.interaction import GroupLayout
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import NEGLIGIBLE

Draw = Callable[[np.random.Generator], Likelihood]
Generators = Sequence[np.random.Generator]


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


def simulated_statistics(draw: Draw, layout: GroupLayout, codes: Array, generators: Generators) -> list[float]:
    return quick_statistics([draw(rng) for rng in generators], layout, codes)


def permuted_statistics(
    likelihood: Likelihood, layout: GroupLayout, codes: Array, generators: Generators
) -> list[float]:
    return [quick_statistics([likelihood], layout, rng.permutation(codes))[0] for rng in generators]


@quiet
def quick_statistics(replicates: Sequence[Likelihood], layout: GroupLayout, codes: Array) -> list[float]:
    """Return the statistics of data sets with one design. The real data must go the same way to be comparable."""
    common = quick_fits(replicates, heights_only=True)
    splits = [split_likelihood(each, layout, codes, fit.theta) for each, fit in zip(replicates, common, strict=True)]
    apart = quick_fits(splits, heights_only=True)
    return [max(2 * (wider.loglik - fit.loglik), 0.0) for wider, fit in zip(apart, common, strict=True)]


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
def statistics_and_controls(
    common: Likelihood, theta: Array, layout: GroupLayout, codes: Array, added: Array, generators: Generators
) -> list[tuple[float, float]]:
    """Return simulated statistics, each with a control variate that follows it closely.

    The control is the squared score less the information, whose mean is 0 at the parameters that drew the data.
    """
    drawn, controls = [common.simulate(theta, rng) for rng in generators], []
    for each in drawn:
        _, score, hessian = split_likelihood(each, layout, codes, theta).derivatives(
            layout.common(theta)[None], added, 2
        )
        controls.append(float(np.nan_to_num(score[0] @ score[0] + np.trace(hessian[0]))))
    return list(zip(quick_statistics(drawn, layout, codes), controls, strict=True))


def controlled_mean(statistics: Array, controls: Array) -> tuple[float, float]:
    """Return the statistics' mean and its standard error, from their regression on controls whose mean is 0."""
    design = np.c_[np.ones(len(controls)), controls]
    solver = np.linalg.pinv(design)
    residuals = statistics - design @ (solver @ statistics)
    return float(solver[0] @ statistics), float(np.linalg.norm(solver[0] * residuals))
