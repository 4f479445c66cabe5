"""From a table of reported summaries to one checked report for each arm."""

from collections.abc import Collection, Hashable, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unitlik.errors import suggestion
from unitlik.meta.columns import Columns
from unitlik.meta.study_table import StudyTable
from unitlik.meta.totals import refuse_pooled_arms
from unitlik.models.summaries.families import NORMAL, SummaryFamily, as_family
from unitlik.models.summaries.order_statistics import SHARES
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import ROUNDING
from unitlik.tables.cells import folded
from unitlik.tables.headings import ARMS
from unitlik.wording import label, listing

SUMMARIES = ("mean", "sd", *SHARES)
_CONTROL_NAMES = ("control", "placebo", "comparator")
_MAX_SIZE = 10_000_000


def _arm_of_rows(study_table: StudyTable, arm: Hashable | None, control: Any) -> Array | None:
    """Return 0 for each control row and 1 for each treated row, or None if the studies have one arm."""
    column = study_table.find("arm" if arm is None else arm, "arm", required=arm is not None or control is not None)
    if column is None or (column.isna().all() and control is None):
        study_table.require_one_row_each(". If the rows are arms, name their column with arm=")
        return None
    codes, levels = study_table.levels(column)
    if len(levels) == 1 and control is None:
        study_table.require_one_row_each("")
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


def _families_of_rows(study_table: StudyTable, family: Any) -> list[SummaryFamily]:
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


class ArmRows(NamedTuple):
    """A table with a row for each arm, however the user laid it out."""

    study_table: StudyTable
    summaries: pd.DataFrame
    """`n`, and a column for each summary that the table has."""
    treated: Array | None
    """1 for a treated row and 0 for a control row, or None if the studies have one arm."""
    families: list[SummaryFamily]

    @property
    def order(self) -> Array:
        """The rows, study by study, with each control arm first."""
        codes = self.study_table.codes
        return np.lexsort([codes] if self.treated is None else [self.treated, codes])


def read_arms(
    columns: Columns,
    arm: Hashable | None,
    control: Any,
    family: Any = "normal",
    statistics: Collection[str] = (),
    needed: Collection[str] = (),
) -> ArmRows:
    """Read arms that stand side by side, or each in a row. Every arm must have the summaries that are `needed`."""
    study_table = columns.table
    if arm is not None or study_table.find("arm", required=False) is not None or not columns.has_arms("n", *SUMMARIES):
        treated, families = _arm_of_rows(study_table, arm, control), _families_of_rows(study_table, family)
        return ArmRows(study_table, _read_arm(columns, "", statistics, needed, families), treated, families)
    study_table.require_one_row_each("")
    families = _families_of_rows(study_table, family)
    both = [_read_arm(columns, f"{each}_", statistics, needed, families) for each in ARMS]
    summaries = pd.concat(both).sort_index(kind="stable", ignore_index=True)
    treated = np.tile([1, 0], len(families))
    return ArmRows(study_table.with_row_per_arm(), summaries, treated, [each for each in families for _ in ARMS])


def _read_arm(
    found: Columns, arm: str, statistics: Collection[str], needed: Collection[str], families: list[SummaryFamily]
) -> pd.DataFrame:
    """Return one arm's summaries, once they are known to be possible. `arm` begins the keywords of its columns."""
    study_table = found.table

    def way_out(key: str) -> str:
        return f"Name both arms' columns, as in {key}=('treated', 'control')." if arm else f"Name it with {key}=."

    columns = {"n": found.require(f"{arm}n", way_out("n"))}
    columns |= {key: column for key in SUMMARIES if (column := found.find(arm + key)) is not None}
    if "mean" in columns and (sd := _sd_from_others(found, arm, columns)) is not None:
        columns["sd"] = sd
    for key in needed:
        study_table.numbers(columns[key] if key in columns else found.require(arm + key, way_out(key)))
    columns |= {name: study_table.require(arm + name) for name in statistics}
    unread = {arm + key: way_out(key) for key in needed or SUMMARIES}
    if "sd" not in columns:
        unread |= dict.fromkeys([f"{arm}se", f"{arm}variance", f"{arm}lower"], "Turn it into a column of sds.")
    found.warn_of_unread(unread)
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


def _sd_from_others(found: Columns, arm: str, columns: Mapping[str, pd.Series]) -> pd.Series | None:
    """Return the sds, with those of the means that have only a standard error or a variance filled in."""
    study_table, sd = found.table, columns.get("sd")
    for key in ("se", "variance"):
        empty = ~np.isnan(study_table.numbers(columns["mean"], complete=False))
        values = np.full(len(empty), np.nan) if sd is None else study_table.numbers(sd, complete=False)
        empty &= np.isnan(values)
        if empty.any() and (other := found.find(arm + key)) is not None:
            given = study_table.numbers(other, complete=False)
            study_table.refuse(given < 0, other, "cannot be negative. Correct it, or empty the cell")
            given = given * np.sqrt(study_table.counts(columns["n"], 1)) if key == "se" else np.sqrt(given)
            sd = pd.Series(np.where(empty, given, values), other.index, name=other.name if sd is None else sd.name)
            meaning = "standard error of an arm's mean" if key == "se" else "variance of an arm's values"
            study_table.notes.append(f"Where there is no sd, column {other.name!r} gives the {meaning}.")
    return sd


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


def refuse_total_arms(arms: ArmRows) -> None:
    by_arm = arms.order.reshape(len(arms.study_table.studies), -1)
    refuse_pooled_arms(arms.study_table, *arms.summaries.reindex(columns=["n", "mean"]).to_numpy()[by_arm].T)


def describe_arm(study_table: StudyTable, row: int, treated: Array | None) -> str:
    arm = "" if treated is None else f" ({('control', 'treated')[treated[row]]})"
    return label(study_table.studies[study_table.codes[row]]) + arm
