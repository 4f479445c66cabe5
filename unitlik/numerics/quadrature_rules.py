"""Nodes and weights of the fixed quadrature rules: ∫ f ≈ Σ wᵢ f(xᵢ) (Davis and Rabinowitz 1984).

They are cached, and so are read-only.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev
from scipy import special

from unitlik.numerics.arrays import Array
from unitlik.numerics.chebyshev import to_coefficients, unit_nodes


class QuadratureRule(NamedTuple):
    nodes: Array
    weights: Array


def _read_only(nodes: Array, weights: Array) -> QuadratureRule:
    nodes.flags.writeable = weights.flags.writeable = False
    return QuadratureRule(nodes, weights)


@cache
def gauss_legendre(size: int, lower: float = 0.0, upper: float = 1.0) -> QuadratureRule:
    """Return the rule on an interval that is exact for polynomials of degree below 2 × `size`."""
    nodes, weights = special.roots_legendre(size)
    half = (upper - lower) / 2
    return _read_only((lower + upper) / 2 + half * nodes, half * weights)


@cache
def gauss_hermite(size: int) -> QuadratureRule:
    """Return the rule for the weight exp(−z²/2) / √2π that is exact for polynomials of degree below 2 × `size`."""
    nodes, weights = special.roots_hermitenorm(size)
    return _read_only(nodes, weights / weights.sum())


@lru_cache(maxsize=256)
def gauss_hermite_product(sizes: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the nodes, (d, K), and the log weights of the product rule for ∫ f, where f is nearly a normal density.

    The corners, which carry almost nothing, are left out. A larger rule reaches further.
    """
    rules = [gauss_hermite(size) for size in sizes]
    nodes, weights = (np.reshape(np.meshgrid(*each), (len(sizes), -1)) for each in zip(*rules, strict=True))
    squares = (nodes * nodes).sum(axis=0)
    kept = squares < 60 + max(sizes) * (4 if len(sizes) == 1 else 1)
    log_weights = np.log(weights[:, kept]).sum(axis=0) + (squares[kept] + len(sizes) * np.log(2 * np.pi)) / 2
    return _read_only(nodes[:, kept], log_weights)


@cache
def normal_trapezoid(spacing: float, limit: float) -> QuadratureRule:
    """Return the trapezoid rule on ±`limit` for the weight exp(−z²/2) / √2π.

    Its even spacing resolves a steep integrand, such as a logistic curve, with fewer nodes than Gauss-Hermite's.
    """
    nodes = np.linspace(-limit, limit, round(2 * limit / spacing) + 1)
    return _read_only(nodes, special.softmax(-nodes * nodes / 2))


@cache
def clenshaw_curtis(size: int) -> QuadratureRule:
    """Return the rule on [-1, 1] that integrates the Chebyshev interpolant (Clenshaw and Curtis 1960)."""
    weights = chebyshev.chebval(1, chebyshev.chebint(to_coefficients(size), lbnd=-1))
    return _read_only(unit_nodes(size).copy(), np.asarray(weights))


def sinh_map(u: Array, scale: float) -> tuple[Array, Array]:
    """Return x = scale × sinh(u / scale), which is u near 0 and grows exponentially beyond `scale`, and dx/du."""
    return scale * np.sinh(u / scale), np.cosh(u / scale)


@cache
def sinh_trapezoid(size: int, limit: float) -> QuadratureRule:
    """Return the trapezoid rule in u on ±`limit`, for x = sinh(u) / sinh(limit) on [-1, 1].

    It converges geometrically for a smooth integrand that has vanished at both ends (Trefethen and Weideman 2014).
    """
    u, spacing = np.linspace(-limit, limit, size, retstep=True)
    x, jacobian = sinh_map(u, 1.0)
    return _read_only(x / np.sinh(limit), spacing * jacobian / np.sinh(limit))
