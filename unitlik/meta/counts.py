"""Meta-analysis of estimates, of proportions and of two-by-two tables."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from unitlik.meta.model import Measure, meta_source
from unitlik.meta.results import MetaFit
from unitlik.meta.risk_priors import risk_curve
from unitlik.meta.study_table import StudyTable
from unitlik.meta.totals import refuse_pooled_estimates, refuse_summed_counts, refuse_total_labels
from unitlik.models.studies.risks import RiskDifferences, RiskRatios
from unitlik.models.studies.simple import Estimates, Proportions
from unitlik.models.studies.tables import ConditionalTables, Tables, Unconditional
from unitlik.tables.cells import choose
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
_SHORT = {
    **dict.fromkeys(["or", "log_odds_ratio"], "odds_ratio"),
    **dict.fromkeys(["rr", "log_risk_ratio", "relative_risk"], "risk_ratio"),
    "rd": "risk_difference",
}


def estimates(
    data: TableLike,
    *,
    effects: str,
    moderators: str | Sequence[str] | None = None,
    study: Hashable | None = None,
    estimate: Hashable = "estimate",
    se: Hashable = "se",
    variance: Hashable | None = None,
    check_totals: bool = True,
) -> MetaFit:
    """Pool estimates that are normal, with known standard errors.

    Parameters
    ----------
    data
        A table with a row for each study. Letter case and spacing in its column names do not matter.
    effects
        "common" for one effect in all studies, or "random" for normal effects with standard deviation ``tau``.
    moderators
        The right-hand side of a formula for the studies' mean effects, such as ``"~ dose + C(region)"``.
    study
        The column of labels. The default is "study", or the index if there is no such column.
    estimate, se, variance
        The other columns. Name `variance` if the table has squared standard errors.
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
    study_table = StudyTable(data, study)
    if check_totals:
        refuse_total_labels(study_table)
    columns = study_table.require(estimate, "estimate"), study_table.require(se if variance is None else variance, "se")
    values, spreads = map(study_table.numbers, columns)
    study_table.refuse(spreads <= 0, columns[1], "must be above 0. Correct it, or leave the study out")
    study_table.require_one_row_each()
    errors = spreads if variance is None else np.sqrt(spreads)
    if check_totals:
        refuse_pooled_estimates(study_table, values, errors)
    source = meta_source(study_table, Estimates(values, errors), Measure("estimates"), effects, moderators)
    return MetaFit(source, pd.DataFrame({"estimate": values, "se": errors}))


def proportions(
    data: TableLike,
    *,
    effects: str,
    moderators: str | Sequence[str] | None = None,
    study: Hashable | None = None,
    events: Hashable = "events",
    total: Hashable = "total",
    check_totals: bool = True,
) -> MetaFit:
    """Pool proportions by their binomial likelihoods. Studies with no events need no correction.

    The parameter ``effect`` is the logit. The default focus is ``proportion``, which under random effects
    is that of the median study.

    Parameters
    ----------
    data, effects, moderators, study, check_totals
        As for :func:`estimates`. Random effects and moderators act on the logit.
    events, total
        The columns of counts.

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
    study_table = StudyTable(data, study)
    if check_totals:
        refuse_total_labels(study_table)
    hits, trials = study_table.events_of(events, total)
    study_table.require_one_row_each()
    if check_totals:
        refuse_summed_counts(study_table, hits[None], trials[None])
    measure = Measure("proportions, on the logit scale", {"proportion": "expit(effect)", "logit": "effect"})
    source = meta_source(study_table, Proportions(hits, trials), measure, effects, moderators)
    return MetaFit(source, pd.DataFrame({"events": hits, "total": trials}))


def two_by_two(
    data: TableLike,
    *,
    effects: str,
    conditional: bool | None = None,
    measure: str = "odds_ratio",
    moderators: str | Sequence[str] | None = None,
    study: Hashable | None = None,
    treated_events: Hashable = "treated_events",
    treated_total: Hashable = "treated_total",
    control_events: Hashable = "control_events",
    control_total: Hashable = "control_total",
    check_totals: bool = True,
) -> MetaFit:
    """Pool two-by-two tables by their exact likelihoods, with no continuity correction.

    ``contributions(prior={"control_risk": ..., "treated_risk": ...})`` gives each study of a common-effect
    fit its own integrated likelihood.

    Parameters
    ----------
    data, effects, moderators, study, check_totals
        As for :func:`estimates`.
    conditional
        Whether to condition on each study's number of events, which removes its control risk exactly. This is
        the default for the odds ratio, and is not possible for the other measures. Otherwise each control
        risk is maximised, and a random effect moves the treated arm alone.
    measure
        "odds_ratio", "risk_ratio" or "risk_difference", of treated against control. For a ratio, ``effect``
        is its log, and the measure's name is a focus too.
    treated_events, treated_total, control_events, control_total
        The columns of counts.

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
    study_table = StudyTable(data, study)
    if check_totals:
        refuse_total_labels(study_table)
    counts = (
        *study_table.events_of(treated_events, treated_total, "treated_"),
        *study_table.events_of(control_events, control_total, "control_"),
    )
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
    names = ["treated_events", "treated_total", "control_events", "control_total"]
    return MetaFit(
        meta_source(study_table, tables, scale, effects, moderators, own_curve=risk_curve),
        pd.DataFrame(np.transpose(counts), columns=names),
    )
