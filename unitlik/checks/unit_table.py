"""The table of units: what each one's curve does at the estimate, and where it peaks.

A unit's pull is its slope over the root of the total curvature, and its information is its share of that curvature.
Its conflict is how far its curve rises above its height at the estimate. Peaks and supports are found on piecewise
Chebyshev interpolants of the curves (Trefethen 2013), so the searches evaluate no likelihood.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import elementwise

from unitlik.checks.leave_out import QuadraticExpansion
from unitlik.checks.shifts import shift_without_penalty, shifts
from unitlik.errors import SearchError
from unitlik.focus.base import Focus, LinearFocus
from unitlik.inference.curve import Curve, unit_blocks, unit_curves
from unitlik.inference.intervals import level_set
from unitlik.inference.penalty_curve import with_penalty
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.units import Units
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.chebyshev import Panel, approximate
from unitlik.numerics.chebyshev import nodes as chebyshev_nodes
from unitlik.numerics.differences import stencil_weights

# With more units than this, each has too little information to peak nearby, so only the plotted range is searched.
FEW_UNITS = 100
# Far out, any count or binary row finds a value that suits it, and its conflict would be only its residual.
_FEW_COUNTS = 20
SUPPORT = 2.0
_SEARCHED_TOGETHER = 10_000
_MANY_TERMS = 50_000
_WIDEST = 64  # standard errors
# How often a panel may be split. An unbounded ratio is drawn over hundreds of standard errors, and turns within one.
_SPLITS, _SPLITS_IF_LONG = 3, 7
_LEVEL = 1e-7  # curves that differ by less are level
# Below this total curvature per squared step, no unit has a share of the information.
_LEAST_CURVATURE = 1e-5
# A smaller pull is rounding, and is shown as 0.
_NO_PULL = 1e-11
# The errors allowed in interpolating the pooled curve and the units' curves, in log-likelihood units.
_POOLED_ERROR, _UNIT_ERROR = 1e-7, 1e-5
# How precisely peaks and the ends of supports are found, as shares of the range searched.
_PEAK_PRECISION, _END_PRECISION = 1e-9, 1e-11
# A share of the way from a panel's end to its next node.
_JUST_INSIDE = 1e-3


@quiet
def unit_table(
    curve: Curve, expansion: QuadraticExpansion, span: tuple[float, float], term_of_row: Array | None
) -> pd.DataFrame:
    """Return a row per unit, and a last one for any separate penalty. `span` is the plotted range, in positions."""
    profile, data_units = expansion.profile, expansion.units
    curve, units = with_penalty(curve, data_units)
    # Under separation a curved focus has level sets with many branches, and its profile has kinks where they cross.
    branching = bool(profile.mode.flat.size) and not isinstance(curve.focus, LinearFocus)
    panels = _search_panels(curve, units, span, branching)
    nodes = _joined([panel.nodes for panel in panels])
    stencil, to_derivatives = _stencil(curve, span)
    shape = np.empty((6, len(units)))
    waiting: list[tuple[Array, Array]] = []
    for which, values in _at_nodes(curve, units, panels, stencil):
        shape[:2, which] = to_derivatives @ np.nan_to_num(values[len(nodes) :], neginf=0)
        shape[2:, which], curved = _if_straight(values[: len(nodes)], nodes)
        # A search costs the same for a few curves as for thousands, so those that need one are collected first.
        waiting.append((which.start + curved, values[: len(nodes), curved]))
        if which.stop == len(units) or sum(len(each) for each, _ in waiting) > _SEARCHED_TOGETHER:
            places, heights = (np.concatenate(each, axis=-1) for each in zip(*waiting, strict=True))
            shape[2:, places], waiting = _scan(heights, panels, density=16 if len(units) <= 2000 else 1), []
    slope, curvature, peak, lower, upper, conflict = shape

    total = curvature.sum()
    informative = abs(total) > _LEAST_CURVATURE and not profile.is_flat
    # In place, since a million units make each column large.
    slope /= np.sqrt(-total) if informative and total < 0 else 1
    slope[np.abs(slope) < _NO_PULL] = 0
    curvature /= total
    is_pulled = np.isfinite(curve.peak) and not (profile.mode.fits_perfectly and curve.peak == profile.peak)
    slope[:], curvature[:] = slope if is_pulled else 0, curvature + 0.0 if informative else 0
    least, most = range_of_values(curve)
    for t in (peak, lower, upper):
        t[:] = np.where(np.isfinite(t), curve.focus.axis.value(t), np.where(t < 0, least, most))
    names = "n", "pull", "information", "peak", "lower", "upper", "conflict", "shift"
    shift = shifts(expansion, term_of_row, conflict[: len(data_units)])
    shift = shift if units is data_units else np.append(shift, shift_without_penalty(profile))
    columns = dict(zip(names, [units.sizes, *shape, shift], strict=True))
    return pd.DataFrame(columns, index=units.labels, copy=False)


def _joined(parts: list[Array]) -> Array:
    """Neighbouring panels share a node."""
    return np.concatenate([parts[0][:1], *(part[1:] for part in parts)])


def _at_nodes(curve: Curve, units: Units, panels: list[Panel], stencil: Array) -> Iterable[tuple[slice, Array]]:
    """Return blocks of units, with their curves at the nodes and then at the stencil."""
    if panels[0].values.ndim == 1:  # the panels hold only the pooled curve
        return unit_blocks(curve, units, np.r_[_joined([panel.nodes for panel in panels]), stencil])
    return [
        (slice(0, len(units)), np.r_[_joined([panel.values for panel in panels]), unit_curves(curve, units, stencil)])
    ]


def range_of_values(curve: Curve) -> tuple[float, float]:
    """Return the least and the most that the focus can be, such as 0 and infinity for a risk ratio."""
    axis = curve.focus.axis
    (least, most), inside = axis.value(curve.focus.limits), axis.value(curve.anchor)
    # Past a pole, as of 1 / x, the axis comes back from the other side.
    return least if least <= inside else -np.inf, most if most >= inside else np.inf


def _stencil(curve: Curve, span: tuple[float, float]) -> tuple[Array, Array]:
    """Return positions around the estimate, and weights that give slope and curvature per step from them.

    An infinite estimate has no curvature, so its stand-in is the end of the 2-unit support.
    """
    centre, axis = curve.peak, curve.focus.axis
    if np.isinf(centre):
        ends = [end.position for piece in level_set(curve, SUPPORT) for end in piece if end.reason == "crossed"]
        centre = min(ends, key=lambda t: abs(t - curve.anchor), default=curve.anchor)
    step = min(curve.step, (span[1] - span[0]) / 4)
    offsets = np.arange(-2, 3) * 0.02
    room = np.array([centre - span[0], span[1] - centre]) / step
    if room.min() < 0.05 and np.isfinite(curve.peak):
        offsets = np.arange(5) * (0.005 if room[1] > room[0] else -0.005)
    stencil = centre + step * offsets
    # Curvature is not the same on every scale, and users mean the scale that they see.
    seen = (axis.value(stencil) - axis.value(centre)) / (step * axis.rate(centre))
    seen = seen if np.isfinite(seen).all() and len(set(seen)) == 5 else offsets
    return stencil, stencil_weights(seen)[1:3]


def searches_widely(likelihood: Likelihood, focus: Focus, units: Units) -> bool:
    """Return whether the units are few and strong enough to be followed to their own peaks."""
    is_single = units.noun == "row" or (units.noun == "patient" and not focus.flat_levels)
    if is_single and likelihood.structure.dispersion is None:
        # Far from the estimate a multimodal likelihood has many local maxima, which take too long to follow.
        return len(units) <= _FEW_COUNTS and not len(likelihood.starts())
    return len(units) <= FEW_UNITS


def _search_panels(curve: Curve, units: Units, span: tuple[float, float], branching: bool) -> list[Panel]:
    """Cover the range to be searched with panels on which the units' curves are polynomials."""
    # No polynomial fits a curve with kinks, so refining would only spend costly searches.
    has_kinks = branching or curve.likelihood.hints.smooth is False
    is_wide = not branching and searches_widely(curve.likelihood, curve.focus, units)

    def heights(t: Array) -> Array:
        return unit_curves(curve, units, t) if is_wide else curve.pooled(t)

    def cover(lower: float, upper: float) -> list[Panel]:
        splits = _SPLITS_IF_LONG if upper - lower > _WIDEST * curve.step else _SPLITS
        effort: dict[str, Any] = {"splits": 0, "sizes": (17,)} if has_kinks else {"splits": splits}
        return approximate(heights, lower, upper, _UNIT_ERROR if is_wide else _POOLED_ERROR, **effort)

    if not is_wide:
        return cover(*span)
    panels = cover(*_first_range(curve, len(units), span))
    # Each of m like units has a support 2√m standard errors wide. Further out, other local maxima are slow to follow.
    widest = _WIDEST if curve.likelihood.concave else min(4 + 7 * np.sqrt(len(units)), _WIDEST)
    deepest = _WIDEST**2 / 2
    if not (curve.likelihood.concave or curve.focus.flat_levels or curve.focus.is_formula):
        # An average over rows gets far out only as the rows' means near their limits, where every search is slow.
        widest = min(4 + 3 * np.sqrt(len(units)), _WIDEST)
        deepest = min(widest**2, deepest)
    for side in (-1, 1):
        # The range searched ends where the path can no longer be followed, far outside any interval.
        with suppress(SearchError):
            while (edge := _next_edge(curve, panels, side, widest, deepest)) is not None:
                inner = panels[0].nodes[0] if side < 0 else panels[-1].nodes[-1]
                panels = cover(edge, inner) + panels if side < 0 else panels + cover(inner, edge)
    return panels


