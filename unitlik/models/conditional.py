"""Logistic and Poisson regression given each stratum's total, which removes the stratum's own intercept.

A stratum's likelihood is exp(y'η) / Σ exp(u'η), summed over the responses u with the same total (Breslow and Day
1980). For counts, or a single case, that is a multinomial likelihood (Hausman, Hall and Griliches 1984).
"""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from unitlik.likelihood.base import Derivatives, Parameter
from unitlik.likelihood.capabilities import Traits
from unitlik.likelihood.interaction import MOST_INTERACTION_CELLS, GroupLayout
from unitlik.models.stacked import Stack, Stacked, alike, products
from unitlik.numerics.arrays import ALL, Array, Rows, quiet
from unitlik.numerics.design import DesignFactors, factorise

_NONE = np.empty(0)


@dataclass(eq=False)
class _Strata(Stack):
    """Strata as arrays (m, n, ...). Padding has the row number -1 and the offset -inf."""

    members: Array
    rows: Array
    y: Array
    design: Array
    offset: Array
    slots: Rows

    def __post_init__(self) -> None:
        self.totals, self.width = self.y.sum(axis=1), self.design[0].size

    def predictor(self, theta: Array, which: Rows) -> Array:
        return np.tensordot(theta[:, self.slots], self.design[which], (1, 2)) + self.offset[which]

    @abstractmethod
    def draw(self, theta: Array, rng: np.random.Generator) -> Array:
        """Return new responses with the same totals."""


