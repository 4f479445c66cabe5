"""Linear predictors, and what their design matrices can estimate.

X'WX is factorised by Cholesky's method where it is well conditioned. Otherwise X itself is reduced by QR, and
Gram-Schmidt with reorthogonalisation finds the aliased columns (Golub and Van Loan 2013, chapter 5). A large
factor is first swept out of the other columns, by centring them within its levels (Frisch and Waugh 1933).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg

from unitlik.numerics.arrays import ALL, Array, Rows, blocks
from unitlik.numerics.dummies import Dummies, find_dummies
from unitlik.numerics.tolerances import NEGLIGIBLE

_WELL_CONDITIONED = 300
"""The largest entry that the inverse Cholesky factor of the scaled X'WX may have."""
# A column is aliased when the others explain all of its length but this share.
_ALIASED = 1e-11
WIDE = 32
"""With this many columns, it is quicker to form X'WX and then change its basis than to change that of every row."""
# From this many rows times columns, a Hessian's arithmetic outweighs the cost of taking each point by itself.
_MANY_CELLS = 20_000
# Past so many rows times columns in each, designs gain little time from being stacked.
_MOST_STACKED_CELLS = 10_000
# From this many products in a batch of Hessians, it pays to reduce the basis for each predictor.
_MANY_PRODUCTS = 1_000_000
# X'WX is formed first only if it magnifies the rounding errors by less than this.
_MOST_CANCELLATION = 1e5


class DesignFactors(NamedTuple):
    """A factorised design X, with weights W."""

    root: Array
    """(q, p), with root' root = X'WX."""
    whitening: Array
    """(p, q), with root @ whitening = I. It leaves aliased coefficients where they are."""
    aliased: Array
    """(p, p - q), with X @ aliased = 0. Each column is 1 at one aliased coefficient."""
    levels: int = 0
    """How many of the first columns of `whitening` each raise the rows of one level of a factor, and no others."""


def _gram(design: Array, weights: Array | None) -> Array:
    if weights is None:
        return design.T @ design
    gram = np.zeros((design.shape[1],) * 2)
    for rows in blocks(len(design), len(gram), 2**18):
        if weights[rows].min() >= 0:  # a symmetric product takes half the work
            scaled = design[rows] * np.sqrt(weights[rows])[:, None]
            gram += scaled.T @ scaled
        else:
            gram += (design[rows].T * weights[rows]) @ design[rows]
    return gram


def factorise(design: Array, weights: Array | None, norms: Array | None = None) -> DesignFactors:
    """Factorise a design. Of columns that are aliased, the later ones are dropped, as in R.

    `norms` are the lengths that the columns had before any others were swept out of them.
    """
    (length, width), gram = design.shape, _gram(design, weights)
    if not width:
        return DesignFactors(gram, gram, gram)
    norms = np.sqrt(gram.diagonal()) if norms is None else norms
    norms = np.where(norms > 0, norms, 1.0)
    root, failed = linalg.lapack.dpotrf(gram / norms / norms[:, None], clean=True)
    if not failed:
        inverse = linalg.lapack.dtrtri(root)[0]
        if np.abs(inverse).max() < _WELL_CONDITIONED:
            return DesignFactors(root * norms, inverse / norms[:, None], np.empty((width, 0)))

    # Forming X'WX squares the condition number, and has lost too many digits.
    root = np.empty((0, width))
    for rows in blocks(length, 1, max(4096, 4 * width)):
        block = design[rows] / norms
        block = block if weights is None else block * np.sqrt(weights[rows])[:, None]
        root = np.linalg.qr(np.r_[root, block], mode="r")
    kept: list[int] = []
    orthonormal = np.empty((min(root.shape), len(root)))
    for position, column in enumerate(root.T):
        known = orthonormal[: len(kept)]
        for _ in range(2):
            column = column - (known @ column) @ known
        if (size := np.linalg.norm(column)) > _ALIASED:
            orthonormal[len(kept)] = column / size
            kept.append(position)
    root = orthonormal[: len(kept)] @ root
    whitening = np.zeros((width, len(kept)))
    whitening[kept] = linalg.solve_triangular(root[:, kept], np.eye(len(kept)))
    aliased = np.delete(np.eye(width) - whitening @ root, kept, axis=1)
    aliased[np.abs(aliased) < NEGLIGIBLE] = 0
    return DesignFactors(root * norms, whitening / norms[:, None], aliased * np.delete(norms, kept) / norms[:, None])


