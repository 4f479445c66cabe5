"""The capability of models whose terms are not independent."""

from typing import Protocol, runtime_checkable

from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array


@runtime_checkable
class HasRiskSets(Protocol):
    """Its terms are coupled through a baseline hazard that is maximised out, as in Cox's model."""

    def with_baseline_held(self, theta: Array) -> Likelihood:
        """Return independent terms that have the same maximum, `theta`, with an intercept as a last parameter."""

    def by_event(self) -> tuple[Likelihood, Array, Array]:
        """Return the same likelihood with a term for each event, and the term and the time of each."""
