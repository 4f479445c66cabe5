"""Two-by-two tables, for the log risk ratio and the risk difference.

Both risks must stay between 0 and 1, so the range of the control risk depends on the effect. It is therefore
maximised at each effect, before a random effect is averaged over. That maximum solves a quadratic for
the ratio and a cubic for the difference (Miettinen and Nurminen 1985).
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from unitlik.models.studies.tables import Ends, Tables
from unitlik.numerics.arrays import Array
from unitlik.numerics.jet import Jet
from unitlik.numerics.tolerances import TINY

_ON_CORNER = 3e-6
"""As a share of the smallest standard error: an effect this near to 0 is at 0."""
_OFF_CORNER = 1e-14
"""An effect just far enough from 0 to have a one-sided slope."""
_AT_BOUND = 1e-14
"""A risk this near to 0 or 1, on either side, is there but for rounding."""
_CORNER_ERROR = 1e-6
"""The most that rounding a corner takes from a study's log-likelihood."""


def _over(count: Array, chance: Array) -> Array:
    """Return a count over its chance, which is 0 for no count even at no chance."""
    return count / (chance + (count == 0))


def _binomial(events: Array, total: Array, risk: Array) -> Array:
    return events * np.log(risk + (events == 0)) + (total - events) * np.log1p(-risk * (events < total))


def _by_arm(effect: Array, higher: list[Array], lower: list[Array]) -> Array:
    """Put the treated arm's entries first, given those of the arms with the higher and the lower risk."""
    return np.where(effect > 0, [*higher, *lower], [*lower, *higher])


def _ends_by_risk(effect: Array, treated: Ends, control: Ends) -> list[Array]:
    """Return the ends for the arm with the higher risk, and then those for the other."""
    return [np.where(effect > 0, *pair) for pair in zip((*treated, *control), (*control, *treated), strict=True)]


@dataclass(frozen=True, eq=False)
class Risks(Tables):
    """Two binomials whose risks differ by the effect on the scale of a link."""

    held_risk: Array | None = None
    round_corners: bool = False

    profiles_in_jet = True

    @abstractmethod
    def control_risk(self, effect: Array, study: Array) -> Array:
        """Return the most likely control risk."""

    @abstractmethod
    def treated_risk(self, control: Array, effect: Array) -> Array:
        """Return the treated risk, which may be out of range."""

    @abstractmethod
    def _arm(self, events: Array, total: Array, risk: Array) -> tuple[Array, Array, Array]:
        """Return the slope and curvature on the link's scale, and whether the risk is at an end of its range."""

    @abstractmethod
    def _has_corner(self) -> Array:
        """Return whether each study's curve has a corner at no effect, where both risks meet an end."""

    @cached_property
    def has_corner(self) -> bool:
        return bool(self._has_corner().any())

    def with_round_corners(self) -> Self:
        return replace(self, round_corners=True)

    def _at_no_effect(self, effect: Array) -> Array:
        # Newton steps never land exactly on a corner, so a point this close counts as on it.
        return np.abs(effect) < _ON_CORNER * self.guess[1].min()

    def on_corner(self, effect: Array, study: Array) -> Array:
        return self._at_no_effect(effect) & self._has_corner()[study]

    def jet(self, effect: Array, own: Array, study: Array) -> Jet:
        if not self.has_corner or effect.ndim > 1:
            return self._with_corners(effect, study)
        if self.round_corners:
            return self._rounded(effect, study)
        on_corner = self._at_no_effect(effect)
        jet = self._with_corners(np.where(on_corner, 0, effect), study)
        jet.gradient[0] = np.where(on_corner, self._corner_slopes[study], jet.gradient[0])
        return jet

    def _rounded(self, effect: Array, study: Array) -> Jet:
        """Bridge each corner by the parabola that meets both its slopes."""
        effect = np.where(np.abs(effect) < _OFF_CORNER, _OFF_CORNER, effect)  # on the corner itself neither slope holds
        jet, jump = self._with_corners(effect, study), (self.n_treated + self.n_control)[study]
        half_width = 4 * _CORNER_ERROR / jump
        inside = self._has_corner()[study] & (np.abs(effect) < half_width)
        gap = np.where(inside, half_width - np.abs(effect), 0)
        curvature = jump / (2 * half_width)
        jet.gradient[0] += np.where(effect > 0, 1, -1) * curvature * gap
        jet.hessian[0, 0] -= curvature * inside
        return jet._replace(value=jet.value - curvature * gap**2 / 2)

    @cached_property
    def slopes_at_corner(self) -> Array:
        everyone = np.arange(len(self))
        left, right = (
            self._with_corners(np.full(len(self), side), everyone).gradient[0]
            for side in (-10 * _OFF_CORNER, 10 * _OFF_CORNER)
        )
        return np.where(self.uninformative, 0, [left, right])

    @cached_property
    def _corner_slopes(self) -> Array:
        """Return the subgradients at no effect that bring the pooled slope as near to 0 as can be."""
        left, right = self.slopes_at_corner
        return left + (right - left) * np.clip(left.sum() / (left - right).sum(), 0, 1)

    def _with_corners(self, effect: Array, study: Array) -> Jet:
        treated, n_treated, control, n_control = self.cells(study)
        base = self.control_risk(effect, study) if self.held_risk is None else self.held_risk[study] + 0 * effect
        risk = self.treated_risk(base, effect)
        valid = (np.abs(risk - 0.5) < 0.5 + _AT_BOUND) & (np.abs(base - 0.5) <= 0.5)
        risk = np.clip(risk, 0, 1)
        value = _binomial(treated, n_treated, risk) + _binomial(control, n_control, base)
        slope, curvature, at_bound = self._arm(treated, n_treated, risk)
        if self.held_risk is None:
            base_slope, base_curvature, base_at_bound = self._arm(control, n_control, base)
            both = curvature + base_curvature
            # At the maximum the two arms' slopes cancel, and the flatter arm's is the more accurate.
            slope = np.where(at_bound | (~base_at_bound & (base_curvature > curvature)), -base_slope, slope)
            inside = np.where(both < 0, curvature * base_curvature / both, 0)
            curvature = np.where(at_bound, base_curvature, np.where(base_at_bound, curvature, inside))
        return Jet.scalar(np.where(valid, value, -np.inf), slope, curvature)

    def holding(self, effect: Array) -> Self:
        return replace(self, held_risk=self.control_risk(effect, np.arange(len(self))))

    def draw(self, effect: Array, own: Array, rng: np.random.Generator) -> Self:
        effect = np.clip(effect, *self.effect_range)
        control = self.control_risk(effect, np.arange(len(self)))
        return self.with_risks(self.treated_risk(control, effect), control, rng)

    @abstractmethod
    def _errors(self, risks: Array, variances: Array) -> Array:
        """Return the standard errors of the effect, given the arms' risks and their variances, (2, m)."""

    def _rough_at(self, events: Array) -> tuple[Array, Array]:
        totals = np.array([self.n_treated, self.n_control])
        risks = (events + 0.5) / (totals + 1)
        return np.subtract(*self.link(risks)), self._errors(risks, risks * (1 - risks) / totals)

    def rough(self) -> tuple[Array, Array]:
        return self._rough_at(np.array([self.treated, self.control]))

    def errors_at(self, effect: Array) -> Array:
        control = self.control_risk(effect, np.arange(len(self)))
        return self._rough_at(
            np.array([self.treated_risk(control, effect) * self.n_treated, control * self.n_control])
        )[1]


