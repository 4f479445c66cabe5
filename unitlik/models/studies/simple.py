"""Studies with no parameter but their effect: a normal estimate, or one binomial count."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from unitlik.models.regressions.density import LOG_ROOT_2PI
from unitlik.models.regressions.families import binomial_jet, log_choose
from unitlik.models.studies.base import Studies
from unitlik.numerics.arrays import Array
from unitlik.numerics.jet import Jet


def rough_logit(events: Array, total: Array) -> tuple[Array, Array]:
    """Return a finite logit and its variance."""
    return np.log((events + 0.5) / (total - events + 0.5)), 1 / (events + 0.5) + 1 / (total - events + 0.5)


@dataclass(frozen=True, eq=False)
class Estimates(Studies):
    """Normal estimates with known standard errors."""

    estimate: Array
    error: Array

    is_normal = True

    def rough(self) -> tuple[Array, Array]:
        return self.estimate, self.error

    @property
    def constant(self) -> float:
        return -len(self) * LOG_ROOT_2PI

    def jet(self, effect: Array, own: Array, study: Array) -> Jet:
        error = self.error[study]
        z = (self.estimate[study] - effect) / error
        return Jet.scalar(-np.log(error) - z**2 / 2, z / error, np.zeros(z.shape) - error**-2)

    def random(self, mean: Array, tau: Array, study: Array, held: Array | None = None) -> tuple[Jet, Array]:
        precision = 1 / (self.error[study] ** 2 + tau**2)
        residual = self.estimate[study] - mean
        slope = residual * precision
        excess, cross = slope**2 - precision, -2 * tau * slope * precision
        curvature = excess + 2 * tau**2 * precision * (precision - 2 * slope**2)
        value = (np.log(precision) - residual * slope) / 2
        jet = Jet(value, np.array([slope, tau * excess]), np.array([[-precision, cross], [cross, curvature]]))
        return jet, np.empty((0, len(study)))

    def draw(self, effect: Array, own: Array, rng: np.random.Generator) -> Self:
        return replace(self, estimate=rng.normal(effect, self.error))


@dataclass(frozen=True, eq=False)
class Proportions(Studies):
    """Binomial counts. The effect is the logit of the probability."""

    events: Array
    total: Array

    is_level = True

    def rough(self) -> tuple[Array, Array]:
        logit, variance = rough_logit(self.events, self.total)
        return logit, np.sqrt(variance)

    def errors_at(self, effect: Array) -> Array:
        return (self.total * special.expit(effect) * special.expit(-effect)) ** -0.5

    @property
    def constant(self) -> float:
        return float(log_choose(self.total, self.events).sum())

    def known_peaks(self) -> Array:
        return np.select([self.events == 0, self.events == self.total], [-np.inf, np.inf], np.nan)

    def jet(self, effect: Array, own: Array, study: Array) -> Jet:
        return Jet.scalar(*binomial_jet(self.events[study], self.total[study], effect))

    def draw(self, effect: Array, own: Array, rng: np.random.Generator) -> Self:
        return replace(self, events=rng.binomial(self.total.astype(int), special.expit(effect)).astype(float))
