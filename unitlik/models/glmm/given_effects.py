"""A group's log-likelihood given its random effects. Nearly all the time of a mixed model is spent here.

A random intercept alone multiplies every row's odds or rate by one factor. For logistic and Poisson rows, that spares
the exponential and the logarithm of each row at each node.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from unitlik.models.glmm.groups import Groups, Run
from unitlik.models.regressions.count_laws import NegativeBinomialLaw
from unitlik.models.regressions.counts import Counts
from unitlik.models.regressions.density import Columns, Density
from unitlik.models.regressions.families import FixedNegativeBinomial, Poisson
from unitlik.numerics.arrays import Array
from unitlik.numerics.dual import Dual, ScalarJet
from unitlik.numerics.jet import Jet
from unitlik.numerics.links import Log, Logit
from unitlik.numerics.tolerances import HUGE


class GroupedRows:
    """The data of a regression, in groups. `loadings`, (n, d), are the effects' design, scaled to unit size."""

    def __init__(self, density: Density, data: Columns, weights: Array | None, groups: Groups, loadings: Array) -> None:
        self.density, self.data, self.weights, self.groups, self.loadings = density, data, weights, groups, loadings
        self.kind = GivenEffects
        if isinstance(density, Counts) and density.law == NegativeBinomialLaw(2.0):
            self.kind = _NegativeBinomialRows
        elif weights is None and loadings.shape[1] == 1 and np.ptp(loadings) == 0:
            if type(density) is Poisson:
                self.kind = _PoissonIntercepts
            elif isinstance(density.link, Logit) and np.isin(data["y"], (0, 1)).all():
                self.kind = _LogisticIntercepts


class GivenEffects:
    """Problem e is for the rows of `group[e]`, with row `point[e]` of each of the `predictors`.

    A predictor is (B, n), or (B, 1) if all rows share it. The effects add to the first. Methods take the effects of the
    problems `which`.
    """

    def __init__(self, rows: GroupedRows, predictors: Sequence[Array], group: Array, point: Array) -> None:
        self.rows, self.predictors, self.group, self.point = rows, predictors, group, point

    def _runs(self, which: Array, width: int) -> Iterator[tuple[Run, Array]]:
        """Yield some rows, and the point of each."""
        points = self.point[which]
        for run in self.rows.groups.runs(self.group[which], width):
            yield run, points[run.groups][run.owner]

    def _inputs(self, effects: Array, which: Array, width: int) -> Iterator[tuple[Run, Array, Columns, list[Array]]]:
        """Yield some rows, their points, their data and their predictors, (rows, K), at effects (d, P, K)."""
        for run, point in self._runs(which, max(effects.shape[2], width)):
            eta, *others = (each[point, run.rows if each.shape[1] > 1 else 0][:, None] for each in self.predictors)
            for effect, loading in zip(effects[:, run.groups], self.rows.loadings[run.rows].T, strict=True):
                eta = effect.take(run.owner, axis=0) * loading[:, None] + eta
            yield run, point, {name: column[run.rows, None] for name, column in self.rows.data.items()}, [eta, *others]

    def densities(self, effects: Array, which: Array, order: int, width: int = 1) -> Iterator[tuple[Run, Dual]]:
        """Yield the rows' weighted log-densities, (rows, K), with their derivatives in every predictor."""
        density, weights = self.rows.density, self.rows.weights
        for run, _, data, at in self._inputs(effects, which, width):
            jet = density.jet(data, at, order) if order else Dual(density.log_density(data, at), {}, {}, 0)
            yield run, jet if weights is None else jet * weights[run.rows, None]

    def _in_effects(self, effects: Array, which: Array, order: int) -> Iterator[tuple[Run, Dual]]:
        """Yield the same, where only the derivatives in the first predictor are needed."""
        return self.densities(effects, which, order)

    def values(self, effects: Array, which: Array) -> Array:
        """Return the log-likelihoods, (P, K), at effects (d, P, K)."""
        total = np.zeros(effects.shape[1:])
        for run, jet in self._in_effects(effects, which, 0):
            total[run.groups] += run.total(jet.value)
        return total

    def jet(self, effects: Array, which: Array) -> Jet:
        """Return the jets in the effects, (d, P)."""
        total = Jet.zeros(len(effects), which.shape)
        for run, jet in self._in_effects(effects[..., None], which, 2):
            loadings = self.rows.loadings[run.rows]
            total.value[run.groups] += run.total(jet.value[:, 0])
            total.gradient[:, run.groups] += run.total(jet.first[0] * loadings).T
            total.hessian[..., run.groups] += run.total((jet.second[0, 0] * loadings)[..., None] * loadings[:, None]).T
        return total