def _first_range(curve: Curve, count: int, span: tuple[float, float]) -> tuple[float, float]:
    """On large data one panel can hold all the supports of like units, which spares the passes of several."""
    if curve.likelihood.n_terms < _MANY_TERMS or not curve.likelihood.concave or curve.method != "profile":
        return span
    width = min(4 + 5 * np.sqrt(count), _WIDEST)
    lower, upper = ends = np.clip(curve.anchor + curve.step * np.array([-width, width]), *curve.focus.limits)
    with suppress(SearchError):
        if lower < span[0] and span[1] < upper and np.allclose(curve.pooled(ends), -(width**2) / 2, rtol=0.1):
            return lower, upper
    return span


def _next_edge(curve: Curve, panels: list[Panel], side: int, widest: float, deepest: float) -> float | None:
    """Return how far to search next on one side, or None if every support has ended or nothing is left."""
    outer = panels[0] if side < 0 else panels[-1]
    edge, at_edge = outer.nodes[0 if side < 0 else -1], outer.values[0 if side < 0 else -1]
    highest = np.max([panel.values.max(axis=0) for panel in panels], axis=0)
    still_open = (at_edge > highest - SUPPORT) & (np.ptp(outer.values, axis=0) > _LEVEL)
    distance = side * (edge - curve.anchor) / curve.step
    if not still_open.any() or distance > 0.9 * widest or at_edge.sum() < -deepest / 2:
        return None
    further = curve.anchor + side * curve.step * min(max(4 * distance, 4), widest)
    further = float(np.clip(further, *curve.focus.limits))
    if further in curve.focus.limits and not curve.focus.flat_levels:
        further = edge + 0.75 * (further - edge)  # a risk difference reaches ±1 only as coefficients run to infinity
    # Go only as far as the likelihood stays above -deepest, and stop once that adds little.
    for _ in range(5):
        if side * (further - edge) < 0.1 * curve.step:
            break
        if curve.pooled(np.array([further]))[0] > -deepest:
            return further
        further = (further + edge) / 2
    return None


