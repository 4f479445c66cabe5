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
from unitlik.focus.reparametrised import reparametrised
from unitlik.focus.variances import CorrelationFocus
from unitlik.inference.solver.geometry import complement, norms
from unitlik.likelihood.base import Likelihood, Parameter, coordinates
from unitlik.likelihood.wrappers import Expansion, Reparametrised, Transform
from unitlik.numerics.arrays import Array

# A coordinate of a factor that is below this many natural steps is 0.
_VANISHING = 1e-6
# A column of exactly 0 is stationary whatever the data, so a search starts this many natural steps from it.
_OFF_ZERO = 1e-3


@dataclass(frozen=True, eq=False)
class _Factor:
    """F = `axes` L, where L is lower triangular."""

    slots: Array
    """(k, k): the position of each entry of the matrix among the parameters."""
    axes: Array
    correlation: float | None = None
    """If given, the first two coordinates are the spreads of a pair with this correlation."""

    @cached_property
    def _cells(self) -> Array:
        """(2, e): the row and the column in L of each of the factor's e coordinates."""
        return np.delete(np.tril_indices(len(self.slots)), [] if self.correlation is None else [1], axis=1)

    @cached_property
    def moves(self) -> Array:
        """(e, k, k): what each coordinate adds to F."""
        unit, (rows, columns) = np.eye(len(self.slots)), self._cells
        moves = unit[rows, :, None] * unit[columns, None, :]
        if self.correlation is not None:
            moves[1, 1, :2] = self.correlation, np.sqrt(1 - self.correlation**2)
        return self.axes @ moves

    @cached_property
    def pivots(self) -> Array:
        """(e,): which coordinates make the matrix singular when they are 0."""
        return self._cells[0] == self._cells[1]

    @cached_property
    def places(self) -> Array:
        """The positions that the coordinates take over."""
        return self.slots[np.tril_indices(len(self.slots))][: len(self.moves)]

    def root(self, point: Array) -> Array:
        """Return F, (B, k, k)."""
        size = len(self.slots)
        return (point[:, self.places] @ self.moves.reshape(len(self.moves), size * size)).reshape(
            len(point), size, size
        )

    def coordinates(self, theta: Array) -> Array:
        """Return those of natural parameters, (B, e). Unlike Cholesky's own method, QR takes singular matrices."""
        inverse = np.linalg.inv(self.axes)
        matrices = inverse @ np.nan_to_num(theta[:, self.slots]) @ inverse.T
        sizes, vectors = np.linalg.eigh(matrices)
        lower = np.linalg.qr((vectors * np.sqrt(np.abs(sizes))[:, None, :]).swapaxes(1, 2)).R.swapaxes(1, 2)
        lower = lower * np.where(np.diagonal(lower, axis1=1, axis2=2) < 0, -1, 1)[:, None, :]
        if self.correlation is not None:
            lower[:, 1, 1] = np.sqrt(matrices[:, 1, 1])
        return lower[:, *self._cells]


def _free_factor(slots: Array, theta: Array, moderate: Array) -> _Factor:
    """Return a factor on the matrix's own axes, longest first, so that its last columns vanish first."""
    return _Factor(slots, moderate[slots] @ linalg.eigh(theta[slots], moderate[slots])[1][:, ::-1])


def _correlated_factor(slots: Array, moderate: Array, pair: Array, correlation: float) -> _Factor:
    order = np.argsort(~np.isin(slots.diagonal(), pair), kind="stable")
    slots = slots[np.ix_(order, order)]
    return _Factor(slots, np.diag(np.sqrt(moderate[slots.diagonal()])), correlation)


