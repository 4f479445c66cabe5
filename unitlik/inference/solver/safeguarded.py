"""Many searches at once from starts that may be poor, by `BatchedNewton` with its safeguards.

They work in the coordinates that `TrustRegion` would, so they can end on a bound, at a singular covariance or at
infinity. A search is given up once its quadratic model predicts both the place and the height of a maximum that is
known, as in the clustering methods of Rinnooy Kan and Timmer (1987). One that does not settle is for `TrustRegion`.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from unitlik.errors import SearchError
from unitlik.focus.base import Focus
from unitlik.focus.reparametrised import reparametrised
from unitlik.inference.solver.cholesky import CholeskyParametrisation
from unitlik.inference.solver.geometry import in_bounds, in_frame, project, worth_projecting
from unitlik.inference.solver.newton import BatchedNewton, Differentiate, NewtonSteps, batches
from unitlik.inference.solver.search_scale import search_scale
from unitlik.inference.solver.trust_region import NO_GAIN, steps_back
from unitlik.likelihood.base import Derivatives, Likelihood
from unitlik.likelihood.capabilities import eliminated_levels
from unitlik.likelihood.wrappers import Reparametrised, Transform
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import ROUNDING, TIE

ON_ITS_WAY = 0.3
"""A search within so many standard errors of a known maximum is on its way there."""
# The share of a step's predicted gain by which it may overshoot the height of a maximum, and still be heading for it.
_OVERSHOOT = 0.25
# The Newton decrement at which a search has found its own maximum.
_SETTLED = 1e-7
_MAX_STEPS = 40
# A factor's column of 0 is a saddle that Newton's steps leave slowly, so starts are so many natural steps from it.
_OFF_ZERO = 0.1


class HasPeak(Protocol):
    @property
    def theta(self) -> Array: ...
    @property
    def loglik(self) -> float: ...


class Ends(NamedTuple):
    """Where some starts have led."""

    theta: Array
    """Beside a maximum, or the start itself if the search did not settle."""
    loglik: Array
    """The height of that maximum, or NaN."""
    known: Array
    """Whether it is one of those that were known."""
    reached: Array
    """The height to which a search had got when it ended, or NaN if it never began."""
    slopes: Array
    """The derivatives of the height in the positions of the held foci."""

    def at(self, rows: Array) -> "Ends":
        return Ends(*(each[rows] for each in self))

    def reaches(self, row: int, peak: HasPeak) -> bool:
        return bool(abs(self.loglik[row] - peak.loglik) < TIE + 2 * _SETTLED)


def peaks_of(known: Sequence[Sequence[HasPeak]], size: int) -> Array:
    """Return the parameters and height of each start's known maxima, (B, K, p + 1), padded with NaN."""
    peaks = np.full((len(known), max(map(len, known), default=0), size + 1), np.nan)
    for row, some in zip(peaks, known, strict=True):
        row[: len(some)] = np.reshape([[*each.theta, each.loglik] for each in some], (len(some), size + 1))
    return peaks


