"""Multi-start: climb from each of several starts, and keep the distinct maxima that matter.

This is the one search for modes. Its users differ in their starts, in the local solver that suits their function, and
in when two maxima are the same: see `modes`, `black_box_modes` and `bayes.laplace`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from unitlik.errors import SearchError

IRRELEVANT_DROP = 50
"""A mode this far below the best cannot reach any curve that is drawn or any interval."""

Mode = TypeVar("Mode")


@dataclass
class MultiStart(Generic[Mode]):
    height: Callable[[Mode], float]
    same: Callable[[Mode, Mode], bool]
    """Says whether a maximum is the same as another that is at least as high."""
    tie: float
    """Heights within this of the best count as equal to it."""
    found: list[Mode] = field(default_factory=list)
    """All that have been reached, in order."""
    failure: SearchError | None = None
    """The first search that failed."""

    def follow(self, starts: Iterable[Any], climb: Callable[[Any], Mode | None]) -> None:
        """Climb from each start in turn. One that fails, or gives None, is passed over."""
        for start in starts:
            try:
                mode = climb(start)
            except SearchError as error:
                self.failure = self.failure or error
            else:
                self.found += [] if mode is None else [mode]

    @property
    def top(self) -> float:
        return max(map(self.height, self.found), default=-np.inf)

    def distinct(self, drop: float = IRRELEVANT_DROP) -> list[Mode]:
        """Return the distinct maxima within `drop` of the best, best first.

        Of those that tie, as when a mixture's labels switch, the one from the earliest start leads.
        """
        top, kept = self.top, list[Mode]()
        for mode in sorted(self.found, key=lambda each: -min(self.height(each), top - self.tie)):
            if self.height(mode) >= top - drop and not any(self.same(mode, other) for other in kept):
                kept.append(mode)
        return kept
