"""`imputed`: one fit from the fits to several imputed data sets."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from unitlik.adapters.mice import fits_of
from unitlik.api import source_of
from unitlik.display.text import Summary
from unitlik.imputation.rows import ImputedRows
from unitlik.inference.rubin import own_estimates, pooled_estimates, rubin_reference
from unitlik.likelihood.source import Source
from unitlik.likelihood.units import Units
from unitlik.models.imputations import MeanLikelihood
from unitlik.models.trials.imputations import MeanTrialLikelihood
from unitlik.models.trials.likelihood import TrialLikelihood
from unitlik.numerics.arrays import quiet
from unitlik.results.fit import Fit
from unitlik.trials.clusters import clustered
from unitlik.trials.results import CostEffectiveness
from unitlik.wording import counted, listing


class ImputedFit(Fit):
    """Fits to multiply imputed data, pooled by :func:`unitlik.imputed`."""

    @property
    def params(self) -> pd.Series:
        """The mean of the imputations' estimates."""
        assert self.source.reported is not None
        return pd.Series(self.source.reported.params, self.source.likelihood.names, copy=True)

    @property
    def bse(self) -> pd.Series:
        """Rubin's standard errors, from the variances within and between the imputations."""
        assert self.source.reported is not None
        return pd.Series(np.sqrt(self.source.reported.covariance.diagonal()), self.source.likelihood.names)

    @quiet
    def summary(self) -> Summary:
        """Return the pooled estimates, their standard errors, and the share of each variance between imputations."""
        plain, sources = super().summary(), self.source.imputations
        within = np.mean([own_estimates(each)[1].diagonal() for each in sources], axis=0)
        assert plain.table is not None
        table = plain.table.assign(between=(1 - within / self.bse**2).round(12) + 0.0)
        return replace(plain, title="Pooled imputations", facts=plain.facts[:2], table=table)


class ImputedTrial(CostEffectiveness, ImputedFit):
    """Cost-effectiveness fits to multiply imputed data, with the tables and pictures of one such fit."""

    def _comparing(self, treated: int, control: int) -> CostEffectiveness:
        each = [CostEffectiveness(one)._comparing(treated, control).source for one in self.source.imputations]
        return ImputedTrial(_pooled(each))


@quiet
def imputed(fits: Iterable[Any] | Any) -> ImputedFit:
    """Pool one model's fits to several imputed data sets.

    A unit's curve is its mean over the imputations, divided by ``variance_ratio`` to allow for the variance between
    them. Intervals and tests follow Rubin's rules, with Barnard and Rubin's degrees of freedom.

    Parameters
    ----------
    fits
        A list of statsmodels results or unitlik's own fits, with the same rows in the same order.
        Or the results of statsmodels' ``MICE``.

    Returns
    -------
    ImputedFit
        With ``params``, ``bse``, ``summary()`` and ``contributions()``. Pooled fits of
        :func:`cost_effectiveness` also have all the methods of :class:`CostEffectiveness`.

    Examples
    --------
    >>> import pandas as pd, statsmodels.formula.api as smf, unitlik
    >>> data = pd.DataFrame({"x": [1, 2, 3, 4, 5, 6], "y": [1.2, 1.9, 3.4, 3.8, 5.3, None]})
    >>> fits = [smf.ols("y ~ x", data.fillna(draw)).fit() for draw in (5.7, 6.4, 6.1)]
    >>> round(unitlik.imputed(fits).contributions("x").estimate, 3)
    0.998
    """
    fits = fits_of(fits)
    fits = list(fits.values() if isinstance(fits, Mapping) else fits) if pd.api.types.is_list_like(fits) else []
    if len(fits) < 2:
        raise ValueError("imputed takes a list of two or more fits, one for each imputed data set, or MICE results.")
    sources = [_source(number, each) for number, each in enumerate(fits, 1)]
    of_trials = all(isinstance(each.likelihood, TrialLikelihood) for each in sources)
    sources = _with_same_zeros(sources) if of_trials else sources
    for number, each in enumerate(sources[1:], 2):
        if difference := _difference(sources[0], each):
            raise ValueError(f"Fits 1 and {number} are not of one model and the same rows. {difference}")
    return (ImputedTrial if of_trials else ImputedFit)(_pooled(sources))


def _source(number: int, results: Any) -> Source:
    try:
        source = source_of(results)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In fit {number}: {error}") from error
    if source.imputations:
        raise ValueError(f"Fit {number} is pooled already. Pass the fits to the imputed data sets themselves.")
    return source


