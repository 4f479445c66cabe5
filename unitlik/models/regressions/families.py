"""The families of generalised linear models (Nelder and Wedderburn 1972) that have no dispersion.

A row's log-density is -d(y, μ) / 2 plus a constant, where d is the unit deviance and μ = link⁻¹(η). These kernels are
differentiated by hand, not in dual numbers, because large regressions spend most of their time in them.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from unitlik.models.regressions.density import Columns, Density
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.dual import Dual, ScalarJet, compose
from unitlik.numerics.links import (
    CLogLog,
    Identity,
    Link,
    Log,
    LogComplement,
    Logit,
    LogLog,
    Power,
    Probit,
    SymmetricLink,
)

# A predictor that a solver put on its limit may be past it by rounding.
_PAST_LIMIT = 1e-9


def times(factor: Array, value: Any) -> Array:
    """Multiply, with 0 × inf = 0: an outcome that did not occur may have probability 0."""
    return np.where(factor == 0, 0.0, factor * value)


class Family(Density):
    """A density whose first predictor gives the mean through a link."""

    link: Link
    response: str = "0 or more"
    has_tails = False
    is_discrete = False
    takes_many_responses = True

    def __init__(self, link: Link) -> None:
        self.link = link
        self.valid = link.predictor_range(*self.mean_range)

    @abstractmethod
    def variance(self, mean: Array) -> Array:
        """Return the variance function."""

    @abstractmethod
    def kernel(self, data: Columns, eta: Array, order: int) -> ScalarJet:
        """Return minus half the unit deviance, with its derivatives in the predictor up to `order`."""

    def tail(self, y: Array, mean: Array, precision: Array, side: int) -> Array:
        """Return the chance of a response above `y`, or for `side` -1 below it, in a family that `has_tails`.

        `precision` is the number of trials, or the weight over the dispersion.
        """
        raise NotImplementedError

    def allows(self, y: Array) -> Array:
        """Return which responses the family can produce; `response` says it in words."""
        return (y >= self.mean_range[0]) & (y <= self.mean_range[1])

    def columns(self, y: Array, **others: Array) -> Columns:
        """Return the data of a response, with whatever is worth computing once."""
        return {**others, "y": y}

    def predictor_range(self, index: int) -> tuple[float, float]:
        return self.valid if index == 0 else (-np.inf, np.inf)

    def valid_kernel(self, data: Columns, eta: Array, order: int) -> ScalarJet:
        if self.valid == (-np.inf, np.inf):
            return self.kernel(data, eta, order)
        inside = np.clip(eta, *self.valid)
        value, first, second = self.kernel(data, inside, order)
        return np.where(np.abs(eta - inside) > _PAST_LIMIT, -np.inf, value), first, second

    def log_density(self, data: Columns, predictors: Sequence[Array]) -> Array:
        return self.valid_kernel(data, predictors[0], 0)[0]

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        value, first, second = self.valid_kernel(data, predictors[0], order)
        return Dual(value, {0: first}, {(0, 0): second} if order > 1 else {}, order)

    def _interior(self, mean: Array) -> Array:
        """Move means strictly inside what both the family and the link allow."""
        for limit, inward in zip(self.mean_range, (1, -1), strict=True):
            mean = np.where(mean == limit, limit + 0.1 * inward, mean)
        return np.where(np.isfinite(self.link.predictor(mean)), mean, np.clip(np.abs(mean), 0.1, 0.9))

    def neutral_predictor(self, data: Columns, index: int) -> Array | None:
        if index:
            return None
        return self.link.predictor(self._interior((data["y"] + data["y"].mean()) / 2))

    def typical_information(self, data: Columns, predictors: Sequence[Array]) -> Sequence[float]:
        mean = self._interior(data["y"].mean(keepdims=True))
        return [(self.link.mean(self.link.predictor(mean))[1] ** 2 / self.variance(mean)).item()]


class Binomial(Family):
    """The response is a share. Its number of trials is both a column and the row's weight."""

    mean_range = (0.0, 1.0)
    response = "between 0 and 1"
    mean_name = "risk"
    has_tails = is_discrete = True

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.concave = isinstance(link, Logit | Probit | CLogLog | LogLog | Log | LogComplement | Identity)

    def variance(self, mean: Array) -> Array:
        return mean * (1 - mean)

    def tail(self, y: Array, mean: Array, precision: Array, side: int) -> Array:
        # The chance of at least so many events, or on the lower side so many trials without one.
        least = np.floor(precision * (y if side > 0 else 1 - y)) + 1
        chance = special.betainc(least, np.rint(precision) - least + 1, mean if side > 0 else 1 - mean)
        return np.where(least > np.rint(precision), 0.0, chance)

    def columns(self, y: Array, **others: Array) -> Columns:
        if ((y == 0) | (y == 1)).all():
            return {name: column for name, column in others.items() if name != "saturated"} | {"y": y}
        return {**others, "y": y, "saturated": special.xlogy(y, y) + special.xlogy(1 - y, 1 - y)}

    def kernel(self, data: Columns, eta: Array, order: int) -> ScalarJet:
        y, saturated = data["y"], data.get("saturated")  # absent where every response is 0 or 1
        if isinstance(self.link, Logit):
            return _logistic(y, saturated, eta, order)
        if saturated is None and isinstance(self.link, SymmetricLink):
            sign = 2 * y - 1
            value, first, second = self.link.log_mean(sign * eta, order)
            return value, sign * first, second
        event, no_event = self.link.log_tails(eta)
        parts: list[Any] = [None] * 3
        for k in range(order + 1):
            parts[k] = times(y, event[k]) + times(1 - y, no_event[k])
        return parts[0] - data.get("saturated", 0.0), parts[1], parts[2]

    def constant(self, data: Columns) -> Array:
        trials, y = data.get("trials", 1.0), data["y"]
        return data.get("saturated", 0.0) + log_choose(trials, trials * y) / trials

    def sample(self, data: Columns, predictors: Sequence[Array], repeats: Array, rng: np.random.Generator) -> Columns:
        if "trials" not in data and repeats.max() <= 1:
            return {"y": (rng.random(len(repeats)) < self.link.mean(predictors[0])[0]).astype(float)}
        trials = data.get("trials", 1.0) * np.where(repeats == 0, 1, repeats)
        if not np.allclose(trials, np.rint(trials)):
            raise ValueError("Binomial rows need whole numbers of trials to be simulated. Pass simulate=.")
        events = rng.binomial(np.rint(trials).astype(int), np.clip(self.link.mean(predictors[0])[0], 0, 1))
        return self.columns(**{**data, "y": events / np.rint(trials)})


