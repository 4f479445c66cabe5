"""What the estimates would be without some units, from one pass over the rows and with no refit.

This is the one-step approximation of Pregibon (1981). Along a basis in which the whole information is I, removing
a unit with score s and information H moves the estimates by -(I - H)⁻¹ s. For a linear model that is exact (Cook 1977).
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from unitlik.focus.base import LinearFocus
from unitlik.inference.profile import Profile
from unitlik.inference.robust import whitening_basis
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.base import TermDerivatives
from unitlik.likelihood.units import Units
from unitlik.numerics.arrays import Array, blocks, by_blocks, membership, quiet

# Keeps the step finite for a parameter that only the removed unit informs.
_RIDGE = 1e-11
# A direction cannot be estimated without a unit that holds all but this share of its information.
_LOST = 1e-7
_ELEMENTS = 2**17
# If a removal leaves less than these shares, subtraction has lost too many digits and the unit is refitted.
_LEAST_SCALE_LEFT, _LEAST_INFORMATION_LEFT = 1e-4, 1e-3


class Steps(NamedTuple):
    """One Newton step for each of some removals, along a basis that whitens the information."""

    moves: Array
    gains: Array
    variances: Array
    """The focus's variance afterwards, at the present dispersion."""
    kept: Array
    """Square matrices whose eigenvalues are the shares of information that remain, but for shares of 1."""


class After(NamedTuple):
    """What follows from `Steps`. The position is NaN where the focus could not be estimated."""

    position: Array
    variance: Array
    scale_left: Array
    """The maximum-likelihood dispersion, as a share of the present one."""


