"""`PHReg`: Cox's model."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from unitlik.adapters.agreement import data_changed
from unitlik.adapters.common import make_source, own_copy
from unitlik.adapters.design import ModelDesign
from unitlik.adapters.follow_up_rows import FollowUpRows
from unitlik.adapters.sandwich import sandwich_of
from unitlik.inference.solver.modes import modes_of
from unitlik.likelihood.base import Parameter
from unitlik.likelihood.source import Reported, Source
from unitlik.models.survival.cox import Cox
from unitlik.models.survival.follow_up import check_entries, events_of, require
from unitlik.models.survival.hazard import RelativeHazard
from unitlik.models.survival.risk_sets import RiskSets
from unitlik.numerics.arrays import Array, quiet
from unitlik.wording import counted

_SAME_VARIANCE = 1e-4
_AT_MAXIMUM = 1e-6  # standard errors


@quiet
def cox_source(results: Any) -> Source:
    model = results.model
    _check_unchanged(model)
    time, event = own_copy(model.endog), events_of(model.status)
    rows = FollowUpRows(model, event)
    require(np.isfinite(time), rows.labels, "The time is not finite", "Give the time at which follow-up ended.")
    entry = np.full(len(time), -np.inf) if model.entry is None else own_copy(model.entry)
    check_entries(entry, time, event, rows.labels)
    strata = np.zeros(len(time), int) if model.strata is None else pd.factorize(model.strata)[0]
    likelihood = Cox(
        RiskSets.of(entry, time, event, strata, model.ties == "efron"),
        np.array(model.exog, float, order="C"),
        np.zeros(len(time)) if model.offset is None else own_copy(model.offset),
        tuple(Parameter(str(name)) for name in model.exog_names),
        own_copy(results.params),
    )
    # With aliased columns, or on its way to infinity, statsmodels may stop anywhere.
    if likelihood.aliased.size or not np.greater(*likelihood.loglik(np.array([likelihood.start, likelihood.neutral]))):
        likelihood.start = likelihood.neutral

    notes, tied = [], 0 if model.entry is None else _entries_at_events(entry, time, event, strata)
    source = make_source(
        results,
        likelihood,
        f"Cox, {model.ties.capitalize()}'s ties",
        rows=rows,
        robust=None,
        design=ModelDesign(model, rows, likelihood, False, RelativeHazard()),
    )
    groups = _groups(results, likelihood, comparable=not tied)
    if tied:
        notes.append(
            f"statsmodels counts a row as at risk at its entry time, which for {counted(tied, 'row')} is the time of "
            "an event. Here, as in R, follow-up starts just after entry, so the estimate differs from the fit's."
        )
    if not tied and groups is None:
        return source
    mode = modes_of(likelihood)[0]
    spread = likelihood.basis @ mode.spread
    source = replace(source, notes=tuple(notes), reported=Reported(mode.theta, spread @ spread.T))
    if groups is None:
        return source
    # statsmodels' score residuals are Breslow's under either rule, and NaN for a row that is never at risk.
    options = {"groups": groups, "use_correction": False, "adjust_df": False}
    sandwich = sandwich_of(SimpleNamespace(model=model, cov_type="cluster", cov_kwds=options), rows, 0.0)
    assert sandwich is not None and sandwich.clusters is not None
    if not sandwich.clusters.any():
        raise ValueError("groups= has only one value, so there is no robust covariance. Fit without it.")
    meat = sandwich.covariance(likelihood.term_derivatives(mode.theta, spread), likelihood.counts)[0]
    return replace(source, robust="cluster", sandwich=sandwich, reported=Reported(mode.theta, spread @ meat @ spread.T))


def _entries_at_events(entry: Array, time: Array, event: Array, strata: Array) -> int:
    return int(np.isin(strata + 1j * entry, (strata + 1j * time)[event]).sum())


def _check_unchanged(model: Any) -> None:
    """Compare the arrays, which may be the user's own, with the sorted copies that the model made."""
    copies = model.surv
    if not copies.stratum_rows:
        return
    order = np.concatenate(copies.stratum_rows)
    arrays = {"time": model.endog, "exog": model.exog, "status": model.status, "entry": model.entry}
    for name, values in (arrays | {"offset": model.offset}).items():
        if values is not None and not np.array_equal(values[order], np.concatenate(getattr(copies, f"{name}_s"))):
            raise data_changed(f"{name} is not what the model was given")


def _groups(results: Any, likelihood: Cox, comparable: bool) -> Array | None:
    """Return the clusters of a robust fit. statsmodels 0.14 keeps only those of the model's latest fit."""
    if hasattr(results, "groups") or not comparable:
        return getattr(results, "groups", results.model.groups)
    mode, groups = modes_of(likelihood)[0], results.model.groups
    if mode.flat.size or likelihood.aliased.size:
        return groups
    variances = np.square(likelihood.basis @ mode.spread).sum(axis=1)
    if np.allclose(np.diagonal(results.cov_params()), variances, _SAME_VARIANCE, 0):
        return None
    if groups is None and (np.abs(results.params - mode.theta) < _AT_MAXIMUM * np.sqrt(variances)).all():
        raise ValueError("This model was fitted again without groups=, and has lost them. Make it again, and fit once.")
    return groups
