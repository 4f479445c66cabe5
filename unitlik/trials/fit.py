"""`cost_effectiveness`: from a table of patients to a fit."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unitlik.adapters.formula import callers_names
from unitlik.errors import SearchError
from unitlik.focus.resolve import check_estimable
from unitlik.focus.trials import icer, incremental_cost, incremental_effect
from unitlik.inference.solver.modes import find_modes, profiled
from unitlik.inference.solver.trust_region import Maximum
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.source import Source
from unitlik.models.trials.costs import COST_FAMILIES, CostFamily
from unitlik.models.trials.densities import EFFECT_FAMILIES
from unitlik.models.trials.likelihood import TrialLikelihood
from unitlik.models.trials.trial import Trial
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.progress import shows_progress
from unitlik.tables.cells import choose
from unitlik.tables.table import TableLike
from unitlik.trials.clusters import groups_as_clusters, with_named_clusters
from unitlik.trials.patient_table import MISSING, PatientTable
from unitlik.trials.reference import trial_reference
from unitlik.trials.results import CostEffectiveness
from unitlik.wording import number

_COST_ALIASES = {"gaussian": "normal", "log-normal": "lognormal"}
_EFFECT_ALIASES = {"continuous": "normal", "gaussian": "normal", "binomial": "binary", "bernoulli": "binary"}
_NAMED_FOCI = {"icer": icer(), "incremental_cost": incremental_cost(), "incremental_effect": incremental_effect()}


@quiet
@shows_progress
def cost_effectiveness(
    data: TableLike,
    cost: Hashable = "cost",
    effect: Hashable = "effect",
    arm: Hashable = "arm",
    control: Hashable | None = None,
    common_slope: bool = False,
    *,
    treated: Hashable | None = None,
    cluster: Hashable | list[Hashable] | None = None,
    cost_family: str = "normal",
    effect_family: str | None = None,
    missing: str = "use",
) -> CostEffectiveness:
    """Fit a trial's costs and effects together: in each arm the cost, and then the effect given the cost.

    Each arm has its own means, variances and slope of effect on cost. A unit is a patient's pair of outcomes.

    Parameters
    ----------
    data
        A table with a row per patient.
    cost, effect
        A column's name, or a formula with baseline covariates such as ``"cost ~ age + C(site)"``. The arm is
        always in the model. Covariates act alike in all arms unless the formula says ``arm * age``.
    arm
        The column with each patient's arm. Letter case and stray spaces do not count.
    control
        The arm that the other is compared with.
    common_slope
        Whether the arms share one slope of effect on cost.
    treated
        With more than two arms, the one to compare with `control`. The others stay in the fit. Leave it out to
        compare all the arms, in :meth:`CostEffectiveness.table` and the pictures.
    cluster
        The column, or list of columns, with each patient's cluster: the practice or ward that was randomised, or the
        therapy group. Intervals then allow for the clustering, and the units are the clusters. By default, groups
        given as ``by=`` that each lie in one arm are clusters too; False says that the patients are independent.
    cost_family
        "normal", "gamma" or "lognormal". The last two have a log link, and a two-part model if some costs are 0.
    effect_family
        "normal" or "binary". The default is "binary" if every effect is 0 or 1.
    missing
        "use" keeps a patient who has only one outcome, taking the other to be missing at random. "drop" leaves
        out every patient with a missing value, and "raise" refuses them. Summaries name all such patients.

    Returns
    -------
    CostEffectiveness
        Its foci are :func:`nmb`, :func:`icer` (the default), :func:`incremental_cost` and
        :func:`incremental_effect`. All compare marginal means on the original scale.

    Examples
    --------
    >>> import pandas as pd, unitlik
    >>> trial = pd.DataFrame({
    ...     "arm": ["usual"] * 5 + ["new"] * 5,
    ...     "cost": [900, 1400, 1100, 700, 1900, 2100, 1700, 2600, 1500, 2100],
    ...     "qaly": [0.61, 0.55, 0.70, 0.66, 0.58, 0.74, 0.81, 0.69, 0.72, 0.79],
    ... })
    >>> fit = unitlik.cost_effectiveness(trial, cost="cost", effect="qaly", arm="arm", control="usual")
    >>> fit.contributions(unitlik.nmb(20_000))
    <Contributions of 10 units to net benefit at k = 20,000 (new vs usual) (profile): estimate 1800>
    >>> round(fit.contributions(unitlik.icer()).estimate)
    6154
    """
    family = COST_FAMILIES[choose(cost_family, "cost_family", COST_FAMILIES, _COST_ALIASES)]
    if not isinstance(common_slope, bool | np.bool_):
        raise ValueError(f"common_slope must be True or False, not {common_slope!r}.")
    missing = choose(missing, "missing", MISSING)
    names = _cluster_names(cluster)
    table = PatientTable(data, cost, effect, arm, names, missing, callers_names())
    first, second = table.comparison(control, treated)
    costs, effects = table.outcome("cost", first), table.outcome("effect", first)
    if not family.is_normal:
        way_out = "Use cost_family='normal', whose means need no such assumption."
        table.refuse(
            costs.values < 0, f"A {family.name} cost cannot be below 0, but {table.names['cost']!r} is", way_out
        )
    not_binary = (effects.values != 0) & (effects.values != 1) & ~np.isnan(effects.values)
    if effect_family is None:
        effect_family = "normal" if not_binary.any() else "binary"
    binary = choose(effect_family, "effect_family", EFFECT_FAMILIES, _EFFECT_ALIASES) == "binary"
    table.refuse(not_binary & binary, "A binary effect must be 0 or 1, but it is not", "Use effect_family='normal'.")

    zeros = _fixed_and_zero_costs(table, costs.values, family)
    trial = Trial(table.arms, table.arm, costs, effects, family, binary, bool(common_slope), first, second, *zeros)
    likelihood = TrialLikelihood(trial, _maxima)
    for other in set(trial.compared) - {first} if likelihood.aliased.size else ():
        for request in (incremental_cost(), incremental_effect()):
            if len((focus := request.of(replace(trial, treated=other))).uses):
                check_estimable(focus, likelihood)
    clusters = table.clusters() if names else None
    source = Source(
        likelihood,
        table.rows,
        _description(table, trial),
        icer(),
        notes=(*table.notes, *_notes(likelihood)),
        unit_noun="patient",
        named_foci=_NAMED_FOCI,
        regroup=groups_as_clusters if cluster is None else None,
        own_reference=trial_reference,
    )
    return CostEffectiveness(source if clusters is None else with_named_clusters(source, *clusters))


def _cluster_names(cluster: Any) -> Sequence[Hashable]:
    if cluster is True or (isinstance(cluster, list) and not cluster):
        raise ValueError(f"cluster must name the column that holds each patient's cluster, not {cluster!r}.")
    return [] if cluster is None or cluster is False else cluster if isinstance(cluster, list) else [cluster]


def _fixed_and_zero_costs(table: PatientTable, costs: Array, family: CostFamily) -> tuple[Array, Array]:
    """Return each arm's cost if all its patients have the same, and whether it needs a two-part model."""
    each = [costs[(table.arm == arm) & ~np.isnan(costs)] for arm in range(len(table.arms))]
    fixed = np.array([own[0] if len(own) > 2 and np.ptp(own) == 0 else np.nan for own in each])
    return fixed, np.isnan(fixed) & [not family.is_normal and (own == 0).any() for own in each]


