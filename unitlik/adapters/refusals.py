"""The statsmodels fits that have no likelihood to split into units, and what to use in their place."""

import re
from collections.abc import Hashable
from typing import Any

from statsmodels.genmod.bayes_mixed_glm import _BayesMixedGLM

from unitlik.errors import UnsupportedFitError

_CLUSTERED = 'Use GLM with cov_type="cluster" and by= for the clusters, or else MixedLM or unitlik.glmm.'
_OWN = "Write its row log-likelihood for unitlik.fit."
_INSTRUMENTS = "Fit the two stages as one row log-likelihood with unitlik.fit."
_EACH = "Fit each response by itself, and combine the fits with unitlik.joint."
_PENALTY = "maximises a penalty as well as a likelihood. Use a plain .fit(), with prior= for shrinkage."
_SERIES = (
    "is a time series model, whose rows are not independent. Use OLS on lagged columns, "
    "or write the one-step log-likelihoods for unitlik.fit."
)

# By the name of the model's class or of any base class. Each reason follows that name.
REFUSED = {
    "OrdinalGEE": 'solves estimating equations, and has no likelihood. Use OrderedModel with cov_type="cluster".',
    "NominalGEE": 'solves estimating equations, and has no likelihood. Use MNLogit with cov_type="cluster".',
    "QIF": f"minimises a quadratic inference function, and has no likelihood. {_CLUSTERED}",
    "RLM": "is an M-estimator, and has no likelihood. Use TLinearModel, which also resists outliers.",
    "QuantReg": "minimises a check loss, and has no likelihood. Use TLinearModel for a robust centre.",
    "GLMGam": "penalises its splines. Use GLM with fixed splines in the formula, such as bs(x, df=5).",
    "GLSAR": 'has autocorrelated errors, so its rows have no separate terms. Use OLS with cov_type="HAC".',
    "PenalizedMixin": _PENALTY,
    "TheilGLS": _PENALTY,
    "RecursiveLS": "is a sequence of fits. Use OLS on the rows that you want.",
    "RollingWLS": "is a sequence of fits. Use OLS on the window that you want.",
    "TimeSeriesModel": _SERIES,
    "IV2SLS": f"uses instruments, and has no likelihood. {_INSTRUMENTS}",
    "GMM": f"matches moments, and has no likelihood. {_INSTRUMENTS}",
    "ProcessMLE": "has correlated rows. Use MixedLM.",
    "ConditionalMNLogit": "has no term for each stratum here. Use ConditionalLogit for each pair of categories.",
    "MICE": "pools several imputed fits. Use unitlik.imputed(results).contributions().",
    "MultivariateLS": f"has several responses. {_EACH}",
    "_MultivariateOLS": f"has several responses. {_EACH}",
}


def check_servable(results: Any) -> None:
    """Refuse a fit that is known to have no row likelihood, or to have lost it."""
    model, name = results.model, type(results.model).__name__
    # MixedLM.fit_regularized returns the ordinary class, with fewer attributes.
    regularized = type(results).__name__ == "MixedLMResults" and not hasattr(results, "freepat")
    if getattr(results, "regularized", regularized) or type(results).__name__.startswith(("Regularized", "L1")):
        raise UnsupportedFitError(f"A regularized {name} fit {_PENALTY}")
    if type(results).__name__ in ("MICEResults", "MIResults"):
        raise UnsupportedFitError(f"A multiple imputation (MICE, MI) {REFUSED['MICE']}")
    if isinstance(model, _BayesMixedGLM):
        coded = re.match(r"(?:C\()?(\w+)\)?\[", str((model.vc_names or [""])[0]))  # such as C(site)[3]
        raise UnsupportedFitError(
            f"{name} approximates a posterior. For the likelihood, with one grouping, use "
            f"{mixed_model_call(model, coded and coded[1])}."
        )
    for kind in type(model).__mro__:
        if kind.__name__ in REFUSED and kind.__module__.startswith("statsmodels."):
            raise UnsupportedFitError(f"{name} {REFUSED[kind.__name__]}")
    if getattr(model, "endog", ()) is None:
        raise UnsupportedFitError(f"This {name} fit's data were removed (remove_data). Fit again, and keep the data.")


def mixed_model_call(model: Any, groups: Hashable) -> str:
    """Return the call that fits a model's formula with random effects. `groups` is their column, if it is known."""
    family, formula = (
        type(model.family).__name__,
        getattr(model, "formula", None) or getattr(model.data, "formula", None),
    )
    arguments = f"{formula or 'y ~ x'!r}, data, groups={groups or 'site'!r}"
    if family not in ("Binomial", "Poisson", "NegativeBinomial"):
        return f"MixedLM, as smf.mixedlm({arguments})"
    offsets = "".join(f", {name}=..." for name in ("offset", "exposure") if getattr(model, name, None) is not None)
    return f"unitlik.glmm({arguments}, family=sm.families.{family}(){offsets})"


def unknown_model(model: Any) -> UnsupportedFitError:
    return UnsupportedFitError(f"{type(model).__name__} has no row log-likelihood that unitlik knows. {_OWN}")
