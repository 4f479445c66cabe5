"""What every method of removing nuisance parameters gives: a pooled curve, and terms that add up to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from unitlik.focus.base import Focus
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.units import Units
from unitlik.numerics.arrays import Array, Rows, blocks, quiet

Terms = Callable[[Rows], Array]


class Curve(ABC):
    """A log-likelihood for the focus alone, 0 at its peak. Arguments t are positions on the focus's axis."""

    method: str
    likelihood: Likelihood
    focus: Focus
    peak: float
    """The position of the estimate, which may be infinite."""
    peak_theta: Array
    anchor: float
    """A finite position from which to search: the peak, unless that is far out or infinite."""
    step: float
    """A length on the axis of about one standard error."""
    variance_ratio: float = 1.0
    """What the likelihood has been divided by: the fit's variance of the focus over the model's."""
    other_peaks: tuple[float, ...] = ()
    notes: tuple[str, ...] = ()
    """What a reader of this curve must know, in plain sentences."""
    confidence_refusal: str = ""
    """Why the curve, though exact, gives no confidence interval or test, if it gives none."""

    @abstractmethod
    def path(self, t: Array) -> Array:
        """Return the parameters at each position, (B, p), with NaN where the focus cannot be."""

    @abstractmethod
    def pooled(self, t: Array) -> Array:
        """Return the pooled curve, (B,), with -inf where the focus cannot be."""

    def terms(self, t: Array) -> Terms:
        """Return a function from a choice of terms to their curves, (B, n)."""
        theta = self.path(t)
        impossible, at_peak = np.isnan(theta.sum(axis=1)), t == self.peak
        theta = np.concatenate([self.peak_theta[None], np.where(impossible[:, None], self.peak_theta, theta)])

        @quiet
        def evaluate(rows: Rows) -> Array:
            values = self.likelihood.terms(theta, rows)
            values = values[1:] - values[0]
            values[np.isnan(values)] = -np.inf
            values[impossible], values[at_peak] = -np.inf, 0
            return values

        return evaluate

    def also_show(self) -> tuple[float, ...]:
        """Return positions that a picture must cover, besides the pooled curve's own range."""
        return ()

    def refusal(self, pieces: Any) -> str | None:
        """Return why these pieces from `level_set` are no interval to report, if they are none."""
        return None

    def drop_to_test(self, t: float) -> float:
        """Return how far the curve has dropped at one position, or raise if that is too uncertain to test."""
        self.search_closely(np.array([t]))
        return -self.pooled(np.array([t]))[0]

    def repair_jump(self, high: float, low: float) -> bool:
        """Try to remove a jump between two neighbouring positions, and return whether the curve has changed."""
        return False

    def search_closely(self, t: Array) -> bool:
        """Look for higher branches at a few positions that a result rests on. Return whether the curve has changed."""
        return False

    def quick_ends(self, drop: float) -> tuple[float, float] | None:
        """Return where the curve has dropped this much, if a short cut is sure to find the whole set."""
        return None


def unit_blocks(curve: Curve, units: Units, t: Array) -> Iterator[tuple[slice, Array]]:
    """Yield the units' curves, (len(t), units in the block), without ever holding all the terms' curves."""
    terms, n_terms = curve.terms(t), curve.likelihood.n_terms
    if units.codes is None:
        yield from ((rows, terms(rows)) for rows in blocks(n_terms, len(t), 2**16))
        return
    totals = np.zeros((len(t), len(units)))
    for rows in blocks(n_terms, len(t), 2**16):
        for total, values in zip(totals, terms(rows), strict=True):
            np.add.at(total, units.codes[rows], values)
    yield slice(0, len(units)), totals


def unit_curves(curve: Curve, units: Units, t: Array, chosen: Array | None = None) -> Array:
    """Return the curves, (len(t), m), of all the units or of those at the chosen positions."""
    if chosen is None:
        values = np.empty((len(t), len(units)))
        for which, block in unit_blocks(curve, units, t):
            values[:, which] = block
        return values
    terms, values = curve.terms(t), np.zeros((len(t), len(chosen)))
    if units.codes is None:
        return terms(chosen) if len(chosen) else values
    place = np.full(len(units), -1)
    place[chosen] = np.arange(len(chosen))
    members = np.flatnonzero(place[units.codes] >= 0)
    for some in blocks(len(members), len(t), 2**16):
        np.add.at(values.T, place[units.codes[members[some]]], terms(members[some]).T)
    return values