def _if_straight(values: Array, nodes: Array) -> tuple[tuple[Array, ...], Array]:
    """Return what `_scan` would for curves that are slight and nearly straight, and which curves are not."""
    slopes, rise = np.diff(values, axis=0) / np.diff(nodes)[:, None], values[-1] - values[0]
    steady = (slopes * rise).min(axis=0) > 0.5 * rise**2 / (nodes[-1] - nodes[0])
    straight = steady & (np.abs(rise) > _LEVEL) & (np.abs(rise) < SUPPORT)
    far = np.full(len(rise), np.inf)
    return (np.copysign(far, rise), -far, far, np.maximum(values[[0, -1]].max(axis=0), 0)), np.flatnonzero(~straight)


def _scan(values: Array, panels: list[Panel], density: int) -> tuple[Array, Array, Array, Array]:
    """Return the peak, the ends of the support and the height of curves, from their values (K, m) at the nodes.

    Each is bracketed among the panels' polynomials at `density` points for each node, and then refined.
    """
    nodes: list[Array] = []
    exact, heights = _interpolant(values, panels), []
    for panel, own in zip(panels, _by_panel(values, panels), strict=True):
        # The point just inside each end shows a curve that turns before it gets there.
        inside = panel.nodes[[0, -1]] + _JUST_INSIDE * (panel.nodes[[1, -2]] - panel.nodes[[0, -1]])
        finer = np.union1d(inside, chebyshev_nodes(panel.nodes[0], panel.nodes[-1], density * (len(own) - 1) + 1))
        first = int(bool(nodes))  # neighbours share a node
        nodes.append((finer if panel.resolved else panel.nodes)[first:])
        heights.append((panel.weights(finer) @ own if panel.resolved else own)[first:])
    return _features(np.concatenate(heights), np.concatenate(nodes), exact)


