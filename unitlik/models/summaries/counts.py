"""The likelihood of a summary of counts, by rejection sampling.

It is a probability and not a density, so samples that match the summary can simply be kept. Samples from several
parameter values are pooled by reverse logistic regression (Geyer 1994).
"""

from dataclasses import dataclass

import numpy as np

from unitlik.models.summaries.arm import Arm, log_sum
from unitlik.models.summaries.conditional_samples import ConflictError, Summarise
from unitlik.models.summaries.families import SummaryFamily, blom_scores
from unitlik.models.summaries.monte_carlo import MonteCarlo
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import NEGLIGIBLE

_TAIL_LEFT_OUT = 1e-7
"""The probability beyond the largest count that is tabulated."""
_LEAST_NOISE = 1e-3
"""Keeps a summary that never varies from dividing by 0."""
_VALUES_AT_ONCE = 200_000
_MOST_ROUNDS = 100
_FEWEST_KEPT = 20


@dataclass(frozen=True, eq=False)
class PoissonMean(Arm):
    """The mean is sufficient, and the total is a Poisson count."""

    family: SummaryFamily
    n: int
    mean: float

    @property
    def guess(self) -> tuple[float, float]:  # type: ignore[override]
        return np.log(max(self.mean, 0.5 / self.n)), 0.0

    def loglik(self, m: Array, s: Array) -> Array:
        return self.family.log("pdf", self.n * self.mean, m + np.log(self.n), s)


class Matched(MonteCarlo):
    """The importance ratio over samples whose summaries are within `margins` of those reported."""

    def __init__(
        self,
        family: SummaryFamily,
        n: int,
        summarise: Summarise,
        target: Array,
        margins: Array,
        start: Array,
        draws: int,
        seed: Array,
    ) -> None:
        self.margins = margins
        self._kept: tuple[tuple[tuple[float, float], Array, float], ...] = ()
        super().__init__(family, n, summarise, target, start, draws, seed)
        self.guess = self.guess[0], max(abs(self.guess[1]), 0.1) * family.has_spread

    def _centre(self, start: Array) -> tuple[Array, Array]:
        """Return the best of a grid at which evenly spread samples come closest to the summary, and its errors."""
        scores = blom_scores(np.arange(1, self.n + 1), self.n)
        spreads = np.geomspace(0.05, 1.8, 19) if self.family.has_spread else [0.0]
        counts = self._samples(start[0], 0.3, 4000 // self.n, np.random.default_rng(self.seed))
        errors = np.array([counts.std() / np.exp(self.family.span.log_jacobian(start[0])), 0.7]) / np.sqrt(self.n)
        m, s = (each.reshape(-1, 1) for each in np.meshgrid(start[0] + np.linspace(-8, 8, 17) * errors[0], spreads))
        noise = self._summaries(start[0], 0.5).std(axis=0)
        residuals = (self.summarise(self.family.quantile(scores, m, s)) - self.target) / (
            noise + self.margins + _LEAST_NOISE
        )
        best = int(np.nanargmin((residuals**2).sum(axis=1)))
        # A cell a quarter of a standard error wide loses half a percent of the information, and is hit far more often.
        noise = self._summaries(m.item(best), s.item(best)).std(axis=0)
        self.margins = np.where(self.margins > 0, np.maximum(self.margins, noise / 8), 0)
        return np.r_[m[best], s[best]], errors * [1, self.family.has_spread]

    def _samples(self, m: float, s: float, size: int, rng: np.random.Generator) -> Array:
        for most in 16 ** np.arange(1, 6):
            below = np.cumsum(np.exp(self.family.log("pdf", np.arange(most), m, s)))
            if not below[-1] < 1 - _TAIL_LEFT_OUT:
                break
        return np.searchsorted(below, np.sort(rng.random((size, self.n)))).astype(float)

    def _summaries(self, m: float, s: float) -> Array:
        return self.summarise(self._samples(m, s, 500, np.random.default_rng(self.seed)))

    def _add(self, m: float, s: float) -> None:
        rng, size = np.random.default_rng([*self.seed, len(self._kept)]), _VALUES_AT_ONCE // self.n
        found: list[Array] = []
        while sum(map(len, found)) < self.draws and len(found) < _MOST_ROUNDS:
            samples = self._samples(m, s, size, rng)
            found.append(
                samples[(np.abs(self.summarise(samples) - self.target) <= self.margins + NEGLIGIBLE).all(axis=1)]
            )
            if sum(map(len, found)) < _FEWEST_KEPT * (len(found) / _MOST_ROUNDS - 0.25):
                raise ConflictError
        samples = np.concatenate(found)
        self._kept += (((m, s), samples[: self.draws], np.log(len(samples) / (size * len(found)))),)
        anchors, kept, log_chances = zip(*self._kept, strict=True)
        values, sizes = np.unique(np.concatenate(kept)), np.array([len(each) for each in kept])
        self._knots = np.tile(values, (len(kept), 1))
        self._loadings = np.zeros((len(kept), self.draws, len(values)))
        for tallies, each in zip(self._loadings, kept, strict=True):
            np.add.at(tallies, (np.arange(len(each))[:, None], np.searchsorted(values, each)), 1)
        densities, chances = self._log_densities(*np.array(anchors).T), np.array(log_chances)
        # The acceptance rates are noisy, so the anchors' relative likelihoods are solved for from the samples.
        for _ in range(30):
            mixture = log_sum(np.moveaxis(densities, 0, -1) + np.log(sizes) - chances)
            self._offsets = np.where(np.arange(self.draws) < sizes[:, None], -mixture, -np.inf)
            chances = log_sum((densities + self._offsets).reshape(len(kept), -1))

    def _to_load(self, at_knots: Array) -> Array:
        return at_knots

    def precision(self, m: Array, s: Array) -> tuple[Array, Array, Array]:
        loglik, effective, _ = super().precision(m, s)
        return loglik, effective, effective**-0.5  # the number kept is random too

    @property
    def size(self) -> int:
        return int(np.isfinite(self._offsets).sum())

    def misfit(self, m: float, s: float) -> float:
        summaries = self._summaries(m, s)
        residual, steps = self.target - summaries.mean(axis=0), np.where(self.margins > 0, 2 * self.margins, 1)
        return float(residual @ np.linalg.solve(np.cov(summaries.T) + np.diag(steps**2 / 12), residual))
