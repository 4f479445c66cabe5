"""Rows that hide each other: each looks ordinary for as long as the others stay in the fit.

The candidates are small sets of rows that move the fit in one direction (Peña and Yohai 1995), and those furthest out.
A set is judged by the deviance that leaves with it, with Bonferroni's bound over all the sets of its size, so that
the search adds next to nothing to the false alarms (Cook and Weisberg 1982, section 2.2).
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from unitlik.checks.quick_fit import Estimate, quick_fit
from unitlik.checks.selection import largest
from unitlik.errors import SearchError
from unitlik.likelihood.capabilities import LeftOut, LinearModel
from unitlik.numerics.arrays import Array, quiet

_LARGEST_SET = 6
_SEEDS = 3
_POOL = 200
# The share of the false alarms that sets are allowed, and the level at which each member must be out by itself.
_SHARE, _MEMBER_LEVEL = 0.1, 0.05
_LEAST_LEFT = 1e-12


class Masked(NamedTuple):
    terms: Array
    pvalue: float
    residuals: Array
    """Studentised, from the fit without the whole set."""


@quiet
def masked_rows(likelihood: Any, fit: Estimate, rows: LeftOut, distances: Array) -> Masked | None:
    """Return the set of rows that is furthest out together, if every one of them is out beyond chance."""
    n, rank = len(rows.leverage), rows.directions.shape[1]
    if (likelihood.counts != 1).any():
        return None
    has_scale = likelihood.structure.dispersion is not None
    total, best = likelihood.residual_sums(fit.theta)[0] if has_scale else np.nan, None
    pool = np.union1d(largest(rows.leverage, _POOL), largest(distances, _POOL))
    all_loadings, all_pearson = rows.loadings(pool), rows.at(pool).pearson
    for members in _candidates(all_loadings, all_pearson, distances[pool], min(_LARGEST_SET, (n - rank) // 3)):
        size, loadings, pearson = len(members), all_loadings[members], all_pearson[members]
        others = np.eye(size) - loadings @ loadings.T
        if np.linalg.det(others) < _LEAST_LEFT:
            continue
        inverse = np.linalg.inv(others)
        errors = inverse @ pearson
        drop, df = errors @ pearson, n - rank - size if has_scale else np.inf
        scale = max(total - drop, _LEAST_LEFT * total) / df if has_scale else 1.0
        residuals = np.abs(errors) / np.sqrt(np.diag(inverse) * scale)
        pvalue = _adjusted(drop / scale, size, df, n)
        if 2 * n * special.stdtr(df, -residuals.min()) < _MEMBER_LEVEL and (best is None or pvalue < best.pvalue):
            best = Masked(pool[members], pvalue, residuals)
    if best is None or best.pvalue > _MEMBER_LEVEL:
        return None
    return best if isinstance(likelihood, LinearModel) else _by_deviance(likelihood, fit, best, rank)


def _candidates(loadings: Array, pearson: Array, distances: Array, most: int) -> list[Array]:
    if most < 2:
        return []
    moves = loadings * pearson[:, None]
    orders = [largest(distances, most)]
    for seed in np.union1d(largest((loadings**2).sum(axis=1), _SEEDS), largest(distances, _SEEDS)):
        orders.append(largest(moves @ moves[seed], most))
        orders.append(largest(loadings @ loadings[seed], most))
    sets = {tuple(sorted(order[:size].tolist())) for order in orders for size in range(2, most + 1)}
    return [np.array(each) for each in sorted(sets)]


def _adjusted(statistic: float, size: int, df: float, n: int) -> float:
    tail = special.chdtrc(size, statistic) if np.isinf(df) else special.fdtrc(size, df, statistic / size)
    return float(tail * special.comb(n, size) * (_LARGEST_SET - 1) / _SHARE)


def _by_deviance(likelihood: Any, fit: Estimate, masked: Masked, rank: int) -> Masked | None:
    """Pearson's residuals overstate a skewed family's tail, so a refit has the last word."""
    n, size = likelihood.n_terms, len(masked.terms)
    try:
        rest = likelihood.take(np.delete(np.arange(n), masked.terms))
        theta = quick_fit(rest).theta
    except (ValueError, SearchError):
        return None
    left = rest.residual_sums(theta)[1]
    df = np.inf if likelihood.structure.dispersion is None else n - rank - size
    scale = 1.0 if np.isinf(df) else left / df
    pvalue = _adjusted((likelihood.residual_sums(fit.theta)[1] - left) / scale, size, df, n)
    return masked._replace(pvalue=pvalue) if pvalue <= _MEMBER_LEVEL else None
