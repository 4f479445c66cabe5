"""Coordinates in which a likelihood's curved ridges are straight. Bounds and basis stay as they are.

A dispersion can run to infinity along a ridge that is straight in its logarithm, but so curved in the parameter
itself that Newton's method hardly moves. So can an intercept that is centred on a mean with a log link.
With late entry, a survival model's coefficients run to infinity together with its scale.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unitlik.focus.base import Focus, Level
from unitlik.focus.reparametrised import ReparametrisedFocus, reparametrised
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.base import Likelihood, coordinates
from unitlik.likelihood.capabilities import Centring, HasCentring, has
from unitlik.likelihood.wrappers import Expansion, Reparametrised, Transform
from unitlik.numerics.arrays import Array
from unitlik.numerics.dual import ScalarJet, compose

# A frame only guides a search, and rescaling it by more than this would lose its short columns to rounding.
_MAX_RESCALING = 1e4
_FRAME_LENGTHS = 1e-10, 1e10


class SearchScale(Transform):
    """It replaces the parameters of `whole` at `places`."""

    whole: Likelihood
    places: Array
    judges_flatness = False
    """Whether a parameter can be at infinity only if it is so in these coordinates."""

    def likelihood(self) -> Reparametrised:
        return Reparametrised(self.whole, self, hints=replace(self.whole.hints, transforms={}), covariances=())

    def focus(self, focus: Focus, likelihood: Reparametrised) -> Focus:
        return reparametrised(focus, likelihood, self.places)

    def rescale(self, frame: Array, point: Array, power: int) -> Array:
        """Return a frame in the natural coordinates (power 1) or from them (-1), with orthogonal columns."""
        directions, lengths, _ = np.linalg.svd(self._carried(frame, point, power), full_matrices=False)
        return directions * lengths.clip(*_FRAME_LENGTHS)

    def _carried(self, frame: Array, point: Array, power: int) -> Array:
        raise NotImplementedError


def search_scale(likelihood: Likelihood, *held: Focus | None) -> SearchScale | None:
    if likelihood.covariances:  # they are searched in their Cholesky factors, which a scale would hide
        return None
    if likelihood.hints.transforms:
        return ScaledCoefficients(likelihood, held) if likelihood.hints.scale_power else LinkScale(likelihood)
    centring = likelihood.centring() if has(likelihood, HasCentring) else None
    return None if centring is None else FixedCentre(likelihood, centring)


class LinkScale(SearchScale):
    """Each parameter in `hints.transforms` is replaced by its link's predictor."""

    def __init__(self, whole: Likelihood) -> None:
        self.whole, self.links = whole, whole.hints.transforms
        self.places = np.array(list(self.links))

    def focus(self, focus: Focus, likelihood: Reparametrised) -> Focus:
        if focus.flat_levels and len(focus.uses) == 1 and focus.uses[0] in self.links:
            return _LinkedParameter(focus, likelihood, self)
        return super().focus(focus, likelihood)

    def with_derivatives(self, point: Array) -> Array:
        """Return the natural parameters, stacked with their first and second derivatives."""
        stacked = np.array([point, np.ones(point.shape), np.zeros(point.shape)])
        for place, link in self.links.items():
            stacked[..., place] = link.mean(point[..., place])
        return stacked

    def natural(self, point: Array) -> Array:
        return self.with_derivatives(point)[0]

    def inverse(self, theta: Array) -> Array:
        point = theta.copy()
        for place, link in self.links.items():
            point[..., place] = link.predictor(np.maximum(theta[..., place], self.whole.bounds[0][place]))
        return point

    def step_factors(self, point: Array) -> Array:
        return self.with_derivatives(point)[1]

    def pull_back(self, point: Array, gradient: Array) -> Array:
        return gradient * self.step_factors(point)

    def expand(self, point: Array, basis: Array, order: int) -> Expansion:
        theta, first, second = self.with_derivatives(point)
        # The points share the directions of the slowest, so that the rest of each one's rate is added, not cancelled.
        least, moves = np.fmin.reduce(first), basis[self.places]
        steps = norms(self.whole.basis) * least
        directions = np.concatenate([basis * least[:, None], np.diag(steps)[:, self.places]], axis=1)
        slopes = ((first - least) / steps)[:, self.places, None] * moves if len(point) > 1 else None
        curvatures = (second / steps)[:, self.places, None, None] * moves[:, :, None] * moves[:, None, :]
        return Expansion(theta, directions, slopes, curvatures)

    def _carried(self, frame: Array, point: Array, power: int) -> Array:
        rates = np.fmin(self.step_factors(point)[self.places], _MAX_RESCALING).clip(1 / _MAX_RESCALING) ** power
        return frame * np.where(self.whole.basis[self.places] != 0, rates[:, None], 1).prod(axis=0)[:, None]


