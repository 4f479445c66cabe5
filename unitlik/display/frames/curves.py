"""What the contribution plot and the plot of the path show."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from unitlik.checks.analysis import GRID_SIZE, Analysis, focus_values
from unitlik.checks.decisive import null_of
from unitlik.checks.method_notes import plot_warning
from unitlik.checks.plain_words import effect_of
from unitlik.checks.posterior import holds_prior, prior_and_posterior
from unitlik.checks.selection import IdenticalCurves, kind_of, largest
from unitlik.checks.tolerances import INTERPOLATED
from unitlik.checks.unit_table import SUPPORT
from unitlik.checks.verdict import LEVEL, headline, judgement_of
from unitlik.display.curves import CurvePicture, Rest, Shifts
from unitlik.display.path import draw_path
from unitlik.display.style import shortened
from unitlik.errors import suggestion
from unitlik.inference.curve import unit_curves
from unitlik.inference.penalty_curve import penalty_curve, with_penalty
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.units import Units, constant_within, group_rows
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.chebyshev import approximate
from unitlik.numerics.tolerances import TINY
from unitlik.wording import counted, label

MOST_CURVES = 250
MOST_ROWS = 1000
MOST_HUES = 12
_FEW_CURVES = 30
_EXTREMES = 6
_BINS = 41
_MOST_COLOURED = 6
_ALL_LABELLED = 8
# An unnamed curve is marked with its count only if it stands for this share of the units, and for this many.
_COUNTED_SHARE, _LEAST_COUNTED = 0.1, 5


def interval_name(alpha: float) -> str:
    return f"{100 * (1 - alpha):g}% interval"


def _log_x(analysis: Analysis, x: Array) -> bool:
    return analysis.focus.axis.is_log and x[0] > 0 and x[-1] > 4 * x[0]


def _positions(analysis: Analysis, alpha: float, also: Array) -> Array:
    """Return where to draw: the user's grid, or the default one widened to what else must be seen."""
    if analysis.given_grid is not None:
        return np.unique(analysis.positions[np.isfinite(analysis.positions)])
    curve, (lower, upper) = analysis.curve, analysis.span
    if alpha < 0.05:
        ends = analysis.to_positions(np.ravel(analysis.pieces(alpha)))
        also = np.r_[also, ends[np.abs(ends - curve.anchor) < 30 * curve.step]]
    if len(analysis.units) <= 20 and analysis.units.sizes.mean() > 1:
        # A few strong units are worth seeing to their own peaks, as long as the pooled curve stays legible.
        peaks = analysis.to_positions(analysis.table["peak"].to_numpy())
        also = np.r_[also, peaks[np.abs(peaks - (lower + upper) / 2) < 1.3 * (upper - lower)]]
    if ((also >= lower) & (also <= upper)).all():
        return analysis.positions
    margin = 0.05 * np.ptp(np.r_[also, lower, upper])
    wide = np.clip([min(lower, also.min() - margin), max(upper, also.max() + margin)], *curve.focus.limits)
    return np.unique(np.r_[np.linspace(wide[0], wide[1], GRID_SIZE), analysis.positions[::2]])


def _curves(analysis: Analysis, units: Units, t: Array, chosen: Array | None) -> Array:
    """Return some units' curves, (m, K), from a few passes over the rows where the rows are many."""

    def exact(at: Array) -> Array:
        return unit_curves(analysis.curve, units, at, chosen)

    analysis.curve.path(t)  # all the positions at once, so that a costly path is interpolated
    if units.codes is not None and len(units.codes) > 20_000:
        panel = approximate(exact, t[0], t[-1], INTERPOLATED, splits=0)[0]
        if panel.resolved:
            return panel(t).T
    return exact(t).T


