"""Families of distributions for one observation, each with a location m and a log spread s.

For a family on the whole line m is the median, and for a positive family it is the log of the median.
For counts it is the log of the mean, and for the beta its logit.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special, stats

from unitlik.arrays import Array
from unitlik.errors import suggestion
from unitlik.likelihood.studies.base import LOG_ROOT_2PI


@dataclass(frozen=True)
class Family(ABC):
    """Arguments broadcast. `quantile` takes a normal score z, so that both tails keep their digits."""

    name: str
    positive: bool

    has_spread = True
    """Whether s changes the distribution."""
    upper = np.inf
    """The end of its range."""
    discrete = False

    @abstractmethod
    def log(self, kind: str, y: Any, m: Any, s: Any) -> Array:
        """Return the log of the "pdf", the "cdf" or the "sf"."""

    @abstractmethod
    def quantile(self, z: Any, m: Any, s: Any) -> Array:
        """Return the value below which the share Φ(z) lies."""

    def linear(self, y: Any) -> Array:
        """Return values on the scale that m shifts."""
        return np.log(y) if self.positive else np.asarray(y, float)

    def value(self, linear: Any) -> Array:
        return np.exp(linear) if self.positive else linear

    def unit(self, s: float) -> float:
        """Return about one standard deviation on the linear scale."""
        return float(np.ptp(self.linear(self.quantile(np.array([-1.0, 1.0]), 0.0, s))) / 2)

    def match(self, values: Array, z: Array) -> tuple[float, float]:
        """Return the (m, s) that best puts values at these normal scores. With no spread to go by, s is NaN."""
        linear = self.linear(values)
        if np.ptp(linear) == 0:
            return float(linear[0]), np.nan if self.has_spread else 0.0
        s = self._spreads_to_try(float(np.ptp(linear)))
        residuals = linear - self.linear(self.quantile(z, 0.0, s[:, None]))
        # A value from a long tail says little, so each counts by the inverse of its variance.
        weights = np.subtract(*(self.linear(self.quantile(z + side, 0.0, s[:, None])) for side in (0.1, -0.1))) ** -2
        weights /= weights.sum(axis=1, keepdims=True)
        m = (weights * residuals).sum(axis=1)
        best = np.nanargmin((weights * (residuals - m[:, None]) ** 2).sum(axis=1))
        return float(m[best]), float(s[best])

    def _spreads_to_try(self, width: float) -> Array:
        return np.log(width) + np.linspace(-12, 2, 141)


@dataclass(frozen=True)
class Normal(Family):
    """The normal, or if positive the lognormal. exp(s) is the standard deviation on the linear scale."""

    def log(self, kind: str, y: Any, m: Any, s: Any) -> Array:
        linear = self.linear(y)
        z = (linear - m) * np.exp(-s)
        if kind == "pdf":
            return -(z**2) / 2 - (s + LOG_ROOT_2PI) - (linear if self.positive else 0)
        return special.log_ndtr(z if kind == "cdf" else -z)

    def quantile(self, z: Any, m: Any, s: Any) -> Array:
        return self.value(m + np.exp(s) * z)


NORMAL, LOGNORMAL = Normal("normal", False), Normal("lognormal", True)


@dataclass(frozen=True)
class _Poisson(Family):
    """It has only chances, which stand in for the "pdf"."""

    has_spread = False
    discrete = True

    def log(self, kind: str, y: Any, m: Any, s: Any) -> Array:
        return y * m - np.exp(m + 0 * s) - special.gammaln(y + 1)

    def quantile(self, z: Any, m: Any, s: Any) -> Array:
        return stats.poisson.ppf(special.ndtr(z), np.exp(m + 0 * s))

    def unit(self, s: float) -> float:
        return 0.5


@dataclass(frozen=True)
class _NegativeBinomial(_Poisson):
    """A Poisson whose mean is gamma, with the coefficient of variation |sinh(s)|.

    Counts with no extra spread then have an ordinary maximum, at s = 0. A floor on the spread keeps the digits.
    """

    has_spread = True

    def log(self, kind: str, y: Any, m: Any, s: Any) -> Array:
        size = 1 / (np.sinh(s) ** 2 + 1e-5)
        odds = m - np.log(size)
        ways = -special.betaln(size, y + 1) - np.log(size + y)
        return ways + y * special.log_expit(odds) + size * special.log_expit(-odds)

    def quantile(self, z: Any, m: Any, s: Any) -> Array:
        size = 1 / (np.sinh(s) ** 2 + 1e-5)
        return stats.nbinom.ppf(special.ndtr(z), size, size / (size + np.exp(m)))


@dataclass(frozen=True)
class _FromScipy(Family):
    distribution: Any
    shapes: tuple[float, ...] = ()

    @abstractmethod
    def _arguments(self, m: Any, s: Any) -> tuple[Any, ...]:
        """Return the shapes, the loc and the scale."""

    def log(self, kind: str, y: Any, m: Any, s: Any) -> Array:
        return getattr(self.distribution, f"log{kind}")(y, *self._arguments(m, s))

    def quantile(self, z: Any, m: Any, s: Any) -> Array:
        tail, (*shapes, loc, scale) = special.ndtr(-np.abs(z)), self._arguments(m, s)
        return loc + scale * np.where(z < 0, self.distribution.ppf(tail, *shapes), self.distribution.isf(tail, *shapes))


@dataclass(frozen=True)
class _LocationScale(_FromScipy):
    median: float = 0.0

    def _arguments(self, m: Any, s: Any) -> tuple[Any, ...]:
        return *self.shapes, m - self.median * np.exp(s), np.exp(s)


@dataclass(frozen=True)
class _ScaleOnly(_FromScipy):
    median: float = 1.0

    has_spread = False

    def _arguments(self, m: Any, s: Any) -> tuple[Any, ...]:
        return *self.shapes, 0.0, np.exp(m + 0 * s) / self.median

    def _spreads_to_try(self, width: float) -> Array:
        return np.zeros(1)


@dataclass(frozen=True)
class _ScaleAndShape(_FromScipy):
    def _arguments(self, m: Any, s: Any) -> tuple[Any, ...]:
        return np.exp(s), 0.0, np.exp(m) / self.distribution.ppf(0.5, np.exp(s))

    def _spreads_to_try(self, width: float) -> Array:
        return np.linspace(-4, 9, 131)


@dataclass(frozen=True)
class _Beta(_FromScipy):
    """The logits have about the mean m and the standard deviation exp(s)."""

    upper = 1.0

    def _arguments(self, m: Any, s: Any) -> tuple[Any, ...]:
        return (1 + np.exp(m)) * np.exp(-2 * s), (1 + np.exp(-m)) * np.exp(-2 * s), 0.0, 1.0

    def linear(self, y: Any) -> Array:
        return special.logit(y)

    def value(self, linear: Any) -> Array:
        return special.expit(linear)


POISSON = _Poisson("poisson", True)
_BY_NAME = {
    "poisson": POISSON,
    "nbinom": _NegativeBinomial("negative binomial", True),
    "beta": _Beta("beta", True, stats.beta),
    "lognorm": LOGNORMAL,
}


def _moving_ends(name: str) -> ValueError:
    return ValueError(
        f"The family {name} has an end that would move with the effect, and then likelihood-ratio intervals do not "
        "hold. For a known range, scale the summaries to between 0 and 1 and use 'beta'. For a heavy tail, use 'lomax'."
    )


def as_family(given: Any) -> Family:
    """Reduce a name or a scipy.stats distribution, frozen or not, to a family."""
    if isinstance(given, str):
        name = "".join(given.casefold().split()).replace("-", "")
        aliases = {"normal": "norm", "gaussian": "norm", "lognormal": "lognorm", "log_normal": "lognorm"}
        aliases |= {"weibull": "weibull_min", "exponential": "expon", "loglogistic": "fisk"}
        aliases |= {"negativebinomial": "nbinom", "negative_binomial": "nbinom"}
        found = getattr(stats, aliases.get(name, name), None)
        if not isinstance(found, stats.rv_continuous | stats.rv_discrete):
            known = ["normal", "lognormal", "gamma", "weibull", "logistic", "exponential", "beta", "poisson", "nbinom"]
            raise ValueError(f"There is no family {given!r}. {suggestion(given, known)}")
        given = found
    distribution = getattr(given, "dist", given)
    if isinstance(given, stats.rv_continuous | stats.rv_discrete) and given.name in _BY_NAME:
        return _BY_NAME[given.name]
    if getattr(distribution, "name", None) in ("poisson", "nbinom", "beta"):
        raise ValueError(
            f"The parameters of this family are estimated, so pass scipy.stats.{distribution.name} itself."
        )
    if not isinstance(distribution, stats.rv_continuous):
        raise ValueError(
            "A family must be 'normal', 'lognormal', 'poisson', 'nbinom', or a continuous distribution such as "
            f"scipy.stats.gamma or scipy.stats.t(4), not {getattr(distribution, 'name', given)!r}."
        )
    name, is_frozen = distribution.name, distribution is not given
    if name == "norm":
        return NORMAL
    if distribution.numargs and not is_frozen:
        if distribution.numargs == 1 and distribution.support(1.5) == (0, np.inf):
            return _ScaleAndShape(name, True, distribution)
        if (distribution.a, distribution.b) not in [(-np.inf, np.inf), (0, np.inf)]:
            raise _moving_ends(name)
        raise ValueError(f"Give the family its shape, as in scipy.stats.{name}({distribution.shapes}).")
    shape_names = (distribution.shapes or "").replace(",", " ").split()
    named = dict(zip(shape_names, given.args, strict=False)) | given.kwds if is_frozen else {}
    shapes = tuple(float(named[each]) for each in shape_names)
    name += f"({', '.join(f'{each:g}' for each in shapes)})" if shapes else ""
    lower, upper = distribution.support(*shapes)
    if upper != np.inf or lower not in (0, -np.inf):
        raise _moving_ends(name)
    kind = _ScaleOnly if lower == 0 else _LocationScale
    family = kind(name, bool(lower == 0), distribution, shapes, float(distribution.median(*shapes)))
    # scipy gives the whole line as the range of some that have an end or are circular, such as pearson3.
    far_steps = np.diff(family.linear(family.quantile(np.array([[-6.0, -5.0], [5.0, 6.0]]), 0.0, 0.0)))
    if (far_steps < 1e-2 * family.unit(0.0)).any():
        raise _moving_ends(name)
    return family
