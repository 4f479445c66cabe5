"""Sums over many intervals of a grid, and over the intervals that cover each point, with no subtraction.

Differences of one cumulative sum would lose every digit where the values span many orders of magnitude. Here an
interval is cut at the multiple of the highest power of 2 within it. Each half starts at that cut, so it is one entry
of a cumulative sum that it shares with all other halves that start there. The work is linear in the intervals, plus
at most log₂ of the longest for each point of the grid.
"""

import numpy as np

from unitlik.numerics.arrays import Array, membership


class IntervalSums:
    """The intervals `first <= j < last` on a grid of `size` points. Values are columns: (n, m) or (size, m).

    Intervals marked `uncut` stay whole, which is quickest where many have the same `first`.
    """

    def __init__(self, first: Array, last: Array, size: int, uncut: Array) -> None:
        halves = [(2 * first, last - first)]
        if not (uncut := uncut | (last <= first + 1)).all():
            level = np.frexp(first ^ (last - 1))[1].clip(1) - 1
            cut = np.where(uncut, first, (last - 1) >> level << level)
            halves = [(2 * cut, last - cut), (2 * cut + 1, cut - first)]
        # Run 2c goes up the grid from the cut c, and run 2c + 1 goes down from just below it.
        lengths = np.zeros(2 * size + 2, int)
        for run, length in halves:
            np.maximum.at(lengths, run, length)
        runs = np.flatnonzero(lengths)
        classes = np.frexp(lengths[runs])[1]
        # Runs of like length are padded to one array. Cell 0 takes the empty halves, and the point `size` the padding.
        origins, points, self._stacks, n_cells = np.zeros(len(lengths), int), [np.array([size])], [], 1
        for alike in (runs[classes == each, None] for each in np.flatnonzero(np.bincount(classes))):
            places = np.arange(lengths[alike].max())
            origins[alike[:, 0]] = n_cells + len(places) * np.arange(len(alike))
            reached = np.where(alike % 2, alike // 2 - 1 - places, alike // 2 + places)
            points.append(np.where(places < lengths[alike], reached, size).ravel())
            self._stacks.append((slice(n_cells, n_cells + reached.size), reached.shape))
            n_cells += reached.size
        cells = np.column_stack([np.where(length > 0, origins[run] + length - 1, 0) for run, length in halves])
        self._to_cells, self._to_points = (
            membership(cells, n_cells),
            membership(np.concatenate(points), size + 1)[:size],
        )
        self._from_cells, self._from_points = self._to_cells.T, self._to_points.T

    def covering(self, values: Array) -> Array:
        """Return for each point the sum of the values of the intervals that cover it."""
        return self._to_points @ self._accumulated(self._to_cells @ values, -1)

    def within(self, values: Array) -> Array:
        """Return for each interval the sum of the values of its points."""
        return self._from_cells @ self._accumulated(self._from_points @ values, 1)

    def _accumulated(self, cells: Array, direction: int) -> Array:
        for some, shape in self._stacks:
            runs = cells[some].reshape(*shape, -1)[:, ::direction]
            np.cumsum(runs, axis=1, out=runs)
        return cells
