"""From a table of reported summaries to one checked report for each arm."""

from collections.abc import Callable, Hashable, Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from unitlik.errors import suggestion
from unitlik.meta.study_table import StudyTable
from unitlik.models.summaries.families import NORMAL, SummaryFamily, as_family
from unitlik.models.summaries.order_statistics import SHARES
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import ROUNDING
from unitlik.tables.cells import folded
from unitlik.wording import label, listing

SUMMARIES = ("mean", "sd", *SHARES)
_CONTROL_NAMES = ("control", "placebo", "comparator")
_MAX_SIZE = 10_000_000
# Columns that would be passed over in silence, though they plainly hold a summary.
_OTHER_NAMES = {
    "mean": ("average", "avg"),
    "sd": ("std", "stdev", "st_dev", "s.d.", "standard_deviation"),
    "min": ("minimum",),
    "q1": ("lower_quartile", "first_quartile", "p25"),
    "median": ("med",),
    "q3": ("upper_quartile", "third_quartile", "p75"),
    "max": ("maximum",),
}


def arm_of_rows(study_table: StudyTable, arm: Hashable | None, control: Any) -> Array | None:
    """Return 0 for each control row and 1 for each treated row, or None if the studies have one arm."""
    column = study_table.find("arm" if arm is None else arm, "arm", required=arm is not None or control is not None)
    if column is None or (column.isna().all() and control is None):
        study_table.require_one_row_each(". If the rows are arms, name their column with arm=")
        return None
    codes, levels = study_table.levels(column)
    if len(levels) == 1 and control is None:
        study_table.require_one_row_each()
        return None
    names = [folded(each) for each in levels]
    if control is None:
        known = [name for name in names if name in _CONTROL_NAMES] or (["0"] if set(names) == {"0", "1"} else [])
        if len(known) != 1:
            raise ValueError(
                f"The arms are {listing([repr(each) for each in levels.tolist()])}. Say which is the control arm, "
                f"as in control={levels.tolist()[0]!r}."
            )
        control = known[0]
    if folded(control) not in names:
        raise ValueError(f"Column {column.name!r} has no arm {control!r}. {suggestion(control, levels.tolist())}")
    treated = (codes != names.index(folded(control))).astype(int)
    has_control = np.bincount(study_table.codes, 1 - treated)[study_table.codes] > 0
    has_treated = np.bincount(study_table.codes, treated)[study_table.codes] > 0
    way_out = "Add the missing arm, correct the labels, or leave the study out"
    study_table.refuse(~has_control, column, f"is in a study with no {control!r} arm. {way_out}")
    study_table.refuse(~has_treated, column, f"is in a study with no treated arm. {way_out}")
    repeated = pd.Series(2 * study_table.codes + treated).duplicated().to_numpy()
    study_table.refuse(
        repeated, column, "is one arm too many: a study has one control arm and one treated arm. Remove one"
    )
    return treated


def families_of_rows(study_table: StudyTable, family: Any) -> list[SummaryFamily]:
    """Return each row's family, from one for all, a mapping by study, or the name of a column."""
    if isinstance(family, Mapping | pd.Series):
        known = [folded(each) for each in study_table.studies]
        for name, _ in family.items():
            if folded(name) not in known:
                raise ValueError(
                    f"family names a study {name!r} that the table lacks. {suggestion(name, study_table.studies)}"
                )
        chosen = {folded(name): as_family(each) for name, each in family.items()}
        return [chosen.get(known[code], NORMAL) for code in study_table.codes]
    column = (
        study_table.find("family" if family is None else family, required=False)
        if isinstance(family, str | None)
        else None
    )
    if column is None:
        return [as_family("normal" if family is None else family)] * len(study_table.codes)
    given = study_table.per_study(column.name).take(study_table.codes).tolist()
    parsed = {}
    for each in dict.fromkeys(given):
        try:
            parsed[each] = as_family(each)
        except ValueError as error:
            study_table.refuse(
                np.array([cell == each for cell in given]), column, f"cannot be used. {str(error).rstrip('.')}"
            )
    return [parsed[each] for each in given]


