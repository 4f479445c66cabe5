"""`Surface`: each unit's log-likelihood for two foci at once, and the joint region that they add up to."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from unitlik.checks.analysis import check_cells, focus_values
from unitlik.checks.findings import METHOD_NAMES, about_pair, estimate_text
from unitlik.checks.pair import PairAnalysis
from unitlik.checks.selection import largest
from unitlik.display.text import Summary, aligned
from unitlik.inference.curve import unit_curves
from unitlik.inference.intervals import Interval, Pieces, level_set
from unitlik.inference.pair_reference import UNSTRETCHED, PairReference
from unitlik.inference.penalty_curve import with_penalty
from unitlik.inference.reference import LikelihoodRatioTest
from unitlik.inference.surface import SurfaceProfile
from unitlik.numerics.arrays import Array
from unitlik.numerics.progress import shows_progress
from unitlik.results.contributions import Contributions
from unitlik.wording import counted, interval_text, number

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_SLICES = 2000


def _points(first: Any, second: Any = None) -> Array:
    """Return a pair, a list of pairs, or the two foci's values side by side, as (m, 2)."""
    try:
        points = np.array(first, float, ndmin=2) if second is None else np.c_[tuple(np.broadcast_arrays(first, second))]
    except (TypeError, ValueError):
        points = np.empty(0)
    if points.ndim != 2 or points.shape[1] != 2:
        raise ValueError("A point is a value of each focus, such as (0.1, 2.0). Give one, or a list of them.")
    return focus_values(points.ravel(), "Each point").reshape(-1, 2)


class Region:
    """The pairs of values at which a surface is within `drop` of its peak. Ask with ``(a, b) in region``.

    If the fit is much less sure of one focus than its likelihood is, a confidence region is stretched along that one.
    """

    def __init__(self, pair: PairAnalysis, surface: SurfaceProfile, drop: float, reference: PairReference) -> None:
        self._pair, self._surface, self._drop, self._reference = pair, surface, drop, reference

    @property
    def drop(self) -> float:
        """How far below its peak the surface is on the edge, before any stretch."""
        return self._drop

    def contains(self, first: Any, second: Any = None) -> bool:
        """Return whether one point is in the region."""
        return bool(_height(self._pair, self._surface, self._reference, first, second) >= -self.drop)

    __contains__ = contains

    @cached_property
    def _pieces(self) -> list[Pieces]:
        return [
            level_set(each, self._reference.margin_drop(k, self.drop)) for k, each in enumerate(self._surface.profiles)
        ]

    @cached_property
    def bounds(self) -> tuple[Interval, Interval]:
        """How far the region reaches in each focus. These intervals hold at once, so each is wider than its own."""
        first, second = (Interval.on_axis(self._pieces[k], self._surface.profiles[k].focus.axis) for k in (0, 1))
        return first, second

    @property
    @shows_progress
    def boundary(self) -> pd.DataFrame:
        """Points on the edge, in order round it. An unbounded region has only the part that is within the grid."""
        window = np.array([(t.min(), t.max()) for t in self._pair.positions])
        points = self._surface.outline(self.drop, window)
        if (k := self._reference.stretched) is not None:
            ends = np.array([self._pieces[k][0][0].position, self._pieces[k][-1][1].position])
            points[:, k] = self._reference.outwards(k, points[:, k], np.where(np.isinf(ends), window[k], ends))
        values = [each.focus.axis.value(t) for each, t in zip(self._pair.margins, points.T, strict=True)]
        return pd.DataFrame(np.transpose(values), columns=self._pair.labels)

    def __repr__(self) -> str:
        reach = [f"{name} in {each!r}" for name, each in zip(self._pair.labels, self.bounds, strict=True)]
        stretched = ", stretched" * (self._reference.stretched is not None)
        return f"<Region within {self.drop:.4g} of the peak{stretched}: {', '.join(reach)}>"


def _height(pair: PairAnalysis, surface: SurfaceProfile, reference: PairReference, first: Any, second: Any) -> float:
    points = _points(first, second)
    if len(points) != 1:
        raise ValueError("Give one point, such as (0, 0). Ask once for each.")
    return float(surface.at(np.transpose(reference.inwards(pair.to_positions(points, surface).T)))[0, -1])


