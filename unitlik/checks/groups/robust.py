"""Robust variances of the groups' own values, with the small-sample corrections that many contrasts need.

The sandwich is CR2 for clusters (Bell and McCaffrey 2002) and HC3 for rows (MacKinnon and White 1985). Its degrees
of freedom match its variance under the model to a Wishart's, as in Pustejovsky and Tipton (2018).

`inference.satterthwaite.cluster_variance` is the counterpart for one focus at the maximum. It has Bell and McCaffrey's
exact degrees of freedom, which do not extend to several contrasts, and takes HC2 for rows.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from unitlik.checks.leave_out import unit_sums
from unitlik.focus.base import Focus
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array, blocks, quiet

# A cluster with all but this share of the information in some direction leaves no residual there.
_NO_RESIDUAL = 1e-6
# Directions with less than this share of the largest information are left out.
_SINGULAR = 1e-7
# A focus has a robust variance if this share of its model variance shows in the residuals.
_LEAST_CHECKED = 0.75


class _Clusters(NamedTuple):
    """Some clusters, each along the eigenvectors of its information."""

    loadings: Array
    """(m, r, G): how each eigenvector moves each focus."""
    leverages: Array
    scores: Array
    repeats: Array
    """(m,): how many identical clusters each stands for."""


class RobustFoci:
    """Some foci one Newton step from `theta`. `clusters` are the terms' codes, or None for single rows."""

    @quiet
    def __init__(self, likelihood: Likelihood, theta: Array, foci: Sequence[Focus], clusters: Array | None) -> None:
        basis = likelihood.basis
        if likelihood.structure.dispersion is not None and not any(
            likelihood.structure.dispersion in each.uses for each in foci
        ):
            basis = basis[:, basis[likelihood.structure.dispersion] == 0]
        _, gradient, hessian = likelihood.derivatives(theta[None], basis, 2)
        eigenvalues, directions = np.linalg.eigh(-hessian[0])
        kept = eigenvalues > _SINGULAR * eigenvalues.max()
        whitening = directions[:, kept] / np.sqrt(eigenvalues[kept])
        self._likelihood, self._theta, self._basis = likelihood, theta, basis @ whitening
        self._step = gradient[0] @ whitening
        self._focus_gradients = np.array([each.gradient(theta[None])[0] for each in foci]) @ self._basis
        self.positions = np.array([each.position(theta[None])[0] for each in foci]) + self._focus_gradients @ self._step
        self._parts = list(self._by_cluster(clusters))

        shares = [(each.loadings**2, each.leverages * (each.leverages < 1 - _NO_RESIDUAL)) for each in self._parts]
        self.model_covariance = self._focus_gradients @ self._focus_gradients.T
        checked = sum(
            np.einsum("mrg,mr,m->g", *each, part.repeats) for each, part in zip(shares, self._parts, strict=True)
        )
        self.has_variance = checked > _LEAST_CHECKED * self.model_covariance.diagonal()
        """Whether each focus rests on several clusters, so that their spread says how sure it is."""
        self.covariance = np.zeros_like(self.model_covariance)
        power = 1 if clusters is None else 0.5
        for part in self._parts:
            pulls = np.einsum("mrg,mr->mg", part.loadings, part.scores * _inflation(part.leverages) ** power)
            self.covariance += (pulls.T * part.repeats) @ pulls

    def _by_cluster(self, clusters: Array | None) -> Iterator[_Clusters]:
        likelihood, theta, basis = self._likelihood, self._theta, self._basis
        if clusters is None:
            for rows in blocks(likelihood.n_terms, basis.shape[1]):
                design, score, information = likelihood.term_derivatives(theta, basis, rows)
                repeats = np.where(likelihood.counts[rows] > 0, likelihood.counts[rows], 1)
                directions, root = np.linalg.qr(design.transpose(0, 2, 1))
                own = root @ information @ root.transpose(0, 2, 1) / repeats[:, None, None]
                yield self._diagonalised(directions, (root @ score[..., None])[..., 0] / repeats[:, None], own, repeats)
            return
        order = np.argsort(clusters, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(clusters[order])) + 1):
            terms = likelihood.term_derivatives(theta, basis, members)
            directions = np.linalg.qr(terms.design.reshape(-1, basis.shape[1]).T)[0]
            yield self._diagonalised(
                directions[None], *unit_sums(terms._replace(design=terms.design @ directions), 1), np.ones(1)
            )

    def _diagonalised(self, directions: Array, score: Array, information: Array, repeats: Array) -> _Clusters:
        """Take clusters whose scores and informations are along the orthonormal columns of `directions`, (m, q, r)."""
        leverages, vectors = np.linalg.eigh(information)
        axes = (directions @ vectors).transpose(0, 2, 1)
        residuals = np.einsum("mr,mrs->ms", score, vectors) - leverages * (axes @ self._step)
        return _Clusters(axes @ self._focus_gradients.T, leverages, residuals, repeats)

    def df(self, contrasts: Array) -> float:
        """Return the degrees of freedom of the covariance of some contrasts of the foci, (G, q)."""
        size = contrasts.shape[1]
        whitened = contrasts @ linalg.inv(linalg.cholesky(contrasts.T @ self.model_covariance @ contrasts))
        total = 0.0
        for loadings, leverages, _, repeats in self._parts:
            moves = loadings @ whitened
            products, shares = moves @ moves.transpose(0, 2, 1), leverages.clip(min=0) * (_inflation(leverages) > 0)
            # The inflation approximates the covariances between clusters' residuals. For equal clusters it is exact.
            lengths, inflated = np.diagonal(products, axis1=1, axis2=2), shares * _inflation(leverages)
            total += np.einsum("mrs,mr,ms,m->", products**2, shares, inflated, repeats)
            total += repeats @ ((lengths * shares).sum(axis=1) * (lengths * inflated).sum(axis=1))
        return size * (size + 1) / total

    def ratio_and_df(self, which: int) -> tuple[float, float]:
        """Return one focus's robust variance over the model's, and its degrees of freedom."""
        ratio = self.covariance[which, which] / self.model_covariance[which, which]
        return float(ratio), self.df(np.eye(len(self.positions))[:, [which]])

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


def _inflation(leverages: Array) -> Array:
    return np.where(leverages < 1 - _NO_RESIDUAL, 1 / np.maximum(1 - leverages, _NO_RESIDUAL), 0)
