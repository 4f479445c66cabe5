"""The columns of a design that code one large factor, held as each row's level and each level's row of contrasts.

The factor is found from the numbers alone, so it may come from a formula or from arrays, in any coding whose signs
tell the levels apart. Products with the design then cost no more than those with its other columns.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from unitlik.numerics.arrays import Array, Rows, blocks, membership

# With fewer columns than this, or under a third of the design, dense products are as quick.
FEWEST_DUMMIES = 50
# So many columns are read at once. Their signs are the digits of one number in base 3.
_CHUNK = 16


@dataclass(frozen=True, eq=False)
class Dummies:
    """A design that is `contrasts[codes]` in the columns that are constant within levels, and else `covariates`."""

    codes: Array
    contrasts: sparse.csr_array
    """(levels, p), with 0 in the other columns."""
    others: Array
    """The positions of those other columns."""
    covariates: Array

    @cached_property
    def members(self) -> sparse.csr_array:
        """(levels, n): 1 where a row has a level."""
        return membership(self.codes, self.contrasts.shape[0]).tocsr()

    @cached_property
    def _transposed(self) -> sparse.csr_array:
        return self.contrasts.T.tocsr()

    def times(self, coefficients: Array, rows: Rows) -> Array:
        """Return `design[rows] @ coefficients`, for coefficients (p, q)."""
        codes, product = self.codes[rows], self.covariates[rows] @ coefficients[self.others]
        few = len(codes) < self.contrasts.shape[0]
        product += self.contrasts[codes] @ coefficients if few else (self.contrasts @ coefficients)[codes]
        return product

    def summed(self, values: Array, rows: Rows) -> Array:
        """Return `values @ design[rows]`, for values (B, m)."""
        codes, levels = self.codes[rows], self.contrasts.shape[0]
        by_level = np.array([np.bincount(codes, each, levels) for each in values]).reshape(len(values), levels)
        total = (self._transposed @ by_level.T).T
        total[:, self.others] = values @ self.covariates[rows]
        return total

    def gram(self, weights: Array) -> Array:
        """Return X'WX."""
        gram = (self._transposed @ (sparse.diags_array(self.members @ weights) @ self.contrasts)).toarray()
        gram[self.others] = self.summed(self.covariates.T * weights, slice(None))
        gram[:, self.others] = gram[self.others].T
        return gram

    def take(self, rows: Array) -> "Dummies":
        levels, codes = np.unique(self.codes[rows], return_inverse=True)
        return Dummies(codes, self.contrasts[levels], self.others, self.covariates[rows])


def find_dummies(design: Array) -> Dummies | None:
    """Return the design in terms of its largest factor, if that is large."""
    length, width = design.shape
    fewest = max(FEWEST_DUMMIES, width // 3)
    if width < fewest or length < FEWEST_DUMMIES:
        return None
    codes, longest, end = np.zeros(0, int), 0, 0
    for seed in range(fewest // 2, width, fewest // 2):
        if seed >= end:
            found, first, end = _run_around(design, seed)
            codes, longest = (found, end - first) if end - first > longest else (codes, longest)
    if longest < fewest:
        return None
    contrasts, varies = design[np.unique(codes, return_index=True)[1]], np.zeros(width, bool)
    for rows in blocks(length, width):
        varies |= (design[rows] != contrasts[codes[rows]]).any(axis=0)
    if width - varies.sum() < fewest:
        return None
    contrasts[:, varies] = 0
    return Dummies(codes, sparse.csr_array(contrasts), np.flatnonzero(varies), np.ascontiguousarray(design[:, varies]))


def _run_around(design: Array, seed: int) -> tuple[Array, int, int]:
    """Return the rows' levels, and the ends of the run of columns around `seed` that each split off at most one."""
    codes, count = np.zeros(len(design), np.int64), 2  # one to spare, since a first column may have three signs
    ends = [seed, seed]
    for side in (1, 0):
        size = 1
        while size := min(size, design.shape[1] - ends[1] if side else ends[0]):
            first = ends[1] if side else ends[0] - size
            signs = np.sign(design[:, first : first + size]) @ 3.0 ** np.arange(size)
            finer, levels = pd.factorize(codes * 3**size + signs)
            if len(levels) > count + size:
                size //= 2
            else:
                codes, count, ends[side] = finer, len(levels), first + size * side
                size = min(2 * size, _CHUNK)
    return codes, ends[0], ends[1]
