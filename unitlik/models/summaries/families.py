"""Families of distributions for one observation, each with a location m and a log spread s.

For a family on the whole line m is the median, and for a positive family it is the log of the median.
For counts and the beta it is the mean, taken from their span to the line by a log or a logit.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from scipy import interpolate, special, stats

from unitlik.errors import suggestion
from unitlik.models.regressions.count_laws import PoissonLaw
from unitlik.models.regressions.density import LOG_ROOT_2PI
from unitlik.models.regressions.families import log_negative_binomial_coefficient
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.ranges import Range

_SYMMETRIC = 1e-6
"""Standardised quantiles that cancel to within this are those of a symmetric family."""
_LEAST_OVERDISPERSION = 1e-5
"""The floor on a negative binomial's squared coefficient of variation."""
_BOUNDED_TAIL = 1e-2
"""In standard deviations: if the quantiles at z = 5 and 6 are closer, the family has an end there."""
_FLAT_MEAN = 1e-3
"""Where the mean changes less between tabulated shapes, it does not determine the shape."""
POSITIVE, SHARE = Range(0), Range(0, 1)
FamilyLike: TypeAlias = "str | stats.rv_continuous | stats.rv_discrete | stats.distributions.rv_frozen"
"""A distribution of scipy.stats, frozen or not, or its name."""


def blom_scores(ranks: Any, n: int) -> Any:
    """Return the approximate means of standard normal order statistics (Blom 1958)."""
    return special.ndtri((ranks - 0.375) / (n + 0.25))


@dataclass(frozen=True)
class SummaryFamily(ABC):
    """Arguments broadcast. `quantile` takes a normal score z, so that both tails keep their digits."""

    name: str
    span: Range

    has_spread = True
    """Whether s changes the distribution."""
    discrete = False

    @property
    def positive(self) -> bool:
        return self.span.lower >= 0

    @property
    def skewed(self) -> bool:
        """Whether it is on the whole line and its median is not its mean."""
        return self.span.is_line and abs(self.quantile(np.array([-2.0, 2.0]), 0.0, 0.0).sum()) > _SYMMETRIC

    @abstractmethod
    def log(self, kind: str, y: Any, m: Any, s: Any) -> Array:
        """Return the log of the "pdf", the "cdf" or the "sf"."""

    def log_tails(self, y: Any, m: Any, s: Any) -> Array:
        """Return the logs of the cdf and the sf, stacked."""
        return np.array([self.log("cdf", y, m, s), self.log("sf", y, m, s)])

    @abstractmethod
    def quantile(self, z: Any, m: Any, s: Any) -> Array:
        """Return the value below which the share Φ(z) lies."""

    def linear(self, y: Any) -> Array:
        """Return values on the scale that m shifts."""
        return self.span.free(y)

    def value(self, linear: Any) -> Array:
        return self.span.bounded(linear)

    def unit(self, s: float) -> float:
        """Return about one standard deviation on the linear scale."""
        return float(np.ptp(self.linear(self.quantile(np.array([-1.0, 1.0]), 0.0, s))) / 2)

    def widening(self, m: float, s: float) -> float:
        """Return the derivative in s of the log of that standard deviation."""
        return float(np.log(self.unit(s + 0.05) / self.unit(s - 0.05)) / 0.1)

    @property
    def has_mean(self) -> bool:
        """Whether the mean is finite at every s, or by symmetry may be taken to be the median."""
        return True

    def mean_excess(self, s: Array) -> Array:
        """Return how far the mean is above m on the linear scale, and two derivatives in s: (3, P)."""
        return np.zeros((3, len(s)))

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
class Normal(SummaryFamily):
    """The normal, or if positive the lognormal. exp(s) is the standard deviation on the linear scale."""

    def log(self, kind: str, y: Any, m: Any, s: Any) -> Array:
        linear = self.linear(y)
        z = (linear - m) * np.exp(-s)
        if kind == "pdf":
            return -(z**2) / 2 - (s + LOG_ROOT_2PI) - (linear if self.positive else 0)
        return special.log_ndtr(z if kind == "cdf" else -z)

    def log_tails(self, y: Any, m: Any, s: Any) -> Array:
        # Reported quantiles spend their time here, and the larger tail follows from the smaller.
        z = (self.linear(y) - m) * np.exp(-s)
        smaller = special.log_ndtr(-np.abs(z))
        larger = np.log1p(-np.exp(smaller))
        return np.array([np.where(z < 0, smaller, larger), np.where(z < 0, larger, smaller)])

    def quantile(self, z: Any, m: Any, s: Any) -> Array:
        return self.value(m + np.exp(s) * z)

    def unit(self, s: float) -> float:
        return float(np.exp(s))

    def mean_excess(self, s: Array) -> Array:
        return np.outer([0.5, 1, 2], np.exp(2 * s) * self.positive)


