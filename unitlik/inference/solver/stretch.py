"""Climbing in other coordinates than the parameters' own.

A dispersion can run to infinity along a ridge that is straight in its logarithm, and so bent in the
parameter itself that Newton steps crawl. A likelihood names such parameters in `stretches`.
"""

import numpy as np

from unitlik.focus.base import Focus, Level
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.base import Derivatives, Likelihood
from unitlik.numerics.arrays import ALL, Array, Rows

# Frames only guide searches, and would lose their short columns to a greater stretch than this.
_MOST = 1e4


class Stretched(Likelihood):
    """A likelihood in its search coordinates. It has the same bounds, basis and walls."""

    def __init__(self, whole: Likelihood) -> None:
        self.whole, self.places = whole, list(whole.hints.transforms)
        self.parameters, self.n_terms, self.concave = whole.parameters, whole.n_terms, whole.concave
        self.basis, self.bounds, self.inequalities = whole.basis, whole.bounds, whole.inequalities

    @property
    def neutral(self) -> Array:
        return self.inward(self.whole.neutral)

    def coordinates(self, move: Array) -> Array:
        return self.whole.coordinates(move)

    def inward(self, theta: Array) -> Array:
        point = theta.copy()
        for place, link in self.whole.hints.transforms.items():
            point[..., place] = link.predictor(np.maximum(theta[..., place], self.bounds[0][place]))
        return point

    def outward(self, point: Array) -> Array:
        """Return the parameters, stacked with their first and second derivatives in the search coordinates."""
        jet = np.array([point, np.ones(point.shape), np.zeros(point.shape)])
        for place, link in self.whole.hints.transforms.items():
            jet[..., place] = link.mean(point[..., place])
        return jet

    def carried(self, frame: Array, point: Array, power: int) -> Array:
        """Return a frame in the parameters' coordinates (power 1) or from them (-1), with orthogonal columns."""
        rates = np.fmin(self.outward(point)[1, self.places], _MOST).clip(1 / _MOST) ** power
        per_column = np.where(self.basis[self.places] != 0, rates[:, None], 1).prod(axis=0)
        directions, lengths, _ = np.linalg.svd(frame * per_column[:, None], full_matrices=False)
        return directions * lengths.clip(1e-10, 1e10)

    def terms(self, theta: Array, rows: Rows = ALL) -> Array:
        return self.whole.terms(self.outward(theta)[0], rows)

    def loglik(self, theta: Array) -> Array:
        return self.whole.loglik(self.outward(theta)[0])

    def derivatives(self, theta: Array, basis: Array, order: int) -> Derivatives:
        each = [self._at(point, basis) for point in theta]
        return Derivatives(*map(np.array, zip(*each, strict=True)))

    def _at(self, point: Array, basis: Array) -> Derivatives:
        theta, rate, bend = self.outward(point)
        size, steps = basis.shape[1], norms(self.basis) * rate
        # The extra columns give the slope in each stretched parameter, which its bend turns into curvature.
        both = np.c_[basis * rate[:, None], np.diag(steps)[:, self.places]]
        value, gradient, hessian = (each[0] for each in self.whole.derivatives(theta[None], both, 2))
        moves, extra = basis[self.places], gradient[size:] * (bend / steps)[self.places]
        return Derivatives(value, gradient[:size], hessian[:size, :size] + (moves.T * extra) @ moves)


class StretchedFocus(Focus):
    def __init__(self, whole: Focus, likelihood: Stretched) -> None:
        self.whole, self.outward = whole, likelihood.outward
        self.label, self.uses, self.axis = whole.label, whole.uses, whole.axis
        self.flat_levels = whole.flat_levels and (len(self.uses) == 1 or set(likelihood.places).isdisjoint(self.uses))
        self.link = likelihood.whole.hints.transforms.get(self.uses[0]) if self.flat_levels else None

    def position(self, theta: Array) -> Array:
        return self.whole.position(self.outward(theta)[0])

    def gradient(self, theta: Array) -> Array:
        theta, rate, _ = self.outward(theta)
        return self.whole.gradient(theta) * rate

    def level(self, theta: Array, t: Array) -> Level:
        natural, rate, _ = self.outward(theta)
        residual, gradient, pace = self.whole.level(natural, t)
        if self.link is None:
            return Level(residual, gradient * rate, pace)
        # The level is one value of a stretched parameter, and is restated to be linear in its coordinate.
        place = self.uses[0]
        target = self.link.predictor(natural[:, place] - residual / gradient[:, place])
        pace = pace / (gradient[:, place] * self.link.mean(target)[1])
        return Level(theta[:, place] - target, (gradient != 0) * 1.0, pace)

    def curvature(self, theta: Array, t: float, basis: Array, steps: Array) -> Array:
        theta, rate, bend = self.outward(theta)
        extra = self.whole.level(theta[None], np.array([t])).gradient[0] * bend
        return self.whole.curvature(theta, t, basis * rate[:, None], steps * rate) + (basis.T * extra) @ basis
