"""The one interface between models and everything that is done with them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, final

import numpy as np

from unitlik.numerics.arrays import ALL, Array, Rows, blocks
from unitlik.numerics.differences import differentiate, natural_steps
from unitlik.numerics.links import Link


@dataclass(frozen=True)
class Parameter:
    """A named parameter and its closed range. A scale is positive, and is searched on the log scale."""

    name: str
    lower: float = -np.inf
    upper: float = np.inf
    is_scale: bool = False
    refusal: str = ""
    """If the bounds only stand in for infinity, why an estimate on one is refused."""

    @classmethod
    def scale(cls, name: str) -> "Parameter":
        return cls(name, lower=0.0, is_scale=True)

    def check_estimate(self, value: float) -> None:
        if self.refusal and np.isclose(value, [self.lower, self.upper], atol=0).any():
            raise ValueError(self.refusal)


class Derivatives(NamedTuple):
    """Value (B,), gradient (B, q) and Hessian (B, q, q) along the q columns of a basis."""

    value: Array
    gradient: Array
    hessian: Array  # empty unless the second order was asked for

    @classmethod
    def stack(cls, at_points: Iterable[tuple[Any, Array, Array]]) -> "Derivatives":
        """Return the batch, from the value, gradient and Hessian at each point."""
        return cls(*map(np.array, zip(*at_points, strict=True)))


class TermDerivatives(NamedTuple):
    """Each term's derivatives, through the k quantities by which the parameters reach it.

    With `design` Z (n, k, q), `score` u (n, k) and `information` D (n, k, k), a term's gradient is
    Z'u and its Hessian is -Z'DZ.
    """

    design: Array
    score: Array
    information: Array

    @classmethod
    def dense(cls, gradients: Array, hessians: Array) -> "TermDerivatives":
        """Return the derivatives of terms that have no simpler form than (n, q) and (n, q, q)."""
        return cls(np.broadcast_to(np.eye(gradients.shape[1]), hessians.shape), gradients, -hessians)

    @classmethod
    def gathered(
        cls, parts: Iterable[tuple[Rows, "TermDerivatives"]], shape: tuple[int, int, int]
    ) -> "TermDerivatives":
        """Return those of a design of this shape, from parts that go in some of its rows and may have a smaller k."""
        design, score, information = np.zeros(shape), np.zeros(shape[:2]), np.zeros((*shape[:2], shape[1]))
        for where, found in parts:
            k = found.score.shape[1]
            design[where, :k], score[where, :k], information[where, :k, :k] = found
        return cls(design, score, information)

    def gradients(self) -> Array:
        return np.einsum("nk,nkq->nq", self.score, self.design)

    def hessians(self) -> Array:
        return -self.design.swapaxes(1, 2) @ self.information @ self.design


class VarianceComponents(NamedTuple):
    """How the expected information on q coefficients depends on k variances, and how well those are known."""

    directions: Array
    """(p, q): the moves of the coefficients along which information is measured."""
    information: Array
    slopes: Array
    """(k, q, q): its derivative in each variance."""
    variance_information: Array
    score: Callable[[], Array]
    """Gives the slope of the log-likelihood in each variance, (k,), which is not 0 at a bound. It costs a pass."""


class Inequalities(NamedTuple):
    """The valid parameters are those with `normals @ theta >= limits`."""

    normals: Array
    limits: Array


@dataclass(frozen=True)
class Structure:
    """What a model's parameters mean. They are given by position."""

    derived: Mapping[str, str] = field(default_factory=dict)
    """Further names that a focus may use, each an expression in the parameters' names."""
    dispersion: int | None = None
    """A free dispersion that is orthogonal to the rest."""
    dispersion_exponent: int = 1
    """The power of that parameter to which variances are proportional: 2 for a standard deviation."""
    dispersions: tuple[int, ...] = ()
    """The free dispersions, where there are several. Leave-out steps hold them still."""
    cuts: tuple[int, ...] = ()
    """Those that place the cuts between ordered categories. They are no effects, so 0 means nothing for them."""
    shapes: tuple[int, ...] = ()
    """Other parameters that set the spread of the response, such as a negative binomial's alpha."""

    @property
    def variance_parameters(self) -> tuple[int, ...]:
        """All those that set variances. Intervals allow for their being estimated."""
        return (*self.dispersions, *self.shapes) if self.dispersion is None else (self.dispersion,)


@dataclass(frozen=True)
class SearchHints:
    """What solvers may assume about a likelihood, to save time."""

    cheap_hessian: bool = False
    """Whether a Hessian costs little more than a gradient, so that solvers should always use it."""
    smooth: bool | None = True
    """False if it has kinks, steps or edges near the maximum, and None if it may have some elsewhere."""
    unimodal_above: float = np.inf
    """A log-likelihood above which every maximum is unique, with the focus held or free, so `starts` are not needed."""
    transforms: Mapping[int, Link] = field(default_factory=dict)
    """Parameters, by position, that are searched along a link's predictor. A link leaves finite bounds in place."""
    scale_power: int = 0
    """If the one transformed parameter is a scale, the power of it as which all the others can run to infinity."""
    noisy_when_wide: bool = False
    """Whether its values lose digits as a variance between groups runs to infinity."""


