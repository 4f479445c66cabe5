"""Choosing among several arms: the efficiency frontier, and each arm's net benefit against the best of the others."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
from scipy import special, stats

from unitlik.numerics.arrays import Array
from unitlik.numerics.progress import counting
from unitlik.trials.net_benefit import NetBenefits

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


class Contest:
    """All the arms at some values of k. `differences` has each pair (a, b) in one order: a's net benefit less b's."""

    def __init__(self, differences: Mapping[tuple[int, int], NetBenefits]) -> None:
        self.differences, self.size = differences, 1 + max(map(max, differences))

    def _pairs(self) -> Iterable[tuple[tuple[int, int], NetBenefits]]:
        return counting(list(self.differences.items()), "pairs of arms")

    def _table(self, of_pair: Callable[[NetBenefits], Array], mirrored: float, diagonal: float) -> Array:
        """Return a number for each k, arm and other arm."""
        found = {pair: of_pair(each) for pair, each in self._pairs()}
        values = np.full((len(next(iter(found.values()))), self.size, self.size), diagonal)
        for (arm, other), own in found.items():
            values[:, arm, other], values[:, other, arm] = own, mirrored * own
        return values

    def against_best_other(self, alpha: float) -> tuple[Array, Array]:
        """Return each arm's best rival, (k, arms), and its net benefit over the best other with limits, (k, arms, 3).

        This is the least of its differences from them, so its limits are the least of theirs, as in Hsu's (1984)
        comparisons with the best. Any of m rivals could bring the upper limit too low, so theirs are at alpha / m.
        A rival does not count if its whole interval is above another's.
        """
        estimates = self._table(lambda each: each.estimates, -1, np.inf)
        lower, upper = np.full((2, *estimates.shape), np.inf)
        for (arm, other), each in self._pairs():
            lower[:, arm, other], upper[:, arm, other] = limits = each.intervals(alpha).T
            upper[:, other, arm], lower[:, other, arm] = -limits
        counts = lower < upper.min(axis=2, keepdims=True)
        rivals = counts.sum(axis=2)
        for (first, second), each in self._pairs():
            for arm, other, sign in ((first, second, 1), (second, first, -1)):
                if (some := counts[:, arm, other] & (rivals[:, arm] > 1)).any():
                    upper[some, arm, other] = (sign * each.intervals(alpha / rivals[some, arm], some)).max(axis=1)
        least = [each.min(axis=2) for each in (estimates, lower, np.where(counts, upper, np.inf))]
        return estimates.argmin(axis=2), np.stack(least, axis=-1)

    def chances_of_best(self, error: float = 0.0) -> Array:
        """Return the confidence that each arm is the best, (k, arms): its pairs' own, with their correlations."""
        scores = self._table(lambda each: special.ndtri(each.confidences(error)), -1, 0.0).clip(-_CERTAIN, _CERTAIN)
        variances = self._table(lambda each: each.variances, 1, 0.0)
        chances = np.array(
            [[_chance(*at, arm) for arm in range(self.size)] for at in zip(scores, variances, strict=True)]
        )
        return chances / chances.sum(axis=1, keepdims=True)


def _chance(scores: Array, variances: Array, arm: int) -> float:
    """Return the chance that normal variables, correlated as an arm's differences are, all stay below their scores."""
    others = np.arange(len(scores)) != arm
    own = variances[arm, others]
    correlation = (own + own[:, None] - variances[np.ix_(others, others)]) / (2 * np.sqrt(np.outer(own, own)))
    # Each pair's variance has its own small-sample correction, so they may not quite fit together.
    sizes, axes = np.linalg.eigh(correlation)
    normal = stats.multivariate_normal(cov=axes * sizes.clip(_CHANCE_ERROR) @ axes.T, seed=0, abseps=_CHANCE_ERROR)
    return float(normal.cdf(scores[arm, others]))
