"""The independent factors of a prior: one distribution, a multivariate one, or a joint log-density."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import stats
from scipy.optimize import elementwise

from unitlik.focus.base import Focus
from unitlik.focus.user_function import NamedFunction
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.ranges import Range
from unitlik.numerics.roots import support_edge
from unitlik.numerics.tolerances import HUGE

_LARGEST = 1e13  # of a parameter without bounds, in the search for the value that gives a quantile
_INVERSE_TOLERANCE = 1e-17  # ends that search near 0, where a relative tolerance never would
_UNDERFLOW = 500  # a log density that has fallen by more may be the log of a number that is underflowing
_ADDITIVE = 1e-9  # two parameters whose effects on a log density add up to within this do not interact
_LOG_ROUNDING = 1e-13  # the relative rounding error of a log density


class Univariate:
    """A continuous scipy.stats distribution of one quantity, checked, in either of SciPy's styles."""

    @quiet
    def __init__(self, name: str, distribution: Any) -> None:
        example = "such as scipy.stats.norm(0, 2.5)"
        if isinstance(distribution, type) or type(distribution).__name__.endswith("_gen"):
            raise TypeError(f"The prior for {name!r} is a family with no parameters given. Call it, {example}.")
        if not all(hasattr(distribution, each) for each in ("logpdf", "cdf", "support")):
            raise TypeError(
                f"The prior for {name!r} must be a continuous scipy.stats distribution of one number, {example}, "
                f"not {distribution!r}."
            )
        self.distribution, self.logpdf, self.cdf = distribution, distribution.logpdf, distribution.cdf
        self.ppf = distribution.ppf if hasattr(distribution, "ppf") else distribution.icdf
        middle = self.ppf(0.5)
        if np.ndim(middle) or np.isnan(middle):
            raise ValueError(
                f"The prior for {name!r}, {self}, is not one valid distribution. Give it single numbers as "
                "arguments, with a scale above 0."
            )
        self.support = Range(*map(float, distribution.support()))
        if isinstance(getattr(distribution, "dist", None), type(stats.norm)):
            # SciPy's checks cost far more than this, and an integral asks for it thousands of times.
            self.logpdf = partial(_normal, float(middle), float(distribution.std()))

    def __str__(self) -> str:
        given = self.distribution
        if not hasattr(given, "dist"):
            return type(given).__name__ if " at 0x" in str(given) else str(given)
        named = (f"{name}={_short(value)}" for name, value in given.kwds.items())
        return f"{given.dist.name}({', '.join([*map(_short, given.args), *named])})"


def _normal(mean: float, sd: float, x: Array) -> Array:
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi))


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


class PriorFactor(ABC):
    """The density of the parameters at `slots`. It is independent of all the others."""

    slots: Array
    ranges: list[Range]
    text: str
    is_proper = True
    """Whether it is known to be."""

    @abstractmethod
    def log_density(self, theta: Array) -> Array:
        """Return the log density at whole parameter vectors, (B,)."""

    def draw(self, shares: Array, rng: np.random.Generator) -> Array:
        """Return draws, (B, len(slots)), from uniform numbers of that shape if it can use them."""
        raise ValueError(
            "Parameters cannot be drawn from a joint log-density. Give each one a scipy.stats distribution, "
            "or give a tuple of names a multivariate one."
        )

    def coupling(self) -> Array:
        """Return which pairs of its parameters interact."""
        return np.ones((len(self.slots),) * 2, bool)


