"""The terms' derivatives at the maximum, which all the columns of a scan share."""

import numpy as np
import pandas as pd

from unitlik.checks.analysis import Analysis
from unitlik.checks.groups.baselines import is_level, model_to_compare
from unitlik.checks.scan.sweep import NO_INFORMATION
from unitlik.inference.robust import whitening_basis
from unitlik.inference.solver.geometry import norms
from unitlik.likelihood.base import Likelihood, TermDerivatives, coordinates
from unitlik.likelihood.capabilities import (
    GroupModel,
    HasDesign,
    HasFrequencyWeights,
    HasRiskSets,
    LinearModel,
    baselines_of,
    traits_of,
)
from unitlik.likelihood.penalty_unit import data_part
from unitlik.numerics.arrays import ALL, Array, Rows, quiet

# A focus whose standard error is below this share of its step is held by a boundary.
_LEAST_ERROR = 1e-6
# A sum below this share of the sizes of its parts is 0.
_CANCELLED = 1e-7


class Scores:
    """`basis` has `size` directions that whiten the information, and then twice the baselines: levels and slopes.

    With `by_event` the terms are the events of a model with risk sets, and `times` are theirs.
    """

    def __init__(self, analysis: Analysis, by_event: bool = False) -> None:
        source, profile, focus = analysis.source, analysis.profile, analysis.focus
        self.analysis, fitted = analysis, profile.likelihood
        model, self.times, chosen = _model_to_scan(fitted, profile.peak_theta, by_event)
        self.likelihood, self.theta = model.likelihood, profile.peak_theta @ model.to_fit
        is_spread = fitted.structure.dispersion in focus.uses
        whole = fitted.basis @ profile.mode.finite_spread
        basis, gradient = whole if is_spread else whitening_basis(profile), focus.gradient(profile.peak_theta[None])[0]
        self.towards, self.size = gradient @ basis, basis.shape[1]
        if not (
            np.isfinite(profile.peak)
            and not profile.is_flat
            and _LEAST_ERROR * profile.step < norms(self.towards) < np.inf
        ):
            raise ValueError(
                f"The estimate of {focus.label} is infinite, undetermined or at a limit of its range, so its scores "
                "say nothing. Compare groups with heterogeneity(by=...)."
            )

        def reads(baseline: Array) -> bool:
            return bool(abs(gradient @ baseline) > _CANCELLED * np.abs(gradient) @ np.abs(baseline))

        levels = baselines_of(self.likelihood, focus.uses if model.likelihood is fitted else np.arange(0))
        in_fit = [model.to_fit @ each for each in levels]
        # A formula in the intercept, such as a median dose, cannot be told from the baseline.
        plain = focus.is_formula and not traits_of(fitted).several_outcomes
        own = [not (is_level(focus, each) or (plain and reads(each))) for each in in_fit]
        self.is_averaged = any(reads(each) for each, kept in zip(in_fit, own, strict=True) if kept)
        """Whether the focus also depends on the baseline, as a risk difference does."""
        self.is_level = not all(own)
        moves = [
            each / norms(coordinates(self.likelihood, each)) for each, kept in zip(levels, own, strict=True) if kept
        ]
        # A baseline hazard is one of the fit's own parameters, though it is not in its basis.
        shared = moves if isinstance(data_part(fitted), HasRiskSets) else []
        self.towards, self.size = np.r_[self.towards, np.zeros(len(shared))], self.size + len(shared)
        self.basis = np.column_stack([model.to_fit.T @ basis, *shared, *moves, *moves])
        self.n_baselines = len(moves)
        self._is_variance = bool(np.isin(focus.uses, fitted.structure.variance_parameters).all())
        self.terms = self.derivatives(self.theta, ALL)
        self.is_quadratic = isinstance(fitted, LinearModel) and not is_spread

        clusters = source.clusters if source.sandwich is None else source.sandwich.clusters
        self.clusters = None if clusters is None else pd.factorize(clusters[chosen])[0]
        self.repeats = fitted.repeats if isinstance(fitted, HasFrequencyWeights) and clusters is None else None
        self.n_observations = float(self.likelihood.n_terms if self.repeats is None else self.repeats.sum())
        if isinstance(fitted, HasDesign):  # where events are rare, each is worth about four rows
            self.n_observations = min(self.n_observations, 4 * fitted.effective_observations())

    @quiet
    def derivatives(self, theta: Array, rows: Rows) -> TermDerivatives:
        terms = self.likelihood.term_derivatives(theta, self.basis, rows)
        terms = terms._replace(design=np.require(terms.design, requirements=["C", "W", "O"]))
        if not self._is_variance:
            return terms
        # A term's information on a variance is negative where its residual is small, so each takes the average.
        counts, total = self.likelihood.counts[rows], terms.information.sum(axis=0)
        if np.linalg.eigvalsh(total)[0] < -NO_INFORMATION * np.abs(total).max():
            total = terms.score.T @ terms.score
        return terms._replace(information=np.multiply.outer(counts / counts.sum(), total))

    def count(self, codes: Array, n_bins: int) -> Array:
        """Return the number of independent units in each bin: its terms, or the clusters that reach it."""
        if self.clusters is None:
            return np.bincount(codes, self.repeats, n_bins)
        return np.bincount(pd.unique(self.clusters * n_bins + codes) % n_bins, minlength=n_bins)


def _model_to_scan(fitted: Likelihood, theta: Array, by_event: bool) -> tuple[GroupModel, Array, Rows]:
    """Return a model with independent terms, their times if they are events, and the fit's terms behind them."""
    codes, size, data = np.zeros(fitted.n_terms, int), len(theta), data_part(fitted)
    if not isinstance(data, HasRiskSets):
        return model_to_compare(fitted, codes, np.zeros(size)), np.empty(0), ALL
    if not by_event:
        return GroupModel(data.with_baseline_held(theta), codes, np.eye(size, size + 1, 1)), np.empty(0), ALL
    events, cases, times = data.by_event()
    return GroupModel(events, codes[cases], np.eye(size)), times, cases
