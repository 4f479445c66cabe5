"""Standard deviations, shares of variance and correlations, whose estimates are often at the end of their range.

A general expression knows neither its range nor how to behave there. These foci do.
"""

import numpy as np

from unitlik.focus.base import Axis, Focus, Level, LinearFocus
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array
from unitlik.numerics.links import Power
from unitlik.numerics.tolerances import ROUNDING

_TRIALS = 12
_PERFECT = 1e-14  # a correlation this close to ±1 is there but for rounding


class _SquareRoot(Power):
    def __init__(self) -> None:
        super().__init__(2.0)

    def predictor(self, mean: Array) -> Array:
        return np.where(mean < 0, np.nan, mean**2)


class ShareFocus(Focus):
    """The share that some parameters have in a sum of parameters, none of them negative."""

    flat_levels = True
    limits = (0.0, 1.0)

    def __init__(self, label: str, uses: Array, part: Array, size: int) -> None:
        self.label, self.uses = label, uses
        self.part, self.whole = (np.isin(np.arange(size), each).astype(float) for each in (part, uses))

    def position(self, theta: Array) -> Array:
        return theta @ self.part / (theta @ self.whole)

    def gradient(self, theta: Array) -> Array:
        level = self.level(theta, self.position(theta))
        return level.gradient / level.rate[:, None]

    def level(self, theta: Array, t: Array) -> Level:
        gradient = self.part - t[:, None] * self.whole
        return Level((gradient * theta).sum(axis=1), gradient, theta @ self.whole)


class CorrelationFocus(Focus):
    """The correlation in a covariance matrix, whose 2 × 2 `slots` are the positions of its parameters."""

    limits = (-1.0, 1.0)

    def __init__(self, label: str, uses: Array, slots: Array) -> None:
        self.label, self.uses, self.slots = label, uses, slots

    def position(self, theta: Array) -> Array:
        position = theta[:, self.slots[0, 1]] / np.sqrt(theta[:, self.slots.diagonal()]).prod(axis=1)
        return np.where(np.abs(np.abs(position) - 1) < _PERFECT, np.sign(position), position)

    def gradient(self, theta: Array) -> Array:
        gradient, variances = np.zeros(theta.shape), theta[:, self.slots.diagonal()]
        gradient[:, self.slots[0, 1]] = 1 / np.sqrt(variances).prod(axis=1)
        gradient[:, self.slots.diagonal()] = -self.position(theta)[:, None] / (2 * variances)
        return gradient


def recognise(focus: Focus, likelihood: Likelihood) -> Focus:
    """Return the focus as one of these kinds if it is one, however it was written, and otherwise unchanged."""
    uses, size = focus.uses, len(likelihood.start)
    bounded = likelihood.bounds[0][uses] == 0
    if not focus.may_branch or not bounded.any() or len(uses) > 10:
        return focus
    # A callable cannot be read, so the focus is compared with each candidate at scattered points.
    label, points = focus.label, np.tile(likelihood.start, (_TRIALS, 1))
    typical = np.abs(likelihood.start[uses]) + np.linalg.norm(likelihood.basis[uses], axis=1)
    factors = 10 ** np.random.default_rng(0).uniform(-3, 3, (_TRIALS, len(uses)))
    points[:, uses] = typical * factors * np.where(bounded, 1, np.resize([1, -1], (_TRIALS, 1)))
    candidates: list[Focus] = []
    if len(uses) == 1 and not likelihood.parameters[uses[0]].is_scale:
        for axis in (Axis(), Axis(_SquareRoot())):
            candidates.append(LinearFocus(label, np.eye(size)[uses[0]], axis=axis))
            candidates[-1].limits = 0.0, likelihood.bounds[1][uses[0]]
    elif bounded.all():
        alone = np.tile(likelihood.start, (len(uses), 1))
        alone[:, uses] = np.eye(len(uses))
        candidates.append(ShareFocus(label, uses, uses[focus.value(alone) == 1], size))
    for slots in likelihood.covariances:
        pair = np.isin(slots.diagonal(), uses)
        if pair.sum() == 2:
            candidates.append(CorrelationFocus(label, uses, slots[np.ix_(pair, pair)]))
    if not candidates:
        return focus
    values = focus.value(points)
    return next((each for each in candidates if np.allclose(each.value(points), values, rtol=ROUNDING, atol=0)), focus)
