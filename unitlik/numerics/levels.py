"""A sum over rows, differentiated along a basis whose first columns each raise one level of a factor."""

from collections.abc import Mapping, Sequence

import numpy as np

from unitlik.numerics.arrays import ALL, Array
from unitlik.numerics.arrow import Arrow
from unitlik.numerics.design import Predictor


class ByLevel:
    """The factor is the first predictor's, and `basis` begins with multiples of that predictor's `whitening`."""

    def __init__(self, predictors: Sequence[Predictor], basis: Array) -> None:
        first, count = predictors[0], predictors[0].factor.levels
        assert first.dummies is not None
        self.members = first.dummies.members
        self.heights = first.dummies.contrasts @ basis[first.slots, :count].sum(axis=1)
        """How far one step along each level's own column raises its rows."""
        rest = np.ascontiguousarray(basis[:, count:])
        self.moves = [each.along(rest, ALL) for each in predictors]

    def gradient(self, first: Mapping[int, Array]) -> Array:
        """Return the gradient, from the rows' derivatives in each predictor."""
        rest = sum(_summed(rows, self.moves[index]) for index, rows in first.items())
        return np.concatenate([self.heights * (self.members @ first[0]), rest])

    def information(self, rows: Mapping[tuple[int, int], Array]) -> Arrow:
        """Return the information, from that of the rows on pairs of predictors, the lower one first."""
        size = self.moves[0].shape[1]
        border, corner = np.zeros((len(self.heights), size)), np.zeros((size, size))
        for (i, j), weights in rows.items():
            left, weighted = self.moves[i], weights[:, None] * self.moves[j]
            part = np.outer(left, weighted.sum(axis=0)) if len(left) == 1 else left.T @ weighted
            corner += part if i == j else part + part.T
            if i == 0:
                border += self.members @ weighted
        return Arrow(self.heights**2 * (self.members @ rows[0, 0]), self.heights[:, None] * border, corner)


def _summed(weights: Array, moves: Array) -> Array:
    return weights.sum() * moves[0] if len(moves) == 1 else weights @ moves
