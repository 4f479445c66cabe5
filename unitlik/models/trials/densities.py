"""The density of a patient's cost, of the effect given the cost, and of the effect with the cost integrated out.

The predictors are, in order: the cost's linear predictor, its scale, the effect's linear predictor at the
patient's expected cost, the slope of the effect on cost, and for a continuous effect its standard deviation.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from unitlik.models.regressions.density import Columns, Density, RowJet
from unitlik.models.regressions.dispersed import Gamma, Gaussian
from unitlik.models.regressions.families import Binomial, Family
from unitlik.numerics.arrays import Array, blocks
from unitlik.numerics.links import Identity, Log, Logit
from unitlik.numerics.quadrature_rules import normal_trapezoid
from unitlik.numerics.tolerances import TINY

COST, COST_SCALE, EFFECT, SLOPE, EFFECT_SCALE = range(5)

Inner = tuple[Mapping[int, Any], Mapping[tuple[int, int], Any]]
"""A quantity's first and second derivatives in the predictors. Those left out are 0."""


class LogNormal(Gamma):
    """Its predictor is the log of the mean, as for the gamma family, and its scale is the sd of the log."""

    parameter_name = "sigma"

    def log_density(self, data: Columns, predictors: Sequence[Array]) -> Array:
        return self.jet(data, predictors, 1).value

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> RowJet:
        sigma = np.where(predictors[1] > 0, predictors[1], np.nan)
        z = (data["log_y"] - predictors[0]) / sigma + sigma / 2
        rate = 1 - z / sigma
        value, first = -np.log(sigma) - z * z / 2, [z / sigma, -1 / sigma - z * rate]
        if order < 2:
            return RowJet(value, first)
        own = (1 - z * (2 * z - sigma)) / sigma**2 - rate * rate
        return RowJet(value, first, {(0, 0): -1 / sigma**2, (0, 1): (2 * rate - 1) / sigma, (1, 1): own})

    def constant(self, data: Columns) -> Array:
        return -data["log_y"] - 0.5 * np.log(2 * np.pi)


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


@dataclass(frozen=True)
class CostFamily:
    name: str
    density: Gaussian | Gamma
    quantile: Callable[[Array, Array], Array]
    """(normal score, scale) -> the cost, where its linear predictor is 0."""

    @property
    def is_normal(self) -> bool:
        return isinstance(self.density, Gaussian)

    def mean(self, eta: Array) -> tuple[Any, Any, Any]:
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


def chain(outer: RowJet, inner: Sequence[Inner], size: int, order: int) -> RowJet:
    """Turn derivatives in some quantities into derivatives in the `size` predictors that those depend on."""
    first: list[Any] = [0.0] * size
    second: dict[tuple[int, int], Any] = {}
    for slope, (rates, bends) in zip(outer.first, inner, strict=True):
        for i, rate in rates.items():
            first[i] = first[i] + slope * rate
        for pair, bend in bends.items() if order > 1 else ():
            second[pair] = second.get(pair, 0.0) + slope * bend
    for (a, b), bend in outer.second.items() if order > 1 else ():
        for left, right in {(a, b), (b, a)}:
            for i, rate in inner[left][0].items():
                for j, other in inner[right][0].items():
                    if i <= j:
                        second[i, j] = second.get((i, j), 0.0) + bend * (rate * other)
    return RowJet(outer.value, first, second)


def _itself(index: int) -> Inner:
    return {index: 1.0}, {}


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

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> RowJet:
        (mean, rate, bend), slope = self.cost.mean(predictors[COST]), predictors[SLOPE]
        excess = data["cost"] - mean
        outer = self.effect.jet(data, [predictors[EFFECT] + slope * excess, *predictors[EFFECT_SCALE:]], order)
        given_cost = (
            {COST: -slope * rate, EFFECT: 1.0, SLOPE: excess},
            {(COST, COST): -slope * bend, (COST, SLOPE): -rate},
        )
        effect = chain(outer, [given_cost, _itself(EFFECT_SCALE)][: len(outer.first)], len(predictors), order)
        cost = self.cost.density.jet(self._costs(data), predictors[:EFFECT], order)
        first = [effect.first[COST] + cost.first[COST], cost.first[COST_SCALE], *effect.first[EFFECT:]]
        second = {pair: each + effect.second.get(pair, 0.0) for pair, each in cost.second.items()}
        return RowJet(cost.value + effect.value, first, {**effect.second, **second})


