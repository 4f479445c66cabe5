"""The mean of a trial's log-likelihoods over imputed data sets, summed as one trial of all their patients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from unitlik.likelihood.base import Derivatives, Likelihood
from unitlik.models.imputations import MeanLikelihood
from unitlik.numerics.arrays import Array


class MeanTrialLikelihood(MeanLikelihood):
    """Sums take one pass, however many imputations there are, and the search knows the stacked trial's ridges."""

    def __init__(self, parts: Sequence[Any]) -> None:
        first, *others = (each.trial for each in parts)
        self.stacked, self.count = parts[0].of(first.then(tuple(others))), len(parts)
        super().__init__(parts)
        self.start, self.basis = self.stacked.start, self.stacked.basis * self.count**0.5
        self.hints = replace(self.stacked.hints, unimodal_above=self.stacked.hints.unimodal_above / self.count)

    def loglik(self, theta: Array) -> Array:
        return self.stacked.loglik(theta) / self.count

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        return Derivatives(*(each / self.count for each in self.stacked.derivatives(theta, basis, order)))

    def starts(self) -> Array:
        return self.stacked.starts()

    def rivals(self, theta: Array) -> Array:
        return self.stacked.rivals(theta)

    def take(self, rows: Array) -> Likelihood:
        return MeanTrialLikelihood([part.take(rows) for part in self.parts])
