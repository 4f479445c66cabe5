"""When complete separation (Albert and Anderson 1984) leaves a fitted mean with no valid interval.

The likelihood then rules out only what would misclassify a row, so it puts every fitted chance near 0 or 1. In
simulations its 95% intervals for averages of such chances cover about two thirds of the time.
"""

import numpy as np

from unitlik.focus.base import Focus
from unitlik.inference.solver.trust_region import Maximum
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import HasDesign, HasEvents
from unitlik.models.firth import firth_penalty

# With fewer observations to a cell, dummies tell the rows apart as a measurement does.
_LEAST_CELL = 4


def separation_refusal(likelihood: Likelihood, focus: Focus, mode: Maximum) -> str:
    """Return why nothing can be inferred about the focus, if the cause is complete separation."""
    if not (focus.predicts and mode.fits_perfectly) or _has_pure_cells(likelihood):
        return ""
    remedy = "Give the coefficients a prior=" if firth_penalty(likelihood) is None else 'Pass penalty="firth"'
    return (
        "The model fits every row perfectly (complete separation), so its fitted values are too extreme to trust. "
        f"An interval for the {focus.label} would be far too narrow. {remedy}, or use fewer covariates."
    )


def _has_pure_cells(likelihood: Likelihood) -> bool:
    """Return whether the data are a table of none or all, such as 0 of 12 against 12 of 12."""
    found = likelihood.events() if isinstance(likelihood, HasEvents) else None
    if found is None:
        return False
    events, totals, _ = found
    happened = events > 0
    if happened.all() or not happened.any():
        return True
    columns = likelihood.design_columns() if isinstance(likelihood, HasDesign) else {}
    cells = np.column_stack([np.ones(len(events)), *columns.values()]) != 0
    count = len(np.unique(cells, axis=0))
    return count * _LEAST_CELL <= totals.sum() and len(np.unique(np.c_[cells, happened], axis=0)) == count
