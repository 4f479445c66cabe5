"""What an analysis would be without its penalty, and how much of its answer the penalty is."""

from dataclasses import replace

import numpy as np

from unitlik.checks.analysis import Analysis
from unitlik.checks.dropping import Subtracted
from unitlik.checks.penalties import unpenalised
from unitlik.inference.penalty_curve import penalty_curve
from unitlik.numerics.arrays import quiet
from unitlik.wording import number


def without_penalty(analysis: Analysis) -> Analysis:
    return replace(analysis, source=unpenalised(analysis.source)) if analysis.is_penalised else analysis


@quiet
def about_penalty(analysis: Analysis, alpha: float) -> list[str]:
    if not analysis.is_penalised:
        return []
    # Subtracted curves keep the penalised path, so they cannot say where the data alone would lead.
    estimate = [] if isinstance(analysis, Subtracted) else [_about_the_estimate(analysis)]
    ends = analysis.to_positions(np.ravel(analysis.pieces(alpha)))
    if len(ends) != 2 or not np.isfinite(ends).all():
        return estimate
    lower, upper = -penalty_curve(analysis.tested, ends)
    return [
        *estimate,
        f"The curve falls {analysis.reference.drop(alpha):.2f} to each end of the interval. The penalty's part of "
        f"that is {lower:z.2f} at the lower end and {upper:z.2f} at the upper, and the rest is the data's.",
    ]


def _about_the_estimate(analysis: Analysis) -> str:
    shift = analysis.full_table["shift"].iloc[-1]
    plain = analysis.estimate + shift
    if np.isnan(plain):
        return f"The data alone do not determine {analysis.focus.label}, so the estimate is the penalty's."
    moved = abs(analysis.focus.axis.position(plain) - analysis.curve.peak) / analysis.curve.step
    if not np.isfinite(moved):
        side = "upper" if shift > 0 else "lower"
        return (
            f"Without the penalty the estimate would be {number(plain)}. The data set no {side} limit, so the "
            f"estimate and the interval's {side} end rest on the penalty."
        )
    text = number(plain, np.ptp(analysis.grid[[0, -1]]) / 20)
    return f"Without the penalty the estimate would be {text}, which is {moved:.2f} standard errors away."
