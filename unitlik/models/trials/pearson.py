"""Pearson's scale of each arm's gamma costs.

A gamma likelihood reads its scale from the bulk of the costs, and overlooks the longer tail that real costs often have.
The mean is still estimated well, but its variance needs Pearson's scale (McCullagh and Nelder 1989).
"""

from typing import NamedTuple

import numpy as np

from unitlik.models.trials.trial import Trial
from unitlik.numerics.arrays import Array

# A smaller excess is mostly chance, and leaves an interval that covers about 93% or more.
_LEAST_EXCESS = 1.2


class PearsonScale(NamedTuple):
    places: Array
    """Those of the arm's coefficients of cost."""
    information: Array
    """What the likelihood expects the arm's costs to say about them."""
    excess: float
    """Pearson's scale over the likelihood's."""
    df: float
    """Satterthwaite's, from the spread of the squared residuals. One huge cost leaves about 2."""


def excessive_scales(trial: Trial, theta: Array) -> list[PearsonScale]:
    """Return the scales that are plainly above the likelihood's at its maximum."""
    found = []
    for arm, own in enumerate(trial.layout[1]) if trial.cost_family.name == "gamma" else ():
        rows = np.flatnonzero((trial.arm == arm) & (trial.cost.values > 0))
        if len(own.cost) and len(rows):
            design, scale = trial.cost.designs[arm, rows], theta[own.cost_scale[0]]
            squares = (trial.cost.values[rows] * np.exp(-design @ theta[own.cost]) - 1) ** 2 / scale
            if (excess := float(squares.mean())) > _LEAST_EXCESS:
                df = float(2 * len(rows) * excess**2 / squares.var())
                found.append(PearsonScale(own.cost, design.T @ design / scale, excess, df))
    return found
