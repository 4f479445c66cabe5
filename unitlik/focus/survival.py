"""Survival at a time, the median and the restricted mean: foci by themselves, and outcomes for the other foci."""

from numbers import Real

import numpy as np

from unitlik.focus.base import Focus, FocusRequest
from unitlik.focus.response import mean
from unitlik.likelihood.source import Source
from unitlik.models.survival.failure_times import TimeSummary


class SurvivalOutcome(TimeSummary, FocusRequest):
    def resolve(self, source: Source) -> Focus:
        return mean(outcome=self).resolve(source)


def survival_at(time: float) -> SurvivalOutcome:
    """Focus on the chance of being free of the event at a time, in a :func:`survival` model.

    By itself it is the average over the rows. As the `outcome` of :func:`mean`, :func:`prediction` or
    :func:`difference` it is that of an arm, of one patient, or the difference between two arms.
    """
    return SurvivalOutcome("survival", _positive(time))


def median_survival() -> SurvivalOutcome:
    """Focus on the median time, in a :func:`survival` model. It serves as :func:`survival_at` does.

    For several rows it is the time at which their average survival curve reaches one half.
    """
    return SurvivalOutcome("median")


def restricted_mean(time: float) -> SurvivalOutcome:
    """Focus on the area under the survival curve up to a time, in a :func:`survival` model.

    That is the mean time lived before then. It serves as :func:`survival_at` does.
    """
    return SurvivalOutcome("restricted mean", _positive(time))


def _positive(time: object) -> float:
    if isinstance(time, bool) or not isinstance(time, Real) or not 0 < float(time) < np.inf:
        raise ValueError(f"time must be one finite number above 0, in the unit of the model's times, not {time!r}.")
    return float(time)
