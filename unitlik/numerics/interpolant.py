"""Piecewise Chebyshev interpolation, built on demand, of a costly function that is known only to within an error.

`chebyshev.approximate` covers a finite range at once, to one tolerance. Here the range may be infinite, only the
panels that are asked for are built, and the function says at each point how accurate it is and needs to be.
As there, the last coefficients of f(x) ≈ Σ cₖ Tₖ(x) estimate a panel's error (Trefethen 2013).
"""

from collections.abc import Callable, Iterable

import numpy as np
from scipy import interpolate

from unitlik.numerics.arrays import Array
from unitlik.numerics.chebyshev import Panel, decay, is_worth_doubling, nodes
from unitlik.numerics.ranges import Range

VALUE, ERROR, TOLERANCE = range(3)
# The middle panel spans this many steps on each side of the centre, and is the unit of the coordinate x.
_MIDDLE = 6.75
_FAR = 16  # beyond this, x grows only as the logarithm of the distance
_ENDS = np.r_[1, 4, _FAR + 4 * np.arange(200)]
_ENDS = np.r_[-_ENDS[::-1], _ENDS]
_MOST_HALVINGS = 8
_EXACT_FROM = 4  # after so many halvings, a panel that is partly infinite is no longer interpolated
_UNEVEN = 5
_NOISY = 0.5  # last coefficients below this share of a panel's largest error may be only noise
_GUESS = 1.0  # a value with an error this large is only a guess
_LINEAR_ENOUGH = 0.006  # a panel on which this much error is allowed is interpolated linearly after two halvings
_VALUE_ROUNDING = 1e-13  # the relative rounding error of the function


class Interpolant:
    """Interpolates `function`, which yields for each position its value, its error, the error allowed, and any more.

    The panels are fixed in advance and filled when first needed, so no answer depends on what was
    asked before. Only the value is checked; the other columns are carried along.
    """

    def __init__(self, function: Callable[[Array], Iterable[Array]], limits: Range, centre: float, step: float):
        self.function, self.limits = function, limits
        centre = limits.inside(centre, step)
        self.centre, self._unit = float(limits.free(centre)), _MIDDLE * limits.free_step(centre, step)
        self._known: dict[float, Array] = {}
        self._panels: dict[tuple[float, float], Panel] = {}

    def _position(self, x: Array) -> Array:
        x = np.where(np.abs(x) > _FAR, np.sign(x) * _FAR * np.exp(np.abs(x) - _FAR), x)
        return self.limits.bounded(self.centre + self._unit * x)

    def __call__(self, t: Array) -> Array:
        if not len(t):
            return self.exact(self._position(np.zeros(1)))[:0]
        x = (self.limits.free(t) - self.centre) / self._unit
        x = np.where(np.abs(x) > _FAR, np.sign(x) * (_FAR + np.log(np.abs(x) / _FAR)), x)
        panel_number, inner = np.searchsorted(_ENDS, x), np.isfinite(x)
        parts = [(np.flatnonzero(~inner), self.exact(t[~inner]))] if not inner.all() else []
        for number in np.unique(panel_number[inner]):
            here = np.flatnonzero(panel_number == number)
            parts.append((here, self._interpolate(x[here], _ENDS[number - 1], _ENDS[number], 0)))
        order, values = map(np.concatenate, zip(*parts, strict=True))
        return values[np.argsort(order)]

    def exact(self, t: Array) -> Array:
        """Return the function itself, (len(t), columns)."""
        if new := [each for each in dict.fromkeys(t.tolist()) if each not in self._known]:
            self._known.update(zip(new, self.function(np.array(new)), strict=True))
        return np.array([self._known[each] for each in t.tolist()])

    def _interpolate(self, x: Array, lower: float, upper: float, depth: int) -> Array:
        if (lower, upper) not in self._panels:
            if depth < _EXACT_FROM and self._has_one_unknown_end(lower, upper):
                return self._by_halves(x, lower, upper, depth)
            self._panels[lower, upper] = self._panel(lower, upper, depth)
        panel = self._panels[lower, upper]
        finite = np.isfinite(panel.values[:, VALUE])
        if panel.resolved or (depth == _MOST_HALVINGS and finite.all()):
            values = panel(x)
            values[:, ERROR] = np.interp(x, panel.nodes, panel.values[:, ERROR])
            if not panel.resolved:  # at a cusp, the error can be as large as the range of the values
                values[:, ERROR] += np.ptp(panel.values[:, VALUE])
            return values
        if depth >= 2 and finite.all() and panel.values[:, TOLERANCE].min() > _LINEAR_ENOUGH:
            return np.transpose([np.interp(x, panel.nodes, column) for column in panel.values.T])
        if depth >= 3 and finite.all() and decay(panel.values[:, VALUE])[0] < _NOISY * panel.values[:, ERROR].max():
            # Halves would be as noisy. A spline keeps each node's error to its own neighbourhood.
            values = np.transpose([np.interp(x, panel.nodes, column) for column in panel.values.T])
            values[:, VALUE] = interpolate.CubicSpline(panel.nodes, panel.values[:, VALUE])(x)
            return values
        if not finite.any() or (depth >= _EXACT_FROM and not finite.all()):
            return self.exact(self._position(x))
        return self._by_halves(x, lower, upper, depth)

    def _by_halves(self, x: Array, lower: float, upper: float, depth: int) -> Array:
        middle = (lower + upper) / 2
        halves = (x <= middle, (lower, middle)), (x > middle, (middle, upper))
        parts = [self._interpolate(x[half], *ends, depth + 1) for half, ends in halves if half.any()]
        return np.concatenate(parts)[np.argsort(np.argsort(x > middle, kind="stable"))]

    def _has_one_unknown_end(self, lower: float, upper: float) -> bool:
        """Return whether just one end is infinite or a mere guess. No polynomial would fit, so the rest can wait."""
        ends = self.exact(self._position(np.array([lower, upper])))
        return bool(np.count_nonzero(np.isfinite(ends[:, VALUE]) & (ends[:, ERROR] < _GUESS)) == 1)

    def _panel(self, lower: float, upper: float, depth: int) -> Panel:
        for size in (9, 17, 33):
            points = nodes(lower, upper, size)
            values = self.exact(self._position(points))
            if not np.isfinite(values[:, VALUE]).all():
                break
            tail, earlier = decay(values[:, VALUE])
            noise = np.median(values[:, ERROR]) + _VALUE_ROUNDING * abs(values[:, VALUE].mean())
            # A panel that has been halved many times surrounds a cusp, and is short enough to allow more error.
            allowed = values[:, TOLERANCE].min() * 2 ** max(depth - 4, 0)
            # Where coefficients decay slowly, as at a cusp, the many that are left out add up.
            truncation = tail * np.clip(size * np.sqrt(tail / earlier) / 2, 1, size / 2)
            # More nodes would not help where a far end is much noisier than the rest may be.
            is_uneven = values[:, ERROR].max() > _UNEVEN * (allowed + noise)
            values[:, ERROR] = np.hypot(values[:, ERROR], tail)
            if truncation < allowed or tail < noise:
                return Panel(points, values, True)
            wanted = (allowed + noise) / 2 ** (depth * (size > 9))
            if is_uneven or ((size > 9 or depth > 1) and not is_worth_doubling(tail, earlier, wanted)):
                break
        return Panel(points, values, False)
