"""The families of a patient's cost, and the nodes on which anything is averaged over a skewed one.

The trapezoid rule in the cost's normal score converges geometrically for smooth integrands (Trefethen and Weideman
2014). A logistic curve can be nearly a step, so its nodes are gathered round that by a sinh map (Johnston and Elliott
2005), and spread along a gamma's long lower tail by a double exponential one (Takahasi and Mori 1974).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from unitlik.models.regressions.dispersed import Gamma, Gaussian, LogNormal
from unitlik.numerics.arrays import Array, blocks
from unitlik.numerics.dual import ScalarJet
from unitlik.numerics.links import Identity, Log
from unitlik.numerics.quadrature_rules import normal_trapezoid
from unitlik.numerics.tolerances import TINY

# For a normal effect: the spacing and the reach of the normal scores, and the step in the log of the cost's scale.
_SCORES, _SCALE_STEP = (0.04, 8.0), 0.1
# For a binary effect: the reach in normal scores, and a change in a logit that does not count.
_REACH, _NO_CHANGE = 6.72, 2e-10
# The widest spacing, and that for each unit of distance to a pole. The error is exp(-2π × distance / spacing).
_SPACING, _PER_DISTANCE = 0.36, 0.27
_WIDEST = 10  # a wider step, as of a slope of 0, has no say in the spacing
# Steps that are so far apart as to need a finer spacing get nodes of their own.
_LEAST_SPACING = 0.04
_USUAL_NODES = 128  # for sizing blocks of points
# How far below both the steps and a gamma's mode the nodes spread out.
_TAIL_FROM = 2.5


def _normal_quantile(z: Array, sigma: Array) -> Array:
    return sigma * z


def _lognormal_quantile(z: Array, sigma: Array) -> Array:
    return np.exp(sigma * (z - sigma / 2))


def _gamma_quantile(z: Array, scale: Array) -> Array:
    shape, tail = np.broadcast_arrays(1 / scale, special.ndtr(-np.abs(z)))
    below, values = np.broadcast_to(z < 0, tail.shape), np.empty(tail.shape)
    values[below] = special.gammaincinv(shape[below], tail[below])
    values[~below] = special.gammainccinv(shape[~below], tail[~below])
    return np.maximum(values * scale, TINY)


@dataclass(frozen=True, eq=False)
class CostFamily:
    name: str
    density: Gaussian | Gamma
    quantile: Callable[[Array, Array], Array]
    """(normal score, scale) -> the cost, where its linear predictor is 0."""

    @property
    def is_normal(self) -> bool:
        return isinstance(self.density, Gaussian)

    def mean(self, eta: Array) -> ScalarJet:
        return self.density.link.mean(eta)

    def draw(self, eta: Array, scale: Array, rng: np.random.Generator) -> Array:
        standard = self.quantile(rng.standard_normal(len(eta)), scale)
        return eta + standard if self.is_normal else np.exp(eta) * standard


COST_FAMILIES = {
    "normal": CostFamily("normal", Gaussian(Identity()), _normal_quantile),
    "gamma": CostFamily("gamma", Gamma(Log()), _gamma_quantile),
    "lognormal": CostFamily("lognormal", LogNormal(Log()), _lognormal_quantile),
}


class Nodes(NamedTuple):
    """Derivatives in the cost's scale are those of its density, with the nodes held still."""

    excess: Array
    """(..., J): standardised costs less their mean."""
    weights: Array
    """(..., J, 1, 3 or 6): each node's mass times 1, the excess and the score in the scale.

    Second derivatives also need it times excess², excess × score, and score² plus the score's own slope.
    """


def _weighted(family: CostFamily, cost: Array, scale: Array, log_widths: Array, order: int) -> Nodes:
    data, predictors, excess = family.density.columns(cost), [np.zeros_like(scale), scale], cost - 1
    if not order:
        return Nodes(excess, np.exp(family.density.log_density(data, predictors) + log_widths)[..., None])
    jet = family.density.jet(data, predictors, order)
    mass, score = np.exp(jet.value + log_widths), jet.first[1]
    weights = [mass, first := mass * excess, scored := mass * score]
    if order > 1:
        weights += [first * excess, first * score, scored * score + mass * jet.second[1, 1]]
    return Nodes(excess, np.moveaxis(np.array(weights), 0, -1))


