"""One unit's curve when the other units are resampled with replacement (Efron 1979)."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from unitlik.checks.analysis import Analysis
from unitlik.checks.dropping import for_many_refits
from unitlik.checks.replicates import Replicates
from unitlik.focus.resolve import check_estimable
from unitlik.inference.curve import unit_curves
from unitlik.inference.solver.modes import AMPLE
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.chebyshev import approximate

# The numbers of Chebyshev nodes that are tried in turn.
_NODES = (9, 17, 33)
# In the log-likelihood. A band's Monte Carlo error is far larger.
_INTERPOLATION_ERROR = 2e-4
_FEW_UNITS = 10


class ResampledCurves(NamedTuple):
    original: Array
    resampled: Array
    """(resamples, grid)."""
    failures: Counter[str]


def resampled_curves(analysis: Analysis, unit: int, n_sims: int, replicates: Replicates) -> ResampledCurves:
    """Return the unit's curves on the grid. They meet at the estimate, or at the end nearest an infinite one."""
    peak, failures = analysis.curve.peak, Counter[str]()
    t = np.r_[analysis.positions, peak if np.isfinite(peak) else np.clip(peak, *analysis.span)]
    original = unit_curves(analysis.curve, analysis.units, t, np.array([unit]))[:, 0]
    profile, likelihood, resampled = analysis.profile, analysis.source.likelihood, for_many_refits(analysis)
    if profile.has_one_ridge and likelihood.n_terms >= AMPLE * likelihood.basis.shape[1]:
        # Resamples of ample data with one ridge too seldom have a second to move the band.
        resampled = replace(resampled, restarts=likelihood.starts()[:0])
    task = partial(_resampled_curve, resampled, unit, t, {})
    # The fit's robust covariance describes the real data alone, so every resample keeps its variance ratio.
    curves = np.array(list(replicates.run(task, range(n_sims), "resamples", failures))) / analysis.variance_ratio
    return ResampledCurves(original[:-1], (curves - curves[:, -1:] + original[-1])[:, :-1], failures)


def _resampled_curve(
    analysis: Analysis, unit: int, t: Array, known: dict[bytes, Array], rng: np.random.Generator
) -> Array:
    """Return the unit's curve with a resample of the other units. Of a few, most resamples are `known` already."""
    others = len(analysis.units) - 1
    times = np.insert(np.bincount(rng.integers(others, size=others), minlength=others), unit, 1)
    if others > _FEW_UNITS:
        return _curve_with(analysis, unit, t, times)
    if times.tobytes() not in known:
        known[times.tobytes()] = _curve_with(analysis, unit, t, times)
    return known[times.tobytes()]


@quiet
def _curve_with(analysis: Analysis, unit: int, t: Array, times: Array) -> Array:
    """Return the unit's curve, on the model's own scale, when each unit is counted so many times."""
    units = analysis.units
    terms = np.repeat(np.arange(len(units.of_term)), times[units.of_term])
    source = analysis.source
    unit_of_row = units.of_row(source.term_of_row)
    likelihood = source.likelihood.take(terms)
    focus = analysis.focus.take(np.repeat(np.arange(len(unit_of_row)), times[unit_of_row]))
    check_estimable(focus, likelihood)
    curve = replace(analysis, source=replace(source, likelihood=likelihood), focus=focus).model_curve
    own = np.flatnonzero(units.of_term[terms] == unit)

    def exact(at: Array) -> Array:
        return curve.terms(at)(own).sum(axis=1)

    if len(t) > 2 * _NODES[-1] and np.isfinite(t).all():
        panel = approximate(exact, t.min(), t.max(), _INTERPOLATION_ERROR, splits=0, sizes=_NODES)[0]
        if panel.resolved:
            return panel(t)
    return exact(t)
