"""Following many starts at once, to see which of them lead anywhere new.

A start is given up once its quadratic model predicts both the place and the height of a maximum that is known, as
in the clustering methods of Rinnooy Kan and Timmer (1987). Most end so after a few steps. The rest are for
`TrustRegion` to finish.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from unitlik.errors import SearchError
from unitlik.focus.base import Focus
from unitlik.inference.solver.link_scale import LinkScale
from unitlik.inference.solver.newton import BatchedNewton, Differentiate, NewtonSteps, batches
from unitlik.likelihood.base import Derivatives, Likelihood, coordinates
from unitlik.likelihood.capabilities import eliminated_levels
from unitlik.numerics.arrays import Array
from unitlik.numerics.tolerances import TIE

ON_ITS_WAY = 0.3
"""A search within so many standard errors of a known maximum is on its way there."""
# The share of a step's predicted gain by which it may overshoot the height of a maximum, and still be heading for it.
_OVERSHOOT = 0.25
# The Newton decrement at which a search has found its own maximum.
_SETTLED = 1e-7
_MAX_STEPS = 30
AMPLE = 10
"""With fewer observations than this for each parameter, maxima can have small basins, so every start is followed."""
STARTS_PER_SAMPLED = 3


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

    def at(self, rows: Array) -> "Ends":
        return Ends(*(each[rows] for each in self))

    def reaches(self, row: int, peak: HasPeak) -> bool:
        return bool(abs(self.loglik[row] - peak.loglik) < TIE + 2 * _SETTLED)


def sampled(likelihood: Likelihood, count: int, turn: int) -> Array:
    """Return which of so many starts to follow first, where others have already shown just one maximum.

    Each `turn` takes different ones. The rest are needed only if one of these leads somewhere new.
    """
    if count < 2 * STARTS_PER_SAMPLED or likelihood.n_terms < AMPLE * likelihood.basis.shape[1]:
        return np.ones(count, bool)
    # A model's trial values come in a short cycle, so a run of starts is more varied than every third.
    return np.roll(np.arange(count) < count / STARTS_PER_SAMPLED, turn * (count // STARTS_PER_SAMPLED))


def peaks_of(known: Sequence[Sequence[HasPeak]], size: int) -> Array:
    """Return the parameters and height of each start's known maxima, (B, K, p + 1), padded with NaN."""
    peaks = np.full((len(known), max(map(len, known), default=0), size + 1), np.nan)
    for row, some in zip(peaks, known, strict=True):
        row[: len(some)] = np.reshape([[*each.theta, each.loglik] for each in some], (len(some), size + 1))
    return peaks


def climbed(
    likelihood: Likelihood,
    starts: Array,
    peaks: Array,
    foci: Sequence[Focus] = (),
    t: Array | None = None,
    differentiate: Differentiate | None = None,
    frame: Array | None = None,
    settled_at: float = _SETTLED,
) -> Ends:
    """Follow each start, given the `peaks_of` the maxima known to it, with any `foci` held at its row of `t`.

    `frame` is that of a maximum nearby. A search ends at a Newton decrement below `settled_at`.
    """
    ends = Ends(starts.copy(), np.full(len(starts), np.nan), np.zeros(len(starts), bool))
    if not (len(starts) and likelihood.hints.smooth and likelihood.basis.size):
        return ends
    if eliminated_levels(likelihood) and differentiate is None and len(foci) < 2:
        return ends  # a whole search by elimination costs less than one dense step
    scale = LinkScale(likelihood) if likelihood.hints.transforms else None
    if scale is not None:
        likelihood, starts, frame = scale.likelihood(), scale.inverse(starts), None
        peaks = np.concatenate([scale.inverse(peaks[..., :-1]), peaks[..., -1:]], axis=-1)
        foci = [scale.focus(focus, likelihood) for focus in foci]
        differentiate = differentiate and partial(_on_link_scale, scale, differentiate)
    t = np.empty((len(starts), 0)) if t is None else t
    newton = BatchedNewton(likelihood, frame, foci, t, True, differentiate)
    newton.fresh_hessian, arrived = True, np.ones(len(starts), bool)
    if foci:
        starts, arrived = newton.near_levels(starts, np.arange(len(starts)))
    to_basis = coordinates(likelihood, np.eye(starts.shape[1]))
    to_basis = to_basis if frame is None else np.linalg.solve(frame, to_basis.T).T
    for batch in batches(len(starts), likelihood.basis.shape[1]):
        wanted = np.zeros(len(starts), bool)
        wanted[batch] = arrived[batch]
        with suppress(SearchError, np.linalg.LinAlgError):  # the starts that are left go on one at a time
            for steps in newton.steps(starts, _MAX_STEPS, wanted):
                heading = _heading_for(newton, steps, peaks[steps.which], to_basis)
                settled = steps.plain & (steps.decrement < settled_at) & ~heading
                ends.known[steps.which[heading]] = True
                rows, theta = steps.which[settled], steps.theta[settled].clip(*likelihood.bounds)
                ends.theta[rows] = theta if scale is None else scale.natural(theta)
                ends.loglik[rows] = (steps.value + steps.decrement / 2)[settled]
                newton.finish(heading | settled)
    return ends


def _heading_for(newton: BatchedNewton, steps: NewtonSteps, peaks: Array, to_basis: Array) -> Array:
    """Return which steps end beside one of their peaks, (B, K, p + 1), and predict no greater height."""
    near = newton.squared_distances((peaks[..., :-1] - steps.theta[:, None]) @ to_basis) < ON_ITS_WAY**2
    gain, left = steps.decrement[:, None] / 2, peaks[..., -1] - steps.value[:, None]
    return steps.plain & (near & (left > (1 - _OVERSHOOT) * gain - TIE) & (left < 4 * gain + TIE)).any(axis=1)


def _on_link_scale(
    scale: LinkScale, differentiate: Differentiate, which: Array, point: Array, basis: Array, order: int
) -> Derivatives:
    (expansion,) = scale.expand(point, basis, order)
    return expansion.chain(differentiate(which, expansion.theta, expansion.directions, order), basis.shape[1])
