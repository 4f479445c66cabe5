"""Likelihoods made from another: some of its terms, the same in other coordinates, or the same with a penalty.

Each starts from `Wrapper`, which passes every member through, and overrides only what it changes. To add a
reparametrisation write a `Transform`, and to add a penalty write a `Penalty`. Neither needs a new likelihood.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from unitlik.likelihood.base import Derivatives, Inequalities, Likelihood, TermDerivatives
from unitlik.numerics.arrays import ALL, Array, Rows
from unitlik.numerics.differences import differentiate


class Wrapper(Likelihood):
    """The likelihood `whole`, with the attributes in `changes` replaced, as in `Wrapper(whole, basis=basis)`."""

    def __init__(self, whole: Likelihood, **changes: Any) -> None:
        self.whole, self._changes = whole, changes
        self.parameters, self.start, self.n_terms = whole.parameters, whole.start, whole.n_terms
        self.structure, self.hints = whole.structure, whole.hints
        self.concave, self.covariances = whole.concave, whole.covariances
        for name, value in changes.items():
            setattr(self, name, value)

    def _around(self, whole: Likelihood) -> Likelihood:
        """Return the same wrapper round another likelihood of the same parameters."""
        return Wrapper(whole, **self._changes)

    def _natural(self, point: Array) -> Array:
        """Return one parameter vector as `whole` takes it."""
        return point

    @cached_property
    def counts(self) -> Array:
        return self.whole.counts

    @cached_property
    def inequalities(self) -> Inequalities:
        return self.whole.inequalities if self.parameters is self.whole.parameters else super().inequalities

    @cached_property
    def basis(self) -> Array:
        return self.whole.basis

    @property
    def aliased(self) -> Array:
        return self.whole.aliased

    @property
    def neutral(self) -> Array:
        return self.whole.neutral

    @cached_property
    def _starts(self) -> Array:
        return self.whole.starts()

    def starts(self) -> Array:
        return self._starts

    def rivals(self, theta: Array) -> Array:
        return self.whole.rivals(theta)

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        return self.whole.terms(theta, rows)

    def loglik(self, theta: Array) -> Array:
        return self.whole.loglik(theta)

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        return self.whole.derivatives(theta, basis, order)

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        return self.whole.term_derivatives(theta, basis, rows)

    def take(self, rows: Array) -> Likelihood:
        return self._around(self.whole.take(rows))

    def simulate(self, theta: Array, rng: np.random.Generator) -> Likelihood:
        return self._around(self.whole.simulate(self._natural(theta), rng))


class Subset(Wrapper):
    """The terms of `whole` at the positions `rows`, which may repeat."""

    def __init__(self, whole: Likelihood, rows: Array) -> None:
        hints = replace(whole.hints, cheap_hessian=False, unimodal_above=np.inf)
        super().__init__(whole, n_terms=len(rows), counts=whole.counts[rows], hints=hints)
        self.rows = rows

    def _around(self, whole: Likelihood) -> Likelihood:
        return Subset(whole, self.rows)

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        return self.whole.terms(theta, self.rows[rows])

    # What `whole` sums over all its terms does not hold for some of them, so these go back to the defaults.
    take = Likelihood.take
    loglik = Likelihood.loglik
    derivatives = Likelihood.derivatives
    term_derivatives = Likelihood.term_derivatives


class Expansion(NamedTuple):
    """A transform's Taylor expansion to second order, at B points, for steps s along q columns of a basis.

    The natural parameters move by s along the first q `directions`, and along each of the m others by
    `slopes @ s + s' curvatures s / 2`. None stands for zeros.
    """

    theta: Array
    """(B, p): the natural parameters, with NaN where there are none."""
    directions: Array
    """(p, q + m)."""
    slopes: Array | None = None
    """(B, m, q)."""
    curvatures: Array | None = None
    """(B, m, q, q)."""

    def chain(self, natural: Derivatives, size: int) -> Derivatives:
        """Apply the chain rule: turn derivatives along `directions` into those along the `size` columns."""
        value, gradient, hessian = natural
        gradient, extra = gradient[:, :size], gradient[:, size:]
        if self.slopes is not None:
            gradient = gradient + (extra[:, None, :] @ self.slopes)[:, 0]
        if hessian.size:
            hessian = self.along_tangents(hessian, size)
            if self.curvatures is not None:
                hessian = hessian + (extra[:, :, None, None] * self.curvatures).sum(axis=1)
        return Derivatives(value, gradient, hessian)

    def along_tangents(self, hessian: Array, size: int) -> Array:
        """Return J'HJ for Hessians H along `directions`, where J is the first-order part of the expansion."""
        if self.slopes is None:
            return hessian[:, :size, :size]
        half = hessian[:, :, :size] + hessian[:, :, size:] @ self.slopes
        return half[:, :size] + self.slopes.swapaxes(1, 2) @ half[:, size:]