class Surface:
    """The units' surfaces for two foci. It never changes, and what it returns is yours to change.

    Make one with ``results.contributions((first, second))``.

    Examples
    --------
    >>> import statsmodels.api as sm, statsmodels.formula.api as smf
    >>> crime = sm.datasets.statecrime.load_pandas().data
    >>> s = smf.ols("murder ~ poverty + urban", crime).fit().contributions(("poverty", "urban"))
    >>> s.pooled.shape
    (41, 41)
    >>> (0.7, 0.0) in s.conf_region()
    False
    >>> s.units["conflict"].idxmax()
    'District of Columbia'
    """

    _pair: PairAnalysis

    def __init__(self, pair: PairAnalysis) -> None:
        pair.surface  # noqa: B018 - a search that fails should do so in the call that asked for it
        vars(self)["_pair"] = pair

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A Surface cannot be changed. Call contributions() again for another.")

    @property
    def focus(self) -> tuple[str, ...]:
        """The names of the two quantities of interest."""
        return tuple(self._pair.labels)

    @property
    def method(self) -> str:
        """How the other parameters were removed."""
        return self._pair.method

    @property
    def estimate(self) -> tuple[float, ...]:
        """Where the pooled surface peaks."""
        return tuple(each.estimate for each in self._pair.margins)

    @property
    def margins(self) -> tuple[Contributions, ...]:
        """Each focus's own profile curves, with their intervals and checks."""
        return tuple(Contributions(each) for each in self._pair.margins)

    @property
    def grid(self) -> tuple[Array, ...]:
        """The default values of each focus."""
        return tuple(self._pair.values(self._pair.positions))

    def _grid_index(self) -> pd.MultiIndex:
        return pd.MultiIndex.from_product(self.grid, names=self.focus)

    def _surfaces(self, states: Array, columns: pd.MultiIndex, wanted: Any) -> pd.DataFrame:
        visited, units = with_penalty(self._pair.visit(states), self._pair.margins[0].units)
        chosen = None if wanted is None else units.find(wanted)
        labels = units.labels.copy() if chosen is None else units.labels[chosen]
        return pd.DataFrame(unit_curves(visited, units, np.arange(len(columns)), chosen).T, labels, columns, copy=False)

    @shows_progress
    def at(self, first: Any, second: Any = None, *, units: Any = None) -> pd.DataFrame:
        """Return the units' surfaces at any points, as units × points. Each is 0 at the estimate.

        Parameters
        ----------
        first, second
            A pair of values or a list of pairs; or each focus's values, which are paired in order.
        units
            A label or a list of labels, for those units alone.
        """
        pair, points, margin = self._pair, _points(first, second), self._pair.margins[0]
        known = with_penalty(margin.profile, margin.units)[1]
        check_cells(len(known if units is None else known.find(units)), len(points))
        if len(np.unique(points[:, pair.surface.held])) > _MOST_SLICES:
            raise ValueError(
                f"at() takes up to {_MOST_SLICES:,} scattered points. For more, pass grid= and read .surfaces."
            )
        columns = pd.MultiIndex.from_arrays(points.T, names=self.focus)
        return self._surfaces(pair.surface.at(pair.to_positions(points, pair.surface)), columns, units)

    @property
    @shows_progress
    def surfaces(self) -> pd.DataFrame:
        """The units' surfaces at every point of the grid, as units × points, built each time it is asked for."""
        columns = self._grid_index()
        check_cells(len(self._pair.margins[0].units), len(columns))
        return self._surfaces(self._pair.states, columns, None)

    curves = surfaces

    @property
    @shows_progress
    def pooled(self) -> pd.DataFrame:
        """The sum of the units' surfaces, with a row for each value of the first focus and a column for the second."""
        rows, columns = (pd.Index(values, name=name) for values, name in zip(self.grid, self.focus, strict=True))
        return pd.DataFrame(self._pair.states[..., -1], rows, columns, copy=True)

    @property
    @shows_progress
    def path(self) -> pd.DataFrame:
        """The other parameters at each point of the grid."""
        names = self._pair.surface.likelihood.names
        path = pd.DataFrame(self._pair.states[..., :-1].reshape(-1, len(names)), self._grid_index(), names, copy=True)
        return path.loc[:, ~path.columns.isin(self.focus)]

    @shows_progress
    def to_frame(self) -> pd.DataFrame:
        """Return the surfaces in long form, with the columns ``unit``, ``first``, ``second`` and ``loglik``."""
        surfaces = self.surfaces
        first, second = (np.tile(surfaces.columns.get_level_values(k), len(surfaces)) for k in (0, 1))
        unit = surfaces.index.to_flat_index().repeat(surfaces.shape[1])
        return pd.DataFrame({"unit": unit, "first": first, "second": second, "loglik": surfaces.to_numpy().ravel()})

    @property
    @shows_progress
    def units(self) -> pd.DataFrame:
        """A row per unit: n, conflict (its highest point near the region), and its pull and shift on each focus."""
        return self._pair.full_table.copy()

    def support(self, drop: float = 2) -> Region:
        """Return the region in which the pooled surface, as drawn, is within `drop` of its peak."""
        if not 0 < drop < np.inf:
            raise ValueError(f"drop must be a positive number of log-likelihood units, such as 2, not {drop!r}.")
        return Region(self._pair, self._pair.surface, float(drop), UNSTRETCHED)

    def conf_region(self, alpha: float = 0.05) -> Region:
        """Return the joint confidence region: the pairs of values that :meth:`test` does not reject."""
        pair = self._pair
        return Region(pair, pair.profile, pair.reference.contour.drop(alpha), pair.reference)

    @shows_progress
    def conf_int(self, alpha: float = 0.05) -> tuple[Interval, Interval]:
        """Return how far the joint region reaches in each focus. For one focus alone, use `margins`."""
        return self.conf_region(alpha).bounds

    def test(self, first: Any, second: Any = None) -> LikelihoodRatioTest:
        """Test that the foci equal a pair of values. The statistic is χ²(2), or F(2, df) with a free dispersion."""
        pair = self._pair
        return pair.reference.contour.test(-_height(pair, pair.profile, pair.reference, first, second))

    @shows_progress
    def summary(self, alpha: float = 0.05) -> Summary:
        """Return the estimates, the joint region, the units in most conflict and whatever limits trust."""
        pair, region, level = self._pair, self.conf_region(alpha), f"{100 * (1 - alpha):g}%"
        source, units, table = pair.margins[0].source, pair.margins[0].units, pair.table
        rule = f"within {number(region.drop)} of the peak, by {pair.reference.contour.describe(alpha)}"
        if (k := pair.reference.stretched) is not None:
            rule += f"; stretched along {pair.labels[k]} by {pair.reference.margins[k].describe(alpha)}"
        facts = [
            ("Model", source.description),
            ("Method", METHOD_NAMES[pair.method]),
            ("Units", counted(len(units), units.noun)),
            (f"{level} joint region", rule),
        ]
        for order, margin, reach in zip(("First", "Second"), pair.margins, region.bounds, strict=True):
            alone = interval_text(margin.conf_int(alpha).pieces)
            text = f"{estimate_text(margin)}; the region reaches {interval_text(reach.pieces)}; by itself {alone}"
            facts.append((f"{order} focus", f"{margin.focus.label} = {text}"))
        top = largest(table["conflict"].to_numpy(), 5)
        shown = (
            table.iloc[top].apply(aligned).set_axis(["n", "conflict", "pull 1", "pull 2", "shift 1", "shift 2"], axis=1)
        )
        notes = [*about_pair(pair, region.bounds), *pair.reference.contour.notes, *source.notes]
        return Summary(
            f"Contributions to {' and '.join(self.focus)}", facts, shown, notes, "The units in most conflict:"
        )

    @shows_progress
    def plot(self, ax: "Axes | None" = None, *, alpha: float = 0.05, highlight: Any = None) -> "Axes":
        """Draw the pooled surface's contours and the joint region, with the units.

        A few groups are each outlined where they are within 2 of their own peak. Other units are dots, at
        where the estimate would move without them.

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.
        alpha
            The shaded region has confidence 1 - alpha.
        highlight
            The units to name. The default is those in most conflict.
        """
        from unitlik.display.contours import draw_contours
        from unitlik.display.frames.surfaces import contour_picture

        return draw_contours(contour_picture(self._pair, alpha, highlight), ax)

    @shows_progress
    def plot_units(self, units: Any = None) -> "Figure":
        """Draw a panel for each of some units, one for the sum of the rest, and one for the pooled surface.

        The default is the units in most conflict.
        """
        from unitlik.display.contours import draw_panels
        from unitlik.display.frames.surfaces import unit_panels

        return draw_panels(*unit_panels(self._pair, units))

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def __repr__(self) -> str:
        units, (first, second) = self._pair.margins[0].units, self.estimate
        return f"<Surface of {len(units):,} units for {' and '.join(self.focus)}: estimate ({first:.6g}, {second:.6g})>"
