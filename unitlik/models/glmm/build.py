"""From a regression and its groups to a fitted mixed model, with its variances named as MixedLM names them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unitlik.likelihood.base import Parameter
from unitlik.models.glmm.groups import Groups
from unitlik.models.glmm.likelihood import GeneralisedMixed, tolerance_for
from unitlik.models.glmm.means import variance_design
from unitlik.models.regressions.glm import unused_name
from unitlik.models.regressions.regression import Regression
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.links import CLogLog, Logit, LogLog, Probit
from unitlik.numerics.tolerances import ROUNDING

ACCURACY = 1e-6
"""Of the whole log-likelihood."""
# With fewer than many groups the fit tries several starts. With few and unequal ones, so does each profile.
_MANY_GROUPS, _FEW_GROUPS, _UNEQUAL = 30, 12, 4
_INFINITE_VARIANCE = 1e5  # on the scale of the link
LATENT_VARIANCES: dict[type, float] = {Logit: np.pi**2 / 3, Probit: 1.0, CLogLog: np.pi**2 / 6, LogLog: np.pi**2 / 6}
"""The variance of the error whose distribution function is the inverse link."""


@quiet
def mixed_model(fixed: Regression, random: Array, names: Sequence[str], codes: Array) -> GeneralisedMixed:
    """Add random effects with the design `random`, whose columns have these names, for groups numbered from 0."""
    variances, derived, taken = [], {}, list(fixed.names)
    own = [unused_name(f"{name} Var", taken) for name in names]
    for row, column in np.transpose(np.tril_indices(len(names))).tolist():
        if row == column:
            variances.append(Parameter(own[row], lower=0.0))
        else:
            pair = f"{names[column]} x {names[row]}"
            variances.append(Parameter(f"{pair} Cov"))
            derived[f"{pair} Corr"] = f"`{pair} Cov` / sqrt(`{own[column]}` * `{own[row]}`)"
    derived[unused_name("icc", taken)] = _intraclass_correlation(fixed, random, variances)
    groups = Groups(codes)
    tolerance = tolerance_for(ACCURACY, len(groups))
    model = GeneralisedMixed(fixed, random, groups, tuple(variances), np.empty(0), tolerance, derived)
    return replace(model, start=model.neutral, may_be_bimodal=len(groups) < _MANY_GROUPS)


def centred(model: GeneralisedMixed, theta: Array, is_finite: bool, n_modes: int) -> GeneralisedMixed:
    """Return the model that starts from its estimate, and looks for other maxima only if a profile may meet one."""
    size = len(model.fixed.start)
    variance = (variance_design(model.random) @ theta[size:]).mean()
    # Standard errors on the way to infinity would make an estimate look finite.
    if variance > _INFINITE_VARIANCE:
        return model
    theta = np.r_[(theta if is_finite else model.start)[:size], theta[size:] * (variance > ROUNDING)]
    shares = np.bincount(model.groups.codes, model.typical_information)
    is_lopsided = model.n_terms < _FEW_GROUPS and shares.max() > _UNEQUAL * shares.min()
    return replace(model, start=theta, may_be_bimodal=n_modes > 1 or is_lopsided)


def _intraclass_correlation(fixed: Regression, random: Array, variances: Sequence[Parameter]) -> str:
    """Return an expression for the correlation of two rows of one group, both at the means of the designs' columns.

    For a binary response it is that of the latent variable (Goldstein, Browne and Rasbash 2002). For a count it is
    that of the counts themselves (Leckie et al. 2020).
    """
    between = _linear(variance_design(random.mean(axis=0, keepdims=True))[0], [each.name for each in variances])
    if (latent := LATENT_VARIANCES.get(type(fixed.density.link))) is not None:
        return f"from_odds({between} / {latent!r})"
    mean = fixed.predictors[0]
    assert mean.design is not None
    offset = 0.0 if mean.offset is None else float(mean.offset.mean())
    within = f"exp(-({_linear(mean.design.mean(axis=0), fixed.names)} + {offset!r} + {between} / 2))"
    for place in fixed.structure.shapes:
        within += f" + `{fixed.names[place]}` * exp({between})"
    return f"from_odds(expm1({between}) / ({within}))"


def _linear(weights: Array, names: Sequence[str]) -> str:
    parts = [f"{weight!r} * `{name}`" for weight, name in zip(weights.tolist(), names, strict=False) if weight]
    return f"({' + '.join(parts) or 0})"
