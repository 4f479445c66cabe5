"""Foci that average a model's mean over rows: at one setting, between two, or along a variable.

The standardised mean is Σ wᵢ μ(xᵢ, θ) / Σ wᵢ, with one variable set alike in every row (Lane and Nelder 1982). Its
derivative in that variable is the average marginal effect.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement, pairwise
from typing import Any, Literal

import numpy as np

from unitlik.focus.base import Axis, Focus, Level, LinearFocus
from unitlik.likelihood.base import Derivatives
from unitlik.models.regressions.means import Mean
from unitlik.numerics.arrays import ALL, Array, blocks
from unitlik.numerics.design import Predictor, hessian_along, hessians_along, is_wide, stacked
from unitlik.numerics.differences import first_difference
from unitlik.numerics.dual import Dual
from unitlik.numerics.links import Identity, Log
from unitlik.numerics.subsampling import subsample
from unitlik.numerics.tolerances import HUGE, NEGLIGIBLE

# A level set's other branches have an appreciable likelihood only with few rows for each parameter.
_ROWS_PER_PARAMETER_FOR_BRANCHES = 40
_DIFFERENCE = 1e-5  # in units of the predictor
_CERTAIN = 1e-5  # a fitted probability this close to 0 or 1 is at its limit


class MeanOrZero(Mean):
    """A mean that is 0 at an empty setting, which makes a standardised mean a difference from nothing."""

    def __call__(self, predictors: Sequence[Array], order: int) -> Dual:
        return super().__call__(predictors, order) if predictors else Dual(np.zeros(1), {}, {}, order)


@dataclass(frozen=True, eq=False)
class Averaging:
    """What to average, and over which rows. The two settings are lists of predictors.

    A "difference" or "ratio" compares the second setting with the first. For a "slope", the second
    holds the rates at which the first changes. A "prediction" is the mean at the second, and its first is empty.
    """

    kind: Literal["prediction", "slope", "difference", "ratio"]
    label: str
    mean: Mean
    settings: Sequence[Sequence[Predictor]]
    weights: Array
    size: int
    """The number of parameters."""

    def take(self, rows: Array) -> "Averaging":
        settings = [[each.take(rows) for each in setting] for setting in self.settings]
        return replace(self, settings=settings, weights=self.weights[rows])

    def focus(self) -> Focus:
        """Return the simplest focus that this is."""
        if not self.weights.any():
            raise ValueError(f"No row is left to average over for the {self.label}.")
        if not self.weights.all():
            return _with_recipe(self.take(np.flatnonzero(self.weights)).focus(), self)
        link = self.mean.link
        if self.kind == "prediction" and self.rows_are_alike():
            one = self.take(np.arange(1))
            return _Prediction(one) if link is None else _linked_prediction(one)
        if self.kind == "prediction" and isinstance(link, Identity):
            return _LinearMean(self)
        if self.kind == "prediction":
            return _PositiveMean(self) if self.mean.range[0] == 0 or isinstance(link, Log) else _SignedMean(self)
        if isinstance(link, Identity):
            return _LinearRatio(self) if self.kind == "ratio" else _LinearAverage(self)
        if self.kind == "ratio" and isinstance(link, Log) and self.is_uniform():
            return LinearFocus(self.label, self.embedded(self.change(0)[0]), axis=Axis(link))
        if self.kind == "slope":
            return _Slope(self)
        return _Ratio(self) if self.kind == "ratio" else _Difference(self)

    def design(self, setting: int, index: int = 0) -> Array:
        design = self.settings[setting][index].design
        return np.zeros((1, 1)) if design is None else design

    def change(self, index: int) -> Array:
        """Return how one predictor's design differs between the settings."""
        return self.design(-1, index) - (self.design(0, index) if self.kind in ("difference", "ratio") else 0)

    def is_uniform(self) -> bool:
        """Return whether the first predictor changes by the same amount in every row."""
        change = self.change(0)
        return bool((np.ptp(change, axis=0) <= NEGLIGIBLE * np.abs(change[0])).all())

    def rows_are_alike(self) -> bool:
        """Return whether every row has the same predictors at the second setting."""
        parts = [part for each in self.settings[1] for part in (each.design, each.offset) if part is not None]
        return all((part == part[0]).all() for part in parts)

    def embedded(self, coefficients: Array, index: int = 0) -> Array:
        weights = np.zeros(self.size)
        weights[self.settings[1][index].slots] = coefficients
        return weights

    def average(self, values: Array) -> Array:
        return self.weights @ values / self.weights.sum()

    def linear_form(self, setting: int) -> tuple[Array, float]:
        """Return the weights and the offset of the first predictor's average."""
        offset = self.settings[setting][0].offset
        return self.embedded(self.average(self.design(setting))), 0.0 if offset is None else float(self.average(offset))

    def uses(self) -> Array:
        """Return the parameters that matter, with those of the variable that changes first."""
        changing, present = np.zeros(self.size), np.zeros(self.size)
        for index, predictor in enumerate(self.settings[0] or self.settings[1]):
            changing[predictor.slots] = self.change(index).any(axis=0)
            present[predictor.slots] = predictor.design is None or predictor.design.any(axis=0)
        return np.r_[np.flatnonzero(changing), np.flatnonzero(present * (1 - changing))]


