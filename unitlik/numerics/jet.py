"""Values with dense gradients and Hessians, for many small problems at once.

A `Dual` stores only the derivatives that are not 0, which suits arithmetic. A `Jet` stores them all, which suits linear
algebra and indexing by problem. Its chain rule is that of `Dual`.
"""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from unitlik.numerics.arrays import Array
from unitlik.numerics.dual import Dual


class Jet(NamedTuple):
    """Values (E, ...), with their gradients (d, E, ...) and Hessians (d, d, E, ...), for E problems.

    The problems come last, unlike a likelihood's `Derivatives`, so that each element is one contiguous array.
    """

    value: Array
    gradient: Array
    hessian: Array

    @classmethod
    def zeros(cls, size: int, shape: tuple[int, ...]) -> "Jet":
        return cls(np.zeros(shape), np.zeros((size, *shape)), np.zeros((size, size, *shape)))

    @classmethod
    def scalar(cls, value: Array, slope: Array, curvature: Array) -> "Jet":
        return cls(value, slope[None], curvature[None, None])

    def of(self, *inner: Dual) -> "Jet":
        """Return the jet in new coordinates, as many as the old, which are the functions `inner` of them."""
        pairs = list(combinations_with_replacement(range(len(inner)), 2))
        own = Dual(self.value, dict(enumerate(self.gradient)), {pair: self.hessian[pair] for pair in pairs}, 2)
        composed, jet = own.of(*inner), Jet.zeros(len(inner), self.value.shape)
        for place, slope in composed.first.items():
            jet.gradient[place] = slope
        for (i, j), curvature in composed.second.items():
            jet.hessian[i, j] = jet.hessian[j, i] = curvature
        return jet._replace(value=self.value)

    def at(self, which: Array | slice) -> "Jet":
        return Jet(self.value[which], self.gradient[:, which], self.hessian[:, :, which])

    def leading(self, size: int) -> "Jet":
        """Return the jet in its first coordinates, with the others held fixed."""
        return Jet(self.value, self.gradient[:size], self.hessian[:size, :size])

    def shaped(self, shape: tuple[int, ...]) -> "Jet":
        """Return a flat jet with its problems in another shape."""
        return Jet(*(part.reshape(*part.shape[:-1], *shape) for part in self))

    def put(self, which: Array | slice, other: "Jet") -> None:
        self.value[which], self.gradient[:, which], self.hessian[:, :, which] = other


def eliminate(jet: Jet, kept: int) -> Jet:
    """Profile out all but the first coordinates, by the Schur complement. The others must be near their maximum."""
    value, gradient, hessian = jet
    for last in range(len(gradient) - 1, kept - 1, -1):
        inverse = np.where(hessian[last, last] < 0, 1 / hessian[last, last], 0)
        ratio = hessian[last, :last] * inverse
        value = value - gradient[last] ** 2 * inverse / 2
        gradient = gradient[:last] - ratio * gradient[last]
        hessian = hessian[:last, :last] - ratio * hessian[:last, last][:, None]
    return Jet(value, gradient, hessian)
