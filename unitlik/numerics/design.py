"""Linear predictors, and what their design matrices can estimate.

X'WX is factorised by Cholesky's method where it is well conditioned. Otherwise X itself is reduced by QR, and
Gram-Schmidt with reorthogonalisation finds the aliased columns (Golub and Van Loan 2013, chapter 5).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg

from unitlik.numerics.arrays import Array, Rows, blocks
from unitlik.numerics.tolerances import NEGLIGIBLE

_WELL_CONDITIONED = 300
"""The largest entry that the inverse Cholesky factor of the scaled X'WX may have."""
# A column is aliased when the others explain all of its length but this share.
_ALIASED = 1e-11


class DesignFactors(NamedTuple):
    """A factorised design X, with weights W."""

    root: Array
    """(q, p), with root' root = X'WX."""
    whitening: Array
    """(p, q), with root @ whitening = I. It leaves aliased coefficients where they are."""
    aliased: Array
    """(p, p - q), with X @ aliased = 0. Each column is 1 at one aliased coefficient."""


def factorise(design: Array, weights: Array | None) -> DesignFactors:
    """Factorise a design. Of columns that are aliased, the later ones are dropped, as in R."""
    length, width = design.shape
    if weights is None:
        gram = design.T @ design
    else:
        scaled = (design[rows] * np.sqrt(weights[rows])[:, None] for rows in blocks(length, width, 2**18))
        gram = sum((block.T @ block for block in scaled), np.zeros((width, width)))
    norms = np.sqrt(gram.diagonal())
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
        eta = theta[:, self.slots] @ self.design[rows].T
        if self.offset is not None:
            eta += self.offset[rows]
        return eta

    def along(self, basis: Array, rows: Rows) -> Array:
        """Return how the predictor moves along each column of `basis`: (n, q), or (1, q) if shared."""
        # Stored by column, so that weighting the rows runs along memory.
        return basis[self.slots] if self.design is None else (basis[self.slots].T @ self.design[rows].T).T

    @cached_property
    def factor(self) -> DesignFactors:
        assert self.design is not None
        return factorise(self.design, self.weights)

    def closest(self, target: Array) -> Array:
        """Return the coefficients whose predictor is closest to `target` in least squares."""
        assert self.design is not None
        target = target if self.offset is None else target - self.offset
        whitening = self.factor.whitening
        weighted = target if self.weights is None else target * self.weights
        return whitening @ (weighted @ self.design @ whitening)

    def take(self, rows: Array) -> "Predictor":
        arrays = {name: getattr(self, name) for name in ("design", "offset", "weights")}
        return replace(self, **{name: each[rows] for name, each in arrays.items() if each is not None})
