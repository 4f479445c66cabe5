"""The density of a patient's cost, of the effect given the cost, and of the effect with the cost integrated out.

The predictors are, in order: the cost's linear predictor, its scale, the effect's linear predictor at the
patient's expected cost, the slope of the effect on cost, and for a continuous effect its standard deviation. A two-part
cost adds a last one, the logit of the chance of any cost.

Unless both are normal, the cost is integrated out by the trapezoid rule in its normal score, which converges
geometrically for such smooth integrands (Trefethen and Weideman 2014).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import special

from unitlik.models.regressions.density import Columns, Density
from unitlik.models.regressions.dispersed import Gamma, Gaussian, LogNormal
from unitlik.models.regressions.families import Binomial, Family
from unitlik.numerics.arrays import Array, blocks
from unitlik.numerics.dual import Dual, ScalarJet, exp, logaddexp
from unitlik.numerics.links import Identity, Log, Logit
from unitlik.numerics.quadrature_rules import normal_trapezoid
from unitlik.numerics.tolerances import TINY

COST, COST_SCALE, EFFECT, SLOPE, EFFECT_SCALE = range(5)
# With more rows than this it pays to thin the nodes, as far as changes a logit by less than this.
_FEW_ROWS, _THINNING_ERROR = 30, 2e-10
_SCALE_STEP = 0.02  # in the log of the cost's scale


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
EFFECT_FAMILIES: Mapping[str, Family] = {"normal": Gaussian(Identity()), "binary": Binomial(Logit())}


@dataclass(frozen=True)
class _Outcomes(Density):
    cost: CostFamily
    effect: Family

    def constant(self, data: Columns) -> Any:
        return self.effect.constant(data)


class CostAndEffect(_Outcomes):
    """A cost, and then an effect given how far that cost is above what was expected. "y" is the effect."""

    def _costs(self, data: Columns) -> Columns:
        return self.cost.density.columns(data["cost"])

    def constant(self, data: Columns) -> Any:
        return self.cost.density.constant(self._costs(data)) + self.effect.constant(data)

    def log_density(self, data: Columns, predictors: Sequence[Array]) -> Array:
        given_cost = predictors[EFFECT] + predictors[SLOPE] * (data["cost"] - self.cost.mean(predictors[COST])[0])
        on_cost = self.cost.density.log_density(self._costs(data), predictors[:EFFECT])
        return on_cost + self.effect.log_density(data, [given_cost, *predictors[EFFECT_SCALE:]])

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        at = Dual.variables(predictors, order)
        excess = data["cost"] - at[COST].through(self.cost.mean(predictors[COST]))
        given_cost = at[EFFECT] + at[SLOPE] * excess
        effect = self.effect.jet(data, [given_cost.value, *predictors[EFFECT_SCALE:]], order)
        cost = self.cost.density.jet(self._costs(data), predictors[:EFFECT], order)
        return effect.of(given_cost, *at[EFFECT_SCALE:]) + cost


def _rule(fine: bool) -> tuple[Array, Array]:
    """A normal density in the effect can be much narrower than a logistic curve, so it takes the `fine` rule."""
    return normal_trapezoid(0.04, 8.0) if fine else normal_trapezoid(0.16, 6.4)


@lru_cache(maxsize=512)
def _quantiles(family: CostFamily, fine: bool, scale: float) -> Array:
    """Return standardised costs at the rule's normal scores, and their log-densities, (2, J)."""
    cost, scales = family.quantile(_rule(fine)[0], np.full((1, 1), scale)), [np.zeros((1, 1)), np.full((1, 1), scale)]
    return np.r_[cost, family.density.log_density(family.density.columns(cost), scales)]


@lru_cache(maxsize=4)
def _nodes(family: CostFamily, fine: bool, scales: bytes) -> tuple[Array, Array]:
    """Return standardised costs less their mean, (B, J), and weights (B, J, 6) for the mean and its derivatives.

    Gamma quantiles are slow, so they are those of a rounded scale, reweighted by the ratio of the two densities.
    Derivatives in the cost's scale are those of its density, with the nodes held still. A search asks for the value,
    gradient and curvature at the same scales, so the last few are kept.
    """
    scale = np.frombuffer(scales)[:, None]
    rounded, places = np.unique(np.exp(np.rint(np.log(scale[:, 0]) / _SCALE_STEP) * _SCALE_STEP), return_inverse=True)
    cost, log_density = np.array([_quantiles(family, fine, each) for each in rounded.tolist()])[places].swapaxes(0, 1)
    jet = family.density.jet(family.density.columns(cost), [np.zeros_like(scale), scale], 2)
    weights = _rule(fine)[1] * np.exp(jet.value - log_density)
    excess, score = cost - family.mean(np.zeros(1))[0], jet.first[1]
    factors = [np.ones_like(excess), excess, excess**2, score, score * excess, score**2 + jet.second[1, 1]]
    return excess, np.stack(factors, axis=-1) * (weights / weights.sum(axis=1, keepdims=True))[..., None]


