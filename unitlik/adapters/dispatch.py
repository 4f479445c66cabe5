"""Which statsmodels fits are served, by which adapter, and what to tell those who bring the others."""

from collections.abc import Callable
from typing import Any

from statsmodels.base.model import Results

from unitlik.adapters.grouped import conditional_logit_source, conditional_poisson_source, mixed_source
from unitlik.adapters.linear import binary_source, glm_source, least_squares_source, poisson_source
from unitlik.errors import UnsupportedFitError
from unitlik.likelihood.source import Source

# By exact class, since subclasses such as GEE and GLMGam have other likelihoods or none.
SERVED: dict[str, Callable[[Any], Source]] = {
    "OLS": least_squares_source,
    "WLS": least_squares_source,
    "GLS": least_squares_source,
    "GLM": glm_source,
    "Logit": binary_source,
    "Probit": binary_source,
    "Poisson": poisson_source,
    "MixedLM": mixed_source,
    "ConditionalLogit": conditional_logit_source,
    "ConditionalPoisson": conditional_poisson_source,
}


def adapt(results: Any) -> Source:
    """Return the likelihood and the rows behind a statsmodels result."""
    results = getattr(results, "_results", results)
    if not hasattr(results, "model") or not hasattr(results, "params"):
        hint = "Call .fit() first." if hasattr(results, "fit") else "Fit a model with statsmodels or unitlik.fit."
        raise TypeError(f"contributions needs the results of a fit, not a {type(results).__name__}. {hint}")
    model, name = results.model, type(results.model).__name__
    if getattr(results, "regularized", False) or type(results).__name__.startswith(("Regularized", "L1")):
        raise UnsupportedFitError(
            "A regularized fit maximises a penalty as well as a likelihood. Use .fit(), with prior= for shrinkage."
        )
    if name not in SERVED or not type(model).__module__.startswith("statsmodels."):
        raise UnsupportedFitError(f"unitlik does not serve {name} fits. It serves {', '.join(SERVED)}.")
    if model.endog is None:
        raise UnsupportedFitError("This fit's data were removed (remove_data). Fit again, and keep the data.")
    return SERVED[name](results)


def attach(method: Callable[..., Any]) -> None:
    """Give every statsmodels result the method, wrapped or not, and unpickled ones too."""
    setattr(Results, method.__name__, method)
