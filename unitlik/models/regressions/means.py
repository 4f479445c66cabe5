"""What a regression predicts, as a function of its predictors: the mean, or the chance of one category."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from unitlik.errors import suggestion
from unitlik.models.regressions.density import Density
from unitlik.numerics.arrays import Array
from unitlik.numerics.dual import Dual, exp, log, log1mexp
from unitlik.numerics.links import Link, Log, Logit, Power
from unitlik.numerics.tolerances import HUGE


class Mean:
    """Each method takes predictors (B, n), and returns a value for each row with derivatives up to `order`."""

    link: Link | None
    """The link to the first predictor, if that alone gives the mean."""
    range: tuple[float, float]

    def __init__(self, density: Density, outcome: Any = None) -> None:
        self.density, self.link, self.range = density, density.link, density.mean_range
        self.name = density.mean_label
        if density.outcomes:
            self.category = _category(density.outcomes, outcome)
            self.name = f"P({density.outcomes[self.category]})"
        elif outcome is not None:
            raise ValueError("outcome= picks a category of an MNLogit or OrderedModel fit. Leave it out here.")
        self.search_link = Logit() if self.range == (0, 1) else Log()

    def __call__(self, predictors: Sequence[Array], order: int) -> Dual:
        if self.link is None:
            return exp(self.log(predictors, order))
        if not order:
            return Dual(self.link.mean_alone(predictors[0]), {}, {}, 0)
        return Dual.variables(predictors[:1], order)[0].through(self.link.mean(predictors[0]))

    def log(self, predictors: Sequence[Array], order: int) -> Dual:
        eta = Dual.variables(predictors[:1], order)[0]
        if isinstance(self.link, Log):
            return eta
        if self.density.outcomes:
            return self.density.jet({"y": np.full(eta.value.shape[1], self.category)}, predictors, order)
        if self.link is None:
            return self.density.log_expected(predictors, order)
        if self.range == (0, 1):
            return eta.through(self.link.log_mean(eta.value, order))
        return log(self(predictors, order))

    def linked(self, predictors: Sequence[Array], order: int) -> Dual:
        """Return the mean on the scale of `search_link`."""
        logs = self.log(predictors, order)
        return logs if isinstance(self.search_link, Log) else logs - log1mexp(logs)

    def unit(self, eta: Array) -> Array | float:
        """Return a change in the first predictor over which the mean is noticeably curved."""
        return np.abs(eta).clip(1 / HUGE) if isinstance(self.link, Power) else 1.0


def _category(outcomes: Sequence[Any], outcome: Any) -> int:
    if outcome is None and len(outcomes) == 2:
        return 1
    if outcome is None:
        raise ValueError(
            "A response with categories has no mean. Name the category whose probability you want, with "
            f"outcome=. The choices are {', '.join(map(repr, outcomes))}."
        )
    for place, label in enumerate(outcomes):
        if label == outcome or str(label) == str(outcome):
            return place
    raise ValueError(f"The response has no category {outcome!r}. {suggestion(outcome, outcomes)}")
