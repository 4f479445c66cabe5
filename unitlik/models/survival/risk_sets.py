"""Who is at risk at each event, and sums over those risk sets in time linear in the rows.

A row is at risk over (entry, exit]. Each event is one step. Under Efron's (1977) rule, the rows of d tied events
count 1 - k/d in steps k = 0 … d - 1. Under Breslow's (1974) they count in full in each.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from unitlik.models.survival.censoring import Censoring
from unitlik.numerics.arrays import Array, membership
from unitlik.numerics.interval_sums import IntervalSums


class RiskSets:
    """The distinct event times, in order within strata, and for each row those at which it is at risk.

    Row i is at risk at `times[first[i] : last[i]]`, and any event of its own is at the last of them. Times that have
    no event are left out on the way in. Values are (n, m, ...) for the rows, and (D, m, ...) for the D steps.
    """

    def __init__(
        self, first: Array, last: Array, event: Array, strata: Array, times: Array, time_strata: Array, efron: bool
    ) -> None:
        self.event, self.strata, self.efron, self.cases = event, strata, efron, np.flatnonzero(event)
        ties = np.bincount(last[self.cases] - 1, minlength=len(times))
        kept, renumbered = np.flatnonzero(ties), np.r_[0, np.cumsum(ties > 0)]
        self.first, self.last = renumbered[first], renumbered[last]
        self.times, self.time_strata, self._ties = times[kept], time_strata[kept], ties[kept]
        self.has_ties = len(kept) < len(self.cases)

    @classmethod
    def of(cls, entry: Array, time: Array, event: Array, strata: Array, efron: bool) -> Self:
        """`strata` are codes from 0, and an entry may be -inf."""
        values = np.unique(time[event])
        first, last = (strata * (len(values) + 1) + np.searchsorted(values, each, "right") for each in (entry, time))
        keys = np.unique(last[event])
        if strata.any():
            first, last = (np.searchsorted(keys, each, "right") for each in (first, last))
        time_strata, ranks = np.divmod(keys, len(values) + 1)
        return cls(first, last, event, strata, values[ranks - 1], time_strata, efron)

    def take(self, rows: Array) -> Self:
        first, last, event, strata = (each[rows] for each in (self.first, self.last, self.event, self.strata))
        return type(self)(first, last, event, strata, self.times, self.time_strata, self.efron)

    def stratified(self, codes: Array) -> Self:
        """Return the risk sets of the same rows, where only those with one code are compared."""
        strata = pd.factorize(self.strata * (codes.max() + 1) + codes)[0]
        new = self.of(self.first, self.last, self.event, strata, self.efron)
        new.times = self.times[new.times - 1]
        return new

    @cached_property
    def _stratum_starts(self) -> Array:
        return np.r_[0, np.cumsum(np.bincount(self.time_strata, minlength=self.strata.max() + 1))]

    @cached_property
    def enters_late(self) -> Array:
        return self.first > self._stratum_starts[self.strata]

    @cached_property
    def components(self) -> Array:
        """A code for each row, shared by rows that a chain of risk sets links. It is 0 for those never at risk."""
        first, last = (each[self.last > self.first] for each in (self.first, self.last))
        size = len(self.times) + 1
        links = np.cumsum(np.bincount(first + 1, minlength=size) - np.bincount(last, minlength=size))
        return np.where(self.last > self.first, np.cumsum(links == 0)[self.first], 0)

    @cached_property
    def _sums(self) -> IntervalSums:
        return IntervalSums(self.first, self.last, len(self.times), ~self.enters_late)

    @cached_property
    def _steps(self) -> "_Steps":
        return _Steps(self._ties, self.last[self.cases] - 1)

    def at_risk(self, values: Array, efron: bool = False) -> Array:
        """Return for each step the sum of the values of the rows at risk. `efron` overrides Breslow's rule."""
        if values.ndim > 2:
            return self.at_risk(values.reshape(len(values), -1)).reshape(len(self.cases), *values.shape[1:])
        sums = self._sums.covering(values)
        if not self.has_ties:
            return sums
        sums, steps = sums[self._steps.time], self._steps
        if self.efron or efron:
            sums -= steps.gone * (steps.cases_to_times @ values[self.cases])[steps.time]
        return sums

    def over_follow_up(self, values: Array) -> Array:
        """Return for each row the sum of the values of the steps at which it is at risk."""
        if values.ndim > 2:
            return self.over_follow_up(values.reshape(len(values), -1)).reshape(len(self.last), *values.shape[1:])
        if not self.has_ties:
            return self._sums.within(values)
        sums = self._sums.within(self._steps.to_times @ values)
        if self.efron:
            sums[self.cases] -= (self._steps.to_times @ (self._steps.gone * values))[self.last[self.cases] - 1]
        return sums

    def at_own_event(self, values: Array) -> Array:
        """Return for each case the mean of the values of the steps at its own time."""
        return self.at_each_time(values)[self.last[self.cases] - 1]

    def at_each_time(self, values: Array) -> Array:
        """Return for each time the mean of the values of its steps."""
        return self._steps.to_times @ values / self._ties[:, None] if self.has_ties else values

    def sampler(self, risk: Array) -> "EventSampler":
        # Efron's hazard gives about the observed number of events however heavy the ties are. Breslow's gives too few.
        hazard = 1 / self.at_risk(risk[:, None], efron=True)[:, 0]
        hazard = self._steps.to_times @ hazard if self.has_ties else hazard
        return EventSampler(self, hazard, risk, self._stratum_starts[self.strata + 1])


