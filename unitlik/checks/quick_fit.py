"""The maxima of many simulated data sets at once, each to a thousandth of a standard error.

A replicate starts beside its maximum, so a few steps of `BatchedNewton` find it, the first of them with the real
fit's curvature. Its other starts are screened in the same way. Any that this leaves in doubt gets the full search.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from unitlik.errors import SearchError
from unitlik.inference.solver.geometry import norms
from unitlik.inference.solver.modes import AMPLE, STARTS_PER_SAMPLED, find_modes
from unitlik.inference.solver.newton import BatchedNewton, Differentiate
from unitlik.inference.solver.safeguarded import climbed, peaks_of
from unitlik.likelihood.base import Derivatives, Likelihood
from unitlik.likelihood.capabilities import HasPairing, LinearModel, eliminated_levels, paired
from unitlik.numerics.arrays import Array, quiet

# The last Newton decrement, in squared standard errors, may be this times the squared number of terms, within limits.
_DECREMENT_PER_SQUARED_TERM = 1e-8
_LEAST_DECREMENT, _MOST_DECREMENT = 1e-5, 1e-2
_CHORD_STEPS, _MAX_STEPS = 2, 30
# An estimate whose standard error is this many natural lengths may be on its way to infinity.
_DOUBTFUL = 30
# The most terms and data sets that are fitted together. Unpaired ones share only the solver's own work.
_TERMS_AT_ONCE, _MOST_PAIRED, _MOST_UNPAIRED = 2**15, 25, 8


class Estimate(NamedTuple):
    theta: Array
    loglik: float
    spread: Array
    """(p, r): directions that whiten the information."""


class SharedDesign(NamedTuple):
    """The real fit, from which simulated data sets differ only in their responses."""

    likelihood: Likelihood
    frame: Array | None = None
    """That of its maximum."""
    has_one_mode: bool = False


def batch_size(likelihood: Likelihood) -> int:
    """Return how many replicates of a likelihood to fit together."""
    width = max(likelihood.n_terms, len(likelihood.parameters) ** 2 // 8)
    most = _MOST_PAIRED if isinstance(likelihood, HasPairing) else _MOST_UNPAIRED
    return int(np.clip(_TERMS_AT_ONCE // width, 1, most))


def quick_fit(likelihood: Likelihood) -> Estimate:
    return quick_fits([likelihood])[0]


@quiet
def quick_fits(
    replicates: Sequence[Likelihood], design: SharedDesign | None = None, heights_only: bool = False
) -> list[Estimate]:
    """Return each replicate's maximum. With no `design`, the first stands for the real fit.

    If the `heights_only` are wanted, Newton's steps may follow an estimate of a concave likelihood towards infinity.
    """
    model, frame, has_one_mode = design or SharedDesign(replicates[0])
    # Ample data that are drawn from a model with one maximum seldom have another, so a few starts are a check enough.
    few_starts = has_one_mode and model.counts.sum() >= AMPLE * model.basis.shape[1]
    one_in, own = STARTS_PER_SAMPLED if few_starts else 1, model.starts()
    starts = [each.starts() for each in replicates] if len(own) >= one_in else [own[:0]] * len(replicates)
    starts = [each[: len(each) // one_in] for each in starts]
    found: dict[int, Estimate] = {}
    # The general solver eliminates a large factor's levels, which is quicker than any batch of dense Hessians.
    if model.hints.smooth and model.basis.size and not eliminated_levels(model):
        differentiate = partial(_derivatives, replicates)
        with suppress(SearchError, np.linalg.LinAlgError):
            near = _nearest_maxima(replicates, model, frame, differentiate, heights_only and model.concave)
            for number in _in_doubt(near, replicates, starts, model, differentiate):
                del near[number]
            found = near
    return [found.get(k) or _searched(each, len(starts[k]) > 0) for k, each in enumerate(replicates)]


def _nearest_maxima(
    replicates: Sequence[Likelihood],
    model: Likelihood,
    frame: Array | None,
    differentiate: Differentiate,
    any_far: bool,
) -> dict[int, Estimate]:
    linear = isinstance(model, LinearModel)
    starts = [cast(LinearModel, each).least_squares_estimate() if linear else each.start for each in replicates]
    # With more data, a Newton step from further away lands as close.
    close = np.clip(_DECREMENT_PER_SQUARED_TERM * model.n_terms**2, _LEAST_DECREMENT, _MOST_DECREMENT)
    newton, found = BatchedNewton(model, frame, safeguarded=True, differentiate=differentiate), {}
    newton.fresh_hessian, longest = linear or frame is None, np.inf if any_far else _DOUBTFUL * norms(model.basis)
    for count, steps in enumerate(newton.steps(np.array(starts), _MAX_STEPS), 1):
        done = (steps.plain | (steps.flat & any_far)) & (steps.decrement < close) & newton.fresh_hessian
        theta = steps.theta.clip(*model.bounds)
        for row, spread in zip(np.flatnonzero(done), newton.spreads(done), strict=True):
            if (norms(spread) <= longest).all():
                found[int(steps.which[row])] = Estimate(theta[row], steps.value[row] + steps.decrement[row] / 2, spread)
        newton.finish(done)
        newton.fresh_hessian |= count >= _CHORD_STEPS
    return found


def _in_doubt(
    found: dict[int, Estimate],
    replicates: Sequence[Likelihood],
    starts: Sequence[Array],
    model: Likelihood,
    differentiate: Differentiate,
) -> set[int]:
    """Return the replicates with a start that does not lead to the maximum that was found."""
    numbers = [k for k in sorted(found) if len(starts[k]) and found[k].loglik <= replicates[k].hints.unimodal_above]
    if not numbers:
        return set()
    owners = np.repeat(numbers, [len(starts[k]) for k in numbers])
    points = np.concatenate([starts[k] for k in numbers])
    known = peaks_of([[found[k]] for k in owners], points.shape[1])
    ends = climbed(model, points, known, differentiate=lambda which, *at: differentiate(owners[which], *at))
    return set(owners[~ends.known].tolist())


def _derivatives(replicates: Sequence[Likelihood], which: Array, theta: Array, basis: Array, order: int) -> Derivatives:
    if (together := paired(replicates[0], [replicates[number] for number in which])) is not None:
        return together.derivatives(theta, basis, order)
    parts = [replicates[number].derivatives(theta[which == number], basis, order) for number in np.unique(which)]
    return Derivatives(*map(np.concatenate, zip(*parts, strict=True)))


def _searched(likelihood: Likelihood, own_starts: bool) -> Estimate:
    mode = find_modes(likelihood, own_starts=own_starts)[0]
    return Estimate(mode.theta, mode.loglik, likelihood.basis @ mode.spread)