def _hue_codes(analysis: Analysis, hue: Any) -> tuple[Array, list[str]]:
    """Return each unit's level of `hue`, given per row as `by` is, or per unit."""
    units, source = analysis.units, analysis.source
    if np.ndim(hue) == 1 and len(hue) == len(units) != len(source.rows.labels):
        values = hue.reindex(units.labels) if isinstance(hue, pd.Series) else pd.Series(list(hue))
        codes, levels = pd.factorize(values, sort=True)
        if codes.min() < 0:
            raise ValueError("hue is missing for some units. Give a value for each label of .units.")
    else:
        by_row, levels = group_rows(source.rows, hue, "hue")
        unit_of_row = units.of_term if source.term_of_row is None else units.of_term[source.term_of_row]
        codes = constant_within(by_row, unit_of_row, len(units))
        if codes is None:
            raise ValueError("hue varies within a unit, so it cannot colour the unit's curve. Add it to by=.")
    if len(levels) > MOST_HUES:
        raise ValueError(
            f"hue has {len(levels):,} levels, and at most {MOST_HUES} can be told apart. "
            "Bin it, for example with pandas.qcut, or use highlight=."
        )
    name = f"{hue} = " if isinstance(hue, str) and not all(isinstance(level, str) for level in levels) else ""
    return codes, [shortened(f"{name}{label(level)}") for level in levels]


def highlighted(analysis: Analysis, highlight: Any) -> Array:
    """Return the positions of the data's units among some labels. A penalty is always marked."""
    chosen = with_penalty(analysis.profile, analysis.units)[1].find(highlight)
    return chosen[chosen < len(analysis.units)]


def named_classes(
    analysis: Analysis, identical: IdenticalCurves, highlight: Any, alpha: float = LEVEL
) -> dict[int, int]:
    """Return the classes to name, each with the unit whose label it shows."""
    if highlight is None:
        return {
            identical.codes[unit]: identical.firsts[identical.codes[unit]]
            for unit in judgement_of(analysis, alpha).named[:_MOST_COLOURED]
        }
    chosen = highlighted(analysis, highlight)
    if len(chosen) > 30:
        raise ValueError(f"highlight names {len(chosen):,} units, and at most 30 can be labelled. Use hue=.")
    return {identical.codes[unit]: unit for unit in chosen[::-1]}


def _text(identical: IdenticalCurves, kind: int, unit: int | None) -> str:
    count = identical.counts[kind]
    times = f"×{count:,}" if count > 1 else ""
    if unit is None:
        return times
    name = label(identical.labels[unit])
    together = ", ".join(map(label, identical.alike(unit))) if count <= 4 else name
    name = together if len(together) <= 24 else name
    if name.replace(", ", "").replace(" #", "").isdigit():
        name = f"{kind_of(identical.labels, identical.noun, ',' in name)} {name}"
    return f"{shortened(name)}  {times}".strip()


