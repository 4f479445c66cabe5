"""A focus given as a Python function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from unitlik.focus.base import Focus, Level
from unitlik.focus.parser import evaluate, parse
from unitlik.focus.user_function import NamedFunction
from unitlik.likelihood.base import Likelihood
from unitlik.numerics.arrays import Array, scattered
from unitlik.numerics.differences import first_difference

_DIFFERENCE = 2e-5  # in natural steps
_STEP_RANGE = 1e-2  # the step's scale is at least this share of both the natural step and the parameter


class FunctionFocus(Focus):
    """Calls `function(params)` with a Series, or with keywords if its arguments are named as parameters."""

    may_branch = is_formula = True

    def __init__(self, function: Callable[..., Any], likelihood: Likelihood) -> None:
        name = getattr(function, "__name__", "")
        self.label = name if name.isidentifier() else "focus"
        self.steps = np.linalg.norm(likelihood.basis, axis=1)
        start = likelihood.start
        probes = start + np.sin(np.outer(np.arange(5), np.arange(1, len(start) + 1))) * self.steps
        probes, self.derived = np.clip(probes, *likelihood.bounds), []
        try:
            self.function = NamedFunction(function, likelihood.names, probes)
        except (ValueError, AttributeError):
            # Derived names such as "scale" join the Series only if asked for, so that p.sum() keeps its meaning.
            self.derived = [parse(text, likelihood.names, {}) for text in likelihood.structure.derived.values()]
            self.function = NamedFunction(
                function, [*likelihood.names, *likelihood.structure.derived], self._extended(probes)
            )
        # The focus's usual range comes from quartiles, since a pole may lie next to any one point.
        around = likelihood.neutral + scattered(15, likelihood.basis.shape[1]) @ likelihood.basis.T
        lower, self.centre, upper = np.quantile(
            np.nan_to_num(self.position(np.clip(around, *likelihood.bounds))), [0.25, 0.5, 0.75]
        )
        self.radius = 7 * (upper - lower)
        # An aliased parameter has no step, but a focus that depends on it must still be detected.
        self.steps = np.where(self.steps > 0, self.steps, np.maximum(np.abs(start), 1))
        moves = np.multiply.outer([1.0, -1.0, 30.0, -30.0], np.diag(self.steps)).reshape(-1, len(start))
        changed = self.position(start + moves) != self.position(start[None])
        self.uses = np.flatnonzero(changed.reshape(4, -1).any(axis=0))

    def _extended(self, theta: Array) -> Array:
        return np.column_stack([theta, *(evaluate(node, theta) * np.ones(len(theta)) for node in self.derived)])

    def position(self, theta: Array) -> Array:
        return self.function(self._extended(theta))

    def gradient(self, theta: Array) -> Array:
        return self._differences(self.position, theta)

    def level(self, theta: Array, t: Array) -> Level:
        # Far out, the reciprocal of the focus is smooth where the focus itself may have a pole.
        distance = t - self.centre
        far = np.abs(distance) > self.radius

        def residual(points: Array) -> Array:
            position = self.position(points)
            return np.where(far, distance * (1 - distance / (position - self.centre)), position - t)

        return Level(residual(theta), self._differences(residual, theta), np.ones(len(theta)))

    def _differences(self, function: Callable[[Array], Array], theta: Array) -> Array:
        gradient = np.zeros(theta.shape)
        for place in self.uses:
            size, natural = np.abs(theta[:, place]), self.steps[place]
            # Near 0 the step shrinks with the parameter, in case the function is singular there.
            move = np.zeros(theta.shape)
            move[:, place] = _DIFFERENCE * np.clip(size, _STEP_RANGE * natural, np.maximum(natural, _STEP_RANGE * size))
            gradient[:, place] = first_difference(function(theta - move), function(theta + move), move[:, place])
        return gradient

    def curvatures(self, theta: Array, t: Array, basis: Array, steps: Array) -> Array:
        # The gradient is itself a difference, so differencing it again needs longer steps.
        return super().curvatures(theta, t, basis, 30 * steps)
