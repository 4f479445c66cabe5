"""Choosing among several arms: the efficiency frontier, and each arm's net benefit against the best of the others."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special, stats

from unitlik.errors import NoIntervalError
from unitlik.inference.intervals import level_set
from unitlik.inference.profile import Profile
from unitlik.inference.reference import ReferenceDistribution
from unitlik.numerics.arrays import Array

EFFICIENT, DOMINATED, EXTENDED = "efficient", "dominated", "extendedly dominated"
# A normal score beyond this is a chance of 0 or 1 to the last digit, and the error allowed in a chance.
_CERTAIN, _CHANCE_ERROR = 8.0, 1e-4


def frontier(costs: Array, effects: Array) -> tuple[Array, list[str]]:
    """Return the arms in order of cost, and the status of each arm. More effect is better (Cantor 1994).

    An arm is dominated if another does as well for no more, and extendedly dominated if a mixture of two does.
    """
    order, status = np.lexsort((-effects, costs)), [EFFICIENT] * len(costs)
    hull: list[int] = []

    def ratio(arm: int, before: int) -> float:
        return (costs[arm] - costs[before]) / (effects[arm] - effects[before])

    for arm in order.tolist():
        if hull and effects[arm] <= effects[hull[-1]]:
            status[arm] = DOMINATED
            continue
        while len(hull) > 1 and ratio(hull[-1], hull[-2]) > ratio(arm, hull[-1]):
            status[hull.pop()] = EXTENDED
        hull.append(arm)
    return order, status


@dataclass(frozen=True, eq=False)
class Difference:
    """One arm's net benefit less another's."""

    profile: Profile
    reference: ReferenceDistribution

    def __post_init__(self) -> None:
        if self.reference.refusal:
            raise NoIntervalError(self.reference.refusal)

    def interval(self, alpha: float) -> Array:
        pieces = level_set(self.profile, self.reference.drop(alpha))
        return np.array([pieces[0][0].position, pieces[-1][1].position])

    @cached_property
    def confidence(self) -> float:
        """1 minus the one-sided p-value against a difference of 0 or less."""
        tail = self.reference.test(-self.profile.pooled(np.zeros(1))[0]).pvalue / 2
        return 1 - tail if self.profile.peak > 0 else tail

    @property
    def variance(self) -> float:
        return self.profile.step**2 * self.reference.ratio


class Contest:
    """All the arms at one k, from the `differences` of each pair (a, b) in one order, which are a's less b's."""

    def __init__(self, differences: Mapping[tuple[int, int], Difference]) -> None:
        self.differences, self.size = differences, 1 + max(map(max, differences))

    def _signed(self, arm: int, other: int) -> tuple[int, Difference]:
        return (
            (1, self.differences[arm, other])
            if (arm, other) in self.differences
            else (-1, self.differences[other, arm])
        )

    def _matrix(self, own: Mapping[tuple[int, int], float], mirrored: float, diagonal: float) -> Array:
        values = np.full((self.size, self.size), diagonal)
        for (arm, other), value in own.items():
            values[arm, other], values[other, arm] = value, mirrored * value
        return values

    def against_best_other(self, alpha: float) -> tuple[Array, Array]:
        """Return each arm's best rival, and its net benefit over the best of the others with limits, (arms, 3).

        This is the least of its differences from them, so its limits are the least of theirs, as in Hsu's (1984)
        comparisons with the best. Any of m rivals could bring the upper limit too low, so theirs are at alpha / m.
        A rival does not count if its whole interval is above another's.
        """
        estimates = self._matrix({pair: each.profile.peak for pair, each in self.differences.items()}, -1, np.inf)
        limits = np.full((self.size, self.size, 2), np.inf)
        for (arm, other), each in self.differences.items():
            limits[arm, other] = each.interval(alpha)
            limits[other, arm] = -limits[arm, other, ::-1]
        lower, upper = limits.min(axis=1).T
        for arm in range(self.size):
            rivals = np.flatnonzero(limits[arm, :, 0] < upper[arm]).tolist()
            if len(rivals) > 1:
                signed = (self._signed(arm, other) for other in rivals)
                upper[arm] = min(max(sign * each.interval(alpha / len(rivals))) for sign, each in signed)
        return estimates.argmin(axis=1), np.c_[estimates.min(axis=1), lower, upper]

    def chances_of_best(self) -> Array:
        """Return the confidence that each arm is the best: its pairs' own, joined by their normal correlations."""
        scores = {pair: special.ndtri(each.confidence) for pair, each in self.differences.items()}
        z = self._matrix(scores, -1, 0.0).clip(-_CERTAIN, _CERTAIN)
        variances = self._matrix({pair: each.variance for pair, each in self.differences.items()}, 1, 0.0)
        chances = np.empty(self.size)
        for arm in range(self.size):
            others = np.arange(self.size) != arm
            own = variances[arm, others]
            correlation = (own + own[:, None] - variances[np.ix_(others, others)]) / (2 * np.sqrt(np.outer(own, own)))
            # Each pair's variance has its own small-sample correction, so they may not quite fit together.
            sizes, axes = np.linalg.eigh(correlation)
            covariance = axes * sizes.clip(_CHANCE_ERROR * (len(own) > 1)) @ axes.T
            normal = stats.multivariate_normal(cov=covariance, seed=0, abseps=_CHANCE_ERROR)
            chances[arm] = normal.cdf(z[arm, others])
        return chances / chances.sum()