@dataclass(frozen=True, eq=False)
class RiskRatios(Risks):
    """The effect is the log of the treated risk over the control risk."""

    @cached_property
    def uninformative(self) -> Array:
        return self.events == 0

    def _errors(self, risks: Array, variances: Array) -> Array:
        return np.sqrt((variances / risks**2).sum(axis=0))

    def known_peaks(self) -> Array:
        return np.log(self.treated / self.n_treated) - np.log(self.control / self.n_control)

    @cached_property
    def breaks(self) -> Array:
        """Where an arm in which everyone had the event reaches a risk of 1."""
        treated, n_treated, control, n_control = self.cells(slice(None))
        places = np.log(np.c_[n_treated + control, n_control + treated] / (n_treated + n_control)[:, None]) * [-1, 1]
        return np.where(np.c_[treated == n_treated, control == n_control], places, np.nan)

    def _has_corner(self) -> Array:
        return self.events == self.n_treated + self.n_control

    def treated_risk(self, control: Array, effect: Array) -> Array:
        return control * np.exp(np.clip(effect, -300, 300))

    def link(self, risk: Array) -> Array:
        return np.log(risk)

    def log_risks(self, x: Array, effect: Array) -> tuple[Array, Array]:
        high, not_high, size = special.log_expit(x), special.log_expit(-x), np.abs(effect)
        not_low = np.logaddexp(not_high, high + np.log(-np.expm1(-size)))
        return _by_arm(effect, [high, not_high], [high - size, not_low]), 2 * high + not_high - size

    def nuisance_range(self, effect: Array, treated: Ends, control: Ends) -> tuple[Array, Array]:
        (a, b, c, d), ratio = _ends_by_risk(effect, treated, control), self.treated_risk(np.ones(1), np.abs(effect))
        return special.logit(np.maximum(a, c * ratio)), special.logit(np.minimum(b, d * ratio))

    def control_risk(self, effect: Array, study: Array) -> Array:
        treated, n_treated, control, n_control = self.cells(study)
        ratio, events = self.treated_risk(np.ones(1), effect), treated + control
        first, second = ratio * (n_treated + control), n_control + treated
        # The smaller root of a quadratic, with its discriminant as a sum of positive parts.
        spread = np.sqrt((first - second) ** 2 + 4 * ratio * (n_treated - treated) * (n_control - control))
        return np.minimum(2 * events / (first + second + spread), 1)

    def _arm(self, events: Array, total: Array, risk: Array) -> tuple[Array, Array, Array]:
        failures = total - events
        at_bound = (failures == 0) & (risk > 1 - _AT_BOUND)
        return events - risk * _over(failures, 1 - risk), -risk * _over(failures, (1 - risk) ** 2), at_bound


