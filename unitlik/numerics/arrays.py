"""Array types, and small helpers that all numerical code shares."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, stats

from unitlik.numerics.progress import tick

Array: TypeAlias = NDArray[Any]
Rows: TypeAlias = slice | Array
Function = TypeVar("Function", bound=Callable[..., Any])

ALL = slice(None)
_CACHE_ELEMENTS = 2**15


def blocks(length: int, width: int = 1, elements: int = _CACHE_ELEMENTS, least: int = 16) -> Iterator[slice]:
    """Cut `range(length)` into slices, so that an array of slice × `width` stays in the cache."""
    tick()
    size = max(elements // max(width, 1), least)
    return (slice(first, min(first + size, length)) for first in range(0, length, size))


def by_blocks(function: Callable[[slice], Array], shape: Any, width: int = 1, elements: int = 2**15) -> Array:
    """Fill an array from a function of `blocks` of its last axis, so that the temporary arrays stay small."""
    found = np.empty(shape)
    for rows in blocks(found.shape[-1], width, elements):
        found[..., rows] = function(rows)
    return found


def membership(codes: Array, n_groups: int) -> sparse.csc_array:
    """Return the matrix (groups, n) whose product with rows adds them up within groups. `codes` is (n,) or (n, k)."""
    starts = np.arange(len(codes) + 1) * int(np.prod(codes.shape[1:]))
    return sparse.csc_array((np.ones(codes.size), codes.ravel(), starts), (n_groups, len(codes)))


def sorted_by(*keys: Array) -> Array:
    """Return the order that sorts by the first key and then the next. Differences that are rounding error are ties."""
    return np.lexsort(np.round(keys[::-1], 8))


@lru_cache(64)
def scattered(count: int, size: int) -> Array:
    """Return standard normal points (count, size) from a Halton sequence. They are fixed, and read-only."""
    points = stats.norm.ppf(stats.qmc.Halton(size, rng=0).random(count))
    points.flags.writeable = False
    return points


def quiet(function: Function) -> Function:
    """Silence floating-point warnings in `function`: -inf and overflow are values that solvers expect."""
    return np.errstate(all="ignore")(function)
