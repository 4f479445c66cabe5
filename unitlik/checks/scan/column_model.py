"""The model in which the focus may change from bin to bin of one column.

Its baseline is a separate line in each bin. So a column that predicts the outcome leaves no trace in the scores for
the focus, if either its effect or its link with the exposure is near such lines. The focus changes in its efficient
direction, so a change in another coefficient leaves none either.
"""

import numpy as np

from unitlik.checks.scan.bins import Bins, NotScannedError
from unitlik.checks.scan.scores import Scores
from unitlik.checks.scan.sweep import NO_INFORMATION, Swept, inverse, sweep
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.base import TermDerivatives
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import TINY

# The baselines have taken the place of a direction that keeps less than this share of its information.
_ABSORBED = 0.02
# A Newton step's error, in standard errors, grows as its gain over √n. Below this, one step is enough.
_SMALL_GAIN = 0.3
_MOST_STEPS, _MOST_HALVINGS = 8, 10


class ColumnModel:
    """The expansion of that model where the focus is common to the bins."""

    changes: Array
    """(K, q, K): `[b, :, j]` is how the parameters move for the terms in bin b when the focus rises by 1 in bin j."""

    @quiet
    def __init__(self, scores: Scores, bins: Bins) -> None:
        self.scores, self.bins = scores, bins
        order = np.argsort(bins.codes, kind="stable")
        self._members = np.split(order, np.cumsum(np.bincount(bins.codes, minlength=len(bins)))[:-1])
        self._terms = [TermDerivatives(*(each.take(rows, axis=0) for each in scores.terms)) for rows in self._members]
        self.moves = np.zeros((len(bins), scores.basis.shape[1]))
        """Where each bin's terms are expanded, in steps along the basis."""
        self._n_baselines = scores.n_baselines
        self.swept = self._sweep(self._terms, bins.values)
        kept, axes = np.linalg.eigh(self.information)
        self.towards = axes[:, kept > _ABSORBED] @ (scores.towards @ axes[:, kept > _ABSORBED])
        """The focus's gradient, in the directions that the baselines leave."""
        left = self.towards @ self.towards / (scores.towards @ scores.towards)
        self.is_bend = bool(left < (0.1 if scores.is_averaged else 0.5))
        """Whether the column sets the exposure, so that a change of slope can only be a bend in an unbroken line."""
        if self.is_bend:
            self._n_baselines, self.towards, self.changes = 0, scores.towards, self._bends()
            self.swept = self._sweep(self._terms, None)
            return
        small = _SMALL_GAIN * np.sqrt(scores.n_observations)
        gain = sum(each.own_gradient @ each.own_gradient for each in self.swept) / scores.analysis.variance_ratio
        df = sum(len(each.own_gradient) for each in self.swept)
        if not scores.is_quadratic and gain - df > max(3 * np.sqrt(2 * df), small):
            self._terms, self.moves = self._climb(np.zeros((len(bins), scores.size, 0)), small)
            self.swept = self._sweep(self._terms, bins.values)
        direction = inverse(self.information) @ self.towards
        self.changes = np.eye(len(bins))[:, None, :] * (direction / (self.towards @ direction))[:, None]

    @property
    def information(self) -> Array:
        return np.sum([each.information for each in self.swept], axis=0)

    def _sweep(self, terms: list[TermDerivatives], values: Array | None) -> list[Swept]:
        return [
            sweep(rows, own, self.scores.size, self._n_baselines, None if values is None else values[rows])
            for rows, own in zip(self._members, terms, strict=True)
        ]

    def _bends(self) -> Array:
        scores, n_bins, focus = self.scores, len(self.bins), self.scores.analysis.focus
        refusal = NotScannedError("is the exposure, or all but fixes it")
        has_one_predictor = scores.n_baselines == scores.terms.score.shape[1] == 1
        if focus.parameter is None or not has_one_predictor or self.bins.n_ordered != n_bins:
            raise refusal
        # In the fit's own directions: a rise of 1 in the slope, and one in the baseline.
        basis, reach = scores.basis[:, : scores.size], np.fmax(norms(scores.basis), TINY)[:, None]
        slope = np.eye(len(basis))[focus.parameter - len(scores.analysis.source.likelihood.parameters)]
        slope, level = np.linalg.lstsq(basis / reach, np.c_[slope, scores.basis[:, -1]] / reach, rcond=None)[0].T
        exposures = [each.design[:, 0, : scores.size] @ slope / each.design[:, 0, -1] for each in self._terms]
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
        terms, moves = (self._terms, self.moves) if scores.is_quadratic else self._climb(changes, 0.01)
        moves = moves + _newton_step(self._sweep(terms, self.bins.values), changes, moves.shape[1])[0]
        return scores.analysis.profile.peak + moves[:, : scores.size] @ self.towards

    def _climb(self, changes: Array, small_gain: float) -> tuple[list[TermDerivatives], Array]:
        """Move towards the fit with a level baseline for each bin, and these changes. Return its terms and moves.

        The steps are solved bin by bin, so each costs one pass over the rows however many bins there are.
        """
        scores, likelihood = self.scores, self.scores.likelihood

        def points(moves: Array) -> list[tuple[Array, Array]]:
            return list(zip(scores.theta + moves @ scores.basis.T, self._members, strict=True))

        def loglik(moves: Array) -> float:
            return sum(likelihood.terms(theta[None], rows).sum() for theta, rows in points(moves))

        terms, moves, height = self._terms, self.moves, loglik(self.moves)
        for _ in range(_MOST_STEPS):
            step, gain = _newton_step(self._sweep(terms, None), changes, moves.shape[1])
            if gain < small_gain * scores.analysis.variance_ratio:
                break
            tried = (moves + step / 2**halvings for halvings in range(_MOST_HALVINGS))
            better = next(((each, value) for each in tried if (value := loglik(each)) > height), None)
            if better is None:
                break
            moves, height = better
            terms = [scores.derivatives(theta, rows) for theta, rows in points(moves)]
        return terms, moves


def _newton_step(swept: list[Swept], changes: Array, width: int) -> tuple[Array, float]:
    """Return each bin's move, (K, width), and twice the gain in log-likelihood that it promises."""
    n_bins, size, _ = changes.shape
    lengths = norms(changes.reshape(n_bins * size, -1).T).clip(TINY)
    maps = np.concatenate([np.broadcast_to(np.eye(size), (n_bins, size, size)), changes / lengths], axis=2)
    gradient = sum(each.gradient @ own for each, own in zip(swept, maps, strict=True))
    step = inverse((maps.transpose(0, 2, 1) @ [each.information for each in swept] @ maps).sum(axis=0)) @ gradient
    moves = np.zeros((n_bins, width))
    for move, each, common in zip(moves, swept, maps @ step, strict=True):
        own = each.own_moves @ (each.own_gradient - each.own_cross @ common)
        move[: size + len(own)] = np.r_[common, own]
    return moves, float(gradient @ step + sum(each.own_gradient @ each.own_gradient for each in swept))
