"""Finding numerically, at one maximum of a black box, what other models declare: its scale, aliases and smoothness.

At a regular maximum the scale comes from Σ ss' over the rows' scores s (Berndt, Hall, Hall and Hausman 1974).
Otherwise each parameter gets a step of its own, `TrustRegion` finishes the search, and the result is examined
for spikes, kinks and directions to infinity.
"""

from dataclasses import replace

import numpy as np

from unitlik.errors import SearchError
from unitlik.inference.solver.bhhh import BhhhResult, Unbounded
from unitlik.inference.solver.geometry import is_sharp_peak, norms
from unitlik.inference.solver.trust_region import TrustRegion
from unitlik.models.black_box import BlackBox, KnownDerivatives, find_sparsity
from unitlik.models.limits import Extrapolated
from unitlik.numerics.arrays import Array
from unitlik.numerics.design import factorise
from unitlik.numerics.differences import natural_steps
from unitlik.numerics.tolerances import HUGE, ROUNDING, TINY

MANY_PARAMETERS = 10
"""With more, a Hessian or a search from many starts takes too many calls."""
SAME_VALUE = 1e-6
"""Log-likelihoods of a black box that differ by less are equal."""

# The rounding that is left where a function is extrapolated to a limit, and the most that any function is given.
_EXTRAPOLATION_NOISE, _MAX_NOISE = 1e-9, 1e-5
_PARAMETER_ROUNDING, _VALUE_ROUNDING = 1e-16, 1e-13
# A standard error below this share of its parameter is that of a spike.
_SPIKE = 1e-14
# Finding aliases: the difference step in standard errors, the singular values and weights that count as 0, and the
# change in a row that counts as none.
_ALIAS_STEP, _ALIAS_RANK, _ALIAS_WEIGHT, _UNCHANGED = 1e-4, 1e-8, 1e-6, 1e-5
# An axis of this many natural steps is infinite.
_INFINITE_AXIS = 1e9
# The share of the largest move above which a parameter takes part in a ridge.
_ON_RIDGE = 1e-2
# A drop from the limit at infinity that leaves nothing to gain.
_NO_GAIN = 1e-9
# Smoothness is not judged on less than this share of a step.
_SHORTEST_SPAN = 1e-3
# The curvatures that one round of whitening trusts, where there are kinks.
_CURVATURE_RANGE = 1e-2, 1e2
_NO_MAXIMUM = (
    "The likelihood keeps rising as a spread shrinks to 0, so it has no maximum. Bound the parameter that sets it, "
    "or give resolution= if the data were rounded."
)


class SpikeError(SearchError):
    """A search went up an infinite peak."""


def at_maximum(initial: BlackBox, result: BhhhResult) -> BlackBox:
    """Return the likelihood started from the maximum near where BHHH ended, with a basis of about a standard error."""
    theta = result.theta if np.isfinite(result.loglik) else initial.moderate
    regular = None
    if result.whitening is not None and len(theta) <= MANY_PARAMETERS:
        regular = _if_regular(_with_basis(initial, theta, result.whitening))
    if regular is not None:
        return regular
    likelihood = _without_aliases(_with_steps(initial, theta))
    if len(theta) > MANY_PARAMETERS:
        likelihood = replace(likelihood, sparsity=find_sparsity(likelihood))
    if _is_on_spike(likelihood):
        raise SpikeError(_NO_MAXIMUM)
    for _ in range(10):
        # After a large gain the steps from the start are no guide, and may have ended the search early.
        before, search = start_loglik(likelihood), TrustRegion(likelihood, likelihood.start)
        try:
            maximum = search.run()
        except SearchError:
            # Rounding decides whether a search up a spike converges or fails, so both are checked.
            _refuse_spike(_with_steps(likelihood, search.theta))
            raise
        likelihood = _with_steps(likelihood, maximum.theta)
        if maximum.loglik < before + 1:
            break
    _refuse_spike(likelihood)
    onwards = likelihood.start - likelihood.moderate
    # Under complete separation a search can end so far out that every row's curve looks like a kink.
    if _runs_on(likelihood, onwards[None])[0]:
        nearer = _scaled_short_of_infinity(likelihood, np.diag(onwards)[:, onwards != 0])
        if _is_smooth(nearer):
            return nearer
    if not _is_smooth(likelihood):
        likelihood = replace(likelihood, smooth=False)
        likelihood = _with_steps(likelihood, TrustRegion(likelihood, likelihood.start).run().theta)
        return _whitened_widely(likelihood)
    return _whitened(likelihood)


