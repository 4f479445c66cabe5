"""Studies of one or two arms that reported summaries of a continuous outcome."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from unitlik.models.studies.alone import own_peaks
from unitlik.models.studies.base import Studies
from unitlik.models.summaries.arm import Arm, Moments, SelectedArm, moments_jet
from unitlik.models.summaries.families import NORMAL, SummaryFamily
from unitlik.models.summaries.reports import Report
from unitlik.models.summaries.tiles import ArmTiles
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.batched_newton import maximise
from unitlik.numerics.dual import Dual
from unitlik.numerics.jet import Jet
from unitlik.numerics.tolerances import HUGE

_FEWEST = 3
"""The least size of a sample that stands in for a study."""
_ROUGH_MAXIMUM = 1e-4
"""The Newton decrement for an arm's own maximum, which serves only a goodness-of-fit test."""


class StudiesAlone(NamedTuple):
    """What each study says by itself. The last two are (studies, arms)."""

    peaks: Array
    variances: Array
    """Those of the arms' centres."""
    sizes: Array
    """The size of the normal sample that would say as much about the arm's spread."""


class Arms:
    """All the arms, with a study's side by side and its control first. Subsets of the studies share one.

    With `separate`, a study's two arms have a spread each, unless one of them reports nothing about its own.
    """

    @quiet
    def __init__(self, arms: list[Arm], per_study: int, separate: bool) -> None:
        self.arms, self.per_study, self.separate = arms, per_study, separate
        self.n = np.array([arm.n for arm in arms], float)
        self.positive = np.array([arm.family.positive for arm in arms])
        self.has_spread = np.array([arm.family.has_spread for arm in arms])
        self.m, spreads = np.array([arm.guess for arm in arms]).T
        weights = np.where(np.isnan(spreads), 0, self.n).reshape(-1, per_study)
        shared = (np.nan_to_num(spreads).reshape(weights.shape) * weights).sum(axis=1) / weights.sum(axis=1)
        reports_spread = (self.has_spread & ~np.isnan(spreads)).reshape(weights.shape)
        self.own_spread = (reports_spread.all(axis=1) & separate & (per_study == 2)).repeat(per_study)
        self.s = np.where(self.own_spread, spreads, shared.repeat(per_study))
        self.unit = np.array([arm.family.unit(s) for arm, s in zip(arms, self.s, strict=True)])
        self._closed = np.array([isinstance(arm, Moments) for arm in arms])
        self._moments = np.array([arm.row if isinstance(arm, Moments) else (0,) * 5 for arm in arms]).T
        self._tiles = ArmTiles(arms, np.array([self.m, self.s, self.unit]))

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
            no_spread = ~self.has_spread[arm]
            jet.value[no_spread] -= s[no_spread] ** 2 / 2
            jet.gradient[1, no_spread] -= s[no_spread]
            jet.hessian[1, 1, no_spread] -= 1
        return jet

    @cached_property
    def s_per_log_spread(self) -> Array:
        """How far each arm's s moves for each unit in the log of its spread: 1, unless s is a shape."""
        rate = np.log([arm.family.unit(s + 0.1) for arm, s in zip(self.arms, self.s, strict=True)] / self.unit) / 0.1
        return np.where(np.abs(rate) > 0.1, 1 / rate, 0)

    @cached_property
    def _families(self) -> tuple[list[SummaryFamily], Array]:
        codes: dict[SummaryFamily, int] = {}
        of_arm = np.array([codes.setdefault(arm.family, len(codes)) for arm in self.arms])
        return list(codes), of_arm

    def mean_excess(self, s: Array, arm: Array) -> Array:
        """Return `Family.mean_excess` at flat arrays of points."""
        (families, codes), excess = self._families, np.empty((3, len(s)))
        for code, family in enumerate(families):
            chosen = codes[arm] == code
            excess[:, chosen] = family.mean_excess(s[chosen])
        return excess

    @quiet
    def own_best(self, arm: Array) -> Array:
        """Return the (m, s) at which each of these arms alone is most likely."""
        start, max_step = np.array([self.m, self.s])[:, arm], np.array([self.unit[arm], np.full(len(arm), 0.5)])
        return maximise(lambda at, which: self.jet(at[0], at[1], arm[which]), start, max_step, _ROUGH_MAXIMUM)[0]


