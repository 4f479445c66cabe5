"""Exponential dispersion families (Jørgensen 1987), whose dispersion is either known or the second predictor.

With k = weight / dispersion, a row's log-density is -k d(y, μ) / 2 + a(y, k), for the unit deviance d.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import optimize, special

from unitlik.models.regressions.density import LOG_ROOT_2PI, Columns, require_single_rows
from unitlik.models.regressions.families import Family, times
from unitlik.models.regressions.tails import ContinuousDensity
from unitlik.models.regressions.tweedie import log_series
from unitlik.numerics.arrays import Array
from unitlik.numerics.dual import Dual, ScalarJet, compose
from unitlik.numerics.links import Identity, Link, Log, Power
from unitlik.numerics.tolerances import HUGE, ROUNDING


class DispersedFamily(Family):
    """The log-density is k · kernel + normaliser(k), with k = the row's "precision" / scale.

    The free parameter is `scale ** (1 / exponent)`.
    """

    parameter_name = "scale"
    exponent = 1

    def __init__(self, link: Link, known_scale: float | None = None) -> None:
        super().__init__(link)
        self.known_scale = known_scale

    def normaliser(self, data: Columns, k: Array, order: int) -> ScalarJet:
        """Return the part of the log-density that holds no mean, with derivatives in log k."""
        return 0.5 * np.log(k), 0.5, 0.0

    @abstractmethod
    def draw(self, mean: Array, scale: Array, rng: np.random.Generator) -> Array:
        """Return new responses."""

    def _precision(self, data: Columns, predictors: Sequence[Array]) -> Any:
        if self.known_scale is not None:
            return data.get("precision", 1.0) / self.known_scale
        return data.get("precision", 1.0) / np.where(predictors[1] > 0, predictors[1], np.nan) ** self.exponent

    def log_density(self, data: Columns, predictors: Sequence[Array]) -> Array:
        k = self._precision(data, predictors)
        return k * self.valid_kernel(data, predictors[0], 0)[0] + self.normaliser(data, k, 0)[0]

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        k = self._precision(data, predictors)
        kernel, slope, curvature = self.valid_kernel(data, predictors[0], order)
        fit, score = k * kernel, k * slope
        rest = self.normaliser(data, k, order if self.known_scale is None else 0)
        if self.known_scale is not None:
            return Dual(fit + rest[0], {0: score}, {(0, 0): k * curvature} if order > 1 else {}, order)
        rate = -self.exponent / predictors[1]
        in_log_k = fit + rest[1]
        if order < 2:
            return Dual(fit + rest[0], {0: score, 1: rate * in_log_k}, {}, order)
        own = rate**2 * (fit + rest[2] + in_log_k / self.exponent)
        second = {(0, 0): k * curvature, (0, 1): rate * score, (1, 1): own}
        return Dual(fit + rest[0], {0: score, 1: rate * in_log_k}, second, order)

    def partials(self, data: Columns, predictors: Sequence[Array], order: int, moving: Sequence[int]) -> Dual:
        if 1 in moving:
            return self.jet(data, predictors, order)
        # The normaliser is left out. Tweedie's is a costly series.
        return super().jet(data, predictors, order) * self._precision(data, predictors)

    def typical_information(self, data: Columns, predictors: Sequence[Array]) -> Sequence[float]:
        k = float(np.mean(self._precision(data, predictors)))
        on_mean = k * super().typical_information(data, predictors)[0]
        return [on_mean, *((self.exponent / each.item()) ** 2 / 2 for each in predictors[1:])]

    def best_scale(self, data: Columns, deviance: float, repeats: Array) -> float:
        """Return the maximum-likelihood scale for a total deviance, or a good start for it."""
        return deviance / repeats.sum()

    def sample(self, data: Columns, predictors: Sequence[Array], repeats: Array, rng: np.random.Generator) -> Columns:
        require_single_rows(repeats)
        mean = self.link.mean(predictors[0])[0]
        return self.with_response(data, self.draw(mean, 1 / self._precision(data, predictors), rng))

    def with_response(self, data: Columns, y: Array) -> Columns:
        return self.columns(**{**data, "y": y})


class ContinuousFamily(DispersedFamily, ContinuousDensity):
    """A family whose tails, in either of the forms that are asked for, follow from `log_tail`."""

    has_tails = True

    @abstractmethod
    def log_tail(self, y: Array, mean: Array, precision: Array, side: int) -> Array:
        """Return the log of `tail`, for a `y` within the closed range of the response."""

    def tail(self, y: Array, mean: Array, precision: Array, side: int) -> Array:
        return np.exp(self.log_tail(y, mean, precision, side))

    def log_tails(self, data: Columns, predictors: Sequence[Array], y: Array) -> tuple[Array, Array]:
        arguments = y.clip(*self.mean_range), self.link.mean(predictors[0])[0], self._precision(data, predictors)
        return self.log_tail(*arguments, -1), self.log_tail(*arguments, 1)


class Gaussian(ContinuousFamily):
    mean_range = (-np.inf, np.inf)
    parameter_name = "sigma"
    exponent = 2

    def __init__(self, link: Link, known_scale: float | None = None) -> None:
        super().__init__(link, known_scale)
        self.concave = self.concave_when_rounded = self.is_linear_normal = isinstance(link, Identity)

    def variance(self, mean: Array) -> Array:
        return np.ones_like(mean)

    def log_tail(self, y: Array, mean: Array, precision: Array, side: int) -> Array:
        return special.log_ndtr(side * (mean - y) * np.sqrt(precision))

    def kernel(self, data: Columns, eta: Array, order: int) -> ScalarJet:
        link = self.link.mean(eta)
        residual = data["y"] - link[0]
        in_mean = -0.5 * residual * residual, residual, -1.0
        return in_mean if isinstance(self.link, Identity) or not order else compose(in_mean, link)

    def constant(self, data: Columns) -> float:
        return -LOG_ROOT_2PI

    def draw(self, mean: Array, scale: Array, rng: np.random.Generator) -> Array:
        return rng.normal(mean, np.sqrt(scale))


class Gamma(ContinuousFamily):
    response = "above 0"
    power = 2.0

    def __init__(self, link: Link, known_scale: float | None = None) -> None:
        super().__init__(link, known_scale)
        self.concave = isinstance(link, Log) or (isinstance(link, Power) and link.power == -1)

    def allows(self, y: Array) -> Array:
        return y > 0

    def variance(self, mean: Array) -> Array:
        return mean**2

    def log_tail(self, y: Array, mean: Array, precision: Array, side: int) -> Array:
        return np.log((special.gammaincc if side > 0 else special.gammainc)(precision, precision * y / mean))

    def columns(self, y: Array, **others: Array) -> Columns:
        return {**others, "y": y, "log_y": np.log(y)}

    def kernel(self, data: Columns, eta: Array, order: int) -> ScalarJet:
        if isinstance(self.link, Log):
            log_ratio = data["log_y"] - eta
            excess = np.expm1(log_ratio)
            return log_ratio - excess, excess, order > 1 and -np.exp(log_ratio)
        link = self.link.mean(eta)
        ratio = data["y"] / link[0]
        return compose((np.log(ratio) - (ratio - 1), (ratio - 1) / link[0], (1 - 2 * ratio) / link[0] ** 2), link)

    def normaliser(self, data: Columns, k: Array, order: int) -> ScalarJet:
        # Stirling's series takes over where the exact forms would cancel to noise.
        large = k > 100
        series = 0.5 * np.log(k / (2 * np.pi)) - (1 - 1 / (30 * k * k)) / (12 * k)
        value = np.where(large, series, k * np.log(k) - k - special.gammaln(k))
        if order == 0:
            return value, None, None
        first = np.where(large, 0.5 + (1 - 0.1 / k**2) / (12 * k), k * (np.log(k) - special.digamma(k)))
        return (
            value,
            first,
            order > 1 and np.where(large, -1 / (12 * k), first + k - k * k * special.zeta(2, k)),
        )

    def best_scale(self, data: Columns, deviance: float, repeats: Array) -> float:
        def score(log_scale: float) -> float:
            k = data.get("precision", np.ones(1)) * np.exp(-log_scale)
            return float((self.normaliser(data, k, 1)[1] * repeats).sum() - deviance / 2 * np.exp(-log_scale))

        # Each row's normaliser has a slope between 1/2 and 1, which brackets the root.
        normal = np.log(deviance / repeats.sum())
        return float(np.exp(optimize.brentq(score, normal - 0.7, normal + 0.01)))

    def constant(self, data: Columns) -> Array:
        return -data["log_y"]

    def draw(self, mean: Array, scale: Array, rng: np.random.Generator) -> Array:
        return np.maximum(rng.gamma(1 / scale, mean * scale), np.finfo(float).tiny)


class LogNormal(Gamma):
    """log y is normal. The predictor is the log of the mean, as for the gamma family, and sigma is the sd of log y."""

    parameter_name = "sigma"
    has_tails = False
    _of_log = Gaussian(Identity())

    def log_density(self, data: Columns, predictors: Sequence[Array]) -> Array:
        log_mean, sigma = predictors
        return self._of_log.log_density({"y": data["log_y"]}, [log_mean - sigma * sigma / 2, sigma])

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        log_mean, sigma = Dual.variables(predictors, order)
        centre = log_mean + sigma * sigma * -0.5
        return self._of_log.jet({"y": data["log_y"]}, [centre.value, sigma.value], order).of(centre, sigma)

    def constant(self, data: Columns) -> Array:
        return self._of_log.constant(data) - data["log_y"]

    def log_tails(self, data: Columns, predictors: Sequence[Array], y: Array) -> tuple[Array, Array]:
        log_mean, sigma = predictors
        return self._of_log.log_tails({}, [log_mean - sigma * sigma / 2, sigma], np.log(y.clip(0)))


class PowerVariance(DispersedFamily):
    """Wedderburn's (1974) quasi-likelihood of variance mean ** power, for any power but 1 and 2."""

    def __init__(self, link: Link, power: float, known_scale: float | None = None) -> None:
        super().__init__(link, known_scale)
        self.power = power
        self.response = "0 or more" if power < 2 else "above 0"
        canonical = isinstance(link, Power) and link.power == 1 - power
        self.concave = canonical or (isinstance(link, Log) and 1 < power < 2)

    def allows(self, y: Array) -> Array:
        return y >= 0 if self.power < 2 else y > 0

    def variance(self, mean: Array) -> Array:
        return mean**self.power

    def columns(self, y: Array, **others: Array) -> Columns:
        return {**others, "y": y, "saturated": y ** (2 - self.power) / ((1 - self.power) * (2 - self.power))}

    def kernel(self, data: Columns, eta: Array, order: int) -> ScalarJet:
        a, b = 1 - self.power, 2 - self.power
        # Each power of the mean is taken straight from the predictor, so it stays finite at the limits.
        low, high = self._mean_to_the(a, eta), self._mean_to_the(b, eta)
        value, first, second = (times(data["y"], x) / a - z / b for x, z in zip(low, high, strict=True))
        if self.valid[0] == 0:
            # At a mean of 0 only a response of 0 is possible. A steep finite slope stands in for the infinite one.
            on_limit, is_zero = eta < ROUNDING * np.abs(eta).max(axis=-1, keepdims=True), data["y"] == 0
            value = np.where(on_limit, np.where(is_zero, 0.0, -np.inf), value)
            first, second = (
                np.where(on_limit, -1e6 / eta.max(axis=-1, keepdims=True), first),
                np.where(on_limit, 0, second),
            )
        return value - data["saturated"], first, second

    def _mean_to_the(self, exponent: float, eta: Array) -> ScalarJet:
        if isinstance(self.link, Log):
            value = np.exp(exponent * eta)
            return value, exponent * value, exponent**2 * value
        inner = self.link.mean(eta)
        if isinstance(self.link, Power):
            inner, exponent = (eta, 1.0, 0.0), exponent / self.link.power
        base = np.maximum(inner[0], 1 / HUGE)
        value = base**exponent
        return compose((value, exponent * value / base, exponent * (exponent - 1) * value / base**2), inner)

    def draw(self, mean: Array, scale: Array, rng: np.random.Generator) -> Array:
        raise ValueError("A quasi-likelihood has no distribution to draw new data from. Pass simulate=.")


