"""What was reported about one arm, and the best likelihood that there is for it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from scipy import special

from unitlik.models.summaries.arm import Arm, Moments
from unitlik.models.summaries.conditional_samples import ConflictError
from unitlik.models.summaries.counts import Matched, PoissonMean
from unitlik.models.summaries.families import NORMAL, POISSON, SHARE, SummaryFamily, blom_scores
from unitlik.models.summaries.mean_and_range import MeanAndRange
from unitlik.models.summaries.monte_carlo import MonteCarlo
from unitlik.models.summaries.order_statistics import SHARES, OrderStatistics, at_rank, rank_of
from unitlik.numerics.arrays import Array, quiet

_WHOLE = 1e-6
"""A value is a multiple of a unit if the quotient is this near to a whole number."""
MAX_SIMULATED_SIZE = 2000
MAX_SIMULATED_VALUES = 10_000_000


@dataclass(frozen=True, eq=False)
class Report:
    """`values` are named "mean", "sd", as in `SHARES`, or as in `statistics`, the user's own functions."""

    whose: str
    family: SummaryFamily
    n: int
    values: Mapping[str, float]
    statistics: Mapping[str, Callable[..., Any]]
    quartile_method: str
    rounding: float
    """The unit to which order statistics were rounded, or 0 if they are taken to be exact."""
    force_monte_carlo: bool
    draws: int
    seed: Array

    @cached_property
    def ranks(self) -> dict[str, float]:
        """The order statistics' ranks, rising. One that shares an observation with another is left out."""
        kept: dict[str, float] = {}
        for name in ("min", "max", "median", "q1", "q3"):
            if name in self.values:
                rank = rank_of(name, self.n, self.quartile_method)
                if all(np.ceil(min(rank, other)) < np.floor(max(rank, other)) for other in kept.values()):
                    kept[name] = rank
        return {name: kept[name] for name in SHARES if name in kept}

    @cached_property
    def used(self) -> list[str]:
        """The summaries that the likelihood rests on."""
        if self.family is NORMAL and {"mean", "sd"} <= self.values.keys():
            return ["mean", "sd"]  # they are sufficient
        if self.family is POISSON and "mean" in self.values:
            return ["mean"]
        names = [*self.ranks, *(name for name in self.values if name not in SHARES)]
        return names[: self.n]

    @property
    def method(self) -> str:
        used = set(self.used)
        if self.force_monte_carlo and len(used) > self.family.has_spread:
            return "Monte Carlo"
        if self.family.discrete:
            return "Poisson mean" if self.family is POISSON and used == {"mean"} else "Monte Carlo"
        if self.family is NORMAL and used in ({"mean"}, {"mean", "sd"}):
            return "normal mean"
        if used <= SHARES.keys():
            return "order statistics"
        return "mean and range" if used == {"min", "mean", "max"} else "Monte Carlo"

    @cached_property
    def _tied(self) -> bool:
        return not self.family.discrete and len({self.values[name] for name in self.ranks}) < len(self.ranks)

    @cached_property
    def unit(self) -> float:
        """The rounding that is allowed for. Ties prove that there was some, and then the digits say how much."""
        if self.rounding or not self._tied:
            return self.rounding
        values = np.array([self.values[name] for name in self.ranks])
        # The mean of two whole numbers may end in a half.
        doubled = values * [
            2 if self.ranks[name] % 1 == 0.5 else 4 if self.ranks[name] % 1 else 1 for name in self.ranks
        ]
        return last_digit(doubled)

    @cached_property
    def _cells(self) -> Array:
        """The unit to which each summary of counts is taken to be rounded. Whole order statistics are exact."""
        digit = min(last_digit(np.array([self.values[name] for name in self.used])), 0.1)
        return np.array(
            [self.rounding or digit * (self.values[k] % 1 > 0) if k in SHARES else digit for k in self.used]
        )

    def summarise(self, ordered: Array) -> Array:
        """Return the summaries in `used`, (N, k), of sorted samples."""
        return np.stack([self._function(name)(ordered) for name in self.used], axis=1)

    def _function(self, name: str) -> Callable[[Array], Any]:
        if name in self.statistics:
            return partial(_apply, self.statistics[name], name)
        if name in self.ranks:
            return partial(at_rank, rank=self.ranks[name])
        return partial(np.mean, axis=1) if name == "mean" else partial(np.std, axis=1, ddof=1)

    @quiet
    def arm(self) -> Arm:
        values, family, n = self.values, self.family, self.n
        match self.method:
            case "normal mean":
                return Moments(family, n, values["mean"], values.get("sd", np.nan))
            case "Poisson mean":
                return PoissonMean(family, n, values["mean"])
            case "order statistics":
                return OrderStatistics(
                    family, n, [*self.ranks.values()], [values[each] for each in self.ranks], self.unit
                )
            case "mean and range":
                return MeanAndRange(family, n, values["min"], values["mean"], values["max"])
        try:
            return self._monte_carlo()
        except ConflictError:
            raise ValueError(
                f"The summary of {self.whose} is in conflict with the {family.name} family: no sample of {n} with "
                f"this {', '.join(self.used)} could be found. Check the numbers, or try another family."
            ) from None
        except ValueError as error:
            raise ValueError(f"The summary of {self.whose} has no exact likelihood, and {error}.") from error

    def _monte_carlo(self) -> MonteCarlo:
        if len(self.used) <= self.family.has_spread:
            raise ValueError("one number is too little to simulate from. Add another summary of that arm")
        if self._tied:
            raise ValueError("tied values cannot be simulated. Keep only its order statistics, which allow ties")
        if self.n > MAX_SIMULATED_SIZE or self.n * self.draws > MAX_SIMULATED_VALUES:
            raise ValueError(
                f"simulation is limited to n of {MAX_SIMULATED_SIZE:,} and to n × draws of {MAX_SIMULATED_VALUES:,}. "
                "Lower draws=, or keep only summaries with an exact form"
            )
        target = np.array([self.values[name] for name in self.used])
        if self.family.discrete:
            centre = self.values.get("mean", self.values.get("median", np.abs(target).mean()))
            start = np.array([self.family.linear(self.family.span.inside(centre, 0.3)), 0.0])
            return Matched(self.family, self.n, self.summarise, target, self._cells / 2, start, self.draws, self.seed)
        return MonteCarlo(self.family, self.n, self.summarise, target, self._start(target), self.draws, self.seed)

    def _start(self, target: Array) -> Array:
        """Return an (m, s) of the right order of size, even for summaries whose meaning is unknown."""
        points = {blom_scores(rank, self.n): self.values[name] for name, rank in self.ranks.items()}
        if len(points) < 2:
            centre = self.values.get("mean", self.values.get("median", target[0]))
            spread = self.values.get("sd", np.abs(target[target != 0]).min(initial=abs(centre) or 1.0) / 2)
            if self.family.span == SHARE:
                centre = np.clip(centre, 0.01, 0.99)
                points = {
                    0.0: centre,
                    1.0: special.expit(special.logit(centre) + min(spread / centre / (1 - centre), 2)),
                }
            elif self.family.positive:
                centre = abs(centre) or spread
                points = {0.0: centre, 1.0: centre * np.exp(np.sqrt(np.log1p((spread / centre) ** 2)))}
            else:
                points = {0.0: centre, 1.0: centre + spread}
        return np.array(self.family.match(np.array([*points.values()]), np.array([*points])))

    def drawn(self, m: float, s: float, rng: np.random.Generator) -> Self:
        """Return the same report about a new sample."""
        sample = self.family.quantile(np.sort(rng.standard_normal((1, self.n))), m, s)
        values = dict(zip(self.used, self.summarise(sample)[0], strict=True))
        unit = self.unit if self.method == "order statistics" else 0.0
        if self.family.discrete:
            values = {k: np.rint(v / u) * u if u else v for (k, v), u in zip(values.items(), self._cells, strict=True)}
        if unit:
            least = 1 if self.family.positive else -np.inf
            values = {name: max(np.rint(value / unit), least) * unit for name, value in values.items()}
        return replace(self, values=values, rounding=unit, seed=rng.integers(2**32, size=1))


def last_digit(values: Array) -> float:
    units = 10.0 ** -np.arange(13)
    return float(next((u for u in units if np.allclose(values / u, np.rint(values / u), 0, _WHOLE)), units[-1]))


def _apply(function: Callable[..., Any], name: str, samples: Array) -> Array:
    """Call a user's summary on each sample, or once on them all if it takes `axis`, as scipy's bootstrap does."""
    samples = samples.copy()
    takes_axis = not inspect.isbuiltin(function) and "axis" in inspect.signature(function).parameters
    values = np.array(function(samples, axis=-1) if takes_axis else [function(each) for each in samples], float)
    if values.shape != samples.shape[:1]:
        raise ValueError(f"the function for {name!r} must return one number for a sample. Give each number a column")
    return values