class QuadraticExpansion:
    """The units' log-likelihoods to second order about the maximum. For a linear model that is exact.

    A dispersion takes a step of its own, since a joint one would spoil the exact case. That costs a pass
    over the rows, which is made only `with_scale`.
    """

    @quiet
    def __init__(self, profile: Profile, units: Units, with_scale: bool = True) -> None:
        self.likelihood, self.focus, self.theta = profile.likelihood, profile.focus, profile.peak_theta
        self.profile, self.units, self.basis = profile, units, whitening_basis(profile)
        self._observations = self.likelihood.counts.sum()
        self._variances: Array | None = None
        self.scale = self.likelihood.structure.dispersion if with_scale else None
        self._position, self._gradient = self.focus.position(self.theta[None]), self.focus.gradient(self.theta[None])[0]
        self._bounded = np.flatnonzero(np.isfinite(self.likelihood.bounds).any(axis=0))
        self.focus_gradient = self._gradient @ self.basis
        self.other_variance = max(profile.standard_error**2 - self.focus_gradient @ self.focus_gradient, 0)

    @cached_property
    def scale_sums(self) -> Array:
        """Each unit's score for the log of the dispersion and its number of observations, (m, 2)."""
        if self.scale is None:
            return np.broadcast_to(0.0, (len(self.units), 2))
        likelihood, relative = self.likelihood, (self.theta * (np.arange(len(self.theta)) == self.scale))[:, None]
        relative /= likelihood.structure.dispersion_exponent
        scores = by_blocks(
            lambda rows: likelihood.term_derivatives(self.theta, relative, rows).gradients()[:, 0], likelihood.n_terms
        )
        return np.c_[self.units.total(scores), self.units.total(likelihood.counts)]

    def after(self, steps: Steps, scale_sums: Array, linearised: bool = False) -> After:
        """Return where steps lead. A `linearised` focus is not evaluated, which may be slow, but extrapolated."""
        likelihood, focus = self.likelihood, self.focus
        linearised |= isinstance(focus, LinearFocus)
        # A line needs the parameters themselves only where they meet a bound, or are the scale.
        places = self._bounded if linearised else np.arange(len(self.theta))
        stepped, left = self.theta[places] + steps.moves @ self.basis[places].T, np.ones(len(steps.gains))
        moved = stepped.copy()
        if self.scale is not None:
            remaining = self._observations - scale_sums[:, 1]
            left = np.maximum(1 - 2 * (scale_sums[:, 0] + steps.gains) / remaining, 0)
            moved[:, places == self.scale] *= left[:, None] ** (1 / likelihood.structure.dispersion_exponent)
        moved = np.clip(moved, *(bound[places] for bound in likelihood.bounds))
        if linearised:
            position = self._position + steps.moves @ self.focus_gradient + (moved - stepped) @ self._gradient[places]
        else:
            position = focus.position(moved)
        estimable = np.abs(steps.variances) <= norms(self.focus_gradient) ** 2 / _LOST
        return After(np.where(estimable, position, np.nan), steps.variances * left + self.other_variance, left)

    def each(self, linearised: bool = False) -> After:
        """Return what follows from removing each unit by itself."""
        position, variance, left = (np.empty(len(self.units)) for _ in After._fields)
        for which, steps in self.steps():
            position[which], variance[which], left[which] = self.after(steps, self.scale_sums[which], linearised)
        self._variances = variance
        return After(position, variance, left)

    def variances(self) -> Array:
        """Return the focus's variance without each unit, from the last pass if there has been one."""
        return self.each(linearised=True).variance if self._variances is None else self._variances

    def sums(self, rows: Array) -> tuple[Array, Array]:
        """Return the gradient (1, q) and the information (1, q, q) of some terms together."""
        some = blocks(len(rows), self.basis.shape[1], _ELEMENTS)
        parts = [unit_sums(self.likelihood.term_derivatives(self.theta, self.basis, rows[each]), 1) for each in some]
        gradients, informations = zip(*parts, strict=True)
        return np.sum(gradients, axis=0), np.sum(informations, axis=0)

    def steps(self) -> Iterator[tuple[Array | slice, Steps]]:
        """Yield units, and the steps that their removals call for."""
        likelihood, theta, basis, units, focus_gradient = (
            self.likelihood,
            self.theta,
            self.basis,
            self.units,
            self.focus_gradient,
        )
        size = basis.shape[1]
        if not size:
            nothing = np.zeros(len(units))
            yield slice(None), Steps(np.empty((len(units), 0)), nothing, nothing, np.ones((len(units), 1, 1)))
            return
        depth = likelihood.term_derivatives(theta, basis, slice(0, 1)).score.shape[1]
        if units.codes is None:
            for rows in blocks(len(units), depth * size, _ELEMENTS):
                yield rows, _steps(likelihood.term_derivatives(theta, basis, rows), 1, focus_gradient)
            return
        # Units with equally many terms make one stack of small systems.
        members = membership(units.codes, len(units)).tocsr()
        order, firsts, lengths = members.indices, members.indptr, np.diff(members.indptr)
        for length in np.unique(lengths):
            alike, per_block = np.flatnonzero(lengths == length), _ELEMENTS // (length * depth * size)
            for which in np.array_split(alike, -(-len(alike) // max(per_block, 1))):
                rows = order[(firsts[which, None] + np.arange(length)).ravel()]
                if per_block:
                    yield which, _steps(likelihood.term_derivatives(theta, basis, rows), length, focus_gradient)
                else:
                    yield which, solve_steps(*self.sums(rows), focus_gradient)


@quiet
def least_squares_refits(profile: Profile, units: Units, alpha: float) -> Array:
    """Return the estimate and the classical interval without each unit of a linear model, (m, 3).

    The interval is NaN unless the focus is linear. All three are NaN where the subtraction has lost
    too many digits, which only a refit can settle.
    """
    expansion, found = QuadraticExpansion(profile, units), np.empty((len(units), 3))
    remaining = profile.likelihood.counts.sum() - expansion.scale_sums[:, 1]
    for which, steps in expansion.steps():
        position, variance, left = expansion.after(steps, expansion.scale_sums[which])
        shares = steps.kept[:, 0] if steps.kept.shape[1] == 1 else np.linalg.eigvals(steps.kept).real
        half_width = -special.ndtri(alpha / 2) * np.sqrt(variance)
        if expansion.scale is not None:
            df = remaining[which] - expansion.basis.shape[1] + (shares < _LOST).sum(axis=1)
            distinct, places = np.unique(df, return_inverse=True)
            half_width = -special.stdtrit(distinct, alpha / 2)[places] * np.sqrt(variance * remaining[which] / df)
        if not isinstance(profile.focus, LinearFocus) or expansion.scale in profile.focus.uses:
            half_width[:] = np.nan
        doubtful = (left < _LEAST_SCALE_LEFT) | ((shares > 100 * _RIDGE) & (shares < _LEAST_INFORMATION_LEFT)).any(
            axis=1
        )
        position[doubtful] = np.nan
        found[which] = profile.focus.axis.value(np.c_[position, position - half_width, position + half_width])
    return found


def unit_sums(terms: TermDerivatives, n_units: int) -> tuple[Array, Array]:
    """Return the gradient and the information of each unit, whose terms are consecutive."""
    design = terms.design.reshape(n_units, -1, terms.design.shape[-1])
    weighted = np.einsum("nkl,nlq->nkq", terms.information, terms.design).reshape(design.shape)
    return (terms.score.reshape(n_units, 1, -1) @ design)[:, 0], design.transpose(0, 2, 1) @ weighted


def solve_steps(gradient: Array, information: Array, focus_gradient: Array) -> Steps:
    """Return the steps for removing sets with these gradients (B, q) and informations (B, q, q)."""
    others = (1 + _RIDGE) * np.eye(len(focus_gradient)) - information
    solved = np.linalg.solve(others, np.stack([gradient, np.broadcast_to(focus_gradient, gradient.shape)], axis=-1))
    return Steps(-solved[..., 0], (solved[..., 0] * gradient).sum(axis=1) / 2, solved[..., 1] @ focus_gradient, others)


def _steps(terms: TermDerivatives, length: int, focus_gradient: Array) -> Steps:
    n_terms, depth, size = terms.design.shape
    n_units, rank = n_terms // length, length * depth
    if rank >= size:
        return solve_steps(*unit_sums(terms, n_units), focus_gradient)
    # A unit of low rank needs only a system of that size (Woodbury's identity).
    design, score = terms.design.reshape(n_units, rank, size), terms.score.reshape(n_units, rank)
    leverage = np.einsum("mrq,msq->mrs", design, design) if rank == 1 else design @ design.transpose(0, 2, 1)
    loadings = (terms.design.reshape(-1, size) @ focus_gradient).reshape(n_units, rank)

    def informed(values: Array) -> Array:
        by_term = values.reshape(n_terms, depth, -1)
        return np.einsum("nkl,nlr->nkr", terms.information, by_term).reshape(values.shape)

    others = (1 + _RIDGE) * np.eye(rank) - informed(leverage)
    sides = np.stack([score, informed(loadings)], axis=-1)
    solved = sides / others if rank == 1 else np.linalg.solve(others, sides)
    gains = np.einsum("mr,mrs,ms->m", score, leverage, solved[..., 0]) / 2
    variances = focus_gradient @ focus_gradient + (loadings * solved[..., 1]).sum(axis=1)
    return Steps(-np.einsum("mr,mrq->mq", solved[..., 0], design), gains, variances, others)
