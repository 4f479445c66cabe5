"""How the studies of a meta-analysis differ: where a new study's effect may lie, and whether one effect fits all.

The usual prediction interval takes tau for known, and covers far too little when few studies put it near 0. Here the
new effect's normal distribution is averaged over what the likelihood allows for tau, with a flat prior on
log(tau² + s²), for a typical study's variance s². Among equal studies that is Jeffreys's prior, and where tau is
large the result is the exact t interval for a new observation.
"""

from itertools import product

import numpy as np
from scipy import optimize, special

from unitlik.checks.analysis import Analysis
from unitlik.errors import NoIntervalError, SearchError
from unitlik.focus.base import LinearFocus
from unitlik.inference.intervals import End, Interval
from unitlik.inference.reference import check_rule
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import BetweenStudies, between_studies_of
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.batched_newton import maximise
from unitlik.numerics.jet import Jet
from unitlik.numerics.quadrature_rules import gauss_legendre
from unitlik.numerics.tolerances import NEGLIGIBLE
from unitlik.wording import pvalue_text

_PLAIN_DISAGREEMENT = 0.01
_NODES = {1: 24, 2: 12}
"""For each deviation, by how many the model has."""
_VANISHED = 6.0
"""The range of a deviation is widened until the log density at its ends is this far below the highest."""
_NEAR_MAXIMUM = 0.05
"""The Newton decrement from which one last step finds the coefficients' maximum well enough."""
_WIDEST = 40.0


def about_disagreement(likelihood: Likelihood, theta: Array) -> list[str]:
    """Say so if a common effect plainly does not fit the studies."""
    between = between_studies_of(likelihood, theta)
    if between is None or between.disagreement is None or not between.disagreement[2] < _PLAIN_DISAGREEMENT:
        return []
    text = f"The studies disagree by more than chance: {disagreement_text(*between.disagreement)}"
    if between.counts:
        return [
            f"{text}. Yet tau and I² are 0, because the most precise studies agree, and the estimate rests on those. "
            "The interval allows for a larger tau, so report it and not the estimate alone."
        ]
    return [
        f"{text}, and I² is {between.i_squared:.0%}. A common-effect interval ignores that heterogeneity. "
        "Fit with effects='random'."
    ]


def disagreement_text(ratio: float, df: int, pvalue: float) -> str:
    freedom = f"{df:,} degree{'s' * (df > 1)} of freedom"
    return f"the likelihood ratio is {ratio:,.{int(ratio < 100)}f} on {freedom} ({pvalue_text(pvalue)})"


@quiet
def prediction_interval(analysis: Analysis, alpha: float, rule: str | None = None) -> Interval:
    """Return the range of a new study's true effect, for a focus that is the mean effect of such studies."""
    check_rule(rule)
    profile, focus = analysis.profile, analysis.focus
    likelihood, theta = profile.likelihood, profile.mode.theta
    between, places = between_studies_of(likelihood, theta), list(likelihood.structure.dispersions)
    if between is None or not places:
        raise NoIntervalError("A common effect is the same in a new study. Fit with effects='random'.")
    scale = abs(focus.weights @ between.together) if isinstance(focus, LinearFocus) else 0
    if not isinstance(focus, LinearFocus) or not scale > NEGLIGIBLE * np.abs(focus.weights * between.together).sum():
        raise NoIntervalError(
            f"A prediction interval is for a study's effect, which {focus.label} is not. With moderators, say what "
            "the new study is like, as in prediction_interval(unitlik.prediction({'dose': 10}))."
        )
    if profile.mode.flat.size or not between.typical_variance > 0:
        raise NoIntervalError("The data put no limit on a new study's effect: too few studies have a finite estimate.")
    z = analysis.named_reference("chi2").quantile(alpha)
    if rule is None:
        weights, means, deviations = _predictive(likelihood, theta, focus, between, scale)
        ends = np.array([_quantile(weights, means, deviations, side * z) for side in (-1, 1)])
        # The mean effect is one that a new study may have.
        mean = focus.axis.position(analysis.conf_int(alpha))
        ends = np.array([np.fmin(ends[0], mean[0]), np.fmax(ends[1], mean[1])])
    else:
        directions = _coefficients(likelihood)
        information = -likelihood.derivatives(theta[None], directions, 2).hessian
        variance = _variances(information, focus.weights @ directions) + scale**2 * np.sum(theta[places] ** 2)
        ends = profile.peak + z * np.sqrt(variance) * np.array([-1, 1])
    lower, upper = (
        End(end, "unbounded" if np.isinf(end) else "boundary" if end in focus.limits else "crossed")
        for end in ends.clip(*focus.limits)
    )
    return Interval.on_axis([(lower, upper)], focus.axis)


