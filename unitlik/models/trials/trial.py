"""A trial's patients and its model: which parameters each arm has, and the density of each kind of patient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from unitlik.likelihood.base import Parameter
from unitlik.models.product import Part
from unitlik.models.regressions.density import Columns, Density
from unitlik.models.regressions.families import Family
from unitlik.models.regressions.regression import Regression
from unitlik.models.trials.costs import CostFamily
from unitlik.models.trials.densities import EFFECT_FAMILIES, CostAndEffect, EffectAlone, TwoPart
from unitlik.numerics.arrays import Array
from unitlik.numerics.design import Predictor
from unitlik.numerics.tolerances import TINY
from unitlik.wording import listing

# In logits for each standard deviation of cost. A steeper curve is a step, and a search would creep on towards one.
_STEEPEST = 1000


class Places(NamedTuple):
    """Where one arm's parameters are, empty for those that it lacks. Coefficients start with its intercept."""

    cost: Array
    cost_scale: Array
    effect: Array
    slope: Array
    effect_scale: Array
    any_cost: Array


class Outcome(NamedTuple):
    """One of a patient's two outcomes."""

    values: Array
    """NaN where it is missing."""
    designs: Array
    """(arms, n, 1 + k): a 1, then each patient's centred covariates as they would be in each arm."""
    covariates: tuple[str, ...]

    def take(self, rows: Array) -> "Outcome":
        return self._replace(values=self.values[rows], designs=self.designs[:, rows])

    def then(self, others: Sequence["Outcome"]) -> "Outcome":
        values, designs, _ = zip(self, *others, strict=True)
        return self._replace(values=np.concatenate(values), designs=np.concatenate(designs, axis=1))