@dataclass(frozen=True, eq=False)
class Summaries(Studies):
    """An arm's centre is its mean or median or, `on_log_scale`, the log of that.

    With one arm the centre is the effect, and the study's own parameter is s. With two, the study's own are the
    control arm's centre and s, and the treated arm's centre is the control's plus the effect. If any study's arms
    have a spread each, the last own parameter is the treated arm's s less the control's, held at 0 in the others.
    """

    arms: Arms
    reports: list[Report]
    first_arm: Array
    on_log_scale: bool
    of_means: bool
    """Whether arms with a spread each are compared by their means, and not by their medians."""

    concave = False

    @cached_property
    def n_own(self) -> int:  # type: ignore[override]
        return self.arms.per_study + bool(self.arms.own_spread.any())

    @cached_property
    def _converted(self) -> Array:
        """Whether each arm's m is on another scale than its centre."""
        return self.arms.positive != self.on_log_scale

    @cached_property
    def _by_mean(self) -> Array:
        """Whether each arm's centre is a mean that differs from its m by an amount that matters to the effect."""
        arms = self.arms
        may_differ = np.array([arm.family is not NORMAL for arm in arms.arms])
        return (self._converted & arms.positive) | (arms.own_spread & may_differ & self.of_means)

    @cached_property
    @quiet
    def _rough_arms(self) -> tuple[Array, Array, Array, Array]:
        """Return, (arms of a study, studies), each one's index, size, centre, and sd on the centre's scale."""
        arms, arm = self.arms, self.first_arm + np.arange(self.arms.per_study)[:, None]
        m, unit, converted = arms.m[arm] + self._excess(arms.s[arm], arm)[0], arms.unit[arm], self._converted[arm]
        if self.on_log_scale:
            centre, deviation = np.log(np.maximum(m, 0.1 * unit)), unit / np.maximum(m, 0.1 * unit)
        else:
            centre = np.exp(m)
            deviation = centre * unit
        return arm, arms.n[arm], np.where(converted, centre, m), np.where(converted, deviation, unit)

    @quiet
    def rough(self) -> tuple[Array, Array]:
        _, n, centre, deviation = self._rough_arms
        return centre[1] - centre[0] if len(centre) == 2 else centre[0], np.sqrt((deviation**2 / n).sum(axis=0))

    def own_start(self, effect: Array, study: Array) -> tuple[Array, Array]:
        return self._start(effect, study, widened=1)

    def second_start(self, effect: Array, study: Array) -> tuple[Array, Array] | None:
        return self._start(effect, study, widened=0) if self.n_own == 3 else None

    def _start(self, effect: Array, study: Array, widened: int) -> tuple[Array, Array]:
        """A study fits a distant effect by a wider spread. With two spreads, only the `widened` arm's widens."""
        arm, n, centre, deviation = (each[:, study] for each in self._rough_arms)
        estimate, error = (each[study] for each in self.guess)
        gap, apart, converted = estimate - effect, self.arms.own_spread[arm[0]], self._converted[arm[0]]
        precision = n / deviation**2
        share = np.where(apart & self.may_be_bimodal(effect, study), 1 - widened, precision[-1] / precision.sum(axis=0))
        residuals = np.array([share, 1 - share])[: len(arm)] * gap / deviation
        widening = np.log1p(np.where(apart, residuals**2, (gap / error) ** 2 / n.sum(axis=0))) / 2
        # Where s moves the mean as well, a wide spread is a poor start.
        moves_mean = converted | self._by_mean[arm[0]]
        s = (
            self.arms.s[arm]
            + np.where(moves_mean, np.minimum(widening, 0.5), widening) * self.arms.s_per_log_spread[arm]
        )
        half = np.full(len(study), 0.5)
        if self.n_own == 1:
            return s, half[None]
        control = centre[0] + gap * share
        if not self.on_log_scale:
            least = 0.2 * centre.min(axis=0) + np.maximum(-effect, 0)
            control = np.where(converted, np.maximum(control, least), control)
        max_step = deviation * np.exp(widening * ~converted)
        own = np.array([control, s[0], (s[1] - s[0]) * apart])
        return own[: self.n_own], np.array([np.where(apart, max_step.min(axis=0), max_step[0]), half, half])[
            : self.n_own
        ]

    @cached_property
    def sizes(self) -> Array:
        n = self._rough_arms[1]
        return np.where(self.arms.own_spread[self.first_arm], n.min(axis=0), n.sum(axis=0))

    @cached_property
    def _unimodal_within(self) -> Array:
        """Return the distance from each study's estimate within which its own parameters have one mode."""
        _, n, _, deviation = self._rough_arms
        together = self.guess[1] * np.sqrt(n.sum(axis=0))
        return np.where(self.arms.own_spread[self.first_arm], 1.5 * deviation.min(axis=0), together)

    def may_be_bimodal(self, mean: Array, study: Array) -> Array:
        return np.abs(mean - self.guess[0][study]) > self._unimodal_within[study]

    def _excess(self, s: Array, arm: Array) -> Array:
        excess, wanted = np.zeros((3, *s.shape)), self._by_mean[arm]
        excess[:, wanted] = self.arms.mean_excess(s[wanted], arm[wanted])
        return excess

    def location(self, centre: Array, s: Array, arm: Array) -> Dual:
        """Return m as a function of (centre, s)."""
        parts = [np.exp(centre)] * 3 if self.on_log_scale else [np.log(centre), 1 / centre, -1 / centre**2]
        zero, excess = np.zeros(centre.shape), self._excess(s, arm)
        m, first, second = np.where(self._converted[arm], parts, [centre, zero + 1, zero])
        return Dual(m - excess[0], {0: first, 1: -excess[1]}, {(0, 0): second, (1, 1): -excess[2]}, 2)

    def arm_jet(self, centre: Array, s: Array, arm: Array) -> Jet:
        """Return the jets in (centre, s), at flat arrays of points."""
        if self._centre_is_m:
            return self.arms.jet(centre, s, arm)
        m = self.location(centre, s, arm)
        return self.arms.jet(m.value, s, arm).of(m, Dual.variables([centre, s], 2)[1])

    @cached_property
    def _centre_is_m(self) -> bool:
        return not (self._converted | self._by_mean).any()

    def jet(self, effect: Array, own: Array, study: Array) -> Jet:
        arm = self.first_arm[study]
        if self.n_own == 1:
            return self.arm_jet(*map(np.ravel, np.broadcast_arrays(effect, own[0], arm))).shaped(effect.shape)
        centre, s, apart = own[0], own[1], self.arms.own_spread[arm]
        last = np.broadcast_arrays(effect + centre, s + own[2] * apart if self.n_own == 3 else s, arm + 1)
        pairs = zip(last, (centre, s, arm), strict=True)
        both = self.arm_jet(*(np.concatenate([one.ravel(), other.ravel()]) for one, other in pairs))
        treated = both.at(slice(effect.size)).shaped(effect.shape)
        control = both.at(slice(effect.size, None)).shaped(s.shape)
        # The treated arm's centre moves with both the effect and the control arm's centre, and its s likewise.
        moves = np.array([0, 0, 1, 1])[: 1 + self.n_own]
        value, gradient = treated.value + control.value, treated.gradient[moves]
        hessian = treated.hessian[moves[:, None], moves]
        gradient[1:3] += control.gradient
        hessian[1:3, 1:3] += control.hessian
        if self.n_own == 3 and not apart.all():
            gradient[3] *= apart
            hessian[3] *= apart
            hessian[:, 3] *= apart
            hessian[3, 3] -= ~apart
        return Jet(value, gradient, hessian)

    def arm_centres(self, effect: Array, own: Array) -> tuple[Array, Array, Array]:
        """Return the index, the centre and the s of every arm, in order, at one effect for each study."""
        arm = self._rough_arms[0]
        if self.n_own == 1:
            return arm[0], effect, own[0]
        centre, s = np.array([own[0], own[0] + effect]), np.array([own[1], own[1:].sum(axis=0)])
        return arm.T.ravel(), centre.T.ravel(), s.T.ravel()

    @quiet
    def arm_parameters(self, effect: Array, own: Array) -> tuple[Array, Array, Array]:
        """Return the same with each arm's m in place of its centre."""
        arm, centre, s = self.arm_centres(effect, own)
        return arm, self.location(centre, s, arm).value, s

    @cached_property
    @quiet
    def alone(self) -> StudiesAlone:
        peaks, arms = own_peaks(self), self.arms
        arm, centre, s = self.arm_centres(peaks, self.common(peaks, np.arange(len(self)))[1])
        m, apart = self.location(centre, s, arm).value, arms.own_spread[arm]
        (curvature, cross), (_, spread_curvature) = self.arm_jet(centre, s, arm).hessian
        variances = -1 / np.where(apart, curvature - cross**2 / spread_curvature, curvature)
        widening = np.array([arms.arms[each].family.widening(*at) for each, *at in zip(arm, m, s, strict=True)])
        sizes = np.where(arms.has_spread[arm], -arms.jet(m, s, arm).hessian[1, 1] / (2 * widening**2), np.inf)
        # An arm whose peak is at infinity has no curvature, and next to no weight.
        variances = np.where((variances > 0) & (variances < HUGE), variances, HUGE)
        return StudiesAlone(peaks, *(each.reshape(len(self), -1) for each in (variances, sizes)))

    def random(self, mean: Array, tau: Array, study: Array, held: Array | None = None) -> tuple[Jet, Array]:
        """Allow for the control arm's centre having been maximised, as Cox and Reid (1987) do.

        Otherwise a study's term has -log(v₁ + τ²) / 2, with the treated arm's variance v₁ where that of the
        difference belongs, and τ is far too small however many studies there are.
        """
        jet, own = super().random(mean, tau, study, held)
        if self.arms.per_study == 2:
            control, treated = self.alone.variances[study].T
            for sign, variance in ((1, treated), (-1, treated + control)):
                jet.value[:] += sign * np.log1p(tau**2 / variance) / 2
                jet.gradient[1] += sign * tau / (variance + tau**2)
                jet.hessian[1, 1] += sign * (variance - tau**2) / (variance + tau**2) ** 2
        return jet, own

    @quiet
    def stand_in(self) -> Studies:
        """A new arm needs new tiles, so a study becomes the normal sample that is as sure of its effect and spread."""
        arms = self.arms.arms
        if all(isinstance(arm, Moments) for arm in arms) or any(isinstance(arm, SelectedArm) for arm in arms):
            return self
        peaks, variances, sizes = self.alone
        sizes = np.where(sizes > 0, np.minimum(sizes, self._rough_arms[1].T), _FEWEST)
        # Welch and Satterthwaite's rule, where the arms have a spread each.
        welch = variances.sum(axis=1) ** 2 / (variances**2 / sizes).sum(axis=1)
        sizes = np.maximum(np.rint(np.where(self.arms.own_spread[self.first_arm], welch, sizes.sum(axis=1))), _FEWEST)
        errors = np.sqrt(variances.sum(axis=1))
        normal = replace(self.reports[0], family=NORMAL, statistics={}, rounding=0.0, force_monte_carlo=False)
        reports = [
            replace(normal, n=int(n), values={"mean": peak, "sd": error * n / np.sqrt(n - 1)})
            for n, peak, error in zip(sizes, peaks, errors, strict=True)
        ]
        return Summaries(Arms([each.arm() for each in reports], 1, False), reports, np.arange(len(self)), False, False)

    def draw(self, effect: Array, own: Array, rng: np.random.Generator) -> Self:
        if any(isinstance(arm, SelectedArm) for arm in self.arms.arms):
            raise ValueError("Selective reporting does not say what else might have been reported. Pass simulate=.")
        arm, m, s = self.arm_parameters(effect, own)
        if np.isnan(m).any():
            raise ValueError("A random effect gave a lognormal arm a negative mean. Fit with scale='log'.")
        drawn, reports = list[Arm](), list[Report]()
        for place, at in zip(arm.tolist(), zip(m.tolist(), s.tolist(), strict=True), strict=True):
            old, report = self.arms.arms[place], self.reports[place]
            reports.append(report if isinstance(old, Moments) else report.drawn(*at, rng))
            drawn.append(old.drawn(*at, rng) if isinstance(old, Moments) else reports[-1].arm())
        arms = Arms(drawn, self.arms.per_study, self.arms.separate)
        return replace(self, arms=arms, reports=reports, first_arm=arms.per_study * np.arange(len(self)))
