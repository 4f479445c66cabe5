"""Correlation matrices from numbers that have no bounds, by a C-vine (Lewandowski, Kurowicka and Joe 2009).

The coordinate of entry (i, j), for j < i, is Fisher's z of the partial correlation of i and j given those before j.
Entries are in the order of `np.tril_indices`.
"""

import numpy as np

from unitlik.numerics.arrays import Array

# A singular matrix has no coordinates, so one is drawn towards the identity until no eigenvalue is below this.
_LEAST_EIGENVALUE = 0.02


def _pairs(count: int) -> tuple[int, Array, Array]:
    size = int(np.sqrt(2 * count)) + 1
    return size, *np.tril_indices(size, -1)


def vine_correlations(z: Array) -> Array:
    """Return the correlations, (B, m), at coordinates (B, m)."""
    size, rows, columns = _pairs(z.shape[1])
    root, left = np.zeros((len(z), size, size)), np.ones((len(z), size))
    for row, column, own in zip(rows, columns, z.T, strict=True):
        root[:, row, column] = np.tanh(own) * left[:, row]
        left[:, row] /= np.cosh(own)
    root[:, range(size), range(size)] = left
    return (root[:, rows] * root[:, columns]).sum(axis=2)


def vine_log_jacobian(z: Array) -> Array:
    """Return the log determinants, (B,), of the derivative of `vine_correlations`."""
    size, _, columns = _pairs(z.shape[1])
    return (np.log(2) - np.logaddexp(z, -z)) @ (size - columns)


def free_correlations(correlations: Array) -> Array:
    """Return the coordinates of one set of correlations, (m,), or of a valid set nearby."""
    size, rows, columns = _pairs(len(correlations))
    apart = np.zeros((size, size))
    apart[rows, columns] = apart[columns, rows] = np.nan_to_num(correlations).clip(-1, 1)
    excess = np.linalg.eigvalsh(apart)[0] / (_LEAST_EIGENVALUE - 1)
    root = np.linalg.cholesky(np.eye(size) + apart / max(excess, 1))
    left = np.sqrt(np.cumsum(root[:, ::-1] ** 2, axis=1)[:, ::-1])
    return np.arctanh(root[rows, columns] / left[rows, columns])
