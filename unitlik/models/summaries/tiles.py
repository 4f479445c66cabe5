"""Each arm's log-likelihood in (m, s), interpolated on tiles."""

from collections.abc import Sequence

import numpy as np

from unitlik.errors import SearchError
from unitlik.models.summaries.arm import Arm
from unitlik.numerics.arrays import Array
from unitlik.numerics.tiles import LEVELS, Tiles
from unitlik.numerics.tolerances import NEGLIGIBLE

_COARSE = 1e-3
"""The error that the deeper levels allow, for each unit that a tile is below the arm's maximum."""
# For the arm's own tolerance. More would not resolve a kink either. The deeper levels are for a tile that is far out,
# as where a tail falls faster than exponentially.
_FINE_LEVELS = 3
_NEGLIGIBLE_DROP = 30


class ArmTiles(Tiles):
    """The unit of m is a standard deviation."""

    width, height = 1.6, 0.8

    def __init__(self, arms: Sequence[Arm], origins: Array) -> None:
        super().__init__(origins)
        self.arms, self._tops = arms, dict[int, float]()

    def exact(self, function: int, m: Array, s: Array) -> Array:
        return self.arms[function].loglik(m, s)

    def _depth(self, arm: int, values: Array) -> float:
        """Return roughly how far a tile is below the arm's highest log-likelihood."""
        if arm not in self._tops:
            self._tops[arm] = self.exact(arm, *self.origins[:2, [arm]]).item()
        return max(self._tops[arm] - np.fmax.reduce(values, axis=None, initial=-np.inf), 0)

    def is_accurate(self, function: int, level: int, values: Array, error: float) -> bool:
        depth = self._depth(function, values)
        fine = self.arms[function].tolerance * (1 + depth) ** 2 + NEGLIGIBLE * np.abs(values).min()
        return error < (fine if level < _FINE_LEVELS - 1 else _COARSE * (3 + depth))

    def may_split(self, function: int, level: int, values: Array) -> bool:
        depth = self._depth(function, values)
        if level == LEVELS - 1 and depth <= _NEGLIGIBLE_DROP:
            raise SearchError(
                f"The likelihood of a summary under the {self.arms[function].family.name} family is not smooth near "
                "its peak, as where a density is 0 or infinite inside its range. Choose another family."
            )
        return level < LEVELS - 1 and depth < np.inf
