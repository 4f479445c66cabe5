"""Symmetric matrices whose leading block is diagonal, as the information on a factor's levels is.

With M = [[D, B], [B', A]], eliminating D leaves the Schur complement A - B'D⁻¹B, which is as small as A
(Boyd and Vandenberghe 2004, appendix C.4).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unitlik.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class Arrow:
    """A block arrowhead matrix. Any symmetric matrix is one with an empty diagonal."""

    diagonal: Array
    border: Array
    corner: Array

    @classmethod
    def of_dense(cls, matrix: Array) -> "Arrow":
        return cls(np.empty(0), np.empty((0, len(matrix))), matrix)

    def dense(self) -> Array:
        if not len(self.diagonal):
            return self.corner
        return np.block([[np.diag(self.diagonal), self.border], [self.border.T, self.corner]])

    def part(self, kept: Array) -> "Arrow":
        """Return the rows and columns that a mask keeps."""
        levels, rest = np.split(kept, [len(self.diagonal)])
        return Arrow(self.diagonal[levels], self.border[np.ix_(levels, rest)], self.corner[np.ix_(rest, rest)])

    def decoupled(self, places: Array) -> "Arrow":
        """Return the matrix with some rows and columns of the corner replaced by the identity's."""
        border, corner, own = self.border.copy(), self.corner.copy(), places - len(self.diagonal)
        border[:, own] = corner[:, own] = corner[own] = 0
        corner[own, own] = 1
        return Arrow(self.diagonal, border, corner)

    @cached_property
    def _ratios(self) -> Array:
        return self.border / self.diagonal[:, None]

    @cached_property
    def schur(self) -> Array:
        return self.corner - self.border.T @ self._ratios

    def times(self, vector: Array) -> Array:
        levels, rest = vector[: len(self.diagonal)], vector[len(self.diagonal) :]
        return np.concatenate([self.diagonal * levels + self.border @ rest, levels @ self.border + self.corner @ rest])

    def solve(self, vector: Array) -> Array:
        levels, rest = vector[: len(self.diagonal)], vector[len(self.diagonal) :]
        rest = np.linalg.solve(self.schur, rest - levels @ self._ratios)
        return np.concatenate([levels / self.diagonal - self._ratios @ rest, rest])

    def log_determinant(self) -> float:
        """Return the log of the determinant's absolute value."""
        return float(np.log(np.abs(self.diagonal)).sum() + np.linalg.slogdet(self.schur)[1])

    def whitening(self) -> Array:
        """Return W with W'MW = I, or with some -1 on that diagonal if the Schur complement is not positive."""
        sizes, axes = np.linalg.eigh(self.schur)
        axes, count = axes / np.sqrt(np.abs(sizes)), len(self.diagonal)
        whitening = np.diag(np.r_[self.diagonal**-0.5, np.zeros(len(sizes))])
        whitening[:, count:] = np.r_[-self._ratios @ axes, axes]
        return whitening
