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
from unitlik.numerics.arrays import quiet
from unitlik.results.fit import Fit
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
        With ``params``, ``bse``, ``summary()`` and ``contributions()``.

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
    for number, each in enumerate(sources[1:], 2):
        if difference := _difference(sources[0], each):
            raise ValueError(f"Fits 1 and {number} are not of one model and the same rows. {difference}")
    return ImputedFit(_pooled(sources))


def _source(number: int, results: Any) -> Source:
    try:
        source = source_of(results)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In fit {number}: {error}") from error
    if source.imputations:
        raise ValueError(f"Fit {number} is pooled already. Pass the fits to the imputed data sets themselves.")
    return source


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
    return Source(
        MeanLikelihood([each.likelihood for each in sources]),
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
    """Joint fits learn from the units whether they share subjects, so each imputation must hear of them."""
    if isinstance(by, str):
        source.rows.column(by)  # which refuses an imputed column
    sources, units = zip(*(each.regroup(each, by) for each in source.imputations if each.regroup), strict=True)
    return _pooled(sources), units[0]
