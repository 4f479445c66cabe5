"""The log-likelihood of each bin to second order, and what is left of it once its own baselines are maximised out.

With gradient g and information H, split into the fit's parameters 1 and the baselines 2, what is left has the gradient
g₁ - H₁₂ H₂₂⁻¹ g₂ and the information H₁₁ - H₁₂ H₂₂⁻¹ H₂₁: the Schur complement (Golub and Van Loan 2013).
"""

from typing import NamedTuple

import numpy as np

from unitlik.likelihood.base import TermDerivatives
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import TINY

NO_INFORMATION = 1e-7
"""A share of the information below which a direction counts as absent."""


class ProfiledBins(NamedTuple):
    """K bins. Of the f columns of their designs, the first q are the fit's parameters, and the rest their own."""

    gradients: Array
    """(K, q)."""
    informations: Array
    """(K, q, q)."""
    follow: Array
    """(K, f, q): a move of the parameters, with the move of the bin's baselines that goes with it."""
    own_steps: Array
    """(K, f): the step of the baselines alone."""
    own_covariances: Array
    own_gain: float
    """Twice the gain in log-likelihood from those steps."""
    own_df: int

    @property
    def information(self) -> Array:
        return self.informations.sum(axis=0)

    def step(self, changes: Array) -> tuple[Array, float]:
        """Return each bin's Newton step, (K, f), and twice its gain. `changes`, (K, q, S), are further parameters."""
        n_bins, size, _ = changes.shape
        lengths = np.sqrt((changes**2).sum(axis=(0, 1))).clip(TINY)
        maps = np.concatenate([np.broadcast_to(np.eye(size), (n_bins, size, size)), changes / lengths], axis=2)
        gradient = np.einsum("bq,bqs->s", self.gradients, maps)
        step = inverse((maps.swapaxes(1, 2) @ self.informations @ maps).sum(axis=0)) @ gradient
        return self.own_steps + self.follow @ maps @ step, float(gradient @ step) + self.own_gain


class BinDerivatives:
    """Each bin's terms, and the sums of their derivatives."""

    def __init__(self, terms: list[TermDerivatives]) -> None:
        self.terms, gradients, informations = terms, [], []
        for design, score, information in terms:
            flat = design.reshape(score.size, -1)
            gradients.append(score.ravel() @ flat)
            informations.append(flat.T @ np.einsum("nkl,nlf->nkf", information, design).reshape(flat.shape))
        self.gradients, self.informations = np.array(gradients), np.array(informations)

    def swept(self, size: int, n_own: int) -> ProfiledBins:
        """Maximise out the `n_own` columns that follow the first `size`. Any others are held still."""
        own, whole = slice(size, size + n_own), self.informations
        covariances = np.zeros(whole.shape)
        covariances[:, own, own] = inverse(whole[:, own, own])
        follow = np.eye(whole.shape[1], size) - covariances @ whole[..., :size]
        steps = np.einsum("bfg,bg->bf", covariances, self.gradients)
        return ProfiledBins(
            np.einsum("bf,bfq->bq", self.gradients, follow),
            follow.swapaxes(1, 2) @ whole @ follow,
            follow,
            steps,
            covariances,
            float((steps * self.gradients).sum()),
            round((covariances * whole).sum()),
        )


def whiten(information: Array) -> Array:
    """Return directions along which the information is the identity, with columns of 0 for those that have none."""
    sizes, axes = np.linalg.eigh(information)
    kept = sizes > NO_INFORMATION * sizes.max(axis=-1, keepdims=True, initial=TINY)
    return axes / np.sqrt(np.where(kept, sizes, np.inf))[..., None, :]


def inverse(information: Array) -> Array:
    root = whiten(information)
    return root @ root.swapaxes(-1, -2)


def times(design: Array, moves: Array) -> Array:
    """Return `design @ moves` as one product, not one for each term."""
    return (design.reshape(-1, design.shape[2]) @ moves).reshape(*design.shape[:2], *moves.shape[1:])


def residuals(terms: TermDerivatives, step: Array) -> Array:
    """Return the terms' scores after a step."""
    return terms.score - np.einsum("nkl,nl->nk", terms.information, times(terms.design, step))
