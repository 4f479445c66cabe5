"""Meta-analysis of estimates that come with a standard error, a variance or confidence limits."""

import warnings
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from scipy import special

from unitlik.meta.columns import Columns
from unitlik.meta.model import Measure, meta_source, named_studies
from unitlik.meta.results import MetaFit
from unitlik.meta.totals import read_studies, refuse_pooled_estimates
from unitlik.models.studies.simple import Estimates
from unitlik.models.summaries.reports import last_digit
from unitlik.numerics.arrays import Array, quiet
from unitlik.tables.table import TableLike

_LOPSIDED = 0.15
"""As a share of an interval's width: an estimate this far from its middle, beyond rounding, is suspect."""


def estimates(
    data: TableLike,
    *,
    effects: str,
    moderators: str | Sequence[str] | None = None,
    cluster: Hashable | None = None,
    within: str = "random",
    ratio: bool | None = None,
    level: float | None = None,
    study: Hashable | None = None,
    estimate: Hashable | None = None,
    se: Hashable | None = None,
    variance: Hashable | None = None,
    lower: Hashable | None = None,
    upper: Hashable | None = None,
    o_minus_e: Hashable | None = None,
    check_totals: bool = True,
) -> MetaFit:
    """Pool estimates that are normal, or whose logs are, with known standard errors.

    Parameters
    ----------
    data
        A table with a row for each study. Columns are found by their headings, in any letter case and spacing.
    effects
        "common" for one effect in all studies, or "random" for normal effects with standard deviation ``tau``.
    moderators
        The right-hand side of a formula for the studies' mean effects, such as ``"~ dose + C(region)"``.
    cluster
        The column that says which paper each effect is from. The units are then the papers. ``tau`` is the
        standard deviation between them, and ``tau_within`` that between the effects of one.
    within
        "common" holds ``tau_within`` at 0.
    ratio
        Whether the estimates and their limits are ratios, which are pooled as logs. ``effect`` is then the log, and
        ``ratio`` is the default focus. By default a heading such as "HR" or "Odds ratio" says so.
    level
        That of the confidence limits. The default is the heading's, or else 0.95.
    study
        The column of labels. The default is "study", or the index if there is no such column.
    estimate, se, variance, lower, upper
        The other columns, if their headings do not say so. Each study needs a standard error, a variance, or both
        limits. One column may hold several, as in "0.82 (0.61 to 1.10)" under "HR (95% CI)".
    o_minus_e
        In place of `estimate`, the log-rank test's observed less expected events, whose `variance` is given.
    check_totals
        Whether to refuse a row that is a total of other rows, by its label or by its numbers.

    Returns
    -------
    MetaFit

    Examples
    --------
    >>> import unitlik
    >>> table = {"study": ["A", "B", "C"], "estimate": [0.1, 0.5, 0.9], "se": [0.2, 0.2, 0.2]}
    >>> fit = unitlik.meta.estimates(table, effects="random")
    >>> fit.params.round(3).to_dict()
    {'effect': 0.5, 'tau': 0.258}
    >>> fit.contributions("tau").conf_int()
    (0, 1.68082)
    """
    if ratio not in (None, True, False):
        raise TypeError(f"ratio must be True or False, not {ratio!r}. Name the column of ratios with estimate=.")
    if level is not None and not 0.5 <= level < 1:
        raise ValueError(f"level must be that of the confidence limits, such as 0.95, not {level!r}.")
    study_table = read_studies(data, study, cluster, check_totals)
    spreads = {"se": se, "variance": variance, "lower": lower, "upper": upper}
    columns = Columns(study_table, {"estimate": estimate, "o_minus_e": o_minus_e, **spreads})
    if o_minus_e is not None or (columns.find("estimate") is None and columns.find("o_minus_e") is not None):
        information = study_table.positive(columns.require("variance"))
        values, errors = study_table.numbers(columns.require("o_minus_e")) / information, information**-0.5
        kind = "hazard_ratio"
    else:
        values, errors, kind = _read(columns, [key for key, name in spreads.items() if name is not None], ratio, level)
    study_table.require_one_row_each()
    if check_totals:
        refuse_pooled_estimates(study_table, values, errors)
    measure = Measure("estimates")
    if kind:
        derived = {kind: "exp(effect)", f"log_{kind}": "effect", "ratio": "exp(effect)", "log_ratio": "effect"}
        measure = Measure(f"log {kind.replace('_', ' ')}s", derived)
    source = meta_source(study_table, Estimates(values, errors), measure, effects, moderators, within=within)
    return MetaFit(source, pd.DataFrame({"estimate": values, "se": errors}), measure, moderators)


