"""Meta-analysis of counts: proportions, two-by-two tables and rates."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from unitlik.meta.columns import Columns
from unitlik.meta.model import Measure, meta_source
from unitlik.meta.results import MetaFit
from unitlik.meta.risk_priors import risk_curve
from unitlik.meta.totals import read_studies, refuse_summed_counts, refuse_summed_rates
from unitlik.models.studies.base import Studies
from unitlik.models.studies.rates import RateRatios, Rates
from unitlik.models.studies.risks import RiskDifferences, RiskRatios
from unitlik.models.studies.simple import Proportions
from unitlik.models.studies.tables import ConditionalTables, Tables, Unconditional
from unitlik.tables.cells import choose
from unitlik.tables.headings import ARMS
from unitlik.tables.table import TableLike

MAX_CONDITIONAL_EVENTS = 20_000_000
_MEASURES: dict[str, tuple[type[Tables], Measure]] = {
    "odds_ratio": (
        Unconditional,
        Measure("log odds ratios", {"log_odds_ratio": "effect", "odds_ratio": "exp(effect)"}),
    ),
    "risk_ratio": (RiskRatios, Measure("log risk ratios", {"log_risk_ratio": "effect", "risk_ratio": "exp(effect)"})),
    "risk_difference": (RiskDifferences, Measure("risk differences", {"risk_difference": "effect"})),
}
_CELLS = ("treated_events", "treated_total", "control_events", "control_total")
_SHORT = {
    **dict.fromkeys(["or", "log_odds_ratio"], "odds_ratio"),
    **dict.fromkeys(["rr", "log_risk_ratio", "relative_risk"], "risk_ratio"),
    "rd": "risk_difference",
}


def proportions(
    data: TableLike,
    *,
    effects: str,
    moderators: str | Sequence[str] | None = None,
    cluster: Hashable | None = None,
    within: str = "random",
    study: Hashable | None = None,
    events: Hashable | None = None,
    total: Hashable | None = None,
    check_totals: bool = True,
) -> MetaFit:
    """Pool proportions by their binomial likelihoods. Studies with no events need no correction.

    The parameter ``effect`` is the logit. The default focus is ``proportion``, which under random effects
    is that of the median study.

    Parameters
    ----------
    data, effects, moderators, cluster, within, study, check_totals
        As for :func:`estimates`. Random effects and moderators act on the logit.
    events, total
        The columns of counts, if their headings do not say so. One column may hold both, as in "12/50".

    Returns
    -------
    MetaFit

    Examples
    --------
    >>> import unitlik
    >>> table = {"study": ["A", "B", "C"], "events": [0, 3, 2], "total": [30, 50, 20]}
    >>> unitlik.meta.proportions(table, effects="common").contributions()
    <Contributions of 3 units to proportion (profile): estimate 0.05>
    """
    study_table = read_studies(data, study, cluster, check_totals)
    hits, trials = Columns(study_table, {"events": events, "total": total}).counts()
    study_table.require_one_row_each()
    if check_totals:
        refuse_summed_counts(study_table, hits[None], trials[None])
    measure = Measure("proportions, on the logit scale", {"proportion": "expit(effect)", "logit": "effect"})
    source = meta_source(study_table, Proportions(hits, trials), measure, effects, moderators, within=within)
    return MetaFit(source, pd.DataFrame({"events": hits, "total": trials}), measure, moderators)


def two_by_two(
    data: TableLike,
    *,
    effects: str,
    conditional: bool | None = None,
    measure: str = "odds_ratio",
    moderators: str | Sequence[str] | None = None,
    cluster: Hashable | None = None,
    within: str = "random",
    study: Hashable | None = None,
    treated_events: Hashable | None = None,
    treated_total: Hashable | None = None,
    control_events: Hashable | None = None,
    control_total: Hashable | None = None,
    treated_nonevents: Hashable | None = None,
    control_nonevents: Hashable | None = None,
    check_totals: bool = True,
) -> MetaFit:
    """Pool two-by-two tables by their exact likelihoods, with no continuity correction.

    ``contributions(prior={"control_risk": ..., "treated_risk": ...})`` gives each study of a common-effect
    fit its own integrated likelihood.

    Parameters
    ----------
    data, effects, moderators, cluster, within, study, check_totals
        As for :func:`estimates`.
    conditional
        Whether to condition on each study's number of events, which removes its control risk exactly. This is
        the default for the odds ratio, and is not possible for the other measures. Otherwise each control
        risk is maximised, and a random effect moves the treated arm alone.
    measure
        "odds_ratio", "risk_ratio" or "risk_difference", of treated against control. For a ratio, ``effect``
        is its log, and the measure's name is a focus too.
    treated_events, treated_total, control_events, control_total
        The columns of counts, if their headings do not say so. One column may hold an arm, as in "12/50".
    treated_nonevents, control_nonevents
        In place of the totals, the columns of those who had no event.

    Returns
    -------
    MetaFit

    Examples
    --------
    >>> import unitlik
    >>> table = {
    ...     "study": ["A", "B", "C"],
    ...     "treated_events": [3, 0, 0],
    ...     "treated_total": [40, 25, 10],
    ...     "control_events": [9, 2, 0],
    ...     "control_total": [42, 25, 40],
    ... }
    >>> unitlik.meta.two_by_two(table, effects="common").contributions("odds_ratio").conf_int()
    (0.053074, 0.838118)
    """
    kind, scale = _MEASURES[choose(measure, "measure", _MEASURES, _SHORT)]
    if conditional not in (None, True, False):
        raise TypeError(f"conditional must be True or False, not {conditional!r}.")
    if conditional and kind is not Unconditional:
        raise ValueError("Only the odds ratio has a conditional likelihood. Leave conditional out for this measure.")
    if cluster is not None and (kind is RiskDifferences or (kind is Unconditional and conditional is False)):
        raise ValueError("cluster takes the conditional odds ratio or the risk ratio. Choose one of those.")
    study_table = read_studies(data, study, cluster, check_totals)
    names = dict(zip(_CELLS, (treated_events, treated_total, control_events, control_total), strict=True))
    names |= {"treated_nonevents": treated_nonevents, "control_nonevents": control_nonevents}
    columns = Columns(study_table, names)
    counts = (*columns.counts("treated"), *columns.counts("control"))
    study_table.require_one_row_each()
    if check_totals:
        refuse_summed_counts(study_table, np.array(counts[::2]), np.array(counts[1::2]))
    tables = kind(*counts)
    if kind is Unconditional:
        conditional = conditional is None or conditional
        scale = scale._replace(description=f"{scale.description} ({'un' * (not conditional)}conditional)")
    if conditional:
        if np.ptp(tables.possible, axis=0).sum() > MAX_CONDITIONAL_EVENTS:
            raise ValueError(
                f"The conditional likelihood is limited to {MAX_CONDITIONAL_EVENTS:,} events in all. "
                "Pass conditional=False, which differs little for counts this large."
            )
        tables = ConditionalTables(*counts)
    source = meta_source(study_table, tables, scale, effects, moderators, within=within, own_curve=risk_curve)
    return MetaFit(source, pd.DataFrame(np.transpose(counts), columns=_CELLS), scale, moderators)


def rates(
    data: TableLike,
    *,
    effects: str,
    moderators: str | Sequence[str] | None = None,
    cluster: Hashable | None = None,
    within: str = "random",
    study: Hashable | None = None,
    events: Hashable | None = None,
    time: Hashable | None = None,
    treated_events: Hashable | None = None,
    treated_time: Hashable | None = None,
    control_events: Hashable | None = None,
    control_time: Hashable | None = None,
    check_totals: bool = True,
) -> MetaFit:
    """Pool events over person-time by their Poisson likelihoods, with no continuity correction.

    With one arm, ``effect`` is the log rate and the default focus is ``rate``, for each unit of time. With two, it is
    the log rate ratio and the default focus is ``rate_ratio``. Each study's control rate is conditioned away.

    Parameters
    ----------
    data, effects, moderators, cluster, within, study, check_totals
        As for :func:`estimates`.
    events, time
        The columns for one arm, if their headings do not say so.
    treated_events, treated_time, control_events, control_time
        Those for two arms.

    Returns
    -------
    MetaFit

    Examples
    --------
    >>> import unitlik
    >>> table = {"study": ["A", "B", "C"], "events": [0, 7, 3], "person-years": [120.5, 610, 269.5]}
    >>> unitlik.meta.rates(table, effects="common").contributions()
    <Contributions of 3 units to rate (profile): estimate 0.01>
    """
    study_table = read_studies(data, study, cluster, check_totals)
    keywords = [f"{arm}{each}" for arm in ("", "treated_", "control_") for each in ("events", "time")]
    names = dict(zip(keywords, (events, time, treated_events, treated_time, control_events, control_time), strict=True))
    columns = Columns(study_table, names)
    two_arms = events is None and time is None and columns.has_arms("events", "time")
    reports = {}
    for arm in [f"{each}_" for each in ARMS] if two_arms else [""]:
        reports[f"{arm}events"] = study_table.counts(columns.require(f"{arm}events"), 0)
        reports[f"{arm}time"] = study_table.positive(columns.require(f"{arm}time"))
    study_table.require_one_row_each()
    counts, times = np.array([*reports.values()])[::2], np.array([*reports.values()])[1::2]
    if check_totals:
        refuse_summed_rates(study_table, counts, times)
    studies: Studies = Rates(counts[0], times[0])
    measure = Measure("rates, on the log scale", {"rate": "exp(effect)", "log_rate": "effect"})
    if two_arms:
        studies = RateRatios(counts[0], counts.sum(axis=0), np.log(times[0] / times[1]))
        measure = Measure("log rate ratios", {"rate_ratio": "exp(effect)", "log_rate_ratio": "effect"})
    source = meta_source(study_table, studies, measure, effects, moderators, within=within)
    return MetaFit(source, pd.DataFrame(reports), measure, moderators)
