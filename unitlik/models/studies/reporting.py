"""A likelihood times the chance that each study reported what it did."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from unitlik.likelihood.base import Derivatives, Likelihood, TermDerivatives, VarianceComponents
from unitlik.numerics.arrays import ALL, Array, Rows, quiet
from unitlik.numerics.differences import differentiate

Chance = Callable[[Any, Any], Any]


def log_chance(chance: Any, whose: str) -> Array:
    """Return the log of what a user's function returned, once it is known to be a probability."""
    values = np.asarray(chance)
    if values.dtype.kind not in "fiub" or not ((values >= 0) & (values <= 1)).all():
        raise ValueError(
            f"The chance of reporting must be between 0 and 1 at every value of the parameters, but for {whose} "
            f"it was {chance!r:.80}. Pass it through scipy.special.expit or scipy.stats.norm.cdf."
        )
    return np.log(values.astype(float))


class Selected(Likelihood):
    """Adds log `chance(summary, params)` to each term. `summaries` holds each study's label and its report."""

    def __init__(self, whole: Likelihood, summaries: Sequence[tuple[Any, Any]], chance: Chance) -> None:
        self.whole, self.summaries, self.chance = whole, summaries, chance
        self.parameters, self.start, self.n_terms = whole.parameters, whole.start, whole.n_terms
        self.structure, self.hints, self.counts = whole.structure, whole.hints, whole.counts
        self.basis, self.inequalities, self.covariances = whole.basis, whole.inequalities, whole.covariances

    @quiet
    def log_chances(self, theta: Array, rows: Rows = ALL) -> Array:
        points = [dict(zip(self.names, point, strict=True)) for point in theta]
        columns = []
        for row in np.arange(self.n_terms)[rows]:
            label, summary = self.summaries[row]
            chances = [self.chance(summary, point) for point in points]
            if np.size(chances[0]) != 1:
                raise ValueError(f"The chance of reporting must be one number for each study, not {chances[0]!r}.")
            columns.append(log_chance(np.ravel(chances), f"study {label!r}"))
        return np.reshape(columns, (-1, len(theta))).T

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        return self.whole.terms(theta, rows) + self.log_chances(theta, rows)

    def loglik(self, theta: Array) -> Array:
        return self.whole.loglik(theta) + self._total(theta)

    def _total(self, theta: Array) -> Array:
        return self.log_chances(theta).sum(axis=1)

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        added = zip(*(differentiate(self._total, point, basis, 2, self.bounds) for point in theta), strict=True)
        own = self.whole.derivatives(theta, basis, 2)
        return Derivatives(*(part + np.array(more) for part, more in zip(own, added, strict=True)))

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        _, score, hessian = differentiate(lambda at: self.log_chances(at, rows), theta, basis, 2, self.bounds)
        own = self.whole.term_derivatives(theta, basis, rows)
        information = own.design.transpose(0, 2, 1) @ own.information @ own.design - hessian.T
        identity = np.broadcast_to(np.eye(len(score)), information.shape)
        return TermDerivatives(identity, own.gradients() + score.T, information)

    @property
    def constant(self) -> float:
        return self.whole.constant

    @property
    def aliased(self) -> Array:
        return self.whole.aliased

    def starts(self) -> Array:
        return self.whole.starts()

    @property
    def neutral(self) -> Array:
        return self.whole.neutral

    def rivals(self, theta: Array) -> Array:
        return self.whole.rivals(theta)

    def variance_components(self, theta: Array) -> VarianceComponents | None:
        return self.whole.variance_components(theta)

    def frozen(self, theta: Array) -> Self:
        return type(self)(self.whole.frozen(theta), self.summaries, self.chance)

    def take(self, rows: Array) -> Self:
        return type(self)(self.whole.take(rows), [self.summaries[row] for row in rows], self.chance)
