"""The types of what users pass to `contributions`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

import pandas as pd
from numpy.typing import ArrayLike

from unitlik.focus.base import Focus, FocusRequest
from unitlik.numerics.arrays import Array


class ScipyDistribution(Protocol):
    """A scipy.stats distribution."""

    def logpdf(self, x: Any, /) -> Any: ...


FocusLike: TypeAlias = str | Callable[..., Any] | FocusRequest | Focus
"""A name, an expression, a function of the parameters, or what `prediction`, `nmb` and the like return."""
FocusPair: TypeAlias = tuple[FocusLike, FocusLike]
By: TypeAlias = str | int | Sequence[Any] | Array | pd.Series | pd.Index | pd.DataFrame | Mapping[Any, Any]
"""A column, several columns, or a value for each row. A joint fit also takes a dict with one of these for each fit."""
Method: TypeAlias = Literal["profile", "estimated", "conditional", "modified", "integrated"]
PriorLike: TypeAlias = Mapping[Any, ScipyDistribution | None] | pd.Series | ScipyDistribution | Callable[..., Any]
"""Distributions by their parameters' names, the focus's own distribution, or a joint log-density."""
Grid: TypeAlias = ArrayLike | Sequence[ArrayLike | None]
Resolution: TypeAlias = ArrayLike | Mapping[str, Any]


class Options(TypedDict, total=False):
    """The keywords that :func:`unitlik.contributions` documents."""

    by: By | None
    method: Method | None
    prior: PriorLike | None
    grid: Grid | None
    resolution: Resolution | None
    penalty: Literal["firth"] | None
    solve_for: str | Sequence[str | None] | None
    draws: Any
    prior_draws: Any