def _factorise_within(dummies: Dummies, weights: Array | None) -> DesignFactors | None:
    """Return factors whose first directions are the levels, or None if the design cannot move each by itself."""
    contrasts, others, covariates = dummies.contrasts.toarray(), dummies.others, dummies.covariates
    counted = np.ones(len(covariates)) if weights is None else weights
    (levels, width), totals = contrasts.shape, dummies.members @ counted
    if levels > width or not totals.all():
        return None
    norms = np.sqrt(totals @ dummies.contrasts.power(2))
    norms[others] = np.sqrt(counted @ covariates**2)
    norms[norms == 0] = 1
    if (raising := _right_inverse(contrasts)) is None:
        return None
    inverse, spare = raising
    means = dummies.members @ (covariates * counted[:, None]) / totals[:, None]
    within = factorise(covariates - means[dummies.codes], weights, norms[others])

    # Moving a covariate with the levels' means held moves the contrasts back.
    centred = -inverse @ means
    centred[others, np.arange(len(others))] = 1
    spare = np.setdiff1d(spare, others)
    unused = -inverse @ contrasts[:, spare]
    unused[spare, np.arange(len(spare))] = 1
    aliased, dropped = _from_last(np.c_[unused, centred @ within.aliased] * norms[:, None])
    aliased *= norms[dropped] / norms[:, None]
    whitening = np.c_[inverse / np.sqrt(totals), centred @ within.whitening]
    if len(dropped):
        whitening -= aliased @ whitening[dropped]
    root = np.zeros(whitening.shape[::-1])
    root[:levels] = contrasts * np.sqrt(totals)[:, None]
    root[:, others] = np.r_[means * np.sqrt(totals)[:, None], within.root]
    return DesignFactors(root, whitening, aliased, levels)


def _right_inverse(matrix: Array) -> tuple[Array, Array] | None:
    """Return a right inverse and the columns that it does not use, or None if the rows are dependent."""
    length, width = matrix.shape
    factors, swaps, _ = linalg.lapack.dgetrf(matrix.T)
    pivots = np.abs(factors.diagonal())
    if not pivots.min() > NEGLIGIBLE * pivots.max():
        return None
    order = np.arange(width)
    for place, other in enumerate(swaps):
        order[place], order[other] = order[other], order[place]
    inverse = np.zeros((width, length))
    inverse[order[:length]] = linalg.lapack.dgetri(factors[:length], np.arange(length), lwork=64 * length)[0].T
    return inverse, order[length:]


def _from_last(directions: Array) -> tuple[Array, Array]:
    """Recombine columns so that each ends in a 1 where the others have 0, and return them with those rows."""
    ends = np.zeros(directions.shape[1], int)
    for place, column in enumerate(directions.T):
        column[np.abs(column) < NEGLIGIBLE * np.abs(column).max()] = 0
        ends[place] = end = np.flatnonzero(column)[-1]
        column /= column[end]
        sharing = np.setdiff1d(np.flatnonzero(directions[end]), place)
        directions[:, sharing] -= np.outer(column, directions[end, sharing])
    directions[np.abs(directions) < NEGLIGIBLE] = 0
    return directions[:, np.argsort(ends)], np.sort(ends)


@dataclass(frozen=True, eq=False)
class Predictor:
    """`design @ theta[slots] + offset`, or with no design one parameter that all rows share."""

    slots: slice
    design: Array | None = None
    offset: Array | None = None
    weights: Array | None = None
    """How much each row counts, for judging what the design can estimate."""

    def __call__(self, theta: Array, rows: Rows) -> Array:
        if self.design is None:
            return theta[:, self.slots]
        eta = np.ascontiguousarray(self.along(theta.T, rows).T)
        if self.offset is not None:
            eta += self.offset[rows]
        return eta

    def along(self, basis: Array, rows: Rows) -> Array:
        """Return how the predictor moves along each column of `basis`: (n, q), or (1, q) if shared."""
        if self.design is None:
            return basis[self.slots]
        if self.dummies is not None:
            return self.dummies.times(basis[self.slots], rows)
        # Stored by column, so that weighting the rows runs along memory.
        return (basis[self.slots].T @ self.design[rows].T).T

    def summed(self, values: Array, rows: Rows) -> Array:
        """Return the gradients in its coefficients, (B, width), from the rows' derivatives in it, (B, n)."""
        if self.design is None:
            return values.sum(axis=-1, keepdims=True)
        return values @ self.design[rows] if self.dummies is None else self.dummies.summed(values, rows)

    def information(self, weights: Array, basis: Array) -> Array:
        """Return Z' diag(weights) Z, where Z is how the rows move along `basis`."""
        own = basis[self.slots]
        if self.design is not None and len(own) >= WIDE and 2 * own.shape[1] > len(own):
            gram = _gram(self.design, weights) if self.dummies is None else self.dummies.gram(weights)
            found = own.T @ gram @ own
            if (np.abs(gram.diagonal()) @ own**2 <= _MOST_CANCELLATION * np.abs(found.diagonal())).all():
                return found
        if self.design is None:
            return weights.sum() * own.T @ own
        # Whitening the rows first keeps the digits that forming X'WX would lose.
        parts = (_gram(self.along(basis, rows), weights[rows]) for rows in blocks(len(weights), own.shape[1], 2**18))
        return sum(parts, np.zeros((own.shape[1],) * 2))

    def cross(self, weights: Array, other: "Predictor", basis: Array) -> Array:
        """Return the same between the moves of this predictor and those of another."""
        columns = np.ones((1, 1)) if other.design is None else other.design
        used = np.flatnonzero(columns.any(axis=0))
        return (self.summed(columns[:, used].T * weights, ALL) @ basis[self.slots]).T @ basis[other.slots][used]

    @cached_property
    def dummies(self) -> Dummies | None:
        return None if self.design is None else find_dummies(self.design)

    @cached_property
    def factor(self) -> DesignFactors:
        assert self.design is not None
        within = None if self.dummies is None else _factorise_within(self.dummies, self.weights)
        return factorise(self.design, self.weights) if within is None else within

    def closest(self, target: Array) -> Array:
        """Return the coefficients whose predictor is closest to `target` in least squares."""
        assert self.design is not None
        target = target if self.offset is None else target - self.offset
        whitening = self.factor.whitening
        weighted = target if self.weights is None else target * self.weights
        return whitening @ (self.summed(weighted[None], ALL)[0] @ whitening)

    def take(self, rows: Array) -> "Predictor":
        arrays = {name: getattr(self, name) for name in ("design", "offset", "weights")}
        taken = replace(self, **{name: each[rows] for name, each in arrays.items() if each is not None})
        vars(taken)["dummies"] = None if self.dummies is None else self.dummies.take(rows)
        return taken


