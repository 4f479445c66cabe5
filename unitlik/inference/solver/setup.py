"""Getting to know an opaque likelihood: its maxima, its scale, and whether it is smooth."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from unitlik.errors import SearchError
from unitlik.inference.solver.bhhh import Arrival, Bhhh, Unbounded
from unitlik.inference.solver.geometry import norms
from unitlik.inference.solver.scatter import along_axes, scatter
from unitlik.inference.solver.trust_region import TrustRegion
from unitlik.likelihood.base import Parameter
from unitlik.models.black_box import BlackBox, KnownDerivatives, find_owners
from unitlik.models.limits import Continued, continued
from unitlik.numerics.arrays import Array, quiet
from unitlik.numerics.design import factorise
from unitlik.numerics.differences import natural_steps
from unitlik.numerics.tolerances import TINY

# Rows × parameters up to which other modes are always looked for. Above it, only a suspect maximum prompts that.
AFFORDABLE = 20_000
MANY_PARAMETERS = 10
_FEW_ROWS_PER_PARAMETER = 15
_HOPELESS = 50
# The rounding that is left where a function is continued to a limit.
_CONTINUED_NOISE = 1e-9


@quiet
def set_up(blank: BlackBox, given: Array) -> tuple[BlackBox, list[BlackBox], bool]:
    """Return the likelihood set up at its highest maximum, the same at lower ones, and whether any were looked for.

    It is climbed from its start, from those `given`, and from others where that is affordable or called for.
    """
    size = len(blank.start)
    small = size <= MANY_PARAMETERS and blank.n_terms * size <= AFFORDABLE
    first = None if small else Bhhh(blank.function, blank.bounds).run(blank.start)
    function, running = blank.function, first is None or first.theta > 1e3 * np.maximum(blank.start, 1)
    for place in np.flatnonzero(running & (blank.bounds[0] >= 0) & (blank.bounds[1] == np.inf)):
        with suppress(SearchError):
            function = continued(function, blank.start, int(place))
    approach = Bhhh(function, blank.bounds)
    if first is None or function is not blank.function:
        blank, first = replace(blank, function=function), approach.run(blank.start)
    found: list[BlackBox] = []
    failure = None
    for start, arrival in [(blank.start, first), *((start, approach.run(start)) for start in given)]:
        try:
            found.append(_settle(replace(blank, moderate=start), arrival))
        except SearchError as error:
            failure = failure or error
    suspect = not found or found[0].expansion is None
    search = size <= MANY_PARAMETERS and blank.n_terms * size <= AFFORDABLE * (50 if suspect else 1)
    scattered = scatter(found[0] if found else blank) if search or (found and found[0].owners is not None) else given
    for start in scattered if search else ():
        with suppress(SearchError):
            _climb_elsewhere(blank, start, found)
    if not found:
        raise failure or AssertionError
    for _ in range(3 * search):
        # Moving one parameter at a time finds what scattering them all does not, such as a better change point.
        leader = max(found, key=_height)
        for start in along_axes(leader):
            with suppress(SearchError):
                _climb_elsewhere(blank, start, found)
        if max(map(_height, found)) < _height(leader) + 1e-6:
            break
    heights = np.array([_height(each) for each in found])
    # Of maxima that tie, as when a mixture's labels switch, the one reached from the user's start is meant.
    best = found[int(np.argmax(heights > heights.max() - 1e-6))]
    others: list[BlackBox] = []
    for place in np.argsort(-heights):
        if heights[place] > heights.max() - _HOPELESS and all(_apart(found[place], each) for each in [best, *others]):
            others.append(found[place])
    restarts = [each.start for each in others]
    if blank.n_terms < _FEW_ROWS_PER_PARAMETER * size and size > 1 and best.hints.smooth is None:
        # In a small sample a ridge with no mode of its own can overtake the main one.
        restarts += list(scattered[:2])
    return replace(best, restarts=np.array(restarts), parameters=_with_scales(best)), others, search


def _with_scales(likelihood: BlackBox) -> tuple[Parameter, ...]:
    """Mark as scales the positive parameters at both of whose ends the likelihood falls without limit."""
    parameters = list(likelihood.parameters)
    for place in np.flatnonzero((likelihood.bounds[0] == 0) & (likelihood.bounds[1] == np.inf)):
        points = np.tile(likelihood.start, (4, 1))
        points[:, place] *= 1e-12, 1e-6, 1e8, 1e4
        with suppress(SearchError):
            small, large = likelihood.loglik(points).reshape(2, 2)
            if -np.inf < small[0] < small[1] - 5 and (large[0] < large[1] - 5 or large[1] == -np.inf):
                parameters[place] = Parameter.scale(parameters[place].name)
    return tuple(parameters)


def _height(likelihood: BlackBox) -> float:
    return likelihood.expansion.value if likelihood.expansion else float(likelihood.loglik(likelihood.start[None])[0])


def _reached(theta: Array, found: list[BlackBox], distance: float) -> bool:
    return any(norms(each.coordinates(theta - each.start)) < distance for each in found)


def _apart(lower: BlackBox, higher: BlackBox) -> bool:
    """Return whether a valley lies between two maxima, which may be two places on one plateau."""
    between = lower.loglik(lower.start + np.outer([0.1, 0.5], higher.start - lower.start))
    return bool(between.min() < _height(lower) - 1e-6)


def _climb_elsewhere(blank: BlackBox, start: Array, found: list[BlackBox]) -> None:
    """Add the maximum that a start leads to, if it is new and may matter."""
    arrival = Bhhh(blank.function, blank.bounds, lambda theta: _reached(theta, found, 0.3)).run(start)
    top = max(map(_height, found), default=-np.inf)
    # A search that did not settle is on its way to a limit, which matters only if it is higher.
    matters = arrival.whitening is not None and arrival.loglik > top - _HOPELESS
    if not (arrival.loglik > top + 1e-6 or (matters and not _reached(arrival.theta, found, 0.3))):
        return
    other = _settle(replace(blank, moderate=start), arrival)
    # A component that shrinks onto one row has no maximum: it is only stopped by a bound such as 1e-6.
    on_bound = (other.start == np.array(other.bounds)).any()
    if not (found and on_bound and (other.steps < 1e-3 * found[0].steps).any()):
        found.append(other)


def _settle(blank: BlackBox, arrival: Arrival) -> BlackBox:
    """Return the likelihood started from the maximum near an arrival, with a basis of about a standard error."""
    theta = arrival.theta if np.isfinite(arrival.loglik) else blank.moderate
    regular = None
    if arrival.whitening is not None and len(theta) <= MANY_PARAMETERS:
        regular = _if_regular(_placed(blank, theta, arrival.whitening))
    if regular is not None:
        return regular
    likelihood = _without_aliases(_by_parameter(blank, theta))
    if len(theta) > MANY_PARAMETERS:
        likelihood = replace(likelihood, owners=find_owners(likelihood))
    for _ in range(10):
        # After a long climb the steps from its foot are no guide, and may have ended it early.
        foot, ascent = _height(likelihood), TrustRegion(likelihood, likelihood.start)
        try:
            top = ascent.run()
        except SearchError:
            # Whether a climb up a spike ends or breaks off is a matter of rounding.
            _refuse_spike(_by_parameter(likelihood, ascent.theta))
            raise
        likelihood = _by_parameter(likelihood, top.theta)
        if top.loglik < foot + 1:
            break
    _refuse_spike(likelihood)
    if not _is_smooth(likelihood):
        likelihood = replace(likelihood, smooth=False)
        likelihood = _by_parameter(likelihood, TrustRegion(likelihood, likelihood.start).run().theta)
        return _whitened_widely(likelihood)
    return _whitened(likelihood)


def _refuse_spike(likelihood: BlackBox) -> None:
    """Raise an error if the peak is too narrow for floating point to resolve."""
    size = np.abs(likelihood.start)
    vanished = (likelihood.bounds[0] == 0) & (size < TINY) & (likelihood.moderate > 0)
    singular = vanished.any() and not np.isfinite(likelihood.loglik(np.where(vanished, 0, likelihood.start)[None])[0])
    if singular or not (likelihood.steps > 1e-14 * size + 1e-100).all():
        raise SearchError(
            "The likelihood keeps rising as a spread shrinks to 0, so it has no maximum. Bound that parameter "
            "away from 0, or give resolution= if the data were rounded."
        )


def _by_parameter(likelihood: BlackBox, theta: Array) -> BlackBox:
    """Return the likelihood started from `theta`, or from a bound that it has crept up to, with a step for each."""
    steps = natural_steps(likelihood.loglik, theta, likelihood.bounds)
    for bound in likelihood.bounds:
        theta = np.where(np.abs(theta - bound) < 1e-12 * steps, bound, theta)
    return _placed(likelihood, theta, np.diag(steps)[:, likelihood.basis.any(axis=1)])


def _placed(likelihood: BlackBox, theta: Array, basis: Array) -> BlackBox:
    placed = replace(likelihood, start=theta, directions=basis)
    function = placed.function
    least = _CONTINUED_NOISE * (isinstance(function, Continued) and theta[function.place] > function.last / 100)
    return replace(placed, noise=float(np.clip(1e-16 * np.abs(theta) @ (1 / placed.steps), least, 1e-5)))


def _without_aliases(likelihood: BlackBox) -> BlackBox:
    """Hold still each unbounded parameter whose effect on every row the others can undo, as in a + b."""
    theta, free = likelihood.start, np.flatnonzero(np.isinf(likelihood.bounds).all(axis=0))
    moves = likelihood.basis[:, free]
    if len(free) < 2:
        return likelihood
    scores = (likelihood.terms(theta + 1e-4 * moves.T) - likelihood.terms(theta - 1e-4 * moves.T)).T
    if not np.isfinite(scores).all():
        return likelihood
    # Blurred to the differences' own accuracy, scores that are aliased are so to rounding.
    _, sizes, axes = np.linalg.svd(scores, full_matrices=False)
    null = factorise(axes[sizes > 1e-8 * sizes[0]], None).aliased
    null = np.where(np.abs(null) > 1e-6, null, 0)
    held, still = [], []
    for column in null.T:
        rows = likelihood.terms(theta + np.outer([0, 30, -30], moves @ column / norms(column)))
        if np.count_nonzero(column) > 1 and np.abs(rows - rows[0]).max() < 1e-5:
            held.append(free[np.flatnonzero(column)[-1]])
            still.append(moves @ column)
    return replace(likelihood, directions=np.delete(likelihood.basis, held, axis=1), still=np.transpose(still))


def _whitened(likelihood: BlackBox) -> BlackBox:
    """Tell apart two causes of a long ridge: parameters that are nearly collinear, and a maximum at infinity."""
    plain, theta = likelihood, likelihood.start
    onwards = np.diag(theta - plain.moderate)
    ahead, behind = (plain.loglik(theta + sign * onwards) > _height(plain) - 1e-6 for sign in (10, -1))
    if (ahead & ~behind).any():
        return _from_on_the_way(plain, onwards[:, ahead & ~behind])
    for _ in range(3):
        top = TrustRegion(likelihood, likelihood.start).run()
        theta, lengths = top.theta, norms(top.frame.T)
        if lengths.max() < 30:
            break
        axes = likelihood.basis @ (top.frame / lengths)
        axes = axes * _steps_along(likelihood, theta, axes)
        level = likelihood.loglik(np.r_[theta + 3 * axes.T, theta - 3 * axes.T]) > top.loglik - 1e-6
        if level.any():
            return _from_on_the_way(plain, axes[:, level.reshape(2, -1).any(axis=0)])
        if top.on_boundary or norms(axes.T / plain.steps).max() > 1e9:
            break
        likelihood = replace(likelihood, start=theta, directions=axes, owners=None)
    return replace(likelihood, start=theta)


def _steps_along(likelihood: BlackBox, theta: Array, axes: Array) -> Array:
    ones = np.ones(axes.shape[1])
    everywhere = -np.inf * ones, np.inf * ones
    return natural_steps(lambda at: likelihood.loglik(theta + at @ axes.T), 0 * ones, everywhere, ones)


def _from_on_the_way(likelihood: BlackBox, ridges: Array) -> BlackBox:
    """Out along level ridges a step means nothing, so take the steps from the first point a few units below them."""
    space = Unbounded(likelihood.bounds)
    shares = np.abs(ridges.T) / likelihood.steps
    running = (shares > 1e-2 * shares.max(axis=1, keepdims=True)).any(axis=0)
    first, last = space.free(likelihood.moderate), space.free(likelihood.start)
    shares = np.r_[0, np.geomspace(1e-3, 0.1, 20), np.linspace(0.1, 1, 60)[1:-1]]
    points = np.where(running, space.theta(first + np.outer(shares, last - first)), likelihood.start)
    points = np.r_[points, [likelihood.start]]
    drops = likelihood.loglik(points[-1:]) - likelihood.loglik(points)
    # The start comes back as well, to where nothing is left to gain, since rounding rules further out.
    moderate, start = points[np.argmax(drops < 3 + len(first))], points[np.argmax(drops < 1e-9)]
    return replace(_by_parameter(likelihood, moderate), start=start, moderate=moderate, noise=likelihood.noise)


def _if_regular(likelihood: BlackBox, attempts: int = 2) -> BlackBox | None:
    """Return the likelihood with its expansion if, as at a right model's inner maximum, curvature matches scores."""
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
    moves = np.diag(reach)[reach > 1e-3 * likelihood.steps]
    return all(_smooth_along(likelihood, move) for move in moves[:MANY_PARAMETERS])


