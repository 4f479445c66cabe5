"""Meta-analysis of a continuous outcome, from whichever summaries each study reported."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from unitlik.meta.columns import Columns, by_arm
from unitlik.meta.model import Measure, meta_source
from unitlik.meta.results import report_rows
from unitlik.meta.study_table import StudyTable
from unitlik.meta.summaries_fit import SummariesFit, fit_summaries
from unitlik.meta.summaries_reference import common_effect_reference
from unitlik.meta.summary_table import SUMMARIES, describe_arm, read_arms, refuse_total_arms
from unitlik.meta.totals import read_studies
from unitlik.models.summaries.arm import SelectedArm
from unitlik.models.summaries.families import LOGNORMAL, NORMAL, POISSON, POSITIVE, FamilyLike, SummaryFamily
from unitlik.models.summaries.order_statistics import QUARTILE_METHODS, SHARES
from unitlik.models.summaries.reports import Report
from unitlik.models.summaries.studies import Arms, Summaries
from unitlik.numerics.arrays import Array
from unitlik.tables.cells import choose, folded
from unitlik.tables.table import TableLike
from unitlik.wording import listing

_QUARTILE_TYPES = {str(number): name for number, name in enumerate(QUARTILE_METHODS[:9], 1)}


def summaries(
    data: TableLike,
    *,
    effects: str,
    family: "FamilyLike | Mapping[Any, FamilyLike] | pd.Series | None" = None,
    scale: str | None = None,
    spread: str = "separate",
    moderators: str | Sequence[str] | None = None,
    quartiles: str | int = "linear",
    rounding: float | Hashable | None = None,
    statistics: Mapping[str, Callable[..., Any]] | None = None,
    monte_carlo: bool = False,
    draws: int = 400,
    seed: int | np.random.Generator = 0,
    arm_reporting: Callable[[Mapping[str, Any], Array, Array], Any] | None = None,
    control: Hashable | None = None,
    study: Hashable | None = None,
    arm: Hashable | None = None,
    n: Hashable | None = None,
    mean: Hashable | None = None,
    sd: Hashable | None = None,
    se: Hashable | None = None,
    min: Hashable | None = None,
    q1: Hashable | None = None,
    median: Hashable | None = None,
    q3: Hashable | None = None,
    max: Hashable | None = None,
    check_totals: bool = True,
) -> SummariesFit:
    """Pool studies of one or two arms by the likelihood of the summaries that each reported.

    Each arm has a spread of its own, and each study its own control level.

    Parameters
    ----------
    data
        A row for each arm, with ``n`` and any of ``mean``, ``sd``, ``min``, ``q1``, ``median``, ``q3`` and
        ``max``. Cells that were not reported are empty. Without a column ``arm``, each study has one arm,
        unless its row has two side by side, as in ``treated_mean`` and ``control_mean``.
    effects, moderators, study, check_totals
        As for :func:`estimates`.
    family
        "normal", "lognormal", or a scipy.stats distribution or its name: one on the whole line or the positive
        numbers, "beta", or one of counts. To let it differ by study, give a column's name or a dict
        from study to family. The default is a column ``family``, else "normal".
    scale
        "raw" makes ``effect`` the mean or the difference in means. "log" makes it the log of the median or of
        the ratio of means. The default is "raw" if some study is normal, and "log" for positive families.
    spread
        "separate" gives each arm its own spread, as Welch's test does. An arm that reports none, or an sd of 0,
        takes that of its study's other arm. "shared" gives each study one spread for both arms.
    quartiles
        How the studies computed quartiles: a `method` of numpy.quantile, R's type from 1 to 9, or "tukey" for
        hinges. The default is that of R, NumPy and Excel. SPSS uses 6, and SAS and Stata use 2.
    rounding
        The unit to which order statistics were rounded, or a column of such units. By default they are taken to
        be exact, except that a row with ties is taken to be rounded to its last digit.
    statistics
        Further summaries, as a dict from a column's name to the function of a sample that gives it. A function
        that takes ``axis`` is much quicker.
    monte_carlo
        Whether to simulate even where an exact likelihood is known, to compare the two.
    draws, seed
        The number of conditional samples at each of the few parameter values that are simulated, and their seed.
    arm_reporting
        ``arm_reporting(summary, location, spread)`` returns the chance that an arm reported this summary, for
        arrays of its own parameters: for the normal the mean and sd, and for the lognormal those of the logs.
        For a chance that depends on the effect, see :meth:`MetaFit.with_reporting`.
    control
        The label of the control arm, unless it is "control", "placebo", "comparator" or 0.
    arm, n, mean, sd, se, min, q1, median, q3, max
        The columns, if their headings do not say so. For arms side by side give pairs, with the treated arm
        first: ``mean=("m1", "m2")``. The standard error of a mean, `se`, stands in for a missing `sd`.

    Returns
    -------
    SummariesFit

    Examples
    --------
    >>> import unitlik
    >>> table = [
    ...     {"study": "A", "n": 20, "mean": 10.2, "sd": 2.1},
    ...     {"study": "B", "n": 25, "min": 5.9, "median": 9.4, "max": 14.0},
    ...     {"study": "C", "n": 30, "q1": 8.6, "median": 10.1, "q3": 11.3},
    ... ]
    >>> unitlik.meta.summaries(table, effects="common").contributions().conf_int()
    (9.37954, 10.4716)
    """
    statistics = _checked_statistics(statistics)
    quartile_method = choose(quartiles, "quartiles", QUARTILE_METHODS, _QUARTILE_TYPES)
    separate = choose(spread, "spread", ("separate", "shared")) == "separate"
    if not isinstance(draws, int | np.integer) or draws < 50:
        raise ValueError(f"draws must be a whole number, 50 or more, not {draws!r}.")
    study_table = read_studies(data, study, None, check_totals)
    names = dict(zip(("n", *SUMMARIES), (n, mean, sd, min, q1, median, q3, max), strict=True))
    taken = [f"{prefix}{name}" for name in statistics for prefix in ("", "treated_", "control_")]
    columns = Columns(study_table, by_arm(names | {"se": se}, study_table), taken, moderators)
    study_table, table, treated, families = arm_rows = read_arms(columns, arm, control, family, statistics)
    on_log_scale = _on_log_scale(scale, families)
    of_means = not any(
        (each.skewed and on_log_scale) or (separate and treated is not None and not each.has_mean)
        for each in set(families)
    )
    measure = _measure(families, on_log_scale, treated is not None, of_means)
    units, entropy = _rounding(study_table, rounding), np.random.default_rng(seed).integers(2**32)
    order, per_study = arm_rows.order, 1 + (treated is not None)
    if check_totals:
        refuse_total_arms(arm_rows)
    cells, reports = table.to_dict("records"), []
    for place, row in enumerate(order):
        values = {name: value for name, value in cells[row].items() if not np.isnan(value)}
        whose, size, stream = describe_arm(study_table, row, treated), int(values.pop("n")), np.array([entropy, place])
        values = _restated_if_constant(values, families[row], size, separate)
        reports.append(
            Report(
                whose, families[row], size, values, statistics, quartile_method, units[row], monte_carlo, draws, stream
            )
        )
    arms, notes = [report.arm() for report in reports], _notes(reports, quartile_method)
    if treated is not None:
        table["arm"] = np.where(treated, "treated", "control")
    if arm_reporting is not None:
        rows = report_rows(study_table, table)
        arms = [
            SelectedArm(each, partial(arm_reporting, rows[row]), report.whose)
            for each, row, report in zip(arms, order, reports, strict=True)
        ]
        notes.append("Each arm's likelihood is multiplied by the chance of its report that you assumed.")
    first_arm = per_study * np.arange(len(study_table.studies))
    studies = Summaries(Arms(arms, per_study, separate), reports, first_arm, on_log_scale, of_means)
    _require_usable(studies, study_table, order)
    if separate and (borrowing := [r.whose for r, a in zip(reports, arms, strict=True) if np.isnan(a.guess[1])]):
        notes.append(
            f"With no spread above 0 reported for {listing(borrowing)}, that of the study's other arm is used."
        )
    described = f"{measure.description} ({listing([*dict.fromkeys(each.name for each in families)])})"
    source = meta_source(study_table, studies, measure._replace(description=described), effects, moderators, notes)
    if not source.likelihood.structure.dispersions:
        source = replace(source, own_reference=common_effect_reference)
    return fit_summaries(SummariesFit(source, table, measure, moderators))


def _restated_if_constant(values: dict[str, float], family: SummaryFamily, n: int, separate: bool) -> dict[str, float]:
    """Restate the report of a sample whose values are all equal, which no continuous family can produce.

    Only its centre is kept, since pooling an sd of 0 would shrink the other arm's. A shared normal spread pools it.
    """
    level = next((values[name] for name in ("mean", *SHARES) if name in values), None)
    at_end = family.discrete and values.get("mean") in family.span
    ends_meet = "mean" in values and values.get("min", np.nan) == values.get("max")
    if level is None or not (values.get("sd") == 0 or at_end or ends_meet):
        return values
    if family is POISSON:
        return {"mean": level}
    if family.discrete:
        return {"min": level, "max": level}
    if family is NORMAL:
        return {"mean": level} if separate or n == 1 else {"mean": level, "sd": 0.0}
    return {"median": level}


def _checked_statistics(statistics: Any) -> dict[str, Callable[..., Any]]:
    if statistics is None:
        return {}
    if not isinstance(statistics, Mapping) or not all(map(callable, statistics.values())):
        raise TypeError("statistics must map columns to functions of a sample, as in {'iqr': scipy.stats.iqr}.")
    for name in statistics.keys() & {"n", "arm", *SUMMARIES}:
        raise ValueError(f"{name!r} is a built-in column. Give the column of your own summary another name.")
    return dict(statistics)


def _on_log_scale(scale: str | None, families: Sequence[SummaryFamily]) -> bool:
    kinds = {(each.discrete, POSITIVE if each.span.is_line else each.span): each.name for each in families}
    if len(kinds) > 1:
        raise ValueError(f"The families {listing([*kinds.values()])} share no effect. Pool their studies separately.")
    needs_logs = [each.name for each in families if each.positive and each is not LOGNORMAL]
    if scale is None:
        scale = "log" if needs_logs or all(each.positive for each in families) else "raw"
    if choose(scale, "scale", ("raw", "log")) == "raw" and needs_logs:
        raise ValueError(f"The {needs_logs[0]} family has no effect on the raw scale. Leave scale out.")
    return folded(scale) == "log"


def _measure(families: Sequence[SummaryFamily], on_log_scale: bool, two_arms: bool, of_means: bool) -> Measure:
    skewed = any(each.skewed for each in set(families))
    if not on_log_scale:
        if two_arms:
            return Measure(f"differences in {'means' if of_means else 'medians'}", {"difference": "effect"})
        if skewed and LOGNORMAL in families:
            raise ValueError(
                "A skewed family gives a median, and on the raw scale the lognormal a mean. Use scale='log'."
            )
        return Measure("medians", {"median": "effect"}) if skewed else Measure("means", {"mean": "effect"})
    lower, upper = families[0].span if families[0].positive else POSITIVE
    start, means = f"{lower:g} + " * (lower > 0), "means" + f" above {lower:g}" * (lower > 0)
    if upper < np.inf:
        if two_arms:
            return Measure(f"log odds ratios of {means}", {"log_odds_ratio": "effect", "odds_ratio": "exp(effect)"})
        width = f"{upper - lower:g} * " * (upper - lower != 1)
        return Measure(f"logits of {means}", {"logit_mean": "effect", "mean": f"{start}{width}expit(effect)"})
    if two_arms:
        return Measure(
            f"log ratios of {means if of_means else 'medians'}", {"log_ratio": "effect", "ratio": "exp(effect)"}
        )
    if families[0].discrete:
        return Measure(f"log {means}", {"log_mean": "effect", "mean": f"{start}exp(effect)"})
    return Measure("log medians", {"log_median": "effect", "median": "exp(effect)"})


def _rounding(study_table: StudyTable, rounding: Any) -> Array:
    if isinstance(rounding, str):
        column = study_table.require(rounding, "rounding")
        units = np.nan_to_num(study_table.numbers(column, complete=False))
        study_table.refuse(units < 0, column, "must be a unit of rounding, such as 0.1, or empty")
        return units
    if rounding is not None and not (isinstance(rounding, int | float | np.number) and 0 <= rounding < np.inf):
        raise ValueError(f"rounding must be a unit such as 0.1, or the name of a column, not {rounding!r}.")
    return np.full(len(study_table.codes), rounding or 0.0)


def _require_usable(studies: Summaries, study_table: StudyTable, order: Array) -> None:
    arms = studies.arms
    for place in np.flatnonzero(np.isnan(arms.s))[:1]:
        raise ValueError(
            f"The study in {study_table.place(order[place])} reports nothing about its spread, or only an sd of 0, "
            "so its likelihood has no maximum. Add an sd above 0, its range or its quartiles, or leave it out."
        )
    for place in np.flatnonzero(studies.on_log_scale & ~arms.positive & (arms.m <= 0))[:1]:
        raise ValueError(
            f"The arm in {study_table.place(order[place])} is not positive, so it has no log. Use scale='raw'."
        )


def _notes(reports: Sequence[Report], quartile_method: str) -> list[str]:
    notes = []
    ordered = [report for report in reports if report.used not in (["mean", "sd"], ["mean"])]
    if any(report.ranks.keys() & {"q1", "q3"} for report in ordered):
        notes.append(f"Quartiles are taken to follow the {quartile_method!r} rule.")
    if any(report.family.discrete and report.method == "Monte Carlo" for report in reports):
        notes.append("Simulated summaries of counts are taken to be rounded to the last digit in their row.")
    if tied := [f"{report.whose} to {report.unit:g}" for report in ordered if report.unit != report.rounding]:
        notes.append(
            f"Ties show that values were rounded, and are taken to be: {listing(tied)}. Set this with rounding=."
        )
    if short := [report.whose for report in ordered if report.values.keys() - {*report.used}]:
        notes.append(f"In {listing(short)}, so small a sample ties some summaries to others, and those are left out.")
    return notes
