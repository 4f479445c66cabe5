"""Any model with `loglikeobs`, such as a user's subclass of GenericLikelihoodModel."""

import copy
import warnings
from functools import cached_property
from typing import Any

import numpy as np
from scipy import stats

from unitlik.adapters.common import first_slope, make_source, own_copy
from unitlik.arrays import ALL, Array, Rows, quiet
from unitlik.errors import UnsupportedFitError
from unitlik.likelihood.base import Likelihood, Parameter, TermDerivatives
from unitlik.likelihood.glm import unused_name
from unitlik.likelihood.source import Source

_ROWS_PER_PARAMETER_FOR_RESTARTS = 40


class RowsOfModel(Likelihood):
    """A model's own `loglikeobs`. It gives all rows at once, so the last answers are kept for the next block."""

    def __init__(self, model: Any, names: list[str], start: Array) -> None:
        self.model, self.start, self.n_terms = model, start, len(model.endog)
        self.parameters = tuple(self._parameter(place, name) for place, name in enumerate(names))
        self._last_terms: tuple[bytes, Array] = (b"", np.empty(0))
        self._last_derivatives: tuple[bytes, TermDerivatives | None] = (b"", None)

    def _parameter(self, place: int, name: str) -> Parameter:
        """Keep a parameter to its side of 0 if the model ignores its sign, as with a scale that is squared."""
        factors = np.ones((3, len(self.start)))
        factors[:, place] = 1, -1, 1.1
        here, mirrored, moved = map(self._rows, self.start * factors)
        if not np.array_equal(here, mirrored) or np.array_equal(here, moved):
            return Parameter(name)
        return Parameter(name, lower=0.0) if self.start[place] > 0 else Parameter(name, upper=0.0)

    def _rows(self, point: Array) -> Array:
        try:
            return np.asarray(self.model.loglikeobs(point.copy()), float).ravel()
        except (ArithmeticError, ValueError):  # how math and linalg say that parameters are not valid
            return np.full(self.n_terms, np.nan)

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        key, values = self._last_terms
        if key != theta.tobytes() or not len(theta):
            values = np.reshape([self._rows(point) for point in theta], (len(theta), self.n_terms))
            self._last_terms = theta.tobytes(), values
        return values[:, rows].copy()

    def loglik(self, theta: Array) -> Array:
        totals = np.array([self._rows(point).sum() for point in theta])
        return np.where(np.isnan(totals), -np.inf, totals)

    def term_derivatives(self, theta: Array, basis: Array, rows: Rows = ALL) -> TermDerivatives:
        wanted, (key, found) = theta.tobytes() + basis.tobytes(), self._last_derivatives
        if found is None or key != wanted:
            found = super().term_derivatives(theta, basis)
            self._last_derivatives = wanted, found
        return TermDerivatives(*(each[rows].copy() for each in found))

    @cached_property
    @quiet
    def neutral(self) -> Array:
        """The model's own first guess, if the fit may have run off to infinity from there."""
        guess = own_copy(getattr(self.model, "start_params", np.full(len(self.start), 0.1)))
        if guess.shape != self.start.shape:
            return self.start
        guess = np.clip(guess, *self.bounds)
        drop = np.subtract(*self.loglik(np.array([self.start, guess])))
        return guess if drop < 10 * self.n_terms else self.start

    def starts(self) -> Array:
        size = len(self.start)
        if self.n_terms > _ROWS_PER_PARAMETER_FOR_RESTARTS * size:
            return super().starts()
        moves = stats.norm.ppf(stats.qmc.Halton(size, rng=0).random(2)) @ self.basis.T * np.sqrt(self.n_terms / size)
        return np.clip(np.r_[self.neutral[None], self.start + moves, self.start - moves], *self.bounds)


def _private_copy(model: Any) -> Any:
    """Copy a model with its arrays, but without the user's data frame and the formula, which cannot be copied."""
    data = copy.copy(model.data)
    specs = [getattr(each, name, None) for each in (model, data) for name in ("design_info", "model_spec")]
    left_out = {id(each): None for each in (*specs, getattr(data, "frame", None)) if each is not None}
    vars(data).update(dict.fromkeys(("frame", "design_info", "model_spec", "orig_endog", "orig_exog")))
    return copy.deepcopy(model, left_out | {id(model.data): data})


def _names(model: Any, size: int) -> list[str]:
    names: list[str] = []
    printed = [str(name) for name in model.exog_names or ()]
    for name in [*printed, *(f"par{place}" for place in range(size))][:size]:
        names.append(unused_name(name, names))
    return names


@quiet
def generic_source(results: Any) -> Source:
    model, name, start = _private_copy(results.model), type(results.model).__name__, own_copy(results.params)
    remedy = "Give the class a loglikeobs(params) that returns one value for each row, or use unitlik.fit."
    try:
        with warnings.catch_warnings(action="ignore"):
            rows, total = np.asarray(model.loglikeobs(start.copy()), float), float(np.sum(model.loglike(start.copy())))
    except (AttributeError, NotImplementedError) as error:
        raise UnsupportedFitError(f"{name} has no log-likelihood for each row. {remedy}") from error
    if rows.size != len(model.endog) or start.ndim != 1:
        raise UnsupportedFitError(f"{name}.loglikeobs gives {rows.size} values for {len(model.endog)} rows. {remedy}")
    if not np.isfinite(rows).all():
        raise ValueError(f"{name}.loglikeobs is not finite at the estimates. Fit again, from other start_params.")
    if not np.isclose(rows.sum(), total, rtol=1e-8):
        raise UnsupportedFitError(
            f"{name}.loglikeobs adds up to {rows.sum():.8g}, but the fit maximised a loglike of {total:.8g}. "
            "Make the two agree; put a penalty in prior= instead."
        )
    names = _names(results.model, len(start))
    likelihood = RowsOfModel(model, names, start)
    return make_source(results, likelihood, name, natural_focus=first_slope(results.model, names))
