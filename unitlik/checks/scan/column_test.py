"""The test along one column: the largest standardised sum of scores over its cuts and levels.

It is max |Σ s| / sd(Σ s), for the efficient scores s on one side of a cut or in one level (Zeileis and Hornik 2007).
The null distribution is that of normal draws with the sums' covariance, which multiplier draws would have too. Its
tail is integrated over fixed points, so no p-value depends on a seed.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from unitlik.checks.scan.bins import NotScannedError
from unitlik.checks.scan.column_model import ColumnModel
from unitlik.checks.scan.sums import bin_sums
from unitlik.checks.scan.sweep import inverse
from unitlik.numerics.arrays import Array, blocks, quiet, scattered
from unitlik.numerics.tolerances import NEGLIGIBLE, TINY

_TRIM = 0.09  # a cut leaves about a tenth of the rows on either side, if any cut does
_LEAST_SHARE = 1e-4  # of the information, for a contrast to be tested
_POINTS = 2048
# A robust variance collapses where a bin happens to have no events, so it is held to this share of the pooled one.
_FLOOR = 0.8


class ColumnTest:
    """It keeps nothing as long as the data but the bins."""

    @quiet
    def __init__(self, model: ColumnModel) -> None:
        sums, bins = bin_sums(model), model.bins
        self._repeats = model.scores.repeats
        self.sums, self.bins, each = sums, bins, np.eye(len(bins))
        self._ordered = np.arange(len(bins)) < bins.n_ordered
        self._cuts = np.tri(max(bins.n_ordered - 1, 0), len(bins))
        below = self._cuts @ sums.sizes / sums.sizes[self._ordered].sum()
        if not bins.has_levels and (central := np.minimum(below, 1 - below) > _TRIM).any():
            self._cuts = self._cuts[central]
        self._cuts = self._cuts[self.informative(self._among_recorded(self._cuts))]
        trend = [(np.cumsum(sums.sizes) - sums.sizes / 2) / sums.sizes.sum() * self._ordered] * (len(self._cuts) > 1)
        levels = each if bins.has_levels and not model.is_bend else each[bins.n_ordered :]
        self._levels = levels[self.informative(levels)]
        contrasts = np.r_[self._among_recorded(np.vstack([self._cuts, *trend])), self._levels]
        if not len(contrasts):
            raise NotScannedError("has no two values at which the focus can be compared")
        deviates, correlation = self._deviates(contrasts), self._correlation(contrasts)
        self.statistic = float(np.abs(deviates).max())
        self.pvalue = _tail_of_largest(self.statistic, correlation)
        if (count := len(self._levels)) > 3:
            # Many levels may each differ a little. Simes's (1986) rule takes the better of the two tests.
            spread = _tail_of_squares(deviates[-count:], correlation[-count:, -count:])
            self.pvalue = min(2 * min(self.pvalue, spread), max(self.pvalue, spread))
        self.sides, self.cut = self._best_split(np.abs(np.delete(deviates, np.arange(len(trend)) + len(self._cuts))))
        """The two sets of bins that differ most, as masks (2, K), and the bin after which they are cut, if they are."""
        self.sums = replace(sums, parts=None)

    def _among_recorded(self, contrasts: Array) -> Array:
        """Return contrasts of the ordered bins that take nothing from the missing values."""
        last = self.sums.information[-1]
        if not (self.bins.has_missing and last[-1] > _LEAST_SHARE * self.sums.information.trace()):
            return contrasts
        return contrasts - np.outer(contrasts @ last / last[-1], np.eye(len(last))[-1])

    def informative(self, contrasts: Array) -> Array:
        return _variances(contrasts, self.sums.information) > _LEAST_SHARE * self.sums.information.trace()

    def _deviates(self, contrasts: Array) -> Array:
        """Return each contrast as a standard normal deviate."""
        sums, totals = self.sums, contrasts @ self.sums.scores
        sizes, variances = np.abs(totals), _variances(contrasts, sums.sandwich)
        deviates = sizes / np.sqrt(variances)
        if sums.parts is not None:
            # A sum over its own root sum of squares has light tails. This is Cornish and Fisher's correction for
            # the kurtosis that it has when the units' signs are flipped at random.
            kurtosis = np.zeros(len(contrasts))
            for some in blocks(len(sums.parts), len(contrasts)):
                squares = (sums.parts[some] @ contrasts.T) ** 2 / variances
                each = squares if self._repeats is None else squares / np.fmax(self._repeats[some, None], 1)
                kurtosis += np.einsum("nc,nc->c", squares, each)
            deviates += kurtosis * (deviates**3 - 3 * deviates) / 12
        deviates = np.fmin(deviates, sizes / np.sqrt(_FLOOR * sums.scale * _variances(contrasts, sums.information)))
        if sums.dependent is not None:
            deviates = np.fmin(deviates, sizes / np.sqrt(_variances(contrasts, sums.dependent)))
        return np.sign(totals) * np.nan_to_num(deviates)

    def _correlation(self, contrasts: Array) -> Array:
        """The sandwich's is noisy in small samples, and the model's is off where variances differ: take the mean."""
        covariance = contrasts @ (self.sums.sandwich + self.sums.scale * self.sums.information) @ contrasts.T
        errors = np.sqrt(covariance.diagonal().clip(TINY))
        return covariance / np.outer(errors, errors)

    def _best_split(self, strengths: Array) -> tuple[Array, int | None]:
        splits = np.r_[self._cuts, self._levels] > 0
        if len(self._levels) > 3:  # the levels in the order of their estimates, cut at each place
            changes = self._levels @ self.sums.scores / _variances(self._levels, self.sums.information)
            unions = np.cumsum(self._levels[np.argsort(changes)], axis=0)[1:-2]
            splits, strengths = np.r_[splits, unions > 0], np.r_[strengths, np.abs(self._deviates(unions))]
        best = int(np.argmax(strengths >= (1 - NEGLIGIBLE) * strengths.max()))
        chosen = splits[best]
        if best < len(self._cuts):
            return np.array([chosen, self._ordered & ~chosen]), int(chosen.sum()) - 1
        return np.array([chosen, ~chosen] if 2 * chosen.sum() <= len(chosen) else [~chosen, chosen]), None

    def departures(self, sets: Array) -> tuple[Array, Array]:
        """Return one Newton step from the common focus for each set of a partition, (S, K), and its standard error."""
        sums = self.sums
        contrasts = (np.eye(len(sets)) - sets @ sums.shares) @ inverse(sets @ sums.information @ sets.T) @ sets
        kinds = [sums.sandwich, sums.scale * sums.information, sums.dependent]
        variances = [_variances(contrasts, each) for each in kinds if each is not None]
        return contrasts @ sums.scores, np.sqrt(np.max(variances, axis=0))


def _variances(contrasts: Array, covariance: Array) -> Array:
    return np.einsum("ck,ck->c", contrasts @ covariance, contrasts)


def _tail_of_largest(size: float, correlation: Array) -> float:
    """Return the chance that some of these correlated normal deviates passes ±`size` (Owen et al. 2019).

    Each point is drawn given that one of them does, and counts for 1 over the number that do. So the relative
    error, of about 1%, is as small far out in the tail as near the centre.
    """
    count, log_tail = len(correlation), special.log_ndtr(-size)
    sizes, axes = np.linalg.eigh(correlation)
    each = -(-_POINTS // count)
    given = np.repeat(np.arange(count), each)
    draws = _normal_points(len(given), count) @ (axes * np.sqrt(sizes.clip(0))) @ axes.T
    beyond = np.tile(-special.ndtri_exp(log_tail + np.log((np.arange(each) + 0.5) / each)), count)
    draws += (beyond - draws[np.arange(len(given)), given])[:, None] * correlation[given]
    passed = (np.abs(draws) >= size).sum(axis=1).clip(1)
    return min(float(2 * count * np.exp(log_tail) * np.mean(1 / passed)), 1.0)


def _normal_points(count: int, size: int) -> Array:
    width = 32 * -(-size // 32)  # rounded up, so that tests of a like size share cached points
    return scattered(_POINTS + width, width)[:count, :size]


def _tail_of_squares(deviates: Array, correlation: Array) -> float:
    """Return the chance of a larger sum of squares, from the χ² with its first three moments (Pearson 1959)."""
    sizes = np.linalg.eigvalsh(correlation)
    mean, second, third = (np.sum(sizes**power) for power in (1, 2, 3))
    df = second**3 / third**2
    return float(special.chdtrc(df, max(df + (deviates @ deviates - mean) * np.sqrt(df / second), 0)))