NORMAL, LOGNORMAL = Normal("normal", Range()), Normal("lognormal", POSITIVE)


@dataclass(frozen=True)
class _Poisson(SummaryFamily):
    """It has only chances, which stand in for the "pdf"."""

    has_spread = False
    discrete = True

    def log(self, kind: str, y: Any, m: Any, s: Any) -> Array:
        return PoissonLaw().log_pmf(y, m + 0 * s)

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
        size = 1 / (np.sinh(s) ** 2 + _LEAST_OVERDISPERSION)
        odds = m - np.log(size)
        coefficient = log_negative_binomial_coefficient(y, size)
        return coefficient + y * special.log_expit(odds) + size * special.log_expit(-odds)

    def quantile(self, z: Any, m: Any, s: Any) -> Array:
        size = 1 / (np.sinh(s) ** 2 + _LEAST_OVERDISPERSION)
        return stats.nbinom.ppf(special.ndtr(z), size, size / (size + np.exp(m)))

    def widening(self, m: float, s: float) -> float:
        return float(np.sinh(s) * np.cosh(s) / (np.exp(-m) + np.sinh(s) ** 2))


@dataclass(frozen=True)
class _FromScipy(SummaryFamily):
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

    @cached_property
    def _gap(self) -> float:
        return float(self.distribution.mean(*self.shapes) - self.median) if self.skewed else 0.0

    @property
    def has_mean(self) -> bool:
        return bool(np.isfinite(self._gap))

    def mean_excess(self, s: Array) -> Array:
        return np.tile(self._gap * np.exp(s), (3, 1))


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

    @cached_property
    def has_mean(self) -> bool:  # type: ignore[override]
        means = self.distribution.mean([0.3, 0.9, 3, 30])
        return bool((np.isfinite(means) & (means > 0)).all())

    @cached_property
    @quiet
    def _excess(self) -> interpolate.BSpline:
        s = np.linspace(-3, 9, 121)
        excess = np.log(self.distribution.mean(np.exp(s)) / self.distribution.median(np.exp(s)))
        return interpolate.make_interp_spline(s[np.isfinite(excess)], excess[np.isfinite(excess)], k=5)

    def mean_excess(self, s: Array) -> Array:
        near = np.clip(s, *self._excess.t[[0, -1]])  # it is extrapolated linearly
        value, slope, curvature = (self._excess(near, order) for order in range(3))
        return np.array([value + slope * (s - near), slope, curvature * (s == near)])


@dataclass(frozen=True)
class _Beta(_FromScipy):
    """The logits have about the mean m and the standard deviation exp(s)."""

    def _arguments(self, m: Any, s: Any) -> tuple[Any, ...]:
        return (1 + np.exp(m)) * np.exp(-2 * s), (1 + np.exp(-m)) * np.exp(-2 * s), 0.0, 1.0


@dataclass(frozen=True)
class _CountsByShape(_Poisson):
    """Counts whose mean is set by one of scipy's shapes. The others stay as they were given."""

    distribution: Any
    shapes: tuple[float, ...]
    slot: int
    domain: Range
    shape_of: interpolate.CubicSpline
    """From m to the free shape, as a place on the line."""

    def _shapes(self, m: Array) -> list[Any]:
        # Extrapolate linearly where the table nears an end of the span. Otherwise no shape gives such a mean.
        first, last = self.shape_of.x[[0, -1]]
        near = np.clip(m, first if first < -10 else -np.inf, last if last > 10 else np.inf)
        place = self.shape_of(near) + (m - near) * self.shape_of(near, 1)
        return _with_shape(self.shapes, self.slot, self.domain.bounded(place))

    def log(self, kind: str, y: Any, m: Any, s: Any) -> Array:
        return self.distribution.logpmf(y, *self._shapes(m + 0 * s))

    def quantile(self, z: Any, m: Any, s: Any) -> Array:
        return self.distribution.ppf(special.ndtr(z), *self._shapes(m + 0 * s))


def _with_shape(shapes: tuple[float, ...], slot: int, value: Any) -> list[Any]:
    return [*shapes[:slot], value, *shapes[slot + 1 :]]


POISSON = _Poisson("poisson", POSITIVE)
_BY_NAME = {
    "poisson": POISSON,
    "nbinom": _NegativeBinomial("negative binomial", POSITIVE),
    "beta": _Beta("beta", SHARE, stats.beta),
    "lognorm": LOGNORMAL,
}