def _logistic(y: Array, saturated: Array | None, eta: Array, order: int) -> ScalarJet:
    """The commonest kernel, with one exponential, and with precise tails on both sides."""
    buffer = np.copysign(eta, -1)
    odds = np.exp(buffer)
    total = odds + 1
    # log1p is twice as slow as log on many processors. What the sum lost to rounding is put back.
    value = np.subtract(total, 1)
    value -= odds
    value -= np.log(total, out=buffer)
    residual = y - ~np.signbit(eta)  # as copysign below, it takes +0 for positive
    value += np.multiply(residual, eta, out=buffer)
    if saturated is not None:
        value -= saturated
    if order == 0:
        return value, None, None
    smaller = np.divide(odds, total, out=odds)
    second = -smaller / total if order > 1 else None
    residual += np.copysign(smaller, eta, out=smaller)
    return value, residual, second


def binomial_jet(events: Array, total: Array, logit: Array) -> ScalarJet:
    """Return the log-likelihood of counts in the logit. Unlike a share, counts lose no digits in a huge total."""
    size = np.abs(logit)
    odds, positive = np.exp(-size), logit > 0
    smaller, unlikely = odds / (1 + odds), np.where(positive, total - events, events)
    slope = total * smaller - unlikely
    return -total * np.log1p(odds) - unlikely * size, np.where(positive, slope, -slope), total * smaller * (smaller - 1)


def log_choose(total: Array | float, events: Array) -> Array:
    return -np.log1p(total) - special.betaln(events + 1, total - events + 1)