class _NegativeBinomialRows(GivenEffects):
    """The gamma functions do not depend on the effects, so each row's are worked out once."""

    def _kernel(self, y: Array, eta: Array, alpha: Array, order: int) -> ScalarJet:
        family = FixedNegativeBinomial(Log(), np.maximum(alpha, 1 / HUGE))  # type: ignore[arg-type]
        return family.kernel({"y": y, "saturated": np.zeros(1)}, eta, order)

    @cached_property
    def _constants(self) -> Array:
        data, at = self.rows.data, [np.zeros(self.predictors[1].shape), self.predictors[1]]
        return self.rows.density.log_density(data, at) - self._kernel(data["y"], at[0], at[1], 0)[0]

    def _in_effects(self, effects: Array, which: Array, order: int) -> Iterator[tuple[Run, Dual]]:
        for run, point, data, (eta, alpha) in self._inputs(effects, which, 1):
            value, first, second = self._kernel(data["y"], eta, alpha, order)
            yield run, Dual(value + self._constants[point, run.rows][:, None], {0: first}, {(0, 0): second}, order)


class _PoissonIntercepts(GivenEffects):
    """With Y events where M are expected, a shift u in the log rate adds Yu - M (exp u - 1)."""

    @cached_property
    def _sums(self) -> Array:
        """Each problem's log-likelihood, Y and M, at no shift."""
        every = np.arange(len(self.group))
        sums = np.zeros((3, len(every)))
        for run, jet in self.densities(np.zeros((1, len(every), 1)), every, 2):
            sums[:, run.groups] += run.total(np.c_[jet.value, self.rows.data["y"][run.rows], -jet.second[0, 0]]).T
        return sums

    def values(self, effects: Array, which: Array) -> Array:
        (base, events, expected), shift = self._sums[:, which, None], effects[0] * self.rows.loadings[0]
        return base + events * shift - expected * np.expm1(shift)

    def jet(self, effects: Array, which: Array) -> Jet:
        (_, events, expected), loading = self._sums[:, which], self.rows.loadings[0]
        expected, value = expected * np.exp(effects[0] * loading), self.values(effects[..., None], which)[:, 0]
        return Jet.scalar(value, loading * (events - expected), -(loading**2) * expected)


class _LogisticIntercepts(GivenEffects):
    """The likelihood is 1 / Π (1 + odds against the outcome). Where that product overflows, the general way serves."""

    @cached_property
    def _odds(self) -> tuple[Array, Array]:
        event = self.rows.data["y"].astype(int)
        return np.exp(self.predictors[0] * (1 - 2 * event)), event

    def _factors(self, effects: Array, which: Array) -> Iterator[tuple[Run, Array]]:
        (odds, event), ratio = self._odds, np.exp(effects[0] * self.rows.loadings[0])
        ratios = np.stack([ratio, 1 / ratio], axis=1)
        for run, point in self._runs(which, ratio.shape[1]):
            factors = ratios[run.groups].reshape(-1, ratio.shape[1]).take(2 * run.owner + event[run.rows], axis=0)
            factors *= odds[point, run.rows][:, None]
            factors += 1
            yield run, factors

    def values(self, effects: Array, which: Array) -> Array:
        total = np.zeros(effects.shape[1:])
        for run, factors in self._factors(effects, which):
            total[run.groups] -= np.log(np.multiply.reduceat(factors, run.firsts))
        if (failed := ~np.isfinite(total).all(axis=1)).any():
            total[failed] = super().values(effects[:, failed], which[failed])
        return total

    def jet(self, effects: Array, which: Array) -> Jet:
        total, loading = np.zeros((3, len(which))), self.rows.loadings[0]
        for run, factors in self._factors(effects[..., None], which):
            chance = 1 / factors[:, 0]
            parts = np.log(chance), (2 * self._odds[1][run.rows] - 1) * (1 - chance), chance * (chance - 1)
            total[:, run.groups] += [run.total(each) for each in parts]
        found = Jet.scalar(total[0], loading * total[1], loading**2 * total[2])
        if (failed := ~np.isfinite(found.value)).any():
            found.put(failed, super().jet(effects[:, failed], which[failed]))
        return found