def _refuse_spike(likelihood: BlackBox) -> None:
    """Raise an error if the peak is too narrow for floating point to resolve."""
    size = np.abs(likelihood.start)
    vanished = (likelihood.bounds[0] == 0) & (size < TINY) & (likelihood.moderate > 0)
    singular = vanished.any() and not np.isfinite(likelihood.loglik(np.where(vanished, 0, likelihood.start)[None])[0])
    if singular or not (likelihood.steps > _SPIKE * size + 1 / HUGE).all():
        raise SpikeError(_NO_MAXIMUM)


def _is_on_spike(likelihood: BlackBox) -> bool:
    """Return whether a search is up such a peak already. On a slope that is merely steep, one side rises."""
    theta = likelihood.start
    moves = np.diag(10 * _SPIKE * theta)[likelihood.steps < 10 * _SPIKE * np.abs(theta)]
    return len(moves) > 0 and is_sharp_peak(likelihood, theta, start_loglik(likelihood), moves)


def _with_steps(likelihood: BlackBox, theta: Array) -> BlackBox:
    """Return the likelihood started from `theta`, or from a bound that it all but touches, with a step for each."""
    steps = natural_steps(likelihood.loglik, theta, likelihood.bounds)
    for bound in likelihood.bounds:
        theta = np.where(np.abs(theta - bound) < ROUNDING * steps, bound, theta)
    return _with_basis(likelihood, theta, np.diag(steps)[:, likelihood.basis.any(axis=1)])


def _with_basis(likelihood: BlackBox, theta: Array, basis: Array) -> BlackBox:
    placed = replace(likelihood, start=theta, directions=basis)
    function = placed.function
    least = _EXTRAPOLATION_NOISE * (isinstance(function, Extrapolated) and theta[function.place] > function.last / 100)
    return replace(
        placed, noise=float(np.clip(_PARAMETER_ROUNDING * np.abs(theta) @ (1 / placed.steps), least, _MAX_NOISE))
    )


def _without_aliases(likelihood: BlackBox) -> BlackBox:
    """Hold still each unbounded parameter whose effect on every row the others can undo, as in a + b."""
    theta, free = likelihood.start, np.flatnonzero(np.isinf(likelihood.bounds).all(axis=0))
    moves = likelihood.basis[:, free]
    if len(free) < 2:
        return likelihood
    scores = (likelihood.terms(theta + _ALIAS_STEP * moves.T) - likelihood.terms(theta - _ALIAS_STEP * moves.T)).T
    if not np.isfinite(scores).all():
        return likelihood
    # Singular values below the differences' accuracy are dropped, so that aliased scores are exactly dependent.
    _, sizes, axes = np.linalg.svd(scores, full_matrices=False)
    null = factorise(axes[sizes > _ALIAS_RANK * sizes[0]], None).aliased
    null = np.where(np.abs(null) > _ALIAS_WEIGHT, null, 0)
    held, aliases = [], []
    for column in null.T:
        rows = likelihood.terms(theta + np.outer([0, 30, -30], moves @ column / norms(column)))
        if np.count_nonzero(column) > 1 and np.abs(rows - rows[0]).max() < _UNCHANGED:
            held.append(free[np.flatnonzero(column)[-1]])
            aliases.append(moves @ column)
    return replace(likelihood, directions=np.delete(likelihood.basis, held, axis=1), aliases=np.transpose(aliases))


def _runs_on(likelihood: BlackBox, moves: Array) -> Array:
    """Return which moves from the maximum, (k, p), lose nothing when they are taken far, and lose when reversed."""
    least = start_loglik(likelihood) - SAME_VALUE
    ahead, behind = (likelihood.loglik(likelihood.start + length * moves) > least for length in (10, -1))
    return np.asarray(ahead & ~behind)


def _whitened(likelihood: BlackBox) -> BlackBox:
    """Tell apart two causes of a long ridge: parameters that are nearly collinear, and a maximum at infinity."""
    plain, theta = likelihood, likelihood.start
    onwards = np.diag(theta - plain.moderate)
    if (infinite := _runs_on(plain, onwards)).any():
        return _scaled_short_of_infinity(plain, onwards[:, infinite])
    for _ in range(3):
        maximum = TrustRegion(likelihood, likelihood.start).run()
        theta, lengths = maximum.theta, norms(maximum.frame.T)
        if lengths.max() < 30:
            break
        axes = likelihood.basis @ (maximum.frame / lengths)
        axes = axes * _steps_along(likelihood, theta, axes)
        level = likelihood.loglik(np.r_[theta + 3 * axes.T, theta - 3 * axes.T]) > maximum.loglik - SAME_VALUE
        if level.any():
            return _scaled_short_of_infinity(plain, axes[:, level.reshape(2, -1).any(axis=0)])
        if maximum.on_boundary or norms(axes.T / plain.steps).max() > _INFINITE_AXIS:
            break
        likelihood = replace(likelihood, start=theta, directions=axes, sparsity=None)
    return replace(likelihood, start=theta)


