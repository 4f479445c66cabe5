"""The exact likelihood of any of the minimum, the quartiles, the median and the maximum.

Order statistics have the joint density n! Π f(xⱼ) Π (F(xⱼ₊₁) - F(xⱼ))^kⱼ / kⱼ!, with kⱼ observations between neighbours
(David and Nagaraja 2003).

A reported value that averages two observations, or that was rounded, leaves latent values to integrate
over. Only neighbouring values constrain each other, so the integral is a chain of small matrix products.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from unitlik.models.summaries.arm import Arm, log_sum
from unitlik.models.summaries.families import SummaryFamily, blom_scores
from unitlik.numerics.arrays import Array, blocks
from unitlik.numerics.quadrature_rules import gauss_legendre
from unitlik.numerics.tolerances import TINY

_LOG_FLOOR = -340  # of a factor: a product of two is still clear of the slow subnormal numbers
SHARES = {"min": 0.0, "q1": 0.25, "median": 0.5, "q3": 0.75, "max": 1.0}
# In the order of Hyndman and Fan's (1996) types 1 to 9, which R uses.
QUARTILE_METHODS = (
    "inverted_cdf",
    "averaged_inverted_cdf",
    "closest_observation",
    "interpolated_inverted_cdf",
    "hazen",
    "weibull",
    "linear",
    "median_unbiased",
    "normal_unbiased",
    "tukey",
)


def rank_of(name: str, n: int, quartile_method: str) -> float:
    """Return a summary's rank in the sample. A rank of 3.25 is a quarter of the way from the 3rd to the 4th."""
    if name not in ("q1", "q3"):
        return 1 + (n - 1) * SHARES[name]
    if quartile_method == "tukey":
        depth = ((n + 1) // 2 + 1) / 2
        return depth if name == "q1" else n + 1 - depth
    return round(float(np.quantile(np.arange(1, n + 1), SHARES[name], method=quartile_method)), 9)  # type: ignore[call-overload]


def at_rank(ordered: Array, rank: float) -> Array:
    """Return the value at a rank of samples that are sorted along their last axis."""
    below, share = int(rank) - 1, rank % 1
    return ordered[..., below] + share * (ordered[..., below + (share > 0)] - ordered[..., below])


class _Latent(NamedTuple):
    """The one or two observations behind a reported value: their ranks, and their values at quadrature nodes."""

    first: float
    last: float
    low: Array
    high: Array
    log_weights: Array


class OrderStatistics(Arm):
    """Values at rising ranks, each rounded to a multiple of `rounding` unless that is 0."""

    def __init__(self, family: SummaryFamily, n: int, ranks: Sequence[float], values: Sequence[float], rounding: float):
        self.family, self.n, self.rounding = family, n, rounding
        self.ranks, self.values = np.array(ranks), np.array(values)
        self.guess = family.match(self.values, blom_scores(self.ranks, n))
        if len(set(values)) < len(values):
            self.tolerance = 1e-5  # the quadrature over a shared rounding interval is no more accurate

    def _cell(self, place: int) -> tuple[Array, Array]:
        """Return nodes and weights for a value before it was rounded."""
        if not self.rounding:
            return self.values[[place]], np.ones(1)
        # In a large sample an order statistic is pinned down more closely than the rounding.
        sharpness = np.sqrt(self.n) * self.rounding / max(np.ptp(self.values) / 2, self.rounding)
        tied = (np.abs(self.values - self.values[place]) < self.rounding).sum() > 1
        # Tied values share a cell, where the integrand has a corner that is sharper the closer their ranks are.
        for_corner = tied * max(16, 80 / (1 + np.diff(self.ranks).min(initial=np.inf)))
        nodes, weights = gauss_legendre(int(min(6 + for_corner + 5 * sharpness, 64)))
        return self.values[place] + self.rounding * (nodes - 0.5), weights

    def _latent(self, place: int, s: Array) -> _Latent:
        rank, (value, weights) = self.ranks[place], self._cell(place)
        share = rank % 1
        # Once rounded, a quartile between two observations counts as one observation of fractional rank.
        # So does the median of a large sample, at a cost of about 3 / n in the log-likelihood.
        if not share or (self.rounding and (rank != (self.n + 1) / 2 or self.n >= 1000)):
            return _Latent(rank, rank, value, value, np.log(weights))
        margin = self.rounding / 2
        floor = self.values[place - 1] - margin if place else self.family.span.lower
        ceiling = self.values[place + 1] + margin if place + 1 < len(self.values) else self.family.span.upper
        widest = np.minimum((value - floor) / share, (ceiling - value) / (1 - share))[:, None]
        if np.isinf(widest).all():
            widest = np.exp(s)[:, None, None] * np.full(widest.shape, 24 * self.family.unit(0.0))
        # The gap between two neighbours shrinks like 1 / n, so the nodes crowd towards 0. With few
        # observations between two latent pairs the integrand has a corner, and needs more of them.
        crowded = self.n < 24 and (self.ranks % 1 > 0).sum() > 1
        nodes, gap_weights = gauss_legendre(12 if self.rounding else 64 if crowded else 24)
        rate = np.log1p(self.n / 2)
        gap = widest * np.expm1(rate * nodes) / np.expm1(rate)
        log_weights = np.log(weights[:, None] * gap_weights * widest * rate / np.expm1(rate)) + rate * nodes
        parts = value[:, None] - share * gap, value[:, None] + (1 - share) * gap, log_weights
        return _Latent(rank - share, rank - share + 1, *(each.reshape(*gap.shape[:-2], -1) for each in parts))

    def loglik(self, m: Array, s: Array) -> Array:
        log, latent = self.family.log, [self._latent(place, s) for place in range(len(self.ranks))]
        m, s = m[:, None], s[:, None]
        between = np.array([each.first for each in latent] + [self.n + 1]) - [0, *(each.last for each in latent)] - 1
        chain, before = np.zeros(1), np.zeros(0)
        for each, count in zip(latent, between, strict=False):
            tails = self.family.log_tails(each.low, m, s)
            if each is not latent[0]:
                chain = _forward_step(chain, before, tails, count)
            elif count:
                chain = count * tails[0]
            chain = chain + each.log_weights + log("pdf", each.low, m, s)
            if each.last > each.first:
                chain += log("pdf", each.high, m, s)
                tails = self.family.log_tails(each.high, m, s)
            before = tails
        total = log_sum(chain + between[-1] * before[1] if between[-1] else chain)
        return total + special.gammaln(self.n + 1) - special.gammaln(between + 1).sum()

    def misfit(self, m: float, s: float) -> float:
        return spacing_deviance(self.family, self.n, self.ranks, self.values, self.rounding, m, s)


def _forward_step(chain: Array, before: Array, after: Array, count: float) -> Array:
    """Carry the sums, (P, K), across `count` observations between two sets of nodes, given their log tails."""
    # Differences are taken in the nearer tail, scaled so that they cannot underflow.
    upper = (before[0].mean(axis=1) > before[1].mean(axis=1))[:, None]
    start, end = np.where(upper, before[1], before[0]), np.where(upper, after[1], after[0])
    top = np.maximum(start.max(axis=1), end.max(axis=1))[:, None]
    start, end = (np.where(upper, -1, 1) * np.exp(each - top) for each in (start, end))
    carried = np.empty(end.shape)
    for some in blocks(len(chain), start.shape[1] * end.shape[1]):
        gaps = end[some, :, None] - start[some, None, :]
        if count == 1 and start.shape[1] > 1:
            # Tied values share their nodes, so the corner is on one. This is its Euler-Maclaurin correction.
            gaps = np.where(gaps == 0, np.abs(np.gradient(start[some], axis=1))[:, None] / 12, gaps)
        if not count:  # with nothing between them, two observations need only be in order
            carried[some] = log_sum(np.log(np.heaviside(gaps, 0.5)) + chain[some, None, :])
            continue
        if count % 1 == 0 and (sums := _power_sums(gaps, int(count), chain[some])) is not None:
            carried[some] = sums
            continue
        # In place, and clear of 0, where log and exp are several times slower. Rounded data spend their time here.
        powers = np.log(np.maximum(gaps, TINY, out=gaps), out=gaps)
        powers *= count
        powers += chain[some, None, :]
        highest = np.maximum(powers.max(axis=2), -1 / TINY)
        powers -= highest[..., None]
        carried[some] = highest + np.log(np.exp(np.maximum(powers, -60, out=powers), out=powers).sum(axis=2))
    return carried + count * top


def _power_sums(gaps: Array, count: int, chain: Array) -> Array | None:
    """Return log Σₖ exp(chainₖ) gapsⱼₖ^count by repeated squaring, which needs no logarithms. None if it underflows."""
    widest, highest = gaps.max(axis=(1, 2), keepdims=True), chain.max(axis=-1, keepdims=True)
    shares = np.maximum(gaps / widest, np.exp(_LOG_FLOOR / count))
    powers = shares.copy()
    for bit in f"{count:b}"[1:]:
        powers *= powers
        if bit == "1":
            powers *= shares
    sums = np.log(powers @ np.exp(np.maximum(chain - highest, _LOG_FLOOR))[..., None])[..., 0]
    return sums + highest + count * np.log(widest[:, 0]) if (sums.max(axis=1) > _LOG_FLOOR / 2).all() else None


def spacing_deviance(
    family: SummaryFamily, n: int, ranks: Array, values: Array, rounding: float, m: float, s: float
) -> float:
    """Compare the chances between neighbouring values with the gaps between their ranks, which is about χ²."""
    counts = np.diff(np.r_[0, ranks, n + 1])
    below, above = (np.exp(family.log("cdf", values + side * rounding / 2, m, s)) for side in (-1, 1))
    narrowest, widest = np.r_[below, 1] - np.r_[0, above], np.r_[above, 1] - np.r_[0, below]
    expected = np.clip(counts, (n + 1) * narrowest, np.maximum((n + 1) * widest, TINY))
    bartlett = 1 + (1 / counts).sum() / (6 * len(ranks))
    return float(2 * special.kl_div(counts, expected).sum() / bartlett)
