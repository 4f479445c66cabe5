"""The parameters of a model with an interaction between the groups and one direction of its parameters."""

from dataclasses import replace

import numpy as np

from unitlik.likelihood.base import Likelihood, Parameter
from unitlik.numerics.arrays import ALL, Array, Rows

# A parameter takes no part in the direction if its share of it, in standard errors, is below this.
_NO_PART = 1e-10
MOST_INTERACTION_CELLS = 30_000_000
"""The most rows times groups that a design is widened to hold."""


class GroupLayout:
    """The split parameters: one of the whole's, the pivot, is replaced in place by one for each group.

    A group's pivot moves the whole's parameters along `direction`.
    """

    def __init__(self, likelihood: Likelihood, direction: Array, n_groups: int) -> None:
        span = np.c_[likelihood.basis, likelihood.aliased]
        lengths = np.linalg.norm(span, axis=1)
        reach = np.where(lengths > 0, lengths, 1)
        if span.shape[1] < len(span):  # linear constraints tie other parameters to these
            scaled = span / reach[:, None]
            direction = reach * (scaled @ np.linalg.lstsq(scaled, direction / reach, rcond=None)[0])
        sizes = np.abs(direction) / reach
        self.pivot, self.n_groups = int(np.argmax(sizes)), n_groups
        self.direction = np.where(sizes > _NO_PART * sizes.max(), direction / direction[self.pivot], 0)
        self.origin = np.r_[: self.pivot, np.full(n_groups, self.pivot), self.pivot + 1 : len(span)]
        """The whole's parameter behind each split one."""
        self.own = slice(self.pivot, self.pivot + n_groups)
        self.moved = np.flatnonzero(self.direction)
        self.apart = np.eye(len(self.origin))[:, self.own][:, 1:]
        """The moves of the split parameters, (P, k), that make the groups differ."""
        self.aliased = self.apart[:, :0]
        """Any further ones, which change no term."""

    def common(self, theta: Array) -> Array:
        """Return the split parameters, (..., P), at which every group has these of the whole, (..., p)."""
        split = (theta - theta[..., [self.pivot]] * self.direction)[..., self.origin]
        split[..., self.own] = theta[..., [self.pivot]]
        return split

    def to_group(self, group: int) -> Array:
        """Return the matrix, (p, P), that gives a group's parameters of the whole."""
        matrix = np.eye(len(self.direction))[:, self.origin]
        matrix[:, self.own] = 0
        matrix[:, self.pivot + group] = self.direction
        return matrix

    def place(self, old: int) -> int:
        """Return where one of the whole's parameters stands among the split ones; for the pivot, the first."""
        return old + (self.n_groups - 1) * (old > self.pivot)

    def interaction(self, design: Array, codes: Array, slots: Rows = ALL) -> Array:
        """Split a design whose columns go with the first of the parameters in `slots`."""
        places = np.arange(len(self.direction))[slots][: design.shape[1]]
        pivot = np.searchsorted(places, self.pivot)
        wider = design[:, np.repeat(np.arange(len(places)), np.where(places == self.pivot, self.n_groups, 1))]
        wider[:, pivot : pivot + self.n_groups] = 0
        wider[np.arange(len(codes)), pivot + codes] = design @ self.direction[places]
        return wider

    def parameters(self, whole: Likelihood) -> tuple[Parameter, ...]:
        pivot = whole.parameters[self.pivot]
        own = [replace(pivot, name=f"{pivot.name}[{group}]") for group in range(self.n_groups)]
        return (*whole.parameters[: self.pivot], *own, *whole.parameters[self.pivot + 1 :])

    def dispersion(self, whole: Likelihood) -> int | None:
        """Return where the whole's free dispersion stands, if the groups still share it."""
        scale = whole.structure.dispersion
        return None if scale is None or self.direction[scale] else self.place(scale)
