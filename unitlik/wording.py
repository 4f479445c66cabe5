"""Numbers, labels and lists as words, for messages and summaries."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

LEAST_PVALUE = 1e-4
"""A smaller p-value is written only as being below this."""
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def number(value: Any, resolution: float = np.inf) -> str:
    """Write a number to 4 significant digits, or to more if that is what it takes to show `resolution`."""
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if np.isnan(value):
        return "-"
    if np.isinf(value):
        return "+inf" if value > 0 else "-inf"
    if value == 0:
        return "0"
    magnitude = int(np.floor(np.log10(abs(value))))
    digits = min(max(4, magnitude + 2 - int(np.floor(np.log10(resolution))) if 0 < resolution < np.inf else 0), 15)
    if not -4 <= magnitude < 9:
        return f"{value:.{digits - 1}e}"
    return (
        f"{value:,.{max(digits - 1 - magnitude, 0)}f}"
        if magnitude > 3
        else f"{value:.{max(digits - 1 - magnitude, 0)}f}"
    )


def rough(value: float, other: float) -> str:
    """Write a number to 2 significant digits, or to as many more as tell it from another."""
    if not np.isfinite(value):
        return number(value)
    apart = abs(value / (value - other)) if value and value != other and np.isfinite(other) else 1
    digits = int(np.clip(np.ceil(np.log10(apart)) + 1, 2, 12))
    return f"{float(f'{value:.{digits}g}'):,.12g}" if abs(value) >= 10 else f"{value:#.{digits}g}"


def pvalue_text(pvalue: float) -> str:
    """Write "p = 0.032", or "p < 0.0001"."""
    # Two digits would not show on which side of 0.05 a value near it lies.
    digits = 1 if pvalue < 1e-3 else 3 if 0.0495 < pvalue < 0.0505 and pvalue != 0.05 else 2
    return f"p < {LEAST_PVALUE}" if pvalue < LEAST_PVALUE else f"p = {pvalue:#.{digits}g}"


def interval_text(pieces: Iterable[tuple[float, float]]) -> str:
    """Write the pieces of an interval, with enough digits to tell its ends apart."""
    return " and ".join(f"({number(a, (b - a) / 10)} to {number(b, (b - a) / 10)})" for a, b in pieces)


def printable(text: str) -> str:
    """Write control characters as their escapes, since no font has them and SVG forbids them."""
    return _UNPRINTABLE.sub(lambda found: ascii(found.group())[1:-1], text)


def label(unit: Any) -> str:
    """Write a unit's label on one line."""
    if isinstance(unit, tuple):
        return re.sub(r", (#\d+)$", r" \1", ", ".join(map(label, unit)))
    if isinstance(unit, float) and unit.is_integer():
        return f"{unit:.0f}"
    if isinstance(unit, pd.Timestamp) and unit == unit.normalize():
        return str(unit.date())
    return printable(" ".join(str(unit).splitlines()))


def plural(noun: str) -> str:
    before, space, last = noun.rpartition(" ")
    return before + space + {"study": "studies", "stratum": "strata"}.get(last, f"{last}s")


def counted(count: int, noun: str) -> str:
    """Write "1 study" or "3 studies"."""
    return f"{count:,} {noun if count == 1 else plural(noun)}"


def listing(words: Sequence[str], most: int = 6, conjunction: str = "and") -> str:
    """Write "a, b and c", or "a, b and 5 more"."""
    words = [*words[: most - 1], f"{len(words) - most + 1:,} more"] if len(words) > most else words
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def incomplete_notes(count: int) -> list[str]:
    return [f"Left out for missing values: {counted(count, 'row')}."] * bool(count)
