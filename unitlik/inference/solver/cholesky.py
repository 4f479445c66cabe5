"""Coordinates in which a covariance matrix cannot leave its range, and a singular one is an ordinary point.

"Positive semi-definite" is a curved wall, with corners. Written as F F', with the factor F linear in
new coordinates, the matrix has no wall at all. So a climb takes place there, and is mapped back.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from unitlik.focus.base import Focus, Level
from unitlik.focus.variances import CorrelationFocus
from unitlik.inference.solver.geometry import complement, norms
from unitlik.likelihood.base import Derivatives, Likelihood, Parameter
from unitlik.numerics.arrays import ALL, Array, Rows

# A coordinate of a factor that is below this many natural steps is 0.
_VANISHING = 1e-6


@dataclass(frozen=True, eq=False)
class _Factor:
    slots: Array
    """(k, k): the position of each entry of the matrix among the parameters."""
    moves: Array
    """(e, k, k): what each of the factor's e coordinates adds to it."""
    start: Array
    pivots: Array
    """(e,): which coordinates make the matrix singular when they are 0."""

    @cached_property
    def own(self) -> Array:
        """The positions that the coordinates take over."""
        return self.slots[np.tril_indices(len(self.slots))][: len(self.moves)]


def _free_factor(slots: Array, theta: Array, moderate: Array) -> _Factor:
    """Return a triangular factor on the matrix's own axes, longest first, so that its last columns vanish first."""
    sizes, axes = (each[..., ::-1] for each in linalg.eigh(theta[slots], moderate[slots]))
    rows, columns = np.tril_indices(len(slots))
    moves = (moderate[slots] @ axes).T[rows, :, None] * np.eye(len(slots))[columns, None, :]
    return _Factor(slots, moves, np.diag(np.sqrt(np.abs(sizes)))[rows, columns], rows == columns)


def _correlated_factor(slots: Array, theta: Array, moderate: Array, pair: Array, correlation: float) -> _Factor:
    """Return a Cholesky factor whose first two coordinates are the spreads of a pair with this correlation."""
    order = np.argsort(~np.isin(slots.diagonal(), pair), kind="stable")
    slots, unit = slots[np.ix_(order, order)], np.eye(len(slots))
    rows, columns = (np.delete(each, 1) for each in np.tril_indices(len(slots)))
    moves = unit[rows, :, None] * unit[columns, None, :]
    moves[1, 1, :2] = correlation, np.sqrt(1 - correlation**2)
    start = np.linalg.cholesky(theta[slots] + 1e-8 * np.diag((theta + moderate)[slots.diagonal()]))[rows, columns]
    start[1] = np.sqrt(theta[slots[1, 1]])
    return _Factor(slots, moves, start, rows == columns)


