"""Two-by-two tables, for the log odds ratio: conditional on the number of events, or with a control risk each."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from unitlik.models.regressions.families import binomial_jet, log_choose
from unitlik.models.stacked import alike
from unitlik.models.studies.base import Studies
from unitlik.models.studies.simple import rough_logit
from unitlik.numerics.arrays import Array, blocks
from unitlik.numerics.jet import Jet

# A large table's normalising sum is taken over 65 counts about the mode, 1 / 3.5 standard deviations apart.
# That gives 11 digits.
_WINDOWS, _SPACING = np.array([6, 20, 40, 64, 65]), 1 / 3.5
_LOG_FLOOR = -650  # exp is several times slower where it underflows
Ends = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Tables(Studies):
    """Events and totals in a treated and a control arm."""

    treated: Array
    n_treated: Array
    control: Array
    n_control: Array

    def cells(self, study: Array | slice) -> tuple[Array, Array, Array, Array]:
        return self.treated[study], self.n_treated[study], self.control[study], self.n_control[study]

    @cached_property
    def events(self) -> Array:
        return self.treated + self.control

    @cached_property
    def possible(self) -> tuple[Array, Array]:
        """The fewest and the most of each study's events that could have been in its treated arm."""
        return np.maximum(self.events - self.n_control, 0), np.minimum(self.events, self.n_treated)

    @cached_property
    def uninformative(self) -> Array:
        return self.possible[0] == self.possible[1]

    @property
    def constant(self) -> float:
        return float((log_choose(self.n_treated, self.treated) + log_choose(self.n_control, self.control)).sum())

    def rough(self) -> tuple[Array, Array]:
        treated, control = rough_logit(self.treated, self.n_treated), rough_logit(self.control, self.n_control)
        return treated[0] - control[0], np.sqrt(treated[1] + control[1])

    def errors_at(self, effect: Array) -> Array:
        logit = self.control_logit(effect, np.arange(len(self)))
        risks = special.expit(np.array([logit + effect, logit]))
        return np.sqrt((1 / (risks * (1 - risks) * [self.n_treated, self.n_control])).sum(axis=0))

    def known_peaks(self) -> Array:
        return np.select([self.treated == end for end in self.possible], [-np.inf, np.inf], np.nan)

    def control_logit(self, effect: Array, study: Array) -> Array:
        """Return the control logit at which the expected number of events is the observed one."""
        events, n_treated, n_control = self.events[study], self.n_treated[study], self.n_control[study]
        # The odds in the arm with the lower risk solve a quadratic. Dividing by the ratio keeps it finite.
        high, low = np.where(effect > 0, n_treated, n_control), np.where(effect > 0, n_control, n_treated)
        size, others = np.minimum(np.abs(effect), 600), high + low - events
        ratio = np.exp(-size)
        linear = high - events + (low - events) * ratio
        root = np.abs(linear) + np.sqrt(linear**2 + 4 * others * events * ratio)
        lower = np.where(linear > 0, np.log(2 * events / root) - np.abs(effect), np.log(root / (2 * others)))
        return lower - np.minimum(effect, 0)

    def link(self, risk: Array) -> Array:
        """Return risks on the scale where the effect is their difference."""
        return special.logit(risk)

    def log_risks(self, x: Array, effect: Array) -> tuple[Array, Array]:
        """Return the pair of risks that has this effect, at a nuisance coordinate x on the whole line.

        The results are the logs of the treated risk, its complement, the control risk and its complement, and the
        log Jacobian from (x, effect) to the risks.
        """
        logs = special.log_expit([x + effect, -x - effect, x, -x])
        return logs, logs.sum(axis=0)

    def nuisance_range(self, effect: Array, treated: Ends, control: Ends) -> tuple[Array, Array]:
        """Return the range of x that keeps each risk between its given ends."""
        (a, b), (c, d) = special.logit(treated), special.logit(control)
        return np.maximum(a - effect, c), np.minimum(b - effect, d)

    def with_risks(self, treated: Array, control: Array, rng: np.random.Generator) -> Self:
        counts = rng.binomial(np.array([self.n_treated, self.n_control], int), np.clip([treated, control], 0, 1))
        return replace(self, treated=counts[0].astype(float), control=counts[1].astype(float))


@dataclass(frozen=True, eq=False)
class Unconditional(Tables):
    """Two binomials. The control logit is the study's own, and the treated logit is that plus the effect."""

    n_own = 1

    def own_start(self, effect: Array, study: Array) -> tuple[Array, Array]:
        return self.control_logit(effect, study)[None], np.full((1, len(study)), 2.0)

    def jet(self, effect: Array, own: Array, study: Array) -> Jet:
        treated, n_treated, control, n_control = self.cells(study)
        value, slope, curvature = binomial_jet(treated, n_treated, own[0] + effect)
        base = binomial_jet(control, n_control, own[0])
        hessian = np.array([[curvature, curvature], [curvature, curvature + base[2]]])
        return Jet(value + base[0], np.array([slope, slope + base[1]]), hessian)

    def draw(self, effect: Array, own: Array, rng: np.random.Generator) -> Self:
        logit = np.where(self.uninformative, np.where(self.events == 0, -np.inf, np.inf), own[0])
        return self.with_risks(special.expit(logit + effect), special.expit(logit), rng)


