"""Array types, and the two habits that all numerical code here shares."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Rows: TypeAlias = slice | Array
Function = TypeVar("Function", bound=Callable[..., Any])

ALL = slice(None)
_CACHE_ELEMENTS = 2**15


def blocks(length: int, width: int = 1, elements: int = _CACHE_ELEMENTS) -> Iterator[slice]:
    """Cut `range(length)` into slices, so that an array of slice × `width` stays in the cache."""
    size = max(elements // max(width, 1), 16)
    return (slice(first, min(first + size, length)) for first in range(0, length, size))


def quiet(function: Function) -> Function:
    """Silence floating-point warnings in `function`: -inf and overflow are values that solvers expect."""
    return np.errstate(all="ignore")(function)
