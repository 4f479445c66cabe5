"""Studies of one or two arms that reported summaries of a continuous outcome."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from unitlik.arrays import Array, quiet
from unitlik.likelihood.studies.base import Studies
from unitlik.likelihood.studies.newton import Jet, maximise
from unitlik.likelihood.summaries.arm import Arm, Moments, SelectedArm, moments_jet
from unitlik.likelihood.summaries.reports import Report
from unitlik.likelihood.summaries.tiles import Tiles


class Arms:
    """All the arms, with a study's side by side and its control first. Subsets of the studies share one."""

    @quiet
    def __init__(self, arms: list[Arm], per_study: int) -> None:
        self.arms, self.per_study = arms, per_study
        self.n = np.array([arm.n for arm in arms], float)
        self.positive = np.array([arm.family.positive for arm in arms])
        self.has_spread = np.array([arm.family.has_spread for arm in arms])
        self.m, spreads = np.array([arm.guess for arm in arms]).T
        weights = np.where(np.isnan(spreads), 0, self.n).reshape(-1, per_study)
        shared = (np.nan_to_num(spreads).reshape(weights.shape) * weights).sum(axis=1) / weights.sum(axis=1)
        self.s = shared.repeat(per_study)
        self.unit = np.array([arm.family.unit(s) for arm, s in zip(arms, self.s, strict=True)])
        self._closed = np.array([isinstance(arm, Moments) for arm in arms])
        self._moments = np.array([arm.row if isinstance(arm, Moments) else (0,) * 5 for arm in arms]).T
        self._tiles = Tiles(arms, np.array([self.m, self.s, self.unit]))

    def jet(self, m: Array, s: Array, arm: Array) -> Jet:
        """Return the jets in (m, s), at flat arrays of points."""
        closed = self._closed[arm]
        if closed.all():
            return moments_jet(m, s, self._moments[:, arm])
        if closed.any():
            jet = moments_jet(m, s, self._moments[:, arm])
            jet.put(~closed, self._tiles.jet(m[~closed], s[~closed], arm[~closed]))
        else:
            jet = self._tiles.jet(m, s, arm)
        if not self.has_spread.all():
            # Where s means nothing, this holds it at 0.
            idle = ~self.has_spread[arm]
            jet.value[idle] -= s[idle] ** 2 / 2
            jet.gradient[1, idle] -= s[idle]
            jet.hessian[1, 1, idle] -= 1
        return jet

    @quiet
    def own_best(self, arm: Array) -> Array:
        """Return the (m, s) at which each of these arms alone is most likely."""
        start, reach = np.array([self.m, self.s])[:, arm], np.array([self.unit[arm], np.full(len(arm), 0.5)])
        return maximise(lambda at, which: self.jet(at[0], at[1], arm[which]), start, reach, 1e-4)[0]


