"""Cordeiro's (1983) term of order 1/n in the expected deviance of a generalised linear model with a known scale.

With Z = X (X'WX)⁻¹ X' and z its diagonal, the term is Σ h z²/4 + (fz)' Z (fz)/4 + Σ Σ (f f/6 - g (f + g)/3) Z³.
Each row's f, g and h come from the derivatives of the link and of the variance function.
"""

import numpy as np

from unitlik.models.regressions.families import Family
from unitlik.numerics.arrays import ALL, Array
from unitlik.numerics.design import Predictor
from unitlik.numerics.differences import central_differences
from unitlik.numerics.tolerances import NEGLIGIBLE

# Up to this many rows, it is quicker to form Z than to sum over its columns.
_ROWS_FOR_PAIRS = 500
# The step for differences of the variance function, as a share of the mean.
_STEP = 1e-3
# A row with less than this share of the largest weight has a mean at a limit of its range.
_CERTAIN = 1e-8


def cordeiro_terms(family: Family, predictor: Predictor, basis: Array, theta: Array, codes: Array) -> Array:
    """Return each group's part. Between groups Z is of lower order, so its cubes are summed within groups only."""
    mean, slope, curvature = np.broadcast_arrays(*family.link.mean(predictor(theta[None], ALL)[0])[:3])
    variance, first, second = central_differences(family.variance, mean, _STEP * np.maximum(np.abs(mean), _STEP))
    weights = np.ones(len(codes)) if predictor.weights is None else predictor.weights
    w, f = slope**2 / variance, slope * curvature / variance
    g = f - first * slope * w / variance
    h = curvature / variance * (curvature - 4 * w * first) + w**2 * (2 * first**2 / variance - second)
    # Rows whose means have run to a limit are certain, and add nothing.
    w, f, g, h = (np.where(w > _CERTAIN * np.nanmax(w), weights * each, 0) for each in (w, f, g, h))

    design = predictor.along(basis, ALL) * (w > 0)[:, None]
    eigenvalues, vectors = np.linalg.eigh((design.T * w) @ design)
    kept = eigenvalues > NEGLIGIBLE * eigenvalues.max()
    design = design @ (vectors[:, kept] / np.sqrt(eigenvalues[kept]))
    z = (design**2).sum(axis=1)
    parts = np.bincount(codes, h * z**2 / 4 + f * z * (design @ ((f * z) @ design)) / 4)
    for group in range(len(parts)):
        rows = codes == group
        left, right = np.array([f[rows] / 6, -g[rows] / 3]), np.array([f[rows], f[rows] + g[rows]])
        parts[group] += _cubic_forms(design[rows], left, right)
    return parts


def _cubic_forms(design: Array, left: Array, right: Array) -> float:
    """Return the sum over k of left[k]' (X X')³ right[k], with the cube taken of each element."""
    if len(design) <= _ROWS_FOR_PAIRS:
        return float(np.sum(left @ (design @ design.T) ** 3 * right))
    eigenvalues, vectors = np.linalg.eigh(design.T @ design)
    x = design @ vectors[:, eigenvalues > NEGLIGIBLE * eigenvalues.max()]
    pairs = ((a * column, b * column) for a, b in zip(left, right, strict=True) for column in x.T)
    return float(sum(np.sum(((x.T * a) @ x) * ((x.T * b) @ x)) for a, b in pairs))
