"""Whether the likelihood that an adapter built is the one that the fit maximised, on the data that it had.

A model shares the user's arrays, and its class does not say all that it does. Estimates at which our own score
is 0 need no more proof. Any others, as of a fit that did not converge, must reproduce what the fit recorded.
"""

import copy
import warnings
from typing import Any

import numpy as np
from statsmodels.genmod.generalized_estimating_equations import GEE
from statsmodels.genmod.generalized_linear_model import GLM
from statsmodels.regression.linear_model import RegressionModel
from statsmodels.regression.mixed_linear_model import MixedLM
from statsmodels.stats.sandwich_covariance import cov_cluster

from unitlik.adapters.common import optimised, own_copy, total_offset
from unitlik.errors import UnsupportedFitError
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import constant_of
from unitlik.likelihood.source import AsFitted, Source
from unitlik.models.regressions.glm import GeneralisedLinear
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import NEGLIGIBLE, ROUNDING

_SAME_SUM = 1e-8
"""How far one sum may differ from itself when statsmodels computes it again."""
_SAME = 1e-6
"""How far our value of a function may differ from statsmodels' own."""
_ROUGHLY_SAME = 1e-3
"""The same for what is differenced, inverted, or found by iteration."""
_CLIPPED = 1e-6
"""statsmodels may clip a mean that is this near to 0 or 1."""
_PINV_CUTOFF = 1e-15
"""The relative singular value that statsmodels' pseudo-inverse drops."""
_LEAST_INFORMATION = 1e-3
"""The root information below which a coefficient is as good as unidentified."""
_ILL_CONDITIONED = 1e8
"""The condition number beyond which a covariance cannot be reproduced."""
# In standard errors: estimates this near to the maximum are at it.
_AT_MAXIMUM = 1e-3
# Making a covariance again costs a good share of a fit, so it is done only for designs of up to this many numbers.
_LARGEST_REMADE = 200_000


def data_changed(sign: str) -> ValueError:
    return ValueError(
        f"The fit's data or estimates have changed since it was made: {sign}. statsmodels does not copy the "
        "arrays and frames that it is given, so writing to them changes the model. Fit again, on a copy."
    )


@quiet
def check_agreement(results: Any, source: Source) -> None:
    """Raise an error unless the source's likelihood is the fit's."""
    model = results.model
    with warnings.catch_warnings(action="ignore"):
        if isinstance(model, MixedLM):
            _check_mixed(model)
        elif isinstance(model, GEE):
            assert isinstance(source.likelihood, GeneralisedLinear)
            _check_gee(results, source.likelihood)
        elif isinstance(model, RegressionModel | GLM):
            assert isinstance(source.likelihood, GeneralisedLinear)
            (_check_glm if isinstance(model, GLM) else _check_least_squares)(results, source.likelihood)
        else:
            _check_likelihood_model(results, *(source.as_fitted or AsFitted(source.likelihood)))
        _check_clusters(optimised(results))


def _check_clusters(results: Any) -> None:
    """Require the array of clusters, which is the user's own too, to give the covariance that the fit printed."""
    if getattr(results, "cov_type", "").lower() != "cluster" or results.model.exog.size > _LARGEST_REMADE:
        return
    options, printed = results.cov_kwds, np.diagonal(results.cov_params_default)
    if np.ndim(options["groups"]) == 1 and np.isfinite(printed).all():
        try:
            now = cov_cluster(results, options["groups"], options["use_correction"]).diagonal()
        except np.linalg.LinAlgError:  # aliased columns
            return
        # A model that was fitted again rounds differently, which shows where the information is nearly singular.
        if not _agree(now * (options.get("scaling_factor") or 1), printed, _ROUGHLY_SAME) and _is_regular(results):
            raise data_changed("its clusters no longer give its covariance")


def _is_regular(results: Any) -> bool:
    model = results.model
    information = model.wexog.T @ model.wexog if hasattr(model, "wexog") else -model.hessian(results.params)
    spreads = np.sqrt(information.diagonal())
    return bool(
        (spreads > _LEAST_INFORMATION).all()
        and np.linalg.cond(information / spreads / spreads[:, None]) < _ILL_CONDITIONED
    )


