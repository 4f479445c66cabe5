"""Searching for few units whose removal changes a conclusion, as in Broderick, Giordano and Meager (2020).

Approximations only propose sets, and refits decide. A greedy search removes the most influential units and refits
(Kuschnig, Zens and Crespo Cuaresma 2021). A beam search then looks for smaller sets of units that mask each other.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from unitlik.checks.leave_out import After, QuadraticExpansion
from unitlik.checks.set_search import LARGEST_SET, promising_sets, ranked
from unitlik.checks.tolerances import PLATEAU_DROP, SAME_POSITION
from unitlik.errors import SearchError
from unitlik.inference.curve import unit_curves
from unitlik.inference.profile import Profile
from unitlik.likelihood.units import Units
from unitlik.numerics.arrays import Array, quiet

# The most sets of each size that are refitted, units that are tried back in, and refits that may fail.
_TRIED_PER_SIZE = 4
_MOST_PRUNED = 25
_MOST_FAILURES = 20
# After so many proposed sets that go less than half of the way, one more ends the tries at its size.
_MOST_WIDE_MISSES = 8
# A set of at least so many units shows what one removal does on average. One more is taken to do at most twice that.
_LARGE_SET, _MOST_GAIN = 8, 2


@dataclass(frozen=True, eq=False)
class Refit:
    """A fit to some of the units, in positions on the focus's axis."""

    peak: float
    find_root: Callable[[], float]
    find_critical: Callable[[], float]
    """Each costs further maximisations, so it is called only if its number is wanted."""
    profile: Profile | None
    """None for a perfect fit, which has an estimate but no likelihood."""
    units: Units

    @cached_property
    def root(self) -> float:
        """The signed root of twice the drop at the null: positive if the peak is above it."""
        return self.find_root()

    @cached_property
    def critical(self) -> float:
        """The size of root beyond which the null is rejected."""
        return self.find_critical()

    @property
    def has_no_side(self) -> bool:
        """Whether separation leaves a range of best values that holds the null, so that the peak's side is chance."""
        if self.profile is None or self.profile.is_regular or not self.profile.mode.flat.size:
            return False
        return bool(self.root**2 / 2 < PLATEAU_DROP)

    @property
    def expandable(self) -> bool:
        """Whether the likelihood has a quadratic expansion about the estimate."""
        if self.profile is None or self.profile.mode.fits_perfectly:
            return False
        return bool(np.isfinite(self.profile.peak) and 0 < self.profile.standard_error < np.inf)


@dataclass(frozen=True)
class Goal:
    """To move the estimate in a `direction` until it, or an end of its interval, has passed the null.

    `end` is 0 for the estimate, 1 for the end that leads and -1 for the end that trails. With no null,
    the goal is to get as far as possible.
    """

    direction: int
    end: int = 0
    null: float = np.nan

    def reached(self, fit: Refit, step: float) -> bool:
        if self.end == 0:
            return bool(self.direction * (fit.peak - self.null) > SAME_POSITION * step) and not fit.has_no_side
        return bool(self.direction * fit.root + self.end * fit.critical > 0)

    def is_dead_end(self, fit: Refit) -> bool:
        """Whatever fits all the units perfectly also fits any of them, so no removal takes it past a null."""
        if fit.profile is None or fit.has_no_side:
            return True
        return self.end == 0 and not np.isnan(self.null) and fit.profile.mode.fits_perfectly

    def distance(self, fit: Refit) -> float:
        """Return roughly how many standard errors remain to go."""
        beyond_estimate = self.end * fit.critical if self.end else 0.0  # a critical value costs maximisations
        return float(-self.direction * fit.root - beyond_estimate)

    def share_left(self, fit: Refit, whole: Refit) -> float:
        """Return the share of the way from the whole fit that remains to go."""
        if self.end == 0:
            return float(np.divide(self.null - fit.peak, self.null - whole.peak))
        return float(np.divide(self.distance(fit), self.distance(whole)))

    def merit(self, fit: Refit, after: After) -> Array:
        """Return how many standard errors some removals would gain."""
        assert fit.profile is not None
        error = fit.profile.standard_error
        moved = self.direction * (after.position - fit.profile.peak) / error
        return moved if self.end == 0 else moved + self.end * fit.critical * (np.sqrt(after.variance) / error - 1)

    def merits(self, fit: Refit) -> Array:
        """Return the merit of removing each unit by itself."""
        profile = fit.profile
        assert profile is not None
        if fit.expandable:
            return self.merit(fit, QuadraticExpansion(profile, fit.units).each(linearised=True))
        # An estimate at infinity or on a boundary has no expansion, but each curve says which values its unit favours.
        inside = profile.anchor + profile.step * (1 if profile.peak == profile.focus.limits[0] else -1)
        towards = inside if np.isnan(self.null) or self.null == profile.peak else self.null
        favour = unit_curves(profile, fit.units, np.array([towards]))[0]
        return -self.direction * np.sign(towards - profile.peak) * favour / np.fmax(abs(fit.root), 1)