class EffectAlone(_Outcomes):
    """An effect, with the cost integrated out over its own distribution."""

    def log_density(self, data: Columns, predictors: Sequence[Array]) -> Array:
        return self.jet(data, predictors, 0).value

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> RowJet:
        if self.cost.is_normal and isinstance(self.effect, Gaussian):
            return self._normal_jet(data, predictors, order)
        log_factor, mean = self._integral(data, predictors, order)
        first = [each / mean.value for each in mean.first]
        second = {(i, j): each / mean.value - first[i] * first[j] for (i, j), each in mean.second.items()}
        return RowJet(np.log(mean.value) + log_factor, first, second)

    def _normal_jet(self, data: Columns, predictors: Sequence[Array], order: int) -> RowJet:
        spread, slope, own = predictors[COST_SCALE], predictors[SLOPE], predictors[EFFECT_SCALE]
        sigma = np.where(own > 0, np.hypot(own, slope * spread), np.nan)
        half_variance = (
            {COST_SCALE: slope**2 * spread, SLOPE: slope * spread**2, EFFECT_SCALE: own},
            {
                (COST_SCALE, COST_SCALE): slope**2,
                (COST_SCALE, SLOPE): 2 * slope * spread,
                (SLOPE, SLOPE): spread**2,
                (EFFECT_SCALE, EFFECT_SCALE): 1.0,
            },
        )
        root = chain(RowJet(sigma, [1 / sigma], {(0, 0): -(sigma**-3)}), [half_variance], len(predictors), order)
        outer = self.effect.jet(data, [predictors[EFFECT], sigma], order)
        return chain(outer, [_itself(EFFECT), (dict(enumerate(root.first)), root.second)], len(predictors), order)

    def _integral(self, data: Columns, predictors: Sequence[Array], order: int) -> tuple[Any, RowJet]:
        """Return the log of a factor that was taken out, and the rest of the mean density with its derivatives."""
        size = 1.0 if self.cost.is_normal else np.exp(predictors[COST])
        eta, tilt = np.broadcast_arrays(predictors[EFFECT], predictors[SLOPE] * size)
        excess, weights = self._nodes(predictors[COST_SCALE])
        pieces, log_factor = [], np.zeros(eta.shape)
        for rows in blocks(eta.shape[1], excess.size):
            given_cost = tilt[:, rows, None] * excess[:, None, :]
            given_cost += eta[:, rows, None]
            log_factor[:, rows], densities = self._densities(data["y"][rows, None], given_cost, predictors, order)
            pieces.append({key: each @ weights for key, each in densities.items()})
        # Each sum is of a derivative of the density, times each of the six sets of weights.
        sums = {key: np.moveaxis(np.concatenate([each[key] for each in pieces], 1), 2, 0) for key in pieces[0]}
        value, first, second = sums["f"][0], [], {}
        if order == 0:
            return log_factor, RowJet(value)
        first = [sums["f'"][0], sums["f'"][1], sums["f"][3]]
        if order > 1:
            second = {(0, 0): sums["f''"][0], (0, 1): sums["f''"][1], (1, 1): sums["f''"][2]}
            second |= {(0, 2): sums["f'"][3], (1, 2): sums["f'"][4], (2, 2): sums["f"][5]}
        if "s" in sums:
            first.append(sums["s"][0])
        if "ss" in sums:
            second |= {(0, 3): sums["s'"][0], (1, 3): sums["s'"][1], (2, 3): sums["s"][3], (3, 3): sums["ss"][0]}
        of_tilt: Inner = {COST: tilt, SLOPE: size}, {(COST, COST): tilt, (COST, SLOPE): size}
        inner = [_itself(EFFECT), _itself(SLOPE) if self.cost.is_normal else of_tilt]
        inner += [_itself(COST_SCALE), _itself(EFFECT_SCALE)]
        return log_factor, chain(RowJet(value, first, second), inner[: len(first)], len(predictors), order)

    def _nodes(self, scale: Array) -> tuple[Array, Array]:
        """Return standardised costs less their mean, (B, J), and weights (B, J, 6) for the mean and its derivatives.

        Derivatives in the cost's scale are those of its density, with the nodes held still.
        """
        # A normal density in the effect can be much narrower than a logistic curve.
        z, weights = normal_trapezoid(0.04, 8.0) if isinstance(self.effect, Gaussian) else normal_trapezoid(0.16, 6.4)
        cost = self.cost.quantile(z, np.where(scale > 0, scale, np.nan))
        jet = self.cost.density.jet(self.cost.density.columns(cost), [np.zeros_like(scale), scale], 2)
        excess, score = cost - self.cost.mean(np.zeros(1))[0], jet.first[1]
        factors = [np.ones_like(excess), excess, excess**2, score, score * excess, score**2 + jet.second[1, 1]]
        return excess, np.stack(factors, axis=-1) * weights[:, None]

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
        value, (slope, score), second = self.effect.jet({"y": y}, [eta, predictors[EFFECT_SCALE][:, :, None]], order)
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


class Chance(EffectAlone):
    """Not a density: the probability of a binary effect, whatever the cost. `Regression` then averages it."""

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> RowJet:
        return self._integral(data, predictors, order)[1]


class ExpectedCost(Density):
    """Not a density: the mean of a cost with a log link."""

    def log_density(self, data: Columns, predictors: Sequence[Array]) -> Array:
        return np.exp(predictors[COST])

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> RowJet:
        mean = np.exp(predictors[COST])
        return RowJet(mean, [mean, 0.0], {(COST, COST): mean})
