"""Regressions for counts: plain, truncated, zero-inflated (Lambert 1992) and hurdle (Mullahy 1986)."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy import special

from unitlik.likelihood.base import Parameter
from unitlik.models.regressions.compound import CompoundDensity, LogAbove
from unitlik.models.regressions.count_laws import CountLaw
from unitlik.models.regressions.density import Columns
from unitlik.numerics.arrays import Array
from unitlik.numerics.dual import Dual, logaddexp, where
from unitlik.numerics.links import CLogLog, Link, Log

_ZERO_SLOPE = 1e-11
"""A smaller slope of a log-density in the log mean is rounding error."""
# Under separation a log mean runs to infinity. Past this, a log-density is linear in it to rounding.
_FAR = 200.0


def count_columns(y: Array) -> Columns:
    return {"y": y, "log_factorial": special.gammaln(y + 1)}


class CountDensity(CompoundDensity):
    """The first predictors are a law's log mean and its shapes. Any others model the zeros."""

    mean_name = "rate"
    takes_many_responses = True

    def __init__(self, law: CountLaw, y: Array) -> None:
        self.law, self.size = law, 1 + len(law.shapes)
        self.shapes = range(1, self.size)
        self.typical_count = max(float(y.mean()), 0.1)
        self.shape_units = {1: law.shape_unit(self.typical_count)} if law.shapes else {}

    @abstractmethod
    def log_kernel(self, y: Array, at: Sequence[Dual]) -> Dual:
        """Return log P(Y = y) + log y!."""

    @abstractmethod
    def log_mean(self, at: Sequence[Dual]) -> Dual:
        """Return the log of the expected count."""

    @abstractmethod
    def draw(self, at: Sequence[Array], rng: np.random.Generator) -> Array:
        """Return new counts."""

    def _clipped(self, predictors: Sequence[Array]) -> list[Array]:
        return [np.clip(predictors[0], -_FAR, _FAR), *predictors[1:]]

    def _extrapolated(self, function: Callable[[list[Dual]], Dual], predictors: Sequence[Array], order: int) -> Dual:
        if not np.abs(predictors[0]).max() > _FAR:
            return function(Dual.variables(predictors, order))
        near = self._clipped(predictors)
        dual = function(Dual.variables(near, min(order + 1, 2)))
        # Continue linearly past the clip. A slope that is only rounding error is ignored, or it would grow with η.
        slope = Dual(dual.first[0], {j: each for (i, j), each in dual.second.items() if i == 0 < j}, {}, dual.order)
        return dual + slope * ((predictors[0] - near[0]) * (np.abs(slope.value) > _ZERO_SLOPE))

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        return self._extrapolated(partial(self.log_kernel, data["y"]), predictors, order) - data["log_factorial"]

    def log_expected(self, predictors: Sequence[Array], order: int) -> Dual:
        """Return the log of the expected count, with derivatives up to `order` in the predictors."""
        return self._extrapolated(self.log_mean, predictors, order)

    def sample(self, data: Columns, predictors: Sequence[Array], repeats: Array, rng: np.random.Generator) -> Columns:
        return count_columns(self.draw(self._clipped(predictors), rng).astype(float))

    def neutral_predictor(self, data: Columns, index: int) -> Array:
        if index in self.shape_units:
            return np.array(0.5 * self.shape_units[index])
        return np.log((data["y"] + self.typical_count) / 2)

    def trial_values(self, index: int) -> Sequence[float]:
        return [self.shape_units[index] * each for each in (0.0, 10.0, 0.5)] if index in self.shape_units else ()

    def search_transform(self, index: int, parameter: Parameter) -> Link | None:
        # Only the count's dispersion: that of a hurdle's zeros diverges in proportion to the coefficients.
        return LogAbove(0.0, self.shape_units[1]) if index == 1 and parameter.lower == 0 else None

    def typical_information(self, data: Columns, predictors: Sequence[Array]) -> Sequence[float]:
        on_shapes = {index: 0.2 / unit**2 for index, unit in self.shape_units.items()}
        overdispersion = (
            1 + min(abs(predictors[1].item()) / self.shape_units[1], self.typical_count) if self.size > 1 else 1
        )
        return [
            self.typical_count / overdispersion,
            *(on_shapes.get(index, 0.2) for index in range(1, len(predictors))),
        ]