def _description(table: PatientTable, trial: Trial) -> str:
    cost, effect = (table.formulas[what].text if what in table.formulas else name for what, name in table.names.items())
    return (
        f"Cost-effectiveness, {trial.comparison}: {cost} ({'two-part ' * bool(trial.two_part.any())}"
        f"{trial.cost_family.name}), and {effect} ({'binary' if trial.binary else 'normal'}) given cost, with "
        f"{'one slope' if trial.common_slope else 'a slope per arm'}"
    )


def _notes(likelihood: TrialLikelihood) -> list[str]:
    trial = likelihood.trial
    notes = [
        f"Every patient in arm {trial.arms[each]} has the same effect, so that arm says nothing of the slope on cost."
        for each in likelihood.level_arms
    ]
    notes += [
        f"Every cost in arm {name} is {number(cost)}, so its mean cost is taken as known."
        for name, cost in zip(trial.arms, trial.fixed_cost, strict=True)
        if not np.isnan(cost)
    ]
    certain = (
        "The covariates tell exactly whether some patients have any cost. Their chances are held at 0 or 1, and the "
        "values of the logit_any_cost coefficients behind them are arbitrary."
    )
    return notes + [certain] * likelihood.certain_costs


def _maxima(likelihood: Likelihood, starts: Array, varied: Array) -> list[Maximum]:
    try:
        return find_modes(likelihood, profiled(likelihood, starts, varied), own_starts=False)
    except SearchError as error:
        raise SearchError(f"{error} Here, try fewer covariates or common_slope=True.") from error