@lru_cache(maxsize=512)
def _quantiles(family: CostFamily, scale: float) -> Array:
    """Return standardised costs at evenly spaced normal scores, and the logs of their weights over their densities."""
    (z, weights), scales = normal_trapezoid(*_SCORES), [np.zeros((1, 1)), np.full((1, 1), scale)]
    cost = family.quantile(z, scales[1])
    return np.r_[cost, np.log(weights) - family.density.log_density(family.density.columns(cost), scales)]


def score_nodes(family: CostFamily, scale: Array, order: int) -> Nodes:
    """Return nodes, (B, J), that are evenly spaced in the normal score, at each of some scales, (B, 1).

    Gamma quantiles are slow, so they are those of a rounded scale, reweighted by the ratio of the two densities.
    """
    rounded, places = np.unique(np.exp(np.rint(np.log(scale[:, 0]) / _SCALE_STEP) * _SCALE_STEP), return_inverse=True)
    cost, log_widths = np.array([_quantiles(family, each) for each in rounded.tolist()])[places].swapaxes(0, 1)
    excess, weights = _weighted(family, cost, scale, log_widths, max(order, 1))
    return Nodes(excess, weights / weights[..., :1].sum(axis=1, keepdims=True))


class _Layout(NamedTuple):
    """For each point, (B, 1), the nodes in the log of the cost: centre + unit × asinh(narrowing × sinh(u))."""

    centre: Array
    unit: Array
    narrowing: Array
    tail: Array
    """In units from the centre: below this a gamma's nodes spread out."""
    first: Array
    last: Array
    spacing: Array
    """The widest that will do, in u."""


def _log_range(family: CostFamily, scale: Array) -> tuple[Array, Array]:
    """Return logs that bound all but a negligible share of the costs. Chernoff's bounds spare slow gamma quantiles."""
    if family.name == "lognormal":
        return -scale * (_REACH + scale / 2), scale * (_REACH - scale / 2)
    excess = _REACH * np.sqrt(scale) + _REACH**2 * scale / 2
    return -excess, np.log1p(excess)


def _layout(family: CostFamily, scale: Array, eta: Array, slope: Array) -> _Layout:
    """Return nodes that serve all of each point's curves expit(eta + slope × excess), (B, n).

    They gather round the sharpest step. The rule's error is set by the distance of the curves' poles from the nodes.
    """
    lowest, highest = _log_range(family, scale)
    # No curve can tell a smaller cost from 0.
    least = np.log(_NO_CHANGE / np.abs(slope).max(axis=1, keepdims=True).clip(1))
    lowest, highest = np.maximum(lowest, least), np.maximum(highest, least + 1)
    unit, rise = np.minimum((highest - lowest) / 13, 1), (slope - eta) * np.sign(slope)
    # A curve has a pole at the cost (rise + iπ) / |slope|. Its size places the step, and its angle is the width.
    poles = np.log((rise * rise + np.pi**2) / (slope * slope)) / 2
    steps = poles.clip(lowest, highest)
    widths = np.fmin(np.sqrt((poles - steps) ** 2 + np.arctan2(np.pi, rise) ** 2) / unit, _WIDEST)
    sharpest = np.arange(len(eta)), widths.argmin(axis=1), None
    centre, narrowing = steps[sharpest], np.sin(np.minimum(widths[sharpest], np.pi / 2))
    lower, upper = (lowest - centre) / unit, (highest - centre) / unit
    # Below both the steps and a gamma's mode the integrand is a power of the cost, and the nodes spread out fast.
    tail = np.full(lower.shape, -np.inf)
    if family.name == "gamma":
        tail = (np.minimum(steps.min(axis=1, keepdims=True), 0) - centre) / unit - _TAIL_FROM
        lower = np.maximum(lower, tail - np.log1p((tail - lower).clip(0)))
    first, last = np.arcsinh(np.sinh([lower, upper]) / narrowing)
    # A pole's distance in u is its width over the slope of the map there.
    apart = np.tanh((steps - centre) / unit) ** 2
    distances = widths / np.sqrt(narrowing**2 * (1 - apart) + apart)
    spacing = np.minimum(_PER_DISTANCE * distances.min(axis=1, keepdims=True), _SPACING)
    return _Layout(centre, unit, narrowing, tail, first, last, spacing)