@quiet
def curve_picture(
    analysis: Analysis,
    *,
    alpha: float,
    anchor: float | None,
    highlight: Any,
    hue: Any,
    rows: bool,
) -> CurvePicture:
    units, table, curve = analysis.units, analysis.table, analysis.curve
    pinned = np.empty(0) if anchor is None else analysis.to_positions(focus_values(anchor, "anchor"))
    if anchor is not None and not (len(pinned) == 1 and np.isfinite(pinned + curve.pooled(pinned)).all()):
        raise ValueError(f"anchor must be one value at which the likelihood of {analysis.focus.label} is not 0.")
    t = _positions(analysis, alpha, pinned)
    t = np.union1d(t, pinned)

    def placed(curves: Array, share: Array | float) -> Array:
        """Stand curves at their share of 2 at the estimate, or pin them to 0 at the anchor."""
        if anchor is None:
            return curves + SUPPORT * np.reshape(share, (-1,) + (1,) * (curves.ndim - 1))
        return curves - curves[..., t == pinned[0]]

    hues, hue_names = (np.full(len(units), -1), []) if hue is None else _hue_codes(analysis, hue)
    identical = analysis.identical if hue is None else analysis.identical.split(hues)
    conflict = table["conflict"].to_numpy()
    named = {} if hue is not None and highlight is None else named_classes(analysis, identical, highlight, alpha)
    many = len(identical.counts) > MOST_CURVES
    others = np.arange(len(identical.counts))
    if many:
        # As many from each side, so that the sum of the rest is not shifted by the choice alone.
        signed = (conflict * np.sign(table["pull"].to_numpy() + TINY))[identical.firsts]
        others = np.r_[largest(signed, _EXTREMES), largest(-signed, _EXTREMES)]
    drawn = pd.unique(np.r_[np.array(list(named), int), others])
    shown = identical.firsts[drawn]
    curves = _curves(analysis, units, t, shown)
    labelled = dict(zip(drawn, shown, strict=True)) | named if len(drawn) <= _ALL_LABELLED else named
    marked = set(drawn[identical.counts[drawn] >= max(_COUNTED_SHARE * len(units), _LEAST_COUNTED)])
    lines = pd.DataFrame(
        {
            "text": [
                _text(identical, each, labelled.get(each)) if each in labelled or each in marked else ""
                for each in drawn
            ],
            "named": np.isin(drawn, list(named)),
            "hue": hues[shown],
            "unit": [named.get(each, identical.firsts[each]) for each in drawn],
        }
    )
    pooled, penalty = curve.pooled(t), penalty_curve(curve, t)
    rest = []
    for level in np.unique(hues) if many else ():
        left = ~np.isin(identical.codes, drawn) & (hues == level)
        if left.any():
            spread = placed(_curves(analysis, units, t, _outermost(table, left)), 1 / len(units))
            total = pooled - penalty - identical.counts[drawn] @ curves if hue is None else _total(analysis, t, left)
            name = f"the other {left.sum():,}" if hue is None else f"other {hue_names[level]}"
            rest.append(Rest(name, spread.min(axis=0), spread.max(axis=0), placed(total, left.mean()), level))

    unnamed = identical.counts[drawn[~lines["named"]]].sum()
    beneath: dict[str, Any] = {}
    if rows:
        row_curves, owners = _rows_beneath(analysis, t, shown, lines["named"].to_numpy())
        beneath = {"rows": placed(row_curves, 1 / len(units) / np.bincount(owners)[owners]), "row_lines": owners}
    x, effect, own_choice = analysis.focus.axis.value(t), effect_of(analysis), highlight is not None or hue is not None
    densities = prior_and_posterior(curve, t, _log_x(analysis, x))
    return CurvePicture(
        x=x,
        x_label=str(effect) if effect.measure and effect.contrast else effect.measure or analysis.focus.label,
        y_label=f"{analysis.method} log-likelihood" + ("" if anchor is None else f", relative to {anchor:g}"),
        pooled=placed(pooled, 1.0),
        lines=lines,
        curves=placed(curves, 1 / len(units)),
        bold=(curves >= conflict[shown, None] - SUPPORT) | (len(drawn) > _FEW_CURVES) | many,
        interval=analysis.pieces(alpha),
        interval_name=interval_name(alpha),
        estimate=np.nan if analysis.is_undetermined else analysis.estimate,
        units_name=counted(unnamed, f"extreme {units.noun}") if many else counted(len(units), units.noun),
        log_x=_log_x(analysis, x),
        hue_names=hue_names,
        rest=rest,
        overlays={name: placed(y, 1.0) for name, y in densities.items()}
        | ({"penalty": placed(penalty, 0.0)} if analysis.is_penalised else {}),
        warning=plot_warning(analysis),
        verdict="" if own_choice else headline(analysis, alpha),
        null=null_of(analysis),
        shifts=_shifts(analysis, named) if many and not own_choice else None,
        pooled_name="pooled, prior included" if holds_prior(curve) else "likelihood" if densities else "pooled",
        **beneath,
    )


