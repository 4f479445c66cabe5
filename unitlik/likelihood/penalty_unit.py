"""A penalty that belongs to no term, and so is shown as a unit of its own."""

from functools import cached_property

import numpy as np

from unitlik.likelihood.base import Likelihood, TermDerivatives
from unitlik.likelihood.wrappers import Penalised, Penalty, Wrapper
from unitlik.numerics.arrays import ALL, Array, Rows


class SeparatelyPenalised(Penalised):
    """The terms are the data's alone, and only their total has the penalty.

    So whatever drops, resamples or compares terms never meets the penalty, and every refit makes it again.
    """

    def __init__(self, penalty: Penalty) -> None:
        super().__init__(penalty)
        self.start = penalty.start

    def _around(self, whole: Likelihood) -> Likelihood:
        return SeparatelyPenalised(self.penalty.on(whole))

    @cached_property
    def _starts(self) -> Array:
        return np.r_[self.whole.starts(), self.penalty.starts()]

    def rivals(self, theta: Array) -> Array:
        return self.starts()

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        return self.whole.terms(theta, rows)

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        return self.whole.term_derivatives(theta, basis, rows)

    def take(self, rows: Array) -> Likelihood:
        return self._around(self.whole.take(rows))


def has_separate_penalty(likelihood: Likelihood) -> bool:
    if isinstance(likelihood, SeparatelyPenalised):
        return True
    return isinstance(likelihood, Wrapper) and has_separate_penalty(likelihood.whole)


def separate_penalty(likelihood: Likelihood, theta: Array) -> Array:
    """Return what the total holds beyond the terms, (B,)."""
    return likelihood.loglik(theta) - Likelihood.loglik(likelihood, theta)


def data_part(likelihood: Likelihood) -> Likelihood:
    """Return the likelihood without any separate penalty."""
    if isinstance(likelihood, SeparatelyPenalised):
        return likelihood.whole
    if isinstance(likelihood, Wrapper) and has_separate_penalty(likelihood):
        return likelihood._around(data_part(likelihood.whole))
    return likelihood


def penalised_like(old: Likelihood, new: Likelihood) -> Likelihood:
    """Return the likelihood of new data with the separate penalty of the old, if it has one."""
    return old._around(data_part(new)) if isinstance(old, SeparatelyPenalised) else new