class CholeskyParametrisation(Transform):
    """Factors that suit the neighbourhood of `theta`. `likelihood` and `focus` are given in their coordinates.

    If the focus at t holds a variance at 0 or fixes a correlation, that is built into the factor, and `focus` is None.
    """

    def __init__(
        self,
        whole: Likelihood,
        theta: Array,
        focus: Focus | None = None,
        t: float = np.nan,
        off_zero: float = _OFF_ZERO,
    ) -> None:
        self.whole = whole
        self.entries = np.unique(np.concatenate([slots.ravel() for slots in whole.covariances]))
        built_in, self._singular, self._factors = False, False, []
        parameters = [Parameter(p.name) if place in self.entries else p for place, p in enumerate(whole.parameters)]
        for slots in whole.covariances:
            if isinstance(focus, CorrelationFocus) and focus.slots[0, 0] in slots:
                factor = _correlated_factor(slots, whole.neutral, focus.slots.diagonal(), t)
                built_in, self._singular = True, abs(t) == 1
                for place in factor.places[:2]:
                    parameters[place] = Parameter(parameters[place].name, lower=0.0)
            else:
                kept = np.array([not _held_at_zero(place, whole, theta, focus, t) for place in slots.diagonal()])
                factor = _free_factor(slots[np.ix_(kept, kept)], theta, whole.neutral)
                if not kept.all():
                    built_in, self._singular = True, True
            self._factors.append(factor)
        # The natural length of a change in the entries is that of its product with this.
        self._metric = np.linalg.qr(coordinates(whole, np.eye(len(theta))[self.entries]).T).R
        from_zero = [self._lengths(each, each.moves @ each.moves.swapaxes(1, 2) / 2) ** -0.5 for each in self._factors]
        self._least = [
            np.where(each.pivots, off_zero * steps, -np.inf)
            for each, steps in zip(self._factors, from_zero, strict=True)
        ]
        self.start = self.inverse(theta[None])[0]
        others = whole.basis @ complement(whole.basis[self.entries])
        others[self.entries] = 0
        self.basis = np.concatenate([others, *map(self._steps, self._factors, from_zero)], axis=1)
        changes = {"parameters": tuple(parameters), "hints": replace(whole.hints, transforms={}), "covariances": ()}
        self.likelihood = Reparametrised(whole, self, start=self.start, basis=self.basis, concave=False, **changes)
        self.focus = None if focus is None or built_in else reparametrised(focus, self.likelihood, self.entries)

    def _lengths(self, factor: _Factor, halves: Array) -> Array:
        """Return the natural lengths of the changes H + H' in a factor's matrix."""
        return norms(self._in_entries(factor, halves) @ self._metric.T)

    def _in_entries(self, factor: _Factor, halves: Array) -> Array:
        """Return the changes H + H' in a factor's matrix, for H (..., k, k), as changes in all the entries."""
        changes = np.zeros((*halves.shape[:-2], len(self.entries)))
        changes[..., np.searchsorted(self.entries, factor.slots)] = halves + halves.swapaxes(-1, -2)
        return changes

    def _steps(self, factor: _Factor, from_zero: Array) -> Array:
        """Return the natural steps of a factor's coordinates at the start."""
        steps = np.zeros((len(self.start), len(factor.places)))
        rates = self._lengths(factor, factor.moves @ factor.root(self.start[None])[0].T)
        steps[factor.places] = np.diag(1 / (rates + 1 / from_zero))
        return steps

    def inverse(self, theta: Array) -> Array:
        point = theta.copy()
        point[:, self.entries] = 0
        for factor, least in zip(self._factors, self._least, strict=True):
            point[:, factor.places] = np.maximum(factor.coordinates(theta), least)
        return point

    def natural(self, point: Array) -> Array:
        natural = point.copy()
        natural[:, self.entries] = 0
        for factor in self._factors:
            root = factor.root(point)
            natural[:, factor.slots] = root @ root.swapaxes(1, 2)
        return natural

    def jacobians(self, point: Array) -> Array:
        """Return the derivatives, (B, p, p), of the natural parameters."""
        jacobians = np.tile(np.eye(point.shape[1]), (len(point), 1, 1))
        jacobians[:, self.entries] = 0
        for factor in self._factors:
            changes = self._in_entries(factor, factor.moves @ factor.root(point).swapaxes(1, 2)[:, None])
            jacobians[:, self.entries[:, None], factor.places] = changes.swapaxes(1, 2)
        return jacobians

    def pull_back(self, point: Array, gradient: Array) -> Array:
        return (gradient[:, None, :] @ self.jacobians(point))[:, 0]

    @cached_property
    def _whitened_entries(self) -> Array:
        """Directions, (p, m), that move the entries alone by about a standard error."""
        return np.eye(len(self.start))[:, self.entries] @ np.linalg.inv(self._metric)

    def expand(self, point: Array, basis: Array, order: int) -> Expansion:
        others = basis.copy()
        others[self.entries] = 0
        slopes = self._metric @ self.jacobians(point)[:, self.entries] @ basis
        # F F' is quadratic in the coordinates, so its second derivatives are the same everywhere.
        curvatures = np.zeros((basis.shape[1], basis.shape[1], len(self.entries)))
        for factor in self._factors:
            moves = factor.root(basis.T)
            curvatures += self._in_entries(factor, moves[:, None] @ moves.swapaxes(1, 2))
        directions = np.concatenate([others, self._whitened_entries], axis=1)
        return Expansion(self.natural(point), directions, slopes, (curvatures @ self._metric.T).T[None])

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