def _logistic_nodes(family: CostFamily, scale: Array, layout: _Layout, count: int, order: int) -> Nodes:
    """Return the nodes, (B, J), that cut each point's range into so many parts."""
    centre, unit, narrowing, tail, first, last, _ = layout
    spacing = (last - first) / count
    stretched = narrowing * np.sinh(first + spacing * np.arange(count + 1))
    squares, x = stretched * stretched, np.arcsinh(stretched)
    spread = np.exp(tail - x)
    widths = unit * spacing * (1 + spread) * np.sqrt((narrowing**2 + squares) / (1 + squares))
    cost = np.exp(centre + unit * (x - spread + np.exp(tail)))
    log_widths = np.log(widths * cost) + family.density.constant(family.density.columns(cost))
    nodes = _weighted(family, cost, scale, log_widths, order)
    # The mass below the first node is put on it. Moments of the cost are not made up so: their error is in the tail.
    # So each weight is taken as a `plain` one, which has no factor of the excess, times a power of the excess.
    plain, powers = np.array([[0, 0, 2, 0, 2, 5], [0, 1, 0, 2, 1, 0]])[:, : nodes.weights.shape[-1]]
    nodes.weights[:, 0] += ((plain == 0) - nodes.weights.sum(axis=1)[:, plain]) * nodes.excess[:, :1] ** powers
    return nodes


def _sums(family: CostFamily, order: int, scale: Array, sign: Array, eta: Array, slope: Array) -> Array:
    """Return the sums, (order + 1, B, n, k), of the `_logistic_products` of sign × (eta + slope × excess), (B, n)."""
    layout, n_rows = _layout(family, scale, eta, slope), eta.shape[1]
    counts = np.nan_to_num((layout.last - layout.first) / layout.spacing, posinf=0)[:, 0].clip(0).astype(int) + 1
    is_scattered = (layout.spacing[:, 0] < _LEAST_SPACING) & (n_rows > 1)
    sums = np.empty((order + 1, *eta.shape, (1, 3, 6)[order]))
    if is_scattered.any():
        each_row = (each[is_scattered].reshape(-1, 1) for each in np.broadcast_arrays(scale, sign, eta, slope))
        sums[:, is_scattered] = _sums(family, order, *each_row).reshape(order + 1, -1, *sums.shape[2:])
    shared = np.flatnonzero(~is_scattered)
    shared, lines = shared[np.argsort(counts[shared])], np.stack([-sign * eta, -sign * slope], axis=-1)
    for points in (shared[some] for some in blocks(len(shared), _USUAL_NODES)):
        count, own = counts[points].max(), _Layout(*(each[points] for each in layout))
        excess, weights = _logistic_nodes(family, scale[points], own, count, order)
        powers = np.stack([np.ones(excess.shape), excess], axis=1)
        for rows in blocks(n_rows, count):
            for some in blocks(len(points), count * (rows.stop - rows.start), least=1):
                products = _logistic_products(lines[points[some], rows] @ powers[some], order)
                sums[:, points[some], rows] = products @ weights[some]
    return sums


def logistic_sums(family: CostFamily, scale: Array, y: Array, eta: Array, slope: Array, order: int) -> dict[str, Array]:
    """Return sums, (B, n, k), with each set of weights, of the chance f of each effect y and its derivatives in eta."""
    sign = 2 * y - 1
    sums = _sums(family, order, scale, sign, eta, slope)
    found = {"f": sums[0]}
    if order > 0:
        found["f'"] = sign[:, None] * sums[1]
    if order > 1:
        found["f''"] = sums[1] - 2 * sums[2]
    return found


def _logistic_products(x: Array, order: int) -> Array:
    """Return f = expit(-x) and, as far as the order needs them, f (1 - f) and f² (1 - f)."""
    products = np.empty((order + 1, *x.shape))
    # Averages spend their time here, and SciPy's expit takes three times as long.
    chance = np.reciprocal(np.add(np.exp(x, out=x), 1, out=x), out=products[0])
    if order > 0:
        np.multiply(np.subtract(1, chance, out=x), chance, out=products[1])
    if order > 1:
        np.multiply(products[1], chance, out=products[2])
    return products