class OneParameter(PriorFactor):
    """A distribution for one parameter, or for a monotone function of it. It is cut to the parameter's range."""

    def __init__(self, univariate: Univariate, likelihood: Likelihood, slot: int, through: Focus | None = None) -> None:
        self.univariate, self.through, self.slots = univariate, through, np.array([slot])
        self._start, self._own = likelihood.start, Range(*(float(bound[slot]) for bound in likelihood.bounds))
        name = likelihood.names[slot] if through is None else through.label
        self.text = f"{name} ~ {univariate}"
        ends = np.array(self._own)
        if through is not None:
            values = self._value(self._own.bounded(np.sinh(np.linspace(-4, 4, 33))))
            if len(through.uses) > 1 or not (values[:-1] - values[1:]).min() * (values[:-1] - values[1:]).max() >= 0:
                raise ValueError(
                    f"A prior cannot be put on {name!r}, which is not a monotone function of one parameter. "
                    "Put priors on the parameters themselves; the prior that they imply for the focus is worked out."
                )
            ends = self._value(ends)
        attainable = Range(*np.sort(ends))
        allowed = attainable.within(univariate.support)
        self._cdf_range = univariate.cdf(np.array(allowed))
        if not (allowed.lower < allowed.upper and np.ptp(self._cdf_range) > 0):
            raise ValueError(
                f"The prior {self.text} allows none of the values that {name} can take "
                f"({attainable.lower:g} to {attainable.upper:g}). Choose one with mass in that range."
            )
        pairs = zip(ends, self._own, strict=True)
        own = [
            at if allowed.lower <= end <= allowed.upper else self._inverse(np.clip(end, *allowed)) for end, at in pairs
        ]
        self.ranges = [Range(*map(float, own))]
        if np.ptp(self._cdf_range) < 0.999:
            self.text += f", cut to ({allowed.lower:g}, {allowed.upper:g})"

    def _with_parameter(self, x: Array) -> Array:
        theta = np.tile(self._start, (np.size(x), 1))
        theta[:, self.slots[0]] = np.ravel(x)
        return theta

    def _value(self, x: Array) -> Array:
        assert self.through is not None
        theta = self._with_parameter(x)
        return self.through.value(theta)

    def _inverse(self, values: Array) -> Array:
        """Return the parameter at which the function that has the prior takes these values."""
        if self.through is None:
            return values

        # Inverse sinh scales keep the equation nearly linear over the whole range of floats.
        def compressed(s: Array) -> Array:
            return np.arcsinh(self._value(self._own.bounded(np.sinh(s))).clip(-HUGE, HUGE)).reshape(np.shape(s))

        bracket = np.array([-1.0, 1.0]) * np.arcsinh(_LARGEST if self._own.is_line else np.log(HUGE))
        targets = np.arcsinh(values).clip(*np.sort(compressed(bracket)))
        found = elementwise.find_root(
            lambda s, target: compressed(s) - target,
            tuple(bracket),
            args=(targets,),
            tolerances={"xatol": _INVERSE_TOLERANCE},
        )
        return self._own.bounded(np.sinh(found.x))

    def log_density(self, theta: Array) -> Array:
        x, log_jacobian = theta[:, self.slots[0]], 0.0
        if self.through is not None:
            theta = self._with_parameter(x)
            t, rate = self.through.position(theta), self.through.gradient(theta)[:, self.slots[0]]
            x, log_jacobian = self.through.axis.value(t), np.log(np.abs(rate * self.through.axis.rate(t)))
        return self.univariate.logpdf(x) + log_jacobian - np.log(np.ptp(self._cdf_range))

    def draw(self, shares: Array, rng: np.random.Generator) -> Array:
        return self._inverse(self.univariate.ppf(self._cdf_range[0] + np.ptp(self._cdf_range) * shares))


class Multivariate(PriorFactor):
    """A multivariate scipy.stats distribution for some parameters, in the order given."""

    def __init__(self, distribution: Any, likelihood: Likelihood, slots: list[int]) -> None:
        self.distribution, self.slots = distribution, np.array(slots)
        names = ", ".join(likelihood.names[slot] for slot in slots)
        if getattr(distribution, "dim", None) != len(slots) or not hasattr(distribution, "logpdf"):
            raise ValueError(
                f"The prior for ({names}) must be a distribution of {len(slots)} numbers, such as "
                "scipy.stats.multivariate_normal(mean, cov). Otherwise give each name its own distribution."
            )
        self.ranges = [Range(*(float(bound[slot]) for bound in likelihood.bounds)) for slot in slots]
        self.text = f"({names}) ~ {type(distribution).__name__.removesuffix('_frozen')}"

    def log_density(self, theta: Array) -> Array:
        return np.reshape(self.distribution.logpdf(theta[:, self.slots]), len(theta))

    def draw(self, shares: Array, rng: np.random.Generator) -> Array:
        lower, upper = np.array(self.ranges).T
        kept = np.empty((0, len(self.slots)))
        for _ in range(1000):
            draws = np.reshape(self.distribution.rvs(len(shares), random_state=rng), shares.shape)
            kept = np.r_[kept, draws[((draws > lower) & (draws < upper)).all(axis=1)]]
            if len(kept) >= len(shares):
                return kept[: len(shares)]
        raise ValueError(f"The prior {self.text} puts almost no mass on valid values. Move or narrow it.")


