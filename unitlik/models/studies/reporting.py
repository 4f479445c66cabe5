"""A likelihood times the chance that each study reported what it did."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.wrappers import Penalty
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


class ReportingChance(Penalty):
    """Adds log `chance(summary, params)` to each term. `summaries` holds each study's label and its report."""

    describes_sampling = True

    def __init__(self, likelihood: Likelihood, summaries: Sequence[tuple[Any, Any]], chance: Chance) -> None:
        super().__init__(likelihood)
        self.summaries, self.chance = summaries, chance

    def on(self, likelihood: Likelihood, rows: Rows = ALL) -> Penalty:
        kept = np.arange(len(self.summaries))[rows]
        return ReportingChance(likelihood, [self.summaries[row] for row in kept], self.chance)

    @quiet
    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        points = [dict(zip(self.likelihood.names, point, strict=True)) for point in theta]
        columns = []
        for row in np.arange(len(self.summaries))[rows]:
            label, summary = self.summaries[row]
            chances = [self.chance(summary, point) for point in points]
            if np.size(chances[0]) != 1:
                raise ValueError(f"The chance of reporting must be one number for each study, not {chances[0]!r}.")
            columns.append(log_chance(np.ravel(chances), f"study {label!r}"))
        return np.reshape(columns, (-1, len(theta))).T

    def value(self, theta: Array) -> Array:
        return self.terms(theta).sum(axis=1)

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> tuple[Array, Array]:
        _, score, hessian = differentiate(lambda at: self.terms(at, rows), theta, basis, 2, self.likelihood.bounds)
        return score.T, hessian.T
