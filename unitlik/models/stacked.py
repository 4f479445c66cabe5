"""Likelihoods with one term for each group of rows, computed for many groups of a like size at once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from unitlik.likelihood.base import Derivatives, Likelihood, SearchHints, TermDerivatives
from unitlik.numerics.arrays import ALL, Array, Rows, blocks, quiet

_ELEMENTS = 2**18


class Stack(ABC):
    """Groups whose arrays are padded to one shape."""

    members: Array
    """The terms that it holds."""
    width: int
    """About how many numbers the work on one group takes."""

    @abstractmethod
    def jet(self, theta: Array, which: Rows, basis: Array, order: int, summed: bool) -> Derivatives:
        """Return the terms (B, m) of some of its groups, with their derivatives up to `order`, which may be 0.

        If `summed`, the Hessians are added up, (B, 1, q, q).
        """


class Stacked(Likelihood):
    """A likelihood whose terms are held in stacks. A term that is in no stack is 0."""

    stacks: Sequence[Stack]
    hints = SearchHints(cheap_hessian=True)

    @cached_property
    def _places(self) -> Array:
        """Each term's stack, and its place there."""
        places = np.full((2, self.n_terms), -1)
        for number, stack in enumerate(self.stacks):
            places[0, stack.members], places[1, stack.members] = number, np.arange(len(stack.members))
        return places

    def _jets(
        self, theta: Array, rows: Rows, basis: Array, order: int, summed: bool
    ) -> Iterator[tuple[slice, Array, Derivatives]]:
        """Yield some of the batch, some positions in `rows`, and the derivatives there."""
        numbers, places = self._places[:, rows]
        for number, stack in enumerate(self.stacks):
            chosen = np.flatnonzero(numbers == number)
            for some in blocks(len(chosen), stack.width, _ELEMENTS):
                size = max(_ELEMENTS // (stack.width * len(chosen[some])), 1)
                which = some if rows is ALL else places[chosen[some]]
                for first in range(0, len(theta), size):
                    batch = slice(first, first + size)
                    yield batch, chosen[some], stack.jet(theta[batch], which, basis, order, summed)

    @quiet
    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        values = np.zeros((len(theta), len(self._places[0, rows])))
        for batch, chosen, jet in self._jets(theta, rows, np.empty((theta.shape[1], 0)), 0, False):
            values[batch, chosen] = jet.value
        return values

    def loglik(self, theta: Array) -> Array:
        total = self.terms(theta).sum(axis=1)
        return np.where(np.isnan(total), -np.inf, total)

    @quiet
    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        count, size = len(theta), basis.shape[1]
        value, gradient = np.zeros(count), np.zeros((count, size))
        hessian = np.zeros((count, size, size) if order > 1 else 0)
        for batch, _, jet in self._jets(theta, ALL, basis, order, True):
            value[batch] += jet.value.sum(axis=1)
            gradient[batch] += jet.gradient.sum(axis=1)
            if order > 1:
                hessian[batch] += jet.hessian[:, 0]
        return Derivatives(np.where(np.isnan(value), -np.inf, value), gradient, hessian)

    @quiet
    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        count, size = len(self._places[0, rows]), basis.shape[1]
        score, information = np.zeros((count, size)), np.zeros((count, size, size))
        for _, chosen, jet in self._jets(theta[None], rows, basis, 2, False):
            score[chosen], information[chosen] = jet.gradient[0], -jet.hessian[0]
        return TermDerivatives(np.broadcast_to(np.eye(size), information.shape), score, information)


def products(left: Array, right: Array, summed: bool) -> Array:
    """Return left' right for each group, or the sum over groups, from arrays (..., m, rows, columns)."""
    if summed:
        left, right = (
            each.reshape(*each.shape[:-3], 1, each.shape[-3] * each.shape[-2], each.shape[-1]) for each in (left, right)
        )
    return np.swapaxes(left, -1, -2) @ right


def alike(*sizes: Array) -> list[Array]:
    """Return sets of positions within which each of the sizes varies by a factor of 2 at most."""
    classes = np.unique(np.ceil(np.log2(np.maximum(sizes, 1))), axis=1, return_inverse=True)[1].ravel()
    return [np.flatnonzero(classes == each) for each in range(classes.max(initial=-1) + 1)]