def _check_mixed(model: Any) -> None:
    names = ("endog", "exog", "exog_re")[: 3 if model.k_re else 2]
    _check_copies(model, model.row_indices, {name: getattr(model, name) for name in names})


def _check_gee(results: Any, likelihood: GeneralisedLinear) -> None:
    model = results.model
    _check_family(results, likelihood)
    arrays = {"endog": model.endog, "exog": model.exog, "weights": model.weights, "offset": total_offset(model)}
    _check_copies(model, model.group_indices, {name: each for name, each in arrays.items() if each is not None})


def _check_copies(model: Any, members: Any, arrays: dict[str, Any]) -> None:
    """Compare the arrays with the copies that the model made for each group."""
    order = np.concatenate([members[label] for label in model.group_labels])
    for name, values in arrays.items():
        if not np.array_equal(np.asarray(values)[order], np.concatenate(getattr(model, f"{name}_li"))):
            raise data_changed(f"{name} is not what the model was given")


def _check_least_squares(results: Any, likelihood: GeneralisedLinear) -> None:
    """Require the normal equations to hold, as nearly as the fit's own arithmetic could solve them."""
    model, mean, y = results.model, likelihood.predictors[0], likelihood.data["y"]
    away = np.linalg.norm(mean.factor.root @ (likelihood.start[mean.slots] - results.params))
    size = np.sqrt(y @ y if mean.weights is None else y * y @ mean.weights)
    own = getattr(model, "wexog_singular_values", None)
    own = np.linalg.svd(mean.factor.root, compute_uv=False) if own is None else np.asarray(own)
    singular = own[: len(mean.factor.root)]
    # A pseudo-inverse leaves out the smallest singular values, and may keep one that is only rounding.
    condition = singular[0] / min(singular[-1], own[own > _PINV_CUTOFF * own[0]][-1]) if len(singular) else np.inf
    roots = np.sqrt(np.ravel(getattr(model, "weights", 1.0))[:1])
    rounding = ROUNDING + 30 * condition * _rounding(model.wexog, model.wendog) + 2 * _rounding(roots)
    rounding += 30 * _rounding(model.wexog) * singular.max(initial=0) * np.linalg.norm(results.params) / size
    if away > size * rounding:
        raise data_changed("its estimates are no longer those of least squares")
    if likelihood.structure.dispersion is not None and getattr(results, "cov_params_default", None) is None:
        squares = likelihood.start[-1] ** 2 * likelihood.counts.sum() + away**2
        counts = np.array([results.df_resid, model.df_resid, len(y) - len(singular)])
        if not np.isclose(np.sqrt(results.scale * counts), np.sqrt(squares), _ROUGHLY_SAME, size * rounding).any():
            raise ValueError(
                f"The fit's scale, {results.scale:.6g}, is not that of its residuals: it was set by hand, or the data "
                "have changed. Fit again. For a known scale, use cov_type='fixed scale' and cov_kwds={'scale': ...}."
            )


def _check_glm(results: Any, likelihood: GeneralisedLinear) -> None:
    """Require the link and variance to be those of their types, and the data to give what the fit recorded."""
    _check_family(results, likelihood)
    theta = np.r_[results.params, likelihood.start[len(results.params) :]]
    coefficients = likelihood.basis[:, ~likelihood.basis[len(results.params) :].any(axis=0)]
    score = likelihood.derivatives(theta[None], coefficients, 1).gradient[0]
    # Without a free dispersion, the unit of the weights would set that of the score.
    unit = 1.0 if likelihood.weights is None else min(np.sqrt(likelihood.weights.mean()), 1.0)
    if not np.linalg.norm(score) < _AT_MAXIMUM * unit:
        _check_glm_record(results)