def _moving_ends(name: str) -> ValueError:
    return ValueError(
        f"The family {name} has an end that would move with the effect, and then likelihood-ratio intervals do not "
        "hold. For a known range, scale the summaries to between 0 and 1 and use 'beta'. For a heavy tail, use 'lomax'."
    )


def as_family(given: Any) -> SummaryFamily:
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
    if not isinstance(distribution, stats.rv_continuous | stats.rv_discrete):
        raise ValueError(
            "A family must be 'normal', 'lognormal', or a distribution such as scipy.stats.gamma or "
            f"scipy.stats.t(4), not {given!r}."
        )
    name, is_discrete = distribution.name, isinstance(distribution, stats.rv_discrete)
    if name == "norm":
        return NORMAL
    if distribution is not given:
        shape_names = (distribution.shapes or "").replace(",", " ").split()
        named = dict(zip(shape_names, given.args, strict=False)) | given.kwds
        if any(map(np.ndim, named.values())):
            raise ValueError(f"Give each shape of scipy.stats.{name} as one number.")
        shapes = tuple(float(named[each]) for each in shape_names)
    elif distribution.numargs == 1 and is_discrete:
        shapes = (0.5 if np.isfinite(distribution.mean(0.5)) else 3.5,)
    elif distribution.numargs == 1 and distribution.support(1.5) == POSITIVE:
        return _ScaleAndShape(name, POSITIVE, distribution)
    elif not distribution.numargs:
        shapes = ()
    elif is_discrete or (distribution.a, distribution.b) in (Range(), POSITIVE):
        raise ValueError(f"Give the family its shape, as in scipy.stats.{name}({distribution.shapes}).")
    else:
        raise _moving_ends(name)
    span = Range(*map(float, distribution.support(*shapes)))
    if np.isnan(span.lower):
        raise ValueError(f"scipy.stats.{name} does not take the shape {shapes}. Correct it.")
    return (_counts if is_discrete else _of_fixed_shape)(distribution, shapes, span)


def _of_fixed_shape(distribution: Any, shapes: tuple[float, ...], span: Range) -> SummaryFamily:
    name = distribution.name + (f"({', '.join(f'{each:g}' for each in shapes)})" if shapes else "")
    if span not in (Range(), POSITIVE):
        raise _moving_ends(name)
    kind = _LocationScale if span.is_line else _ScaleOnly
    family = kind(name, span, distribution, shapes, float(distribution.median(*shapes)))
    # scipy gives the whole line as the range of some that have an end or are circular, such as pearson3.
    far_steps = np.diff(family.linear(family.quantile(np.array([[-6.0, -5.0], [5.0, 6.0]]), 0.0, 0.0)))
    if (far_steps < _BOUNDED_TAIL * family.unit(0.0)).any():
        raise _moving_ends(name)
    if not np.isfinite(family.log("pdf", family.value(0.0), 0.0, 0.0)):
        raise ValueError(f"The density of {name} is 0 or infinite at its centre, so it is not smooth. Choose another.")
    return family


@quiet
def _counts(distribution: Any, shapes: tuple[float, ...], span: Range) -> SummaryFamily:
    """Free the first shape that is not a whole number by nature, and tabulate it against the mean."""
    if span.lower < 0:
        raise ValueError(f"The family {distribution.name} has negative counts. Use a continuous one, with rounding=1.")

    free = [k for k, each in enumerate(shapes) if distribution.support(*_with_shape(shapes, k, each * 0.9993)) == span]
    if not free:
        raise ValueError(f"The family {distribution.name} has only whole-number shapes to estimate. Try 'binom'.")
    slot = free[0]
    # A shape is a chance, or else has a least value, below which the mean is undefined or infinite.
    valid = [np.isfinite(distribution.mean(*_with_shape(shapes, slot, each))) for each in (0.01, 1.01, 2.01)]
    domain = SHARE if valid[0] and not valid[1] else Range(int(np.argmax(valid)))
    places = np.linspace(-14, 14, 281)
    m = span.free(distribution.mean(*_with_shape(shapes, slot, domain.bounded(places))))
    usable = np.abs(m) < 14
    usable &= np.abs(np.gradient(m)) > _FLAT_MEAN
    order = np.argsort(m[usable])
    shape_of = interpolate.CubicSpline(m[usable][order], places[usable][order], extrapolate=False)
    fixed = [f"{each:g}" if k != slot else distribution.shapes.split(",")[k].strip() for k, each in enumerate(shapes)]
    name = distribution.name + f"({', '.join(fixed)})" * (len(shapes) > 1)
    return _CountsByShape(name, span, distribution, shapes, slot, domain, shape_of)
