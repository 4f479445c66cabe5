"""The link functions of McCullagh and Nelder (1989), with derivatives, and with tails that keep their precision."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.dual import ScalarJet, log_of

_LARGEST_EXPONENT = 700
"""The exponential of much more overflows."""


def _mirrored(jet: ScalarJet) -> ScalarJet:
    """Return the jet of f(-x), given that of f at -x."""
    return jet[0], -jet[1], jet[2]


class Link(ABC):
    """A monotone map from a linear predictor to a mean."""

    domain: tuple[float, float] = (-np.inf, np.inf)
    increasing: bool = True

    @abstractmethod
    def mean(self, eta: Array) -> ScalarJet:
        """Return the mean and its derivatives in the predictor."""

    def mean_alone(self, eta: Array) -> Array:
        """Return the mean without its derivatives, which some links can do sooner."""
        return self.mean(eta)[0]

    @abstractmethod
    def predictor(self, mean: Array) -> Array:
        """Return the predictor that gives this mean."""

    def log_mean(self, eta: Array, order: int = 2) -> ScalarJet:
        """Return the log of a mean that is a probability, with its derivatives up to at least `order`."""
        return self.log_tails(eta)[0]

    def log_tails(self, eta: Array) -> tuple[ScalarJet, ScalarJet]:
        """Return log(mean) and log(1 - mean), for a mean that is a probability."""
        mean, first, second = self.mean(eta)
        return log_of((np.maximum(mean, 0), first, second)), log_of((np.maximum(1 - mean, 0), -first, -second))

    @quiet
    def predictor_range(self, lowest: float, highest: float) -> tuple[float, float]:
        """Return the predictors whose means lie between two limits."""
        ends = self.predictor(np.array([lowest, highest], float))[:: 1 if self.increasing else -1]
        return float(np.fmax(ends[0], self.domain[0])), float(np.fmin(ends[1], self.domain[1]))


class Identity(Link):
    def mean(self, eta: Array) -> ScalarJet:
        return eta, 1.0, 0.0

    def predictor(self, mean: Array) -> Array:
        return mean


class Log(Link):
    def mean(self, eta: Array) -> ScalarJet:
        mean = np.exp(eta)
        return mean, mean, mean

    def predictor(self, mean: Array) -> Array:
        return np.log(mean)

    def log_tails(self, eta: Array) -> tuple[ScalarJet, ScalarJet]:
        mean = np.exp(eta)
        return (eta, 1.0, 0.0), log_of((np.maximum(-np.expm1(eta), 0), -mean, -mean))


class LogComplement(Link):
    """log(1 - mean)."""

    increasing = False

    def mean(self, eta: Array) -> ScalarJet:
        return -np.expm1(eta), -np.exp(eta), -np.exp(eta)

    def predictor(self, mean: Array) -> Array:
        return np.log1p(-mean)

    def log_tails(self, eta: Array) -> tuple[ScalarJet, ScalarJet]:
        return Log().log_tails(eta)[::-1]


class Power(Link):
    """mean ** power. Only the reciprocal has negative means."""

    def __init__(self, power: float) -> None:
        self.power, self.increasing = power, power > 0
        self.domain = (-np.inf if power == -1 else 0.0, np.inf)

    def mean(self, eta: Array) -> ScalarJet:
        eta, exponent = np.maximum(eta, self.domain[0]), 1 / self.power
        slope = exponent * eta ** (exponent - 1)
        return eta**exponent, slope, exponent * (exponent - 1) * eta ** (exponent - 2)

    def predictor(self, mean: Array) -> Array:
        return mean**self.power

    def predictor_range(self, lowest: float, highest: float) -> tuple[float, float]:
        return self.domain if lowest < 0 else super().predictor_range(lowest, highest)


@dataclass(frozen=True)
class NegativeBinomialLink(Link):
    """log(mean / (mean + 1 / alpha))."""

    alpha: float
    domain = (-np.inf, 0.0)

    def mean(self, eta: Array) -> ScalarJet:
        odds = 1 / np.expm1(-eta)
        slope = odds * (1 + odds) / self.alpha
        return odds / self.alpha, slope, slope * (1 + 2 * odds)

    def predictor(self, mean: Array) -> Array:
        return -np.log1p(1 / (self.alpha * mean))


class Logit(Link):
    @quiet
    def mean(self, eta: Array) -> ScalarJet:
        against = np.exp(-eta)
        mean, rest = 1 / (1 + against), 1 / (1 + 1 / against)
        slope = mean * rest
        return mean, slope, slope * (rest - mean)

    @quiet
    def mean_alone(self, eta: Array) -> Array:
        return 1 / (1 + np.exp(-eta))

    def predictor(self, mean: Array) -> Array:
        return special.logit(mean)

    def log_tails(self, eta: Array) -> tuple[ScalarJet, ScalarJet]:
        # One exponential serves both tails.
        odds, above = np.exp(-np.abs(eta)), eta > 0
        larger, log_larger = 1 / (1 + odds), -np.log1p(odds)
        smaller = odds * larger
        mean, rest, curvature = np.where(above, larger, smaller), np.where(above, smaller, larger), -smaller * larger
        return (log_larger + np.minimum(eta, 0), rest, curvature), (log_larger - np.maximum(eta, 0), -mean, curvature)


class SymmetricLink(Link):
    """The distribution function of a density that is symmetric about 0."""

    def log_mean(self, eta: Array, order: int = 2) -> ScalarJet:
        return log_of(self.mean(eta))

    def log_tails(self, eta: Array) -> tuple[ScalarJet, ScalarJet]:
        return self.log_mean(eta), _mirrored(self.log_mean(-eta))


class Probit(SymmetricLink):
    def mean(self, eta: Array) -> ScalarJet:
        density = np.exp(-0.5 * eta * eta) / np.sqrt(2 * np.pi)
        return special.ndtr(eta), density, -eta * density

    def mean_alone(self, eta: Array) -> Array:
        return special.ndtr(eta)

    def predictor(self, mean: Array) -> Array:
        return special.ndtri(mean)

    def log_mean(self, eta: Array, order: int = 2) -> ScalarJet:
        mean = special.ndtr(eta)
        value, hazard = np.log(mean), np.exp(-0.5 * eta * eta) / (np.sqrt(2 * np.pi) * mean)
        # The slower forms are needed only where the mean underflows or rounds to 1.
        if (far := np.abs(eta) > 5).any():
            value[far] = special.log_ndtr(eta[far])
            hazard[far] = np.sqrt(2 / np.pi) / special.erfcx(-eta[far] / np.sqrt(2))
        return value, hazard, order > 1 and np.clip(-hazard * (eta + hazard), -1, 0)


class Cauchit(SymmetricLink):
    def mean(self, eta: Array) -> ScalarJet:
        density = 1 / (np.pi * (1 + eta * eta))
        return np.arctan2(1, -eta) / np.pi, density, -2 * np.pi * eta * density**2

    def predictor(self, mean: Array) -> Array:
        return stats.cauchy.ppf(mean)


class CLogLog(Link):
    def mean(self, eta: Array) -> ScalarJet:
        hazard = np.exp(np.minimum(eta, _LARGEST_EXPONENT))
        density = np.exp(eta - hazard)
        return -np.expm1(-hazard), density, density * (1 - hazard)

    def predictor(self, mean: Array) -> Array:
        return np.log(-np.log1p(-mean))

    def log_tails(self, eta: Array) -> tuple[ScalarJet, ScalarJet]:
        hazard = np.exp(np.minimum(eta, _LARGEST_EXPONENT))
        slope = 1 / special.exprel(hazard)
        log_mean = np.where(eta < -30, eta - hazard / 2, np.log(-np.expm1(-hazard)))
        return (log_mean, slope, slope * (1 - hazard - slope)), (-hazard, -hazard, -hazard)


class LogLog(Link):
    def mean(self, eta: Array) -> ScalarJet:
        _, first, second = CLogLog().mean(-eta)
        return np.exp(-np.exp(-eta)), first, -second

    def predictor(self, mean: Array) -> Array:
        return -np.log(-np.log(mean))

    def log_tails(self, eta: Array) -> tuple[ScalarJet, ScalarJet]:
        event, no_event = CLogLog().log_tails(-eta)
        return _mirrored(no_event), _mirrored(event)