class _Steps:
    """The steps of tied events."""

    def __init__(self, ties: Array, time_of_case: Array) -> None:
        self.time = np.repeat(np.arange(len(ties)), ties)
        self.gone = ((np.arange(len(self.time)) - (np.cumsum(ties) - ties)[self.time]) / ties[self.time])[:, None]
        """The share of the tied cases that has left before each step."""
        self.to_times, self.cases_to_times = membership(self.time, len(ties)), membership(time_of_case, len(ties))


class EventSampler:
    """Draws new follow-up, from a baseline hazard at each time and each row's relative risk."""

    def __init__(self, sets: RiskSets, hazard: Array, risk: Array, stratum_ends: Array) -> None:
        # The strata share one cumulative sum, so each is scaled to add 1 to it.
        totals = np.bincount(sets.time_strata, hazard, sets.strata.max() + 1)
        self._cumulative = np.r_[0, np.cumsum(hazard / totals[sets.time_strata])]
        self._sets, self._ends, self._rates = sets, stratum_ends, risk * totals[sets.strata]
        self._entries = self._cumulative[sets.first]
        self._censoring = Censoring(sets.first, sets.last, ~sets.event, len(hazard))

    def _censored_at(self, rng: np.random.Generator) -> Array:
        return np.minimum(self._censoring.draw(rng), self._ends)

    def _events(self, limits: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Return the rows that fail below their `limits`, and for each its cumulative hazard and its new `last`."""
        reached = self._entries + rng.standard_exponential(len(limits)) / self._rates
        cases = np.flatnonzero(reached < limits)
        return cases, reached[cases], np.searchsorted(self._cumulative, reached[cases], "right")

    def draw(self, rng: np.random.Generator) -> RiskSets:
        sets, last = self._sets, self._censored_at(rng)
        cases, _, times = self._events(self._cumulative[last], rng)
        event = np.zeros(len(last), bool)
        event[cases], last[cases] = True, times
        return RiskSets(sets.first, last, event, sets.strata, sets.times, sets.time_strata, sets.efron)

    def score_draws(self, values: Array, means: Array, rng: np.random.Generator) -> Iterator[Array]:
        """Yield new score residuals of the rows' values, given their mean at each time. Censoring is drawn once."""
        cumulative, rates, last = self._cumulative, self._rates, self._censored_at(rng)
        integrals, limits = np.r_[0, np.cumsum(np.diff(cumulative) * means)], cumulative[last]
        at_entry = values * self._entries - integrals[self._sets.first]
        censored = rates * (at_entry - values * limits + integrals[last])
        intercepts = integrals[1:] - cumulative[1:] * means
        while True:
            (cases, reached, times), scores = self._events(limits, rng), censored.copy()
            departure, times = values[cases] - means[times - 1], times - 1
            scores[cases] = departure + rates[cases] * (at_entry[cases] - departure * reached + intercepts[times])
            yield scores
