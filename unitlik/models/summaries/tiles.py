"""Piecewise Chebyshev interpolation (Trefethen 2013) of each arm's log-likelihood, on a quadtree of tiles in (m, s).

Searches and integrals ask for the same few regions thousands of times. A tile evaluates the exact form when it is first
needed, and is split in four if its last coefficients are too large. Tiles then give values and derivatives for all
arms in one pass. They have fixed places, so no result depends on the order in which they were made.
"""

from collections.abc import Sequence
from threading import Lock
from typing import Any

import numpy as np

from unitlik.errors import SearchError
from unitlik.models.summaries.arm import Arm
from unitlik.numerics.arrays import Array, blocks, quiet
from unitlik.numerics.chebyshev import basis_with_derivatives, to_coefficients, unit_nodes
from unitlik.numerics.dual import Dual
from unitlik.numerics.jet import Jet
from unitlik.numerics.tolerances import NEGLIGIBLE

_COARSE = 1e-3
"""The error that the deeper levels allow, for each unit that a tile is below the arm's maximum."""
_SIZE = 16
_NODES, _TO_COEFFICIENTS = unit_nodes(_SIZE), to_coefficients(_SIZE)
_HEIGHT = 0.8  # of a tile, in s
_WIDTH = 1.6  # in the inverse sinh of standard deviations
_FINE_LEVELS = 3  # for the arm's own tolerance. More would not resolve a kink either.
_LEVELS = 8  # for a tile that is far out, as where a tail falls faster than exponentially
_NEGLIGIBLE_DROP = 30
_SPAN = 2**15
_LOCK = Lock()


class Tiles:
    """`origins` (3, arms) holds each arm's central m and s, and a standard deviation."""

    def __init__(self, arms: Sequence[Arm], origins: Array) -> None:
        self.arms, self.origins = arms, origins
        self._slots: dict[int, int] = {}  # -1 for a tile that has been quartered
        self._tops: dict[int, float] = {}
        self._coefficients, self._count = np.empty((16, _SIZE, _SIZE)), 0

    def _slot(self, key: int) -> int:
        if key not in self._slots:
            arm, level, column, row = map(int, np.unravel_index(key, (len(self.arms), _LEVELS, _SPAN, _SPAN)))
            x, y = ((corner - _SPAN // 2 + (_NODES + 1) / 2) / 2**level - 0.5 for corner in (column, row))
            centre, spread, unit = self.origins[:, arm]
            m, s = np.meshgrid(centre + unit * np.sinh(_WIDTH * x), spread + _HEIGHT * y, indexing="ij")
            values = self.arms[arm].loglik(m.ravel(), s.ravel()).reshape(m.shape)
            coefficients = _TO_COEFFICIENTS @ values @ _TO_COEFFICIENTS.T
            tail = max(np.abs(coefficients[-1]).max(), np.abs(coefficients[:, -1]).max())
            depth = max(self._top(arm) - np.fmax.reduce(values, axis=None, initial=-np.inf), 0)
            fine = self.arms[arm].tolerance * (1 + depth) ** 2 + NEGLIGIBLE * np.abs(values).min()
            if tail < (fine if level < _FINE_LEVELS - 1 else _COARSE * (3 + depth)):
                self._slots[key] = self._store(coefficients)
            elif level < _LEVELS - 1 and depth < np.inf:
                self._slots[key] = -1
            elif depth > _NEGLIGIBLE_DROP:
                self._slots[key] = self._store(coefficients * np.nan)
            else:
                raise SearchError(
                    f"The likelihood of a summary under the {self.arms[arm].family.name} family is not smooth near "
                    "its peak, as where a density is 0 or infinite inside its range. Choose another family."
                )
        return self._slots[key]

    def _top(self, arm: int) -> float:
        """Return roughly the arm's highest log-likelihood."""
        if arm not in self._tops:
            self._tops[arm] = self.arms[arm].loglik(*self.origins[:2, [arm]]).item()
        return self._tops[arm]

    def _store(self, coefficients: Array) -> int:
        if self._count == len(self._coefficients):
            self._coefficients = np.concatenate([self._coefficients, self._coefficients])
        self._coefficients[self._count] = coefficients
        self._count += 1
        return self._count - 1

    @quiet
    def jet(self, m: Array, s: Array, arm: Array) -> Jet:
        """Return the jets in (m, s) at flat arrays of points. They are NaN very far from the data."""
        centre, spread, unit = self.origins[:, arm]
        deviations = (m - centre) / unit
        place = np.array([np.arcsinh(deviations) / _WIDTH, (s - spread) / _HEIGHT]) + 0.5
        valid = (np.abs(place) < 60).all(axis=0)
        slots, local, scale = np.zeros(len(m), int), np.full(place.shape, np.nan), np.ones(len(m))
        pending = np.flatnonzero(valid)
        for level in range(_LEVELS):
            corners, within = np.divmod(place[:, pending] * 2**level, 1)
            column, row = corners.astype(int) + _SPAN // 2
            keys, which = np.unique(
                ((arm[pending] * _LEVELS + level) * _SPAN + column) * _SPAN + row, return_inverse=True
            )
            with _LOCK:
                slots[pending] = np.array([self._slot(key) for key in keys.tolist()], int)[which]
            local[:, pending], scale[pending] = 2 * within - 1, 2 ** (level + 1)
            pending = pending[slots[pending] < 0]
            if not len(pending):
                break
        orders: Any = np.empty((len(m), 3, 3))
        for some in blocks(len(m), _SIZE**2, 2**17):
            across, up = basis_with_derivatives(local[:, some], _SIZE)
            orders[some] = across @ self._coefficients[slots[some]] @ up.transpose(0, 2, 1)
        cosh_squared = 1 + deviations**2
        by_m, by_s = scale / (_WIDTH * unit * np.sqrt(cosh_squared)), scale / _HEIGHT
        x = Dual(local[0], {0: by_m}, {(0, 0): -by_m * deviations / (unit * cosh_squared)}, 2)
        (value, up, up_twice), (across, both, _), (across_twice, _, _) = orders.transpose(1, 2, 0)
        in_tile = Jet(value.copy(), np.array([across, up]), np.array([[across_twice, both], [both, up_twice]]))
        return in_tile.of(x, Dual(local[1], {1: by_s}, {}, 2))
