"""The efficient scores for a change of the focus, summed in each bin (Zeileis and Hornik 2007), and their spread."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from unitlik.checks.scan.bins import NotScannedError
from unitlik.checks.scan.column_model import ColumnModel
from unitlik.checks.scan.scores import Scores
from unitlik.checks.scan.sweep import NO_INFORMATION, Swept, inverse, residuals, times, whiten
from unitlik.likelihood.base import TermDerivatives
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import TINY

# With more terms than this for each parameter and bin, no few of them matter.
_MANY_TERMS = 1000
_MOST_LEVERAGE = 0.9


@dataclass(frozen=True, eq=False)
class BinSums:
    """What the tests along one column are made from. K is the number of bins."""

    scores: Array
    information: Array
    """(K, K): their covariance under the model. Each row sums to 0."""
    scale: float
    """How many times that covariance the scores vary, over all bins together."""
    sandwich: Array
    """(K, K): their covariance from the spread of the independent units."""
    dependent: Array | None
    """(K, K): the fit's own kind of covariance, where that has no independent units."""
    parts: Array | None
    """(units, K): each unit's part in the scores, unless the units are very many."""
    shares: Array
    """How far the common focus follows a change in each bin."""
    centre: float
    """The position of the common focus, once the baseline may change along the column."""
    sizes: Array


@quiet
def bin_sums(model: ColumnModel) -> BinSums:
    scores, swept, towards, n_bins = model.scores, model.swept, model.towards, len(model.bins)
    informations, gradients = (
        np.array([each.information for each in swept]),
        np.array([each.gradient for each in swept]),
    )
    covariance = inverse(informations.sum(axis=0))
    step, followed = covariance @ gradients.sum(axis=0), covariance @ (informations @ model.changes).sum(axis=0)
    contrasts, variance = model.changes - followed, towards @ covariance @ towards
    information = (contrasts.transpose(0, 2, 1) @ informations @ contrasts).sum(axis=0)
    if not information.trace() * variance > NO_INFORMATION:
        raise NotScannedError("leaves nothing to compare beyond what the model has")

    clusters, direction = scores.clusters, covariance @ towards / variance
    n_units = scores.likelihood.n_terms if clusters is None else clusters.max() + 1
    is_small = clusters is not None or n_units < _MANY_TERMS * (scores.size + n_bins)
    parts, totals = np.zeros((n_units * is_small, n_bins)), np.zeros(n_units * is_small)
    sandwich, squares = np.zeros((n_bins, n_bins)), 0.0
    for each, contrast in zip(swept, contrasts, strict=True):
        units, own = _unit_scores(scores, each, step, covariance if is_small else None, direction)
        pulls = own @ direction
        squares += pulls @ pulls
        if is_small:
            parts[units] += own @ contrast
            totals[units] += pulls
        else:
            sandwich += contrast.T @ (own.T @ own) @ contrast
    # A contrast may lie between clusters or within them, and the lower of the two spreads is a floor for both.
    squares = squares if clusters is None else min(squares, float(totals @ totals))
    moved = 0.0 if scores.is_averaged else towards @ (model.moves[0, : scores.size] + step)
    return BinSums(
        np.einsum("bq,bqk->k", gradients, contrasts),
        information,
        float(squares * variance),
        parts.T @ parts if is_small else sandwich,
        _dependent(model, contrasts, step, information),
        parts if is_small else None,
        towards @ followed,
        float(scores.analysis.profile.peak + moved),
        np.array([len(each.rows) if scores.repeats is None else scores.repeats[each.rows].sum() for each in swept]),
    )


@quiet
def term_pulls(model: ColumnModel) -> tuple[Array, Array]:
    """Return each term's efficient score for the focus, and its information."""
    covariance = inverse(model.information)
    step, found = covariance @ sum(each.gradient for each in model.swept), np.empty((2, len(model.bins.codes)))
    for each in model.swept:
        along = times(each.terms.design, covariance @ model.towards)
        found[0, each.rows] = np.einsum("nk,nk->n", residuals(each.terms, step), along)
        found[1, each.rows] = np.einsum("nk,nkl,nl->n", along, each.terms.information, along)
    return found[0], found[1]


def _unit_scores(
    scores: Scores, swept: Swept, step: Array, covariance: Array | None, direction: Array
) -> tuple[Array, Array]:
    """Return the units in a bin, and their scores after the step.

    Given the parameters' covariance, they are enlarged for their leverage along `direction`, as in HC2 and CR2.
    """
    (design, _, information), units, total = swept.terms, swept.rows, None
    repeats = 1.0 if scores.repeats is None else np.fmax(scores.repeats[units], TINY)
    if scores.clusters is not None:
        places, units = pd.factorize(scores.clusters[units])
        total = sparse.csc_array((np.ones(len(places)), places, np.arange(len(places) + 1)))

    def summed(values: Array) -> Array:
        return values if total is None else total @ values

    leverage = 0.0
    if covariance is not None:
        along = times(design, direction)
        weighted = np.einsum("nkl,nl->nk", information, along)
        common, own = (summed(np.einsum("nk,nkq->nq", weighted, each)) for each in (design, swept.own_design))
        explained = np.einsum("nq,nq->n", common @ covariance, common) + np.einsum("nr,nr->n", own, own)
        held = repeats * summed(np.einsum("nk,nk->n", weighted, along))
        leverage = np.fmin(np.fmax(explained / held, 0), _MOST_LEVERAGE)
    shrinkage, left = np.reshape(np.sqrt(repeats * (1 - leverage)), (-1, 1)), residuals(swept.terms, step)
    if total is None:
        return units, np.einsum("nk,nkq->nq", left / shrinkage, design)
    return units, summed(np.einsum("nk,nkq->nq", left, design)) / shrinkage


def _dependent(model: ColumnModel, contrasts: Array, step: Array, information: Array) -> Array | None:
    recipe = model.scores.analysis.source.sandwich
    if recipe is None or recipe.independent:
        return None
    whitening, back = whiten(information), np.argsort(np.concatenate([each.rows for each in model.swept]))
    parts = [
        (times(each.terms.design, contrast @ whitening), residuals(each.terms, step), each.terms.information)
        for each, contrast in zip(model.swept, contrasts, strict=True)
    ]
    terms = TermDerivatives(*(np.concatenate(each)[back] for each in zip(*parts, strict=True)))
    root = information @ whitening
    return root @ recipe.covariance(terms, model.scores.likelihood.counts)[0] @ root.T
