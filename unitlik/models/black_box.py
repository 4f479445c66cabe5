"""A likelihood known only as a function that gives all the rows' values at once.

Calls of the function are the cost, so derivatives are finite differences that reuse what is known. Parameters that
reach different rows are differenced together (Curtis, Powell and Reid 1974).
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from unitlik.likelihood.base import Derivatives, Likelihood, Parameter, SearchHints, TermDerivatives
from unitlik.numerics.arrays import ALL, Array, Rows, quiet
from unitlik.numerics.differences import Batched, differentiate
from unitlik.numerics.tolerances import TINY

RowFunction = Callable[[Array], Array]
"""From one parameter vector to a value for each row."""

_CACHED_ELEMENTS = 2**24
# From this many rows on, third derivatives are small enough for differences on one side only.
_MANY_ROWS = 1000
# Within so many standard errors of an expansion, its curvature corrects such differences.
_NEARBY = 6.0
# One-sided differences: the longest step in standard errors, and the largest product of noise and drift.
_MAX_STEP, _MAX_SQUARED_ERROR = 1e-4, 1e-11
_EPSILON = 2e-16
# An expansion holds within this many standard errors for each root of the number of rows, up to a limit.
_EXPANSION_REACH, _MAX_EXPANSION_REACH = 3e-5, 3e-3
# Differences are centred this many steps inside a bound.
_MARGIN = 1e-3
# The relative error in a score above which the sparsity pattern is wrong.
_PATTERN_ERROR = 1e-6


class KnownDerivatives(NamedTuple):
    """A second-order expansion at the maximum, along a basis that about whitens them."""

    theta: Array
    basis: Array
    value: float
    gradient: Array
    hessian: Array


class _BlockCache:
    """Keeps a result for many rows, since callers ask for it a block at a time and each call computes them all.

    Chosen rows are computed alone until others are wanted at the same point. A point that suits one group may make
    the other rows huge, and they would then set the steps of its differences.
    """

    def __init__(self) -> None:
        self.kept: tuple[bytes, int, tuple[Array, ...]] = (b"", 0, ())
        self.last_request = b"", b""

    def get(
        self, key: bytes, rows: Rows, length: int, width: int, compute: Callable[[Rows], tuple[Array, ...]]
    ) -> tuple[Array, ...]:
        wanted = np.arange(*rows.indices(length)) if isinstance(rows, slice) else rows
        room, (kept_key, first, arrays) = max(_CACHED_ELEMENTS // max(width, 1), 1), self.kept
        if not 0 < len(wanted) < length or np.ptp(wanted) >= room:
            return compute(rows)
        if key != kept_key or wanted.min() < first or wanted.max() >= first + len(arrays[0]):
            (last_key, last_rows), self.last_request = self.last_request, (key, wanted.tobytes())
            if not isinstance(rows, slice) and (key != last_key or wanted.tobytes() == last_rows):
                return compute(rows)
            first = 0 if length <= room else wanted.min()
            arrays = compute(slice(first, first + room))
            self.kept = key, first, arrays
        return tuple(each[wanted - first] for each in arrays)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _BlockCache, ()


@dataclass(eq=False)
class BlackBox(Likelihood):
    """The fields with defaults hold what the solver learns of the function, to save calls or find modes."""

    function: RowFunction
    parameters: tuple[Parameter, ...]
    start: Array
    n_terms: int
    directions: Array
    """The basis."""
    moderate: Array
    """The neutral point."""
    restarts: Array = field(default_factory=lambda: np.empty(0))
    aliases: Array = field(default_factory=lambda: np.empty(0))
    """The aliased directions."""
    smooth: bool | None = None
    noise: float = 0.0
    """The error in the log-likelihood that rounding the parameters causes."""
    expansion: KnownDerivatives | None = None
    sparsity: Array | None = None
    """(n, k): from each of k sets of parameters, the only one that a row depends on, or -1."""
    draw: Callable[[Array, np.random.Generator], RowFunction] | None = None
    """Returns the function for new data."""

    def __post_init__(self) -> None:
        self.basis, self._terms, self._term_derivatives = self.directions, _BlockCache(), _BlockCache()
        self.hints = SearchHints(smooth=self.smooth)

    @property
    def neutral(self) -> Array:
        return self.moderate

    @property
    def aliased(self) -> Array:
        return self.aliases.reshape(len(self.start), -1)

    def starts(self) -> Array:
        return self.restarts.reshape(-1, len(self.start))

    def _row_values(self, rows: Rows) -> Batched:
        def values(theta: Array) -> Array:
            found = np.full((len(theta), len(np.empty(self.n_terms, bool)[rows])), -np.inf)
            for place in np.flatnonzero(self._allowed(theta)):
                found[place] = self.function(theta[place])[rows]
            return found

        return values

    def _allowed(self, theta: Array) -> Array:
        return np.asarray(((theta >= self.bounds[0]) & (theta <= self.bounds[1])).all(axis=1))

    @quiet
    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        def compute(some: Rows) -> tuple[Array]:
            return (self._row_values(some)(theta).T,)

        return self._terms.get(theta.tobytes(), rows, self.n_terms, len(theta), compute)[0].T

    @quiet
    def loglik(self, theta: Array) -> Array:
        allowed = zip(theta, self._allowed(theta), strict=True)
        return np.fmax([self.function(each).sum() if ok else np.nan for each, ok in allowed], -np.inf)

    @cached_property
    def _inverse(self) -> Array:
        reach = np.linalg.norm(self.basis, axis=1).clip(TINY)
        return np.linalg.pinv(self.basis / reach[:, None]) / reach

    def coordinates(self, move: Array) -> Array:
        """Return the steps along `basis` that come closest to a move, from an inverse that is kept."""
        return move @ self._inverse.T

    @cached_property
    def steps(self) -> Array:
        """Each parameter's standard error if the others were known."""
        effects = np.linalg.norm(self._inverse, axis=0)
        return 1 / np.where(effects > 0, effects, 1)

    @property
    def same_place(self) -> float:
        """Within how many standard errors an expansion is as good as the function."""
        return min(_EXPANSION_REACH * np.sqrt(self.n_terms), _MAX_EXPANSION_REACH)

    def _differentiate(self, function: Batched, theta: Array, basis: Array, order: int) -> tuple[Array, Array, Array]:
        # Kinks are treated as heavy noise, so that each difference spans many of them.
        noise, thrifty = 0.1 if self.smooth is False else self.noise, self.n_terms >= _MANY_ROWS and self.smooth is None
        return differentiate(function, theta, basis, order, self.bounds, noise, self.smooth is None, thrifty)

    @quiet
    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        return Derivatives.stack(
            self._near_expansion(at, basis, order) or self._afresh(at, basis, order) for at in theta
        )

    def _near_expansion(self, theta: Array, basis: Array, order: int) -> tuple[Any, Array, Array] | None:
        """Return derivatives for no calls, or for half the usual number, where the curvature is known."""
        known = self.expansion
        if known is None:
            return None
        moves = np.linalg.solve(
            self.coordinates(known.basis.T).T, self.coordinates(np.c_[theta - known.theta, basis].T).T
        )
        away, moves = moves[:, 0], moves[:, 1:]
        distance, hessian = np.linalg.norm(away), moves.T @ known.hessian @ moves
        if distance < self.same_place:
            gradient = known.gradient + known.hessian @ away
            value = known.value + away @ (known.gradient + gradient) / 2
            return value, gradient @ moves, hessian if order > 1 else np.empty(0)
        # The curvature drifts by about distance / sqrt(n), and the step balances that against rounding.
        noise, drift = _EPSILON * abs(known.value) + self.noise, 2 * distance / np.sqrt(self.n_terms)
        if order > 1 or not distance < _NEARBY or self.n_terms < _MANY_ROWS or noise * drift > _MAX_SQUARED_ERROR:
            return None
        step = min(np.sqrt(2 * noise / drift), _MAX_STEP)
        values = self.loglik(np.r_[[theta], theta + step * basis.T])
        gradient = (values[1:] - values[0]) / step - step / 2 * hessian.diagonal()
        return (values[0], gradient, np.empty(0)) if np.isfinite(gradient).all() else None

    def _afresh(self, theta: Array, basis: Array, order: int) -> tuple[Array, Array, Array]:
        found = self._sparse_derivatives(theta, basis, ALL)
        if found is None:
            return self._differentiate(self.loglik, theta, basis, order)
        value, score, information = found
        assert self.sparsity is not None
        size, sparsity = len(theta), self.sparsity
        gradient = np.bincount(sparsity.ravel() % size, score.ravel(), size)
        cells = sparsity[:, :, None] % size * size + sparsity[:, None, :] % size
        hessian = -np.bincount(cells.ravel(), information.ravel(), size**2).reshape(size, size)
        return value.sum(), gradient @ basis, basis.T @ hessian @ basis if order > 1 else np.empty(0)

    def _sparse_derivatives(self, theta: Array, basis: Array, rows: Rows) -> tuple[Array, Array, Array] | None:
        """Differentiate a whole set of parameters at once. Return None if that saves no calls, or proves wrong."""
        sparsity, size = self.sparsity, len(theta)
        if sparsity is None or self.smooth is False or basis.shape[1] <= sparsity.shape[1]:
            return None
        sets = np.zeros((size + 1, sparsity.shape[1]))
        sets[sparsity, np.arange(sparsity.shape[1])] = 1
        sets, sparsity, values = sets[:-1], sparsity[rows], self._row_values(rows)
        steps = self.steps / np.sqrt((sets @ sets.sum(axis=0)).clip(1))
        margin = np.minimum(_MARGIN * steps, (self.bounds[1] - self.bounds[0]) / 2)
        centre = np.clip(theta, self.bounds[0] + margin, self.bounds[1] - margin)
        if not np.array_equal(centre, theta) and not abs(np.ptp(self.loglik(np.array([centre, theta])))) < 0.1:
            # So near to a bound the likelihood is too steep to be differentiated from further in.
            centre, steps = theta, np.minimum(steps, np.abs(theta - self.bounds).min(axis=0))
        value, score, hessian = self._differentiate(values, centre, steps[:, None] * sets, 2)
        # One more direction shows whether some row depends on a parameter that it did not seem to.
        signs = np.cos(np.arange(size) * 2.4)
        seen = self._differentiate(values, centre, (steps * signs)[:, None], 1)[1][0]
        per_step = np.where(sparsity < 0, 0, 1 / steps[sparsity])
        expected = (score.T * signs[sparsity] * (sparsity >= 0)).sum(axis=1)
        if not np.abs(seen - expected).max() < _PATTERN_ERROR * (1 + np.abs(score).max()):
            return None
        score, information = score.T * per_step, -np.moveaxis(hessian, -1, 0) * per_step[:, None] * per_step[..., None]
        if not np.array_equal(centre, theta):
            value, score = values(theta[None])[0], score - (information @ (theta - centre)[sparsity][..., None])[..., 0]
        return value, score, information

    @quiet
    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        size = basis.shape[1]

        def compute(some: Rows) -> tuple[Array, ...]:
            found = self._sparse_derivatives(theta, basis, some)
            if found is not None:
                return found[1:]
            _, score, hessian = self._differentiate(self._row_values(some), theta, basis, 2)
            return score.T, -np.moveaxis(hessian, -1, 0)

        key = theta.tobytes() + basis.tobytes()
        score, information = self._term_derivatives.get(key, rows, self.n_terms, 3 * size**2, compute)
        if score.shape[1] == size:
            return TermDerivatives.dense(score, -information)
        assert self.sparsity is not None
        return TermDerivatives(basis[self.sparsity[rows]], score, information)

    def take(self, rows: Array) -> Self:
        function, draw = self.function, self.draw
        return replace(
            self,
            function=_SomeRows(function, rows),
            n_terms=len(rows),
            expansion=None,
            sparsity=None if self.sparsity is None else self.sparsity[rows],
            draw=None if draw is None else lambda theta, rng: _SomeRows(draw(theta, rng), rows),
        )

    def simulate(self, theta: Array, rng: np.random.Generator) -> Likelihood:
        if self.draw is None:
            raise ValueError(
                "unitlik does not know how to draw new data from your model. "
                "Give unitlik.fit a function for it, as simulate=lambda params, data, rng: new_data."
            )
        return replace(self, function=self.draw(theta, rng), start=theta, expansion=None)


@dataclass(frozen=True, eq=False)
class _SomeRows:
    function: RowFunction
    rows: Array

    def __call__(self, theta: Array) -> Array:
        return self.function(theta)[self.rows]


@quiet
def find_sparsity(likelihood: BlackBox) -> Array | None:
    """Sort the parameters into sets whose members reach different rows, if that leaves few sets.

    A mean for each of 50 groups is then one direction to differentiate in, not 50.
    """
    size, steps, (lower, upper) = len(likelihood.start), likelihood.steps, likelihood.bounds
    theta = likelihood.start + 0.01 * np.where(likelihood.start + steps < upper, steps, -steps)
    here = likelihood.terms(theta[None])[0]
    columns: list[Array] = []
    for place, move in enumerate(np.diag(0.3 * np.where(theta + steps < upper, steps, -steps))):
        reached = np.flatnonzero(likelihood.terms(np.clip(theta + move, lower, upper)[None])[0] != here)
        free = next((column for column in columns if (column[reached] < 0).all()), None)
        if free is None:
            if 2 * len(columns) >= size:
                return None
            columns.append(free := np.full(likelihood.n_terms, -1))
        free[reached] = place
    return np.transpose(columns)
