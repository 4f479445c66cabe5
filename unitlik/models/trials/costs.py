"""The families of a patient's cost, and the nodes on which anything is averaged over a skewed one.

The trapezoid rule in the cost's normal score converges geometrically for smooth integrands (Trefethen and Weideman
2014). A logistic curve that is nearly a step gets nodes of its own, gathered round the step by a sinh map (Johnston and
Elliott 2005), and spread along a gamma's long lower tail by a double exponential one (Takahasi and Mori 1974).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from unitlik.models.regressions.dispersed import Gamma, Gaussian, LogNormal
from unitlik.numerics.arrays import Array, blocks
from unitlik.numerics.dual import ScalarJet
from unitlik.numerics.links import Identity, Log
from unitlik.numerics.quadrature_rules import normal_trapezoid
from unitlik.numerics.tolerances import TINY

Rule = tuple[float, float]
"""The spacing and the reach of the normal scores."""
# A normal density in the effect can be much narrower than a logistic curve.
FOR_NORMAL, _FOR_LOGISTIC = (0.04, 8.0), (0.16, 6.72)
# Nodes are left out as far as changes a logit by less than this.
_THINNING_ERROR = 2e-10
# A curve is steep if every other node gives a chance that is this far out. All of them give about its square.
_HALVING_ERROR = 3e-5
_STEEP_SPACING = 0.36
_STEEP_NODES = 96  # about how many a steep curve has
# How far below both the step and a gamma's mode the nodes spread out, in the same units as that spacing.
_TAIL_FROM = 2.5
_SCALE_STEP = 0.1  # in the log of the cost's scale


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
    """(..., J, 3 or 6): each node's mass times 1, the excess and the score in the scale.

    Second derivatives also need it times excess², excess × score, and score² plus the score's own slope.
    """


def _weighted(family: CostFamily, cost: Array, scale: Array, log_widths: Array, order: int) -> Nodes:
    jet = family.density.jet(family.density.columns(cost), [np.zeros_like(scale), scale], max(order, 1))
    excess, score = cost - family.mean(np.zeros(1))[0], jet.first[1]
    mass = np.exp(jet.value + log_widths)
    weights = [mass, first := mass * excess, scored := mass * score]
    if order > 1:
        weights += [first * excess, first * score, scored * score + mass * jet.second[1, 1]]
    return Nodes(excess, np.moveaxis(np.array(weights), 0, -1))


@lru_cache(maxsize=512)
def _quantiles(family: CostFamily, rule: Rule, scale: float) -> Array:
    """Return standardised costs at the rule's normal scores, and the logs of their weights over their densities."""
    (z, weights), scales = normal_trapezoid(*rule), [np.zeros((1, 1)), np.full((1, 1), scale)]
    cost = family.quantile(z, scales[1])
    return np.r_[cost, np.log(weights) - family.density.log_density(family.density.columns(cost), scales)]


@lru_cache(maxsize=4)
def shared_nodes(family: CostFamily, rule: Rule, scales: bytes, order: int) -> Nodes:
    """Return the nodes, (B, J), at each of some scales.

    Gamma quantiles are slow, so they are those of a rounded scale, reweighted by the ratio of the two densities.
    Each block of steep curves asks for the same again, so the last few are kept.
    """
    scale = np.frombuffer(scales)[:, None]
    rounded, places = np.unique(np.exp(np.rint(np.log(scale[:, 0]) / _SCALE_STEP) * _SCALE_STEP), return_inverse=True)
    cost, log_widths = np.array([_quantiles(family, rule, each) for each in rounded.tolist()])[places].swapaxes(0, 1)
    excess, weights = _weighted(family, cost, scale, log_widths, order)
    return Nodes(excess, weights / weights[..., :1].sum(axis=1, keepdims=True))


