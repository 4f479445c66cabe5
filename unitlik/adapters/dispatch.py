"""Which adapter serves which statsmodels fit."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from statsmodels.base.model import GenericLikelihoodModel, Results
from statsmodels.genmod.bayes_mixed_glm import BayesMixedGLMResults
from statsmodels.regression.rolling import RollingRegressionResults
from statsmodels.tsa.vector_ar.var_model import VARResults

from unitlik.adapters import counts, grouped, linear, responses
from unitlik.adapters.agreement import check_agreement
from unitlik.adapters.cox import cox_source
from unitlik.adapters.gee import gee_source
from unitlik.adapters.generic import generic_source
from unitlik.adapters.refusals import check_servable, unknown_model
from unitlik.likelihood.source import Source

# By exact class, since a subclass may have another likelihood or none.
SERVED: dict[str, Callable[[Any], Source]] = {
    "OLS": linear.least_squares_source,
    "WLS": linear.least_squares_source,
    "GLS": linear.least_squares_source,
    "GLM": linear.glm_source,
    "GEE": gee_source,
    "Logit": linear.binary_source,
    "Probit": linear.binary_source,
    "Poisson": linear.poisson_source,
    "NegativeBinomial": counts.count_source,
    "NegativeBinomialP": counts.count_source,
    "GeneralizedPoisson": counts.count_source,
    "ZeroInflatedPoisson": counts.zero_inflated_source,
    "ZeroInflatedNegativeBinomialP": counts.zero_inflated_source,
    "ZeroInflatedGeneralizedPoisson": counts.zero_inflated_source,
    "TruncatedLFPoisson": counts.truncated_source,
    "TruncatedLFNegativeBinomialP": counts.truncated_source,
    "TruncatedLFGeneralizedPoisson": counts.truncated_source,
    "HurdleCountModel": counts.hurdle_source,
    "MNLogit": responses.multinomial_source,
    "OrderedModel": responses.ordered_source,
    "BetaModel": responses.beta_source,
    "TLinearModel": responses.student_source,
    "PHReg": cox_source,
    "MixedLM": grouped.mixed_source,
    "ConditionalLogit": grouped.conditional_logit_source,
    "ConditionalPoisson": grouped.conditional_poisson_source,
}


def adapt(results: Any) -> Source:
    """Return the likelihood and the rows behind a statsmodels result."""
    results = getattr(results, "_results", results)
    if not hasattr(results, "model"):
        hint = "Call .fit() first." if hasattr(results, "fit") else "Fit a model with statsmodels or unitlik.fit."
        raise TypeError(f"contributions needs the results of a fit, not a {type(results).__name__}. {hint}")
    check_servable(results)
    model, kind = results.model, type(results.model)
    if kind.__name__ in SERVED and kind.__module__.startswith("statsmodels."):
        source = SERVED[kind.__name__](results)
    elif isinstance(model, GenericLikelihoodModel) or hasattr(model, "loglikeobs"):
        source = generic_source(results)
    else:
        raise unknown_model(model)
    if kind.__name__ != "PHReg":  # its adapter makes its own checks
        check_agreement(results, source)
    return replace(source, as_fitted=None)


def attach(method: Callable[..., Any]) -> None:
    """Give every statsmodels result the method, wrapped or not, and unpickled ones too."""
    for kind in (Results, BayesMixedGLMResults, RollingRegressionResults, VARResults):
        setattr(kind, method.__name__, method)