def _shifts(analysis: Analysis, named: dict[int, int]) -> Shifts | None:
    """Return how far each of many units moves the estimate, where their curves are too slight to show it."""
    shifts = analysis.table["shift"].to_numpy()
    finite = shifts[np.isfinite(shifts)]
    if named or not np.isfinite(analysis.estimate) or not finite.any():
        return None
    reach = np.abs(finite).max()
    counts, edges = np.histogram(finite, _BINS, (-reach, reach))
    size = reach / abs(analysis.curve.step * analysis.focus.axis.rate(analysis.profile.peak))
    return Shifts(counts, edges, analysis.units.noun, f"the most is {size:.2g} standard errors")


def _outermost(table: pd.DataFrame, among: Array) -> Array:
    """Return the units that bound the others: the steepest, the most curved and the highest."""
    places = np.flatnonzero(among)
    pull, information, conflict = (table[name].to_numpy()[places] for name in ("pull", "information", "conflict"))
    # Three standard errors out, a curve's height is about ±3 pull - 4.5 information. The last two rank by that.
    orders = (pull, -pull, information, -information, conflict, pull + 1.5 * information, 1.5 * information - pull)
    return places[np.unique(np.concatenate([largest(each, 8) for each in orders]))]


def _total(analysis: Analysis, t: Array, among: Array) -> Array:
    halves = Units(pd.RangeIndex(2), among.astype(int)[analysis.units.of_term], np.ones(2), "")
    return _curves(analysis, halves, t, None)[1]


def _rows_beneath(analysis: Analysis, t: Array, shown: Array, named: Array) -> tuple[Array, Array]:
    """Return the curves of the rows in the groups shown, or in the named ones if those are too many."""
    codes = analysis.units.codes
    if codes is None:
        raise ValueError("rows=True shows the rows beneath each group, but these units have no parts. Use by=.")
    for lines in (np.arange(len(shown)), np.flatnonzero(named)):
        line_of_unit = np.full(len(analysis.units), -1)
        line_of_unit[shown[lines]] = lines
        terms = np.flatnonzero(line_of_unit[codes] >= 0)
        if 0 < len(terms) <= MOST_ROWS:
            return analysis.curve.terms(t)(terms).T, line_of_unit[codes[terms]]
    raise ValueError(f"rows=True draws at most {MOST_ROWS:,} rows. Name smaller groups with highlight=.")


@quiet
def plot_path(analysis: Analysis, parameters: Any, alpha: float, ax: Axes | None) -> Axes:
    profile, focus = analysis.profile, analysis.focus
    likelihood, t = profile.likelihood, _positions(analysis, alpha, np.empty(0))
    names, natural = likelihood.names, norms(likelihood.basis)
    asked = [parameters] if isinstance(parameters, str) else parameters
    for name in asked or ():
        if name not in names:
            raise ValueError(f"The fit has no parameter {name!r}. {suggestion(name, names)}")
    free = [place for place, name in enumerate(names) if place != focus.parameter and natural[place] > 0]
    chosen = np.array([names.index(name) for name in asked] if asked else free, int)
    if not len(chosen):
        raise ValueError(f"{focus.label} is the only parameter, so there is no path to draw. Use plot().")
    path, y_label = analysis.curve.path(t)[:, chosen], names[chosen[0]]
    if len(chosen) > 1:
        path = analysis.standardised_path(t)[:, chosen]
        y_label = "change from the estimate, in standard errors"
        if not profile.is_regular:
            y_label = (
                f"change from {focus.label} = {focus.axis.value(analysis.curve.anchor):.3g}, in rough standard errors"
            )
    order = largest(np.nanmax(np.abs(path), axis=0), MOST_CURVES)
    x = focus.axis.value(t)
    frame = pd.DataFrame(path[:, order], x, [names[place] for place in chosen[order]])
    pieces = analysis.pieces(alpha)
    return draw_path(frame, min(len(order), 8), pieces, focus.label, y_label, _log_x(analysis, x), ax)