class Transform:
    """A map from new coordinates to a likelihood's natural parameters. This one is the identity.

    A new coordinate takes the position of the parameter that it replaces. `point` is a batch of them, (B, p).
    """

    def natural(self, point: Array) -> Array:
        """Return the natural parameters, with NaN where there are none."""
        return point

    def inverse(self, theta: Array) -> Array:
        """Return starting values in the new coordinates for some in the natural ones, with NaN for any to skip."""
        return theta

    def pull_back(self, point: Array, gradient: Array) -> Array:
        """Return gradients in the natural parameters, (B, p), as gradients in the new coordinates."""
        return gradient

    def expand(self, point: Array, basis: Array, order: int) -> Expansion:
        """Return the expansion at the points, whose directions they all share."""
        return Expansion(point, basis)

    def step_factors(self, point: Array) -> Array:
        """Return the factors by which finite differences in the natural parameters must grow at the points."""
        return np.ones(point.shape)


class Reparametrised(Wrapper):
    """The likelihood `whole` in a transform's coordinates. `changes` are the attributes that differ in them."""

    def __init__(self, whole: Likelihood, transform: Transform, **changes: Any) -> None:
        super().__init__(whole, **changes)
        self.transform = transform
        if "start" not in changes:
            self.start = transform.inverse(whole.start[None])[0]

    def _around(self, whole: Likelihood) -> Likelihood:
        return Reparametrised(whole, self.transform, **self._changes)

    def evaluable(self, theta: Array) -> tuple[Array, Array]:
        """Return natural parameters with a valid stand-in for each row that has NaN, and which rows those are."""
        missing = np.asarray(np.isnan(theta).any(axis=1))
        return np.where(missing[:, None], self.whole.start, theta) if missing.any() else theta, missing

    def _natural(self, point: Array) -> Array:
        return self.transform.natural(point[None])[0]

    def _as_starts(self, theta: Array) -> Array:
        points = self.transform.inverse(theta)
        return points[~np.isnan(points).any(axis=1)]

    @cached_property
    def _neutral(self) -> Array:
        return next(iter(self._as_starts(self.whole.neutral[None])), self.start)

    @property
    def neutral(self) -> Array:
        return self._neutral

    @cached_property
    def _starts(self) -> Array:
        return self._as_starts(self.whole.starts())

    def rivals(self, theta: Array) -> Array:
        return self._as_starts(self.whole.rivals(self._natural(theta)))

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        natural, missing = self.evaluable(self.transform.natural(theta))
        return np.where(missing[:, None], -np.inf, self.whole.terms(natural, rows))

    def loglik(self, theta: Array) -> Array:
        natural, missing = self.evaluable(self.transform.natural(theta))
        return np.where(missing, -np.inf, self.whole.loglik(natural))

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        return self.carried(self.whole.derivatives, theta, basis, order)

    def carried(
        self, natural: Callable[[Array, Array, int], Derivatives], point: Array, basis: Array, order: int
    ) -> Derivatives:
        """Return the derivatives in these coordinates of a function that gives its own in the natural ones."""
        expansion = self.transform.expand(point, basis, order)
        theta, missing = self.evaluable(expansion.theta)
        found = expansion.chain(natural(theta, expansion.directions, order), basis.shape[1])
        return found._replace(value=np.where(missing, -np.inf, found.value))

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        expansion = self.transform.expand(theta[None], basis, 2)
        terms = self.whole.term_derivatives(expansion.theta[0], expansion.directions, rows)
        if expansion.directions.shape == basis.shape:
            return terms
        natural = Derivatives(np.empty(0), terms.gradients(), terms.hessians())
        return TermDerivatives.dense(*expansion.chain(natural, basis.shape[1])[1:])


