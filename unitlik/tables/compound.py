"""Cells that hold several numbers, such as "12/50", "10.2 ± 2.1" and "5 (3-8)"."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from unitlik.tables.cells import tidy
from unitlik.tables.headings import read_heading

_NUMBER = r"[-+–]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|\bn[ra]\b"
_JOINS = {
    "/": r"/|\b(?:out )?of\b",
    "±": r"\(? ?±",
    "-": r"[-–—~]|\bto\b",
    ",": r"[,;]",
    "(": r"[)\]]? ?[(\[]",
}
_FIRST = re.compile(rf"[(\[]? ?({_NUMBER})")
_NEXT = re.compile(rf" ?%? ?(?:{'|'.join(f'({each})' for each in _JOINS.values())}) ?({_NUMBER})")
_LAST = re.compile(r" ?%? ?[)\]]?")
_OWN_LABEL = re.compile(r"(?<=[(\[])\s*(iqr|range|sd|sem?|95 ?% ?ci)\b[\s:=,]*")
# The joins that may come before each number. Any other is in brackets, or follows a comma.
_JOINED_BY = {"n": "/(", "time": "/(", "sd": "±(,", "se": "±(,", "upper": "-,", "q3": "-,", "max": "-,/"}


def split_cell(cell: str, quantities: Sequence[str]) -> dict[str, float] | None:
    """Return a cell's numbers by name, or None if it does not hold the `quantities` that its heading lists.

    A cell may add to its heading, as "5 (IQR 3-8)" does under "Median". So do "12/50" and "10.2 ± 2.1".
    """
    if re.search("[⁰¹²³⁴-⁹]", cell):  # a footnote, though it normalises to a digit
        return None
    text = tidy(unicodedata.normalize("NFKC", cell)).casefold().replace("−", "-").removeprefix("'")
    text = re.sub(r"\+ ?/? ?[-–]", "±", text)
    if labels := _OWN_LABEL.findall(text):
        quantities = (*quantities[:1], *(each for label in labels for each in read_heading(label).quantities))
        text = _OWN_LABEL.sub("", text)
    # Counts are whole, so their commas mark thousands. Elsewhere three digits after a comma could be either.
    whole = re.sub(r"(?<=\d)[, '’](?=\d{3}\b)", "", text) if "/" in text and "n" in (*quantities, "n")[:2] else text
    with_points = text if re.search(r"\.\d|,\d{3}\b", text) else re.sub(r"(?<=\d),(?=\d)", ".", text)
    for reading in dict.fromkeys([whole, with_points]):
        numbers, joins = _numbers_and_joins(reading)
        names = _completed(tuple(quantities), joins, "%" in reading)
        if len(numbers) == len(names) > 1 and _fit(names, joins, reading):
            return dict(zip(names, numbers, strict=True))
    return None


def _numbers_and_joins(text: str) -> tuple[list[float], str]:
    if (found := _FIRST.match(text)) is None:
        return [], ""
    numbers, joins, place = [found[1]], "", found.end()
    while found := _NEXT.match(text, place):
        *groups, number = found.groups()
        joins += next(join for join, group in zip(_JOINS, groups, strict=True) if group)
        numbers, place = [*numbers, number], found.end()
    if not _LAST.fullmatch(text, place):
        return [], ""
    return [np.nan if each[0] == "n" else float(each.replace("–", "-")) for each in numbers], joins


def _completed(quantities: tuple[str, ...], joins: str, has_percent: bool) -> tuple[str, ...]:
    """Add what a cell's form says by itself."""
    counted = tuple(each for each in quantities if each != "percent")
    if joins[:1] == "/" and counted in ((), ("events",), ("events", "n")):
        return ("events", "n", "percent")[: 2 + (joins == "/(" and (has_percent or counted != quantities))]
    if joins == "(" and quantities == ("events",) and has_percent:
        return "events", "percent"
    if joins == "±" and quantities in ((), ("mean",)):
        return "mean", "sd"
    return quantities


def _fit(names: tuple[str, ...], joins: str, text: str) -> bool:
    if "%" in text and "percent" not in names:
        return False
    # A comma between digits parts only the two ends of a range.
    if len(re.findall(r"\d,\d", text)) > sum(name in ("upper", "q3", "max") for name in names[1:]):
        return False
    return all(join in _JOINED_BY.get(name, "(,") for name, join in zip(names[1:], joins, strict=True))
