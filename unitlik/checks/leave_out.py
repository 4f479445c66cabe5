"""What the estimates would be without each unit, for all units in one pass and with no refit."""

from collections.abc import Iterator

import numpy as np

from unitlik.arrays import Array, blocks, quiet
from unitlik.likelihood.base import Likelihood, TermDerivatives
from unitlik.likelihood.units import Units
from unitlik.marginal.geometry import norms
from unitlik.marginal.profile import Profile

# Keeps the step finite for a parameter that leaves with its unit.
_RIDGE = 1e-11
_ELEMENTS = 2**19


@quiet
def shifts(profile: Profile, units: Units) -> Array:
    """Return each unit's estimate without it, minus the estimate, in the focus's own values.

    It is one Newton step on the other units' likelihood, which is exact for linear models. It is NaN
    where the other units cannot estimate the focus.
    """
    likelihood, focus, theta = profile.likelihood, profile.focus, profile.peak_theta
    result = np.zeros(len(units))
    if np.isinf(profile.peak) or profile.is_flat:
        return result
    basis = likelihood.basis @ profile.mode.spread[:, profile.mode.flat.shape[1] :]
    scale = likelihood.dispersion
    if scale is not None and basis[scale].any():
        # The dispersion takes its own step, since a joint one would spoil the exact linear case.
        basis = basis @ np.linalg.svd(basis[[scale]])[2][1:].T
        basis[scale] = 0
    with_scale = scale is not None and scale in focus.uses
    if with_scale:
        relative = np.diag(theta)[scale][:, None]
        parts = [likelihood.term_derivatives(theta, relative, rows).gradients() for rows in blocks(likelihood.n_terms)]
        scale_scores = units.total(np.concatenate(parts)[:, 0])
        remaining = likelihood.counts.sum() - units.total(likelihood.counts)
    towards = focus.gradient(theta[None])[0] @ basis
    centre = focus.value(theta[None])[0]
    for which, steps, gains, variances in _newton_steps(likelihood, theta, basis, units, towards):
        moved = theta + steps @ basis.T
        if with_scale:
            exponent = likelihood.dispersion_exponent
            left = 1 - 2 * (scale_scores[which] / exponent + gains) / remaining[which]
            moved[:, scale] *= np.maximum(left, 0) ** (1 / exponent)
        estimable = np.abs(variances) <= 1e7 * norms(towards) ** 2
        result[which] = np.where(estimable, focus.value(np.clip(moved, *likelihood.bounds)) - centre, np.nan)
    return result


def _newton_steps(
    likelihood: Likelihood, theta: Array, basis: Array, units: Units, towards: Array
) -> Iterator[tuple[Array | slice, Array, Array, Array]]:
    """Yield units, their steps along a whitening `basis`, the steps' gains, and the focus's variance after."""
    size = basis.shape[1]
    if not size:
        yield slice(None), np.empty((len(units), 0)), np.zeros(len(units)), np.zeros(len(units))
        return
    depth = likelihood.term_derivatives(theta, basis, slice(0, 1)).score.shape[1]
    if units.codes is None:
        for rows in blocks(len(units), depth * size, _ELEMENTS):
            yield rows, *_steps(likelihood.term_derivatives(theta, basis, rows), 1, towards)
        return
    # Units with equally many terms make one stack of small systems.
    order = np.argsort(units.codes, kind="stable")
    lengths = np.bincount(units.codes, minlength=len(units))
    firsts = np.cumsum(lengths) - lengths
    for length in np.unique(lengths):
        alike, per_block = np.flatnonzero(lengths == length), _ELEMENTS // (length * depth * size)
        for which in np.array_split(alike, -(-len(alike) // max(per_block, 1))):
            rows = order[(firsts[which, None] + np.arange(length)).ravel()]
            if per_block:
                yield which, *_steps(likelihood.term_derivatives(theta, basis, rows), length, towards)
            else:
                parts = blocks(length, depth * size, _ELEMENTS)
                sums = [_sums(likelihood.term_derivatives(theta, basis, rows[some]), 1) for some in parts]
                gradients, informations = zip(*sums, strict=True)
                yield which, *_solve(np.sum(gradients, axis=0), np.sum(informations, axis=0), towards)


def _sums(terms: TermDerivatives, n_units: int) -> tuple[Array, Array]:
    """Return the gradient and the information of each unit, whose terms are consecutive."""
    design = terms.design.reshape(n_units, -1, terms.design.shape[-1])
    weighted = np.einsum("nkl,nlq->nkq", terms.information, terms.design).reshape(design.shape)
    return (terms.score.reshape(n_units, 1, -1) @ design)[:, 0], design.transpose(0, 2, 1) @ weighted


def _solve(gradient: Array, information: Array, towards: Array) -> tuple[Array, Array, Array]:
    others = (1 + _RIDGE) * np.eye(len(towards)) - information
    solved = np.linalg.solve(others, np.stack([gradient, np.broadcast_to(towards, gradient.shape)], axis=-1))
    return -solved[..., 0], (solved[..., 0] * gradient).sum(axis=1) / 2, solved[..., 1] @ towards


def _steps(terms: TermDerivatives, length: int, towards: Array) -> tuple[Array, Array, Array]:
    n_terms, depth, size = terms.design.shape
    n_units, rank = n_terms // length, length * depth
    if rank >= size:
        return _solve(*_sums(terms, n_units), towards)
    # A unit of low rank needs only a system of that size (Woodbury's identity).
    design, score = terms.design.reshape(n_units, rank, size), terms.score.reshape(n_units, rank)
    leverage = np.einsum("mrq,msq->mrs", design, design) if rank == 1 else design @ design.transpose(0, 2, 1)
    reach = (terms.design.reshape(-1, size) @ towards).reshape(n_units, rank)

    def informed(values: Array) -> Array:
        by_term = values.reshape(n_terms, depth, -1)
        return np.einsum("nkl,nlr->nkr", terms.information, by_term).reshape(values.shape)

    others = (1 + _RIDGE) * np.eye(rank) - informed(leverage)
    sides = np.stack([score, informed(reach)], axis=-1)
    solved = sides / others if rank == 1 else np.linalg.solve(others, sides)
    gains = np.einsum("mr,mrs,ms->m", score, leverage, solved[..., 0]) / 2
    variances = towards @ towards + (reach * solved[..., 1]).sum(axis=1)
    return -np.einsum("mr,mrq->mq", solved[..., 0], design), gains, variances