def _steps_along(likelihood: BlackBox, theta: Array, axes: Array) -> Array:
    ones = np.ones(axes.shape[1])
    everywhere = -np.inf * ones, np.inf * ones
    return natural_steps(lambda at: likelihood.loglik(theta + at @ axes.T), 0 * ones, everywhere, ones)


def _scaled_short_of_infinity(likelihood: BlackBox, ridges: Array) -> BlackBox:
    """For a maximum at infinity, where nothing has a scale, take the steps from a point a few units below it."""
    space = Unbounded(likelihood.bounds)
    shares = np.abs(ridges.T) / likelihood.steps
    diverging = (shares > _ON_RIDGE * shares.max(axis=1, keepdims=True)).any(axis=0)
    first, last = space.free(likelihood.moderate), space.free(likelihood.start)
    shares = np.r_[0, np.geomspace(1e-8, 0.1, 70), np.linspace(0.1, 1, 60)[1:-1]]
    points = np.where(diverging, space.theta(first + np.outer(shares, last - first)), likelihood.start)
    points = np.r_[points, [likelihood.start]]
    drops = likelihood.loglik(points[-1:]) - likelihood.loglik(points)
    # The start also moves back, to the first point with nothing left to gain, since further out rounding dominates.
    moderate, start = points[np.argmax(drops < 3 + len(first))], points[np.argmax(drops < _NO_GAIN)]
    return replace(_with_steps(likelihood, moderate), start=start, moderate=moderate, noise=likelihood.noise)


def _if_regular(likelihood: BlackBox, attempts: int = 2) -> BlackBox | None:
    """Return the likelihood with its expansion, if the maximum is interior and the information identity holds."""
    theta, basis, (lower, upper) = likelihood.start, likelihood.basis, likelihood.bounds
    if not (np.minimum(theta - lower, upper - theta) > 0.1 * norms(basis)).all():
        return None
    value, gradient, hessian = (each[0] for each in likelihood.derivatives(theta[None], basis, 2))
    if not np.isfinite(hessian).all() or norms(gradient) > 0.1:
        return None
    curvatures = np.linalg.eigvalsh(-hessian)
    if not (curvatures[0] > 0.5 and curvatures[-1] < 2):
        return None
    step = np.linalg.solve(-hessian, gradient)
    moved = replace(likelihood, start=theta + basis @ step)
    if norms(step) < 0.9 * likelihood.same_place:
        return replace(moved, expansion=KnownDerivatives(theta, basis, value, gradient, hessian))
    return _if_regular(moved, attempts - 1) if attempts else None


def _is_smooth(likelihood: BlackBox) -> bool:
    """Return whether no parameter meets a kink or a step near the maximum, or an edge at it."""
    theta, (lower, upper) = likelihood.start, likelihood.bounds
    reach = np.minimum(2 * likelihood.steps, np.minimum(theta - lower, upper - theta) / 2)
    moves = np.diag(reach)[reach > _SHORTEST_SPAN * likelihood.steps]
    return all(_smooth_along(likelihood, move) for move in moves[:MANY_PARAMETERS])


def _smooth_along(likelihood: BlackBox, move: Array) -> bool:
    """Bisect towards the largest second difference. Each halving quarters it if smooth, but halves it at a kink."""

    def rows(*places: float) -> Array:
        return likelihood.terms(likelihood.start + np.outer(places, move))

    centre, half = 0.0, 1.0
    while not np.isfinite(known := rows(-half, 0, half)).all():
        if (half := half / 4) < _SHORTEST_SPAN:
            return False
    seconds = []
    for _ in range(14):
        half /= 2
        five = np.insert(known, [1, 2], rows(centre - half, centre + half), axis=0)
        second = np.abs(np.diff(five, 2, axis=0)).max(axis=1)
        worst = int(np.argmax(second))
        known, centre = five[worst : worst + 3], centre + (worst - 1) * half
        seconds.append(second[worst])
    rounding = _VALUE_ROUNDING * np.abs(known).max() + 30 * likelihood.noise
    return bool(seconds[-1] <= max(seconds[-5] / 64, rounding))


def _whitened_widely(likelihood: BlackBox) -> BlackBox:
    """Return a nonsmooth likelihood with a basis that whitens its curvature over about a standard error."""
    for _ in range(3):
        hessian = likelihood.derivatives(likelihood.start[None], likelihood.basis, 2).hessian[0]
        if not np.isfinite(hessian).all():
            break
        sizes, axes = np.linalg.eigh(-hessian)
        likelihood = replace(
            likelihood, directions=likelihood.basis @ axes / np.sqrt(np.abs(sizes).clip(*_CURVATURE_RANGE))
        )
    return likelihood


def start_loglik(likelihood: BlackBox) -> float:
    return likelihood.expansion.value if likelihood.expansion else float(likelihood.loglik(likelihood.start[None])[0])
