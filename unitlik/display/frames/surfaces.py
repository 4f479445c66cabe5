"""What the pictures of a surface show."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.interpolate import RectBivariateSpline

from unitlik.checks.pair import PairAnalysis
from unitlik.checks.selection import largest
from unitlik.checks.tolerances import NO_CONFLICT
from unitlik.checks.unit_table import SUPPORT
from unitlik.display.contours import ContourPicture, Layer, Plane
from unitlik.display.style import shortened
from unitlik.inference.curve import unit_curves
from unitlik.likelihood.units import Units
from unitlik.numerics.arrays import Array, quiet
from unitlik.wording import counted, label

_FEW_GROUPS = 8
_MOST_DOTS = 500
_MOST_NAMED = 10
_FINE = 161
BEYOND_REGION = 1.25
"""The least drop that is drawn, over the region's. A skewed surface reaches very far for a little more."""


class _SmoothedGrid:
    """A grid of a pair's states, in order, that is smoothed for drawing."""

    def __init__(self, pair: PairAnalysis, drop: float | None = None) -> None:
        self.pair, self._drop = pair, drop
        self._positions = pair.positions if drop is None else pair.grid_for(drop)
        kept = [order[np.isfinite(t[order])] for t in self._positions for order in [np.unique(t, return_index=True)[1]]]
        self._kept = np.ix_(*kept)
        self.coarse = self.fine = [t[order] for t, order in zip(self._positions, kept, strict=True)]
        if pair.reference.stretched is None:
            self._region = self.states[..., -1]
        else:
            x, y = pair.reference.inwards(self.coarse)
            self._region = pair.surface.on_grid(x, y, drop or pair.drawn_to)[..., -1]
        if np.isfinite(self._region).all() and min(self._region.shape) > 3:
            self.fine = [np.linspace(t[0], t[-1], _FINE) for t in self.coarse]
        axes = [each.focus.axis for each in pair.margins]
        x, y = (axis.value(t) for axis, t in zip(axes, self.fine, strict=True))
        log_x, log_y = (axis.is_log and 0 < 8 * v[0] < v[-1] for axis, v in zip(axes, (x, y), strict=True))
        first, second = (each.estimate for each in pair.margins)
        self.plane = Plane(x, y, pair.labels[0], pair.labels[1], (first, second), log_x, log_y)

    @cached_property
    def states(self) -> Array:
        pair, (first, second) = self.pair, self._positions
        return (pair.states if self._drop is None else pair.surface.on_grid(first, second, self._drop))[self._kept]

    def smoothed(self, heights: Array) -> Array:
        if self.fine is self.coarse:
            return heights
        return RectBivariateSpline(*self.coarse, np.maximum(heights, -1e6))(*self.fine)

    def of_units(self, chosen: Array) -> list[Array]:
        visited = self.pair.visit(self.states)
        heights = unit_curves(visited, self.pair.margins[0].units, visited.positions, chosen)
        return [self.smoothed(each.reshape(self.states.shape[:2])) for each in heights.T]

    @property
    def pooled(self) -> Array:
        return self.smoothed(self.states[..., -1])

    @property
    def region(self) -> Array:
        """The heights whose contours are the joint regions."""
        return self.smoothed(self._region)

    def cuts_off(self, drop: float) -> bool:
        """Return whether a region meets an edge of the grid that its focus can pass."""
        return any(
            t[end] != margin.focus.limits[end] and self._region.take(end, k).max() > -drop
            for k, (margin, t) in enumerate(zip(self.pair.margins, self.coarse, strict=True))
            for end in (0, -1)
        )


def _name(units: Units, unit: Any) -> str:
    name = label(units.labels[unit])
    noun = units.labels.name if units.noun == "group" and units.labels.name else units.noun
    return shortened(f"{noun} {name}" if name.isdigit() else name)


def _chosen(pair: PairAnalysis, wanted: Any) -> Array:
    if wanted is None:
        conflict = pair.conflict[: len(pair.margins[0].units)]
        top = largest(conflict, 3)
        return top[conflict[top] > max(0.3 * conflict[top[0]], NO_CONFLICT)]
    chosen = pair.margins[0].units.find(wanted)
    if len(chosen) > _MOST_NAMED:
        raise ValueError(f"That names {len(chosen):,} units, and at most {_MOST_NAMED} can be shown. Name fewer.")
    return chosen


@quiet
def contour_picture(pair: PairAnalysis, alpha: float, highlight: Any, with_units: bool = True) -> ContourPicture:
    units, reference = pair.margins[0].units, pair.reference.contour
    shaded = reference.drop(alpha)
    outlined = with_units and pair.drawn_to is None and 1 < len(units) <= _FEW_GROUPS and units.sizes.mean() > 1
    drawn = pair if pair.drawn_to else replace(pair, drawn_to=pair.deepest)
    # Each of m like groups has a support √m times as wide as the pooled one. With random effects it hardly closes.
    widened = outlined and not pair.margins[0].source.likelihood.structure.dispersions
    drop = max(BEYOND_REGION * shaded, pair.deepest, reference.drop_at(np.sqrt(12 * len(units))) * widened)
    grid = _SmoothedGrid(drawn, None if drop == pair.deepest else drop)
    levels = {f"{100 * (1 - each):g}%": reference.drop(each) for each in (0.5, 0.2) if each > alpha}
    levels[f"{100 * (1 - alpha):g}%"] = shaded
    warning = None
    if pair.method == "estimated":
        warning = "Other parameters are held at their estimates, so these regions are too narrow."
    picture = ContourPicture(grid.plane, grid.region, levels, grid.cuts_off(shaded), warning=warning)
    if outlined:
        chosen = np.arange(len(units)) if highlight is None else _chosen(drawn, highlight)
        layers = [Layer(_name(units, unit), each) for unit, each in zip(chosen, grid.of_units(chosen), strict=True)]
        return replace(picture, outlines=layers, support=SUPPORT)
    if not with_units:
        return picture
    moves = pair.shifts
    named, dots = _chosen(drawn, highlight), moves + grid.plane.estimate
    distances = np.hypot(*(moves / [each.profile.step for each in pair.margins]).T)
    furthest = largest(distances, _MOST_DOTS)
    if highlight is None:
        named = named[distances[named] > 0.2]  # any nearer, and the dot is lost under the estimate
    return replace(
        picture,
        dots=dots[np.setdiff1d(furthest, named)],
        named={_name(units, unit): dots[unit] for unit in named if np.isfinite(dots[unit]).all()},
        noun=units.noun,
    )


@quiet
def unit_panels(pair: PairAnalysis, wanted: Any) -> tuple[Plane, list[Layer], Array, float]:
    """Return the surfaces of some units, of the rest together and of all, and the 95% region's heights and drop."""
    units, grid = pair.margins[0].units, _SmoothedGrid(pair)
    chosen = np.arange(len(units)) if wanted is None and len(units) <= 5 else _chosen(pair, wanted)
    layers = [Layer(_name(units, unit), each) for unit, each in zip(chosen, grid.of_units(chosen), strict=True)]
    if len(chosen) < len(units):
        rest = grid.pooled - np.sum([each.heights for each in layers], axis=0)
        layers.append(Layer(f"the other {counted(len(units) - len(chosen), units.noun)}", rest))
    return (
        grid.plane,
        [*layers, Layer("pooled: their sum", grid.pooled)],
        grid.region,
        pair.reference.contour.drop(0.05),
    )