@dataclass(frozen=True, eq=False)
class ConditionalTables(Tables):
    """Fisher's noncentral hypergeometric distribution of the treated events, given all the events (Fisher 1935)."""

    @property
    def constant(self) -> float:
        return 0.0

    @cached_property
    def _log_weights(self) -> tuple[Array, Array]:
        """Return every possible table's log weight over the observed one's, and where the observed ones are.

        A -inf stands between studies.
        """
        lengths, (fewest, most) = self._sizes + 1, self.possible
        places = np.cumsum(lengths) - lengths + 1 + (self.treated - fewest).astype(int)
        table = np.full(lengths.sum() + 1, -np.inf)
        table[places] = 0
        for side, room in ((1, most - self.treated), (-1, self.treated - fewest)):
            for study in alike(room + 1):
                steps = np.arange(room[study].max(), dtype=int)
                observed, n_treated, control, n_control = (each[:, None] for each in self.cells(study))
                k, events = observed + (steps if side > 0 else -1 - steps), observed + control
                wanted = steps < room[study, None]
                ratios = np.where(wanted, (n_treated - k) * (events - k), 1)
                ratios /= np.where(wanted, (k + 1) * (n_control - events + k + 1), 1)
                # Summing outwards from the observed table keeps the digits that matter.
                table[(places[study, None] + side * (steps + 1))[wanted]] = side * np.log(ratios).cumsum(axis=1)[wanted]
        return table, places

    @cached_property
    def _sizes(self) -> Array:
        """How many tables each study could have had."""
        return (self.possible[1] - self.possible[0] + 1).astype(int)

    @cached_property
    def _windows(self) -> Array:
        """Return how many counts to sum for each study, in a few sizes so that small tables stay cheap."""
        return _WINDOWS[np.searchsorted(_WINDOWS[:-1], self._sizes)]

    def jet(self, effect: Array, own: Array, study: Array) -> Jet:
        effects, owners = effect.reshape(len(effect), -1), study.ravel()
        parts = np.empty((3, *effects.shape))
        for window in np.unique(self._windows[owners]):
            chosen = np.flatnonzero(self._windows[owners] == window)
            for some in (chosen[block] for block in blocks(len(chosen), window * effects.shape[1])):
                parts[:, some] = self._moments(effects[some], owners[some], window)
        return Jet.scalar(*parts.reshape(3, *effect.shape))

    def _terms(self, excess: Array, study: Array) -> Array:
        """Return the log weights of tables with so many more treated events than the observed ones."""
        table, places = self._log_weights
        return table[np.minimum(excess, (self.possible[1] - self.treated)[study] + 1).astype(int) + places[study]]

    def _moments(self, effect: Array, study: Array, window: int) -> tuple[Array, Array, Array]:
        """Return the jets at effects (E, K). A small table has the same terms at all its effects."""
        study, observed = study[:, None], self.treated[study, None]
        lowest, stride, counts = self.possible[0][study] - observed, np.ones((1, 1)), np.arange(window)[:, None]
        if window == _WINDOWS[-1]:
            logit = self.control_logit(effect, study)
            treated, control = special.expit(logit + effect), special.expit(logit)
            expected, in_control = self.n_treated[study] * treated, self.n_control[study] * control
            deviation = (1 / (expected * (1 - treated)) + 1 / (in_control * (1 - control))) ** -0.5
            stride = np.fmax(np.ceil(deviation * _SPACING), 1)
            lowest = np.fmax(np.rint(expected) - observed - stride * (window // 2), lowest)
        excess = lowest + stride * counts[..., None]
        weights = excess * effect
        weights += self._terms(excess, study)
        top = weights.max(axis=0)
        weights -= top
        np.exp(np.maximum(weights, _LOG_FLOOR, out=weights), out=weights)
        total, moment = weights.sum(axis=0), np.multiply(weights, excess, out=weights)
        mean = moment.sum(axis=0) / total
        variance = np.einsum("wek,wek->ek", moment, np.broadcast_to(excess, moment.shape)) / total - mean * mean
        return -top - np.log(total * stride), -mean, -np.maximum(variance, 0)

    def draw(self, effect: Array, own: Array, rng: np.random.Generator) -> Self:
        treated, uniform = self.possible[0].astype(float), rng.random(len(self))
        for study in alike(self._sizes):
            excess = (self.possible[0] - self.treated)[study] + np.arange(self._sizes[study].max())[:, None]
            chances = special.softmax(self._terms(excess, study) + excess * effect[study], axis=0).cumsum(axis=0)
            treated[study] += (chances < uniform[study] * chances[-1]).sum(axis=0)
        return replace(self, treated=treated, control=self.events - treated)
