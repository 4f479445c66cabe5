"""When complete separation (Albert and Anderson 1984) leaves a fitted mean with no valid interval.

The likelihood then rules out only what would misclassify a row, so it puts every fitted chance near 0 or 1. In
simulations its 95% intervals for averages of such chances cover about two thirds of the time.

With no events at all the interval is valid, but its end is the largest share of rows that a plane can cut off from
some others. Finding that is a combinatorial problem, which a search from many starts solves only for small data.
"""

import numpy as np

from unitlik.focus.base import Focus
from unitlik.inference.solver.trust_region import Maximum
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import HasDesign, HasEvents
from unitlik.models.firth import firth_penalty
from unitlik.numerics.arrays import Array

# With fewer observations to a cell, dummies tell the rows apart as a measurement does.
_LEAST_CELL = 4
_MOST_ROWS = 1000  # with one outcome and several continuous covariates


def separation_refusal(likelihood: Likelihood, focus: Focus, mode: Maximum) -> str:
    """Return why nothing can be inferred about the focus, if the cause is complete separation."""
    if not (focus.predicts and mode.fits_perfectly) or not (cause := _cause(likelihood, focus)):
        return ""
    remedy = "Give the coefficients a prior=" if firth_penalty(likelihood) is None else 'Pass penalty="firth"'
    return f"{cause} {remedy}, or use fewer covariates."


def _cause(likelihood: Likelihood, focus: Focus) -> str:
    """Return why a perfect fit gives no interval, or nothing if it gives one."""
    too_extreme = (
        "The model fits every row perfectly (complete separation), so its fitted values are too extreme to trust. "
        f"An interval for the {focus.label} would be far too narrow."
    )
    found = likelihood.events() if isinstance(likelihood, HasEvents) else None
    if found is None:
        return too_extreme
    events, totals, _ = found
    columns = list(likelihood.design_columns().values()) if isinstance(likelihood, HasDesign) else []
    if np.any(events > 0) and not np.all(events > 0):
        return "" if _has_pure_cells(columns, events > 0, totals) else too_extreme
    if focus.flat_levels or len(events) <= _MOST_ROWS or sum(len(np.unique(each)) > 2 for each in columns) < 2:
        return ""
    return (
        f"Every row has the same outcome, so the data say nothing of the covariates. With over {_MOST_ROWS:,} "
        f"rows and several continuous covariates, the limits of the {focus.label} cannot be found reliably."
    )


def _has_pure_cells(columns: list[Array], happened: Array, totals: Array) -> bool:
    """Return whether the data are a table of none or all, such as 0 of 12 against 12 of 12."""
    cells = np.column_stack([np.ones(len(happened)), *columns]) != 0
    count = len(np.unique(cells, axis=0))
    return count * _LEAST_CELL <= totals.sum() and len(np.unique(np.c_[cells, happened], axis=0)) == count
