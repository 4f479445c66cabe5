"""What a regression needs to know of the distribution of one row."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from unitlik.numerics.arrays import Array
from unitlik.numerics.differences import partial_differences
from unitlik.numerics.dual import Dual
from unitlik.numerics.links import Link

_DIFFERENCE_STEP = 1e-4
"""About the fourth root of the machine precision, which suits second differences."""
LOG_ROOT_2PI = np.log(2 * np.pi) / 2

Columns = Mapping[str, Array]
"""Data with one entry per row. "y" is the response."""


class Density(ABC):
    """The log-density of a row, given k predictors.

    A predictor is (B, n), or (B, 1) where it is one parameter for all rows. A density implements
    `log_density`, and overrides `jet` if it knows its derivatives.
    """

    concave: bool = False
    """Whether the maximum is unique in any design, at each value of any coefficient."""
    is_linear_normal = False
    """Whether the response is normal, and the first predictor is its mean."""
    takes_many_responses = False
    """Whether the data may be (B, n) too, with other responses for each point of the batch."""
    link: Link | None = None
    """The link from the first predictor to the mean, if that predictor alone gives the mean."""
    mean_range: tuple[float, float] = (0.0, np.inf)
    mean_name = "mean"
    """What applied reports call the mean: a "risk", a "rate", or just that."""
    mean_label = "mean"
    """What the label of a focus calls it."""
    outcomes: Sequence[object] = ()
    """The categories' labels, where the response is a category's number and so has no mean."""

    @property
    def coefficient_link(self) -> Link | None:
        """The link on whose scale a coefficient is an effect, as the logit makes it a log odds ratio."""
        return self.link

    @abstractmethod
    def log_density(self, data: Columns, predictors: Sequence[Array]) -> Array:
        """Return the rows' log-densities, (B, n), less `constant`."""

    def constant(self, data: Columns) -> Array | float:
        """Return the part of each row's log-density that holds no parameter."""
        return 0.0

    def log_expected(self, predictors: Sequence[Array], order: int) -> Dual:
        """Return the log of the mean with its derivatives up to `order`, for a density that has no `link`."""
        raise NotImplementedError

    def predictor_range(self, index: int) -> tuple[float, float]:
        """Return the closed range in which a predictor is valid."""
        return -np.inf, np.inf

    def typical_information(self, data: Columns, predictors: Sequence[Array]) -> Sequence[float]:
        """Return the rough information of one row on each predictor. It only sets the scale of searches."""
        return [1.0] * len(predictors)

    def neutral_predictor(self, data: Columns, index: int) -> Array | None:
        """Return moderate values that suit each row's response, or None to keep the given start."""
        return None

    def sample(self, data: Columns, predictors: Sequence[Array], repeats: Array, rng: np.random.Generator) -> Columns:
        """Return `data` with new responses, for predictors (n,) and rows that occur `repeats` times."""
        raise ValueError("This model does not say how to draw new data. Pass your own generator as simulate=.")

    def difference_step(self, index: int, predictor: Array) -> Array | float:
        """Return the step for finite differences in a predictor. The default suits log and logit scales."""
        return _DIFFERENCE_STEP

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        """Return the log-densities with their derivatives up to `order`, which is 1 or 2."""
        steps = [self.difference_step(index, each) for index, each in enumerate(predictors)]
        value, first, second = partial_differences(lambda at: self.log_density(data, at), predictors, steps, order)
        return Dual(value, dict(enumerate(first)), second, order)

    def partials(self, data: Columns, predictors: Sequence[Array], order: int, moving: Sequence[int]) -> Dual:
        """Return `jet`, perhaps less a part that none of the `moving` predictors changes."""
        return self.jet(data, predictors, order)

    def level_predictors(self, count: int) -> Sequence[int]:
        """Return which of the `count` predictors set the level of the response, and so differ between groups."""
        return (0,)


def require_single_rows(repeats: Array) -> None:
    """Refuse to simulate one response for a row that stands for several."""
    if not np.isin(repeats, (0, 1)).all():
        raise ValueError(
            "A row with a frequency weight cannot be simulated in this family. "
            "Repeat the rows in the data and fit again, or pass simulate=."
        )
