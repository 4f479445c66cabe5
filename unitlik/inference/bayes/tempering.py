"""The marginal posterior when a robust fit's log-likelihood counts for only 1 / r: a tempered posterior.

Tempering the likelihood itself could leave a small sample's variances with no proper posterior. So the integral takes
the prior to the power r, and its log is divided by r afterwards. To Laplace's approximation that is the same, except
for the change of variable to the focus. If that were tempered too, the tails of a ratio would be improper.
"""

import numpy as np
from scipy import special, stats

from unitlik.focus.base import Focus
from unitlik.inference.bayes.space import Space
from unitlik.inference.solver.geometry import complement, norms
from unitlik.numerics.arrays import Array
from unitlik.numerics.differences import jacobian
from unitlik.numerics.tolerances import TINY


def untempered_parts(space: Space, focus: Focus, t: float, theta: Array, root: Array) -> tuple[float, float]:
    """Return what to add to a slice's log integral before it is divided, and the log prior of t at its mode `theta`.

    `root` is that of the untempered posterior's covariance.
    """
    ratio = space.variance_ratio
    own, tempered = _log_jacobians(focus, t, theta, root, np.array([1, ratio]))
    powered = np.subtract(*(space.prior.log_density(theta[None], space.moving, power)[0] for power in (1, 0)))
    return ratio * tempered - own, tempered + powered


def _log_jacobians(focus: Focus, t: float, theta: Array, root: Array, variances: Array) -> Array:
    """Return how far the level set moves with t, on average near a point, at some multiples of the variance.

    The average is that of a folded normal, since a ratio's denominator may have either sign.
    """
    _, (gradient,), (rate,) = focus.level(theta[None], np.array([t]))
    normal = gradient @ root
    within = root @ complement(normal[None])
    slopes = jacobian(lambda near: focus.level(near, np.full(len(near), t)).rate, theta, within.T)
    spreads = np.maximum(np.sqrt(variances) * norms(slopes), TINY)
    mean = rate * special.erf(rate / spreads / np.sqrt(2)) + 2 * spreads * stats.norm.pdf(rate / spreads)
    return np.log(mean / norms(normal))
