"""The part of a Tweedie log-density that holds no mean, from Dunn and Smyth's (2005) series.

For one power it is a function of one number, so it is summed once on a grid and interpolated. SciPy's
`log_wright_bessel` sums the same series, but has no derivatives, and overflows at powers near 1.
"""

from functools import lru_cache

import numpy as np
from scipy import interpolate, special

from unitlik.numerics.arrays import Array, blocks
from unitlik.numerics.dual import ScalarJet

# The terms that are summed, about the largest. Where many matter, they are so smooth that some can be skipped.
_TERMS, _BELOW_LARGEST, _PER_DEVIATION = 60, 27, 2
# The grid's ends, in the log of the amounts. Below it one term is the whole sum, and above it the sum is normal.
_LEAST, _MOST = -30.0, 12.0
# Its spacing for amounts of shape 0, which interpolates to about 1e-10. It is no finer beyond the largest shape.
_SPACING, _LARGEST_SHAPE = 0.01, 100


def _summed(shape: float, log_amounts: Array) -> Array:
    """Return the log of the series and its two derivatives, (n, 3). They are moments of the number of amounts, j."""
    expected, rate = np.exp(log_amounts), 1 + shape
    step = np.maximum(np.sqrt(expected / rate) // _PER_DEVIATION, 1)
    j = np.maximum(np.floor(expected) - _BELOW_LARGEST * step, 1) + step * np.arange(_TERMS)[:, None]
    logs = j * (rate * log_amounts + shape * np.log(shape)) - special.gammaln(j + 1) - special.gammaln(j * shape)
    chances = special.softmax(logs, axis=0)
    mean = (chances * j).sum(axis=0)
    variance = (chances * (j - mean) ** 2).sum(axis=0)
    value = special.logsumexp(logs, axis=0) + np.log(step) - rate * expected
    return np.c_[value, rate * (mean - expected), rate * (rate * variance - expected)]


@lru_cache(maxsize=8)
def _spline(shape: float) -> interpolate.CubicSpline:
    # The terms take over from each other, the more abruptly the larger the shape, once there is about one amount.
    spacing = _SPACING / (1 + min(shape, _LARGEST_SHAPE))
    pieces = (_LEAST, -2, _SPACING), (-2, np.log1p(shape), spacing), (np.log1p(shape), _MOST, _SPACING)
    grid = np.unique(np.concatenate([np.linspace(a, b, int((b - a) / step) + 2) for a, b, step in pieces]))
    sums = [_summed(shape, grid[some]) for some in blocks(len(grid), _TERMS)]
    return interpolate.CubicSpline(grid, np.concatenate(sums))


def log_series(shape: float, amounts: Array) -> ScalarJet:
    """Return log(y f(y)) at a mean of y, where so many gamma `amounts` are expected, with derivatives in their log."""
    log_amounts = np.log(amounts)
    within = log_amounts.clip(_LEAST, _MOST)
    value, slope, curvature = np.moveaxis(_spline(shape)(within), -1, 0)
    return value + slope * (log_amounts - within), slope, curvature
