"""The density of a patient's cost, of the effect given the cost, and of the effect with the cost integrated out.

The predictors are, in order: the cost's linear predictor, its scale, the effect's linear predictor at the
patient's expected cost, the slope of the effect on cost, and for a continuous effect its standard deviation. A two-part
cost adds a last one, the logit of the chance of any cost.
A cost that is not normal is integrated out on the nodes of `costs`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unitlik.models.regressions.density import Columns, Density
from unitlik.models.regressions.dispersed import Gaussian
from unitlik.models.regressions.families import Binomial, Family
from unitlik.models.trials.costs import CostFamily, logistic_sums, score_nodes
from unitlik.numerics.arrays import Array, blocks
from unitlik.numerics.dual import Dual, exp, log_by_ratios, logaddexp
from unitlik.numerics.links import Identity, Logit
from unitlik.numerics.normal_average import normal_average

COST, COST_SCALE, EFFECT, SLOPE, EFFECT_SCALE = range(5)
EFFECT_FAMILIES: Mapping[str, Family] = {"normal": Gaussian(Identity()), "binary": Binomial(Logit())}


@dataclass(frozen=True)
class _Outcomes(Density):
    cost: CostFamily
    effect: Family

    def constant(self, data: Columns) -> Any:
        return self.effect.constant(data)


class CostAndEffect(_Outcomes):
    """A cost, and then an effect given how far that cost is above what was expected. "y" is the effect."""

    takes_many_responses = True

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


class _FromJet(Density):
    def log_density(self, data: Columns, predictors: Sequence[Array]) -> Array:
        return self.jet(data, predictors, 0).value


class EffectAlone(_Outcomes, _FromJet):
    """An effect, with the cost integrated out over its own distribution."""

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        if self.cost.is_normal and isinstance(self.effect, Gaussian):
            return self._normal_jet(data, predictors, order)
        log_factor, mean = self._integral(data, predictors, order)
        return log_by_ratios(mean) + log_factor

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
        if self.cost.is_normal:
            logit, spread = at[EFFECT] * (2 * data["y"] - 1), at[SLOPE] * at[COST_SCALE]
            variance = spread * spread
            return 0.0, normal_average(self.effect.link, logit.value, variance.value, order).of(logit, variance)
        standard_slope = at[SLOPE] * exp(at[COST])
        eta, slope = np.broadcast_arrays(predictors[EFFECT], standard_slope.value)
        log_factor: Any = 0.0
        if isinstance(self.effect, Binomial):
            found = logistic_sums(self.cost, predictors[COST_SCALE], data["y"], eta, slope, order)
        else:
            log_factor, found = self._normal_sums(data["y"], eta, slope, predictors, order)
        sums = {key: each.transpose(2, 0, 1) for key, each in found.items()}
        if order == 0:
            return log_factor, Dual(sums["f"][0], {}, {}, 0)
        first, second = {0: sums["f'"][0], 1: sums["f'"][1], 2: sums["f"][2]}, {}
        if order > 1:
            second = {(0, 0): sums["f''"][0], (0, 1): sums["f''"][1], (1, 1): sums["f''"][3]}
            second |= {(0, 2): sums["f'"][2], (1, 2): sums["f'"][4], (2, 2): sums["f"][5]}
        if "s" in sums:
            first[3] = sums["s"][0]
        if "ss" in sums:
            second |= {(0, 3): sums["s'"][0], (1, 3): sums["s'"][1], (2, 3): sums["s"][2], (3, 3): sums["ss"][0]}
        mean = Dual(sums["f"][0], first, second, order)
        return log_factor, mean.of(at[EFFECT], standard_slope, at[COST_SCALE], *at[EFFECT_SCALE:])

    def _normal_sums(
        self, y: Array, eta: Array, slope: Array, predictors: Sequence[Array], order: int
    ) -> tuple[Array, dict[str, Array]]:
        """Return that factor, and sums (B, n, k) with each set of weights.

        They are of the effect's density f, and of its derivatives in its predictor (') and in its scale (s).
        """
        excess, weights = score_nodes(self.cost, predictors[COST_SCALE], order)
        log_factor, sums, sigma = np.empty(eta.shape), dict[str, Array](), predictors[EFFECT_SCALE][:, :, None]
        for rows in blocks(len(y), max(excess.size, 1)):
            given_cost = eta[:, rows, None] + slope[:, rows, None] * excess[:, None, :]
            jet = self.effect.jet({"y": y[rows, None]}, [given_cost, sigma], order)
            log_factor[:, rows] = jet.value.max(axis=2)
            density, first, second = np.exp(jet.value - log_factor[:, rows, None]), jet.first, jet.second
            ratios = {"f": 1.0, "f'": first[0], "s": first[1]}
            if order > 1:
                pairs = {"f''": (0, 0), "s'": (0, 1), "ss": (1, 1)}
                ratios |= {key: first[i] * first[j] + second[i, j] for key, (i, j) in pairs.items()}
            for key, ratio in ratios.items():
                sums.setdefault(key, np.empty((*eta.shape, weights.shape[2])))[:, rows] = (density * ratio) @ weights
        return log_factor, sums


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
