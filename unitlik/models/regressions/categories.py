"""Regressions for one of several categories, numbered from 0: multinomial logit, and ordinal (McCullagh 1980)."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, combinations_with_replacement
from typing import Any

import numpy as np
from scipy import special

from unitlik.likelihood.base import Parameter
from unitlik.models.regressions.compound import CompoundDensity
from unitlik.models.regressions.density import Columns
from unitlik.numerics.arrays import Array
from unitlik.numerics.dual import Dual, ScalarJet, log1mexp, where
from unitlik.numerics.links import CLogLog, Link, Logit, LogLog, Probit


class Categorical(CompoundDensity):
    mean_range = (0.0, 1.0)
    takes_many_responses = True

    def _shares(self, data: Columns) -> Array:
        counts = np.bincount(data["y"], minlength=len(self.outcomes)) + 0.5
        return counts / counts.sum()

    def sample(self, data: Columns, predictors: Sequence[Array], repeats: Array, rng: np.random.Generator) -> Columns:
        return {"y": (self._cumulative(predictors) < rng.random(len(repeats))).sum(axis=0)}

    @abstractmethod
    def _cumulative(self, predictors: Sequence[Array]) -> Array:
        """Return the rows' chances of being in each category but the last, or below it, from predictors (n,)."""


class Multinomial(Categorical):
    """Each predictor is the log odds of one category against the first."""

    concave = True

    def __init__(self, outcomes: Sequence[object]) -> None:
        self.outcomes = outcomes

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        top: Array = np.maximum(reduce(np.maximum, predictors), 0)
        logs = [-top, *(each - top for each in predictors)]
        odds, observed = [np.exp(each) for each in logs], [1.0 * (data["y"] == each) for each in range(len(logs))]
        below = list(accumulate(odds))
        value = reduce(np.add, map(np.multiply, observed, logs)) - np.log(below[-1])
        if not order:
            return Dual(value, {}, {}, 0)
        # The other categories are added up, so that 1 minus a chance near 1 has all its digits.
        above = list(accumulate(odds[:1:-1]))[::-1]
        share, others = 1 / below[-1], [*map(np.add, below, above), below[-2]]
        chance, rest = [each * share for each in odds[1:]], [each * share for each in others]
        first = {k: is_own * rest[k] - (1 - is_own) * chance[k] for k, is_own in enumerate(observed[1:])}
        pairs = combinations_with_replacement(range(len(chance) if order > 1 else 0), 2)
        return Dual(value, first, {(i, j): chance[i] * (-rest[i] if i == j else chance[j]) for i, j in pairs}, order)

    def _cumulative(self, predictors: Sequence[Array]) -> Array:
        return special.softmax([np.zeros(len(predictors[0])), *predictors], axis=0)[:-1].cumsum(axis=0)

    def neutral_predictor(self, data: Columns, index: int) -> Array:
        shares = self._shares(data)
        return np.log(shares[index + 1] / shares[0])

    def typical_information(self, data: Columns, predictors: Sequence[Array]) -> Sequence[float]:
        shares = self._shares(data)[1:]
        return list(shares * (1 - shares))

    def level_predictors(self, count: int) -> Sequence[int]:
        return range(count)


class GapCoordinate(Link):
    """The inverse softplus of a gap between cuts: the log of a narrow gap, but a wide gap itself.

    Under separation the gaps grow in proportion to the coefficients, and in this coordinate that path is straight.
    """

    def mean(self, eta: Array) -> ScalarJet:
        near = np.maximum(eta, -40)
        gap = np.logaddexp(0, near)
        slope = special.expit(near) / gap
        return np.log(gap) + (eta - near), slope, slope * (special.expit(-near) - slope)

    def predictor(self, mean: Array) -> Array:
        gap = np.exp(np.minimum(mean, 100))
        return mean + gap + np.log(special.exprel(-gap))


