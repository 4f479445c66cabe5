"""Analyses without some units: refitted, or only subtracted."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.reduced import Selection, held_dispersion, portable, refreshed
from unitlik.checks.selection import unit_names
from unitlik.checks.subtracted import on_path, path_focus
from unitlik.focus.base import Focus
from unitlik.focus.imputations import foci_of
from unitlik.focus.resolve import check_estimable
from unitlik.inference.curve import Curve
from unitlik.inference.penalty_curve import with_penalty
from unitlik.inference.profile import Profile
from unitlik.inference.reference import ReferenceDistribution
from unitlik.likelihood.capabilities import HasLeastSize, SharesRefits, has
from unitlik.likelihood.source import Source
from unitlik.likelihood.units import Units
from unitlik.numerics.arrays import Array

# The rows fit perfectly if every standardised residual is below this.
_PERFECT_FIT = 1e-5


def find_units(analysis: Analysis, wanted: Any) -> Array:
    """Return the positions of the units with some labels, or of those that a mask over `.units` marks."""
    shown = with_penalty(analysis.profile, analysis.units)[1]
    is_mask = pd.api.types.is_list_like(wanted) and pd.api.types.infer_dtype(list(wanted)) == "boolean"
    # A mask over the data's own rows has no flag for a penalty.
    found = _find(analysis.units if is_mask and len(wanted) == len(analysis.units) else shown, wanted, is_mask)
    if (found >= len(analysis.units)).any():
        raise ValueError(
            "The penalty is not data, so it cannot be left out or resampled. For the answer without it, "
            "call contributions() without penalty=."
        )
    return found


def _find(units: Units, wanted: Any, is_mask: bool) -> Array:
    if not is_mask or units.labels.inferred_type == "boolean":
        return units.find(wanted)
    if isinstance(wanted, pd.Series) and not wanted.index.equals(units.labels) and wanted.index.is_unique:
        wanted = wanted.reindex(units.labels)
    if len(wanted) != len(units) or pd.isna(np.asarray(wanted)).any():
        raise ValueError(f"A mask needs True or False for each of the {len(units):,} rows of .units. Or give labels.")
    return np.flatnonzero(np.asarray(wanted, bool))


def require_model(analysis: Analysis) -> None:
    if isinstance(analysis, Subtracted):
        raise ValueError("These curves were only subtracted, so there is no model to refit. Use drop(refit=True).")


def require_refittable(analysis: Analysis) -> None:
    require_model(analysis)
    if "draws" in analysis.options:
        raise ValueError(
            "These curves come from posterior draws, which belong to all the data and cannot be refitted. "
            "Leave draws= out, or use drop(refit=False)."
        )


def require_estimate(analysis: Analysis) -> None:
    if analysis.separation_refusal:
        raise ValueError(analysis.separation_refusal)


def for_workers(analysis: Analysis) -> Analysis:
    """Return the analysis with nothing computed yet and nothing that cannot be sent to another process."""
    units = replace(analysis.units, labels=pd.RangeIndex(len(analysis.units)))
    return replace(analysis, source=portable(analysis.source), units=units, given_grid=None)


def for_many_refits(analysis: Analysis) -> Analysis:
    """Return `for_workers`, with a likelihood that shares work among its subsets if it can."""
    portable, likelihood = for_workers(analysis), analysis.source.likelihood
    if not has(likelihood, SharesRefits):
        return portable
    return replace(portable, source=replace(portable.source, likelihood=likelihood.for_many_refits()))


def reanalysed(
    analysis: Analysis, source: Source, focus: Focus, units: Units, needs_estimate: bool = False
) -> Analysis:
    """Return the same analysis of a source whose likelihood has changed."""
    check_estimable(focus, source.likelihood)
    new = replace(analysis, source=source, focus=focus, units=units)
    if needs_estimate:
        require_estimate(new)
    return new.with_source(refreshed(source, analysis.source, new.profile, lambda: analysis.variance_ratio))


def without(analysis: Analysis, dropped: Array, needs_estimate: bool = False) -> Analysis:
    """Return what a fresh fit to the other units would give. Complete separation can leave it with no estimate."""
    stay = Selection(analysis.source, analysis.units, dropped)
    source = stay.source(analysis.source.likelihood.take(stay.terms))
    if has(source.likelihood, HasLeastSize):
        source.likelihood.check_size()
    if source.imputations:
        pairs = zip(source.imputations, foci_of(analysis.focus, len(source.imputations)), strict=True)
        refits = (without(replace(analysis, source=each, focus=focus), dropped) for each, focus in pairs)
        source = replace(source, imputations=tuple(refit.source for refit in refits))
    new = reanalysed(analysis, source, analysis.focus.take(stay.rows), stay.units, needs_estimate)
    if new.is_flat and not analysis.is_flat:
        raise ValueError(f"The focus {analysis.focus.label!r} is not estimable: every value fits equally well.")
    return new


def perfect_fit_peak(analysis: Analysis, dropped: Array) -> float | None:
    """Return the position of the estimate if the other units fit perfectly, with residuals to spare."""
    likelihood, focus = analysis.source.likelihood, analysis.focus
    if likelihood.structure.dispersion is None or likelihood.structure.dispersion in focus.uses:
        return None
    stay = Selection(analysis.source, analysis.units, dropped)
    held = held_dispersion(likelihood, stay.terms)
    profile = Profile(held, focus.take(stay.rows))
    scores = held.term_derivatives(profile.peak_theta, held.basis).score
    spare = held.counts.sum() > held.basis.shape[1] - profile.mode.flat.shape[1]
    return profile.peak if spare and not profile.is_flat and np.abs(scores).max() < _PERFECT_FIT else None


@dataclass(frozen=True, eq=False)
class Subtracted(Analysis):
    """The curves that remain, on the path that all the units found. Its `whole` is the analysis of them all."""

    whole: Analysis | None = None
    terms: Array | None = None

    @cached_property
    def model_curve(self) -> Curve:
        if self.method != "estimated":
            return self.profile
        assert self.whole is not None and self.terms is not None
        curve = Profile(on_path(self.whole.model_curve, self.terms), self.focus)
        curve.method, curve.notes = self.method, self.whole.curve.notes
        return curve

    @cached_property
    def model_reference(self) -> ReferenceDistribution:
        assert self.whole is not None
        return self.whole.model_reference


def subtracted(analysis: Analysis, dropped: Array) -> Analysis:
    stay = Selection(analysis.source, analysis.units, dropped)
    likelihood = on_path(analysis.inferential, stay.terms)
    note = (
        "The dropped curves were only subtracted. The other parameters keep the path that all the data gave "
        "them, so the estimate and interval are not a fresh fit's: drop(refit=True) gives those."
    )
    notes = tuple(dict.fromkeys((*analysis.source.notes, note)))
    source = replace(stay.source(likelihood), reported=None, converged=True, alone=None, notes=notes)
    grid = analysis.given_grid
    return Subtracted(
        source, path_focus(analysis.focus), stay.units, analysis.method, {}, grid, whole=analysis, terms=stay.terms
    )


def dropped_analysis(analysis: Analysis, dropped: Array, refit: bool) -> Analysis:
    """Return the analysis that `drop` shows, with the units that went named in its description and its errors."""
    if not len(dropped):
        return analysis
    names = unit_names(analysis.units.labels[dropped], analysis.units.noun)
    if refit:
        require_refittable(analysis)
    try:
        new = without(analysis, dropped) if refit else subtracted(analysis, dropped)
    except ValueError as error:
        peak = perfect_fit_peak(analysis, dropped) if refit and len(dropped) < len(analysis.units) else None
        if peak is None:
            raise type(error)(f"Without {names}: {error}") from error
        raise ValueError(
            f"Without {names} the model fits the data perfectly (σ = 0), with {analysis.focus.label} = "
            f"{analysis.focus.axis.value(peak):.6g}, so there are no curves. Use refit=False, or drop fewer units."
        ) from error
    return new.with_source(replace(new.source, description=f"{new.source.description}, without {names}"))
