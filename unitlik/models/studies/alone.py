"""What each study says of its own effect, with nothing borrowed from the others."""

import numpy as np
from scipy.optimize import elementwise

from unitlik.errors import SearchError
from unitlik.models.studies.base import Studies
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.batched_newton import maximise


@quiet
def own_peaks(studies: Studies) -> Array:
    """Return the effect at which each study alone is most likely, or NaN for a silent study."""
    estimate, error = studies.guess
    peak = np.where(studies.silent, np.nan, studies.known_peaks())
    unknown = np.flatnonzero(np.isnan(peak) & ~studies.silent)
    if len(unknown):
        peak[unknown] = maximise(
            lambda at, which: studies.common(at[0], unknown[which])[0],
            estimate[None, unknown],
            2 * error[None, unknown],
            tolerance=1e-15,
            steps=40,
        )[0][0]
    return peak


@quiet
def own_intervals(studies: Studies, drop: float | Array) -> tuple[Array, Array, Array]:
    """Return each study's peak, and where its profile has dropped this far."""
    (estimate, error), peak = studies.guess, own_peaks(studies)
    speaking = np.flatnonzero(~studies.silent)
    # On a log scale, a likelihood that peaks at infinity has reached its limit long before this.
    inside = np.where(np.isinf(peak), estimate + np.sign(peak) * 60, peak)
    cut = np.zeros(len(peak))
    cut[speaking] = studies.common(inside[speaking], speaking)[0].value
    cut -= drop

    def excess(effect: Array, study: Array) -> Array:
        study = study.astype(int)
        return np.fmax(studies.common(effect, study)[0].value - cut[study], -1e6)

    ends = []
    for side, limit in zip((-1, 1), studies.effect_range, strict=True):
        end, outside = np.full(len(peak), limit), np.full(len(peak), np.nan)
        open_ = speaking[peak[speaking] != limit]
        for doubling in range(30):
            if not len(open_):
                break
            trial = np.clip(inside[open_] + side * error[open_] * 2.0 ** (doubling + 1), *studies.effect_range)
            crossed = excess(trial, open_) < 0
            outside[open_[crossed]], open_ = trial[crossed], open_[~crossed]
        closed = np.flatnonzero(~np.isnan(outside))
        if len(closed):
            bracket = np.sort([inside[closed], outside[closed]], axis=0)
            found = elementwise.find_root(excess, tuple(bracket), args=(closed,), tolerances={"fatol": 1e-10})
            if not found.success.all():
                raise SearchError("The interval of one study alone could not be found. Check that study's numbers.")
            end[closed] = found.x
        ends.append(end)
    return peak, ends[0], ends[1]