def _coefficients(likelihood: Likelihood) -> Array:
    return likelihood.basis[:, ~likelihood.basis[list(likelihood.structure.dispersions)].any(axis=0)]


def _variances(information: Array, gradient: Array) -> Array:
    return np.linalg.pinv(information, hermitian=True) @ gradient @ gradient


def _quantile(weights: Array, means: Array, deviations: Array, z: float) -> float:
    """Return the quantile of a mixture of normals that stands at z in the standard normal."""
    own = means + z * deviations
    margin, side = NEGLIGIBLE * deviations.min(), np.sign(z)
    return optimize.brentq(
        lambda t: weights @ special.ndtr(side * (means - t) / deviations) - special.ndtr(-abs(z)),
        own.min() - margin,
        own.max() + margin,
        xtol=margin,
    )


def _predictive(
    likelihood: Likelihood, theta: Array, focus: LinearFocus, between: BetweenStudies, scale: float
) -> tuple[Array, Array, Array]:
    """Return the weights, means and standard deviations of the normals whose mixture a new effect follows."""
    places, directions = list(likelihood.structure.dispersions), _coefficients(likelihood)
    size, count = len(places), _NODES[len(places)]
    # Each deviation is integrated in u = log(1 + tau² / noise), and the noise of a paper's mean holds the inner one.
    per_paper = sum(between.counts) / between.counts[0]

    def noise(inner: Array) -> Array:
        outer = (between.typical_variance + inner * (size > 1)) / per_paper
        return np.stack(np.broadcast_arrays(outer, between.typical_variance), axis=-1)[..., :size]

    centre = np.log1p(theta[places] ** 2 / noise(theta[places[-1]] ** 2))
    df = np.maximum(np.array(between.counts) - directions.shape[1], 1)
    reach = np.array([6 / np.sqrt(df / 2), 6 / np.sqrt(df / 2) + 12 / df])
    while True:
        # Nodes in the root of u are dense near 0, where a few very precise studies can make the density steep.
        limits = np.sqrt([np.fmax(centre - reach[0], 0), np.fmin(centre + reach[1], _WIDEST)])
        nodes, sizes = (np.array(list(product(each, repeat=size))) for each in gauss_legendre(count))
        roots = limits[0] + (limits[1] - limits[0]) * nodes
        growth, points = np.expm1(roots**2), np.tile(theta, (len(roots), 1))
        points[:, places] = np.sqrt(growth * noise(growth[:, -1] * between.typical_variance))
        logs, means, variances = _given_deviations(likelihood, points, directions, focus)
        grid = logs.reshape([count] * size) - logs.max()
        unfinished = np.array([[grid.take(end, axis).max() > -_VANISHED for axis in range(size)] for end in (0, -1)])
        unfinished &= [limits[0] > 0, limits[1] < np.sqrt(_WIDEST)]
        if not unfinished.any():
            break
        reach *= 1 + unfinished
    if not np.isfinite(logs.max()):
        raise SearchError("The likelihood could not be averaged over tau. Use rule='chi2' for the usual interval.")
    weights, kept = special.softmax(logs + np.log(sizes * roots).sum(axis=1)), np.isfinite(logs)
    deviations = np.sqrt(variances + scale**2 * np.sum(points[:, places] ** 2, axis=1))
    return weights[kept], means[kept], deviations[kept]


def _given_deviations(
    likelihood: Likelihood, points: Array, directions: Array, focus: LinearFocus
) -> tuple[Array, Array, Array]:
    """Integrate the coefficients out by Laplace's method. Return its log, and the focus's mean and variance."""

    def jets(steps: Array, which: Array) -> Jet:
        value, gradient, hessian = likelihood.derivatives(points[which] + steps.T @ directions.T, directions, 2)
        return Jet(value, gradient.T, hessian.T)

    start = np.zeros((directions.shape[1], len(points)))
    steps, (value, gradient, hessian), _ = maximise(jets, start, start + 4, _NEAR_MAXIMUM, 30)
    information = -np.nan_to_num(hessian.T)
    last = np.einsum("bij,jb->ib", np.linalg.pinv(information, hermitian=True), gradient)
    logs = value + ((last * gradient).sum(axis=0) - np.log(np.linalg.eigvalsh(information)).sum(axis=1)) / 2
    means = focus.position(points + (steps + last).T @ directions.T)
    return np.where(np.isfinite(logs), logs, -np.inf), means, _variances(information, focus.weights @ directions)
