"""The mean of a row averaged over the random effects: the population-averaged mean (Zeger, Liang and Albert 1988)."""

from collections.abc import Sequence

import numpy as np

from unitlik.models.glmm.given_effects import GroupedRows
from unitlik.models.glmm.groups import Groups
from unitlik.models.glmm.marginal import Accuracy, Marginal
from unitlik.models.regressions.density import Columns, Density
from unitlik.numerics.arrays import Array, blocks, quiet
from unitlik.numerics.dual import Dual, log_by_ratios
from unitlik.numerics.jet import Jet
from unitlik.numerics.links import CLogLog, Link, Log, Logit
from unitlik.numerics.normal_average import WIDE, normal_average

_ACCURACY = Accuracy(1e-4, np.array([1e-10]))
# Below this log risk the rules lose their relative accuracy. With a logit or cloglog link they keep it until underflow.
_RARE, _UNDERFLOW = -14.0, -600.0


class PopulationAveraged(Density):
    """One row of a group about which nothing is known. Its predictors are x'β, and the variance z'Gz around that."""

    mean_label = "population-averaged mean"

    def __init__(self, conditional: Density) -> None:
        self.conditional, self.mean_range, self.mean_name = conditional, conditional.mean_range, conditional.mean_name

    @property
    def coefficient_link(self) -> Link | None:
        return self.conditional.link

    def log_density(self, data: Columns, predictors: Sequence[Array]) -> Array:
        raise NotImplementedError("The rows of a group have only a joint density.")

    @quiet
    def log_expected(self, predictors: Sequence[Array], order: int) -> Dual:
        eta, variance = np.broadcast_arrays(*predictors)
        if isinstance(self.conditional.link, Log):
            return Dual(eta + variance / 2, {0: np.ones(eta.shape), 1: np.full(eta.shape, 0.5)}, {}, order)
        link = self.conditional.link
        assert link is not None
        found = log_by_ratios(normal_average(link, eta, variance, order))
        least = np.where(isinstance(link, Logit | CLogLog) & (variance < WIDE), _UNDERFLOW, _RARE)
        hard = np.flatnonzero(~(found.value > least))
        for some in (hard[each] for each in blocks(len(hard), 8)):
            found.value.flat[some], first, second = self._as_likelihood(eta.flat[some], variance.flat[some])
            for derivatives, exact in ((found.first, first), (found.second, second)):
                for key, each in derivatives.items():
                    each.flat[some] = exact[key]
        return found

    def _as_likelihood(self, eta: Array, variance: Array) -> Jet:
        """A risk is also the likelihood of a group whose one row has an event. That is slower, but never fails."""
        one, only = np.ones(1), np.zeros(1, int)
        row = GroupedRows(self.conditional, {"y": one}, None, Groups(only), one[None])
        marginal = Marginal(row, [eta[:, None]], variance[:, None, None], only, _ACCURACY)
        return marginal.jets([np.array([[1.0, 0.0]])], np.array([[[0.0]], [[1.0]]]))


def variance_design(random: Array) -> Array:
    """Return the design that gives each row's z'Gz from the lower triangle of G."""
    first, second = np.tril_indices(random.shape[1])
    return random[:, first] * random[:, second] * np.where(first == second, 1, 2)