def _smooth_along(likelihood: BlackBox, move: Array) -> bool:
    """Close in on where some row bends most. Halving the stretch quarters a smooth bend, but only halves a kink."""

    def rows(*places: float) -> Array:
        return likelihood.terms(likelihood.start + np.outer(places, move))

    centre, half = 0.0, 1.0
    while not np.isfinite(known := rows(-half, 0, half)).all():
        if (half := half / 4) < 1e-3:
            return False
    bends = []
    for _ in range(14):
        half /= 2
        five = np.insert(known, [1, 2], rows(centre - half, centre + half), axis=0)
        bend = np.abs(np.diff(five, 2, axis=0)).max(axis=1)
        worst = int(np.argmax(bend))
        known, centre = five[worst : worst + 3], centre + (worst - 1) * half
        bends.append(bend[worst])
    rounding = 1e-13 * np.abs(known).max() + 30 * likelihood.noise
    return bool(bends[-1] <= max(bends[-5] / 64, rounding))


def _whitened_widely(likelihood: BlackBox) -> BlackBox:
    """Return a rough likelihood with a basis that whitens its curvature over about a standard error."""
    for _ in range(3):
        hessian = likelihood.derivatives(likelihood.start[None], likelihood.basis, 2).hessian[0]
        if not np.isfinite(hessian).all():
            break
        sizes, axes = np.linalg.eigh(-hessian)
        likelihood = replace(likelihood, directions=likelihood.basis @ axes / np.sqrt(np.abs(sizes).clip(1e-2, 1e2)))
    return likelihood