class RemovalResult(NamedTuple):
    reached: bool = False
    share_left: float = np.nan


def _falls_short_too(dropped: Array, missed: Array, share_left: float) -> bool:
    """Return whether a set has too few new units to make up what a large one that was refitted left to go."""
    if len(missed) < _LARGE_SET or not 0 < share_left < 1:
        return False
    return _MOST_GAIN * len(set(dropped) - set(missed)) * (1 - share_left) / len(missed) < share_left


class SetSearch:
    """Searches among the units of one fit.

    `refit` takes the positions of units to leave out, and starts for other modes, or None for the model's own.
    The search follows only the modes that the whole fit has. A set is returned once a full refit bears it out.
    """

    def __init__(self, refit: Callable[[Array, Array | None], Refit], whole: Refit) -> None:
        assert whole.profile is not None
        self._refit, self.whole, self.step = refit, whole, whole.profile.step
        modes = np.array([each.theta for each in whole.profile.modes])
        self._restarts: Array | None = modes if len(modes) > 1 else modes[:0]
        self._results: dict[tuple[Goal, bytes], RemovalResult] = {}
        self._failures: dict[bytes, str] = {}

    @property
    def failures(self) -> Counter[str]:
        """Why refits failed. A set that leaves the focus inestimable is one such."""
        return Counter(self._failures.values())

    def _without(self, dropped: Array, tested: Goal | None) -> Refit | None:
        """Return the fit without some units, with its distance from any `tested` goal, or None if that fails."""
        try:
            fit = self._refit(dropped, self._restarts)
            _ = tested and tested.distance(fit)
        except (ValueError, SearchError) as error:
            self._failures[np.sort(dropped).tobytes()] = str(error)
            return None
        return fit

    def _result(self, goal: Goal, dropped: Array) -> RemovalResult:
        if (key := (goal, np.sort(dropped).tobytes())) not in self._results:
            fit = self._without(dropped, goal if goal.end else None)
            found = (
                RemovalResult()
                if fit is None
                else RemovalResult(goal.reached(fit, self.step), goal.share_left(fit, self.whole))
            )
            self._results[key] = found
        return self._results[key]

    @quiet
    def smallest(self, goal: Goal, limit: int) -> Array | None:
        """Return the smallest set found, of at most `limit` units, whose removal reaches the goal."""
        found = self._smallest(goal, limit)
        if found is None or self._holds(goal, found):
            return found
        # Full refits can be a hundred times slower, so the next goal again tries the quick ones first.
        quick, self._restarts, self._results = self._restarts, None, {}
        found, self._restarts = self._smallest(goal, limit), quick
        return found

    def _holds(self, goal: Goal, dropped: Array) -> bool:
        try:
            return goal.reached(self._refit(dropped, None), self.step)
        except (ValueError, SearchError):
            return False

    def _smallest(self, goal: Goal, limit: int) -> Array | None:
        path, reached = self._greedy(goal, limit)
        best = self._pruned(goal, path) if reached else None
        needed, misses = goal.distance(self.whole), list[tuple[Array, float]]()
        for sets, merits in self._promising(goal, limit if best is None else len(best) - 1):
            # The expansion understates what a removal does, so half of the way is worth a refit.
            for dropped in sets[merits > 0.5 * needed][:_TRIED_PER_SIZE]:
                if any(_falls_short_too(dropped, *miss) for miss in misses):
                    continue
                result = self._result(goal, dropped)
                if result.reached:
                    return self._pruned(goal, dropped)
                misses.append((dropped, result.share_left))
                if result.share_left > 0.5 and sum(left > 0.5 for _, left in misses) > _MOST_WIDE_MISSES:
                    break
        return best

    @quiet
    def furthest(self, direction: int, size: int) -> Array | None:
        """Return the set of this size that was found to move the estimate furthest in a direction."""
        goal = Goal(direction)
        candidates = [self._greedy(goal, size)[0]]
        if size <= LARGEST_SET:
            for sets, merits in self._promising(goal, size)[size - 1 :]:
                candidates += list(sets[merits >= merits[:1] - 0.3 * np.abs(merits[:1])][: 2 * _TRIED_PER_SIZE])
        elif self.whole.expandable:
            assert self.whole.profile is not None
            leverage = QuadraticExpansion(self.whole.profile, self.whole.units, with_scale=False).each(linearised=True)
            candidates.append(ranked(leverage.variance, size))
        distinct = {np.sort(each).tobytes(): each for each in candidates if len(each) == size}
        fits = ((self._without(each, None), each) for each in distinct.values())
        moved = [(direction * fit.peak, each) for fit, each in fits if fit is not None]
        return max(moved, key=lambda pair: pair[0], default=(0, None))[1]

    def _promising(self, goal: Goal, largest: int) -> list[tuple[Array, Array]]:
        if not (self.whole.expandable and largest):
            return []
        assert self.whole.profile is not None
        expansion = QuadraticExpansion(self.whole.profile, self.whole.units)
        return list(promising_sets(expansion, partial(goal.merit, self.whole), largest))

    def _greedy(self, goal: Goal, limit: int) -> tuple[Array, bool]:
        """Remove the best units and refit, again and again. Return them in order, and whether that was enough."""
        fit, dropped, n_failed = self.whole, np.empty(0, int), 0
        excluded = np.zeros(len(fit.units), bool)
        while len(dropped) < limit:
            remaining = np.delete(np.arange(len(excluded)), dropped)
            merits = np.where(excluded[remaining], np.nan, goal.merits(fit))
            order = ranked(merits, limit - len(dropped))
            block = self._block(goal.distance(fit), merits[order], limit)
            while len(order) and n_failed < _MOST_FAILURES:
                trial = np.r_[dropped, remaining[order[:block]]]
                new = self._without(trial, goal)
                if new is not None and goal.reached(new, self.step):
                    return self._shortest(goal, trial, len(dropped)), True
                if new is not None and (not goal.is_dead_end(new) or len(trial) == limit):
                    fit, dropped = new, trial
                    break
                n_failed += 1
                if block == 1 and new is not None and new.has_no_side:
                    return dropped, False  # the rest all but separate already, and each such refit is slow
                if block == 1:
                    excluded[remaining[order[0]]] = True
                    order = ranked(np.where(excluded[remaining], np.nan, merits), 1)
                block = max(block // 2, 1)
            else:
                break
        return dropped, False

    @staticmethod
    def _block(distance: float, merits: Array, limit: int) -> int:
        """Return how many units to remove before the next refit: a part of what seems to be needed."""
        enough = np.flatnonzero(np.cumsum(merits) >= distance)
        if not len(enough):
            return max(limit // 20, 1)
        return max(min(enough[0] // (2 if enough[0] > 100 else 5), limit // 10), 1)

    def _shortest(self, goal: Goal, path: Array, too_few: int) -> Array:
        """Bisect for the shortest start of a path that still reaches the goal."""
        enough = len(path)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if self._result(goal, path[:middle]).reached else (middle, enough)
        return path[:enough]

    def _pruned(self, goal: Goal, dropped: Array) -> Array:
        """Put back each unit that the goal turns out not to need."""
        for unit in dropped[:-1] if len(dropped) <= _MOST_PRUNED else ():
            if self._result(goal, dropped[dropped != unit]).reached:
                dropped = dropped[dropped != unit]
        return dropped
