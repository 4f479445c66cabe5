"""Curves divided by the fit's variance ratio: the adjusted likelihood of Royall and Tsou (2003)."""

from functools import cached_property
from typing import Any

import numpy as np

from unitlik.inference.bayes.bayesian import CurveWithPrior
from unitlik.inference.curve import Curve, Terms
from unitlik.inference.reference import ReferenceDistribution
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.ranges import Range


class Rescaled(Curve):
    def __init__(self, own: Curve, variance_ratio: float) -> None:
        self.own, self.variance_ratio, self.step = own, variance_ratio, own.step * np.sqrt(variance_ratio)
        self.method, self.likelihood, self.focus, self.notes = own.method, own.likelihood, own.focus, own.notes
        self.peak, self.peak_theta, self.anchor, self.other_peaks = (
            own.peak,
            own.peak_theta,
            own.anchor,
            own.other_peaks,
        )

    def path(self, t: Array) -> Array:
        return self.own.path(t)

    def pooled(self, t: Array) -> Array:
        return self.own.pooled(t) / self.variance_ratio

    def terms(self, t: Array) -> Terms:
        own = self.own.terms(t)
        return lambda rows: own(rows) / self.variance_ratio

    def refusal(self, pieces: Any) -> str | None:
        return self.own.refusal(pieces)

    def drop_to_test(self, t: float) -> float:
        return self.own.drop_to_test(t) / self.variance_ratio

    def repair_jump(self, high: float, low: float) -> bool:
        return self.own.repair_jump(high, low)

    def search_closely(self, t: Array) -> bool:
        return self.own.search_closely(t)

    def quick_ends(self, drop: float) -> tuple[float, float] | None:
        return self.own.quick_ends(drop * self.variance_ratio)


class RescaledWithPrior(Rescaled, CurveWithPrior):
    """Its posterior also allows for the ratio being an estimate, so a vague prior gives the t interval."""

    own: CurveWithPrior

    def __init__(self, own: CurveWithPrior, reference: ReferenceDistribution) -> None:
        super().__init__(own, reference.variance_ratio)
        self.reference, self.prior_description, self.integration = reference, own.prior_description, own.integration
        self.holds_prior = own.holds_prior

    def _from_data(self, t: Array) -> Array:
        return self.own.pooled(t) - self.reference.ratio * self.own.prior_within(t)

    @cached_property
    def _top(self) -> float:
        return float(np.nanmax(self._from_data(np.array([t for t, _ in self.own.search_starts()] + [self.own.anchor]))))

    @quiet
    def log_evidence(self, t: Array) -> Array:
        statistic, df = self.reference.statistic(self._top - self._from_data(t)), self.reference.df
        kernel = -(df + 1) / 2 * np.log1p(statistic / df) if df < np.inf else -statistic / 2
        return np.where(statistic > 0, kernel, -statistic / 2) + self.own.prior_within(t)

    def log_prior(self, t: Array) -> Array:
        return self.own.log_prior(t)

    def error(self, t: Array) -> Array:
        return self.own.error(t) / self.variance_ratio

    def laplace(self, t: Array) -> Array:
        return self.own.laplace(t) / self.variance_ratio

    def draw_parameters(self, size: int, rng: np.random.Generator) -> Array:
        return self.own.draw_parameters(size, rng)

    @property
    def domain(self) -> Range:
        return self.own.domain

    def search_starts(self) -> list[tuple[float, float]]:
        return [(self.anchor, self.step), *self.own.search_starts()]

    def prior_sample(self) -> Array | None:
        return self.own.prior_sample()


def rescaled(curve: Curve, reference: ReferenceDistribution) -> Curve:
    """Return the curve on the scale of the fit's own variance."""
    if isinstance(curve, CurveWithPrior) and (reference.ratio != 1 or reference.variance_ratio != 1):
        return RescaledWithPrior(curve, reference)
    return curve if reference.variance_ratio == 1 else Rescaled(curve, reference.variance_ratio)
