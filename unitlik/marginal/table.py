"""A costly function of the position, replaced by polynomials wherever it is asked for."""

from collections.abc import Callable

import numpy as np
from tqdm import tqdm

from unitlik.arrays import Array
from unitlik.marginal.chebyshev import Panel, nodes, to_coefficients
from unitlik.marginal.ranges import Range

VALUE, ERROR, TOLERANCE = range(3)
# The middle stretch reaches this many steps to each side, and each further one four times as far.
_MIDDLE = 6.75
_DEEPEST = 9


class Table:
    """Interpolates `function`, which returns its value, its error, the error that is allowed, and anything else.

    The stretches are fixed in advance and filled when first needed, so no answer depends on what was
    asked before. Only the value is checked; the other columns are carried along.
    """

    def __init__(self, function: Callable[[float], Array], limits: Range, centre: float, step: float, label: str):
        self.function, self.limits, self.label = function, limits, label
        centre = limits.inside(centre, step)
        self.centre, self.reach = float(limits.free(centre)), _MIDDLE * limits.free_step(centre, step)
        self._known: dict[float, Array] = {}
        self._panels: dict[tuple[float, float], Panel] = {}

    def __call__(self, t: Array) -> Array:
        if not len(t):
            return np.empty((0, self.exact(self.limits.bounded([self.centre])).shape[1]))
        u = self.limits.free(t)
        ring = np.ceil(np.log2(np.maximum(np.abs(u - self.centre) / self.reach, 1)) / 2) * np.sign(u - self.centre)
        inner = np.isfinite(u)
        parts = [(np.flatnonzero(~inner), self.exact(t[~inner]))] if not inner.all() else []
        for number in np.unique(ring[inner]):
            ends = np.sort(np.sign(number) * 4 ** (abs(number) - np.arange(2))) if number else np.array([-1, 1])
            here = np.flatnonzero(ring == number)
            parts.append((here, self._within(u[here], *(self.centre + self.reach * ends), 0)))
        places, values = map(np.concatenate, zip(*parts, strict=True))
        return values[np.argsort(places)]

    def exact(self, t: Array) -> Array:
        """Return the function itself, (len(t), columns)."""
        new = [each for each in dict.fromkeys(t.tolist()) if each not in self._known]
        for each in tqdm(new, self.label, delay=1.5, leave=False, unit="value") if len(new) > 1 else new:
            self._known[each] = self.function(each)
        return np.array([self._known[each] for each in t.tolist()])

    def _within(self, u: Array, lower: float, upper: float, depth: int) -> Array:
        if (lower, upper) not in self._panels:
            self._panels[lower, upper] = self._panel(lower, upper, (9, 17) if depth else (9, 17, 33))
        panel = self._panels[lower, upper]
        finite = np.isfinite(panel.values[:, VALUE])
        if panel.resolved or (depth == _DEEPEST and finite.all()):
            values = panel(u)
            values[:, ERROR] = np.interp(u, panel.nodes, panel.values[:, ERROR])
            return values
        if not finite.any() or (depth >= 4 and not finite.all()):
            return self.exact(self.limits.bounded(u))
        middle, values = (lower + upper) / 2, np.empty((len(u), panel.values.shape[1]))
        for half, ends in ((u <= middle, (lower, middle)), (u > middle, (middle, upper))):
            if half.any():
                values[half] = self._within(u[half], *ends, depth + 1)
        return values

    def _panel(self, lower: float, upper: float, sizes: tuple[int, ...]) -> Panel:
        for size in sizes:
            places = nodes(lower, upper, size)
            values = self.exact(self.limits.bounded(places))
            if not np.isfinite(values[:, VALUE]).all():
                break
            coefficients = np.abs(to_coefficients(size) @ values[:, VALUE])
            tail = coefficients[-2:].max()
            values[:, ERROR] = np.hypot(values[:, ERROR], tail)
            noise = np.median(self.exact(self.limits.bounded(places))[:, ERROR]) + 1e-13 * coefficients[0]
            if tail < values[:, TOLERANCE].min() + noise:
                return Panel(places, values, True)
        return Panel(places, values, False)