def _check_family(results: Any, likelihood: GeneralisedLinear) -> None:
    given, family, mean = results.model.family, likelihood.density, likelihood.predictors[0]
    rows = np.linspace(0, likelihood.n_terms - 1, 200).astype(int)
    eta = mean(np.array([likelihood.start]), rows)[0]
    means, slopes, _ = np.broadcast_arrays(*family.link.mean(eta))
    # statsmodels clips what is near the ends of a range.
    inside = (
        (np.abs(means) > _CLIPPED) & (np.abs(means - 1) > _CLIPPED) & (eta > family.valid[0]) & (eta < family.valid[1])
    )
    inside &= np.abs(slopes) > ROUNDING
    eta, means, slopes = eta[inside], means[inside], slopes[inside]
    if not _agree(given.link.inverse(eta), means, _SAME) or not _agree(
        given.link.deriv(means) * slopes, 1.0, _ROUGHLY_SAME
    ):
        raise UnsupportedFitError(
            f"The inverse and deriv of this fit's link ({type(given.link).__name__}) are not those of one function, "
            "so the fit maximised no likelihood. Correct them in a subclass of links.Link, and fit again."
        )
    try:
        same_variance = _agree(given.variance(means), family.variance(means), _SAME)
    except ValueError:  # it has a value for each row
        same_variance = False
    if not same_variance:
        raise UnsupportedFitError(
            f"This fit's variance function is not that of its {type(given).__name__} family, so it did not maximise "
            "that likelihood. For a variance of mean ** p use Tweedie(var_power=p, eql=True), and give alpha or "
            "var_power when you make the family. For any other, keep the family's own and use a robust cov_type."
        )


def _check_glm_record(results: Any) -> None:
    """Compare the deviance or scale of the last iteration, or the optimiser's log-likelihood, with today's."""
    model, inner = results.model, optimised(results)
    history, family = getattr(inner, "fit_history", {}), copy.copy(model.family)
    offset, trials = total_offset(model), own_copy(model.n_trials)
    # A family keeps the trials of the last model that used it.
    family.n = trials
    last = history["params"][-1] if inner is results and len(history.get("params", ())) > 2 else results.params
    mean = family.fitted(model.exog @ last + (0 if offset is None else offset))
    weights = {"var_weights": model.var_weights, "freq_weights": model.freq_weights}
    deviance = family.deviance(model.endog, mean, **weights)
    if not isinstance(results.scale, np.ndarray) and results.scale != 1:
        pearson = model.var_weights * ((model.endog - mean) ** 2 / family.variance(mean)) * model.freq_weights
        recorded, now = results.scale * inner.df_resid, [deviance, pearson.sum(), pearson @ trials]
    elif len(history.get("deviance", ())) > 2:
        recorded, now = history["deviance"][-1] * results.scale, [deviance]
    else:
        recorded, now = _recorded_loglike(inner), [family.loglike(model.endog, mean, **weights)]
    slack = _SAME_SUM * min(float(results.scale), 1.0)
    if np.isfinite(recorded) and not any(_agree(each, recorded, _tolerance(model), slack) for each in now):
        raise data_changed("they no longer give the deviance that it recorded")


def _recorded_loglike(results: Any) -> float:
    """Return the log-likelihood at which an optimiser stopped, or NaN. `llf` is computed only when it is read."""
    if hasattr(results, "results_zero"):
        return _recorded_loglike(results.results_zero) + _recorded_loglike(results.results_count)
    found = getattr(results, "mle_retvals", None) or {}
    # After a failed line search, L-BFGS-B returns the value of the step that it gave up.
    if "fopt" not in found or (found.get("warnflag") == 2 and "gopt" in found and "gcalls" not in found):
        return np.nan
    return -float(np.sum(found["fopt"])) * len(results.model.endog)


def _check_likelihood_model(results: Any, likelihood: Likelihood | None, theta: Array | None) -> None:
    """Require the data to give the log-likelihood that the fit recorded, and its `loglike` or `score` to be ours."""
    params = own_copy(results.params).ravel("F")
    if not np.isfinite(params).all():
        return
    model = copy.copy(results.model)
    model._transparams = False  # left on by a later fit that failed
    if likelihood is None:
        _checked_loglike(results, model, params)
        return
    theta = params if theta is None else theta
    value, score, _ = likelihood.derivatives(theta[None], likelihood.basis, 1)
    distance = np.linalg.norm(score)
    if distance < _AT_MAXIMUM:
        return
    _check_bounds(results, likelihood, params)
    same = _agree(value + constant_of(likelihood), _checked_loglike(results, model, params), _tolerance(model), _SAME)
    if same and not distance > 0.1:
        return
    own_score = _score(model, params) * np.where(theta == params, 1, -1) @ likelihood.basis
    # statsmodels leaves constants out of some likelihoods, and loses its digits at extreme estimates.
    same = same or np.linalg.norm(own_score - score) < 0.01 * distance or _same_near_neutral(model, likelihood)
    other_equations = np.linalg.norm(own_score) < _ROUGHLY_SAME * distance and _is_inside(likelihood, theta)
    if not same or (distance > 0.1 and other_equations):
        raise UnsupportedFitError(
            f"This {type(model).__name__} fit did not maximise the likelihood of its data: its own score or loglike "
            "is another function. If the data have changed since the fit, fit again. If the model is your own, make "
            "score and loglike agree with loglikeobs, and put any penalty in prior=."
        )


