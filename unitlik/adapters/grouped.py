"""MixedLM, ConditionalLogit and ConditionalPoisson: fits whose likelihood has a term for each group."""

import copy
import warnings
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from unitlik.adapters.common import make_source, own_copy
from unitlik.adapters.rows import ModelRows
from unitlik.errors import UnsupportedFitError, suggestion
from unitlik.likelihood.base import Parameter
from unitlik.likelihood.source import AsFitted, Reported, Source
from unitlik.models.conditional import Conditional
from unitlik.models.mixed import Group, Mixed, stack_groups
from unitlik.models.regressions.families import Poisson
from unitlik.models.regressions.glm import check_response, unused_name
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.design import Predictor
from unitlik.numerics.links import Log
from unitlik.numerics.tolerances import NEGLIGIBLE, ROUNDING

_BFGS_CONVERGED = 1e-5
"""The score for each row at which statsmodels' BFGS stops."""


class _Variances(NamedTuple):
    """A fit's variances and covariances, in the order of its summary."""

    first: Array
    second: Array
    """The two random effects of each. Variance components follow those of `cov_re`."""
    values: Array
    free: Array
    blocks: list[Array]
    """The sets of two or more effects that may be correlated."""


class _MixedRows(ModelRows):
    def column(self, name: Hashable) -> pd.Series:
        frame = self.frame()
        if frame is not None and name not in [*frame.columns, *self.labels.names]:
            raise ValueError(
                f"The fit's data have no column {name!r}. {suggestion(name, frame.columns)} With missing='drop', "
                f"MixedLM keeps only the formula's columns: pass the values themselves, as data[{name!r}]."
            )
        return super().column(name)


@quiet
def mixed_source(results: Any) -> Source:
    model = results.model
    if results.cov_pen is not None or _has_fe_pen(results):
        raise UnsupportedFitError(
            "This MixedLM fit maximises a penalty (fe_pen or cov_pen) as well as a likelihood. "
            "Make the model again, and fit without it."
        )
    members = [np.asarray(model.row_indices[label]) for label in model.group_labels]
    term_of_row = np.empty(len(model.endog), int)
    term_of_row[np.concatenate(members)] = np.repeat(np.arange(len(members)), [len(rows) for rows in members])
    likelihood, p = _mixed(results, members), model.k_fe

    notes = []
    if results.method == "REML":
        notes.append(
            "The fit used REML, which has no term for each group, so a fixed effect's curves are the ML likelihood."
        )
    # statsmodels' covariance of the variances is for their ratios to the scale, so only the rest is of use.
    reported = Reported(own_copy(results.fe_params), own_copy(results.cov_params())[:p, :p])
    return make_source(
        results,
        likelihood,
        "MixedLM",
        rows=_MixedRows(model),
        term_of_row=term_of_row,
        term_labels=pd.Index(model.group_labels, tupleize_cols=False),
        unit_noun="group",
        is_reml=results.method == "REML",
        reported=reported if (reported.covariance.diagonal() > 0).all() else None,
        notes=notes,
    )


def _has_fe_pen(results: Any) -> bool:
    """Whether a penalty moved the fit. Only the model keeps `fe_pen`, and it may be that of a later fit."""
    if results.model.fe_pen is None:
        return False
    plain = copy.copy(results.model)
    plain.fe_pen, plain.cov_pen, plain.reml, plain._freepat = None, None, results.reml, results.freepat
    with warnings.catch_warnings(action="ignore"):
        score = plain.score(results.params_object.copy())
    return not np.abs(score).max() <= _BFGS_CONVERGED * plain.nobs


def _mixed(results: Any, members: list[Array]) -> Mixed:
    model, variances = results.model, _variances(results)
    p, free, scale = model.k_fe, variances.free, float(results.scale)
    design, y = own_copy(model.exog), own_copy(model.endog)
    origin = own_copy(results.fe_params)
    if not np.isfinite(origin).all():
        origin = Predictor(slice(0, p), design).closest(y)
    residual = y - design @ origin
    if not scale > ROUNDING**2 * np.mean(y * y):
        raise ValueError(
            "The model fits the data perfectly (scale = 0), so the likelihood has no maximum. Fit fewer terms."
        )

    size = model.k_re + model.k_vc
    patterns = np.zeros((len(free), size, size))
    patterns[np.arange(len(free)), variances.first, variances.second] = 1
    patterns[np.arange(len(free)), variances.second, variances.first] = 1
    # statsmodels holds what is not free at a ratio to the scale.
    held = np.tensordot(variances.values[~free] / scale, patterns[~free], 1)
    groups = list(_groups(model, members, np.c_[design, residual], np.r_[patterns[free], held[None]]))

    names = [str(name) for name in model.data.param_names]
    parameters = [Parameter(name) for name in names[:p]]
    for place in np.flatnonzero(free):
        is_variance = variances.first[place] == variances.second[place]
        parameters.append(Parameter(names[p + place], lower=0.0 if is_variance else -np.inf))
    scale_name = unused_name("scale", names)
    slots = p + np.tensordot(np.arange(free.sum()), patterns[free], 1).astype(int)
    moderate = np.mean(residual**2) / 2 * _typical_covariance(model, variances.blocks)
    derived = {unused_name("sigma", names): f"sqrt(`{scale_name}`)"}
    for place in np.flatnonzero(free & (variances.first != variances.second)):
        pair = [parameters[slots[each[place], each[place]]].name for each in (variances.first, variances.second)]
        derived[names[p + place].removesuffix("Cov") + "Corr"] = (
            f"`{names[p + place]}` / sqrt(`{pair[0]}` * `{pair[1]}`)"
        )
    return Mixed(
        stack_groups(groups, origin),
        (*parameters, Parameter.scale(scale_name)),
        np.r_[origin, variances.values[free], scale],
        np.r_[moderate[variances.first, variances.second][free], scale],
        tuple(slots[np.ix_(block, block)] for block in variances.blocks),
        derived,
    )