def _read(columns: Columns, named: list[str], ratio: bool | None, level: float | None) -> tuple[Array, Array, str]:
    """Return the estimates and their standard errors on the scale of pooling, and the kind of ratio if it is one."""
    table, column, heading = columns.table, columns.require("estimate"), columns.heading("estimate")
    values, errors = table.numbers(column), np.full(len(column), np.nan)
    are_ratios = bool(heading.ratio and not heading.is_log and (values > 0).all()) if ratio is None else ratio
    if are_ratios:
        table.refuse(values <= 0, column, "must be above 0 for a ratio. If the column holds logs, leave ratio out")
    # Spreads that the user named are the only ones read. A ratio's standard error may or may not be its log's.
    given = None
    for key in ("se", "variance"):
        is_wanted = np.isnan(errors).any() and (
            (key in named and ratio is True) if are_ratios else key in named or not named
        )
        if is_wanted and (found := columns.find(key)) is not None:
            given, errors = found, _filled(errors, table.positive(found, False) ** (1 if key == "se" else 0.5))
    if are_ratios and given is not None:
        table.notes.append(f"Column {given.name!r} is taken to describe the log of the ratio.")
    is_ci = not named or bool({"lower", "upper"} & set(named))
    if np.isnan(errors).any() and is_ci and any(columns.find(end) is not None for end in ("lower", "upper")):
        ends = [columns.require(end) for end in ("lower", "upper")]
        widths = _widths(columns, np.isnan(errors), ends, are_ratios, ratio is None and not heading.is_log)
        z = special.ndtri(0.5 + (level or columns.heading("lower").level or 0.95) / 2)
        given, errors = ends[0], _filled(errors, widths / (2 * z))
    if given is None:
        way_out = "Name it with se=, or name variance=, or lower= and upper=."
        if are_ratios:
            raise ValueError(
                f"Column {column.name!r} holds ratios, which need confidence limits. Name them with lower= and upper=, "
                "or pass ratio=True and name the standard error of their logs with se=. If these are not ratios, pass "
                "ratio=False."
            )
        given = columns.require("se", way_out)
    table.refuse(np.isnan(errors), given, "is missing. Fill it in, or leave the study out")
    kind = heading.ratio or "ratio" if are_ratios or (heading.is_log and ratio is None) else ""
    return np.log(values) if are_ratios else values, errors, kind


def _filled(values: Array, others: Array) -> Array:
    return np.where(np.isnan(values), others, values)


@quiet
def _widths(columns: Columns, used: Array, ends: list[pd.Series], are_ratios: bool, may_be_ratios: bool) -> Array:
    """Return the widths of the intervals on the scale of pooling, once those that are `used` are known to be sound."""
    table, column = columns.table, columns.require("estimate")
    numbers = np.where(used, [table.numbers(each, complete=False) for each in (ends[0], column, ends[1])], np.nan)
    low, middle, high = numbers
    table.refuse(np.isnan(high) & ~np.isnan(low), ends[1], "has no upper limit. Fill it in, or leave the study out")
    table.refuse(low >= high, ends[0], lambda row: f"must be below the upper limit, {high[row]:g}. Correct one")
    table.refuse(
        (middle < low) | (middle > high),
        column,
        lambda row: (
            f"is outside its limits, {low[row]:g} to {high[row]:g}. Correct one, or check that all are on one scale"
        ),
    )
    if are_ratios:
        table.refuse(low <= 0, ends[0], "must be above 0 for a ratio. Give more digits, or leave the study out")
    known = ~np.isnan(low)
    if not known.any():
        return high - low
    # How far each estimate is from the middle, beyond what rounding explains, as numbers and as logs.
    unit, logs = last_digit(numbers[:, known].ravel()), np.log(numbers)
    linear = (np.abs(middle - (low + high) / 2) - unit) / (high - low)
    logged = (np.abs(logs[1] - logs[::2].mean(axis=0)) - unit / low) / (logs[2] - logs[0])
    linear, logged = linear[known].clip(0), logged[known].clip(0)
    if may_be_ratios and not are_ratios and (low[known] > 0).all() and linear.sum() > 4 * logged.sum() + 0.02:
        raise ValueError(
            f"The limits are symmetric about the logs of column {column.name!r}, as those of ratios are. "
            "Pass ratio=True to pool the logs, or ratio=False to pool the numbers as they are."
        )
    if (lopsided := np.flatnonzero(known)[(logged if are_ratios else linear) > _LOPSIDED]).size:
        note = (
            f"The estimate of {named_studies(table.studies[table.codes[lopsided]])} is far from the middle of its "
            f"limits{', as logs' * are_ratios}. Check for a slip: the standard error comes from their width."
        )
        table.notes.append(note)
        warnings.warn(note, stacklevel=5)
    return logs[2] - logs[0] if are_ratios else high - low