class _Averaged(Focus):
    recipe: Averaging

    def take(self, rows: Array) -> Focus:
        return self.recipe.take(rows).focus()


def _with_recipe(focus: Focus, recipe: Averaging) -> Focus:
    if isinstance(focus, _Averaged):
        focus.recipe = recipe
    return focus


def _linked_prediction(recipe: Averaging) -> Focus:
    assert recipe.mean.link is not None
    focus = LinearFocus(recipe.label, *recipe.linear_form(1), Axis(recipe.mean.link))
    lower, upper = np.array(recipe.mean.link.predictor_range(*recipe.mean.range))[:: focus.axis.sign] * focus.axis.sign
    focus.limits, focus.predicts = (lower, upper), True
    return focus


class _LinearAverage(_Averaged, LinearFocus):
    def __init__(self, recipe: Averaging) -> None:
        self.recipe = recipe
        LinearFocus.__init__(self, recipe.label, recipe.embedded(recipe.average(recipe.change(0))))
        self.same_in_all_rows = recipe.is_uniform()

    def take(self, rows: Array) -> Focus:
        return self if self.same_in_all_rows else super().take(rows)


class _LinearMean(_Averaged, LinearFocus):
    def __init__(self, recipe: Averaging) -> None:
        self.recipe, self.limits = recipe, recipe.mean.range
        LinearFocus.__init__(self, recipe.label, *recipe.linear_form(1))


class _LinearRatio(_Averaged):
    """A ratio of two linear forms. Its set is Fieller's, and may be two rays."""

    flat_levels = may_branch = True

    def __init__(self, recipe: Averaging) -> None:
        self.recipe, self.label, self.uses = recipe, recipe.label, recipe.uses()
        self.weights, self.offsets = map(np.array, zip(recipe.linear_form(0), recipe.linear_form(1), strict=True))

    def position(self, theta: Array) -> Array:
        bottom, top = (theta @ self.weights.T + self.offsets).T
        return top / bottom

    def gradient(self, theta: Array) -> Array:
        level = self.level(theta, self.position(theta))
        return level.gradient / level.rate[:, None]

    def level(self, theta: Array, t: Array) -> Level:
        bottom, top = (theta @ self.weights.T + self.offsets).T
        return Level(top - t * bottom, self.weights[1] - t[:, None] * self.weights[0], bottom)


