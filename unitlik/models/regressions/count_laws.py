"""Distributions of counts, in forms that stay exact as the dispersion or the mean goes to 0.

They are the Poisson, the negative binomial NB-P (Greene 2008) and the generalised Poisson (Consul and Jain 1973).
Unlike the GLM families, they have derivatives in their shapes too.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import special

from unitlik.likelihood.base import Parameter
from unitlik.numerics.arrays import Array, blocks
from unitlik.numerics.dual import Dual, exp, log, log1p, log1p_ratio, stirling_error, where
from unitlik.numerics.links import CLogLog
from unitlik.numerics.tolerances import ROUNDING, TINY

_THIN_TAIL = 1e-4
"""A tail with less of the probability is summed term by term."""
MAX_DRAWN = 2**20
_FEW_STEPS = 200
"""Up to this count, adding a logarithm for each step is quicker than Stirling's series, however few the rows."""


class CountLaw(ABC):
    """A distribution on 0, 1, 2, ... Its arguments `at` are the log mean and then its shapes."""

    shapes: tuple[Parameter, ...] = ()

    @abstractmethod
    def log_kernel(self, y: Array, at: Sequence[Dual]) -> Dual:
        """Return log P(Y = y) + log y!."""

    @abstractmethod
    def log_hazard(self, at: Sequence[Dual]) -> Dual:
        """Return log(-log P(Y = 0))."""

    def log_pmf(self, y: Array, *at: Array) -> Array:
        """Return log P(Y = y), with no derivatives."""
        return self.log_kernel(y, Dual.variables(at, 0)).value - special.gammaln(y + 1)

    def shape_unit(self, mean: float) -> float:
        """Return the value of the shape that about doubles the variance at this mean."""
        return 1.0

    def log_zero_and_positive(self, at: Sequence[Dual]) -> tuple[Dual, Dual]:
        """Return log P(Y = 0) and log P(Y > 0)."""
        hazard = self.log_hazard(at)
        positive, zero = CLogLog().log_tails(hazard.value)
        return hazard.through(zero), hazard.through(positive)

    def log_tail(self, limit: int, at: Sequence[Dual], moment: int = 0) -> Dual:
        """Return the log of the sum of y ** moment × P(Y = y) over y > limit, for a moment of 0 or 1."""
        whole = at[0] if moment else self.log_zero_and_positive(at)[1]
        if limit == 0:
            return whole

        def share(first: int, last: int, of: Dual) -> Dual:
            def part(which: slice) -> Dual:
                y = np.arange(first, last + 1.0)[which].reshape(-1, *[1] * np.ndim(of.value))
                terms = exp(self.log_kernel(y, at) - of + (moment * np.log(y) - special.gammaln(y + 1)))
                possible = ~np.isnan(terms.value)
                return terms.linear(lambda each: np.where(possible, each, 0).sum(axis=0))

            return reduce(Dual.__add__, map(part, blocks(last + 1 - first, np.size(of.value))))

        head = share(1, limit, whole)
        tail = whole + log1p(-head)
        thin = head.value > 1 - _THIN_TAIL
        if not thin.any():
            return tail
        # Subtracting would lose the digits, but a tail this thin falls fast enough to be summed.
        leading = self.log_kernel(np.array([limit + 1.0]), at)
        return where(thin, leading + log(share(limit + 1, 5 * limit + 12, leading)), tail)

    def draw(self, at: Sequence[Array], rng: np.random.Generator) -> Array:
        return self.draw_above(-1, at, rng)

    def draw_above(self, limit: int, at: Sequence[Array], rng: np.random.Generator) -> Array:
        """Draw counts given that they exceed `limit`, by inverting their distribution functions."""
        size = len(at[0])
        log_total = np.zeros(size) if limit < 0 else self.log_tail(limit, Dual.variables(at, 0)).value
        left, drawn, rows, first = rng.random(size), np.empty(size), np.arange(size), limit + 1
        while len(rows):
            if first > MAX_DRAWN:
                raise ValueError(f"This model gives counts above {MAX_DRAWN:,}, too large to draw. Pass simulate=.")
            y = np.arange(first, first + min(first + 16, 2**22 // len(rows) + 1), dtype=float)[:, None]
            log_chance = self.log_pmf(y, *(each[rows] for each in at))
            # An underdispersed law ends early. NaN marks its end, and the last count takes what is left.
            below = np.cumsum(np.exp(log_chance - log_total[rows]), axis=0)
            steps = (below < left[rows]).sum(axis=0)
            ended = np.isnan(below[np.minimum(steps, len(y) - 1), np.arange(len(rows))])
            drawn[rows] = np.maximum(first + steps - ended, limit + 1)
            left[rows] -= below[-1]
            rows, first = rows[steps == len(y)], first + len(y)
        return drawn


class PoissonLaw(CountLaw):
    def log_kernel(self, y: Array, at: Sequence[Dual]) -> Dual:
        return at[0] * y - exp(at[0])

    def log_hazard(self, at: Sequence[Dual]) -> Dual:
        return at[0]

    def draw(self, at: Sequence[Array], rng: np.random.Generator) -> Array:
        return rng.poisson(np.exp(at[0]))


def _times_mean(alpha: Dual, eta: Dual, power: float) -> Dual:
    """Return alpha × mean ** power."""
    return alpha if power == 0 else alpha * exp(eta if power == 1 else eta * power)


@dataclass(frozen=True)
class NegativeBinomialLaw(CountLaw):
    """Variance mean + alpha × mean ** power. It is Poisson at alpha = 0."""

    power: float
    shapes = (Parameter("alpha", lower=0.0),)

    def shape_unit(self, mean: float) -> float:
        return mean ** (1 - self.power)

    def log_kernel(self, y: Array, at: Sequence[Dual]) -> Dual:
        eta, alpha = at
        if self.power == 2 and eta.order:
            return _log_rising(y, alpha) + _nb2_rest(y, eta.value, alpha.value, eta.order).of(eta, alpha)
        excess = _times_mean(alpha, eta, self.power - 1)
        rising = _log_rising(y, _times_mean(alpha, eta, self.power - 2))
        return rising + (eta - log1p(excess)) * y - exp(eta) * log1p_ratio(excess)

    def log_hazard(self, at: Sequence[Dual]) -> Dual:
        eta, alpha = at
        hazard = eta + log(log1p_ratio(_times_mean(alpha, eta, self.power - 1)))
        huge = np.log(alpha.value) + eta.value * (self.power - 1) > 40
        if not huge.any():
            return hazard
        return where(huge, eta * (2 - self.power) - log(alpha) + log(log(alpha) + eta * (self.power - 1)), hazard)

    def draw(self, at: Sequence[Array], rng: np.random.Generator) -> Array:
        mean = np.exp(at[0])
        spread = np.clip(at[1] * mean ** (self.power - 2), ROUNDING, 1 / TINY)
        return rng.poisson(mean * spread * rng.gamma(1 / spread))


def _nb2_rest(y: Array, eta: Array, alpha: Array, order: int) -> Dual:
    """The commonest kernel less its rising factorial, differentiated by hand, which takes half the time."""
    mean = np.exp(eta)
    ratio = log1p_ratio(Dual.variables([alpha * mean], order)[0])
    shrink = 1 / (1 + alpha * mean)
    damped, on_eta = mean * shrink, (y - mean) * shrink
    value = (eta - np.log1p(alpha * mean)) * y - mean * ratio.value
    first = {0: on_eta, 1: -y * damped - mean * ratio.first[0] * mean}
    if order < 2:
        return Dual(value, first, {}, order)
    on_alpha = y * damped * damped - mean * ratio.second[0, 0] * mean * mean
    return Dual(
        value, first, {(0, 0): -damped * shrink * (1 + alpha * y), (0, 1): -on_eta * damped, (1, 1): on_alpha}, 2
    )


def _log_rising(y: Array, spread: Dual) -> Dual:
    """Return the sum of log(1 + j × spread) for j below y, which need not be a whole number."""
    if (
        np.shape(spread.value)[-1] == 1
        and max(y.max(), 1) < max(y.shape[-1], _FEW_STEPS)
        and ((whole := y.astype(int)) == y).all()
    ):
        # All rows share the spread, so each count needs working out only once.
        steps = log1p(spread * np.maximum(np.arange(-1.0, whole.max()), 0))
        return steps.linear(_running_total_at(whole))
    scaled = spread * y
    corrections = stirling_error(spread * (scaled + 1).reciprocal()) - stirling_error(spread)
    return (log1p_ratio(scaled) - 1) * y + log1p(scaled) * (y - 0.5) + corrections


def _running_total_at(places: Array) -> Callable[[Array], Array]:
    def totals(steps: Array) -> Array:
        running = np.cumsum(steps, axis=-1)
        if places.ndim == 1:
            return running.take(places, axis=-1)
        # Each point of the batch has its own counts.
        return running.take(places + np.arange(0, running.size, running.shape[-1])[:, None])

    return totals


@dataclass(frozen=True)
class GeneralizedPoissonLaw(CountLaw):
    """Variance mean × (1 + alpha × mean ** (power - 1))². A negative alpha is underdispersion."""

    power: float
    shapes = (Parameter("alpha"),)

    def shape_unit(self, mean: float) -> float:
        return 0.4 * mean ** (1 - self.power)

    def log_kernel(self, y: Array, at: Sequence[Dual]) -> Dual:
        eta, alpha = at
        excess = _times_mean(alpha, eta, self.power - 1)
        log_rate = eta - log1p(excess)
        growth = _times_mean(alpha, eta, self.power - 2) * y
        return log_rate * y + log1p(growth) * (y - 1) - exp(log_rate) * (growth + 1)

    def log_hazard(self, at: Sequence[Dual]) -> Dual:
        return at[0] - log1p(_times_mean(at[1], at[0], self.power - 1))