def _checked_loglike(results: Any, model: Any, params: Array) -> float:
    recorded, now = _recorded_loglike(optimised(results)), float(np.sum(model.loglike(params.copy())))
    if np.isfinite(recorded) and not _agree(now, recorded, _tolerance(model), _SAME_SUM):
        raise data_changed(f"its log-likelihood was {recorded:.10g}, and is now {now:.10g}")
    return now


def _same_near_neutral(model: Any, likelihood: Likelihood) -> bool:
    # Not at the neutral point itself, whose coefficients may be 0 and so blind to the design.
    point = np.clip(likelihood.neutral + 0.1 * likelihood.basis.sum(axis=1), *likelihood.bounds)
    ours = likelihood.loglik(point[None]) + constant_of(likelihood)
    return _agree(ours, np.sum(model.loglike(point)), _tolerance(model), _SAME)


def _is_inside(likelihood: Likelihood, theta: Array) -> bool:
    """Whether the estimates are over a standard error from their limits, near which scores lose their digits."""
    lower, upper = likelihood.bounds
    return bool((np.minimum(theta - lower, upper - theta) > np.linalg.norm(likelihood.basis, axis=1)).all())


def _score(model: Any, params: Array) -> Array:
    try:
        return np.asarray(model.score(params.copy()), float).reshape(params.shape)
    except (NotImplementedError, ArithmeticError, ValueError):
        return np.full(params.shape, np.nan)


def _check_bounds(results: Any, likelihood: Likelihood, params: Array) -> None:
    """Refuse estimates that the optimiser's own bounds or constraints keep from the maximum."""
    settings = getattr(results, "mle_settings", None) or {}
    bounds: Any = settings.get("bounds")
    held = []
    if hasattr(bounds, "lb"):
        bounds = np.column_stack(np.broadcast_arrays(bounds.lb, bounds.ub, params)[:2])
    if settings.get("optimizer") in ("lbfgs", "minimize") and np.shape(bounds) == (len(params), 2):
        limits = np.array(bounds, float).T
        reached = np.isclose(params, limits, _SAME, NEGLIGIBLE) & ~np.isclose(
            limits, likelihood.bounds, 0, _ROUGHLY_SAME
        )
        held = [likelihood.names[place] for place in np.flatnonzero(reached.any(axis=0))]
    if held or (settings.get("optimizer") == "minimize" and settings.get("constraints")):
        raise UnsupportedFitError(
            f"The optimiser's {f'bounds hold {held[0]}' if held else 'constraints hold the estimates'} away from the "
            "maximum of the likelihood. Fit without them, or write the model for unitlik.fit with its own bounds."
        )


def _tolerance(model: Any) -> float:
    """Return the share by which two sums over a model's rows may differ through rounding."""
    arrays = (
        getattr(model, name, 0.0) for name in ("endog", "exog", "offset", "exposure", "var_weights", "freq_weights")
    )
    return max(_SAME_SUM, 100 * _rounding(*arrays))


def _rounding(*arrays: Any) -> float:
    """Return the precision of the narrowest floating-point type among some arrays."""
    kinds = [np.asarray(each).dtype for each in arrays]
    return max(float(np.finfo(kind if kind.kind == "f" else float).eps) for kind in kinds)


def _agree(left: Any, right: Any, relative: float, absolute: float = 0.0) -> bool:
    return bool(np.allclose(np.asarray(left, float), right, relative, absolute))