def read_summaries(
    study_table: StudyTable,
    names: Mapping[str, Hashable | None],
    statistics: Mapping[str, Callable[..., Any]],
    families: list[SummaryFamily],
) -> pd.DataFrame:
    """Return `n` and a column for each summary that the table has, once they are known to be possible."""
    columns = {"n": study_table.require(names["n"], "n")}
    for key in SUMMARIES:
        spellings = [names[key]] if names[key] is not None else [key, *_OTHER_NAMES[key]]
        spellings = [each for each in spellings if folded(each) not in map(folded, statistics)]
        found = (study_table.find(each, key, required=names[key] is not None) for each in spellings)
        if (column := next((each for each in found if each is not None), None)) is not None:
            columns[key] = column
    columns |= {name: study_table.require(name) for name in statistics}
    table = pd.DataFrame({key: study_table.numbers(column, complete=False) for key, column in columns.items()})
    table["n"] = study_table.counts(columns["n"], 1)
    study_table.refuse(table["n"].to_numpy() > _MAX_SIZE, columns["n"], f"is above the limit of {_MAX_SIZE:,}")
    study_table.refuse(
        table.iloc[:, 1:].isna().all(axis=1).to_numpy(),
        columns["n"],
        f"has no summary beside it. Fill in some of {', '.join(SUMMARIES)}, or leave the study out",
    )
    _check(study_table, columns, table, families)
    return table


def _check(
    study_table: StudyTable, columns: Mapping[str, pd.Series], table: pd.DataFrame, families: list[SummaryFamily]
) -> None:
    values = {key: table[key].to_numpy() if key in table else np.full(len(table), np.nan) for key in ("n", *SUMMARIES)}

    def refuse(wrong: Array, key: str, problem: str, other: str | None = None) -> None:
        if wrong.any():
            beside = "" if other is None else f" {columns[other].name!r}, {values[other][np.argmax(wrong)]:g}"
            study_table.refuse(wrong, columns[key], problem.format(beside))

    n, mean, sd, lowest, highest = (values[key] for key in ("n", "mean", "sd", "min", "max"))
    refuse(lowest > highest, "min", "is above{}. Correct one of them", "max")
    for key in ("median", "q1", "q3", "mean"):
        refuse(values[key] < lowest, key, "is outside the range: it is below{}. Correct one of them", "min")
        refuse(values[key] > highest, key, "is outside the range: it is above{}. Correct one of them", "max")
    for first, second in combinations(("q1", "median", "q3"), 2):
        refuse(values[first] > values[second], first, "is above{}. Correct one of them", second)
    refuse(sd < 0, "sd", "cannot be negative. Correct it, or empty the cell")
    reported = np.array([values[key] for key in ("mean", *SHARES)])
    varies = np.fmax.reduce(reported) > np.fmin.reduce(reported)
    refuse((sd == 0) & varies, "sd", "says that all values are equal, but the row's other summaries differ. Empty it")
    refuse((sd > 0) & (n < 2), "sd", "cannot come from one observation. Empty the cell, or correct n")
    # Half of the sample at each end gives the most, and a tenth more allows for rounding.
    most = 0.55 * (highest - lowest) * np.sqrt(n / np.maximum(n - 1, 1))
    refuse((sd > most) & (highest > lowest), "sd", "is more than the range allows. Check that it is not a variance")
    # One extreme alone moves the mean by 1 / n of the range.
    cramped = np.minimum(mean - lowest, highest - mean) * n <= (highest - lowest) * (1 + ROUNDING)
    cramped &= highest > lowest
    discrete, (lower, upper) = np.array([f.discrete for f in families]), np.array([f.span for f in families]).T
    refuse(
        cramped & ~discrete & (n > 2) & np.isnan(sd), "mean", "is too near an end of the range for{}. Correct one", "n"
    )
    for key in ("mean", *SHARES):
        for side, end, word in ((-1, lower, "above"), (1, upper, "below")):
            beyond = side * (values[key] - end)
            wrong = (beyond > 0) | ((beyond == 0) & ~discrete)
            row = np.argmax(wrong)
            bound = f"{end[row]:g} or {word}" if discrete[row] else f"{word} {end[row]:g}"
            refuse(wrong, key, f"must be {bound} for this family. Check its scale, or use another for this study")


def describe_arm(study_table: StudyTable, row: int, treated: Array | None) -> str:
    arm = "" if treated is None else f" ({('control', 'treated')[treated[row]]})"
    return label(study_table.studies[study_table.codes[row]]) + arm
