"""A permutation test that groups share a focus, for models that cannot draw data.

Rows are not exchangeable if the groups have their own baselines. Their efficient scores under the common fit nearly
are, so those are shuffled between the groups, and the statistic is studentised by their information (Janssen 1997).
The fit has shrunk the scores, so the shuffled ones are first divided by √(1 − leverage).
"""

from typing import NamedTuple

import numpy as np

from unitlik.checks.groups.fits import GroupFits
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import NEGLIGIBLE, TINY

_MOST_LEVERAGE = 0.9


class GroupScores(NamedTuple):
    """The terms of the groups that can estimate the focus."""

    scores: Array
    information: Array
    leverage: Array
    codes: Array

    @classmethod
    @quiet
    def of(cls, fits: GroupFits) -> "GroupScores":
        common, mode = fits.common, fits.common_mode
        spread = common.basis @ mode.finite_spread
        along = spread[fits.layout.pivot]
        tangent = along / max(np.linalg.norm(along), TINY)
        design, score, information = common.term_derivatives(mode.theta, spread)
        leverage = np.einsum("nkq,nkl,nlq->n", design, information, design).clip(0, _MOST_LEVERAGE)
        on_focus = design @ tangent
        found = (score * on_focus).sum(axis=1), np.einsum("nk,nkl,nl->n", on_focus, information, on_focus).clip(0)
        kept = np.isin(fits.codes, list(fits.profiles))
        return cls(*(each[kept] for each in (*found, leverage, fits.codes)))

    def statistic(self) -> float:
        totals, variances = (np.bincount(self.codes, each) for each in (self.scores, self.information))
        return float(np.sum(totals**2 / (variances + NEGLIGIBLE)))

    def adjusted(self) -> "GroupScores":
        """Return the scores with the fit's shrinkage undone, and still summing to 0."""
        scores = self.scores / np.sqrt(1 - self.leverage)
        return self._replace(scores=scores - self.information * scores.sum() / max(self.information.sum(), TINY))

    def shuffled(self, rng: np.random.Generator) -> float:
        return self._replace(codes=rng.permutation(self.codes)).statistic()