def stacked(versions: Sequence[Sequence[Predictor]]) -> list[Predictor] | None:
    """Return predictors with the rows of each version in turn, or None if the versions are unlike or large.

    One pass over many small versions costs little more than a pass over one.
    """
    found = []
    for same in zip(*versions, strict=True):
        arrays = {}
        for name in ("design", "offset"):
            parts = [getattr(each, name) for each in same]
            if len(set(map(np.shape, parts))) > 1 or np.size(parts[0]) > _MOST_STACKED_CELLS:
                return None
            arrays[name] = None if parts[0] is None else np.concatenate(parts)
        found.append(Predictor(same[0].slots, **arrays))
    return found


def hessian_along(predictors: Sequence[Predictor], second: Mapping[tuple[int, int], Array], basis: Array) -> Array:
    """Return the Hessian of a sum over rows, from their second derivatives, each (n,), in pairs of predictors."""
    hessian = np.zeros((basis.shape[1],) * 2)
    for (i, j), weights in second.items():
        if i == j:
            hessian -= predictors[i].information(-weights, basis)
        else:
            part = predictors[i].cross(weights, predictors[j], basis)
            hessian += part + part.T
    return hessian


def is_wide(length: int, width: int) -> bool:
    """Return whether `hessian_along` at one point after another is quicker than `hessians_along`."""
    return width >= WIDE and length * width >= _MANY_CELLS


def hessians_along(
    predictors: Sequence[Predictor], second: Mapping[tuple[int, int], Array], basis: Array, rows: Rows = ALL
) -> Array:
    """Return the same at a batch of points, (B, q, q), from some rows' second derivatives, each (B, n)."""
    # Whitening the rows first keeps the digits that forming X'WX would lose.
    size, hessians = basis.shape[1], np.zeros((1, *[basis.shape[1]] * 2))
    is_large = size**2 * max((each.size for each in second.values()), default=0) > _MANY_PRODUCTS
    turns = [_spanning(basis[each.slots]) if is_large else None for each in predictors]
    moves = [
        each.along(basis if turn is None else basis @ turn, rows) for each, turn in zip(predictors, turns, strict=True)
    ]
    for (i, j), weights in second.items():
        part, left, right = _cross_product(moves[i], weights, moves[j]), turns[i], turns[j]
        part = part if left is None else left @ part
        part = part if right is None else part @ right.T
        hessians = hessians + (part if i == j else part + part.transpose(0, 2, 1))
    return hessians


def _spanning(own: Array) -> Array | None:
    """Return orthonormal mixes of a basis's columns that give all of one predictor's moves, if they are far fewer."""
    return np.linalg.qr(own.T).Q if 3 * len(own) <= 2 * own.shape[1] else None


def _cross_product(left: Array, weights: Array, right: Array) -> Array:
    """Return left' diag(w) right for each w in a batch. A side with one row is the same for all rows."""
    if len(right) == 1:
        summed = weights.sum(axis=1, keepdims=True) * left if len(left) == 1 else weights @ left
        return summed[:, :, None] * right
    if len(left) == 1:
        return _cross_product(right, weights, left).transpose(0, 2, 1)
    if left is right and left.size > 20_000 and weights.max() <= 0:
        # A symmetric product takes half the work.
        return np.array([-(scaled @ scaled.T) for scaled in left.T * np.sqrt(-weights)[:, None, :]])
    if len(weights) > left.shape[1]:
        # For many points it pays to multiply the columns in pairs once.
        pairs = (left.T[:, None] * right.T).reshape(-1, len(left))
        return (weights @ pairs.T).reshape(len(weights), left.shape[1], right.shape[1])
    return (left.T * weights[:, None, :]) @ right