class _Curved(_Averaged):
    """An average with curved levels."""

    no_pole = predicts = True
    n_sets = 1
    """The rows are so many imputed data sets of one size, and the position is the mean of theirs."""

    def __init__(self, recipe: Averaging) -> None:
        self.recipe, self.label, self.uses = recipe, recipe.label, recipe.uses()
        self.mean, self.settings, self.shares = recipe.mean, recipe.settings, recipe.weights / recipe.weights.sum()
        self.may_branch = 1 < len(self.shares) <= _ROWS_PER_PARAMETER_FOR_BRANCHES * len(self.uses)
        self.averages_chances = self.mean.range == (0, 1) and bool(self.mean.link or self.mean.density.outcomes)

    @abstractmethod
    def expand(self, theta: Array, order: int, basis: Array) -> Derivatives:
        """Return the position, its gradient in the parameters, and its Hessian along `basis`."""

    def _row_values(self, theta: Array) -> list[Array]:
        """Return what is averaged, (B, n), for each average that the position is made of."""
        return [self.mean([each(theta, ALL) for each in setting], 0).value for setting in self.settings if setting]

    def near(self, theta: Array) -> Focus:
        count = len(self.shares)
        found = subsample(count, lambda: np.vstack([np.ones(count), *self._row_values(theta)]) * self.shares)
        if found is None:
            return self
        rows, factors = found
        fewer = type(self)(replace(self.recipe.take(rows), weights=self.shares[rows] * factors))
        fewer.may_branch, fewer.uses = self.may_branch, self.uses
        return fewer

    def merged(self, others: Sequence[Any]) -> Focus | None:
        versions = [self, *others]
        if self.mean.link is None or any(type(each) is not type(self) for each in others):
            return None
        first, second = (stacked([each.settings[setting] for each in versions]) for setting in (0, 1))
        if first is None or second is None:
            return None
        weights = np.concatenate([each.shares for each in versions])
        together = type(self)(replace(self.recipe, settings=[first, second], weights=weights))
        together.n_sets = len(versions)
        return together

    def _in_batches(self, theta: Array, order: int) -> tuple[Array, Array]:
        size, no_basis = max(2**16 // len(self.shares), 1), np.empty((theta.shape[1], 0))
        value, gradient = np.empty(len(theta)), np.empty(theta.shape)
        for first in range(0, len(theta), size):
            some = slice(first, first + size)
            value[some], gradient[some], _ = self.expand(theta[some], order, no_basis)
        return value, gradient

    def position(self, theta: Array) -> Array:
        return self._in_batches(theta, 0)[0]

    def gradient(self, theta: Array) -> Array:
        return self._in_batches(theta, 1)[1]

    def level(self, theta: Array, t: Array) -> Level:
        value, gradient = self._in_batches(theta, 1)
        return Level(value - t, gradient, np.ones(len(theta)))

    def curvatures(self, theta: Array, t: Array, basis: Array, steps: Array) -> Array:
        width = len(self.shares) * basis.shape[1]
        return np.nan_to_num(
            np.concatenate([self.expand(theta[some], 2, basis).hessian for some in blocks(len(t), width, 2**19)])
        )

    def _total(self, rows: Dual, predictors: Sequence[Predictor], basis: Array) -> Derivatives:
        """Average rows that are functions of the predictors, and carry their derivatives to the parameters."""
        count, size = len(rows.value), basis.shape[1]
        hessian = np.zeros((count, size, size))
        if basis.size:
            shape = count, len(self.shares)
            second = {pair: np.broadcast_to(each * self.shares, shape) for pair, each in rows.second.items()}
            if is_wide(len(self.shares), size):
                for row in range(count):
                    hessian[row] = hessian_along(predictors, {pair: each[row] for pair, each in second.items()}, basis)
            else:
                hessian += hessians_along(predictors, second, basis)
        return Derivatives(rows.value @ self.shares, self._gradients(rows, predictors, [ALL])[0], hessian)

    def _gradients(self, rows: Dual, predictors: Sequence[Predictor], parts: Sequence[slice]) -> Array:
        """Return what each part of the rows adds to the gradient of their average, (parts, B, p)."""
        gradients = np.zeros((len(parts), len(rows.value), self.recipe.size))
        for index, first in rows.first.items():
            predictor, weighted = predictors[index], np.atleast_2d(first * self.shares)
            for gradient, some in zip(gradients, parts, strict=True):
                gradient[:, predictor.slots] += predictor.summed(weighted[:, some], some)
        return gradients

    def _in_each_set(self, values: Array) -> Array:
        """Return the averages, (B, sets), of the rows' values."""
        shares = self.shares.reshape(self.n_sets, -1)
        return self.n_sets * np.einsum("bsn,sn->bs", values.reshape(len(values), *shares.shape), shares)

    def _plain_average(self, setting: Sequence[Predictor], theta: Array, order: int, basis: Array) -> Derivatives:
        return self._total(self.mean([each(theta, ALL) for each in setting], order), setting, basis)

    def _log_average(self, setting: Sequence[Predictor], theta: Array, order: int, basis: Array) -> Derivatives:
        """Return the log of the average mean. It keeps its digits where the means underflow, or round to 1."""
        if order or self.mean.link is None:
            return self._average_in_logs(setting, theta, order, basis)
        plain = self._in_each_set(self.mean([each(theta, ALL) for each in setting], 0).value)
        is_plain = ((plain > 1 / HUGE) & (plain < HUGE) & (np.abs(plain - 1) > _CERTAIN)).all(axis=1)
        value = np.log(np.where(is_plain[:, None], plain, 1)).sum(axis=1) / self.n_sets
        if not is_plain.all():
            value[~is_plain] = self._average_in_logs(setting, theta[~is_plain], order, basis).value
        return Derivatives(value, np.zeros(theta.shape), np.empty((len(theta), 0, 0)))

    def _average_in_logs(self, setting: Sequence[Predictor], theta: Array, order: int, basis: Array) -> Derivatives:
        logs = self.mean.log([each(theta, ALL) for each in setting], order)
        by_set = logs.value.reshape(len(theta), self.n_sets, -1)
        largest = by_set.max(axis=2, keepdims=True)
        scaled = np.exp(by_set - largest)
        averages = self._in_each_set(scaled)
        rows = logs.through(((scaled / averages[..., None]).reshape(logs.value.shape),) * 3)
        _, gradient, hessian = self._total(rows, setting, basis)
        if basis.size:
            sets = [slice(*ends) for ends in pairwise(range(0, len(self.shares) + 1, by_set.shape[2]))]
            along = self._gradients(rows, setting, sets) @ basis
            hessian -= self.n_sets * along.transpose(1, 2, 0) @ along.swapaxes(0, 1)
        log_shares = np.log(averages)
        if (alike := averages > 1 - _CERTAIN).any():
            log_shares[alike] = np.log1p(self._in_each_set(np.expm1(by_set - largest))[alike])
        return Derivatives((largest[..., 0] + log_shares).sum(axis=1) / self.n_sets, gradient, hessian)


def _minus(left: Derivatives, right: Derivatives) -> Derivatives:
    return Derivatives(*(a - b for a, b in zip(left, right, strict=True)))


class _Prediction(_Curved):
    """A mean that needs several predictors, on the log scale, or the logit scale for a probability."""

    def __init__(self, recipe: Averaging) -> None:
        super().__init__(recipe)
        self.axis = Axis(self.mean.search_link)

    def take(self, rows: Array) -> Focus:
        return self

    def expand(self, theta: Array, order: int, basis: Array) -> Derivatives:
        setting = self.settings[1]
        return self._total(self.mean.linked([each(theta, ALL) for each in setting], order), setting, basis)


class _PositiveMean(_Curved):
    axis = Axis(Log())

    def __init__(self, recipe: Averaging) -> None:
        super().__init__(recipe)
        self.limits = -np.inf, float(np.log(self.mean.range[1]))

    def expand(self, theta: Array, order: int, basis: Array) -> Derivatives:
        return self._log_average(self.settings[1], theta, order, basis)


class _SignedMean(_Curved):
    def expand(self, theta: Array, order: int, basis: Array) -> Derivatives:
        return self._plain_average(self.settings[1], theta, order, basis)


class _Ratio(_Curved):
    axis = Axis(Log())

    def expand(self, theta: Array, order: int, basis: Array) -> Derivatives:
        return _minus(*(self._log_average(setting, theta, order, basis) for setting in self.settings[::-1]))


class _Difference(_Curved):
    def __init__(self, recipe: Averaging) -> None:
        super().__init__(recipe)
        width = self.mean.range[1] - self.mean.range[0]
        self.limits = -width, width

    def expand(self, theta: Array, order: int, basis: Array) -> Derivatives:
        return _minus(*(self._plain_average(setting, theta, order, basis) for setting in self.settings[::-1]))


class _Slope(_Curved):
    def __init__(self, recipe: Averaging) -> None:
        super().__init__(recipe)
        self.saturates = self.mean.range == (0, 1)

    def check_limit(self, theta: Array, spread: Array, natural: Array) -> None:
        if not self.saturates:
            return
        rates = {k: each for k, each in enumerate(self.settings[1]) if each.design is not None}
        moves, steps = (np.array([rate.along(each, ALL) for rate in rates.values()]) for each in (spread, natural))
        errors, usual = (np.linalg.norm(each, axis=(0, 2)) for each in (moves, steps))
        # A predictor's rate has no estimate, and yet the chance of each such row is too near 0 or 1 to show it.
        first = self.mean([each(theta[None], ALL) for each in self.settings[0]], 1).first
        shown = np.linalg.norm(sum(first[k].T * move for k, move in zip(rates, moves, strict=True)), axis=1)
        if (unknown := errors > 100 * usual).any() and (shown < _CERTAIN * errors)[unknown].all():
            raise ValueError(
                f"The {self.label} has no estimate: by separation the fitted curve is a step, and moving the step "
                "close to a row gives a slope of any size at no cost. Use the coefficient, or a difference()."
            )

    def _row_values(self, theta: Array) -> list[Array]:
        return [self._slopes(theta, 0).value]

    def expand(self, theta: Array, order: int, basis: Array) -> Derivatives:
        return self._total(self._slopes(theta, order), [*self.settings[0], *self.settings[1]], basis)

    def _slopes(self, theta: Array, order: int) -> Dual:
        at = [each(theta, ALL) for each in self.settings[0]]
        rates = {k: each(theta, ALL) for k, each in enumerate(self.settings[1]) if each.design is not None}
        mean, count = self.mean(at, min(order + 1, 2)), len(at)

        def second(i: int, j: int) -> Array:
            return mean.second.get((min(i, j), max(i, j)), 0.0)

        # The rates are further predictors, numbered after the first ones.
        rows = Dual(sum(mean.first[k] * rate for k, rate in rates.items()), {}, {}, order)
        if order:
            rows.first = {i: sum(second(i, k) * rate for k, rate in rates.items()) for i in range(count)}
            rows.first |= {count + k: mean.first[k] for k in rates}
        if order > 1:
            rows.second = {(i, count + k): second(i, k) for i in range(count) for k in rates}
            # Third derivatives only steer the search, so a difference along the rates is enough.
            step = _DIFFERENCE * self.mean.unit(at[0]) / np.max(np.abs(list(rates.values())), axis=0).clip(1 / HUGE)
            up, down = (
                self.mean([each + side * rates[k] if k in rates else each for k, each in enumerate(at)], 2).second
                for side in (step, -step)
            )
            pairs = (pair for pair in combinations_with_replacement(range(count), 2) if pair in up)
            rows.second |= {pair: first_difference(down[pair], up[pair], step) for pair in pairs}
        return rows
