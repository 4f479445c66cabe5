"""Many small maximisations at once: one for each study at each vector of the shared parameters."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unitlik.numerics.arrays import Array


class Jet(NamedTuple):
    """Values (E, ...), with their gradients (d, E, ...) and Hessians (d, d, E, ...)."""

    value: Array
    gradient: Array
    hessian: Array

    @classmethod
    def zeros(cls, size: int, shape: tuple[int, ...]) -> "Jet":
        return cls(np.zeros(shape), np.zeros((size, *shape)), np.zeros((size, size, *shape)))

    @classmethod
    def scalar(cls, value: Array, slope: Array, bend: Array) -> "Jet":
        return cls(value, slope[None], bend[None, None])

    def at(self, which: Array | slice) -> "Jet":
        return Jet(self.value[which], self.gradient[:, which], self.hessian[:, :, which])

    def shaped(self, shape: tuple[int, ...]) -> "Jet":
        """Return a flat jet with its problems in another shape."""
        return Jet(*(part.reshape(*part.shape[:-1], *shape) for part in self))

    def put(self, which: Array | slice, other: "Jet") -> None:
        self.value[which], self.gradient[:, which], self.hessian[:, :, which] = other


def eliminate(jet: Jet, kept: int) -> Jet:
    """Return the jet in its first coordinates once the others, which are near a maximum, are maximised out."""
    value, gradient, hessian = jet
    for last in range(len(gradient) - 1, kept - 1, -1):
        inverse = np.where(hessian[last, last] < 0, 1 / hessian[last, last], 0)
        ratio = hessian[last, :last] * inverse
        value = value - gradient[last] ** 2 * inverse / 2
        gradient = gradient[:last] - ratio * gradient[last]
        hessian = hessian[:last, :last] - ratio * hessian[:last, last][:, None]
    return Jet(value, gradient, hessian)


def _uphill(gradient: Array, hessian: Array) -> Array:
    """Return Newton steps, with every pivot given the sign that it has at a maximum."""
    pivot = np.abs(hessian[0, 0]) + 1e-100
    if len(gradient) == 1:
        return gradient / pivot
    ratio = hessian[0, 1:] / pivot
    rest = _uphill(gradient[1:] + ratio * gradient[0], hessian[1:, 1:] + ratio * hessian[1:, 0][:, None])
    return np.concatenate([[gradient[0] / pivot + (ratio * rest).sum(axis=0)], rest])


def maximise(
    function: Callable[[Array, Array], Jet], start: Array, reach: Array, tolerance: float = 1e-10, steps: int = 200
) -> tuple[Array, Jet, Array]:
    """Climb from each column of `start` (d, E). Return the points, their jets, and which have converged.

    `function(points, which)` returns the jets of the problems `which`, and the last d of its coordinates
    are the ones that move. `reach` is how far a first step may go in each. A start with no finite value stays.
    """
    size, active = len(start), np.arange(start.shape[1])
    points, best = start.copy(), function(start, active)
    radius, converged = np.ones(len(active)), np.ones(len(active), bool)
    for _ in range(steps):
        gradient = best.gradient[-size:, active]
        step = _uphill(gradient, best.hessian[-size:, -size:, active])
        promise, noise = (step * gradient).sum(axis=0), 1e-13 * np.abs(best.value[active])
        going = (promise > tolerance + 1e-3 * noise) & (radius[active] > 1e-12)
        if not going.any():
            return points, best, converged
        active, step, promise, noise = active[going], step[:, going], promise[going], noise[going]
        length = np.abs(step / reach[:, active]).max(axis=0)
        taken = np.minimum(length, radius[active])
        trial = points[:, active] + step * (taken / length)
        jet = function(trial, active)
        # Close to the top the gradient is a better guide than differences in the value.
        better = jet.value > best.value[active] - np.where(promise < 1e-5, 1e-7, 0) - noise
        better &= np.isfinite(jet.hessian[-1, -1])
        radius[active] = np.where(better, np.maximum(radius[active], 2.5 * taken), taken / 4)
        points[:, active[better]] = trial[:, better]
        best.put(active[better], jet.at(better))
    converged[active] = False
    return points, best, converged
