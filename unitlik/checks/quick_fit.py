"""The maxima of many simulated data sets at once, each to a thousandth of a standard error.

A replicate starts beside its maximum, so a few steps of `BatchedNewton` find it, the first of them with the real
fit's curvature. Its other starts are screened in the same way. Any that this leaves in doubt gets the full search.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from unitlik.checks.replicates import Failure
from unitlik.errors import SearchError
from unitlik.inference.solver.geometry import norms
from unitlik.inference.solver.modes import AMPLE, STARTS_PER_SAMPLED, find_modes
from unitlik.inference.solver.newton import BatchedNewton, Differentiate
from unitlik.inference.solver.safeguarded import HasPeak, climbed, peaks_of
from unitlik.likelihood.base import Derivatives, Likelihood
from unitlik.likelihood.capabilities import HasPairing, LinearModel, eliminated_levels, has, paired
from unitlik.numerics.arrays import Array, quiet

# The last Newton decrement, in squared standard errors, may be this times the squared number of terms, within limits.
_DECREMENT_PER_SQUARED_TERM = 1e-8
_LEAST_DECREMENT, _MOST_DECREMENT = 1e-5, 1e-2
_CHORD_STEPS, _MAX_STEPS = 2, 30
# An estimate whose standard error is this many natural lengths may be on its way to infinity.
DOUBTFUL = 30
# The most terms and data sets that are fitted together. Unpaired ones share only the solver's own work.
_TERMS_AT_ONCE, _MOST_PAIRED, _MOST_UNPAIRED = 2**15, 100, 8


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
def quick_fits(replicates: Sequence[Likelihood], design: SharedDesign | None = None) -> list[Estimate]:
    """Return each replicate's maximum. With no `design`, the first stands for the real fit."""
    model, frame, has_one_mode = design or SharedDesign(replicates[0])
    starts, found = _other_starts(replicates, model, has_one_mode), dict[int, Estimate]()
    if _can_batch(model):
        with suppress(SearchError, np.linalg.LinAlgError):
            near = _nearest_maxima(replicates, model, frame)
            for number in _in_doubt(near, replicates, starts, model):
                del near[number]
            found = near
    return [found.get(k) or _searched(each, len(starts[k]) > 0) for k, each in enumerate(replicates)]


@quiet
def highest_points(replicates: Sequence[Likelihood], has_one_mode: bool) -> list[HasPeak | Failure]:
    """Return each replicate's greatest height, and a point that all but has it. The maximum may be at infinity."""
    model, found = replicates[0], dict[int, HasPeak | Failure]()
    others = _other_starts(replicates, model, has_one_mode)
    if _can_batch(model):
        owners = np.repeat(np.arange(len(replicates)), [1 + len(each) for each in others])
        starts = np.concatenate(
            [np.r_[[_first_start(each)], more] for each, more in zip(replicates, others, strict=True)]
        )
        ends = climbed(model, starts, differentiate=_of_owners(replicates, owners), settled_at=_close_enough(model))
        for number in range(len(replicates)):
            own = ends.at(owners == number)
            if np.isfinite(own.loglik).all():
                found[number] = Estimate(own.theta[own.loglik.argmax()], own.loglik.max(), model.basis[:, :0])
    for number in set(range(len(replicates))) - found.keys():
        try:
            found[number] = _searched(replicates[number], len(others[number]) > 0)
        except SearchError as error:
            found[number] = Failure.of(error)
    return [found[number] for number in range(len(replicates))]


def _can_batch(model: Likelihood) -> bool:
    # The general solver eliminates a large factor's levels, which is quicker than any batch of dense Hessians.
    return bool(model.hints.smooth and model.basis.size and not eliminated_levels(model))


def _first_start(replicate: Likelihood) -> Array:
    return replicate.least_squares_estimate() if has(replicate, LinearModel) else replicate.start


def _other_starts(replicates: Sequence[Likelihood], model: Likelihood, has_one_mode: bool) -> list[Array]:
    # Ample data that are drawn from a model with one maximum seldom have another, so a few starts are a check enough.
    few_starts = has_one_mode and model.counts.sum() >= AMPLE * model.basis.shape[1]
    one_in, own = STARTS_PER_SAMPLED if few_starts else 1, model.starts()
    starts = [each.starts() for each in replicates] if len(own) >= one_in else [own[:0]] * len(replicates)
    return [each[: len(each) // one_in] for each in starts]


def _close_enough(model: Likelihood) -> float:
    # With more data, a Newton step from further away lands as close.
    return float(np.clip(_DECREMENT_PER_SQUARED_TERM * model.n_terms**2, _LEAST_DECREMENT, _MOST_DECREMENT))


def _nearest_maxima(replicates: Sequence[Likelihood], model: Likelihood, frame: Array | None) -> dict[int, Estimate]:
    newton, found = BatchedNewton(model, frame, safeguarded=True, differentiate=partial(derivatives_of, replicates)), {}
    newton.fresh_hessian = has(model, LinearModel) or frame is None
    close, longest = _close_enough(model), DOUBTFUL * norms(model.basis)
    for count, steps in enumerate(newton.steps(np.array(list(map(_first_start, replicates))), _MAX_STEPS), 1):
        done = steps.plain & (steps.decrement < close) & newton.fresh_hessian
        theta = steps.theta.clip(*model.bounds)
        for row, spread in zip(np.flatnonzero(done), newton.spreads(done), strict=True):
            if (norms(spread) <= longest).all():
                found[int(steps.which[row])] = Estimate(theta[row], steps.value[row] + steps.decrement[row] / 2, spread)
        newton.finish(done)
        newton.fresh_hessian |= count >= _CHORD_STEPS
    return found


def _in_doubt(
    found: dict[int, Estimate], replicates: Sequence[Likelihood], starts: Sequence[Array], model: Likelihood
) -> set[int]:
    """Return the replicates with a start that does not lead to the maximum that was found."""
    numbers = [k for k in sorted(found) if len(starts[k]) and found[k].loglik <= replicates[k].hints.unimodal_above]
    if not numbers:
        return set()
    owners = np.repeat(numbers, [len(starts[k]) for k in numbers])
    points = np.concatenate([starts[k] for k in numbers])
    known = peaks_of([[found[k]] for k in owners], points.shape[1])
    ends = climbed(model, points, known, differentiate=_of_owners(replicates, owners))
    return set(owners[~ends.known].tolist())


def _of_owners(replicates: Sequence[Likelihood], owners: Array) -> Differentiate:
    """Return the derivatives of searches that each belong to one of the replicates."""
    return lambda which, *at: derivatives_of(replicates, owners[which], *at)


def derivatives_of(
    replicates: Sequence[Likelihood], which: Array, theta: Array, basis: Array, order: int
) -> Derivatives:
    """Differentiate some replicates, in rising order, each at its own point."""
    if (together := paired(replicates[0], [replicates[number] for number in which])) is not None:
        return together.derivatives(theta, basis, order)
    parts = [replicates[number].derivatives(theta[which == number], basis, order) for number in np.unique(which)]
    return Derivatives(*map(np.concatenate, zip(*parts, strict=True)))


def _searched(likelihood: Likelihood, own_starts: bool) -> Estimate:
    mode = find_modes(likelihood, own_starts=own_starts)[0]
    return Estimate(mode.theta, mode.loglik, likelihood.basis @ mode.spread)
