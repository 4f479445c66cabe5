"""Accelerated failure time models, log T = η + σW, as densities for `Regression` (Kalbfleisch and Prentice 2002).

With z = (log t - η) / σ, a time that was seen has the density f(z) / (σt), and one known to lie in (l, u] has the
probability S(zₗ) - S(zᵤ). Late entry divides either by S at the entry.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from unitlik.models.regressions.compound import Compound, CompoundDensity, LogAbove
from unitlik.models.regressions.density import Columns
from unitlik.models.survival.censoring import censored_like
from unitlik.models.survival.distributions import ErrorDistribution
from unitlik.numerics.arrays import Array
from unitlik.numerics.design import WIDE
from unitlik.numerics.differences import partial_differences
from unitlik.numerics.dual import Dual, ScalarJet, log, log1mexp, where
from unitlik.numerics.links import Link, Log

_STEP = 1e-4  # as a share of the scale


@dataclass(frozen=True)
class TimeSummary:
    """What a focus predicts: survival at `time`, the mean restricted to it, the median, or the mean."""

    kind: Literal["survival", "restricted mean", "median", "mean"] = "mean"
    time: float = np.inf

    def __str__(self) -> str:
        if self.kind in ("median", "mean"):
            return f"{self.kind} time"
        return f"{self.kind} ({'at' if self.kind == 'survival' else 'to'} time {self.time:g})"


def time_columns(lower: Array, upper: Array, entry: Array) -> Columns:
    """Return the data of times in (lower, upper], or at them where they are equal. "y" is a finite log time nearby."""
    lower, upper, entry = np.log([lower, upper, entry])
    lower = np.maximum(lower, entry)
    y = np.where(np.isfinite(lower), lower, upper)
    return {"y": np.where(np.isfinite(y), y, 0), "lower": lower, "upper": upper, "entry": entry}


@dataclass(frozen=True)
class FailureTime(CompoundDensity):
    """The predictors are η and, unless the times are exponential, σ."""

    error: ErrorDistribution
    has_scale: bool
    truncated: bool
    summary: TimeSummary = TimeSummary()

    mean_name, restarts, takes_many_responses = "time", 3, True

    @property
    def coefficient_link(self) -> Link:
        return Log()

    def __post_init__(self) -> None:
        kind, time = self.summary.kind, self.summary.time
        vars(self).update(
            # With no late entry it is concave in β / σ and 1 / σ, in which a hyperplane stays one.
            concave=not (self.truncated and self.has_scale),
            shapes=(1,) * self.has_scale,
            mean_label=str(self.summary),
            mean_range=(0.0, 1.0 if kind == "survival" else time),
        )

    def _variables(self, predictors: Sequence[Array], order: int) -> tuple[Dual, Dual]:
        eta, *scale = Dual.variables(predictors, order)
        return eta, scale[0] if scale else Dual(np.ones(1), {}, {}, order)

    def jet(self, data: Columns, predictors: Sequence[Array], order: int) -> Dual:
        (eta, scale), lower, upper = self._variables(predictors, order), data["lower"], data["upper"]
        inverse, seen, bounded = scale.reciprocal(), lower == upper, (lower < upper) & (upper < np.inf)

        def standardised(log_time: Array) -> Dual:
            return (np.where(np.isfinite(log_time), log_time, data["y"]) - eta) * inverse

        def log_survival(z: Dual, log_time: Array) -> ScalarJet:
            return _chosen(np.isfinite(log_time), self.error.log_survival(z.value), (0.0, 0.0, 0.0), order)

        def from_start() -> Dual:
            found = z.through(_chosen(seen, self.error.log_density(z.value), log_survival(z, lower), order))
            if bounded.any():
                found = where(bounded, self._between(z, standardised(upper), np.isinf(lower)), found)
            return found

        def from_entry() -> Dual:
            followed = inverse * np.where(late, lower - data["entry"], 0)
            found = self.error.log_survival_over(z, followed) + z.through(self.error.log_hazard(z.value)) * seen
            if bounded.any():
                length = inverse * np.where(bounded, upper - lower, 1)
                within = self.error.log_survival_over(standardised(upper), length)
                found = where(bounded, found + log1mexp(within), found)
            return found

        z, late = standardised(lower), np.isfinite(data["entry"])
        found = from_entry() if late.all() else where(late, from_entry(), from_start()) if late.any() else from_start()
        return found - log(scale) * seen

    def _between(self, low: Dual, high: Dual, from_zero: Array) -> Dual:
        """Return the log-probability of an interval, as a difference of the tails in which it keeps its digits."""
        (below_low, above_low), (below_high, above_high) = (
            map(z.through, self.error.link.log_tails(z.value)) for z in (low, high)
        )
        early = low.value + high.value < 0
        larger, smaller = where(early, below_high, above_low), where(early, below_low, above_high)
        return where(from_zero, below_high, larger + log1mexp(smaller - larger))

    def constant(self, data: Columns) -> Array:
        return -data["y"] * (data["lower"] == data["upper"])

    def neutral_predictor(self, data: Columns, index: int) -> Array:
        return data["y"] if index == 0 else np.array(max(data["y"].std(), 0.1))

    def typical_information(self, data: Columns, predictors: Sequence[Array]) -> Sequence[float]:
        information = np.mean(data["upper"] < np.inf) / (float(predictors[1].mean()) if self.has_scale else 1) ** 2
        return [information] * len(predictors)

    def trial_values(self, index: int) -> Sequence[float]:
        return (1.0, 0.2, 3.0)

    def sample(self, data: Columns, predictors: Sequence[Array], repeats: Array, rng: np.random.Generator) -> Columns:
        eta, scale = predictors[0], predictors[1] if self.has_scale else 1.0
        times = np.exp(eta + scale * self.error.beyond((data["entry"] - eta) / scale, rng))
        lower, upper, entry = (np.exp(data[name]) for name in ("lower", "upper", "entry"))
        return time_columns(*censored_like(times, lower, upper, entry, rng), entry)

    def log_survival(self, log_time: Array | float, predictors: Sequence[Array], order: int) -> Dual:
        eta, scale = self._variables(predictors, order)
        z = (log_time - eta) * scale.reciprocal()
        return z.through(self.error.log_survival(z.value))

    def log_expected(self, predictors: Sequence[Array], order: int) -> Dual:
        (eta, scale), log_time = self._variables(predictors, order), np.log(self.summary.time)
        if self.summary.kind == "survival":
            return self.log_survival(log_time, predictors, order)
        if self.summary.kind == "median":
            return eta + scale * float(self.error.link.predictor(np.array(0.5)))
        if self.summary.kind == "mean":
            return eta + self.error.log_mean(scale)

        def value(at: Sequence[Array]) -> Array:
            spread = at[1] if self.has_scale else scale.value
            return log_time + self.error.log_share_lived((log_time - at[0]) / spread, spread)

        if not order:
            return Dual(value(predictors), {}, {}, 0)
        centre, first, second = partial_differences(value, predictors, [_STEP * scale.value] * len(predictors), order)
        return Dual(centre, dict(enumerate(first)), second, order)


def _chosen(condition: Array, jet: ScalarJet, other: ScalarJet, order: int) -> ScalarJet:
    value, first, second = (k <= order and np.where(condition, jet[k], other[k]) for k in range(3))
    return value, first, second


class FailureTimes(Compound):
    """A regression of censored times, which knows its events."""

    density: FailureTime

    def __post_init__(self) -> None:
        super().__post_init__()
        # If no row is seen from the start, the hazard tends to c / t as the scale grows, which may fit well.
        power = self.density.error.scale_power * self.density.has_scale
        if power and np.isfinite(self.data["entry"]).all() and len(self.parameters) < WIDE:
            link = LogAbove(0.0, float(self.density.neutral_predictor(self.data, 1)))
            self.hints = replace(self.hints, transforms={self.structure.shapes[0]: link}, scale_power=power)

    def events(self) -> tuple[Array, Array, bool] | None:
        lower, upper, entry = (self.data[name] for name in ("lower", "upper", "entry"))
        if (np.isinf(lower) & np.isfinite(upper)).any():
            return None  # as for a measurement below a detection limit
        return np.isfinite(upper).astype(float), self.counts, bool(np.isinf(entry).all())

    def effective_observations(self) -> float:
        return float(np.isfinite(self.data["upper"]).sum())

    def bartlett_factor(self, uses: Array) -> float:
        """The scale takes that of a normal linear model's variance, with p coefficients and a row for each event."""
        if not set(uses) <= set(self.structure.shapes):
            return 1.0
        p = self.basis.shape[1] - 1
        return 1 + (3 * p * p + 6 * p + 2) / (6 * self.effective_observations())
