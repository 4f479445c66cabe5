"""Each row's score and information in Cox's model.

As the coefficients move, the log of the baseline hazard follows them by minus the mean x̄(t) of the risk set. So a row's
score is δ (x - x̄(tᵢ)) - ∫ (x - x̄(t)) dΛᵢ(t), and its part of the information is ∫ (x - x̄(t))(x - x̄(t))' dΛᵢ(t).
The integrals take a rule with two points: the mean of x - x̄(t), plus and minus its trend over the follow-up. That is
exact for the score, and gives the information rank 2 however many coefficients there are.
"""

import numpy as np

from unitlik.likelihood.base import TermDerivatives
from unitlik.models.survival.risk_sets import RiskSets
from unitlik.numerics.arrays import Array

_LEAST_VARIANCE = 1e-2
"""Of the steps' numbers over a row's follow-up. A row that spans one step has no trend."""


def row_derivatives(sets: RiskSets, risk: Array, moves: Array) -> TermDerivatives:
    """Differentiate at relative risks, (n, 1), along moves of the predictors, (n, q)."""
    hazard = 1 / sets.at_risk(risk)
    means, step = sets.at_risk(risk * moves) * hazard, np.arange(len(hazard))[:, None]
    cumulative = sets.over_follow_up(hazard)
    inverse = 1 / np.where(cumulative > 0, cumulative, 1)

    def average(values: Array) -> Array:
        return sets.over_follow_up(hazard * values) * inverse

    centre, middle = moves - (mean := average(means)), average(step)
    spread = np.sqrt(np.abs(average(step * step) - middle * middle) + _LEAST_VARIANCE)
    trend = (average(step * means) - middle * mean) / spread
    design, information = np.zeros((len(risk), 3, moves.shape[1])), np.zeros((len(risk), 3, 3))
    design[sets.cases, 0] = moves[sets.cases] - sets.at_own_event(means)
    design[:, 1], design[:, 2] = centre - trend, centre + trend
    information[:, 1, 1] = information[:, 2, 2] = half = (risk * cumulative)[:, 0].astype(float) / 2
    return TermDerivatives(design, np.column_stack([sets.event, -half, -half]), information)
