"""Rows in groups of any sizes, and sums over each group's rows with no padding."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from unitlik.numerics.arrays import Array, blocks

_ELEMENTS = 14_000
"""In one run. A density makes several arrays of this size, and larger ones would each be paged in afresh."""


class Run(NamedTuple):
    """Consecutive rows of some groups. The first and the last group may have more rows in other runs."""

    groups: slice
    """Their positions among the groups that were asked for."""
    rows: Array
    owner: Array
    """Each row's group, counted from the first in this run."""
    firsts: Array

    def total(self, values: Array) -> Array:
        """Sum values, (rows, ...), within groups."""
        return np.add.reduceat(values, self.firsts)

    def crossing(self, left: Array) -> sparse.csc_array:
        """Return the matrix that turns `right`, (rows, k), into each group's left' right, as (groups × q, k)."""
        length, width = left.shape
        places = (self.owner[:, None] * width + np.arange(width)).ravel()
        return sparse.csc_array(
            (left.ravel(), places, np.arange(length + 1) * width), (len(self.firsts) * width, length)
        )


class Groups:
    """`codes` number each row's group from 0, and leave no number out."""

    def __init__(self, codes: Array) -> None:
        self.codes, self.sizes = codes, np.bincount(codes)

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def _members(self) -> tuple[Array, Array]:
        return np.argsort(self.codes, kind="stable"), np.cumsum(self.sizes)

    def rows_of(self, groups: Array) -> tuple[Array, Array]:
        """Return the rows of some groups, which may repeat, and the position in `groups` that each belongs to."""
        (order, ends), sizes = self._members, self.sizes[groups]
        owner = np.repeat(np.arange(len(groups)), sizes)
        return order[np.arange(len(owner)) + (ends[groups] - np.cumsum(sizes))[owner]], owner

    def runs(self, groups: Array, width: int) -> Iterator[Run]:
        """Yield the rows of some groups, so few at a time that `width` numbers for each stay in the cache."""
        rows, owner = self.rows_of(groups)
        for some in blocks(len(rows), width, _ELEMENTS):
            first, last = owner[some.start], owner[some.stop - 1]
            local = owner[some] - first
            yield Run(slice(first, last + 1), rows[some], local, np.searchsorted(local, np.arange(last + 1 - first)))

    def products(self, left: Array, right: Array) -> Array:
        """Return each group's left' right, (m, j, k), from rows (n, j) and (n, k)."""
        whole = Run(slice(None), self.codes, self.codes, self.sizes)
        return (whole.crossing(left) @ right).reshape(len(self), left.shape[1], right.shape[1])
