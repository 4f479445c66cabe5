"""Bartlett's (1937) correction: by how much small groups raise the likelihood ratio's mean above its df.

That amount is the excess, and the statistic is divided by 1 + excess / df. Its term of order 1/n is Lawley's (1956).
"""

import numpy as np

from unitlik.checks.groups.fits import GroupFits
from unitlik.checks.leave_out import unit_sums
from unitlik.inference.solver.geometry import in_bounds, norms
from unitlik.likelihood.base import coordinates
from unitlik.likelihood.capabilities import HasBartlettTerms
from unitlik.numerics.arrays import Array, quiet

# The expansion diverges as a group's expected counts near 0, while the true excess stays below about this.
_MOST_IN_A_GROUP = 0.7
# A tiny binary group's excess is about this over its trials: a discordant pair's likelihood ratio is always 4 log 2.
_TINY_BINARY = 2 * (4 * np.log(2) - 1)
_STEP = 1e-4  # standard errors
# Eigenvalues of the information below this share of the largest are left out of its determinant.
_SINGULAR = 1e-8
# A variance counts as known if the variance of its logarithm is below this.
_KNOWN_VARIANCE = 1e-6


def matters(excess: float, df: int) -> bool:
    """Return whether an excess would take a 5% test past about 5.5%."""
    return excess > 0.03 * np.sqrt(2 * df)


@quiet
def closed_form_excess(fits: GroupFits, scale: float) -> Array:
    """Return what each group that can estimate the focus adds, in a model that knows its own Bartlett terms."""
    theta = fits.common_mode.theta
    assert isinstance(fits.common, HasBartlettTerms) and isinstance(fits.split, HasBartlettTerms)
    excess = fits.split.bartlett_terms(fits.layout.common(theta), fits.codes)
    excess -= fits.common.bartlett_terms(theta, fits.codes)
    most = np.full(len(excess), _MOST_IN_A_GROUP)
    if (trials := fits.common.binary_trials()) is not None:
        most = np.maximum(most, _TINY_BINARY / np.maximum(np.bincount(fits.codes, trials), 2))
    return _for_small_groups(scale * excess, most)[list(fits.profiles)]


@quiet
def two_by_two_excess(fits: GroupFits, outcome: Array, treated: Array) -> Array:
    """Return the same for a binary outcome in two arms, by Williams's (1976) correction of each group's table."""
    known, count = ~np.isnan(outcome[fits.terms]), len(fits.present)
    events, in_treated, size = (
        np.bincount(fits.codes[known], each[fits.terms][known], count) for each in (outcome, treated, outcome >= 0)
    )
    risk, share = (events + 0.5) / (size + 1), in_treated / size
    excess = (1 / (risk * (1 - risk)) - 1) * (1 / (share * (1 - share)) - 1) / (6 * size)
    excess *= 1 - (size / size.sum()) ** 2  # less the pooled table's, which the common model has too
    return _for_small_groups(excess, _MOST_IN_A_GROUP)[list(fits.profiles)]


def _for_small_groups(excess: Array, most: Array | float) -> Array:
    """The term e of order 1/n falls short in small groups. Taking e / (1 - 2e) holds the level in simulations."""
    excess = np.clip(np.nan_to_num(excess), 0, 0.49)
    return np.minimum(excess / (1 - 2 * excess), most)


@quiet
def rough_excess(fits: GroupFits) -> float:
    """Return a cautious estimate for any model, from the skewness and kurtosis of the groups' curves."""
    whole, theta, groups = fits.common, fits.common_mode.theta, list(fits.profiles)
    nuisance = whole.basis.shape[1] - 1
    direction = fits.layout.direction / norms(coordinates(whole, fits.layout.direction))

    def of_group(group: int) -> float:
        rows = np.flatnonzero(fits.codes == group)
        slope, information = (
            each.item() for each in unit_sums(whole.term_derivatives(theta, direction[:, None], rows), 1)
        )
        step = 1 / np.sqrt(information)
        points = theta + np.outer([0, -step, step], direction)
        if not (np.isfinite(step) and in_bounds(whole, points).all()):
            return np.inf
        centre, below, above = whole.terms(points, rows).sum(axis=1)
        skewness, kurtosis = 6 * ((above - below) / 2 - slope * step), 12 * (above + below - 2 * centre + 1)
        return float(5 * skewness**2 + 3 * abs(kurtosis)) / 12

    excess, df = sum(map(of_group, groups)) * (1 + 2 * nuisance / len(fits.present)), len(groups) - 1
    if nuisance and not whole.concave and fits.split.structure.dispersion is None:
        # The groups' own values bias any estimated variances down, which inflates the statistic further.
        excess += df * (nuisance + df / 2) / whole.n_terms
    return float(excess)


@quiet
def effective_sample(fits: GroupFits, df: int) -> tuple[float, float]:
    """Return the observations and the residual df of the linear model that the test is like, given several variances.

    The first matches the variance of the contrasts' estimated variance (Satterthwaite 1946), and the second its
    bias, by one step towards REML. Both are exact in a balanced design.
    """
    split, mode, variances = fits.split, fits.modes[0], list(fits.split.structure.dispersions)
    spread = (split.basis @ mode.finite_spread)[variances]
    vectors, sizes, _ = np.linalg.svd(spread, full_matrices=False)
    moves = np.zeros((len(sizes), len(mode.theta)))
    moves[:, variances] = (vectors * sizes).T
    points = mode.theta + _STEP * np.r_[0 * moves[:1], moves]
    slopes = []
    for basis in (fits.layout.common(fits.common.basis.T).T, split.basis):
        information = -split.derivatives(points, basis[:, ~basis[variances].any(axis=0)], 2).hessian
        values = np.linalg.eigvalsh(np.nan_to_num(information))
        logs = np.log(values[:, values[0] > _SINGULAR * values[0].max()]).sum(axis=1)
        slopes.append(np.nan_to_num((logs[1:] - logs[0]) / _STEP))
    of_contrasts = (slopes[0] - slopes[1]) / df
    if not of_contrasts @ of_contrasts > _KNOWN_VARIANCE:
        return np.inf, np.inf
    observations = 2 / (of_contrasts @ of_contrasts)
    return observations, max(observations * min(1 + of_contrasts @ slopes[1] / 2, 1), 1.0)
