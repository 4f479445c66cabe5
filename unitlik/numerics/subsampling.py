"""A few rows, with positive weights, whose sums stand for those of all the rows.

This is Carathéodory-Tchakaloff subsampling (Piazzon, Sommariva and Vianello 2017). The sums that are matched are
those of a function at test parameters, as in the empirical cubature of Hernández, Caicedo and Ferrer (2017).
"""

from collections.abc import Callable

import numpy as np
from scipy import optimize

from unitlik.numerics.arrays import Array

# Fewer rows are not worth the search, and more would take too much memory.
_FEWEST_ROWS, _MOST_ROWS = 24, 20_000
# Both are shares of a sum of absolute values: the least variation that is matched, and the error allowed.
_MATCHED, _ERROR = 1e-6, 1e-5
_WITHIN_ERROR = 0.9  # the share of the sums that must be. Test points reach far beyond where accuracy matters


def subsample(n_rows: int, all_terms: Callable[[], Array]) -> tuple[Array, Array] | None:
    """Return some rows, and factors for their terms, (B, n), that keep each sum, or None if few rows will not do.

    Every other sum is left out of the search, to check the result.
    """
    if not _FEWEST_ROWS <= n_rows <= _MOST_ROWS:
        return None
    terms = all_terms()
    terms = terms / np.abs(terms).sum(axis=1, keepdims=True)
    if not np.isfinite(terms).all():
        return None
    _, sizes, moments = np.linalg.svd(terms[::2], full_matrices=False)
    moments = moments[sizes > _MATCHED * sizes[0]]
    if 1.5 * len(moments) > n_rows:
        return None
    factors = optimize.nnls(moments, moments.sum(axis=1), maxiter=100 * len(moments))[0]
    rows, errors = np.flatnonzero(factors), np.abs(terms[1::2] @ (factors - 1))
    return (rows, factors[rows]) if np.quantile(errors, _WITHIN_ERROR) < _ERROR else None