class InverseGaussian(PowerVariance, ContinuousFamily):
    def __init__(self, link: Link, known_scale: float | None = None) -> None:
        super().__init__(link, 3.0, known_scale)

    def constant(self, data: Columns) -> Array:
        return -0.5 * np.log(2 * np.pi * data["y"] ** 3)

    def log_tail(self, y: Array, mean: Array, precision: Array, side: int) -> Array:
        root = np.sqrt(precision / y)
        near, far = root * (y / mean - 1), 2 * precision / mean + special.log_ndtr(-root * (y / mean + 1))
        normal = special.log_ndtr(-side * near)
        return normal + np.log1p(-np.exp(far - normal)) if side > 0 else np.logaddexp(normal, far)

    def draw(self, mean: Array, scale: Array, rng: np.random.Generator) -> Array:
        return rng.wald(np.minimum(mean, HUGE), 1 / scale)


class Tweedie(PowerVariance):
    """A Poisson number of gamma amounts: a power between 1 and 2."""

    def normaliser(self, data: Columns, k: Array, order: int) -> ScalarJet:
        y, power = np.where(data["y"] > 0, data["y"], 1.0), self.power
        value, slope, curvature = log_series((2 - power) / (power - 1), k * y ** (2 - power) / (2 - power))
        value, slope, curvature = (np.where(data["y"] > 0, each, 0.0) for each in (value - np.log(y), slope, curvature))
        return value, slope, curvature

    def draw(self, mean: Array, scale: Array, rng: np.random.Generator) -> Array:
        power = self.power
        number = rng.poisson(mean ** (2 - power) / (scale * (2 - power)))
        return rng.gamma(number * (2 - power) / (power - 1), scale * (power - 1) * mean ** (power - 1))