class CholeskyParametrisation(Likelihood):
    """A likelihood in factor coordinates that suit the neighbourhood of `theta`, from which it starts.

    A level that holds a variance at 0 or fixes a correlation is built into the factor. `focus` is then None.
    """

    def __init__(self, whole: Likelihood, theta: Array, focus: Focus | None, t: float) -> None:
        self.whole, self.n_terms = whole, whole.n_terms
        self.entries = np.unique(np.concatenate([slots.ravel() for slots in whole.covariances]))
        self.focus = None if focus is None else _ChartFocus(focus, self)
        self._singular, self._factors = False, []
        parameters = [Parameter(p.name) if place in self.entries else p for place, p in enumerate(whole.parameters)]
        for slots in whole.covariances:
            if isinstance(focus, CorrelationFocus) and focus.slots[0, 0] in slots:
                factor = _correlated_factor(slots, theta, whole.neutral, focus.slots.diagonal(), t)
                self.focus, self._singular = None, abs(t) == 1
                for place in factor.own[:2]:
                    parameters[place] = Parameter(parameters[place].name, lower=0.0)
            else:
                kept = np.array([not _held_at_zero(place, whole, theta, focus, t) for place in slots.diagonal()])
                factor = _free_factor(slots[np.ix_(kept, kept)], theta, whole.neutral)
                if not kept.all():
                    self.focus, self._singular = None, True
            self._factors.append(factor)
        self.parameters, self.start = tuple(parameters), theta.copy()
        others = whole.basis @ complement(whole.basis[self.entries])
        self.start[self.entries], others[self.entries] = 0, 0
        self.basis = np.concatenate([others, *map(self._place, self._factors)], axis=1)

    def _place(self, factor: _Factor) -> Array:
        """Put a factor's coordinates in `start`, and return their natural steps."""
        moves, own = factor.moves, factor.own

        def lengths(changes: Array) -> Array:
            full = np.zeros((len(changes), len(self.start)))
            full[:, factor.slots] = changes + np.swapaxes(changes, 1, 2)
            return norms(self.whole.coordinates(full))

        from_zero = lengths(moves @ np.swapaxes(moves, 1, 2) / 2) ** -0.5
        # A column of exactly 0 is stationary whatever the data, so the start is just off it.
        self.start[own] = np.where(factor.pivots, np.maximum(factor.start, 1e-3 * from_zero), factor.start)
        steps = np.zeros((len(self.start), len(own)))
        steps[own] = np.diag(1 / (lengths(moves @ np.tensordot(self.start[own], moves, 1).T) + 1 / from_zero))
        return steps

    def natural(self, theta: Array) -> Array:
        """Return the whole likelihood's parameters at points of the chart."""
        natural = theta.copy()
        natural[:, self.entries] = 0
        for factor in self._factors:
            root = np.tensordot(theta[:, factor.own], factor.moves, 1)
            natural[:, factor.slots] = root @ np.swapaxes(root, 1, 2)
        return natural

    def jacobian(self, theta: Array) -> Array:
        """Return the derivatives, (p, p), of the natural parameters at one point."""
        jacobian = np.eye(len(theta))
        jacobian[self.entries] = 0
        for factor in self._factors:
            change = factor.moves @ np.tensordot(theta[factor.own], factor.moves, 1).T
            jacobian[factor.slots[..., None], factor.own] = np.moveaxis(change + np.swapaxes(change, 1, 2), 0, -1)
        return jacobian

    def bend(self, gradient: Array) -> Array:
        """Return the curvature, (p, p), that the chart adds to a function with this natural gradient."""
        bend = np.zeros((len(gradient), len(gradient)))
        for factor in self._factors:
            # An entry off the diagonal is one parameter in two places.
            weights = gradient[factor.slots] * (1 + np.eye(len(factor.slots)))
            bend[np.ix_(factor.own, factor.own)] = np.einsum("aik,ij,bjk->ab", factor.moves, weights, factor.moves)
        return bend

    def settled(self, theta: Array) -> tuple[Array, bool]:
        """Return one point with its vanishing columns at exactly 0, and whether a matrix is singular there."""
        theta, singular = theta.copy(), self._singular
        for factor in self._factors:
            small = np.abs(theta[factor.own]) < _VANISHING * norms(self.basis[factor.own])
            columns = np.asarray(factor.moves.any(axis=1))
            theta[factor.own[~(columns & columns[~small].any(axis=0)).any(axis=1)]] = 0
            singular |= bool((small & factor.pivots).any())
        return theta, singular

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        return self.whole.terms(self.natural(theta), rows)

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        size, each = basis.shape[1], []
        for point, natural in zip(theta, self.natural(theta), strict=True):
            moves = np.c_[self.jacobian(point) @ basis, np.eye(len(point))[:, self.entries]]
            value, gradient, hessian = (part[0] for part in self.whole.derivatives(natural[None], moves, 2))
            on_entries = np.zeros(len(point))
            on_entries[self.entries] = gradient[size:]
            each.append((value, gradient[:size], hessian[:size, :size] + basis.T @ self.bend(on_entries) @ basis))
        return Derivatives(*map(np.array, zip(*each, strict=True)))


def _held_at_zero(place: int, likelihood: Likelihood, theta: Array, focus: Focus | None, t: float) -> bool:
    """Return whether this level of the focus is where one parameter is 0, whatever the others are."""
    if focus is None or place not in focus.uses:
        return False
    points = np.array([theta, likelihood.neutral, likelihood.neutral])
    points[:2, place] = 0
    positions = focus.position(points)
    return bool(positions[0] == positions[1] == t != positions[2])


class _ChartFocus(Focus):
    def __init__(self, focus: Focus, chart: CholeskyParametrisation) -> None:
        self.focus, self.chart = focus, chart
        self.label, self.axis, self.uses = focus.label, focus.axis, np.arange(len(chart.whole.start))
        self.flat_levels = focus.flat_levels and not np.isin(focus.uses, chart.entries).any()

    def position(self, theta: Array) -> Array:
        return self.focus.position(self.chart.natural(theta))

    def _pulled_back(self, gradient: Array, theta: Array) -> Array:
        return np.array([row @ self.chart.jacobian(point) for row, point in zip(gradient, theta, strict=True)])

    def gradient(self, theta: Array) -> Array:
        return self._pulled_back(self.focus.gradient(self.chart.natural(theta)), theta)

    def level(self, theta: Array, t: Array) -> Level:
        level = self.focus.level(self.chart.natural(theta), t)
        return level._replace(gradient=self._pulled_back(level.gradient, theta))

    def curvature(self, theta: Array, t: float, basis: Array, steps: Array) -> Array:
        natural = self.chart.natural(theta[None])
        curvature = basis.T @ self.chart.bend(self.focus.level(natural, np.array([t])).gradient[0]) @ basis
        if self.focus.flat_levels:
            return curvature
        moves = self.chart.jacobian(theta) @ basis
        return curvature + self.focus.curvature(natural[0], t, moves, norms(self.chart.whole.basis))