class Penalty(ABC):
    """A function of the parameters that is added to a log-likelihood.

    Only `value` is needed. By default its derivatives are finite differences, and the observations share it equally.
    """

    describes_sampling = False
    """Whether it is part of how the data arose, so that the likelihood cannot draw new data without it."""

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood = likelihood

    @abstractmethod
    def value(self, theta: Array) -> Array:
        """Return what is added, (B,)."""

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        return Derivatives.stack(differentiate(self.value, at, basis, order, self.likelihood.bounds) for at in theta)

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        """Return the chosen terms' shares of the value, (B, n)."""
        return np.outer(self.value(theta), self._shares(rows))

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> tuple[Array, Array]:
        """Return the gradients, (n, q), and Hessians, (n, q, q), of those shares at one point."""
        _, gradient, hessian = self.derivatives(theta[None], basis, 2)
        return self._shares(rows)[:, None] * gradient, self._shares(rows)[:, None, None] * hessian

    @property
    def start(self) -> Array:
        """A point at which both the likelihood and the penalty are finite."""
        return self.likelihood.start

    def starts(self) -> Array:
        """Return starting values, (K, p), for any further maxima that the penalty may cause."""
        return np.empty((0, len(self.likelihood.parameters)))

    def on(self, likelihood: Likelihood, rows: Rows = ALL) -> "Penalty":
        """Return the same penalty for another likelihood, whose terms stand for these `rows` of this one's."""
        return type(self)(likelihood)

    def _shares(self, rows: Rows) -> Array:
        return self.likelihood.counts[rows] / self.likelihood.counts.sum()


class Penalised(Wrapper):
    """A penalty's likelihood, plus the penalty."""

    def __init__(self, penalty: Penalty) -> None:
        whole = penalty.likelihood
        super().__init__(whole, concave=False, hints=replace(whole.hints, unimodal_above=np.inf))
        self.penalty = penalty

    def _around(self, whole: Likelihood) -> Likelihood:
        return Penalised(self.penalty.on(whole))

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        return self.whole.terms(theta, rows) + self.penalty.terms(theta, rows)

    def loglik(self, theta: Array) -> Array:
        total = self.whole.loglik(theta) + self.penalty.value(theta)
        return np.where(np.isfinite(total), total, -np.inf)

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        own, added = self.whole.derivatives(theta, basis, order), self.penalty.derivatives(theta, basis, order)
        hessian = own.hessian + added.hessian if order > 1 else own.hessian
        return Derivatives(np.fmax(own.value + added.value, -np.inf), own.gradient + added.gradient, hessian)

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        own = self.whole.term_derivatives(theta, basis, rows)
        gradients, hessians = self.penalty.term_derivatives(theta, basis, rows)
        return TermDerivatives.dense(own.gradients() + gradients, own.hessians() + hessians)

    def take(self, rows: Array) -> Likelihood:
        return Penalised(self.penalty.on(self.whole.take(rows), rows))

    def simulate(self, theta: Array, rng: np.random.Generator) -> Likelihood:
        if self.penalty.describes_sampling:
            return Likelihood.simulate(self, theta, rng)
        return super().simulate(theta, rng)
