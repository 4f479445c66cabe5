"""Satterthwaite's (1946) degrees of freedom for the estimated variance of a focus.

An estimate v of a variance is taken to be a multiple of χ² on 2 v² / var(v) degrees of freedom. Here that is worked
out for variance components, as by Giesbrecht and Burns (1985), and for clusters, as by Bell and McCaffrey (2002).
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from unitlik.errors import SearchError
from unitlik.inference.leverage import ClusterLeverages, cluster_codes, cluster_leverages, sandwich_df, whitened_again
from unitlik.inference.profile import Profile
from unitlik.inference.reference import ReferenceDistribution
from unitlik.likelihood.base import Likelihood, TermDerivatives, VarianceComponents
from unitlik.likelihood.capabilities import variance_components_of
from unitlik.numerics.arrays import Array, blocks
from unitlik.numerics.tolerances import ROUNDING

# With more degrees of freedom than this, it does not matter where they are measured or how exactly.
PLENTY = 1000
_FEWEST_DF = 0.05
# The least share of its value to which a variance is taken to fall without its bound.
_LEAST_SHARE = 1e-6
# The relative change in the degrees of freedom, or the change in the profile, below which either has stopped.
_STEADY = 1e-3
# In standard errors: where the ends of the interval are looked for.
_DISTANCES = 1.9 * 1.4 ** np.arange(30)


class _Sample(NamedTuple):
    """The one normal sample whose variance is as well known as that of the focus."""

    size: float
    df: float
    unbounded_variance: Callable[[], float]
    """Gives the variance after a scoring step that ignores the bounds, as a share of the present one."""


def _equivalent_sample(components: VarianceComponents, gradient: Array) -> _Sample:
    covariance = np.linalg.pinv(components.information, hermitian=True)
    along = gradient @ components.directions
    tangent = covariance @ along
    # The derivatives, in each variance, of log v and of what REML adds to the log-likelihood.
    sensitivity = -(components.slopes @ tangent) @ tangent / (tangent @ along)
    restriction = -np.einsum("kij,ij->k", components.slopes, covariance) / 2
    response = np.linalg.pinv(components.variance_information, ROUNDING, hermitian=True) @ np.nan_to_num(sensitivity)
    size = 2 / max(response @ sensitivity, ROUNDING)
    df = max(size * (1 - response @ restriction), _FEWEST_DF)
    return _Sample(size, df, lambda: 1 + response @ np.nan_to_num(components.score()))


def _sample_at(profile: Profile, t: float) -> _Sample | None:
    theta = profile.path(np.array([t]))
    components = variance_components_of(profile.likelihood, theta[0]) if np.isfinite(theta).all() else None
    if components is None:
        return None
    found = _equivalent_sample(components, profile.focus.level(theta, np.array([t])).gradient[0])
    return found if np.isfinite(found[:2]).all() else None


def components_reference(profile: Profile) -> ReferenceDistribution | None:
    """Return the F reference of a focus in a model with variance components, or None if it has none.

    The degrees of freedom are those at the ends of the 95% interval. At the estimate a variance of 0 can give
    nearly all the weight to one group, and so leave none.
    """
    centre = None if profile.is_flat else _sample_at(profile, profile.anchor)
    if centre is None:
        return None
    size, df = centre[:2] if centre.df > PLENTY else _at_ends(profile, centre)
    share = float(np.clip(centre.unbounded_variance(), _LEAST_SHARE, 1)) if np.isfinite(profile.peak) else 1.0
    # If a variance is held at 0, the peak would be this much higher without that bound. Measuring drops from there
    # reproduces the t test. It counts for less where the estimate has fewer df than the ends of the interval.
    truncation = centre.size / 2 * (share - 1 - np.log(share)) * min(centre.df / df, 1) * (centre.df > _FEWEST_DF)
    return ReferenceDistribution(
        float(size), float(df), float(df), truncation=float(truncation), floor=1.0, origin="Satterthwaite"
    )


def _root_drop(sample: _Sample) -> float:
    """Return the square root of the drop for a 95% interval."""
    return np.sqrt(ReferenceDistribution(sample.size, sample.df, sample.df).drop(0.05))


def _at_ends(profile: Profile, centre: _Sample) -> Array:
    """Return the mean size and degrees of freedom at the two ends."""
    usual = profile.anchor + profile.step * np.r_[-_DISTANCES[:2], _DISTANCES[:2]]
    if profile.has_one_ridge:
        with suppress(SearchError):  # solved together, they cost little more than one does
            profile.path(usual[(profile.focus.limits[0] < usual) & (usual < profile.focus.limits[1])])
    return np.mean([_at_end(profile, centre, side) for side in (-1, 1)], axis=0)


def _at_end(profile: Profile, sample: _Sample, side: int) -> Array:
    """Return the size and degrees of freedom at the place where the profile first drops as far as they demand."""
    inner, shortfall, inner_height = np.array(sample[:2]), _root_drop(sample), np.inf
    for t in profile.anchor + side * profile.step * _DISTANCES:
        found = _sample_at(profile, t) if profile.focus.limits[0] < t < profile.focus.limits[1] else None
        if found is None:
            break
        height = profile.pooled(np.array([t]))[0]
        outer, excess = np.array(found[:2]), np.sqrt(max(-height, 0)) - _root_drop(found)
        if excess >= 0:
            return outer + (inner - outer) * excess / (excess + shortfall)
        # A profile that has levelled off, as under separation, has no end on this side.
        if np.allclose(outer, inner, rtol=_STEADY) or abs(height - inner_height) < _STEADY:
            return outer
        inner, shortfall, inner_height = outer, -excess, height
    return inner


class ClusterVariance(NamedTuple):
    """The bias-reduced (CR2) variance of an estimate, as a multiple of the model's."""

    ratio: float
    df: float
    largest_unchecked: float
    """The largest share of the variance that lies in one cluster's own parameters, so that no residual shows it."""


