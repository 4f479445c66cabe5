"""An inverse link averaged over a normal predictor, such as the logistic-normal integral, with its derivatives.

Both rules are trapezoid rules, which converge geometrically here (Trefethen and Weideman 2014).
"""

from functools import cache

import numpy as np
from scipy import special, stats

from unitlik.numerics.arrays import Array, blocks
from unitlik.numerics.dual import Dual
from unitlik.numerics.links import CLogLog, Link, Logit, LogLog
from unitlik.numerics.quadrature_rules import normal_trapezoid

# One rule, with this spacing in the logit and this reach in standard deviations, gives a risk to about 1e-13.
_SPACING, _REACH = 0.7, 7.7
WIDE = 16.0
"""From this variance on, the rule is in the link's own variable."""
_THRESHOLD_REACH = 35.0
_LOG_SCALES = np.arange(-0.72, 2.1, 0.12)  # of the normal distributions that make up a logistic one
_LEAST_VARIANCE = 1e-9


def normal_average(link: Link, mean: Array, variance: Array, order: int) -> Dual:
    """Return the average risk, with its derivatives in the predictor's mean η and its variance v."""
    mean, variance = np.broadcast_arrays(mean, variance)
    eta, variance = mean.ravel(), variance.ravel()
    found = np.empty((2 * order + 1, len(eta)))
    # The widest in a block sets its number of nodes, so like variances go together.
    by_rule = np.split(np.argsort(variance), [np.count_nonzero(variance < WIDE)])
    for rule, rows in zip((_over_effect, _over_threshold), by_rule, strict=True):
        for some in (rows[each] for each in blocks(len(rows), 32)):
            found[:, some] = rule(link, eta[some], variance[some], order)
    risk, *slopes = found.reshape(len(found), *mean.shape)
    # The heat equation: ∂/∂v = ½ ∂²/∂η².
    first = {0: slopes[0], 1: slopes[1] / 2} if order else {}
    second = {(0, 0): slopes[1], (0, 1): slopes[2] / 2, (1, 1): slopes[3] / 4} if order > 1 else {}
    return Dual(risk, first, second, order)


def _spacing(link: Link) -> float:
    """A double exponential needs nodes twice as close as a logistic curve does."""
    return _SPACING / (2 if isinstance(link, CLogLog | LogLog) else 1)


def _over_effect(link: Link, eta: Array, variance: Array, order: int) -> list[Array]:
    """Return the risk and 2 × `order` derivatives in η. Stein's lemma gives the higher ones from the link's second."""
    spread = np.sqrt(np.maximum(variance, _LEAST_VARIANCE * (order > 1)))
    density = np.hypot(1 / _SPACING, spread.max() / _spacing(link))
    reach = _REACH + np.ceil(spread.max())  # a rare risk comes from effects of that many standard deviations
    z, weights = normal_trapezoid(reach / np.ceil(reach * density), reach)
    predictors = np.array([eta, spread]).T @ np.array([z**0, z])
    if not order:
        return [link.mean_alone(predictors) @ weights]
    risks, slopes, curvatures = link.mean(predictors)
    curvature = curvatures @ weights
    found = [risks @ weights + curvature / 2 * (variance - spread**2), slopes @ weights, curvature]
    if order > 1:
        found += list(weights * np.array([z, z * z - 1]) @ curvatures.T / spread ** np.c_[1:3])
    return found


def _over_threshold(link: Link, eta: Array, variance: Array, order: int) -> list[Array]:
    """Return the same as the chance of passing a threshold, whose distribution function is the inverse link."""
    thresholds, variances, weights = _logistic_mixture() if isinstance(link, Logit) else _thresholds(link)
    inverse_sd = (variance[:, None] + variances) ** -0.5
    z = (eta[:, None] - thresholds) * inverse_sd
    found = [special.ndtr(z) @ weights]
    if not order:
        return found
    earlier, term = 0.0, np.exp(-z * z / 2) / np.sqrt(2 * np.pi) * inverse_sd
    for k in range(2 * order):  # the recurrence of the Hermite polynomials
        found.append(term @ weights)
        earlier, term = term, -inverse_sd * (z * term + k * inverse_sd * earlier)
    return found


def _thresholds(link: Link) -> tuple[Array, Array, Array]:
    """Return the means, variances and weights of a mixture of normal distributions that is the threshold's."""
    means = np.arange(-_THRESHOLD_REACH, _THRESHOLD_REACH, _spacing(link))
    return means, np.zeros(1), link.mean(means)[1] * _spacing(link)


@cache
def _logistic_mixture() -> tuple[Array, Array, Array]:
    """A logistic variable is normal, with a scale that is twice a Kolmogorov variable (Stefanski 1991)."""
    scales = np.exp(_LOG_SCALES)
    weights = stats.kstwobign.pdf(scales / 2) * scales
    return np.zeros(1), scales**2, weights / weights.sum()
