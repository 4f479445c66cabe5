"""What typed text means: an empty cell, a number, or a label in one of its spellings."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unitlik.errors import suggestion
from unitlik.numerics.arrays import Array

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)
# Thousands separators, except a lone comma as in 1,200, which may mark decimals.
_GROUPED = re.compile(r"[+-]?\d{1,3}([ '’]\d{3})+(\.\d*)?|[+-]?\d{1,3}(,\d{3}){2,}(\.\d*)?|[+-]?\d{1,3},\d{3}\.\d*")
_AMOUNT = re.compile(r"(?P<before>[$€£<>≤≥~]?=?) ?(?P<number>-?(\d+\.?\d*|\.\d+)) ?(?P<after>.*)")
_ORDINAL = re.compile(r"(st|nd|rd|th)\b")


def tidy(text: str) -> str:
    """Return text without stray spaces or invisible marks."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\u200b", "").split())


def folded(name: Any) -> str:
    """Return a name in the form that all its spellings share: "Treated Events " is "treated_events"."""
    return tidy(str(name)).casefold().replace(" ", "_")


def choose(value: Any, argument: str, choices: Iterable[str], aliases: Mapping[str, str] = {}) -> str:
    """Return the choice that is meant, in any letter case."""
    choice = aliases.get(folded(value), folded(value))
    if choice not in choices:
        raise ValueError(f"There is no {argument}={value!r}. {suggestion(value, choices)}")
    return choice


def is_blank(cell: Any) -> bool:
    return not tidy(cell) if isinstance(cell, str) else pd.isna(cell) is True


def blanks(column: pd.Series) -> Array:
    if column.dtype.kind in "fiub":
        return column.isna().to_numpy()
    return np.array([*map(is_blank, column.tolist())], bool)


def read_numbers(column: pd.Series, words: Mapping[str, float] = {}) -> tuple[Array, Array]:
    """Return a column as floats, with NaN for an empty cell, and which cells hold something other than a number.

    `words` gives the values of text that may stand for a number, in lower case: NaN for "n/a", or 1 for "true".
    """
    if column.dtype.kind in "fiu" or (column.dtype.kind == "b" and "true" in words):
        return column.to_numpy(float, na_value=np.nan, copy=True), np.zeros(len(column), bool)
    parsed = [_as_number(cell, words) for cell in column.tolist()]
    return np.array(parsed, float), np.array([each is None for each in parsed], bool)


class Amount(NamedTuple):
    value: float
    unit: str
    """Empty for a bound or a range, such as "<5" or "5-10 mg", which is no one amount."""


def read_amount(cell: Any) -> Amount | None:
    """Return what a cell such as "10 mg" or "$5" says, or None if it does not begin with a number."""
    found = _AMOUNT.fullmatch(tidy(str(cell)).casefold().replace("−", "-"))
    if found is None or not (found["before"] or found["after"]) or _ORDINAL.match(found["after"]):
        return None
    unit = (found["before"] + found["after"]).replace(" ", "")
    if re.search(r"^[-–,.]|^to\d|[<>≤≥~+]", unit) or re.match(r"\D*\d", unit.removesuffix("m2")):
        return None if re.fullmatch(r",\d+", unit) else Amount(np.nan, "")
    return Amount(float(found["number"]), re.sub(r"(?<=\w{3})s$", "", unit))


def _as_number(cell: Any, words: Mapping[str, float]) -> float | None:
    if isinstance(cell, str | bool | np.bool_):
        parsed = _parse(str(cell))
        return words.get(parsed) if isinstance(parsed, str) else parsed
    if is_blank(cell):
        return np.nan
    return float(cell) if hasattr(cell, "__float__") else None


@lru_cache(maxsize=1024)
def _parse(cell: str) -> float | str:
    """Return the number that text spells, NaN if it is empty, or else the text in lower case."""
    if _NUMBER.fullmatch(cell):
        return float(cell)
    text = tidy(unicodedata.normalize("NFKC", cell)).casefold().replace("−", "-").removeprefix("'")
    if not text:
        return np.nan
    if _GROUPED.fullmatch(text):
        text = re.sub("[ '’,]", "", text)
    # A superscript is a footnote, though it normalises to a digit.
    return float(text) if _NUMBER.fullmatch(text) and not re.search("[⁰¹²³⁴-⁹]", cell) else text
