"""A generalised linear mixed model's two designs, fixed and random, at other values of its variables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from unitlik.adapters.design import ModelDesign
from unitlik.adapters.rows import ModelRows
from unitlik.focus.response import Design
from unitlik.models.glmm.likelihood import GeneralisedMixed
from unitlik.models.glmm.means import PopulationAveraged, variance_design
from unitlik.numerics.arrays import Array
from unitlik.numerics.design import Predictor


class MixedDesign(Design):
    """The predictors are x'β and z'Gz, which give the mean averaged over the random effects.

    `slopes` is the model of the random effects' formula, or None for an intercept alone.
    """

    def __init__(self, model: Any, slopes: Any, likelihood: GeneralisedMixed) -> None:
        self.fixed = ModelDesign(model, ModelRows(model), likelihood.fixed, sampled=False)
        self.random = None if slopes is None else ModelDesign(slopes, ModelRows(slopes), likelihood, sampled=False)
        self.density, self.weights = PopulationAveraged(likelihood.fixed.density), self.fixed.weights
        self.response = model.formula.partition("~")[0].strip()
        self._slots = slice(len(likelihood.fixed.parameters), len(likelihood.parameters))
        self.predictors = [self.fixed.predictors[0], self._variance(likelihood.random)]

    def _variance(self, random: Array) -> Predictor:
        return Predictor(self._slots, variance_design(random))

    @property
    def is_binary(self) -> bool:
        return self.density.mean_range == (0, 1)

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys([*self.fixed.variables, *(self.random.variables if self.random else ())]))

    def _with(self, name: str) -> ModelDesign:
        only_random = name in self.variables and name not in self.fixed.variables
        return self.random if self.random and only_random else self.fixed

    def column(self, name: str) -> pd.Series:
        return self._with(name).column(name)

    def reference_level(self, name: str, levels: Sequence[Any]) -> Any:
        return self._with(name).reference_level(name, levels)

    def with_values(self, values: Mapping[str, Any]) -> list[Predictor]:
        (mean,) = self.fixed.with_values({name: values[name] for name in values if self._with(name) is self.fixed})
        if self.random is None:
            return [mean, self.predictors[1]]
        (random,) = self.random.with_values({name: values[name] for name in values if name in self.random.variables})
        assert random.design is not None
        return [mean, self._variance(random.design)]

    def at(self, row: Any, offset: float | None, exposure: float | None) -> tuple[list[Predictor], dict[str, Any]]:
        if self.random is None or not isinstance(row, Mapping):
            (mean,), shown = self.fixed.at(row, offset, exposure)
            return [mean, self._variance(np.ones((1, 1)))], shown
        own = {name: value for name, value in row.items() if self._with(name) is self.fixed}
        (mean,), shown = self.fixed.at(own, offset, exposure)
        (random,), more = self.random.at(row, None, None)
        assert random.design is not None
        return [mean, self._variance(random.design)], more | shown

    def matrices(self, table: pd.DataFrame) -> tuple[Array, Array]:
        """Return the fixed and the random design of new rows, which have no missing value."""
        return self.fixed.of_rows(table), self.random.of_rows(table) if self.random else np.ones((len(table), 1))
