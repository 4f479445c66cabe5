"""The rows of a survival model, whose response is in several columns."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from unitlik.adapters.rows import ModelRows
from unitlik.likelihood.units import constant_within
from unitlik.numerics.arrays import Array

_MOST_STATUS_CODES = 10


class FollowUpRows(ModelRows):
    """`named` are the columns that are known to hold a part of the response."""

    def __init__(self, model: Any, event: Array, named: Iterable[Hashable] = ()) -> None:
        super().__init__(model)
        self._event, self._named = event, frozenset(named)

    @property
    def responses(self) -> frozenset[Hashable]:  # type: ignore[override]
        """A status may have been given as values, so its column is known only by settling who had an event."""
        if self._original is None or np.ptp(self._event.astype(int)) == 0:
            return super().responses | self._named
        statuses = (name for name, column in self.variables().items() if self._settles_events(column))
        return super().responses | self._named | frozenset(statuses)

    def _settles_events(self, column: pd.Series) -> bool:
        codes, levels = pd.factorize(column.astype(str) if column.dtype == object else column, use_na_sentinel=False)
        few = len(levels) <= min(_MOST_STATUS_CODES, max(len(codes) // 4, 2))
        return few and constant_within(self._event, codes, len(levels)) is not None