class _Multinomial(_Strata):
    """Events fall on the rows independently: counts, or one case among controls."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # Centring on the rows with events avoids cancellation under separation, where the term tends to 0.
        shares = self.y / self.totals[:, None]
        self.design = self.design - shares[:, None, :] @ self.design
        self.offset = self.offset - (shares * np.where(self.rows < 0, 0, self.offset)).sum(axis=1, keepdims=True)

    def jet(self, theta: Array, which: Rows, basis: Array, order: int, summed: bool) -> Derivatives:
        eta, totals = self.predictor(theta, which), self.totals[which]
        top = eta.max(axis=2, keepdims=True)
        shares = np.exp(eta - top)
        mass = shares.sum(axis=2, keepdims=True)
        value = -totals * (top + np.log(mass))[..., 0]
        if not order:
            return Derivatives(value, _NONE, _NONE)
        shares /= mass
        moves = self.design[which] @ basis[self.slots]
        mean = shares[:, :, None, :] @ moves
        gradient = -totals[:, None] * mean[:, :, 0]
        if order < 2:
            return Derivatives(value, gradient, _NONE)
        spread = (moves - mean) * np.sqrt(totals[:, None] * shares)[..., None]
        return Derivatives(value, gradient, -products(spread, spread, summed))

    def draw(self, theta: Array, rng: np.random.Generator) -> Array:
        # NumPy gives any rounding remainder to the last category, so the padding goes first.
        shares = special.softmax(self.predictor(theta[None], ALL)[0], axis=1)[:, ::-1]
        return rng.multinomial(np.round(self.totals).astype(int), shares)[:, ::-1]


class _Subsets(_Strata):
    """The cases are one of all the subsets of their number.

    Treat the rows as independent Bernoulli variables. The term is the probability of the observed responses over
    that of their total, which is Poisson-binomial and is found by a discrete Fourier transform (Hong 2013). An
    intercept is first added that makes the observed total the expected one, so that the Fourier sum does not cancel.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.width = self.y.shape[1] * (self.design.shape[2] + 8 * int(np.sqrt(self.y.shape[1])))

    def _tilted(self, theta: Array, which: Rows) -> Array:
        """Return log odds whose expected total is the observed one, to a small part of its spread."""
        eta, totals = self.predictor(theta, which), self.totals[which]
        size = eta.shape[2]
        around = (size - totals.astype(int))[None, :, None] + np.array([-1, 0])
        eta = eta - np.take_along_axis(np.sort(eta, axis=2), around, axis=2).mean(axis=2, keepdims=True)
        step = np.log(size) + 1  # bisection on the intercept
        while (step := step / 2) > 0.2 / np.sqrt(size):
            eta -= step * np.sign(special.expit(eta).sum(axis=2) - totals)[..., None]
        return eta

    def jet(self, theta: Array, which: Rows, basis: Array, order: int, summed: bool) -> Derivatives:
        sign = 1 - 2 * self.y[which]
        log_odds = sign * self._tilted(theta, which)
        differs = special.expit(log_odds)
        # With this many roots of unity, the totals that are aliased with ours have a chance below 1e-17.
        variance = np.nanmax((differs * (1 - differs)).sum(axis=2), initial=0)
        totals, sizes = self.totals[which], (self.rows[which] >= 0).sum(axis=1)
        count = int(min(np.maximum(totals, sizes - totals).max() + 1, 10 * np.sqrt(variance) + 30)) | 1
        angles = 2 * np.pi * np.arange(count // 2 + 1)[:, None] / count
        rotated = differs[:, :, None, :] * (np.cos(angles) + 1j * np.sin(angles) * sign[:, None, :])
        factors = (1 - differs)[:, :, None, :] + rotated
        weights = factors.prod(axis=3) * np.where(angles[:, 0] > 0, 2, 1)
        same_total = weights.real.sum(axis=2)
        value = special.log_expit(-log_odds).sum(axis=2) - np.log(same_total / count)
        if not order:
            return Derivatives(value, _NONE, _NONE)
        weights = (weights / same_total[..., None])[..., None]
        rotated /= factors
        moves = sign[..., None] * (self.design[which] @ basis[self.slots])
        sums = rotated @ moves
        mean = (weights * sums).real.sum(axis=2)
        if order < 2:
            return Derivatives(value, -mean, _NONE)
        own = (weights * rotated * (1 - rotated)).real.sum(axis=2)
        sums -= mean[:, :, None]
        variance = products(weights * sums, sums, summed).real + products(own[..., None] * moves, moves, summed)
        return Derivatives(value, -mean, -variance)

    def draw(self, theta: Array, rng: np.random.Generator) -> Array:
        chances = special.expit(self._tilted(theta[None], ALL)[0])
        y, pending = np.zeros(chances.shape), np.arange(len(chances))
        while len(pending):
            y[pending] = rng.random(y[pending].shape) < chances[pending]
            pending = pending[y[pending].sum(axis=1) != self.totals[pending]]
        return y


@dataclass(eq=False)
class Conditional(Stacked):
    """One term for each stratum. The rows are in order of stratum, and `sizes` says how many each has."""

    y: Array
    design: Array
    offset: Array
    sizes: Array
    binary: bool
    """Whether the response is 0 or 1, and not a count."""
    parameters: tuple[Parameter, ...]
    start: Array
    slots: Rows = field(default_factory=lambda: ALL)
    """The parameters that the design has columns for. The others are constant within strata, and so aliased."""

    concave = True
    traits = Traits(separates_baselines=True)

    def __post_init__(self) -> None:
        self.n_terms, self.counts = len(self.sizes), self.sizes.astype(float)
        self._firsts = np.cumsum(self.sizes) - self.sizes
        self._totals = totals = np.add.reduceat(self.y, self._firsts)
        # Only differences within a stratum matter, and a column without any becomes exactly 0.
        self._within = self.design - np.repeat(self.design[self._firsts], self.sizes, axis=0)
        self._has_choice = (totals > 0) & (self.sizes > (totals if self.binary else 1))
        several = self.binary & (totals > 1)
        self.stacks: list[_Strata] = [
            self._stack(kind, members[some])
            for kind, chosen in ((_Multinomial, ~several), (_Subsets, several))
            for members in [np.flatnonzero(self._has_choice & chosen)]
            for some in alike(self.sizes[members])
        ]

    def _stack(self, kind: type[_Strata], members: Array) -> _Strata:
        places = np.arange(self.sizes[members].max())
        real = places < self.sizes[members, None]
        rows = np.where(real, self._firsts[members, None] + places, -1)
        offset = np.where(real, self.offset[rows], -np.inf)
        return kind(members, rows, self.y[rows] * real, self._within[rows] * real[..., None], offset, self.slots)

    @property
    def informative(self) -> Array:
        """Which strata have both a choice of outcomes and rows that differ."""
        return self._has_choice & np.logical_or.reduceat(self._within.any(axis=1), self._firsts)

    @cached_property
    def _factor(self) -> DesignFactors:
        mean = self._totals / self.sizes
        variance = self._has_choice * mean * (1 - mean if self.binary else 1)
        centres = np.add.reduceat(self._within, self._firsts) / self.sizes[:, None]
        return factorise(self._within - np.repeat(centres, self.sizes, axis=0), np.repeat(variance, self.sizes))

    @cached_property
    def basis(self) -> Array:
        return self._embedded(self._factor.whitening)

    @cached_property
    def aliased(self) -> Array:
        absent = np.delete(np.eye(len(self.parameters)), self.slots, axis=1)
        return np.c_[absent, self._embedded(self._factor.aliased)]

    def _embedded(self, directions: Array) -> Array:
        full = np.zeros((len(self.parameters), directions.shape[1]))
        full[self.slots] = directions
        return full

    @property
    def neutral(self) -> Array:
        return np.zeros(len(self.parameters))

    def linear_parameters(self) -> Array:
        return np.zeros(len(self.parameters), bool)

    def take(self, rows: Array) -> Self:
        sizes = self.sizes[rows]
        kept = np.repeat(self._firsts[rows] - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        return replace(self, y=self.y[kept], design=self.design[kept], offset=self.offset[kept], sizes=sizes)

    def with_interaction(self, layout: GroupLayout, codes: Array, theta: Array) -> Self | None:
        places = np.arange(len(self.parameters))[self.slots]
        if not np.isin(layout.moved, places).all() or len(self.y) * layout.n_groups > MOST_INTERACTION_CELLS:
            return None
        return replace(
            self,
            design=layout.interaction(self.design, np.repeat(codes, self.sizes), places),
            parameters=layout.parameters(self),
            start=layout.common(theta),
            slots=np.flatnonzero(np.isin(layout.origin, places)),
        )

    @quiet
    def simulate(self, theta: Array, rng: np.random.Generator) -> Self:
        if (self.y % 1).any():
            raise ValueError("Counts that are not whole numbers cannot be simulated. Pass simulate=.")
        y = self.y.copy()
        for stack in self.stacks:
            real = stack.rows >= 0
            y[stack.rows[real]] = stack.draw(theta, rng)[real]
        return replace(self, y=y, start=theta)
