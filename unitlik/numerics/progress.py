"""One progress bar for each call that a user makes. It appears only after two seconds, and leaves no trace.

A public call is marked `shows_progress`. Its outermost `counting` loop gives the bar a length. Otherwise the bar shows
the time that has passed, and the solvers and the passes over the rows `tick` to keep it moving.
"""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from time import monotonic
from typing import Any, ParamSpec, TypeVar

from tqdm import tqdm

_SECONDS_BEFORE_BAR = 2
_SECONDS_BETWEEN_DRAWINGS = 1

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass
class _Progress:
    name: str
    due: float
    """When to draw next."""
    total: int | None = None
    done: int = 0
    bar: Any = None

    def draw(self) -> None:
        if self.bar is None:
            layout = None if self.total else "{desc}: working, {elapsed}"
            self.bar = tqdm(None, self.name, self.total, leave=False, initial=self.done, bar_format=layout)
        self.bar.n, self.due = self.done, monotonic() + _SECONDS_BETWEEN_DRAWINGS
        self.bar.refresh()

    def restart(self, name: str, total: int | None) -> None:
        if self.bar is not None:
            self.bar.close()
        self.name, self.total, self.done, self.bar = name, total, 0, None


_CURRENT: ContextVar[_Progress | None] = ContextVar("progress", default=None)


def shows_progress(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Give a public call its bar, unless it is inside another or is passed `progress=False`.

    A result that works on after such a call keeps the choice, as `_shows_progress`.
    """

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if _CURRENT.get() is not None:
            return function(*args, **kwargs)
        is_shown = kwargs.get("progress", getattr(next(iter(args), None), "_shows_progress", True))
        delay = _SECONDS_BEFORE_BAR if is_shown else float("inf")
        token = _CURRENT.set(progress := _Progress("unitlik", monotonic() + delay))
        try:
            return function(*args, **kwargs)
        finally:
            progress.restart("", None)
            _CURRENT.reset(token)

    return call


def tick() -> None:
    if (progress := _CURRENT.get()) is not None and monotonic() >= progress.due:
        progress.draw()


def counting(values: Iterable[Result], name: str, total: int | None = None) -> Iterator[Result]:
    """Yield values, and count them on the bar unless an outer loop is being counted."""
    progress = _CURRENT.get()
    if progress is None or progress.total:
        yield from values
        return
    before = progress.name
    progress.restart(name, len(values) if isinstance(values, Sized) else total)
    try:
        for value in values:
            yield value
            progress.done += 1
            tick()
    finally:
        progress.restart(before, None)
