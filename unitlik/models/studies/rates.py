"""Events over person-time: one Poisson count, or two that are compared."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from unitlik.models.studies.base import Studies
from unitlik.models.studies.simple import Proportions
from unitlik.numerics.arrays import Array
from unitlik.numerics.jet import Jet


@dataclass(frozen=True, eq=False)
class Rates(Studies):
    """Poisson counts. The effect is the log of the rate."""

    events: Array
    time: Array

    is_level = True

    def rough(self) -> tuple[Array, Array]:
        return np.log((self.events + 0.5) / self.time), (self.events + 0.5) ** -0.5

    def errors_at(self, effect: Array) -> Array:
        return (self.time * np.exp(effect)) ** -0.5

    @property
    def constant(self) -> float:
        return float((special.xlogy(self.events, self.events) - self.events - special.gammaln(self.events + 1)).sum())

    def known_peaks(self) -> Array:
        return np.log(self.events / self.time)

    def jet(self, effect: Array, own: Array, study: Array) -> Jet:
        # Measured from the study's own peak, a huge count loses no digits.
        events = self.events[study]
        scale = np.maximum(events, 1)
        distance = np.minimum(effect - np.log(scale / self.time[study]), 300)
        excess = scale * np.expm1(distance) + (scale - events)
        return Jet.scalar(events * distance - excess, -excess, -scale * np.exp(distance))

    def draw(self, effect: Array, own: Array, rng: np.random.Generator) -> Self:
        return replace(self, events=rng.poisson(self.time * np.exp(effect)).astype(float))


@dataclass(frozen=True, eq=False)
class RateRatios(Proportions):
    """Given a study's `total` of events, its treated `events` are binomial, whatever its control rate.

    Their logit is the effect, the log rate ratio, plus the log ratio of the arms' times (Stijnen et al. 2010).
    """

    log_time_ratio: Array

    is_level = False

    @cached_property
    def uninformative(self) -> Array:
        return self.total == 0

    def rough(self) -> tuple[Array, Array]:
        logit, error = super().rough()
        return logit - self.log_time_ratio, error

    def errors_at(self, effect: Array) -> Array:
        return super().errors_at(effect + self.log_time_ratio)

    def jet(self, effect: Array, own: Array, study: Array) -> Jet:
        return super().jet(effect + self.log_time_ratio[study], own, study)

    def draw(self, effect: Array, own: Array, rng: np.random.Generator) -> Self:
        return super().draw(effect + self.log_time_ratio, own, rng)
