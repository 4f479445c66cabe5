"""Piecewise Chebyshev interpolation (Trefethen 2013) of many costly functions of two variables, on quadtrees of tiles.

Searches and integrals ask for the same few regions thousands of times. A tile evaluates the exact form when it is first
needed, and is split in four if its last coefficients are too large. Tiles then give values and derivatives for all the
functions in one pass. They have fixed places, so no result depends on the order in which they were made.
"""

from abc import ABC, abstractmethod
from threading import RLock
from typing import Any

import numpy as np

from unitlik.numerics.arrays import Array, blocks, quiet
from unitlik.numerics.chebyshev import basis_with_derivatives, to_coefficients, unit_nodes
from unitlik.numerics.dual import Dual
from unitlik.numerics.jet import Jet

LEVELS = 8
_SIZE = 16
_NODES, _TO_COEFFICIENTS = unit_nodes(_SIZE), to_coefficients(_SIZE)
_SPAN = 2**15


class Tiles(ABC):
    """Functions of a location m and a spread s. `origins`, (3, functions), are central m and s, and m's unit."""

    width: float
    """Of an unsplit tile, in the inverse sinh of m's units."""
    height: float
    """Of an unsplit tile, in s."""
    _lock = RLock()  # one kind of function may be computed from the tiles of another

    def __init__(self, origins: Array) -> None:
        self.origins = origins
        self._slots: dict[int, int] = {}  # -1 for a tile that has been quartered
        self._coefficients, self._count = np.empty((16, _SIZE, _SIZE)), 0

    @abstractmethod
    def exact(self, function: int, m: Array, s: Array) -> Array:
        """Return one function's values at flat arrays of points."""

    @abstractmethod
    def is_accurate(self, function: int, level: int, values: Array, error: float) -> bool:
        """Return whether to keep a tile that has these values at its nodes, and about this error."""

    @abstractmethod
    def may_split(self, function: int, level: int, values: Array) -> bool:
        """Return whether to quarter a tile that is not accurate. If not, as at the last level, it gives NaN."""

    def _slot(self, key: int) -> int:
        if key not in self._slots:
            function, level, column, row = map(
                int, np.unravel_index(key, (self.origins.shape[1], LEVELS, _SPAN, _SPAN))
            )
            x, y = ((corner - _SPAN // 2 + (_NODES + 1) / 2) / 2**level - 0.5 for corner in (column, row))
            centre, spread, unit = self.origins[:, function]
            m, s = np.meshgrid(centre + unit * np.sinh(self.width * x), spread + self.height * y, indexing="ij")
            values = self.exact(function, m.ravel(), s.ravel()).reshape(m.shape)
            coefficients = _TO_COEFFICIENTS @ values @ _TO_COEFFICIENTS.T
            tail = max(np.abs(coefficients[-1]).max(), np.abs(coefficients[:, -1]).max())
            if self.is_accurate(function, level, values, tail):
                self._slots[key] = self._store(coefficients)
            else:
                self._slots[key] = -1 if self.may_split(function, level, values) else self._store(coefficients * np.nan)
        return self._slots[key]

    def _store(self, coefficients: Array) -> int:
        if self._count == len(self._coefficients):
            self._coefficients = np.concatenate([self._coefficients, self._coefficients])
        self._coefficients[self._count] = coefficients
        self._count += 1
        return self._count - 1

    @quiet
    def jet(self, m: Array, s: Array, function: Array) -> Jet:
        """Return the jets in (m, s) at flat arrays of points. They are NaN very far from the data."""
        centre, spread, unit = self.origins[:, function]
        deviations = (m - centre) / unit
        place = np.array([np.arcsinh(deviations) / self.width, (s - spread) / self.height]) + 0.5
        valid = (np.abs(place) < 60).all(axis=0)
        slots, local, scale = np.zeros(len(m), int), np.full(place.shape, np.nan), np.ones(len(m))
        pending = np.flatnonzero(valid)
        for level in range(LEVELS):
            corners, within = np.divmod(place[:, pending] * 2**level, 1)
            column, row = corners.astype(int) + _SPAN // 2
            keys, which = np.unique(
                ((function[pending] * LEVELS + level) * _SPAN + column) * _SPAN + row, return_inverse=True
            )
            with self._lock:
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
        by_m, by_s = scale / (self.width * unit * np.sqrt(cosh_squared)), scale / self.height
        x = Dual(local[0], {0: by_m}, {(0, 0): -by_m * deviations / (unit * cosh_squared)}, 2)
        (value, up, up_twice), (across, both, _), (across_twice, _, _) = orders.transpose(1, 2, 0)
        in_tile = Jet(value.copy(), np.array([across, up]), np.array([[across_twice, both], [both, up_twice]]))
        return in_tile.of(x, Dual(local[1], {1: by_s}, {}, 2))