def _thinned(excess: Array, weights: Array, eta: Array, slope: Array) -> tuple[Array, Array]:
    """Return one node in two, three or four, if that averages a few of the steepest logistic curves as exactly."""
    steepest = np.take_along_axis(slope, np.abs(slope).argmax(axis=1)[:, None], axis=1)
    levels = np.linspace(eta.min(axis=1) - 0.5, eta.max(axis=1) + 0.5, 6, axis=1)
    chances = special.expit(levels[:, :, None] + (steepest * excess)[:, None])
    exact = chances @ weights[..., :1]
    for step in (4, 3, 2):
        some = slice(excess.shape[1] // 2 % step, None, step)
        fewer = weights[:, some] / weights[:, some, :1].sum(axis=1, keepdims=True)
        if (np.abs(chances[..., some] @ fewer[..., :1] - exact) <= _THINNING_ERROR * exact * (1 - exact)).all():
            return excess[:, some], fewer
    return excess, weights


class _FromJet(Density):
    def log_density(self, data: Columns, predictors: Sequence[Array]) -> Array:
        return self.jet(data, predictors, 0).value


class EffectAlone(_Outcomes, _FromJet):
    """An effect, with the cost integrated out over its own distribution."""

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        if self.cost.is_normal and isinstance(self.effect, Gaussian):
            return self._normal_jet(data, predictors, order)
        log_factor, mean = self._integral(data, predictors, order)
        # Dividing by the density first keeps the derivatives of its log finite where it is tiny.
        size = np.maximum(mean.value, TINY)
        return mean.linear(lambda each: each / size).through((np.log(size) + log_factor, 1.0, -1.0))

    def _normal_jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        """A normal effect given a normal cost is normal, with the variance sigma² + (slope × the cost's sigma)²."""
        at = Dual.variables(predictors, order)
        own, from_cost = at[EFFECT_SCALE], at[SLOPE] * at[COST_SCALE]
        root = np.where(own.value > 0, np.hypot(own.value, from_cost.value), np.nan)
        sigma = (own * own + from_cost * from_cost).through((root, 0.5 / root, -0.25 / root**3))
        return self.effect.jet(data, [predictors[EFFECT], root], order).of(at[EFFECT], sigma)

    def _integral(self, data: Columns, predictors: Sequence[Array], order: int) -> tuple[Any, Dual]:
        """Return the log of a factor that was taken out, and the rest of the mean density with its derivatives."""
        at = Dual.variables(predictors, order)
        standard_slope = at[SLOPE] if self.cost.is_normal else at[SLOPE] * exp(at[COST])
        eta, slope = np.broadcast_arrays(predictors[EFFECT], standard_slope.value)
        excess, weights = _nodes(self.cost, isinstance(self.effect, Gaussian), predictors[COST_SCALE].tobytes())
        if isinstance(self.effect, Binomial) and eta.shape[1] > _FEW_ROWS:
            excess, weights = _thinned(excess, weights, eta, slope)
        pieces, log_factor = [], np.zeros(eta.shape)
        for rows in blocks(eta.shape[1], excess.size):
            given_cost = slope[:, rows, None] * excess[:, None, :]
            given_cost += eta[:, rows, None]
            log_factor[:, rows], densities = self._densities(data["y"][rows, None], given_cost, predictors, order)
            pieces.append({key: each @ weights for key, each in densities.items()})
        # Each sum is of a derivative of the density, times each of the six sets of weights.
        sums = {key: np.moveaxis(np.concatenate([each[key] for each in pieces], 1), 2, 0) for key in pieces[0]}
        if order == 0:
            return log_factor, Dual(sums["f"][0], {}, {}, 0)
        first, second = {0: sums["f'"][0], 1: sums["f'"][1], 2: sums["f"][3]}, {}
        if order > 1:
            second = {(0, 0): sums["f''"][0], (0, 1): sums["f''"][1], (1, 1): sums["f''"][2]}
            second |= {(0, 2): sums["f'"][3], (1, 2): sums["f'"][4], (2, 2): sums["f"][5]}
        if "s" in sums:
            first[3] = sums["s"][0]
        if "ss" in sums:
            second |= {(0, 3): sums["s'"][0], (1, 3): sums["s'"][1], (2, 3): sums["s"][3], (3, 3): sums["ss"][0]}
        mean = Dual(sums["f"][0], first, second, order)
        return log_factor, mean.of(at[EFFECT], standard_slope, at[COST_SCALE], *at[EFFECT_SCALE:])

    def _densities(self, y: Array, eta: Array, predictors: Sequence[Array], order: int) -> tuple[Any, dict[str, Array]]:
        """Return the effect's density f at the nodes, with derivatives in its predictor (') and its scale (s)."""
        if isinstance(self.effect, Binomial):
            sign = 2 * y - 1
            # In place, since averages over gamma costs spend their time here.
            np.exp(np.multiply(eta, -sign, out=eta), out=eta)
            chance = np.divide(1, np.add(eta, 1, out=eta), out=eta)
            densities = {"f": chance}
            if order > 0:
                densities["f'"] = slope = 1 - chance
                slope *= chance
                slope *= sign
            if order > 1:
                densities["f''"] = sign * densities["f'"] * (1 - 2 * chance)
            return 0.0, densities
        jet = self.effect.jet({"y": y}, [eta, predictors[EFFECT_SCALE][:, :, None]], order)
        value, slope, score, second = jet.value, jet.first[0], jet.first[1], jet.second
        highest = value.max(axis=2)
        density = np.exp(value - highest[:, :, None])
        ratios = {"f": 1.0, "f'": slope, "s": score}
        if order > 1:
            ratios |= {
                "f''": slope**2 + second[0, 0],
                "s'": slope * score + second[0, 1],
                "ss": score**2 + second[1, 1],
            }
        return highest, {key: density * ratio for key, ratio in ratios.items()}


def _at(density: Density, data: Columns, predictors: Sequence[Dual], order: int) -> Dual:
    """Return a log-density whose predictors are functions of others."""
    values = [each.value for each in predictors]
    if not order:
        return Dual(density.log_density(data, values), {}, {}, 0)
    return density.jet(data, values, order).of(*predictors)


@dataclass(frozen=True)
class TwoPart(_FromJet):
    """A cost that is 0, or else has its family's distribution (Duan et al. 1983), with any effect given the cost."""

    positive: Density | None
    """The density of the outcomes if the cost is above 0. None where it is known to be 0."""
    effect: Family | None
    """None where no effect is recorded."""
    may_be_zero: bool

    def constant(self, data: Columns) -> Any:
        density = self.positive or self.effect
        return 0.0 if density is None else density.constant(data)

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        *at, logit = Dual.variables(predictors, order)
        log_none = -logaddexp(Dual(0.0, {}, {}, order), logit)
        log_any, at_zero = log_none + logit, log_none
        if self.effect is not None:
            # The slope is on the cost less its overall mean, and `positive` takes off the mean of those above 0.
            rise = at[SLOPE] * exp(at[COST])
            with_no_cost = at[EFFECT] - rise * exp(log_any)
            at[EFFECT] = with_no_cost + rise
            if self.may_be_zero:
                at_zero = log_none + _at(self.effect, data, [with_no_cost, *at[EFFECT_SCALE:]], order)
        if self.positive is None:
            return at_zero
        above_zero = log_any + _at(self.positive, data, at, order)
        return logaddexp(above_zero, at_zero) if self.may_be_zero else above_zero


@dataclass(frozen=True)
class Chance(_FromJet):
    """Not a log-density but the probability itself, for `Regression` to average."""

    density: Density

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        if not order:
            return Dual(np.exp(self.density.log_density(data, predictors)), {}, {}, 0)
        return exp(self.density.jet(data, predictors, order))


class ExpectedCost(_FromJet):
    """Not a density: the mean of a cost with a log link. A third predictor is the logit of the chance of any cost."""

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        log_mean, _, *logit = Dual.variables(predictors, order)
        return exp(log_mean - logaddexp(Dual(0.0, {}, {}, order), -logit[0]) if logit else log_mean)
