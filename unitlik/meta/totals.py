"""Rows of a typed table that are totals of other rows, and so must not be pooled as studies.

A total is known by its label, or in any language by its numbers. Small round counts can add up by accident, so
numbers count only if the accident would be rare. The chances of accidents are rough, and err on the high side.
"""

import re
from collections.abc import Callable, Hashable, Iterator
from functools import partial

import numpy as np
import pandas as pd

from unitlik.meta.study_table import StudyTable
from unitlik.models.summaries.reports import last_digit
from unitlik.numerics.arrays import Array, quiet
from unitlik.tables.cells import folded
from unitlik.tables.table import TableLike

_REMARK = r"(_?[(\[].*[)\]])?:?"
_TOTAL = re.compile(r"((grand|overall)_|sub[_-]?)?totals?(_events)?" + _REMARK)
# These may also be the levels of a moderator.
_POOLED = re.compile(
    r"(sum|summary|overall|pooled|combined|all|all_trials|all_studies|(overall|pooled)_(effect|estimate)"
    r"|(fe|re|ee|(fixed|random|common)[_-]effects?)_model)" + _REMARK
)
_WAY_OUT = "Remove the row, or pass check_totals=False if it is a study"
_RARE = 0.03
"""A match with a smaller chance of being an accident is refused."""
_MOST_STUDIES = 500

Accident = Callable[[int, Array], float]
"""The chance that a study matches some others as well as it does by accident, or inf if it does not match."""


def read_studies(data: TableLike, study: Hashable | None, cluster: Hashable | None, check_totals: bool) -> StudyTable:
    study_table = StudyTable(data, study, cluster)
    if check_totals:
        _refuse_total_labels(study_table)
    return study_table


def _refuse_total_labels(study_table: StudyTable) -> None:
    """Check the labels or, if the table has no column of that name, whichever columns might be its labels."""
    columns = [study_table.study_column]
    if study_table.study_column is None:
        columns = [
            study_table.labels.to_flat_index().to_series(name="index"),
            *(each for _, each in study_table.cells.items()),
        ]
    for column in (each for each in columns if each is not None and each.dtype.kind == "O"):
        names = [folded(cell) for cell in column]
        total, pooled = (np.array([bool(each.fullmatch(name)) for name in names]) for each in (_TOTAL, _POOLED))
        if study_table.study_column is None:
            others = pd.Index(names)[~(total | pooled)]
            if not others.is_unique:
                continue
            pooled[:-1] &= len(others) > 3
        study_table.refuse(total | pooled, column, f"looks like a total of the studies. {_WAY_OUT}")


def refuse_summed_counts(study_table: StudyTable, events: Array, totals: Array) -> None:
    """Check counts, (arms, studies)."""

    def accident(study: int, run: Array) -> float:
        hits = events[:, study]
        if (events[:, run].sum(axis=1) != hits).any():
            return np.inf
        rarer = np.minimum(hits, np.abs(totals[:, study] - hits))
        return _sizes_add_up(totals, study, run) / float(np.sqrt(1 + 4 * np.pi * rarer).prod())

    _refuse(study_table, totals[0], accident)


def refuse_summed_rates(study_table: StudyTable, events: Array, times: Array) -> None:
    """Check counts and times, (arms, studies). Times count in units of their last digit."""
    refuse_summed_counts(study_table, events, np.rint(times / min(last_digit(times.ravel()), 1)))


def refuse_pooled_arms(study_table: StudyTable, n: Array, means: Array) -> None:
    """Check sizes and means, (arms, studies). A mean is NaN where it was not reported."""

    def accident(study: int, run: Array) -> float:
        chance = _sizes_add_up(n, study, run)
        for size, mean in zip(n, means, strict=True):
            if chance < np.inf and not np.isnan(mean[[study, *run]]).any():
                unit, parts = last_digit(mean[[study, *run]]), mean[run]
                miss = np.abs(mean[study] - np.array([np.average(parts, weights=size[run]), parts.mean(), parts.sum()]))
                chance *= unit / max(np.ptp(parts), unit) if miss.min() <= unit else np.inf
        return chance

    _refuse(study_table, n[0], accident)


def refuse_pooled_estimates(study_table: StudyTable, values: Array, errors: Array) -> None:
    """Check for the inverse-variance mean of other rows, by a common effect or by DerSimonian and Laird (1986)."""
    _refuse(study_table, errors**-2.0, partial(_is_pooled, values, errors))


def _is_pooled(values: Array, errors: Array, study: int, run: Array) -> float:
    given, parts, weights = np.array([values[study], errors[study]]), values[run], errors[run] ** -2.0
    excess = weights @ (parts - weights @ parts / weights.sum()) ** 2 - (len(run) - 1)
    tau2 = max(excess, 0) / (weights.sum() - weights @ weights / weights.sum())
    pooled = [(w @ parts / w.sum(), w.sum() ** -0.5) for w in (weights, 1 / (1 / weights + tau2))]
    slack = 0.6 * last_digit(given)
    if not (np.abs([*pooled, (parts.sum(), errors[run].sum())] - given) <= slack).all(axis=1).any():
        return np.inf
    # There are three ways to match.
    return 3 * (2 * slack) ** 2 / given[1] / max(np.ptp(parts), 2 * given[1])


def _sizes_add_up(sizes: Array, study: int, run: Array) -> float:
    own = sizes[:, study]
    if (sizes[:, run].sum(axis=1) != own).any():
        return np.inf
    roundness = np.gcd.reduce(sizes[0, run].astype(np.int64))
    # One arm's size says much about the other's.
    return roundness / own[0] / len(run) / (1 if (sizes[:, run] == sizes[0, run]).all() else 4)


def _runs(sizes: Array) -> Iterator[tuple[int, Array]]:
    """Yield each study that might be a total, with all the others, or with the neighbours nearest to its size."""
    everyone = np.arange(len(sizes))
    for study in {0, int(sizes.argmax()), len(sizes) - 1}:
        yield study, np.delete(everyone, study)
    for study in np.flatnonzero(sizes > 1.5 * sizes.min()).tolist() if len(sizes) <= _MOST_STUDIES else ():
        for side in (everyone[:study][::-1], everyone[study + 1 :]):
            length = np.abs(sizes[side].cumsum() - sizes[study]).argmin() + 1 if len(side) else 0
            if 1 < length < len(sizes) - 1:
                yield study, side[:length]


@quiet
def _refuse(study_table: StudyTable, sizes: Array, accident: Accident) -> None:
    count = len(sizes)
    if count < 3:
        return
    found = sorted(((accident(*each), *each) for each in _runs(sizes)), key=lambda each: each[0])
    found = [each for each in found if each[0] < 1]
    # Subtotals that partition the table, apart from a grand total, are judged together.
    members = np.bincount([each for _, study, run in found for each in (study, *run)], minlength=count)
    divided = len(found) > 1 and members.max() == 1 and members.sum() >= count - 1
    for chance, study, run in found:
        places = 1 if len(run) == count - 1 and study in (0, count - 1) else count
        if (np.prod([each[0] for each in found]) if divided else chance * places) < _RARE:
            others = "all the other studies" if len(run) == count - 1 else f"the {len(run)} studies next to it"
            row = int(np.argmax(study_table.codes == study))
            raise ValueError(f"The numbers in {study_table.place(row)} are the total of {others}. {_WAY_OUT}.")
