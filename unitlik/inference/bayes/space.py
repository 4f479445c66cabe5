"""Prior times likelihood, over coordinates that have no bounds and no constraints."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg

from unitlik.focus.base import Focus
from unitlik.inference.bayes.prior import Prior
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array, blocks
from unitlik.numerics.correlations import free_correlations, vine_correlations, vine_log_jacobian
from unitlik.numerics.ranges import Range
from unitlik.numerics.tolerances import NEGLIGIBLE

_FIXED = 1e-14  # of the longest step: a parameter with a shorter one is fixed by constraints, but for rounding


class Shear(NamedTuple):
    """Unbounded coordinates that move with the parameter at `place`, from its `origin`. This changes no volume."""

    place: int
    origin: float
    rates: Array
    range: Range

    def moved(self, u: Array, sign: int = 1) -> Array:
        return u + sign * (self.range.bounded(u[..., [self.place]]) - self.origin) * self.rates


@dataclass(frozen=True, eq=False)
class Space:
    """The parameters `free`, each mapped to the line, with the density of `prior` times `likelihood` over them."""

    prior: Prior
    likelihood: Likelihood | None
    free: Array
    base: Array
    """Supplies the parameters that are not free."""
    moves: Array
    """(p, k): how all the parameters move with each free one."""
    steps: Array
    """A natural length for each free parameter."""
    to_basis: Array
    """(p, q): turns a move of the parameters into steps along the likelihood's basis."""
    matrices: tuple[Array, ...] = ()
    """Covariance matrices, as positions (k, k), whose covariances have partial correlations as their coordinates."""
    shear: Shear | None = None
    """Set where an average is solved for along a mix of the coefficients."""
    variance_ratio: float = 1.0
    """What the log density will be divided by. The prior is raised to this power, so that it keeps its weight."""

    @classmethod
    def of(cls, prior: Prior, likelihood: Likelihood) -> "Space":
        """Return the space within the fit's constraints. An aliased coefficient with no prior stays at 0."""
        basis, aliased, base = likelihood.basis, likelihood.aliased, likelihood.start
        whole = np.c_[basis, aliased]
        scale = np.where(norms(whole) > 0, norms(whole), np.inf)
        to_basis = (np.linalg.pinv(whole / scale[:, None]) / scale)[: basis.shape[1]].T
        left_out = (norms(basis) == 0) & prior.flat
        if aliased.size and left_out.any():
            base = base - aliased @ np.linalg.lstsq(aliased[left_out], base[left_out], rcond=None)[0]
            aliased = aliased @ linalg.null_space(aliased[left_out])
        span = np.c_[basis, aliased]
        steps = np.where(norms(basis) > 0, norms(basis), norms(span))
        free, moves = np.arange(len(base)), np.eye(len(base))
        if span.shape[1] < len(base):
            # Under linear constraints, pivoted QR picks a well-conditioned set of parameters that fix the others.
            scaled = span / np.where(steps > _FIXED * steps.max(), steps, np.inf)[:, None]
            free = np.sort(linalg.qr(scaled.T, pivoting=True)[2][: span.shape[1]])
            moves = scaled @ np.linalg.inv(scaled[free])
            moves = np.where(np.abs(moves) > NEGLIGIBLE, moves, 0) * steps[:, None] / steps[free]
        # Bounded parameters go first, so that a scale, which sets the width of the rest, has an axis of its own.
        order = np.argsort([prior.ranges[slot].is_line for slot in free], kind="stable")
        return cls(prior, likelihood, free[order], base, moves[:, order], steps[free[order]], to_basis)

    def with_correlations(self, focus: Focus) -> "Space":
        """Return the space in which every point has valid covariance matrices. Their edge would be a cliff.

        A matrix stays as it is if its covariances are bounded, constrained, or part of the focus.
        """

        def is_free(slots: Array) -> bool:
            below = slots[np.tril_indices(len(slots), -1)]
            unbounded = all(self.prior.ranges[slot].is_line for slot in below)
            return bool(unbounded and np.isin(below, self.free).all() and not np.isin(below, focus.uses).any())

        assert self.likelihood is not None
        plain = self.moving.sum() == len(self.free)
        return replace(self, matrices=tuple(filter(is_free, self.likelihood.covariances if plain else ())))

    @cached_property
    def _correlations(self) -> list[tuple[Array, Array, Array]]:
        """For each matrix: its covariances' coordinates, their positions, and those of their variances, (2, m)."""
        found = []
        for slots in self.matrices:
            pairs = np.array(np.tril_indices(len(slots), -1))
            places = np.argmax(slots[*pairs][:, None] == self.free, axis=1)
            found.append((places, slots[*pairs], slots.diagonal()[pairs]))
        return found

    def only(self, kept: Array) -> "Space":
        return replace(self, free=self.free[kept], moves=self.moves[:, kept], steps=self.steps[kept])

    @cached_property
    def directions(self) -> Array:
        """The `moves` with any shear."""
        directions = self.moves.copy()
        if self.shear is not None:
            directions[:, self.shear.place] += self.moves @ self.shear.rates
        return directions

    @cached_property
    def moving(self) -> Array:
        return np.asarray(self.moves.any(axis=1))

    @cached_property
    def bounded(self) -> list[int]:
        return [place for place, slot in enumerate(self.free) if not self.prior.ranges[slot].is_line]

    @cached_property
    def coupled(self) -> Array:
        """Which pairs of coordinates interact in the prior, or in the parameters that they give."""
        moved = (self.moves != 0).astype(float)
        for slots in self.matrices:
            moved[slots.ravel()] = np.isin(self.free, slots)
        return moved.T @ self.prior.coupled @ moved > 0

    def tied_to(self, focus: Focus) -> Array:
        """Return a mask of the coordinates that move the focus."""
        return np.asarray(self.moves[focus.uses].any(axis=0))

    def theta(self, u: Array) -> Array:
        x = u.copy() if self.shear is None else self.shear.moved(u)
        for place in self.bounded:
            x[:, place] = self.prior.ranges[self.free[place]].bounded(u[:, place])
        plain = self.moving.sum() == len(self.free)
        theta = np.tile(self.base, (len(u), 1)) if plain else self.base + (x - self.base[self.free]) @ self.moves.T
        theta[:, self.free] = x
        for places, slots, variances in self._correlations:
            theta[:, slots] = vine_correlations(u[:, places]) * np.sqrt(theta[:, variances]).prod(axis=1)
        return theta

    def place(self, theta: Array) -> tuple[Array, Array]:
        """Return coordinates close to one parameter vector, and a natural length in each."""
        u, steps = theta[self.free], self.steps.copy()
        for place in self.bounded:
            limits = self.prior.ranges[self.free[place]]
            x = limits.inside(u[place], steps[place])
            u[place], steps[place] = limits.free(x), limits.free_step(x, steps[place])
        for places, slots, variances in self._correlations:
            scales = np.sqrt(self.theta(u[None])[0, variances]).prod(axis=0)
            u[places], steps[places] = free_correlations(theta[slots] / scales), np.fmin(steps[places] / scales, 1)
        return (u if self.shear is None else self.shear.moved(u, -1)), steps

    def draw(self, size: int, rng: np.random.Generator, evenly: bool = False) -> Array:
        """Return parameter vectors from the prior."""
        if self.moving.sum() > len(self.free):
            raise ValueError("Parameters cannot be drawn from a prior within linear constraints. Fit without them.")
        return np.where(self.moving, self.prior.draw(size, rng, self.moving, evenly), self.base)

    def log_prior(self, u: Array, theta: Array) -> Array:
        """Return the log prior density of the coordinates."""
        total = self.prior.log_density(theta, self.moving, self.variance_ratio)
        for place in self.bounded:
            total += self.prior.ranges[self.free[place]].log_jacobian(u[:, place])
        for places, _, variances in self._correlations:
            total += vine_log_jacobian(u[:, places]) + np.log(theta[:, variances]).sum(axis=(1, 2)) / 2
        lower, upper = np.array(self.prior.ranges)[self.moving].reshape(-1, 2).T
        # Rounding can put a point on an end of its range, where a density may be infinite.
        inside = ((theta[:, self.moving] > lower) & (theta[:, self.moving] < upper)).all(axis=1)
        return np.where(inside & (total < np.inf), total, -np.inf)

    def log_density(self, u: Array) -> Array:
        theta = self.theta(u)
        total = np.full(len(u), -np.inf)
        finite = np.flatnonzero(np.isfinite(theta).all(axis=1))
        if len(finite):
            total[finite] = self.log_prior(u[finite], theta[finite])
        if self.likelihood is not None:
            possible = np.flatnonzero(total > -np.inf)
            for some in blocks(len(possible), min(self.likelihood.n_terms, 256)):
                total[possible[some]] += self.likelihood.loglik(theta[possible[some]])
        return np.where(total < np.inf, total, -np.inf)
