"""Any model with `loglikeobs`, such as a user's subclass of GenericLikelihoodModel."""

import copy
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import linalg

from unitlik.adapters.common import first_slope, make_source, own_copy
from unitlik.errors import UnsupportedFitError
from unitlik.inference.solver.black_box_modes import AFFORDABLE, set_up
from unitlik.likelihood.base import Parameter
from unitlik.likelihood.source import Source
from unitlik.models.black_box import BlackBox
from unitlik.models.regressions.glm import unused_name
from unitlik.numerics.arrays import Array, quiet

_SAME_SUM = 1e-8
"""The relative difference within which loglikeobs adds up to loglike."""


@dataclass(frozen=True)
class _RowLogLikelihood:
    model: Any

    def __call__(self, theta: Array) -> Array:
        try:
            return np.asarray(self.model.loglikeobs(theta.copy()), float).ravel()
        except (ArithmeticError, ValueError):  # how math and linalg say that parameters are not valid
            return np.full(len(self.model.endog), -np.inf)


def _parameter(function: _RowLogLikelihood, theta: Array, here: Array, place: int, name: str) -> Parameter:
    """Keep a parameter to its side of 0 if the model ignores its sign, as with a scale that is squared."""

    def matters(factor: float) -> bool:
        return not np.array_equal(function(np.where(np.arange(len(theta)) == place, factor * theta, theta)), here)

    if matters(-1) or not matters(1.1):
        return Parameter(name)
    return Parameter(name, lower=0.0) if theta[place] > 0 else Parameter(name, upper=0.0)


def _as_fitted(blank: BlackBox, results: Any, top: float) -> BlackBox | None:
    """Return a large fit's likelihood with no search, if it falls from the estimates as their covariance says."""
    covariance = getattr(results, "normalized_cov_params", None)
    if blank.n_terms * len(blank.start) <= AFFORDABLE or covariance is None or not np.isfinite(covariance).all():
        return None
    root, failed = linalg.lapack.dpotrf(covariance, lower=True, clean=True)
    if failed:
        return None
    drops = top - blank.loglik(np.r_[blank.start + root.T, blank.start - root.T])
    return replace(blank, directions=root) if (np.abs(drops - 0.5) < 0.25).all() else None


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
    if not np.isclose(rows.sum(), total, rtol=_SAME_SUM):
        raise UnsupportedFitError(
            f"{name}.loglikeobs adds up to {rows.sum():.8g}, but the fit maximised a loglike of {total:.8g}. "
            "Make the two agree; put a penalty in prior= instead."
        )
    names = _names(results.model, len(start))
    function = _RowLogLikelihood(model)
    parameters = tuple(_parameter(function, start, rows.ravel(), place, each) for place, each in enumerate(names))
    steps = np.diag(np.where(start == 0, 1, np.abs(start)) / np.sqrt(rows.size))
    blank = BlackBox(function, parameters, start, rows.size, steps, start)
    likelihood = _as_fitted(blank, results, total) or set_up(blank, np.empty((0, len(start))))[0]
    return make_source(results, likelihood, name, natural_focus=first_slope(results.model, names))
