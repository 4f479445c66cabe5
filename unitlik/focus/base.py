"""A focus: one smooth function of the parameters, and the axis along which it is searched."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, final

import numpy as np

from unitlik.likelihood.source import Source
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.differences import jacobian
from unitlik.numerics.links import Identity, Link, Log

_DIFFERENCE = 1e-5  # in natural steps
_LEAST_DIFFERENCE = 1e-9  # relative to a parameter, so that rounding does not swallow the step


@dataclass(frozen=True)
class Axis:
    """An increasing map from a position t, where curves are well behaved, to the value that users see.

    Everything below `results` works in positions: the odds ratio exp(x) is searched along x.
    The value is `shift + factor * link.mean(sign * t)`.
    """

    link: Link = field(default_factory=Identity)
    shift: float = 0.0
    factor: float = 1.0

    @property
    def sign(self) -> int:
        return 1 if (self.factor > 0) == self.link.increasing else -1

    @property
    def is_log(self) -> bool:
        return isinstance(self.link, Log) and self.shift == 0 and self.factor > 0

    @quiet
    def value(self, position: Any) -> Any:
        return self.shift + self.factor * self.link.mean(self.sign * np.asarray(position, float))[0]

    @quiet
    def position(self, value: Any) -> Any:
        """Return the positions of values, with NaN for those that the map never reaches."""
        return self.sign * self.link.predictor((np.asarray(value, float) - self.shift) / self.factor)

    @quiet
    def rate(self, position: Any) -> Any:
        """Return the derivative of the value in the position."""
        position = np.asarray(position, float)
        return self.sign * self.factor * self.link.mean(self.sign * position)[1] * np.ones_like(position)


class Level(NamedTuple):
    """A function that is 0 where the focus is at position t, for a batch of parameters and positions."""

    residual: Array
    gradient: Array
    """In the parameters, (B, p)."""
    rate: Array
    """Minus its derivative in t."""


class Focus(ABC):
    """A quantity of interest. A kind of focus implements `position` and `gradient`.

    `uses` are the parameters that it depends on, with the one that it names first at the front.
    """

    label: str
    uses: Array
    axis: Axis = Axis()
    limits: tuple[float, float] = (-np.inf, np.inf)
    """Positions that are known to bound the focus."""
    parameter: int | None = None
    """The parameter that the focus is a monotone function of, if there is one."""
    invertible: bool = False
    """Whether it is such a function, with an inverse in closed form."""
    flat_levels: bool = False
    """Whether each level set is a hyperplane."""
    may_branch: bool = False
    """Whether a level set may have several branches, or the focus a pole, so that solvers need more starts."""
    no_pole: bool = False
    """Whether it is known to be finite wherever the parameters are."""
    connected_levels: bool = False
    """Whether each level set is known to be connected, so that even a focus with a pole needs no more starts."""
    averages_chances: bool = False
    """Whether it averages fitted probabilities, which turn into steps as the coefficients grow."""
    saturates: bool = False
    """Whether a much steeper fit can have the same value, as with the average slope of a probability."""
    predicts: bool = False
    """Whether it is made of fitted means, which a link bends."""
    is_formula: bool = False
    """Whether it is known to read only the parameters, and so to be cheap however many rows there are."""
    has_contrast: bool = True
    """False if it compares two kinds of row, and was taken for rows that lack one of them."""

    @property
    def has_branches(self) -> bool:
        """Whether a level set may have several branches, as a product's hyperbola does."""
        return self.may_branch and not (self.flat_levels or self.connected_levels)

    @abstractmethod
    def position(self, theta: Array) -> Array:
        """Return the position on the axis, (B,), of parameters (B, p)."""

    @abstractmethod
    def gradient(self, theta: Array) -> Array:
        """Return the gradient of the position, (B, p)."""

    def value(self, theta: Array) -> Array:
        return self.axis.value(self.position(theta))

    def parameter_at(self, t: Array) -> Array:
        """Return the parameter at positions, for a focus that is `invertible`."""
        raise NotImplementedError

    def check_limit(self, theta: Array, spread: Array, natural: Array) -> None:  # noqa: B027
        """Raise if the focus means nothing at a maximum at infinity, given its covariance's root and a usual one."""

    def take(self, rows: Array) -> "Focus":
        """Return the focus for a fit to some of the rows used. One that averages over the rows changes."""
        return self

    def near(self, theta: Array) -> "Focus":
        """Return an approximation from fewer rows, made for parameters like these, (B, p), or else this focus."""
        return self

    def contrast_at(self, t: float) -> "Focus | None":
        """Return the focus a - t b, if this one is known to be a ratio a / b. For an infinite t it is b."""
        return None

    def merged(self, others: Sequence["Focus"]) -> "Focus | None":
        """Return one focus that is the mean of this and its versions in other imputed data sets, if there is one."""
        return None

    def residual(self, theta: Array, t: float) -> Array:
        """Return a function that is 0 where the focus is at t, with no pole if one is known, and at little cost."""
        return self.position(theta) - t

    def level(self, theta: Array, t: Array) -> Level:
        return Level(self.position(theta) - t, self.gradient(theta), np.ones(len(theta)))

    def snap(self, theta: Array, t: Array) -> Array:
        """Remove the rounding error from points on their level sets, if the focus is a parameter."""
        return theta

    def curvatures(self, theta: Array, t: Array, basis: Array, steps: Array) -> Array:
        """Return the Hessians of `level` along `basis`, (B, q, q), given a natural step per parameter."""
        # A focus that reads the rows holds an array of them for every difference.
        parts = [slice(None)] if self.is_formula else [slice(row, row + 1) for row in range(len(t))]
        return np.concatenate([self._differenced(theta[some], t[some], basis, steps) for some in parts])

    @final
    def curvature(self, theta: Array, t: float, basis: Array, steps: Array) -> Array:
        """Return `curvatures` at one point."""
        return self.curvatures(theta[None], np.array([t]), basis, steps)[0]

    def _differenced(self, theta: Array, t: Array, basis: Array, steps: Array) -> Array:
        moving, size = self.uses[steps[self.uses] > 0], theta.shape[1]
        sizes = np.maximum(_DIFFERENCE * steps[moving], _LEAST_DIFFERENCE * np.abs(theta[:, moving]).max(axis=0))

        def gradients(moves: Array) -> Array:
            points = (theta + moves[:, None]).reshape(-1, size)
            return self.level(points, np.tile(t, len(moves))).gradient.reshape(len(moves), *theta.shape)

        rates = jacobian(gradients, np.zeros(size), moving[:, None] == np.arange(size), sizes)
        hessians = basis[moving].T @ np.nan_to_num(rates).swapaxes(0, 1) @ basis
        return (hessians + hessians.swapaxes(1, 2)) / 2


