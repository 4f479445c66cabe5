"""The mean of one model's log-likelihoods over several imputed data sets (Chan and Meng 2022)."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from unitlik.likelihood.base import Derivatives, Inequalities, Likelihood, TermDerivatives
from unitlik.likelihood.capabilities import constant_of, frozen_at
from unitlik.likelihood.wrappers import Penalty, Wrapper
from unitlik.numerics.arrays import ALL, Array, Rows, quiet


class MeanLikelihood(Wrapper):
    """Each term is its mean over the `parts`, which have the same parameters and the same terms."""

    @quiet
    def __init__(self, parts: Sequence[Likelihood]) -> None:
        widest = max(parts, key=lambda part: part.basis.shape[1])
        hints = replace(widest.hints, unimodal_above=np.inf)
        super().__init__(widest, hints=hints, concave=all(part.concave for part in parts))
        self.parts = tuple(parts)
        self.start = self._valid([_mean(part.start for part in parts), *(part.start for part in parts)], True)

    def _valid(self, points: Sequence[Array], or_neutral: bool = False) -> Array:
        """Return the first point that every part allows."""
        for point in points:
            if np.isfinite(self.loglik(point[None])[0]):
                return point
        if or_neutral:
            return self.neutral
        raise ValueError(
            "No parameters were found that suit every imputed data set, as when a link lets means leave their "
            "range. Use the family's default link."
        )

    @cached_property
    @quiet
    def _neutral(self) -> Array:
        points = [part.neutral for part in self.parts]
        return self._valid([_mean(points), *points])

    @property
    def neutral(self) -> Array:
        return self._neutral

    @property
    def constant(self) -> float:
        return float(np.mean([constant_of(part) for part in self.parts]))

    @cached_property
    def counts(self) -> Array:
        return _mean(part.counts for part in self.parts)

    @cached_property
    def inequalities(self) -> Inequalities:
        limits = np.unique(np.concatenate([np.c_[*part.inequalities] for part in self.parts]), axis=0)
        return Inequalities(limits[:, :-1], limits[:, -1])

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        return _mean(part.terms(theta, rows) for part in self.parts)

    def loglik(self, theta: Array) -> Array:
        return _mean(part.loglik(theta) for part in self.parts)

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        return _mean_derivatives(self.parts, theta, basis, order)

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        each = [part.term_derivatives(theta, basis, rows) for part in self.parts]
        return TermDerivatives.dense(_mean(one.gradients() for one in each), _mean(one.hessians() for one in each))

    def frozen(self, theta: Array) -> Likelihood:
        return MeanLikelihood([frozen_at(part, theta) for part in self.parts])

    def take(self, rows: Array) -> Likelihood:
        return MeanLikelihood([part.take(rows) for part in self.parts])

    def simulate(self, theta: Array, rng: np.random.Generator) -> Likelihood:
        raise ValueError("Pooled imputations cannot be simulated. Use the fit to each imputed data set.")


class MeanPenalty(Penalty):
    """The mean of each part's own penalty."""

    def __init__(self, likelihood: MeanLikelihood, penalties: Sequence[Penalty]) -> None:
        super().__init__(likelihood)
        self.penalties = penalties

    def value(self, theta: Array) -> Array:
        return _mean(each.value(theta) for each in self.penalties)

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        return _mean_derivatives(self.penalties, theta, basis, order)

    @property
    def start(self) -> Array:
        return _mean(each.start for each in self.penalties)

    def starts(self) -> Array:
        return max((each.starts() for each in self.penalties), key=len)

    def on(self, likelihood: Likelihood, rows: Rows = ALL) -> Penalty:
        assert isinstance(likelihood, MeanLikelihood)
        pairs = zip(self.penalties, likelihood.parts, strict=True)
        return MeanPenalty(likelihood, [penalty.on(part, rows) for penalty, part in pairs])


def _mean(arrays: Iterable[Array]) -> Array:
    """Average arrays while holding only one of them at a time."""
    total, count = np.zeros(()), 0
    for each in arrays:
        total, count = total + each, count + 1
    return total / count


def _mean_derivatives(parts: Sequence[Likelihood | Penalty], theta: Array, basis: Array, order: int) -> Derivatives:
    return Derivatives(*map(_mean, zip(*(part.derivatives(theta, basis, order) for part in parts), strict=True)))