class ScaledCoefficients(SearchScale):
    """A scale σ is replaced as in `LinkScale`, and the others' distances from neutral are divided by a power of it.

    The divisor is (1 + σ² / σ₀²) ^ (power / 2), where σ₀ is neutral, so it leaves a small scale's coefficients alone.
    """

    judges_flatness = True

    def __init__(self, whole: Likelihood, held: Sequence[Focus | None]) -> None:
        self.whole, self.scale, self.steps = whole, LinkScale(whole), norms(whole.basis)
        ((self.place, self.link),) = whole.hints.transforms.items()
        self.is_scale = np.arange(len(self.steps)) == self.place
        # A coefficient that is held cannot run away, and dividing it would only bend its levels.
        self.powers = np.where(self.is_scale, 0, whole.hints.scale_power)
        self.powers[[each.uses[0] for each in held if each and each.flat_levels and len(each.uses) == 1]] = 0
        self.places = np.flatnonzero(self.is_scale | (self.powers > 0))

    def focus(self, focus: Focus, likelihood: Reparametrised) -> Focus:
        is_of_scale = focus.uses.tolist() == [self.place]
        return self.scale.focus(focus, likelihood) if is_of_scale else super().focus(focus, likelihood)

    def _jets(self, point: Array) -> tuple[ScalarJet, ScalarJet]:
        """Return the scale and the divisor, with their derivatives in the scale's coordinate."""
        scale = self.link.mean(point[..., self.place, None])
        power, total = self.powers, self.whole.neutral[self.place] ** 2 + scale[0] ** 2
        divisor = (total / self.whole.neutral[self.place] ** 2) ** (power / 2)
        rate = power * divisor / total
        return scale, compose((divisor, rate * scale[0], rate * (1 + (power - 2) * scale[0] ** 2 / total)), scale)

    def natural(self, point: Array) -> Array:
        scale, divisor = self._jets(point)
        return np.where(self.is_scale, scale[0], self.whole.neutral + divisor[0] * (point - self.whole.neutral))

    def inverse(self, theta: Array) -> Array:
        point, neutral = self.scale.inverse(theta), self.whole.neutral
        return np.where(self.is_scale, point, neutral + (theta - neutral) / self._jets(point)[1][0])

    def step_factors(self, point: Array) -> Array:
        scale, divisor = self._jets(point)
        return np.asarray(np.where(self.is_scale, scale[1], divisor[0]))

    def _rates(self, point: Array, order: int) -> tuple[Array, Array]:
        """Return each natural parameter's derivatives: once in its own coordinate, and only in the scale's."""
        scale, divisor = self._jets(point)
        in_scale = np.where(self.is_scale, scale[order], divisor[order] * (point - self.whole.neutral))
        return ~self.is_scale * divisor[order - 1], in_scale

    def pull_back(self, point: Array, gradient: Array) -> Array:
        own, in_scale = self._rates(point, 1)
        return gradient * own + self.is_scale * (gradient * in_scale).sum(axis=1, keepdims=True)

    def expand(self, point: Array, basis: Array, order: int) -> Expansion:
        move, steps, curvatures = basis[self.place], self.steps[:, None], None
        if order > 1:
            own, in_scale = self._rates(point, 2)
            half = ((own[..., None] * basis + in_scale[..., None] * move / 2) / steps)[..., None] * move
            curvatures = half + half.swapaxes(2, 3)
        own, in_scale = self._rates(point, 1)
        slopes = ((own[..., None] - 1) * basis + in_scale[..., None] * move) / steps
        return Expansion(self.natural(point), np.c_[basis, np.diag(self.steps)], slopes, curvatures)

    def _carried(self, frame: Array, point: Array, power: int) -> Array:
        own, in_scale = self._rates(point, 1)
        jacobian = np.diag(own) + np.outer(in_scale, self.is_scale)
        jacobian *= np.fmin(_MAX_RESCALING / np.diag(jacobian), 1)[:, None]
        return coordinates(self.whole, (np.linalg.matrix_power(jacobian, power) @ self.whole.basis @ frame).T).T