@cache
def _thinnings(count: int) -> Array:
    """Return masks, (J, 4), of every node, and of one in two, three and four."""
    return 1.0 * ((np.arange(count) - count // 2)[:, None] % np.arange(1, 5) == 0)


def _logistic_of_minus(x: Array, out: Array | None = None) -> Array:
    """Return expit(-x), spoiling x. Averages spend their time here, and scipy's takes three times as long."""
    return np.reciprocal(np.add(np.exp(x, out=x), 1, out=x), out=x if out is None else out)


def _logistic_nodes(family: CostFamily, scale: Array, eta: Array, slope: Array, order: int) -> tuple[Nodes, Array]:
    """Return the fewest nodes that average the curves expit(eta + slope × excess), (B, n), and the points too steep."""
    excess, weights = shared_nodes(family, _FOR_LOGISTIC, scale.tobytes(), order)
    steepest, lowest = slope[np.arange(len(slope)), np.abs(slope).argmax(axis=1), None], eta.min(axis=1)[:, None]
    levels = lowest - 0.5 + (eta.max(axis=1)[:, None] - lowest + 1) * np.arange(6) / 5
    kept = _thinnings(excess.shape[1])
    totals = weights[..., 0] @ kept
    chances = _logistic_of_minus(-levels[:, :, None] - (steepest * excess)[:, None])
    chances *= weights[:, None, :, 0]
    means = np.tensordot(chances, kept, 1) / totals[:, None]
    exact, errors = means[..., :1], np.abs(means - means[..., :1])
    is_steep = (errors[..., 1] > _HALVING_ERROR).any(axis=1)
    too_few = (errors > _THINNING_ERROR * exact * np.abs(1 - exact))[~is_steep].any(axis=(0, 1))
    fewest = np.flatnonzero(~too_few)[-1]
    some = slice(kept[:, fewest].argmax(), None, fewest + 1)
    return Nodes(excess[:, some], weights[:, some] / totals[:, fewest, None, None]), np.flatnonzero(is_steep)


def _steep_nodes(family: CostFamily, scale: Array, eta: Array, slope: Array, order: int) -> Nodes:
    """Return nodes, (B, n, J), for each such curve. They are evenly spaced in the log of the cost, but for the step."""
    shared, mean = shared_nodes(family, _FOR_LOGISTIC, scale.tobytes(), order), family.mean(np.zeros(1))[0]
    ends, pole = shared.excess.T[[0, -1], :, None] + mean, mean + (1j * np.pi - eta) / slope
    # The curve cannot tell a smaller cost from 0.
    ends, pole = np.log(np.maximum(ends, _THINNING_ERROR / np.abs(slope).clip(1))), np.log(pole)
    centre, unit = pole.real.clip(*ends), np.minimum((ends[1] - ends[0]) / 10, 1)
    narrowing = np.sin(np.fmin(np.abs(pole - centre) / unit, np.pi / 2))
    lower, upper = (ends - centre) / unit
    # Below both the step and a gamma's mode the integrand is a power of the cost, and the nodes spread out fast.
    tail = np.minimum(-centre / unit, 0) - _TAIL_FROM if isinstance(family.density, Gamma) else None
    lower = lower if tail is None else np.maximum(lower, tail - np.log1p((tail - lower).clip(0)))
    first, last = np.arcsinh(np.sinh([lower, upper]) / narrowing)
    count = int(np.nan_to_num(last - first, posinf=0).max() / _STEEP_SPACING) + 1
    spacing = (last - first) / count
    u = first[..., None] + spacing[..., None] * np.arange(count + 1)
    stretched = narrowing[..., None] * np.sinh(u)
    x, widths = np.arcsinh(stretched), (unit * narrowing * spacing)[..., None] * np.cosh(u) / np.sqrt(1 + stretched**2)
    if tail is not None:
        spread = np.exp(tail[..., None] - x)
        x, widths = x - spread + np.exp(tail)[..., None], widths * (1 + spread)
    x = centre[..., None] + unit[..., None] * x
    cost, log_widths = np.exp(x), np.log(widths) + x
    log_widths += family.density.constant(family.density.columns(cost))
    nodes = _weighted(family, cost, scale[..., None], log_widths, order)
    # The mass below the first node is put on it. Moments of the cost are not made up so: their error is in the tail.
    # So each weight is taken as a `plain` one, which has no factor of the excess, times a power of the excess.
    plain, powers = np.array([[0, 0, 2, 0, 2, 5], [0, 1, 0, 2, 1, 0]])[:, : nodes.weights.shape[-1]]
    missing = shared.weights.sum(axis=1)[:, None, plain] - nodes.weights.sum(axis=2)[..., plain]
    nodes.weights[:, :, 0] += missing * nodes.excess[:, :, :1] ** powers
    return nodes


def logistic_sums(family: CostFamily, scale: Array, y: Array, eta: Array, slope: Array, order: int) -> dict[str, Array]:
    """Return sums, (B, n, k), with each set of weights, of the chance f of each effect y and its derivatives in eta."""
    (excess, weights), steep = _logistic_nodes(family, scale, eta, slope, order)
    sign, gentle = 2 * y - 1, np.delete(np.arange(len(eta)), steep)
    lines, sums = np.stack([-sign * eta, -sign * slope], axis=-1), np.empty((order + 1, *eta.shape, weights.shape[2]))
    powers = np.stack([np.ones(excess.shape), excess], axis=1)
    for points, rows in _batches(gentle, len(y), excess.shape[1]):
        products = _logistic_products(lines[points, rows] @ powers[points], order)
        sums[:, points, rows] = products @ weights[points]
    for points, rows in _batches(steep, len(y), _STEEP_NODES):
        own = _steep_nodes(family, scale[points], eta[points, rows], slope[points, rows], order)
        products = _logistic_products(lines[points, rows, :1] + lines[points, rows, 1:] * own.excess, order)
        sums[:, points, rows] = (products[..., None, :] @ own.weights)[..., 0, :]
    found = {"f": sums[0]}
    if order > 0:
        found["f'"] = sign[:, None] * sums[1]
    if order > 1:
        found["f''"] = sums[1] - 2 * sums[2]
    return found


def _batches(points: Array, n_rows: int, n_nodes: int) -> Iterator[tuple[Array, slice]]:
    """Yield some of the points with some of the rows, so few that their nodes stay in the cache."""
    for rows in blocks(n_rows, n_nodes) if len(points) else ():
        yield from ((points[some], rows) for some in blocks(len(points), n_nodes * (rows.stop - rows.start), least=1))


def _logistic_products(x: Array, order: int) -> Array:
    """Return f = expit(-x) and, as far as the order needs them, f (1 - f) and f² (1 - f)."""
    products = np.empty((order + 1, *x.shape))
    chance = _logistic_of_minus(x, products[0])
    if order > 0:
        np.multiply(np.subtract(1, chance, out=x), chance, out=products[1])
    if order > 1:
        np.multiply(products[1], chance, out=products[2])
    return products
