"""Each study's term in its mean effect and tau, interpolated on tiles.

A term is an integral inside a maximisation, but it depends on those two numbers alone. So all the refits to subsets
and resamples of the studies can share one table.
"""

import numpy as np

from unitlik.errors import SearchError
from unitlik.models.studies.base import Studies
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.dual import Dual
from unitlik.numerics.jet import Jet
from unitlik.numerics.tiles import Tiles

_ERROR = 1e-6
_SPLITS = 2
# In tiles from the centre. Searches seldom go further, so tiles there would cost more than they save.
_REACH = 2.5


class StudyTable(Tiles):
    """The spread is s = log(1 + tau² / se²), in which a normal study's term has no singularity."""

    width, height = 2.4, 3.0

    def __init__(self, studies: Studies, means: Array) -> None:
        """The table is centred on some `means`, and starts at a tau of 0."""
        super().__init__(np.array([means, np.full(len(means), self.height / 2), studies.guess[1]]))
        self.studies = studies

    def exact(self, function: int, m: Array, s: Array) -> Array:
        tau = self.origins[2, function] * np.sqrt(np.expm1(s))
        try:
            return self.studies.random(m, tau, np.full(len(m), function))[0].value
        except SearchError:  # at a node that no search may need
            return np.full(len(m), np.nan)

    def is_accurate(self, function: int, level: int, values: Array, error: float) -> bool:
        return error < _ERROR

    def may_split(self, function: int, level: int, values: Array) -> bool:
        return level < _SPLITS and bool(np.isfinite(values).all())

    @quiet
    def terms(self, mean: Array, tau: Array, study: Array) -> Jet:
        """Return the jets in (mean, tau) at flat arrays of points, with NaN where a term must be computed exactly."""
        centre, _, error = self.origins[:, study]
        s, total = np.log1p((tau / error) ** 2), error**2 + tau**2
        is_near = (np.abs(mean - centre) < error * np.sinh(_REACH * self.width)) & (s < (_REACH + 0.5) * self.height)
        spread = Dual(s, {1: 2 * tau / total}, {(1, 1): 2 * (error**2 - tau**2) / total**2}, 2)
        is_near &= ~self.studies.uninformative[study]
        return self.jet(np.where(is_near, mean, np.nan), s, study).of(Dual.variables([mean, tau], 2)[0], spread)
