"""Calling a user's function of the named parameters for many parameter vectors."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from unitlik.errors import suggestion
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.tolerances import ROUNDING


class NamedFunction:
    """Maps parameters (B, p) to numbers (B,) through `function(params)`, or `function(a=..., b=...)`.

    The function is given whole columns if at the `probes` that gives the same as one call for each.
    `role` names it in messages, such as "focus".
    """

    @quiet
    def __init__(self, function: Callable[..., Any], names: list[str], probes: Array, role: str = "focus") -> None:
        self.function, self.names, self.role = function, pd.Index(names), role
        self.keywords = _keywords(function, names, role)
        if self.keywords is not None and len(self.keywords) == 1:
            # In `lambda x: x["a"]`, the argument only happens to share a parameter's name.
            try:
                self._call(probes[0])
            except (TypeError, IndexError, AttributeError):
                self.keywords = None
        self._check(probes[0])
        # With as many probes as parameters, a sum over the wrong axis would have the right shape.
        probes = probes[: len(probes) - (len(probes) == len(names))]
        together = self._together(probes)
        self.takes_columns = together is not None and np.allclose(together, self._each(probes), ROUNDING, 0, True)

    def __call__(self, theta: Array) -> Array:
        together = self._together(theta) if self.takes_columns and len(theta) > 4 else None
        return self._each(theta) if together is None else together

    def _call(self, theta: Array) -> Any:
        if self.keywords is not None:
            return self.function(**{self.names[place]: theta.T[place].copy() for place in self.keywords})
        if theta.ndim == 1:
            return self.function(pd.Series(theta, self.names, copy=True))
        return self.function(pd.DataFrame(theta, columns=self.names, copy=True))

    def _together(self, theta: Array) -> Array | None:
        with suppress(Exception):  # code written for single numbers can fail on columns in any way
            values = np.array(self._call(theta), float)
            return values if values.shape == (len(theta),) else None
        return None

    def _each(self, theta: Array) -> Array:
        values = np.empty(len(theta))
        for row, point in enumerate(theta):
            try:
                values[row] = np.asarray(self._call(point)).item()
            except (ArithmeticError, ValueError):  # how the math module says inf and NaN
                values[row] = np.nan
        return values

    def _check(self, point: Array) -> None:
        try:
            value = self._call(point)
        except KeyError as error:
            name = error.args[0]
            raise ValueError(
                f"The {self.role} asks for a parameter {name!r} that the fit lacks. {suggestion(name, self.names)}"
            ) from error
        if np.size(value) != 1 or np.asarray(value).dtype.kind not in "fiu":
            raise ValueError(f"A callable {self.role} must return one number, but it returned {value!r}.")


def _keywords(function: Callable[..., Any], names: list[str], role: str) -> list[int] | None:
    """Return the parameters that a function takes as keywords, or None if it takes them all as one."""
    arguments = inspect.signature(function).parameters.values()
    if any(each.kind is each.VAR_KEYWORD for each in arguments) and not isinstance(function, np.ufunc):
        required = [each.name for each in arguments if each.default is each.empty and each.kind < each.VAR_POSITIONAL]
        return list(range(len(names))) if set(required) <= set(names) else None
    required = [each.name for each in arguments if each.default is each.empty]
    unknown = [name for name in required if name not in names]
    if unknown and len(required) > 1:
        raise ValueError(
            f"The {role} takes an argument {unknown[0]!r}, which is no parameter. {suggestion(unknown[0], names)}"
        )
    return None if unknown or not required else [names.index(name) for name in required]
