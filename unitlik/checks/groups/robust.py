"""Robust variances of the groups' own values, with the small-sample corrections that many contrasts need.

The sandwich is CR2 for clusters and HC3 for rows (see `inference.leverage`). Its degrees of freedom match its variance
under the model to a Wishart's, as in Pustejovsky and Tipton (2018).
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import special

from unitlik.focus.base import Focus
from unitlik.inference.leverage import cluster_codes, cluster_leverages, sandwich_df, whitened_again
from unitlik.inference.robust import holding
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array, blocks, quiet

# Directions with less than this share of the largest information are left out.
_SINGULAR = 1e-7
# A focus has a robust variance if this share of its model variance shows in the residuals.
_LEAST_CHECKED = 0.75
# The exact degrees of freedom are found with up to so many products, counting at least so many clusters for the memory.
_MOST_PRODUCTS, _FEWEST_COUNTED = 2e8, 100


class RobustFoci:
    """Some foci one Newton step from `theta`. `clusters` are the terms' codes, or None for single rows."""

    @quiet
    def __init__(self, likelihood: Likelihood, theta: Array, foci: Sequence[Focus], clusters: Array | None) -> None:
        # One outlier has nearly all the observed information on a variance, which would pass for a leverage of 1.
        variances = {likelihood.structure.dispersion, *likelihood.structure.dispersions}
        unused = variances - {place for each in foci for place in each.uses}
        basis = holding(likelihood, likelihood.basis, [each for each in unused if each is not None])
        _, gradient, hessian = likelihood.derivatives(theta[None], basis, 2)
        eigenvalues, directions = np.linalg.eigh(-hessian[0])
        kept = eigenvalues > _SINGULAR * eigenvalues.max()
        whitening = directions[:, kept] / np.sqrt(eigenvalues[kept])
        basis, step = basis @ whitening, gradient[0] @ whitening
        gradients = np.array([each.gradient(theta[None])[0] for each in foci]) @ basis
        self.positions = np.array([each.position(theta[None])[0] for each in foci]) + gradients @ step
        self.model_covariance = gradients @ gradients.T

        # The information of a Cox model's rows adds up to a little less than the whole.
        of_basis, of_moves = whitened_again(
            likelihood.term_derivatives(theta, basis, rows) for rows in blocks(likelihood.n_terms, len(step))
        )
        self._gradients = gradients = gradients @ of_moves
        terms, step = partial(likelihood.term_derivatives, theta, basis @ of_basis), step @ of_moves
        self._parts = [
            part._replace(scores=part.scores - part.leverages * (part.axes @ step))
            for part in cluster_leverages(terms, len(step), *cluster_codes(likelihood, clusters))
        ]
        power = 1 if clusters is None else 0.5
        self.covariance = np.sum([part.covariance(gradients, power) for part in self._parts], axis=0)
        checked = sum(
            np.einsum("mrg,mr,m->g", (part.axes @ gradients.T) ** 2, part.checked, part.repeats) for part in self._parts
        )
        self.has_variance = checked > _LEAST_CHECKED * (gradients**2).sum(axis=1)
        """Whether each focus rests on several clusters, so that their spread says how sure it is."""

    def df(self, contrasts: Array) -> float:
        """Return the degrees of freedom of the covariance of some contrasts of the foci, (G, q)."""
        gradients = np.linalg.qr(self._gradients.T @ contrasts).Q.T
        clusters = max(sum(len(part.repeats) for part in self._parts), _FEWEST_COUNTED)
        if clusters * gradients.size**2 <= _MOST_PRODUCTS:
            return sandwich_df(self._parts, gradients)
        size, total = len(gradients), 0.0
        for part in self._parts:
            moves, inflation, repeats = part.axes @ gradients.T, part.inflation, part.repeats
            products, shares = moves @ moves.transpose(0, 2, 1), part.checked.clip(min=0)
            # The inflation stands in for the covariances between clusters. That errs low, unless they are equal.
            lengths, inflated = np.diagonal(products, axis1=1, axis2=2), shares * inflation
            total += np.einsum("mrs,mr,ms,m->", products**2, shares, inflated, repeats)
            total += repeats @ ((lengths * shares).sum(axis=1) * (lengths * inflated).sum(axis=1))
        return size * (size + 1) / total

    def ratio_and_df(self, which: int) -> tuple[float, float]:
        """Return one focus's robust variance over the model's, and its degrees of freedom."""
        ratio = self.covariance[which, which] / self.model_covariance[which, which]
        return float(ratio), max(self.df(np.eye(len(self.positions))[:, [which]]), 1.0)

    def equality_test(self) -> tuple[float, int, float, float]:
        """Return Wald's statistic for equal foci, its df, its denominator's, and Hotelling's p-value."""
        contrasts = np.diff(np.eye(len(self.positions))[:, self.has_variance], axis=1)
        size = contrasts.shape[1]
        wishart = self.df(contrasts) if size else 0.0
        if not size or (denominator := wishart - size + 1) < 1:
            return np.nan, size, np.nan, np.nan
        gaps = self.positions @ contrasts
        statistic = float(gaps @ np.linalg.pinv(contrasts.T @ self.covariance @ contrasts, hermitian=True) @ gaps)
        return (
            statistic,
            size,
            denominator,
            float(special.fdtrc(size, denominator, statistic * denominator / wishart / size)),
        )