def _with_same_zeros(sources: list[Source]) -> list[Source]:
    """Give a trial's arm a chance of no cost in every imputed data set, if it has costs of 0 in any."""
    likelihoods: list[Any] = [each.likelihood for each in sources]
    if len({(each.trial.arms, each.trial.cost_family.name) for each in likelihoods}) > 1:
        return sources
    two_part, found = np.any([each.trial.two_part for each in likelihoods], axis=0), []
    for source, own in zip(sources, likelihoods, strict=True):
        wanted = two_part & np.isnan(own.trial.fixed_cost)
        if not np.array_equal(own.trial.two_part, wanted):
            note = "An arm has costs of 0 in only some imputations, so its logit_any_cost is arbitrary in the others."
            likelihood = own.of(replace(own.trial, two_part=wanted))
            source = replace(source, likelihood=likelihood, notes=(*source.notes, note))
            source = source if source.sandwich is None else clustered(source, source.sandwich)
        found.append(source)
    return found


def _difference(first: Source, other: Source) -> str:
    """Say how two fits differ in more than the values of their data, if they do."""
    ours, theirs, labels, others = first.likelihood, other.likelihood, first.rows.labels, other.rows.labels
    if _model(first) != _model(other):
        return f"One is {_model(first)!r}, and the other {_model(other)!r}."
    if ours.names != theirs.names:
        odd = sorted(set(ours.names) ^ set(theirs.names))
        return (
            f"Only one has {listing(odd)}." if odd else "Their parameters are in another order."
        ) + " Use one formula, and give each factor the same categories."
    if ours.aliased.shape != theirs.aliased.shape:
        return "Some columns are aliased in only one, as when a category is empty. Merge the rare categories."
    if len(labels) != len(others):
        return (
            f"They use {len(labels):,} and {counted(len(others), 'row')}. Impute every variable of the model, "
            "and choose rows only by columns that were not imputed."
        )
    # Imputations that were cut from one long table share no labels, and are matched by position.
    if not labels.equals(others) and labels.isin(others).any():
        return "Their rows have other labels, or another order. Sort the data sets alike, and keep the same rows."
    if not np.array_equal(np.asarray(_grouping(first)), np.asarray(_grouping(other))):
        return "Their rows are in other groups or clusters. These must be known, and not imputed."
    return ""


def _model(source: Source) -> str:
    """Name the model without its formula, since each imputation of a response may have a column of its own."""
    return source.description.partition(":")[0] + f", {source.robust} covariance" * (source.robust is not None)


def _clusters(source: Source) -> Any:
    return source.clusters if source.sandwich is None else source.sandwich.clusters


def _grouping(source: Source) -> Any:
    return _clusters(source) if source.term_of_row is None else source.term_of_row


def _pooled(sources: Sequence[Source]) -> Source:
    first = sources[0]
    notes = list(dict.fromkeys(note for each in sources for note in each.notes))
    if not first.rows.labels.equals(sources[-1].rows.labels):
        notes.append("The data sets label their rows differently, so rows are matched by position.")
    mean = MeanTrialLikelihood if isinstance(first.likelihood, TrialLikelihood) else MeanLikelihood
    return Source(
        mean([each.likelihood for each in sources]),
        ImputedRows([each.rows for each in sources]),
        f"{first.description}, pooled over {len(sources)} imputations",
        natural_focus=first.natural_focus,
        term_of_row=first.term_of_row,
        term_labels=first.term_labels,
        reported=pooled_estimates(sources),
        robust="pooled",
        is_reml=first.is_reml,
        clusters=_clusters(first),
        notes=tuple(notes),
        converged=all(each.converged for each in sources),
        unit_noun=first.unit_noun,
        design=first.design,
        named_foci=first.named_foci,
        regroup=first.regroup and _regrouped,
        own_reference=rubin_reference,
        imputations=tuple(sources),
    )


def _regrouped(source: Source, by: Any) -> tuple[Source, Units]:
    """Joint fits and trials learn from the units which rows go together, so each imputation must hear of them."""
    for name in by if isinstance(by, list) and len(by) < len(source.rows.labels) else [by]:
        if isinstance(name, str):
            source.rows.column(name)  # which refuses an imputed column
    sources, units = zip(*(each.regroup(each, by) for each in source.imputations if each.regroup), strict=True)
    return source if sources == source.imputations else _pooled(sources), units[0]