class LinearFocus(Focus):
    """A monotone function of a linear combination: `axis.link`'s predictor is `weights @ theta + offset`."""

    flat_levels = is_formula = True

    def __init__(
        self,
        label: str,
        weights: Array,
        offset: float = 0.0,
        axis: Axis | None = None,
        uses: Array | None = None,
    ) -> None:
        self.label, self.axis = label, axis or Axis()
        self.weights, self.offset = self.axis.sign * weights, self.axis.sign * offset
        self.uses = np.flatnonzero(weights) if uses is None else uses[weights[uses] != 0]
        self.parameter = int(self.uses[0]) if len(self.uses) == 1 else None
        self.invertible = self.parameter is not None

    def parameter_at(self, t: Array) -> Array:
        return (t - self.offset) / self.weights[self.uses[0]]

    def position(self, theta: Array) -> Array:
        return theta @ self.weights + self.offset

    def gradient(self, theta: Array) -> Array:
        return np.repeat(self.weights[None], len(theta), axis=0)

    def snap(self, theta: Array, t: Array) -> Array:
        # A spike in the likelihood can be narrower than the spacing of floats.
        if self.parameter is not None:
            theta = theta.copy()
            theta[:, self.parameter] = self.parameter_at(t)
        return theta


class ScaleFocus(Focus):
    """A positive power of a scale parameter, searched on the log scale."""

    flat_levels = is_formula = invertible = True
    axis = Axis(Log())

    def __init__(self, label: str, parameter: int, power: float = 1.0) -> None:
        self.label, self.power = label, power
        self.parameter, self.uses = parameter, np.array([parameter])

    def parameter_at(self, t: Array) -> Array:
        return np.exp(t / self.power)

    def position(self, theta: Array) -> Array:
        return self.power * np.log(theta[:, self.uses[0]])

    def gradient(self, theta: Array) -> Array:
        gradient = np.zeros(theta.shape)
        gradient[:, self.uses] = self.power / theta[:, self.uses]
        return gradient

    def level(self, theta: Array, t: Array) -> Level:
        gradient, target = np.zeros(theta.shape), self.parameter_at(t)
        gradient[:, self.uses] = 1
        return Level(theta[:, self.uses[0]] - target, gradient, target / self.power)


class FocusRequest(ABC):
    """A focus that takes its meaning from the fit, such as a prediction or net benefit."""

    @abstractmethod
    def resolve(self, source: Source) -> Focus:
        """Return the focus in this fit's parameters, or raise a ValueError that says why there is none."""
