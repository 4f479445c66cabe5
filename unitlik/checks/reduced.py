"""A source with fewer terms or new data, and with nothing left in it that belongs to the old."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from unitlik.inference.profile import Profile
from unitlik.inference.robust import whitening_basis
from unitlik.inference.rubin import pooled_estimates
from unitlik.likelihood.base import Likelihood
from unitlik.likelihood.capabilities import HasResidualScale, traits_of
from unitlik.likelihood.source import DataRows, Reported, Source
from unitlik.likelihood.units import Units
from unitlik.likelihood.wrappers import Subset, Wrapper
from unitlik.numerics.arrays import Array, quiet

# A formula gave the fit's scale if it reproduces it to this share.
_SAME_SCALE = 1e-5


class KeptRows(DataRows):
    """Some of the rows that a fit used."""

    def __init__(self, whole: DataRows, kept: Array) -> None:
        positions = kept if whole.positions is None else whole.positions[kept]
        super().__init__(whole.labels[kept], None, positions, whole.n_original)
        self.whole, self.labelled, self._kept = whole, whole.labelled, kept

    @property
    def responses(self) -> frozenset[Hashable] | None:  # type: ignore[override]
        return self.whole.responses

    def variables(self) -> dict[Hashable, pd.Series]:
        return {name: column.iloc[self._kept] for name, column in self.whole.variables().items()}

    def frame(self) -> pd.DataFrame | None:
        return self.whole.frame()


class Selection:
    """What stays when some units go: the positions of its units, its terms and its data rows."""

    def __init__(self, source: Source, units: Units, dropped: Array) -> None:
        stays = np.ones(len(units), bool)
        stays[dropped] = False
        if not stays.any():
            raise ValueError("That would drop every unit. Keep at least one.")
        self.whole, self.whole_units = source, units
        self.kept, self.terms = np.flatnonzero(stays), np.flatnonzero(stays[units.of_term])
        self.rows = self.terms
        if source.term_of_row is not None:
            self.rows = np.flatnonzero(stays[units.of_term][source.term_of_row])
        codes = None if units.codes is None else (np.cumsum(stays) - 1)[units.codes[self.terms]]
        self.units = Units(units.labels[self.kept], codes, units.sizes[self.kept], units.noun)

    def source(self, likelihood: Likelihood) -> Source:
        """Return the source of a likelihood of the kept terms. Its scale and covariance are still the whole's."""
        whole, terms, of_row = self.whole, self.terms, self.whole.term_of_row
        return replace(
            whole,
            likelihood=likelihood,
            rows=KeptRows(whole.rows, self.rows),
            term_of_row=None if of_row is None else np.searchsorted(terms, of_row[self.rows]),
            term_labels=None if whole.term_labels is None else whole.term_labels[terms],
            clusters=None if whole.clusters is None else whole.clusters[terms],
            sandwich=whole.sandwich and whole.sandwich.take(terms),
            alone=whole.alone and partial(_kept_alone, whole.alone, self.whole_units, self.kept),
        )


def _kept_alone(alone: Callable[..., Any], whole: Units, kept: Array, focus: Any, _: Units) -> pd.DataFrame | None:
    table = alone(focus, whole)
    return None if table is None else table.iloc[kept]


def portable(source: Source) -> Source:
    """Return the source without the user's data frame and formula, which workers neither need nor can receive."""
    rows, imputations = DataRows(pd.RangeIndex(len(source.rows.labels))), tuple(map(portable, source.imputations))
    source = replace(source, design=None, own_prediction=None, regroup=None, alone=None)
    return replace(source, rows=rows, imputations=imputations)


def held_dispersion(likelihood: Likelihood, terms: Array) -> Likelihood:
    """Return some terms with the dispersion fixed. They still have estimates where they fit perfectly."""
    basis, structure = likelihood.basis, likelihood.structure
    fixed = Wrapper(
        likelihood, basis=basis[:, basis[structure.dispersion] == 0], structure=replace(structure, dispersion=None)
    )
    return Subset(fixed, terms)


@quiet
def refreshed(source: Source, old: Source, profile: Profile, old_ratio: Callable[[], float]) -> Source:
    """Return `source` with the scale, covariance and degrees of freedom that a fresh fit would report.

    `old_ratio` gives the variance ratio of the `old` source, which is kept where it cannot be made again.
    """
    if source.imputations:
        return replace(source, reported=pooled_estimates(source.imputations), converged=True)
    likelihood, theta = source.likelihood, profile.mode.theta
    scale, notes = _new_scale(old, likelihood, theta)
    reported = old.reported
    if reported is not None:
        spread = likelihood.basis @ profile.mode.spread
        observations = float(likelihood.counts.sum())
        correction = 1.0 if likelihood.structure.dispersion is None else observations / _residual_df(likelihood)
        covariance = spread @ spread.T * correction
        df = reported.df + _residual_df(likelihood) - _residual_df(old.likelihood)
        if source.sandwich is not None:
            basis = whitening_basis(profile)
            meat, own_df = source.sandwich.covariance(likelihood.term_derivatives(theta, basis), likelihood.counts)
            covariance = basis @ meat @ basis.T
            df = df if own_df is None or reported.df == np.inf else own_df
        elif source.robust is not None:
            covariance *= old_ratio()
            notes += (
                f"The {source.robust} covariance cannot be made again, so the interval keeps the original fit's "
                f"ratio of variances, {old_ratio():.3g}. Fit again to renew it.",
            )
        else:
            covariance *= scale
        size = len(reported.params)
        reported = Reported(theta[:size].copy(), covariance[:size, :size], df)
    notes = tuple(dict.fromkeys(source.notes + notes))
    return replace(source, reported=reported, quasi_scale=scale, converged=True, notes=notes)


def _residual_df(likelihood: Likelihood) -> float:
    return float(likelihood.counts.sum()) - likelihood.basis.shape[1] + (likelihood.structure.dispersion is not None)


def is_quasi(source: Source) -> bool:
    """Whether the fit states a variance but no distribution."""
    return source.quasi_scale != 1 or traits_of(source.likelihood).quasi


def _new_scale(old: Source, likelihood: Likelihood, theta: Array) -> tuple[float, tuple[str, ...]]:
    """Estimate a quasi-likelihood's scale by whichever formula gave the old one."""
    if not is_quasi(old):
        return 1.0, ()
    if isinstance(old.likelihood, HasResidualScale) and isinstance(likelihood, HasResidualScale) and old.reported:
        matches = np.abs(_scales(old.likelihood, old.reported.params) / old.quasi_scale - 1)
        if matches.min() < _SAME_SCALE:
            scale = float(_scales(likelihood, theta)[matches.argmin()])
            if not 0 < scale < np.inf:
                raise ValueError("The units that remain leave no residuals to estimate the scale from. Drop fewer.")
            return scale, ()
    return old.quasi_scale, (f"The scale stays at the original fit's, {old.quasi_scale:.3g}.",)


def _scales(likelihood: Likelihood, theta: Array) -> Array:
    """Return Pearson's and the deviance's estimates, each without and with weightless rows in the count."""
    assert isinstance(likelihood, HasResidualScale)
    df = _residual_df(likelihood) + np.array([0, (likelihood.counts == 0).sum()])
    return np.outer(likelihood.residual_sums(theta), 1 / df).ravel()
