"""From a source and the user's arguments to a result."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from unitlik.checks.analysis import Analysis, focus_values
from unitlik.checks.pair import GRID_SIZE, MAX_POINTS, PairAnalysis
from unitlik.checks.penalties import ONLY_PROFILE, penalised
from unitlik.checks.repair import conditional, repaired
from unitlik.checks.selection import default_units, with_unique_labels
from unitlik.checks.terms import term_analysis
from unitlik.focus.base import Focus
from unitlik.focus.resolve import resolve_focus
from unitlik.focus.terms import ModelTerm, TermRequest, bare_term
from unitlik.inference.methods import choose_method
from unitlik.likelihood.quantile_groups import is_measurement
from unitlik.likelihood.source import Source
from unitlik.likelihood.units import Units
from unitlik.numerics.arrays import Array
from unitlik.numerics.progress import shows_progress
from unitlik.results.contributions import Contributions
from unitlik.results.surface import Surface


@shows_progress
def build(
    source: Source,
    focus: Any = None,
    *,
    by: Any = None,
    method: str | None = None,
    grid: Any = None,
    penalty: str | None = None,
    **options: Any,
) -> Contributions | Surface:
    """Return the contributions that `unitlik.contributions` documents."""
    options = {name: value for name, value in options.items() if value is not None}
    named, method = method is not None, choose_method(method, options)
    source, units, by = with_units(source, by, penalty, method)
    if isinstance(focus, list | tuple):
        if len(focus) == 2:
            return _surface(source, focus, units, method, options, grid)
        if len(focus) != 1:
            raise ValueError(f"Give one focus for curves, or two for surfaces, not {len(focus)}. Ask for each in turn.")
        focus = focus[0]
    if (term := _term(focus, source)) is not None:
        if method != "profile":
            raise ValueError(f"A whole term takes the profile likelihood, not the {method} one. Name one coefficient.")
        return Contributions(replace(term_analysis(source, term, units, by, not named), given_grid=_grid(grid)))
    analysis = Analysis(source, _focus(focus, source), units, method, options, _grid(grid))
    if method == "conditional":
        return Contributions(conditional(replace(analysis, method="profile"), by))
    return Contributions(analysis if named or method != "profile" else repaired(analysis, by))


def with_units(source: Source, by: Any, penalty: str | None, method: str) -> tuple[Source, Units, Any]:
    """Return the source and the units for a user's `by`, and what that stands for if it is None."""
    source = penalised(source, penalty)
    if penalty is not None and method not in ("profile", "estimated"):
        raise ValueError(ONLY_PROFILE)
    if source.regroup is not None:
        source, units = source.regroup(source, by)
        return source, with_unique_labels(units), by
    by = _clusters_of(source) if by is None else by
    return source, default_units(source, by), by


def _term(request: Any, source: Source) -> ModelTerm | None:
    """Return the term that a request is for. A bare name is one if it has several coefficients."""
    if isinstance(request, TermRequest):
        return request.find(source)
    term = bare_term(request, source) if isinstance(request, str) else None
    return term if term is not None and len(term.places) > 1 else None


def _clusters_of(source: Source) -> pd.Index | None:
    """Return each row's cluster, if the fit's covariance has them: its rows are then not independent."""
    sandwich = (source.imputations[0] if source.imputations else source).sandwich
    if sandwich is None or not sandwich.independent or sandwich.cluster_labels is None:
        return None
    labels = sandwich.cluster_labels[sandwich.clusters]
    return labels.astype("category") if is_measurement(labels.to_series(), source.term_of_row) else labels


def _focus(request: Any, source: Source) -> Focus:
    if isinstance(request, str) and (term := bare_term(request, source)) is not None:
        request = TermRequest((request,)) if len(term.places) > 1 else source.likelihood.names[term.places[0]]
    if isinstance(request, str):
        request = source.named_foci.get("_".join(request.lower().split()), request)
    return resolve_focus(request, source)


def _grid(grid: Any) -> Array | None:
    if grid is None:
        return None
    values = focus_values(grid, "grid")
    if len(values) < 2:
        raise ValueError("grid must list two or more values of the focus, such as numpy.linspace(0, 1, 51).")
    return values


def _surface(source: Source, foci: Any, units: Units, method: str, options: Mapping[str, Any], grid: Any) -> Surface:
    if method not in ("profile", "estimated"):
        raise ValueError(
            f"Two foci take method='profile' or 'estimated', and no prior. For {method!r}, ask for each alone."
        )
    solve_for = options.get("solve_for", (None, None))
    if not isinstance(solve_for, list | tuple) or len(solve_for) != 2:
        raise ValueError("With two foci, solve_for must name two parameters, one for each.")
    size, grids = (grid, (None, None)) if isinstance(grid, int) else (GRID_SIZE, (None, None) if grid is None else grid)
    if size < 3 or not isinstance(grids, Collection) or len(grids) != 2:
        raise ValueError(
            "With two foci, grid must be two lists of values, one for each, or a number of values above 2."
        )
    given = [_grid(each) for each in grids]
    rows, columns = (size if each is None else len(each) for each in given)
    if rows * columns > MAX_POINTS:
        raise ValueError(f"A grid of {rows:,} × {columns:,} is more than {MAX_POINTS:,} points. Use a coarser one.")
    first, second = (Analysis(source, _focus(foci[k], source), units, given_grid=given[k]) for k in (0, 1))
    return Surface(PairAnalysis((first, second), method, (solve_for[0], solve_for[1]), size))
