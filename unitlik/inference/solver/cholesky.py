"""The Cholesky parametrisation of covariance matrices (Pinheiro and Bates 1996).

"Positive semi-definite" is a curved constraint with corners. Written as F F', with the factor F linear in new
coordinates, the matrix is unconstrained and a singular one is an ordinary point. The likelihood is maximised in
those coordinates, and the result is mapped back.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg

from unitlik.focus.base import Focus
from unitlik.focus.reparametrised import ReparametrisedFocus
from unitlik.focus.variances import CorrelationFocus
from unitlik.inference.solver.geometry import complement, norms
from unitlik.likelihood.base import Likelihood, Parameter, coordinates
from unitlik.likelihood.wrappers import Expansion, Reparametrised, Transform
from unitlik.numerics.arrays import Array

# A coordinate of a factor that is below this many natural steps is 0.
_VANISHING = 1e-6
# A column of exactly 0 is stationary whatever the data, so a search starts this many natural steps from it.
_OFF_ZERO = 1e-3
# The share of the variances that is added to a singular matrix, so that it can be factorised.
_JITTER = 1e-8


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
    def places(self) -> Array:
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
    start = np.linalg.cholesky(theta[slots] + _JITTER * np.diag((theta + moderate)[slots.diagonal()]))[rows, columns]
    start[1] = np.sqrt(theta[slots[1, 1]])
    return _Factor(slots, moves, start, rows == columns)


class CholeskyParametrisation(Transform):
    """Factors that suit the neighbourhood of `theta`. `likelihood` and `focus` are given in their coordinates.

    If the focus at t holds a variance at 0 or fixes a correlation, that is built into the factor, and `focus` is None.
    """

    def __init__(self, whole: Likelihood, theta: Array, focus: Focus | None, t: float) -> None:
        self.whole = whole
        self.entries = np.unique(np.concatenate([slots.ravel() for slots in whole.covariances]))
        built_in, self._singular, self._factors = False, False, []
        parameters = [Parameter(p.name) if place in self.entries else p for place, p in enumerate(whole.parameters)]
        for slots in whole.covariances:
            if isinstance(focus, CorrelationFocus) and focus.slots[0, 0] in slots:
                factor = _correlated_factor(slots, theta, whole.neutral, focus.slots.diagonal(), t)
                built_in, self._singular = True, abs(t) == 1
                for place in factor.places[:2]:
                    parameters[place] = Parameter(parameters[place].name, lower=0.0)
            else:
                kept = np.array([not _held_at_zero(place, whole, theta, focus, t) for place in slots.diagonal()])
                factor = _free_factor(slots[np.ix_(kept, kept)], theta, whole.neutral)
                if not kept.all():
                    built_in, self._singular = True, True
            self._factors.append(factor)
        self.start = theta.copy()
        others = whole.basis @ complement(whole.basis[self.entries])
        self.start[self.entries], others[self.entries] = 0, 0
        self.basis = np.concatenate([others, *map(self._place, self._factors)], axis=1)
        changes = {"parameters": tuple(parameters), "hints": replace(whole.hints, transforms={}), "covariances": ()}
        self.likelihood = Reparametrised(whole, self, start=self.start, basis=self.basis, concave=False, **changes)
        self.focus = None if focus is None or built_in else ReparametrisedFocus(focus, self.likelihood, self.entries)

    def _place(self, factor: _Factor) -> Array:
        """Put a factor's coordinates in `start`, and return their natural steps."""
        moves, places = factor.moves, factor.places

        def lengths(changes: Array) -> Array:
            full = np.zeros((len(changes), len(self.start)))
            full[:, factor.slots] = changes + np.swapaxes(changes, 1, 2)
            return norms(coordinates(self.whole, full))

        from_zero = lengths(moves @ np.swapaxes(moves, 1, 2) / 2) ** -0.5
        self.start[places] = np.where(factor.pivots, np.maximum(factor.start, _OFF_ZERO * from_zero), factor.start)
        steps = np.zeros((len(self.start), len(places)))
        steps[places] = np.diag(1 / (lengths(moves @ np.tensordot(self.start[places], moves, 1).T) + 1 / from_zero))
        return steps

    def inverse(self, theta: Array) -> Array:
        # The factors suit only the neighbourhood of their own start.
        return np.full(theta.shape, np.nan)

    def natural(self, point: Array) -> Array:
        natural = point.copy()
        natural[:, self.entries] = 0
        for factor in self._factors:
            root = np.tensordot(point[:, factor.places], factor.moves, 1)
            natural[:, factor.slots] = root @ np.swapaxes(root, 1, 2)
        return natural

    def jacobian(self, theta: Array) -> Array:
        """Return the derivatives, (p, p), of the natural parameters at one point."""
        jacobian = np.eye(len(theta))
        jacobian[self.entries] = 0
        for factor in self._factors:
            change = factor.moves @ np.tensordot(theta[factor.places], factor.moves, 1).T
            jacobian[factor.slots[..., None], factor.places] = np.moveaxis(change + np.swapaxes(change, 1, 2), 0, -1)
        return jacobian

    def pull_back(self, point: Array, gradient: Array) -> Array:
        return np.array([row @ self.jacobian(each) for row, each in zip(gradient, point, strict=True)])

    def expand(self, point: Array, basis: Array, order: int) -> list[Expansion]:
        # F F' is quadratic in the coordinates, so its second derivatives are the same everywhere.
        curvatures = np.zeros((1, len(self.entries), basis.shape[1], basis.shape[1]))
        for factor in self._factors:
            moves = np.tensordot(basis[factor.places].T, factor.moves, 1)
            products = np.einsum("aik,bjk->ijab", moves, moves)
            curvatures[0, np.searchsorted(self.entries, factor.slots)] = products + products.swapaxes(0, 1)
        entries = np.eye(len(basis))[:, self.entries]
        return [
            Expansion(theta[None], np.concatenate([self.jacobian(each) @ basis, entries], axis=1), None, curvatures)
            for each, theta in zip(point, self.natural(point), strict=True)
        ]

    def snapped(self, theta: Array) -> tuple[Array, bool]:
        """Return one point with its vanishing columns at exactly 0, and whether a matrix is singular there."""
        theta, singular = theta.copy(), self._singular
        for factor in self._factors:
            small = np.abs(theta[factor.places]) < _VANISHING * norms(self.basis[factor.places])
            columns = np.asarray(factor.moves.any(axis=1))
            theta[factor.places[~(columns & columns[~small].any(axis=0)).any(axis=1)]] = 0
            singular |= bool((small & factor.pivots).any())
        return theta, singular


def _held_at_zero(place: int, likelihood: Likelihood, theta: Array, focus: Focus | None, t: float) -> bool:
    """Return whether this level of the focus is where one parameter is 0, whatever the others are."""
    if focus is None or place not in focus.uses:
        return False
    points = np.array([theta, likelihood.neutral, likelihood.neutral])
    points[:2, place] = 0
    positions = focus.position(points)
    return bool(positions[0] == positions[1] == t != positions[2])
