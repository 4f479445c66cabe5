"""The efficient scores for a change of the focus, summed in each bin (Zeileis and Hornik 2007), and their spread."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from unitlik.checks.scan.bins import NotScannedError
from unitlik.checks.scan.column_model import ColumnModel
from unitlik.checks.scan.scores import Scores
from unitlik.checks.scan.sweep import NO_INFORMATION, inverse, residuals, times
from unitlik.likelihood.base import TermDerivatives
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import TINY

# In a large bin every observation has about the mean leverage. In a large sample the sum of the scores is normal.
_LARGE_BIN, _LARGE_SAMPLE = 200, 3000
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
    covariance = inverse(swept.information)
    step, followed = covariance @ swept.gradients.sum(axis=0), covariance @ (swept.informations @ model.changes).sum(0)
    contrasts, variance = model.changes - followed, towards @ covariance @ towards
    information = (contrasts.swapaxes(1, 2) @ swept.informations @ contrasts).sum(axis=0)
    if not information.trace() * variance > NO_INFORMATION:
        raise NotScannedError("leaves nothing to compare beyond what the model has")

    # From here on, each bin's baselines are maximised again after every move of the parameters.
    steps, directions = swept.own_steps + swept.follow @ step, swept.follow @ (covariance @ towards / variance)
    covariances = swept.own_covariances + swept.follow @ covariance @ swept.follow.swapaxes(1, 2)
    moves, clusters, n_terms = swept.follow @ contrasts, scores.clusters, scores.likelihood.n_terms
    has_parts = clusters is not None or scores.n_observations < _LARGE_SAMPLE
    n_units = has_parts * (n_terms if clusters is None else clusters.max() + 1)
    parts, totals, products = np.zeros((n_units, n_bins)), np.zeros(n_units), np.zeros(covariances.shape)
    sizes = np.bincount(model.bins.codes, scores.repeats, n_bins)
    mean_leverages = (covariances * model.expansion.informations).sum(axis=(1, 2)) / sizes
    for place, (rows, terms) in enumerate(zip(model.members, model.expansion.terms, strict=True)):
        cells = _Cells(scores, rows)
        if clusters is None and sizes[place] * scores.n_observations / sizes.sum() >= _LARGE_BIN:
            leverage = mean_leverages[place]
        else:
            leverage = cells.leverage(terms, covariances[place], directions[place])
        own = cells.scores(terms, steps[place], leverage)
        products[place] = own.T @ own
        if has_parts:
            parts[cells.units] += own @ moves[place]
            totals[cells.units] += own @ directions[place]
    squares = float(np.einsum("bf,bfg,bg->", directions, products, directions))
    # A contrast may lie between clusters or within them, and the lower of the two spreads is a floor for both.
    squares = squares if clusters is None else min(squares, float(totals @ totals))
    moved = 0.0 if scores.is_averaged else towards @ (model.moves[0, : scores.size] + step)
    sums = BinSums(
        np.einsum("bq,bqk->k", swept.gradients, contrasts),
        information,
        float(squares * variance),
        parts.T @ parts if has_parts else (moves.swapaxes(1, 2) @ products @ moves).sum(axis=0),
        _dependent(model, moves, steps),
        parts if has_parts else None,
        towards @ followed,
        float(scores.analysis.profile.peak + moved),
        sizes,
    )
    # Given its risk set, an event's variance is known. Its squared residual would grow with the very change sought.
    is_known = len(scores.times) > 0 and clusters is None
    return replace(sums, scale=1.0, sandwich=information, parts=None) if is_known else sums


@quiet
def term_pulls(model: ColumnModel) -> tuple[Array, Array]:
    """Return each term's efficient score for the focus, and its information."""
    swept, found = model.swept, np.empty((2, len(model.bins.codes)))
    steps, directions = swept.step(model.changes[..., :0])[0], swept.follow @ inverse(swept.information) @ model.towards
    for rows, terms, step, direction in zip(model.members, model.expansion.terms, steps, directions, strict=True):
        along = times(terms.design, direction)
        found[0, rows] = np.einsum("nk,nk->n", residuals(terms, step), along)
        found[1, rows] = np.einsum("nk,nkl,nl->n", along, terms.information, along)
    return found[0], found[1]


class _Cells:
    """The independent units that reach one bin: its terms, or their clusters."""

    def __init__(self, scores: Scores, rows: Array) -> None:
        self.units, self._total = rows, None
        self._repeats = 1.0 if scores.repeats is None else np.fmax(scores.repeats[rows], TINY)
        if scores.clusters is not None:
            places, self.units = pd.factorize(scores.clusters[rows])
            self._total = sparse.csc_array((np.ones(len(places)), places, np.arange(len(places) + 1)))

    def _summed(self, values: Array) -> Array:
        return values if self._total is None else self._total @ values

    def leverage(self, terms: TermDerivatives, covariance: Array, direction: Array) -> Array:
        """Return the share of the variance of each one's score along `direction` that the fit takes up."""
        along = times(terms.design, direction)
        weighted = np.einsum("nkl,nl->nk", terms.information, along)
        reach = self._summed(np.einsum("nk,nkf->nf", weighted, terms.design))
        held = self._repeats * self._summed(np.einsum("nk,nk->n", weighted, along))
        return np.fmin(np.fmax(np.einsum("nf,nf->n", reach @ covariance, reach) / held, 0), _MOST_LEVERAGE)

    def scores(self, terms: TermDerivatives, step: Array, leverage: Array) -> Array:
        """Return their scores after a step, enlarged for leverage as in HC2 and CR2."""
        shrinkage, left = np.sqrt(self._repeats * (1 - leverage)).reshape(-1, 1), residuals(terms, step)
        if self._total is None:
            return np.einsum("nk,nkf->nf", left / shrinkage, terms.design)
        return self._summed(np.einsum("nk,nkf->nf", left, terms.design)) / shrinkage


def _dependent(model: ColumnModel, moves: Array, steps: Array) -> Array | None:
    recipe = model.scores.analysis.source.sandwich
    if recipe is None or recipe.independent:
        return None
    parts = np.empty((len(model.bins.codes), len(model.bins)))
    for rows, terms, move, step in zip(model.members, model.expansion.terms, moves, steps, strict=True):
        parts[rows] = np.einsum("nk,nkf->nf", residuals(terms, step), terms.design) @ move
    return recipe.of_scores(parts, model.scores.likelihood.counts)