class Counts(CountDensity):
    link = Log()
    restarts = 2

    def log_kernel(self, y: Array, at: Sequence[Dual]) -> Dual:
        return self.law.log_kernel(y, at)

    def log_mean(self, at: Sequence[Dual]) -> Dual:
        return at[0]

    def draw(self, at: Sequence[Array], rng: np.random.Generator) -> Array:
        return self.law.draw(at, rng)


class Truncated(CountDensity):
    """Counts that are seen only if they exceed a limit."""

    restarts = 2

    def __init__(self, law: CountLaw, y: Array, limit: int) -> None:
        super().__init__(law, y)
        self.limit, self.concave = limit, not law.shapes

    def log_kernel(self, y: Array, at: Sequence[Dual]) -> Dual:
        return self.law.log_kernel(y, at) - self.law.log_tail(self.limit, at)

    def log_mean(self, at: Sequence[Dual]) -> Dual:
        return self.law.log_tail(self.limit, at, moment=1) - self.law.log_tail(self.limit, at)

    def draw(self, at: Sequence[Array], rng: np.random.Generator) -> Array:
        return self.law.draw_above(self.limit, at, rng)


class ZeroInflated(CountDensity):
    """The last predictor gives, through `inflation`, the chance of a zero that is not the law's."""

    def __init__(self, law: CountLaw, y: Array, inflation: Link) -> None:
        super().__init__(law, y)
        self.inflation = inflation

    def log_kernel(self, y: Array, at: Sequence[Dual]) -> Dual:
        inflated, counted = map(at[-1].through, self.inflation.log_tails(at[-1].value))
        return logaddexp(inflated + np.where(y == 0, 0, -np.inf), counted + self.law.log_kernel(y, at[:-1]))

    def log_mean(self, at: Sequence[Dual]) -> Dual:
        return at[0] + at[-1].through(self.inflation.log_tails(at[-1].value)[1])

    def draw(self, at: Sequence[Array], rng: np.random.Generator) -> Array:
        counted = rng.random(len(at[0])) >= self.inflation.mean(at[-1])[0]
        y = np.zeros(len(counted))
        y[counted] = self.law.draw([each[counted] for each in at[:-1]], rng)
        return y

    def neutral_predictor(self, data: Columns, index: int) -> Array:
        if index < self.size:
            return super().neutral_predictor(data, index)
        return self.inflation.predictor(np.clip(np.mean(data["y"] == 0) / 2, 0.05, 0.5))


class Hurdle(CountDensity):
    """A second law, with the last predictors, says whether a count is 0. The first gives it if it is not."""

    def __init__(self, law: CountLaw, y: Array, zero_law: CountLaw) -> None:
        super().__init__(law, y)
        self.zero_law, self.concave = zero_law, not (law.shapes or zero_law.shapes)
        self.restarts = 3
        if zero_law.shapes:
            self.shape_units[self.size + 1] = 1.0

    def log_kernel(self, y: Array, at: Sequence[Dual]) -> Dual:
        counts = at[: self.size]
        zero, positive = self.zero_law.log_zero_and_positive(at[self.size :])
        return where(y == 0, zero, positive + self.law.log_kernel(y, counts) - self.law.log_tail(0, counts))

    def log_mean(self, at: Sequence[Dual]) -> Dual:
        return self.zero_law.log_tail(0, at[self.size :]) + at[0] - self.law.log_tail(0, at[: self.size])

    def draw(self, at: Sequence[Array], rng: np.random.Generator) -> Array:
        chance = np.exp(self.zero_law.log_tail(0, Dual.variables(at[self.size :], 0)).value)
        positive = rng.random(len(chance)) < chance
        y = np.zeros(len(chance))
        y[positive] = self.law.draw_above(0, [each[positive] for each in at[: self.size]], rng)
        return y

    def neutral_predictor(self, data: Columns, index: int) -> Array:
        if index != self.size:
            return super().neutral_predictor(data, index)
        return CLogLog().predictor(np.clip(np.mean(data["y"] > 0), 0.05, 0.95))
