"""A separate penalty's own curve, set after the data's as one more unit."""

import numpy as np
import pandas as pd

from unitlik.inference.curve import Curve, Terms
from unitlik.likelihood.penalty_unit import has_separate_penalty, separate_penalty
from unitlik.likelihood.units import Units
from unitlik.likelihood.wrappers import Wrapper
from unitlik.numerics.arrays import Array, Rows, quiet


@quiet
def penalty_curve(curve: Curve, t: Array) -> Array:
    """Return the penalty's part of the pooled curve, which is 0 if there is no separate penalty."""
    if not has_separate_penalty(curve.likelihood):
        return np.zeros(len(t))
    theta, values = curve.path(t), np.full(len(t), -np.inf)
    possible = ~np.isnan(theta).any(axis=1)
    found = separate_penalty(curve.likelihood, np.r_[curve.peak_theta[None], theta[possible]])
    values[possible] = (found[1:] - found[0]) / curve.variance_ratio
    return np.where(np.isnan(values), -np.inf, values)


class WithPenaltyTerm(Curve):
    """A curve whose last term is its penalty."""

    def __init__(self, own: Curve) -> None:
        counts = np.append(own.likelihood.counts, 0)
        self.own, self.likelihood = own, Wrapper(own.likelihood, n_terms=len(counts), counts=counts)

    def __getattr__(self, name: str) -> object:
        return getattr(self.own, name)

    def path(self, t: Array) -> Array:
        return self.own.path(t)

    def pooled(self, t: Array) -> Array:
        return self.own.pooled(t)

    def terms(self, t: Array) -> Terms:
        own, penalty, places = self.own.terms(t), penalty_curve(self.own, t), np.arange(self.likelihood.n_terms)

        def evaluate(rows: Rows) -> Array:
            chosen = places[rows]
            return np.where(chosen == places[-1], penalty[:, None], own(np.minimum(chosen, places[-1] - 1)))

        return evaluate


def penalty_label(labels: pd.Index) -> str:
    """Return "penalty", unless a unit of the data is called that."""
    return "(penalty)" if "penalty" in labels.get_level_values(0) else "penalty"


def with_penalty(curve: Curve, units: Units) -> tuple[Curve, Units]:
    """Return the curve and the units as users see them: the data's, and then any separate penalty."""
    if not has_separate_penalty(curve.likelihood):
        return curve, units
    own, name = units.labels, penalty_label(units.labels)
    if isinstance(own, pd.MultiIndex):
        labels = pd.MultiIndex.from_tuples([*own, (name, *[""] * (own.nlevels - 1))], names=own.names)
    else:
        labels = own.astype(object).insert(len(own), name)
    codes = None if units.codes is None else np.append(units.codes, len(units))
    return WithPenaltyTerm(curve), Units(labels, codes, np.append(units.sizes, 0), units.noun)