class ClusterVariances:
    """Those of any foci of one fit, where `basis` whitens the information at `theta`.

    No `clusters` means one for each observation, which is HC2. What no residual can check takes the model's own
    variance.
    """

    def __init__(self, likelihood: Likelihood, theta: Array, basis: Array, clusters: Array | None) -> None:
        self.likelihood, self.theta, self.basis, self.clusters = likelihood, theta, basis, clusters
        self._codes, self._copies = cluster_codes(likelihood, clusters)

    @cached_property
    def _leverages(self) -> tuple[Array, list[ClusterLeverages]]:
        """Return the matrix that takes a tangent to the leverages' own basis, and the leverages."""
        whole = _without_negative_information(self.likelihood.term_derivatives(self.theta, self.basis))
        of_basis, of_moves = whitened_again([whole])

        def terms(rows: Array) -> TermDerivatives:
            return TermDerivatives(whole.design[rows] @ of_basis, whole.score[rows], whole.information[rows])

        return of_moves, list(cluster_leverages(terms, len(of_moves), self._codes, self._copies))

    def of(self, tangent: Array) -> ClusterVariance:
        """Return the variance of a move along `basis @ tangent`."""
        tangent, size, copies = tangent / np.linalg.norm(tangent), len(tangent), self._copies
        if many := _if_many(self.likelihood, self.theta, self.basis @ tangent, self._codes, copies, size):
            return many
        tangent = tangent @ self._leverages[0]
        variance, largest_unchecked, parts = 0.0, 0.0, self._leverages[1]
        for part in parts:
            unchecked = ((part.axes @ tangent) ** 2 * (part.inflation == 0)).sum(axis=1)
            variance += part.covariance(tangent[None]).item() + unchecked.sum()
            largest_unchecked = max(largest_unchecked, unchecked.max())
        total = float(tangent @ tangent)
        df = np.clip(sandwich_df(parts, tangent[None] / np.sqrt(total)), 1, copies.sum() - 1)
        return ClusterVariance(float(variance), float(df), float(largest_unchecked / total))


def _if_many(
    likelihood: Likelihood, theta: Array, direction: Array, codes: Array, copies: Array, n_parameters: int
) -> ClusterVariance | None:
    """Return the plain sandwich if so many clusters share the information that none has any leverage."""
    if copies.sum() < max(PLENTY, 200 * n_parameters):
        return None
    parts = [likelihood.term_derivatives(theta, direction[:, None], rows) for rows in blocks(likelihood.n_terms)]
    curvatures = [_without_negative_information(part).hessians().ravel() for part in parts]
    shares = np.bincount(codes, -np.concatenate(curvatures))
    pulls = np.bincount(codes, np.concatenate([part.gradients()[:, 0] for part in parts]))
    df = shares.sum() ** 2 / np.sum(shares**2 / copies)
    return ClusterVariance(float(np.sum(pulls**2 / copies)), float(df), 0.0) if df > PLENTY else None


def _without_negative_information(terms: TermDerivatives) -> TermDerivatives:
    if terms.information.shape[1] == 1:
        return terms._replace(information=terms.information.clip(0))
    # Eigenvalues in the predictors' own units would change with those units. Along the whitening basis they do not.
    span, root = np.linalg.qr(terms.design.swapaxes(1, 2))
    sizes, axes = np.linalg.eigh(root @ terms.information @ root.swapaxes(1, 2))
    information = axes * sizes.clip(0)[:, None] @ axes.swapaxes(1, 2)
    return TermDerivatives(span.swapaxes(1, 2), (root @ terms.score[..., None])[..., 0], information)