class Likelihood(ABC):
    """A log-likelihood that is a sum of independent terms, one for each row, group or study.

    A model sets `parameters`, `start` and `n_terms`, and implements `terms`. Every other member has
    a general default, which a model overrides to be faster or to declare structure. `theta` is a
    batch of parameter vectors, (B, p), unless a method says otherwise. Instances never change.

    What only some models know, such as their variance components, is declared in `capabilities.py`.
    """

    parameters: tuple[Parameter, ...]
    start: Array
    """A valid parameter vector, as near to the maximum as is known."""
    n_terms: int

    structure: Structure = Structure()
    hints: SearchHints = SearchHints()
    concave: bool = False
    """Whether a local maximum on any hyperplane is the global one there, so that one start is enough."""
    covariances: tuple[Array, ...] = ()
    """Matrices of parameters, as their positions (k, k), that must be positive semi-definite."""
    _modes: Any = None
    """Where the solver keeps the maxima once it has found them, so that every focus shares one search."""
    _modes_of_parts: Any = None
    """The same for the refits to some of the terms."""

    @abstractmethod
    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        """Return the chosen terms, (B, n). They are -inf or NaN where `theta` is not valid."""

    @cached_property
    def counts(self) -> Array:
        """The number of observations in each term."""
        return np.ones(self.n_terms)

    @final
    @cached_property
    def names(self) -> list[str]:
        """The names of `parameters`."""
        return [parameter.name for parameter in self.parameters]

    @final
    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """The lower and upper ends of the ranges of `parameters`."""
        lower, upper = np.array([(each.lower, each.upper) for each in self.parameters], float).T
        return lower, upper

    @cached_property
    def inequalities(self) -> Inequalities:
        """All linear limits on the parameters, their own ranges included."""
        lower, upper = self.bounds
        below = np.flatnonzero(np.isfinite(lower))
        above = np.flatnonzero(np.isfinite(upper))
        normals = np.zeros((len(below) + len(above), len(lower)))
        normals[np.arange(len(normals)), np.r_[below, above]] = np.repeat([1, -1], [len(below), len(above)])
        return Inequalities(normals, np.r_[lower[below], -upper[above]])

    @cached_property
    def basis(self) -> Array:
        """The directions in which parameters may move, (p, q), each of about one standard error.

        Aliased and linearly constrained directions are left out.
        """
        return np.diag(natural_steps(self.loglik, self.start, self.bounds))

    @property
    def aliased(self) -> Array:
        """Directions along which no term changes, (p, k). A focus that moves along one is inestimable."""
        return np.empty((len(self.parameters), 0))

    @property
    def neutral(self) -> Array:
        """A valid, moderate parameter vector, even where the maximum is at infinity."""
        return self.start

    def starts(self) -> Array:
        """Return more starting values, (K, p). A likelihood that may have several modes gives some."""
        return np.empty((0, len(self.parameters)))

    def rivals(self, theta: Array) -> Array:
        """Return starting values for other local maxima with the same focus as one point, (p,), of the profile."""
        return self.starts()

    def loglik(self, theta: Array) -> Array:
        """Return the sum of the terms, (B,), with -inf where `theta` is not valid."""
        total = np.zeros(len(theta))
        for rows in blocks(self.n_terms, len(theta)):
            total += self.terms(theta, rows).sum(axis=1)
        total[np.isnan(total)] = -np.inf
        return total

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        """Differentiate the sum along the columns of `basis`, which are about a standard error long."""
        return Derivatives.stack(differentiate(self.loglik, point, basis, order, self.bounds) for point in theta)

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        """Differentiate each chosen term twice at one parameter vector, (p,)."""
        _, score, hessian = differentiate(lambda at: self.terms(at, rows), theta, basis, 2, self.bounds)
        return TermDerivatives.dense(score.T, np.moveaxis(hessian, -1, 0))

    def take(self, rows: Array) -> "Likelihood":
        """Return the likelihood of the terms at these positions, which may repeat. Whole copies are independent."""
        from unitlik.likelihood.wrappers import Subset  # which is itself a Likelihood

        return Subset(self, rows)

    def simulate(self, theta: Array, rng: np.random.Generator) -> "Likelihood":
        """Return the likelihood of new data drawn at one parameter vector, with the same terms."""
        raise ValueError("This model does not say how to draw new data. Pass your own generator as simulate=.")


def coordinates(likelihood: Likelihood, move: Array) -> Array:
    """Return the steps along a likelihood's `basis` that come closest to a move of the parameters, (..., p)."""
    reach = np.linalg.norm(likelihood.basis, axis=1)
    scale = np.divide(1, reach, out=np.zeros(len(reach)), where=reach > 0)
    return np.linalg.lstsq(likelihood.basis * scale[:, None], (move * scale).T, rcond=None)[0].T
