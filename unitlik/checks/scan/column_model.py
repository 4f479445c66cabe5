"""The model in which the focus may change from bin to bin of one column.

Its baseline is a separate line in each bin. So a column that predicts the outcome leaves no trace in the scores for
the focus, if either its effect or its link with the exposure is near such lines. The focus changes in its efficient
direction, so a change in another coefficient leaves none either.
"""

import numpy as np

from unitlik.checks.scan.bins import Bins, NotScannedError
from unitlik.checks.scan.scores import Scores
from unitlik.checks.scan.sweep import NO_INFORMATION, BinDerivatives, ProfiledBins, inverse
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.base import TermDerivatives
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import TINY

# The baselines have taken the place of a direction that keeps less than this share of its information.
_ABSORBED = 0.02
# A Newton step's error, in standard errors, grows as its gain over √n. Below this, one step is enough.
_SMALL_GAIN = 0.3
_NO_GAIN = 0.01
_MOST_STEPS = 12


class ColumnModel:
    """The expansion of that model where the focus is common to the bins."""

    changes: Array
    """(K, q, K): `[b, :, j]` is how the parameters move for the terms in bin b when the focus rises by 1 in bin j."""

    @quiet
    def __init__(self, scores: Scores, bins: Bins) -> None:
        self.scores, self.bins = scores, bins
        order = np.argsort(bins.codes, kind="stable")
        ends = np.cumsum(np.bincount(bins.codes, minlength=len(bins)))
        self.members = np.split(order, ends[:-1])
        self._lines = None if bins.values is None or not scores.n_baselines else _lines(bins.values[order], ends)
        self.moves = np.zeros((len(bins), scores.basis.shape[1]))
        """Where each bin's terms are expanded, in steps along the basis."""
        self._n_levels = scores.n_baselines
        self.expansion = self._expanded(
            [TermDerivatives(*(each.take(rows, axis=0) for each in scores.terms)) for rows in self.members]
        )
        self.swept = self._swept(self.expansion)
        kept, axes = np.linalg.eigh(self.swept.information)
        self.towards = axes[:, kept > _ABSORBED] @ (scores.towards @ axes[:, kept > _ABSORBED])
        """The focus's gradient, in the directions that the baselines leave."""
        left = self.towards @ self.towards / (scores.towards @ scores.towards)
        self.is_bend = bool(left < (0.1 if scores.is_averaged else 0.5))
        """Whether the column sets the exposure, so that a change of slope can only be a bend in an unbroken line."""
        if self.is_bend:
            self._n_levels, self.towards, self.changes = 0, scores.towards, self._bends()
            self.swept = self._swept(self.expansion)
            return
        small, df = _SMALL_GAIN * np.sqrt(scores.n_observations), self.swept.own_df
        excess = self.swept.own_gain / scores.analysis.variance_ratio - df
        if not scores.is_quadratic and excess > max(3 * np.sqrt(2 * df), small):
            self.expansion, self.moves = self._climb(np.zeros((len(bins), scores.size, 0)), small)
            self.swept = self._swept(self.expansion)
        direction = inverse(self.swept.information) @ self.towards
        self.changes = np.eye(len(bins))[:, None, :] * (direction / (self.towards @ direction))[:, None]

    def _expanded(self, terms: list[TermDerivatives]) -> BinDerivatives:
        """Turn the second copy of each baseline, in designs of our own, into its slope along the column."""
        for own, line in zip(terms, self._lines or (), strict=False):
            own.design[..., -self.scores.n_baselines :] *= line[:, None, None]
        return BinDerivatives(terms)

    def _swept(self, expansion: BinDerivatives) -> ProfiledBins:
        return expansion.swept(self.scores.size, self._n_levels * (1 if self._lines is None else 2))

    def _bends(self) -> Array:
        scores, n_bins, focus = self.scores, len(self.bins), self.scores.analysis.focus
        refusal = NotScannedError("is the exposure, or all but fixes it")
        if focus.parameter is None or scores.n_baselines != 1 or self.bins.n_ordered != n_bins:
            raise refusal
        # In the fit's own directions: a rise of 1 in the slope, and one in the baseline.
        basis, reach = scores.basis[:, : scores.size], np.fmax(norms(scores.basis), TINY)[:, None]
        slope = np.eye(len(basis))[focus.parameter - len(scores.analysis.source.likelihood.parameters)]
        slope, level = np.linalg.lstsq(basis / reach, np.c_[slope, scores.basis[:, -1]] / reach, rcond=None)[0].T
        exposures = [
            each.design[:, 0, : scores.size] @ slope / each.design[:, 0, scores.size] for each in self.expansion.terms
        ]
        lows, highs = np.array([(each.min(), each.max()) for each in exposures]).T
        sign, slack = np.sign(lows[-1] - lows[0]), NO_INFORMATION * (highs.max() - lows.min())
        firsts, lasts = (highs, lows) if sign < 0 else (lows, highs)
        if (
            not (sign * (firsts[1:] - lasts[:-1]) > slack).all()
            or (lasts - firsts[0] != 0).sum() < 2
            or (n_bins < 3 and self.bins.values is None)
        ):
            raise refusal
        knots = np.r_[firsts[0], lasts]
        rises = np.tri(n_bins, k=-1) * np.diff(knots) - np.diag(knots[:-1])
        changes = np.eye(n_bins)[:, None, :] * slope[:, None] + rises[:, None, :] * level[:, None]
        return changes / (scores.towards @ slope)

    @quiet
    def fitted(self, sets: Array) -> Array:
        """Return each bin's position of the focus, where each of some sets of bins, (S, K), has its own."""
        changes, scores = self.changes @ sets.T, self.scores
        expansion, moves = (self.expansion, self.moves) if scores.is_quadratic else self._climb(changes, _NO_GAIN)
        moves = moves + self._swept(expansion).step(changes)[0]
        return scores.analysis.profile.peak + moves[:, : scores.size] @ self.towards

    def _climb(self, changes: Array, small_gain: float) -> tuple[BinDerivatives, Array]:
        """Move towards the fit with a level baseline for each bin, and these changes. Return where that ends.

        Newton's steps are solved bin by bin, so each costs one pass over the rows however many bins there are.
        """
        scores, likelihood, (lower, upper) = self.scores, self.scores.likelihood, self.scores.likelihood.bounds

        def points(moves: Array) -> list[tuple[Array, Array]]:
            return list(zip(scores.theta + moves @ scores.basis.T, self.members, strict=True))

        def loglik(moves: Array) -> float:
            return sum(likelihood.terms(theta[None], rows).sum() for theta, rows in points(moves))

        expansion, moves = self.expansion, self.moves
        step, gain = expansion.swept(scores.size, self._n_levels).step(changes)
        for _ in range(_MOST_STEPS):
            if gain < small_gain * scores.analysis.variance_ratio:
                break
            tried, step = moves + step, step / 2
            if not all(((lower <= theta) & (theta <= upper)).all() for theta, _ in points(tried)):
                continue
            there = self._expanded([scores.derivatives(theta, rows) for theta, rows in points(tried)])
            if not np.isfinite(there.informations.sum() + there.gradients.sum()):
                continue
            next_step, next_gain = there.swept(scores.size, self._n_levels).step(changes)
            if next_gain < gain / 4 or loglik(tried) > loglik(moves):
                expansion, moves, step, gain = there, tried, next_step, next_gain
        return expansion, moves


def _lines(values: Array, ends: Array) -> list[Array]:
    """Return the values of consecutive bins, centred and scaled in each. A missing value is put at the centre."""
    firsts, known = np.r_[0, ends[:-1]], ~np.isnan(values)
    lows, highs = np.fmin.reduceat(values, firsts), np.fmax.reduceat(values, firsts)
    middles, widths = (np.repeat(each, ends - firsts) for each in ((lows + highs) / 2, (highs - lows).clip(TINY)))
    return np.split(np.where(known, (values - middles) / widths, 0), ends[:-1])