class FixedCentre(SearchScale):
    """Each intercept is replaced by the one that holds at its mean's starting value, wherever that mean has gone."""

    judges_flatness = True

    def __init__(self, whole: Likelihood, centring: Centring) -> None:
        self.whole, (self.places, self.slopes, self.means, self.link) = whole, centring
        self.centres = self.link.mean(whole.start[self.means])[0]
        self.steps = np.diag(norms(whole.basis))[:, self.places]

    def _shifted(self, point: Array, sign: int) -> Array:
        shifted, excess = point.copy(), self.link.mean(point[..., self.means])[0] - self.centres
        shifted[..., self.places] += sign * point[..., self.slopes] * excess
        return shifted

    def natural(self, point: Array) -> Array:
        return self._shifted(point, 1)

    def inverse(self, theta: Array) -> Array:
        return self._shifted(theta, -1)

    def _rates(self, point: Array, basis: Array) -> Array:
        """Return the slopes of the shifts along some directions, (B, m, q)."""
        mean, first, _ = self.link.mean(point[:, self.means, None])
        on_mean = point[:, self.slopes, None] * first
        return (mean - self.centres[:, None]) * basis[self.slopes] + on_mean * basis[self.means]

    def pull_back(self, point: Array, gradient: Array) -> Array:
        return gradient + (gradient[:, None, self.places] @ self._rates(point, np.eye(point.shape[1])))[:, 0]

    def expand(self, point: Array, basis: Array, order: int) -> Expansion:
        lengths, curvatures = self.steps.sum(axis=0)[:, None], None
        if order > 1:
            _, first, second = self.link.mean(point[:, self.means, None])
            half = (first * basis[self.slopes] + point[:, self.slopes, None] * second / 2 * basis[self.means]) / lengths
            curvatures = half[..., None] * basis[self.means, None]
            curvatures = curvatures + curvatures.swapaxes(2, 3)
        directions = np.concatenate([basis, self.steps], axis=1)
        return Expansion(self.natural(point), directions, self._rates(point, basis) / lengths, curvatures)

    def _carried(self, frame: Array, point: Array, power: int) -> Array:
        moves = coordinates(self.whole, np.eye(len(point))[self.places]).T
        return frame + power * moves @ self._rates(point[None], self.whole.basis @ frame)[0]


class _LinkedParameter(ReparametrisedFocus):
    """A function of one transformed parameter. Its level sets are restated to be linear in the new coordinate."""

    def __init__(self, whole: Focus, likelihood: Reparametrised, scale: LinkScale) -> None:
        super().__init__(whole, likelihood, whole.uses)
        self.flat_levels, self.link = True, scale.links[whole.uses[0]]

    def level(self, theta: Array, t: Array) -> Level:
        natural, place = self.transform.natural(theta), self.uses[0]
        residual, gradient, rate = self.whole.level(natural, t)
        target = self.link.predictor(natural[:, place] - residual / gradient[:, place])
        rate = rate / (gradient[:, place] * self.link.mean(target)[1])
        return Level(theta[:, place] - target, (gradient != 0) * 1.0, rate)