def climbed(
    likelihood: Likelihood,
    starts: Array,
    peaks: Array | None = None,
    foci: Sequence[Focus] = (),
    t: Array | None = None,
    differentiate: Differentiate | None = None,
    frame: Array | None = None,
    settled_at: float = _SETTLED,
) -> Ends:
    """Follow each start, given the `peaks_of` the maxima known to it, with any `foci` held at its row of `t`.

    `frame` is that of a maximum nearby. A search ends at a Newton decrement below `settled_at`.
    """
    count, size = starts.shape
    heights, slopes = np.full((2, count), np.nan), np.full((count, len(foci)), np.nan)
    ends = Ends(starts.copy(), heights[0], np.zeros(count, bool), heights[1], slopes)
    if not (count and likelihood.hints.smooth and likelihood.basis.size):
        return ends
    if eliminated_levels(likelihood) and differentiate is None and len(foci) < 2:
        return ends  # a whole search by elimination costs less than one dense step
    peaks = np.empty((count, 0, size + 1)) if peaks is None else peaks
    may_be_infinite = not likelihood.covariances  # a factor with no curvature may be at a saddle
    known = peaks[np.isfinite(peaks[..., -1])][:, :-1]
    inner, foci = _in_search_coordinates(likelihood, foci, known[0] if len(known) else starts[count // 2])
    transform = Transform() if inner is None else inner.transform
    if inner is not None:
        places = transform.inverse(peaks[..., :-1].reshape(-1, size)).reshape(peaks[..., :-1].shape)
        likelihood, starts, frame = inner, transform.inverse(starts), None
        peaks = np.concatenate([places, peaks[..., -1:]], axis=-1)
        differentiate = differentiate and partial(_carried, inner, differentiate)
    newton = BatchedNewton(likelihood, frame, foci, np.empty((count, 0)) if t is None else t, True, differentiate)
    newton.fresh_hessian, to_basis = True, in_frame(likelihood, frame, np.eye(size))
    for steps, settled, heading in _followed(newton, starts, peaks, to_basis, settled_at, may_be_infinite):
        ends.known[steps.which[heading]], ends.reached[steps.which] = True, steps.value
        if len(rows := steps.which[settled]):
            ends.theta[rows] = transform.natural(steps.theta[settled].clip(*likelihood.bounds))
            ends.loglik[rows], ends.slopes[rows] = (steps.value + steps.decrement / 2)[settled], steps.slopes[settled]
    return ends


def _followed(
    newton: BatchedNewton, starts: Array, peaks: Array, to_basis: Array, settled_at: float, may_be_infinite: bool
) -> Iterator[tuple[NewtonSteps, Array, Array]]:
    """Yield each step, with which searches have settled on a maximum and which are heading for a known one."""
    arrived = np.ones(len(starts), bool)
    if newton.foci:
        starts, arrived = newton.near_levels(starts, np.arange(len(starts)))
    for batch in batches(len(starts), newton.basis.shape[1]):
        wanted = np.zeros(len(starts), bool)
        wanted[batch] = arrived[batch]
        with suppress(SearchError, np.linalg.LinAlgError):  # the starts that are left go on one at a time
            for steps in newton.steps(starts, _MAX_STEPS, wanted):
                heading = _heading_for(newton, steps, peaks[steps.which], to_basis)
                close = (steps.decrement < settled_at) & ~heading
                settled = close & steps.plain & ~steps.flat
                if may_be_infinite and len(infinite := np.flatnonzero(close & steps.flat)):
                    settled[infinite] = _stay_infinite(newton, steps, infinite, to_basis)
                yield steps, settled, heading
                newton.finish(heading | settled)


def _in_search_coordinates(
    likelihood: Likelihood, foci: Sequence[Focus], near: Array
) -> tuple[Reparametrised | None, Sequence[Focus]]:
    if likelihood.covariances:
        cholesky = CholeskyParametrisation(likelihood, near, off_zero=_OFF_ZERO)
        return cholesky.likelihood, [reparametrised(focus, cholesky.likelihood, cholesky.entries) for focus in foci]
    if not (scale := search_scale(likelihood, *foci)):
        return None, foci
    inner = scale.likelihood()
    return inner, [scale.focus(focus, inner) for focus in foci]


def _stay_infinite(newton: BatchedNewton, steps: NewtonSteps, rows: Array, to_basis: Array) -> Array:
    """Return which of some searches gain nothing by coming back from infinity, and bring the others back."""
    likelihood, stay = newton.likelihood, np.ones(len(rows), bool)
    if likelihood.concave and all(focus.flat_levels for focus in newton.foci):
        return stay
    ways_back = (likelihood.neutral - steps.theta[rows]) @ to_basis
    moves = [steps_back(newton.flat_directions(row), way) for row, way in zip(rows, ways_back, strict=True)]
    owners = np.repeat(rows, [len(each) for each in moves])
    trials, valid = steps.theta[owners] + np.concatenate(moves) @ newton.basis.T, np.ones(len(owners), bool)
    if newton.foci:
        t = newton.t[steps.which[owners]]
        valid = worth_projecting(likelihood, newton.foci, trials, t, newton.weights[owners], steps.value[owners])
        if len(some := np.flatnonzero(valid)):
            trials[some], valid[some] = project(newton.foci, trials[some], t[some], newton.basis, likelihood.basis)
    valid &= in_bounds(likelihood, trials)
    heights = np.full(len(owners), -np.inf)
    heights[valid] = newton.heights(steps.which[owners[valid]], trials[valid]) if valid.any() else 0
    for place, row in enumerate(rows):
        best, here = np.argmax(np.where(owners == row, heights, -np.inf)), steps.value[row] + steps.decrement[row]
        if owners[best] == row and heights[best] > here + NO_GAIN + ROUNDING * abs(here):
            stay[place] = False
            newton.jump(row, trials[best])
    return stay


def _heading_for(newton: BatchedNewton, steps: NewtonSteps, peaks: Array, to_basis: Array) -> Array:
    """Return which steps end beside one of their peaks, (B, K, p + 1), and predict no greater height."""
    near = newton.squared_distances((peaks[..., :-1] - steps.theta[:, None]) @ to_basis) < ON_ITS_WAY**2
    gain, left = steps.decrement[:, None] / 2, peaks[..., -1] - steps.value[:, None]
    return steps.plain & (near & (left > (1 - _OVERSHOOT) * gain - TIE) & (left < 4 * gain + TIE)).any(axis=1)


def _carried(
    inner: Reparametrised, differentiate: Differentiate, which: Array, point: Array, basis: Array, order: int
) -> Derivatives:
    return inner.carried(partial(differentiate, which), point, basis, order)
