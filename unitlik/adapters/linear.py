"""OLS, WLS, GLS with independent errors, and GLM."""

from typing import Any

import numpy as np
from statsmodels.genmod import families as sm_families

from unitlik.adapters.common import (
    design_matrix,
    make_source,
    optimised,
    own_copy,
    reported_by,
    restrictions_of,
    total_offset,
    weights_of,
)
from unitlik.adapters.links import convert_link
from unitlik.errors import UnsupportedFitError
from unitlik.likelihood.source import Source
from unitlik.models.regressions import dispersed, families
from unitlik.models.regressions.glm import GeneralisedLinear, glm
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.links import Identity, Log, Logit, Probit
from unitlik.numerics.tolerances import ROUNDING

_SAME_DF = 1e-6
"""Degrees of freedom that differ by less are equal."""
_SAME_SCALE = 1e-5
"""The relative difference within which the fit's scale is Pearson's."""


def regression_source(
    results: Any, family: families.Family, title: str, arrays: dict[str, Any], **overrides: Any
) -> Source:
    """Return the source of any fit with one linear predictor. `arrays` are keywords for `glm`."""
    model = results.model
    if np.ndim(model.endog) != 1:
        raise UnsupportedFitError("This fit has several responses. Fit each by itself, and use unitlik.joint.")
    names = [str(name) for name in model.exog_names]  # first, since statsmodels may copy the design to make them up
    likelihood = glm(
        family,
        own_copy(model.endog),
        design_matrix(model),
        names,
        start=own_copy(results.params),
        restrictions=restrictions_of(results),
        **arrays,
    )
    return make_source(results, likelihood, title, **{"absorbed": _absorbed(results, likelihood)} | overrides)


def _absorbed(results: Any, likelihood: GeneralisedLinear) -> float:
    """Return by how much the user lowered `df_resid`. It is negative if they raised it."""
    model, rank = results.model, likelihood.basis.shape[1] - (likelihood.structure.dispersion is not None)
    observations = float(np.sum(model.freq_weights) if hasattr(model, "wnobs") else len(model.endog))
    # statsmodels may find another rank in a badly scaled design, and that is not the user's doing.
    own_rank = results.df_model + (1 if hasattr(model, "wnobs") else getattr(model, "k_constant", 1))
    counted = observations - results.df_resid
    if counted <= model.exog.shape[1] and np.isclose(counted, own_rank, 0, _SAME_DF):
        return 0.0
    return 0.0 if np.isclose(counted, rank, 0, _SAME_DF + ROUNDING * observations) else float(counted - rank)


def _known_scale(results: Any) -> float | None:
    results = optimised(results)
    if results.cov_type.lower() in ("fixed scale", "fixed_scale"):
        return float(results.cov_kwds["scale"])
    return None


def least_squares_source(results: Any) -> Source:
    model, name = results.model, type(results.model).__name__
    precision = None
    if name == "WLS":
        precision = weights_of(np.broadcast_to(model.weights, len(model.endog)))
    elif name == "GLS" and model.sigma is not None:
        variances = model.sigma if model.sigma.ndim == 1 else model.sigma.diagonal()
        if np.count_nonzero(model.sigma) > len(variances):
            raise UnsupportedFitError(
                "This GLS fit has correlated errors, so its rows have no separate log-likelihoods. "
                "Use MixedLM for grouped data, or OLS with a robust cov_type."
            )
        precision = weights_of(1 / variances)
    family = dispersed.Gaussian(Identity(), _known_scale(results))
    return regression_source(results, family, name, {"precision": precision})


