"""A focus given as a Python function."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from unitlik.arrays import Array
from unitlik.errors import suggestion
from unitlik.focus.base import Focus, Level
from unitlik.likelihood.base import Likelihood


class FunctionFocus(Focus):
    """Calls `function(params)` with a Series, or with keywords if its arguments are named as parameters."""

    may_fold = True

    def __init__(self, function: Callable[..., Any], likelihood: Likelihood) -> None:
        self.function, self.names = function, pd.Index(likelihood.names)
        name = getattr(function, "__name__", "")
        self.label = name if name.isidentifier() else "focus"
        self.keywords = _keywords(function, likelihood.names)
        self.steps = np.linalg.norm(likelihood.basis, axis=1)
        start = likelihood.start
        if self.keywords is not None and len(self.keywords) == 1:
            # In `lambda x: x["a"]`, the argument only happens to share a parameter's name.
            try:
                self._call(start)
            except (TypeError, IndexError, AttributeError):
                self.keywords = None
        self._check(start)
        self.centre = self.position(likelihood.neutral[None])[0]
        # An aliased parameter has no step, but a focus that depends on it must be found out.
        self.steps = np.where(self.steps > 0, self.steps, np.maximum(np.abs(start), 1))
        moves = np.multiply.outer([1.0, -1.0, 30.0, -30.0], np.diag(self.steps)).reshape(-1, len(start))
        changed = self.position(start + moves) != self.position(start[None])
        self.uses = np.flatnonzero(changed.reshape(4, -1).any(axis=0))
        self.reach = 10 * np.linalg.norm(self.gradient(likelihood.neutral[None]) @ likelihood.basis)

    def _call(self, point: Array) -> Any:
        if self.keywords is None:
            return self.function(pd.Series(point, self.names, copy=True))
        return self.function(**{self.names[place]: point[place] for place in self.keywords})

    def _check(self, point: Array) -> None:
        try:
            value = self._call(point)
        except KeyError as error:
            name = error.args[0]
            raise ValueError(
                f"The focus asks for a parameter {name!r} that the fit lacks. {suggestion(name, self.names)}"
            ) from error
        if np.size(value) != 1 or np.asarray(value).dtype.kind not in "fiu":
            raise ValueError(f"A callable focus must return one number, but it returned {value!r}.")

    def position(self, theta: Array) -> Array:
        positions = np.empty(len(theta))
        for row, point in enumerate(theta):
            try:
                positions[row] = np.asarray(self._call(point)).item()
            except (ArithmeticError, ValueError):  # how the math module says inf and NaN
                positions[row] = np.nan
        return positions

    def gradient(self, theta: Array) -> Array:
        return self._differences(self.position, theta)

    def level(self, theta: Array, t: Array) -> Level:
        # Far out, the reciprocal of the focus is smooth where the focus itself may have a pole.
        distance = t - self.centre
        far = np.abs(distance) > self.reach

        def residual(points: Array) -> Array:
            position = self.position(points)
            return np.where(far, distance * (1 - distance / (position - self.centre)), position - t)

        return Level(residual(theta), self._differences(residual, theta), np.ones(len(theta)))

    def _differences(self, function: Callable[[Array], Array], theta: Array) -> Array:
        gradient = np.zeros(theta.shape)
        for place in self.uses:
            size = np.abs(theta[:, place])
            # Near 0 the step shrinks with the parameter, in case the function is singular there.
            move = np.zeros(theta.shape)
            move[:, place] = 2e-5 * np.clip(size, 1e-2 * self.steps[place], np.maximum(self.steps[place], 1e-2 * size))
            gradient[:, place] = (function(theta + move) - function(theta - move)) / (2 * move[:, place])
        return gradient

    def curvature(self, theta: Array, t: float, basis: Array, steps: Array) -> Array:
        return super().curvature(theta, t, basis, 30 * steps)


def _keywords(function: Callable[..., Any], names: list[str]) -> list[int] | None:
    """Return the parameters that a function takes as keywords, or None if it takes them all as one."""
    arguments = inspect.signature(function).parameters.values()
    if any(each.kind is each.VAR_KEYWORD for each in arguments) and not isinstance(function, np.ufunc):
        required = [each.name for each in arguments if each.default is each.empty and each.kind < each.VAR_POSITIONAL]
        return list(range(len(names))) if set(required) <= set(names) else None
    required = [each.name for each in arguments if each.default is each.empty]
    unknown = [name for name in required if name not in names]
    if unknown and len(required) > 1:
        raise ValueError(
            f"The focus takes an argument {unknown[0]!r}, which is no parameter. {suggestion(unknown[0], names)}"
        )
    return None if unknown or not required else [names.index(name) for name in required]