def log_negative_binomial_coefficient(y: Array, size: Array | float) -> Array:
    """Return log Γ(y + size) / (Γ(size) y!)."""
    return -np.log(y + size) - special.betaln(size, y + 1)


class Poisson(Family):
    mean_name = "rate"
    has_tails = is_discrete = True

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.concave = isinstance(link, Log | Identity) or (isinstance(link, Power) and 0 < link.power <= 1)

    def variance(self, mean: Array) -> Array:
        return mean

    def tail(self, y: Array, mean: Array, precision: Array, side: int) -> Array:
        count = np.floor(y * precision)
        return np.where(count < 0, 0.0, (special.pdtrc if side > 0 else special.pdtr)(count, mean * precision))

    def columns(self, y: Array, **others: Array) -> Columns:
        return {**others, "y": y, "saturated": special.xlogy(y, y) - y}

    def kernel(self, data: Columns, eta: Array, order: int) -> ScalarJet:
        y, link = data["y"], self.link.mean(eta)
        mean = link[0]
        if isinstance(self.link, Log):
            return y * eta - mean - data["saturated"], order and y - mean, order > 1 and -mean
        value = times(y, np.log(mean)) - mean - data["saturated"]
        return compose((value, times(y, 1 / mean) - 1, -times(y, mean**-2.0)), link)

    def constant(self, data: Columns) -> Array:
        return data["saturated"] - special.gammaln(data["y"] + 1)

    def sample(self, data: Columns, predictors: Sequence[Array], repeats: Array, rng: np.random.Generator) -> Columns:
        size = data.get("trials", 1.0) * np.where(repeats == 0, 1, repeats)
        mean = np.maximum(self.link.mean(predictors[0])[0], 0)
        return self.columns(**{**data, "y": self._total(mean, size, rng) / size})

    def _total(self, mean: Array, size: Array, rng: np.random.Generator) -> Array:
        return rng.poisson(mean * size)


class FixedNegativeBinomial(Poisson):
    """Variance mean + alpha · mean², with alpha known."""

    def __init__(self, link: Link, alpha: float) -> None:
        super().__init__(link)
        self.alpha, self.concave = alpha, isinstance(link, Log)

    def variance(self, mean: Array) -> Array:
        return mean * (1 + self.alpha * mean)

    def tail(self, y: Array, mean: Array, precision: Array, side: int) -> Array:
        count, size, odds = np.floor(y * precision) + 1, precision / self.alpha, self.alpha * mean
        chance = special.betainc(*((count, size, odds / (1 + odds)) if side > 0 else (size, count, 1 / (1 + odds))))
        return np.where(count < 1, 0.0, chance)

    @quiet
    def columns(self, y: Array, **others: Array) -> Columns:
        saturated = special.xlogy(y, y) - (y + 1 / self.alpha) * np.log1p(self.alpha * y)
        return {**others, "y": y, "saturated": saturated}

    def kernel(self, data: Columns, eta: Array, order: int) -> ScalarJet:
        y, alpha, link = data["y"], self.alpha, self.link.mean(eta)
        mean = link[0]
        spread = 1 + alpha * mean
        rest = -(y + 1 / alpha) * np.log1p(alpha * mean) - data["saturated"]
        if isinstance(self.link, Log):
            return (
                y * eta + rest,
                order and (y - mean) / spread,
                order > 1 and -(1 + alpha * y) * (mean / spread) / spread,
            )
        ratio = (1 + alpha * y) / spread
        in_mean = (
            times(y, np.log(mean)) + rest,
            times(y, 1 / mean) - ratio,
            alpha * ratio / spread - times(y, mean**-2.0),
        )
        return compose(in_mean, link)

    def constant(self, data: Columns) -> Array:
        y, size = data["y"], 1 / self.alpha
        return data["saturated"] - y * np.log(size) + log_negative_binomial_coefficient(y, size)

    def _total(self, mean: Array, size: Array, rng: np.random.Generator) -> Array:
        return rng.poisson(rng.gamma(size / self.alpha, self.alpha * mean))