@dataclass(frozen=True, eq=False)
class Summaries(Studies):
    """An arm's centre is its mean or, `on_log_scale`, the log of its median.

    With one arm the centre is the effect. With two, the control arm's is the study's own and the treated
    arm's is that plus the effect. The last own parameter is s, which a study's arms share.
    """

    arms: Arms
    reports: list[Report]
    first_arm: Array
    on_log_scale: bool

    concave = False

    @property
    def n_own(self) -> int:  # type: ignore[override]
        return self.arms.per_study

    @cached_property
    def _rough_arms(self) -> tuple[Array, Array, Array, Array]:
        """Return, (arms of a study, studies), each one's index, size, centre, and sd on the centre's scale."""
        arms, arm = self.arms, self.first_arm + np.arange(self.n_own)[:, None]
        m, unit, converted = arms.m[arm], arms.unit[arm], arms.positive[arm] != self.on_log_scale
        if self.on_log_scale:
            centre, deviation = np.log(np.maximum(m, 0.1 * unit)), unit / np.maximum(m, 0.1 * unit)
        else:
            centre = np.exp(m + unit**2 / 2)
            deviation = centre * unit
        return arm, arms.n[arm], np.where(converted, centre, m), np.where(converted, deviation, unit)

    @quiet
    def rough(self) -> tuple[Array, Array]:
        _, n, centre, deviation = self._rough_arms
        return centre[1] - centre[0] if self.n_own == 2 else centre[0], np.sqrt((deviation**2 / n).sum(axis=0))

    def own_start(self, effect: Array, study: Array) -> tuple[Array, Array]:
        arm, n, centre, deviation = (each[:, study] for each in self._rough_arms)
        estimate, error = (each[study] for each in self.guess)
        # A study explains an effect far from its own estimate by a wider spread.
        widening = np.log1p(((effect - estimate) / error) ** 2 / self.sizes[study]) / 2
        converted = self.arms.positive[arm[0]] != self.on_log_scale
        s = self.arms.s[arm[0]] + np.where(converted, np.minimum(widening, 0.5), widening) * self._widens[study]
        if self.n_own == 1:
            return s[None], np.full((1, len(s)), 0.5)
        precision = n / deviation**2
        control = centre[0] + (estimate - effect) * precision[1] / precision.sum(axis=0)
        if not self.on_log_scale:
            least = 0.2 * centre.min(axis=0) + np.maximum(-effect, 0)
            control = np.where(converted, np.maximum(control, least), control)
        return np.array([control, s]), np.array([deviation[0] * np.exp(widening * ~converted), np.full(len(s), 0.5)])

    @cached_property
    def _widens(self) -> Array:
        """Return how far s moves for each unit in the log of a study's spread: 1, unless s is a shape."""
        arms = [self.arms.arms[each] for each in self.first_arm]
        wider = np.array([arm.family.unit(s + 0.1) for arm, s in zip(arms, self.arms.s[self.first_arm], strict=True)])
        rate = np.log(wider / self.arms.unit[self.first_arm]) / 0.1
        return np.where(np.abs(rate) > 0.1, 1 / rate, 0)

    @cached_property
    def sizes(self) -> Array:
        return self._rough_arms[1].sum(axis=0)

    def torn(self, mean: Array, study: Array) -> Array:
        estimate, error = (each[study] for each in self.guess)
        return (mean - estimate) ** 2 > error**2 * self.sizes[study]

    def location(self, centre: Array, s: Array, arm: Array) -> tuple[Array, Array, Array, Array]:
        """Return m, its two derivatives in the centre, and its derivative in s, which is half of the second."""
        converted = self.arms.positive[arm] != self.on_log_scale
        if self.on_log_scale:
            m = np.exp(centre)
            parts = [m, m, m, np.zeros(m.shape)]
        else:
            variance = np.exp(2 * s)
            parts = [np.log(centre) - variance / 2, 1 / centre, -1 / centre**2, -variance]
        zero = np.zeros(centre.shape)
        m, first, second, by_s = np.where(converted, parts, [centre, zero + 1, zero, zero])
        return m, first, second, by_s

    def _arm_jet(self, centre: Array, s: Array, arm: Array) -> Jet:
        if (self.arms.positive == self.on_log_scale).all():
            return self.arms.jet(centre, s, arm)
        m, first, second, by_s = self.location(centre, s, arm)
        value, (slope, spread_slope), ((bend, cross), (_, spread_bend)) = self.arms.jet(m, s, arm)
        mixed = first * (cross + bend * by_s)
        spread_bend = spread_bend + by_s * (2 * cross + bend * by_s + 2 * slope)
        hessian = np.array([[bend * first**2 + slope * second, mixed], [mixed, spread_bend]])
        return Jet(value, np.array([slope * first, spread_slope + slope * by_s]), hessian)

    def jet(self, effect: Array, own: Array, study: Array) -> Jet:
        arm, s = self.first_arm[study], own[-1]
        last = np.broadcast_arrays(effect + own[0] if self.n_own == 2 else effect, s, arm + self.n_own - 1)
        if self.n_own == 1:
            return self._arm_jet(*(each.ravel() for each in last)).shaped(effect.shape)
        pairs = zip(last, (own[0], s, arm), strict=True)
        both = self._arm_jet(*(np.concatenate([one.ravel(), other.ravel()]) for one, other in pairs))
        treated = both.at(slice(effect.size)).shaped(effect.shape)
        control = both.at(slice(effect.size, None)).shaped(s.shape)
        # The treated arm's centre moves with both the effect and the control arm's centre.
        spread_out = np.array([0, 0, 1])
        gradient, hessian = treated.gradient[spread_out], treated.hessian[spread_out[:, None], spread_out]
        gradient[1:] += control.gradient
        hessian[1:, 1:] += control.hessian
        return Jet(treated.value + control.value, gradient, hessian)

    def arm_parameters(self, effect: Array, own: Array) -> tuple[Array, Array, Array]:
        """Return the index, the m and the s of every arm, in order, at one effect for each study."""
        arm = self._rough_arms[0]
        centre = np.array([own[0], own[0] + effect]) if self.n_own == 2 else effect[None]
        s = np.broadcast_to(own[-1], arm.shape)
        return arm.T.ravel(), self.location(centre, s, arm)[0].T.ravel(), s.T.ravel()

    def draw(self, effect: Array, own: Array, rng: np.random.Generator) -> Self:
        if any(isinstance(arm, SelectedArm) for arm in self.arms.arms):
            raise ValueError("Selective reporting does not say what else might have been reported. Pass simulate=.")
        arm, m, s = self.arm_parameters(effect, own)
        if np.isnan(m).any():
            raise ValueError("A random effect gave a lognormal arm a negative mean. Fit with scale='log'.")
        reports = [self.reports[each].drawn(*at, rng) for each, *at in zip(arm, m, s, strict=True)]
        arms = Arms([report.arm() for report in reports], self.n_own)
        return replace(self, arms=arms, reports=reports, first_arm=self.n_own * np.arange(len(self)))
