"""From a source and the user's arguments to a result."""

from typing import Any

from unitlik.focus.resolve import resolve_focus
from unitlik.likelihood.source import Source
from unitlik.likelihood.units import make_units
from unitlik.marginal.methods import choose_method
from unitlik.results.analysis import Analysis, focus_values
from unitlik.results.contributions import Contributions


def build(
    source: Source,
    focus: Any = None,
    *,
    by: Any = None,
    method: str | None = None,
    grid: Any = None,
    **options: Any,
) -> Any:
    """Return the contributions that `unitlik.contributions` documents."""
    options = {name: value for name, value in options.items() if value is not None}
    method = choose_method(method, options)
    if grid is not None:
        grid = focus_values(grid, "grid")
        if len(grid) < 2:
            raise ValueError("grid must list two or more values of the focus, such as numpy.linspace(0, 1, 51).")
    return Contributions(Analysis(source, resolve_focus(focus, source), make_units(source, by), method, options, grid))
