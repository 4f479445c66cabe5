"""What a density must know if its response is to be taken as rounded."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from unitlik.models.regressions.density import Columns, Density
from unitlik.numerics.arrays import Array


class ContinuousDensity(Density, ABC):
    """A density with a distribution function."""

    concave_when_rounded = False
    """Whether it is log-concave in the response and the first predictor jointly, and so an interval's chance is."""

    @abstractmethod
    def log_tails(self, data: Columns, predictors: Sequence[Array], y: Array) -> tuple[Array, Array]:
        """Return the log-probabilities of a response below `y`, and of one above it."""

    def with_response(self, data: Columns, y: Array) -> Columns:
        """Return the data with another response, and whatever is computed from it."""
        return {**data, "y": y}
