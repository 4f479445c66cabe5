"""Maximising a bin's own baselines out of its terms, to second order."""

from typing import NamedTuple

import numpy as np

from unitlik.likelihood.base import TermDerivatives
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import TINY

NO_INFORMATION = 1e-7
"""A share of the information below which a direction counts as absent."""


class Swept(NamedTuple):
    """One bin's terms, with its own baselines maximised out."""

    rows: Array
    terms: TermDerivatives
    gradient: Array
    information: Array
    own_design: Array
    """(n, k, r): the baselines' design, whitened."""
    own_moves: Array
    """(m, r): how those columns move the baselines' levels."""
    own_gradient: Array
    own_cross: Array
    """(r, q): their information with the fit's parameters."""


def whiten(information: Array) -> Array:
    """Return directions along which the information is the identity, leaving out those that have none."""
    sizes, axes = np.linalg.eigh(information)
    kept = sizes > NO_INFORMATION * max(sizes.max(initial=0), TINY)
    return axes[:, kept] / np.sqrt(sizes[kept])


def inverse(information: Array) -> Array:
    root = whiten(information)
    return root @ root.T


def times(design: Array, moves: Array) -> Array:
    """Return `design @ moves` as one product, not one for each term."""
    return (design.reshape(design.shape[0] * design.shape[1], -1) @ moves).reshape(*design.shape[:2], *moves.shape[1:])


def residuals(terms: TermDerivatives, step: Array) -> Array:
    return terms.score - np.einsum("nkl,nl->nk", terms.information, times(terms.design, step))


def sweep(rows: Array, terms: TermDerivatives, size: int, n_baselines: int, values: Array | None) -> Swept:
    """The design has `size` columns for the parameters, then the baselines. With `values`, each baseline is a line."""
    design, score, information = terms
    own = design[..., size : size + n_baselines]
    if values is not None and n_baselines and not np.isnan(values).all():
        line = np.nan_to_num(values - np.nanmean(values))
        if np.nanmax(values) > np.nanmin(values):
            own = np.concatenate([own, own * (line / line.std())[:, None, None]], axis=2)
    n_rows, width = design.shape[0] * design.shape[1], design.shape[2]
    weighted = np.einsum("nkl,nlr->nkr", information, own).reshape(n_rows, own.shape[2])
    whitening = whiten(weighted.T @ own.reshape(weighted.shape))
    cross = whitening.T @ (weighted.T @ design.reshape(n_rows, width))[:, :size]
    own, weighted = (own.reshape(weighted.shape) @ whitening), weighted @ whitening
    own_gradient = score.ravel() @ own
    flat = design.reshape(n_rows, width)[:, :size] - own @ cross
    design, score = flat.reshape(*score.shape, size), score - (weighted @ own_gradient).reshape(score.shape)
    total = flat.T @ np.einsum("nkl,nlq->nkq", information, design).reshape(flat.shape)
    return Swept(
        rows,
        TermDerivatives(design, score, information),
        score.ravel() @ flat,
        total,
        own.reshape(*score.shape, own.shape[1]),
        whitening[:n_baselines],
        own_gradient,
        cross,
    )
