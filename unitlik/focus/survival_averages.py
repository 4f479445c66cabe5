"""What survival models average differently: a median is that of the average curve, and hazards only have ratios."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from unitlik.focus.averages import Averaging, MeanOrZero
from unitlik.focus.base import Axis, Focus
from unitlik.models.survival.failure_times import FailureTime, TimeSummary
from unitlik.models.survival.hazard import RelativeHazard
from unitlik.numerics.arrays import ALL, Array
from unitlik.numerics.dual import Dual
from unitlik.numerics.links import Log
from unitlik.numerics.roots import all_roots, secant

_ROOT_ERROR = 1e-11  # in the log of time
_PARAMETRIC = "Fit unitlik.survival for survival at a time, a median or a restricted mean."


def survival_mean(density: FailureTime | RelativeHazard, outcome: Any) -> tuple[MeanOrZero, type[Averaging]]:
    """Return what each row predicts, and the way in which rows are averaged."""
    if isinstance(density, RelativeHazard):
        if outcome is not None:
            raise ValueError(f"A Cox model leaves the baseline hazard free, so it predicts no time. {_PARAMETRIC}")
        averaging: type[Averaging] = _OfHazards
    elif isinstance(outcome, TimeSummary | None):
        density = replace(density, summary=outcome or TimeSummary())
        averaging = _OfMedians if density.summary.kind == "median" else Averaging
    else:
        raise ValueError(
            "For a survival model, outcome is unitlik.survival_at(time), unitlik.median_survival() or "
            f"unitlik.restricted_mean(time), not {outcome!r}."
        )
    return MeanOrZero(density), averaging


class _OfHazards(Averaging):
    def focus(self) -> Focus:
        if self.kind != "ratio":
            raise ValueError(
                "A Cox model gives only ratios of hazards. Use a coefficient such as 'exp(arm)', or ratio=True in "
                f"unitlik.difference or unitlik.dose_response. {_PARAMETRIC}"
            )
        if self.weights.any() and not self.take(np.flatnonzero(self.weights)).is_uniform():
            raise ValueError(
                f"Through an interaction the {self.label} differs from row to row, and hazard ratios have no "
                "average that lasts over time. Choose rows that share one with subset=, or use dose_response(at=...)."
            )
        return super().focus()


class _OfMedians(Averaging):
    def focus(self) -> Focus:
        if self.kind == "slope" or not self.weights.any() or (self.kind == "prediction" and self.rows_are_alike()):
            return super().focus()
        return _Median(self)


class _Median(Focus):
    """The median of the standardised survival curve at one setting, or its ratio or difference between two."""

    no_pole = True

    def __init__(self, recipe: Averaging) -> None:
        self._plain, self._curve = recipe, _StandardisedCurve(recipe)
        self.label, self.uses, self.recipe = recipe.label, recipe.uses(), replace(recipe, mean=self._curve)
        self.axis = Axis() if recipe.kind == "difference" else Axis(Log())

    def take(self, rows: Array) -> Focus:
        return self._plain.take(rows).focus()

    def position(self, theta: Array) -> Array:
        return self._expand(theta, 0)[0]

    def gradient(self, theta: Array) -> Array:
        return self._expand(theta, 1)[1]

    def _expand(self, theta: Array, order: int) -> tuple[Array, Array]:
        """The gradient is by implicit differentiation of Σ wᵢ Sᵢ(t, θ) = 1/2."""
        position, gradient = np.zeros(len(theta)), np.zeros(theta.shape)
        for sign, setting in zip((-1, 1), self.recipe.settings, strict=True):
            if not setting:
                continue
            predictors = [each(theta, ALL) for each in setting]
            log_median = self._curve.log_median(predictors)
            value = log_median if self.axis.is_log else np.exp(log_median)
            position += sign * value[:, 0]
            if order:
                rates = self._curve.survival(log_median, predictors, 1).first
                factor = sign * self._curve.shares / (rates[0] @ self._curve.shares)[:, None]
                for index, predictor in enumerate(setting):
                    moved = factor * rates[index] * (1 if self.axis.is_log else value)
                    total = moved.sum(1, keepdims=True) if predictor.design is None else moved @ predictor.design
                    gradient[:, predictor.slots] += total
        return position, gradient


class _StandardisedCurve(MeanOrZero):
    """The rows' average survival. As a mean it gives each row the median plus the row's influence on it."""

    density: FailureTime

    def __init__(self, recipe: Averaging) -> None:
        super().__init__(recipe.mean.density)
        self.shares = recipe.weights / recipe.weights.sum()

    def survival(self, log_time: Array, predictors: Sequence[Array], order: int) -> Dual:
        logs = self.density.log_survival(log_time, predictors, order)
        return logs.through((np.exp(logs.value),) * 3)

    def log_median(self, predictors: Sequence[Array]) -> Array:
        def residual(log_time: Array, which: Array) -> Array:
            rows = self.survival(log_time[:, None], [each[which] for each in predictors], 0)
            return special.logit(rows.value @ self.shares)

        own = self.log(predictors, 0).value[:, self.shares > 0]
        found = secant(residual, np.median(own, axis=1), np.full(len(own), 0.01), _ROOT_ERROR)
        # Between groups whose times are far apart the curve is level, and a root needs a bracket.
        if len(failed := np.flatnonzero(np.isnan(found))):
            ends = np.c_[own[failed].min(axis=1) - 1, own[failed].max(axis=1) + 1]
            which, roots = all_roots(lambda at, each: residual(at, failed[each]), ends, len(failed))
            found[failed[which]] = roots
        return found[:, None]

    def __call__(self, predictors: Sequence[Array], order: int) -> Dual:
        if not predictors:
            return super().__call__(predictors, order)
        log_median = self.log_median(predictors)
        rows = self.survival(log_median, predictors, 1)
        influence = (rows.value - 0.5) / (rows.first[0] @ self.shares)[:, None]
        return Dual(np.exp(log_median) * (1 + influence), {}, {}, 0)
