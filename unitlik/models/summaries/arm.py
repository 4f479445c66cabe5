"""One sample's likelihood from its reported summary, and the closed form for a normal mean and sd."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from unitlik.models.regressions.density import LOG_ROOT_2PI
from unitlik.models.studies.reporting import log_chance
from unitlik.models.summaries.families import SummaryFamily
from unitlik.numerics.arrays import Array
from unitlik.numerics.jet import Jet
from unitlik.numerics.tolerances import TINY

_LOG_UNDERFLOW = -745
"""The log of the smallest positive float."""


class Arm(ABC):
    """The log-density of the numbers that were reported, as a function of the family's m and s."""

    family: SummaryFamily
    n: int
    guess: tuple[float, float]
    """A rough (m, s). It has no s, but NaN, if the report says nothing of the spread."""
    tolerance = 1e-7
    """The error that interpolating it may add."""

    @abstractmethod
    def loglik(self, m: Array, s: Array) -> Array:
        """Return the log-likelihood at each of some points, (P,)."""

    def misfit(self, m: float, s: float) -> float:
        """Return a deviance between the report and what the family expects."""
        return 0.0


@dataclass(frozen=True, eq=False)
class Moments(Arm):
    """A normal sample's mean, with its sd or else NaN. An sd of 0 has no density, and so is given no constant."""

    family: SummaryFamily
    n: int
    mean: float
    sd: float

    @property
    def guess(self) -> tuple[float, float]:  # type: ignore[override]
        return self.mean, np.log(self.sd) if self.sd else np.nan

    @property
    def row(self) -> tuple[float, float, float, float, float]:
        """The arguments of `moments_jet`."""
        constant = np.log(self.n) / 2 - LOG_ROOT_2PI
        if np.isnan(self.sd):
            return self.n, self.mean, 1, 0, constant
        half, squares = (self.n - 1) / 2, (self.n - 1) * self.sd**2
        if self.sd:
            constant += half * np.log(squares / 2) - special.gammaln(half) + np.log(2 / self.sd)
        return self.n, self.mean, self.n, squares, constant

    def loglik(self, m: Array, s: Array) -> Array:
        return moments_jet(m, s, np.array(self.row)).value

    def drawn(self, m: float, s: float, rng: np.random.Generator) -> "Moments":
        """Return those of a new sample."""
        sigma, df = np.exp(s), self.n - 1
        sd = np.nan if np.isnan(self.sd) else sigma * np.sqrt(rng.chisquare(df) / df)
        return Moments(self.family, self.n, rng.normal(m, sigma / np.sqrt(self.n)), sd)


def moments_jet(m: Array, s: Array, rows: Array) -> Jet:
    n, mean, power, squares, constant = rows
    precision = np.exp(-2 * s)
    slope = n * (mean - m) * precision
    total = squares * precision + slope * (mean - m)
    hessian = np.array([[-n * precision, -2 * slope], [-2 * slope, -2 * total]])
    return Jet(constant - power * s - total / 2, np.array([slope, total - power]), hessian)


class SelectedArm(Arm):
    """An arm's likelihood times `chance(location, spread)`, the chance that this summary was the one reported."""

    def __init__(self, arm: Arm, chance: Callable[[Array, Array], Array], whose: str) -> None:
        self.arm, self.chance, self.whose = arm, chance, whose
        self.family, self.n, self.guess, self.tolerance = arm.family, arm.n, arm.guess, arm.tolerance

    def loglik(self, m: Array, s: Array) -> Array:
        # A chance that has underflowed far from the data must stay finite, so that it can be interpolated.
        return self.arm.loglik(m, s) + np.maximum(log_chance(self.chance(m, np.exp(s)), self.whose), _LOG_UNDERFLOW)

    def misfit(self, m: float, s: float) -> float:
        return self.arm.misfit(m, s)


def log_sum(values: Array) -> Array:
    """Return log Σ exp along the last axis. This is several times as quick as scipy's, on the hot path."""
    top = np.maximum(values.max(axis=-1), -1 / TINY)
    return top + np.log(np.exp(values - top[..., None]).sum(axis=-1))
