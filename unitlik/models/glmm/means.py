"""The mean of a row averaged over the random effects: the population-averaged mean (Zeger, Liang and Albert 1988)."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from unitlik.models.glmm.given_effects import GroupedRows
from unitlik.models.glmm.groups import Groups
from unitlik.models.glmm.marginal import Accuracy, Marginal
from unitlik.models.regressions.density import LOG_ROOT_2PI, Columns, Density
from unitlik.numerics.arrays import Array, blocks, quiet
from unitlik.numerics.dual import Dual
from unitlik.numerics.jet import Jet
from unitlik.numerics.links import CLogLog, Link, Log, Logit, LogLog
from unitlik.numerics.quadrature_rules import normal_trapezoid

_ACCURACY = Accuracy(1e-4, np.array([1e-10]))
# One trapezoid rule, with this spacing in the logit and this reach in standard deviations, gives a risk to about 1e-13.
# A wide variance takes the rule in the logit itself, out to this.
_SPACING, _REACH, _WIDE, _LOGIT_REACH = 0.7, 7.7, 16.0, 35.0
# Below this log risk the rules lose their relative accuracy. With a logit or cloglog link they keep it until underflow.
_RARE, _UNDERFLOW = -14.0, -600.0
_LEAST_VARIANCE = 1e-9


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
        risks = _risks(link, eta.ravel(), variance.ravel(), order > 0)
        least = np.where(isinstance(link, Logit | CLogLog) & (variance < _WIDE), _UNDERFLOW, _RARE)
        value = np.log(risks[0]).reshape(eta.shape)
        hard = np.flatnonzero(~(value > least))
        if not (order or len(hard)):
            return Dual(value, {}, {}, 0)
        jets = _log_jet(*risks) if order else Jet.zeros(2, (eta.size,))._replace(value=value.ravel())
        for some in (hard[each] for each in blocks(len(hard), 8)):
            jets.put(some, self._as_likelihood(eta.flat[some], variance.flat[some]))
        value, first, second = jets.shaped(eta.shape)
        pairs = {(i, j): second[i, j] for i, j in ((0, 0), (0, 1), (1, 1)) if order > 1}
        return Dual(value, dict(enumerate(first[: 2 * order])), pairs, order)

    def _as_likelihood(self, eta: Array, variance: Array) -> Jet:
        """A risk is also the likelihood of a group whose one row has an event. That is slower, but never fails."""
        one, only = np.ones(1), np.zeros(1, int)
        row = GroupedRows(self.conditional, {"y": one}, None, Groups(only), one[None])
        marginal = Marginal(row, [eta[:, None]], variance[:, None, None], only, _ACCURACY)
        return marginal.jets([np.array([[1.0, 0.0]])], np.array([[[0.0]], [[1.0]]]))


def _risks(link: Link, eta: Array, variance: Array, with_slopes: bool) -> Array:
    """Return a row of risks and, if asked, rows of their first four derivatives in η = x'β."""
    risks = np.empty((5 if with_slopes else 1, len(eta)))
    for rule, chosen in ((_over_effect, variance < _WIDE), (_over_threshold, ~(variance < _WIDE))):
        rows = np.flatnonzero(chosen)
        for some in (rows[each] for each in blocks(len(rows), 64)):
            risks[:, some] = rule(link, eta[some], variance[some], with_slopes)
    return risks


def _spacing(link: Link) -> float:
    """A double exponential needs nodes twice as close as a logistic curve does."""
    return _SPACING / (2 if isinstance(link, CLogLog | LogLog) else 1)


def _over_effect(link: Link, eta: Array, variance: Array, with_slopes: bool) -> list[Array]:
    """Average the risk over the random effect. Stein's lemma gives its higher derivatives from the link's second."""
    spread = np.sqrt(np.maximum(variance, _LEAST_VARIANCE * with_slopes))
    density = np.hypot(1 / _SPACING, spread.max() / _spacing(link))
    reach = _REACH + np.ceil(spread.max())  # a rare risk comes from effects of that many standard deviations
    z, weights = normal_trapezoid(reach / np.ceil(reach * density), reach)
    predictors = eta[:, None] + spread[:, None] * z
    if not with_slopes:
        return [link.mean_alone(predictors) @ weights]
    risks, slopes, curvatures = link.mean(predictors)
    curvature, third, fourth = weights * np.array([z**0, z, z * z - 1]) @ curvatures.T / spread ** np.c_[0:3]
    risk = risks @ weights + curvature / 2 * (variance - spread**2)
    return [risk, slopes @ weights, curvature, third, fourth]


def _over_threshold(link: Link, eta: Array, variance: Array, with_slopes: bool) -> list[Array]:
    """Average the chance that the effect passes a threshold, whose distribution function is the inverse link."""
    thresholds = np.arange(-_LOGIT_REACH, _LOGIT_REACH, _spacing(link))
    weights, spread = link.mean(thresholds)[1] * _spacing(link), np.sqrt(variance)
    z = (eta[:, None] - thresholds) / spread[:, None]
    risk = special.ndtr(z) @ weights
    if not with_slopes:
        return [risk]
    density, squares = np.exp(-z * z / 2 - LOG_ROOT_2PI), z * z
    slopes = [density, -z * density, (squares - 1) * density, z * (3 - squares) * density]
    return [risk, *(each @ weights / spread**k for k, each in enumerate(slopes, 1))]


def _log_jet(risk: Array, slope: Array, curvature: Array, third: Array, fourth: Array) -> Jet:
    """Return the jet of the log risk, from its derivatives in η = x'β. In the variance v, ∂/∂v = ½ ∂²/∂η²."""
    gradient = np.array([slope, curvature / 2]) / risk
    hessian = np.array([[curvature, third / 2], [third / 2, fourth / 4]]) / risk
    return Jet(np.log(risk), gradient, hessian - gradient * gradient[:, None])


def variance_design(random: Array) -> Array:
    """Return the design that gives each row's z'Gz from the lower triangle of G."""
    first, second = np.tril_indices(random.shape[1])
    return random[:, first] * random[:, second] * np.where(first == second, 1, 2)