def _features(values: Array, nodes: Array, exact: Callable[[Array, Array], Array]) -> tuple[Array, Array, Array, Array]:
    best, height = values.argmax(axis=0), values.max(axis=0)
    peak = np.where(values[0] > values[-1] + _LEVEL, -np.inf, np.inf)
    inner = np.flatnonzero(np.maximum(values[0], values[-1]) < height - _LEVEL)
    if len(inner):
        bracket = nodes[best[inner] - 1], nodes[best[inner]], nodes[best[inner] + 1]
        tolerances = {"xatol": _PEAK_PRECISION * (nodes[-1] - nodes[0]), "xrtol": 0}
        found = elementwise.find_minimum(lambda t, unit: -exact(t, unit), bracket, args=(inner,), tolerances=tolerances)
        peak[inner] = np.where(found.success, found.x, bracket[1])
        height[inner] = np.fmax(height[inner], -found.f_x)

    ends = []
    for side, ordered, places in ((-1, values, nodes), (1, values[::-1], nodes[::-1])):
        end = np.full(values.shape[1], side * np.inf)
        closed = np.flatnonzero(ordered[0] < height - SUPPORT)
        if len(closed):
            within = ordered[:, closed] >= height[closed] - SUPPORT
            first = within.argmax(axis=0)
            # A peak so sharp that no node is within its support is its own inner bracket.
            inside = np.where(within.any(axis=0), places[first], peak[closed])
            outside = np.where(within.any(axis=0), places[first - 1], places[0])
            found = elementwise.find_root(
                lambda t, unit, cut: exact(t, unit) - cut,
                (np.minimum(inside, outside), np.maximum(inside, outside)),
                args=(closed, height[closed] - SUPPORT),
                tolerances={"xatol": _END_PRECISION * (nodes[-1] - nodes[0])},
            )
            end[closed] = np.where(found.success, found.x, inside)
        ends.append(end)
    return peak, ends[0], ends[1], np.maximum(height, 0)


def _by_panel(values: Array, panels: list[Panel]) -> list[Array]:
    firsts = np.cumsum([0, *(len(panel.nodes) - 1 for panel in panels)])
    return [values[first : last + 1] for first, last in pairwise(firsts)]


def _interpolant(values: Array, panels: list[Panel]) -> Callable[[Array, Array], Array]:
    """Return a function that evaluates each of some units' curves at a position of its own."""
    breaks, parts = [panel.nodes[0] for panel in panels[1:]], _by_panel(values, panels)

    def evaluate(t: Array, unit: Array) -> Array:
        result, place = np.empty(len(t)), np.searchsorted(breaks, t)
        for number in np.unique(place):
            here = place == number
            own = parts[number][:, unit[here].astype(int)]
            result[here] = np.einsum("uk,ku->u", panels[number].weights(t[here]), own)
        return result

    return evaluate
