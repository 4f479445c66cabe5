"""Meta-analysis of effects that have no unit: correlations, and standardised differences of means."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from scipy import special

from unitlik.meta.columns import Columns, by_arm
from unitlik.meta.model import Measure, meta_source
from unitlik.meta.results import MetaFit
from unitlik.meta.summary_table import read_arms, refuse_total_arms
from unitlik.meta.totals import read_studies, refuse_pooled_arms
from unitlik.models.studies.standardised import Correlations, StandardisedDifferences
from unitlik.tables.headings import ARMS
from unitlik.tables.table import TableLike

# tanh, in a form that a focus knows to be monotone.
_CORRELATION = Measure(
    "correlations, as Fisher's z", {"correlation": "2 * expit(2 * effect) - 1", "fisher_z": "effect"}
)
_DIFFERENCE = Measure("standardised mean differences", {"standardised_difference": "effect", "smd": "effect"})
_LARGEST_DIFFERENCE = 1000


def correlations(
    data: TableLike,
    *,
    effects: str,
    moderators: str | Sequence[str] | None = None,
    cluster: Hashable | None = None,
    within: str = "random",
    study: Hashable | None = None,
    correlation: Hashable | None = None,
    n: Hashable | None = None,
    t: Hashable | None = None,
    predictors: Hashable | None = None,
    check_totals: bool = True,
) -> MetaFit:
    """Pool Pearson's correlations by their exact likelihoods in normal samples.

    The parameter ``effect`` is Fisher's z. The default focus is ``correlation``, which under random effects is
    that of the median study.

    Parameters
    ----------
    data, effects, moderators, cluster, within, study, check_totals
        As for :func:`estimates`.
    correlation, n
        The columns, if their headings do not say so, as "r" and "N" do.
    t
        In place of `correlation`, the column of its t statistics.
    predictors
        For partial correlations, the column with each regression's number of predictors, this one included.

    Returns
    -------
    MetaFit

    Examples
    --------
    >>> import unitlik
    >>> table = {"study": ["A", "B", "C"], "r": [0.21, 0.45, 0.38], "n": [40, 25, 112]}
    >>> round(unitlik.meta.correlations(table, effects="common").contributions().estimate, 2)
    0.35
    """
    study_table = read_studies(data, study, cluster, check_totals)
    columns = Columns(study_table, {"correlation": correlation, "n": n})
    sizes = study_table.counts(size_column := columns.require("n"), 4)
    held = 0 if predictors is None else study_table.counts(study_table.require(predictors, "predictors"), 1) - 1
    study_table.refuse(sizes - held < 4, size_column, "must be at least 3 more than the predictors. Correct one")
    if t is None:
        r = study_table.numbers(column := columns.require("correlation"))
    else:
        statistics = study_table.numbers(column := study_table.require(t, "t"))
        r = statistics / np.sqrt(statistics**2 + sizes - held - 2)
    study_table.refuse(np.abs(r) >= 1, column, "must give a correlation between -1 and 1. Correct it, or leave it out")
    study_table.require_one_row_each()
    if check_totals:
        refuse_pooled_arms(study_table, sizes[None], r[None])
    source = meta_source(study_table, Correlations(r, sizes - held), _CORRELATION, effects, moderators, within=within)
    return MetaFit(source, pd.DataFrame({"n": sizes, "correlation": r}), _CORRELATION, moderators)


def standardised_differences(
    data: TableLike,
    *,
    effects: str,
    moderators: str | Sequence[str] | None = None,
    cluster: Hashable | None = None,
    within: str = "random",
    control: Hashable | None = None,
    study: Hashable | None = None,
    arm: Hashable | None = None,
    n: Hashable | None = None,
    mean: Hashable | None = None,
    sd: Hashable | None = None,
    se: Hashable | None = None,
    d: Hashable | None = None,
    g: Hashable | None = None,
    check_totals: bool = True,
) -> MetaFit:
    """Pool standardised mean differences by their exact, noncentral t, likelihoods.

    ``effect`` is treated less control, in the standard deviations that a study's two normal arms share.

    Parameters
    ----------
    data
        Each arm's ``n``, ``mean`` and ``sd``, laid out as for :func:`summaries`. Or a row for each study, with
        ``treated_n``, ``control_n`` and either ``d`` or ``g``.
    effects, moderators, cluster, within, study, check_totals
        As for :func:`estimates`.
    control, arm, n, mean, sd, se
        As for :func:`summaries`.
    d, g
        The column of Cohen's d, or of Hedges's g, which is d with its bias removed.

    Returns
    -------
    MetaFit

    Examples
    --------
    >>> import unitlik
    >>> table = {
    ...     "study": ["A", "B"],
    ...     "treated": ["12.9 ± 2.4", "55 ± 11"],
    ...     "treated n": [22, 40],
    ...     "control": ["10.2 ± 2.1", "49 ± 13"],
    ...     "control n": [20, 38],
    ... }
    >>> unitlik.meta.standardised_differences(table, effects="common").params.round(2).to_dict()
    {'effect': 0.72}
    """
    study_table = read_studies(data, study, cluster, check_totals)
    names = by_arm({"n": n, "mean": mean, "sd": sd, "se": se}, study_table)
    columns = Columns(study_table, names | {"d": d, "g": g}, moderators=moderators)
    ready = [key for key, name in {"d": d, "g": g}.items() if name is not None]
    if not ready and not columns.has_arms("mean") and columns.find("mean") is None:
        ready = [key for key in ("d", "g") if columns.find(key) is not None]
    if ready:
        way_out = "Name both arms' columns, as in n=('treated', 'control')."
        sizes = np.array([study_table.counts(columns.require(f"{each}_n", way_out), 2) for each in ARMS])
        difference, half = study_table.numbers(columns.require(ready[0])), sizes.sum(axis=0) / 2 - 1
        difference = difference * (np.sqrt(half) / special.poch(half - 0.5, 0.5) if ready[0] == "g" else 1)
        study_table.require_one_row_each()
        if check_totals:
            refuse_pooled_arms(study_table, sizes, np.array([difference, np.nan * difference]))
        reports = pd.DataFrame({"treated_n": sizes[0], "control_n": sizes[1]})
    else:
        arms = read_arms(columns, arm, control, needed=("mean", "sd"))
        if arms.treated is None:
            raise ValueError("A standardised difference needs two arms. Name their column with arm=, or give pairs.")
        if check_totals:
            refuse_total_arms(arms)
        study_table, reports = arms.study_table, arms.summaries[["n", "mean", "sd"]]
        sizes, means, sds = reports.to_numpy()[arms.order.reshape(-1, 2)[:, ::-1]].T
        with np.errstate(all="ignore"):
            difference = (means[0] - means[1]) / np.sqrt(((sizes - 1) * sds**2).sum(axis=0) / (sizes.sum(axis=0) - 2))
        reports = reports.assign(arm=np.where(arms.treated, *ARMS))
    for place in np.flatnonzero(~(np.abs(difference) < _LARGEST_DIFFERENCE))[:1]:
        raise ValueError(
            f"The arms in {study_table.place(int(np.argmax(study_table.codes == place)))} have next to no spread, so "
            "their difference cannot be standardised. Check the sds, or leave the study out."
        )
    studies = StandardisedDifferences(difference, *sizes)
    source = meta_source(study_table, studies, _DIFFERENCE, effects, moderators, within=within)
    return MetaFit(source, reports, _DIFFERENCE, moderators)
