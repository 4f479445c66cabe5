"""The progress bar of any loop that can be slow."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_SECONDS_BEFORE_BAR = 2


def with_bar(values: Iterable[Any] | None, name: str, total: int | None = None, shown: bool = True) -> Any:
    """Return a tqdm bar that appears only after two seconds, and leaves no trace. With no values, `update` it."""
    return tqdm(values, name, total, leave=False, delay=_SECONDS_BEFORE_BAR, disable=not shown)