class Ordered(Categorical):
    """P(Y ≤ k) = F(cut k - the first predictor). The rest are the first cut and the logs of the gaps between cuts."""

    has_cuts, mean_name = True, "probability"

    def __init__(self, outcomes: Sequence[object], distribution: Link) -> None:
        self.outcomes, self.distribution = outcomes, distribution
        self.concave = isinstance(distribution, Logit | Probit | CLogLog | LogLog)

    @property
    def coefficient_link(self) -> Link:
        return self.distribution

    def _cumulative(self, predictors: Sequence[Array]) -> Array:
        eta, first_cut, *log_gaps = predictors
        return self.distribution.mean_alone(np.cumsum([first_cut, *np.exp(np.minimum(log_gaps, 100))], axis=0) - eta)

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        y, last = data["y"], len(self.outcomes) - 1
        # A simulation gives every row its own copy of the shared parameters.
        eta, first_cut, *log_gaps = predictors[0], *(each[:, :1] for each in predictors[1:])
        gaps = [np.exp(np.minimum(each, 100)) for each in log_gaps]
        cuts = np.cumsum(np.concatenate([first_cut, *gaps], axis=1), axis=1)
        firsts = last * np.arange(len(cuts))[:, None]
        ends = [cuts.take(firsts + each.clip(0, last - 1)) - eta for each in (y - 1, y)]
        between = self._between(Dual.variables(ends, order), y == 0, y == last)
        if not order:
            return between

        # A parameter raises both ends of the categories above its own, and only the upper end of that one.
        rates: list[Any] = [1.0, *gaps]
        on_upper, on_both = between.first[1], between.first[0] + between.first[1]
        places = [(y > cut, y == cut) for cut in range(last)]
        first = {0: -on_both}
        for j, (rate, (above, own)) in enumerate(zip(rates, places, strict=True), 1):
            first[j] = rate * (above * on_both + own * on_upper)
        if order < 2:
            return Dual(between.value, first, {}, order)
        upper = between.second[1, 1]
        mixed = upper + between.second[0, 1]
        both = mixed + between.second[0, 1] + between.second[0, 0]
        second = {(0, 0): both}
        for j, (rate, (above, own)) in enumerate(zip(rates, places, strict=True), 1):
            shared = rate * (above * both + own * mixed)
            second[0, j] = -shared
            second |= {(i, j): rates[i - 1] * shared for i in range(1, j)}
            second[j, j] = rate * rate * (above * both + own * upper) + (first[j] if j > 1 else 0)
        return Dual(between.value, first, second, order)

    def _between(self, ends: Sequence[Dual], lowest: Array, highest: Array) -> Dual:
        """Return log(F(upper) - F(lower)), from whichever tail is the thinner."""
        lower, upper = ends
        below_lower, above_lower = map(lower.through, self.distribution.log_tails(lower.value))
        below_upper, above_upper = map(upper.through, self.distribution.log_tails(upper.value))
        from_above = highest | (~lowest & (lower.value > 0))
        whole, beyond = where(from_above, above_lower, below_upper), where(from_above, above_upper, below_lower)
        return whole + log1mexp(beyond - whole + np.where(lowest | highest, -np.inf, 0))

    def neutral_predictor(self, data: Columns, index: int) -> Array:
        if index == 0:
            return np.zeros(())
        cuts = self.distribution.predictor(np.cumsum(self._shares(data))[:-1])
        return cuts[0] if index == 1 else np.log(cuts[index - 1] - cuts[index - 2])

    def search_transform(self, index: int, parameter: Parameter) -> Link | None:
        return GapCoordinate() if index > 1 else None

    def typical_information(self, data: Columns, predictors: Sequence[Array]) -> Sequence[float]:
        return [0.5, 0.5, *self._shares(data)[1:-1]]

    def level_predictors(self, count: int) -> Sequence[int]:
        return (1,)  # the first cut stands in for an intercept
