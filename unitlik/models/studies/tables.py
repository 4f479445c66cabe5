"""Two-by-two tables, for the log odds ratio: conditional on the number of events, or with a control risk each."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from unitlik.models.regressions.families import binomial_jet, log_choose
from unitlik.models.studies.base import Studies
from unitlik.models.studies.simple import rough_logit
from unitlik.numerics.arrays import Array, blocks
from unitlik.numerics.jet import Jet

# A large table's normalising sum is taken over 65 counts about the mode, 1 / 3.5 standard deviations apart.
# That gives 11 digits.
_WINDOW, _SPACING = 65, 1 / 3.5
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
        parts, places, length = [np.array([-np.inf])], [], 1
        for observed, n_treated, control, n_control, fewest, most in zip(
            *self.cells(slice(None)), *self.possible, strict=True
        ):
            k, events = np.arange(fewest, most), observed + control
            ratios = np.log((n_treated - k) * (events - k) / ((k + 1) * (n_control - events + k + 1)))
            below, above = np.split(ratios, [int(observed - fewest)])
            # Summing outwards from the observed table keeps the digits that matter.
            parts += [-np.cumsum(below[::-1])[::-1], np.zeros(1), np.cumsum(above), parts[0]]
            places.append(length + len(below))
            length += len(k) + 2
        return np.concatenate(parts), np.array(places)

    @cached_property
    def _windows(self) -> Array:
        """Return how many counts to sum for each study, in a few sizes so that small tables stay cheap."""
        tables = self.possible[1] - self.possible[0] + 1
        return np.select([tables <= 6, tables <= 20], [6, 20], _WINDOW)

    def jet(self, effect: Array, own: Array, study: Array) -> Jet:
        flat, owners = effect.ravel(), np.broadcast_to(study, effect.shape).ravel()
        parts = np.empty((3, len(flat)))
        for window in np.unique(self._windows[study]):
            alike = np.flatnonzero(self._windows[owners] == window)
            for some in (alike[block] for block in blocks(len(alike), window)):
                parts[:, some] = self._moments(flat[some], owners[some], window)
        return Jet.scalar(*parts.reshape(3, *effect.shape))

    def _moments(self, effect: Array, study: Array, window: int) -> tuple[Array, Array, Array]:
        table, places = self._log_weights
        observed = self.treated[study]
        first, last = (end[study] - observed for end in self.possible)
        lowest, stride = first, np.ones(len(study))
        if window == _WINDOW:
            logit = self.control_logit(effect, study)
            treated, control = special.expit(logit + effect), special.expit(logit)
            expected, in_control = self.n_treated[study] * treated, self.n_control[study] * control
            deviation = (1 / (expected * (1 - treated)) + 1 / (in_control * (1 - control))) ** -0.5
            stride = np.fmax(np.ceil(deviation * _SPACING), 1)
            lowest = np.fmax(np.rint(expected) - observed - stride * (_WINDOW // 2), first)
        excess = np.minimum(lowest[:, None] + stride[:, None] * np.arange(window), last[:, None] + 1)
        weights = table[excess.astype(int) + places[study, None]] + excess * effect[:, None]
        top = weights.max(axis=1)
        weights = np.exp(weights - top[:, None])
        total = weights.sum(axis=1)
        mean = np.einsum("ek,ek->e", weights, excess) / total
        excess -= mean[:, None]
        return -top - np.log(total * stride), -mean, -np.einsum("ek,ek,ek->e", weights, excess, excess) / total

    def draw(self, effect: Array, own: Array, rng: np.random.Generator) -> Self:
        table, places = self._log_weights
        treated = np.empty(len(self))
        for study, (observed, fewest, most) in enumerate(zip(self.treated, *self.possible, strict=True)):
            excess = np.arange(fewest - observed, most - observed + 1).astype(int)
            chances = special.softmax(table[places[study] + excess] + excess * effect[study])
            treated[study] = observed + rng.choice(excess, p=chances)
        return replace(self, treated=treated, control=self.events - treated)
