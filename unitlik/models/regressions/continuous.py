"""Beta regression (Ferrari and Cribari-Neto 2004), and regression with t errors (Lange, Little and Taylor 1989)."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from unitlik.likelihood.base import Parameter
from unitlik.models.regressions.compound import CompoundDensity, LogAbove
from unitlik.models.regressions.density import LOG_ROOT_2PI, Columns
from unitlik.models.regressions.tails import ContinuousDensity
from unitlik.numerics.arrays import Array
from unitlik.numerics.dual import Dual, exp, gammaln, log, log1p, log1p_ratio, stirling_error
from unitlik.numerics.links import Identity, Link


def share_columns(y: Array) -> Columns:
    return {"y": y, "log_y": np.log(y), "log_rest": np.log1p(-y)}


class Beta(CompoundDensity, ContinuousDensity):
    """The predictors give the mean and the precision, each through its link."""

    link: Link
    mean_range = (0.0, 1.0)
    restarts = 3
    shapes = (1,)
    takes_many_responses = True

    def __init__(self, link: Link, precision_link: Link) -> None:
        self.link, self.precision_link = link, precision_link

    def _shapes(self, predictors: Sequence[Array], order: int) -> tuple[Dual, Dual, Dual]:
        eta, zeta = Dual.variables(predictors, order)
        value, slope, curvature = self.precision_link.mean(zeta.value)
        precision = zeta.through((np.where(value > 0, value, np.nan), slope, curvature))
        first, second = (exp(eta.through(tail)) * precision for tail in self.link.log_tails(eta.value))
        return first, second, precision

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        first, second, precision = self._shapes(predictors, order)
        return (
            first * data["log_y"] + second * data["log_rest"] - (gammaln(first) + gammaln(second) - gammaln(precision))
        )

    def constant(self, data: Columns) -> Array:
        return -data["log_y"] - data["log_rest"]

    def log_tails(self, data: Columns, predictors: Sequence[Array], y: Array) -> tuple[Array, Array]:
        first, second = (each.value for each in self._shapes(predictors, 0)[:2])
        y = y.clip(0, 1)
        return np.log(special.betainc(first, second, y)), np.log(special.betainc(second, first, 1 - y))

    def with_response(self, data: Columns, y: Array) -> Columns:
        return {**data, **share_columns(y)}

    def sample(self, data: Columns, predictors: Sequence[Array], repeats: Array, rng: np.random.Generator) -> Columns:
        first, second, _ = self._shapes(predictors, 0)
        return share_columns(np.clip(rng.beta(first.value, second.value), np.finfo(float).tiny, np.nextafter(1, 0)))

    def neutral_predictor(self, data: Columns, index: int) -> Array:
        y = data["y"]
        if index == 0:
            return self.link.predictor((y + y.mean()) / 2)
        return self.precision_link.predictor(np.clip(y.mean() * (1 - y.mean()) / y.var() - 1, 0.5, 1e8))

    def typical_information(self, data: Columns, predictors: Sequence[Array]) -> Sequence[float]:
        mean = data["y"].mean()
        precision, rate, _ = self.precision_link.mean(predictors[1])
        slope = self.link.mean(self.link.predictor(mean))[1]
        return [np.mean(slope**2 * (1 + precision) / (mean * (1 - mean))), np.mean((rate / precision) ** 2 / 2)]


class StudentT(CompoundDensity, ContinuousDensity):
    """The predictors are the centre, the degrees of freedom unless they are known, and the scale.

    `spread` is a typical size of the residuals.
    """

    link = Identity()
    mean_range = (-np.inf, np.inf)
    takes_many_responses = True

    def __init__(self, spread: float, known_df: float | None = None) -> None:
        self.spread, self.known_df = spread, known_df
        self.shapes = (1, 2) if known_df is None else (1,)

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        centre, *free, scale = Dual.variables(predictors, order)
        df = free[0] if free else Dual(np.array([self.known_df]), {}, {}, order)
        # In 1 / df, nothing cancels on the way to the normal limit.
        inverse = df.reciprocal()
        gammas = stirling_error(2 * inverse * (inverse + 1).reciprocal()) - stirling_error(2 * inverse)
        normaliser = gammas + (log1p_ratio(inverse) - 1) * 0.5 - log(scale)
        residual = data["y"] - centre
        return normaliser - log1p(residual * residual * (inverse * (scale * scale).reciprocal())) * ((df + 1) * 0.5)

    def constant(self, data: Columns) -> float:
        return -LOG_ROOT_2PI

    def log_tails(self, data: Columns, predictors: Sequence[Array], y: Array) -> tuple[Array, Array]:
        df, z = self.known_df or predictors[1], (y - predictors[0]) / predictors[-1]
        return np.log(special.stdtr(df, z)), np.log(special.stdtr(df, -z))

    def sample(self, data: Columns, predictors: Sequence[Array], repeats: Array, rng: np.random.Generator) -> Columns:
        df = predictors[1] if self.known_df is None else self.known_df
        return {"y": predictors[0] + predictors[-1] * rng.standard_t(df, len(repeats))}

    def _is_df(self, index: int) -> bool:
        return index == 1 and self.known_df is None

    def neutral_predictor(self, data: Columns, index: int) -> Array:
        return data["y"] if index == 0 else np.array(5.0 if self._is_df(index) else self.spread)

    def search_transform(self, index: int, parameter: Parameter) -> Link | None:
        return LogAbove(parameter.lower, 2.0) if self._is_df(index) else None

    def trial_values(self, index: int) -> Sequence[float]:
        return (30.0, 1.0, 3.0) if self._is_df(index) else (self.spread, self.spread / 4)

    def typical_information(self, data: Columns, predictors: Sequence[Array]) -> Sequence[float]:
        return [self.spread**-2, *[0.03] * (self.known_df is None), self.spread**-2]
