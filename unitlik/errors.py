"""The errors that unitlik raises. Any other bad input is a plain ValueError or TypeError."""

from collections.abc import Iterable
from difflib import get_close_matches


class UnsupportedFitError(ValueError):
    """The fit has no likelihood that can be split into units."""


class NoIntervalError(ValueError):
    """The curve exists, but does not give the interval that was asked for."""


class SearchError(RuntimeError):
    """A numerical search failed, so there is no number to report."""


def suggestion(name: object, known: Iterable[object]) -> str:
    """Return a sentence with the names closest to `name`, or else the first few known names."""
    by_folded = {str(each).casefold(): each for each in known}
    folded = str(name).casefold().strip()
    close = get_close_matches(folded, by_folded, n=3)
    close = close or [each for each in by_folded if len(folded) > 2 and folded in each][:3]
    if close:
        return "Did you mean " + " or ".join(repr(by_folded[each]) for each in close) + "?"
    listed = ", ".join(map(repr, list(by_folded.values())[:12]))
    return f"The choices are {listed}{', ...' if len(by_folded) > 12 else ''}."