@quiet
def glm_source(results: Any) -> Source:
    model, kind = results.model, type(results.model.family)
    # statsmodels returns a scale that the user fixed as a 0-d array, and one that it estimated as a scalar.
    fixed = isinstance(results.scale, np.ndarray)
    scale, trials = float(results.scale), own_copy(model.n_trials)
    family = convert_family(model.family, scale if fixed else None, scale)
    arrays = {
        "offset": total_offset(model),
        "repeats": weights_of(model.freq_weights),
        "precision": weights_of(own_copy(model.var_weights) * trials),
    }
    title = f"GLM, {kind.__name__} family, {type(model.family.link).__name__.lower()} link"
    if isinstance(family, dispersed.DispersedFamily):
        quasi = type(family) is dispersed.PowerVariance
        notes = ["This variance function has no distribution here, so the curves are a quasi-likelihood."] * quasi
        return regression_source(results, family, title, arrays, notes=notes, scale_is_estimated=quasi and not fixed)

    quasi_scale = scale * (_known_scale(results) or 1.0)
    notes = []
    if not fixed and scale != 1 and (trials != 1).any():
        pearson = _pearson_scale(results, family, arrays)
        if np.isclose(_pearson_scale(results, family, arrays, trials), scale, rtol=_SAME_SCALE):
            quasi_scale = pearson
            notes.append(
                f"statsmodels' X2 scale ({scale:.3g}) ignores the numbers of trials. "
                f"The intervals here use Pearson's scale with them ({pearson:.3g})."
            )
    if not 0 < quasi_scale < np.inf:
        raise ValueError(f"The fit's scale is {quasi_scale:g}, so it has no interval. Fit with scale=1.0.")
    rescaled = notes and optimised(results).cov_type == "nonrobust"
    reported = reported_by(results, quasi_scale / scale if rescaled else 1.0)
    return regression_source(
        results,
        family,
        title,
        arrays,
        quasi_scale=quasi_scale,
        scale_is_estimated=not fixed and scale != 1,
        notes=notes,
        reported=reported,
    )


def _pearson_scale(results: Any, family: families.Family, arrays: dict[str, Any], ignoring: Array | float = 1) -> float:
    model = results.model
    mean = family.link.mean(model.exog @ results.params + (0 if arrays["offset"] is None else arrays["offset"]))[0]
    weights = model.freq_weights * model.var_weights * model.n_trials / ignoring
    return float(np.nansum(weights * (model.endog - mean) ** 2 / family.variance(mean)) / results.df_resid)


def convert_family(family: Any, known_scale: float | None, scale: float) -> families.Family:
    link, kind = convert_link(family.link), type(family)
    power = {sm_families.Gaussian: 0, sm_families.Gamma: 2, sm_families.InverseGaussian: 3}.get(kind)
    if kind is sm_families.Tweedie:
        power = family.var_power
    if kind is sm_families.Binomial:
        return families.Binomial(link)
    if kind is sm_families.NegativeBinomial:
        return families.FixedNegativeBinomial(link, float(family.alpha))
    if kind is sm_families.Poisson or power == 1:
        return families.Poisson(link)
    if power is None:
        raise UnsupportedFitError(
            f"unitlik does not know the density of the GLM family {kind.__name__}. "
            "Write its row log-likelihood for unitlik.fit."
        )
    exact: dict[float, Any] = {0: dispersed.Gaussian, 2: dispersed.Gamma, 3: dispersed.InverseGaussian}
    if power in exact:
        return exact[power](link, known_scale)
    if 1 < power < 2 and not family.eql:
        return dispersed.Tweedie(link, float(power), known_scale)
    return dispersed.PowerVariance(link, float(power), scale)


def binary_source(results: Any) -> Source:
    """Logit and Probit. Weights and exposure are not read: these models keep them but ignore them."""
    model, name = results.model, type(results.model).__name__
    offset = getattr(model, "offset", None)
    arrays = {"offset": None if offset is None else own_copy(offset)}
    return regression_source(results, families.Binomial(Logit() if name == "Logit" else Probit()), name, arrays)


def poisson_source(results: Any) -> Source:
    return regression_source(results, families.Poisson(Log()), "Poisson", {"offset": total_offset(results.model)})
