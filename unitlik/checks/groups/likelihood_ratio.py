"""Is the focus common to the groups? The likelihood ratio against one value for each, in real and simulated data."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, special

from unitlik.checks.groups.equal_foci import best_with_equal_foci
from unitlik.checks.groups.fits import GroupFits
from unitlik.checks.groups.split import split_likelihood
from unitlik.checks.quick_fit import derivatives_of, highest_points
from unitlik.checks.replicates import Failure
from unitlik.checks.tolerances import NO_INFORMATION
from unitlik.errors import SearchError
from unitlik.inference.solver.modes import modes_of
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


class GroupComparison(NamedTuple):
    """How replicates are split into groups, and whether the real data's common model has only one maximum."""

    layout: GroupLayout
    codes: Array
    has_one_mode: bool

    @classmethod
    def of(cls, fits: GroupFits) -> "GroupComparison":
        return cls(fits.layout, fits.codes, len(modes_of(fits.common)) == 1)

    def split(self, likelihood: Likelihood, theta: Array) -> Likelihood:
        return split_likelihood(likelihood, self.layout, self.codes, theta)

    @quiet
    def statistics(self, replicates: Sequence[Likelihood]) -> list[float | Failure]:
        """Return those of data sets with one design."""
        found: list[Any] = highest_points(replicates, self.has_one_mode)
        fitted = [number for number, each in enumerate(found) if not isinstance(each, Failure)]
        splits = [self.split(replicates[number], found[number].theta) for number in fitted]
        for number, wider in zip(fitted, highest_points(splits, self.has_one_mode) if splits else (), strict=True):
            found[number] = wider if isinstance(wider, Failure) else max(2 * (wider.loglik - found[number].loglik), 0.0)
        return found

    def observed(self, likelihood: Likelihood) -> float:
        """Return that of the real data, which must go the same way to be compared with the others."""
        (found,) = self.statistics([likelihood])
        if isinstance(found, Failure):
            raise SearchError(found.reason)
        return found

    @quiet
    def with_controls(self, theta: Array, added: Array, drawn: Sequence[Likelihood]) -> list[Any]:
        """Return the statistics of data drawn at `theta`, each with a control variate that follows it closely.

        The control is the squared score less the information, whose mean is 0 at the parameters that drew the data.
        """
        splits, points = (
            [self.split(each, theta) for each in drawn],
            np.tile(self.layout.common(theta), (len(drawn), 1)),
        )
        _, score, hessian = derivatives_of(splits, np.arange(len(drawn)), points, added, 2)
        controls = np.nan_to_num((score * score).sum(axis=1) + np.trace(hessian, axis1=1, axis2=2)).tolist()
        pairs = zip(self.statistics(drawn), controls, strict=True)
        return [pair[0] if isinstance(pair[0], Failure) else pair for pair in pairs]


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


def controlled_mean(statistics: Array, controls: Array) -> tuple[float, float]:
    """Return the statistics' mean and its standard error, from their regression on controls whose mean is 0."""
    design = np.c_[np.ones(len(controls)), controls]
    solver = np.linalg.pinv(design)
    residuals = statistics - design @ (solver @ statistics)
    return float(solver[0] @ statistics), float(np.linalg.norm(solver[0] * residuals))