class JointDensity(PriorFactor):
    """The user's own log-density. Its parameters, their ranges and which of them interact are found by trial."""

    is_proper = False

    def __init__(self, function: Callable[..., Any], likelihood: Likelihood) -> None:
        ranges = [Range(*ends) for ends in zip(*likelihood.bounds, strict=True)]
        self._steps = np.where(norms(likelihood.basis) > 0, norms(likelihood.basis), 1.0)
        middle = np.array([each.inside(*at) for each, *at in zip(ranges, likelihood.neutral, self._steps, strict=True)])
        self._limits = ranges
        self._batch = NamedFunction(function, likelihood.names, self._around(middle, 7, 0.5), "prior")
        self.inner = self._valid_point(middle)
        """A point at which the density is positive."""
        scans = [self._scan(slot) for slot in range(len(middle))]
        self.slots = np.flatnonzero([np.ptp(values) != 0 for _, values in scans])
        self._coupling = self._interactions()
        alone = self._coupling.sum(axis=1) == 1
        self.ranges = [
            self._support(int(slot), *scans[slot]) if free else ranges[slot]
            for slot, free in zip(self.slots, alone, strict=True)
        ]
        self.text = "a joint log-density"

    def log_density(self, theta: Array) -> Array:
        return np.nan_to_num(self._batch(theta), nan=-np.inf, posinf=np.inf, neginf=-np.inf)

    def coupling(self) -> Array:
        return self._coupling

    def _around(self, theta: Array, size: int, spread: Array | float) -> Array:
        """Return scattered points that are valid for the likelihood, with `theta` first."""
        moves = stats.norm.ppf(np.random.default_rng(0).random((size, len(theta)))) * spread
        moves[0] = 0
        parts = zip(self._limits, theta, self._steps, moves.T, strict=True)
        return np.array([each.bounded(each.free(x) + each.free_step(x, step) * by) for each, x, step, by in parts]).T

    def _valid_point(self, middle: Array) -> Array:
        origin = np.array([float(each.bounded(0.0)) for each in self._limits])
        for centre, size in ((middle, 1), (origin, 20), (middle, 300), (origin, 300), (middle, 3000)):
            points = self._around(centre, size, np.geomspace(0.3, 100, size)[:, None])
            # A point on an edge of the support, as 0 often is, would give one-sided trials.
            valid = np.flatnonzero(np.isfinite(self.log_density(points)))
            if len(valid):
                return points[valid[min(size - 1, len(valid) - 1, 1)]]
        raise ValueError(
            "The prior's log-density is not finite at the estimates, nor anywhere tried. It must return the "
            "log of the density for parameters given by name. A bounded prior is best given by name."
        )

    def _along(self, slot: int, values: Array) -> Array:
        theta = np.tile(self.inner, (len(values), 1))
        theta[:, slot] = values
        return self.log_density(theta)

    def _scan(self, slot: int) -> tuple[Array, Array]:
        """Return values of one parameter from near `inner` to far on each side, and the log density at them."""
        line, x = self._limits[slot], self.inner[slot]
        distances = np.geomspace(0.3, 1e7, 12) * line.free_step(x, self._steps[slot])
        distances = distances if line.is_line else np.minimum(distances, 30)
        places = line.bounded(line.free(x) + np.r_[-distances[::-1], 0, distances])
        return places, self._along(slot, places)

    def _support(self, slot: int, places: Array, values: Array) -> Range:
        ends, centre = list(self._limits[slot]), len(places) // 2
        for side, order in enumerate((slice(centre, None, -1), slice(centre, None))):
            outside = np.flatnonzero(values[order] == -np.inf)
            if len(outside):
                inner, outer = places[order][outside[0] - 1 : outside[0] + 1]
                edge = support_edge(partial(self._along, slot), inner, outer, values[centre] - _UNDERFLOW, 60)
                ends[side] = ends[side] if edge is None else edge
        return Range(*map(float, ends))

    def _interactions(self) -> Array:
        """Return for each pair whether moving one changes what moving the other does."""
        size, base = len(self.slots), self.log_density(self.inner[None])[0]
        first, second = np.triu_indices(size, 1)
        found = np.eye(size, dtype=bool)
        for point in self._around(self.inner, 9, np.geomspace(0.3, 60, 9)[:, None])[1:] if size > 1 else ():
            moved = np.zeros((size, len(point)), bool)
            moved[np.arange(size), self.slots] = True
            values = self.log_density(np.where(np.r_[moved, moved[first] | moved[second]], point, self.inner)) - base
            apart, together = values[:size][first] + values[:size][second], values[size:]
            found[first, second] |= ~np.isclose(apart, together, _ADDITIVE, _ADDITIVE + _LOG_ROUNDING * abs(base)) & (
                apart > -_UNDERFLOW
            )
        return found | found.T
