"""What each study says of its own effect, with nothing borrowed from the others."""

import numpy as np
from scipy.optimize import elementwise

from unitlik.errors import SearchError
from unitlik.models.studies.base import PLATEAU, Studies
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.batched_newton import maximise

_PEAK_CONVERGED = 1e-15
"""The Newton decrement at a study's own peak."""
_END_CONVERGED = 1e-10
"""The error in log-likelihood at an end of a study's own interval."""
_LEVEL = 1e-3
"""A curve is level if doubling the distance changes its height above the cut by less than this share."""


@quiet
def own_peaks(studies: Studies) -> Array:
    """Return the effect at which each study alone is most likely, or NaN for an uninformative study."""
    estimate, error = studies.guess
    peak = np.where(studies.uninformative, np.nan, studies.known_peaks())
    unknown = np.flatnonzero(np.isnan(peak) & ~studies.uninformative)
    if len(unknown):
        peak[unknown] = maximise(
            lambda at, which: studies.common(at[0], unknown[which])[0],
            estimate[None, unknown],
            2 * error[None, unknown],
            tolerance=_PEAK_CONVERGED,
            steps=40,
        )[0][0]
    return peak


def _at_peaks(studies: Studies, peak: Array) -> tuple[Array, Array]:
    """Return a finite effect at which each study is at its highest, and its log-likelihood there."""
    informative, height = np.flatnonzero(~studies.uninformative), np.zeros(len(peak))
    inside = np.where(np.isinf(peak), studies.guess[0] + np.sign(peak) * PLATEAU, peak)
    height[informative] = studies.common(inside[informative], informative)[0].value
    return inside, height


@quiet
def own_heights(studies: Studies) -> Array:
    return _at_peaks(studies, own_peaks(studies))[1]


@quiet
def own_intervals(studies: Studies, drop: float | Array) -> tuple[Array, Array, Array]:
    """Return each study's peak, and where its profile has dropped this far."""
    error, peak, informative = studies.guess[1], own_peaks(studies), np.flatnonzero(~studies.uninformative)
    inside, height = _at_peaks(studies, peak)
    cut = height - drop

    def excess(effect: Array, study: Array) -> Array:
        study = study.astype(int)
        return np.fmax(studies.common(effect, study)[0].value - cut[study], -1e6)

    ends = []
    for side, limit in zip((-1, 1), studies.effect_range, strict=True):
        end, outside = np.full(len(peak), limit), np.full(len(peak), np.nan)
        open_, last = informative[peak[informative] != limit], np.full(len(peak), np.inf)
        for doubling in range(30):
            if not len(open_):
                break
            trial = np.clip(inside[open_] + side * error[open_] * 2.0 ** (doubling + 1), *studies.effect_range)
            above = excess(trial, open_)
            # A curve that has fallen and then levels off, as a ratio of uncertain means does, has no end.
            level = (np.abs(above - last[open_]) < _LEVEL * above) & (above < 0.9 * (height - cut)[open_])
            outside[open_[above < 0]], last[open_] = trial[above < 0], above
            open_ = open_[(above >= 0) & ~level]
        closed = np.flatnonzero(~np.isnan(outside))
        if len(closed):
            bracket = np.sort([inside[closed], outside[closed]], axis=0)
            found = elementwise.find_root(excess, tuple(bracket), args=(closed,), tolerances={"fatol": _END_CONVERGED})
            if not found.success.all():
                raise SearchError("The interval of one study alone could not be found. Check that study's numbers.")
            end[closed] = found.x
        ends.append(end)
    return peak, ends[0], ends[1]
