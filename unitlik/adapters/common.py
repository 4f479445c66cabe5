"""What every adapter reads from a statsmodels result in the same way."""

from typing import Any

import numpy as np
import pandas as pd

from unitlik.adapters.design import ModelDesign
from unitlik.adapters.rows import ModelRows
from unitlik.adapters.sandwich import sandwich_of
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.source import Reported, Source
from unitlik.models.regressions.regression import Regression
from unitlik.numerics.arrays import Array
from unitlik.wording import incomplete_notes


def own_copy(values: Any) -> Array:
    """Copy an array that the model may share with the user."""
    return np.asarray(values).astype(float, order="K")  # np.array does not copy a Series in pandas 2.2


def design_matrix(model: Any) -> Array:
    """Return a model's design, copied only if the user's later changes to their own data could reach it."""
    given, design = model.data.orig_exog, np.asarray(model.exog, float)
    if getattr(model, "formula", None) is not None and design.shape[-1] > 1:
        return design
    # The model has an array of its own if a frame's columns were stored apart, as after `add_constant`.
    parts = (column for _, column in given.items()) if isinstance(given, pd.DataFrame) else [given]
    return own_copy(design) if any(np.may_share_memory(design, each) for each in parts) else design


def weights_of(values: Any) -> Array | None:
    weights = own_copy(values)
    return None if (weights == 1).all() else weights


def total_offset(model: Any) -> Array | None:
    """Return offset plus exposure, which statsmodels has already logged."""
    parts = [getattr(model, name, None) for name in ("offset", "exposure")]
    present = [own_copy(part) for part in parts if part is not None]
    return sum(present, np.zeros(len(model.endog))) if present else None


def restrictions_of(results: Any) -> Array | None:
    constraints = getattr(results, "constraints", None)
    return None if constraints is None else own_copy(constraints.coefs)


def optimised(results: Any) -> Any:
    """Return the result that holds the fit's options. `fit_constrained` gives them only to an inner, smaller fit."""
    inner = getattr(results, "results_constrained", results)
    return getattr(inner, "_results", inner)


def reported_by(results: Any, inflation: float = 1.0) -> Reported | None:
    """Return the fit's own estimates and covariance, if it has a covariance."""
    if all(getattr(results, name, None) is None for name in ("cov_params_default", "normalized_cov_params")):
        return None
    inner = optimised(results)
    df = getattr(inner, "df_resid_inference", results.df_resid) if results.use_t or inner.use_t else np.inf
    return Reported(own_copy(results.params).ravel("F"), inflation * own_copy(results.cov_params()), float(df))


def has_converged(results: Any) -> bool:
    results = optimised(results)
    flag = (getattr(results, "mle_retvals", None) or {}).get("converged", getattr(results, "converged", True))
    return bool(np.all(flag))


def first_slope(model: Any, names: list[str]) -> str:
    """Return the name of the first coefficient that is not the intercept."""
    constant = getattr(model.data, "const_idx", None)
    return next((name for place, name in enumerate(names) if place != constant), names[0])


def _robust_name(results: Any) -> str | None:
    inner = optimised(results)
    cov_type = getattr(inner, "cov_type", "nonrobust")
    if cov_type == "nonrobust":
        return None if getattr(inner, "cov_params_default", None) is None else "hand-set"
    return None if cov_type.lower() in ("fixed scale", "fixed_scale") else cov_type


def make_source(results: Any, likelihood: Likelihood, title: str, **overrides: Any) -> Source:
    """Return the source of an ordinary fit. Keywords replace any field."""
    model, robust = results.model, _robust_name(results)
    rows = overrides.pop("rows", None) or ModelRows(model)
    formula = getattr(model, "formula", None)
    notes = (*overrides.pop("notes", ()), *incomplete_notes(rows.n_incomplete))
    if hasattr(results, "constraints"):
        notes += ("The fit has linear constraints, and the curves are maximised within them.",)
    fields: dict[str, Any] = {
        "description": title if formula is None else f"{title}: {' '.join(str(formula).split())}",
        "robust": robust,
        "sandwich": sandwich_of(optimised(results), rows, overrides.get("absorbed", 0.0)),
        "rows": rows,
        "converged": has_converged(results),
        "notes": notes,
    } | overrides
    if "natural_focus" not in fields:
        fields["natural_focus"] = first_slope(model, likelihood.names[: np.shape(model.exog)[-1]])
    if isinstance(likelihood, Regression) or type(model).__name__ == "MixedLM":
        design = ModelDesign(model, rows, likelihood, sampled=robust is not None and type(model).__name__ != "GLS")
        fields["design"] = design
    if "reported" not in fields:
        fields["reported"] = reported_by(results)
    return Source(likelihood, **fields)