@dataclass(frozen=True, eq=False)
class RiskDifferences(Risks):
    """The effect is the treated risk minus the control risk."""

    effect_range = (-1.0, 1.0)

    @cached_property
    def uninformative(self) -> Array:
        return np.zeros(len(self), bool)

    def _errors(self, risks: Array, variances: Array) -> Array:
        return np.sqrt(variances.sum(axis=0))

    def known_peaks(self) -> Array:
        return self.treated / self.n_treated - self.control / self.n_control

    @cached_property
    def breaks(self) -> Array:
        """Where an arm with one outcome for everyone reaches a risk of 0 or 1, and the ends of the range."""
        treated, n_treated, control, n_control = self.cells(slice(None))
        counts, total = np.c_[treated, control, n_treated - treated, n_control - control], n_treated + n_control
        sizes, others = np.c_[n_treated, n_control, n_treated, n_control], counts[:, [1, 0, 3, 2]]
        places = 2 * others / (total[:, None] + np.sqrt(total[:, None] ** 2 - 4 * sizes * others)) * [-1, 1, 1, -1]
        return np.c_[np.where(counts == 0, places, np.nan), np.tile(self.effect_range, (len(self), 1))]

    def _has_corner(self) -> Array:
        return self.possible[0] == self.possible[1]

    def treated_risk(self, control: Array, effect: Array) -> Array:
        return control + effect

    def link(self, risk: Array) -> Array:
        return risk

    def log_risks(self, x: Array, effect: Array) -> tuple[Array, Array]:
        room, size = np.log1p(-np.abs(effect)), np.log(np.abs(effect))
        low, not_high = room + special.log_expit(x), room + special.log_expit(-x)
        logs = _by_arm(effect, [np.logaddexp(low, size), not_high], [low, np.logaddexp(not_high, size)])
        return logs, low + not_high - room

    def nuisance_range(self, effect: Array, treated: Ends, control: Ends) -> tuple[Array, Array]:
        (a, b, c, d), size = _ends_by_risk(effect, treated, control), np.abs(effect)
        return special.logit(np.maximum(a - size, c) / (1 - size)), special.logit(np.minimum(b - size, d) / (1 - size))

    def control_risk(self, effect: Array, study: Array) -> Array:
        treated, n_treated, control, n_control = self.cells(study)
        lowest, highest = np.maximum(-effect, 0), np.minimum(1 - effect, 1)

        # The score is a cubic whose middle root is wanted. A Newton step restores the digits that rare events lose.
        total, events = n_treated + n_control, treated + control
        b = (effect * (n_treated + 2 * n_control) - total - events) / (3 * total)
        c = (events + effect * (effect * n_control - total - 2 * control)) / total
        radius = np.sqrt(np.maximum(b**2 - c / 3, TINY))
        cosine = (b * (b**2 - c / 2) + control * effect * (1 - effect) / (2 * total)) / radius / radius**2
        risk = (2 * radius * np.cos((np.pi + np.arccos(cosine.clip(-1, 1))) / 3) - b).clip(lowest, highest)
        one, other = self._arm(treated, n_treated, risk + effect), self._arm(control, n_control, risk)
        step = (one[0] + other[0]) / (one[1] + other[1])
        risk = (risk - np.where(np.isnan(step), 0, step)).clip(lowest, highest)
        beyond = [side * (effect - self.breaks[study, place]) >= 0 for place, side in enumerate((-1, 1, 1, -1))]
        return np.where(beyond[0] | beyond[1], lowest, np.where(beyond[2] | beyond[3], highest, risk))

    def _arm(self, events: Array, total: Array, risk: Array) -> tuple[Array, Array, Array]:
        failures, risk = total - events, risk.clip(0, 1)
        at_bound = ((events == 0) & (risk == 0)) | ((failures == 0) & (risk > 1 - _AT_BOUND / 10))
        chance, other = risk + (events == 0), 1 - risk + (failures == 0)
        up, down = events / chance, failures / other
        return up - down, -up / chance - down / other, at_bound