@dataclass(frozen=True, eq=False)
class Trial:
    """The patients and the model. Every patient has at least one outcome."""

    arms: tuple[str, ...]
    arm: Array
    cost: Outcome
    effect: Outcome
    cost_family: CostFamily
    binary: bool
    common_slope: bool
    control: int
    treated: int | None
    """None if there are several other arms, and none was named."""
    fixed_cost: Array
    """For each arm, the cost that all its patients have, which is then taken as known. NaN if costs vary."""
    two_part: Array
    """For each arm, whether it has a chance of no cost beside the family of its costs above 0."""

    @property
    def pair(self) -> tuple[int, int]:
        """The treated arm and the control."""
        if self.treated is None:
            other = self.arms[self.control == 0]
            raise ValueError(
                f"The trial has {len(self.arms)} arms: {listing([repr(each) for each in self.arms], 12)}. Choose a "
                f"comparison with compare({other!r}) or treated=, or see them all in table(). Correct any label "
                "that is misspelt."
            )
        return self.treated, self.control

    @property
    def compared(self) -> list[int]:
        """The arms that a focus may depend on."""
        return list(range(len(self.arms))) if self.treated is None else [self.control, self.treated]

    @property
    def comparison(self) -> str:
        names = [self.arms[each] for each in self.compared]
        return listing(names, 12) if self.treated is None else f"{names[1]} vs {names[0]}"

    @property
    def effect_family(self) -> Family:
        return EFFECT_FAMILIES["binary" if self.binary else "normal"]

    def take(self, rows: Array) -> "Trial":
        return replace(self, arm=self.arm[rows], cost=self.cost.take(rows), effect=self.effect.take(rows))

    @cached_property
    def _stacks(self) -> dict[tuple["Trial", ...], "Trial"]:
        return {}

    def then(self, others: tuple["Trial", ...]) -> "Trial":
        """Return one trial of these patients and those of others with the same model. It is built only once."""
        if others not in self._stacks:
            self._stacks[others] = replace(
                self,
                arm=np.concatenate([each.arm for each in (self, *others)]),
                cost=self.cost.then([each.cost for each in others]),
                effect=self.effect.then([each.effect for each in others]),
            )
        return self._stacks[others]

    @cached_property
    def layout(self) -> tuple[tuple[Parameter, ...], list[Places]]:
        parameters: list[Parameter] = []
        everyone, varying = np.ones(len(self.arms), bool), np.isnan(self.fixed_cost)

        def add(names: list[str], scale: bool = False) -> Array:
            parameters.extend(Parameter.scale(name) if scale else Parameter(name) for name in names)
            return np.arange(len(parameters) - len(names), len(parameters))

        def per_arm(name: str, arms: Array, scale: bool = False) -> list[Array]:
            return [add([f"{name}[{arm}]"] if has else [], scale) for arm, has in zip(self.arms, arms, strict=True)]

        def shared(names: list[str], arms: Array) -> list[Array]:
            places = add(names if arms.any() else [])
            return [places if has else places[:0] for has in arms]

        def coefficients(name: str, outcome: Outcome, arms: Array) -> list[Array]:
            intercepts, rest = per_arm(name, arms), shared([f"{name}.{each}" for each in outcome.covariates], arms)
            return [np.r_[pair] for pair in zip(intercepts, rest, strict=True)]

        log_mean = "log_mean_positive_cost" if self.two_part.any() else "log_mean_cost"
        blocks = (
            coefficients("cost" if self.cost_family.is_normal else log_mean, self.cost, varying),
            per_arm(f"cost_{self.cost_family.density.parameter_name}", varying, scale=True),
            coefficients("logit_effect" if self.binary else "effect", self.effect, everyone),
            shared(["slope"], varying) if self.common_slope else per_arm("slope", varying),
            per_arm("effect_sigma", everyone & (not self.binary), scale=True),
            coefficients("logit_any_cost", self.cost, self.two_part),
        )
        for arm, own in zip(self.arms, blocks[3], strict=True):
            if self.binary and len(own):
                parameters[own[0]] = self._logistic_slope(parameters[own[0]].name, arm)
        return tuple(parameters), [Places(*own) for own in zip(*blocks, strict=True)]

    def _logistic_slope(self, name: str, arm: str) -> Parameter:
        bound = _STEEPEST / max(float(np.nanstd(self.cost.values)), TINY)
        where, instead = ("the arms", "") if self.common_slope else (f"arm {arm!r}", "common_slope=True or ")
        refusal = (
            f"In {where}, cost and covariates tell exactly who has the effect (separation), so its slope is infinite. "
            f"Use {instead}effect_family='normal', which compares the plain proportions."
        )
        return Parameter(name, -bound, bound, refusal=refusal)

    def density(self, arm: int, cost: float, has_effect: bool) -> Density:
        """Return the density of an arm's patients whose cost is like this one: missing, 0, or neither."""
        if not np.isnan(self.fixed_cost[arm]):
            return self.effect_family
        density: Density = self.cost_family.density
        if has_effect:
            density = (EffectAlone if np.isnan(cost) else CostAndEffect)(self.cost_family, self.effect_family)
        if not self.two_part[arm]:
            return density
        return TwoPart(density if cost != 0 else None, self.effect_family if has_effect else None, not cost > 0)

    def part(self, arm: int, density: Density, data: Columns, designs: Sequence[Array], weights: Array | None) -> Part:
        """Return some rows of one arm, with no terms assigned. With only one design, they have only a cost."""
        parameters, places = self.layout[0], self.layout[1][arm]
        blocks: list[tuple[Array, Array | None]] = [(places.cost, designs[0]), (places.cost_scale, None)]
        if len(designs) > 1:
            blocks += [(places.effect, designs[1]), (places.slope, None), (places.effect_scale, None)]
        blocks = [each for each in (*blocks, (places.any_cost, designs[0])) if len(each[0])]
        ends = np.cumsum([len(block) for block, _ in blocks])
        predictors = [
            Predictor(slice(end - len(block), end), design) for (block, design), end in zip(blocks, ends, strict=True)
        ]
        own = np.concatenate([block for block, _ in blocks])
        model = Regression(
            density, data, predictors, tuple(parameters[each] for each in own), np.ones(len(own)), weights
        )
        return Part(arm, model, own, np.empty(0, int))