def _variances(results: Any) -> _Variances:
    k_re, k_vc, pattern = results.model.k_re, results.model.k_vc, results.freepat
    first, second = (np.r_[each, k_re + np.arange(k_vc)] for each in np.tril_indices(k_re))
    values = np.r_[own_copy(results.cov_re)[np.tril_indices(k_re)], own_copy(results.vcomp)]
    if not np.isfinite(values).all():
        raise ValueError("This MixedLM fit has no finite variances. Fit again with method='powell', or fewer terms.")
    free = np.ones(len(values), bool)
    if pattern is not None:
        free = np.r_[np.asarray(pattern.cov_re)[np.tril_indices(k_re)], pattern.vcomp] != 0
    linked = np.zeros((k_re + k_vc, k_re + k_vc), bool)
    linked[first, second] = linked[second, first] = free
    in_blocks = np.array_equal(linked @ linked, linked)
    if not in_blocks or values[~free & (first != second)].any():
        raise UnsupportedFitError(
            "This free= pattern holds entries of a Cholesky factor, which is no simple statement about "
            "the covariances. Free the random effects in blocks, with covariances of 0 between the blocks."
        )
    blocks = [np.flatnonzero(row) for row in np.unique(linked, axis=0) if row.sum() > 1]
    return _Variances(first, second, values, free, blocks)


def _components(model: Any, group: int) -> list[Array]:
    return [_dense(each[group]) for each in model.exog_vc.mats]


def _dense(matrix: Any) -> Array:
    return own_copy(matrix.toarray() if sparse.issparse(matrix) else matrix)


def _groups(model: Any, members: list[Array], fixed: Array, patterns: Array) -> Iterator[Group]:
    k_re = model.k_re
    random = own_copy(model.exog_re) if k_re else np.empty((len(fixed), 0))
    for number, rows in enumerate(members):
        if not model.k_vc:
            yield Group(fixed[rows], random[rows], patterns)
            continue
        components = _components(model, number)
        effect = np.repeat(np.arange(patterns.shape[1]), [1] * k_re + [each.shape[1] for each in components])
        # The columns of one variance component are independent draws.
        linked = np.eye(len(effect), dtype=bool) | (effect < k_re)
        yield Group(
            fixed[rows], np.column_stack([random[rows], *components]), patterns[:, effect][..., effect] * linked
        )


def _typical_covariance(model: Any, blocks: list[Array]) -> Array:
    """Return a covariance under which each random effect adds about 1 to the variance of a row."""
    random = own_copy(model.exog_re) if model.k_re else np.empty((len(model.endog), 0))
    components = [sum((_dense(each) ** 2).sum() for each in mats) for mats in model.exog_vc.mats]
    squares = np.r_[(random**2).sum(axis=0), components]
    typical = np.diag(len(random) / np.where(squares > 0, squares, len(random)))
    for block in blocks:
        spreads = np.sqrt(typical.diagonal()[block])
        scaled = random[:, block] * spreads
        inverse = np.linalg.inv(scaled.T @ scaled / len(random) + NEGLIGIBLE * np.eye(len(block)))
        typical[np.ix_(block, block)] = inverse * spreads * spreads[:, None]
    return typical


def conditional_logit_source(results: Any) -> Source:
    return _conditional_source(results, binary=True)


def conditional_poisson_source(results: Any) -> Source:
    return _conditional_source(results, binary=False)


@quiet
def _conditional_source(results: Any, binary: bool) -> Source:
    model, y = results.model, own_copy(results.model.endog)
    codes, labels = pd.factorize(np.asarray(model.groups), sort=True)
    if len(codes) != len(y) or len(getattr(model.data, "missing_row_idx", ())) or codes.min() < 0:
        raise ValueError(
            "Conditional models in statsmodels put rows in the wrong strata when values or strata are missing. "
            "Remove those rows with dropna(), and fit again."
        )
    check_response(Poisson(Log()), y)
    offset = getattr(model, "offset", None)
    order, start = np.argsort(codes, kind="stable"), own_copy(results.params)
    likelihood = Conditional(
        y[order],
        own_copy(model.exog)[order],
        np.zeros(len(y)) if offset is None else own_copy(offset)[order],
        np.bincount(codes),
        binary,
        tuple(Parameter(str(name)) for name in model.exog_names),
        start if np.isfinite(start).all() else np.zeros(len(start)),
    )
    informative, notes = likelihood.informative, []
    if not informative.all():
        cause = "no cases, no controls" if binary else "no events, one row"
        notes.append(
            f"Strata with {cause} or the same covariates throughout say nothing, so their curves are flat: "
            f"{(~informative).sum():,} of {len(labels):,}."
        )
    constant = pd.Series(y).groupby(codes).nunique().to_numpy() == 1
    if (restored := (constant & informative).sum()) > 0:
        notes.append(
            f"statsmodels leaves out strata whose counts are all equal ({restored:,} here), though they are "
            "informative. They count here, so the estimate differs from the fit's."
        )
    return make_source(
        results,
        likelihood,
        type(model).__name__,
        term_of_row=codes,
        term_labels=pd.Index(labels, tupleize_cols=False),
        unit_noun="stratum",
        as_fitted=AsFitted(likelihood.take(np.flatnonzero(~constant))) if restored else None,
        notes=notes,
    )
